"""Reading and deleting beside the same on a table, with small and large bodies: cached, cold and archived."""

from dataclasses import dataclass, replace
from functools import partial

from harness import Connection

from ..event_store import EventStore, event_store
from ..machine import evict
from ..results import Figure, Result, Samples, Target
from ..rounds import Plan, expect, progress, timed
from ..server import settle
from ..workload import CLICKS
from .queries import SETTINGS, figure, rates

TURN_SECONDS = 0.04
HALF = Target("table", at_least=0.5)


@dataclass(frozen=True)
class Pair:
    """A topic and a table of one name. Their bodies take turns from a table of so many."""

    name: str
    messages: int
    size_text: str
    bodies: str
    different: int

    def __str__(self) -> str:
        return f"{self.messages:,} × {self.size_text}"


# {t} is the topic or the table, and {middle} a log_offset halfway through.
QUERIES = {
    "`COPY TO`": "COPY (SELECT key, tag, body FROM {t}) TO '/dev/null'",
    "One tag of seven": "SELECT sum(length(body)) FROM {t} WHERE tag = 'kind-3'",
    "Count by tag": "SELECT tag, count(*) FROM {t} GROUP BY 1 ORDER BY 1",
    "`count(key)`": "SELECT count(key) FROM {t}",
    "A key prefix": "SELECT count(*) FROM {t} WHERE key LIKE 'order-12%'",
    "The first ten by key": "SELECT key FROM {t} ORDER BY key LIMIT 10",
    "A page of 100": "SELECT key, body FROM {t} WHERE log_offset > {middle} ORDER BY log_offset LIMIT 100",
    "One key": "SELECT body FROM {t} WHERE key = 'order-7'",
    "`DELETE` of all": "BEGIN; DELETE FROM {t}; ROLLBACK",
}

# The format rules these out: benchmark.md says why.
WITHOUT_TARGET = {"A key prefix", "The first ten by key", "Count by tag, archived", "A page of 100, archived"}


def add_bodies(store: EventStore) -> None:
    store.bodies_table()
    store.db.execute("CREATE TABLE clicks AS SELECT n - 1 AS n, body FROM unnest(%s::text[]) WITH ORDINALITY "
                     "AS given(body, n)", [CLICKS.texts])
    store.db.execute("CREATE TABLE reports AS SELECT n, (SELECT string_agg(body, '') FROM (SELECT body FROM "
                     "event_bodies e ORDER BY md5(e.n || '.' || r.n) LIMIT 107) part) AS body "
                     "FROM generate_series(0, 9) r(n)")


def fill(store: EventStore, pair: Pair) -> None:
    db = store.db
    db.execute("SELECT mq_create_topic(%s)", [pair.name])
    store.alter(pair.name, retention="forever")
    db.execute(f"CREATE TABLE {pair.name} (log_offset bigserial, key text, tag text, body text, "
               "stored_at timestamptz DEFAULT clock_timestamp())")
    for first in range(0, pair.messages, pair.different):
        for table in (f"mq.{pair.name}", pair.name):
            db.execute(f"INSERT INTO {table} (key, tag, body) SELECT 'order-' || {first} + n, "
                       f"'kind-' || ({first} + n) % 7, body FROM {pair.bodies} WHERE {first} + n < {pair.messages}")
    for column in ("log_offset", "key", "stored_at"):
        db.execute(f"CREATE INDEX ON {pair.name} ({column})")
    db.execute(f"VACUUM (FREEZE, ANALYZE) {pair.name}")


def forms(db: Connection, pair: Pair, query: str) -> dict[str, str]:
    half = pair.messages // 2
    middle = db.value(f"SELECT log_offset FROM mq.{pair.name} WHERE key = 'order-{half - 1}'")
    return {"mqstore": query.format(t=f"mq.{pair.name}", middle=middle),
            "table": query.format(t=pair.name, middle=half)}


def outcome(db: Connection, text: str) -> object:
    """The rows, or for a statement without any its tag, which has their number."""
    cursor = db.execute(text, prepare=False)
    if text.startswith("BEGIN"):
        cursor.nextset()
    return cursor.fetchall() if cursor.description else cursor.statusmessage


def by_cpu(db: Connection, pair: Pair, work: str, plan: Plan, state: str = "") -> Figure:
    progress(f"  {work}{state}, {pair}")
    texts = forms(db, pair, QUERIES[work])
    if outcome(db, texts["mqstore"]) != outcome(db, texts["table"]):
        raise RuntimeError(f"{texts['mqstore']} differs from the table")
    samples = rates({name: (db, text) for name, text in texts.items()}, plan)
    if "DELETE" in work:
        db.execute(f"VACUUM (FREEZE) {pair.name}")
    return figure(f"{work}{state}, {pair}", samples, *([] if work + state in WITHOUT_TARGET else [HALF]))


def cold_rates(store: EventStore, texts: dict[str, str], plan: Plan) -> Samples:
    """By the clock, from an empty page cache. Stopping unmaps the store and empties shared_buffers."""
    samples: Samples = {name: [] for name in texts}
    for _ in range(plan.rounds()):
        store.cluster.stop()
        evict(store.cluster.store)
        evict(store.cluster.data / "base")
        store.db = store.cluster.start().connect()
        for name, text in texts.items():
            store.db.execute(f"EXPLAIN {text}")
            samples[name].append(1 / timed(partial(store.db.execute, text, prepare=False)))
    return samples


def verify(db: Connection, pairs: list[Pair], plan: Plan) -> Figure:
    names = ", ".join(f"'{pair.name}'::regclass" for pair in pairs)
    db.execute("CREATE EXTENSION amcheck")
    texts = {"mqstore": "SELECT count(*) FROM mq_verify()",
             "table": f"SELECT (SELECT count(*) FROM unnest(ARRAY[{names}]) t, verify_heapam(t, check_toast => true)) "
                      f"AS faults, count(bt_index_check(indexrelid, true)) FROM pg_index WHERE indrelid IN ({names})"}
    for text in texts.values():
        expect("faults", db.rows(text)[0][0], 0)
    return figure("`mq_verify()` of those topics, against amcheck",
                  rates({name: (db, text) for name, text in texts.items()}, plan), HALF)


def table_forms(plan: Plan) -> Result:
    """COPY TO, filters, pages, DELETE and mq_verify beside a table, on 100 B and 100 kB bodies."""
    small = Pair("small", plan.size(100_000), "100 B", "clicks", len(CLICKS.texts))
    few = Pair("few", 1000, "100 B", "clicks", len(CLICKS.texts))
    large = Pair("large", plan.size(1000), "100 kB", "reports", 10)
    plan = replace(plan, given_seconds=plan.seconds(TURN_SECONDS))
    with event_store(plan, SETTINGS) as store:
        add_bodies(store)
        for pair in (small, few, large):
            fill(store, pair)
        settle(store.cluster)
        figures = [by_cpu(store.db, small, work, plan) for work in QUERIES]
        figures += [by_cpu(store.db, few, work, plan) for work in ("Count by tag", "`DELETE` of all")]
        figures += [by_cpu(store.db, large, work, plan) for work in ("One tag of seven", "Count by tag", "One key")]
        figures.append(verify(store.db, [small, few, large], plan))
        figures.append(Figure(f"One tag of seven from a cold cache, {small}", "runs/s",
                              cold_rates(store, forms(store.db, small, QUERIES["One tag of seven"]), plan), [HALF]))
        store.archive_all()
        figures += [by_cpu(store.db, small, work, plan, ", archived")
                    for work in ("`COPY TO`", "Count by tag", "A page of 100", "One key", "`DELETE` of all")]
    return Result(figures)
