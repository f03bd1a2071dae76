"""Retention, archiving and compaction at work: the disk that they leave, and what they cost senders."""

import math
import time
from functools import partial
from typing import Callable

from ..event_store import EventStore, event_store
from ..machine import GB, MB, peak_during, private_bytes, touch_free_memory
from ..results import Figure, Result, Target
from ..rounds import Plan, expect, interleave, percentile, progress
from ..server import settle
from ..workload import LARGE, PULL_BATCH, Load

UPDATE = "SELECT count(mq_send('events', {{body}}, key => {{key}}::bigint % {keys})) {{source}}"
BESIDE = "SELECT count(mq_send(%s, body)) FROM event_bodies WHERE n < %s"
SENDS = Load(100, LARGE.bodies)
LIFETIMES_A_RUN = 4


def share_of_bound(store: EventStore) -> float:
    """The store's files, against twice what its topics hold and three commitlog files."""
    used = store.allocated_bytes()
    return used / (2 * int(store.db.value("SELECT sum(bytes) FROM mq_topics")) + 3 * store.file_bytes())


def short_topic(plan: Plan) -> Result:
    """5 GB through a one-minute topic, beside a kept topic and an unread one."""
    retention_s = 2 if plan.quick else 60
    seconds = LIFETIMES_A_RUN * retention_s
    size = plan.size(5 * GB)
    each_second = math.ceil(size / seconds / LARGE.size / LARGE.batch) * LARGE.batch
    shares = []
    with event_store(plan) as store:
        store.db.execute("SELECT mq_create_topic('kept'), mq_create_topic('unread'), mq_subscribe('unread', 'absent')")
        store.alter(retention=f"{retention_s} s")
        store.alter("kept", retention="7 years")
        store.bodies(LARGE)
        start = time.monotonic()
        for second in range(1, seconds + 1):
            store.db.execute(BESIDE, ["kept", each_second // 100])
            store.db.execute(BESIDE, ["unread", 1])
            store.fill(LARGE, each_second)
            shares.append(share_of_bound(store))
            time.sleep(max(start + second - time.monotonic(), 0))
        time.sleep(retention_s * 1.5)
        expect("messages left in the short topic", store.messages(), 0)
        expect("messages kept", store.messages("kept") + store.messages("unread"), seconds * (each_second // 100 + 1))
        afterwards = share_of_bound(store)
    work = f"{size / GB:.2g} GB through a topic that keeps {retention_s} s, beside a kept and an unread one: " \
           "the store's share of twice what is wanted plus three files"
    return Result([Figure(f"{work}, at its highest", "", {"mqstore": [max(shares)]}, [Target(at_most=1)]),
                   Figure("The same once that topic is empty", "", {"mqstore": [afterwards]}, [Target(at_most=1)])])


def begin_archiving(store: EventStore) -> Callable[[], int]:
    """This and the next two return a gauge of the work done."""
    store.cluster.configure({"mqstore.retention": "1s"})
    return partial(store.allocated_bytes, "archive")


def begin_compacting(store: EventStore) -> Callable[[], int]:
    store.alter(compact_after="0")
    return lambda: store.stored() - store.messages()


def begin_nothing(store: EventStore) -> Callable[[], int]:
    return store.stored


def busy_turn(store: EventStore, begin: Callable[[EventStore], Callable[[], int]], backlog: int,
              seconds: int) -> tuple[float, float]:
    """Messages a second and the 99th percentile in ms, from when the worker has begun on a backlog."""
    template = UPDATE.format(keys=backlog // 10)
    store.send(LARGE, backlog // LARGE.batch, template)
    settle(store.cluster)
    touch_free_memory(backlog // LARGE.batch * LARGE.footprint, patiently=True)
    work_done = begin(store)
    before = work_done()
    while begin is not begin_nothing and work_done() == before:
        time.sleep(0.01)
    with store.send_script(SENDS, template).start(f"--time={seconds}", "--log") as run:
        figures = run.finish() * SENDS.messages, percentile(run.latencies_ms(), 99)
    store.cluster.configure({"mqstore.retention": None})
    store.alter(compact_after=None)
    store.db.execute("TRUNCATE mq.events")
    store.expire()
    return figures


def busy_worker(plan: Plan) -> Result:
    """Sends while the worker archives or compacts."""
    beginnings = {"archives": begin_archiving, "compacts": begin_compacting, "without": begin_nothing}
    backlog = plan.size(1_000_000)
    with event_store(plan) as store:
        store.alter(retention="forever")
        turns = interleave({name: partial(busy_turn, store, begin, backlog, math.ceil(plan.seconds(3)))
                            for name, begin in beginnings.items()}, plan.rounds())
    measures = [("", "msg/s", Target("without", at_least=0.8)),
                (", 99th percentile", "ms", Target("without", at_most=2))]
    return Result([Figure(f"Send {SENDS.batch} events a transaction while the worker {work}{label}", unit,
                          {name: [turn[place] for turn in turns[name]] for name in (work, "without")}, [target])
                   for work in ("archives", "compacts") for place, (label, unit, target) in enumerate(measures)])


def send_turn(store: EventStore, transactions: int) -> float:
    seconds = store.send(LARGE, transactions)
    store.reset()
    return seconds


def keep_up(store: EventStore, files: int) -> None:
    """Sends and pulls until so many files have aged and gone."""
    store.db.execute("SELECT mq_subscribe('events', 'readers', keep_unread => true), "
                     "mq_seek('events', 'readers', start => 'latest')")
    goal = store.status("log_end") + files * store.file_bytes()
    store.cluster.configure({"mqstore.retention": "2s"})
    while store.status("log_start") < goal:
        store.fill(LARGE, 10 * LARGE.batch)
        store.run_pulls(10 * LARGE.batch // PULL_BATCH)


def defaults(plan: Plan) -> Result:
    """Topics without settings, whose groups keep up, while files expire."""
    with event_store(plan) as store:
        moved = peak_during(partial(keep_up, store, 4), partial(store.allocated_bytes, "archive"))
    return Result([Figure("Default settings: the archive's peak size while files expire behind a group", "B",
                          {"mqstore": [moved]}, [Target(at_most=0)])])


def compaction(plan: Plan) -> Result:
    """Compact 20 million updates of 2 million keys."""
    keys, passes = plan.size(2_000_000), 10
    sizes = []
    with event_store(plan) as store:
        store.alter(compact_after="0")

        def update_all() -> None:
            for number in range(passes):
                store.send(LARGE, keys // LARGE.batch, UPDATE.format(keys=keys))
                store.expire()
                expect("messages left", store.messages(), keys)
                sizes.append(store.allocated_bytes() / MB)
                progress(f"  pass {number + 1}/{passes}  {sizes[-1]:,.0f} MB")
        memory = peak_during(update_all, partial(private_bytes, store.cluster.worker_pid()))
    work = f"Compact {passes * keys:,} updates of {keys:,} keys"
    return Result([Figure(f"{work}: the store at its largest after a pass over the keys", "MB",
                          {"mqstore": [max(sizes)], "each key once": sizes[:1]}, [Target("each key once", at_most=2)]),
                   Figure(f"{work}: the worker's peak private memory", "MB", {"mqstore": [memory / MB]},
                          [Target(at_most=128)])])


def trickle(plan: Plan) -> Result:
    """A topic that gets one message for each commitlog file, over 1,000 files."""
    files = 50 if plan.quick else 1000
    segments = []
    with event_store(plan, {"mqstore.commitlog_file_size": "1MB"}) as store:
        store.alter(retention="forever")
        store.bodies(LARGE)
        for _ in range(files):
            store.db.execute(BESIDE, ["events", 1])
            end = store.status("log_end")
            store.end_file()
            while store.status("log_start") < end:
                store.expire()
            segments.append(len(list(store.cluster.store.glob("archive/*/*.seg"))))
        expect("messages kept", store.messages(), files)
    return Result([Figure(f"A topic with one message in each of {files:,} commitlog files: its segments at their most",
                          "", {"mqstore": [max(segments)]}, [Target(at_most=36)])])
