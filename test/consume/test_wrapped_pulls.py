"""A cursor or a loop over a function that returns what it pulls is guarded as one over the pull itself is."""

import pytest

from harness import raises

TEN = [str(number) for number in range(10)]

PULL = "SELECT * FROM mq_pull('t', 'g', n, lease)"
SIGNATURE = "(n int = 32, lease interval = NULL) RETURNS SETOF mq_message"
FUNCTIONS = f"""
    CREATE TABLE seen (body text);
    CREATE FUNCTION in_sql{SIGNATURE} LANGUAGE sql AS $$ {PULL} $$;
    CREATE FUNCTION by_query{SIGNATURE} LANGUAGE plpgsql STABLE AS $$ BEGIN RETURN QUERY {PULL}; END $$;
    CREATE FUNCTION by_loop{SIGNATURE} LANGUAGE plpgsql SECURITY DEFINER AS $$ DECLARE m mq_message; BEGIN
        FOR m IN {PULL} LOOP RETURN NEXT m; END LOOP; EXCEPTION WHEN division_by_zero THEN END $$;
    CREATE FUNCTION nested{SIGNATURE} LANGUAGE sql AS $$ SELECT * FROM by_loop(n, lease) $$;
    CREATE FUNCTION as_array(n int = 32, lease interval = NULL) RETURNS text[] LANGUAGE sql
        AS $$ SELECT array_agg(body) FROM ({PULL}) m $$;
    CREATE FUNCTION work(n int = 2) RETURNS bigint LANGUAGE sql
        AS $$ WITH w AS (INSERT INTO seen SELECT body FROM mq_pull('t', 'g', n) RETURNING 1) SELECT count(*) FROM w $$;
    CREATE FUNCTION report() RETURNS TABLE (handled bigint) LANGUAGE sql AS 'SELECT work(6)';
    CREATE FUNCTION twos(n int) RETURNS SETOF int LANGUAGE plpgsql
        AS 'BEGIN RETURN QUERY SELECT 2 FROM generate_series(1, n); END'"""

QUERIES = ["SELECT body FROM in_sql({})", "SELECT body FROM by_query({})", "SELECT body FROM by_loop({})",
           "SELECT body FROM nested({}) WHERE body <> 'x' ORDER BY body",
           "SELECT (nested({})).body", "SELECT (by_loop({})).body",
           "WITH m AS MATERIALIZED (SELECT * FROM in_sql({})) SELECT body FROM m",
           "SELECT body FROM unnest(as_array({})) body", "SELECT unnest(as_array({})) AS body",
           "SELECT body FROM in_sql({}), LATERAL (SELECT twos(length(body))) s"]


@pytest.fixture(autouse=True)
def functions(group):
    group.send(*TEN)
    group.db.execute(FUNCTIONS)


def loop(query, step):
    return f"DO $$ DECLARE m record; BEGIN FOR m IN {query} LOOP {step}; END LOOP; END $$"


def handle(query, ending):
    return loop(query, f"INSERT INTO seen VALUES (m.body); {ending}")


@pytest.mark.parametrize("query", QUERIES)
def test_a_loop_cannot_end_the_transaction(group, db, query):
    for ending in ("COMMIT", "ROLLBACK"):
        with raises("55000", "in a loop over a pull"):
            db.execute(handle(query.format(""), ending))
        assert (db.column("TABLE seen"), group.summary().lag) == ([], 10)

    db.execute(handle(query.format("1"), "COMMIT"))
    db.execute(handle(query.format("8, '1 h'"), "COMMIT"))
    db.execute(handle(query.format(""), "COMMIT"))
    assert (db.column("TABLE seen"), group.states()) == (TEN, [(body, "leased") for body in TEN[1:9]])


@pytest.mark.parametrize("query", [
    "SELECT body FROM generate_series(1, 3) n, in_sql(1 + 0 * n)",
    "SELECT 'first' AS body UNION ALL SELECT body FROM in_sql(1)",
    "SELECT body FROM mq_pull('t', 'g', 1) UNION ALL SELECT body FROM in_sql(1) ORDER BY 1",
    "SELECT body FROM xmltable('/a/b' PASSING xmlelement(name a, xmlconcat(xmlelement(name b, as_array(2)), "
    "xmlelement(name b, as_array(2)))) COLUMNS body text PATH '.')"])
def test_nor_if_another_message_is_still_to_come(group, db, query):
    if "xml" in query and "libxml" not in db.value("SELECT setting FROM pg_config WHERE name = 'CONFIGURE'"):
        pytest.skip("the server has no XML")
    with raises("55000", "in a loop over a pull"):
        db.execute(handle(query, "COMMIT"))
    assert group.summary().lag == 10


@pytest.mark.parametrize("query", ["SELECT body, twos(3) FROM in_sql(1)",
                                   "SELECT body, twos(3) FROM mq_pull('t', 'g', 1)"])
def test_one_message_may_make_several_rows(group, db, query):
    db.execute(handle(query, "COMMIT"))
    assert (db.column("TABLE seen"), group.take()) == (["0"] * 3, TEN[1:])


@pytest.mark.parametrize("query", [
    "SELECT work(6)", "SELECT * FROM work(6)", "SELECT * FROM report()", "SELECT report()",
    "SELECT work(2 + 0 * g) FROM generate_series(1, 3) g", "SELECT work(n) FROM twos(3) n",
    "SELECT n FROM twos(3) n WHERE work(n) > 0", "SELECT work(twos(3))", "SELECT * FROM twos(3) n, work(n)",
    "SELECT work(), generate_series(1, 2)"])
def test_a_loop_may_commit_what_its_functions_have_finished(group, db, query):
    db.execute(loop(query, "COMMIT"))
    assert (db.column("TABLE seen"), group.take()) == (TEN[:6], TEN[6:])


@pytest.mark.parametrize("query", ["SELECT body FROM by_loop(4, '1 h')", "SELECT (in_sql(4, '1 h')).body"])
@pytest.mark.parametrize("undone, handled, leased", [("0", [], 0), ("1", ["0", "2", "3"], 4)])
def test_a_loop_ends_with_the_rollback_of_its_leases(group, db, query, undone, handled, leased):
    db.execute(handle(query, f"IF m.body = '{undone}' THEN ROLLBACK; ELSE COMMIT; END IF"))
    assert (db.column("TABLE seen"), group.take()) == (handled, TEN[leased:])


@pytest.mark.parametrize("kind", ["SCROLL", "NO SCROLL"])
@pytest.mark.parametrize("query", ["SELECT body FROM by_query({})", "SELECT (in_sql({})).body"])
def test_a_cursor_is_held_only_once_its_messages_were_read(group, db, kind, query):
    def hold(limit, fetched):
        db.execute(f"BEGIN; DECLARE c {kind} CURSOR WITH HOLD FOR {query.format(limit)}")
        for _ in range(fetched):
            db.execute("FETCH c")
        db.execute("COMMIT; CLOSE c")

    for limit, fetched in [(1, 0), (3, 0), (3, 1), (3, 2)]:
        with raises("55000", "cannot hold a cursor"):
            hold(limit, fetched)
        assert group.summary().lag == 10
    hold(1, 1)
    hold(3, 3)
    assert group.take() == TEN[4:]


@pytest.mark.parametrize("query", QUERIES)
def test_rows_that_were_read_ahead_go_with_their_savepoint(group, db, query):
    for arguments in ("", "3, '1 h'"):
        with db.transaction():
            db.execute(f"DECLARE c CURSOR FOR {query.format(arguments)}")
            with db.transaction(force_rollback=True):
                assert db.column("FETCH c") == ["0"]
            with raises("55000", "rolled back"), db.transaction():
                db.execute("FETCH c")
    assert group.take() == TEN


def test_they_outlast_a_later_savepoint(group, db):
    with db.transaction():
        db.execute("DECLARE c CURSOR FOR SELECT body FROM by_loop()")
        assert db.column("FETCH c") == ["0"]
        with db.transaction(force_rollback=True):
            assert db.column("FETCH c") == ["1"]
        assert db.column("FETCH ALL c") == TEN[2:]
    assert group.take() == []


def test_a_cursor_over_finished_work_goes_on_after_a_savepoint(group, db):
    with db.transaction():
        db.execute("DECLARE c CURSOR FOR SELECT work(n) FROM twos(3) n")
        with db.transaction(force_rollback=True):
            assert db.column("FETCH c") == [2]
        assert db.column("FETCH ALL c") == [2, 2]
    assert (db.column("TABLE seen"), group.take()) == (TEN[:4], TEN[4:])
