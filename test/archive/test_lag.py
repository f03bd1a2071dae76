"""A group's lag is exact where its queue has gaps."""

import random


def lag(db):
    return db.value("SELECT lag FROM mq_groups")


def test_lag_in_a_compacted_queue(cluster):
    db = cluster.connect()
    db.execute("SELECT mq_create_topic('t', 1), mq_alter_topic('t', 'compact_after', '1 ms')")
    db.execute("SELECT count(mq_send('t', 'b', n * (n % 20 = 0)::int)) FROM generate_series(1, 200000) n")
    db.execute("SELECT pg_sleep(0.01), mq_expire(), mq_subscribe('t', 'g')")
    assert lag(db) == 10001
    with cluster.connect() as fresh:
        assert lag(fresh) == 10001
        assert "/commitlog/" not in fresh.value("SELECT pg_read_file('/proc/self/maps')")
    for pulled, left in ((1000, 9001), (4000, 5001)):
        assert db.value("SELECT count(*) FROM mq_pull('t', 'g', %s)", [pulled]) == pulled
        assert lag(db) == left
    cluster.restart()
    assert lag(cluster) == 5001


def test_lag_follows_removals_among_what_was_passed_out_of_turn(make_cluster):
    cluster = make_cluster(tiny=False)
    db, rng = cluster.connect(), random.Random(1)
    db.execute("SELECT mq_create_topic('t', 2), mq_subscribe('t', 'g')")
    db.execute("SELECT count(mq_send('t', n::text)) FROM generate_series(1, 80000) n")
    standby = cluster.standby()
    unread = set(range(1, 80001))
    for _ in range(6):
        # The rollback leaves a stretch unread, before one that is passed.
        with cluster.connect() as other, other.transaction(force_rollback=True):
            other.execute("SELECT count(*) FROM mq_pull('t', 'g', 1500, lease => '1 h')")
            unread -= set(db.column("SELECT body::int FROM mq_pull('t', 'g', 3000, lease => '1 h')"))
        assert lag(db) == len(unread)
        with db.transaction():
            unread -= set(db.column("DELETE FROM mq.t WHERE body::int %% 23 = %s RETURNING body::int",
                                    [rng.randrange(23)]))
            assert lag(db) == len(unread)
        assert lag(db) == len(unread)
        db.execute("SELECT mq_expire()")
        standby.wait_for_replay(cluster)
        assert lag(db) == lag(standby) == len(unread)
