"""Consumers that the server runs itself."""

import time
from functools import partial

from harness import wait_until

from ..contestants import MqStore
from ..lineup import lineup
from ..machine import cpu_seconds
from ..pgbench import Script
from ..results import Figure, Result, Target
from ..rounds import Plan, expect, interleave, percentile, race
from ..server import settle
from ..workload import LARGE, SINGLE

BUSY_RATE = 500
BATCH = 100
PROCESSES = "SELECT pid FROM pg_stat_activity WHERE backend_type = 'mqstore handler'"

# The key is when the message was sent: just before its commit.
SEND = "SELECT mq_send('timed', {}, key => extract(epoch FROM clock_timestamp())::text)"
SCHEMA = f"""
CREATE TABLE latencies (n serial, ms float8);
CREATE FUNCTION time_it(m mq_message) RETURNS void LANGUAGE plpgsql AS $$ BEGIN
    INSERT INTO latencies (ms) VALUES ((extract(epoch FROM clock_timestamp()) - m.key::numeric) * 1000); END $$;
SELECT mq_create_topic('timed'), mq_subscribe('timed', 'g'), mq_alter_group('timed', 'g', 'handler', 'time_it'::text);

CREATE TABLE copies (id uuid, key text, body text);
CREATE FUNCTION copy_all(ms mq_message[]) RETURNS void LANGUAGE plpgsql AS $$ BEGIN
    INSERT INTO copies SELECT id, key, body FROM unnest(ms); END $$;
SELECT mq_subscribe('events', 'handled', keep_unread => false), mq_alter_group('events', 'handled', 'paused', true),
       mq_alter_group('events', 'handled', 'batch', {BATCH}),
       mq_alter_group('events', 'handled', 'handler', 'copy_all'::text)
"""
CLIENT = f"INSERT INTO copies SELECT id, key, body FROM mq_pull('events', 'readers', {BATCH})"


def latencies(store: MqStore, messages: int) -> list[float]:
    wait_until(lambda: store.db.value("SELECT count(*) FROM latencies") >= messages, "the handler")
    found = store.db.column("WITH taken AS (DELETE FROM latencies RETURNING *) SELECT ms FROM taken ORDER BY n")
    expect("messages handled", len(found), messages)
    return found


def busy_ms(store: MqStore, messages: int) -> float:
    script = Script(store.cluster, SEND.format(":body::text"), variables={"body": SINGLE.bodies.typical})
    with script.start(f"--rate={BUSY_RATE}", f"--transactions={messages}") as run:
        run.finish()
    return percentile(latencies(store, messages), 50)


def wait_for_no_process(store: MqStore) -> None:
    wait_until(lambda: not store.db.column(PROCESSES), "the handlers' processes to exit")


def idle_ms(store: MqStore) -> float:
    wait_for_no_process(store)
    store.db.execute(SEND.format("%s::text"), [SINGLE.bodies.typical])
    # Asking at once would take a core from the new process.
    time.sleep(0.1)
    return latencies(store, 1)[0]


def leave_unread(store: MqStore, group: str, messages: int) -> None:
    """Exactly so many, over the 8 queues, since a handler goes on until there are no more."""
    store.fill(LARGE, 2 * messages - store.db.value("SELECT messages FROM mq_topics WHERE topic = 'events'"))
    store.db.execute("""SELECT mq_seek('events', %s, queue => queue, to_offset => next_offset - (%s + queue) / 8)
                        FROM mq_queues WHERE topic = 'events'""", [group, messages])
    store.db.execute("TRUNCATE copies")
    settle(store.cluster)


def by_client(store: MqStore, transactions: int) -> float:
    leave_unread(store, "readers", transactions * BATCH)
    seconds = Script(store.cluster, CLIENT).run(transactions)
    expect("messages copied", store.db.value("SELECT count(*) FROM copies"), transactions * BATCH)
    return seconds


def by_handler(store: MqStore, transactions: int) -> float:
    def handled() -> int:
        return store.db.value("SELECT handled FROM mq_stat_handler('mq.events'::regclass, 'handled')")

    leave_unread(store, "handled", transactions * BATCH)
    target = handled() + transactions * BATCH
    start = time.perf_counter()
    store.db.execute("SELECT mq_alter_group('events', 'handled', 'paused', false)")
    while handled() < target and time.perf_counter() - start < 60:
        time.sleep(0.01)
    seconds = time.perf_counter() - start
    store.db.execute("SELECT mq_alter_group('events', 'handled', 'paused', true)")
    expect("messages copied", store.db.value("SELECT count(*) FROM copies"), transactions * BATCH)
    return seconds


def idle_cpu(store: MqStore, seconds: float) -> float:
    wait_for_no_process(store)
    launcher = store.db.value("SELECT pid FROM pg_stat_activity WHERE backend_type = 'mqstore handler launcher'")
    time.sleep(0.2)
    before = cpu_seconds(launcher)
    time.sleep(seconds)
    return (cpu_seconds(launcher) - before) / seconds * 100


def handlers(plan: Plan) -> Result:
    """From a commit to its handler, an array handler against a client's loop, and the cost of doing nothing."""
    with lineup([]) as contestants:
        store = contestants["mqstore"]
        store.db.execute(SCHEMA)
        busy = interleave({"mqstore": partial(busy_ms, store, max(1, int(BUSY_RATE * plan.seconds(2))))},
                          plan.rounds())
        idle = interleave({"mqstore": partial(idle_ms, store)}, plan.rounds(9))
        cpu = interleave({"mqstore": partial(idle_cpu, store, plan.seconds(1))}, plan.rounds())
        rates = race({"handler": partial(by_handler, store), "client": partial(by_client, store)}, BATCH,
                     plan.rounds(), plan.seconds(1.5), same_work=True)
    return Result([
        Figure(f"Commit to a busy group's handler, {BUSY_RATE} a second, median", "ms", busy, [Target(at_most=5)]),
        Figure("Commit to the handler of a group that has no process", "ms", idle, [Target(at_most=50)]),
        Figure(f"An array handler copies {BATCH} × {LARGE.size_text} a transaction into a table", "msg/s", rates,
               [Target("client", at_least=0.8)]),
        Figure("The CPU of idle handlers and their launcher", "% of a core", cpu, [Target(at_most=0)])])
