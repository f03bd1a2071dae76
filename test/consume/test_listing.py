"""mq_pending and mq_dead_letters return their rows one at a time."""

import pytest

from consuming import LONG, bodies

MANY = 3000
CALLS = ["mq_pending('t')", "mq_pending('t', 'g')", "mq_dead_letters('t', 'g')"]


def bury(group, count, size=0):
    """Their bodies are their numbers, from 1."""
    group.db.execute("SELECT count(mq_send('t', n || repeat(' ', %s))) FROM generate_series(1, %s::int) n",
                     [size, count])
    assert group.db.value("SELECT count(*) FROM mq_pull('t', 'g', %s) "
                          "WHERE mq_nack('t', 'g', id, dead => true, reason => 'why')", [count]) == count


@pytest.fixture
def mixed(subscribe):
    """Each state, and a second group."""
    group, other = subscribe(), subscribe("other")
    group.bury("dead")
    group.nack(*group.lease("retrying", key="k"), delay=LONG, reason="later")
    group.lease("leased")
    group.send("delayed", delay=LONG)
    other.pull(1, LONG)
    return group


def test_no_temporary_file_is_written(group):
    bury(group, MANY, 200)
    group.send(*["delayed"] * MANY, delay=LONG)
    group.db.execute("SET work_mem = '64kB'; SET temp_file_limit = 0")
    for call, rows in zip(CALLS, [2 * MANY, MANY, MANY]):
        assert group.db.value(f"SELECT count(body) FROM {call}") == rows
        assert len(group.db.rows(f"SELECT {call} LIMIT 2")) == 2
        [explained] = group.db.value(f"EXPLAIN (ANALYZE, VERBOSE, FORMAT JSON) SELECT * FROM {call} LIMIT 1")
        [scan] = explained["Plan"]["Plans"]
        assert (scan["Node Type"], scan["Actual Rows"]) == ("Custom Scan", 1)


@pytest.mark.parametrize("call", CALLS)
def test_every_way_of_calling_gives_the_same_rows(mixed, call):
    db = mixed.db
    expected = [row[:-1] for row in db.rows(f"SELECT * FROM ROWS FROM ({call}, generate_series(1, 0))")]
    assert len(expected) == dict(zip(CALLS, [5, 3, 1]))[call]
    assert db.rows(f"SELECT * FROM {call}") == expected
    assert db.rows(f"SELECT (m).* FROM (SELECT {call} AS m OFFSET 0) listed") == expected
    assert db.rows(f"SELECT * FROM {call} WITH ORDINALITY") == [(*row, n) for n, row in enumerate(expected, 1)]
    whole_rows = db.column(f"SELECT to_json(m) FROM {call} m")
    assert len(whole_rows[0]) == len(expected[0])
    for column in whole_rows[0]:
        assert db.column(f"SELECT to_json({column}) FROM {call}") == [row[column] for row in whole_rows]


def test_a_lateral_call_starts_again_for_each_row(mixed):
    assert mixed.db.rows("SELECT name, count(*) FROM unnest('{g, other}'::text[]) name, mq_pending('t', name) "
                         "GROUP BY 1 ORDER BY 1") == [("g", 3), ("other", 1)]


def test_a_query_may_change_what_it_lists(group):
    bury(group, 300)
    assert group.db.value("SELECT count(*) FROM mq_pending('t', 'g') WHERE mq_redrive('t', 'g', id)") == 300
    group.pull(300, LONG)
    group.db.execute("""DO $$ DECLARE m record; BEGIN
        FOR m IN SELECT * FROM mq_pending('t', 'g') LOOP
            ASSERT mq_nack('t', 'g', m.id, dead => true);
            IF m.queue_offset % 100 = 0 THEN COMMIT; END IF;
        END LOOP; END $$""")
    assert len(group.dead_letters()) == 300


def test_a_cursor_leaves_out_what_has_gone_meanwhile(group, peer):
    bury(group, 5)
    with group.db.transaction():
        group.db.execute("DECLARE dead CURSOR FOR SELECT * FROM mq_dead_letters('t', 'g')")
        with group.db.transaction(force_rollback=True):
            assert bodies(group.db.rows("FETCH dead")) == ["1"]
        letters = peer.dead_letters()
        assert peer.discard(letters[1].id) and peer.redrive(letters[2].id)
        peer.db.execute("SELECT mq_erase('t', %s)", [letters[3].id])
        peer.db.execute("SELECT mq_expire()")
        assert [(row.body, row.reason) for row in group.db.rows("FETCH ALL dead")] == [("5", "why")]


@pytest.mark.parametrize("statement", ["SELECT mq_unsubscribe('t', 'g')", "TRUNCATE mq.t", "SELECT mq_drop_topic('t')"])
def test_a_cursor_outlives_what_it_lists(group, statement):
    bury(group, 300)
    with group.db.transaction():
        group.db.execute("DECLARE dead CURSOR FOR SELECT * FROM mq_pending('t')")
        group.db.execute("FETCH dead")
        group.db.execute(statement)
        rest = bodies(group.db.rows("FETCH ALL dead"))
    assert rest == [str(number) for number in range(2, 301)][:len(rest)]


def assert_first_due_as_sorted(db):
    """OFFSET 0 keeps the order from the function, so that the server sorts."""
    for call in CALLS[:2]:
        for condition in ("true", "state = 'retrying'", "state = 'dead' OR body LIKE '%7'"):
            rows = f"SELECT * FROM {call} WHERE {condition}"
            right = db.rows(f"SELECT * FROM ({rows} OFFSET 0) every ORDER BY due_at")
            for limit in (1, 10, 150, 5000):
                found = db.rows(f"{rows} ORDER BY due_at LIMIT {limit}")
                assert [row.due_at for row in found] == [row.due_at for row in right[:limit]]
                assert len({(row.id, row.consumer_group) for row in found}) == len(found)
                assert set(found) <= set(right)


def test_the_first_by_due_time_are_found_without_reading_all(make_cluster):
    cluster = make_cluster()
    db, rival = cluster.connect(), cluster.connect()
    db.execute("""
        SELECT mq_create_topic('t', 3), mq_subscribe('t', 'g'), mq_subscribe('t', 'other');
        SELECT mq_alter_group('t', 'other', 'ordered_by_key', 'true');
        SELECT count(mq_send('t', n::text, key => (n % 100)::text)) FROM generate_series(1, 400) n;
        SELECT count(mq_send('t', n::text, deliver_at => now() + (100 + n * 37 % 1100) * interval '1 min'))
        FROM generate_series(1, 1200) n""")
    for name in ("g", "other"):
        db.rows("SELECT FROM mq_pull('t', %s, 400, '150 min')", [name])
    db.execute("""SELECT mq_nack('t', consumer_group, id, dead => body::int % 5 = 0,
                                 delay => CASE WHEN body::int % 5 > 0
                                          THEN (60 + body::int * 7 % 200) * interval '1 min' END)
                  FROM mq_pending('t') WHERE state = 'leased' AND body::int % 3 > 0""")
    plan = db.value("EXPLAIN (ANALYZE, FORMAT JSON) SELECT * FROM mq_pending('t') ORDER BY due_at LIMIT 7 OFFSET 3")
    assert plan[0]["Plan"]["Plans"][0]["Plans"][0]["Actual Rows"] == 10
    assert_first_due_as_sorted(db)

    # The session has kept the earliest delayed messages. Most of those go, and earlier ones come.
    db.execute("SELECT mq_cancel('t', id) FROM mq_pending('t') WHERE state = 'delayed' AND due_at < now() + '19 h'")
    db.execute("SELECT mq_send('t', 'soon', delay => '10 min'), mq_expire()")
    with rival.transaction():
        rival.execute("SELECT mq_retry('t', 'g', id) FROM mq_pending('t', 'g') WHERE state = 'retrying' LIMIT 30")
        assert_first_due_as_sorted(db)
    standby = cluster.standby()
    standby.wait_for_replay(cluster)
    assert_first_due_as_sorted(standby.connect())


@pytest.mark.parametrize("query, right", [
    ("SELECT body FROM mq_pending('t') ORDER BY due_at, body DESC LIMIT 2", ["3", "2"]),
    ("SELECT body FROM mq_pending('t') ORDER BY due_at FETCH FIRST 2 ROWS WITH TIES", ["1", "2", "3"]),
    ("SELECT body FROM mq_pending('t') JOIN unnest('{5,6}'::text[]) body USING (body) ORDER BY due_at LIMIT 2",
     ["5", "6"]),
    ("SELECT body FROM mq_pending('t') ORDER BY due_at LIMIT (SELECT 1) OFFSET 3", ["4"]),
    ("SELECT body FROM (SELECT * FROM mq_pending('t') UNION ALL SELECT * FROM mq_pending('t')) twice "
     "ORDER BY due_at LIMIT 2 OFFSET 7", ["4", "5"])])
def test_a_limit_on_other_rows_does_not_end_the_listing(group, query, right):
    group.db.execute("""SELECT mq_send('t', n::text, deliver_at => now() + greatest(n, 3) * interval '1 h')
                        FROM generate_series(1, 6) n""")
    assert sorted(group.db.column(query)) == sorted(right)
