"""Calls that fail, hang or die, and functions that cannot be called."""

import pytest

from handling import FAIL, HANG, MANY, ONE, Handled

TIMED_OUT = "the call took longer than handler_timeout"

DEFERRED = """
CREATE FUNCTION at_commit() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN IF NEW.body = 'bad' THEN {}; END IF; RETURN NULL; END $$;
CREATE CONSTRAINT TRIGGER at_commit AFTER INSERT ON seen INITIALLY DEFERRED
    FOR EACH ROW EXECUTE FUNCTION at_commit()"""


def test_a_failure_is_retried_and_then_dead(group, shape):
    group.send("a", "bad", "b").start(FAIL, shape)
    assert group.dead(1) == [("bad", "no good: bad", 2)]
    assert group.bodies() == ["a", "b"]
    row = group.until(handled=2, failed=2, last_error="no good: bad")
    assert row.last_error_at


def test_a_retry_comes_when_it_is_due(group):
    group.alter(retry_delays="{300 ms}").start(
        "IF m.attempt = 1 THEN RAISE 'later'; END IF; note := clock_timestamp() - m.stored_at >= '300 ms';")
    assert [(row.attempt, row.note) for row in group.send("a").seen(1)] == [(2, "true")]


def test_an_ordered_group_waits_behind_a_failure(group, shape):
    group.alter(ordered=True, max_attempts=5).send(*"abcdefg")
    group.start("IF m.body = 'c' AND m.attempt < 3 THEN RAISE 'later'; END IF;", shape)
    assert group.bodies(7) == list("abcdefg")


def test_a_failed_batch_is_tried_in_parts(group):
    good = [str(i) for i in range(63)]
    group.alter(max_attempts=1).send(*good[:20], "bad", *good[20:]).start(FAIL, MANY)
    assert group.dead(1) == [("bad", "no good: bad", 1)]
    assert [(row.body, row.attempt) for row in group.seen()] == [(body, 1) for body in good]
    assert group.calls() == 1 + 2 * 6


def test_a_handler_may_nack_or_delete_messages_of_its_batch(group):
    group.alter(ordered=True).send(*"abcd").start("""
        IF m.body = 'a' AND m.attempt = 1 THEN PERFORM mq_nack('t', 'g', m.id); RETURN; END IF;
        IF m.body = 'b' THEN DELETE FROM mq.t WHERE body = 'c'; END IF;""")
    assert group.bodies(3) == ["a", "b", "d"]


def test_a_key_keeps_its_order_when_a_handler_of_arrays_is_replaced_in_mid_run(group, db):
    group.alter(share_queues=True, batch=3)
    group.define("IF m.body = 'd' AND m.attempt = 1 THEN RAISE 'not yet'; END IF;", ONE, "public.single")
    db.execute("SELECT mq_send('t', body, key => 'k') FROM unnest('{a,b,c,d,e,f}'::text[]) body")
    group.start("PERFORM mq_alter_group('t', 'g', 'handler', 'public.single');", MANY)
    assert group.bodies(6) == list("abcdef")


def test_a_handler_that_drops_its_group_gets_no_more_of_the_batch(group):
    group.send("a", "bad", "b").start("IF m.body = 'a' THEN PERFORM mq_unsubscribe('t', 'g'); END IF;" + FAIL)
    assert group.bodies(1) == ["a"] and group.calls() == 1


def test_a_failed_call_that_dropped_its_group_ends_no_batch(group):
    group.send("bad", "b").start("IF m.body = 'bad' THEN PERFORM mq_unsubscribe('t', 'g'); END IF;" + FAIL)
    assert group.dead(1) == [("bad", "no good: bad", 2)]
    assert [(row.body, row.attempt) for row in group.seen(1)] == [("b", 1)]


@pytest.mark.parametrize("action, reason", [("RAISE 'too late'", "too late"), ("PERFORM pg_sleep(3600)", TIMED_OUT)])
def test_a_failure_at_commit_is_that_of_its_message(group, db, shape, action, reason):
    db.execute(DEFERRED.format(action))
    group.alter(handler_timeout="300 ms", max_attempts=1).send("a", "bad", "b").start(shape=shape)
    assert group.dead(1) == [("bad", reason, 1)]
    assert [(row.body, row.attempt) for row in group.seen(2)] == [("a", 1), ("b", 1)]


def test_a_call_that_hangs_is_a_failure(group, shape):
    group.alter(handler_timeout="300 ms", max_attempts=1).send("bad", "b").start(HANG, shape)
    assert group.dead(1) == [("bad", TIMED_OUT, 1)]
    assert group.bodies(1) == ["b"]


def test_the_timeout_is_for_one_call(group):
    group.alter(handler_timeout="500 ms").send(*range(12)).start("PERFORM pg_sleep(0.05);")
    assert group.until(handled=12).failed == 0


@pytest.mark.parametrize("then", ["EXIT", "NULL"])
def test_catching_the_timeout_does_not_help(group, then):
    group.alter(handler_timeout="300 ms", max_attempts=1).send("a", "bad", "b").start(f"""
        WHILE m.body = 'bad' LOOP
            BEGIN PERFORM pg_sleep(3600); EXCEPTION WHEN query_canceled THEN {then}; END;
        END LOOP;""")
    assert group.dead(1) == [("bad", TIMED_OUT, 1)]
    assert group.bodies(2) == ["a", "b"]


def test_terminating_the_process_is_a_failure_of_that_message(group, db):
    group.alter(max_attempts=1).send("a", "bad", "b").start(HANG)
    db.execute("SELECT pg_terminate_backend(%s)", group.blocked())
    (letter,) = group.dead(1)
    assert letter.body == "bad" and "terminating" in letter.reason
    assert [(row.body, row.attempt) for row in group.seen(2)] == [("a", 1), ("b", 1)]
    group.until(handled=2, failed=1)


def test_a_handler_that_ends_its_process_holds_up_no_other_message(group, shape):
    group.send("a", "bad", "b").start(
        "IF m.body = 'bad' THEN PERFORM pg_terminate_backend(pg_backend_pid()), pg_sleep(60); END IF;", shape)
    assert [(letter.body, letter.attempt) for letter in group.dead(1)] == [("bad", 2)]
    assert [(row.body, row.attempt) for row in group.seen(2)] == [("a", 1), ("b", 1)]


def test_cancelling_undoes_the_batch_and_is_no_attempt(group, db):
    group.alter(max_attempts=1).send("a", "b").start(
        "IF currval('calls') = 2 THEN PERFORM pg_sleep(3600); END IF;")
    db.execute("SELECT pg_cancel_backend(%s)", group.blocked())
    assert [(row.body, row.attempt) for row in group.seen(2)] == [("a", 1), ("b", 1)]


def test_a_handler_that_cancels_itself_does_not_do_so_for_ever(group):
    group.send("bad", "a").start("IF m.body = 'bad' THEN RAISE query_canceled; END IF;")
    assert group.dead(1)[0].body == "bad"
    assert group.bodies(1) == ["a"]


def test_attempts_go_on_record_only_while_that_is_needed(group, db):
    db.execute(DEFERRED.format("RAISE 'too late'"))
    group.start(shape=MANY).send(*"abc").seen(3)
    group.send("d", "bad", "e").dead(1)
    group.until(state="idle", handled=5)
    assert [row.note for row in group.send(*"fgh").seen(8)] == list("333" "11" "333")


def test_one_failed_commit_is_not_held_against_the_message(fault_cluster):
    group = Handled(fault_cluster).create(max_attempts=1).send("a").define()
    fault_cluster.configure({"mqstore.max_handler_workers": 0})
    group.alter(handler="handle")
    fault_cluster.arm("commit_before", "error")
    fault_cluster.configure({"mqstore.max_handler_workers": 1})
    assert [(row.body, row.attempt) for row in group.seen(1)] == [("a", 1)]
    assert "commit_before" in group.row().last_error


def test_a_handler_may_hand_back_a_message_that_is_on_record(group):
    group.alter(max_attempts=1).send("a").start("""
        IF currval('calls') = 1 THEN RAISE query_canceled; END IF;
        IF m.attempt = 1 THEN PERFORM mq_release('t', 'g', m.id); RETURN; END IF;""")
    assert [(row.body, row.attempt) for row in group.seen(1)] == [("a", 2)]


def test_a_handler_that_crashes_the_server_ends_as_a_dead_letter(cluster):
    group = Handled(cluster).create(max_attempts=1, retry_delays="{0}").send("a", "bad", "b")
    cluster.expect_crash()
    since = cluster.log_position()
    group.start("IF m.body = 'bad' THEN EXECUTE format('COPY (SELECT) TO PROGRAM ''kill -9 %s''', pg_backend_pid());"
                "END IF;")
    cluster.wait_for_log(r"(?s)(reinitializing.*ready to accept.*){2}", since)
    cluster.wait_ready()
    assert group.dead(1)[0].body == "bad"
    assert group.bodies(2) == ["a", "b"]
    assert cluster.log(since).count("terminated by signal 9") == 2


@pytest.mark.parametrize("harm, cure, problem", [
    ("DROP FUNCTION app.handle", ONE.format(name="app.handle", before=""), "does not exist"),
    ("REVOKE ALL ON FUNCTION app.handle FROM PUBLIC", "GRANT ALL ON FUNCTION app.handle TO PUBLIC", "may not execute"),
    ("REVOKE ALL ON SCHEMA app FROM PUBLIC", "GRANT USAGE ON SCHEMA app TO PUBLIC", "may not execute"),
])
def test_a_broken_handler_keeps_its_backlog(group, db, role, harm, cure, problem):
    db.execute(f"CREATE SCHEMA app; GRANT USAGE ON SCHEMA app TO PUBLIC; ALTER TABLE mq.t OWNER TO {role()}")
    group.alter(max_attempts=1).start(name="app.handle").send("a").until(handled=1, state="idle")
    db.execute(harm)
    assert group.row().state == "broken" and problem in group.row().last_error
    first = group.send("b", "c").until(lambda row: row.last_error_at)
    group.until(lambda row: row.last_error_at > first.last_error_at, state="broken", failed=0)
    backlog = group.row("mq_groups")
    assert (backlog.lag, backlog.retrying, backlog.dead) == (2, 0, 0)
    db.execute(cure)
    assert [(row.body, row.attempt) for row in group.seen(3)] == [("a", 1), ("b", 1), ("c", 1)]


def test_a_function_dropped_in_mid_batch_fails_no_message(group, db):
    db.execute("SELECT pg_advisory_lock(7)")
    group.alter(max_attempts=1).send(*"abc").start("PERFORM pg_advisory_xact_lock_shared(7);").blocked("advisory")
    db.execute("DROP FUNCTION handle; SELECT")
    db.execute("SELECT pg_advisory_unlock(7)")
    group.until(lambda row: row.last_error_at, state="broken")
    assert group.define().bodies(3) == list("abc")
    assert group.dead() == []


def test_an_error_outside_the_call_is_shown_and_fails_no_message(group, db, role):
    owner = role()
    db.execute(f"ALTER TABLE mq.t OWNER TO {owner}; ALTER ROLE {owner} SET default_transaction_read_only = on")
    group.alter(max_attempts=1).start().send("a").until(lambda row: "read-only" in (row.last_error or ""), failed=0)
    db.execute(f"ALTER ROLE {owner} RESET ALL")
    db.execute("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename = %s", [owner])
    assert group.bodies(1) == ["a"]


def test_only_readers_of_the_topic_see_its_errors(group, db, connect, role):
    group.start(FAIL).send("bad secret").until(failed=2)
    name = role()
    stranger = Handled(connect(user=name))
    assert stranger.db.rows("SELECT * FROM mq_handlers") == []
    db.execute(f"GRANT pg_monitor TO {name}")
    assert stranger.row().last_error is None and stranger.row().failed == 2
    db.execute(f"GRANT SELECT ON mq.t TO {name}")
    assert stranger.row().last_error == "no good: bad secret"


def test_a_conflict_is_no_failure_of_the_batchs_messages(group, db, dbname, connect, shape):
    db.execute(f"""ALTER DATABASE {dbname} SET default_transaction_isolation = 'repeatable read';
                   CREATE TABLE total AS SELECT 0 AS n""")
    rival = connect()
    with rival.transaction():
        rival.execute("UPDATE total SET n = n + 100")
        group.alter(max_attempts=1).send(*"abc").start("UPDATE total SET n = n + 1;", shape).blocked("transactionid")
    assert group.until(lambda row: row.handled + row.failed == 3).failed == 0
    assert (group.bodies(), db.value("TABLE total")) == (list("abc"), 103)


@pytest.mark.parametrize("error", ["serialization_failure", "deadlock_detected"])
def test_a_message_that_always_conflicts_fails_in_the_end(group, error):
    group.send("a", "bad", "b").start(f"IF m.body = 'bad' THEN RAISE {error}; END IF;")
    assert [letter[:2] for letter in group.dead(1)] == [("bad", error)]
    assert group.bodies(2) == ["a", "b"]
    group.until(failed=2)


def test_calls_that_all_hang_do_not_keep_their_transaction(group, shape):
    group.alter(handler_timeout="200 ms", max_attempts=1).send(*["bad"] * 50).start(HANG, shape)
    group.dead(1)
    group.alter(paused=True)
    assert group.until(pids=[]).failed < 50
