"""The bytes of a message that has gone leave every file of the store."""

import time
from concurrent import futures

import psycopg
import pytest
from archiving import alter, archive, create, roll, segments, send_events, wait_until_older
from consume.consuming import failing_commit
from harness import raises, wait_until
from segment_file import files_with

SECRET = "s3cr3t"


def send_secret(db, delay=None):
    return db.value("""SELECT mq_send('t', 'body ' || s, key => 'key ' || s, tag => 'tag ' || s, delay => %s::interval,
                                      extra_keys => ARRAY['a', 'extra ' || s], headers => jsonb_build_object('who', s))
                       FROM CAST(%s AS text) s""", [delay, SECRET])


def prepare_secret(db, ending):
    db.execute("BEGIN")
    send_secret(db)
    db.execute("PREPARE TRANSACTION 'p'")
    db.execute(f"{ending} PREPARED 'p'")


def expire(db):
    wait_until_older(db, "t", "2 ms")
    alter(db, "t", retention="1 ms")


def queued(db):
    send_secret(db)
    yield
    expire(db)


def archived(db):
    send_secret(db)
    archive(db)
    yield
    expire(db)


def delayed(db):
    send_secret(db, "50 ms")
    send_events(db, 3000, "kept", first=1000)
    wait_until(lambda: db.rows("SELECT FROM mq.t"))
    yield
    expire(db)


def prepared(db):
    prepare_secret(db, "COMMIT")
    wait_until(lambda: db.rows("SELECT FROM mq.t"))
    yield
    expire(db)


def rolled_back(db):
    prepare_secret(db, "ROLLBACK")
    yield


def failed_commit(db):
    with failing_commit(db):
        send_secret(db)
    yield


def cancelled(db):
    message = send_secret(db, "1 h")
    db.execute("SELECT mq_reschedule('t', %s, '2 h')", [message])
    yield
    assert db.value("SELECT mq_cancel('t', %s)", [message])


def dead(db):
    db.execute("SELECT mq_subscribe('t', 'g')")
    message = send_secret(db)
    db.execute("SELECT mq_nack('t', 'g', id, dead => true, reason => body) FROM mq_pull('t', 'g')")
    expire(db)
    archive(db)
    assert db.column("SELECT reason FROM mq_dead_letters('t', 'g')") == [f"body {SECRET}"]
    yield
    db.execute("SELECT mq_discard('t', 'g', %s)", [message])


def compacted(db):
    send_secret(db)
    db.execute("SELECT mq_send('t', 'another', key => 'stays')")
    archive(db)
    db.execute(f"SELECT mq_send('t', '', key => 'key {SECRET}')")
    yield
    alter(db, "t", compact_after="0")


def dropped(db):
    send_secret(db)
    archive(db)
    send_secret(db, "1 h")
    yield
    db.execute("SELECT mq_drop_topic('t')")


@pytest.fixture
def db(cluster):
    db = cluster.connect()
    create(db, queues=1)
    create(db, "kept")
    send_events(db, 100, "kept")
    return db


@pytest.mark.parametrize("story", [queued, archived, delayed, prepared, rolled_back, failed_commit, cancelled, dead,
                                   compacted, dropped])
def test_mq_expire_leaves_no_byte_on_primary_or_standby(cluster, db, story):
    standby = cluster.standby()
    steps = story(db)
    next(steps)
    kept = db.column("SELECT m::text FROM mq.kept m")
    db.execute("SELECT mq_flush()")
    assert files_with(cluster.store, SECRET)
    next(steps, None)
    db.execute("SELECT mq_expire()")
    assert files_with(cluster.store, SECRET) == []
    standby.wait_for_replay(cluster)
    assert files_with(standby.store, SECRET) == []

    cluster.restart("kill")
    cluster.execute("SELECT mq_rebuild()")
    for server in (cluster, standby):
        assert files_with(server.store, SECRET) == []
        assert server.column("SELECT m::text FROM mq.kept m") == kept
        assert server.rows("SELECT * FROM mq_verify()") == []


def test_the_worker_erases_within_its_time_and_remembers_across_a_restart(cluster, db):
    send_secret(db)
    expire(db)
    wait_until(lambda: not db.rows("SELECT FROM mq.t"))
    cluster.restart()
    assert files_with(cluster.store, SECRET)
    cluster.configure({"mqstore.erase_within": "2s"})
    wait_until(lambda: not files_with(cluster.store, SECRET), "erasure", 10)


def test_a_reader_gets_an_error_and_not_a_message_that_is_half_erased(fault_cluster):
    """But only after erasure has waited a second for it."""
    db = fault_cluster.connect()
    create(db, queues=1)
    send_secret(db)
    with futures.ThreadPoolExecutor() as pool:
        with fault_cluster.paused("row_before"):
            reading = pool.submit(fault_cluster.rows, "TABLE mq.t")
            fault_cluster.wait_reached("row_before")
            began = time.monotonic()
            alter(db, "t", retention="1 ms")
            db.execute("SELECT mq_expire()")
            assert time.monotonic() - began >= 1
        with raises("55000", "erased"):
            reading.result()


@pytest.mark.parametrize("action", ["error", "crash"])
def test_an_erasure_that_was_interrupted_still_goes_back_for_the_delayed_original(fault_cluster, action):
    db = fault_cluster.connect()
    create(db, queues=1)
    send_secret(db, "20 ms")
    wait_until(lambda: db.rows("SELECT FROM mq.t"))
    db.execute("DELETE FROM mq.t")
    since = fault_cluster.log_position()
    fault_cluster.arm("erase_after", action)
    with pytest.raises(psycopg.Error):
        db.execute("SELECT mq_expire()")
    if action == "crash":
        fault_cluster.wait_recovered(since)
    fault_cluster.execute("SELECT mq_expire()")
    assert files_with(fault_cluster.store, SECRET) == []


def test_what_is_archived_is_erased_from_a_commitlog_file_that_has_to_stay(fault_cluster):
    cluster, db, holder = fault_cluster, fault_cluster.connect(), fault_cluster.connect()
    create(db, queues=1)
    send_secret(db)
    db.execute("SELECT mq_create_topic('kept'), mq_send('kept', 'x'), mq_subscribe('kept', 'g')")
    leased = db.value("SELECT id FROM mq_pull('kept', 'g', 1, lease => '1 h')")
    create(db, "filler", 1)
    db.execute("SELECT mq_send('filler', repeat('x', 100000)) FROM generate_series(1, 11)")
    with futures.ThreadPoolExecutor() as pool, cluster.paused("commit_before"):
        pool.submit(holder.execute, "SELECT mq_ack('kept', 'g', %s)", [leased])
        cluster.wait_reached("commit_before")
        with cluster.frozen(holder.info.backend_pid):
            cluster.disarm("commit_before")
            db.execute("SELECT mq_drop_topic('filler')")
            db.execute("SELECT mq_expire()")
            assert {path.split("/")[0] for path in files_with(cluster.store, SECRET)} == {"archive", "commitlog"}
            db.execute("TRUNCATE mq.t")
            db.execute("SELECT mq_expire()")
            assert files_with(cluster.store, SECRET) == []


def test_erasure_does_not_go_by_estimated_bytes(cluster, db):
    db.execute("SELECT mq_send('t', repeat('x', 10000))")
    archive(db)
    db.execute("SELECT mq_send('t', 'small')")
    send_secret(db)

    # One run of tombstones in both tiers: its bytes are shared out evenly.
    db.execute("DELETE FROM mq.t WHERE queue_offset < 2")
    db.execute("SELECT mq_expire()")
    db.execute("TRUNCATE mq.t")
    db.execute("SELECT mq_expire()")
    assert files_with(cluster.store, SECRET) == []


def test_mq_expire_waits_for_a_commit_that_is_ahead_of_the_removal(fault_cluster):
    db, other = fault_cluster.connect(), fault_cluster.connect()
    create(db, queues=1)
    send_secret(db)
    with futures.ThreadPoolExecutor() as pool:
        with fault_cluster.paused("commit_before"):
            pool.submit(other.execute, "SELECT mq_send('t', 'slow')")
            fault_cluster.wait_reached("commit_before")
            with fault_cluster.frozen(other.info.backend_pid):
                fault_cluster.disarm("commit_before")
                db.execute("DELETE FROM mq.t")
                expiring = pool.submit(db.execute, "SELECT mq_expire()")
                futures.wait([expiring], 0.3)
        expiring.result()
    assert files_with(fault_cluster.store, SECRET) == [] and db.notices == []


def test_a_stuck_commit_does_not_keep_mq_expire_from_erasing(fault_cluster):
    db, other = fault_cluster.connect(), fault_cluster.connect()
    create(db, queues=1)
    send_secret(db)
    with futures.ThreadPoolExecutor() as pool, fault_cluster.paused("commit_before"):
        pool.submit(other.execute, "SELECT mq_send('t', 'slow')")
        fault_cluster.wait_reached("commit_before")
        with fault_cluster.frozen(other.info.backend_pid):
            fault_cluster.disarm("commit_before")
            db.execute("DELETE FROM mq.t")
            db.execute("SELECT mq_expire()")
            assert files_with(fault_cluster.store, SECRET) == [] and db.notices == []


def test_a_transaction_that_holds_a_message_of_a_segment_does_not_hold_up_its_erasure(cluster, db):
    db.execute("SELECT mq_subscribe('t', 'g'), mq_send('t', 'superseded', key => 'k', queue => 0)")
    leased = db.value("SELECT id FROM mq_pull('t', 'g', 1, '1 h')")
    db.execute("SELECT mq_send('t', 'latest', key => 'k', queue => 0)")
    send_secret(db)
    send_events(db, 20)
    archive(db)
    db.execute("SELECT mq_pull('t', 'g', 100)")
    with cluster.connect() as other:
        other.execute("BEGIN")
        other.execute("SELECT mq_ack('t', 'g', %s)", [leased])
        alter(db, "t", compact_after="1 ms")
        db.execute("SELECT mq_erase('t', %s::text)", [f"key {SECRET}"])
        db.execute("SELECT mq_expire()")
        assert files_with(cluster.store, SECRET) == [] and db.notices == []
        other.execute("ROLLBACK")
    assert db.column("SELECT body FROM mq_pending('t')") == ["superseded"]


def test_a_group_that_is_being_created_holds_up_no_other_message(cluster, db):
    db.execute("SELECT mq_send('t', 'leased', queue => 0)")
    send_secret(db)
    db.execute("SELECT mq_erase('t', %s::text)", [f"key {SECRET}"])
    other = cluster.connect()
    other.execute("BEGIN; SELECT mq_subscribe('t', 'new'); SELECT mq_pull('t', 'new', 1, '1 h')")
    db.execute("SELECT mq_expire()")
    assert files_with(cluster.store, SECRET) == [] and db.notices == []


def test_erasure_keeps_its_time_though_senders_leave_it_none(fault_cluster):
    db = fault_cluster.connect()
    create(db, queues=1)
    fault_cluster.arm("no_time", "skip")
    fault_cluster.configure({"mqstore.erase_within": "2s"})
    send_secret(db)
    db.execute("DELETE FROM mq.t")
    wait_until(lambda: not files_with(fault_cluster.store, SECRET), "erasure", 10)


def test_mq_expire_deletes_replaced_segments_as_it_goes(fault_cluster):
    db = fault_cluster.connect()
    topics = ["a", "b", "c", "d", "e", "f"]
    for topic in topics:
        create(db, topic)
        send_events(db, 10, topic)
    archive(db)
    old = segments(fault_cluster)
    db.execute("SELECT mq_erase(topic, 'k1'::text) FROM mq_topics")
    points = ["archive_written", "archive_after_publish"]
    with futures.ThreadPoolExecutor() as pool:
        fault_cluster.arm(points[0], "pause")
        expiring = pool.submit(db.execute, "SELECT mq_expire()")

        # Hold up each rewrite but the last, for longer than marks are apart.
        for step in range(2 * len(topics) - 1):
            fault_cluster.wait_reached(points[step % 2])
            futures.wait([expiring], 0.12)
            left = [path for path in old if path.exists()]
            fault_cluster.arm(points[1 - step % 2], "pause")
            fault_cluster.disarm(points[step % 2])
        fault_cluster.disarm(points[1])
        expiring.result()
    assert len(left) < len(old) == len(topics)


def test_a_lease_of_a_group_that_is_being_created_keeps_its_message(cluster, db):
    db.execute("SELECT mq_send('t', 'wanted')")
    consumer = cluster.connect()
    with consumer.transaction():
        consumer.execute("SELECT mq_subscribe('t', 'g')")
        assert consumer.column("SELECT body FROM mq_pull('t', 'g', lease => '1 ms')") == ["wanted"]
        expire(db)
        roll(db)
        db.execute("SELECT mq_expire()")
    archive(db)
    assert db.column("SELECT body FROM mq_pull('t', 'g')") == ["wanted"]
