image:
  # Build it with deploy/Dockerfile, and push it where your nodes can pull it.
  repository: tidelog
  # The chart's appVersion if empty.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# Values of the nodes' zone label. Each zone gets a StatefulSet of bookies, and a segment's copies go to different zones.
# Without zones, bookies are spread over whatever zones there are, but Tidelog does not know which is where.
zones: []
zoneLabel: topology.kubernetes.io/zone
# `required`: two metadata nodes, or two bookies, never share a machine. `preferred` suits a small test cluster.
separateMachines: required
clusterDomain: cluster.local

store:
  # s3://BUCKET/PREFIX. It cannot be changed once it is set. Without it, everything stays on the bookies.
  url: ""
  region: ""
  # For a store other than Amazon's.
  endpoint: ""
  # A Secret with AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY. Leave it empty if the service account has a role.
  existingSecret: ""

serviceAccount:
  create: true
  # The release's name if empty.
  name: ""
  # What gives it a role with access to the bucket, such as eks.amazonaws.com/role-arn.
  annotations: {}

# Turns off TLS and tokens: whoever reaches a pod can read and delete everything.
insecure: false

# The certificate that all nodes share. With neither existingSecret nor issuerRef, the first installation makes one.
tls:
  # A Secret with ca.crt, tls.crt and tls.key, for the names tidelog-node, localhost and those that clients use.
  existingSecret: ""
  # A cert-manager issuer with a CA that signs for this cluster alone, such as {kind: Issuer, name: tidelog-ca}.
  issuerRef: {}
  # More names for the certificate that the chart or cert-manager makes.
  extraHosts: []

adminToken:
  # A Secret with the key `token`. If empty, the first installation makes one.
  existingSecret: ""

# In each role, `settings` holds more flags by name, such as {log-format: json}, and `env` more variables.
metadata:
  # Fixed by the first installation.
  replicas: 3
  # True while a node with an empty volume is to replace a member. Changing it restarts nothing.
  join: false
  storage:
    size: 8Gi
    className: ""
  resources:
    requests: {cpu: 250m, memory: 512Mi}
  settings: {}
  env: []
  podAnnotations: {}
  podLabels: {}
  nodeSelector: {}
  tolerations: []
  priorityClassName: ""

bookie:
  # In all. They are dealt to the zones in turn.
  replicas: 3
  # The pods that `tidelog cluster decommission` has emptied. An upgrade that would remove any other bookie is refused.
  decommissioned: []
  storage:
    size: 100Gi
    className: ""
  resources:
    requests: {cpu: "1", memory: 1Gi}
  settings: {}
  env: []
  podAnnotations: {}
  podLabels: {}
  nodeSelector: {}
  tolerations: []
  priorityClassName: ""

broker:
  replicas: 3
  # The HOST:PORT that clients are told, if not the pod's name in the cluster. $(POD_NAME) and $(POD_INDEX) are filled in.
  advertiseClient: ""
  kafka:
    enabled: false
    # The same for Kafka clients.
    advertise: ""
  # GiB of the machine's disk for tiered messages that have been read.
  diskCacheGiB: 0
  service:
    type: ClusterIP
    annotations: {}
  resources:
    requests: {cpu: "1", memory: 1Gi}
  settings: {}
  env: []
  podAnnotations: {}
  podLabels: {}
  nodeSelector: {}
  tolerations: []
  priorityClassName: ""

podSecurityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  fsGroup: 65532
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}

# The first two need the Prometheus Operator.
monitoring:
  serviceMonitor:
    enabled: false
    interval: 30s
    # A Secret whose key `token` holds the output of `tidelog token create prometheus --monitor '*'`.
    # RELEASE-monitor if empty. Brokers are scraped once it exists.
    tokenSecret: ""
  # --set-file monitoring.rules=deploy/monitoring/alerts.yaml makes a PrometheusRule.
  rules: ""
  # --set-file monitoring.dashboard=deploy/monitoring/dashboard.json makes a ConfigMap for Grafana's sidecar.
  dashboard: ""
  # The labels by which your Prometheus selects monitors and rules.
  labels: {}
