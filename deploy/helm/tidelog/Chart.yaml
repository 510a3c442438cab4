apiVersion: v2
name: tidelog
description: A message broker with logs and work queues on one stored copy, tiered to S3
type: application
version: 0.1.0
appVersion: 0.1.0
# For a pod's index as a label, ordinals that start at 1, and a pause before a stop that needs no shell.
kubeVersion: ">=1.30.0-0"
