"""A crash, or an error, at each named step of the store's work."""

import concurrent.futures
import contextlib
import re

import pytest

from harness import CHECKOUT, raises, wait_until
from mishaps import (ARCHIVE_POINTS, ARCHIVE_REDO_POINT, EXPIRY_POINTS, PROVOCATION, REDO_POINTS, SURVIVABLE_POINTS,
                     crash_in_recovery, files, fire, send_many, status, terminate_worker, wait_for_new_worker)
from mixed_load import MixedLoad


def test_every_point_in_the_source_is_tested():
    source = "".join(path.read_text() for path in CHECKOUT.glob("src/**/*.c"))
    tests = "".join(path.read_text() for path in CHECKOUT.glob("test/**/*.py"))
    points = set(re.findall(r'MQ_FAULT\("(\w+)"\)', source))
    assert points >= {*PROVOCATION, *REDO_POINTS, *ARCHIVE_POINTS, ARCHIVE_REDO_POINT}
    assert [point for point in points if f'"{point}"' not in tests] == []


def provoke(load, point, action):
    load.wait_for_progress(5)
    with load.expiring() if point in EXPIRY_POINTS else contextlib.nullcontext():
        if point in EXPIRY_POINTS:
            send_many(load.cluster, "filler", 110)
        fire(load.cluster, point, action)
    load.wait_for_progress(5)


@pytest.fixture
def cluster(fault_cluster):
    fault_cluster.execute("SELECT mq_create_topic('filler')")
    return fault_cluster


@pytest.mark.parametrize("point", PROVOCATION)
def test_a_crash_at(load, point):
    with load:
        provoke(load, point, "crash")
    load.check()


@pytest.mark.parametrize("point", [*REDO_POINTS, "apply_after_write", "checkpoint_before_rename",
                                   "identity_both", "identity_before_last"])
def test_a_crash_during_recovery_at(cluster, load, point):
    with load:
        load.wait_for_progress()
        cluster.execute("CHECKPOINT")
        load.wait_for_progress()
        cluster.kill()
    crash_in_recovery(cluster, point)
    load.check()


def test_errors_leave_the_server_running(cluster):
    with MixedLoad(cluster, tolerate=["XX000"]).create() as load:
        for point in SURVIVABLE_POINTS:
            provoke(load, point, "error")
    load.check()
    assert "reinitializing" not in cluster.log()


def test_an_index_file_that_could_not_be_begun_leaves_no_trace(cluster):
    """As on a full disk, the roll fails until retention has taken the message that called for it."""
    def expired():
        cluster.arm("index_roll", "error")
        return status(cluster, "log_start") > 0

    cluster.configure({"mqstore.retention": "1s"})
    cluster.arm("index_roll", "error")
    send_many(cluster, "filler", 1)
    wait_until(lambda: not cluster.is_armed("index_roll"))
    cluster.arm("index_roll", "error")
    send_many(cluster, "filler", 150)
    wait_until(expired, "expiry")
    cluster.configure({"mqstore.retention": None})
    cluster.execute("SELECT mq_expire(); SELECT mq_send('filler', 'x', key => 'unindexed')")
    cluster.disarm("index_roll")
    cluster.execute("SELECT mq_send('filler', 'x') FROM generate_series(1, 1000)")
    wait_until(lambda: len(files(cluster, "index")) >= 10, "the index to go on")
    assert cluster.column("SELECT key FROM mq_find_key('filler', 'unindexed')") == ["unindexed"]
    assert cluster.rows("SELECT * FROM mq_verify()") == []


def test_a_failed_write_just_before_the_worker_exits_does_not_stop_the_next_worker(cluster):
    with cluster.paused("apply_before"):
        send_many(cluster, "filler", 1)
        cluster.wait_reached("apply_before")
        cluster.arm("apply_after_write", "error")
        pid = terminate_worker(cluster)
    wait_for_new_worker(cluster, pid)
    cluster.execute("SELECT mq_send('filler', 'x', delay => '50 ms')")
    wait_until(lambda: cluster.value("SELECT count(*) FROM mq.filler") == 2, "the delay to fire")


def test_a_delay_whose_firing_fails_as_its_file_expires_comes_once(cluster):
    cluster.execute("SELECT mq_create_topic('t', 1), mq_subscribe('t', 'g'), mq_subscribe('filler', 'g')")
    cluster.configure({"mqstore.retention": "1s"})
    with cluster.connect() as db, cluster.paused("fire_before"):
        db.execute("SELECT mq_send('t', 'once', delay => '2 s')")
        send_many(cluster, "filler", 110)
        # Only this pull holds the file back, and it commits in the round in which the delay fires.
        with db.transaction():
            db.execute("SELECT mq_pull('filler', 'g', 110)")
            cluster.wait_reached("fire_before")
        cluster.arm("apply_before", "error")
    wait_until(lambda: status(cluster, "log_start") > 0 and not cluster.rows("SELECT FROM mq_pending('t')"))
    assert cluster.column("SELECT body FROM mq.t") == ["once"]


def test_mq_expire_spares_a_topic_that_is_being_committed(cluster):
    """The sweep for orphans must not trust a view of the catalog that is older than the commit."""
    with cluster.connect() as sweeper, cluster.connect() as gate, concurrent.futures.ThreadPoolExecutor() as pool:
        sweeper.execute("SELECT mq_expire()")
        gate.execute("SELECT pg_advisory_lock(1)")
        sweep = pool.submit(sweeper.execute, "SELECT to_regclass('unknown'), pg_advisory_lock(1), mq_expire()")
        wait_until(lambda: gate.rows("SELECT FROM pg_locks WHERE NOT granted"))
        with cluster.paused("commit_after"):
            create = pool.submit(cluster.execute, "SELECT mq_create_topic('new'), mq_send('new', 'x')")
            cluster.wait_reached("commit_after")
            gate.execute("SELECT pg_advisory_unlock(1)")
            sweep.result(60)
        create.result(60)
    assert cluster.column("SELECT body FROM mq.new") == ["x"]


def test_failed_marks_that_no_checkpoint_waits_for_leave_the_server_up(fault_cluster):
    fault_cluster.execute("SELECT mq_create_topic('t'), mq_send('t', 'kept')")
    for _ in range(15):
        fault_cluster.arm("mark_before", "error")
        with raises("XX000", "mark_before"):
            fault_cluster.execute("SELECT mq_flush()")
    fault_cluster.execute("CHECKPOINT")
    assert fault_cluster.column("SELECT body FROM mq.t") == ["kept"]
