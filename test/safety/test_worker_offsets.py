"""A delayed or prepared message is read only once a synchronous standby has its offset."""

import concurrent.futures

import pytest

from harness import wait_until
from mishaps import terminate_worker, wait_for_new_worker

PLACES = "SELECT queue_offset, id FROM mq_messages('t', 0, from_offset => %s)"


def is_synchronous(cluster):
    return cluster.column("SELECT sync_state FROM pg_stat_replication") == ["sync"]


def make_synchronous(cluster):
    cluster.execute("SELECT mq_create_topic('t', 1), mq_subscribe('t', 'g'), mq_create_topic('other', 1)")
    standby = cluster.standby()
    cluster.configure({"synchronous_standby_names": "standby"})
    wait_until(lambda: is_synchronous(cluster), "a synchronous standby")
    return standby


@pytest.fixture
def standby(cluster):
    return make_synchronous(cluster)


def given_out(cluster):
    return cluster.value("SELECT next_offset FROM mq_queues WHERE topic = 't'")


def delay_and_cut_the_link(cluster, standby, count=1):
    """Returns once the worker has given the first of them an offset."""
    with cluster.connect() as db, db.transaction():
        db.execute("SELECT mq_send('t', rpad('late', 1000), key => 'k', deliver_at => now() + '1.5 s') "
                   "FROM generate_series(1, %s::int)", [count])
    before = given_out(cluster)
    standby.stop("immediate")
    wait_until(lambda: given_out(cluster) > before, "the delay")


def test_an_offset_that_was_read_survives_the_failover(cluster, standby):
    cluster.execute("SELECT mq_send('t', 'early', delay => '1 ms') FROM generate_series(1, 10)")
    wait_until(lambda: len(cluster.rows(PLACES, [0])) == 10, "the early ones")
    delay_and_cut_the_link(cluster, standby, 5000)
    cluster.execute("SELECT mq_flush()")
    seen = cluster.rows(PLACES, [0])
    assert len(seen) == 10 and cluster.rows("SELECT * FROM mq_find_key('t', 'k')") == []

    cluster.kill()
    standby.start().promote()
    new = standby.value("SELECT mq_send('t', 'new')")
    wait_until(lambda: standby.value("SELECT count(*) FROM mq.t") == 5011, "every message")
    later = standby.rows(PLACES, [seen[-1].queue_offset + 1])
    assert seen + later == standby.rows(PLACES, [0]) and new in [row.id for row in later]


def test_a_prepared_send_whose_commit_alone_reached_the_standby(fault_cluster):
    cluster, standby = fault_cluster, make_synchronous(fault_cluster)
    cluster.execute("BEGIN; SELECT mq_send('t', 'prepared'); PREPARE TRANSACTION 'p'")
    with cluster.paused("fire_before"):
        cluster.execute("COMMIT PREPARED 'p'")
        cluster.wait_reached("fire_before")
        standby.stop("immediate")
    wait_until(lambda: given_out(cluster) == 1, "the worker")
    assert cluster.rows("SELECT * FROM mq.t") == []
    standby.start()
    wait_until(lambda: cluster.column("SELECT body FROM mq.t") == ["prepared"], "the message")


def test_the_worker_goes_on_without_the_standby_and_catches_up_with_it(cluster, standby):
    delay_and_cut_the_link(cluster, standby, 6000)
    with cluster.connect() as db:
        db.execute("SET synchronous_commit = local")
        db.execute("SELECT mq_send('other', 'goes on')")
        assert db.column("SELECT body FROM mq.other") == ["goes on"]
        db.execute("CHECKPOINT")
        wait_for_new_worker(cluster, terminate_worker(cluster))
        db.execute("SELECT mq_expire()")
        assert db.rows("SELECT * FROM mq_pull('t', 'g')") == []
        assert db.value("SELECT delayed FROM mq_topics WHERE topic = 't'") > 0

    with concurrent.futures.ThreadPoolExecutor() as pool:
        waiting = pool.submit(cluster.value, "SELECT mq_wait('t', 'g', '50 s')")
        standby.start()
        assert waiting.result(30)
    wait_until(lambda: cluster.value("SELECT count(*) FROM mq.t") == 6000, "every message")


@pytest.mark.parametrize("setting", [{"synchronous_standby_names": None}, {"synchronous_commit": "local"}])
def test_giving_up_on_the_standby_shows_them(cluster, standby, setting):
    delay_and_cut_the_link(cluster, standby)
    assert cluster.rows("SELECT * FROM mq.t") == []
    cluster.configure(setting)
    wait_until(lambda: cluster.rows("SELECT * FROM mq.t"), "the message")


@pytest.mark.parametrize("level", ["on", "remote_write", "remote_apply"])
def test_a_session_reads_what_it_has_committed(cluster, standby, level):
    cluster.configure({"synchronous_commit": level})
    with cluster.connect() as db:
        for n in range(20):
            db.execute(f"BEGIN; SELECT mq_send('t', 'prepared', key => {n}); PREPARE TRANSACTION 'p'")
            db.execute("COMMIT PREPARED 'p'")
            assert db.column("SELECT body FROM mq_find_key('t', %s::int)", [n]) == ["prepared"]
            db.execute("SELECT mq_send('t', 'delayed', delay => '1 ms')")
            sent = db.value("SELECT mq_send('t', 'plain')")
            assert sent in db.column("SELECT id FROM mq.t")
