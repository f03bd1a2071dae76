"""A claim, a hold and the locks that go with them belong to the transaction, and to nothing shorter or longer."""

import pytest

from consuming import LONG, PATIENCE, Group, attempts, in_background
from harness import raises, wait_until


def fail_in_a_cursor(db, query):
    """Leaves an open transaction whose cursor has run the query, and then failed inside a savepoint."""
    db.execute(f"BEGIN; DECLARE c CURSOR FOR {query}; FETCH c; SAVEPOINT s")
    with raises("22P02"):
        db.execute("FETCH c")
    db.execute("ROLLBACK TO s")


def is_waiting(observer, db):
    return observer.value("SELECT pg_blocking_pids(%s) <> '{}'", [db.info.backend_pid])


def test_a_claim_outlives_the_cursor_that_took_it(group, peer):
    group.send("1", "oops", "3", "4", "5", "6")
    fail_in_a_cursor(group.db, "SELECT body::int FROM mq_pull('t', 'g', 3)")
    assert peer.take() == []
    group.db.execute("COMMIT")
    assert peer.take() == ["oops", "3", "4", "5", "6"]
    assert (group.offsets()[0].next_offset, group.take()) == (6, [])


@pytest.mark.parametrize("statement", ["SELECT mq_seek('t', 'g', start => 'earliest')",
                                       "SELECT mq_unsubscribe('t', 'g')", "SELECT mq_drop_topic('t')"])
def test_so_do_the_locks_that_keep_the_owner_away(group, peer, statement):
    group.send("1", "oops")
    fail_in_a_cursor(group.db, "SELECT body::int FROM mq_pull('t', 'g')")
    peer.db.execute("SET lock_timeout = '50ms'")
    with raises("55P03"):
        peer.db.execute(statement)


def test_so_does_the_lock_of_a_send(group, peer):
    fail_in_a_cursor(group.db, "SELECT mq_send('t', b), b::int FROM unnest('{1,oops}'::text[]) b")
    peer.db.execute("SET lock_timeout = '50ms'")
    with raises("55P03"):
        peer.db.execute("SELECT mq_drop_topic('t')")
    group.db.execute("COMMIT")
    assert group.take() == ["1"]


def test_an_ack_in_a_failed_cursor_is_still_waited_for(group, peer):
    first, _ = group.lease("1", "oops")
    fail_in_a_cursor(group.db, "SELECT body::int, mq_ack('t', 'g', id) FROM mq_pending('t', 'g')")
    rival = in_background(peer.ack, first)
    wait_until(lambda: is_waiting(group.db, peer.db))
    group.db.execute("COMMIT")
    assert rival.result(PATIENCE) is False


def test_an_ack_waits_for_a_transaction_and_not_for_its_process(group, peer):
    first, second = group.lease("1", "2")
    group.db.execute("BEGIN")
    group.ack(first)
    rival = in_background(peer.ack, first)
    wait_until(lambda: is_waiting(group.db, peer.db))
    assert group.db.value("SELECT locktype FROM pg_locks WHERE NOT granted AND pid = %s",
                          [peer.db.info.backend_pid]) == "transactionid"
    group.db.execute(f"ROLLBACK; BEGIN; SELECT mq_ack('t', 'g', '{second}')")
    assert rival.result(PATIENCE) is True


def test_an_ack_goes_on_when_its_rival_returns_to_a_savepoint(group, peer):
    first, second = group.lease("1", "2")
    group.db.execute("BEGIN")
    group.ack(second)
    group.db.execute("SAVEPOINT s")
    group.ack(first)
    rival = in_background(peer.ack, first)
    wait_until(lambda: is_waiting(group.db, peer.db))
    group.db.execute("ROLLBACK TO s")
    assert rival.result(PATIENCE) is True


def test_claims_take_nothing_from_the_lock_table(make_cluster):
    cluster = make_cluster({"max_connections": 20, "max_locks_per_transaction": 10})
    cluster.execute("CREATE TABLE plain (n int); SELECT mq_create_topic('t', 1024);"
                    "SELECT mq_send('t', 'x', queue => q) FROM generate_series(0, 1023) q")
    members = [Group(cluster.connect(), f"g{number}").create(1024) for number in range(12)]
    for member in members:
        member.db.execute("BEGIN")
        assert len(member.pull(2000)) == 1024
    cluster.execute("INSERT INTO plain VALUES (1)")
    assert cluster.value("SELECT count(*) FROM pg_locks WHERE locktype = 'userlock'") == 12


def test_a_pull_that_fails_after_its_claim_gives_it_back(subscribe, peer):
    group = subscribe(ordered=True)
    group.send("1", "2")
    group.db.execute("SET mqstore.max_pending = 1")
    first = group.pull(1, LONG)[0]
    group.nack(first.id, dead=True)
    group.db.execute("BEGIN; SAVEPOINT s")
    with raises("54000"):
        group.pull(1, LONG)
    group.db.execute("ROLLBACK TO s")
    assert attempts(peer.pull()) == [("2", 1)]
