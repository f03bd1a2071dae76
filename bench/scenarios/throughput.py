"""Messages a second, against the other contestants."""

import time
from dataclasses import replace
from functools import partial
from typing import Callable

from harness import released

from ..contestants import Contestant, InPostgres, MqStore
from ..job_queues import JobTopic
from ..lineup import OTHER_QUEUES, lineup
from ..machine import cpu_seconds
from ..pgbench import Script
from ..results import Figure, Result, Target
from ..rounds import MIN_ROUNDS, Plan, expect, interleave, race, timed
from ..server import server
from ..workload import FIRST_KEY, JSONB_ORDERS, LARGE, PULL_BATCH, SINGLE, SMALL, Load
from .jobs import contest

RELEASE = "1.1"
# An idle worker uses a tenth of this.
IDLE_SHARE = 0.03
IDLE_PROBE_S = 0.1


def then_reset(contestant: Contestant, run: Callable[[int], float]) -> Callable[[int], float]:
    def turn(transactions: int) -> float:
        seconds = run(transactions)
        contestant.reset()
        return seconds
    return turn


def send(plan: Plan, load: Load, targets: dict[str, float], rivals: tuple[str, ...] = OTHER_QUEUES,
         durable: bool = True) -> Result:
    with lineup(plan.rivals(*rivals), durable) as contestants:
        for each in contestants.values():
            each.patient = load.batch > 1
        runs = {name: then_reset(each, partial(each.send, load)) for name, each in contestants.items()}
        # Every turn starts new backends, and many of them need longer to pay for their empty caches.
        rounds, seconds = (9, 1.5) if load is SINGLE else (MIN_ROUNDS, 1)
        samples = race(runs, load.messages, plan.rounds(rounds), plan.seconds(seconds))
    work = f"Send {load}" + ("" if durable else ", commits not waiting for the disk")
    return Result([Figure(work, "msg/s", samples, [Target(name, at_least=ratio) for name, ratio in targets.items()])])


def batch(plan: Plan) -> Result:
    """Send 1,000 order events a transaction."""
    return send(plan, LARGE, {"table": 4, "PgQ": 5, "WAL": 1})


def batch_jsonb(plan: Plan) -> Result:
    """The same events as jsonb, against a table that stores them as they are."""
    return send(plan, replace(LARGE, bodies=JSONB_ORDERS), {"jsonb table": 3}, rivals=("jsonb table",))


def batch_clients(plan: Plan) -> Result:
    """Send 1,000 order events a transaction from 4 clients, so that the table too can use more cores."""
    return send(plan, replace(LARGE, clients=4), {"WAL": 0.6}, rivals=("table", "WAL"))


def batch_written(plan: Plan) -> Result:
    """The same from 1 client, with the checkpoint that writes the data files on the clock."""
    def run(contestant: InPostgres, transactions: int) -> float:
        return contestant.send(LARGE, transactions) + timed(lambda: contestant.db.execute("CHECKPOINT"))

    with lineup(plan.rivals("table", "WAL")) as contestants:
        for each in contestants.values():
            each.patient = True
        runs = {name: then_reset(each, partial(run, each)) for name, each in contestants.items()}
        samples = race(runs, LARGE.messages, plan.rounds(), plan.seconds(1.5))
    return Result([Figure(f"Send {LARGE}, and then `CHECKPOINT`", "msg/s", samples)])


def batch_small(plan: Plan) -> Result:
    """Send 1,000 clicks of 100 B a transaction."""
    return send(plan, SMALL, {"WAL": 0.8})


def single(plan: Plan) -> Result:
    """Send one order event a transaction, from 16 clients."""
    return send(plan, SINGLE, {"table": 1.1, "WAL": 0.9})


def single_async(plan: Plan) -> Result:
    """The same, with commits not waiting for the disk."""
    return send(plan, SINGLE, {"table": 1.5, "WAL": 0.8}, durable=False)


def pull_ceiling(store: MqStore) -> Callable[[int], float]:
    """What no queue can spare: as many rows for the client, and a commit that flushes."""
    store.db.execute("CREATE TABLE same_rows AS SELECT gen_random_uuid() AS id, (%s + n)::text AS key, body "
                     f"FROM {store.bodies(Load(PULL_BATCH, LARGE.bodies))}", [FIRST_KEY])
    query = "SELECT id, key, body FROM same_rows WHERE (SELECT pg_logical_emit_message(true, 'events', '')) IS NOT NULL"
    expect("rows", len(store.db.rows(query)), PULL_BATCH)
    return then_reset(store, Script(store.cluster, query).run)


def pull(plan: Plan) -> Result:
    """Pull and commit 100 order events."""
    with lineup(plan.rivals("table", "PgQ", "Redis")) as queues:
        runs = {name: then_reset(queue, queue.pull) for name, queue in queues.items()}
        runs |= {name: pull_ceiling(queues["mqstore"]) for name in plan.rivals("WAL")}
        samples = race(runs, PULL_BATCH, plan.rounds(9), plan.seconds(0.5))
    work = f"{PULL_BATCH} × {LARGE.size_text} (id, key, body), 1 client"
    figures = [Figure(f"Pull and commit {work}", "msg/s", samples,
                      [Target("table", at_least=2), Target("WAL", at_least=0.8)])]
    if {"WAL", "table"} <= set(samples):
        figures.append(Figure(f"The ceiling, cached rows and a bare WAL write: {work}", "msg/s",
                              {name: samples[name] for name in ("WAL", "table")}))
    return Result(figures)


def cpu_seconds_once_idle(pid: int) -> float:
    """So that work which is put off counts too."""
    while True:
        before = cpu_seconds(pid)
        time.sleep(IDLE_PROBE_S)
        if (after := cpu_seconds(pid)) - before < IDLE_SHARE * IDLE_PROBE_S:
            return after


def worker_us(store: MqStore, load: Load, messages: int) -> float:
    transactions = -(-messages // load.messages)
    worker = store.cluster.worker_pid()
    before = cpu_seconds_once_idle(worker)
    store.send(load, transactions)
    store.db.execute("CHECKPOINT")
    used = cpu_seconds_once_idle(worker) - before
    store.reset()
    return used / (transactions * load.messages) * 1e6


def release(plan: Plan) -> Result:
    """The loads of batch, batch-small, single, pull and jobs, and the worker's time, against the previous release."""
    settings = {"shared_buffers": "128MB", "max_wal_size": "2GB", "min_wal_size": "2GB"}
    targets = [Target(RELEASE, at_least=0.95)]
    with server(settings) as new, server(settings, installation=released(RELEASE)) as old:
        stores = {"mqstore": MqStore(new), RELEASE: MqStore(old)}

        def compare(work: str, messages: int, run: Callable[[MqStore, int], float]) -> Figure:
            runs = {name: then_reset(store, partial(run, store)) for name, store in stores.items()}
            # A store's rate falls with the length of a burst, as its write-back sets in.
            samples = race(runs, messages, plan.rounds(15), plan.seconds(0.3), same_work=True)
            return Figure(work, "msg/s", samples, targets)

        def sender(load: Load) -> Callable[[MqStore, int], float]:
            return lambda store, transactions: store.send(load, transactions)

        # First, or they would read the oldest of many gigabytes, which may have left the cache.
        pulls = compare(f"Pull and commit {PULL_BATCH} × {LARGE.size_text}, 1 client", PULL_BATCH, MqStore.pull)
        jobs, _ = contest(plan, {name: (JobTopic(store.cluster, "jobs"), 32) for name, store in stores.items()})
        sends = [compare(f"Send {load}", load.messages, sender(load)) for load in (LARGE, SMALL, SINGLE)]
        worker = interleave({name: partial(worker_us, store, LARGE, plan.size(200_000))
                             for name, store in stores.items()}, plan.rounds(7))
    return Result([*sends, pulls, Figure("Lease and ack one job at a time, 32 workers", "jobs/s", jobs, targets),
                   Figure(f"The worker's CPU time for each message: {LARGE}", "µs", worker,
                          [Target(RELEASE, at_most=1.05)])])
