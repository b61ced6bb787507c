global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [rules.yaml]

scrape_configs:
  - job_name: spend-gateway
    static_configs:
      - targets: ["gateway:8080"]
