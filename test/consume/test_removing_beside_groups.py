"""A removal locks only the groups that have its messages, and never more than a few."""

import pytest

from harness import raises

GROUPS = 100
LOCKS = "SELECT count(*) FROM pg_locks WHERE locktype = 'userlock' AND pid = pg_backend_pid()"


@pytest.fixture(autouse=True)
def leases(db):
    """Every group has leased the first message, and one of them the second too."""
    db.execute("SELECT mq_create_topic('t', 1)")
    db.execute("SELECT mq_send('t', 'b', n) FROM generate_series(1, 3) n")
    db.execute("SELECT mq_subscribe('t', n::text) FROM generate_series(1, %s) n", [GROUPS])
    db.execute("SELECT mq_pull('t', n::text, 1 + (n = 7)::int, '1 h') FROM generate_series(1, %s) n", [GROUPS])


@pytest.mark.parametrize("removal, locks, leased", [
    ("SELECT mq_erase('t', 3)", 0, GROUPS + 1), ("SELECT mq_erase('t', 2)", 1, GROUPS),
    ("DELETE FROM mq.t WHERE key = '1'", 65, 1), ("TRUNCATE mq.t", 0, 0)])
def test_locks(db, removal, locks, leased):
    with db.transaction():
        db.execute(removal)
        assert db.value(LOCKS) == locks
    assert db.value("SELECT sum(leased) FROM mq_groups") == leased


@pytest.mark.parametrize("group", [1, GROUPS])
def test_a_seek_still_waits_for_it(db, connect, group):
    db.execute("BEGIN; SELECT mq_erase('t', 1)")
    with raises("55P03"):
        connect().execute(f"SET lock_timeout = 20; SELECT mq_seek('t', '{group}', 'earliest')")


def test_a_group_that_was_idle_is_found_again(db, connect):
    db.execute("SELECT mq_ack('t', consumer_group, id) FROM (SELECT * FROM mq_pending('t') OFFSET 0) p")
    assert db.value("SELECT mq_erase('t', 1)") == 1
    puller = connect()
    puller.execute("BEGIN; SELECT mq_pull('t', '50', 1, '1 h')")
    with raises("55P03"):
        db.execute("SET lock_timeout = 20; SELECT mq_erase('t', 2)")
    puller.execute("COMMIT")
    assert db.value("SELECT mq_erase('t', 2)") == 1
    assert db.value("SELECT sum(leased) FROM mq_groups") == 0
