"""Restoring into the database that the dump came from neither repeats nor empties anything unnoticed."""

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


def test_clean_script_of_a_part_notes_the_check_that_it_has_taken(db, dbname, cluster, live):
    db.execute("""CREATE FUNCTION is_fine(text) RETURNS boolean RETURN $1 <> 'bad';
                  ALTER FOREIGN TABLE mq.t ADD CONSTRAINT fine CHECK (is_fine(body))""")
    script = dump(cluster, dbname, "--clean", "--schema=mq", "--schema=public")
    assert 'cannot replace topic "t"' in cluster.run("psql", "-Xq", dbname=dbname, input=script).stderr
    assert db.rows("SELECT * FROM pg_constraint WHERE conname = 'fine'") == []
    assert_finished(db, 'dropped constraint "fine": It was CHECK (public.is_fine(body))')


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


def test_own_drop_after_nothing_but_the_settings_of_a_dump_says_that_it_waits(db, dbname, cluster, live):
    settings = dump(cluster, dbname, "--data-only", "--exclude-table-data=*.*")
    load(cluster, db, settings + "DROP FOREIGN TABLE mq.t;", warns='"t" has messages, and is not dropped yet')
    assert picture(db) == live
    load(cluster, db, settings + "DROP FOREIGN TABLE mq.t; SELECT public.mq_drop_topic('t');", warns="mq_drop_topic")
    assert db.rows("SELECT * FROM mq_topics") == []
    assert_finished(db)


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
def test_restoring_one_topic_leaves_the_others_alone(db, dbname, cluster, live, scratch, options):
    db.execute("""SELECT mq_create_topic('other'), mq_subscribe('other', 'g');
                  SELECT mq_send('other', key, key) FROM unnest('{kept,erased}'::text[]) key""")
    dump(cluster, dbname, "--table=mq.t", "--extension=mqstore", "-Fc", "-f", scratch / "dump")
    db.execute("SELECT mq_erase('other', 'erased'); SELECT mq_drop_topic('t')")
    cluster.run("pg_restore", "-d", dbname, *options, scratch / "dump")
    assert db.column("SELECT body FROM mq.other") == ["kept"]
    assert db.rows("SELECT topic, lag FROM mq_groups ORDER BY 1") == [("other", 1), ("t", 3)]
    assert db.column("SELECT topic FROM mq_restores") == ["other"]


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
