"""Crashes, errors, backups and full disks while messages are archived, compacted and erased."""

import threading
from concurrent import futures

import pytest

import history
from archive.archiving import archive, create, roll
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
