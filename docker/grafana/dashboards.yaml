apiVersion: 1
providers:
  - name: nbmilter
    type: file
    options:
      path: /etc/grafana/dashboards
