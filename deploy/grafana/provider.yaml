apiVersion: 1
providers:
  - name: kvroute
    type: file
    options: {path: /etc/grafana/dashboards}
