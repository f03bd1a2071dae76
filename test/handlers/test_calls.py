"""What a handler is called with, and how its settings are followed."""

import re
from datetime import timedelta

import pytest

from handling import FAIL, GATE, MANY, ONE, Handled
from harness import CHECKOUT, raises, wait_until


def test_each_message_is_handled_once_and_in_order(group, shape):
    group.send(*range(250)).start(shape=shape)
    group.seen(250)
    group.send("later")
    assert group.bodies(251) == [*map(str, range(250)), "later"]
    row = group.until(state="idle", handled=251)
    assert row[:3] == ("t", "g", "public.handle")
    assert (row.pids, row.failed, row.last_error, row.last_error_at) == ([], 0, None, None)
    assert group.row("mq_groups").lag == 0


def test_the_argument_is_what_a_pull_gives(group, db):
    db.execute("""CREATE TABLE whole (m mq_message);
                  CREATE PROCEDURE keep(m mq_message) LANGUAGE sql AS 'INSERT INTO whole VALUES (m)';
                  SELECT mq_subscribe('t', 'client');
                  SELECT mq_send('t', '\\x00ff'::bytea, 'k', 'tag', '{"a": 1}', '{x,y}');
                  SELECT mq_send('t', repeat(md5('x'), 50000))""")
    group.alter(handler="keep(mq_message)").until(handled=2)
    assert db.rows("SELECT (m).* FROM whole") == db.rows("SELECT * FROM mq_pull('t', 'client')")


def test_nothing_runs_before_the_setting_commits(group, db):
    group.define().send("a")
    with db.transaction(force_rollback=True):
        group.alter(handler="handle")
    assert db.rows("SELECT * FROM mq_handlers") == []
    Handled(db, topic="other").create().start().send("b")
    assert group.bodies(1) == ["b"]
    assert group.row("mq_groups").lag == 1


def test_batch_is_the_messages_of_a_transaction(group, db, shape):
    group.send(*range(25)).alter(batch=10).start(shape=shape).seen(25)
    assert db.column("SELECT count(*) FROM seen GROUP BY xid ORDER BY min(n)") == [10, 10, 5]
    assert group.calls() == (3 if shape is MANY else 25)


def test_the_defaults_and_their_return(group):
    def settings():
        row = group.row("mq_groups")
        return row.handler, row.workers, row.batch, row.handler_timeout
    assert settings() == (None, 1, 100, timedelta(minutes=1))
    group.start().alter(workers=3, batch=7, handler_timeout="2 s")
    assert settings() == ("public.handle", 3, 7, timedelta(seconds=2))
    group.alter(handler=None, workers=None, batch=None, handler_timeout=None)
    assert settings() == (None, 1, 100, timedelta(minutes=1))


def test_bad_settings_are_refused(group, db):
    db.execute("""CREATE FUNCTION takes_text(text) RETURNS int RETURN 1;
                  CREATE FUNCTION many(mq_message) RETURNS SETOF int LANGUAGE sql AS 'SELECT 1';
                  CREATE FUNCTION pg_temp.brief(mq_message) RETURNS int RETURN 1;
                  CREATE FUNCTION twice(mq_message) RETURNS int RETURN 1;
                  CREATE FUNCTION twice(mq_message[]) RETURNS int RETURN 1""")
    bad = {"handler": ["missing", "nowhere.f", "", "a b", "a.b.c.d", "f(); DROP TABLE seen", "takes_text", "many",
                       "pg_temp.brief", "twice"],
           "workers": [0, 1025, "x"], "batch": [0, 1_000_001], "handler_timeout": [0, "-1 s", "soon"]}
    for setting, values in bad.items():
        for value in values:
            with raises("22023", f"(?s)invalid value for {setting}.*Give "):
                group.alter(**{setting: value})
    for change in ["workers = 0", "batch = -1", "handler_timeout = '0'", "handler = 'bare'"]:
        with raises("22023"):
            db.execute(f"UPDATE mq_group_settings SET {change}")
    db.execute("SELECT mq_subscribe('t', 'all', broadcast => true)")
    with raises("22023", "broadcast"):
        Handled(db, "all").start()


def test_the_name_is_stored_with_its_schema(group, db):
    db.execute('CREATE SCHEMA "My App"; SET search_path = "My App", public')
    group.define("note := 'mine';", name='"My App"."On; Order"').define("note := 'other';", name='public."On; Order"')
    group.alter(handler='"On; Order"').send("a")
    assert group.row().handler == '"My App"."On; Order"'
    assert group.seen(1)[0].note == "mine"


def test_changes_of_the_function_and_the_setting_are_followed(group):
    group.start("note := 'first';").send("a").seen(1)
    group.define("note := 'replaced';").send("b").seen(2)
    group.start("note := 'second';", name="public.second").send("c")
    assert [row.note for row in group.seen(3)] == ["first", "replaced", "second"]
    group.alter(handler=None).send("d")
    assert [message.body for message in group.db.rows("SELECT * FROM mq_pull('t', 'g')")] == ["d"]


def test_a_paused_group_waits(group, db):
    group.start().send("a").until(handled=1, state="idle")
    group.alter(paused=True).send("b")
    Handled(db, topic="other").create().start().send("c")
    assert group.bodies(2) == ["a", "c"]
    assert group.row().state == "paused"
    assert group.alter(paused=False).bodies(3) == ["a", "c", "b"]


def test_filters_delays_seeks_and_redrives_reach_an_idle_handler(group, db):
    group.alter(tags="{mine}", max_attempts=1).start(FAIL)
    db.execute("SELECT mq_send('t', 'no', tag => 'other'), mq_send('t', 'bad', tag => 'mine'),"
               "       mq_send('t', 'late', tag => 'mine', delay => '100 ms')")
    assert group.bodies(1) == ["late"]
    group.dead(1)
    group.define().until(state="idle")
    db.execute("SELECT mq_redrive('t', 'g', id) FROM mq_dead_letters('t', 'g')")
    assert group.bodies(2) == ["late", "bad"]
    group.until(state="idle")
    db.execute("SELECT mq_seek('t', 'g', 'earliest')")
    assert group.bodies(4) == ["late", "bad", "bad", "late"]


def test_what_a_client_leaves_goes_to_the_handler(group, db, connect):
    group.send("leased", "undone")
    client = connect()
    client.execute("SELECT mq_pull('t', 'g', 1, lease => '300 ms')")
    with client.transaction(force_rollback=True):
        client.execute("SELECT mq_pull('t', 'g', 1)")
        assert group.start().bodies(1) == ["leased"]
        group.until(state="idle")
    assert group.bodies(2) == ["leased", "undone"]


@pytest.mark.parametrize("obstacle", ["SELECT mq_pull('t', 'g')", "DELETE FROM mq.t WHERE body = 'a'"])
def test_a_rollback_to_a_savepoint_wakes_the_handler(group, connect, obstacle):
    group.define().send("a", "b")
    client = connect()
    client.execute(f"BEGIN; SAVEPOINT s; {obstacle}")
    Handled(group.db, topic="other").create().alter(handler="handle")
    group.alter(handler="handle")
    Handled(group.db, topic="other").send("first").seen(1)
    group.until(state="idle", handled=0)
    client.execute("ROLLBACK TO s")
    assert group.bodies(3) == ["first", "a", "b"]


def test_so_does_a_prepared_send(group, db):
    group.start().send("a").until(state="idle", handled=1)
    db.execute("BEGIN; SELECT mq_send('t', 'b'); PREPARE TRANSACTION 'for a handler'")
    group.until(state="idle", handled=1)
    db.execute("COMMIT PREPARED 'for a handler'")
    assert group.bodies(2) == ["a", "b"]


@pytest.mark.parametrize("order", ["ordered", "ordered_by_key"])
def test_so_does_the_removal_of_a_retry_that_holds_others_up(group, db, order):
    db.execute("SELECT mq_send('t', 'bad', key => 1), mq_send('t', 'a', key => 1)")
    group.alter(retry_delays="{1 h}", **{order: True}).start(FAIL).until(state="idle", handled=0, failed=1)
    db.execute("DELETE FROM mq.t WHERE body = 'bad'")
    assert group.bodies(1) == ["a"]


@pytest.mark.parametrize("workers", [1, 3])
def test_workers_is_how_many_run_at_most(db, workers):
    group = Handled(db).create(queues=8, workers=workers, batch=1)
    db.execute("SELECT mq_send('t', q::text, queue => q) FROM generate_series(0, 7) q")
    db.execute("SELECT pg_advisory_lock(7)")
    pids = group.start(GATE).blocked("advisory", workers)
    assert sorted(group.until(state="running").pids) == sorted(pids)
    db.execute("SELECT pg_advisory_unlock(7)")
    seen = group.seen(8)
    assert sorted(row.body for row in seen) == list("01234567")
    assert len({row.pid for row in seen}) == workers


def test_several_workers_keep_the_order_of_a_key(db):
    group = Handled(db).create(queues=4, workers=3, batch=5, ordered_by_key=True, retry_delays="{0}")
    group.start("note := m.key; IF m.body::int % 37 = 0 AND m.attempt = 1 THEN RAISE 'not yet'; END IF;")
    db.execute("SELECT mq_send('t', i::text, key => i % 10) FROM generate_series(1, 500) i")
    seen = group.seen(500)
    for key in range(10):
        assert [int(row.body) for row in seen if row.note == str(key)] == [i for i in range(1, 501) if i % 10 == key]


LATE_PAYMENT = "IF m.body = 'paid' AND m.attempt = 1 THEN RAISE 'not yet'; END IF;"
ORDER = """SELECT mq_send('t', body, key => key)
           FROM (VALUES ('placed', 1), ('paid', 1), ('shipped', 1), ('other', 2)) events (body, key)"""


@pytest.mark.parametrize("setting, bodies", [(None, "placed other paid shipped"), (True, "placed other paid shipped"),
                                             (False, "placed shipped other paid")])
@pytest.mark.parametrize("caller", ["one", "array", "mq_consume"])
def test_a_key_keeps_its_order_through_a_retry_unless_that_is_turned_off(group, db, caller, setting, bodies):
    group.alter(retry_delays="{200 ms}", ordered_by_key=setting)
    group.define(LATE_PAYMENT, MANY if caller == "array" else ONE)
    db.execute(ORDER)
    if caller == "mq_consume":
        db.execute("CALL mq_consume('t', 'g', 'handle', idle_exit => '500 ms')")
    else:
        group.alter(handler="handle")
    assert group.bodies(4) == bodies.split()
    assert group.row("mq_groups").ordered_by_key is setting


def test_mq_consume_sleeps_behind_a_key_that_waits(group, db):
    def transactions():
        return db.value("""SELECT split_part(virtualtransaction, '/', 2)::int FROM pg_locks
                           WHERE pid = pg_backend_pid() LIMIT 1""")
    group.alter(retry_delays="{1 h}").define(LATE_PAYMENT)
    db.execute(ORDER)
    before = transactions()
    db.execute("CALL mq_consume('t', 'g', 'handle', idle_exit => '300 ms')")
    assert transactions() - before < 20 and group.bodies() == ["placed", "other"]


def test_a_handler_can_send_and_notify(group, db):
    Handled(db, topic="next").create().start(name="public.second")
    db.execute("LISTEN done")
    heard = []
    db.add_notify_handler(lambda notify: heard.append(notify.payload))
    group.start("PERFORM mq_send('next', m.body || '!'), pg_notify('done', m.body);").send("a")
    assert group.bodies(2) == ["a", "a!"]
    wait_until(lambda: db.execute("SELECT") and heard == ["a"], "the notification")


@pytest.mark.parametrize("drop", ["SELECT mq_unsubscribe('t', 'g')", "SELECT mq_drop_topic('t')",
                                  "SELECT mq_alter_group('t', 'g', 'handler', NULL::text)"])
def test_a_handler_that_has_gone_keeps_no_memory(cluster, drop):
    def memory():
        return cluster.value("SELECT memory_topics FROM mq_status")
    Handled(cluster, topic="stays").create()
    without_topic = memory()
    cluster.execute("SELECT mq_create_topic('t', 1)")
    without_group = memory()
    group = Handled(cluster).create()
    without_handler = memory()
    group.start().send("a").seen(1)
    assert memory() > without_handler
    cluster.execute(drop)
    expected = without_group if "unsub" in drop else without_topic if "drop" in drop else without_handler
    wait_until(lambda: cluster.execute("CHECKPOINT") or memory() == expected, "the memory to be freed", 10)


def test_the_manuals_examples(cluster):
    page = (CHECKOUT / "docs/handlers.md").read_text()
    cluster.psql("".join(re.findall(r"(?ms)^```sql\n(.*?)^```", page)))
    cluster.execute("SELECT mq_send('orders', '43', key => 42)")
    wait_until(lambda: cluster.column("SELECT event FROM invoices") == [{"id": 42}, 43], "both invoices")
