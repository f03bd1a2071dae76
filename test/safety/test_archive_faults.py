"""Crashes, errors, backups and full disks while messages are archived, compacted and erased."""

import threading
import time
from concurrent import futures

import pytest

import history
from archive.archiving import EVERYTHING, MB, alter, archive, create, roll, segments, send_events
from harness import raises, wait_until
from mishaps import ARCHIVE_POINTS, ARCHIVE_REDO_POINT, crash_in_recovery, files, fire, status
from mounted_disk import fill


def begin(cluster, rounds=2):
    cluster.execute(history.SCHEMA)
    cluster.execute(history.START)
    for _ in range(rounds):
        cluster.execute(history.ROUND)
    return cluster


@pytest.fixture
def cluster(fault_cluster):
    return begin(fault_cluster)


@pytest.mark.parametrize("point", ARCHIVE_POINTS)
def test_an_error_and_a_crash_at(cluster, point):
    standby = cluster.standby()
    for action in ["error", "crash"]:
        fire(cluster, point, action, history.ROUND)
        history.check(cluster)
    cluster.execute(history.ROUND)
    history.check_at_rest(cluster, standby)
    assert [path.name for path in files(cluster, "archive")] == [path.name for path in files(standby, "archive")]


@pytest.mark.parametrize("point", [ARCHIVE_REDO_POINT, "archive_write", "erase_record"])
def test_a_crash_during_recovery_at(cluster, point):
    cluster.execute("CHECKPOINT")
    cluster.execute(history.ROUND)
    cluster.kill()
    crash_in_recovery(cluster, point)
    history.check_at_rest(cluster)


@pytest.mark.parametrize("checkpoint", [False, True])
@pytest.mark.parametrize("point", ["archive_after_write", "archive_after_publish", "erase_after"])
def test_power_fails_at(on_loop_disk, point, checkpoint):
    cluster, disk = on_loop_disk()
    begin(cluster)
    if checkpoint:
        cluster.execute("CHECKPOINT")
    with futures.ThreadPoolExecutor() as pool, cluster.paused(point):
        pool.submit(cluster.execute, history.ROUND)
        cluster.wait_reached(point)
        disk.cut_power(cluster)
    history.check_at_rest(cluster.start())


@pytest.mark.parametrize("removal", ["DELETE FROM mq.t WHERE body::int % 2 = 0", "TRUNCATE mq.t"])
@pytest.mark.parametrize("source", ["commitlog", "segment"])
def test_a_message_removed_while_it_is_copied_stays_removed(fault_cluster, source, removal):
    cluster = fault_cluster
    db = cluster.connect()
    create(db)
    db.execute("SELECT mq_send('t', n::text) FROM generate_series(1, 100) n")
    if source == "segment":
        archive(db)
    standby = cluster.standby()
    with futures.ThreadPoolExecutor() as pool:
        with cluster.paused("archive_written"):
            if source == "segment":
                db.execute("DELETE FROM mq.t WHERE body = '1'")
            else:
                roll(db)
            expiry = pool.submit(cluster.execute, "SELECT mq_expire()")
            cluster.wait_reached("archive_written")
            removing = pool.submit(cluster.execute, removal)
            futures.wait([removing], timeout=0.3)
        expiry.result()
        removing.result()

    kept = [] if "TRUNCATE" in removal else list(range(3 if source == "segment" else 1, 100, 2))
    for _ in ["as it is", "after a crash and a purge"]:
        standby.wait_for_replay(cluster)
        for server in (cluster, standby):
            assert sorted(server.column("SELECT body::int FROM mq.t")) == kept
            assert server.rows("SELECT * FROM mq_verify()") == []
        cluster.restart("kill")
        wait_until(lambda: cluster.value("SELECT messages FROM mq_topics") == len(kept))
        cluster.execute("SELECT mq_expire()")


def test_a_removal_that_could_not_be_applied_at_first_is_in_the_new_segment(fault_cluster):
    cluster = fault_cluster
    db = cluster.connect()
    create(db, queues=1)
    db.execute("SELECT mq_send('t', n::text) FROM generate_series(1, 10) n")
    standby = cluster.standby()
    with cluster.paused("archive_written"):
        end = roll(db)
        cluster.wait_reached("archive_written")
        db.execute("DELETE FROM mq.t WHERE body = '1'")
        time.sleep(0.1)  # The next verdict is then due before the next slice.
        cluster.arm("verdict_before", "pause")
    cluster.wait_reached("verdict_before")

    # The verdict's own drain fails, and so does the next job's.
    cluster.arm("apply_before", "error")
    cluster.arm("apply_after_write", "error")
    cluster.disarm("verdict_before")
    wait_until(lambda: status(cluster, "log_start") >= end, "cleaning")
    standby.wait_for_replay(cluster)
    for server in (cluster, standby):
        assert server.column("SELECT body::int FROM mq.t") == list(range(2, 11))


def test_backups_while_segments_are_written_merged_and_deleted(cluster):
    def write():
        while not stop.is_set():
            cluster.execute(history.ROUND)

    stop = threading.Event()
    with futures.ThreadPoolExecutor() as pool:
        writing = pool.submit(write)
        try:
            standbys = [cluster.standby() for _ in range(3)]
        finally:
            stop.set()
        writing.result()
    history.check_at_rest(cluster, *standbys)
    cluster.stop()
    standbys[0].promote()
    standbys[0].execute(history.ROUND)
    history.check_at_rest(standbys[0])


def test_a_backup_that_misses_a_replaced_list_brings_no_removed_message_back(fault_cluster):
    db = fault_cluster.connect()
    create(db, queues=2)
    for first in (1, 101):
        send_events(db, 100, first=first)
        archive(db)

    # The segments are copied first.  When the list's turn comes, it has been replaced.
    copy = fault_cluster.copy()
    (old_list,) = copy.store.glob("archive/*/*.list")
    old_list.unlink()
    assert db.execute("DELETE FROM mq.t WHERE key = 'k1' OR queue_offset < 3").rowcount > 6
    send_events(db, 10, first=201)
    end = roll(db)
    wait_until(lambda: status(fault_cluster, "log_start") >= end, "cleaning")
    assert len(segments(fault_cluster)) == 3

    copy.follow(fault_cluster)
    copy.start().wait_for_replay(fault_cluster)
    assert copy.column(EVERYTHING.format("t")) == db.column(EVERYTHING.format("t"))
    assert copy.rows("SELECT * FROM mq_verify()") == []


def test_erasure_does_not_begin_a_segment_that_would_fill_the_disk(on_small_disk):
    cluster, disk = on_small_disk
    db = cluster.connect()
    create(db, queues=1)
    db.execute("""SELECT mq_send('t', (SELECT string_agg(sha512((n * 10000 + i)::text::bytea), '')
                                       FROM generate_series(1, 1500) i))
                  FROM generate_series(1, 40) n""")
    alter(db, "t", retention="forever")
    end = roll(db)
    cluster.configure({"mqstore.retention": "1s"})
    wait_until(lambda: db.execute("SELECT mq_expire()") and status(cluster, "log_start") >= end)
    assert max(path.stat().st_size for path in segments(cluster)) > 2 * MB
    db.execute("DELETE FROM mq.t WHERE queue_offset = 10")
    filler = fill(disk.path, MB // 2)
    wait_until(lambda: status(cluster, "free_bytes") < MB)
    spare = (disk.path / "spare").stat().st_size
    with raises("53100", "erase"):
        db.execute("SELECT mq_expire()")
    assert (disk.path / "spare").stat().st_size == spare
    filler.unlink()
    wait_until(lambda: status(cluster, "free_bytes") > 4 * MB)
    before = segments(cluster)
    db.execute("SELECT mq_expire()")
    assert segments(cluster) != before


def test_a_full_disk_cleans_itself_free(on_small_disk):
    cluster, disk = on_small_disk
    begin(cluster)
    cluster.execute("SELECT mq_alter_topic('secrets', 'retention', NULL)")
    for _ in range(6):
        cluster.execute(history.WRITE)
    fill(disk.path)
    with raises("53100"):
        for _ in range(6):
            cluster.execute(history.WRITE)
    start = status(cluster, "log_start")
    cluster.execute(history.START)
    wait_until(lambda: status(cluster, "log_start") > start + (4 << 20), "files to go")
    cluster.execute(history.WRITE)
    history.check_at_rest(cluster)
