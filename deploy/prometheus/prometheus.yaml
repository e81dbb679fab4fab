global:
  scrape_interval: 5s
  evaluation_interval: 15s
rule_files:
  - alerts.yaml
scrape_configs:
  - job_name: pd-router  # the RouterDown alert looks for a job whose name holds "pd-router"
    static_configs:
      - targets: ["localhost:30000"]
