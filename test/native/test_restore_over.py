"""Restoring into the database that the dump came from neither repeats nor empties anything unnoticed."""

import re

import psycopg
import pytest

from dumping import assert_finished, dump, load, picture
from harness import wait_until

NO_GROUPS = "--exclude-table-data=mq_group_settings"


@pytest.fixture
def cluster(shared_cluster):
    return shared_cluster


@pytest.fixture
def live(db):
    db.execute("""SELECT mq_create_topic('t', 2), mq_subscribe('t', 'g');
                  SELECT mq_send('t', n::text, n) FROM generate_series(1, 5) n;
                  SELECT mq_send('t', 'later', delay => '1 h')""")
    db.execute("SELECT * FROM mq_pull('t', 'g', 2)")
    return picture(db)


@pytest.mark.parametrize("style", [[], ["--inserts"]])
@pytest.mark.parametrize("gone", ["", "DELETE FROM mq.t"], ids=["all there", "only the delayed one"])
def test_repeated_messages_stay_in_mq_restores(db, dbname, cluster, live, form, style, gone):
    script = dump(cluster, dbname, *form, *style, "--data-only", NO_GROUPS)
    db.execute(gone)
    before = db.value("SELECT count(*) FROM mq.t")
    cluster.run("psql", "-Xq1", "-v", "ON_ERROR_STOP=1", "-f-", dbname=dbname, input=script)
    assert db.value("SELECT count(*) FROM mq.t") == before + 5
    assert_finished(db, "repeated the messages")


@pytest.mark.parametrize("options", [[], ["--single-transaction", "-f-"]])
def test_truncated_topic_takes_them_again(db, dbname, cluster, live, form, options):
    script = dump(cluster, dbname, *form, "--data-only", NO_GROUPS)
    load(cluster, db, "TRUNCATE mq.t;\n" + script, *options)
    assert picture(db) == live
    assert_finished(db)


@pytest.mark.parametrize("style", [[], ["--inserts"]])
def test_twins_in_a_dump_and_strangers_with_their_id_are_no_repeats(db, dbname, cluster, new_database, form, style):
    db.execute("SELECT mq_create_topic('t', 1), mq_send_once('t', 'a', 'twin')")
    db.execute("INSERT INTO mq.t SELECT * FROM mq.t")
    assert db.rows("SELECT count(*), count(DISTINCT id) AS ids FROM mq.t") == [(2, 1)]
    copy = new_database()
    copy.execute("CREATE EXTENSION mqstore; SELECT mq_create_topic('t', 1), mq_send_once('t', 'a', 'stranger')")
    load(cluster, copy, dump(cluster, dbname, *form, *style, "--data-only"))
    assert copy.column("SELECT body FROM mq.t ORDER BY queue_offset") == ["stranger", "twin", "twin"]


@pytest.mark.parametrize("options", [
    ["--table=t"], ["--schema=mq", "--if-exists"], ["--schema=mq", "--schema=public", "--single-transaction"],
    ["--table=t", "--exit-on-error"], ["--schema=mq", "--jobs=2"]])
def test_clean_restore_of_a_part_fails_and_leaves_the_topic(db, dbname, cluster, live, scratch, form, options):
    db.execute("SELECT mq_create_topic('empty')")
    dump(cluster, dbname, *form, "-Fc", "-f", scratch / "dump")
    if form and "--jobs=2" in options:
        options = options[:1]    # Other sessions would add the rows, as to a table that could not be dropped.
    with pytest.raises(RuntimeError, match='cannot replace topic "t", which has messages'):
        cluster.run("pg_restore", "--clean", *options, "-d", dbname, scratch / "dump")
    assert picture(db) == live


@pytest.mark.parametrize("part", ["--table=mq.t", "--schema=mq"])
@pytest.mark.parametrize("options", [[], ["-1"], ["-1", "-v", "ON_ERROR_ROLLBACK=on"]])
def test_clean_script_of_a_part_leaves_the_topic(db, dbname, cluster, live, part, options):
    script = dump(cluster, dbname, "--clean", part)
    assert 'cannot replace topic "t"' in cluster.run("psql", "-Xq", *options, "-f-", dbname=dbname, input=script).stderr
    assert picture(db) == live
    assert_finished(db, options != ["-1"] and "kept the topic")


FURNISH = """
    CREATE FUNCTION is_fine(text) RETURNS boolean RETURN $1 <> 'bad';
    CREATE FUNCTION pass() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NEW; END';
    CREATE FUNCTION handle(mq_message) RETURNS void LANGUAGE plpgsql AS 'BEGIN END';
    ALTER FOREIGN TABLE mq.t ADD CONSTRAINT fine CHECK (is_fine(body)), ADD CONSTRAINT new CHECK (key <> '') NOT VALID;
    CREATE TRIGGER pass BEFORE INSERT ON mq.t FOR EACH ROW EXECUTE FUNCTION pass();
    CREATE TRIGGER removed BEFORE INSERT ON mq.t FOR EACH ROW EXECUTE FUNCTION pass();
    COMMENT ON FOREIGN TABLE mq.t IS 'old'; COMMENT ON COLUMN mq.t.key IS 'old';
    GRANT SELECT, INSERT (body) ON mq.t TO PUBLIC"""


def furniture(db):
    return db.rows("""
        SELECT pg_get_constraintdef(oid) AS item FROM pg_constraint WHERE conrelid = 'mq.t'::regclass
        UNION ALL SELECT pg_get_triggerdef(oid) FROM pg_trigger WHERE tgrelid = 'mq.t'::regclass
        UNION ALL SELECT description FROM pg_description WHERE objoid = 'mq.t'::regclass
        UNION ALL SELECT concat(relowner, relacl) FROM pg_class WHERE oid = 'mq.t'::regclass
        UNION ALL SELECT attacl::text FROM pg_attribute WHERE attrelid = 'mq.t'::regclass AND attname = 'body'
        UNION ALL SELECT concat_ws(' ', consumer_group, handler, paused) FROM mq_groups ORDER BY 1""")


@pytest.mark.parametrize("options, error", [
    (None, "cannot replace"), ([], "cannot replace"), (["--jobs=2"], "cannot replace"),
    (["--exit-on-error"], "already exists"), (["--single-transaction"], "already exists")])
def test_refused_restore_leaves_all_that_belongs_to_the_topic(db, dbname, cluster, live, scratch, options, error):
    db.execute(FURNISH)
    db.execute("""SELECT mq_subscribe('t', 'left'), mq_subscribe('t', 'h'), mq_alter_group('t', 'h', 'paused', true),
                         mq_alter_group('t', 'h', 'handler', 'handle')""")
    dump(cluster, dbname, "-Fc", "-f", scratch / "dump")
    db.execute("""DROP TRIGGER removed ON mq.t; REVOKE ALL ON mq.t FROM PUBLIC; SELECT mq_unsubscribe('t', 'left');
                  COMMENT ON FOREIGN TABLE mq.t IS 'new'; COMMENT ON COLUMN mq.t.key IS 'new'""")
    before = furniture(db)
    restore = ["pg_restore", "--clean", "--if-exists", "--schema=mq", "--schema=public", scratch / "dump"]
    if options is None:
        assert error in cluster.run("psql", "-Xq", dbname=dbname, input=cluster.run(*restore, "-f-").stdout).stderr
    else:
        with pytest.raises(RuntimeError, match=error):
            cluster.run(*restore, *options, "-d", dbname)
    assert furniture(db) == before
    assert db.value("SELECT count(*) FROM mq.t") == 5


@pytest.mark.parametrize("options", [[], ["--single-transaction"], ["--section=post-data"]])
def test_clean_restore_that_is_not_refused_replaces_all_that(db, dbname, cluster, live, scratch, options):
    db.execute(FURNISH)
    before = furniture(db)
    dump(cluster, dbname, "-Fc", "-f", scratch / "dump")
    db.execute("CREATE OR REPLACE TRIGGER pass AFTER INSERT ON mq.t FOR EACH ROW EXECUTE FUNCTION pass()")
    cluster.run("pg_restore", "--clean", *options, "-d", dbname, scratch / "dump")
    assert (furniture(db), picture(db)) == (before, live)
    assert_finished(db)


def test_dead_letter_alone_keeps_a_topic_from_being_replaced(db, dbname, cluster):
    db.execute("SELECT mq_create_topic('t', 1), mq_subscribe('t', 'g'), mq_send('t', 'x')")
    db.execute("""SELECT mq_nack('t', 'g', id, dead => true) FROM mq_pull('t', 'g');
                  SELECT mq_alter_topic('t', 'retention', '1 ms')""")
    wait_until(lambda: db.value("SELECT messages FROM mq_expire(), mq_topics") == 0, "it to expire")
    with pytest.raises(RuntimeError, match="cannot replace"):
        load(cluster, db, dump(cluster, dbname, "--clean", "--table=mq.t"))
    assert db.column("SELECT body FROM mq_dead_letters('t', 'g')") == ["x"]


@pytest.mark.parametrize("before", [["--schema-only"], ["--data-only"], ["--data-only", "--inserts"], None])
def test_own_drop_goes_through_in_a_session_that_has_run_a_dump(db, dbname, cluster, live, before):
    db.execute("CREATE TABLE plain AS SELECT 1 AS n")
    script = dump(cluster, dbname, "--table=plain", *before) if before else (
        "SET check_function_bodies = off; SET search_path = '';")
    if before == ["--schema-only"]:
        db.execute("DROP TABLE plain")
    load(cluster, db, script + "DROP FOREIGN TABLE mq.t;")
    assert db.rows("SELECT * FROM mq_topics") == []


@pytest.fixture
def settings(dbname, cluster, live):
    return dump(cluster, dbname, "--data-only", "--exclude-table-data=*.*")


@pytest.mark.parametrize("options", [[], ["-1", "-f-"]])
@pytest.mark.parametrize("rest", ["", "CREATE TABLE public.plain ();", "SELECT public.mq_drop_topic('t');"])
def test_own_drop_after_the_settings_of_a_dump_takes_effect(db, dbname, cluster, settings, options, rest):
    load(cluster, db, settings + "DROP FOREIGN TABLE mq.t;" + rest, *options, warns="is not dropped yet")
    with pytest.raises(psycopg.errors.UndefinedTable):    # at once: the topic is locked until it has gone
        db.execute("INSERT INTO mq.t (body) VALUES ('lost')")
    assert db.rows("SELECT * FROM mq_topics") == []
    assert_finished(db)


@pytest.mark.parametrize("rest", ["SELECT 1", "RESET ALL", "DISCARD ALL", "SET row_security = off"])
def test_own_drop_does_not_wait_for_the_end_of_a_session_that_goes_on(db, connect, settings, rest):
    other = connect()
    other.execute(re.sub(r"(?m)^\\.*", "", settings))
    other.execute("DROP FOREIGN TABLE mq.t")
    other.execute(rest)
    assert db.rows("SELECT * FROM mq_topics") == []


def test_own_drop_is_an_error_if_it_cannot_take_effect(db, dbname, cluster, live, settings):
    def errors(script):
        return cluster.run("psql", "-Xq", dbname=dbname, input=settings + script).stderr

    assert "ERROR" not in errors("BEGIN; DROP FOREIGN TABLE mq.t; ROLLBACK; SELECT 1;")
    assert 'ERROR:  topic "t" has not been dropped' in errors("DROP FOREIGN TABLE mq.t; DROP TABLE a.b; SELECT 1;")
    db.execute("CREATE VIEW v AS TABLE mq.t")
    assert "other objects depend on it" in errors("DROP FOREIGN TABLE mq.t;")
    assert picture(db) == live


def test_drop_that_is_rolled_back_to_a_savepoint_leaves_no_lock(db, connect, live, settings):
    other = connect()
    other.execute(re.sub(r"(?m)^\\.*", "", settings))
    other.execute("BEGIN; SAVEPOINT s; DROP FOREIGN TABLE mq.t; ROLLBACK TO s; COMMIT")
    assert db.column("SELECT mode FROM pg_locks WHERE relation = 'mq.t'::regclass AND pid = %s",
                     [other.info.backend_pid]) == []
    assert picture(db) == live


def test_restore_that_is_cut_off_after_its_drop_leaves_the_topic(db, connect, live, settings):
    other = connect()
    other.execute(re.sub(r"(?m)^\\.*", "", settings))
    other.execute("DROP FOREIGN TABLE mq.t")
    db.execute("SELECT pg_terminate_backend(%s, 60000)", [other.info.backend_pid])
    db.execute("SET lock_timeout = '1 min'")
    assert picture(db) == live
    assert_finished(db, "kept the topic")


def test_whole_clean_restore_that_cannot_drop_the_extension_replaces_its_topics(db, dbname, cluster, live):
    script = dump(cluster, dbname, "--clean")
    db.execute("SELECT mq_send('t', 'stale'), mq_create_topic('newer'), mq_send('newer', 'stays')")
    errors = cluster.run("psql", "-Xq", dbname=dbname, input=script).stderr
    assert errors.count("ERROR") == 1 and "cannot drop extension" in errors
    assert (picture(db), db.column("SELECT body FROM mq.newer")) == (live, ["stays"])
    assert_finished(db)


@pytest.mark.parametrize("options", [[], ["--jobs=3"], ["--single-transaction", "--if-exists"]])
def test_whole_clean_restore_leaves_no_row(db, dbname, cluster, live, scratch, form, options):
    db.execute("""CREATE FUNCTION is_fine(text) RETURNS boolean RETURN true; CREATE VIEW v AS TABLE mq.t;
                  ALTER FOREIGN TABLE mq.t ADD CHECK (is_fine(body)); SELECT lo_create(0)""")
    dump(cluster, dbname, *form, "-Fc", "-f", scratch / "dump")
    cluster.run("pg_restore", "--clean", *options, "-d", dbname, scratch / "dump")
    assert picture(db) == live
    assert_finished(db)


def test_clean_restore_of_the_schema_alone_stays_in_mq_restores(db, dbname, cluster, live):
    load(cluster, db, dump(cluster, dbname, "--clean", "--schema-only"), warns="is not dropped yet")
    assert db.value("SELECT count(*) FROM mq.t") == 0
    assert_finished(db, "restored none")


@pytest.mark.parametrize("part", ["--table=mq.t", "--schema=mq"])
def test_dump_of_a_part_says_at_its_restore_what_it_lacks(db, dbname, cluster, live, new_database, part):
    copy, script = new_database(), dump(cluster, dbname, part)
    copy.execute("CREATE EXTENSION mqstore")
    load(cluster, copy, script, warns='lacks the messages and groups of topic "t"(.|\n)*--extension=mqstore')
    assert copy.column("SELECT topic FROM mq_restores") == ["t"]
    load(cluster, copy, dump(cluster, dbname, "--data-only"))
    assert picture(copy) == live
    assert_finished(copy)


@pytest.mark.parametrize("options", [[], ["--single-transaction"]])
@pytest.mark.parametrize("style", [[], ["--inserts"]])
def test_restoring_one_topic_leaves_the_others_alone(db, dbname, cluster, live, scratch, options, style):
    db.execute("""SELECT mq_create_topic('other'), mq_subscribe('other', 'g');
                  SELECT mq_send('other', key, key) FROM unnest('{kept,erased}'::text[]) key""")
    dump(cluster, dbname, "--table=mq.t", "--extension=mqstore", *style, "-Fc", "-f", scratch / "dump")
    db.execute("SELECT mq_erase('other', 'erased'); SELECT mq_drop_topic('t')")
    cluster.run("pg_restore", "-d", dbname, *options, scratch / "dump")
    assert db.column("SELECT body FROM mq.other") == ["kept"]
    assert db.rows("SELECT topic, lag FROM mq_groups ORDER BY 1") == [("other", 1), ("t", 3)]
    assert db.column("SELECT topic FROM mq_restores") == ["other"]


@pytest.fixture
def in_use(db, dbname, cluster, live, scratch, new_database):
    """A database where topic "other" is in use, and a dump of t, with a message for it."""
    db.execute("SELECT mq_create_topic('other', 1), mq_send('other', 'dumped')")
    dump(cluster, dbname, "--table=mq.t", "--extension=mqstore", "-Fc", "-f", scratch / "dump")
    copy = new_database()
    copy.execute("CREATE EXTENSION mqstore; SELECT mq_create_topic('other', 1), mq_send('other', 'own')")
    return copy


@pytest.mark.parametrize("steps", [
    [["--schema-only"], ["--data-only"]], [["--section=pre-data"], ["--section=data"]],
    [["--schema-only"], ["--data-only", "--jobs=2"]]])
def test_data_that_are_restored_by_themselves_reach_every_topic(cluster, in_use, scratch, steps):
    for options in steps:
        cluster.run("pg_restore", *options, "-d", in_use.info.dbname, scratch / "dump")
    assert in_use.column("SELECT body FROM mq.other") == ["own", "dumped"]


def test_jobs_load_a_topic_that_the_restore_has_failed_to_create(dbname, cluster, in_use, live, scratch):
    dump(cluster, dbname, "-Fc", "-f", scratch / "dump")
    with pytest.raises(RuntimeError, match="already exists"):
        cluster.run("pg_restore", "--jobs=2", "-d", in_use.info.dbname, scratch / "dump")
    assert (in_use.column("SELECT body FROM mq.other"), picture(in_use)) == (["own", "dumped"], live)


def test_a_topic_that_cannot_be_replaced_costs_the_others_no_group(db, dbname, cluster, live):
    db.execute("SELECT mq_create_topic('other'), mq_subscribe('other', 'g')")
    script = dump(cluster, dbname, "--clean")
    db.execute("CREATE VIEW in_the_way AS TABLE mq.other")
    errors = cluster.run("psql", "-Xq", "-f-", dbname=dbname, input=script).stderr
    assert "other objects depend on it" in errors
    assert db.rows("SELECT topic, lag FROM mq_groups ORDER BY 1") == [("other", 0), ("t", 3)]


def test_schema_only_is_quiet(dbname, cluster, live, new_database):
    copy = new_database()
    load(cluster, copy, dump(cluster, dbname, "--schema-only"))
    assert_finished(copy)
