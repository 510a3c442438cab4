# Three zones, each with a metadata node, a bookie and a broker, and MinIO as the object store. Run ./setup first.
# README.md lists the variables.

x-container: &container
  restart: unless-stopped
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  # Docker still resolves the services. The name of one that is down fails at once, and is not sent to another resolver.
  dns: 127.0.0.1

x-node: &node
  <<: *container
  image: ${TIDELOG_IMAGE:-tidelog}
  env_file: ${SECRETS:-./secrets}/store.env
  depends_on: [minio]
  # A node gives up on a graceful stop after 25 s.
  stop_grace_period: 30s

x-settings: &settings
  TIDELOG_TLS_DIR: /etc/tidelog/tls
  TIDELOG_STORE: s3://tidelog/compose
  TIDELOG_LOG: ${TIDELOG_LOG:-}
  AWS_ENDPOINT_URL: http://minio:9000
  AWS_REGION: us-east-1
  AWS_EC2_METADATA_DISABLED: "true"

x-metadata: &metadata
  <<: *node
  # Elections have short deadlines, so on a busy machine these go first.
  cpu_shares: 8192
  environment:
    <<: *settings
    TIDELOG_PEERS: 1=metadata-1:7630,2=metadata-2:7630,3=metadata-3:7630
    TIDELOG_LISTEN: 0.0.0.0:7630
    TIDELOG_DATA_DIR: /var/lib/tidelog/metadata

x-bookie: &bookie
  <<: *node
  environment:
    <<: *settings
    TIDELOG_METADATA: &metadata-nodes metadata-1:7630,metadata-2:7630,metadata-3:7630
    TIDELOG_LISTEN: 0.0.0.0:7640
    TIDELOG_DATA_DIR: /var/lib/tidelog/bookie
    # All volumes share one disk.
    TIDELOG_MAX_DISK: ${BOOKIE_DISK:-2GiB}

x-broker: &broker
  <<: *node
  environment:
    <<: *settings
    TIDELOG_METADATA: *metadata-nodes
    TIDELOG_LISTEN: 0.0.0.0:7650
    TIDELOG_KAFKA_LISTEN: 0.0.0.0:9092
    TIDELOG_ADMIN_TOKEN_FILE: /etc/tidelog/admin/token
    TIDELOG_SIGNING_KEY_FILE: /etc/tidelog/admin/signing-key
    # For client commands under `docker compose exec`.
    TIDELOG_TLS_CA: /etc/tidelog/tls/ca.crt
    TIDELOG_TOKEN_FILE: /etc/tidelog/admin/token

services:
  minio:
    <<: *container
    image: ${MINIO_IMAGE:-minio/minio:RELEASE.2025-01-20T14-49-07Z}
    command: server /data --address :9000 --certs-dir /tmp/certs
    env_file: ${SECRETS:-./secrets}/minio.env
    environment:
      MINIO_UPDATE: "off"
      MINIO_BROWSER: "off"
    # Docker creates this folder, and MinIO takes it for a bucket, so no client is needed to make one.
    working_dir: /data/tidelog
    volumes: ["minio:/data"]
    tmpfs: /tmp

  # Zone a
  metadata-1:
    <<: *metadata
    command: metadata --id 1
    volumes:
      - ${SECRETS:-./secrets}/tls/metadata-1:/etc/tidelog/tls:ro
      - metadata-1:/var/lib/tidelog

  bookie-1:
    <<: *bookie
    command: bookie --zone a --advertise bookie-1:7640
    volumes:
      - ${SECRETS:-./secrets}/tls/bookie-1:/etc/tidelog/tls:ro
      - bookie-1:/var/lib/tidelog

  broker-1:
    <<: *broker
    command: >-
      broker --zone a --advertise broker-1:7650
      --advertise-client 127.0.0.1:${PORT_1:-7650} --kafka-advertise 127.0.0.1:${KAFKA_PORT_1:-9092}
    ports: ["127.0.0.1:${PORT_1:-7650}:7650", "127.0.0.1:${KAFKA_PORT_1:-9092}:9092"]
    volumes:
      - ${SECRETS:-./secrets}/tls/broker-1:/etc/tidelog/tls:ro
      - ${SECRETS:-./secrets}/admin:/etc/tidelog/admin:ro

  # Zone b
  metadata-2:
    <<: *metadata
    command: metadata --id 2
    volumes:
      - ${SECRETS:-./secrets}/tls/metadata-2:/etc/tidelog/tls:ro
      - metadata-2:/var/lib/tidelog

  bookie-2:
    <<: *bookie
    command: bookie --zone b --advertise bookie-2:7640
    volumes:
      - ${SECRETS:-./secrets}/tls/bookie-2:/etc/tidelog/tls:ro
      - bookie-2:/var/lib/tidelog

  broker-2:
    <<: *broker
    command: >-
      broker --zone b --advertise broker-2:7650
      --advertise-client 127.0.0.1:${PORT_2:-7651} --kafka-advertise 127.0.0.1:${KAFKA_PORT_2:-9093}
    ports: ["127.0.0.1:${PORT_2:-7651}:7650", "127.0.0.1:${KAFKA_PORT_2:-9093}:9092"]
    volumes:
      - ${SECRETS:-./secrets}/tls/broker-2:/etc/tidelog/tls:ro
      - ${SECRETS:-./secrets}/admin:/etc/tidelog/admin:ro

  # Zone c
  metadata-3:
    <<: *metadata
    command: metadata --id 3
    volumes:
      - ${SECRETS:-./secrets}/tls/metadata-3:/etc/tidelog/tls:ro
      - metadata-3:/var/lib/tidelog

  bookie-3:
    <<: *bookie
    command: bookie --zone c --advertise bookie-3:7640
    volumes:
      - ${SECRETS:-./secrets}/tls/bookie-3:/etc/tidelog/tls:ro
      - bookie-3:/var/lib/tidelog

  broker-3:
    <<: *broker
    command: >-
      broker --zone c --advertise broker-3:7650
      --advertise-client 127.0.0.1:${PORT_3:-7652} --kafka-advertise 127.0.0.1:${KAFKA_PORT_3:-9094}
    ports: ["127.0.0.1:${PORT_3:-7652}:7650", "127.0.0.1:${KAFKA_PORT_3:-9094}:9092"]
    volumes:
      - ${SECRETS:-./secrets}/tls/broker-3:/etc/tidelog/tls:ro
      - ${SECRETS:-./secrets}/admin:/etc/tidelog/admin:ro

  # Started only when they are named, to try out scaling.
  bookie-4:
    <<: *bookie
    profiles: [extra]
    command: bookie --zone ${EXTRA_ZONE:-a} --advertise bookie-4:7640
    volumes:
      - ${SECRETS:-./secrets}/tls/bookie-4:/etc/tidelog/tls:ro
      - bookie-4:/var/lib/tidelog

  broker-4:
    <<: *broker
    profiles: [extra]
    command: >-
      broker --zone ${EXTRA_ZONE:-a} --advertise broker-4:7650
      --advertise-client 127.0.0.1:${PORT_4:-7653} --kafka-advertise 127.0.0.1:${KAFKA_PORT_4:-9095}
    ports: ["127.0.0.1:${PORT_4:-7653}:7650", "127.0.0.1:${KAFKA_PORT_4:-9095}:9092"]
    volumes:
      - ${SECRETS:-./secrets}/tls/broker-4:/etc/tidelog/tls:ro
      - ${SECRETS:-./secrets}/admin:/etc/tidelog/admin:ro

volumes:
  minio:
  metadata-1:
  metadata-2:
  metadata-3:
  bookie-1:
  bookie-2:
  bookie-3:
  bookie-4:
