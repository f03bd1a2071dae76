"""Each operation at one size and at ten times that, and what an unrelated topic notices meanwhile."""

import contextlib
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Callable, Optional

from harness import Cluster, wait_until

from ..lineup import stores
from ..results import Figure, Result, Samples, Target
from ..rounds import Plan, expect, interleave, progress, race, timed
from ..server import server, settle
from ..workload import LARGE
from .scale import QUEUES_A_TOPIC, send_turn, spread_over_topics

ROUNDS = 3
LINEAR, CONSTANT = 15, 3
PATIENCE_MS = 100
VIEW_MS = 50
PULLS = 200
SETTINGS = {"shared_buffers": "128MB", "max_locks_per_transaction": 256, "mqstore.commitlog_file_size": "16MB"}


class Bystander:
    """Sends a message with a short delay, waits for it and pulls it, so it needs sends, timers and reads."""

    def __init__(self, cluster: Cluster):
        self.db = cluster.connect()
        self.db.execute("SET synchronous_commit = off")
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
            Figure(f"{work}: another topic's worst round trip", "ms", {large: samples(1)[large]},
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


def pull_as_each(site: Site, consumers: int) -> None:
    """Each consumer pulls one message, in a transaction of its own."""
    site.run(f"""DO $$ BEGIN FOR n IN 1..{consumers} LOOP
                     SET LOCAL synchronous_commit = off;
                     PERFORM mq_pull('news', 'all', 1, consumer => 'consumer ' || n * {site.size // consumers});
                     ASSERT FOUND;
                     COMMIT;
                 END LOOP; END $$""")


def broadcast_consumers(plan: Plan) -> list[Figure]:
    def prepare(site: Site) -> None:
        """Another group keeps an aged file, so that retention looks at all subscribers every second."""
        site.run("""SELECT mq_create_topic('news'), mq_create_topic('filler'), mq_subscribe('news', 'behind'),
                           mq_subscribe('news', 'all', broadcast => true, keep_unread => false)""")
        site.run("SELECT mq_send('news', 'x') FROM generate_series(1, 1000)")
        site.run("SELECT mq_send('filler', repeat('x', 1 << 20)) FROM generate_series(1, 20)")
        pull_as_each(site, site.size)
        site.cluster.configure({"mqstore.retention": "1s"})
        wait_until(lambda: site.db.value("SELECT held_bytes > 0 FROM mq_status"), "retention to be held up")

    return compare(plan, 50_000, [
        Step(lambda site: site.run("CHECKPOINT"), "`CHECKPOINT` with {} broadcast consumers"),
        Step(lambda site: site.run("SELECT * FROM mq_groups"), "`mq_groups` with {} broadcast consumers"),
        Step(partial(pull_as_each, consumers=PULLS), f"{PULLS} pulls among {{}} broadcast consumers", CONSTANT),
    ], prepare)


def used_queues(plan: Plan) -> list[Figure]:
    def create(site: Site) -> None:
        site.name_topics(10)
        site.create_topics(site.size // 10)

    return compare(plan, 10_000, [
        Step(create),
        Step(Site.send_to_every_queue, "A first send to each of {} queues"),
        Step(lambda site: site.run("CHECKPOINT"), "`CHECKPOINT` after sends to {} queues"),
        Step(lambda site: site.run("SELECT mq_rebuild()"), "`mq_rebuild()` with {} queues"),
        Step(Site.drop_topics, "Dropping 10 topics with {} used queues in all"),
    ])


def many_topics(plan: Plan) -> list[Figure]:
    def view(name: str) -> Step:
        return Step(lambda site: site.run(f"SELECT * FROM {name}"), f"`{name}` with {{}} topics of 8 queues",
                    at_most_ms=VIEW_MS)

    def subscribe(site: Site) -> None:
        site.count("SELECT count(mq_subscribe(topic, 'g')) FROM unnest(%(topics)s::text[]) topic")
        site.count("SELECT count(mq_send(topic, 'x', queue => n)) FROM unnest(%(topics)s::text[]) topic, "
                   "generate_series(1, 7) n", 7 * site.size)
        site.run("SELECT FROM mq_topics; SELECT FROM mq_groups; SELECT FROM mq_offsets")

    return compare(plan, 1000, [
        Step(lambda site: site.name_topics(site.size)),
        Step(lambda site: site.create_topics(8), "Creating {} topics in one transaction"),
        Step(Site.send_to_every_queue, "Sending to {} topics in one transaction"),
        Step(subscribe), *map(view, ["mq_topics", "mq_groups", "mq_offsets"]),
        Step(lambda site: site.cluster.execute("SELECT * FROM mq_groups"),
             "Connecting, and `mq_groups` with {} topics of 8 queues"),
        Step(Site.drop_topics, "Dropping {} topics in one transaction"),
    ])


def fill_one_queue(site: Site, ordered: bool) -> None:
    site.name_topics(1)
    site.create_topics(1)
    site.count(f"SELECT count(mq_subscribe(%(topic)s, 'g', ordered => {ordered}))", 1)
    site.count("SELECT count(mq_send(%(topic)s, 'x')) FROM generate_series(1, %(size)s::int)")


def dead_letters(plan: Plan) -> list[Figure]:
    return compare(plan, 50_000, [
        Step(partial(fill_one_queue, ordered=False)),
        Step(lambda site: site.count("SELECT count(*) FROM mq_pull(%(topic)s, 'g', %(size)s) "
                                     "WHERE mq_nack(%(topic)s, 'g', id, dead => true)")),
        Step(lambda site: site.count("SELECT sum(mq_redrive(%(topic)s, 'g', id)::int) "
                                     "FROM (SELECT id FROM mq_dead_letters(%(topic)s, 'g') ORDER BY random()) dead"),
             "Redriving {} dead letters in random order"),
        Step(Site.drop_topics),
    ])


def ordered_nacks(plan: Plan) -> list[Figure]:
    return compare(plan, 10_000, [
        Step(partial(fill_one_queue, ordered=True)),
        Step(lambda site: site.count("SELECT count(mq_nack(%(topic)s, 'g', id)) "
                                     "FROM mq_pull(%(topic)s, 'g', %(size)s)"),
             "Nacking a pulled batch of {} in an ordered group"),
        Step(Site.drop_topics),
    ])


def active_queues(plan: Plan) -> list[Figure]:
    topics = 2 if plan.quick else 20
    many, few = f"{topics * QUEUES_A_TOPIC:,} queues", "8 queues"
    progress(f"  Sending to {many}")
    with stores(many, few) as named:
        sends = {many: spread_over_topics(named[many], topics, QUEUES_A_TOPIC),
                 few: spread_over_topics(named[few], 1, 8)}
        named[many].db.execute("SELECT count(mq_send(topic, 'x', queue => n)) FROM unnest(%s::text[]) topic, "
                               "generate_series(0, %s::int - 1) n", [named[many].topics, QUEUES_A_TOPIC])
        settle(named[many].cluster)
        rates = race({name: partial(send_turn, store, LARGE, sends[name]) for name, store in named.items()},
                     LARGE.messages, plan.rounds(ROUNDS), plan.seconds(1), same_work=True)
    return [Figure(f"Send to {many}, {LARGE}", "msg/s", rates, [Target(few, at_least=0.5)])]


PARTS = [broadcast_consumers, used_queues, many_topics, dead_letters, ordered_nacks, active_queues]


def growth(plan: Plan) -> Result:
    """Operations on many consumers, queues, topics or pending messages, and on a tenth as many."""
    return Result([figure for part in PARTS for figure in part(plan)])
