"""A pull consumes the rows that its statement reads, once each, whatever the statement does between them."""

import contextlib

import pytest

from consuming import LONG, PATIENCE, Group, attempts, blocked, bodies, in_background
from harness import raises, wait_until

TEN = [str(number) for number in range(10)]

ONE_ROW = {
    "limit": "SELECT * FROM {pull} LIMIT 1",
    "select list": "SELECT {pull} LIMIT 1",
    "expanded select list": "SELECT ({pull}).* LIMIT 1",
    "exists": "SELECT EXISTS (SELECT FROM {pull})",
    "scalar subquery": "SELECT (SELECT body FROM {pull} LIMIT 1)",
    "cte": "WITH m AS (SELECT * FROM {pull}) SELECT body FROM m LIMIT 1",
    "insert": "CREATE TABLE got AS SELECT body FROM {pull} LIMIT 1",
    "select into": "DO $$ DECLARE m mq_message; BEGIN SELECT * INTO m FROM {pull}; END $$",
    "assignment": "DO $$ DECLARE b text; BEGIN b := body FROM {pull} LIMIT 1; END $$",
    "sql function": "CREATE FUNCTION f() RETURNS text LANGUAGE sql AS $$ SELECT body FROM {pull} $$; SELECT f()",
    "view": "CREATE VIEW v AS SELECT * FROM {pull}; SELECT * FROM v LIMIT 1",
    "barrier view": "CREATE VIEW v WITH (security_barrier) AS SELECT * FROM {pull}; SELECT * FROM v LIMIT 1",
    "update": "CREATE TABLE got AS SELECT '' AS b; UPDATE got SET b = body FROM (SELECT * FROM {pull} LIMIT 1) m",
    "merge": "CREATE TABLE got (b text); MERGE INTO got USING (SELECT * FROM {pull} LIMIT 1) m ON false "
             "WHEN NOT MATCHED THEN INSERT VALUES (body)",
    "prepared": "PREPARE p AS SELECT * FROM {pull} LIMIT 1; EXECUTE p",
    "fetch": "BEGIN; DECLARE c CURSOR FOR SELECT * FROM {pull}; FETCH c; COMMIT",
    "scrollable": "BEGIN; DECLARE c SCROLL CURSOR FOR SELECT * FROM {pull}; FETCH c; FETCH FIRST c; COMMIT",
    "open and fetch": "DO $$ DECLARE c refcursor; m record; BEGIN OPEN c FOR SELECT * FROM {pull}; FETCH c INTO m; "
                      "END $$",
}


@pytest.mark.parametrize("lease", ["NULL", "'1 h'"])
@pytest.mark.parametrize("form", ONE_ROW)
def test_one_row_read_leaves_nine(group, form, lease):
    group.send(*TEN)
    group.db.execute(ONE_ROW[form].format(pull=f"mq_pull('t', 'g', lease => {lease})"))
    assert group.states() == ([] if lease == "NULL" else [("0", "leased")])
    assert group.summary().lag == 9
    assert attempts(group.pull()) == [(body, 1) for body in TEN[1:]]


@pytest.mark.parametrize("statement", [
    "DO $$ DECLARE m record; BEGIN EXECUTE $q$ SELECT * FROM mq_pull('t', 'g', 4) $q$ INTO m; END $$",
    "BEGIN; DO $$ DECLARE m record; BEGIN FOR m IN SELECT * FROM mq_pull('t', 'g', 4) LOOP EXIT; END LOOP; END $$; END",
    "SELECT * FROM ROWS FROM (mq_pull('t', 'g', 4), generate_series(1, 1)) LIMIT 1"])
def test_what_the_server_reads_ahead_is_consumed(group, statement):
    group.send(*TEN)
    group.db.execute(statement)
    assert group.take() == TEN[4:]


def test_an_open_cursor_keeps_no_message_from_other_leases(group, peer):
    group.send(*TEN)
    with group.db.transaction():
        group.db.execute("DECLARE c CURSOR FOR SELECT body FROM mq_pull('t', 'g', lease => '1 h')")
        assert group.db.column("FETCH 2 c") == ["0", "1"]
        assert peer.take(3, LONG) == ["2", "3", "4"]
        assert group.db.column("FETCH ALL c") == TEN[5:]


def test_a_remover_waits_only_for_the_rows_that_were_read(group, peer):
    group.send(*TEN)
    with group.db.transaction():
        group.db.execute("DECLARE c CURSOR FOR SELECT body FROM mq_pull('t', 'g')")
        assert group.db.column("FETCH 2 c") == ["0", "1"]
        peer.db.execute("SET lock_timeout = '100ms'")
        assert peer.db.column("DELETE FROM mq.t WHERE body = '2' RETURNING body") == ["2"]
        with raises("55P03"):
            peer.db.execute("DELETE FROM mq.t WHERE body = '1'")
        assert group.db.column("FETCH 2 c") == ["3", "4"]


def test_a_remover_is_exact_after_many_pulls(subscribe, peer):
    group = subscribe(queues=40)
    for queue in range(40):
        group.send("pulled", "unread", queue=queue)
    with group.db.transaction():
        assert [group.take(1) for _ in range(40)] == [["pulled"]] * 40
        peer.db.execute("SET lock_timeout = '100ms'")
        assert peer.db.execute("DELETE FROM mq.t WHERE body = 'unread'").rowcount == 40


def test_two_open_pulls_share_the_messages(group):
    group.send(*TEN)
    with group.db.transaction():
        for name in "ab":
            group.db.execute(f"DECLARE {name} CURSOR FOR SELECT body FROM mq_pull('t', 'g')")
        assert [group.db.value(f"FETCH {name}") for name in "aabbaba"] == TEN[:7]
    assert group.take() == TEN[7:]


# Rescans

@pytest.mark.parametrize("query", [
    "SELECT n, body FROM generate_series(1, 3) n LEFT JOIN mq_pull('t', 'g', 2) m ON body <> n || 'x'",
    "SELECT n, unnest(ARRAY(SELECT body FROM mq_pull('t', 'g', 2) WHERE n > 0)) FROM generate_series(1, 3) n",
    "SELECT n, body FROM generate_series(1, 3) n, "
    "LATERAL (SELECT body FROM mq_pull('t', 'g', 2) WHERE body <> n || 'x' OFFSET 0) m",
    "SELECT n, body FROM generate_series(1, 3) n, "
    "LATERAL (SELECT body FROM mq_pull('t', (SELECT 'g'), 2) WHERE body <> n || 'x' OFFSET 0) m",
    "WITH RECURSIVE r (n, body) AS (SELECT 0, '0' UNION ALL "
    "SELECT n + 1, m.body FROM r, mq_pull('t', 'g', 2) m WHERE n < 3 AND r.body = '0') SELECT * FROM r WHERE n > 0"])
def test_a_rescan_shows_the_same_rows_and_pulls_nothing(group, query):
    group.send(*TEN)
    group.db.execute("SET enable_material = off")
    assert sorted(group.db.execute(query).fetchall()) == [(n, body) for n in (1, 2, 3) for body in "01"]
    assert group.take() == TEN[2:]


def test_a_rescan_goes_on_where_an_earlier_scan_stopped(group):
    group.send(*TEN)
    assert group.db.column("SELECT (SELECT body FROM mq_pull('t', 'g') WHERE body::int >= n LIMIT 1) "
                           "FROM unnest('{1,0,3,2}'::int[]) n") == ["1", "0", "3", "2"]
    assert group.take() == TEN[4:]


def test_the_partitions_of_a_table_share_the_rows_of_a_hashed_subquery(group):
    group.send(*TEN)
    group.db.execute("""CREATE TABLE p (body text) PARTITION BY LIST (body);
        CREATE TABLE p0 PARTITION OF p FOR VALUES IN ('0', '8'); CREATE TABLE p1 PARTITION OF p DEFAULT;
        INSERT INTO p VALUES ('0'), ('8'), ('1'), ('9')""")
    assert group.db.column("SELECT body FROM p WHERE body NOT IN (SELECT body FROM mq_pull('t', 'g', 2))") == ["8", "9"]
    assert group.take() == TEN[2:]


@pytest.mark.parametrize("pull", ["body FROM mq_pull(topic, 'g', 1)", "(mq_pull(topic, 'g', 1)).body"])
def test_an_update_that_meets_a_changed_row_does_not_pull_for_it_twice(group, peer, pull):
    group.send(*TEN)
    group.db.execute("CREATE TABLE latest AS SELECT 't' AS topic, '' AS got")
    peer.update = lambda: peer.db.column(f"UPDATE latest SET got = (SELECT {pull}) RETURNING got")
    with group.db.transaction():
        group.db.execute("UPDATE latest SET got = 'other'")
        updating = blocked(group.db, peer, "update")
    with raises("40001", "concurrent update"):
        updating.result(PATIENCE)
    assert (peer.update(), group.take()) == (["0"], TEN[1:])


@pytest.mark.parametrize("query", [
    "SELECT body FROM (SELECT * FROM mq_pull('t', 'g')) m LIMIT 1 FOR UPDATE SKIP LOCKED",
    "SELECT body FROM mq_pull('t', 'g') JOIN accounts USING (topic) LIMIT 1 FOR UPDATE OF accounts"])
def test_a_statement_that_locks_rows_stops_early_too(group, query):
    group.send(*TEN)
    group.db.execute("CREATE TABLE accounts AS SELECT 't' AS topic; ANALYZE accounts")
    assert (group.db.column(query), group.take()) == (["0"], TEN[1:])


@pytest.mark.parametrize("method", ["nestloop", "hashjoin", "mergejoin"])
def test_a_locked_row_is_rechecked_against_the_message_that_it_was_joined_to(group, peer, method):
    group.send(*TEN)
    group.db.execute("CREATE TABLE accounts AS SELECT n::text AS name, 0 AS total FROM generate_series(0, 2) n")
    peer.db.execute(f"SET enable_nestloop = off; SET enable_hashjoin = off; SET enable_mergejoin = off;"
                    f"SET enable_{method} = on")
    peer.lock = lambda: peer.db.rows("SELECT body, total FROM mq_pull('t', 'g', 3) JOIN accounts ON name = body "
                                     "WHERE total < 2 FOR UPDATE OF accounts")
    with group.db.transaction():
        group.db.execute("UPDATE accounts SET total = name::int % 2 + 1")
        locking = blocked(group.db, peer, "lock")
    assert (sorted(locking.result(PATIENCE)), group.take()) == ([("0", 1), ("2", 1)], TEN[3:])


@pytest.mark.parametrize("query", [
    "SELECT array_agg((m).body) FROM generate_series(2, 4) n "
    "LEFT JOIN (SELECT mq_pull('t', 'g', 2) m) s ON n > length((m).body) GROUP BY n",
    "SELECT ARRAY(SELECT (mq_pull('t', 'g', 2)).body WHERE n > 0) FROM generate_series(1, 3) n"])
def test_a_pull_in_the_select_list_of_a_subquery_is_rescanned_too(group, query):
    group.send(*TEN)
    group.db.execute("SET enable_material = off")
    assert ([sorted(row) for row in group.db.column(query)], group.take()) == ([TEN[:2]] * 3, TEN[2:])


@pytest.mark.parametrize("query", [
    "WITH w AS MATERIALIZED (SELECT {} AS is_on) "
    "SELECT body FROM (SELECT (mq_pull('t', 'g', 2)).* WHERE random() < 2 AND (TABLE w)) s",
    "SELECT body FROM (SELECT (mq_pull('t', 'g', 2)).* WHERE random() < 2 * {}::int) s",
    "SELECT body FROM (SELECT (mq_pull('t', 'g', 2)).* WHERE nextval('calls') = {}::int) s",
    "SELECT body FROM generate_series({0}::int, {0}::int) n "
    "LEFT JOIN LATERAL (SELECT (mq_pull('t', 'g', 2)).* WHERE n > 0) s ON true",
    "SELECT body FROM generate_series({0}::int, {0}::int) n, "
    "LATERAL (SELECT (mq_pull('t', 'g', 2 + 0 * n)).* WHERE n + random() >= (SELECT 1)) s"])
@pytest.mark.parametrize("wanted", [False, True])
def test_the_condition_of_a_select_list_comes_before_its_pull(group, query, wanted):
    group.send(*TEN)
    group.db.execute("CREATE SEQUENCE calls")
    shown = [body for body in group.db.column(query.format(wanted)) if body]
    assert (shown, group.take()) == (TEN[:2 * wanted], TEN[2 * wanted:])


def test_other_arguments_pull_again(group):
    group.send(*TEN)
    assert group.db.rows("SELECT n, body FROM generate_series(1, 2) n, mq_pull('t', 'g', n)") == [
        (1, "0"), (2, "1"), (2, "2")]


@pytest.mark.parametrize("query", [
    "SELECT body FROM workers, mq_pull(topic, 'g', 1)",
    "SELECT body FROM workers, mq_pull(topic, 'g', 1, '1 h') WITH ORDINALITY",
    "SELECT body FROM workers LEFT JOIN mq_next(topic, 'g', '1 h') ON true",
    "SELECT body FROM workers, mq_pull(topic, 'g', 1) FOR UPDATE OF workers",
    "SELECT body FROM workers, ROWS FROM (mq_pull(topic, 'g', 1), generate_series(1, 1))",
    "SELECT body FROM workers, LATERAL (SELECT * FROM mq_pull(topic, 'g', 1)) m",
    "SELECT body FROM workers, LATERAL (SELECT * FROM mq_pull(topic, 'g') LIMIT 1) m",
    "SELECT body FROM workers, LATERAL (SELECT (mq_pull(topic, 'g', 1)).*) m",
    "SELECT body FROM workers, LATERAL (SELECT max(body) AS body FROM mq_pull(topic, 'g', 1)) m",
    "SELECT body FROM workers, LATERAL (SELECT body FROM mq_pull(topic, 'g', 1) "
    "UNION ALL SELECT body FROM mq_pull(topic, 'none', 1)) m",
    "SELECT body FROM workers, unnest(ARRAY(SELECT body FROM mq_pull(topic, 'g', 1))) body",
    "SELECT body FROM workers, wrapper(topic)"])
def test_outer_rows_with_equal_arguments_do_not_share_a_message(group, query):
    group.send(*TEN)
    group.db.execute("""SELECT mq_subscribe('t', 'none', tags => '{none}');
        CREATE TABLE workers AS SELECT 't' AS topic FROM generate_series(1, 100); ANALYZE workers;
        CREATE FUNCTION wrapper(topic text) RETURNS SETOF mq_message LANGUAGE sql
            AS $$ SELECT * FROM mq_pull(topic, 'g', 1) $$""")
    assert [body for body in group.db.column(query) if body] == TEN


def test_a_lateral_read_may_still_be_cached(group):
    group.db.execute("CREATE TABLE wanted AS SELECT 'k' AS key FROM generate_series(1, 100); ANALYZE wanted")
    assert "Memoize" in "".join(group.db.column("EXPLAIN SELECT body FROM wanted w, mq_find_key('t', w.key)"))


def test_a_large_pull_needs_no_temporary_file(group):
    group.db.execute("SELECT count(mq_send('t', repeat('x', 1000))) FROM generate_series(1, 2000)")
    group.db.execute("SET work_mem = '64kB'; SET temp_file_limit = 0")
    assert group.db.value("SELECT sum(length(body)) FROM mq_pull('t', 'g', 2000)") == 2_000_000


# Savepoints, nacks and seeks between the rows

@pytest.mark.parametrize("lease", ["NULL", "'1 h'"])
@pytest.mark.parametrize("before", [0, 1])
def test_rows_belong_to_the_savepoint_in_which_they_were_read(subscribe, lease, before):
    group = subscribe(queues=2)
    group.send("a1", "a2", "a3", queue=0)
    group.send("b1", "b2", queue=1)
    with group.db.transaction():
        group.db.execute(f"DECLARE c CURSOR FOR SELECT body FROM mq_pull('t', 'g', lease => {lease})")
        kept = [group.db.value("FETCH c") for _ in range(before)]
        with group.db.transaction(force_rollback=True):
            assert group.db.column("FETCH c") == [["a1", "a2"][before]]
        assert group.db.column("FETCH ALL c") == ["b1", "b2"]
        assert group.db.value("SELECT count(*) FROM pg_locks WHERE locktype = 'userlock' AND pid = pg_backend_pid()")
    assert kept + group.take() == ["a1", "a2", "a3"]


@pytest.mark.parametrize("query", [
    "SELECT body FROM mq_pull('t', 'g') ORDER BY body",
    "SELECT body FROM mq_next('t', 'g', '1 h', max_messages => 9) ORDER BY body",
    "SELECT body FROM ROWS FROM (mq_pull('t', 'g'), generate_series(1, 3))",
    "SELECT body FROM (SELECT * FROM mq_pull('t', 'g') LIMIT 2) s ORDER BY body",
    "SELECT body FROM mq_pull('t', 'g', 1), generate_series(1, 2) ORDER BY body",
    "SELECT first_value(body) OVER (ROWS BETWEEN CURRENT ROW AND 1 FOLLOWING) || left(lead(body) OVER (), 0) "
    "FROM mq_pull('t', 'g')",
    "SELECT unnest(array_agg(body)) FROM mq_pull('t', 'g')"])
@pytest.mark.parametrize("nested", [False, True])
def test_rows_that_were_read_ahead_go_with_their_savepoint(group, query, nested):
    group.send("1", "2", "3")
    with group.db.transaction():
        group.db.execute(f"DECLARE c CURSOR FOR {query}")
        with group.db.transaction(force_rollback=True):
            with group.db.transaction() if nested else contextlib.nullcontext():
                assert group.db.column("FETCH c") == ["1"]
        with raises("55000", "rolled back"), group.db.transaction():
            group.db.execute("FETCH c")
    assert group.take() == ["1", "2", "3"]


@pytest.mark.parametrize("query", [
    "SELECT body FROM mq_pull('t', 'g') LIMIT 5", "SELECT (mq_pull('t', 'g')).body",
    "SELECT body FROM mq_pull('t', 'g') UNION ALL SELECT body FROM mq_pull('t', 'g') WHERE false",
    "SELECT body FROM mq_pull('t', 'g') m WHERE EXISTS (SELECT WHERE m.body > '' OFFSET 0)"])
def test_a_cursor_that_keeps_no_rows_goes_on_after_a_savepoint(subscribe, query):
    group = subscribe(queues=2)
    group.send("a1", "a2", queue=0)
    group.send("b1", queue=1)
    with group.db.transaction():
        group.db.execute(f"DECLARE c CURSOR FOR {query}")
        with group.db.transaction(force_rollback=True):
            assert group.db.column("FETCH c") == ["a1"]
        assert group.db.column("FETCH ALL c") == ["b1"]
    assert group.take() == ["a1", "a2"]


def test_a_cursor_whose_rows_were_all_fetched_ends_after_a_savepoint(group):
    group.send("1")
    with group.db.transaction():
        group.db.execute("DECLARE c CURSOR FOR SELECT body FROM mq_pull('t', 'g') ORDER BY body")
        with group.db.transaction(force_rollback=True):
            assert group.db.column("FETCH c") == ["1"]
        assert group.db.column("FETCH c") == []
    assert group.take() == ["1"]


def test_rows_that_were_read_ahead_outlast_a_later_savepoint(group):
    group.send("1", "2", "3")
    with group.db.transaction():
        group.db.execute("DECLARE c CURSOR FOR SELECT body FROM mq_pull('t', 'g') ORDER BY body")
        with group.db.transaction():
            assert group.db.column("FETCH c") == ["1"]
        with group.db.transaction(force_rollback=True):
            assert group.db.column("FETCH c") == ["2"]
        assert group.db.column("FETCH ALL c") == ["3"]
    assert group.take() == []


def test_a_retry_that_is_rolled_back_does_not_come_twice(group):
    for message_id in group.lease("1", "2"):
        group.release(message_id)
    with group.db.transaction():
        group.db.execute("DECLARE c CURSOR FOR SELECT body FROM mq_pull('t', 'g')")
        with group.db.transaction(force_rollback=True):
            assert group.db.column("FETCH c") == ["1"]
        assert group.db.column("FETCH ALL c") == []
    assert group.take() == ["1", "2"]


def test_a_failing_block_for_each_row_stops_nothing(group):
    group.send(*map(str, range(100)))
    group.db.execute("""CREATE TABLE seen (body text);
        DO $$ DECLARE m record; BEGIN FOR m IN SELECT * FROM mq_pull('t', 'g', 100) LOOP
            BEGIN PERFORM 1 / 0; EXCEPTION WHEN division_by_zero THEN INSERT INTO seen VALUES (m.body); END;
        END LOOP; END $$""")
    assert (group.db.column("SELECT body::int FROM seen"), group.take()) == (list(range(100)), [])


@pytest.mark.parametrize("lease", ["NULL", "'1 h'"])
@pytest.mark.parametrize("answer", ["mq_nack('t', 'g', id, '0')", "mq_release('t', 'g', id)",
                                    "mq_nack('t', 'g', id, dead => true)"])
@pytest.mark.parametrize("order, seen", [("ordered", ["a1"]), ("ordered_by_key", ["a1", "b1"]),
                                         (None, ["a1", "a2", "b1", "b2"])])
def test_a_nack_stops_its_queue_or_key_and_never_feeds_its_pull(group, lease, answer, order, seen):
    if order:
        group.alter(order, True)
    for body in ("a1", "a2", "b1", "b2"):
        group.send(body, key=body[0])
    assert group.db.column(f"SELECT body, {answer} FROM mq_pull('t', 'g', lease => {lease})") == seen
    assert group.summary().lag == 4 - len(seen)


@pytest.mark.parametrize("call, left", [("mq_seek('t', 'g', start => 'earliest')", TEN),
                                        ("mq_seek('t', 'g', queue => 0, to_offset => 8)", ["8", "9"])])
def test_a_seek_ends_an_open_pull(group, call, left):
    group.send(*TEN)
    assert group.db.column(f"SELECT body, {call} FROM mq_pull('t', 'g')") == ["0"]
    assert group.take() == left


def test_so_does_dropping_the_group(group):
    group.send(*TEN)
    assert group.db.column("SELECT body, mq_unsubscribe('t', 'g') FROM mq_pull('t', 'g')") == ["0"]
    assert group.subscribe() and group.take() == TEN


def test_a_pull_outlives_a_change_of_its_filter(subscribe):
    group = subscribe(tags=["a"], filter="$.n > 0")
    group.send(*TEN, tag="a", headers='{"n": 1}')
    assert group.db.column("SELECT body, mq_subscribe('t', 'g', tags => ARRAY[body], filter => '$.n > 5') "
                           "FROM mq_pull('t', 'g')") == TEN


def test_a_nack_puts_back_what_was_pulled_ahead_of_a_redriven_message(subscribe, peer):
    group = subscribe(ordered=True)
    first, second = group.send("1", "2", "3", "4")[:2]
    for _ in range(2):
        group.nack(group.pull(1, LONG)[0].id, dead=True)
    with group.db.transaction():
        assert group.take() == ["3", "4"]
        assert peer.redrive(first) and peer.redrive(second)
        assert group.take() == ["1", "2"]
        assert group.nack(second, delay="0")
    assert group.take() == ["2", "3", "4"]


# The end of a transaction within a loop

def loop(query, ending):
    return f"""DO $$ DECLARE m record; BEGIN
                   FOR m IN {query} LOOP INSERT INTO seen VALUES (m.body); {ending}; END LOOP;
               END $$"""


QUERIES = ["SELECT * FROM mq_pull('t', 'g'{})", "SELECT (mq_pull('t', 'g'{})).*",
           "SELECT * FROM mq_pull('t', 'g'{}) ORDER BY body",
           "SELECT * FROM ROWS FROM (mq_pull('t', 'g'{}), generate_series(1, 1))"]


@pytest.mark.parametrize("ending", ["COMMIT", "ROLLBACK", "COMMIT AND CHAIN"])
@pytest.mark.parametrize("query", QUERIES)
def test_a_loop_cannot_end_the_transaction_of_its_pull(group, query, ending):
    group.send(*TEN)
    group.db.execute("CREATE TABLE seen (body text)")
    with raises("55000", "in a loop over a pull"):
        group.db.execute(loop(query.format(""), ending))
    assert (group.db.column("SELECT body FROM seen"), group.summary().lag) == ([], 10)

    group.db.execute(loop(query.format(", 1"), "COMMIT"))
    group.db.execute(loop(query.format(", lease => '1 h'"), "COMMIT"))
    assert group.db.column("SELECT body FROM seen") == TEN
    assert group.states() == [(body, "leased") for body in TEN[1:]]


@pytest.mark.parametrize("pull", ["mq_pull('t', 'g', 4, '1 h')", "mq_next('t', 'g', '1 h', max_messages => 4)"])
@pytest.mark.parametrize("undone, handled, leased", [("0", [], 0), ("1", ["0", "2", "3"], 4)])
def test_a_loop_ends_with_the_rollback_of_its_leases(group, pull, undone, handled, leased):
    group.send(*TEN)
    group.db.execute("CREATE TABLE seen (body text)")
    group.db.execute(f"""DO $$ DECLARE m record; BEGIN FOR m IN SELECT * FROM {pull} LOOP
        INSERT INTO seen VALUES (m.body); IF m.body = '{undone}' THEN ROLLBACK; ELSE COMMIT; END IF;
        END LOOP; END $$""")
    assert (group.db.column("TABLE seen"), group.take()) == (handled, TEN[leased:])


def test_a_rollback_spares_another_loop_whose_cursor_has_the_same_name(group):
    group.send(*TEN)
    group.db.execute("CREATE TABLE seen (n int)")
    group.db.execute("""DO $$ DECLARE
        pulled CURSOR FOR SELECT * FROM mq_pull('t', 'g', 2, '1 h');
        numbers CURSOR FOR SELECT generate_series(1, 3) n;
    BEGIN
        pulled := 'c'; numbers := 'c';
        FOR m IN pulled LOOP END LOOP;
        FOR r IN numbers LOOP ROLLBACK; INSERT INTO seen VALUES (r.n); COMMIT; END LOOP;
    END $$""")
    assert group.db.column("TABLE seen") == [1, 2, 3]


def test_a_loop_cannot_commit_several_pulls_of_one_message(group):
    group.send(*TEN)
    group.db.execute("CREATE TABLE seen (body text)")
    with raises("55000"):
        group.db.execute(loop("SELECT * FROM generate_series(1, 3) n, mq_pull('t', 'g', 1, NULL, n::text)", "COMMIT"))
    assert group.summary().lag == 10


@pytest.mark.parametrize("source, ending", [
    ("SELECT * FROM v", "COMMIT"), ("EXECUTE 'TABLE v'", "ROLLBACK"), ("c", "COMMIT"), ("TABLE v", "CALL finish()"),
    ("WITH p AS (TABLE v) TABLE p", "COMMIT"), ("SELECT unnest(ARRAY(SELECT body FROM v)) AS body", "COMMIT")])
def test_a_loop_is_refused_however_it_reaches_the_pull_or_the_end(group, source, ending):
    group.send(*TEN)
    group.db.execute("""CREATE TABLE seen (body text); CREATE VIEW v AS SELECT * FROM mq_pull('t', 'g');
                        CREATE PROCEDURE finish() LANGUAGE plpgsql AS 'BEGIN COMMIT; END'""")
    with raises("55000", "in a loop over a pull"):
        group.db.execute(loop(source, ending).replace("DECLARE", "DECLARE c CURSOR FOR TABLE v;"))
    assert (group.db.column("SELECT body FROM seen"), group.summary().lag) == ([], 10)


def test_a_loop_may_commit_what_its_functions_have_pulled_and_handled(group):
    group.send(*TEN)
    group.db.execute("""CREATE TABLE seen (body text);
        CREATE FUNCTION handle() RETURNS text LANGUAGE sql AS $$ SELECT max(body) FROM mq_pull('t', 'g', 2) $$""")
    group.db.execute(loop("SELECT handle() AS body FROM generate_series(1, 2)", "COMMIT"))
    assert (group.db.column("SELECT body FROM seen"), group.take()) == (["1", "3"], TEN[4:])


@pytest.mark.parametrize("limit, fetched, is_allowed", [(32, 0, False), (32, 1, False), (32, 11, False),
                                                        (1, 0, False), (1, 1, True)])
def test_a_cursor_is_held_only_once_its_one_row_was_read(group, limit, fetched, is_allowed):
    group.send(*TEN)
    group.db.execute(f"BEGIN; DECLARE c CURSOR WITH HOLD FOR SELECT * FROM mq_pull('t', 'g', {limit})")
    for _ in range(fetched):
        group.db.execute("FETCH c")
    if is_allowed:
        group.db.execute("COMMIT")
    else:
        with raises("55000", "cannot hold a cursor"):
            group.db.execute("COMMIT")
    assert group.take() == TEN[is_allowed:]


def test_a_cursor_with_hold_may_be_closed_before_the_commit(group):
    group.send(*TEN)
    group.db.execute("BEGIN; DECLARE c CURSOR WITH HOLD FOR SELECT * FROM mq_pull('t', 'g'); FETCH 3 c; CLOSE c; END")
    assert group.take() == TEN[3:]


# Messages that the filter rejects

@pytest.mark.parametrize("settings", [{"tags": ["refund"]}, {"filter": "$.kind == 1"},
                                      {"tags": ["refund"], "ordered": True}])
def test_a_waiter_passes_what_the_filter_rejects(subscribe, peer, settings):
    group = subscribe(queues=4, **settings)
    waiting = blocked(group.db, peer, "wait")
    group.send(*map(str, range(50)), tag="other")
    wait_until(lambda: group.summary().lag == 0, "lag 0", timeout=PATIENCE / 2)
    assert not waiting.done()
    group.send("wanted", tag="refund", headers='{"kind": 1}')
    assert waiting.result(PATIENCE) and group.take() == ["wanted"]


def test_a_short_wait_passes_them_too_and_they_hold_no_retention(cluster):
    group = Group(cluster.connect()).create(tags=["refund"])
    caches = Group(group.db, "caches").create(tags=["refund"], broadcast=True)
    caches.pull(consumer="one")
    group.send(*TEN, tag="other")
    assert not group.wait("0") and not caches.wait("0", consumer="one") and not caches.wait("0", consumer="new")
    assert [row.consumer for row in caches.offsets()] == ["one"]
    cluster.execute("SELECT mq_alter_topic('t', 'retention', '1 ms')")
    wait_until(lambda: cluster.execute("SELECT mq_expire()") or not group.stored())
    cluster.restart("kill")
    assert cluster.rows("SELECT DISTINCT lag, expired_unread FROM mq_groups") == [(0, 0)]


@pytest.mark.parametrize("member", [
    "SELECT mq_wait_any('{t}', 'g', '0')", "SELECT mq_next('t', 'g', '1 h')",
    "CALL mq_consume('t', 'g', 'work', idle_exit => '1 ms')", "SELECT mq_alter_group('t', 'g', 'handler', 'work')"])
def test_every_kind_of_member_passes_what_the_filter_rejects(subscribe, member):
    group = subscribe(queues=4, tags=["refund"])
    group.db.execute("CREATE FUNCTION work(m mq_message) RETURNS void LANGUAGE sql AS ''")
    group.send(*TEN, tag="other")
    group.db.execute(member)
    wait_until(lambda: group.summary().lag == 0, "lag 0", timeout=PATIENCE)


def test_a_filter_that_is_rolled_back_has_passed_nothing(group):
    group.send("m", tag="other")
    with group.undone():
        group.alter("tags", "{refund}")
        assert not group.wait("0")
    assert group.take() == ["m"]


# Expiry beside an open pull

@pytest.mark.parametrize("commits, missed", [(True, 7), (False, 10)])
def test_what_an_open_pull_has_is_missed_only_if_it_rolls_back(cluster, commits, missed):
    group = Group(cluster.connect()).create(keep_unread=False)
    group.send(*TEN)
    with group.db.transaction(force_rollback=not commits):
        assert bodies(group.pull(3)) == TEN[:3]
        cluster.execute("SELECT mq_alter_topic('t', 'retention', '1 ms')")
        expiry = in_background(wait_until, lambda: cluster.value("SELECT min_offset FROM mq_expire(), mq_queues") == 10)
        expiry.result(PATIENCE)
    assert group.summary().expired_unread == missed
    wait_until(lambda: 'messages of topic "t"' in cluster.log() and 'before group "g" read them' in cluster.log())
