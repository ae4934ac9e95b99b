groups:
  - name: walbus
    rules:
      - alert: WalbusKafkaUnreachable
        expr: walbus_cluster_state == 2
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: 'The monitor cannot read Kafka at {{ $labels.brokers }}'
          runbook_url: docs/runbook.md#walbuskafkaunreachable
      - alert: WalbusLaneDown
        expr: walbus_lane_state == 2
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: 'Lane {{ $labels.lane }} of {{ $labels.node }} is not being published'
          runbook_url: docs/runbook.md#walbuslanedown
      - alert: WalbusLinkDown
        expr: walbus_link_state == 2
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: 'Replication from {{ $labels.provider }} to {{ $labels.subscriber }} is down'
          runbook_url: docs/runbook.md#walbuslinkdown
      - alert: WalbusTransactionHeld
        expr: walbus_apply_transaction_held == 1
        for: 15s
        labels:
          severity: critical
        annotations:
          summary: 'Subscription {{ $labels.subscription }} holds a mass delete or a truncate'
          runbook_url: docs/runbook.md#walbustransactionheld
      - alert: WalbusLinkDegraded
        expr: walbus_link_state == 1
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: 'Replication from {{ $labels.provider }} to {{ $labels.subscriber }} is behind or copying'
          runbook_url: docs/runbook.md#walbuslinkdegraded
      - alert: WalbusSlotHoldsLog
        expr: walbus_lane_slot_retained_bytes > 10e9
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: 'The slot of {{ $labels.node }} keeps over 10 GB of log'
          runbook_url: docs/runbook.md#walbusslotholdslog
      - alert: WalbusSlotNearlyLost
        expr: walbus_lane_slot_room_bytes < walbus_lane_slot_retained_bytes / 4
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: 'The slot of {{ $labels.node }} is about to be invalidated'
          runbook_url: docs/runbook.md#walbusslotnearlylost
      - alert: WalbusRetentionNearlyPassed
        expr: walbus_link_retention_left_seconds < 21600 and walbus_link_state > 0
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: 'Kafka will soon drop records that {{ $labels.subscriber }} has not applied'
          runbook_url: docs/runbook.md#walbusretentionnearlypassed
      - alert: WalbusWatermarkStuck
        expr: time() - walbus_source_complete_as_of_timestamp_seconds > 900
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: 'The data of {{ $labels.site }} on {{ $labels.subscriber }} has been incomplete for over 15 minutes'
          runbook_url: docs/runbook.md#walbuswatermarkstuck
      - alert: WalbusConflicts
        expr: sum by (subscription) (increase(walbus_apply_conflicts_total[10m])) > 0
        for: 1m
        labels:
          severity: warning
        annotations:
          summary: 'Subscription {{ $labels.subscription }} has resolved conflicts'
          runbook_url: docs/runbook.md#walbusconflicts
      - alert: WalbusArchiverFailing
        expr: sum by (instance) (increase(walbus_archiver_errors_total[2m])) > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: 'The archiver at {{ $labels.instance }} keeps failing'
          runbook_url: docs/runbook.md#walbusarchiverfailing
      - alert: WalbusMonitorMissing
        expr: absent(walbus_monitor_state)
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: 'No walbus monitor is being scraped'
          runbook_url: docs/runbook.md#walbusmonitormissing
