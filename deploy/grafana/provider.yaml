apiVersion: 1
providers:
  - name: tensorops
    type: file
    options:
      path: /etc/grafana/dashboards
