"""What a sent message costs when the WAL is compressed."""

import contextlib
from functools import partial
from statistics import mean

from ..contestants import MqStore
from ..results import Figure, Result, Target
from ..rounds import Plan, race
from ..server import server
from ..workload import LARGE
from .throughput import then_reset

SETTINGS = {"shared_buffers": "128MB", "max_wal_size": "2GB", "min_wal_size": "2GB"}
METHODS = ("lz4", "zstd")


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
