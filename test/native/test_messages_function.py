"""mq_messages streams, wherever in a query it stands."""

import pytest
from plans import private_kb, rows_read, store_scan

from harness import raises, wait_until


@pytest.fixture
def db(db):
    db.execute("SELECT mq_create_topic('t', 4), mq_create_topic('u', 1)")
    for first in range(0, 400, 100):
        db.execute("SELECT mq_send('t', n::text, queue => n %% 4, tag => 't' || n %% 5) "
                   "FROM generate_series(%s::int, %s::int) n", [first, first + 99])
    db.execute("SELECT mq_send('u', 'only')")
    return db


def test_arguments_select_what_conditions_would(db):
    db.execute("CREATE TABLE plain AS SELECT * FROM mq.t")
    since, until = (f"(SELECT stored_at FROM plain WHERE body = '{n}')" for n in (100, 300))
    for arguments, clause in [
        ("", "true ORDER BY log_offset"),
        (", queue => 2", "queue = 2"),
        (", 2, 90", "queue = 2 AND queue_offset >= 90"),
        (f", since => {since}", f"stored_at >= {since}"),
        (f", until => {until}, since => {since}", f"stored_at >= {since} AND stored_at < {until}"),
        (", tags => '{t1,t3}'", "tag IN ('t1', 't3')"),
        (", max_messages => 7, tags => '{t1}'", "tag = 't1' LIMIT 7"),
    ]:
        expected = db.rows(f"SELECT * FROM plain WHERE {clause}")
        assert expected and db.rows(f"SELECT * FROM mq_messages('t'{arguments})") == expected, arguments


@pytest.mark.parametrize("query, most", [
    ("SELECT * FROM mq_messages('t') LIMIT 5", 5),
    ("SELECT * FROM mq_messages(queue => 1, topic => 't') LIMIT 5 OFFSET 2", 7),
    ("SELECT m FROM mq_messages('t') m LIMIT 5", 5),
    ("SELECT * FROM mq_messages('t') WITH ORDINALITY LIMIT 5", 5),
    ("SELECT * FROM mq_messages('t') WHERE body::int > 9 LIMIT 1", 11),
    ("SELECT EXISTS (SELECT FROM mq_messages('t'))", 1),
    ("WITH m AS (SELECT * FROM mq_messages('t')) SELECT body FROM m LIMIT 5", 5),
    ("SELECT * FROM generate_series(0, 3) q, LATERAL (SELECT * FROM mq_messages('t', q) LIMIT 2) m", 8),
    ("SELECT * FROM generate_series(0, 3) q, mq_messages('t', q) LIMIT 3", 3),
])
def test_limit_stops_it(db, query, most):
    assert rows_read(store_scan(db, query)) == most


def test_lateral_arguments_change_with_each_row(db):
    assert db.rows("""
        SELECT name, count(m.id) FROM (VALUES ('t', 1), ('u', 0), ('t', NULL)) v(name, q)
        LEFT JOIN mq_messages(name, q) m ON true GROUP BY name, q ORDER BY 2""") == [("u", 1), ("t", 100), ("t", 400)]
    assert db.column("SELECT (SELECT body FROM mq_messages('t', 3, n) LIMIT 1) FROM generate_series(0, 2) n") == [
        "3", "7", "11"]


def test_rescan_without_parameters(db):
    db.execute("SET enable_material = off; SET enable_hashjoin = off; SET enable_mergejoin = off")
    assert db.value("SELECT count(*) FROM mq_messages('t', 0) a JOIN mq_messages('t') b USING (id)") == 100


def test_volatile_argument_is_evaluated_once(db):
    db.execute("CREATE SEQUENCE calls")
    assert db.value("SELECT count(*) FROM mq_messages('t', nextval('calls'))") == 100
    assert db.value("SELECT currval('calls')") == 1


def test_whole_row_is_an_mq_message(db):
    db.execute("CREATE FUNCTION label(m mq_message) RETURNS text LANGUAGE plpgsql "
               "AS 'BEGIN RETURN m.topic || m.body; END'")
    assert db.row("SELECT label(m), pg_typeof(m)::text, to_jsonb(m) ->> 'tag' FROM mq_messages('t', 1) m LIMIT 1") == (
        "t1", "mq_message", "t1")
    assert db.column("SELECT m::text FROM mq_messages('t') m") == db.column("SELECT m::text FROM mq.t m")


def test_ordinality_counts_before_the_filter(db):
    query = "SELECT body, ordinality FROM mq_messages('t', 1) WITH ORDINALITY WHERE body IN ('1', '9')"
    assert db.rows(query) == [("1", 1), ("9", 3)]
    assert db.value("SELECT to_jsonb(m) -> 'ordinality' FROM mq_messages('u') WITH ORDINALITY m") == 1
    assert db.column("SELECT ordinality FROM generate_series(0, 1) q, "
                     "mq_messages('t', q, max_messages => 2) WITH ORDINALITY") == [1, 2, 1, 2]


def test_other_places_in_a_query(db):
    db.execute("CREATE VIEW renamed AS SELECT b, c FROM mq_messages('u') m(a, b, c)")
    assert db.rows("SELECT * FROM renamed") == [("u", 0)]
    assert db.column("SELECT (mq_messages('t', 1, max_messages => 2)).body") == ["1", "5"]
    assert db.rows("SELECT body, generate_series FROM ROWS FROM (mq_messages('u'), generate_series(1, 2))") == [
        ("only", 1), (None, 2)]
    assert db.value("SELECT count(*) FROM (SELECT id FROM mq_messages('t') UNION ALL "
                    "SELECT id FROM mq_messages('u')) s") == 401
    assert db.rows("SELECT * FROM mq_messages('t') WHERE false") == []


@pytest.mark.parametrize("source", ["mq_messages('t')", "mq.t"])
def test_cursors(db, connect, source):
    with db.transaction():
        db.execute(f"DECLARE forward CURSOR FOR SELECT body FROM {source}")
        db.execute(f"DECLARE scrolling SCROLL CURSOR FOR SELECT body FROM {source}")
        db.execute(f"DECLARE held CURSOR WITH HOLD FOR SELECT body FROM {source}")
        assert db.column("FETCH 2 forward") == db.column("FETCH 2 held") == ["0", "1"]
        connect().execute("SELECT mq_send('t', 'after the snapshot')")
        db.execute("SAVEPOINT s; MOVE 1 forward; ROLLBACK TO s")
        assert db.column("FETCH ALL forward") == [str(n) for n in range(3, 400)]
        assert db.column("FETCH LAST scrolling") + db.column("FETCH BACKWARD 2 scrolling") == ["399", "398", "397"]
    assert db.column("FETCH ALL held") == [str(n) for n in range(2, 400)]


@pytest.mark.parametrize("source", ["mq_messages('t')", "mq.t"])
def test_update_rechecks_a_row_that_changed_meanwhile(db, connect, source):
    db.execute("CREATE TABLE totals AS SELECT '7' AS body, 0 AS total")
    with db.transaction():
        db.execute("UPDATE totals SET total = 100")
        other = connect()
        other.pgconn.send_query(f"UPDATE totals SET total = total + m.queue FROM {source} m "
                                "WHERE m.body = totals.body".encode())
        wait_until(lambda: db.value("SELECT pg_blocking_pids(%s)", [other.info.backend_pid]))
    assert other.pgconn.get_result().command_tuples == 1
    assert db.value("SELECT total FROM totals") == 103


def test_generic_plan_follows_its_parameters_and_the_catalog(db):
    db.execute("SET plan_cache_mode = force_generic_plan; PREPARE q(text) AS SELECT count(*) FROM mq_messages($1)")
    db.execute("PREPARE fixed AS SELECT count(*) FROM mq_messages('u')")
    assert [db.value("EXECUTE q('t')"), db.value("EXECUTE q('u')"), db.value("EXECUTE fixed")] == [400, 1, 1]
    db.execute("SELECT mq_drop_topic('u')")
    with raises("42704"):
        db.execute("EXECUTE fixed")
    db.execute("SELECT mq_create_topic('u')")
    assert db.value("EXECUTE fixed") == 0


@pytest.mark.parametrize("call, sqlstate", [
    ("NULL", "22004"), ("'none'", "42704"), ("'t', 4", "22023"), ("'t', from_offset => 0", "22023"),
    ("'t', 0, -1", "22023"), ("'t', max_messages => -1", "22023"),
])
def test_bad_argument(db, call, sqlstate):
    for query in (f"SELECT * FROM mq_messages({call})", f"SELECT mq_messages({call})"):
        with raises(sqlstate):
            db.execute(query)


def test_find_key_also_finds_an_id(db):
    first = db.value("SELECT mq_send('u', 'first')")
    db.execute("SELECT mq_send('u', 'reply', key => %s)", [first])
    db.execute("INSERT INTO mq.u (id, key, body) VALUES (%(id)s, %(id)s::text, 'both')", {"id": first})
    for key in (first, str(first)):
        assert db.column("SELECT body FROM mq_find_key('u', %s)", [key]) == ["both", "reply", "first"]
    assert db.column("SELECT body FROM mq.u WHERE id = %s ORDER BY 1", [first]) == ["both", "first"]
    assert db.column("SELECT body FROM mq.u WHERE key = %s ORDER BY 1", [str(first)]) == ["both", "reply"]
    assert db.rows("SELECT * FROM mq_find_key('t', %s)", [first]) == []


def test_aggregates_and_rescans_run_in_constant_memory(db):
    db.execute("SELECT count(mq_send('u', repeat('x', 200), key => n, headers => '{\"a\": 1}', extra_keys => '{e}')) "
               "FROM generate_series(1, 150000) n")
    db.execute("SET temp_file_limit = 0; SET work_mem = '64kB'; SET enable_hashjoin = off; SET enable_mergejoin = off")
    # The memory is read in the last row, while the scan still holds what it took.
    memory = "substring(pg_read_file('/proc/self/status') FROM 'RssAnon:\\s*(\\d+)')::int"
    for source in ("mq_messages('u') m", "mq.u m", "generate_series(1, 500) a, generate_series(150, 150000, 2500) b, "
                   "LATERAL (SELECT * FROM mq_messages('u', 0, a + b) LIMIT 1) m",
                   "mq.u o JOIN mq.u m ON m.key = o.key"):
        before = private_kb(db)
        rows, peak = db.row(f"SELECT count(m), max(CASE WHEN m.queue_offset % 1000 = 0 THEN {memory} END) "
                            f"FROM {source}")
        assert rows >= 30000 and peak - before < 4096, source
