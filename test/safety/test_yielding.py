"""The worker's long jobs let sends, reads and timers through."""

import concurrent.futures
import contextlib
import shutil

import pytest

from harness import raises, wait_until
from mishaps import files, send_many, status

SCATTER = "SELECT mq_send('wide', 'x', queue => n) FROM generate_series(0, 199) n"


@pytest.fixture
def cluster(fault_cluster):
    fault_cluster.execute("SELECT mq_create_topic('other', 1), mq_create_topic('wide', 200)")
    fault_cluster.execute("SELECT mq_send('other', 'first'), mq_flush()")
    return fault_cluster


@pytest.fixture
def background(cluster):
    """Runs a statement on a connection of its own, and gives its future."""
    with concurrent.futures.ThreadPoolExecutor() as pool:
        yield lambda statement: pool.submit(cluster.execute, statement)


@contextlib.contextmanager
def stopped_between(cluster, begin, end, provoke):
    """Sends while the worker stands at one point, and runs the block while it stands at a later one."""
    with cluster.paused(end):
        with cluster.paused(begin):
            job = provoke()
            cluster.wait_reached(begin)
            cluster.execute("SELECT mq_send('other', 'now'), mq_send('other', 'due', delay => '30 ms')")
            cluster.execute("SELECT pg_sleep(0.03)")
        cluster.wait_reached(end)
        yield
    job.result(60)


def assert_served(cluster):
    with cluster.connect() as db:
        db.execute("SET statement_timeout = '10 s'")
        assert db.column("SELECT body FROM mq.other WHERE body <> 'first'") == ["now", "due"]


def commitlog_bytes(cluster):
    return sum(path.stat().st_size for path in files(cluster, "commitlog"))


def wait_for_waiting(cluster, text="mq_send"):
    """The process id of a statement that waits for the worker, rather than for a lock."""
    query = "SELECT pid FROM pg_stat_activity WHERE strpos(query, %s) > 0 AND wait_event_type = 'Extension'"
    return wait_until(lambda: cluster.column(query, [text]), f"{text} to wait")[0]


def test_a_mark_serves_between_its_syncs(cluster, background):
    cluster.execute(SCATTER)
    with stopped_between(cluster, "mark_after_wal", "mark_after_sync", lambda: background("CHECKPOINT")):
        assert_served(cluster)


def test_deleting_a_topics_files_serves_between_them(cluster, background):
    cluster.execute(SCATTER)
    with stopped_between(cluster, "delete_before", "delete_after", lambda: background("SELECT mq_drop_topic('wide')")):
        assert_served(cluster)


def test_expiry_serves_between_queues(cluster, background):
    def expire():
        cluster.configure({"mqstore.retention": "1s"})
        return background("SELECT pg_sleep(1), mq_expire()")

    send_many(cluster, "wide", 110)
    with stopped_between(cluster, "expire_step", "expire_before_mark", expire):
        assert_served(cluster)


def test_a_backend_waits_for_the_files_of_many_new_queues_outside_the_ring(cluster, background):
    if shutil.disk_usage(cluster.store).free < 2 << 30:
        pytest.skip("on a nearly full disk, every entry is allocated first")
    with cluster.paused("apply_before"):
        cluster.execute("SELECT mq_send('other', 'holds the worker')")
        cluster.wait_reached("apply_before")
        start = status(cluster, "log_end")
        send = background(SCATTER)
        wait_for_waiting(cluster)
        assert not send.done()
    send.result(60)
    assert cluster.value("SELECT count(DISTINCT queue) FROM mq.wide WHERE log_offset >= %s", [start]) == 200


def test_a_mark_still_makes_room_after_an_error_in_making_room(cluster, background):
    for fails in (True, False):
        with cluster.paused("mark_after_sync"):
            with cluster.paused("mark_after_wal"):
                checkpoint = background("CHECKPOINT")
                cluster.wait_reached("mark_after_wal")
                send = background("SELECT mq_send('other', repeat('x', 900000)) FROM generate_series(1, 3)")
                wait_for_waiting(cluster)
                allocated = commitlog_bytes(cluster)
                if fails:
                    cluster.arm("file_extend", "error")
                cluster.execute("SELECT pg_sleep(0.03)")
            cluster.wait_reached("mark_after_sync")
            assert not cluster.is_armed("file_extend")
            assert fails or commitlog_bytes(cluster) > allocated
        checkpoint.result(60)
        send.result(60)


def test_a_send_that_waits_for_a_mark_holds_no_lock_and_can_be_cancelled(cluster, background):
    with cluster.paused("mark_ring_paused"), cluster.connect() as db:
        checkpoint = background("CHECKPOINT")
        cluster.wait_reached("mark_ring_paused")
        send = background("SELECT mq_send('other', 'waited')")
        wait_for_waiting(cluster)
        cancelled = background("SELECT mq_send('other', 'cancelled')")
        db.execute("SELECT pg_cancel_backend(%s)", [wait_for_waiting(cluster, "cancelled")])
        with raises("57014"):
            cancelled.result(60)
        assert not send.done()
    checkpoint.result(60)
    send.result(60)
    assert cluster.column("SELECT body FROM mq.other") == ["first", "waited"]


def test_mq_expire_during_a_rebuild_waits_and_then_expires(cluster, background):
    send_many(cluster, "wide", 110)
    cluster.execute("SELECT pg_sleep(1.1)")
    with cluster.paused("rebuild_slice"):
        rebuild = background("SELECT mq_rebuild()")
        cluster.wait_reached("rebuild_slice")
        cluster.configure({"mqstore.retention": "1s"})
        expire = background("SELECT mq_expire()")
        wait_for_waiting(cluster, "mq_expire")
    expire.result(60)
    assert status(cluster, "log_start") > 0
    rebuild.result(60)


def test_the_index_does_not_catch_up_in_the_middle_of_a_rebuilds_roll(cluster, background):
    send_many(cluster, "other", 120, size=10)
    cluster.execute("SELECT mq_flush()")
    with cluster.paused("rebuild_slice"):
        rebuild = background("SELECT mq_rebuild()")
        cluster.wait_reached("rebuild_slice")
        cluster.arm("file_create", "pause")
    cluster.wait_reached("file_create")
    cluster.execute("SELECT pg_sleep(0.03)")
    cluster.disarm("file_create")
    rebuild.result(60)
    assert cluster.value("SELECT count(*) FROM generate_series(1, 120) n, mq_find_key('other', n)") == 120
    assert cluster.rows("SELECT * FROM mq_verify()") == []
    assert len(files(cluster, "index")) == 3
