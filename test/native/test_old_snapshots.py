"""A read shows the messages that were removed after its snapshot, or fails; it never leaves one out."""

from concurrent import futures

import pytest

from archive.archiving import archive, create, send_events
from harness import raises, wait_until

BEGIN = "BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1"
# Well under half, so that no segment is written again unasked.
DELETE = "DELETE FROM mq.t WHERE queue_offset % 7 = 0 OR queue_offset BETWEEN 100 AND 199 OR key = 'k3'"
PARALLEL = ("SET parallel_setup_cost = 0; SET parallel_tuple_cost = 0; SET min_parallel_table_scan_size = 0;"
            "SET parallel_leader_participation = off")
TOO_OLD = "snapshot is too old"


def ways_to_read(db):
    id_, since, position = db.row("SELECT id, stored_at, log_offset FROM mq.t WHERE queue = 0 AND queue_offset = 140")
    return [
        "SELECT m::text FROM mq.t m ORDER BY log_offset",
        "SELECT body FROM mq.t ORDER BY log_offset DESC",
        "SELECT count(*) FROM mq.t",
        "SELECT count(*) FROM mq_messages('t')",
        "SELECT body FROM mq.t WHERE tag = 'tag1'",
        "SELECT body FROM mq.t WHERE body LIKE '%\"n\": 3%'",
        f"SELECT body FROM mq.t WHERE stored_at >= '{since}' ORDER BY stored_at, log_offset",
        f"SELECT body FROM mq.t WHERE log_offset >= {position} ORDER BY log_offset LIMIT 50",
        "SELECT body FROM mq_messages('t', queue => 1, from_offset => 98, max_messages => 20)",
        "SELECT body FROM mq.t WHERE key = 'k3'",
        f"SELECT body FROM mq.t WHERE id = '{id_}'",
        "SELECT body FROM mq_find_key('t', 'k4'::text, max_messages => 3)",
        "SELECT body FROM mq.t WHERE extra_keys @> '{extra253}'"]


def answers(db, queries):
    return {query: db.column(query) for query in queries}


def await_verdict(db):
    wait_until(lambda: db.value("SELECT memory_removals = 0 FROM mq_status"))


def fill(cluster, is_archived=False):
    db = cluster.connect()
    create(db, retention="forever")
    for first in range(1, 1201, 300):
        send_events(db, 300, first=first)
    if is_archived:
        archive(db)
    return db


def remove_some(db):
    db.execute(DELETE)
    assert db.value("SELECT mq_erase('t', 'k4'::text)") > 0


@pytest.mark.parametrize("is_archived", [False, True])
def test_every_read_goes_by_its_snapshot(fault_cluster, is_archived):
    db, old = fill(fault_cluster, is_archived), fault_cluster.connect()
    db.execute("DELETE FROM mq.t WHERE queue_offset % 50 = 1")
    queries = ways_to_read(db)
    before = answers(db, queries)
    assert all(before.values())
    old.execute(BEGIN)

    fault_cluster.arm("decide", "skip")
    remove_some(db)
    after = answers(db, queries)
    assert all(after[query] != before[query] for query in queries)
    assert answers(old, queries) == before
    assert db.value("SELECT memory_removals > 0 FROM mq_status")

    fault_cluster.disarm("decide")
    await_verdict(db)
    assert answers(db, queries) == after  # which also notes the floors of the keys
    assert answers(old, queries) == before
    old.execute(PARALLEL)
    assert "Gather" in str(old.rows("EXPLAIN SELECT body FROM mq.t"))
    assert sorted(old.column("SELECT body FROM mq.t")) == sorted(before[queries[1]])
    old.execute("COMMIT")
    assert answers(db, queries) == after


@pytest.mark.parametrize("how", ["erased", "not archived", "segment written again"])
def test_a_read_fails_where_the_bytes_have_gone(cluster, how):
    db, old, late = fill(cluster, how == "segment written again"), cluster.connect(), cluster.connect()
    db.execute("SELECT mq_create_topic('other'), mq_send('other', 'x')")
    queries = ways_to_read(db)
    old.execute(BEGIN)
    old.execute("DECLARE c CURSOR FOR SELECT body FROM mq.t; FETCH c")
    remove_some(db)
    late.execute(BEGIN)
    after = answers(late, queries)
    await_verdict(db)
    assert old.column(queries[-1])
    if how == "not archived":
        archive(db)
    db.execute("SELECT mq_expire()")
    for query in [*queries, "FETCH ALL c"]:
        with raises("40001", TOO_OLD) as caught, old.transaction():
            old.execute(query)
        assert caught.error.diag.message_hint
    assert old.column("SELECT body FROM mq.other") == ["x"]
    assert answers(late, queries) == after


def test_an_erasure_that_spares_the_snapshot_fails_nothing(fault_cluster):
    db, old = fault_cluster.connect(), fault_cluster.connect()
    create(db, queues=1)
    db.execute("SELECT mq_send('t', n::text, key => 'k') FROM generate_series(1, 3) n")
    db.execute("DELETE FROM mq.t WHERE body = '1'")
    old.execute(BEGIN)
    db.execute("DELETE FROM mq.t WHERE body = '2'")
    await_verdict(db)
    with futures.ThreadPoolExecutor() as pool, fault_cluster.paused("erase_record"):
        pool.submit(fault_cluster.execute, "SELECT mq_expire()")
        fault_cluster.wait_reached("erase_record")  # after the first
        assert old.column("SELECT body FROM mq.t") == ["2", "3"]
        assert old.column("SELECT body FROM mq.t WHERE key = 'k'") == ["3", "2"]


@pytest.mark.extended
def test_a_removed_message_is_found_far_from_its_neighbours(cluster):
    db, old = cluster.connect(), cluster.connect()
    create(db, queues=1, retention="forever")
    db.execute("SELECT count(mq_send('t', '')) FROM generate_series(0, 70013)")
    db.execute("DELETE FROM mq.t WHERE queue_offset BETWEEN 2 AND 70001")
    archive(db)
    kept = [0, 1, *range(70002, 70014)]
    old.execute(BEGIN)
    db.execute("DELETE FROM mq.t WHERE queue_offset IN (1, 70002)")
    await_verdict(db)
    assert old.column("SELECT queue_offset FROM mq.t ORDER BY log_offset") == kept
    assert old.column("SELECT queue_offset FROM mq.t ORDER BY log_offset DESC") == kept[::-1]


def test_a_cursor_outlasts_a_removal(cluster):
    db, reader = fill(cluster), cluster.connect()
    everything = db.column("SELECT body FROM mq.t ORDER BY log_offset")
    with reader.transaction():
        reader.execute("DECLARE rows CURSOR FOR SELECT body FROM mq.t ORDER BY log_offset")
        reader.execute("DECLARE counted CURSOR FOR SELECT FROM mq.t")
        first, counted = reader.column("FETCH 5 rows"), reader.execute("MOVE 5 counted").rowcount
        db.execute("DELETE FROM mq.t")
        await_verdict(db)
        assert reader.value("SELECT count(*) FROM mq.t") == 0
        assert first + reader.column("FETCH ALL rows") == everything
        assert counted + reader.execute("MOVE ALL counted").rowcount == len(everything)


@pytest.mark.parametrize("is_decided", [False, True])
@pytest.mark.parametrize("level", ["READ COMMITTED", "REPEATABLE READ", "SERIALIZABLE"])
def test_deleting_what_another_has_deleted(fault_cluster, level, is_decided):
    db, old = fault_cluster.connect(), fault_cluster.connect()
    create(db, queues=1)
    db.execute("SELECT mq_send('t', n::text) FROM generate_series(1, 3) n; SELECT pg_advisory_lock(1)")
    if not is_decided:
        fault_cluster.arm("decide", "skip")
    old.execute(f"BEGIN ISOLATION LEVEL {level}")
    with futures.ThreadPoolExecutor() as pool:
        deleting = pool.submit(old.column, """DELETE FROM mq.t USING generate_series(1, 2)
                                              WHERE (SELECT pg_advisory_lock(1)) IS NOT NULL RETURNING body""")
        wait_until(lambda: db.value("SELECT count(*) FROM pg_locks WHERE NOT granted"))
        db.execute("DELETE FROM mq.t WHERE body = '2'")
        if is_decided:
            await_verdict(db)
        db.execute("SELECT pg_advisory_unlock(1)")
        if level == "READ COMMITTED":
            assert sorted(deleting.result()) == ["1", "3"]
        else:
            with raises("40001", "concurrent delete"):
                deleting.result()


@pytest.mark.parametrize("is_decided", [False, True])
@pytest.mark.parametrize("level", ["READ COMMITTED", "REPEATABLE READ", "SERIALIZABLE"])
def test_erasing_what_another_has_erased(fault_cluster, level, is_decided):
    db, old = fault_cluster.connect(), fault_cluster.connect()
    create(db, queues=1)
    db.execute("SELECT mq_send('t', 'x', key => n) FROM generate_series(1, 2) n")
    if not is_decided:
        fault_cluster.arm("decide", "skip")
    old.execute(f"BEGIN ISOLATION LEVEL {level}; SELECT 1")
    assert db.value("SELECT mq_erase('t', 1)") == 1
    if is_decided:
        await_verdict(db)
    assert [old.value("SELECT mq_erase('t', 2)") for _ in range(2)] == [1, 0]
    if level == "READ COMMITTED":
        assert old.value("SELECT mq_erase('t', 1)") == 0
    else:
        with raises("40001", "concurrent delete"):
            old.execute("SELECT mq_erase('t', 1)")


def test_pulls_do_not_go_by_the_snapshot(db, connect):
    old = connect()
    db.execute("SELECT mq_create_topic('t', 1), mq_subscribe('t', 'g'), mq_send('t', 'a', key => 'k')")
    old.execute(BEGIN)
    db.execute("DELETE FROM mq.t; SELECT mq_send('t', 'too new')")
    db.execute("DELETE FROM mq.t")
    await_verdict(db)
    assert old.column("SELECT body FROM mq.t") == ["a"]
    assert old.rows("SELECT FROM mq_peek('t', 'g')") == old.rows("SELECT FROM mq_pull('t', 'g')") == []
    with raises("40001", "concurrent delete"):
        old.execute("SELECT mq_erase('t', 'k'::text)")


@pytest.mark.parametrize("read", ["SELECT body FROM mq.t", "SELECT body FROM mq.t WHERE key = 'k'"])
def test_a_serializable_reader_conflicts_with_the_remover(db, connect, read):
    reader = connect()
    db.execute("CREATE TABLE seen (n int); SELECT mq_create_topic('t', 1), mq_send('t', 'a', key => 'k')")
    reader.execute("BEGIN ISOLATION LEVEL SERIALIZABLE; SELECT 1")
    db.execute("BEGIN ISOLATION LEVEL SERIALIZABLE; SELECT FROM seen; DELETE FROM mq.t; COMMIT")
    await_verdict(db)
    assert reader.column(read) == ["a"]
    with raises("40001", "dependencies"):
        reader.execute("INSERT INTO seen VALUES (1); COMMIT")


def test_a_standby_recalls_too(cluster):
    db = fill(cluster)
    standby = cluster.standby()
    standby.wait_for_replay(cluster)
    old, queries = standby.connect(), ways_to_read(db)
    before = answers(db, queries)
    old.execute(BEGIN)
    remove_some(db)
    db.execute("SELECT mq_flush()")
    await_verdict(db)
    standby.wait_for_replay(cluster)
    assert answers(old, queries) == before
    assert answers(standby.connect(), queries) == answers(db, queries)

    db.execute("SELECT mq_expire()")
    standby.wait_for_replay(cluster)
    for query in queries:
        with raises("40001", TOO_OLD), old.transaction():
            old.execute(query)


def test_the_history_overflows_only_for_older_snapshots(make_cluster):
    cluster = make_cluster({"mqstore.shared_memory": "1MB"})  # room for 1,365 removals
    db, old, late, idle = (cluster.connect() for _ in range(4))
    db.execute("SET synchronous_commit = off; SELECT mq_create_topic('t', 1), mq_create_topic('other', 1)")
    db.execute("SELECT mq_send('t', 'x', key => n::text) FROM generate_series(0, 1999) n; SELECT mq_send('other', 'x')")
    idle.execute("BEGIN; SELECT pg_current_xact_id()")
    old.execute(BEGIN)
    for first in range(0, 1500, 500):
        db.execute(f"""DO $$ BEGIN FOR n IN {first} .. {first + 499} LOOP
                           DELETE FROM mq.t WHERE queue_offset = n; COMMIT; END LOOP; END $$""")
        await_verdict(db)
        if first == 500:
            assert old.value("SELECT count(*) FROM mq.t") == 2000
            late.execute(BEGIN)
    idle.execute("COMMIT")
    for query in ("SELECT count(*) FROM mq.t", "SELECT FROM mq.t WHERE key = '0'"):
        with raises("40001", "keep track"), old.transaction():
            old.execute(query)
    assert old.value("SELECT count(*) FROM mq.other") == 1
    assert (late.value("SELECT count(*) FROM mq.t"), db.value("SELECT count(*) FROM mq.t")) == (1000, 500)


def test_rows_that_move_to_a_table_are_counted_once(db, connect):
    db.execute("CREATE TABLE moved (key text); SELECT mq_create_topic('t', 4)")
    db.execute("SELECT mq_send('t', 'x', key => (n % 100)::text) FROM generate_series(1, 2000) n")
    total = "SELECT (SELECT count(*) FROM moved) AS moved, (SELECT pg_sleep(0.06)), (SELECT count(*) FROM mq.t {})"
    by_key = "WHERE key = ANY (ARRAY(SELECT generate_series(0, 99)::text))"

    def move(mover):
        for key in range(100):
            mover.execute(f"""WITH d AS (DELETE FROM mq.t WHERE key = '{key}' RETURNING key)
                              INSERT INTO moved SELECT * FROM d; SELECT pg_sleep(0.01)""")

    with futures.ThreadPoolExecutor() as pool:
        moving, in_topic = pool.submit(move, connect()), 1
        while in_topic > 0 and not (moving.done() and moving.exception()):
            for condition in ("", by_key):
                in_table, _, in_topic = db.row(total.format(condition))
                assert in_table + in_topic == 2000
        moving.result()
