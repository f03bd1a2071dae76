"""A message exists if and only if its transaction commits, and comes back as it was sent."""

import datetime
import uuid

import pytest
from core_helpers import bodies, crc32c, create_topic, in_background, numbers, pull, send_numbers
from harness import raises, wait_until


def test_untyped_parameters_mean_text(db):
    create_topic(db)
    db.pgconn.exec_params(b"SELECT mq_send($1, $2)", [b"t", b"plain"])
    db.pgconn.exec_params(b"SELECT mq_send($1, $2, key => $3, tag => $4)", [b"t", b'{"a": 1}', b"k", b"x"])
    assert db.rows("SELECT body, body_bytes, key, tag FROM mq.t") == [
        ("plain", None, None, None), ('{"a": 1}', None, "k", "x")]
    with raises("22004", "body"):
        db.execute("SELECT mq_send(%s, %s)", ["t", None])


def test_id_is_a_version_7_uuid_of_the_sending_time(db):
    create_topic(db)
    before = db.value("SELECT clock_timestamp()")
    sent = db.column("SELECT mq_send('t', 'x') FROM generate_series(1, 1000)")
    after = db.value("SELECT clock_timestamp()")
    assert db.column("SELECT id FROM mq.t") == sent
    assert len(set(sent)) == 1000
    for message_id in sent:
        assert (message_id.version, message_id.variant) == (7, uuid.RFC_4122)
        stamped = datetime.datetime.fromtimestamp((message_id.int >> 80) / 1000, datetime.timezone.utc)
        assert before - datetime.timedelta(milliseconds=1) <= stamped <= after


def test_ids_differ_between_sessions(connect):
    create_topic(connect())
    sessions = [connect() for _ in range(8)]
    random_parts = {session.value("SELECT mq_send('t', 'x')").int & (2**62 - 1) for session in sessions}
    assert len(random_parts) == 8


def test_the_hash_that_picks_a_queue_never_changes(db):
    def queue_of(key, queues):
        h = crc32c(key.encode())
        for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
            h = (h ^ h >> shift) * factor & 0xFFFFFFFF
        return (h ^ h >> 16) % queues

    keys = [*numbers(1, 200), "订单", "x" * 1024]
    create_topic(db, queues=7)
    db.execute("SELECT mq_send('t', '', key => k) FROM unnest(%s::text[]) k", [keys])
    assert dict(db.rows("SELECT key, queue FROM mq.t")) == {key: queue_of(key, 7) for key in keys}


def test_sends_without_a_key_spread_over_the_queues(db, connect):
    create_topic(db, queues=4)
    send_numbers(db, 1, 400)
    assert db.value("SELECT count(DISTINCT queue) FROM mq.t") == 4
    # As behind a pooler, or from a script that connects for each message.
    for _ in range(20):
        with connect() as session:
            session.execute("SELECT mq_send('t', 'alone')")
    assert db.value("SELECT count(DISTINCT queue) FROM mq.t WHERE body = 'alone'") > 1


def test_a_spilled_transaction_honours_savepoints(db):
    def send(first, last):
        db.execute("SELECT count(mq_send('t', n || repeat(' ', 10000), key => n)) "
                   "FROM generate_series(%s::int, %s) n", [first, last])

    create_topic(db)
    db.execute("SET work_mem = '64kB'; BEGIN")
    send(1, 2)
    db.execute("SAVEPOINT in_memory")
    send(100_001, 104_000)
    assert db.value("SELECT count(*) FROM pg_ls_tmpdir()") > 0, "the buffer should have spilled"
    db.execute("ROLLBACK TO in_memory")
    send(3, 3000)
    db.execute("SAVEPOINT in_file")
    send(200_001, 203_000)
    db.execute("SAVEPOINT nested")
    send(300_001, 300_010)
    db.execute("RELEASE nested; ROLLBACK TO in_file")
    send(3001, 3010)
    db.execute("SAVEPOINT kept")
    send(3011, 5000)
    db.execute("RELEASE kept; SAVEPOINT last")
    send(400_001, 400_001)
    db.execute("ROLLBACK TO last; COMMIT")

    assert db.column("SELECT key FROM mq.t WHERE body = key || repeat(' ', 10000)") == numbers(1, 5000)
    assert db.column("SELECT queue_offset FROM mq.t") == list(range(5000))
    assert db.value("SELECT count(*) FROM pg_ls_tmpdir()") == 0


def test_a_spilled_transaction_that_fails_leaves_nothing(db):
    create_topic(db)
    with raises("22012"):
        db.execute("SELECT mq_send('t', repeat('x', 10000 + 0 / (4000 - n))) FROM generate_series(1, 4000) n")
    assert db.value("SELECT count(*) FROM pg_ls_tmpdir()") == 0
    send_numbers(db, 1, 1)
    assert pull(db) == ["1"]


def test_one_transaction_fills_many_files(cluster):
    db = cluster.connect()
    create_topic(db, queues=3)
    db.execute("SELECT count(mq_send('t', rpad(n::text, 100000, md5(n::text)), key => n)) "
               "FROM generate_series(1, 600) n")
    intact = "SELECT key FROM mq_messages('t') WHERE body = rpad(key, 100000, md5(key))"
    assert db.column(intact) == numbers(1, 600)
    cluster.restart("kill")
    assert cluster.column(intact) == numbers(1, 600)


@pytest.mark.parametrize("megabytes", [4, 16])
def test_the_largest_message(make_cluster, megabytes):
    cluster = make_cluster({"mqstore.max_message_size": "16MB"} if megabytes == 16 else {}, tiny=False)
    db = cluster.connect()
    create_topic(db)
    size = megabytes * 2**20
    with raises("54000"):
        db.execute("SELECT mq_send('t', repeat('x', %s))", [size + 1])
    db.execute("SELECT mq_send('t', repeat(n::text, %s)) FROM generate_series(1, 3) n", [size - 1024])
    assert bodies(db) == [digit * (size - 1024) for digit in "123"]


def test_the_most_queues(db):
    create_topic(db, queues=1024)
    send_numbers(db, 0, 2047, ", queue => n % 1024")
    assert bodies(db) == numbers(0, 2047)
    assert sorted(pull(db, 5000), key=int) == numbers(0, 2047)


@pytest.mark.parametrize("make_way", ["ALTER TABLE mq.t RENAME TO old", "DROP FOREIGN TABLE mq.t"])
def test_a_send_that_waited_for_ddl_goes_to_the_topic_that_now_has_the_name(db, connect, make_way):
    create_topic(db)
    sender = connect()
    for n in range(3):
        send_numbers(sender, n, n)
    with db.transaction():
        db.execute(f"{make_way}; SELECT mq_create_topic('t')")
        sending = in_background(send_numbers, sender, 3, 3)
        wait_until(lambda: db.value("SELECT pg_blocking_pids(%s)", [sender.info.backend_pid]), "the sender to wait")
    sending.result()
    assert bodies(db) == ["3"]
    assert sender.value("SELECT count(*) FROM pg_locks WHERE pid = pg_backend_pid() AND mode = 'RowExclusiveLock'") == 0
