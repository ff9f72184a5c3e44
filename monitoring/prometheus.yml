global:
  scrape_interval: 10s
  evaluation_interval: 10s
rule_files: [alerts.yml]
scrape_configs:
  - job_name: hecopipe
    static_configs:
      - targets: ["scheduler:9470"]
