# The server, Prometheus and Grafana on one machine:
#   docker compose -f deploy/compose.yaml up --build
# Nothing here asks for a password, so each port is published on loopback only.
name: tensorops

services:
  tensorops:
    build: ..
    image: tensorops
    command: [--allow-anonymous]
    ports: ["127.0.0.1:50051:50051", "127.0.0.1:8000:8000"]
    volumes: ["maps:/var/lib/tensorops"]
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    # Longer than --drain-delay and --drain-timeout together.
    stop_grace_period: 30s
    restart: unless-stopped

  prometheus:
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./prometheus:/etc/prometheus:ro
      - prometheus:/prometheus
    restart: unless-stopped

  grafana:
    image: grafana/grafana:12.1.0
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/tensorops.json
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./grafana/data-source.yaml:/etc/grafana/provisioning/datasources/prometheus.yaml:ro
      - ./grafana/provider.yaml:/etc/grafana/provisioning/dashboards/tensorops.yaml:ro
      - ./grafana/dashboard.json:/etc/grafana/dashboards/tensorops.json:ro
    restart: unless-stopped

volumes:
  maps:
  prometheus:
