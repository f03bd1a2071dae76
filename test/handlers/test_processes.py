"""Sharing a few processes, making way, and coming back."""

import time
from pathlib import Path

import pytest

from handling import GATE, HANG, PROCESSES, Handled
from harness import raises, wait_until

LAUNCHER = "SELECT pid FROM pg_stat_activity WHERE backend_type = 'mqstore handler launcher'"

# Each message sends its successor, so the group never runs out of work.
ENDLESS = "PERFORM mq_send(m.topic, m.body), pg_sleep(0.005);"


def database(cluster, name):
    cluster.execute(f"CREATE DATABASE {name} STRATEGY file_copy")
    db = cluster.connect(name)
    db.execute("CREATE EXTENSION mqstore")
    return db


def test_200_groups_in_5_databases_share_4_processes(cluster):
    groups = [Handled(database(cluster, f"d{number}")).create().define() for number in range(5)]
    for group in groups:
        group.db.execute("""SELECT mq_create_topic('t' || t, 2) FROM generate_series(1, 10) t;
                            SELECT mq_subscribe(topic, 'g' || g) FROM mq_topics, generate_series(1, 4) g
                            WHERE topic <> 't';
                            SELECT mq_alter_group(topic, consumer_group, 'handler', 'handle'::text) FROM mq_groups
                            WHERE topic <> 't'""")
    for group in groups:
        group.db.execute("SELECT mq_send(topic, topic || '/' || n) FROM mq_topics, generate_series(1, 5) n")
    watcher, counts = cluster.connect(), []

    def all_done():
        counts.append(len(watcher.column(PROCESSES)))
        return all(group.db.value("SELECT sum(handled) FROM mq_handlers") == 200 for group in groups)
    wait_until(all_done, "every group")
    assert 1 <= max(counts) <= 4
    for group in groups:
        assert group.db.column("SELECT count(*) FROM seen GROUP BY body") == [4] * 50


def test_more_topics_change_at_once_than_the_launcher_lists(cluster):
    db = cluster.connect()
    group = Handled(db).create().define()
    db.execute("""SELECT mq_create_topic('t' || t, 1), mq_subscribe('t' || t, 'g'),
                         mq_alter_group('t' || t, 'g', 'handler', 'handle'::text) FROM generate_series(1, 300) t""")
    (launcher,) = wait_until(lambda: db.column(LAUNCHER), "the launcher")
    wait_until(lambda: db.value("SELECT bool_and(state = 'idle') FROM mq_handlers"), "it to have seen them all")
    with cluster.frozen(launcher):
        db.execute("SELECT mq_send('t' || t, t::text) FROM generate_series(1, 300) t")
    assert sorted(map(int, group.bodies(300))) == list(range(1, 301))


def test_busy_groups_take_turns_with_one_process(make_cluster):
    cluster = make_cluster({"mqstore.max_handler_workers": 1})
    here = cluster.connect()
    groups = [Handled(here, topic="a"), Handled(here, topic="b"), Handled(database(cluster, "other"))]
    for group in groups:
        group.create().start(ENDLESS).send("again")
    for _ in range(2):
        for group in groups:
            before = group.row().handled
            group.until(lambda row: row.handled > before)


def test_an_owner_with_many_groups_gets_no_more_turns_than_one_with_few(make_cluster):
    cluster = make_cluster({"mqstore.max_handler_workers": 1})
    db = cluster.connect()
    many = Handled(db).create().define(GATE + "PERFORM pg_sleep(0.06); note := clock_timestamp();")
    few = Handled(database(cluster, "other")).create().define("note := clock_timestamp();")
    db.execute("""SELECT pg_advisory_lock(7);
                  SELECT mq_subscribe('t', 'g' || g), mq_alter_group('t', 'g' || g, 'handler', 'handle'::text)
                  FROM generate_series(1, 100) g""")
    many.send("a").blocked("advisory")
    few.alter(handler="handle").send("b").until(state="waiting")
    db.execute("SELECT pg_advisory_unlock(7)")
    assert db.value("SELECT count(*) FROM seen WHERE note::timestamptz < %s", [few.seen(1)[0].note]) < 10


def test_a_slow_handler_gives_way_between_two_calls(make_cluster):
    cluster = make_cluster({"mqstore.max_handler_workers": 2})
    slow = Handled(cluster.connect()).create(queues=2, workers=2, max_attempts=1)
    quick = Handled(database(cluster, "other")).create().start()
    slow.db.execute("SELECT mq_send('t', n::text, key => n, queue => n % 2) FROM generate_series(1, 200) n")
    slow.start("PERFORM pg_sleep(0.2) WHERE to_regclass('hurry') IS NULL;").blocked(count=2)
    assert quick.send("a").bodies(1) == ["a"]
    assert 0 < len(slow.seen()) < 100

    # No call was undone, and what was left had no attempt counted.
    slow.db.execute("CREATE TABLE hurry ()")
    assert sorted((int(row.body), row.attempt) for row in slow.seen(200)) == [(n, 1) for n in range(1, 201)]
    assert slow.calls() == 200


def test_calls_that_never_end_do_not_keep_every_process(make_cluster):
    cluster = make_cluster({"mqstore.max_handler_workers": 2})
    greedy = Handled(cluster.connect()).create(queues=2, workers=2, batch=1, handler_timeout="1 day", max_attempts=1)
    greedy.db.execute("SELECT mq_send('t', 'bad', queue => q) FROM generate_series(0, 1) q")
    before = greedy.start(HANG).blocked(count=2)
    assert Handled(database(cluster, "other")).create().start().send("a").bodies(1) == ["a"]
    assert len(set(greedy.blocked(count=2)) & set(before)) == 1
    assert (greedy.row().failed, greedy.row().last_error, greedy.dead()) == (0, None, [])


def test_no_wait_grows_when_the_clock_is_set_back(make_cluster, clock):
    cluster = make_cluster(env=clock.env)
    db = cluster.connect()
    group = Handled(db).create(max_attempts=1, handler_timeout="1 s").start()
    clock.step(hours=8)
    db.execute("DROP FUNCTION handle")
    group.send("a").until(lambda row: row.last_error_at)
    clock.correct()
    assert group.define(HANG).bodies(1) == ["a"]

    clock.step(hours=8)
    group.send("bad").blocked()
    clock.correct()
    assert "handler_timeout" in group.dead(1)[0].reason


def test_a_clock_that_is_set_forward_times_no_call_out_and_makes_retries_due(make_cluster, clock):
    cluster = make_cluster(env=clock.env)
    db = cluster.connect()
    db.execute("SELECT pg_advisory_lock(7)")
    group = Handled(db).create(retry_delays="{1 h}").start(GATE + "IF m.attempt = 1 THEN RAISE 'later'; END IF;")
    group.send("a").blocked("advisory")
    clock.step(hours=8)
    time.sleep(0.3)
    db.execute("SELECT pg_advisory_unlock(7)")
    assert group.until(failed=1, state="idle").last_error == "later"
    clock.step(hours=2)
    assert group.bodies(1) == ["a"]


def test_the_limit_can_be_changed_and_zero_turns_handlers_off(make_cluster):
    cluster = make_cluster({"mqstore.max_handler_workers": 0})
    group = Handled(cluster).create().start(ENDLESS).send("a")
    wait_until(lambda: cluster.column(LAUNCHER), "the launcher")
    assert group.until(state="waiting").handled == 0 and cluster.column(PROCESSES) == []
    cluster.configure({"mqstore.max_handler_workers": 2})
    group.seen(3)
    cluster.configure({"mqstore.max_handler_workers": 0})
    wait_until(lambda: not cluster.column(PROCESSES), "the process to exit")
    group.until(state="waiting")


def test_without_a_free_worker_slot_a_group_waits_for_one(make_cluster):
    # Those of the store's worker and the launcher, and one that a parallel query takes.
    cluster = make_cluster({"max_worker_processes": 3, "max_logical_replication_workers": 0})
    db, query = cluster.connect(), cluster.connect()
    group = Handled(db).create().start()
    wait_until(lambda: db.column(LAUNCHER), "the launcher")
    db.execute("CREATE TABLE numbers AS SELECT n, repeat('x', 100) FROM generate_series(1, 10000) n")
    query.execute("SET parallel_setup_cost = 0; SET parallel_tuple_cost = 0; SET min_parallel_table_scan_size = 0;"
                  "SET parallel_leader_participation = off")
    query.execute("CREATE FUNCTION stall() RETURNS boolean PARALLEL SAFE LANGUAGE plpgsql AS "
                  "'BEGIN PERFORM pg_sleep(3600); RETURN true; END'")
    query.pgconn.send_query(b"SELECT count(*) FROM numbers WHERE stall()")
    wait_until(lambda: db.column("SELECT 1 FROM pg_stat_activity WHERE backend_type = 'parallel worker'"), "the query")
    group.send("a")
    cluster.wait_for_log("could not start an mqstore handler: no worker slot is free")
    assert group.row().state == "waiting"
    query.cancel()
    assert group.bodies(1) == ["a"]


def test_without_a_slot_for_the_launcher_the_store_still_works(make_cluster):
    cluster = make_cluster({"max_worker_processes": 1, "max_logical_replication_workers": 0})
    group = Handled(cluster).create().start().send("a")
    cluster.wait_for_log("could not start the mqstore handler launcher")
    assert group.row().state == "waiting"
    assert cluster.column("SELECT body FROM mq_pull('t', 'g')") == ["a"]


def test_nothing_runs_while_nothing_is_to_be_done(cluster):
    group = Handled(cluster).create().send("a")
    assert cluster.column(LAUNCHER) == []
    group.start().seen(1)
    wait_until(lambda: not cluster.column(PROCESSES), "the process to exit")
    status = Path(f"/proc/{cluster.value(LAUNCHER)}/status")

    def sleeps_through():
        before = status.read_text().split("voluntary_ctxt_switches:")[1]
        time.sleep(0.5)
        return status.read_text().split("voluntary_ctxt_switches:")[1] == before
    wait_until(sleeps_through, "the launcher not to wake", 10)
    assert group.send("b").bodies(2) == ["a", "b"]


@pytest.mark.parametrize("setting, value, others", [
    ("rate", "1/h", {}), ("rate", "1/h", {"share_queues": True, "workers": 2}), ("max_leased", 1, {}),
    ("rate_per_key", "1/h", {}), ("rate_per_key", "1/h", {"ordered": True}), ("max_per_key", 1, {})])
def test_nothing_runs_while_a_limit_holds_the_backlog(db, setting, value, others):
    group = Handled(db).create(**{setting: value}, **others)
    db.execute("SELECT mq_send('t', body, key => 'k') FROM unnest('{a, b}'::text[]) body")
    db.execute("SELECT mq_pull('t', 'g', 1, '1 h')")
    if "rate" in setting:
        db.execute("SELECT mq_ack('t', 'g', id) FROM mq_pending('t')")
    group.start()
    Handled(db, "free").create().start().until(handled=2)    # so the launcher has seen the topic
    wait_until(lambda: not db.column(f"{PROCESSES} AND datname = current_database()"), "the processes to exit")
    assert group.until(state="idle").handled == 0
    if "rate" in setting:
        group.alter(**{setting: "10/s"})
    else:
        db.execute("SELECT mq_ack('t', 'g', id) FROM mq_pending('t')")
    assert group.bodies(3) == ["a", "b", "b"]


def test_a_locked_group_keeps_no_process_waiting(make_cluster):
    cluster = make_cluster({"mqstore.max_handler_workers": 1})
    locked, free = Handled(cluster).create().start(), Handled(cluster, topic="free").create().start()
    with cluster.connect() as db, db.transaction():
        db.execute("SELECT mq_seek('t', 'g', 'earliest')")
        locked.send("a")
        assert free.send("b").bodies(1) == ["b"]
    assert locked.bodies(2) == ["b", "a"]


STUBBORN = "LOOP BEGIN PERFORM pg_sleep(3600); EXCEPTION WHEN query_canceled THEN NULL; END; END LOOP;"


def test_handlers_make_way_for_commands_that_need_their_database(cluster):
    with database(cluster, "d") as db:
        Handled(db).create(max_attempts=1).start(HANG).send("bad").blocked()
        Handled(db, topic="busy").create().start(ENDLESS, name="public.endless").send("a")
    cluster.execute("CREATE DATABASE twin TEMPLATE d")
    cluster.execute("ALTER DATABASE d RENAME TO e")

    group = Handled(cluster.connect("e"))
    group.blocked()
    assert (group.row().failed, group.row().last_error, group.dead()) == (0, None, [])
    group.define(STUBBORN, name="public.endless")
    wait_until(lambda: len(group.db.column(f"{PROCESSES} AND now() - xact_start > '200 ms'")) == 2, "both to hang")
    group.db.close()
    cluster.execute("DROP DATABASE e")
    wait_until(lambda: not cluster.column(PROCESSES), "the processes to exit")


def test_making_way_is_no_failure_of_a_message_that_is_on_record(cluster):
    with database(cluster, "d") as db:
        Handled(db).create(max_attempts=1).send("a").start("""
            IF currval('calls') = 1 THEN RAISE query_canceled; END IF;
            IF currval('calls') = 2 THEN PERFORM pg_sleep(3600); END IF;""").blocked()
        assert db.column("SELECT state FROM mq_pending('t')") == ["leased"]
    cluster.execute("ALTER DATABASE d RENAME TO e")
    group = Handled(cluster.connect("e"))
    assert group.bodies(1) == ["a"] and group.row().failed == 0


def test_a_stranger_cannot_make_them_give_way(cluster):
    with database(cluster, "d") as db:
        group = Handled(db).create().start(HANG).send("bad")
        pids = group.blocked()
        cluster.execute("CREATE ROLE stranger LOGIN")
        with raises("42501"):
            cluster.connect(user="stranger").execute("DROP DATABASE d")
        assert group.blocked() == pids and group.calls() == 1


def test_a_database_that_takes_no_connections_is_tried_again(cluster):
    group = Handled(database(cluster, "d")).create(max_attempts=1)
    cluster.execute("ALTER DATABASE d ALLOW_CONNECTIONS false")
    group.start().send("a").until(lambda row: "not currently accepting" in (row.last_error or ""))
    cluster.execute("ALTER DATABASE d ALLOW_CONNECTIONS true")
    assert group.bodies(1) == ["a"]


@pytest.mark.parametrize("mode", ["smart", "fast", "immediate", "kill"])
def test_handlers_come_back_after_a_restart(cluster, mode):
    group = Handled(cluster).create(max_attempts=1).send("a", "b")
    group.start("IF NOT EXISTS (SELECT FROM pg_class WHERE relname = 'go') THEN PERFORM pg_sleep(3600); END IF;")
    group.blocked()
    cluster.execute("CREATE TABLE go ()")
    cluster.restart(mode)
    assert [(row.body, row.attempt) for row in group.seen(2)] == [("a", 1), ("b", 1)]

    # Only after a crash does each have a transaction of its own.
    assert cluster.value("SELECT count(DISTINCT xid) FROM seen") == (1 if mode in ("smart", "fast") else 2)


def test_a_launcher_that_ends_is_replaced_and_finds_its_processes(cluster):
    db = cluster.connect()
    db.execute("SELECT pg_advisory_lock(7)")
    group = Handled(db).create().start(GATE).send("a")
    pids = group.blocked("advisory")
    for pid in (db.value(LAUNCHER), cluster.worker_pid()):
        db.execute("SELECT pg_terminate_backend(%s, 10000)", [pid])
    group.send("b")
    assert group.row().pids == pids
    db.execute("SELECT pg_advisory_unlock(7)")
    assert group.bodies(2) == ["a", "b"]
    assert group.until(state="idle").handled == 2
    assert group.send("c").bodies(3) == ["a", "b", "c"] and len(db.column(LAUNCHER)) == 1


def test_a_standby_runs_no_handler_until_it_is_promoted(cluster):
    group = Handled(cluster).create().start().send("a")
    group.seen(1)
    cluster.configure({"mqstore.max_handler_workers": 0})
    wait_until(lambda: not cluster.column(PROCESSES), "the process to exit")
    standby = cluster.standby({"mqstore.max_handler_workers": 4})
    group.send("b")
    standby.wait_for_replay(cluster)
    there = Handled(standby)
    assert (there.bodies(), there.row().state) == (["a"], "idle")
    assert standby.column("SELECT 1 FROM pg_stat_activity WHERE backend_type ~ 'mqstore'") == []
    standby.promote()
    assert there.bodies(2) == ["a", "b"]


def test_a_copy_of_a_template_comes_paused(cluster):
    with database(cluster, "d") as db:
        Handled(db).create().start()
    cluster.execute("CREATE DATABASE twin TEMPLATE d")
    assert_paused_until_resumed(Handled(cluster.connect("twin")), Handled(cluster.connect("d")))


@pytest.mark.parametrize("target", ["twin", "d"])
def test_a_restored_group_comes_paused(cluster, target):
    original = Handled(database(cluster, "d")).create(batch=7).start()
    cluster.execute("CREATE DATABASE twin")
    cluster.psql(cluster.run("pg_dump", "--clean", "--if-exists", dbname="d").stdout, dbname=target)
    restored = Handled(cluster.connect(target))
    assert restored.row("mq_groups").batch == 7
    assert_paused_until_resumed(restored, original if target != "d" else Handled(cluster).create().start())


def assert_paused_until_resumed(copy, running):
    assert copy.row("mq_groups").paused
    copy.send("a")
    assert running.send("b").bodies(1) == ["b"]
    copy.alter(workers=2)
    assert (copy.row().state, copy.row("mq_groups").paused, copy.bodies()) == ("paused", True, [])
    assert copy.alter(paused=False).bodies(1) == ["a"]
