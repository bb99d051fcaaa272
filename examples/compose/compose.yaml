# The demo's simulated GPUs, with Prometheus and Grafana. In this folder: docker compose up
# Grafana is then at http://127.0.0.1:3000, Prometheus on 9090 and the status page on 9471.
name: mfu-agent-demo
services:
  demo:
    build: ../..
    command: [demo, --seconds=86400, --http=0.0.0.0:9471]
    ports: ["127.0.0.1:9471:9471"]
  prometheus:
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ../../deploy/prometheus/rules.yml:/etc/prometheus/rules.yml:ro
  grafana:
    image: grafana/grafana:11.6.0
    ports: ["127.0.0.1:3000:3000"]
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/mfu-agent.json
    volumes:
      - ./datasources.yml:/etc/grafana/provisioning/datasources/mfu-agent.yml:ro
      - ./dashboards.yml:/etc/grafana/provisioning/dashboards/mfu-agent.yml:ro
      - ../../deploy/grafana/alerting.yml:/etc/grafana/provisioning/alerting/mfu-agent.yml:ro
      - ../../deploy/grafana/dashboard.json:/etc/grafana/dashboards/mfu-agent.json:ro
