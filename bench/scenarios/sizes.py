"""Running the same steps on a server of one size and on one of a tenth, with another database watching."""

import contextlib
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Callable, Optional

from harness import Cluster, wait_until

from ..results import Figure, Samples, Target
from ..rounds import Plan, expect, interleave, progress, timed
from ..server import server, settle

ROUNDS = 3
LINEAR, CONSTANT = 15, 3
PATIENCE_MS = 100
SETTINGS = {"shared_buffers": "128MB", "max_locks_per_transaction": 256, "mqstore.commitlog_file_size": "16MB"}


class Bystander:
    """Sends a message with a short delay, waits for it and pulls it, so it needs sends, timers and reads."""

    def __init__(self, cluster: Cluster):
        cluster.execute("CREATE DATABASE bystander")
        self.db = cluster.connect("bystander")
        self.db.execute("CREATE EXTENSION mqstore; SET synchronous_commit = off")
        self.db.execute("SELECT mq_create_topic('bystander', 1), mq_subscribe('bystander', 'g')")
        self.round_trip()

    def round_trip(self) -> None:
        self.db.execute("SELECT mq_send('bystander', 'x', delay => '1 ms')")
        while not self.db.rows("SELECT FROM mq_pull('bystander', 'g')"):
            self.db.execute("SELECT mq_wait('bystander', 'g', '1 min')")

    def beside(self, action: Callable[[], object]) -> tuple[float, float]:
        """The milliseconds that the action takes, and that the slowest round trip meanwhile does."""
        done = threading.Event()

        def worst() -> float:
            slowest = timed(self.round_trip)
            while not done.wait(0.002):
                slowest = max(slowest, timed(self.round_trip))
            return slowest

        with ThreadPoolExecutor(1) as pool:
            watch = pool.submit(worst)
            try:
                seconds = timed(action)
            finally:
                done.set()
            return seconds * 1000, watch.result() * 1000


class Site:
    """A server of its own for one size."""

    def __init__(self, cluster: Cluster, size: int):
        self.cluster, self.size = cluster, size
        self.db = cluster.connect(prepare_threshold=None)
        self.db.execute("CREATE EXTENSION mqstore")
        self.bystander = Bystander(cluster)
        self.numbers = itertools.count()
        self.topics: list[str] = []

    def run(self, statement: str) -> None:
        self.db.execute(statement)

    def count(self, query: str, wanted: Optional[int] = None) -> None:
        """Runs a query that counts its work, which is the site's size unless given."""
        found = self.db.value(query, {"size": self.size, "topics": self.topics, "topic": "".join(self.topics[:1])})
        expect(query, found, self.size if wanted is None else wanted)

    def name_topics(self, count: int) -> None:
        self.topics = [f"topic{next(self.numbers)}" for _ in range(count)]

    def create_topics(self, queues: int) -> None:
        self.count(f"SELECT count(mq_create_topic(topic, {queues})) FROM unnest(%(topics)s::text[]) topic",
                   len(self.topics))

    def drop_topics(self) -> None:
        """Includes the worker's part, which is to delete the files."""
        self.db.execute("SELECT mq_drop_topic(topic) FROM unnest(%s::text[]) topic", [self.topics])
        wait_until(lambda: not any(self.cluster.store.glob("consumequeue/topic*")), "the files to go", 600)

    def send_to_every_queue(self) -> None:
        queues = self.size // len(self.topics)
        self.count(f"SELECT count(mq_send(topic, 'x', queue => n)) FROM generate_series(0, {queues - 1}) n, "
                   "unnest(%(topics)s::text[]) topic")
        self.db.execute("SELECT FROM unnest(%s::text[]) topic, mq_find_key(topic, 'none')", [self.topics])


@dataclass
class Step:
    """Part of a round. It is measured if it has a name, in which {} stands for the size."""

    action: Callable[[Site], object]
    name: str = ""
    ratio: float = LINEAR
    at_most_ms: Optional[float] = None


def figures_of(step: Step, sizes: list[int], turns: dict[int, list[tuple[float, float]]]) -> list[Figure]:
    def samples(which: int) -> Samples:
        return {f"{size:,}": [turn[which] for turn in turns[size]] for size in sizes}

    large, small = (f"{size:,}" for size in sizes)
    targets = [Target(small, at_most=step.ratio)] + ([Target(at_most=step.at_most_ms)] if step.at_most_ms else [])
    work = step.name.format(large)
    return [Figure(work, "ms", samples(0), targets),
            Figure(f"{work}: another database's worst round trip", "ms", {large: samples(1)[large]},
                   [Target(at_most=PATIENCE_MS)])]


def compare(plan: Plan, size: int, steps: list[Step], prepare: Callable[[Site], object] = id) -> list[Figure]:
    """Runs the steps in each round, on a server with that size and on one with a tenth of it."""
    size = size // 10 if plan.quick else size
    sizes = [size, size // 10]
    measured = [step for step in steps if step.name]

    def turn(site: Site) -> list[tuple[float, float]]:
        results = []
        for step in steps:
            if step.name:
                results.append(site.bystander.beside(partial(step.action, site)))
            else:
                step.action(site)
        return results

    progress(f"  {measured[0].name.format(f'{size:,}')}, and the like")
    with contextlib.ExitStack() as stack:
        sites = [Site(stack.enter_context(server(SETTINGS)), each) for each in sizes]
        for site in sites:
            prepare(site)
            settle(site.cluster)
        rounds = interleave({str(site.size): partial(turn, site) for site in sites}, plan.rounds(ROUNDS))
    return [figure for place, step in enumerate(measured)
            for figure in figures_of(step, sizes, {each: [one[place] for one in rounds[str(each)]] for each in sizes})]
