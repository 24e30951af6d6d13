global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: tensorops
    static_configs:
      - targets: ["tensorops:9464"]
