# Scrapes the demo.
global:
  scrape_interval: 5s
  evaluation_interval: 5s
rule_files: [rules.yml]
scrape_configs:
  - job_name: mfu-agent
    static_configs:
      - targets: [demo:9471]
