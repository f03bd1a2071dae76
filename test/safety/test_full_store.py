"""A full store refuses sends, serves everything else, and resumes by itself."""

import shutil
import subprocess

import psycopg
import pytest

from harness import raises, wait_until
from mishaps import expire_until, send_many, status
from mixed_load import MixedLoad
from mounted_disk import LoopDisk, MemoryDisk

SETUP = "SELECT mq_create_topic('t', 1), mq_subscribe('t', 'g'); CREATE TABLE orders (n int)"


def is_accepted(cluster, count=1):
    try:
        send_many(cluster, "t", count)
    except psycopg.errors.DiskFull:
        return False
    return True


def send_until_refused(cluster):
    for sent in range(0, 10_000, 20):
        if not is_accepted(cluster, 20):
            wait_until(lambda: not is_accepted(cluster))
            assert cluster.value("SELECT count(*) FROM mq.t") >= sent
            return
    pytest.fail("100 MB were accepted")


def assert_the_rest_works(cluster):
    with raises("53100"):
        cluster.execute("INSERT INTO orders VALUES (1); SELECT mq_send('t', repeat('x', 100000))")
    cluster.execute("INSERT INTO orders VALUES (2)")
    assert cluster.column("SELECT n FROM orders") == [2]
    ids = cluster.column("SELECT id FROM mq.t")
    assert ids and cluster.rows("SELECT FROM mq_find_key('t', 1)")
    pulled = []
    while batch := cluster.column("SELECT id FROM mq_pull('t', 'g', 50)"):
        pulled += batch
    assert pulled == ids
    cluster.execute("CHECKPOINT")


def assert_sends_resume(cluster):
    wait_until(lambda: is_accepted(cluster, 20), "sends to resume")
    assert len(cluster.rows("SELECT FROM mq_pull('t', 'g')")) == 20
    assert cluster.rows("SELECT * FROM mq_verify()") == []


def test_max_size_until_retention_makes_room(cluster):
    cluster.execute(SETUP)
    cluster.configure({"mqstore.max_size": "8MB"})
    send_until_refused(cluster)
    assert 4 << 20 < cluster.value("SELECT bytes FROM mq_topics") < 10 << 20
    with raises("53100", "max_size"):
        send_many(cluster, "t", 1)
    assert_the_rest_works(cluster)
    cluster.configure({"mqstore.retention": "1s"})
    assert_sends_resume(cluster)


def test_min_free_disk_until_it_is_lowered(cluster):
    cluster.execute(SETUP)
    send_many(cluster, "t", 10)
    cluster.configure({"mqstore.min_free_disk": f"{2 * shutil.disk_usage(cluster.data).total >> 20}MB"})
    send_until_refused(cluster)
    with raises("53100", "min_free_disk"):
        send_many(cluster, "t", 1)
    assert_the_rest_works(cluster)
    cluster.configure({"mqstore.min_free_disk": 0})
    assert_sends_resume(cluster)


@pytest.mark.parametrize("floor", ["0", "4MB"])
def test_a_full_filesystem_until_it_is_freed(on_small_disk, floor):
    cluster, disk = on_small_disk
    cluster.configure({"mqstore.min_free_disk": floor})
    cluster.execute(SETUP)
    worker = cluster.worker_pid()
    filler = disk.fill(leave_bytes=8 << 20)
    send_until_refused(cluster)
    assert_the_rest_works(cluster)
    filler.unlink()
    assert_sends_resume(cluster)
    assert cluster.worker_pid() == worker


def test_somebody_else_takes_the_last_byte_under_load(on_small_disk):
    cluster, disk = on_small_disk
    with MixedLoad(cluster, tolerate=["53100"]).create() as load:
        load.wait_for_progress()
        filler = disk.fill()
        wait_until(lambda: load.counts["interruptions"] > 5, "refusals")
        assert cluster.value("SELECT count(*) FROM mq.ledger") > 0
        cluster.execute("CHECKPOINT")
        filler.unlink()
        load.wait_for_progress()
    load.check()


def test_a_full_filesystem_across_a_restart(on_small_disk):
    cluster, disk = on_small_disk
    cluster.execute(SETUP)
    filler = disk.fill(leave_bytes=8 << 20)
    send_until_refused(cluster)
    count = cluster.value("SELECT count(*) FROM mq.t")
    for mode in ["kill", "fast"]:
        cluster.restart(mode)
        assert cluster.value("SELECT count(*) FROM mq.t") == count
    filler.unlink()
    wait_until(lambda: is_accepted(cluster), "sends to resume")


def test_one_transaction_larger_than_the_disk(on_small_disk):
    cluster, _ = on_small_disk
    cluster.execute(SETUP)
    with raises("53100"):
        send_many(cluster, "t", 4000)
    assert cluster.rows("SELECT FROM mq.t") == []
    cluster.configure({"mqstore.retention": "1s"})
    assert_sends_resume(cluster)


def test_after_a_crash_with_no_byte_left_retention_still_makes_room(on_small_disk):
    cluster, disk = on_small_disk
    cluster.execute("SELECT mq_create_topic('t', 1)")
    send_many(cluster, "t", 550)
    cluster.kill()
    disk.fill()
    expire_until(cluster.start(), 5 << 20)
    wait_until(lambda: is_accepted(cluster), "sends to resume")


def test_delays_wait_rather_than_fill_the_disk(on_small_disk):
    cluster, disk = on_small_disk
    cluster.execute(SETUP)
    cluster.configure({"mqstore.min_free_disk": "8MB"})
    with cluster.connect() as db:
        with db.transaction():
            db.execute("SELECT mq_send('t', repeat('x', 10000), delay => '1 s') FROM generate_series(1, 500)")
        filler = disk.fill(leave_bytes=3 << 20)
        wait_until(lambda: db.value("SELECT max(due_at) + '300 ms' < now() FROM mq_pending('t')"), "their time")
        assert shutil.disk_usage(disk.path).free > 2 << 20
        filler.unlink()
        wait_until(lambda: not db.rows("SELECT FROM mq_pending('t')"), "the delays to fire")
        assert db.value("SELECT count(DISTINCT id) = 500 AND count(*) = 500 FROM mq.t")


@pytest.mark.parametrize("disk_megabytes", [2048])
def test_no_inode_left_on_an_empty_disk(on_small_disk):
    cluster, disk = on_small_disk
    cluster.execute(SETUP)
    send_many(cluster, "t", 1)
    cluster.execute("SELECT mq_flush()")
    disk.limit_inodes(0)
    send_until_refused(cluster)
    assert_the_rest_works(cluster)
    disk.limit_inodes(100_000)
    assert_sends_resume(cluster)


@pytest.mark.parametrize("disk_megabytes", [1100])
def test_a_large_disk_fills_all_at_once(on_small_disk):
    """With this much free, senders take queue entries that have no space yet."""
    cluster, disk = on_small_disk
    cluster.execute(SETUP + "; SELECT mq_create_topic('wide', 200)")
    send_many(cluster, "t", 1)
    with cluster.paused("apply_before"):
        # One session would wait for the worker before it began so many queues.
        for first in range(0, 200, 50):
            cluster.execute("SELECT mq_send('wide', 'x', key => n, queue => %s + n %% 50) "
                            "FROM generate_series(1, 250) n", [first])
        cluster.wait_reached("apply_before")
        filler = disk.fill()
    cluster.execute("CHECKPOINT")
    assert cluster.value("SELECT count(*) FROM mq.wide") == 1000
    filler.unlink()
    wait_until(lambda: status(cluster, "state") == "open")


def test_dropping_what_filled_the_newest_file_frees_a_small_disk(make_disk, make_cluster):
    disk = make_disk(MemoryDisk, 300)
    cluster = make_cluster({"mqstore.min_free_disk": None, "mqstore.commitlog_file_size": None,
                            "wal_keep_size": 0, "max_wal_size": "32MB", "min_wal_size": "32MB"},
                           data=disk.path / "data")
    assert cluster.value("SHOW mqstore.min_free_disk") == "30MB"
    cluster.execute("SELECT mq_create_topic('t', 1), mq_create_topic('large', 1); SELECT mq_send('t', 'kept')")
    with raises("53100", "mqstore.min_free_disk"):
        for _ in range(100):
            cluster.execute("SELECT mq_send('large', repeat('x', 4000000))")
            cluster.execute("CHECKPOINT")

    cluster.execute("SELECT mq_drop_topic('large')")
    cluster.execute("SELECT mq_expire()")
    assert status(cluster, "disk_bytes") < 1 << 20 and disk.used() < 200 << 20
    assert is_accepted(cluster)
    cluster.restart("kill")
    assert cluster.column("SELECT trim(body) FROM mq.t") == ["kept", "1"]


def test_a_filesystem_that_cannot_allocate_works_like_any_other(make_disk, make_cluster):
    disk = make_disk(LoopDisk, 1400, "^extent,^64bit")
    assert subprocess.run(["fallocate", "-l", "1M", disk.path / "probe"], capture_output=True).returncode != 0
    cluster = make_cluster(data=disk.data)
    cluster.execute(SETUP)
    send_many(cluster, "t", 300)
    cluster.execute("SELECT mq_expire()")
    wait_until(lambda: (cluster.store / "ballast").stat().st_size == 16 << 20, "the reserve file")
    assert (cluster.store / "spare").stat().st_blocks > 0
    cluster.restart("kill")
    assert cluster.value("SELECT count(*) FROM mq.t") == 300 and status(cluster, "last_error") is None
