image:
  repository: pd-router  # build deploy/Dockerfile, and push it where the cluster can pull it
  tag: ""  # by default the chart's appVersion
  pullPolicy: IfNotPresent
imagePullSecrets: []

# Several replicas work together if engine_state_uri or shared_state_uri names a Redis.
replicaCount: 1

# The engines' pods. With no selectors the router gets no access to the API server.
discovery:
  prefillSelector: pd-router/role=prefill
  decodeSelector: pd-router/role=decode
  engineSelector: pd-router/role=mixed
  replicaSelector: ""  # for plain replicas; set the first two to "" with it
  namespace: ""  # by default the release's
  port: 8000

# Any setting of docs/settings.md, such as `engine_state_uri: redis://redis:6379/0`.
settings: {}

# A Secret of variables: PD_ROUTER_ADMIN_API_KEY, PD_ROUTER_CLIENT_API_KEY, PD_ROUTER_API_KEY, or a URI with a password.
secretName: ""

drain:
  delaySeconds: 10  # for load balancers to stop sending
  graceSeconds: 600  # for open streams to end

service:
  type: ClusterIP
  port: 30000
  annotations: {}

monitoring:
  serviceMonitor: false  # these two need the Prometheus Operator
  alerts: false
  labels: {}  # those that your Prometheus selects by
  dashboards: false  # a ConfigMap for Grafana's sidecar
  dashboardLabels:
    grafana_dashboard: "1"

resources:
  requests: {cpu: "1", memory: 512Mi}
  limits: {memory: 2Gi}
podAnnotations: {}
nodeSelector: {}
tolerations: []
affinity: {}
volumes: []
volumeMounts: []
