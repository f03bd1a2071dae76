"""count(*) reads no messages, and still counts exactly those that a scan would show."""

import pytest

from archive.archiving import archive, create, send_events
from harness import raises


def count(db):
    counted, read = db.row("SELECT (SELECT count(*) FROM mq.t) AS counted, (SELECT count(id) FROM mq.t)")
    assert counted == read == db.value("SELECT count(*) FROM mq_messages('t')")
    return counted


def decide(db):
    db.execute("SELECT mq_expire()")


def test_count_follows_snapshots_removals_and_own_sends(cluster):
    db, old, other = cluster.connect(), cluster.connect(), cluster.connect()
    create(db, queues=3)
    send_events(db, 4000, keys=40)
    with db.transaction(force_rollback=True):
        send_events(db, 10)
    decide(db)
    old.execute("BEGIN ISOLATION LEVEL REPEATABLE READ")
    assert count(old) == 4000

    send_events(db, 500, keys=40)
    assert (count(db), count(old)) == (4500, 4000)
    decide(db)
    assert (count(db), count(old)) == (4500, 4000)
    old.execute("COMMIT")

    with db.transaction():
        send_events(db, 7)
        assert (count(db), count(other)) == (4507, 4500)
        removed = db.execute("DELETE FROM mq.t WHERE queue_offset % 10 = 0").rowcount
        assert (count(db), count(other)) == (4507 - removed, 4500)
    assert count(other) == 4507 - removed
    decide(db)
    assert count(other) == 4507 - removed
    assert db.column("SELECT (SELECT count(*) FROM (SELECT FROM mq.t LIMIT n) few) FROM unnest('{3, 0, 2000}'::int[]) n"
                     ) == [3, 0, 2000]
    db.execute("TRUNCATE mq.t")
    assert count(db) == 0


def test_count_of_the_archive_and_in_parallel(cluster):
    db = cluster.connect()
    create(db, queues=3)
    send_events(db, 3000)
    archive(db)
    send_events(db, 100)
    assert count(db) == 3100
    left = 3100 - db.execute("DELETE FROM mq.t WHERE queue_offset % 7 = 0").rowcount
    decide(db)
    assert count(db) == left
    db.execute("SET parallel_setup_cost = 0; SET parallel_tuple_cost = 0; SET min_parallel_table_scan_size = 0")
    assert "Parallel Foreign Scan" in "".join(db.column("EXPLAIN SELECT count(*) FROM mq.t"))
    assert db.value("SELECT count(*) FROM mq.t") == left


@pytest.mark.parametrize("is_archived", [False, True])
def test_count_of_a_range(cluster, is_archived):
    db = cluster.connect()
    create(db, queues=3)
    for _ in range(20):
        send_events(db, 100)
    db.execute("DELETE FROM mq.t WHERE queue_offset % 11 = 0")
    archive(db) if is_archived else decide(db)
    with db.transaction():
        send_events(db, 5)
        db.execute("CREATE TABLE plain AS SELECT * FROM mq.t")
        low, high = (db.row("SELECT * FROM plain ORDER BY log_offset OFFSET %s LIMIT 1", [n]) for n in (333, 1555))
        conditions = ["queue = 1", "queue < 2 AND queue_offset >= 22", "queue_offset >= -1", "log_offset < 0",
                      "stored_at > '-infinity'", "stored_at <= 'infinity'", "stored_at < current_date + 1",
                      "log_offset < (SELECT NULL::int)"]
        for column in ("log_offset", "queue_offset", "stored_at"):
            first, last = (f"'{getattr(row, column)}'" for row in (low, high))
            conditions += [f"{column} {operator} {last}" for operator in ("<", "<=", "=", ">=", ">")]
            conditions += [f"{column} BETWEEN {first} AND {last}", f"{column} IN ({first}, {last})"]
        for condition in conditions:
            counts = [db.value(f"SELECT count(*) FROM {table} WHERE {condition}") for table in ("mq.t", "plain")]
            assert counts[0] == counts[1], condition
        assert db.value("SELECT count(*) FROM mq_messages('t', since => %s, until => %s, max_messages => 5000)",
                        [low.stored_at, high.stored_at]) == db.value(
            "SELECT count(*) FROM plain WHERE stored_at >= %s AND stored_at < %s", [low.stored_at, high.stored_at])
        assert db.value("SELECT count(*) FROM mq_messages('t', max_messages => 1234)") == 1234


def test_a_damaged_entry_is_not_passed_over(cluster):
    db = cluster.connect()
    create(db, queues=1)
    send_events(db, 50)
    decide(db)
    with min(cluster.store.glob("consumequeue/**/0/0*")).open("r+b") as entries:
        entries.seek(20 * 20)
        entries.write(bytes(20))
    with raises("XX001"):
        db.execute("SELECT count(*) FROM mq.t")
