# Three zones on EKS. The service account's role gives access to the bucket, and cert-manager renews the certificate.
image:
  repository: example/tidelog
zones: [eu-west-1a, eu-west-1b, eu-west-1c]
store:
  url: s3://example-logs/production
  region: eu-west-1
serviceAccount:
  annotations:
    eks.amazonaws.com/role-arn: arn:aws:iam::111122223333:role/tidelog
tls:
  issuerRef: {kind: Issuer, name: tidelog-ca}
adminToken:
  existingSecret: tidelog-admin-token
metadata:
  storage: {className: gp3}
bookie:
  replicas: 6
  storage: {size: 250Gi, className: gp3}
broker:
  replicas: 4
  kafka: {enabled: true}
  diskCacheGiB: 20
  resources:
    requests: {memory: 3Gi}
  settings:
    tail-cache-size: 1GiB
monitoring:
  serviceMonitor: {enabled: true}
  labels: {release: prometheus}
