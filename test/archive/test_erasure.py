"""The bytes of a message that has gone leave every file of the store."""

from concurrent import futures

import pytest
from archiving import alter, archive, create, send_events, wait_until_older
from harness import raises, wait_until
from segment_file import files_with

SECRET = "s3cr3t"


def send_secret(db, delay=None):
    return db.value("""SELECT mq_send('t', 'body ' || s, key => 'key ' || s, tag => 'tag ' || s, delay => %s::interval,
                                      extra_keys => ARRAY['a', 'extra ' || s], headers => jsonb_build_object('who', s))
                       FROM CAST(%s AS text) s""", [delay, SECRET])


def prepare_secret(db, ending):
    db.execute("BEGIN")
    send_secret(db)
    db.execute("PREPARE TRANSACTION 'p'")
    db.execute(f"{ending} PREPARED 'p'")


def expire(db):
    wait_until_older(db, "t", "2 ms")
    alter(db, "t", retention="1 ms")


def queued(db):
    send_secret(db)
    yield
    expire(db)


def archived(db):
    send_secret(db)
    archive(db)
    yield
    expire(db)


def delayed(db):
    send_secret(db, "50 ms")
    send_events(db, 3000, "kept", first=1000)
    wait_until(lambda: db.rows("SELECT FROM mq.t"))
    yield
    expire(db)


def prepared(db):
    prepare_secret(db, "COMMIT")
    wait_until(lambda: db.rows("SELECT FROM mq.t"))
    yield
    expire(db)


def rolled_back(db):
    prepare_secret(db, "ROLLBACK")
    yield


def dead(db):
    db.execute("SELECT mq_subscribe('t', 'g')")
    message = send_secret(db)
    db.execute("SELECT mq_nack('t', 'g', id, dead => true, reason => body) FROM mq_pull('t', 'g')")
    expire(db)
    archive(db)
    assert db.column("SELECT reason FROM mq_dead_letters('t', 'g')") == [f"body {SECRET}"]
    yield
    db.execute("SELECT mq_discard('t', 'g', %s)", [message])


def compacted(db):
    send_secret(db)
    db.execute("SELECT mq_send('t', 'another', key => 'stays')")
    archive(db)
    db.execute(f"SELECT mq_send('t', '', key => 'key {SECRET}')")
    yield
    alter(db, "t", compact_after="0")


def dropped(db):
    send_secret(db)
    archive(db)
    send_secret(db, "1 h")
    yield
    db.execute("SELECT mq_drop_topic('t')")


@pytest.fixture
def db(cluster):
    db = cluster.connect()
    create(db, queues=1)
    create(db, "kept")
    send_events(db, 100, "kept")
    return db


@pytest.mark.parametrize("story", [queued, archived, delayed, prepared, rolled_back, dead, compacted, dropped])
def test_mq_expire_leaves_no_byte_on_primary_or_standby(cluster, db, story):
    standby = cluster.standby()
    steps = story(db)
    next(steps)
    kept = db.column("SELECT m::text FROM mq.kept m")
    assert files_with(cluster.store, SECRET)
    next(steps, None)
    db.execute("SELECT mq_expire()")
    assert files_with(cluster.store, SECRET) == []
    standby.wait_for_replay(cluster)
    assert files_with(standby.store, SECRET) == []

    cluster.restart("kill")
    cluster.execute("SELECT mq_rebuild()")
    for server in (cluster, standby):
        assert files_with(server.store, SECRET) == []
        assert server.column("SELECT m::text FROM mq.kept m") == kept
        assert server.rows("SELECT * FROM mq_verify()") == []


def test_the_worker_erases_within_its_time_and_remembers_across_a_restart(cluster, db):
    send_secret(db)
    expire(db)
    wait_until(lambda: not db.rows("SELECT FROM mq.t"))
    cluster.restart()
    assert files_with(cluster.store, SECRET)
    cluster.configure({"mqstore.erase_within": "2s"})
    wait_until(lambda: not files_with(cluster.store, SECRET), "erasure", 10)


def test_a_reader_gets_an_error_and_not_a_message_that_is_half_erased(fault_cluster):
    db = fault_cluster.connect()
    create(db, queues=1)
    send_secret(db)
    with futures.ThreadPoolExecutor() as pool:
        with fault_cluster.paused("row_before"):
            reading = pool.submit(fault_cluster.rows, "TABLE mq.t")
            fault_cluster.wait_reached("row_before")
            alter(db, "t", retention="1 ms")
            db.execute("SELECT mq_expire()")
        with raises("55000", "erased"):
            reading.result()
