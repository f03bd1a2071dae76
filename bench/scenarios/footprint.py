"""Bytes of disk, WAL and memory. These do not vary with the machine's mood, so each is measured once."""

from functools import partial

from ..contestants import Queue
from ..lineup import OTHER_QUEUES, lineup, stores
from ..machine import GB, MB, peak_during, private_bytes
from ..pgbench import Script
from ..results import Figure, Result, Samples, Target
from ..rounds import Plan, expect, progress
from ..server import settle
from ..workload import FIRST_KEY, LARGE, PULL_BATCH, SMALL


def bytes_per_message(plan: Plan) -> Result:
    """WAL and disk bytes for each message."""
    figures = []
    for load, messages in ((LARGE, plan.size(300_000)), (SMALL, plan.size(500_000))):
        logged: Samples = {}
        stored: Samples = {}
        with lineup(plan.rivals(*OTHER_QUEUES)) as contestants:
            for name, contestant in contestants.items():
                progress(f"  {load.size_text}: {name}")
                disk_bytes = contestant.disk_bytes if isinstance(contestant, Queue) else None
                contestant.send(load, 1)
                log_before, disk_before = contestant.logged_bytes(), disk_bytes() if disk_bytes else 0
                contestant.send(load, messages // load.messages)
                logged[name] = [(contestant.logged_bytes() - log_before) / messages]
                if disk_bytes:
                    stored[name] = [(disk_bytes() - disk_before) / messages]
                contestant.reset()
        figures += [Figure(f"WAL for each {load.size_text} message sent", "B", logged),
                    Figure(f"Disk for each {load.size_text} message, with its indexes", "B", stored)]
    return Result(figures)


def groups(plan: Plan) -> Result:
    """The disk that a topic takes once 10 groups have read it, against one group."""
    messages = plan.size(200_000)
    counts = {"10 groups": 10, "1 group": 1}
    samples: Samples = {}
    with stores(*counts) as named:
        for name, store in named.items():
            readers = ["readers", *(f"readers{number}" for number in range(1, counts[name]))]
            store.db.execute("SELECT mq_subscribe('events', name) FROM unnest(%s::text[]) name", [readers])
            store.fill(LARGE, messages)
            for group in readers:
                pull = store.PULL.format(limit=PULL_BATCH).replace("readers", group)
                Script(store.cluster, pull).run(messages // PULL_BATCH)
            expect("messages left", store.unread(), 0)
            settle(store.cluster)
            samples[name] = [store.disk_bytes() / MB]
    # Each pull adds a small record of progress, so "the same" has to allow a little.
    return Result([Figure(f"Disk after 10 groups have read {messages:,} × {LARGE.size_text}", "MB", samples,
                          [Target("1 group", at_most=1.02)])])


def huge_transaction(plan: Plan) -> Result:
    """One transaction sends 2 GB: the backend's peak private memory."""
    batches = -(-plan.size(2 * GB) // (LARGE.batch * LARGE.size))
    with stores("mqstore") as named:
        store = named["mqstore"]
        send = store.SEND.format(body="body", key=f"({FIRST_KEY} + batch * {LARGE.batch} + n)::text",
                                 source=f"FROM generate_series(1, {batches}) batch, {store.bodies(LARGE)}")
        peak = peak_during(partial(store.db.execute, send), partial(private_bytes, store.db.info.backend_pid))
        store.make_readable()
        expect("messages stored", store.stored(), batches * LARGE.batch)
    return Result([Figure(f"One transaction sends {batches * LARGE.batch * LARGE.size / GB:.2g} GB: the backend's "
                          "peak private memory", "MB", {"mqstore": [peak / MB]}, [Target(at_most=64)])])
