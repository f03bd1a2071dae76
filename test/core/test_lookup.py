"""Lookups by key, offset and time, across file boundaries and hash collisions."""

import pytest
from core_helpers import COLLIDING_KEYS, crc32c, create_topic, numbers, send_numbers
from harness import raises


def find(db, key, options=""):
    return db.column(f"SELECT body FROM mq_find_key('t', %s::text {options})", [key])


def test_keys_with_one_hash_are_told_apart(cluster):
    rare, common = COLLIDING_KEYS
    assert crc32c(rare.encode()) == crc32c(common.encode())
    db = cluster.connect()
    create_topic(db)
    db.execute("SELECT mq_create_topic('other')")
    db.execute("SELECT mq_send('t', 'the one', key => %s)", [rare])
    db.execute("SELECT mq_send('other', 'same key, other topic', key => %s)", [rare])
    send_numbers(db, 1, 100, f", key => '{common}'")
    assert find(db, rare) == ["the one"]
    assert find(db, rare, ", max_messages => 1") == ["the one"]
    assert db.column("SELECT body FROM mq.t WHERE key = %s", [rare]) == ["the one"]
    assert find(db, common, ", max_messages => NULL") == numbers(1, 100)[::-1]


def test_a_message_with_colliding_keys_is_found_once(db):
    create_topic(db)
    db.execute("SELECT mq_send('t', 'x', key => %s, extra_keys => %s::text[])",
               [COLLIDING_KEYS[0], list(COLLIDING_KEYS * 2)])
    assert [find(db, key) for key in COLLIDING_KEYS] == [["x"], ["x"]]


def test_keys_are_found_in_every_file_after_kill(cluster):
    db = cluster.connect()
    create_topic(db, queues=2)
    for first in range(1, 1000, 100):
        db.execute("SELECT mq_send('t', rpad(n::text, 4000), key => n) FROM generate_series(%s::int, %s) n",
                   [first, first + 99])
        if first == 401:
            db.execute("CHECKPOINT")
    db.execute("SELECT count(*) FROM mq.t")
    for files in ("commitlog/*", "consumequeue/*/0/*", "index/*"):
        assert len(list(cluster.store.glob(files))) >= 4, files
    cluster.restart("kill")
    found = "SELECT rtrim(body) FROM generate_series(1, 1000) n, mq_find_key('t', n) ORDER BY n"
    assert cluster.column(found) == numbers(1, 1000)


@pytest.fixture
def timed(cluster):
    """A connection, and 600 messages of one key over two queues, committed in 60 transactions."""
    db = cluster.connect()
    create_topic(db, queues=2)
    for first in range(0, 600, 10):
        send_numbers(db, first, first + 9, ", key => 'k', queue => n % 2")
    return db, db.rows("SELECT body, queue, queue_offset, stored_at FROM mq.t ORDER BY log_offset")


def test_time_ranges_include_since_and_exclude_until(timed):
    db, messages = timed
    times = [message.stored_at for message in messages]
    assert times == sorted(times)
    for low, high in [(0, 599), (0, 0), (10, 20), (195, 205), (200, 400), (333, 599)]:
        since, until = times[low], times[high]
        expected = [message.body for message in messages if since <= message.stored_at < until]
        assert db.column("SELECT body FROM mq_messages('t', since => %s, until => %s)", [since, until]) == expected
        assert db.column("SELECT body FROM mq_find_key('t', 'k', %s, %s, NULL)", [since, until]) == expected[::-1]


def test_paging_by_offset_crosses_files(timed):
    db, messages = timed
    paged, offset = [], 0
    while page := db.rows("SELECT body, queue_offset FROM mq_messages('t', 1, %s, max_messages => 33)", [offset]):
        paged += [row.body for row in page]
        offset = page[-1].queue_offset + 1
    assert paged == [message.body for message in messages if message.queue == 1]
    assert len(paged) == 300


def test_records_of_every_size_around_that_of_a_direct_read(db):
    create_topic(db)
    db.execute("SELECT mq_send('t', repeat('x', n), key => n) FROM generate_series(1900, 2100) n")
    found = "SELECT length(body) FROM generate_series(1900, 2100) n, mq_find_key('t', n) ORDER BY n"
    assert db.column(found) == list(range(1900, 2101))


def test_a_lookup_waits_for_its_own_topic_only(fault_cluster):
    db = fault_cluster.connect()
    create_topic(db)
    db.execute("SELECT mq_create_topic('busy')")
    send_numbers(db, 1, 1, ", key => n")
    assert find(db, 1) == ["1"]
    with fault_cluster.paused("apply_before"):
        db.execute("SELECT mq_send('busy', 'x', key => 1)")
        db.execute("SET statement_timeout = '30s'")
        assert find(db, 1) == ["1"]
        db.execute("SELECT mq_send('t', '2', key => 2), mq_send('busy', 'y')")
        db.execute("SET statement_timeout = '300ms'")
        with raises("57014"):
            find(db, 2)
        db.execute("RESET statement_timeout")
    assert find(db, 2) == ["2"]


def test_a_key_with_many_dead_messages_keeps_its_live_ones(cluster):
    """A search notes where the dead begin, and later ones stop there."""
    db = cluster.connect()
    db.execute("SELECT mq_create_topic('t', 1), mq_create_topic('u', 1)")
    db.execute("SELECT mq_send('t', 'extra', extra_keys => '{k}'), mq_send('u', 'elsewhere', 'k')")
    db.execute("SELECT mq_send('t', 'delayed', 'k', delay => '1 h')")
    kept = []
    for number in range(6):
        db.execute("SELECT mq_send(t, 'dead', 'k') FROM generate_series(1, 9), unnest('{t,u}'::text[]) t")
        db.execute("DELETE FROM mq.t WHERE body = 'dead'; DELETE FROM mq.u WHERE body = 'dead'")
        db.execute("SELECT mq_expire()")
        for _ in range(2):
            assert db.column("SELECT body FROM mq.t WHERE key = 'k' AND stored_at > now()") == []
            assert db.column("SELECT body FROM mq.t WHERE key = 'k'") == kept
            assert db.column("SELECT body FROM mq_find_key('t', 'k')") == [*kept, "extra"]
            assert db.column("SELECT body FROM mq.u WHERE key = 'k'") == ["elsewhere"]
        if number % 2:
            kept.insert(0, str(number))
            db.execute("SELECT mq_send('t', %s::text, 'k')", kept[:1])
    assert db.value("SELECT mq_erase('t', 'k'::text)") == len(kept) + 2
