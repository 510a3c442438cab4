# Scrapes the three machines of deploy/systemd. Beside this file go alerts.yaml, the cluster's ca.crt, and `token` with
# the output of `tidelog token create prometheus --monitor '*'`.
global:
  scrape_interval: 30s
  evaluation_interval: 1m

rule_files: [alerts.yaml]

scrape_configs:
  # One job for each cluster, with a name that starts with "tidelog".
  - job_name: tidelog
    scheme: https
    tls_config:
      ca_file: ca.crt
    authorization:
      credentials_file: token
    static_configs:
      - targets: [tidelog-1.internal:7630, tidelog-1.internal:7640, tidelog-1.internal:7650]
      - targets: [tidelog-2.internal:7630, tidelog-2.internal:7640, tidelog-2.internal:7650]
      - targets: [tidelog-3.internal:7630, tidelog-3.internal:7640, tidelog-3.internal:7650]
