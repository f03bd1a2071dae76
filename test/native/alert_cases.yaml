# For `promtool test rules`: each alert is quiet at first, and fires once its cause has lasted.
rule_files: [../../contrib/prometheus/alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'mq_group_oldest_unread_seconds{topic="t",consumer_group="g"}', values: 0 200 900x60}
      - {series: 'mq_group_oldest_due_seconds{topic="t",consumer_group="g"}', values: 0 200 900x60}
      - {series: 'mq_group_expired_unread{topic="t",consumer_group="g"}', values: 7 7 9x60}
      - {series: 'mq_group_dead{topic="t",consumer_group="g"}', values: 0 0 2x60}
      - {series: 'mq_handler_broken{topic="t",consumer_group="g"}', values: 0 0 1x60}
      - {series: 'mq_handler_waiting{topic="t",consumer_group="g"}', values: 0 0 1x60}
      - {series: 'mq_handler_handled_total{topic="t",consumer_group="g"}', values: 1 2 3x60}
      - {series: 'mq_handler_waiting{topic="t",consumer_group="taking turns"}', values: 1x62}
      - {series: 'mq_handler_handled_total{topic="t",consumer_group="taking turns"}', values: 0+5x62}
      - {series: mq_store_disk_bytes, values: 1e10 7e10 9e10x60}
      - {series: mq_store_max_bytes, values: 1e11x62}
      - {series: mq_store_memory_bytes, values: 10 60 80x60}
      - {series: mq_store_memory_limit_bytes, values: 100x62}
      - {series: mq_store_held_bytes, values: 0 1e9 2e10x60}
      - {series: mq_store_free_bytes, values: 9e10 8e9 6e9x60}
      - {series: mq_store_min_free_bytes, values: 2e9x62}
      - {series: mq_store_healthy, values: 1 1 0x60}
    promql_expr_test:
      - expr: count(ALERTS)
        eval_time: 1m
        exp_samples: []
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 40m
        exp_samples:
          - {labels: '{alertname="MqGroupBehind"}', value: 1}
          - {labels: '{alertname="MqGroupMissedMessages"}', value: 1}
          - {labels: '{alertname="MqRetriesWaiting"}', value: 1}
          - {labels: '{alertname="MqMemoryNearlyFull"}', value: 1}
          - {labels: '{alertname="MqDeadLetters"}', value: 1}
          - {labels: '{alertname="MqHandlerBroken"}', value: 1}
          - {labels: '{alertname="MqHandlerStarved"}', value: 1}
          - {labels: '{alertname="MqStoreNearlyFull"}', value: 1}
          - {labels: '{alertname="MqDiskNearlyFull"}', value: 1}
          - {labels: '{alertname="MqDiskHeldByGroup"}', value: 1}
          - {labels: '{alertname="MqStoreUnavailable"}', value: 1}
  # On a small disk, or under a small mqstore.max_size, a quarter of the room that is left is enough.
  - interval: 1m
    input_series:
      - {series: 'mq_store_held_bytes{instance="over disk"}', values: 1.1e9x40}
      - {series: 'mq_store_free_bytes{instance="over disk"}', values: 6e9x40}
      - {series: 'mq_store_min_free_bytes{instance="over disk"}', values: 2e9x40}
      - {series: 'mq_store_held_bytes{instance="under disk"}', values: 0.9e9x40}
      - {series: 'mq_store_free_bytes{instance="under disk"}', values: 6e9x40}
      - {series: 'mq_store_min_free_bytes{instance="under disk"}', values: 2e9x40}
      - {series: 'mq_store_held_bytes{instance="over limit"}', values: 1.1e9x40}
      - {series: 'mq_store_max_bytes{instance="over limit"}', values: 8e9x40}
      - {series: 'mq_store_disk_bytes{instance="over limit"}', values: 4e9x40}
      - {series: 'mq_store_held_bytes{instance="under limit"}', values: 0.9e9x40}
      - {series: 'mq_store_max_bytes{instance="under limit"}', values: 8e9x40}
      - {series: 'mq_store_disk_bytes{instance="under limit"}', values: 4e9x40}
      - {series: 'mq_store_held_bytes{instance="none held"}', values: 0x40}
      - {series: 'mq_store_free_bytes{instance="none held"}', values: 1e9x40}
      - {series: 'mq_store_min_free_bytes{instance="none held"}', values: 2e9x40}
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="MqDiskHeldByGroup",alertstate="firing"})
        eval_time: 35m
        exp_samples:
          - {labels: '{instance="over disk"}', value: 1}
          - {labels: '{instance="over limit"}', value: 1}
