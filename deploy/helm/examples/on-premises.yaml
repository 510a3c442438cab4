# Racks as zones, MinIO with static credentials, Secrets of your own, and clients outside Kubernetes.
image:
  repository: example/tidelog
  pullSecrets: [registry]
zoneLabel: example.com/rack
zones: [Rack_1, Rack_2, Rack_3]
store:
  url: s3://logs/production
  endpoint: https://minio.example.com
  existingSecret: minio-credentials
tls:
  existingSecret: tidelog-nodes
adminToken:
  existingSecret: tidelog-admin-token
metadata:
  replicas: 5
bookie:
  replicas: 4
  nodeSelector: {example.com/disk: nvme}
  tolerations:
    - {key: storage, operator: Exists}
  settings:
    repair-rate: 200000000
broker:
  # A client that cannot reach a partition's owner has its calls forwarded.
  advertiseClient: tidelog.example.com:7650
  service: {type: LoadBalancer}
  settings:
    log-format: json
  env:
    - {name: TIDELOG_LOG, value: info}
