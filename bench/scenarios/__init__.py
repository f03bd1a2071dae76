"""The scenarios by name, in the order of the report. The first line of each one's docstring is its help."""

from typing import Callable

from ..results import Result
from ..rounds import Plan
from . import (archive, costs, dumps, footprint, growth, handlers, jobs, latency, lifetimes, once, reading, scale,
               sustained, tenancy, throughput)

SCENARIOS: dict[str, Callable[[Plan], Result]] = {
    "batch": throughput.batch,
    "batch-jsonb": throughput.batch_jsonb,
    "batch-random": throughput.batch_random,
    "batch-clients": throughput.batch_clients,
    "worker-cpu": costs.worker_cpu,
    "wal-compression": costs.wal_compression,
    "batch-written": throughput.batch_written,
    "batch-small": throughput.batch_small,
    "single": throughput.single,
    "single-async": throughput.single_async,
    "pull": throughput.pull,
    "release": throughput.release,
    "jobs": jobs.jobs,
    "jobs-batch": jobs.jobs_batch,
    "jobs-by-key": jobs.jobs_by_key,
    "waiters": jobs.waiters,
    "long-transaction": sustained.long_transaction,
    "wake": latency.wake,
    # Not after a scenario that deletes gigabytes: a disk that is discarding them stalls every flush.
    "timer": latency.timer,
    "handlers": handlers.handlers,
    "find": reading.find,
    "groups": footprint.groups,
    "queues": scale.queues,
    "store-size": scale.store_size,
    "bystander": tenancy.bystander,
    "huge-transaction": footprint.huge_transaction,
    "dump": dumps.dump_and_restore,
    "dump-memory": dumps.dump_memory,
    "delayed": scale.delayed,
    "send-once": once.send_once,
    "cancel": once.cancel,
    "bytes": footprint.bytes_per_message,
    "tail": latency.tail,
    "cold": reading.cold,
    "checkpoint": tenancy.checkpoint,
    "idle": tenancy.idle,
    "scan": reading.scan,
    "views": reading.views,
    "growth": growth.growth,
    "defaults": lifetimes.defaults,
    "archive-read": archive.archive_read,
    "archive-find": archive.archive_find,
    "archive-restart": archive.archive_restart,
    "short-topic": lifetimes.short_topic,
    "busy-worker": lifetimes.busy_worker,
    "compaction": lifetimes.compaction,
    "trickle": lifetimes.trickle,
}
