"""A read that pages never skips; any other shows all that its snapshot sees."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import raises, wait_until
from plans import rows_read, store_scan

PAGES = [
    "SELECT body FROM mq.t WHERE log_offset > 0 ORDER BY log_offset",
    "SELECT body FROM mq.t WHERE 0 <= log_offset",
    "SELECT body FROM mq.t WHERE log_offset > 0.5",
    "SELECT body FROM mq.t WHERE log_offset > (SELECT 0) ORDER BY log_offset DESC",
    "SELECT body FROM mq.t WHERE now() IS NULL OR log_offset > 0",
    "SELECT body FROM mq.t WHERE (log_offset, body) > (0, '')",
    "SELECT body FROM mq.t WHERE queue_offset BETWEEN 0 AND 99",
    "SELECT body FROM mq.t ORDER BY log_offset LIMIT 10",
    "SELECT body FROM mq.t ORDER BY log_offset NULLS FIRST",
    "SELECT body FROM mq.t ORDER BY queue, queue_offset",
    "SELECT body FROM mq.t WHERE queue = 0 ORDER BY queue_offset",
    "SELECT body FROM mq.t WHERE topic = 't' ORDER BY topic, log_offset",
    "SELECT body FROM (TABLE mq.t) v ORDER BY log_offset",
    "SELECT body FROM (TABLE mq.t UNION ALL SELECT * FROM mq.t WHERE tag = 'none') v ORDER BY log_offset",
    "SELECT body FROM marks JOIN mq.t ON log_offset > mark",
    "SELECT body FROM keys JOIN mq.t USING (key) WHERE log_offset > 0",
    "SELECT body FROM mq.t WHERE key IN ('k', 'other') AND log_offset > 0",
    "SELECT body FROM mq.t WHERE key = 'k' AND queue_offset >= 0",
    "SELECT body FROM mq_messages('t', 0)",
    "SELECT body FROM mq_messages('t') WHERE log_offset > 0",
    "SELECT body FROM mq_messages('t') ORDER BY log_offset",
    "SELECT body FROM ROWS FROM (mq_messages('t'), generate_series(1, 1))",
    "SELECT body FROM mq_find_key('t', 'k') WHERE log_offset > 0",
    "SELECT body FROM mq.t WHERE NOT log_offset <= 0",
    "SELECT body FROM mq.t WHERE NULL IS NULL OR log_offset > NULL",
    "SELECT body FROM inlined() ORDER BY log_offset",
    "SELECT body FROM barrier ORDER BY log_offset LIMIT 10",
    "SELECT body FROM barrier ORDER BY queue, queue_offset",
    "SELECT body FROM barrier GROUP BY body, log_offset ORDER BY log_offset",
    "SELECT body FROM marks JOIN barrier ON log_offset > mark",
    "SELECT body FROM (SELECT DISTINCT body, log_offset AS at FROM barrier) v ORDER BY at",
    "SELECT body FROM (SELECT *, count(*) OVER () FROM mq.t) v WHERE log_offset > 0",
    "SELECT body FROM (SELECT * FROM mq_messages('t') OFFSET 0) v ORDER BY log_offset",
    "SELECT body FROM (SELECT '' AS body, 0 AS log_offset WHERE false UNION SELECT body, log_offset FROM mq.t) v "
    "ORDER BY log_offset",
    "WITH m AS MATERIALIZED (TABLE mq.t) SELECT body FROM m ORDER BY log_offset",
    "WITH m AS MATERIALIZED (TABLE mq.t), n AS (TABLE m) SELECT (SELECT body FROM n WHERE log_offset > 0)",
]
SHOW_ALL = [
    "SELECT body FROM mq.t",
    "SELECT body FROM mq.t WHERE stored_at > now() - interval '1 h' ORDER BY stored_at",
    "SELECT body FROM mq.t WHERE log_offset < 1e15::bigint",
    "SELECT body FROM mq.t ORDER BY log_offset DESC",
    "SELECT body FROM mq.t ORDER BY key, log_offset",
    "SELECT body FROM mq.t WHERE key IN ('k', 'other') ORDER BY log_offset",
    "SELECT body FROM keys JOIN mq.t USING (key) ORDER BY log_offset",
    "SELECT body FROM mq_messages('t')",
    "SELECT body FROM mq_messages('t') ORDER BY log_offset DESC",
    "SELECT body FROM barrier ORDER BY log_offset DESC",
    "SELECT body FROM (SELECT * FROM mq.t ORDER BY log_offset DESC LIMIT 10) newest ORDER BY log_offset",
    "SELECT body FROM barrier WHERE EXISTS (SELECT FROM barrier ORDER BY log_offset)",
    "WITH m AS MATERIALIZED (TABLE mq.t) SELECT body FROM m WHERE key IN ('k', 'other') ORDER BY log_offset",
]
EVERYTHING = ["after", "before", "beside"]


def send(db, body, key="k", queue=0):
    db.execute("SELECT mq_send('t', %s::text, %s::text, queue => %s)", [body, key, queue])


@contextlib.contextmanager
def commit_under_way(cluster):
    """Its message is appended, and its commit record is not written until the block ends."""
    sender = cluster.connect()
    pid = sender.info.backend_pid
    with ThreadPoolExecutor() as pool, cluster.paused("commit_before"):
        pool.submit(send, sender, "slow")
        cluster.wait_reached("commit_before")
        with cluster.frozen(pid):
            cluster.disarm("commit_before")
            yield


def test_a_commit_under_way(fault_cluster):
    db = fault_cluster.connect()
    db.execute("""SELECT mq_create_topic('t', 2);
                  CREATE TABLE marks AS SELECT 0 AS mark;
                  CREATE VIEW barrier WITH (security_barrier) AS TABLE mq.t;
                  CREATE FUNCTION inlined() RETURNS SETOF mq.t STABLE LANGUAGE sql AS 'TABLE mq.t';
                  CREATE TABLE keys AS SELECT unnest('{k,other}'::text[]) AS key; ANALYZE marks, keys""")
    standby = fault_cluster.standby()
    send(db, "before")
    older = fault_cluster.connect()
    with commit_under_way(fault_cluster):
        send(db, "beside", "other", 1)
        send(db, "after")
        older.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1")
        standby.wait_for_replay(fault_cluster)
        for reader in (db, standby.connect()):
            for query in PAGES:
                assert reader.column(query) == ["before"], query
            for query in SHOW_ALL:
                assert sorted(reader.column(query)) == EVERYTHING, query
            assert reader.column("SELECT body FROM mq.t WHERE queue = 1 AND queue_offset >= 0") == ["beside"]
        assert db.value("SELECT min(queue_offset) FROM mq.t WHERE queue = 0 AND body <> 'before'") == 2
        after = db.value("SELECT id FROM mq.t WHERE body = 'after'")
        assert db.column("SELECT body FROM mq.t WHERE id = %s ORDER BY log_offset", [after]) == ["after"]
        assert db.column("SELECT body FROM mq_find_key('t', 'k')") == ["after", "before"]

        # No serial order of the transactions would give the page.
        db.execute("SET default_transaction_isolation = serializable")
        for query in PAGES:
            with raises("40001"):
                db.execute(query)
        for query in SHOW_ALL:
            assert sorted(db.column(query)) == EVERYTHING, query
        db.execute("RESET default_transaction_isolation")

    # To an older snapshot it is under way for good, verdict or not.
    db.execute("SELECT mq_expire()")
    assert db.column(PAGES[0]) == ["before", "slow", "beside", "after"]
    for query in PAGES:
        assert older.column(query) == ["before"], query
    for query in SHOW_ALL:
        assert sorted(older.column(query)) == EVERYTHING, query


def test_readers_miss_nothing_beside_senders_and_timers(db, connect):
    db.execute("SELECT mq_create_topic('t', 8)")
    done = threading.Event()

    def sender(number):
        connection = connect()
        for n in range(150):
            body = f"{number}/{n}"
            connection.execute("SELECT mq_send('t', %s::text, delay => %s::interval) FROM generate_series(1, 3)",
                               [body, f"{n} ms" if number == 0 else None])
            assert number == 0 or connection.value(
                "SELECT count(*) FROM mq.t WHERE stored_at > now() - interval '1 h' AND body = %s", [body]) == 3

    def pager():
        connection, seen = connect(), [0]
        while True:
            is_last = done.is_set()
            page = connection.column("SELECT log_offset FROM mq.t WHERE log_offset > %s ORDER BY 1 LIMIT 50", seen[-1:])
            seen += page
            if is_last and not page:
                return seen[1:]

    with ThreadPoolExecutor(5) as pool:
        paged = pool.submit(pager)
        try:
            list(pool.map(sender, range(4)))
            wait_until(lambda: db.value("SELECT count(*) FROM mq.t") == 1800)
        finally:
            done.set()
    assert paged.result() == db.column("SELECT log_offset FROM mq.t ORDER BY 1")


@pytest.mark.parametrize("is_archived", [False, True])
def test_a_range_of_log_offsets_reads_only_itself(make_cluster, is_archived):
    db = make_cluster({"mqstore.retention": "1s"}, tiny=is_archived).connect()
    db.execute("SELECT mq_create_topic('t', 3), mq_alter_topic('t', 'retention', 'forever')")
    db.execute("SELECT count(mq_send('t', lpad(n::text, 900, '0'))) FROM generate_series(1, 6000) n")
    db.execute("DELETE FROM mq.t WHERE body::int % 5 = 0 OR body::int BETWEEN 1000 AND 2000")
    db.execute("SELECT mq_expire()")
    if is_archived:
        wait_until(lambda: db.value("SELECT (SELECT log_start >= 5 << 20 FROM mq_status) FROM mq_expire()"))
    offsets = db.column("SELECT log_offset FROM mq.t")
    for at in (0, 1, 795, 2500, len(offsets) - 11):
        for low, high in ((offsets[at], offsets[at + 10]), (offsets[at] + 1, offsets[at + 10] - 1)):
            query = f"SELECT log_offset FROM mq.t WHERE log_offset BETWEEN {low} AND {high}"
            assert db.column(query) == [offset for offset in offsets if low <= offset <= high]
            assert rows_read(store_scan(db, query)) <= 11 + 3
        query = f"SELECT log_offset FROM mq.t WHERE log_offset < {offsets[at]} ORDER BY 1 DESC LIMIT 5"
        assert db.column(query) == offsets[:at][::-1][:5]
        assert rows_read(store_scan(db, query)) <= 5 + 3
    assert db.column("SELECT log_offset FROM mq.t WHERE log_offset > %s", offsets[-1:]) == []
    assert db.column("SELECT log_offset FROM mq.t WHERE log_offset < -1") == []
