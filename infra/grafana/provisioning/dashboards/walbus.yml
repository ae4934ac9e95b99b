apiVersion: 1
providers:
  - name: walbus
    options:
      path: /var/lib/grafana/dashboards
