"""SERIALIZABLE transactions that read and send conflict as they would on a table."""

import uuid
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

from harness import raises

BEGIN = "BEGIN ISOLATION LEVEL SERIALIZABLE"

# A read of what {} names, and a send that it would find.
BY_KEY = {
    "key": ("SELECT * FROM mq.t WHERE key = '{}'", "SELECT mq_send('t', 'b', key => '{}')"),
    "keys": ("SELECT * FROM mq.t WHERE key IN ('x', '{}')", "INSERT INTO mq.t (key, body) VALUES ('{}', 'b')"),
    "id": ("SELECT * FROM mq.t WHERE id = '{}'", "INSERT INTO mq.t (id, body) VALUES ('{}', 'b')"),
    "find key": ("SELECT * FROM mq_find_key('t', '{}')", "SELECT mq_send('t', 'b', key => '{}')"),
    "find extra key": ("SELECT mq_find_key('t', '{}')", "SELECT mq_send('t', 'b', extra_keys => '{{y,{}}}')"),
    "find id": ("SELECT * FROM mq_find_key('t', '{}')", "INSERT INTO mq.t (id, body) VALUES ('{}', 'b')"),
}
SCANS = {
    "table": ("SELECT * FROM mq.t WHERE body = '{}'", "SELECT mq_send('t', '{}')"),
    "tag": ("SELECT * FROM mq.t WHERE tag = '{}'", "SELECT mq_send('t', 'b', tag => '{}')"),
    "messages": ("SELECT * FROM mq_messages('t') WHERE body = '{}'", "SELECT mq_send('t', '{}')"),
}
WAYS = {**BY_KEY, **SCANS}
ONE, OTHER = uuid.UUID(int=1), uuid.UUID(int=2)


@pytest.fixture
def pair(db, connect):
    """Two transactions that have their snapshots."""
    db.execute("SELECT mq_create_topic('t', 1), mq_subscribe('t', 'g'), mq_send('t', 'old')")
    sessions = connect(), connect()
    for session in sessions:
        session.execute(f"{BEGIN}; SELECT 1")
    return sessions


def find_none_and_send(session, way, name=ONE):
    read, send = WAYS[way]
    assert session.rows(read.format(name)) == []
    session.execute(send.format(name))


@pytest.mark.parametrize("way", WAYS)
def test_of_two_that_find_nothing_and_send_the_second_fails(db, pair, way):
    for session in pair:
        find_none_and_send(session, way)
    pair[0].execute("COMMIT")
    with raises("40001"):
        pair[1].execute("COMMIT")
    assert len(db.rows(WAYS[way][0].format(ONE))) == 1


@pytest.mark.parametrize("way", WAYS)
def test_also_if_it_reads_after_the_first_has_committed(db, pair, way):
    # In a scan, the message that matters is then behind another that the snapshot hides.
    db.execute("SELECT mq_send('t', 'newer')")
    find_none_and_send(pair[0], way)
    pair[0].execute("COMMIT")
    with raises("40001"):
        find_none_and_send(pair[1], way)
        pair[1].execute("COMMIT")


@pytest.mark.parametrize("way", ["key", "find extra key", "table"])
@pytest.mark.parametrize("reads_first", [True, False])
def test_also_if_the_first_is_prepared(db, dbname, pair, way, reads_first):
    if reads_first:
        find_none_and_send(pair[1], way)
    find_none_and_send(pair[0], way)
    pair[0].execute(f"PREPARE TRANSACTION '{dbname}'")
    try:
        with raises("40001"):
            if not reads_first:
                find_none_and_send(pair[1], way)
            pair[1].execute("COMMIT")
    finally:
        db.execute(f"COMMIT PREPARED '{dbname}'")


def test_also_if_the_send_has_gone_to_a_temporary_file(pair):
    for session in pair:
        find_none_and_send(session, "key")
        session.execute("SELECT mq_send('t', repeat('x', 1000000)) FROM generate_series(1, 8)")
    pair[0].execute("COMMIT")
    with raises("40001"):
        pair[1].execute("COMMIT")


def test_skew_between_a_topic_and_a_table(db, pair):
    db.execute("CREATE TABLE flags (n int)")
    pair[0].execute("SELECT * FROM mq_find_key('t', 'k'); INSERT INTO flags VALUES (1)")
    pair[1].execute("SELECT * FROM flags; SELECT mq_send('t', 'b', key => 'k'); COMMIT")
    with raises("40001"):
        pair[0].execute("COMMIT")


@pytest.mark.parametrize("way", BY_KEY)
def test_different_keys_do_not_conflict(db, pair, way):
    for session, name in zip(pair, [ONE, OTHER]):
        find_none_and_send(session, way, name)
    for session in pair:
        session.execute("COMMIT")
    assert db.value("SELECT count(*) FROM mq.t") == 3


@pytest.mark.parametrize("send", ["SAVEPOINT s; SELECT mq_send('t', 'b'); ROLLBACK TO s",
                                  "SELECT mq_send('t', 'b', delay => '1 h')",
                                  "SELECT mq_create_topic('u'), mq_send('u', 'b'), mq_drop_topic('u')"])
def test_a_send_that_no_read_would_find_does_not_conflict(db, pair, send):
    pair[0].execute("SELECT * FROM mq.t; SELECT mq_send('t', 'b')")
    pair[1].execute(f"SELECT * FROM mq.t; {send}")
    for session in pair:
        session.execute("COMMIT")
    assert db.column("SELECT body FROM mq.t") == ["old", "b"]


def test_pulls_take_no_predicate_locks(db, pair):
    for session in pair:
        session.execute("SELECT mq_wait('t', 'g', '0'); SELECT * FROM mq_pull('t', 'g'); SELECT mq_send('t', 'b')")
    assert db.rows("SELECT * FROM pg_locks WHERE mode = 'SIReadLock' AND relation = 'mq.t'::regclass") == []
    for session in pair:
        session.execute("COMMIT")


def test_a_page_fails_rather_than_miss_a_message_behind_a_stalled_commit(fault_cluster):
    db, stalled = fault_cluster.connect(), fault_cluster.connect()
    db.execute("SELECT mq_create_topic('t', 1)")
    with ThreadPoolExecutor() as pool, fault_cluster.paused("commit_before"):
        pool.submit(stalled.execute, "SELECT mq_send('t', 'first')")
        fault_cluster.wait_reached("commit_before")
        with fault_cluster.frozen(stalled.info.backend_pid):
            fault_cluster.disarm("commit_before")
            db.execute("SELECT mq_send('t', 'second')")
            assert db.column("SELECT body FROM mq.t ORDER BY queue_offset") == []
            db.execute("SET default_transaction_isolation = serializable")
            with raises("40001", "another commit"):
                db.execute("SELECT body FROM mq.t ORDER BY queue_offset")
            assert db.column("SELECT body FROM mq.t") == ["second"]
    assert db.column("SELECT body FROM mq.t") == ["first", "second"]


@pytest.mark.parametrize("way", ["find key", "table"])
def test_racing_sessions_send_each_key_once(db, connect, way):
    db.execute("SELECT mq_create_topic('t', 2)")
    read, send = WAYS[way]

    def send_all(session):
        session.isolation_level = psycopg.IsolationLevel.SERIALIZABLE
        key = 0
        while key < 100:
            try:
                with session.transaction():
                    if not session.rows(read.format(key)):
                        session.execute(send.format(key))
                key += 1
            except psycopg.errors.SerializationFailure:
                pass

    with ThreadPoolExecutor() as pool:
        list(pool.map(send_all, [connect() for _ in range(4)]))
    assert db.column("SELECT coalesce(key, body)::int FROM mq.t ORDER BY 1") == list(range(100))
