# `promtool test rules`. Each test has series that must fire beside series that must not, with one sample a minute.
rule_files: [alerts.yaml]

tests:
  - name: lag that keeps growing fires, also when the group moves to another broker
    interval: 1m
    input_series:
      - {series: 'tidelog_group_lag_messages{job="tidelog",instance="a",group="stuck",topic="t"}', values: 0+100x20 stale}
      - {series: 'tidelog_group_lag_seconds{job="tidelog",instance="a",group="stuck",topic="t"}', values: 0+60x20 stale}
      - {series: 'tidelog_group_lag_messages{job="tidelog",instance="b",group="stuck",topic="t"}', values: _x22 2200+100x20}
      - {series: 'tidelog_group_lag_seconds{job="tidelog",instance="b",group="stuck",topic="t"}', values: _x22 1320+60x20}
      - {series: 'tidelog_group_lag_messages{job="tidelog",group="catching-up",topic="t"}', values: 9000-100x40}
      - {series: 'tidelog_group_lag_seconds{job="tidelog",group="catching-up",topic="t"}', values: 900+0x40}
      - {series: 'tidelog_group_lag_messages{job="tidelog",group="level",topic="t"}', values: 9000+0x40}
      - {series: 'tidelog_group_lag_seconds{job="tidelog",group="level",topic="t"}', values: 900+0x40}
      - {series: 'tidelog_group_lag_messages{job="tidelog",group="fresh",topic="t"}', values: 0+1x40}
      - {series: 'tidelog_group_lag_seconds{job="tidelog",group="fresh",topic="t"}', values: 1+0x40}
      - series: 'tidelog_group_lag_messages{job="tidelog",group="bursts",topic="t"}'
        values: 0+100x7 0+200x7 0+300x7 0+400x7 0+500x8
      - {series: 'tidelog_group_lag_seconds{job="tidelog",group="bursts",topic="t"}', values: 300+0x40}
    alert_rule_test:
      - {eval_time: 20m, alertname: TidelogGroupLagGrowing}
      - eval_time: 35m
        alertname: TidelogGroupLagGrowing
        exp_alerts:
          - exp_labels: {severity: warning, job: tidelog, group: stuck, topic: t}
            exp_annotations: {summary: The lag of group stuck in t keeps growing}

  - name: a growing backlog fires, unless its messages are not due
    interval: 1m
    input_series:
      - {series: 'tidelog_subscription_backlog_messages{job="tidelog",topic="t",subscription="mail"}', values: 0+50x40}
      - {series: 'tidelog_subscription_delayed_messages{job="tidelog",topic="t",subscription="mail"}', values: 0+0x40}
      - {series: 'tidelog_subscription_oldest_age_seconds{job="tidelog",topic="t",subscription="mail"}', values: 0+60x40}
      - {series: 'tidelog_subscription_backlog_messages{job="tidelog",topic="t",subscription="later"}', values: 0+50x40}
      - {series: 'tidelog_subscription_delayed_messages{job="tidelog",topic="t",subscription="later"}', values: 0+50x40}
      - {series: 'tidelog_subscription_oldest_age_seconds{job="tidelog",topic="t",subscription="later"}', values: 0+60x40}
    alert_rule_test:
      - {eval_time: 20m, alertname: TidelogBacklogGrowing}
      - eval_time: 35m
        alertname: TidelogBacklogGrowing
        exp_alerts:
          - exp_labels: {severity: warning, job: tidelog, topic: t, subscription: mail}
            exp_annotations: {summary: The backlog of subscription mail of t keeps growing}

  - name: unread messages fire in the last quarter of their retention, however long that is
    interval: 1m
    input_series:
      - {series: 'tidelog_group_retention_left_seconds{job="tidelog",group="slow",topic="hour"}', values: 3600-60x55}
      - {series: 'tidelog_group_lag_seconds{job="tidelog",group="slow",topic="hour"}', values: 0+60x55}
      - {series: 'tidelog_group_retention_left_seconds{job="tidelog",group="quick",topic="minutes"}', values: 295+0x55}
      - {series: 'tidelog_group_lag_seconds{job="tidelog",group="quick",topic="minutes"}', values: 5+0x55}
      - {series: 'tidelog_group_lag_seconds{job="tidelog",group="slow",topic="forever"}', values: 900000+60x55}
    alert_rule_test:
      - {eval_time: 44m, alertname: TidelogUnreadNearRetention}
      - eval_time: 50m
        alertname: TidelogUnreadNearRetention
        exp_alerts:
          - exp_labels: {severity: critical, job: tidelog, group: slow, topic: hour}
            exp_annotations: {summary: Retention removes messages of hour that group slow has not read in 10m 0s}

  - name: missed messages fire even if they show only briefly, and old ones do not
    interval: 1m
    input_series:
      - {series: 'tidelog_group_missed_messages{job="tidelog",group="g",topic="t"}', values: 0+0x4 70 0+0x30}
      - {series: 'tidelog_subscription_removed_messages{job="tidelog",topic="t",subscription="s"}', values: 9+0x4 70+0x30}
    alert_rule_test:
      - {eval_time: 4m, alertname: TidelogGroupMissedMessages}
      - {eval_time: 4m, alertname: TidelogSubscriptionMissedMessages}
      - eval_time: 10m
        alertname: TidelogGroupMissedMessages
        exp_alerts:
          - exp_labels: {severity: critical, job: tidelog, group: g, topic: t}
            exp_annotations: {summary: Retention has removed messages of t that group g had not read}
      - eval_time: 10m
        alertname: TidelogSubscriptionMissedMessages
        exp_alerts:
          - exp_labels: {severity: critical, job: tidelog, topic: t, subscription: s}
            exp_annotations: {summary: Retention has removed messages of t that subscription s had not settled}
      - {eval_time: 25m, alertname: TidelogGroupMissedMessages}
      - {eval_time: 25m, alertname: TidelogSubscriptionMissedMessages}

  - name: dead letters fire until they are redriven
    interval: 1m
    input_series:
      - {series: 'tidelog_group_dead_letters{job="tidelog",group="g"}', values: 0 3+0x10 0+0x10}
      - {series: 'tidelog_subscription_dead_letters{job="tidelog",topic="t",subscription="s"}', values: 0 2+0x10 0+0x10}
    alert_rule_test:
      - eval_time: 10m
        alertname: TidelogGroupDeadLetters
        exp_alerts:
          - exp_labels: {severity: warning, job: tidelog, group: g}
            exp_annotations: {summary: "Group g has dead letters: 3"}
      - eval_time: 10m
        alertname: TidelogSubscriptionDeadLetters
        exp_alerts:
          - exp_labels: {severity: warning, job: tidelog, topic: t, subscription: s}
            exp_annotations: {summary: "Subscription s of t has dead letters: 2"}
      - {eval_time: 15m, alertname: TidelogGroupDeadLetters}
      - {eval_time: 15m, alertname: TidelogSubscriptionDeadLetters}

  - name: letters that stay stuck fire, and those that wait for a moment do not
    interval: 1m
    input_series:
      - {series: 'tidelog_subscription_stuck_messages{job="tidelog",topic="t",subscription="s"}', values: 4+0x20}
      - {series: 'tidelog_subscription_stuck_messages{job="tidelog",topic="t",subscription="brief"}', values: 4+0x3 0+0x17}
    alert_rule_test:
      - {eval_time: 9m, alertname: TidelogSubscriptionLettersStuck}
      - eval_time: 12m
        alertname: TidelogSubscriptionLettersStuck
        exp_alerts:
          - exp_labels: {severity: warning, job: tidelog, topic: t, subscription: s}
            exp_annotations: {summary: "Subscription s of t cannot move dead letters: 4"}

  - name: one old transaction fires, also when its coordinator moves, and a row of short ones does not
    interval: 1m
    input_series:
      - {series: 'tidelog_broker_oldest_transaction_seconds{job="tidelog",instance="a"}', values: 0+60x10 0+0x20}
      - {series: 'tidelog_broker_oldest_transaction_seconds{job="tidelog",instance="b"}', values: 0+0x10 660+60x9 0+0x10}
      - {series: 'tidelog_broker_oldest_transaction_seconds{job="tidelog-busy"}', values: 0+60x9 0+60x9 0+60x9}
    alert_rule_test:
      - {eval_time: 14m, alertname: TidelogTransactionOpenTooLong}
      - eval_time: 17m
        alertname: TidelogTransactionOpenTooLong
        exp_alerts:
          - exp_labels: {severity: warning, job: tidelog}
            exp_annotations: {summary: "A transaction in tidelog has held readers back for 17m 0s"}
      - {eval_time: 25m, alertname: TidelogTransactionOpenTooLong}

  - name: missing copies fire once for a cluster, and not while repair makes them in time
    interval: 1m
    input_series:
      - {series: 'tidelog_cluster_missing_copies{job="tidelog",instance="a"}', values: 7+0x20}
      - {series: 'tidelog_cluster_missing_copies{job="tidelog",instance="b"}', values: 7+0x20}
      - {series: 'tidelog_cluster_missing_copies{job="tidelog-repaired"}', values: 7+0x12 0+0x8}
    alert_rule_test:
      - {eval_time: 12m, alertname: TidelogTooFewCopies}
      - eval_time: 16m
        alertname: TidelogTooFewCopies
        exp_alerts:
          - exp_labels: {severity: critical, job: tidelog}
            exp_annotations: {summary: "Copies of segments are missing in tidelog: 7"}

  - name: tiering is behind when it is slow or stands still, and not when it is busy or idle
    interval: 1m
    input_series:
      - {series: 'tidelog_cluster_tiering_lag_bytes{job="tidelog-slow"}', values: 8589934592+0x25}
      - {series: 'tidelog_cluster_tiered_bytes{job="tidelog-slow"}', values: 0+1000x25}
      - {series: 'tidelog_cluster_tiering_lag_bytes{job="tidelog-stuck"}', values: 1048576+0x25}
      - {series: 'tidelog_cluster_tiered_bytes{job="tidelog-stuck"}', values: 5000+0x25}
      - {series: 'tidelog_cluster_tiering_lag_bytes{job="tidelog-busy"}', values: 536870912+0x25}
      - {series: 'tidelog_cluster_tiered_bytes{job="tidelog-busy"}', values: 0+1000x25}
      - {series: 'tidelog_cluster_tiering_lag_bytes{job="tidelog-idle"}', values: 0+0x25}
      - {series: 'tidelog_cluster_tiered_bytes{job="tidelog-idle"}', values: 5000+0x25}
    alert_rule_test:
      - {eval_time: 10m, alertname: TidelogTieringBehind}
      - eval_time: 20m
        alertname: TidelogTieringBehind
        exp_alerts:
          - exp_labels: {severity: warning, job: tidelog-slow}
            exp_annotations: {summary: 8GiB wait to be tiered in tidelog-slow}
          - exp_labels: {severity: warning, job: tidelog-stuck}
            exp_annotations: {summary: 1MiB wait to be tiered in tidelog-stuck}

  - name: a store that fails for long fires, and a short outage does not
    interval: 1m
    input_series:
      - {series: 'tidelog_cluster_tiering_failing{job="tidelog"}', values: 1+0x15}
      - {series: 'tidelog_cluster_tiering_failing{job="tidelog-brief"}', values: 1+0x5 0+0x10}
    alert_rule_test:
      - {eval_time: 5m, alertname: TidelogTieringFailing}
      - eval_time: 12m
        alertname: TidelogTieringFailing
        exp_alerts:
          - exp_labels: {severity: critical, job: tidelog}
            exp_annotations: {summary: Tiering fails in tidelog}

  - name: a snapshot that is long overdue fires, and one that is stored in the end does not
    interval: 1m
    input_series:
      - {series: 'tidelog_cluster_snapshot_overdue_seconds{job="tidelog"}', values: 0+60x15}
      - {series: 'tidelog_cluster_snapshot_overdue_seconds{job="tidelog-brief"}', values: 0+60x8 0+0x7}
    alert_rule_test:
      - {eval_time: 9m, alertname: TidelogSnapshotOverdue}
      - eval_time: 12m
        alertname: TidelogSnapshotOverdue
        exp_alerts:
          - exp_labels: {severity: critical, job: tidelog}
            exp_annotations: {summary: The catalog of tidelog has not been stored in its bucket for over 10 minutes}

  - name: a disk that stays nearly full fires, and one that tiering frees does not
    interval: 1m
    input_series:
      - {series: 'tidelog_bookie_free_bytes{job="tidelog",instance="full"}', values: 10+0x10}
      - {series: 'tidelog_bookie_used_bytes{job="tidelog",instance="full"}', values: 90+0x10}
      - {series: 'tidelog_bookie_free_bytes{job="tidelog",instance="roomy"}', values: 16+0x10}
      - {series: 'tidelog_bookie_used_bytes{job="tidelog",instance="roomy"}', values: 84+0x10}
      - {series: 'tidelog_bookie_free_bytes{job="tidelog",instance="freed"}', values: 10+0x3 60+0x7}
      - {series: 'tidelog_bookie_used_bytes{job="tidelog",instance="freed"}', values: 90+0x3 40+0x7}
    alert_rule_test:
      - {eval_time: 3m, alertname: TidelogDiskNearlyFull}
      - eval_time: 6m
        alertname: TidelogDiskNearlyFull
        exp_alerts:
          - exp_labels: {severity: warning, job: tidelog, instance: full}
            exp_annotations: {summary: Bookie full has 10% of its space left}

  - name: a read-only or damaged bookie fires, and one that has only restarted does not
    interval: 1m
    input_series:
      - {series: 'tidelog_bookie_writable{job="tidelog",instance="bad"}', values: 1 0+0x5}
      - {series: 'tidelog_bookie_writable{job="tidelog",instance="restarted"}', values: 1 0 1+0x4}
      - {series: 'tidelog_bookie_damaged_entries_total{job="tidelog",instance="bad"}', values: 0 0 1+0x4}
      - {series: 'tidelog_bookie_damaged_entries_total{job="tidelog",instance="restarted"}', values: 4 0+0x5}
    alert_rule_test:
      - {eval_time: 1m, alertname: TidelogBookieReadOnly}
      - {eval_time: 1m, alertname: TidelogDamagedEntries}
      - eval_time: 4m
        alertname: TidelogBookieReadOnly
        exp_alerts:
          - exp_labels: {severity: critical, job: tidelog, instance: bad}
            exp_annotations: {summary: Bookie bad takes no messages}
      - eval_time: 4m
        alertname: TidelogDamagedEntries
        exp_alerts:
          - exp_labels: {severity: warning, job: tidelog, instance: bad}
            exp_annotations: {summary: Bookie bad has found damage on its disk}

  - name: a node that stays down fires, and a restart does not
    interval: 1m
    input_series:
      - {series: 'up{job="tidelog/prod/logs",instance="gone"}', values: 0+0x12}
      - {series: 'up{job="tidelog/prod/logs",instance="restarted"}', values: 0 0 1+0x10}
      - {series: 'up{job="postgres",instance="other"}', values: 0+0x12}
      - {series: 'tidelog_cluster_problems{job="tidelog"}', values: 1+0x12}
      - {series: 'tidelog_cluster_problems{job="tidelog-restarted"}', values: 1 1 0+0x10}
    alert_rule_test:
      - {eval_time: 1m, alertname: TidelogNodeDown}
      - {eval_time: 1m, alertname: TidelogClusterDegraded}
      - eval_time: 11m
        alertname: TidelogNodeDown
        exp_alerts:
          - exp_labels: {severity: warning, job: tidelog/prod/logs, instance: gone}
            exp_annotations: {summary: gone cannot be scraped}
      - eval_time: 11m
        alertname: TidelogClusterDegraded
        exp_alerts:
          - exp_labels: {severity: warning, job: tidelog}
            exp_annotations: {summary: tidelog is degraded}

  - name: having no leader fires, and an election does not
    interval: 1m
    input_series:
      - {series: 'tidelog_metadata_leader{job="tidelog",instance="a"}', values: 1 0+0x12}
      - {series: 'tidelog_metadata_leader{job="tidelog",instance="b"}', values: 0 0 1+0x4 0+0x6}
    alert_rule_test:
      - {eval_time: 1m, alertname: TidelogNoMetadataLeader}
      - {eval_time: 6m, alertname: TidelogNoMetadataLeader}
      - eval_time: 10m
        alertname: TidelogNoMetadataLeader
        exp_alerts:
          - exp_labels: {severity: critical, job: tidelog}
            exp_annotations: {summary: The metadata nodes of tidelog have no leader}

  - name: it fires when the last broker stops reporting
    interval: 1m
    input_series:
      - {series: 'tidelog_metadata_term{job="tidelog"}', values: 1+0x20}
      - {series: 'tidelog_cluster_problems{job="tidelog",instance="a"}', values: 0 stale}
      - {series: 'tidelog_cluster_problems{job="tidelog",instance="b"}', values: 0+0x10 stale}
    alert_rule_test:
      - {eval_time: 10m, alertname: TidelogNoBrokerReports}
      - eval_time: 17m
        alertname: TidelogNoBrokerReports
        exp_alerts:
          - exp_labels: {severity: critical, job: tidelog}
            exp_annotations: {summary: No broker of tidelog reports metrics}

  - name: a certificate fires in its last two weeks, until it is renewed
    interval: 1m
    input_series:
      - {series: 'tidelog_certificate_expiry_timestamp_seconds{job="tidelog",instance="a"}', values: 864000+0x20 31536000}
      - {series: 'tidelog_certificate_expiry_timestamp_seconds{job="tidelog",instance="b"}', values: 1296000+0x21}
    alert_rule_test:
      - eval_time: 20m
        alertname: TidelogCertificateExpiring
        exp_alerts:
          - exp_labels: {severity: warning, job: tidelog, instance: a}
            exp_annotations: {summary: The certificate of a expires within 14 days}
      - {eval_time: 21m, alertname: TidelogCertificateExpiring}
