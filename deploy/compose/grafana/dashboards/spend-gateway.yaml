apiVersion: 1
providers:
  - name: spend-gateway
    type: file
    options:
      path: /etc/grafana/dashboards
