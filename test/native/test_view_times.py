"""The views give the right times of messages, and rarely open a queue's file for one."""

import random

TIMES = """SELECT oldest_at, newest_at, ARRAY(
               SELECT oldest_unread_at FROM mq_offsets ORDER BY consumer_group, queue) FROM mq_topics"""
SCANNED = """SELECT min(stored_at), max(stored_at), ARRAY(
                 SELECT (SELECT stored_at FROM mq.t WHERE queue = o.queue AND queue_offset = o.next_offset)
                 FROM mq_offsets o ORDER BY consumer_group, queue) FROM mq.t"""


def opens_a_queue(cluster):
    with cluster.connect() as fresh:
        times = fresh.row(TIMES)
        fresh.execute("TABLE mq_groups")
        opened = "/consumequeue/" in fresh.value("SELECT pg_read_file('/proc/self/maps')")
        assert times == fresh.row(SCANNED)
    return opened


def test_a_time_is_read_once_for_all_sessions(cluster):
    db = cluster.connect()
    db.execute("SELECT mq_create_topic('t', 2), mq_subscribe('t', 'g'), mq_subscribe('t', 'h')")
    for _ in range(6):
        db.execute("SELECT mq_send('t', 'b', queue => n) FROM generate_series(0, 1) n")
    assert not opens_a_queue(cluster)
    db.execute("SELECT mq_seek('t', 'g', queue => 0, to_offset => 2), mq_seek('t', 'h', queue => 0, to_offset => 3)")
    assert [opens_a_queue(cluster) for _ in range(2)] == [True, False]
    cluster.restart()
    assert [opens_a_queue(cluster) for _ in range(2)] == [True, False]


def test_times_stay_right_as_many_groups_and_the_ends_move(cluster):
    db = cluster.connect()
    db.execute("SELECT mq_create_topic('t', 2)")
    db.execute("SELECT mq_subscribe('t', 'g' || n, keep_unread => n = 0) FROM generate_series(0, 4) n")
    rng = random.Random(1)
    for _ in range(60):
        for _ in range(3):
            db.execute("SELECT mq_send('t', repeat('x', 30000))")
        db.execute("SELECT mq_pull('t', %s, %s)", [f"g{rng.randrange(5)}", rng.randint(1, 20)])
        assert db.row(TIMES) == db.row(SCANNED)
    cluster.configure({"mqstore.retention": "1s"})
    db.execute("SELECT pg_sleep(1.1), mq_expire()")
    assert db.value("SELECT min(min_offset) FROM mq_queues") > 0
    assert db.row(TIMES) == db.row(SCANNED)
