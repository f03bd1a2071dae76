"""Expiry gets through its work however little time a slice has."""

import time

import psycopg
import pytest
from archiving import MB, alter, archive, create, status, wait_until_older
from harness import wait_until

BYTES = "SELECT bytes FROM mq_topics WHERE topic = 't'"
SEND = "SELECT mq_send(%s, repeat('x', 10000), queue => %s) FROM generate_series(1, %s)"


def test_a_slice_takes_twice_as_much_over_max_bytes_as_has_arrived(fault_cluster):
    def go_on(paused_at, to):
        fault_cluster.arm(to, "pause")
        fault_cluster.disarm(paused_at)
        fault_cluster.wait_reached(to)

    def run_slice():
        time.sleep(0.02)  # Its time is then over before it has begun.
        go_on("expire_excess", "expire_step")
        go_on("expire_step", "expire_excess")

    arrival = 50_000
    db = fault_cluster.connect()
    create(db, queues=1)
    create(db, "other", queues=1)
    db.execute("SELECT mq_send('t', 'x') FROM generate_series(1, 3000)")
    db.execute("SELECT mq_send('other', 'x')")
    db.execute("SELECT mq_expire()")
    before = db.value(BYTES)
    assert before > 4 * arrival

    fault_cluster.arm("expire_excess", "pause")
    alter(db, "t", max_bytes="1kB")
    fault_cluster.wait_reached("expire_excess")
    db.execute("SELECT mq_send('other', repeat('x', %s))", [arrival])
    run_slice()
    run_slice()
    taken = before - db.value(BYTES)
    fault_cluster.disarm("expire_excess")
    assert 2 * arrival < taken < 3 * arrival


def test_queues_that_a_group_holds_up_leave_time_for_the_last(fault_cluster):
    db = fault_cluster.connect()
    create(db, queues=8)
    db.execute("SELECT mq_subscribe('t', 'g'), mq_send('t', 'read', queue => 7)")
    assert db.column("SELECT body FROM mq_pull('t', 'g')") == ["read"]
    db.execute("SELECT mq_send('t', 'unread', queue => n) FROM generate_series(0, 6) n")
    wait_until_older(db, "t", "2 ms")
    fault_cluster.arm("no_time", "skip")
    alter(db, "t", retention="1 ms", max_retention="forever")
    db.execute("SET statement_timeout = '20 s'")
    db.execute("SELECT mq_expire()")
    assert db.column("SELECT body FROM mq.t") == ["unread"] * 7


@pytest.mark.parametrize("topic, queue", [("t", 1), ("later", 0)])
def test_a_file_that_expiry_is_halfway_through_is_not_archived(fault_cluster, topic, queue):
    db = fault_cluster.connect()
    create(db, queues=2)
    create(db, "later", queues=1)
    db.execute(SEND, ["t", 0, 80])
    db.execute(SEND, [topic, queue, 40])
    with fault_cluster.paused("expire_step"):
        fault_cluster.configure({"mqstore.retention": "1s"})
        fault_cluster.wait_reached("expire_step")
        time.sleep(1.1)  # Cleaning is then due when the slice ends, with three quarters of the file gone.
    wait_until(lambda: status(db, "log_start") == MB, "the file to go")
    assert not (fault_cluster.store / "archive").exists()


def test_aged_files_go_while_a_topic_never_gets_down_to_max_bytes(fault_cluster):
    db = fault_cluster.connect()
    create(db, queues=1)
    create(db, "capped", queues=1)
    db.execute(SEND, ["capped", 0, 2])
    fault_cluster.arm("expire_excess", "skip")
    alter(db, "capped", max_bytes="1kB", retention="forever")
    db.execute(SEND, ["t", 0, 220])
    fault_cluster.configure({"mqstore.retention": "1s"})
    wait_until(lambda: status(db, "log_start") == 2 * MB, "the files to go")
    assert db.value("SELECT count(*) FROM mq.capped") == 2


def test_dead_files_go_while_the_expiry_of_other_topics_keeps_failing(cluster):
    db = cluster.connect()
    for topic in ("failing", "failing_too"):
        create(db, topic, queues=1)
        db.execute("SELECT mq_send(%s, 'old') FROM generate_series(1, 2)", [topic])
    archive(db)
    create(db, queues=1)
    db.execute(SEND, ["t", 0, 330])
    end = status(db, "log_end") // MB * MB
    time.sleep(1.1)  # The files are then aged from the first run on.
    cluster.stop()
    for path in cluster.store.glob("archive/failing*/*.seg"):
        path.chmod(0)
    cluster.configure({"mqstore.retention": "1s"})
    db = cluster.start().connect()
    db.execute("SELECT mq_drop_topic('t')")

    def are_gone():
        # Each call begins the run again, so that none reaches its end.
        with pytest.raises(psycopg.errors.InsufficientPrivilege):
            db.execute("SELECT mq_expire()")
        time.sleep(0.9)
        return status(db, "log_start") >= end

    wait_until(are_gone, "the files to go")
