"""What the worker writes is in proportion to what callers wrote, and leaves the server its room."""

import os
import shutil
import time

import pytest

from harness import raises, wait_until
from mishaps import assert_same_store, send_many, status
from mounted_disk import MemoryDisk

MB = 1 << 20


def wal_position(cluster):
    return cluster.value("SELECT pg_current_wal_insert_lsn() - '0/0'")


def fill_files(cluster, count=1):
    """Leaves nothing, but so many commitlog files that are worth cleaning."""
    cluster.execute("SELECT mq_create_topic('filler', 1)")
    send_many(cluster, "filler", 11 * count, 100_000)
    cluster.execute("SELECT mq_drop_topic('filler')")


def test_full_store_is_not_blamed_on_a_group_that_keeps_little(cluster):
    cluster.execute("""SELECT mq_create_topic('quiet'), mq_subscribe('quiet', 'slow'), mq_send('quiet', 'unread'),
                              mq_alter_topic('quiet', 'retention', '1 s'), mq_create_topic('flood', 1)""")
    send_many(cluster, "flood", 20, 100_000)
    wait_until(lambda: cluster.value("SELECT held_by_group FROM mq_expire(), mq_status") == "slow", "the group to hold")
    cluster.configure({"mqstore.max_size": "1MB"})
    with raises("53100", "mq_topics") as refusal:
        cluster.execute("SELECT mq_send('flood', 'more')")
    assert "slow" not in refusal.error.diag.message_hint


def test_groups_share_one_copy_of_a_dead_letter(cluster):
    cluster.execute("SELECT mq_create_topic('t', 1)")
    send_many(cluster, "t", 10, 50_000)
    cluster.execute("""SELECT mq_subscribe('t', 'g' || n) FROM generate_series(1, 40) n;
                       SELECT mq_nack('t', 'g' || n, id, dead => true)
                       FROM generate_series(1, 40) n, mq_pull('t', 'g' || n)""")
    cluster.execute("SELECT mq_alter_topic('t', 'retention', '1 ms')")
    for _ in ["from the message", "from its copy"]:
        before = status(cluster, "log_end")
        fill_files(cluster, 2)
        wait_until(lambda: cluster.execute("SELECT mq_expire()") or status(cluster, "log_start") >= before)
        assert status(cluster, "log_end") - before < 4.5 * MB
        cluster.execute("SELECT mq_discard('t', 'g1', id) FROM mq_dead_letters('t', 'g1')")
        cluster.restart("kill")
        assert cluster.value("SELECT count(*) FROM mq_pending('t') WHERE body = rpad(key, 50000)") == 390


def test_a_quiet_store_does_not_relocate_its_delays_for_ever(make_cluster, clock):
    cluster = make_cluster(env=clock.env)
    cluster.execute("SELECT mq_create_topic('t', 1)")
    cluster.execute("SELECT mq_send('t', repeat('x', 100000), delay => '1 year') FROM generate_series(1, 40)")
    sent = status(cluster, "log_end")
    for _ in range(4):
        clock.step(days=4)
        time.sleep(1.3)
    assert sent < status(cluster, "log_end") < 2.1 * sent


def test_relocating_leaves_half_of_min_free_disk(make_disk, make_cluster):
    disk = make_disk(MemoryDisk, 400)
    cluster = make_cluster({"mqstore.commitlog_file_size": "32MB", "mqstore.min_free_disk": "40MB",
                            "wal_keep_size": 0}, data=disk.path / "data")
    cluster.execute("SELECT mq_create_topic('t', 1)")
    cluster.execute("SELECT mq_send('t', repeat('x', 1000000), delay => '1 year') FROM generate_series(1, 25)")
    fill_files(cluster, 9)
    cluster.execute("SELECT mq_expire()")
    with cluster.frozen(cluster.worker_pid()):
        (cluster.store / "spare").write_bytes(b"")
        filler = disk.fill(leave_bytes=20 * MB)
    cluster.configure({"mqstore.retention": "1s"})
    time.sleep(1.1)
    with raises("53100", "to move messages"):
        cluster.execute("SELECT mq_expire()")
    assert shutil.disk_usage(disk.path).free > 19 * MB
    filler.unlink()
    cluster.execute("SELECT mq_expire()")
    assert status(cluster, "log_start") >= 32 * MB and cluster.value("SELECT delayed FROM mq_topics") == 25


def test_dropping_a_topic_logs_little_however_many_there_are(cluster):
    cluster.execute("SELECT mq_create_topic('t' || n, 1024), mq_send('t' || n, 'x') FROM generate_series(1, 30) n")
    cluster.execute("CHECKPOINT")
    before = wal_position(cluster)
    for number in range(1, 6):
        cluster.execute(f"SELECT mq_drop_topic('t{number}')")
        wait_until(lambda: len(list((cluster.store / "consumequeue").iterdir())) == 30 - number, "its files to go")
    assert wal_position(cluster) - before < 0.5 * MB
    cluster.restart("kill")
    assert cluster.value("SELECT sum(messages) FROM mq_topics") == 25
    assert cluster.rows("SELECT * FROM mq_verify()") == []


def test_expiry_logs_little_however_many_consumers_have_gone_away(cluster):
    cluster.execute("SELECT mq_create_topic('t', 1), mq_subscribe('t', 'all', broadcast => true, keep_unread => false)")
    cluster.execute("SELECT mq_send('t', 'x')")
    cluster.execute("SELECT mq_pull('t', 'all', consumer => 'c' || n) FROM generate_series(1, 2000) n")
    cluster.execute("SELECT mq_alter_topic('t', 'retention', '1 ms')")
    standby = cluster.standby()
    missed = "SELECT expired_unread FROM mq_groups"
    for _ in range(3):
        before = wal_position(cluster)
        cluster.execute("SELECT mq_send('t', 'x') FROM generate_series(1, 2)")
        wait_until(lambda: cluster.value("SELECT messages FROM mq_topics") == 0, "expiry")
    assert wal_position(cluster) - before < 20_000
    assert cluster.value(missed) == 6 * 2000
    cluster.wait_for_log(r'group "all" \(1990 more consumers\)')
    assert cluster.log().count("(consumer ") < 50
    cluster.execute("CREATE TABLE flushes_the_wal ()")
    standby.wait_for_replay(cluster)
    cluster.restart("kill")
    assert cluster.value(missed) == standby.value(missed) == 6 * 2000


HOLDS = {"extends": ("SELECT mq_extend('t', 'g', id, '2 h') FROM mq_pending('t') WHERE body = 'leased'",
                     {("g", "leased", "leased"), ("g", "retry", "retrying")}),
         "acks": ("SELECT mq_ack('t', 'g', id) FROM mq_pending('t') WHERE body = 'leased'",
                  {("g", "retry", "retrying")}),
         "pulls": ("SELECT mq_pull('t', 'g', 2, '1 h')",
                   {("g", body, "leased") for body in ("leased", "retry", "unread")}),
         "subscribes": ("SELECT mq_subscribe('t', 'new'); SELECT mq_pull('t', 'new', 1, '1 h')",
                        {("g", "leased", "leased"), ("g", "retry", "retrying"), ("new", "leased", "leased")})}


@pytest.mark.parametrize("end", ["COMMIT", "ROLLBACK"])
@pytest.mark.parametrize("hold", HOLDS)
def test_an_idle_transaction_that_holds_pending_messages_keeps_no_file(make_cluster, clock, hold, end):
    cluster = make_cluster({"mqstore.max_retention": "1 min", "mqstore.retention": "1 min"}, env=clock.env)
    db = cluster.connect()
    db.execute("""SELECT mq_create_topic('t', 1), mq_subscribe('t', 'g');
                  SELECT mq_send('t', body) FROM unnest('{leased, retry, unread}'::text[]) body""")
    _, retry = db.column("SELECT id FROM mq_pull('t', 'g', 2, '1 h')")
    db.execute("SELECT mq_nack('t', 'g', %s, delay => '0')", [retry])
    pending = "SELECT consumer_group, body, state FROM mq_pending('t')"
    statement, expected = HOLDS[hold] if end == "COMMIT" else (HOLDS[hold][0], set(db.rows(pending)))
    standby = cluster.standby()
    db.execute(f"BEGIN; {statement}")
    for _ in range(2):
        before = status(cluster, "log_end")
        fill_files(cluster)
        clock.step(minutes=2)
        cluster.execute("SELECT mq_expire()")
        assert status(cluster, "log_start") >= before
    assert set(db.rows(pending)) == HOLDS[hold][1]
    db.execute(end)
    assert set(db.rows(pending)) == expected
    assert_same_store(cluster, standby)
    cluster.restart("kill")
    assert set(cluster.rows(pending)) == expected and len(cluster.rows(pending)) == len(expected)
    assert cluster.rows("SELECT * FROM mq_verify()") == []


# As MqDiskHeldByGroup has it.
ALERT = """SELECT held_by_group = 'abandoned'
                  AND held_bytes > (free_bytes - pg_size_bytes(current_setting('mqstore.min_free_disk'))) / 4
           FROM mq_status"""


def test_an_abandoned_group_ends_in_a_warning_and_then_in_refused_sends_that_name_it(make_disk, make_cluster, clock):
    disk = make_disk(MemoryDisk, 250)
    cluster = make_cluster({"mqstore.min_free_disk": None, "mqstore.commitlog_file_size": "16MB", "wal_keep_size": 0,
                            "max_wal_size": "32MB", "min_wal_size": "32MB"}, data=disk.path / "data", env=clock.env)
    cluster.execute("CREATE DATABASE other")
    cluster.execute("CREATE ROLE stranger LOGIN")
    cluster.execute("CREATE EXTENSION mqstore; SELECT mq_create_topic('theirs'); GRANT INSERT ON mq.theirs TO stranger;"
                    "GRANT USAGE ON SCHEMA mq TO stranger", dbname="other")
    db = cluster.connect()
    db.execute("SELECT mq_create_topic('t', 1), mq_subscribe('t', 'abandoned')")
    noise, sent, warned_at, alerted_at = os.urandom(4_000_000), 0, None, None
    with raises("53100", "mqstore.min_free_disk") as refusal:
        while True:
            db.execute("SELECT mq_send('t', %s::bytea)", [noise])
            sent += 1
            clock.step(days=1)
            db.execute("SELECT mq_expire()")
            db.execute("CHECKPOINT")
            warned_at = warned_at or ('group "abandoned" of topic "t"' in cluster.log() and sent)
            alerted_at = alerted_at or (db.value(ALERT) and sent)
    assert warned_at < sent / 2
    assert 'Group "abandoned" of topic "t"' in refusal.error.diag.message_hint
    assert alerted_at < sent / 2

    # Another owner has the rest of the disk, and then learns no more than where the trouble is.
    stranger = cluster.connect("other", "stranger")
    stranger.execute("SELECT mq_send('theirs', 'small')")
    with raises("53100") as refusal:
        stranger.execute("SELECT mq_send('theirs', %s::bytea) FROM generate_series(1, 10)", [noise])
    assert "another database" in refusal.error.diag.message_hint

    assert db.value("SELECT count(*) FROM mq.t") == sent
    db.execute("SELECT mq_unsubscribe('t', 'abandoned')")
    db.execute("SELECT mq_expire()")
    db.execute("SELECT mq_send('t', %s::bytea)", [noise])


def test_replacing_a_key_in_one_transaction_spares_cursors_and_savepoints(cluster):
    """Searches jump over runs of withdrawn sends, which must be of those that have gone for the searcher."""
    db = cluster.connect()
    of_key = "SELECT body FROM mq.t WHERE key = 'k'"

    def replace(*bodies):
        for body in bodies:
            assert db.execute("DELETE FROM mq.t WHERE key = 'k'").rowcount == 1
            db.execute("SELECT mq_send('t', %s::text, key => 'k')", [body])
            assert db.column(of_key) == [body]

    db.execute("SELECT mq_create_topic('t', 1), mq_send('t', 'committed', key => 'k')")
    db.execute("BEGIN")
    replace(*"abcd")
    db.execute("SAVEPOINT s")
    replace(*"efgh")
    db.execute("ROLLBACK TO s")
    assert db.column(of_key) == ["d"]
    replace(*"ijk")
    db.execute("SELECT mq_send('t', 'brief', key => 'k'); DELETE FROM mq.t WHERE key = 'k' AND body = 'brief'")
    db.execute(f"DECLARE early CURSOR FOR {of_key}")
    replace(*"lmno")
    assert db.column("FETCH ALL early") == ["k"]
    db.execute("COMMIT")
    assert db.column("SELECT body FROM mq.t") == ["o"]
