"""What a sent message costs: the worker's time, and WAL when that is compressed."""

import contextlib
import time
from dataclasses import replace
from functools import partial
from statistics import mean

from ..contestants import MqStore
from ..lineup import lineup
from ..machine import cpu_seconds
from ..results import Figure, Result, Target
from ..rounds import Plan, interleave, race
from ..server import server
from ..workload import LARGE, Load
from .throughput import then_reset

SETTINGS = {"shared_buffers": "128MB", "max_wal_size": "2GB", "min_wal_size": "2GB"}
METHODS = ("lz4", "zstd")
# An idle worker uses a tenth of this.
IDLE_SHARE = 0.03
IDLE_PROBE_S = 0.1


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


def worker_cpu(plan: Plan) -> Result:
    """The worker's CPU time for each order event."""
    figures = []
    with lineup([], settings=SETTINGS) as stores:
        for load in (LARGE, replace(LARGE, clients=4)):
            turns = {name: partial(worker_us, store, load, plan.size(200_000)) for name, store in stores.items()}
            for warm_up in turns.values():
                warm_up()
            figures.append(Figure(f"The worker's CPU time for each message: {load}", "µs",
                                  interleave(turns, plan.rounds(7))))
    return Result(figures)


def wal_bytes(store: MqStore, transactions: int) -> float:
    before = store.logged_bytes()
    store.send(LARGE, transactions)
    return (store.logged_bytes() - before) / (transactions * LARGE.messages)


def wal_compression(plan: Plan) -> Result:
    """The WAL for a batched order event, and the rate of sends, under each wal_compression."""
    with contextlib.ExitStack() as stack:
        stores = {name: MqStore(stack.enter_context(server({**SETTINGS, "wal_compression": name})))
                  for name in ("off", *METHODS)}
        rates = race({name: then_reset(store, partial(store.send, LARGE)) for name, store in stores.items()},
                     LARGE.messages, plan.rounds(11), plan.seconds(0.3), same_work=True)
        logged = {name: [wal_bytes(store, plan.size(100))] for name, store in stores.items()}
    body = [mean(map(len, LARGE.bodies.texts))]
    figures = []
    for name in METHODS:
        setting = f"With `wal_compression = {name}`"
        figures += [Figure(f"{setting}: WAL for each batched event", "B",
                           {name: logged[name], "its body": body, "off": logged["off"]},
                           [Target("its body", at_most=0.4)]),
                    Figure(f"{setting}: send {LARGE}", "msg/s", {name: rates[name], "off": rates["off"]},
                           [Target("off", at_least=0.7)])]
    return Result(figures)
