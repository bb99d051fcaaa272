# Has Grafana load the dashboards in a folder.
apiVersion: 1
providers:
  - name: mfu-agent
    type: file
    options: {path: /etc/grafana/dashboards}
