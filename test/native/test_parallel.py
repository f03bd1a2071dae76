"""Reads in parallel plans give a serial plan's rows, and changes there are refused."""

import pytest

from harness import raises
from plans import explain, store_scan

COUNT = 30_000
SUM = "SELECT count(*), sum(body::int) FROM mq.t"


def workers(db, query):
    return sum(node.get("Workers Launched", 0) for node in explain(db, query))


@pytest.fixture
def db(connect):
    db = connect()
    db.execute("SELECT mq_create_topic('t', 5), mq_create_topic('u'), mq_subscribe('t', 'g')")
    db.execute(f"SELECT count(mq_send('t', n::text, n % 50, (n % 3)::text)) FROM generate_series(1, {COUNT}) n")
    db.execute("CREATE TABLE numbers AS SELECT generate_series(1, 2000) AS n; ANALYZE numbers")
    db.execute("""SET parallel_setup_cost = 0; SET parallel_tuple_cost = 0; SET min_parallel_table_scan_size = 0;
                  SET parallel_leader_participation = off""")
    return db


def test_a_large_scan_is_parallel(db):
    db.execute("DELETE FROM mq.t WHERE key = '7'")
    for query in (SUM, SUM + " WHERE tag = '1'", SUM + " WHERE queue IN (1, 3) AND queue_offset < 3000",
                  SUM + " JOIN numbers ON body::int = n",
                  f"SELECT sum(count + sum) FROM generate_series(1, 3) n LEFT JOIN ({SUM} GROUP BY tag) s ON n > 0"):
        assert store_scan(db, query)["Parallel Aware"] and workers(db, query) > 0, query
        parallel = db.row(query)
        with db.transaction():
            db.execute("SET LOCAL max_parallel_workers_per_gather = 0")
            assert parallel == db.row(query), query
    assert db.column("SELECT body::int FROM mq.t WHERE log_offset > 0 AND tag = '0'") == [
        n for n in range(3, COUNT + 1, 3) if n % 50 != 7]
    assert workers(db, "TABLE mq.t") == 0


def test_a_read_leaves_the_rest_of_its_statement_parallel(db):
    db.execute("BEGIN; SELECT mq_send('t', '1', 'own')")
    for source in ("mq.t WHERE key = 'own'", "mq_find_key('t', 'own')", "mq_messages('t', max_messages => 1)",
                   "mq_uncommitted('t')", "mq_trace('t', 'none') FULL JOIN (SELECT) one ON true",
                   "mq_pending('t') FULL JOIN (SELECT) one ON true",
                   "mq_dead_letters('t', 'g') FULL JOIN (SELECT) one ON true"):
        query = f"SELECT (SELECT count(*) FROM numbers) + (SELECT count(*) FROM {source})"
        assert workers(db, query) > 0 and db.value(query) == 2001, source


@pytest.mark.parametrize("change, more", [("SELECT mq_send('t', '5')", 1), ("DELETE FROM mq.t WHERE body = '5'", -1)])
def test_own_changes_count_in_new_and_cached_plans(db, change, more):
    db.execute(f"""PREPARE total AS {SUM}; EXECUTE total;
                   CREATE FUNCTION size(int) RETURNS bigint STABLE PARALLEL SAFE LANGUAGE plpgsql
                   AS 'BEGIN RETURN (SELECT count(*) FROM mq.t WHERE key = $1::text); END'""")
    wrapped = "SELECT sum(size(n)) FROM numbers WHERE n < 3"
    db.execute("BEGIN; SELECT mq_send('u', 'another topic'); SAVEPOINT s")
    db.execute(change)
    for query in (SUM, "EXECUTE total"):
        assert db.row(query) == (COUNT + more, COUNT * (COUNT + 1) // 2 + 5 * more)
    with raises("25000", "PARALLEL RESTRICTED"):
        db.execute(wrapped)
    db.execute("ROLLBACK TO s")
    assert workers(db, "EXECUTE total") > 0 and db.value(wrapped) == 2 * COUNT // 50


@pytest.mark.parametrize("in_leader", [False, True])
def test_changes_are_refused(db, in_leader):
    db.execute(f"SET max_parallel_workers = {0 if in_leader else 8}")
    for call in ("mq_send('t', 'x')", "mq_send_once('t', 'k', 'x')", "mq_pull('t', 'g')", "mq_erase('t', 1)",
                 "mq_pull('t', 'g', lease => '1 min')", "mq_ack('t', 'g', mq_id('k'))", "mq_cancel('t', mq_id('k'))",
                 "mq_seek('t', 'g', 'latest')", "mq_subscribe('t', 'h')", "mq_alter_topic('t', 'retention', '1 h')",
                 "mq_create_topic('v')", "mq_drop_topic('u')", "mq_expire()"):
        db.execute(f"""CREATE OR REPLACE FUNCTION change(int) RETURNS int PARALLEL SAFE LANGUAGE plpgsql
                       AS $$ BEGIN PERFORM {call}; RETURN 1; END $$""")
        db.execute("BEGIN; SELECT mq_send('t', 'the topic is open')")
        with raises("25000"):
            db.execute("SELECT sum(change(n)) FROM numbers")
        db.execute("ROLLBACK")
    assert db.row("SELECT messages, lag FROM mq_topics JOIN mq_groups USING (topic)") == (COUNT, COUNT)
