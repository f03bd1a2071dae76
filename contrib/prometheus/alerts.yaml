# Alert rules over the metrics of queries.yaml. Adjust the thresholds to your load.
groups:
  - name: mqstore
    rules:
      - alert: MqGroupBehind
        expr: mq_group_oldest_unread_seconds > 300
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.consumer_group }} is more than 5 minutes behind on {{ $labels.topic }}"

      - alert: MqRetriesWaiting
        expr: mq_group_oldest_due_seconds > 300
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Nobody pulls the retries and expired leases of {{ $labels.consumer_group }} on {{ $labels.topic }}"

      - alert: MqGroupMissedMessages
        expr: delta(mq_group_expired_unread[1h]) > 0
        labels: {severity: critical}
        annotations:
          summary: "Messages of {{ $labels.topic }} expired before {{ $labels.consumer_group }} read them"

      - alert: MqDeadLetters
        expr: mq_group_dead > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.consumer_group }} has {{ $value }} dead letters on {{ $labels.topic }}"

      - alert: MqHandlerBroken
        expr: mq_handler_broken == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "The handler of {{ $labels.consumer_group }} on {{ $labels.topic }} cannot be called; see mq_handlers"

      - alert: MqHandlerStarved
        expr: min_over_time(mq_handler_waiting[10m]) == 1 and increase(mq_handler_handled_total[10m]) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The handler of {{ $labels.consumer_group }} on {{ $labels.topic }} has work, but gets no process"

      - alert: MqStoreNearlyFull
        expr: mq_store_disk_bytes / mq_store_max_bytes > 0.8
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The store is past 80% of mqstore.max_size

      - alert: MqMemoryNearlyFull
        expr: mq_store_memory_bytes / mq_store_memory_limit_bytes > 0.7
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The store uses more than 70% of mqstore.shared_memory; mq_status shows for what

      - alert: MqDiskNearlyFull
        expr: mq_store_free_bytes - mq_store_min_free_bytes < 5 * 1024 ^ 3
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Less than 5 GB is left before mqstore.min_free_disk stops sends

      - alert: MqDiskHeldByGroup
        expr: >-
          mq_store_held_bytes > 0 and (mq_store_held_bytes > 10 * 1024 ^ 3
          or mq_store_held_bytes > (mq_store_free_bytes - mq_store_min_free_bytes) / 4
          or mq_store_held_bytes > (mq_store_max_bytes - mq_store_disk_bytes) / 4)
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: A group that is behind keeps 10 GB, or a quarter of the room left, past retention; mq_status names it

      - alert: MqStoreUnavailable
        expr: mq_store_healthy == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: The store is full, damaged, missing, refused, rebuilding or without its worker; see mq_status
