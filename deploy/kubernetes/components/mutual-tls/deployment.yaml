apiVersion: apps/v1
kind: Deployment
metadata:
  name: tensorops
spec:
  template:
    spec:
      containers:
        - name: server
          env:
            - name: TENSOROPS_TLS_CLIENT_CA
              value: /etc/tensorops/tls/ca.crt
            # The probes present the server's own certificate.
            - name: TENSOROPS_CLIENT_CERT
              value: /etc/tensorops/tls/tls.crt
            - name: TENSOROPS_CLIENT_KEY
              value: /etc/tensorops/tls/tls.key
