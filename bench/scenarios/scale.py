"""mqstore against itself, with more queues, more data or more delayed messages."""

import os
import re
from dataclasses import replace
from functools import partial

from ..contestants import InPostgres, MqStore
from ..lineup import stores
from ..machine import GB, peak_during, private_bytes, read_through
from ..results import Figure, Result, Samples, Target
from ..rounds import Plan, expect, interleave, progress, race, timed
from ..server import settle
from ..workload import LARGE, PULL_BATCH, SMALL, Load
from .reading import LOOKUP_CLIENTS, lookup_rates

DESCRIPTORS = 1024
QUEUES_A_TOPIC = 1000
SHORT_ROUNDS = 11
SHORT_ROUND_S = 0.25
SEND_DELAYED = ("SELECT count(mq_send('events', {body}, key => {key}, "
                "delay => interval '1 day' * (1 + random()))) {source}")
# pg_waldump knows a custom resource manager and its record types only by number.
MARK_RECORD = re.compile(r"rmgr: custom204 +len \(rec/tot\): +\d+/ *(\d+),.* desc: UNKNOWN \(10\)")


def send_turn(store: MqStore, load: Load, template: str, transactions: int) -> float:
    seconds = store.send(load, transactions, template)
    settle(store.cluster)
    return seconds


def send_rates(named: dict[str, MqStore], load: Load, plan: Plan) -> Samples:
    return race({name: partial(send_turn, store, load, store.SEND) for name, store in named.items()},
                load.messages, plan.rounds(SHORT_ROUNDS), plan.seconds(SHORT_ROUND_S), same_work=True)


def pull_rates(named: dict[str, MqStore], plan: Plan) -> Samples:
    return race({name: store.pull for name, store in named.items()},
                PULL_BATCH, plan.rounds(SHORT_ROUNDS), plan.seconds(SHORT_ROUND_S), same_work=True)


def spread_over_topics(store: MqStore, topics: int, queues_each: int) -> str:
    """Makes the topics, and returns a send that takes them in turn, one a transaction."""
    store.topics = [f"topic{number}" for number in range(topics)]
    store.db.execute("SELECT mq_create_topic(topic, %s) FROM unnest(%s::text[]) topic", [queues_each, store.topics])
    return store.SEND.replace("'events'", f"(SELECT 'topic' || :turn::int % {topics})")


def queues(plan: Plan) -> Result:
    """Send to 10,000 queues and to 8, with 1,024 descriptors a process."""
    topics = 1 if plan.quick else 10
    many, few = f"{topics * QUEUES_A_TOPIC:,} queues", "8 queues"
    with stores(many, few, wrapper=("prlimit", f"--nofile={DESCRIPTORS}")) as named:
        sends = {many: spread_over_topics(named[many], topics, QUEUES_A_TOPIC),
                 few: spread_over_topics(named[few], 1, 8)}

        def touch_every_queue(name: str) -> None:
            named[name].send(LARGE, 20 * topics, sends[name])

        def checkpoint_ms(name: str) -> float:
            touch_every_queue(name)
            return timed(lambda: named[name].db.execute("CHECKPOINT")) * 1000

        descriptors = f"/proc/{named[many].cluster.worker_pid()}/fd"
        peak = peak_during(partial(checkpoint_ms, many), lambda: len(os.listdir(descriptors)))
        expect("queues in use", named[many].db.value("SELECT count(*) FROM mq_queues WHERE next_offset > 0"),
               topics * QUEUES_A_TOPIC)
        rates = race({name: partial(send_turn, store, LARGE, sends[name]) for name, store in named.items()},
                     LARGE.messages, plan.rounds(7), plan.seconds(1), same_work=True)
        checkpoints = interleave({name: partial(checkpoint_ms, name) for name in named}, 1)
    return Result([
        Figure(f"Send to {many}, {LARGE}", "msg/s", rates, [Target(few, at_least=0.8)]),
        Figure(f"The worker's peak of open descriptors with {many}", "", {many: [peak]}, [Target(at_most=DESCRIPTORS)]),
        Figure(f"`CHECKPOINT` after sends to all {many}", "ms", checkpoints)])


def store_size(plan: Plan) -> Result:
    """Lookups, pulls and sends in a 10 GB store and in a 1 GB store."""
    sizes = {f"{size / GB:.2g} GB": size for size in (plan.size(10 * GB), plan.size(GB))}
    large, small = sizes
    with stores(*sizes) as named:
        for name, store in named.items():
            progress(f"  filling: {name}")
            store.fill(replace(LARGE, clients=2), sizes[name] // LARGE.size)
            settle(store.cluster)

        def cached() -> dict[str, MqStore]:
            """A kernel may evict idle pages with memory to spare. Reading from the disk has its own scenario."""
            for store in named.values():
                read_through(store.cluster.store)
            return named

        # Sends come last, because they change the sizes.
        measured = [(f"Find a key, {LOOKUP_CLIENTS} clients", "lookups/s", lookup_rates(dict(cached()), plan)),
                    (f"Pull {PULL_BATCH} × {LARGE.size_text}, 1 client", "msg/s", pull_rates(cached(), plan)),
                    (f"Send {LARGE}", "msg/s", send_rates(named, LARGE, plan))]
    return Result([Figure(f"In a {large} store: {work[0].lower()}{work[1:]}", unit, samples,
                          [Target(small, at_least=0.9)]) for work, unit, samples in measured])


def mark_bytes(store: MqStore) -> float:
    """The size of the MARK record that a checkpoint causes."""
    start = store.db.value("SELECT pg_current_wal_insert_lsn()::text")
    store.db.execute("CHECKPOINT")
    end = store.db.value("SELECT pg_current_wal_flush_lsn()::text")
    dump = store.cluster.run("pg_waldump", "--path", store.cluster.data / "pg_wal", "--start", start, "--end", end)
    return max(int(size) for size in MARK_RECORD.findall(dump.stdout))


def add_delayed(store: MqStore, messages: int) -> None:
    # They join no queue yet, so they are counted here and not by the store's own send.
    InPostgres.send(store, SMALL, messages // SMALL.messages, SEND_DELAYED)
    settle(store.cluster)
    expect("messages delayed", store.db.value("SELECT delayed FROM mq_topics"), messages)


def delayed(plan: Plan) -> Result:
    """Sends, pulls, the worker's memory and MARK with 1 and 10 million delayed messages pending."""
    pending = {f"{count:,} delayed": count for count in (plan.size(1_000_000), plan.size(10_000_000))}
    none = "none delayed"
    with stores(*pending, none) as named:
        for store in named.values():
            store.fill(SMALL, plan.size(1_000_000))
        progress("  sending the delayed messages")
        before = {name: private_bytes(named[name].cluster.worker_pid()) for name in pending}
        for name, count in pending.items():
            add_delayed(named[name], count)
        sends = send_rates(named, SMALL, plan)
        pulls = pull_rates(named, plan)
        # Only now, when the worker has long since taken in every timer.
        memory = {name: (private_bytes(named[name].cluster.worker_pid()) - before[name]) / count
                  for name, count in pending.items()}
        marks = {name: [mark_bytes(store)] for name, store in named.items()}
    figures = []
    for name in pending:
        compared = [(f"send {SMALL}", "msg/s", sends, Target(none, at_least=0.9)),
                    (f"pull {PULL_BATCH} × 100 B, 1 client", "msg/s", pulls, Target(none, at_least=0.9)),
                    ("the size of MARK", "B", marks, Target(none, at_most=1))]
        figures += [Figure(f"With {name}: {work}", unit, {name: samples[name], none: samples[none]}, [target])
                    for work, unit, samples, target in compared]
        figures.append(Figure(f"With {name}: the worker's private memory for each", "B", {name: [memory[name]]},
                              [Target(at_most=48)]))
    return Result(figures)
