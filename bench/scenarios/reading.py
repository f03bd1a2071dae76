"""Lookups, scans, views, and reading from the disk."""

from functools import partial

from ..contestants import MqStore, SqlQueue
from ..lineup import lineup, stores
from ..machine import MB, evict, peak_during, private_bytes, read_through
from ..pgbench import Script, alternate
from ..results import Figure, Result, Samples, Target
from ..rounds import Plan, expect, interleave, progress, timed
from ..server import settle
from ..workload import FIRST_KEY, LARGE, PULL_BATCH, SMALL

LOOKUP_CLIENTS = 4
VIEWS = ("mq_topics", "mq_queues", "mq_groups", "mq_offsets", "mq_status", "mq_files")


def lookup_rates(queues: dict[str, SqlQueue], plan: Plan) -> Samples:
    """Of keys drawn evenly from all that were sent. \\gset fails unless it gets exactly one row."""
    scripts = {name: Script(queue.cluster, f"\\set key random({FIRST_KEY}, {queue.next_key - 1})\n"
                                           f"{queue.FIND} \\gset found_\n", LOOKUP_CLIENTS)
               for name, queue in queues.items()}
    return alternate(scripts, plan.rounds(7), plan.seconds(0.7), warm_up_s=plan.seconds(5))


def find(plan: Plan) -> Result:
    """mq_find_key among 10 million messages, against a B-tree."""
    messages = plan.size(10_000_000)
    with lineup(plan.rivals("table")) as queues:
        for name, queue in queues.items():
            progress(f"  filling: {name}")
            queue.fill(SMALL, messages)
        cluster = queues["mqstore"].cluster
        cluster.execute("VACUUM ANALYZE")
        settle(cluster)
        read_through(cluster.store)
        samples = lookup_rates(queues, plan)
    return Result([Figure(f"Find a key among {messages:,} × 100 B, {LOOKUP_CLIENTS} clients", "lookups/s", samples,
                          [Target("table", at_least=0.8)])])


def catch_up(store: MqStore, messages: int, from_disk: bool) -> float:
    store.rewind()
    if from_disk:
        evict(store.cluster.store)
    seconds = store.run_pulls(messages // PULL_BATCH)
    expect("messages left", store.unread(), 0)
    return messages / seconds


def read_commitlog(store: MqStore, messages: int, log_bytes: int) -> float:
    """What the disk allows: the same bytes, read in order and thrown away."""
    evict(store.cluster.store)
    return messages / timed(partial(read_through, store.cluster.store / "commitlog", log_bytes))


def cold(plan: Plan) -> Result:
    """A group catches up on messages that are no longer in the page cache."""
    messages = plan.size(500_000)
    with stores("mqstore") as named:
        store = named["mqstore"]
        store.fill(LARGE, messages)
        # Pages that the worker has mapped cannot be evicted.
        store.cluster.restart()
        store.db = store.cluster.connect()

        def warm() -> float:
            catch_up(store, messages, from_disk=False)
            return catch_up(store, messages, from_disk=False)

        samples = interleave({"cold": partial(catch_up, store, messages, from_disk=True), "warm cache": warm,
                              "reading the files": partial(read_commitlog, store, messages, store.log_bytes())},
                             plan.rounds())
    return Result([Figure(f"Catch up on {messages:,} × {LARGE.size_text} from a cold cache, 1 client", "msg/s",
                          samples)])


def query_ms(store: MqStore, query: str) -> float:
    return timed(lambda: store.db.execute(query, prepare=False)) * 1000


def aggregate_growth_mb(store: MqStore, messages: int) -> float:
    """On a new connection, and with temporary files forbidden, so that spilling cannot pass for streaming."""
    with store.cluster.connect(options="-c temp_file_limit=0") as db:
        gauge = partial(private_bytes, db.info.backend_pid)
        before = gauge()
        query = "SELECT count(body) FROM mq_messages('events')"
        return (peak_during(lambda: expect("messages counted", db.value(query), messages), gauge) - before) / MB


def scan(plan: Plan) -> Result:
    """LIMIT 5 and an aggregate over mq_messages, on 10 million messages and on 100,000."""
    sizes = {f"{messages:,} messages": messages for messages in (plan.size(10_000_000), plan.size(100_000))}
    query = "SELECT * FROM mq_messages('events') LIMIT 5"
    with stores(*sizes) as named:
        for name, store in named.items():
            store.fill(SMALL, sizes[name])
            settle(store.cluster)
            expect("rows", len(store.db.rows(query)), 5)
        times = interleave({name: partial(query_ms, store, query) for name, store in named.items()}, plan.rounds(9))
        growth = interleave({name: partial(aggregate_growth_mb, store, sizes[name]) for name, store in named.items()},
                            plan.rounds())
    most = next(iter(sizes))
    return Result([Figure(f"`{query}` on {most}", "ms", times),
                   Figure(f"Private memory that an aggregate over `mq_messages` adds, on {most}", "MB", growth)])


def views(plan: Plan) -> Result:
    """Each view, with 1,000 topics that have a group and messages."""
    topics = plan.size(1000)
    with stores("mqstore") as named:
        store = named["mqstore"]
        for topic in ["events", *(f"topic {number}" for number in range(1, topics))]:
            store.db.execute("SELECT mq_create_topic(%s), mq_subscribe(%s, 'readers')", [topic, topic])
            store.db.execute("SELECT count(mq_send(%s, 'body', queue => n)) FROM generate_series(0, 7) n", [topic])
        expect("messages unread", store.db.value("SELECT sum(lag) FROM mq_groups"), 8 * topics)
        settle(store.cluster)
        times = interleave({view: partial(query_ms, store, f"SELECT * FROM {view}") for view in VIEWS}, plan.rounds())
    return Result([Figure(f"`SELECT * FROM {view}` with {topics:,} topics of 8 queues", "ms", {"mqstore": values})
                   for view, values in times.items()])
