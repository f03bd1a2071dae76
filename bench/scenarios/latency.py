"""How long one message takes."""

import random
import select
import time
from functools import partial
from typing import Callable

from harness import Connection
from psycopg.pq.abc import PGresult

from ..contestants import InPostgres, MqStore, SqlQueue
from ..lineup import lineup, stores
from ..pgbench import Script
from ..results import Figure, Result, Samples, Target
from ..rounds import Plan, expect, interleave, percentile
from ..workload import PULL_BATCH, SINGLE

WAKE_RATE = 500
TAIL_RATE = 5000
PATIENCE_S = 10
WAIT = f"SELECT mq_wait('events', 'readers', '{PATIENCE_S} s')"
# The key tells the consumer when the message was sent: just before its commit.
CLOCK_KEY = "extract(epoch FROM clock_timestamp())::text"
# Small enough for every kind of file to roll in each round.
ROLLING = {"mqstore.commitlog_file_size": "8MB", "mqstore.consumequeue_file_entries": 1000,
           "mqstore.index_slots": 10_000, "mqstore.index_entries": 20_000}


def percentiles(latencies: dict[str, list[list[float]]], percent: float) -> Samples:
    return {name: [percentile(values, percent) for values in rounds] for name, rounds in latencies.items()}


def next_from_store(db: Connection) -> PGresult:
    return db.pgconn.exec_(b"EXECUTE wait; EXECUTE pull")


def next_from_table(db: Connection) -> PGresult:
    while not list(iter(db.pgconn.notifies, None)) and select.select([db.pgconn.socket], [], [], PATIENCE_S)[0]:
        db.pgconn.consume_input()
    return db.pgconn.exec_prepared(b"pull", None)


def consume(db: Connection, next_rows: Callable[[Connection], PGresult], messages: int) -> list[float]:
    """Milliseconds from each send to its row. Calls libpq directly, to keep Python's share small."""
    latencies: list[float] = []
    deadline = time.time() + messages / WAKE_RATE + PATIENCE_S
    while len(latencies) < messages and time.time() < deadline:
        rows = next_rows(db)
        now = time.time()
        latencies += [(now - float(rows.get_value(row, 1) or "")) * 1000 for row in range(rows.ntuples)]
    expect("messages received", len(latencies), messages)
    return latencies


def wake_turn(queue: SqlQueue, messages: int) -> list[float]:
    send = queue.SEND.format(body=":body::text", key=CLOCK_KEY, source="")
    with queue.cluster.connect() as db:
        db.execute(f"PREPARE pull AS {queue.PULL.format(limit=10 * PULL_BATCH)}")
        if isinstance(queue, MqStore):
            db.execute(f"PREPARE wait AS {WAIT}")
            next_rows = next_from_store
        else:
            db.execute("LISTEN events")
            send += " RETURNING pg_notify('events', '')"
            next_rows = next_from_table
        # The first messages meet two new backends with empty caches.
        unmeasured = 20
        producer = Script(queue.cluster, send, variables={"body": SINGLE.bodies.typical})
        with producer.start(f"--rate={WAKE_RATE}", f"--transactions={unmeasured + messages}") as run:
            latencies = consume(db, next_rows, unmeasured + messages)
            run.finish()
    queue.reset()
    return latencies[unmeasured:]


def wake(plan: Plan) -> Result:
    """From a commit to a waiting consumer's rows, against a table with LISTEN and NOTIFY."""
    messages = max(1, int(WAKE_RATE * plan.seconds(2)))
    with lineup(plan.rivals("table")) as queues:
        latencies = interleave({name: partial(wake_turn, queue, messages) for name, queue in queues.items()},
                               plan.rounds(15))
    return Result([Figure(f"Commit to a waiting consumer's rows, {WAKE_RATE} a second, {label}", "ms",
                          percentiles(latencies, percent), [Target("table", at_most=1)])
                   for label, percent in (("median", 50), ("99th percentile", 99))])


def tail_turn(contestant: InPostgres, seconds: float) -> list[float]:
    transactions = max(1, int(TAIL_RATE * seconds / SINGLE.clients))
    script = contestant.send_script(SINGLE)
    contestant.next_key += transactions * SINGLE.messages
    with script.start(f"--rate={TAIL_RATE}", f"--transactions={transactions}", "--log") as run:
        time.sleep(seconds / 2)
        contestant.db.execute("CHECKPOINT")
        run.finish()
        latencies = run.latencies_ms()
    contestant.reset()
    return latencies


def tail(plan: Plan) -> Result:
    """The 99.9th percentile of send latency, across file rolls and checkpoints."""
    with lineup(plan.rivals("table", "WAL"), settings=ROLLING) as contestants:
        turns = {name: partial(tail_turn, each, plan.seconds(2.5)) for name, each in contestants.items()}
        turns["mqstore"]()
        latencies = interleave(turns, plan.rounds())
    return Result([Figure(f"Send latency across file rolls and checkpoints, {TAIL_RATE:,} × {SINGLE.size_text} "
                          f"a second, {SINGLE.clients_text}, {label}", "ms", percentiles(latencies, percent))
                   for label, percent in (("median", 50), ("99.9th percentile", 99.9))])


def lateness_ms(store: MqStore) -> float:
    # Delays vary, so that they cannot fall in step with a periodic wake-up.
    due = store.db.value("SELECT clock_timestamp() + %s * interval '1 s'", [random.uniform(0.05, 0.4)])
    store.db.execute("SELECT mq_send('events', 'due', deliver_at => %s)", [due])
    while store.db.value(WAIT):
        for pulled_at in store.db.column("SELECT clock_timestamp() FROM mq_pull('events', 'readers')"):
            if pulled_at < due:
                raise RuntimeError(f"a message due at {due} came at {pulled_at}")
            return (pulled_at - due).total_seconds() * 1000
    raise RuntimeError(f"a message due at {due} never came")


def timer(plan: Plan) -> Result:
    """How late a delayed message reaches a waiting consumer on an idle server."""
    with stores("mqstore") as named:
        lateness = [lateness_ms(named["mqstore"]) for _ in range(5 * plan.rounds())]
    return Result([
        Figure("How late a delay fires on an idle server", "ms", {"mqstore": lateness}),
        Figure(f"How late a delay fires on an idle server, worst of {len(lateness)}", "ms",
               {"mqstore": [max(lateness)]}, [Target(at_most=50)])])
