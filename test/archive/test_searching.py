"""A search by position or time is right though the archive changes between its steps."""

import contextlib
from concurrent import futures

from archiving import archive, create, segments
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
