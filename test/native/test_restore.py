"""A restore carries each group's place and the waiting messages, whatever the order of its parts."""

import contextlib
import itertools
import json
import re
import time

import pytest

from dumping import (AS_ROWS, NO_MESSAGES, OWN_ROW, POSTPONED, assert_finished, dump, fill, load, parts, pending,
                     picture, unread)
from harness import raises, wait_until


@pytest.fixture
def cluster(shared_cluster):
    return shared_cluster


@pytest.fixture
def filled(db, connect):
    fill(db, connect())
    return picture(db)


@pytest.fixture
def small(db):
    """Group g has passed 1 and 2, has 3 as a dead letter, and has yet to read 4 and 5."""
    db.execute(f"""SELECT mq_create_topic('t', 1), mq_subscribe('t', 'g');
                   SELECT mq_send('t', n::text, 'key', CASE WHEN n IN (1, 4) THEN {OWN_ROW} END)
                   FROM generate_series(1, 5) n;
                   SELECT mq_send('t', 'secret', delay => '1 h')""")
    db.execute("""SELECT * FROM mq_pull('t', 'g', 2);
                  SELECT mq_nack('t', 'g', id, reason => 'why', dead => true) FROM mq_pull('t', 'g', 1)""")
    return picture(db)


def bodies(db, group="g"):
    return [row.body for row in unread(db)[group, None]]


def waiting_for(db):
    return db.column("SELECT waiting_for FROM mq_restores")


@pytest.mark.parametrize("dump_options, restore_options", [
    (["-Fp"], []),
    (["-Fp", "--rows-per-insert=500"], ["--single-transaction"]),
    (["-Fc"], ["--single-transaction"]),
    (["-Fd"], ["--jobs=3"]),
    (["-Fc", "--inserts"], ["--jobs=3"]),
    (["-Fp", AS_ROWS], []),
    (["-Fc", AS_ROWS, "--rows-per-insert=50"], ["--jobs=3"]),
])
def test_everything_comes_back(db, dbname, cluster, filled, new_database, scratch, dump_options, restore_options):
    copy = new_database()
    dump(cluster, dbname, *dump_options, "-f", scratch / "dump")
    restore = ["psql", "-Xq", "-f"] if "-Fp" in dump_options else ["pg_restore"]
    assert not cluster.run(*restore, scratch / "dump", *restore_options, "-d", copy.info.dbname).stderr
    assert picture(copy) == filled
    assert {row.state for row in filled["pending"]} == {"delayed", "retrying", "dead"}
    assert_finished(copy)


def test_groups_load_before_or_after_the_messages(dbname, cluster, filled, new_database):
    scripts = parts(dump(cluster, dbname, "--clean", "--if-exists"))
    for first, last, awaited in [("state", "groups", ["groups"]), ("groups", "state", [])]:
        copy = new_database()
        load(cluster, copy, scripts["schema"] + scripts[first])
        assert waiting_for(copy) == awaited
        load(cluster, copy, scripts[last])
        assert picture(copy) == filled, first
        assert_finished(copy)


def test_rows_groups_and_state_load_in_any_order(dbname, cluster, filled, new_database):
    scripts = parts(dump(cluster, dbname, AS_ROWS, "--clean", "--if-exists"))
    copy = new_database()
    for order in itertools.permutations(["messages", "groups", "state"]):
        load(cluster, copy, scripts["schema"] + scripts[order[0]], warns=POSTPONED)
        load(cluster, copy, scripts[order[1]])
        assert waiting_for(copy) == [order[2]]
        load(cluster, copy, scripts[order[2]])
        assert picture(copy) == filled, order
        assert_finished(copy)


def test_failures_and_who_failed_are_kept(db, dbname, cluster, new_database, form):
    db.execute("SELECT mq_create_topic('t', 1), mq_subscribe('t', 'g', max_attempts => 3, retry_delays => '{0}')")
    db.execute("SELECT mq_send('t', 'x', 'k')")
    for call in ("mq_release", "mq_release", "mq_nack"):
        db.execute(f"SELECT {call}('t', 'g', id) FROM mq_pull('t', 'g', consumer => 'w')")
    db.execute("SELECT * FROM mq_pull('t', 'g', lease => '1 us', consumer => 'w')")
    trace = "SELECT consumer, state, attempt, changed_at, due_at, reason FROM mq_trace('t', 'k')"
    copy = new_database()
    load(cluster, copy, dump(cluster, dbname, *form))
    assert copy.row(trace) == db.row(trace)
    assert copy.row(trace).reason == "lease expired"
    assert copy.column("SELECT attempt FROM mq_pull('t', 'g') WHERE mq_nack('t', 'g', id)") == [5]
    assert copy.row(trace).state == "dead"


def test_delays_that_came_due_in_between_keep_their_order(db, dbname, cluster, small, new_database, form):
    db.execute("SELECT mq_send('t', 'b', deliver_at => '2030-01-02'), mq_send('t', 'a', deliver_at => '2030-01-01')"
               .replace("2030", str(time.gmtime().tm_year + 2)))
    copy = new_database()
    load(cluster, copy, dump(cluster, dbname, *form).replace(f"{time.gmtime().tm_year + 2}-01-0", "2020-01-0"))
    wait_until(lambda: len(bodies(copy)) == 4, "them to fire")
    assert bodies(copy) == ["4", "5", "a", "b"]


def test_message_of_which_only_a_dead_letter_or_retry_is_left(db, dbname, cluster, new_database, form):
    db.execute("""SELECT mq_create_topic('t', 1), mq_subscribe('t', 'g'), mq_subscribe('t', 'by_key'),
                         mq_subscribe('t', 'behind', keep_unread => false),
                         mq_alter_group('t', 'by_key', 'ordered_by_key', true), mq_send('t', 'old', 'k')""")
    db.execute("""SELECT mq_nack('t', 'g', id, reason => 'why', dead => true) FROM mq_pull('t', 'g');
                  SELECT mq_nack('t', 'by_key', id, '1 h') FROM mq_pull('t', 'by_key');
                  SELECT mq_alter_topic('t', 'retention', '1 ms')""")
    wait_until(lambda: db.execute("SELECT mq_expire()") and not db.rows("SELECT * FROM mq.t"), "it to expire")
    db.execute("SELECT mq_alter_topic('t', 'retention', NULL)")
    db.execute("SELECT mq_send('t', 'same key', 'k'), mq_send('t', 'other', 'o'), mq_send('t', 'last', 'l')")
    db.execute("SELECT * FROM mq_pull('t', 'g', 2)")
    for by_key in (True, False):
        db.execute("SELECT mq_alter_group('t', 'by_key', 'ordered_by_key', %s)", [by_key])
        expected = picture(db)
        copy = new_database()
        load(cluster, copy, dump(cluster, dbname, *form))
        assert picture(copy) == expected
        assert bodies(copy, "by_key") == ["same key", "other", "last"][by_key:]
        assert ("behind", 1) in expected["missed"]
        assert copy.column("SELECT lag FROM mq_groups ORDER BY consumer_group") == [3, 3, 1]
        copy.execute("SELECT mq_expire(), mq_redrive('t', 'g', id) FROM mq_dead_letters('t', 'g')")
        assert sorted(bodies(copy)) == ["last", "old"]
    assert db.rows("SELECT * FROM mq_verify()") == []


def test_data_only_into_a_topic_that_has_messages_and_groups(dbname, cluster, small, new_database, form):
    copy = new_database()
    copy.execute("CREATE EXTENSION mqstore; SELECT mq_create_topic('t', 1), mq_subscribe('t', 'g'), mq_send('t', 'a')")
    script = dump(cluster, dbname, *form, "--data-only", "--disable-triggers", "--exclude-table-data=mq_group_settings")
    load(cluster, copy, script)
    assert bodies(copy) == ["a", "4", "5"]
    assert pending(copy) == small["pending"]
    assert_finished(copy)


def test_group_that_is_in_use_stays_where_it_is(dbname, cluster, small, new_database):
    scripts = parts(dump(cluster, dbname, AS_ROWS))
    copy = new_database()
    load(cluster, copy, scripts["schema"] + scripts["messages"] + scripts["groups"])
    copy.execute("SELECT * FROM mq_pull('t', 'g', 4)")
    load(cluster, copy, scripts["state"], warns='could not restore the place of group "g"')
    assert bodies(copy) == ["5"]
    assert_finished(copy, "in use already")


def test_stranger_among_the_messages_is_not_skipped(dbname, cluster, small, new_database, form):
    lines = dump(cluster, dbname, *form, "--inserts").split("\n")
    first = next(n for n, line in enumerate(lines) if line.startswith("INSERT INTO mq") and "'key'" in line)
    lines.insert(first + 1, "SELECT public.mq_send('t', 'new');")
    copy = new_database()
    load(cluster, copy, "\n".join(lines), warns=form and "could not restore the groups' places in queue 0")
    assert bodies(copy) == (["1", "new", "2", "3", "4", "5"] if form else ["new", "4", "5"])
    assert_finished(copy, form and "others lie among them")


@pytest.mark.parametrize("options", [[NO_MESSAGES], [NO_MESSAGES, "--jobs=2"]])
def test_dump_without_messages_misplaces_no_group(dbname, cluster, small, new_database, scratch, options):
    copy = new_database()
    assert not cluster.run("pg_dump", "-Fd", "-f", scratch / "dump", *options, dbname=dbname).stderr
    assert not cluster.run("pg_restore", scratch / "dump", "-d", copy.info.dbname).stderr
    copy.execute("SELECT mq_send('t', 'new')")
    assert (bodies(copy), pending(copy)) == (["new"], [])
    assert_finished(copy)


def test_settings_wait_for_the_groups(db, dbname, cluster, small, new_database, form):
    scripts = parts(dump(cluster, dbname, *form))
    copy = new_database()
    load(cluster, copy, scripts["schema"])
    copy.execute("""ALTER FOREIGN TABLE mq.t OPTIONS (retention '1 ms', max_bytes '1', compact_after '0');
                    SELECT mq_subscribe('t', 'slow')""")
    load(cluster, copy, scripts["messages" if form else "state"])
    copy.execute("SELECT mq_send('t', '6', 'key'); SELECT mq_unsubscribe('t', 'slow')")
    for part in ["state", "groups"] if form else ["groups"]:
        copy.execute("SELECT mq_expire()")
        assert copy.value("SELECT count(*) FROM mq.t") == 6
        assert waiting_for(copy) == [part]
        load(cluster, copy, scripts[part])
    copy.execute("SELECT mq_expire()")
    assert copy.column("SELECT body FROM mq.t") == bodies(copy) == ["4", "5", "6"]
    with raises("53100"):
        copy.execute("SELECT mq_send('t', '7')")


def test_copying_between_topics_is_no_restore(db, small):
    db.execute("SELECT mq_create_topic('u', 1); INSERT INTO mq.t SELECT * FROM mq.t")
    db.execute("SET check_function_bodies = off; INSERT INTO mq.u SELECT * FROM mq.t")
    db.execute("INSERT INTO mq.t SELECT * FROM mq.t")
    db.execute("""BEGIN; INSERT INTO mq.t (id, topic, queue, queue_offset, body, sent_at)
                         VALUES (gen_random_uuid(), 't', 0, 0, 'as in a dump', now()); ROLLBACK""")
    db.execute("SELECT mq_expire()")
    assert db.value("SELECT count(*) FROM mq.t") == 20
    assert_finished(db)


def test_finishing_by_hand(dbname, cluster, small, new_database):
    scripts = parts(dump(cluster, dbname, AS_ROWS, "--clean", "--if-exists"))
    copy = new_database()
    load(cluster, copy, scripts["schema"] + scripts["messages"])
    copy.execute("BEGIN; SAVEPOINT s; SELECT mq_finish_restore('t'); ROLLBACK TO s; COMMIT")
    assert waiting_for(copy) == ["state"]
    copy.execute("SELECT mq_finish_restore('t')")
    assert_finished(copy)
    for call, left in [("mq_finish_restore('t')", ["secret"]), ("mq_finish_restore('t', discard => true)", []),
                       ("mq_drop_topic('t'), mq_create_topic('t')", [])]:
        load(cluster, copy, scripts["schema"] + scripts["state"] + scripts["state"], warns=POSTPONED)
        copy.execute(f"SELECT {call}")
        assert [row.body for row in pending(copy)] == left
        assert_finished(copy)


def test_restore_by_the_owner_and_by_nobody_else(dbname, cluster, small, new_database, make_role, form):
    name, _ = make_role("loader")
    scripts = parts(dump(cluster, dbname, *form, "--no-owner", "--no-comments"))
    data = scripts["messages"] + scripts["state"] + scripts["groups"]
    owned, foreign = new_database(), new_database()
    for copy in (owned, foreign):
        copy.execute(f"""CREATE EXTENSION mqstore; GRANT CREATE ON SCHEMA mq TO {name};
                         GRANT INSERT ON mq_group_settings TO {name}""")
    load(cluster, owned, scripts["schema"] + data, "-U", name)
    assert picture(owned) == small

    load(cluster, foreign, f"{scripts['schema']} GRANT INSERT ON mq.t TO {name};")
    with raises("42501", "must be owner"):
        foreign.execute(f"""SET ROLE {name}; INSERT INTO mq_group_settings
                            VALUES ('mq.t', 'g', 1, '{{}}', 'true', false, false, false, 1, '{{0}}', true)""")
    with pytest.raises(RuntimeError, match="permission denied to restore"):
        load(cluster, foreign, scripts["state"], "-U", name)


def test_state_needs_privileges(db, small, make_role):
    db.execute("CREATE VIEW everything AS SELECT * FROM mq.t")
    name, role = make_role("user", "SELECT ON everything", "INSERT, UPDATE, DELETE ON mq.t")

    def state():
        with role.transaction():
            role.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ, READ ONLY; SELECT * FROM everything")
            return role.column("SELECT body FROM mq_dump.stream() WHERE kind = 'delayed'")

    with raises("42501"):
        state()
    db.execute(f"GRANT SELECT ON mq.t TO {name}")
    assert state() == ["secret"]
    for statement in ["INSERT INTO mq_dump.state (topic, line, kind, consumer_group) VALUES ('mq.t', 1, 'group', 'g')",
                      "INSERT INTO mq_dump.state (kind, topic_name, number) VALUES ('topic', 't', 1)",
                      "INSERT INTO mq_dump.state (kind, topic_name, number) VALUES ('topic', 'absent', 1)",
                      "SELECT * FROM mq_dump.staged", "SELECT mq_finish_restore('t')"]:
        with raises("42501"):
            role.execute(statement)
    role.execute("SET check_function_bodies = off; INSERT INTO mq.t SELECT * FROM mq.t")
    assert_finished(db)


def as_new_messages(rows):
    """So that the topic that they came from takes them."""
    return [{**row, "sent_at": row["sent_at"] and "2020-01-01"} if row["kind"] != "batch" else
            {**row, "body": re.sub("([0-9a-f]{32})[0-9a-f]{16}([0-9a-f]{24})", rf"\g<1>{1:016x}\2", row["body"])}
            for row in rows]


def test_bad_state_of_the_older_form_is_refused(db, small):
    db.execute("SELECT mq_subscribe('t', 'new')")
    with db.transaction():
        db.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ, READ ONLY; SELECT * FROM mq.t")
        rows = as_new_messages(db.value("SELECT json_agg(r) FROM mq_dump.stream() r"))
    db.execute("SELECT mq_unsubscribe('t', 'g'), mq_subscribe('t', 'g')")
    before = picture(db)
    for kind, column, value, sqlstate in [
        ("queue", "topic", None, "22004"), ("queue", "topic", "pg_class", "42809"), ("queue", "kind", "x", "22023"),
        ("queue", "queue", 1, "22023"), ("queue", "rank", 0, "22023"), ("queue", "line", 0, "22023"),
        ("group", "consumer_group", "g" * 64, "42622"), ("delayed", "body", None, "22004"),
        ("delayed", "due_at", "infinity", "22023"), ("delayed", "key", "k" * 2000, "54000"),
        ("bookmark", "rank", 6, "22023"), ("bookmark", "rank", 0, "22023"), ("bookmark", "number", -1, "22023"),
        ("bookmark", "consumer", "c", "22023"), ("dead", "rank", 1, "22023"), ("dead", "rank", 5, "22023"),
        ("dead", "number", 0, "22023"), ("dead", "attempt", 0, "22023"), ("end", "number", 99, "22023"),
    ]:
        with raises(sqlstate):
            db.execute("INSERT INTO mq_dump.state SELECT * FROM json_populate_recordset(NULL::mq_dump.state, %s)",
                       [json.dumps([{**row, column: value} if row["kind"] == kind else row for row in rows])])
    assert picture(db) == before
    assert db.value("SELECT count(*) FROM mq_dump.staged") == 0


def test_bad_stream_is_refused(db, small):
    rows = as_new_messages(db.value("SELECT json_agg(r) FROM mq_dump.stream() r"))
    db.execute("SELECT mq_unsubscribe('t', 'g'), mq_subscribe('t', 'g')")
    before = picture(db)
    for kind, column, value, sqlstate in [
        ("topic", "topic_name", None, "22004"), ("topic", "number", 2, "22023"), ("topic", "kind", "note", "22023"),
        ("topic", "key_encoding", "x", "22023"), ("queued", "queue", 1, "22023"), ("queued", "id", None, "22004"),
        ("queued", "stored_at", "infinity", "22023"), ("bookmark", "kind", "stretch", "22023"),
        ("bookmark", "kind", "held at", "22023"), ("bookmark", "rank", 6, "22023"), ("dead", "rank", 1, "22023"),
        ("dead", "rank", 5, "22023"), ("end", "number", 99, "22023"),
        ("batch", "number", 0, "22023"), ("batch", "number", 3, "22023"), ("batch", "number", None, "22004"),
        ("batch", "body", None, "22004"), ("batch", "body", "", "22023"), ("batch", "body", " " * 80, "22023"),
        *(("batch", "body", "0" * 48 + rest.replace("|", "\x1f"), sqlstate) for rest, sqlstate in [
            ("0000000000000001" "0000" "00" "00" "no end", "22023"), ("7fffffffffffffff" "0000" "00" "00" "|", "22023"),
            ("0000000000000001" "0001" "00" "00" "|", "22023"), ("0000000000000001" "ffff" "00" "00" "|", "22023"),
            ("0000000000000001" "0000" "00" "80" "|", "22023"), ("0000000000000001" "0000" "00" "10" "x|", "22023"),
            ("0000000000000001" "0000" "00" "08" "[]||", "22023"), ("0000000000000001" "0000" "00" "08" "{||", "22P02"),
            ("0000000000000001" "0000" "ff" "04" + "|" * 256, "54000"),
            ("0000000000000001" "0000" "00" "01" + "k" * 2000 + "||", "54000")]),
    ]:
        with raises(sqlstate):
            db.execute("INSERT INTO mq_dump.state SELECT * FROM json_populate_recordset(NULL::mq_dump.state, %s)",
                       [json.dumps([{**row, column: value} if row["kind"] == kind else row for row in rows])])
    assert picture(db) == before
    assert_finished(db)


@pytest.mark.parametrize("left_out", ["\t4\t\\N\t2", "\tend\t"])
def test_restore_that_lacks_a_row_fails(dbname, cluster, small, new_database, form, left_out):
    lines = dump(cluster, dbname, *form).split("\n")
    line, = [line for line in lines if left_out in line]
    lines.remove(line)
    copy = new_database()
    if form and "end" in left_out:    # All messages are there.
        load(cluster, copy, "\n".join(lines))
        assert waiting_for(copy) == ["state"]
    else:
        with pytest.raises(RuntimeError, match="missing from the restore|rows instead of|cut short"):
            load(cluster, copy, "\n".join(lines))


def test_restore_in_a_savepoint_that_is_rolled_back(dbname, cluster, small, new_database, form):
    scripts = parts(dump(cluster, dbname, *form))
    data = scripts["messages"] + scripts["state"] + scripts["groups"]
    copy = new_database()
    load(cluster, copy, f"{scripts['schema']} BEGIN; SAVEPOINT s; {data} ROLLBACK TO s; COMMIT;")
    assert copy.value("SELECT count(*) FROM mq.t") == 0
    assert_finished(copy)
    load(cluster, copy, f"BEGIN; SAVEPOINT s; {data} ROLLBACK TO s; {data} RELEASE s; COMMIT;")
    assert picture(copy) == small
    assert_finished(copy)


@pytest.mark.parametrize("savepoints, commits", [(3, True), (4, False)])
def test_rollback_of_a_late_savepoint_fails_the_restore(db, dbname, cluster, new_database, savepoints, commits):
    db.execute(f"SELECT mq_create_topic('t', 1); SELECT mq_send('t', 'x', tag => {OWN_ROW}) FROM generate_series(1, 5)")
    scripts = parts(dump(cluster, dbname, "--inserts"))
    head, *rows = [line for line in scripts["state"].split("\n") if line.startswith("INSERT")]
    copy = new_database()
    load(cluster, copy, scripts["schema"])
    copy.execute("BEGIN;" + head + "".join(f"SAVEPOINT s; {row} RELEASE s;" for row in rows[:savepoints]))
    copy.execute(f"SAVEPOINT s; {rows[savepoints]} ROLLBACK TO s")
    with contextlib.nullcontext() if commits else raises("25000", "partly rolled back"):
        copy.execute("COMMIT")
    assert copy.value("SELECT count(*) FROM mq.t") == (savepoints if commits else 0)


def test_materialized_view_of_a_topic_in_one_transaction(db, dbname, cluster, small, new_database, form):
    db.execute("CREATE MATERIALIZED VIEW total AS SELECT count(*) FROM mq.t")
    copy = new_database()
    load(cluster, copy, dump(cluster, dbname, *form), "--single-transaction")
    assert copy.value("TABLE total") == 5


def test_stuck_key_among_many_that_were_consumed(db, dbname, cluster, new_database, form):
    db.execute("""SELECT mq_create_topic('t', 1), mq_subscribe('t', 'g'),
                         mq_alter_group('t', 'g', 'ordered_by_key', true);
                  SELECT mq_send('t', n::text, CASE WHEN n IN (0, 1, 10) THEN 'stuck' ELSE n::text END)
                  FROM generate_series(0, 899) n""")
    db.execute("SELECT mq_nack('t', 'g', id, '1 h') FROM mq_pull('t', 'g', 1)")
    assert db.value("SELECT count(*) FROM mq_pull('t', 'g', 1000)") == 897
    copy = new_database()
    load(cluster, copy, dump(cluster, dbname, *form))
    assert picture(copy) == picture(db)
    copy.execute("SELECT mq_alter_group('t', 'g', 'ordered_by_key', false)")
    assert bodies(copy) == ["1", "10"]


def test_ids_that_repeat(db, dbname, cluster, new_database, form):
    db.execute("""SELECT mq_create_topic('t', 1), mq_subscribe('t', 'g');
                  INSERT INTO mq.t (id, body) VALUES (mq_id('a'), '1'), (mq_id('b'), '2'), (mq_id('a'), '3')""")
    db.execute("SELECT * FROM mq_pull('t', 'g', 2)")
    scripts = parts(dump(cluster, dbname, *form, "--inserts", "--clean", "--if-exists"))
    again = "INSERT INTO mq.t (id, body) VALUES (public.mq_id('a'), 'later');"
    copy = new_database()
    for order in (["state", "groups", "messages"], ["messages", "state"], ["messages", "groups"]):
        rest, = {"messages", "state", "groups"} - set(order) or [None]
        if rest == "state" and not form:
            continue
        load(cluster, copy, scripts["schema"] + "".join(scripts[part] for part in order) + again
             + scripts.get(rest, ""), warns=POSTPONED)
        assert bodies(copy) == ["3", "later"], order
        assert_finished(copy)


def test_two_jobs_clear_one_note(db, dbname, cluster, connect, small):
    script = parts(dump(cluster, dbname, AS_ROWS, "--inserts"))
    load(cluster, db, dump(cluster, dbname, "--clean", "--schema-only"), warns="is not dropped yet")
    with connect() as other, other.transaction():
        other.execute(script["messages"])
        load(cluster, db, script["state"].replace("lock_timeout = 0", "lock_timeout = '5s'"))
    load(cluster, db, script["groups"])
    assert picture(db) == small
    assert_finished(db)


def test_held_message_stays_for_a_group_that_cannot_be_given_it(db, dbname, cluster, new_database, form):
    db.execute("SELECT mq_create_topic('t', 1), mq_subscribe('t', 'g'), mq_send('t', 'dead', 'k')")
    db.execute("""SELECT mq_nack('t', 'g', id, dead => true) FROM mq_pull('t', 'g');
                  SELECT mq_send('t', 'new', 'k'), mq_alter_topic('t', 'compact_after', '0')""")
    wait_until(lambda: db.value("SELECT messages FROM mq_expire(), mq_topics") == 1, "compaction")
    copy = new_database()
    copy.execute("CREATE EXTENSION mqstore; SELECT mq_create_topic('t', 1), mq_subscribe('t', 'g'), mq_send('t', 'a')")
    copy.execute("SELECT * FROM mq_pull('t', 'g', 1, '1 h')")
    load(cluster, copy, dump(cluster, dbname, *form, "--data-only", "--exclude-table-data=mq_group_settings"),
         warns="could not restore the place")
    assert sorted(bodies(copy)) == ["dead", "new"]


@pytest.mark.parametrize("encodings", [("LATIN1", "UTF8", "UTF8"), ("UTF8", "LATIN1", "UTF8")])
def test_keys_keep_their_queues_in_another_encoding(cluster, new_database, form, encodings):
    send = "SELECT mq_send('t', 'x', 'Müller-' || n) FROM generate_series(1, 40) n"
    first, *later = [new_database(f"TEMPLATE template0 ENCODING '{name}' LOCALE 'C'") for name in encodings]
    first.execute("CREATE EXTENSION mqstore; SELECT mq_create_topic('t', 8);" + send)
    for source, copy in zip([first, *later], later):
        load(cluster, copy, cluster.run("pg_dump", "--encoding=UTF8", *form, dbname=source.info.dbname).stdout)
        copy.execute(send)
        assert copy.value("SELECT count(DISTINCT (key, queue)) FROM mq.t") == 40
        assert_finished(copy)
    copy.execute("SELECT mq_send('t', 'x', '订单'), mq_send('t', 'x', '订单')")
    assert copy.value("SELECT count(DISTINCT queue) FROM mq_find_key('t', '订单')") == 1


def test_key_keeps_its_place_in_compaction_in_another_encoding(cluster, new_database):
    send = "SELECT mq_send('t', %s, 'Müller-' || n) FROM generate_series(1, 40) n"
    old, copy = [new_database(f"TEMPLATE template0 ENCODING '{name}' LOCALE 'C'") for name in ("LATIN1", "UTF8")]
    old.execute("CREATE EXTENSION mqstore; SELECT mq_create_topic('t', 8)")
    old.execute(send, ["old"])
    load(cluster, copy, cluster.run("pg_dump", "--encoding=UTF8", dbname=old.info.dbname).stdout)
    copy.execute(send, ["new"])
    copy.execute("SELECT mq_alter_topic('t', 'compact_after', '0')")
    wait_until(lambda: copy.value("SELECT messages FROM mq_expire(), mq_topics") == 40, "compaction")
    assert copy.column("SELECT DISTINCT body FROM mq.t") == ["new"]


@pytest.mark.parametrize("kind, reason", [("group", 'place of group "g"'), ("end", "delayed and pending")])
def test_dump_that_1_1_marked_as_inexact_stays_in_mq_restores(db, dbname, cluster, small, new_database, kind, reason):
    scripts, copy = parts(dump(cluster, dbname, AS_ROWS)), new_database()
    state, count = re.subn(rf"(?m)^(mq\.t\t\d+\t{kind}(?:\t[^\t]*){{11}}\t)\\N", r"\1t", scripts["state"])
    assert count == 1
    load(cluster, copy, scripts["schema"] + scripts["messages"] + scripts["groups"] + state, warns=reason)
    assert picture(copy) == small
    assert_finished(copy, reason)


def test_encoding_of_keys_is_told_from_the_rows_of_an_older_dump(cluster, new_database, scratch):
    send = "SELECT mq_send('t', 'x', 'Müller-' || n) FROM generate_series(1, 40) n"
    old, copy = [new_database(f"TEMPLATE template0 ENCODING '{name}' LOCALE 'C'") for name in ("LATIN1", "UTF8")]
    old.execute("CREATE EXTENSION mqstore; SELECT mq_create_topic('t', 8);" + send)
    cluster.run("pg_dump", "-Fc", AS_ROWS, NO_MESSAGES, "-f", scratch / "dump", dbname=old.info.dbname)
    cluster.run("pg_restore", scratch / "dump", "-d", copy.info.dbname)
    copy.execute(send)
    assert copy.rows("SELECT count(*) AS n, count(DISTINCT (key, queue)) FROM mq.t") == [(80, 40)]
