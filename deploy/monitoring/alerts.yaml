# Prometheus rules for Tidelog. docs/alerts.md says what to do about each.
#
# All nodes of a cluster share one `job`, whose name starts with "tidelog". Every broker reports the cluster's gauges, and
# a group or a subscription moves between brokers, so the rules take the maximum and drop `instance`.
groups:
  - name: tidelog-consumers
    rules:
      # Compares the lowest lag of two windows, so bursts that are worked off do not count.
      - alert: TidelogGroupLagGrowing
        expr: |
          min_over_time((max by (job, group, topic) (tidelog_group_lag_messages))[10m:1m])
            > min_over_time((max by (job, group, topic) (tidelog_group_lag_messages))[10m:1m] offset 10m)
          and max by (job, group, topic) (max_over_time(tidelog_group_lag_seconds[2m])) > 60
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The lag of group {{ $labels.group }} in {{ $labels.topic }} keeps growing"

      - alert: TidelogBacklogGrowing
        expr: |
          min_over_time((max by (job, topic, subscription) (
            tidelog_subscription_backlog_messages - tidelog_subscription_delayed_messages))[10m:1m])
          > min_over_time((max by (job, topic, subscription) (
            tidelog_subscription_backlog_messages - tidelog_subscription_delayed_messages))[10m:1m] offset 10m)
          and max by (job, topic, subscription) (max_over_time(tidelog_subscription_oldest_age_seconds[2m])) > 60
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The backlog of subscription {{ $labels.subscription }} of {{ $labels.topic }} keeps growing"

      # Three quarters of the oldest unread message's time are over, whether retention is an hour or a month.
      - alert: TidelogUnreadNearRetention
        expr: |
          max by (job, group, topic) (
            tidelog_group_retention_left_seconds and tidelog_group_retention_left_seconds < tidelog_group_lag_seconds / 3)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: >-
            Retention removes messages of {{ $labels.topic }} that group {{ $labels.group }} has not read
            in {{ $value | humanizeDuration }}

      - alert: TidelogGroupMissedMessages
        expr: max by (job, group, topic) (max_over_time(tidelog_group_missed_messages[15m])) > 0
        labels: {severity: critical}
        annotations:
          summary: "Retention has removed messages of {{ $labels.topic }} that group {{ $labels.group }} had not read"

      - alert: TidelogSubscriptionMissedMessages
        expr: delta((max by (job, topic, subscription) (tidelog_subscription_removed_messages))[15m:1m]) > 0
        labels: {severity: critical}
        annotations:
          summary: >-
            Retention has removed messages of {{ $labels.topic }} that subscription {{ $labels.subscription }}
            had not settled

      - alert: TidelogGroupDeadLetters
        expr: max by (job, group) (max_over_time(tidelog_group_dead_letters[2m])) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Group {{ $labels.group }} has dead letters: {{ $value }}"

      - alert: TidelogSubscriptionDeadLetters
        expr: max by (job, topic, subscription) (max_over_time(tidelog_subscription_dead_letters[2m])) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Subscription {{ $labels.subscription }} of {{ $labels.topic }} has dead letters: {{ $value }}"

      - alert: TidelogSubscriptionLettersStuck
        expr: max by (job, topic, subscription) (max_over_time(tidelog_subscription_stuck_messages[2m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Subscription {{ $labels.subscription }} of {{ $labels.topic }} cannot move dead letters: {{ $value }}"

      # A transaction's age survives the move of its coordinator. The default timeout ends one long before this.
      - alert: TidelogTransactionOpenTooLong
        expr: max by (job) (max_over_time(tidelog_broker_oldest_transaction_seconds[2m])) > 15 * 60
        labels: {severity: warning}
        annotations:
          summary: "A transaction in {{ $labels.job }} has held readers back for {{ $value | humanizeDuration }}"

  - name: tidelog-storage
    rules:
      # Repair starts by itself 10 minutes after a bookie went down.
      - alert: TidelogTooFewCopies
        expr: max by (job) (tidelog_cluster_missing_copies) > 0
        for: 15m
        labels: {severity: critical}
        annotations:
          summary: "Copies of segments are missing in {{ $labels.job }}: {{ $value }}"

      # Either much waits all the time, or something waits and the bucket has not changed.
      - alert: TidelogTieringBehind
        expr: |
          max by (job) (tidelog_cluster_tiering_lag_bytes) > 4 * 1024 ^ 3
          or (
            max by (job) (tidelog_cluster_tiering_lag_bytes) > 0
            and changes((max by (job) (tidelog_cluster_tiered_bytes))[5m:1m]) == 0
          )
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanize1024 }}B wait to be tiered in {{ $labels.job }}"

      - alert: TidelogTieringFailing
        expr: max by (job) (tidelog_cluster_tiering_failing) > 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "Tiering fails in {{ $labels.job }}"

      - alert: TidelogSnapshotOverdue
        expr: max by (job) (tidelog_cluster_snapshot_overdue_seconds) > 600
        labels: {severity: critical}
        annotations:
          summary: "The catalog of {{ $labels.job }} has not been stored in its bucket for over 10 minutes"

      - alert: TidelogDiskNearlyFull
        expr: tidelog_bookie_free_bytes / (tidelog_bookie_free_bytes + tidelog_bookie_used_bytes) < 0.15
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Bookie {{ $labels.instance }} has {{ $value | humanizePercentage }} of its space left"

      - alert: TidelogBookieReadOnly
        expr: tidelog_bookie_writable == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "Bookie {{ $labels.instance }} takes no messages"

      - alert: TidelogDamagedEntries
        expr: increase(tidelog_bookie_damaged_entries_total[1h]) > 0
        labels: {severity: warning}
        annotations:
          summary: "Bookie {{ $labels.instance }} has found damage on its disk"

  - name: tidelog-nodes
    rules:
      - alert: TidelogNodeDown
        expr: up{job=~"tidelog.*"} == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot be scraped"

      - alert: TidelogNoMetadataLeader
        expr: max by (job) (tidelog_metadata_leader) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "The metadata nodes of {{ $labels.job }} have no leader"

      - alert: TidelogClusterDegraded
        expr: max by (job) (tidelog_cluster_problems) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job }} is degraded"

      # Most rules above are silent then.
      - alert: TidelogNoBrokerReports
        expr: count by (job) (tidelog_metadata_term) unless count by (job) (tidelog_cluster_problems)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "No broker of {{ $labels.job }} reports metrics"

      - alert: TidelogCertificateExpiring
        expr: tidelog_certificate_expiry_timestamp_seconds - time() < 14 * 86400
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The certificate of {{ $labels.instance }} expires within 14 days"
