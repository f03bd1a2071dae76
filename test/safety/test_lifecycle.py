"""The worker's exit, the server's, and the server's other modes of running."""

import concurrent.futures
import os
import re
import signal
import socket
from pathlib import Path

import pytest

from harness import raises, wait_until
from harness.postmaster import process_status
from mishaps import kill_process, send_many, terminate_worker, wait_for_new_worker
from mixed_load import MixedLoad


def test_the_worker_comes_back_under_load(cluster, load):
    with load:
        load.wait_for_progress()
        wait_for_new_worker(cluster, terminate_worker(cluster))
        load.wait_for_progress()
        assert load.counts["interruptions"] == 0
        kill_process(cluster, cluster.worker_pid())
        load.wait_for_progress()
    load.check()


def stop_in_accepting(cluster):
    """The socket of a client that the postmaster was stopped in taking, or None if that moment was missed."""
    client = socket.socket(socket.AF_UNIX)
    client.connect(f"{cluster.host}/.s.PGSQL.{cluster.port}")
    os.kill(cluster.pid, signal.SIGSTOP)
    wait_until(lambda: process_status(cluster.pid)[0] == "T", "the postmaster to stop")
    blocked = re.search(r"SigBlk:\s*(\w+)", Path(f"/proc/{cluster.pid}/status").read_text())[1]
    if int(blocked, 16) >> (signal.SIGCHLD - 1) & 1:
        return client
    os.kill(cluster.pid, signal.SIGCONT)
    client.close()
    return None


@pytest.mark.extended
def test_the_worker_comes_back_after_an_exit_that_meets_a_new_connection(cluster):
    if cluster.installation.major > 15:
        pytest.skip("only the postmaster of 15 blocks signals between its waits")
    worker = cluster.worker_pid()
    with cluster.connect() as db:
        db.execute("SELECT mq_create_topic('t', 1)")
        with next(filter(None, (stop_in_accepting(cluster) for _ in range(10_000)))):
            os.kill(worker, signal.SIGTERM)
            try:
                wait_until(lambda: process_status(worker)[0] == "Z", "the worker's exit")
            finally:
                os.kill(cluster.pid, signal.SIGCONT)
            db.execute("SELECT mq_send('t', 'x')")
        assert db.column("SELECT body FROM mq.t") == ["x"]


@pytest.mark.parametrize("point", ["mark_before", "mark_after_wal", "mark_after_sync"])
def test_the_worker_is_terminated_in_the_middle_of_a_checkpoint(on_loop_disk, point):
    cluster, disk = on_loop_disk()
    with MixedLoad(cluster).create() as load, concurrent.futures.ThreadPoolExecutor() as pool:
        load.wait_for_progress()
        with cluster.paused(point):
            checkpoint = pool.submit(cluster.execute, "CHECKPOINT")
            cluster.wait_reached(point)
            terminate_worker(cluster)
            assert not checkpoint.done()
        checkpoint.result(60)
        disk.cut_power(cluster)
    load.check(cluster.start())


def test_a_checkpoint_while_there_is_no_worker(on_loop_disk):
    cluster, disk = on_loop_disk()
    with MixedLoad(cluster).create() as load:
        load.wait_for_progress()
        pid = terminate_worker(cluster)
        wait_until(lambda: not cluster.rows("SELECT FROM pg_stat_activity WHERE pid = %s", [pid]), "its exit")
        cluster.execute("CHECKPOINT")
        disk.cut_power(cluster)
    load.check(cluster.start())


@pytest.mark.parametrize("mode", ["fast", "immediate"])
def test_shutdown_under_load(cluster, load, mode):
    with load:
        for _ in range(2):
            load.wait_for_progress()
            cluster.stop(mode)
            assert (cluster.store / "abort").exists() == (mode == "immediate")
            cluster.start()
    load.check()


def test_smart_shutdown_lets_open_sessions_go_on(cluster):
    cluster.execute("SELECT mq_create_topic('t', 1), mq_subscribe('t', 'g')")
    with concurrent.futures.ThreadPoolExecutor() as pool:
        with cluster.connect() as db:
            stopped = pool.submit(cluster.stop, "smart")
            cluster.wait_for_log("received smart shutdown request")
            db.execute("SELECT mq_send('t', 'a'), mq_send('t', 'b')")
            assert db.column("SELECT body FROM mq_pull('t', 'g', 1)") == ["a"]
        stopped.result()
    assert not (cluster.store / "abort").exists()
    assert cluster.start().column("SELECT body FROM mq_pull('t', 'g')") == ["b"]


def test_fast_shutdown_with_the_synchronous_standby_away(cluster):
    cluster.execute("SELECT mq_create_topic('t', 1), mq_subscribe('t', 'g')")
    cluster.execute("SELECT mq_send('t', 'a'), mq_send('t', 'b')")
    cluster.configure({"synchronous_standby_names": "away"})
    cluster.restart()
    with cluster.connect() as sender, cluster.connect() as consumer:
        consumer.pgconn.send_query(b"SELECT mq_pull('t', 'g', 1)")
        sender.pgconn.send_query(b"SELECT mq_send('t', 'c')")
        wait_until(lambda: cluster.value("SELECT count(*) = 2 FROM pg_stat_activity WHERE wait_event = 'SyncRep'"))
        cluster.execute("CHECKPOINT")
        cluster.stop("fast", timeout=20)
        sender.close()
        consumer.close()
    assert not (cluster.store / "abort").exists()
    cluster.configure({"synchronous_standby_names": None})
    # As with rows, both had committed here.
    assert cluster.start().column("SELECT body FROM mq_pull('t', 'g')") == ["b", "c"]


def test_single_user_mode_recovers_the_store_and_refuses_to_send(cluster, load):
    with load:
        load.wait_for_progress()
        cluster.kill()
    script = "SELECT mq_send('ledger', 'x')\nCHECKPOINT\nSELECT 'rows: ' || count(*) FROM ledger\n"
    for _ in ["recovering", "clean"]:
        result = cluster.run("postgres", "--single", "-D", cluster.data, "-c", "log_error_verbosity=verbose",
                             "postgres", input=script)
        assert "ERROR:  55000" in result.stderr and "rows: " in result.stdout
    load.check(cluster.start())


def test_a_logical_slot_decodes_beside_the_store(make_cluster):
    cluster = make_cluster({"wal_level": "logical"})
    cluster.execute("SELECT pg_create_logical_replication_slot('slot', 'test_decoding')")
    with MixedLoad(cluster).create() as load:
        load.wait_for_progress()
        cluster.execute("CHECKPOINT")
        cluster.restart("kill")
        load.wait_for_progress()
    entries = load.check()
    changes = cluster.column("SELECT data FROM pg_logical_slot_get_changes('slot', NULL, NULL)")
    assert sum(change.startswith("table public.ledger: INSERT") for change in changes) == entries


def test_minimal_wal_level(make_cluster):
    cluster = make_cluster({"wal_level": "minimal", "max_wal_senders": 0})
    cluster.execute("SELECT mq_create_topic('t', 1); SELECT mq_send('t', 'x') FROM generate_series(1, 300)")
    cluster.restart("kill")
    assert cluster.value("SELECT count(*) FROM mq.t") == 300


def test_no_wal_is_written_before_the_first_topic(cluster):
    standby = cluster.standby({"shared_preload_libraries": None})
    cluster.restart()
    cluster.execute("CHECKPOINT")
    standby.wait_for_replay(cluster)
    assert not cluster.store.exists()


def test_the_extension_can_be_removed(cluster):
    cluster.execute("SELECT mq_create_topic('t')")
    send_many(cluster, "t", 10)
    cluster.execute("DROP EXTENSION mqstore CASCADE")
    cluster.stop()
    cluster.configure({"shared_preload_libraries": None})
    cluster.store.rename(cluster.dir / "removed")
    cluster.start().execute("CREATE TABLE kept AS SELECT 1 AS n")
    cluster.restart("kill")
    assert cluster.value("SELECT n FROM kept") == 1


def test_without_the_library_tables_work_and_the_store_waits(cluster):
    cluster.execute("SELECT mq_create_topic('t')")
    send_many(cluster, "t", 10)
    cluster.stop()
    cluster.configure({"shared_preload_libraries": None})
    cluster.start()
    with raises("55000", "shared_preload_libraries"):
        cluster.execute("SELECT * FROM mq.t")
    cluster.configure({"shared_preload_libraries": "mqstore"})
    cluster.restart()
    assert cluster.value("SELECT count(*) FROM mq.t") == 10
