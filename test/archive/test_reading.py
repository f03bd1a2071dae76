"""An archived message is read as it was in the commitlog."""

import time
from concurrent import futures

import pytest
from archiving import EVERYTHING, alter, archive, create, roll, segments, send_events, status
from harness import raises, wait_until

QUERIES = [
    EVERYTHING.format("t"),
    "SELECT m::text FROM mq.t m WHERE queue = 1 AND queue_offset BETWEEN 300 AND 1200",
    "SELECT m::text FROM mq.t m WHERE tag = 'tag1'",
    "SELECT m::text FROM mq.t m WHERE key = 'k7'",
    "SELECT m::text FROM mq.t m WHERE id IN (SELECT id FROM mq.t WHERE key = 'k8') ORDER BY log_offset",
    "SELECT count(*) FROM mq.t, LATERAL (SELECT FROM mq.t l WHERE l.stored_at >= t.stored_at) x WHERE key = 'k9'",
    "SELECT m::text FROM mq_messages('t', 0, 17, max_messages => 400) m",
    "SELECT m::text FROM mq_find_key('t', 'k7'::text, max_messages => NULL) m",
    "SELECT m::text FROM mq_find_key('t', 'extra1500'::text) m",
    "SELECT (messages, bytes, oldest_at, newest_at)::text FROM mq_topics WHERE topic = 't'",
    "SELECT q::text FROM mq_queues q WHERE topic = 't'",
]


@pytest.fixture
def db(cluster):
    db = cluster.connect()
    create(db, queues=3, retention="forever")
    for first in range(1, 3000, 100):
        send_events(db, 100, first=first)
    db.execute(r"SELECT mq_send('t', '\x00ff'::bytea), mq_send('t', ''), mq_send('t', repeat('large', 100000))")
    return db


def answers(db):
    return [db.column(query) for query in QUERIES]


def test_every_way_of_reading_gives_the_same(cluster, db):
    before = answers(db)
    standby = cluster.standby()
    archive(db)
    assert segments(cluster) and answers(db) == before
    cluster.restart("kill")
    cluster.execute("SELECT mq_rebuild()")
    standby.wait_for_replay(cluster)
    for server in (cluster, standby):
        assert answers(server) == before
        assert server.rows("SELECT * FROM mq_verify()") == []
    assert [path.read_bytes() for path in segments(standby)] == [path.read_bytes() for path in segments(cluster)]


def test_the_archive_is_smaller_and_the_views_account_for_it(cluster, db):
    sizes = "SELECT bytes, disk_bytes FROM mq_topics WHERE topic = 't'"
    before = db.row(sizes)
    assert before.disk_bytes > before.bytes
    archive(db)
    after = db.row(sizes)
    assert after.bytes == before.bytes
    assert after.disk_bytes < before.disk_bytes * (0.5 if cluster.compression_libraries() else 1.1)
    assert db.value("SELECT sum(bytes) FROM mq_files WHERE kind = 'archive'") == after.disk_bytes
    assert db.value("SELECT disk_bytes FROM mq_status") > after.disk_bytes
    assert len(list(cluster.store.glob("consumequeue/t-*/*/*"))) <= 6


def test_a_key_is_found_newest_first_across_both_tiers(db):
    archive(db)
    send_events(db, 200, first=5000)
    expected = db.column("SELECT id FROM mq.t WHERE key || '' = 'k7' ORDER BY log_offset DESC")
    assert db.column("SELECT id FROM mq_find_key('t', 'k7'::text, max_messages => NULL)") == expected


def test_a_range_of_log_offsets_is_found_across_blocks_segments_and_tiers(db):
    for first in (1, 601):
        send_events(db, 600, first=first)
        db.execute("DELETE FROM mq.t WHERE key LIKE 'k1%'")
        archive(db)
    send_events(db, 100, first=1201)
    positions = db.column("SELECT log_offset FROM mq.t ORDER BY 1")

    found = db.column("""SELECT ARRAY(SELECT log_offset FROM mq.t WHERE log_offset > p AND log_offset <= q ORDER BY 1)
                         FROM unnest(%s::bigint[], %s::bigint[]) given(p, q)""", [positions[:-3], positions[3:]])

    assert found == [positions[i + 1:i + 4] for i in range(len(positions) - 3)]


def test_groups_filter_and_seek_by_time(db):
    moment = db.value("SELECT stored_at FROM mq.t WHERE (headers->'n')::int = 1501")
    archive(db)
    db.execute("SELECT mq_subscribe('t', 'g', tags => '{tag2}', filter => '$.n <= 2000')")
    pull = "SELECT (headers->'n')::int FROM mq_pull('t', 'g', 5000) ORDER BY 1"
    assert db.column(pull) == list(range(2, 2001, 3))
    db.execute("SELECT mq_seek('t', 'g', since => %s)", [moment])
    assert db.column(pull) == list(range(1502, 2001, 3))
    assert db.notices == []


def test_open_cursors_follow_their_messages_into_the_archive(cluster, db):
    queries = [EVERYTHING.format("t"), QUERIES[7]]
    expected = [db.column(query) for query in queries]
    with cluster.connect() as reader, reader.transaction():
        for number, query in enumerate(queries):
            reader.execute(f"DECLARE c{number} CURSOR FOR {query}")
        rows = [reader.column(f"FETCH 10 FROM c{number}") for number in range(2)]
        archive(db)
        assert [rows[number] + reader.column(f"FETCH ALL FROM c{number}") for number in range(2)] == expected


def test_an_archived_message_is_leased_retried_and_outlives_its_segment(cluster, db):
    archive(db)
    db.execute("SELECT mq_subscribe('t', 'g', keep_unread => false)")
    leased, dead = db.rows("SELECT id, body, stored_at, log_offset FROM mq_pull('t', 'g', 2, '1 h')")
    db.execute("SELECT mq_nack('t', 'g', %s, dead => true, reason => 'why')", [dead.id])
    pending = "SELECT id, body, stored_at, log_offset FROM mq_pending('t', 'g')"
    archive(db)
    cluster.restart("kill")
    assert cluster.rows(pending) == [leased, dead]

    db = cluster.connect()
    alter(db, "t", retention="1 ms")
    db.execute("SELECT mq_expire()")
    assert segments(cluster) == []
    cluster.restart("kill")
    assert [row[:3] for row in cluster.rows(pending)] == [leased[:3], dead[:3]]
    assert cluster.column("SELECT reason FROM mq_dead_letters('t', 'g')") == ["why"]


def test_delayed_and_prepared_messages_are_archived_once_they_have_arrived(cluster):
    db = cluster.connect()
    create(db, "late", 1, retention="forever")
    db.execute("BEGIN; SELECT mq_send('late', 'prepared'); PREPARE TRANSACTION 'p'")
    db.execute("COMMIT PREPARED 'p'")
    db.execute("SELECT mq_send('late', 'delayed', delay => '10 ms')")
    wait_until(lambda: len(db.column(EVERYTHING.format("late"))) == 2)
    before = db.column(EVERYTHING.format("late"))
    archive(db)
    assert db.column(EVERYTHING.format("late")) == before


def test_an_old_snapshot_does_not_see_what_was_archived_since(cluster, db):
    with cluster.connect() as old, old.transaction():
        old.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
        count = old.value("SELECT count(*) FROM mq.t")
        send_events(db, 10, first=9000)
        archive(db)
        assert old.value("SELECT count(*) FROM mq.t") == count
        assert old.rows("SELECT FROM mq_find_key('t', 'extra9000'::text)") == []


@pytest.mark.parametrize("retention, query", [("forever", "SELECT body FROM mq.t"),
                                              ("forever", "SELECT body FROM mq_pull('t', 'g')"),
                                              ("1 ms", "SELECT body FROM mq_messages('t')")])
def test_a_file_stays_until_its_reader_has_finished(fault_cluster, retention, query):
    db = fault_cluster.connect()
    create(db, queues=1, retention="forever")
    db.execute("SELECT mq_subscribe('t', 'g', keep_unread => false), mq_send('t', 'last words')")
    first_file = min(fault_cluster.store.glob("commitlog/*"))
    with futures.ThreadPoolExecutor() as pool:
        with fault_cluster.paused("row_before"):
            reading = pool.submit(fault_cluster.column, query)
            fault_cluster.wait_reached("row_before")
            alter(db, "t", retention=retention)
            end = roll(db)
            wait_until(lambda: status(db, "log_start") >= end)
            time.sleep(0.2)
        assert reading.result() == ["last words"]
    wait_until(lambda: not first_file.exists())


def test_a_rebuild_leaves_the_index_to_a_lookup_that_is_under_way(fault_cluster):
    db = fault_cluster.connect()
    create(db)
    send_events(db, 10)
    db.execute("SELECT mq_flush()")
    with futures.ThreadPoolExecutor() as pool:
        with fault_cluster.paused("index_read"):
            reading = pool.submit(fault_cluster.column, "SELECT key FROM mq_find_key('t', 'k7')")
            fault_cluster.wait_reached("index_read")
            with fault_cluster.paused("rebuild_slice"):
                rebuilding = pool.submit(db.execute, "SELECT mq_rebuild()")
                fault_cluster.wait_reached("rebuild_slice")
            time.sleep(0.2)
        assert reading.result() == ["k7"]
        rebuilding.result()


def test_a_reader_that_stands_still_keeps_no_file_for_good(fault_cluster):
    db = fault_cluster.connect()
    create(db, queues=1, retention="forever")
    send_events(db, 1)
    with futures.ThreadPoolExecutor() as pool:
        with fault_cluster.paused("row_before"):
            reading = pool.submit(fault_cluster.rows, "TABLE mq.t")
            fault_cluster.wait_reached("row_before")
            archive(db)
        with raises("55000", "removed while"):
            reading.result()


def test_a_merge_of_more_large_blocks_than_the_cache_holds(make_cluster):
    db = make_cluster({"mqstore.retention": "1s"}).connect()
    db.execute("SELECT mq_create_topic('wide', 100), mq_alter_topic('wide', 'retention', 'forever')")
    db.execute("""SELECT count(mq_send('wide', repeat(n || ' ', CASE n WHEN 4 THEN 450000 ELSE 1 END), queue => q))
                  FROM (SELECT n, q FROM generate_series(1, 6) n, generate_series(0, 99) q ORDER BY n, q) s""")
    query = "SELECT queue, queue_offset, md5(body) FROM mq.wide ORDER BY log_offset"
    rows = db.rows(query)
    wait_until(lambda: db.value("SELECT (SELECT log_start > 90 << 20 FROM mq_status) FROM mq_expire()"))
    assert db.rows(query) == rows and db.rows(query + " DESC") == rows[::-1]
