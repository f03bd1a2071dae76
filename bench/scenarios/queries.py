"""Looking into a topic with SQL, against a table with indexes, by the backend's CPU time."""

import itertools
import math
from dataclasses import dataclass
from functools import partial
from typing import Any, Iterator, Optional

from harness import Connection

from ..event_store import EventStore, event_store
from ..machine import cpu_seconds
from ..results import Figure, Result, Samples, Target
from ..rounds import Plan, expect, interleave, progress, timed
from ..server import settle

EVENTS = 300_000
BATCH = 1000
TURN_SECONDS = 0.15
LOOKUPS = 10_000
DEAD_LETTERS = 50_000
RARE = "f3b1c2d4-rare-event"
SETTINGS = {"shared_buffers": "1GB", "synchronous_commit": "off"}

# Event n, from one of 1,000 bodies. One in 10,000 has a rare id.
EVENT = f"""
SELECT 'order-' || n AS key, ARRAY['invoice-' || n] AS extra_keys, 'kind-' || n % 7 AS tag,
       jsonb_build_object('region', 'r' || n % 20) AS headers,
       CASE WHEN n % 10000 = 17 THEN regexp_replace(body, '"event_id":"[^"]*"', '"event_id":"{RARE}"') ELSE body END
FROM (SELECT {{first}} + n AS n, body FROM event_bodies) numbered
"""
COLUMNS = "key, extra_keys, tag, headers, body"


@dataclass(frozen=True)
class Query:
    """{events} is the topic or the table, {json} the body as jsonb, and {middle} a log_offset halfway through."""

    work: str
    text: str
    at_least: float
    archived: Optional[float] = None


SCANS = [
    Query("`count(*)`", "SELECT count(*) FROM {events}", 2, archived=2),
    Query("Count by tag", "SELECT tag, count(*) FROM {events} GROUP BY 1 ORDER BY 1", 1.4),
    Query("Sum of lengths", "SELECT sum(octet_length(body)) FROM {events}", 1.4),
    Query("`headers @>`", """SELECT count(*) FROM {events} WHERE headers @> '{{"region": "r3"}}'""", 1.4),
    Query("`body LIKE`, rare", f"SELECT count(*) FROM {{events}} WHERE body LIKE '%{RARE}%'", 7, archived=1.3),
    Query("`body LIKE`, in every row", "SELECT count(*) FROM {events} WHERE body LIKE '%postal_code%'", 3),
    Query("`body::jsonb ->>`, rare, against a jsonb column",
          f"SELECT count(*) FROM {{documents}} WHERE {{json}} ->> 'event_id' = '{RARE}'", 2.5),
    Query("`body::jsonb @>`, rare, against a jsonb column",
          f"""SELECT count(*) FROM {{documents}} WHERE {{json}} @> '{{{{"event_id": "{RARE}"}}}}'""", 5),
]
SEEKS = [
    Query("A page of 100 by `log_offset`",
          "SELECT key, body FROM {events} WHERE log_offset > {middle} ORDER BY log_offset LIMIT 100", 0.33),
    Query("Keys joined by `OR`", "SELECT body FROM {events} WHERE key = 'order-7' OR key = 'order-70' ORDER BY key",
          0.33),
    Query("`extra_keys @>`", "SELECT body FROM {events} WHERE extra_keys @> ARRAY['invoice-70']", 0.33),
]


def fill(store: EventStore, events: int) -> None:
    """The topic, and a table that gets the same events."""
    store.bodies_table()
    store.db.execute("CREATE TABLE events (log_offset bigserial, key text, extra_keys text[], tag text, "
                     "headers jsonb, body text, stored_at timestamptz DEFAULT clock_timestamp())")
    for first in range(0, events, BATCH):
        for table in ("mq.events", "events"):
            store.db.execute(f"INSERT INTO {table} ({COLUMNS}) {EVENT.format(first=first)}")
    for index in ("(log_offset)", "(key)", "(stored_at)", "USING gin (extra_keys)"):
        store.db.execute(f"CREATE INDEX ON events {index}")
    store.db.execute("VACUUM (FREEZE, ANALYZE) events")
    settle(store.cluster)


def add_documents(store: EventStore) -> None:
    store.db.execute("CREATE TABLE documents AS SELECT log_offset, key, body::jsonb FROM events")
    store.db.execute("VACUUM (FREEZE, ANALYZE) documents")


def forms(db: Connection, query: Query) -> dict[str, str]:
    half = db.value("SELECT max(log_offset) / 2 FROM events")
    middle = db.value("SELECT log_offset FROM mq.events WHERE key = %s", [f"order-{half - 1}"])
    return {"mqstore": query.text.format(events="mq.events", documents="mq.events", json="body::jsonb", middle=middle),
            "table": query.text.format(events="events", documents="documents", json="body", middle=half)}


def cpu_time(db: Connection, text: str, times: int = 1) -> float:
    """Of one run, planning included."""
    before = cpu_seconds(db.info.backend_pid)
    for _ in range(times):
        db.execute(text, prepare=False)
    return max(cpu_seconds(db.info.backend_pid) - before, 1e-6) / times


def rates(turns: dict[str, tuple[Connection, str]], plan: Plan) -> Samples:
    """Runs for each second of CPU."""
    def turn(db: Connection, text: str, times: int) -> float:
        return 1 / cpu_time(db, text, times)

    cpu_time(*next(iter(turns.values())))
    times = {name: math.ceil(plan.seconds(TURN_SECONDS) / max(cpu_time(db, text), 1e-4))
             for name, (db, text) in turns.items()}
    return interleave({name: partial(turn, db, text, times[name]) for name, (db, text) in turns.items()},
                      plan.rounds())


def against_table(db: Connection, texts: dict[str, str], plan: Plan) -> Samples:
    """Both forms must give the same rows."""
    ours, theirs = (db.rows(text) for text in texts.values())
    if ours != theirs or not ours:
        raise RuntimeError(f"{texts['mqstore']} gives {ours[:3]}, and the table {theirs[:3]}")
    return rates({name: (db, text) for name, text in texts.items()}, plan)


def figure(work: str, samples: Samples, *targets: Target) -> Figure:
    return Figure(work, "runs/CPU s", samples, list(targets))


def find_keys(db: Connection, events: int, plan: Plan) -> Figure:
    keys = f"SELECT sum(octet_length(body)) FROM generate_series(1, {LOOKUPS}) n, LATERAL "
    key = f"'order-' || n::bigint * 7919 % {events}"
    texts = {"mqstore": f"{keys} mq_find_key('events', {key})",
             "table": f"{keys} (SELECT body FROM events WHERE key = {key} OFFSET 0) found"}
    return figure(f"`mq_find_key` for {LOOKUPS:,} keys in one query", against_table(db, texts, plan),
                  Target("table", at_least=1.3))


def parallel_scan(db: Connection, plan: Plan) -> Figure:
    def scans_a_second(workers: int) -> float:
        db.execute(f"SET max_parallel_workers_per_gather = {workers}")
        seconds = timed(lambda: db.execute("SELECT sum(length(body)) FROM mq.events", prepare=False))
        db.execute("RESET max_parallel_workers_per_gather")
        return 1 / seconds

    samples = interleave({"mqstore": partial(scans_a_second, 1), "serial": partial(scans_a_second, 0)}, plan.rounds())
    return Figure("A scan with one parallel worker, by the clock", "runs/s", samples, [Target("serial", at_least=1.6)])


def scans(plan: Plan) -> Result:
    """Aggregates and searches over 300,000 events, in the commitlog and then archived."""
    events = plan.size(EVENTS)
    figures = []
    with event_store(plan, SETTINGS) as store:
        db = store.db
        fill(store, events)
        add_documents(store)
        for query in SCANS:
            progress(f"  {query.work}")
            figures.append(figure(f"{query.work}, {events:,} events", against_table(db, forms(db, query), plan),
                                  Target("table", at_least=query.at_least)))
        figures += [find_keys(db, events, plan), parallel_scan(db, plan)]
        store.archive_all()
        expect("messages archived", store.messages(), events)
        figures += [figure(f"{query.work}, {events:,} archived events", against_table(db, forms(db, query), plan),
                           Target("table", at_least=query.archived)) for query in SCANS if query.archived]
    return Result(figures)


def seek_figure(work: str, large: Connection, texts: dict[str, str], small: tuple[Connection, str],
                plan: Plan) -> Figure:
    turns: dict[str, Any] = {name: (large, text) for name, text in texts.items()}
    if large.rows(texts["mqstore"]) != large.rows(texts["table"]):
        raise RuntimeError(f"{texts['mqstore']} differs from the table")
    return figure(work, rates({**turns, "a tenth of it": small}, plan),
                  Target("table", at_least=0.33), Target("a tenth of it", at_least=0.67))


def seeks(plan: Plan) -> Result:
    """Queries that a table answers from an index, on 300,000 events and on a tenth of them."""
    events = plan.size(EVENTS)
    with event_store(plan, SETTINGS) as large, event_store(plan) as small:
        fill(large, events)
        fill(small, events // 10)
        return Result([seek_figure(f"{query.work}, {events:,} events", large.db, forms(large.db, query),
                                   (small.db, forms(small.db, query)["mqstore"]), plan) for query in SEEKS])


def add_waiting(store: EventStore, messages: int) -> None:
    """Half are delayed and half retrying, each until a time of its own. The table gets the same."""
    db = store.db
    delay = "interval '1 h' + (body::bigint * 7919 % 1000003) * interval '1 s'"
    db.execute(f"SELECT count(mq_send('events', body, delay => CASE WHEN n % 2 = 0 THEN {delay} END)) "
               f"FROM (SELECT n, n::text AS body FROM generate_series(1, {messages}) n) numbered")
    db.execute(f"SELECT count(mq_nack('events', 'readers', id, delay => {delay})) "
               f"FROM mq_pull('events', 'readers', {messages})")
    db.execute("CREATE TABLE waiting AS SELECT * FROM mq_pending('events'); CREATE INDEX ON waiting (due_at)")
    db.execute("VACUUM (FREEZE, ANALYZE) waiting")
    expect("messages pending", db.value("SELECT count(*) FROM waiting"), messages)


def next_due(plan: Plan) -> Result:
    """The next ten of mq_pending by due_at, among 300,000 and among a tenth of them."""
    messages = plan.size(EVENTS)
    query = "SELECT id, due_at, body FROM {} ORDER BY due_at LIMIT 10"
    texts = {"mqstore": query.format("mq_pending('events')"), "table": query.format("waiting")}
    with event_store(plan, SETTINGS) as large, event_store(plan) as small:
        add_waiting(large, messages)
        add_waiting(small, messages // 10)
        work = f"The next ten of {messages:,} in `mq_pending` by `due_at`"
        first = cpu_time(large.db, texts["mqstore"]) * 1000
        return Result([seek_figure(work, large.db, texts, (small.db, texts["mqstore"]), plan),
                       Figure(f"{work}, a session's first time", "CPU ms", {"mqstore": [first]})])


def add_dead_letters(store: EventStore, count: int, has_expired: bool) -> None:
    store.db.execute(f"SELECT count(mq_send('events', 'x', key => 'dead-' || n)) FROM generate_series(1, {count}) n")
    store.db.execute("SELECT count(mq_nack('events', 'readers', id, dead => true)) "
                     f"FROM mq_pull('events', 'readers', {count})")
    if has_expired:
        store.alter(retention="1 ms")
        store.expire()
        expect("messages left", store.messages(), 0)
        store.alter(retention=None)


def calls_by_key(db: Connection, call: str, keys: Iterator[int], count: int) -> float:
    """Calls for each second of CPU, each with the key of one message."""
    before = cpu_seconds(db.info.backend_pid)
    found = sum(db.value(call, [f"live-{key}"]) for key in itertools.islice(keys, count))
    seconds = cpu_seconds(db.info.backend_pid) - before
    expect("messages found", found, count)
    return count / seconds


def beside_dead_letters(plan: Plan) -> Result:
    """mq_trace and mq_erase beside 50,000 dead letters, also when those have outlived their queue entries."""
    dead, count = plan.size(DEAD_LETTERS), plan.size(2000)
    calls = {"mq_trace": "SELECT count(*) FROM mq_trace('events', %s::text)",
             "mq_erase": "SELECT mq_erase('events', %s::text)"}
    figures = []
    for has_expired in (False, True):
        with event_store(plan, {"synchronous_commit": "off"}) as beside, \
                event_store(plan, {"synchronous_commit": "off"}) as alone:
            stores = {"mqstore": beside, "without them": alone}
            add_dead_letters(beside, dead, has_expired)
            for store in stores.values():
                store.db.execute("SELECT count(mq_send('events', 'x', key => 'live-' || n)) "
                                 f"FROM generate_series(0, {count * plan.rounds()}) n")
            for function, call in calls.items():
                turns = {name: partial(calls_by_key, store.db, call, itertools.count(), count)
                         for name, store in stores.items()}
                figures.append(figure(f"`{function}` beside {dead:,} {'expired ' * has_expired}dead letters",
                                      interleave(turns, plan.rounds()), Target("without them", at_least=0.5)))
    return Result(figures)
