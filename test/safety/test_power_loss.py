"""kill -9 keeps the page cache. Here it is lost, so only what was synced survives."""

import psycopg
import pytest

from mishaps import DURABLE, assert_same_store, send_many
from mixed_load import MixedLoad
from mounted_disk import LoopDisk

# Otherwise the worker's early write-back would hide a missing fsync.
NO_WRITE_BACK = {"mqstore.flush_interval": "1h"}


def lose_power_after_checkpoint(on_loop_disk, skip):
    """Tries again if the witness, which nobody syncs, survives: another program has then called sync(2)."""
    for _ in range(5):
        cluster, disk = on_loop_disk(NO_WRITE_BACK, skip)
        witness = disk.path / "witness"
        with MixedLoad(cluster).create() as load:
            load.wait_for_progress(20)
            witness.write_text("unsynced")
            load.wait_for_progress(20)
            cluster.execute("CHECKPOINT")
            load.wait_for_progress(10)
            disk.cut_power(cluster)
        if not witness.exists() or witness.read_text() != "unsynced":
            cluster.start()
            return load
    pytest.fail("cutting the power does not lose the page cache")


def test_power_loss_after_a_checkpoint(on_loop_disk):
    assert lose_power_after_checkpoint(on_loop_disk, skip=None).check() > 50


def test_power_loss_after_a_checkpoint_that_had_a_backlog_to_force_out(on_loop_disk):
    cluster, disk = on_loop_disk({**NO_WRITE_BACK, "mqstore.commitlog_file_size": "16MB"})
    cluster.execute("SELECT mq_create_topic('t', 2)")
    send_many(cluster, "t", 450, size=100_000)
    cluster.execute("CHECKPOINT")
    disk.cut_power(cluster)
    cluster.start()
    assert cluster.value("SELECT count(*) FROM mq.t WHERE body = rpad(key, 100000)") == 450
    assert cluster.rows("SELECT * FROM mq_verify()") == []


@pytest.mark.parametrize("safeguard", ["sync", "gate"])
def test_the_same_loses_messages_without(safeguard, on_loop_disk):
    load = lose_power_after_checkpoint(on_loop_disk, skip=safeguard)
    assert load.confirmed <= set(load.cluster.column("SELECT id FROM ledger"))
    with pytest.raises((AssertionError, psycopg.errors.DataCorrupted), match=r"messages: [1-9]\d* missing|damaged"):
        load.check()


def test_repeated_power_loss_under_load(on_loop_disk):
    cluster, disk = on_loop_disk({"mqstore.flush_interval": "20ms"})
    with MixedLoad(cluster).create() as load, load.expiring():
        for before in ["SELECT 1", "CHECKPOINT", "SELECT mq_flush()", "SELECT mq_expire()"]:
            load.wait_for_progress()
            cluster.execute(before)
            load.wait_for_progress(3)
            disk.cut_power(cluster)
            cluster.start()
        # Straight after recovery, whose checkpoint has let go of the WAL.
        disk.cut_power(cluster)
        cluster.start()
        load.wait_for_progress()
    load.check()


def test_power_loss_after_a_clean_stop(on_loop_disk):
    cluster, disk = on_loop_disk(NO_WRITE_BACK)
    with MixedLoad(cluster).create() as load:
        load.wait_for_progress()
        cluster.stop()
    disk.cut_power(cluster)
    cluster.start()
    load.check()


def test_files_that_are_ahead_of_the_wal_are_cut_back(on_loop_disk):
    cluster, disk = on_loop_disk({"wal_writer_delay": "10s", "wal_writer_flush_after": "1GB"})
    cluster.execute("SELECT mq_create_topic('t', 1)")
    send_many(cluster, "t", 10, size=10)
    with cluster.connect() as db, cluster.paused("commit_before"):
        db.pgconn.send_query(b"SELECT mq_send('t', 'lost', key => 'lost') FROM generate_series(1, 5)")
        cluster.wait_reached("commit_before")
        assert cluster.value("SELECT count(*) FROM mq.t") == 10
        disk.sync()
        disk.cut_power(cluster)
        db.close()
    cluster.start()
    send_many(cluster, "t", 10, size=20)
    assert cluster.column("SELECT length(body) FROM mq.t") == [10] * 10 + [20] * 10
    assert cluster.rows("SELECT * FROM mq_find_key('t', 'lost')") == []
    assert cluster.rows("SELECT * FROM mq_verify()") == []


def test_async_flush_never_weakens_a_transaction_that_wrote_a_table(on_loop_disk):
    cluster, disk = on_loop_disk({"mqstore.flush_disk_type": "async_flush", "wal_writer_delay": "10s"})
    with MixedLoad(cluster).create() as load:
        load.wait_for_progress()
        disk.cut_power(cluster)
    cluster.start()
    load.check()


def test_a_commit_that_only_sends_is_durable(on_loop_disk):
    cluster, disk = on_loop_disk({"wal_writer_delay": "10s"})
    cluster.execute("SELECT mq_create_topic('t', 1), mq_subscribe('t', 'g')")
    send_many(cluster, "t", 3, size=1)
    assert cluster.column("SELECT body FROM mq_pull('t', 'g', 1)") == ["1"]
    disk.cut_power(cluster)
    cluster.start()
    assert cluster.column("SELECT body FROM mq_pull('t', 'g')") == ["2", "3"]


def test_power_loss_on_a_standby_after_a_restartpoint(make_disk, cluster, load):
    disk = make_disk(LoopDisk)
    standby = cluster.standby(DURABLE, data=disk.data)
    disk.sync()
    with load:
        # The second checkpoint is the one that ends crash recovery.
        for checkpoint in (lambda: cluster.execute("CHECKPOINT"), lambda: cluster.restart("kill")):
            load.wait_for_progress()
            checkpoint()
            standby.wait_for_replay(cluster)
            standby.execute("CHECKPOINT")
            disk.cut_power(standby)
            standby.start()
    assert_same_store(cluster, standby)
    load.check(standby)
