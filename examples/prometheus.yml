# Scrapes the aggregator and evaluates its rules, for a site with no Kubernetes.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - ../deploy/prometheus/rules.yml  # Relative to this file.

alerting:
  alertmanagers:
    - static_configs:
        - targets: [127.0.0.1:9093]

scrape_configs:
  - job_name: mfu-agent  # The rules select this name.
    static_configs:
      - targets: [127.0.0.1:9471]  # Every shard, once.
    # If the aggregator has a bearer token, or TLS:
    # authorization: {credentials_file: /etc/prometheus/mfu-agent-token}
    # scheme: https
    # tls_config: {ca_file: /etc/prometheus/mfu-agent-ca.crt}
