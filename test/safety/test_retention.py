"""Which files go, when, and what goes with them. A commitlog file here holds about 103 messages."""

import json

import psycopg
import pytest

from harness import wait_until
from mishaps import expire_until, files, send_many, status

MB = 1 << 20


@pytest.fixture
def cluster(make_cluster, clock):
    cluster = make_cluster(env=clock.env)
    cluster.execute("SELECT mq_create_topic('t', 1)")
    return cluster


@pytest.fixture
def send_apart(cluster, clock):
    """Sends as send_many() does, the last messages two days after the others."""
    def send(first, count, topic="t", queues=1):
        query = """SELECT mq_send(%s, rpad(n::text, 10000), key => n, queue => n %% %s)
                   FROM generate_series(%s::int, %s::int) n"""
        cluster.execute(query, [topic, queues, 1, first])
        clock.step(days=2)
        cluster.execute(query, [topic, queues, first + 1, count])
    return send


@pytest.fixture
def expire_first(cluster, clock):
    """Two days later still, the first are past their time."""
    def expire():
        clock.step(days=2)
        cluster.execute("SELECT mq_expire()")
    return expire


def wait_until_older_than(cluster, age):
    wait_until(lambda: cluster.value("SELECT max(stored_at) + %s::interval < now() FROM mq.t", [age]))


def test_nothing_goes_before_its_time_even_if_max_retention_is_shorter(cluster):
    send_many(cluster, "t", 350)
    cluster.configure({"mqstore.max_retention": "1s"})
    wait_until_older_than(cluster, "1.1 s")
    cluster.execute("SELECT mq_expire()")
    assert cluster.value("SELECT count(*) FROM mq.t") == 350


def test_old_files_of_every_kind_go(cluster, send_apart, expire_first):
    first = 320
    send_apart(first, 350)
    index_files = len(files(cluster, "index"))
    expire_first()
    for _ in ["running", "restarted"]:
        assert files(cluster, "commitlog")[0].name == f"{3 * MB:020}"
        assert files(cluster, "consumequeue")[0].name == f"{300 * 20:020}"
        assert len(files(cluster, "index")) <= index_files - 5
        assert cluster.rows("SELECT min_offset, next_offset FROM mq_queues") == [(first, 350)]
        assert cluster.value("SELECT messages FROM mq_topics") == 350 - first
        assert cluster.column("SELECT queue_offset FROM mq.t") == list(range(first, 350))
        assert cluster.column("SELECT queue_offset FROM generate_series(1, 350) n, mq_find_key('t', n)") \
            == list(range(first, 350))
        assert cluster.rows("SELECT * FROM mq_verify()") == []
        cluster.restart("kill")


def test_files_go_without_being_asked(cluster):
    send_many(cluster, "t", 150)
    cluster.configure({"mqstore.retention": "1s"})
    wait_until(lambda: files(cluster, "commitlog")[0].name >= f"{MB:020}", "the first file to go")


def test_offsets_go_on_in_a_queue_that_has_expired_whole(cluster):
    cluster.execute("SELECT mq_create_topic('filler')")
    send_many(cluster, "t", 5)
    send_many(cluster, "filler", 150)
    expire_until(cluster, MB)
    cluster.execute("SELECT mq_rebuild()")
    cluster.restart("kill")
    send_many(cluster, "t", 1)
    assert cluster.column("SELECT queue_offset FROM mq.t") == [5]


def test_a_group_keeps_what_it_has_not_read(cluster, send_apart, expire_first):
    cluster.execute("SELECT mq_subscribe('t', 'slow'), mq_subscribe('t', 'careless', keep_unread => false)")
    send_apart(320, 350)
    cluster.execute("SELECT mq_pull('t', 'slow', 150)")
    expire_first()
    assert status(cluster, "log_start") == 3 * MB
    holder = "SELECT held_by_database::text, held_by_topic, held_by_group, held_bytes >> 20 FROM mq_status"
    wait_until(lambda: cluster.rows(holder) == [("postgres", "t", "slow", 1)], "the report")
    cluster.restart()
    cluster.execute("SELECT mq_expire()")
    assert cluster.column("SELECT queue_offset FROM mq_pull('t', 'slow', 100)") == list(range(150, 250))
    cluster.execute("SELECT mq_expire()")
    assert cluster.value("SELECT min(queue_offset) FROM mq.t") == 250
    cluster.execute("SELECT mq_unsubscribe('t', 'slow')")
    cluster.execute("SELECT mq_expire()")
    assert cluster.value("SELECT min(queue_offset) FROM mq.t") == 320
    assert not list(cluster.store.glob("archive/*/*"))
    assert status(cluster, "held_by_group") is None


def test_a_pull_that_has_not_committed_releases_nothing(cluster):
    cluster.execute("SELECT mq_subscribe('t', 'g')")
    send_many(cluster, "t", 150)
    cluster.configure({"mqstore.retention": "1s", "mqstore.max_retention": -1})
    wait_until_older_than(cluster, "1.1 s")
    with cluster.connect() as db, db.transaction(force_rollback=True):
        db.execute("SELECT mq_pull('t', 'g', 150)")
        cluster.execute("SELECT mq_expire()")
    assert cluster.column("SELECT queue_offset FROM mq_pull('t', 'g', 150)") == list(range(150))


@pytest.mark.parametrize("keep_unread, max_retention", [(True, "1s"), (False, None)])
def test_a_group_that_missed_messages_is_told_how_many(cluster, send_apart, expire_first, keep_unread, max_retention):
    cluster.execute("SELECT mq_subscribe('t', 'g', keep_unread => %s)", [keep_unread])
    first = 215
    send_apart(first, 250)
    cluster.execute("SELECT mq_pull('t', 'g', 10)")
    cluster.configure({"mqstore.max_retention": max_retention})
    expire_first()
    with cluster.connect() as db:
        assert db.column("SELECT queue_offset FROM mq_pull('t', 'g', 2)") == [first, first + 1]
        assert db.column("SELECT queue_offset FROM mq_pull('t', 'g', 1)") == [first + 2]
        [warning] = db.notices
        assert warning.startswith("WARNING") and f" {first - 10} " in warning
    cluster.wait_for_log(f'{first - 10} messages of topic "t" .* before group "g" read them')
    cluster.restart("kill")
    assert cluster.value("SELECT expired_unread FROM mq_groups") == first - 10


def test_mq_flush_writes_the_present_state(cluster):
    cluster.execute("SELECT mq_subscribe('t', 'billing')")
    send_many(cluster, "t", 150)
    end = status(cluster, "log_end")
    cluster.execute("SELECT mq_flush()")
    assert status(cluster, "flushed") >= end
    assert "billing" in json.dumps(json.loads((cluster.store / "config/subscriptionGroup.json").read_text()))


def test_an_idle_connection_keeps_no_deleted_file(on_small_disk):
    cluster, disk = on_small_disk
    cluster.execute("SELECT mq_create_topic('t', 1)")
    send_many(cluster, "t", 1000)
    with cluster.connect() as idle:
        assert idle.value("SELECT count(body) FROM mq.t") == 1000
        before = disk.used()
        expire_until(cluster, 9 * MB)
        wait_until(lambda: disk.used() < before - 8 * MB, "the space to come back")


def test_files_expire_under_senders_and_readers(cluster, load):
    def read(db, rng):
        offsets = db.column("SELECT queue_offset FROM mq.t WHERE body = rpad(key, 10000)")
        assert offsets == sorted(set(offsets))
        db.execute("SELECT count(*) FROM mq_find_key('t', %s, max_messages => NULL)", [rng.randint(1, 30)])
        load.counts["reads"] += 1

    load.steps += [read]
    load.tolerate += ("55000",)
    with load, load.expiring():
        while status(cluster, "log_start") < 6 * MB:
            send_many(cluster, "t", 30)
            cluster.execute("SELECT mq_expire()")
            load.wait_for_progress(3)
    assert load.counts["reads"]
    load.check()


def test_an_open_cursor_steps_over_expired_consumequeue_files(cluster, send_apart, expire_first):
    cluster.execute("SELECT mq_create_topic('two', 2)")
    send_apart(320, 350, "two", 2)
    with cluster.connect() as db, db.transaction():
        db.execute("DECLARE reader CURSOR FOR SELECT log_offset FROM mq.two; FETCH 5 FROM reader")
        expire_first()
        remaining = cluster.column("SELECT log_offset FROM mq.two")
        assert remaining and db.column("FETCH ALL FROM reader") == remaining


def test_files_expire_under_an_open_cursor(cluster, send_apart, expire_first):
    first = 320
    send_apart(first, 350)
    with cluster.connect() as db, db.transaction():
        db.execute("DECLARE reader CURSOR FOR SELECT queue_offset, body = rpad(key, 10000) AS whole FROM mq.t")
        rows = db.rows("FETCH 5 FROM reader")
        expire_first()
        try:
            rows += db.rows("FETCH ALL FROM reader")
        except psycopg.errors.ObjectNotInPrerequisiteState as error:
            assert "expired" in str(error)
        else:
            assert [row.queue_offset for row in rows[first - 350:]] == list(range(first, 350))
    assert all(row.whole for row in rows)
