"""A search, scan or count is right though the worker archives or expires between its steps."""

import contextlib
from concurrent import futures

import pytest

from archiving import alter, archive, create, segments
from harness import wait_until


def test_a_tombstone_is_archived_while_its_position_is_read(make_cluster):
    """The archive does not know where a tombstone was."""
    cluster = make_cluster(faults=True)
    create(cluster, queues=1)
    cluster.execute("SELECT mq_send('t', 'm') FROM generate_series(1, 100)")
    position = cluster.value("SELECT log_offset FROM mq.t WHERE queue_offset = 10")
    cluster.execute("DELETE FROM mq.t WHERE queue_offset = 63")
    cluster.execute("SELECT mq_flush()")
    with futures.ThreadPoolExecutor() as pool:
        with contextlib.ExitStack() as probing:
            with cluster.paused("position_bisect", only_sessions=True):
                search = pool.submit(cluster.connect().column,
                                     "SELECT queue_offset FROM mq.t WHERE log_offset >= (SELECT %s)", [position])
                cluster.wait_reached("position_bisect")
                probing.enter_context(cluster.paused("position_probe", only_sessions=True))
            cluster.wait_reached("position_probe")
            archive(cluster)
        assert search.result() == [n for n in range(10, 100) if n != 63]


def test_a_segment_is_rewritten_while_a_time_is_sought_in_it(make_cluster):
    cluster = make_cluster(faults=True)
    create(cluster, queues=1)
    for _ in range(20):
        cluster.execute("SELECT mq_send('t', 'm')")
    archive(cluster)
    time = cluster.value("SELECT stored_at FROM mq.t WHERE queue_offset = 15")
    cluster.execute("DELETE FROM mq.t WHERE queue_offset = 0")
    cluster.execute("SELECT mq_subscribe('t', 'g')")
    (old,) = segments(cluster)
    with futures.ThreadPoolExecutor() as pool:
        with cluster.paused("time_in_block", only_sessions=True):
            seek = pool.submit(cluster.connect().execute, "SELECT mq_seek('t', 'g', since => %s)", [time])
            cluster.wait_reached("time_in_block")
            wait_until(lambda: cluster.execute("SELECT mq_expire()") or old not in segments(cluster), "the rewrite")
        seek.result()
    assert cluster.column("SELECT queue_offset FROM mq_pull('t', 'g')") == list(range(15, 20))


def test_a_scan_shows_no_deleted_message_from_an_entry_that_was_just_archived(make_cluster):
    """The verdict makes the tombstone in the segment, and the old entry stays as it was."""
    cluster = make_cluster(faults=True)
    create(cluster, queues=1)
    cluster.execute("SELECT mq_send('t', 'm') FROM generate_series(1, 50)")
    # This keeps the first commitlog file.
    cluster.execute("SELECT mq_create_topic('other', 1)")
    cluster.connect().execute("BEGIN; SELECT mq_send('other', 'm'); PREPARE TRANSACTION 'p'")
    cluster.execute("SELECT mq_create_topic('filler', 1)")
    cluster.execute("SELECT mq_send('filler', repeat('x', 100000)) FROM generate_series(1, 11)")
    # These stay in the commitlog, and so the consumequeue file stays.
    cluster.execute("SELECT mq_send('t', repeat('y', 100000)) FROM generate_series(1, 6)")
    reader, remover = cluster.connect(), cluster.connect()
    with futures.ThreadPoolExecutor() as pool:
        with contextlib.ExitStack() as reading, contextlib.ExitStack() as working:
            with cluster.paused("archive_before_publish"):
                cluster.execute("SELECT mq_drop_topic('filler')")
                archiving = pool.submit(cluster.connect().execute, "SELECT mq_expire()")
                cluster.wait_reached("archive_before_publish")
                remover.execute("DELETE FROM mq.t WHERE queue_offset = 40")    # where a scan takes more entries
                reader.execute("BEGIN")
                reader.execute("DECLARE c CURSOR FOR SELECT queue_offset FROM mq.t")
                first = reader.column("FETCH 10 FROM c")
                reading.enter_context(cluster.paused("lookahead_refill", only_sessions=True))
                rest = pool.submit(reader.column, "FETCH ALL FROM c")
                cluster.wait_reached("lookahead_refill")
                working.enter_context(cluster.paused("verdict_after"))    # before the record is erased
            cluster.wait_reached("verdict_after")
            reading.close()
            offsets = first + rest.result()
        archiving.result()
    assert offsets == [n for n in range(56) if n != 40]


def test_lag_counts_no_tombstones_that_expire_meanwhile(make_cluster):
    cluster = make_cluster(faults=True)
    create(cluster, queues=1)
    cluster.execute("SELECT mq_subscribe('t', 'g')")
    cluster.execute("SELECT mq_send('t', 'm') FROM generate_series(1, 100)")
    cluster.execute("DELETE FROM mq.t WHERE queue_offset < 90")
    cluster.execute("SELECT mq_expire()")
    assert cluster.value("SELECT lag FROM mq_offsets") == 10
    with futures.ThreadPoolExecutor() as pool:
        with cluster.paused("count_between", only_sessions=True):
            lag = pool.submit(cluster.connect().value, "SELECT lag FROM mq_offsets")
            cluster.wait_reached("count_between")
            alter(cluster, "t", retention="1 ms", max_retention="1 ms")
            wait_until(lambda: cluster.execute("SELECT mq_expire()") or cluster.value("SELECT count(*) FROM mq.t") == 0,
                       "expiry")
        assert lag.result() == 0


@pytest.mark.parametrize("call", ["mq_cancel('t', mq_id('k'))", "mq_send_once('t', 'k', 'second') IS NULL",
                                  "mq_erase('t', 'key') = 1"])
def test_a_rescheduled_message_is_found_though_its_old_record_is_erased_meanwhile(make_cluster, call):
    cluster = make_cluster(faults=True)
    create(cluster, queues=1)
    cluster.execute("SELECT mq_send_once('t', 'k', 'first', key => 'key', delay => '1 h')")
    mover = cluster.connect()
    mover.execute("BEGIN")
    assert mover.value("SELECT mq_reschedule('t', mq_id('k'), '2 h')")
    with futures.ThreadPoolExecutor() as pool:
        with cluster.paused("search_waiting", only_sessions=True):
            is_found = pool.submit(cluster.connect().value, f"SELECT {call}")
            cluster.wait_reached("search_waiting")
            mover.execute("COMMIT")
            cluster.execute("SELECT mq_expire()")
        assert is_found.result()


@pytest.mark.parametrize("is_due", [False, True])
def test_a_standby_traces_a_delayed_message_that_has_half_moved(make_cluster, is_due):
    """To its queue, or else to a later file."""
    cluster = make_cluster(faults=True)
    cluster.execute("SELECT mq_create_topic('t', 1), mq_subscribe('t', 'g')")
    standby = cluster.standby()
    reader = standby.connect()
    waiting = f"SELECT wait_event_type = 'Extension' FROM pg_stat_activity WHERE pid = {reader.info.backend_pid}"
    with futures.ThreadPoolExecutor() as pool:
        with standby.paused("apply_retired"):
            cluster.execute("SELECT mq_send('t', 'm', 'k', delay => %s::interval)", ["1 s" if is_due else "1 h"])
            if not is_due:
                archive(cluster)
            standby.wait_reached("apply_retired")
            trace = pool.submit(reader.rows, "SELECT FROM mq_trace('t', 'k')")
            wait_until(lambda: trace.done() or standby.value(waiting), "the trace to wait")
        assert len(trace.result()) == 1
