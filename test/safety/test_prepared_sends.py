"""PREPARE TRANSACTION after a send."""

import time

import pytest

from harness import raises, wait_until
from mishaps import assert_same_store, expire_until, send_many


@pytest.fixture
def cluster(cluster):
    cluster.execute("SELECT mq_create_topic('t', 1), mq_subscribe('t', 'g', keep_unread => false)")
    return cluster


def prepare(cluster, gid, sends=None):
    sends = sends or f"SELECT mq_send('t', '{gid}', key => '{gid}')"
    cluster.execute(f"BEGIN; {sends}; PREPARE TRANSACTION '{gid}'")


def assert_topic_becomes(cluster, bodies):
    wait_until(lambda: cluster.value("SELECT count(*) FROM mq.t") >= len(bodies), "the prepared messages")
    assert cluster.column("SELECT body FROM mq.t") == bodies


def test_commit_sends_and_rollback_does_not(cluster):
    prepare(cluster, "dropped")
    prepare(cluster, "kept", """SELECT mq_send('t', 'a', key => 'kept'); SAVEPOINT s; SELECT mq_send('t', 'b');
                                ROLLBACK TO s; SELECT mq_send('t', 'c')""")
    assert cluster.rows("SELECT * FROM mq.t") == cluster.rows("SELECT * FROM mq_find_key('t', 'kept')") == []
    cluster.execute("ROLLBACK PREPARED 'dropped'")
    cluster.execute("COMMIT PREPARED 'kept'")
    assert_topic_becomes(cluster, ["a", "c"])
    assert cluster.column("SELECT body FROM mq_find_key('t', 'kept')") == ["a"]
    assert cluster.column("SELECT queue_offset FROM mq_pull('t', 'g')") == [0, 1]


def test_a_prepared_transaction_holds_up_no_other_message(cluster):
    prepare(cluster, "slow")
    prepare(cluster, "quick")
    cluster.execute("SELECT mq_send('t', 'plain')")
    assert cluster.column("SELECT body FROM mq_pull('t', 'g')") == ["plain"]
    for gid in ["quick", "slow"]:
        cluster.execute(f"COMMIT PREPARED '{gid}'")
        assert cluster.value("SELECT mq_wait('t', 'g', '60 s')")
        assert wait_until(lambda: cluster.column("SELECT body FROM mq_pull('t', 'g')")) == [gid]


def test_a_send_that_waited_for_its_lock_comes_after_it(cluster):
    cluster.execute("CREATE TABLE orders AS SELECT 1 AS version")
    update = "UPDATE orders SET version = version + 1 RETURNING mq_send('t', version::text)"
    events = "SELECT coalesce(wait_event_type, '') FROM pg_stat_activity WHERE pid = %s"
    observer = cluster.connect()
    # The sender's patience is a second, so a round on a stalled machine shows nothing.
    for _ in range(20):
        cluster.execute("TRUNCATE mq.t; UPDATE orders SET version = 1")
        prepare(cluster, "first", update)
        finisher, rival = cluster.connect(), cluster.connect()
        rival.pgconn.send_query(update.encode())
        wait_until(lambda: observer.value(events, [rival.info.backend_pid]) == "Lock", "the rival to wait")
        with cluster.frozen(cluster.worker_pid()):
            began = time.monotonic()
            finisher.pgconn.send_query(b"COMMIT PREPARED 'first'")
            wait_until(lambda: observer.value(events, [rival.info.backend_pid]) in ("Extension", "Client"), "the rival")
        wait_until(lambda: observer.value("SELECT count(*) FROM mq.t") == 2, "both messages")
        if time.monotonic() - began < 1:
            break
    assert cluster.column("SELECT body FROM mq.t") == ["2", "3"]


def test_a_large_prepared_transaction_keeps_its_order(cluster):
    prepare(cluster, "large", "SELECT mq_send('t', rpad(n::text, 1000)) FROM generate_series(1, 5000) n")
    cluster.execute("COMMIT PREPARED 'large'")
    cluster.restart("kill")
    assert_topic_becomes(cluster, [str(n).ljust(1000) for n in range(1, 5001)])


@pytest.mark.parametrize("mode, checkpoint", [("kill", False), ("kill", True), ("fast", False)])
def test_across_a_restart(cluster, mode, checkpoint):
    for gid in ["before", "after", "never"]:
        prepare(cluster, gid)
    cluster.execute("COMMIT PREPARED 'before'")
    if checkpoint:
        cluster.execute("CHECKPOINT")
    cluster.restart(mode)
    assert_topic_becomes(cluster, ["before"])
    cluster.execute("ROLLBACK PREPARED 'never'")
    cluster.execute("COMMIT PREPARED 'after'")
    cluster.restart(mode)
    assert_topic_becomes(cluster, ["before", "after"])


def test_across_a_failover(cluster):
    prepare(cluster, "after")
    standby = cluster.standby()
    for gid in ["before", "never"]:
        prepare(cluster, gid)
    cluster.execute("COMMIT PREPARED 'before'")
    assert_topic_becomes(cluster, ["before"])
    assert_same_store(cluster, standby)
    cluster.kill()
    standby.promote()
    standby.execute("ROLLBACK PREPARED 'never'")
    standby.execute("COMMIT PREPARED 'after'")
    assert_topic_becomes(standby, ["before", "after"])


def test_retention_spares_a_prepared_message(cluster):
    prepare(cluster, "old")
    cluster.execute("SELECT mq_create_topic('filler')")
    send_many(cluster, "filler", 250)
    cluster.configure({"mqstore.retention": "1s", "mqstore.max_retention": "1s"})
    wait_until(lambda: cluster.value("SELECT max(stored_at) + '1.1 s' < now() FROM mq.filler") is not False)
    cluster.execute("SELECT mq_expire()")
    cluster.restart("kill")
    assert cluster.rows("SELECT * FROM mq.t") == []
    cluster.execute("COMMIT PREPARED 'old'")
    expire_until(cluster, 2 << 20)
    assert_topic_becomes(cluster, ["old"])


def test_a_prepared_delay_still_waits(cluster):
    prepare(cluster, "p", "SELECT mq_send('t', 'later', delay => '1 h'), mq_send('t', 'now')")
    assert cluster.rows("SELECT * FROM mq_pending('t')") == []
    cluster.execute("COMMIT PREPARED 'p'")
    assert_topic_becomes(cluster, ["now"])
    assert wait_until(lambda: cluster.rows("SELECT state, body FROM mq_pending('t')")) == [("delayed", "later")]


def test_only_sends_can_be_prepared(cluster):
    cluster.execute("SELECT mq_send('t', 'x')")
    for statement in ["mq_pull('t', 'g')", "mq_create_topic('u')", "mq_drop_topic('t')", "mq_subscribe('t', 'h')",
                      "mq_unsubscribe('t', 'g')", "mq_seek('t', 'g', start => 'latest')"]:
        with raises("0A000"):
            prepare(cluster, "p", f"SELECT {statement}")
    assert cluster.column("SELECT body FROM mq_pull('t', 'g')") == ["x"]
