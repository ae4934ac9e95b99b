global:
  scrape_interval: 5s
rule_files: [alerts.yml]
scrape_configs:
  - job_name: walbus
    static_configs:
      - targets: ['decoder:9471', 'apply:9472', 'archiver:9473', 'monitor:9474']
