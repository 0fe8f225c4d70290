global:
  scrape_interval: 15s
rule_files:
  - alerts.yml
scrape_configs:
  - job_name: nbmilter
    static_configs:
      - targets: ["nbmilter:9325"]
