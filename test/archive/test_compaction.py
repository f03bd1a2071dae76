"""compact_after keeps the latest message of each key."""

import random
import time

import pytest
from archiving import alter, archive, create, segments, status, wait_until_older
from harness import raises, wait_until

LEFT = "SELECT key, body FROM mq.t"


def send(db, *messages):
    """Each is a key and a body."""
    db.execute("SELECT mq_send('t', body, key => key) FROM unnest(%s::text[], %s::text[]) m (key, body)",
               [list(column) for column in zip(*messages)])


def compacted(db):
    db.execute("SELECT mq_expire()")
    return db.rows(LEFT)


@pytest.fixture
def db(fault_cluster):
    db = fault_cluster.connect()
    create(db, queues=1)
    return db


@pytest.mark.parametrize("archived", [False, True])
def test_the_latest_of_each_key_stays_where_it_was(fault_cluster, db, archived):
    send(db, ("a", "1"), (None, "x"), ("b", "1"), ("a", "2"), (None, "x"), ("c", "1"), ("b", ""), (None, ""),
         ("", "1"), ("", "2"))
    if archived:
        archive(db)
    alter(db, "t", compact_after="0")
    assert compacted(db) == [(None, "x"), ("a", "2"), (None, "x"), ("c", "1"), (None, ""), ("", "2")]
    for _ in ["running", "restarted"]:
        assert fault_cluster.column("SELECT queue_offset FROM mq.t") == [1, 3, 4, 5, 7, 9]
        assert fault_cluster.value("SELECT messages FROM mq_topics WHERE topic = 't'") == 6
        assert fault_cluster.column("SELECT body FROM mq_find_key('t', 'a'::text)") == ["2"]
        assert fault_cluster.rows("SELECT * FROM mq_verify()") == []
        fault_cluster.restart("kill")


def test_the_worker_compacts_by_itself_and_keeps_the_rest_for_ever(fault_cluster, db):
    fault_cluster.configure({"mqstore.retention": "1s"})
    alter(db, "t", compact_after="1 s")
    send(db, ("a", "1"), ("a", "2"))
    wait_until(lambda: db.rows(LEFT) == [("a", "2")], "compaction", 11)
    archive(db)
    assert db.rows(LEFT) == [("a", "2")]


def test_a_young_message_supersedes_nothing_but_keeps_its_key_from_ending(db):
    send(db, ("a", "1"), ("b", "1"), ("b", ""))
    wait_until_older(db, "t", "2 s")
    with db.transaction():
        send(db, ("a", "2"), ("b", "2"))
        alter(db, "t", compact_after="2 s")
    assert compacted(db) == [("a", "1"), ("b", ""), ("a", "2"), ("b", "2")]


def test_what_a_group_has_not_read_stays(db):
    db.execute("SELECT mq_subscribe('t', 'g')")
    alter(db, "t", compact_after="0")
    send(db, ("a", "1"), ("a", "2"), ("b", "1"), ("b", ""), ("a", "3"))
    db.execute("SELECT mq_pull('t', 'g', 1)")
    assert compacted(db) == [("a", "2"), ("b", "1"), ("b", ""), ("a", "3")]
    db.execute("SELECT mq_pull('t', 'g')")
    assert compacted(db) == [("a", "3")]


def test_a_snapshot_that_cannot_see_the_later_one_keeps_the_earlier(fault_cluster, db):
    alter(db, "t", compact_after="0")
    send(db, ("a", "1"))
    with fault_cluster.connect() as old, old.transaction():
        old.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; SELECT 1")
        send(db, ("a", "2"))
        db.execute("SELECT mq_expire()")
        assert old.rows(LEFT) == [("a", "1")]
    assert compacted(db) == [("a", "2")]


@pytest.mark.parametrize("archived", [False, True])
def test_a_pending_message_outlives_its_successor(fault_cluster, db, archived):
    db.execute("SELECT mq_subscribe('t', 'g')")
    send(db, ("a", "1"), ("a", "2"))
    if archived:
        archive(db)
    first = db.value("SELECT id FROM mq_pull('t', 'g', 1, '1 h')")
    alter(db, "t", compact_after="0")
    assert compacted(db) == [("a", "2")]
    archive(db)
    fault_cluster.restart("kill")
    assert fault_cluster.value("SELECT mq_nack('t', 'g', %s, delay => '0')", [first])
    assert sorted(fault_cluster.column("SELECT body FROM mq_pull('t', 'g')")) == ["1", "2"]


@pytest.mark.parametrize("memory", ["ample", "short"])
def test_random_updates_against_a_dictionary(fault_cluster, db, memory):
    rng = random.Random(memory)
    if memory == "short":
        fault_cluster.arm("compact_memory", "skip")
    alter(db, "t", compact_after="0")
    latest = {}
    for turn in range(6):
        batch = [(str(rng.randrange(25)), rng.choice(["", *[f"{turn}.{n}"] * 5])) for n in range(100)]
        send(db, *batch)
        for key, body in batch:
            latest.pop(key, None)
            latest[key] = body
        if turn % 2:
            archive(db)
        assert compacted(db) == [(key, body) for key, body in latest.items() if body]


def test_the_disk_follows_the_live_keys(fault_cluster, db):
    alter(db, "t", compact_after="0")
    for _ in range(4):
        db.execute("SELECT mq_send('t', repeat(md5(random()::text), 30), key => n % 50) "
                   "FROM generate_series(1, 2000) n")
    wait_until(lambda: status(db, "log_end - log_start") < 2 << 20, "the files to go")
    archive(db)
    assert len(db.rows(LEFT)) == 50
    limit = 20_000 if fault_cluster.compression_libraries() else 60_000
    assert sum(path.stat().st_size for path in segments(fault_cluster)) < limit


@pytest.mark.parametrize("mistake", ["wrong", ""])
def test_a_message_that_is_deleted_during_a_pass_supersedes_nothing(fault_cluster, db, mistake):
    send(db, *[("often", "x"), (None, "x")] * 8000, ("a", "right"), ("a", mistake))
    with fault_cluster.paused("compact_before"):
        alter(db, "t", compact_after="0")
        fault_cluster.wait_reached("compact_before")
        assert db.execute("DELETE FROM mq.t WHERE queue_offset = 16001").rowcount == 1
        time.sleep(0.1)  # The next verdict is then due before the next slice.
    wait_until(lambda: db.value("SELECT count(*) FROM mq.t WHERE key = 'often'") == 1)
    assert [row for row in compacted(db) if row[0]] == [("often", "x"), ("a", "right")]


def test_a_longer_compact_after_stops_the_pass_that_is_running(fault_cluster, db):
    send(db, *[("often", "x"), (None, "x")] * 8000, ("a", "1"), ("a", "2"))
    with fault_cluster.paused("compact_before"):
        alter(db, "t", compact_after="0")
        fault_cluster.wait_reached("compact_before")
        alter(db, "t", compact_after="1 h")
    time.sleep(0.5)
    assert db.column("SELECT body FROM mq.t WHERE key = 'a' ORDER BY log_offset") == ["1", "2"]


def test_a_message_that_is_compacted_after_its_pull_cannot_become_a_dead_letter(fault_cluster, db):
    db.execute("SELECT mq_subscribe('t', 'g', keep_unread => false)")
    send(db, ("a", "1"), ("a", "2"))
    consumer = fault_cluster.connect()
    with raises("55000", "since it was pulled"), consumer.transaction():
        pulled = consumer.value("SELECT id FROM mq_pull('t', 'g', 1)")
        alter(db, "t", compact_after="0")
        assert compacted(db) == [("a", "2")]
        consumer.execute("SELECT mq_nack('t', 'g', %s, dead => true)", [pulled])
    archive(db)
    assert db.column("SELECT body FROM mq_pull('t', 'g')") == ["2"]
