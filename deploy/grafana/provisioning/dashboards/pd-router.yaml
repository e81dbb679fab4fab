apiVersion: 1
providers:
  - name: pd-router
    folder: pd-router
    type: file
    options:
      path: /var/lib/grafana/dashboards/pd-router  # mount deploy/grafana/dashboards here
