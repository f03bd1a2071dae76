"""A dump has groups and delays as its snapshot saw them, whatever has happened since."""

import contextlib
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from archive.archiving import archive

from dumping import (AS_ROWS, NO_MESSAGES, assert_finished, dump, fill, load, parts, pending, picture, restored,
                     snapshot_of, unread)
from harness import NoHistory, raises, released, wait_until

MOVE_ALL = """
    SELECT mq_ack('t', consumer_group, id) FROM mq_pending('t') WHERE state = 'leased';
    SELECT mq_discard('t', consumer_group, id) FROM mq_pending('t') WHERE state = 'dead';
    SELECT mq_nack('t', 'plain', id, dead => true) FROM mq_pull('t', 'plain', 20);
    SELECT * FROM mq_pull('t', 'shared', 50, '1 h');
    SELECT * FROM mq_pull('t', 'by_key', 50, '1 h');
    SELECT * FROM mq_pull('t', 'ordered', 50);
    SELECT * FROM mq_pull('t', 'picky', 50);
    SELECT * FROM mq_pull('t', 'fan', 50, consumer => 'a');
    SELECT * FROM mq_pull('t', 'fan', 50, consumer => 'new');
    SELECT mq_drop_consumer('t', 'fan', 'b'), mq_seek('t', 'idle', 'latest'), mq_unsubscribe('t', 'last'),
           mq_subscribe('t', 'new'), mq_send('t', 'new'), mq_send('t', 'new', delay => '1 h');
    SELECT mq_cancel('t', id) FROM mq_pending('t') WHERE body = 'later1';
    SELECT mq_reschedule('t', id, '1 day') FROM mq_pending('t') WHERE body = 'later2'"""


def dump_fails(cluster, *options, dbname="postgres", **more):
    with pytest.raises(RuntimeError, match='could not dump topic "t" as of the snapshot'):
        cluster.run("pg_dump", *options, dbname=dbname, **more)


def fill_log(db):
    """Goes on to a later file of a tiny commitlog."""
    db.execute("SELECT mq_create_topic('filler'), mq_send('filler', repeat('x', 400000)) FROM generate_series(1, 6)")
    db.execute("SELECT mq_drop_topic('filler')")


def test_groups_that_have_moved_come_back_where_they_were(db, dbname, connect, shared_cluster, new_database, form):
    fill(db, connect())
    expected = picture(db)
    with snapshot_of(connect()) as snapshot:
        for statement in MOVE_ALL.split(";"):
            db.execute(statement)
        assert all(unread(db).get(group) != rows for group, rows in expected["unread"].items())
        script = dump(shared_cluster, dbname, *form, snapshot)
    copy = new_database()
    load(shared_cluster, copy, script)
    assert picture(copy) == expected


def test_archived_and_compacted_topic_from_a_standby_and_through_a_crash(make_cluster, form):
    cluster = make_cluster()
    db = cluster.connect()
    standby = cluster.standby()
    fill(db, cluster.connect())
    db.execute("""SELECT mq_seek('t', 'idle', queue => q, to_offset => 100) FROM generate_series(0, 1) q;
                  SELECT mq_alter_group('t', consumer_group, 'keep_unread', consumer_group = 'idle') FROM mq_groups;
                  SELECT mq_alter_topic('t', 'compact_after', '0')""")
    fill_log(db)
    db.execute("SELECT mq_expire(); SELECT mq_alter_topic('t', 'compact_after', '1 day')")
    assert db.value("SELECT count(*) FROM mq_files WHERE kind = 'archive'") > 0
    assert db.value("SELECT count(*) FROM mq.t WHERE queue_offset < 100") == 0
    expected = picture(db)
    db.execute("SELECT mq_flush()")
    standby.wait_for_replay(cluster)
    with snapshot_of(standby.connect()) as snapshot:
        db.execute("SELECT mq_ack('t', 'shared', id) FROM mq_pull('t', 'shared', 50, '1 h')")
        standby.wait_for_replay(cluster)
        scripts = parts(dump(standby, "postgres", *form, snapshot))
    restored(cluster, scripts["schema"] + scripts["state"] + scripts["messages"])
    cluster.restart("kill")
    copy = cluster.connect("copy")
    assert copy.column("SELECT loaded_at IS NOT NULL FROM mq_restores") == [True]
    load(cluster, copy, scripts["groups"])
    assert picture(copy) == expected
    copy.execute("SELECT mq_expire()")
    cluster.restart("kill")
    assert picture(cluster.connect("copy")) == expected
    assert cluster.rows("SELECT * FROM mq_verify()") == []


@pytest.mark.parametrize("cleaned", ["never", "before the snapshot", "after the moves"])
def test_where_a_group_was_is_looked_up_in_older_files(cluster, cleaned):
    db = cluster.connect()
    db.execute("""SELECT mq_create_topic(t, 1), mq_subscribe(t, 'g'), mq_alter_topic(t, 'retention', 'forever')
                  FROM unnest('{t,quiet}'::text[]) t;
                  SELECT mq_send(t, n::text) FROM generate_series(1, 5) n, unnest('{t,quiet}'::text[]) t ORDER BY n""")
    db.execute("SELECT * FROM mq_pull('t', 'g', 2); SELECT * FROM mq_pull('quiet', 'g', 2)")
    db.execute("SELECT mq_subscribe('t', 'still'), mq_subscribe('t', 'acking')")
    db.execute("SELECT mq_nack('t', 'still', id, dead => true) FROM mq_pull('t', 'still', 1)")
    db.execute("SELECT * FROM mq_pull('t', 'acking', 1, '1 us')")
    still = [row for row in pending(db) if row.consumer_group == "still"]

    def roll(cleans):
        if cleans:
            db.execute("SELECT mq_expire()")  # Or the verdicts so far may be written into a file that stays.
            cluster.configure({"mqstore.retention": "1s"})
        before = db.value("SELECT log_end FROM mq_status")
        fill_log(db)
        if cleans:
            wait_until(lambda: db.value("SELECT log_start FROM mq_expire(), mq_status") > before, "files to go")
            cluster.configure({"mqstore.retention": None})

    db.execute("SELECT mq_create_topic('kept'), mq_send('kept', repeat('x', 400000)) FROM generate_series(1, 16)")
    db.execute("SELECT mq_alter_topic('kept', 'dump', false)")
    if cleaned == "before the snapshot":
        roll(True)
        db.execute("SELECT mq_send('kept', 'x'), mq_flush(), pg_sleep(0.1); COMMIT; SELECT pg_sleep(0.1)")
        db.execute("SELECT mq_send('kept', 'x')")
    with snapshot_of(cluster.connect()) as snapshot:
        db.execute("SELECT mq_nack('t', 'g', id, dead => true) FROM mq_pull('t', 'g', 2)")
        db.execute("SELECT * FROM mq_pull('t', 'acking', 1) UNION ALL SELECT * FROM mq_pull('t', 'acking', 1)")
        roll(cleaned == "after the moves")
        if cleaned == "after the moves":
            return dump_fails(cluster, snapshot)
        script = dump(cluster, "postgres", snapshot)
    copy = restored(cluster, script)
    assert [row.body for row in unread(copy)["g", None]] == list("345")
    assert [row.body for row in unread(copy, "quiet")["g", None]] == list("345")
    assert [row.body for row in unread(copy)["still", None]] == list("2345")
    assert sorted(row.body for row in unread(copy)["acking", None]) == list("12345")
    assert [row for row in pending(copy) if row.consumer_group != "acking"] == still
    assert_finished(copy)


@pytest.mark.parametrize("source", ["primary", "restarted", "standby"])
def test_first_pull_of_a_store_that_has_been_cleaned_and_quiet(cluster, source):
    cluster.execute("""SELECT mq_create_topic('t', 1), mq_subscribe('t', 'g');
                       SELECT mq_send('t', n::text) FROM generate_series(1, 3) n""")
    dumped = cluster.standby() if source == "standby" else cluster
    archive(cluster)
    if source == "restarted":
        cluster.restart()
    elif source == "standby":
        dumped.wait_for_replay(cluster)
    with snapshot_of(dumped.connect()) as snapshot:
        cluster.execute("SELECT * FROM mq_pull('t', 'g', 2)")
        cluster.execute("SELECT mq_expire()")
        if source == "standby":
            dumped.wait_for_replay(cluster)
        script = dump(dumped, "postgres", snapshot)
    assert [row.body for row in unread(restored(cluster, script))["g", None]] == list("123")


def test_message_that_was_acknowledged_since_is_not_lost_with_the_record_of_its_lease(cluster):
    db = cluster.connect()
    db.execute("""SELECT mq_create_topic('t', 1), mq_alter_topic('t', 'retention', 'forever');
                  SELECT mq_subscribe('t', 'g'), mq_subscribe('t', 'still'), mq_send('t', 'x')""")
    db.execute("SELECT * FROM mq_pull('t', 'g', 1, '1 h'); SELECT * FROM mq_pull('t', 'still')")
    before = db.value("SELECT log_end FROM mq_status")
    db.execute("SELECT mq_create_topic('kept'), mq_send('kept', repeat('x', 400000)) FROM generate_series(1, 6)")
    for _ in range(3):    # a verdict in the last file, and then a commit
        db.execute("SELECT mq_send('kept', 'x'); COMMIT; SELECT pg_sleep(0.1)")
    with snapshot_of(cluster.connect()) as snapshot:
        db.execute("SELECT mq_ack('t', 'g', id) FROM mq_pending('t')")
        cluster.configure({"mqstore.retention": "1s"})
        wait_until(lambda: db.value("SELECT log_start FROM mq_expire(), mq_status") > before, "files to go")
        dump_fails(cluster, snapshot)


@pytest.mark.parametrize("meanwhile", ["DELETE FROM mq.t WHERE body = '4'",
                                       "SELECT * FROM mq_pull('t', 'g', 1, '1 h')"])
def test_expiry_after_a_topic_was_read_moves_no_group(db, connect, meanwhile):
    db.execute("SELECT mq_create_topic('t', 1), mq_subscribe('t', 'g', keep_unread => false)")
    db.execute("SELECT mq_send('t', n::text) FROM generate_series(1, 6) n")
    db.execute("DELETE FROM mq.t WHERE body = '5'; SELECT * FROM mq_pull('t', 'g', 1)")
    dumper = connect()
    with snapshot_of(dumper):
        dumper.execute("SELECT * FROM mq.t")
        db.execute(meanwhile)
        db.execute("SELECT mq_alter_topic('t', 'retention', '1 ms')")
        wait_until(lambda: db.value("SELECT min_offset FROM mq_expire(), mq_queues") == 6, "all to expire")
        assert dumper.rows("""SELECT kind, rank, number FROM mq_dump.stream()
                              WHERE kind IN ('bookmark', 'passed')""") == [("bookmark", 1, 0)]


def test_delays_that_fire_during_a_dump_come_once(db, dbname, connect, shared_cluster, new_database, form):
    db.execute("SELECT mq_create_topic('t', 2), mq_subscribe('t', 'g'); CREATE TABLE handled (body text)")
    db.execute("SELECT mq_send('t', n::text, delay => n * interval '0.3 ms') FROM generate_series(1, 5000) n")
    consumer, scripts = connect(), []

    def consume():
        while consumer.value("SELECT count(*) FROM handled") < 5000:
            consumer.execute("INSERT INTO handled SELECT body FROM mq_pull('t', 'g', 20)")
            consumer.execute("""INSERT INTO handled SELECT body FROM mq_pull('t', 'g', 20, '1 h')
                                WHERE mq_ack('t', 'g', id); SELECT mq_wait('t', 'g', '10 ms')""")

    thread = threading.Thread(target=consume, daemon=True)
    thread.start()
    while len(scripts) < 3:
        scripts.append(dump(shared_cluster, dbname, *form))
    thread.join()
    for script in scripts:
        copy = new_database()
        load(shared_cluster, copy, script)
        wait_until(lambda: copy.value("SELECT delayed FROM mq_topics") == 0, "the delays to fire")
        copy.execute("INSERT INTO handled SELECT body FROM mq_pull('t', 'g', 10000)")
        assert copy.column("SELECT body::int FROM handled ORDER BY 1") == list(range(1, 5001))


def test_delays_that_fire_while_their_queue_is_read_keep_their_order(db, dbname, connect, shared_cluster, new_database):
    db.execute("SELECT mq_create_topic('t', 1), mq_subscribe('t', 'g')")
    schema = dump(shared_cluster, dbname, NO_MESSAGES)
    dumper, copy = connect(), new_database()
    db.execute("SELECT mq_send('t', n::text, 'k', deliver_at => now() + '1 s') FROM generate_series(1, 5) n")
    with snapshot_of(dumper):
        dumper.execute("DECLARE c CURSOR FOR SELECT row_to_json(r)::text FROM (SELECT mq_dump.stream() r) s")
        rows = dumper.column("FETCH 3 FROM c")
        wait_until(lambda: db.value("SELECT delayed FROM mq_topics") == 0, "the delays to fire")
        rows += dumper.column("FETCH ALL FROM c")
    load(shared_cluster, copy, schema)
    copy.execute("INSERT INTO mq_dump.state SELECT * FROM json_populate_recordset(NULL::mq_dump.state, %s)",
                 [f"[{','.join(rows)}]"])
    wait_until(lambda: copy.value("SELECT delayed FROM mq_topics") == 0, "them to fire in the copy")
    assert [row.body for row in unread(copy)["g", None]] == list("12345")


def test_what_changes_while_the_stream_is_read(db, dbname, connect, shared_cluster, new_database):
    db.execute("SELECT mq_create_topic('a'), mq_send('a', n::text) FROM generate_series(1, 3) n")
    fill(db, connect())
    expected = picture(db)
    dumper, copy = connect(), new_database()
    scripts = parts(dump(shared_cluster, dbname))
    with snapshot_of(dumper):
        dumper.execute("DECLARE c CURSOR FOR SELECT row_to_json(r)::text FROM (SELECT mq_dump.stream() r) s")
        rows = dumper.column("FETCH 2 FROM c")
        for statement in MOVE_ALL.split(";"):
            db.execute(statement)
        db.execute("SELECT mq_flush()")
        rows += dumper.column("FETCH ALL FROM c")
    load(shared_cluster, copy, scripts["schema"] + scripts["groups"])
    copy.execute("INSERT INTO mq_dump.state SELECT * FROM json_populate_recordset(NULL::mq_dump.state, %s)",
                 [f"[{','.join(rows)}]"])
    assert picture(copy) == expected
    assert_finished(copy)


def test_jobs_that_are_done_during_a_dump_do_not_expire_under_it(cluster):
    db = cluster.connect()
    db.execute("""CREATE TABLE slow (); SELECT mq_create_topic(t, 1), mq_subscribe(t, 'g'), mq_send(t, 'job'),
                  mq_alter_topic(t, 'retention', '1 ms'), mq_alter_topic(t, 'dump', t = 't')
                  FROM unnest('{t,left_out}'::text[]) t""")
    left = "SELECT topic FROM mq_expire(), mq_topics WHERE messages > 0"
    with ThreadPoolExecutor() as pool:
        with (blocker := cluster.connect()).transaction():
            blocker.execute("LOCK slow")
            script = pool.submit(cluster.run, "pg_dump", env={"PGAPPNAME": "nightly"})
            wait_until(lambda: db.rows("SELECT 1 FROM pg_locks WHERE NOT granted"), "pg_dump to wait")
            db.execute("SELECT * FROM mq_pull('t', 'g'); SELECT * FROM mq_pull('left_out', 'g')")
            fill_log(db)
            wait_until(lambda: db.column(left) == ["t"], "the topic that is not dumped to expire")
            assert db.value("SELECT log_start FROM mq_expire(), mq_status") == 0
        copy = restored(cluster, script.result().stdout)
    wait_until(lambda: db.column(left) == [], "the other to follow")
    wait_until(lambda: db.value("SELECT log_start FROM mq_expire(), mq_status") > 0, "the files to go")
    assert [row.body for row in unread(copy)["g", None]] == ["job"]
    assert_finished(copy)


def test_job_that_has_expired_under_a_dump_fails_it(cluster):
    db = cluster.connect()
    db.execute("""SELECT mq_create_topic('t', 1), mq_subscribe('t', 'g'), mq_send('t', 'job'),
                         mq_alter_topic('t', 'retention', '1 ms')""")
    with snapshot_of(cluster.connect()) as snapshot:
        db.execute("SELECT * FROM mq_pull('t', 'g')")
        wait_until(lambda: db.value("SELECT messages FROM mq_expire(), mq_topics") == 0, "it to expire")
        dump_fails(cluster, snapshot)


@pytest.mark.parametrize("keep_unread, reads", [(True, True), (False, True), (False, False)])
def test_max_bytes_takes_what_a_group_reads_while_the_stream_is_read(db, connect, keep_unread, reads):
    db.execute("SELECT mq_create_topic(t, 1), mq_send(t, 'x') FROM unnest('{a,t}'::text[]) t")
    db.execute("SELECT mq_subscribe('t', 'g', keep_unread => %s)", [keep_unread])
    db.execute("SELECT mq_send('t', repeat('x', 100000)) FROM generate_series(1, 20)")
    dumper = connect()
    with raises("40001", 'Group "g"|topic "t"') if reads else contextlib.nullcontext(), snapshot_of(dumper):
        dumper.execute("DECLARE c CURSOR FOR SELECT (r).kind, (r).number FROM (SELECT mq_dump.stream() r) s; FETCH c")
        db.execute("SELECT count(*) FROM mq_pull('t', 'g', 100)" if reads else "SELECT")
        db.execute("SELECT mq_alter_topic('t', 'max_bytes', '1MB')")
        wait_until(lambda: db.value("SELECT min_offset FROM mq_expire(), mq_queues WHERE topic = 't'") > 5, "expiry")
        rows = dumper.rows("FETCH ALL FROM c")
        assert dict(rows)["bookmark"] + [kind for kind, _ in rows].count("queued") == 21


@pytest.mark.parametrize("state", ["no verdict yet", "tombstones", "archived"])
def test_messages_that_move_to_a_table_after_the_snapshot_stay_in_the_dump(cluster, state):
    db = cluster.connect()
    fill(db, cluster.connect())
    db.execute("CREATE TABLE moved (body text)")
    if state == "archived":
        archive(db)
    for _ in range(2):    # a verdict in the last file, and then a commit
        db.execute("SELECT mq_send('t', 'last'); COMMIT; SELECT pg_sleep(0.1)")
    expected, dumper = picture(db), cluster.connect()
    dumper.execute("SET synchronize_seqscans = off; SELECT set_config('search_path', '', false)")
    with snapshot_of(dumper) as snapshot:
        db.execute("SELECT mq_send('t', 'new')")
        db.execute("""WITH d AS (DELETE FROM mq.t WHERE queue_offset < 20 OR queue_offset % 7 < 3 OR body = 'new'
                                 RETURNING body) INSERT INTO moved TABLE d""")
        if state == "no verdict yet":
            assert dumper.value("SELECT sum(number) FROM mq_dump.stream() WHERE kind = 'batch'") == len(
                expected["messages"])
        else:
            time.sleep(1.2)    # a verdict, and a round of expiry
        script = dump(cluster, "postgres", snapshot)
        as_rows = dump(cluster, "postgres", snapshot, AS_ROWS)
        db.execute("SELECT mq_expire()")    # erases them
        dump_fails(cluster, snapshot)
    assert picture(restored(cluster, script)) == expected
    assert picture(restored(cluster, as_rows, "from_rows")) == expected


@pytest.mark.parametrize("statement", ["TRUNCATE mq.t", "SELECT mq_drop_topic('t')"])
def test_topic_that_is_emptied_under_a_dump_fails_it(db, dbname, connect, shared_cluster, statement):
    db.execute("SELECT mq_create_topic('t', 1), mq_send('t', 'x')")
    with snapshot_of(connect()) as snapshot:
        db.execute(statement)
        dump_fails(shared_cluster, snapshot, "--data-only", dbname=dbname)


def test_standby_whose_primary_has_expired_a_job_fails_the_dump(cluster):
    db = cluster.connect()
    db.execute("""SELECT mq_create_topic('t', 1), mq_subscribe('t', 'g', keep_unread => false), mq_send('t', 'job')""")
    standby = cluster.standby()
    with snapshot_of(standby.connect()) as snapshot:
        db.execute("SELECT * FROM mq_pull('t', 'g'); SELECT mq_alter_topic('t', 'retention', '1 ms')")
        wait_until(lambda: db.value("SELECT messages FROM mq_expire(), mq_topics") == 0, "it to expire")
        standby.wait_for_replay(cluster)
        dump_fails(standby, snapshot)


def test_new_consumer_and_fresh_truncation_leave_a_dump_exact(cluster):
    db = cluster.connect()
    db.execute("SELECT mq_create_topic('t', 2), mq_subscribe('t', 'g'), mq_subscribe('t', 'fan', broadcast => true)")
    archive(db)
    for _ in range(2):    # a verdict in the last file, and then a commit
        db.execute("SELECT mq_send('t', 'gone'); COMMIT; SELECT pg_sleep(0.1)")
    dumper = cluster.connect()
    db.execute("TRUNCATE mq.t")
    with snapshot_of(dumper):
        db.execute("SELECT * FROM mq_pull('t', 'fan', consumer => 'new')")
        assert dumper.rows("""SELECT DISTINCT consumer_group, consumer, number, inexact FROM mq_dump.stream()
                              WHERE kind = 'bookmark' OR inexact""") == [("g", None, 0, None)]


def test_topics_that_are_renamed_or_created_during_a_dump(db, connect):
    db.execute("SELECT mq_create_topic(t, 1), mq_send(t, t) FROM unnest('{a,b}'::text[]) t")
    dumper = connect()
    with snapshot_of(dumper):
        db.execute("ALTER FOREIGN TABLE mq.a RENAME TO c; SELECT mq_create_topic('d')")
        assert dumper.rows("SELECT kind, coalesce(topic_name, substr(body, 73), reason) FROM mq_dump.stream()") == [
            ("topic", "a"), ("batch", "a\x1f"), ("end", None),
            ("topic", "b"), ("batch", "b\x1f"), ("end", None)]


def test_timers_that_fire_while_a_held_retry_is_restored(db, dbname, shared_cluster, new_database, form):
    db.execute("""SELECT mq_create_topic('t', 1), mq_subscribe('t', 'ordered', ordered => true), mq_subscribe('t', 'g'),
                         mq_send('t', 'old'), mq_alter_topic('t', 'retention', '1 ms')""")
    db.execute("""SELECT mq_nack('t', g, id, '1 h', dead => g = 'g')
                  FROM unnest('{ordered,g}'::text[]) g, mq_pull('t', g)""")
    wait_until(lambda: db.value("SELECT messages FROM mq_expire(), mq_topics") == 0, "it to expire")
    db.execute("SELECT mq_alter_topic('t', 'retention', NULL)")
    db.execute("SELECT count(mq_send('t', 'done')) FROM generate_series(1, 20000)")
    db.execute("SELECT count(*) FROM mq_pull('t', 'g', 20000)")
    db.execute("SELECT count(mq_send('t', n::text, delay => n * interval '2 ms')) FROM generate_series(1, 600) n")
    copy = new_database()
    load(shared_cluster, copy, dump(shared_cluster, dbname, *form))
    wait_until(lambda: copy.value("SELECT delayed FROM mq_topics") == 0, "the delays to fire")
    groups = unread(copy)
    assert ([int(row.body) for row in groups["g", None]], groups["ordered", None]) == (list(range(1, 601)), [])
    assert [(row.consumer_group, row.state, row.body) for row in pending(copy)] == [
        ("g", "dead", "old"), ("ordered", "retrying", "old")]
    assert_finished(copy)


def test_fired_delay_that_a_synchronous_standby_lacks_is_dumped(make_cluster, form):
    cluster = make_cluster({"synchronous_commit": "local"})
    db = cluster.connect()
    db.execute("SELECT mq_create_topic('t', 1), mq_subscribe('t', 'g'), mq_send('t', 'x', delay => '1 h')")
    cluster.configure({"synchronous_commit": "on", "synchronous_standby_names": "absent"})
    db.execute("SET synchronous_commit = local; SELECT mq_reschedule('t', id, '0.3 s') FROM mq_pending('t')")
    wait_until(lambda: db.value("SELECT delayed FROM mq_topics") == 0, "the delay to fire")
    db.execute("SELECT mq_send('t', 'behind it')")
    assert db.column("SELECT body FROM mq.t") == ["behind it"]
    script = dump(cluster, "postgres", *form)
    cluster.configure({"synchronous_commit": "local", "synchronous_standby_names": None})
    bodies = [row.body for row in unread(restored(cluster, script))["g", None]]
    assert bodies == (["behind it", "x"] if form else ["x", "behind it"])


@contextlib.contextmanager
def stalled_send(cluster, topic):
    """Inside the block a send with the tag "slow" has its offset, and its commit waits for a standby."""
    cluster.configure({"synchronous_commit": "local", "synchronous_standby_names": "absent"})
    slow = cluster.connect()
    with ThreadPoolExecutor() as pool:
        def send():
            while not stalled.is_set():    # until the checkpointer has the setting too
                slow.execute(f"SET synchronous_commit = on; SELECT mq_send('{topic}', 'slow', tag => 'slow')")

        stalled = threading.Event()
        pool.submit(send)
        try:
            wait_until(lambda: cluster.rows("SELECT 1 FROM pg_stat_activity WHERE wait_event = 'SyncRep'"), "it")
            stalled.set()
            yield
        finally:
            stalled.set()
            cluster.configure({"synchronous_standby_names": None})


def test_group_whose_tags_stepped_over_a_running_commit(cluster, form):
    db = cluster.connect()
    db.execute("SELECT mq_create_topic('t', 1), mq_subscribe('t', g, '{a}') FROM unnest('{g,idle}'::text[]) g")
    db.execute("SELECT mq_send('t', '0', tag => 'a')")
    with stalled_send(cluster, "t"):
        db.execute("SELECT mq_send('t', n::text, tag => 'a') FROM generate_series(1, 3) n")
        assert db.column("SELECT body FROM mq_pull('t', 'g', 2)") == ["0", "1"]
        db.execute("SELECT mq_nack('t', 'g', id, dead => true) FROM mq_pull('t', 'g', 1)")
        scripts = parts(dump(cluster, "postgres", *form))
    for last, other in [("groups", "state"), ("state", "groups")]:
        copy = restored(cluster, "".join(scripts[part] for part in ("schema", "messages", other, last)), f"by_{last}")
        assert (unread(copy), pending(copy)) == (unread(db), pending(db))
        assert_finished(copy)


def restore_all_but_groups_of_a_dead_letter(cluster, db):
    """Its message has been compacted away, so the last part will make a tombstone."""
    db.execute("SELECT mq_create_topic('t', 1), mq_subscribe('t', 'g'), mq_send('t', 'old', 'k')")
    db.execute("""SELECT mq_nack('t', 'g', id, dead => true) FROM mq_pull('t', 'g');
                  SELECT mq_send('t', 'new', 'k'), mq_alter_topic('t', 'compact_after', '0')""")
    wait_until(lambda: db.value("SELECT messages FROM mq_expire(), mq_topics") == 1, "compaction")
    db.execute("SELECT mq_alter_topic('t', 'compact_after', NULL)")
    scripts = parts(dump(cluster, "postgres"))
    return restored(cluster, scripts["schema"] + scripts["messages"] + scripts["state"]), scripts


def test_failed_restore_that_is_given_up_before_its_verdict(fault_cluster):
    cluster, db = fault_cluster, fault_cluster.connect()
    copy, scripts = restore_all_but_groups_of_a_dead_letter(cluster, db)
    db.execute("SELECT mq_create_topic('other')")
    with stalled_send(cluster, "other"):
        cluster.arm("commit_before", "error")
        assert cluster.run("psql", "-X", dbname="copy", input=scripts["groups"]).stderr
        copy.execute("SELECT mq_finish_restore('t', discard => true)")
    copy.execute("SELECT mq_expire()")
    assert copy.value("SELECT messages FROM mq_topics") == 1
    assert db.rows("SELECT * FROM mq_verify()") == []


def test_failed_commit_and_a_restore_that_is_given_up(fault_cluster):
    cluster, db = fault_cluster, fault_cluster.connect()
    copy, scripts = restore_all_but_groups_of_a_dead_letter(cluster, db)
    cluster.arm("commit_before", "error")
    assert cluster.run("psql", "-X", dbname="copy", input=scripts["groups"]).stderr
    copy.execute("SELECT mq_expire()")
    assert copy.column("SELECT body FROM mq.t") == ["old", "new"]    # until a group has the dead letter

    cluster.configure({"mqstore.restore_timeout": "1s"})
    cluster.wait_for_log('the restore of topic "t" in database [0-9]+ has not finished')
    wait_until(lambda: copy.rows("SELECT * FROM mq_restores") == [("t", "groups", None, None)], "the settings to apply")
    cluster.configure({"mqstore.restore_timeout": None})
    load(cluster, copy, scripts["groups"])
    assert picture(copy) == picture(db)
    assert_finished(copy)
    assert db.rows("SELECT * FROM mq_verify()") == []


def test_parts_that_commit_at_the_same_time(fault_cluster):
    cluster, db = fault_cluster, fault_cluster.connect()
    fill(db, cluster.connect())
    scripts = parts(dump(cluster, "postgres"))
    copy = restored(cluster, scripts["schema"])
    with ThreadPoolExecutor() as pool:
        with cluster.paused("commit_before"):
            loads = [pool.submit(load, cluster, copy, scripts["state"])]
            cluster.wait_reached("commit_before")
            loads.append(pool.submit(load, cluster, copy, scripts["groups"]))
            wait_until(lambda: db.rows("SELECT 1 FROM pg_locks WHERE NOT granted"), "the second to wait its turn")
        assert [each.result() for each in loads] == [None, None]
    assert picture(copy) == picture(db)
    assert_finished(copy)


def test_dump_from_1_0(make_cluster, shared_cluster, new_database):
    try:
        old = make_cluster(installation=released("1.0"))
    except NoHistory as reason:
        pytest.skip(str(reason))
    old.execute("SELECT mq_create_topic('t', 1), mq_subscribe('t', 'g'), mq_send('t', 'a'), mq_send('t', 'b')")
    old.execute("SELECT * FROM mq_pull('t', 'g', 1); SELECT mq_create_topic('u'), mq_send('u', 'no group')")
    copy = new_database()
    load(shared_cluster, copy, dump(old, "postgres", AS_ROWS))
    assert [row.body for row in unread(copy)["g", None]] == ["a", "b"]
    assert_finished(copy)
