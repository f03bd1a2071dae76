"""A restore carries each group's place and the waiting messages, whatever the order of its parts."""

import itertools
import json
import time

import pytest

from dumping import WITH_MESSAGES, assert_finished, dump, fill, load, parts, pending, picture, unread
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
    db.execute("""SELECT mq_create_topic('t', 1), mq_subscribe('t', 'g');
                  SELECT mq_send('t', n::text, 'key') FROM generate_series(1, 5) n;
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
])
def test_everything_comes_back(db, dbname, cluster, filled, new_database, scratch, dump_options, restore_options):
    copy = new_database()
    dump(cluster, dbname, *dump_options, "-f", scratch / "dump")
    restore = ["psql", "-Xq", "-f"] if "-Fp" in dump_options else ["pg_restore"]
    assert not cluster.run(*restore, scratch / "dump", *restore_options, "-d", copy.info.dbname).stderr
    assert picture(copy) == filled
    assert {row.state for row in filled["pending"]} == {"delayed", "retrying", "dead"}
    assert_finished(copy)


def test_parts_load_in_any_order(dbname, cluster, filled, new_database):
    scripts = parts(dump(cluster, dbname, "--clean", "--if-exists"))
    copy = new_database()
    for order in itertools.permutations(["messages", "groups", "state"]):
        load(cluster, copy, scripts["schema"] + scripts[order[0]])
        load(cluster, copy, scripts[order[1]])
        assert waiting_for(copy) == [order[2]]
        load(cluster, copy, scripts[order[2]])
        assert picture(copy) == filled, order
        assert_finished(copy)


def test_failures_and_who_failed_are_kept(db, dbname, cluster, new_database):
    db.execute("SELECT mq_create_topic('t', 1), mq_subscribe('t', 'g', max_attempts => 3, retry_delays => '{0}')")
    db.execute("SELECT mq_send('t', 'x', 'k')")
    for call in ("mq_release", "mq_release", "mq_nack"):
        db.execute(f"SELECT {call}('t', 'g', id) FROM mq_pull('t', 'g', consumer => 'w')")
    db.execute("SELECT * FROM mq_pull('t', 'g', lease => '1 us', consumer => 'w')")
    trace = "SELECT consumer, state, attempt, changed_at, due_at, reason FROM mq_trace('t', 'k')"
    copy = new_database()
    load(cluster, copy, dump(cluster, dbname))
    assert copy.row(trace) == db.row(trace)
    assert copy.row(trace).reason == "lease expired"
    assert copy.column("SELECT attempt FROM mq_pull('t', 'g') WHERE mq_nack('t', 'g', id)") == [5]
    assert copy.row(trace).state == "dead"


def test_delays_that_came_due_in_between_keep_their_order(db, dbname, cluster, small, new_database):
    db.execute("SELECT mq_send('t', 'b', deliver_at => '2030-01-02'), mq_send('t', 'a', deliver_at => '2030-01-01')"
               .replace("2030", str(time.gmtime().tm_year + 2)))
    copy = new_database()
    load(cluster, copy, dump(cluster, dbname).replace(f"{time.gmtime().tm_year + 2}-01-0", "2020-01-0"))
    assert bodies(copy) == ["4", "5", "a", "b"]


def test_message_of_which_only_a_dead_letter_or_retry_is_left(db, dbname, cluster, new_database):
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
        load(cluster, copy, dump(cluster, dbname))
        assert picture(copy) == expected
        assert bodies(copy, "by_key") == ["same key", "other", "last"][by_key:]
        assert ("behind", 1) in expected["missed"]
        assert copy.column("SELECT lag FROM mq_groups ORDER BY consumer_group") == [3, 3, 1]
        copy.execute("SELECT mq_expire(), mq_redrive('t', 'g', id) FROM mq_dead_letters('t', 'g')")
        assert sorted(bodies(copy)) == ["last", "old"]
    assert db.rows("SELECT * FROM mq_verify()") == []


def test_data_only_into_a_topic_that_has_messages_and_groups(dbname, cluster, small, new_database):
    copy = new_database()
    copy.execute("CREATE EXTENSION mqstore; SELECT mq_create_topic('t', 1), mq_subscribe('t', 'g'), mq_send('t', 'a')")
    script = dump(cluster, dbname, "--data-only", "--disable-triggers", "--exclude-table-data=mq_group_settings")
    load(cluster, copy, script)
    assert bodies(copy) == ["a", "4", "5"]
    assert pending(copy) == small["pending"]
    assert_finished(copy)


def test_group_that_is_in_use_stays_where_it_is(dbname, cluster, small, new_database):
    scripts = parts(dump(cluster, dbname))
    copy = new_database()
    load(cluster, copy, scripts["schema"] + scripts["messages"] + scripts["groups"])
    copy.execute("SELECT * FROM mq_pull('t', 'g', 4)")
    load(cluster, copy, scripts["state"], warns='could not restore the place of group "g"')
    assert bodies(copy) == ["5"]


def test_stranger_among_the_messages_is_not_skipped(dbname, cluster, small, new_database):
    lines = dump(cluster, dbname, "--inserts").split("\n")
    lines.insert(next(n for n, line in enumerate(lines) if line.startswith("INSERT INTO mq.t")) + 1,
                 "SELECT public.mq_send('t', 'new');")
    copy = new_database()
    load(cluster, copy, "\n".join(lines), warns="could not restore the groups' places in queue 0")
    assert bodies(copy) == ["1", "new", "2", "3", "4", "5"]
    assert_finished(copy)


@pytest.mark.parametrize("options", [[], ["--jobs=2"], [WITH_MESSAGES, "--exclude-table-data=mq.t"]])
def test_dump_without_messages_misplaces_no_group(dbname, cluster, small, new_database, scratch, options):
    copy = new_database()
    assert not cluster.run("pg_dump", "-Fd", "-f", scratch / "dump", *options, dbname=dbname).stderr
    assert not cluster.run("pg_restore", scratch / "dump", "-d", copy.info.dbname).stderr
    copy.execute("SELECT mq_send('t', 'new')")
    assert (bodies(copy), pending(copy)) == (["new"], [])
    assert_finished(copy)


def test_settings_wait_for_the_groups(db, dbname, cluster, small, new_database):
    scripts = parts(dump(cluster, dbname))
    copy = new_database()
    load(cluster, copy, scripts["schema"])
    copy.execute("""ALTER FOREIGN TABLE mq.t OPTIONS (retention '1 ms', max_bytes '1', compact_after '0');
                    SELECT mq_subscribe('t', 'slow')""")
    load(cluster, copy, scripts["messages"])
    copy.execute("SELECT mq_send('t', '6', 'key'); SELECT mq_unsubscribe('t', 'slow')")
    for part in ("state", "groups"):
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
    assert_finished(db)


def test_finishing_by_hand(dbname, cluster, small, new_database):
    scripts = parts(dump(cluster, dbname, "--clean", "--if-exists"))
    copy = new_database()
    load(cluster, copy, scripts["schema"] + scripts["messages"])
    copy.execute("BEGIN; SAVEPOINT s; SELECT mq_finish_restore('t'); ROLLBACK TO s; COMMIT")
    assert waiting_for(copy) == ["state"]
    copy.execute("SELECT mq_finish_restore('t')")
    assert_finished(copy)
    for call, left in [("mq_finish_restore('t')", ["secret"]), ("mq_finish_restore('t', discard => true)", []),
                       ("mq_drop_topic('t'), mq_create_topic('t')", [])]:
        load(cluster, copy, scripts["schema"] + scripts["state"] + scripts["state"])
        copy.execute(f"SELECT {call}")
        assert [row.body for row in pending(copy)] == left
        assert_finished(copy)


def test_restore_by_the_owner_and_not_by_a_role_that_may_only_insert(dbname, cluster, small, new_database, make_role):
    name, _ = make_role("loader")
    scripts = parts(dump(cluster, dbname, "--no-owner", "--no-comments"))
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


def test_state_needs_privileges(db, small, make_role):
    db.execute("CREATE VIEW everything AS SELECT * FROM mq.t")
    name, role = make_role("user", "SELECT ON everything", "INSERT, UPDATE, DELETE ON mq.t")

    def state():
        with role.transaction():
            role.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ, READ ONLY; SELECT * FROM everything")
            return role.column("SELECT body FROM mq_dump.state_rows() WHERE kind = 'delayed'")

    assert state() == []
    db.execute(f"GRANT SELECT ON mq.t TO {name}")
    assert state() == ["secret"]
    for statement in ["INSERT INTO mq_dump.state (topic, line, kind, consumer_group) VALUES ('mq.t', 1, 'group', 'g')",
                      "SELECT * FROM mq_dump.staged", "SELECT mq_finish_restore('t')"]:
        with raises("42501"):
            role.execute(statement)
    role.execute("SET check_function_bodies = off; INSERT INTO mq.t SELECT * FROM mq.t")
    assert_finished(db)


def test_bad_state_is_refused(db, small):
    db.execute("SELECT mq_subscribe('t', 'new')")
    with db.transaction():
        db.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ, READ ONLY; SELECT * FROM mq.t")
        rows = db.value("SELECT json_agg(r) FROM mq_dump.state_rows() r")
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
