"""Stamps, searches by time and retention under a clock that is set, and on a store that is quiet."""

import random
import time
from datetime import timedelta

import pytest
from archiving import alter, archive, create, status
from segment_file import files_with

from harness import wait_until


@pytest.fixture
def cluster(make_cluster, clock):
    return make_cluster(env=clock.env)


@pytest.fixture
def db(cluster):
    return cluster.connect()


def send(db, *bodies, topic="t"):
    for body in bodies:
        db.execute("SELECT mq_send(%s, %s::text, key => 'k')", [topic, body])


def now(db):
    return db.value("SELECT clock_timestamp()")


def left(db, topic="t"):
    db.execute("SELECT mq_expire()")
    return db.column(f"SELECT body FROM mq.{topic} ORDER BY log_offset")


def again(cluster, how):
    if how:
        cluster.restart(how)
    return cluster.connect()


def test_unread_messages_stay_for_ever_by_default(db, clock):
    create(db)
    db.execute("SELECT mq_subscribe('t', 'g')")
    send(db, "read", "unread")
    db.execute("SELECT mq_pull('t', 'g', 1)")
    clock.step(days=400)
    assert left(db) == ["unread"]
    assert db.column("SELECT body FROM mq_pull('t', 'g')") == ["unread"]


def test_a_backup_that_is_a_month_old_keeps_what_was_unread(cluster, db, clock):
    create(db)
    db.execute("SELECT mq_subscribe('t', 'g'), mq_subscribe('t', 'each', broadcast => true)")
    send(db, "read", "unread by one", "unread")
    db.execute("SELECT mq_pull('t', 'g', 2)")
    db.execute("SELECT mq_pull('t', 'each', 1, consumer => 'one')")
    backup = cluster.copy()
    cluster.stop()
    clock.step(days=30)
    assert left(backup.start().connect()) == ["unread by one", "unread"]


def test_what_is_overdue_when_it_is_restored_gets_one_more_retention(cluster, db, clock):
    create(db)
    send(db, "old")
    dump = cluster.run("pg_dump").stdout
    clock.step(days=30)
    db.execute("CREATE DATABASE copy")
    cluster.psql(dump, dbname="copy")
    copy = cluster.connect("copy")
    assert (left(db), left(copy)) == ([], ["old"])
    cluster.wait_for_log('topic "t" .* has messages that are past their retention', timeout=10)
    clock.step(hours=71)
    assert left(copy) == ["old"]
    clock.step(hours=2)
    assert left(copy) == []


@pytest.mark.parametrize("jump", [0, 400])
def test_only_an_idle_broadcast_consumer_holds_nothing_back(cluster, db, clock, jump):
    create(db)
    db.execute("SELECT mq_subscribe('t', 'g', broadcast => true)")
    pull = "SELECT body FROM mq_pull('t', 'g', 1, consumer => %s)"
    send(db, "0", "1", "2", "3")
    assert db.column(pull, ["gone"]) == db.column(pull, ["slow"]) == ["0"]
    clock.step(days=jump)
    assert left(db)[-3:] == ["1", "2", "3"]
    clock.wait(days=13)
    assert db.column(pull, ["slow"]) == ["1"]
    assert left(db) == ["1", "2", "3"]
    time.sleep(0.2)  # for the worker to look at the clock
    db = again(cluster, "fast")
    assert left(db) == ["1", "2", "3"]
    time.sleep(0.2)
    clock.wait(days=2)
    wait_until(lambda: left(db) != ["1", "2", "3"], "expiry")
    assert left(db) == ["2", "3"]
    cluster.wait_for_log(r'1 messages of topic "t" .* group "g" \(consumer "gone"\)')


def test_a_quiet_topic_without_settings_expires_on_time(make_cluster, clock):
    cluster = make_cluster({"mqstore.commitlog_file_size": None}, env=clock.env)
    db = cluster.connect()
    create(db)
    once = "SELECT mq_send_once('t', 'order-1', 's3cr3t')"
    assert db.value(once) and not db.value(once)
    clock.step(hours=71)
    assert left(db) == ["s3cr3t"]

    clock.step(hours=2)
    wait_until(lambda: db.value("SELECT messages FROM mq_topics") == 0, "expiry")
    wait_until(lambda: status(db, "log_start") == 1 << 30, "the file to go")
    wait_until(lambda: not files_with(cluster.store, "s3cr3t"), "its bytes to go")
    assert db.value(once)
    db = again(cluster, "kill")
    assert left(db) == ["s3cr3t"] and db.rows("SELECT * FROM mq_verify()") == []
    assert status(db, "disk_bytes") < 1 << 20


def test_a_file_that_is_closed_early_keeps_what_is_wanted(make_cluster, clock):
    cluster = make_cluster({"mqstore.commitlog_file_size": "256MB", "mqstore.max_size": "100MB"}, env=clock.env)
    db = cluster.connect()
    create(db)
    create(db, "kept", retention="forever")
    send(db, "x" * 100_000)
    send(db, "queued", topic="kept")
    db.execute("SELECT mq_send('kept', 'delayed', delay => '30 days')")
    standby = cluster.standby()
    clock.step(days=4)
    assert left(db) == [] and status(db, "log_start") == 256 << 20
    send(db, "new", topic="kept")
    clock.step(days=30)
    wait_until(lambda: left(db, "kept") == ["queued", "new", "delayed"], "the delay")
    standby.wait_for_replay(cluster)
    standby.promote()
    assert left(standby.connect(), "kept") == ["queued", "new", "delayed"]
    assert standby.rows("SELECT * FROM mq_verify()") == []


def test_a_small_step_back_keeps_the_stamps_rising(db, clock):
    create(db)
    send(db, "a")
    clock.step(seconds=-1)
    send(db, "b")
    first, second = db.column("SELECT stored_at FROM mq.t ORDER BY log_offset")
    assert first <= second


@pytest.mark.parametrize("restart", [None, "fast", "kill"])
def test_a_clock_that_was_ahead_spoils_no_later_message(cluster, db, clock, restart):
    create(db)
    create(db, "other")
    db.execute("SELECT mq_subscribe('t', 'g')")
    send(db, "before")
    clock.step(days=365)
    send(db, "ahead")
    clock.correct()
    db = again(cluster, restart)

    start = now(db)
    send(db, "first")
    middle = now(db)
    send(db, "second")
    send(db, "elsewhere", topic="other")
    assert db.value("SELECT stored_at BETWEEN %s AND now() FROM mq.other", [middle])
    for since, until, expected in [(None, now(db), ["before", "first", "second"]), (start, middle, ["first"]),
                                   (middle, None, ["ahead", "second"])]:
        bounds = "since => %s::timestamptz, until => %s::timestamptz"
        assert db.column(f"SELECT body FROM mq_messages('t', {bounds})", [since, until]) == expected
        assert db.column(f"SELECT body FROM mq_find_key('t', 'k', {bounds})", [since, until]) == expected[::-1]

    db.execute("SELECT mq_pull('t', 'g', 1)")
    assert db.value("SELECT oldest_unread_age BETWEEN now() - %s AND clock_timestamp() - %s FROM mq_groups",
                    [middle, start])
    for moment, expected in [(middle, ["second"]), (now(db), [])]:
        db.execute("SELECT mq_seek('t', 'g', since => %s::timestamptz)", [moment])
        assert db.column("SELECT body FROM mq_pull('t', 'g')") == expected

    alter(db, "t", retention="1 hour")
    assert left(db)[-3:] == ["ahead", "first", "second"]
    alter(db, "t", retention="200 ms")
    wait_until(lambda: left(db) == [], "expiry behind a stamp that is in the future")


@pytest.mark.parametrize("restart", [None, "fast", "kill"])
@pytest.mark.parametrize("days", [10, 20_000])
def test_a_clock_that_was_behind_makes_nothing_expire_early(cluster, db, clock, restart, days):
    create(db, retention="7 days")
    create(db, "new", retention="7 days")
    db.execute("SELECT mq_subscribe('t', 'g', keep_unread => false)")
    moment = now(db)
    send(db, "before")
    clock.step(days=-days)
    send(db, "behind")
    send(db, "behind", topic="new")
    assert db.value("SELECT stored_at FROM mq.new") < moment - timedelta(days=days - 1)
    assert left(db) == ["before", "behind"]

    clock.correct()
    db = again(cluster, restart)
    send(db, "after")
    clock.step(days=6)
    assert (left(db), left(db, "new")) == (["before", "behind", "after"], ["behind"])
    db.execute("SELECT mq_seek('t', 'g', since => %s::timestamptz)", [moment])
    assert db.column("SELECT body FROM mq_pull('t', 'g')") == ["before", "behind", "after"]
    clock.step(days=2)
    assert left(db) == left(db, "new") == []


@pytest.mark.parametrize("later_steps", [0, 20])
def test_a_correction_that_overshoots_does_not_end_retention(db, clock, later_steps):
    create(db, retention="7 days")
    send(db, "before")
    clock.step(days=-20_000)
    send(db, "behind")
    clock.step(days=20_100)
    send(db, "ahead")
    clock.correct()
    for _ in range(later_steps):
        db.execute("SELECT mq_expire()")
        clock.step(days=-200)
    send(db, "after")
    time.sleep(0.2)
    assert left(db)[-3:] == ["behind", "ahead", "after"]
    clock.wait(days=6)
    assert left(db)[-3:] == ["behind", "ahead", "after"]
    clock.wait(days=2)
    wait_until(lambda: left(db) == [], "them to expire", 10)


def test_a_correction_that_falls_short_expires_nothing_from_before(db, clock):
    create(db, retention="7 years")
    send(db, "before")
    clock.step(days=-20_000)
    send(db, "behind")
    time.sleep(0.2)
    clock.step(days=19_000)
    assert left(db) == ["before", "behind"]


def test_a_step_back_makes_retention_late_by_no_more_than_the_step(db, clock):
    create(db, retention="1 day")
    clock.step(hours=-1)
    send(db, "behind")
    clock.step(hours=24.5)
    assert left(db) == ["behind"]
    clock.step(hours=1)
    assert left(db) == []


@pytest.mark.parametrize("steps", [3, 30])
def test_searches_by_time_agree_with_the_stamps_however_the_clock_goes(cluster, db, clock, steps):
    rng = random.Random(steps)
    create(db, queues=3, retention="forever")
    standby = cluster.standby()
    db.execute("SET enable_sort = off")
    db.execute("PREPARE newest AS SELECT log_offset FROM mq.t ORDER BY stored_at DESC; EXECUTE newest")
    for step in range(steps):
        clock.step(seconds=rng.choice([-1, -1, 1]) * rng.choice([10, 3600, 3e7]))
        for _ in range(60 // steps):
            clock.step(seconds=rng.randrange(5))
            db.execute("SELECT mq_send('t', repeat('x', 2000), key => n % 4) FROM generate_series(1, 8) n")
        if step == steps * 2 // 3:
            db.execute("DELETE FROM mq.t WHERE queue_offset % 5 = 0")
            archive(db)
    standby.wait_for_replay(cluster)

    rows = db.rows("SELECT stored_at, log_offset, key FROM mq.t ORDER BY log_offset")
    assert db.column("EXECUTE newest") == [row[1] for row in sorted(rows, reverse=True)]
    for reader in (again(cluster, "kill"), standby.connect()):
        reader.execute("SET enable_sort = off")
        for _ in range(25):
            since, until = sorted(rng.choice(rows)[0] + timedelta(microseconds=rng.randrange(2)) for _ in "ab")
            expected = [row for row in rows if since <= row[0] < until]
            query = "SELECT stored_at, log_offset, key FROM mq.t WHERE stored_at >= %s AND stored_at < %s"
            assert reader.rows(f"{query} ORDER BY log_offset", [since, until]) == expected
            assert reader.rows(f"{query} AND log_offset > 0 ORDER BY stored_at", [since, until]) == sorted(expected)
            assert reader.column("SELECT log_offset FROM mq_find_key('t', '1', since => %s, until => %s, "
                                 "max_messages => 1000)", [since, until]) == [
                row[1] for row in reversed(expected) if row[2] == "1"]
        assert reader.rows("SELECT * FROM mq_verify()") == []


def test_the_worker_keeps_its_pace_when_the_clock_goes_back(db, clock):
    create(db)
    clock.step(hours=8)
    db.execute("SELECT mq_create_topic('dropped')")
    db.execute("CHECKPOINT")
    clock.correct()
    db.execute("SELECT mq_send('t', 'soon', delay => '100 ms')")
    wait_until(lambda: db.column("SELECT body FROM mq.t") == ["soon"], "the delay", timeout=20)


@pytest.mark.parametrize("restart", [None, "kill"])
def test_a_lease_or_retry_from_a_clock_that_was_ahead_lasts_as_long_as_it_was_meant_to(cluster, db, clock, restart):
    create(db, queues=1)
    db.execute("SELECT mq_subscribe('t', 'g')")
    send(db, "long", "retry", "short")
    clock.step(days=365)
    _, retry = db.column("SELECT id FROM mq_pull('t', 'g', 2, '1 h')")
    db.execute("SELECT mq_nack('t', 'g', %s, delay => '1 s'), count(*) FROM mq_pull('t', 'g', 1, '1 s')", [retry])
    clock.correct()
    db, bodies = again(cluster, restart), []
    wait_until(lambda: bodies.extend(db.column("SELECT body FROM mq_pull('t', 'g', lease => '1 h')")) or bodies[1:])
    assert sorted(bodies) == ["retry", "short"]
    assert db.column("SELECT attempt FROM mq_pending('t') WHERE body = 'long'") == [1]


def test_a_lease_that_has_given_up_its_room_stays_over_when_the_clock_is_set_back(db, clock):
    create(db, queues=1)
    db.execute("SELECT mq_subscribe('t', 'g'), mq_alter_group('t', 'g', 'max_leased', 2)")
    send(db, "a", "b", "c")
    first, second = db.column("SELECT id FROM mq_pull('t', 'g', 2, '1 h')")
    clock.step(hours=2)
    assert db.column("SELECT id FROM mq_pull('t', 'g', 1, '1 h')") == [first]
    clock.correct()
    assert db.column("SELECT body FROM mq_pull('t', 'g', 1, '1 h')") == ["c"]
    assert not db.value("SELECT mq_extend('t', 'g', %s, '1 h')", [second])
    assert db.value("SELECT mq_ack('t', 'g', %s)", [second])
