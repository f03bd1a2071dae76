"""Large pulls whose rows stay inside the server."""

from functools import partial

from ..contestants import MqStore, SqlQueue, Table
from ..job_queues import LEASE
from ..machine import cpu_seconds
from ..results import Figure, Result, Target
from ..rounds import Plan, expect, interleave
from ..server import server
from ..workload import LARGE

MESSAGES = 20_000
FREE = "SELECT id FROM events WHERE leased_until IS NULL ORDER BY id LIMIT {limit} FOR UPDATE SKIP LOCKED"
USE = "SELECT count(*), sum(octet_length(body)) FROM"
PULLS = {
    "Pull": {"mqstore": f"{USE} mq_pull('events', 'readers', {{limit}})",
             "table": f"WITH pulled AS (DELETE FROM events WHERE id = ANY (ARRAY({FREE})) RETURNING body) "
                      f"{USE} pulled"},
    "Lease": {"mqstore": f"{USE} mq_pull('events', 'readers', {{limit}}, {LEASE})",
              "table": f"WITH leased AS (UPDATE events SET leased_until = now() + {LEASE} "
                       f"WHERE id = ANY (ARRAY({FREE})) RETURNING body) {USE} leased"}}
TARGETS = {"Pull": 5, "Lease": 1.6}


def turn(queue: SqlQueue, query: str, messages: int) -> float:
    """Messages for each second of the backend's CPU time, the commit included."""
    if isinstance(queue, MqStore):
        queue.rewind()
    else:
        queue.db.execute("TRUNCATE events")
    queue.stock(messages)
    queue.make_readable()
    pid = queue.db.info.backend_pid
    before = cpu_seconds(pid)
    pulled, _ = queue.db.row(query.format(limit=messages))
    seconds = cpu_seconds(pid) - before
    expect("messages pulled", pulled, messages)
    return messages / seconds


def large(plan: Plan) -> Result:
    """Pull, and lease, 20,000 order events in one statement."""
    messages = max(plan.size(MESSAGES), LARGE.messages)
    figures = []
    with server() as cluster:
        queues: dict[str, SqlQueue] = {"mqstore": MqStore(cluster), "table": Table(cluster)}
        cluster.execute("ALTER TABLE events ADD leased_until timestamptz")
        for work, queries in PULLS.items():
            turns = {name: partial(turn, queue, queries[name], messages) for name, queue in queues.items()}
            interleave(turns, 1)
            figures.append(Figure(f"{work} {messages:,} × {LARGE.size_text} inside the server, by CPU time", "msg/s",
                                  interleave(turns, plan.rounds(9)), [Target("table", at_least=TARGETS[work])]))
    return Result(figures)
