"""DELETE, mq_erase and TRUNCATE in one session, and against others."""

import pytest
from consuming import BRIEF, LONG, PATIENCE, SOON, blocked, bodies, in_background
from harness import raises, wait_until
from removing import WAYS, Topic


@pytest.fixture
def t(db, group):
    return Topic(db)


@pytest.fixture
def other(peer):
    return Topic(peer.db)


@pytest.fixture(params=WAYS)
def way(request):
    return request.param


def wait_for_verdict(db):
    db.execute("SELECT mq_expire()")


def fill_every_state(t):
    """All have the key k."""
    t.bury("dead", key="k")
    retrying, = t.lease("retrying", key="k")
    assert t.nack(retrying, delay=LONG)
    leased, = t.lease("leased", key="k")
    t.send("unread", key="k")
    return leased


# Any of the three

def test_a_message_goes_in_every_state(t, way):
    leased = fill_every_state(t)
    assert t.remove(way) in (4, None)
    for _ in range(2):
        assert t.everything_shown() == set()
        assert t.counts() == (0, 0, 0)
        summary = t.summary()
        assert (summary.lag, summary.leased, summary.retrying, summary.dead, summary.expired_unread) == (0,) * 5
        assert summary.oldest_unread_age is None
        wait_for_verdict(t.db)
    assert not t.ack(leased)
    assert not t.wait(BRIEF)
    t.send("next")
    assert [(message.body, message.queue_offset) for message in t.pull()] == [("next", 4)]
    assert t.db.rows("SELECT * FROM mq_verify()") == []
    assert t.db.notices == []


def test_a_transaction_sees_its_own_removals_and_others_do_not(t, other, way):
    leased = fill_every_state(t)
    with t.db.transaction():
        t.remove(way)
        assert t.everything_shown() == set()
        assert t.counts() == (0, 0, 0)
        assert t.summary().lag == t.summary().dead == 0
        assert t.pull() == []
        assert not t.ack(leased)
        assert t.remove(way) in (0, None)
        assert other.counts().messages == 4
        if way != "truncate":
            assert other.everything_shown() == {"dead", "retrying", "leased", "unread"}
    assert other.everything_shown() == set()


def test_a_removal_that_is_undone_leaves_everything(t, way, how):
    leased = fill_every_state(t)
    t.send("delayed", key="k", delay=LONG)
    before = t.everything_shown(), t.counts(), t.states()
    with t.undone(how):
        t.remove(way)
    wait_for_verdict(t.db)
    assert (t.everything_shown(), t.counts(), t.states()) == before
    assert t.ack(leased)
    assert t.take() == ["unread"]


def test_an_older_snapshot_reads_a_removed_message_but_does_not_pull_it(t, other, way):
    t.send("a", key="k")
    other.db.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1")
    t.remove(way)
    assert other.everything_shown() == (set() if way == "truncate" else {"a"})
    assert other.pull() == []
    other.db.execute("COMMIT")


@pytest.mark.parametrize("state", ["new", "new, leased", "retrying"])
def test_a_removal_waits_for_an_open_pull(db, t, other, connect, way, state):
    message, = t.send("a", key="k")
    if state == "retrying":
        t.pull(1, LONG)
        assert t.nack(message, delay=BRIEF)
    with t.db.transaction():
        assert bodies(t.collect(1, lease=LONG if "leased" in state else None)) == ["a"]
        removing = blocked(connect(), other, "remove", way)
        assert t.nack(message, delay=BRIEF)
    assert removing.result(PATIENCE) in (1, None)
    assert t.everything_shown() == set()
    assert t.summary().retrying == 0


def test_a_removal_waits_for_an_open_ack(t, other, connect, way):
    message, = t.lease("a", key="k")
    with t.db.transaction(force_rollback=True):
        assert t.ack(message)
        removing = blocked(connect(), other, "remove", way)
    assert removing.result(PATIENCE) in (1, None)
    assert t.pending() == []


@pytest.mark.parametrize("commits", [True, False])
def test_an_ack_waits_for_an_open_removal(t, other, connect, way, commits):
    message, = t.lease("a", key="k")
    with t.db.transaction(force_rollback=not commits):
        t.remove(way)
        acking = blocked(connect(), other, "ack", message)
    assert acking.result(PATIENCE) is not commits


@pytest.mark.parametrize("commits", [True, False])
@pytest.mark.parametrize("second", ["delete", "erase"])
def test_one_remover_counts(t, other, connect, way, second, commits):
    t.send("a", "b", key="k")
    with t.db.transaction(force_rollback=not commits):
        t.remove(way)
        removing = blocked(connect(), other, "remove", second)
    assert removing.result(PATIENCE) == (0 if commits else 2)
    wait_for_verdict(t.db)
    assert t.counts() == (0, 0, 0)


def test_a_message_that_was_pulled_and_removed_cannot_be_nacked(subscribe, db, way):
    t = Topic(subscribe(ordered=True).db)
    message, = t.send("a", key="k")
    with db.transaction():
        assert t.take() == ["a"]
        t.remove(way)
        assert not t.nack(message, attempt=1)
    assert t.pending() == []


def test_a_transaction_that_has_removed_cannot_be_prepared(t, way):
    t.send("a", key="k")
    t.db.execute("BEGIN")
    t.remove(way)
    with raises("0A000", "PREPARE"):
        t.db.execute("PREPARE TRANSACTION 'p'")
    assert t.take() == ["a"]


def test_each_needs_its_privilege_and_a_transaction_that_may_write(db, dbname, t, way):
    t.send("a", key="k")
    with raises("25006"), db.transaction():
        db.execute("SET TRANSACTION READ ONLY")
        t.remove(way)
    needed = "TRUNCATE" if way == "truncate" else "DELETE"
    db.execute(f"CREATE ROLE {dbname}; GRANT ALL ON mq.t TO {dbname}; REVOKE {needed} ON mq.t FROM {dbname}")
    with raises("42501"), db.transaction():
        db.execute(f"SET ROLE {dbname}")
        t.remove(way)
    db.execute(f"REVOKE ALL ON mq.t FROM {dbname}; GRANT {needed}, SELECT (key) ON mq.t TO {dbname}")
    db.execute(f"SET ROLE {dbname}")
    t.remove(way)
    db.execute("RESET ROLE")
    assert t.table() == []


def test_two_serializable_transactions_cannot_each_remove_what_the_other_saw(t, other):
    t.send("a", key="a")
    t.send("b", key="b")
    for session in (t, other):
        session.db.execute("BEGIN ISOLATION LEVEL SERIALIZABLE")
    assert t.db.column("SELECT body FROM mq.t WHERE key = 'b'") == ["b"]
    assert t.erase("a") == 1
    with raises("40001"):
        assert other.table() == ["a", "b"]
        other.delete("key = 'b'")
        t.db.execute("COMMIT")
        other.db.execute("COMMIT")


# DELETE

def test_delete_returns_whole_rows_and_keeps_the_others_offsets(db, subscribe):
    subscribe(queues=3)
    db.execute("""SELECT mq_send('t', 'body' || n, key => n % 7, tag => 'tag' || n % 2, extra_keys => ARRAY['x'],
                                 headers => jsonb_build_object('n', n)) FROM generate_series(1, 500) n""")
    going, staying = (db.column(f"SELECT m::text FROM mq.t m WHERE tag = '{tag}'") for tag in ("tag0", "tag1"))
    assert db.column("DELETE FROM mq.t m WHERE tag = 'tag0' RETURNING m::text") == going
    for _ in range(2):
        assert db.column("SELECT m::text FROM mq.t m") == staying
        assert db.value("SELECT messages FROM mq_topics") == db.value("SELECT lag FROM mq_groups") == 250
        wait_for_verdict(db)
    assert len(Topic(db).pull(100)) == 100
    assert db.value("SELECT lag FROM mq_groups") == 150


@pytest.mark.parametrize("condition, path, count", [
    ("key = '3'", "hash index", 10), ("queue_offset < 5", "consumequeue", 5), ("body = '77'", "full scan", 1)])
def test_delete_takes_the_access_paths_of_a_scan(db, t, condition, path, count):
    db.execute("SELECT mq_send('t', n::text, key => n % 10) FROM generate_series(1, 100) n")
    for options, left in (("COSTS", 100), ("ANALYZE, VERBOSE", 100 - count)):
        plan = db.value(f"EXPLAIN ({options}, FORMAT JSON) DELETE FROM mq.t WHERE {condition}")[0]["Plan"]
        assert (plan["Operation"], plan["Plans"][0]["Access Path"]) == ("Delete", path)
        assert len(t.table()) == left


def test_delete_using_counts_a_message_once(db, t):
    t.send("a", "b", "c")
    db.execute("CREATE TABLE gone AS SELECT unnest('{a,a,c}'::text[]) AS body, 7 AS n")
    assert sorted(db.rows("DELETE FROM mq.t m USING gone g WHERE m.body = g.body RETURNING m.body, g.n")) == [
        ("a", 7), ("c", 7)]
    assert t.table() == ["b"]


@pytest.mark.parametrize("batch", ["ctid IN (SELECT ctid FROM mq.t LIMIT 2)",
                                   "ctid = ANY (ARRAY(SELECT ctid FROM mq.t LIMIT 2))"])
def test_a_batch_chosen_by_ctid_is_all_that_goes(db, t, batch):
    t.send(*"abc")
    with db.transaction():
        t.send(*"def")
        for left in ("cdef", "ef", ""):
            assert t.delete(batch) == 2 and t.table() == list(left)


def test_delete_returns_the_ctid_that_a_scan_shows(db, t):
    t.send(*"ab")
    with db.transaction():
        t.send(*"cd")
        shown = db.rows("SELECT ctid, body FROM mq.t")
        assert db.rows("DELETE FROM mq.t RETURNING ctid, body") == shown


def test_duplicates_can_be_told_apart_by_ctid(db, t):
    db.execute("SELECT mq_send('t', (n % 3)::text || repeat(' ', 9000)) FROM generate_series(0, 99) n")
    db.execute("DELETE FROM mq.t a USING mq.t b WHERE a.body = b.body AND a.ctid > b.ctid")
    assert db.column("SELECT queue_offset FROM mq.t") == [0, 1, 2]


def test_a_statement_does_not_see_its_own_deletes(db, t):
    t.send("a", "b", "c", "d")
    assert t.delete("(SELECT count(*) FROM mq.t b WHERE b.queue_offset = t.queue_offset - 1) = 1") == 3
    assert db.row("WITH d AS (DELETE FROM mq.t RETURNING 1) SELECT (SELECT count(*) FROM d) AS gone, "
                  "(SELECT count(*) FROM mq.t) AS seen") == (1, 1)


def test_messages_move_to_another_topic_in_one_statement(db, t):
    ids = t.send("a", "b")
    db.execute("SELECT mq_create_topic('u', 1)")
    db.execute("WITH moved AS (DELETE FROM mq.t RETURNING *) INSERT INTO mq.u SELECT * FROM moved")
    assert (t.table(), db.column("SELECT id FROM mq.u")) == ([], ids)


def test_triggers_see_the_row_and_may_keep_it(db, t):
    t.send("a", "keep", "c")
    db.execute("""
        CREATE TABLE seen (what text);
        CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
            INSERT INTO seen VALUES (concat_ws(' ', TG_WHEN, OLD.body));
            RETURN CASE WHEN OLD.body <> 'keep' THEN OLD END;
        END $$;
        CREATE TRIGGER a BEFORE DELETE ON mq.t FOR EACH ROW EXECUTE FUNCTION note();
        CREATE TRIGGER b AFTER DELETE ON mq.t FOR EACH ROW EXECUTE FUNCTION note();
        CREATE TRIGGER c AFTER DELETE ON mq.t EXECUTE FUNCTION note()""")
    assert db.column("DELETE FROM mq.t RETURNING body") == ["a", "c"]
    assert db.column("TABLE seen") == ["BEFORE a", "BEFORE keep", "BEFORE c", "AFTER a", "AFTER c", "AFTER"]
    assert t.table() == ["keep"]


def test_a_delete_that_fails_halfway_is_undone_and_an_earlier_one_stays(db, t):
    t.lease("1", "2", "oops", "4")
    db.execute("""DO $$ BEGIN
        DELETE FROM mq.t WHERE body = '1';
        BEGIN DELETE FROM mq.t WHERE body::int > 0; EXCEPTION WHEN invalid_text_representation THEN END;
        DELETE FROM mq.t WHERE body = '4';
    END $$""")
    assert t.table() == bodies(t.pending()) == ["2", "oops"]


def test_delete_takes_own_sends_and_leaves_delayed_messages(t):
    t.send("delayed", delay=LONG)
    with t.db.transaction():
        t.send("own")
        assert t.delete() == 1
    assert t.everything_shown() == {"delayed"}


def test_delete_ends_the_message_for_every_group(db, subscribe):
    groups = [Topic(db, subscribe(name).name) for name in "gh"]
    groups[0].lease("a", "b")
    assert groups[1].nack(groups[1].pull(1, LONG)[0].id, dead=True)
    assert groups[0].delete("body = 'a'") == 1
    assert [group.states() for group in groups] == [[("b", "leased")], []]


def test_deleting_the_head_of_an_ordered_queue_lets_the_rest_go_on(db, subscribe, other):
    t = Topic(subscribe(ordered=True).db)
    stuck, _ = t.lease("stuck", "next")
    assert t.nack(stuck, delay=LONG)
    waiting = blocked(db, other, "wait")
    assert t.delete("body = 'stuck'") == 1
    assert waiting.result(PATIENCE)
    assert t.take() == ["next"]


def test_deleting_what_is_out_or_waiting_of_a_key_lets_the_rest_go_on(t):
    t.alter("ordered_by_key", True)
    t.lease("stuck", key="k")
    t.send("second", "third", key="k")
    t.send("another", key="j")
    assert t.take(10, LONG) == ["another"]
    assert t.delete("body = 'second'") == 1
    assert t.take(10, LONG) == []
    assert t.delete("body = 'stuck'") == 1
    assert t.take(10, LONG) == ["third"]
    assert t.summary().lag == 0


def test_truncate_forgets_what_was_passed_out_of_turn(t):
    t.alter("ordered_by_key", True)
    t.lease("stuck", key="k")
    t.send("waiting", key="k")
    t.lease("another", key="j")
    t.truncate()
    for body in ("before the verdict", "after it"):
        assert (t.summary().lag, t.summary().expired_unread) == (0, 0)
        t.send(body, key="k")
        assert t.take() == [body]
        wait_for_verdict(t.db)
    assert t.db.notices == []


@pytest.mark.parametrize("commits", [True, False])
def test_a_pull_stops_at_a_message_that_is_being_removed(t, other, connect, commits):
    t.send("a", "b", "c")
    with t.db.transaction(force_rollback=not commits):
        t.delete("body = 'b'")
        assert other.take() == ["a"]
        waiting = blocked(connect(), other, "wait")
    assert waiting.result(PATIENCE)
    assert other.take() == (["c"] if commits else ["b", "c"])


@pytest.mark.parametrize("lease", [None, LONG])
def test_consumers_delete_what_they_have_pulled_without_waiting_for_each_other(db, subscribe, other, lease):
    t = Topic(subscribe(queues=2).db)
    t.send("a", queue=0)
    t.send("b", queue=1)
    with t.db.transaction(), other.db.transaction():
        pulled = [(session, session.pull(1, lease)[0]) for session in (t, other)]
        assert [session.delete(f"id = '{message.id}'") for session, message in pulled] == [1, 1]
    assert t.everything_shown() == set()


def test_a_consumer_may_delete_a_message_that_a_remover_is_waiting_for(t, other, connect):
    t.send("a")
    with t.db.transaction():
        t.pull()
        removing = blocked(connect(), other, "delete")
        assert t.delete() == 1
    assert removing.result(PATIENCE) == 0


def test_a_pull_that_was_rolled_back_to_a_savepoint_holds_up_nobody(t, other):
    t.send("a")
    with t.db.transaction():
        with t.db.transaction(force_rollback=True):
            t.pull()
        assert other.delete() == 1


def test_delete_waits_for_a_transaction_that_has_pulled_from_many_queues(db, subscribe, other, connect):
    subscribe(queues=50)
    db.execute("SELECT mq_send('t', n::text, queue => n) FROM generate_series(0, 49) n")
    with db.transaction():
        assert len(Topic(db).pull(100)) == 50
        removing = blocked(connect(), other, "delete", "queue = 40")
    assert removing.result(PATIENCE) == 1


def test_removers_that_wait_for_each_other_are_a_deadlock(t, other, connect):
    t.send("a", "b")
    other.db.execute("SET deadlock_timeout = '1h'; BEGIN")
    t.db.execute("SET deadlock_timeout = '10ms'; BEGIN")
    t.delete("body = 'a'")
    other.delete("body = 'b'")
    removing = blocked(connect(), other, "delete", "body = 'a'")
    with raises("40P01"):
        t.delete("body = 'b'")
    assert removing.result(PATIENCE) == 1


def test_concurrent_removers_and_consumers_account_for_every_message(db, subscribe, connect):
    subscribe(queues=4)
    db.execute("SELECT mq_send('t', n::text, key => n % 100) FROM generate_series(1, 2000) n")

    def remove(session, keys):
        return sum(session.remove(WAYS[key % 2], str(key)) for key in keys)

    def lease(session):
        while session.pull(7, LONG):
            pass
    removers = [in_background(remove, Topic(connect()), keys) for keys in (range(90), range(90), range(89, -1, -1))]
    leasing = [in_background(lease, Topic(connect())) for _ in range(2)]
    assert sum(remover.result(PATIENCE) for remover in removers) == 1800
    for consumer in leasing:
        consumer.result(PATIENCE)
    t = Topic(db)
    lease(t)
    wait_for_verdict(db)
    assert sorted(bodies(t.pending())) == sorted(t.table())
    assert t.counts().messages == len(t.table()) == 200


# mq_erase

def test_erase_takes_a_key_an_extra_key_or_an_id(t):
    t.send("by key", key=42)
    t.send("by extra key", key="other", extra_keys=["x", "42"])
    t.send("by both", key="42", extra_keys=["42"])
    by_id, _ = t.send("by id", "stays", key="420")
    assert (t.erase(42), t.erase(by_id), t.erase("missing")) == (3, 1, 0)
    assert t.table() == ["stays"]


@pytest.mark.parametrize("call, sqlstate", [
    ("NULL, 'k'", "22004"), ("'t', NULL", "22004"), ("'none', 'k'", "42704"), ("'t', repeat('k', 2000)", "54000")])
def test_erase_refuses_bad_arguments(db, t, call, sqlstate):
    with raises(sqlstate):
        db.execute(f"SELECT mq_erase({call})")


def test_erase_takes_earlier_own_sends_and_leaves_later_ones(t):
    with t.db.transaction():
        t.send("earlier", key="k")
        t.send("delayed", extra_keys=["k"], delay=LONG)
        t.send("another", key="j")
        assert t.erase("k") == 2
        t.send("later", key="k")
    assert t.everything_shown() == {"another", "later"}


@pytest.mark.parametrize("way", ["erase", "truncate"])
@pytest.mark.parametrize("commits", [True, False])
def test_a_delayed_message_does_not_fire_while_it_is_being_removed(db, t, way, commits):
    clock = Topic(db, topic="clock").create()
    with db.transaction():
        t.send("delayed", key="k", delay=3 * SOON)
        clock.send("tick", delay=4 * SOON)
    with db.transaction(force_rollback=not commits):
        assert t.remove(way) in (1, None)
        wait_until(clock.table)
    if commits:
        wait_for_verdict(db)
        assert (t.everything_shown(), t.counts()) == (set(), (0, 0, 0))
    else:
        assert bodies(t.collect(1)) == ["delayed"]


def test_erase_finds_a_message_that_is_rescheduled_while_it_waits(t, other, connect):
    message, = t.send("delayed", key="k", delay=LONG)
    with t.db.transaction():
        assert t.db.value("SELECT mq_reschedule('t', %s, '2 h')", [message])
        erasing = blocked(connect(), other, "erase", "k")
    assert erasing.result(PATIENCE) == 1
    assert t.everything_shown() == set()


@pytest.mark.parametrize("way", ["delete", "erase"])
def test_a_send_that_is_still_prepared_is_not_removed(t, dbname, way):
    t.db.execute(f"BEGIN; SELECT mq_send('t', 'prepared', key => 'k'); PREPARE TRANSACTION '{dbname}'")
    assert t.remove(way) == 0
    t.db.execute(f"COMMIT PREPARED '{dbname}'")
    assert bodies(t.collect(1)) == ["prepared"]


def test_erase_counts_a_dead_letter_that_has_outlived_its_message_once(db, subscribe, other, connect):
    t, _ = [Topic(db, subscribe(name).name) for name in "gh"]
    t.bury("a", key="k")
    t.bury("stays", key="j")
    db.execute("SELECT mq_nack('t', 'h', id, dead => true) FROM mq_pull('t', 'h')")
    db.execute("SELECT mq_alter_topic('t', 'retention', '1 ms'); SELECT pg_sleep(0.002)")
    wait_for_verdict(db)
    assert (t.table(), t.delete()) == ([], 0)
    with db.transaction():
        assert t.erase("k") == 1
        erasing = blocked(connect(), other, "erase", "k")
    assert erasing.result(PATIENCE) == 0
    assert db.column("SELECT body FROM mq_pending('t')") == ["stays", "stays"]


# TRUNCATE

def test_truncate_discards_earlier_sends_and_keeps_later_ones(db, t):
    elsewhere = Topic(db, topic="u").create()
    t.send("old")
    t.send("old delayed", delay=LONG)
    with db.transaction():
        t.send("earlier")
        t.send("earlier delayed", delay=LONG)
        elsewhere.send("another topic")
        t.truncate()
        t.send("later")
        t.send("later delayed", delay=LONG)
    for _ in range(2):
        assert t.everything_shown() == {"later", "later delayed"}
        assert t.counts()[::2] == (1, 1)
        assert (t.summary().lag, t.summary().expired_unread) == (1, 0)
        assert db.row("SELECT min_offset, next_offset FROM mq_queues WHERE topic = 't'") == (1, 2)
        wait_for_verdict(db)
    assert (t.take(), elsewhere.take()) == (["later"], ["another topic"])


def test_rolling_a_truncate_back_to_a_savepoint_brings_own_sends_back(t):
    with t.db.transaction():
        t.send("earlier")
        with t.db.transaction(force_rollback=True):
            t.truncate()
    assert t.take() == ["earlier"]


def test_truncate_keeps_groups_and_settings_and_nobody_misses_anything(db, subscribe):
    t = Topic(subscribe(queues=2).db)
    everyone = subscribe("all", queues=2, broadcast=True)
    db.execute("SELECT mq_create_topic('u'), mq_alter_topic('t', 'retention', '1 day')")
    t.send(*"abcdef")
    everyone.pull(1, consumer="c")
    with db.transaction():
        t.pull(1)
        db.execute("TRUNCATE mq.t, mq.u RESTART IDENTITY")
        late = subscribe("late", queues=2)
        t.seek(start="earliest")
    wait_for_verdict(db)
    assert db.rows("SELECT DISTINCT next_offset, lag, expired_unread FROM mq_offsets") == [(3, 0, 0)]
    assert db.value("SELECT retention FROM mq_topics WHERE topic = 't'") == "1 day"
    t.send("new")
    assert t.take() == late.take() == everyone.take(consumer="c") == ["new"]
    assert db.notices == []


def test_truncate_logs_nothing_for_each_message(make_cluster):
    db = make_cluster(tiny=False).connect()
    db.execute("SELECT mq_create_topic('t', 1)")
    db.execute("SELECT count(mq_send('t', 'x', delay => n % 2 * interval '1 h')) FROM generate_series(1, 50000) n")
    wait_for_verdict(db)
    before = db.value("SELECT log_end FROM mq_status")
    db.execute("TRUNCATE mq.t")
    wait_for_verdict(db)
    assert db.row("SELECT messages, delayed FROM mq_topics") == (0, 0)
    assert db.value("SELECT log_end FROM mq_status") - before < 2000


def test_truncate_waits_for_a_prepared_sender(t, other, connect, dbname):
    t.db.execute(f"BEGIN; SELECT mq_send('t', 'prepared'); PREPARE TRANSACTION '{dbname}'")
    truncating = blocked(connect(), other, "truncate")
    t.db.execute(f"COMMIT PREPARED '{dbname}'")
    truncating.result(PATIENCE)
    wait_for_verdict(t.db)
    assert t.everything_shown() == set()


def test_only_what_expires_counts_as_expired_unread(db, subscribe):
    t, ahead = (Topic(db, subscribe(name, keep_unread=False).name) for name in "gh")
    t.send(*map(str, range(10)))
    ahead.pull(4)
    assert t.delete("body IN ('1', '2', '7')") == 3
    db.execute("SELECT mq_alter_topic('t', 'retention', '1 ms')")
    wait_for_verdict(db)
    db.execute("SELECT mq_alter_topic('t', 'retention', NULL)")
    t.send("truncated")
    t.truncate()
    for _ in range(2):
        assert (t.summary().expired_unread, ahead.summary().expired_unread) == (7, 5)
        wait_for_verdict(db)
    assert t.pull() == []
    assert t.summary().expired_unread == 7
