# For prometheus-postgres-exporter --extend.query-path. See docs/monitoring.md.

mq_topic:
  query: |
    SELECT current_database() AS datname, topic, messages, bytes, delayed
    FROM mq_topics
  metrics:
    - datname: {usage: LABEL, description: Database}
    - topic: {usage: LABEL, description: Topic}
    - messages: {usage: GAUGE, description: Messages that the topic still holds}
    - bytes: {usage: GAUGE, description: Commitlog bytes of those messages}
    - delayed: {usage: GAUGE, description: Delayed messages that are not yet due}

mq_group:
  query: |
    SELECT current_database() AS datname, topic, consumer_group, lag, leased, retrying, dead, expired_unread,
           coalesce(extract(epoch FROM oldest_unread_age), 0)::float8 AS oldest_unread_seconds,
           coalesce(extract(epoch FROM oldest_due_age), 0)::float8 AS oldest_due_seconds
    FROM mq_groups
  metrics:
    - datname: {usage: LABEL, description: Database}
    - topic: {usage: LABEL, description: Topic}
    - consumer_group: {usage: LABEL, description: Consumer group}
    - lag: {usage: GAUGE, description: Messages ahead of the group before filtering}
    - leased: {usage: GAUGE, description: Messages under a lease}
    - retrying: {usage: GAUGE, description: Messages waiting for another attempt}
    - dead: {usage: GAUGE, description: Dead letters}
    - expired_unread: {usage: GAUGE, description: Messages that expired before the group read them}
    - oldest_unread_seconds: {usage: GAUGE, description: Age of the oldest unread message or 0}
    - oldest_due_seconds: {usage: GAUGE, description: How long a retry or expired lease has waited for a pull or 0}

mq_handler:
  query: |
    SELECT current_database() AS datname, topic, consumer_group, (state = 'broken')::int AS broken,
           (state = 'waiting')::int AS waiting, handled AS handled_total, failed AS failed_total
    FROM mq_handlers
  metrics:
    - datname: {usage: LABEL, description: Database}
    - topic: {usage: LABEL, description: Topic}
    - consumer_group: {usage: LABEL, description: Consumer group}
    - broken: {usage: GAUGE, description: 1 if the function is missing or may not be executed}
    - waiting: {usage: GAUGE, description: 1 if the group has work and no process}
    - handled_total: {usage: COUNTER, description: Messages handled}
    - failed_total: {usage: COUNTER, description: Failures of messages}

# The store is shared by the cluster, so these come from the first database only.
mq_store:
  master: true
  query: |
    SELECT (state IN ('open', 'standby', 'absent'))::int AS healthy, disk_bytes, held_bytes, free_bytes,
           pg_size_bytes(current_setting('mqstore.min_free_disk')) AS min_free_bytes,
           nullif(pg_size_bytes(current_setting('mqstore.max_size')), -1) AS max_bytes,
           messages_sent AS messages_sent_total, bytes_sent AS sent_bytes_total,
           messages_pulled AS messages_pulled_total, bytes_pulled AS pulled_bytes_total,
           ring_waits AS ring_waits_total, memory_limit AS memory_limit_bytes,
           memory_topics + memory_consumers + memory_pending + memory_ids
               + memory_filters + memory_removals AS memory_bytes
    FROM mq_status
  metrics:
    - healthy: {usage: GAUGE, description: 0 unless the store is whole and takes sends or is a standby's}
    - free_bytes: {usage: GAUGE, description: Free space on the store's filesystem or NaN on a standby}
    - min_free_bytes: {usage: GAUGE, description: mqstore.min_free_disk}
    - disk_bytes: {usage: GAUGE, description: Bytes in use in the store's files}
    - held_bytes: {usage: GAUGE, description: Bytes of one topic kept past retention for a group that is behind}
    - max_bytes: {usage: GAUGE, description: mqstore.max_size or NaN without a limit}
    - memory_limit_bytes: {usage: GAUGE, description: mqstore.shared_memory}
    - memory_bytes: {usage: GAUGE, description: How much of that is in use}
    - messages_sent_total: {usage: COUNTER, description: Messages sent}
    - sent_bytes_total: {usage: COUNTER, description: Bytes sent}
    - messages_pulled_total: {usage: COUNTER, description: Messages pulled}
    - pulled_bytes_total: {usage: COUNTER, description: Bytes pulled}
    - ring_waits_total: {usage: COUNTER, description: Times that a commit waited for the worker to make room}
