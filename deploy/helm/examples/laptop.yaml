# One node of each role on one machine, with no TLS, tokens or store. Create topics with `--replicas 1`.
insecure: true
separateMachines: preferred
metadata:
  replicas: 1
  storage: {size: 1Gi}
  resources: &small
    requests: {cpu: 50m, memory: 256Mi}
bookie:
  replicas: 1
  storage: {size: 4Gi}
  resources: *small
broker:
  replicas: 1
  resources: *small
