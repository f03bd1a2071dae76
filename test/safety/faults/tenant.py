"""A role in another database that fills every limit in turn, while the load's database goes on."""

import contextlib
from concurrent.futures import ThreadPoolExecutor
from typing import Iterator

import psycopg

from harness import Connection, wait_until

from .catalog import fault
from .pair import TENANT, Pair

MB = 1 << 20
FULL = "53100"
NO_ROOM = "54000"

SETUP = """
SELECT mq_create_topic('hoard', 4), mq_subscribe('hoard', 'g'), mq_subscribe('hoard', 'each', broadcast => true);
SELECT count(mq_send('hoard', 'x')) FROM generate_series(1, 6000)
"""
SLOW_HANDLER = """
CREATE OR REPLACE FUNCTION public.dawdle(m mq_message) RETURNS void LANGUAGE sql AS 'SELECT pg_sleep(0.2)';
SELECT mq_subscribe('hoard', 'slow'), mq_alter_group('hoard', 'slow', 'workers', 4),
       mq_alter_group('hoard', 'slow', 'handler', 'public.dawdle')
"""
DEAD_LETTERS = """
SELECT mq_create_topic('dead', 1);
SELECT mq_subscribe('dead', 'g' || n) FROM generate_series(1, 30) n;
SELECT mq_send('dead', repeat('x', 100000)) FROM generate_series(1, 5);
SELECT mq_nack('dead', 'g' || n, id, dead => true) FROM generate_series(1, 30) n, mq_pull('dead', 'g' || n);
SELECT mq_alter_topic('dead', 'retention', '1 ms');
SELECT mq_send('dead', repeat('x', 100000)) FROM generate_series(1, 25);
SELECT mq_seek('dead', 'g' || n, 'latest') FROM generate_series(1, 30) n
"""
LARGE_SENDS = "SELECT mq_send('hoard', repeat('x', 100000)) FROM generate_series(1, %s::int)"


def take_all(db: Connection, statement: str, batch: int, refusal: str) -> None:
    while batch:
        try:
            db.execute(statement, [batch])
        except psycopg.Error as error:
            if error.sqlstate != refusal:
                raise
            batch //= 8


@contextlib.contextmanager
def leases(pair: Pair, db: Connection) -> Iterator[None]:
    take_all(db, "SELECT count(*) FROM mq_pull('hoard', 'g', %s::int, '10 years')", 512, NO_ROOM)
    yield


@contextlib.contextmanager
def topics(pair: Pair, db: Connection) -> Iterator[None]:
    take_all(db, "SELECT mq_create_topic('t' || md5(random()::text), %s::int)", 512, NO_ROOM)
    yield


@contextlib.contextmanager
def consumers(pair: Pair, db: Connection) -> Iterator[None]:
    take_all(db, "SELECT mq_pull('hoard', 'each', 1, consumer => md5(random()::text)) "
                 "FROM generate_series(1, %s::int)", 64, NO_ROOM)
    yield


@contextlib.contextmanager
def handler_processes(pair: Pair, db: Connection) -> Iterator[None]:
    db.execute(SLOW_HANDLER)
    wait_until(lambda: db.value("SELECT handled > 0 FROM mq_handlers"), "the slow handler to begin")
    yield
    db.execute("SELECT mq_alter_group('hoard', 'slow', 'handler', NULL)")


@contextlib.contextmanager
def dead_letters(pair: Pair, db: Connection) -> Iterator[None]:
    for statement in DEAD_LETTERS.split(";"):
        db.execute(statement)
    pair.primary.execute("SELECT mq_expire()")
    yield
    assert db.value("SELECT count(*) FROM mq_pending('dead') WHERE length(body) = 100000") == 150


def cleans_past(pair: Pair, position: int) -> bool:
    """Adds a file's worth of dead messages, and says whether the file that has a position is gone."""
    pair.primary.execute("SELECT mq_send('brief', repeat('x', 100000)) FROM generate_series(1, 11)")
    pair.primary.execute("SELECT mq_expire()")
    return (pair.primary.value("SELECT log_end FROM mq_status") > position
            and not (pair.primary.store / "commitlog" / f"{position - position % MB:020}").exists())


@contextlib.contextmanager
def stalled_commit(pair: Pair, db: Connection) -> Iterator[None]:
    db.execute("CREATE TEMP TABLE child () INHERITS (public.parent) ON COMMIT DELETE ROWS")
    pid = db.info.backend_pid
    with ThreadPoolExecutor(1) as pool, pair.primary.connect(TENANT, TENANT) as blocker:
        blocker.execute("BEGIN; LOCK public.parent IN ACCESS SHARE MODE")
        commit = pool.submit(db.execute, "SELECT mq_send('hoard', 'x'), count(*) FROM mq_pull('hoard', 'g'); "
                                         "INSERT INTO child VALUES (1)")
        wait_until(lambda: pair.primary.value("SELECT blocked_by_pid FROM mq_status") == pid, "the commit to stall")
        yield
        end = pair.primary.value("SELECT log_end FROM mq_status")
        wait_until(lambda: cleans_past(pair, end + MB), "later commitlog files to go")
    commit.result()
    db.execute("DROP TABLE child")


@contextlib.contextmanager
def disk(pair: Pair, db: Connection) -> Iterator[None]:
    """The load counts as holding little. By free space, the WAL alone could take the few megabytes kept for it."""
    pair.primary.execute("SELECT mq_expire()")
    held = pair.primary.value("SELECT disk_bytes FROM mq_status") // MB + 1
    db.execute("SELECT mq_unsubscribe('hoard', 'each')")
    pair.primary.configure({"mqstore.max_size": 6 * held + 40})
    take_all(db, LARGE_SENDS, 8, FULL)
    yield
    pair.primary.configure({"mqstore.max_size": None})


@contextlib.contextmanager
def topic_limit(pair: Pair, db: Connection) -> Iterator[None]:
    db.execute("SELECT mq_alter_topic('hoard', 'max_bytes', '1MB')")
    take_all(db, LARGE_SENDS, 8, FULL)
    yield


def assert_others_go_on(pair: Pair) -> None:
    handled = "SELECT coalesce(max(n), 0) FROM ledger_handled"
    before = pair.primary.value(handled)
    pair.load.wait_for_progress(4)
    wait_until(lambda: pair.primary.value(handled) > before, "the ledger's handlers", 20)
    pair.primary.execute("SELECT mq_send('brief', 'x')")
    wait_until(lambda: pair.primary.value("SELECT messages FROM mq_topics WHERE topic = 'brief'") == 0, "expiry", 20)


GREEDS = [dead_letters, stalled_commit, disk, topic_limit, leases, topics, consumers, handler_processes]


@fault(4)
def greedy_tenant(pair: Pair) -> str:
    greed = GREEDS[pair.counts["greeds"] % len(GREEDS)]
    pair.counts["greeds"] += 1
    pair.primary.execute("SELECT mq_create_topic('brief', 1), mq_alter_topic('brief', 'retention', '1 ms')")
    with pair.primary.connect(TENANT, TENANT) as db:
        db.execute(SETUP)
        with greed(pair, db):
            assert_others_go_on(pair)
        db.execute("SELECT mq_drop_topic(topic) FROM mq_topics")
    pair.primary.execute("SELECT mq_drop_topic('brief')")
    wait_until(lambda: not pair.primary.rows("SELECT FROM mq_memory WHERE owner = %s", [TENANT]), "its memory")
    return greed.__name__.replace("_", " ")
