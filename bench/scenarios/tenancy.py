"""What mqstore costs the rest of the server."""

import contextlib
import time
from functools import partial
from typing import Any, Iterator

from harness import Cluster

from ..contestants import MqStore, SqlQueue
from ..lineup import lineup, stores
from ..machine import cpu_seconds, one_core
from ..pgbench import Script, alternate
from ..results import Figure, Result, Samples, Target
from ..rounds import Plan, interleave, report_round, timed
from ..server import WITHOUT_LIBRARY, server, settle
from ..workload import LARGE

LOADED, PLAIN = "with mqstore", "without the library"
ROWS = 10_000
# The shortest transactions there are, in which a fixed cost shows most.
STATEMENTS = {"read one row": "SELECT balance FROM accounts WHERE id = :id",
              "update one row": "UPDATE accounts SET balance = balance + 1 WHERE id = :id"}


@contextlib.contextmanager
def with_and_without(settings: dict[str, Any]) -> Iterator[dict[str, Cluster]]:
    """The first has a store in use, and so a worker that takes part in checkpoints."""
    settings = {"shared_buffers": "128MB", **settings}
    with server(settings) as loaded, server({**settings, **WITHOUT_LIBRARY}) as plain:
        MqStore(loaded).fill(LARGE, LARGE.messages)
        yield {LOADED: loaded, PLAIN: plain}


def bystander(plan: Plan) -> Result:
    """Transactions that never use mqstore, against a server without the library."""
    rounds = plan.rounds(15)
    samples: dict[str, Samples] = {work: {LOADED: [], PLAIN: []} for work in STATEMENTS}
    with one_core(), with_and_without({"synchronous_commit": "off"}) as clusters:
        for cluster in clusters.values():
            cluster.execute("CREATE TABLE accounts (id int PRIMARY KEY, balance int) WITH (fillfactor = 50)")
            cluster.execute(f"INSERT INTO accounts SELECT generate_series(1, {ROWS}), 0")
            cluster.execute("VACUUM ANALYZE")
        for number in range(rounds):
            # A server's memory layout is worth a percent or so, and each start draws a new one.
            for cluster in clusters.values():
                cluster.restart()
            for work, statement in STATEMENTS.items():
                scripts = {name: Script(clusters[name], f"\\set id random(1, {ROWS})\n{statement}")
                           for name in sorted(clusters, reverse=number % 2 == 1)}
                for name, rates in alternate(scripts, 1, plan.seconds(0.5), warm_up_s=0.2, slice_s=0.02).items():
                    samples[work][name] += rates
            report_round(samples["update one row"], number + 1, rounds)
    return Result([Figure(f"Transactions that never use mqstore: {work}, 1 client", "tx/s", rates,
                          [Target(PLAIN, at_least=0.99)]) for work, rates in samples.items()])


def checkpoint_ms(cluster: Cluster) -> float:
    with cluster.connect() as db:
        return timed(lambda: db.execute("CHECKPOINT")) * 1000


def checkpoint_after_sends_ms(queue: SqlQueue, messages: int) -> float:
    queue.fill(LARGE, messages)
    milliseconds = checkpoint_ms(queue.cluster)
    queue.reset()
    return milliseconds


def checkpoint(plan: Plan) -> Result:
    """How much longer CHECKPOINT takes, when idle and after sends."""
    with with_and_without({}) as clusters:
        for cluster in clusters.values():
            settle(cluster)
        at_rest = interleave({name: partial(checkpoint_ms, cluster) for name, cluster in clusters.items()},
                             plan.rounds(9))
    messages = plan.size(100_000)
    with lineup(plan.rivals("table")) as queues:
        busy = interleave({name: partial(checkpoint_after_sends_ms, queue, messages) for name, queue in queues.items()},
                          plan.rounds())
    return Result([Figure("`CHECKPOINT` on an idle server", "ms", at_rest),
                   Figure(f"`CHECKPOINT` after sending {messages:,} × {LARGE.size_text}", "ms", busy)])


def idle(plan: Plan) -> Result:
    """The CPU that the worker uses while nothing happens."""
    seconds = plan.seconds(1)
    with stores("mqstore") as named:
        store = named["mqstore"]
        store.fill(LARGE, LARGE.messages)
        settle(store.cluster)
        worker = store.cluster.worker_pid()

        def percent_of_a_core() -> float:
            before = cpu_seconds(worker)
            time.sleep(seconds)
            return (cpu_seconds(worker) - before) / seconds * 100

        samples = interleave({"mqstore": percent_of_a_core}, plan.rounds())
    return Result([Figure("The idle worker's CPU", "% of a core", samples)])
