"""CALL mq_consume."""

import psycopg
import pytest
from consuming import BRIEF, LONG, PATIENCE, SOON, attempts, blocked, in_background
from harness import raises, wait_until

HANDLER = """
CREATE TABLE known (body text PRIMARY KEY);
CREATE TABLE handled (n serial, body text, attempt int, xid xid8 DEFAULT pg_current_xact_id());
CREATE FUNCTION handle(m mq_message) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO handled (body, attempt) VALUES (m.body, m.attempt);
    PERFORM mq_send('out', m.body);
    IF m.body = 'poison' OR (m.body = 'flaky' AND m.attempt < 3) THEN
        RAISE 'cannot digest %', m.body;
    ELSIF m.body = 'assert' THEN
        ASSERT false, 'cannot be';
    ELSIF m.body = 'stall' THEN
        PERFORM pg_advisory_xact_lock(1);
    END IF;
END $$;
SELECT mq_create_topic('out', 1);
"""


@pytest.fixture(autouse=True)
def handler(db):
    db.execute(HANDLER)


def handled(db):
    return db.column("SELECT body FROM handled ORDER BY n")


def test_each_message_is_handled_and_each_batch_committed(group):
    group.send(*"abcde")
    group.consume("handle", batch=2)
    assert group.db.column("SELECT string_agg(body, '' ORDER BY n) FROM handled GROUP BY xid ORDER BY 1") == [
        "ab", "cd", "e"]
    assert (group.take(), group.pending()) == ([], [])


def test_an_error_undoes_that_call_alone_and_nacks_the_message(subscribe):
    group = subscribe(retry_delays=[LONG])
    group.send("a", "poison", "assert", "b")
    group.consume("handle")
    assert handled(group.db) == group.db.column("SELECT body FROM mq.out") == ["a", "b"]
    assert sorted((row.body, row.state, row.reason) for row in group.pending()) == [
        ("assert", "retrying", "cannot be"), ("poison", "retrying", "cannot digest poison")]


def test_retries_end_in_success_or_a_dead_letter(subscribe):
    group = subscribe(max_attempts=3, retry_delays="{0}")
    group.send("poison", "flaky")
    group.consume("handle")
    assert group.db.rows("SELECT body, attempt FROM handled") == [("flaky", 3)]
    assert attempts(group.dead_letters()) == [("poison", 3)]


def test_a_deferred_constraint_fails_only_its_own_message(subscribe):
    group = subscribe(retry_delays=[LONG])
    group.db.execute("INSERT INTO known VALUES ('a'), ('b');"
                     "ALTER TABLE handled ADD FOREIGN KEY (body) REFERENCES known DEFERRABLE INITIALLY DEFERRED")
    group.send("a", "unknown", "b")
    group.consume("handle")
    assert (handled(group.db), group.states()) == (["a", "b"], [("unknown", "retrying")])
    assert "foreign key" in group.pending()[0].reason


def test_constraints_stay_deferred_within_each_call_and_no_longer(group):
    group.db.execute("""
        ALTER TABLE handled ADD FOREIGN KEY (body) REFERENCES known DEFERRABLE INITIALLY DEFERRED;
        CREATE TABLE checked_at_once (n int UNIQUE DEFERRABLE INITIALLY IMMEDIATE);
        INSERT INTO checked_at_once VALUES (1);
        CREATE FUNCTION child_first(m mq_message) RETURNS void LANGUAGE plpgsql AS $$
        BEGIN
            INSERT INTO handled (body) VALUES (m.body);
            INSERT INTO known VALUES (m.body);
            INSERT INTO checked_at_once VALUES (m.queue_offset + 2);
            BEGIN
                INSERT INTO checked_at_once VALUES (1);
            EXCEPTION WHEN unique_violation THEN
            END;
        END $$""")
    group.send("a", "b", "c")
    group.consume("child_first")
    assert (handled(group.db), group.pending()) == (["a", "b", "c"], [])


def test_in_an_ordered_group_nothing_overtakes_a_failed_message(subscribe):
    group = subscribe(queues=2, ordered=True, max_attempts=3, retry_delays="{0}")
    group.send("a", "flaky", "b", "poison", "c", queue=0)
    group.send("x", queue=1)
    group.consume("handle")
    assert [body for body in handled(group.db) if body != "x"] == ["a", "flaky", "b", "c"]
    assert (handled(group.db).count("x"), group.states()) == (1, [("poison", "dead")])


def test_in_a_broadcast_group_an_error_ends_the_call_and_loses_nothing(subscribe):
    group = subscribe(broadcast=True)
    group.send("a")
    for consumer in ("x", "y"):
        group.consume("handle", consumer=consumer)
    group.send("poison")
    with raises("P0001", "cannot digest"):
        group.consume("handle", consumer="x")
    assert (handled(group.db), group.take(consumer="x")) == (["a", "a"], ["poison"])


def test_it_waits_for_more_and_holds_no_lock_meanwhile(group, peer):
    call = blocked(group.db, peer, "consume", "handle", None)
    group.send("late")
    group.send("delayed", delay=BRIEF)
    wait_until(lambda: handled(group.db) == ["late", "delayed"], "both messages")
    group.seek(start="earliest")
    wait_until(lambda: len(handled(group.db)) == 4, "the replay")
    peer.db.cancel()
    with raises("57014"):
        call.result(PATIENCE)
    assert group.take() == []


def test_idle_exit_is_not_early(group):
    start = group.now()
    group.consume("handle", SOON)
    assert group.now() >= start + SOON


def test_cancelling_a_handler_undoes_the_batch_and_is_no_attempt(group, peer):
    group.db.execute("SELECT pg_advisory_lock(1)")
    group.send("a", "b", "c", "stall")
    call = in_background(peer.consume, "handle", batch=2)
    wait_until(lambda: group.db.value("SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND NOT granted"))
    peer.db.cancel()
    with raises("57014"):
        call.result(PATIENCE)
    assert (handled(group.db), attempts(group.pull())) == (["a", "b"], [("c", 1), ("stall", 1)])


def test_several_calls_share_the_work_exactly_once(subscribe, connect):
    group = subscribe(queues=4)
    texts = [f"{number:04}" for number in range(1000)]
    group.send(*texts)
    for call in [in_background(group.on(connect()).consume, "handle", batch=7) for _ in range(3)]:
        call.result(PATIENCE)
    assert sorted(handled(group.db)) == texts


def test_the_handler_is_a_name_and_never_sql(group):
    group.db.execute('CREATE SCHEMA "My App"; ALTER FUNCTION handle SET SCHEMA "My App"')
    group.send("m")
    with raises("42883"):
        group.consume("handle")
    with pytest.raises(psycopg.Error):
        group.consume("""pg_typeof(1); DROP TABLE handled; SELECT pg_typeof""")
    assert group.pending() == []
    group.consume('"My App".handle')
    assert handled(group.db) == ["m"]


def test_it_needs_autocommit(group):
    group.send("m")
    with raises("2D000"), group.db.transaction():
        group.consume("handle")
    assert (handled(group.db), group.take()) == ([], ["m"])


@pytest.mark.parametrize("broadcast", [False, True])
def test_a_message_that_a_handler_has_deleted_is_not_handled(subscribe, broadcast):
    group = subscribe(broadcast=broadcast)
    group.db.execute("CREATE FUNCTION purge(m mq_message) RETURNS void LANGUAGE sql "
                     "AS $$DELETE FROM mq.t WHERE body = 'poison'; SELECT handle(m)$$")
    group.send("a", "poison", "b")
    group.consume("purge", consumer="c")
    assert handled(group.db) == ["a", "b"]


def test_a_handler_that_deletes_its_own_message_and_fails_is_retried(subscribe):
    group = subscribe(retry_delays=[LONG])
    group.db.execute("CREATE FUNCTION purge(m mq_message) RETURNS void LANGUAGE sql "
                     "AS $$DELETE FROM mq.t WHERE id = m.id; SELECT handle(m)$$")
    group.send("poison", "a")
    group.consume("purge")
    assert handled(group.db) == ["a"] and group.states() == [("poison", "retrying")]


@pytest.mark.parametrize("error", ["serialization_failure", "deadlock_detected"])
@pytest.mark.parametrize("broadcast", [False, True])
def test_a_conflict_undoes_the_batch_and_is_no_failure(subscribe, error, broadcast):
    group = subscribe(max_attempts=1, broadcast=broadcast)
    group.db.execute(f"""CREATE SEQUENCE tries; CREATE FUNCTION clash(m mq_message) RETURNS void LANGUAGE plpgsql AS $$
        BEGIN PERFORM handle(m); IF m.body = 'b' AND nextval('tries') <= 5 THEN RAISE {error}; END IF; END $$""")
    group.send(*"abc")
    group.consume("clash", consumer="c")
    assert group.db.rows("SELECT body, attempt FROM handled ORDER BY n") == [("a", 1), ("b", 1), ("c", 1)]
    assert (group.pending(), group.db.value("SELECT count(DISTINCT xid) FROM handled")) == ([], 1)


def test_a_commit_that_cannot_be_serialized_is_tried_again(subscribe, connect):
    group = subscribe(max_attempts=1)
    group.db.execute("""SET default_transaction_isolation = serializable;
        CREATE TABLE a (n int); CREATE TABLE b (n int);
        CREATE FUNCTION skew(m mq_message) RETURNS void LANGUAGE sql
        AS 'INSERT INTO b SELECT count(*) FROM a; SELECT pg_advisory_xact_lock(1)'""")
    group.send("m")
    rival = connect()
    rival.execute("SELECT pg_advisory_lock(1)")
    call = in_background(group.consume, "skew")
    wait_until(lambda: rival.value("SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND NOT granted"))
    rival.execute("BEGIN ISOLATION LEVEL SERIALIZABLE; INSERT INTO a SELECT count(*) FROM b; COMMIT")
    rival.execute("SELECT pg_advisory_unlock(1)")
    call.result(PATIENCE)
    assert (group.db.column("TABLE b"), group.pending()) == ([1], [])


def test_a_message_that_always_conflicts_fails_in_the_end(subscribe):
    group = subscribe(max_attempts=2, retry_delays="{0}")
    group.db.execute("""CREATE FUNCTION clash(m mq_message) RETURNS void LANGUAGE plpgsql AS $$
        BEGIN IF m.body LIKE 'bad%' THEN RAISE serialization_failure; END IF; PERFORM handle(m); END $$""")
    group.send("a", "bad 1", "b", "bad 2")
    group.consume("clash")
    assert group.db.rows("SELECT body, attempt FROM handled ORDER BY n") == [("a", 1), ("b", 1)]
    assert attempts(group.dead_letters()) == [("bad 1", 2), ("bad 2", 2)]

    fan = subscribe("fan", broadcast=True)
    with raises("40001"):
        fan.consume("clash", consumer="c")
    assert fan.take(consumer="c") == ["a", "bad 1", "b", "bad 2"]


def test_it_follows_a_rename_and_a_drop_fails_no_message(subscribe, connect):
    group = subscribe(max_attempts=1)
    call = blocked(group.db, group.on(connect()), "consume", "handle", None)
    group.db.execute("ALTER FUNCTION handle RENAME TO renamed")
    group.send("a")
    wait_until(lambda: handled(group.db) == ["a"], "the call under the new name")
    group.db.execute("DROP FUNCTION renamed")
    group.send("b")
    with raises("42883"):
        call.result(PATIENCE)
    assert attempts(group.pull()) == [("b", 1)]


@pytest.mark.parametrize("name, kind, body", [
    ("pg_temp.f", "FUNCTION {}(m mq_message) RETURNS void", "SELECT handle(m)"),
    ("f", "FUNCTION {}(m mq_message) RETURNS SETOF int", "SELECT handle(m); VALUES (1), (2)"),
    ("f", "PROCEDURE {}(INOUT m mq_message)", "SELECT handle(m); SELECT m")])
def test_any_routine_will_do_and_a_procedure_may_make_the_call(group, name, kind, body):
    group.db.execute(f"CREATE {kind.format(name)} LANGUAGE sql AS '{body}'")
    group.send("a", "b")
    group.db.execute(f"""DO $$ BEGIN FOR i IN 1..2 LOOP
                             CALL mq_consume('t', 'g', '{name}', batch => 1, idle_exit => '0'); COMMIT;
                         END LOOP; END $$""")
    assert handled(group.db) == ["a", "b"]
