"""A DROP that a dump's script has postponed is, in the end, the statement that it was."""

import os
import struct

import pytest

from dumping import assert_finished, dump, load
from harness import raises

SETTINGS = "SET check_function_bodies = off; SET client_min_messages = warning; SET row_security = off;"
ENDS = pytest.mark.parametrize("end", ["", "SELECT 1;", "RESET ALL;", "CREATE EXTENSION IF NOT EXISTS mqstore;"])


@pytest.fixture
def owner(make_role):
    """The name and a connection of an ordinary role, whose topic t has a message."""
    name, connection = make_role("owner", "CREATE, USAGE ON SCHEMA mq", "USAGE ON FOREIGN SERVER mqstore")
    connection.execute("SELECT mq_create_topic('t', 1), mq_send('t', 'x')")
    return name, connection


@ENDS
@pytest.mark.parametrize("event", ["ddl_command_start", "sql_drop"])
def test_an_event_trigger_can_forbid_it(db, dbname, shared_cluster, owner, event, end):
    db.execute(f"""
        CREATE FUNCTION forbid() RETURNS event_trigger LANGUAGE plpgsql AS $$BEGIN RAISE 'no drops'; END$$;
        CREATE EVENT TRIGGER forbid ON {event} WHEN TAG IN ('DROP FOREIGN TABLE') EXECUTE FUNCTION forbid()""")
    since = shared_cluster.log_position()
    shared_cluster.run("psql", "-Xq", "-U", owner[0], dbname=dbname, input=f"{SETTINGS} DROP FOREIGN TABLE mq.t; {end}")
    assert db.column("SELECT body FROM mq.t") == ["x"]    # It is locked until that is decided.
    assert "no drops" in shared_cluster.log(since)


@ENDS
def test_an_event_trigger_sees_it_once_with_its_role(db, dbname, shared_cluster, owner, end):
    db.execute("""
        SELECT mq_create_topic('audit');
        CREATE TABLE drops (entry text);
        GRANT INSERT ON drops, mq.audit TO PUBLIC;
        CREATE FUNCTION note() RETURNS event_trigger LANGUAGE plpgsql AS $$BEGIN
            INSERT INTO drops SELECT concat_ws(' ', current_user, object_identity, rtrim(trim(current_query()), ';'))
            FROM pg_event_trigger_dropped_objects() WHERE original; END$$;
        CREATE EVENT TRIGGER note ON sql_drop EXECUTE FUNCTION note();
        CREATE FUNCTION pass_on() RETURNS trigger LANGUAGE plpgsql AS $$BEGIN
            PERFORM mq_send('audit', NEW.entry); RETURN NULL; END$$;
        CREATE CONSTRAINT TRIGGER pass_on AFTER INSERT ON drops INITIALLY DEFERRED
            FOR EACH ROW EXECUTE FUNCTION pass_on()""")
    load(shared_cluster, db, f"{SETTINGS} SET ROLE {owner[0]}; DROP FOREIGN TABLE mq.t; RESET ROLE; {end}",
         warns="is not dropped yet")
    with raises("42P01"):
        db.execute("TABLE mq.t")
    entry = f"{owner[0]} mq.t DROP FOREIGN TABLE mq.t"
    assert db.column("SELECT body FROM mq.audit") == db.column("TABLE drops") == [entry]


@ENDS
def test_an_event_trigger_may_leave_work_for_the_commit(db, dbname, shared_cluster, owner, end):
    db.execute(f"""
        CREATE TABLE drops (entry text);
        CREATE EXTENSION postgres_fdw;
        CREATE SERVER here FOREIGN DATA WRAPPER postgres_fdw
            OPTIONS (host '{db.info.host}', port '{db.info.port}', dbname '{dbname}');
        CREATE USER MAPPING FOR CURRENT_USER SERVER here OPTIONS (user '{db.info.user}');
        CREATE FOREIGN TABLE far_drops (entry text) SERVER here OPTIONS (table_name 'drops');
        CREATE FUNCTION note() RETURNS event_trigger LANGUAGE plpgsql AS $$DECLARE left_open refcursor; BEGIN
            OPEN left_open FOR TABLE pg_class;
            MOVE left_open;
            INSERT INTO far_drops VALUES (tg_tag); END$$;
        CREATE EVENT TRIGGER note ON sql_drop EXECUTE FUNCTION note()""")
    since = shared_cluster.log_position()
    load(shared_cluster, db, f"{SETTINGS} DROP FOREIGN TABLE mq.t; {end}", warns="is not dropped yet")
    with raises("42P01"):
        db.execute("TABLE mq.t")
    assert db.column("TABLE drops") == ["DROP FOREIGN TABLE"]
    assert "leak" not in shared_cluster.log(since)


@ENDS
def test_an_event_trigger_may_close_all_cursors(db, shared_cluster, owner, end):
    db.execute("""
        CREATE FUNCTION tidy() RETURNS event_trigger LANGUAGE plpgsql AS $$BEGIN EXECUTE 'CLOSE ALL'; END$$;
        CREATE EVENT TRIGGER tidy ON sql_drop EXECUTE FUNCTION tidy()""")
    load(shared_cluster, db, f"{SETTINGS} DROP FOREIGN TABLE mq.t; {end}", warns="is not dropped yet")
    with raises("42P01"):
        db.execute("TABLE mq.t")


def forbid(db, identity, when):
    """Have an event trigger, or a trigger that it defers, object to the drop of an object."""
    db.execute(f"""
        CREATE TABLE drops (identity text);
        CREATE FUNCTION note() RETURNS event_trigger LANGUAGE plpgsql AS $$BEGIN
            INSERT INTO public.drops SELECT object_identity FROM pg_event_trigger_dropped_objects(); END$$;
        CREATE FUNCTION forbid() RETURNS trigger LANGUAGE plpgsql AS $$BEGIN
            RAISE '% is protected', NEW.identity; END$$;
        CREATE CONSTRAINT TRIGGER forbid AFTER INSERT ON drops INITIALLY {when}
            FOR EACH ROW WHEN (NEW.identity = '{identity}') EXECUTE FUNCTION forbid();
        CREATE EVENT TRIGGER note ON sql_drop EXECUTE FUNCTION note()""")


@pytest.mark.parametrize("when", ["IMMEDIATE", "DEFERRED"])
@pytest.mark.parametrize("query", [["SELECT 1"], ["SELECT %s", [1]], ["BEGIN; SELECT 1; COMMIT"]])
def test_one_that_is_forbidden_is_tried_once(db, owner, when, query):
    db.execute("ALTER TABLE mq.t ADD CONSTRAINT short CHECK (length(body) < 9)")
    forbid(db, "short on mq.t", when)
    db.execute(SETTINGS)
    db.execute("ALTER TABLE mq.t DROP CONSTRAINT short")
    with raises("P0001"):
        db.execute(*query)
    assert db.value("SELECT count(*) FROM pg_constraint WHERE conname = 'short'") == 1


@pytest.mark.parametrize("when", ["IMMEDIATE", "DEFERRED"])
def test_one_that_is_forbidden_fails_alone(db, dbname, shared_cluster, scratch, when):
    db.execute("SELECT mq_create_topic(name, 1), mq_send(name, 'x') FROM unnest('{a, b, c}'::text[]) name")
    dump(shared_cluster, dbname, "-Fc", "-f", scratch / "dump")
    db.execute("SELECT mq_send(name, 'later') FROM unnest('{a, b, c}'::text[]) name")
    forbid(db, "mq.b", when)
    since = shared_cluster.log_position()
    restore = shared_cluster.run("pg_restore", "--clean", "-d", dbname, scratch / "dump", check=False)
    assert restore.returncode == 1 and "foreign table mq.b depends on" in restore.stderr
    assert shared_cluster.log(since).count("b is protected") == 1
    assert db.column("SELECT body FROM mq.a") == db.column("SELECT body FROM mq.c") == ["x"]
    assert "later" in db.column("SELECT body FROM mq.b")


def test_the_statement_that_carries_it_out_keeps_its_locks(db, owner):
    db.execute("CREATE TABLE source AS SELECT; ALTER TABLE mq.t ADD CONSTRAINT short CHECK (length(body) < 9)")
    db.execute(SETTINGS)
    db.execute("ALTER TABLE mq.t DROP CONSTRAINT short")
    db.execute("CREATE TABLE locks AS SELECT mode FROM source, pg_locks WHERE relation = 'source'::regclass")
    assert db.column("TABLE locks") == ["AccessShareLock"]
    assert db.value("SELECT count(*) FROM pg_constraint WHERE conname = 'short'") == 0


@pytest.mark.parametrize("statement", ["SELECT 1", "TABLE mq.t", "CREATE TABLE public.other ()", "SHOW work_mem"])
def test_no_transaction_is_prepared_while_it_waits(db, dbname, owner, statement):
    db.execute("ALTER TABLE mq.t ADD CONSTRAINT short CHECK (length(body) < 9)")
    db.execute(SETTINGS)
    db.execute("ALTER TABLE mq.t DROP CONSTRAINT short")
    with raises("0A000"):
        db.execute(f"BEGIN; {statement}; PREPARE TRANSACTION '{dbname}'")
    db.execute("SELECT 1")
    db.execute(f"BEGIN; PREPARE TRANSACTION '{dbname}'")
    db.execute(f"COMMIT PREPARED '{dbname}'")
    assert db.value("SELECT count(*) FROM pg_constraint WHERE conname = 'short'") == 0


@pytest.mark.parametrize("action", ["INSERT INTO public.drops VALUES (tg_tag)", "OPEN left_open FOR TABLE pg_class"])
def test_what_an_event_trigger_leaves_does_not_end_a_restore(db, dbname, shared_cluster, owner, scratch, action):
    db.execute("CREATE TABLE mq.a ()")
    dump(shared_cluster, dbname, "-Fc", "-f", scratch / "dump")
    db.execute(f"""
        CREATE TABLE drops (entry text);
        CREATE FUNCTION note() RETURNS event_trigger LANGUAGE plpgsql AS $$DECLARE left_open refcursor; BEGIN
            {action}; END$$;
        CREATE FUNCTION tidy() RETURNS trigger LANGUAGE plpgsql AS $$BEGIN
            DELETE FROM public.drops; RETURN NULL; END$$;
        CREATE CONSTRAINT TRIGGER tidy AFTER INSERT ON drops INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION tidy();
        CREATE EVENT TRIGGER note ON ddl_command_end EXECUTE FUNCTION note()""")
    restore = shared_cluster.run("pg_restore", "--clean", "-t", "t", "-t", "a", "-d", dbname, scratch / "dump",
                                 check=False)
    assert "cannot replace topic" in restore.stderr
    assert db.column("SELECT body FROM mq.t") == ["x"]


def test_a_query_that_is_open_at_the_commit_ends_the_script(db, owner):
    db.execute(SETTINGS)
    db.execute("DROP FOREIGN TABLE mq.t")
    assert db.column("SELECT body FROM mq.t WHERE body = %s", ["x"]) == ["x"]
    assert db.value("SELECT pg_catalog.to_regclass('mq.t')") is None


@pytest.mark.parametrize("name", "abcde")    # A commit takes its cursors in the order of their names' hashes.
def test_it_comes_after_what_a_held_cursor_defers(db, owner, name):
    db.execute("""
        CREATE TABLE asks (); CREATE TABLE answers (body text);
        CREATE FUNCTION ask() RETURNS void LANGUAGE sql AS 'INSERT INTO asks DEFAULT VALUES';
        CREATE FUNCTION answer() RETURNS trigger LANGUAGE plpgsql AS $$BEGIN
            INSERT INTO answers SELECT body FROM mq.t; RETURN NULL; END$$;
        CREATE CONSTRAINT TRIGGER answer AFTER INSERT ON asks INITIALLY DEFERRED
            FOR EACH ROW EXECUTE FUNCTION answer()""")
    db.execute(SETTINGS)
    db.execute("DROP FOREIGN TABLE mq.t")
    db.execute(f"BEGIN; SELECT 1; DECLARE {name} CURSOR WITH HOLD FOR SELECT ask(); COMMIT")
    assert db.rows("SELECT body, pg_catalog.to_regclass('mq.t') FROM answers") == [("x", None)]


def test_discard_all_leaves_it_to_the_commit(db, shared_cluster, owner):
    db.execute(SETTINGS)
    db.execute("DROP FOREIGN TABLE mq.t")
    since = shared_cluster.log_position()
    # Parse and Bind, which libpq never sends without Execute.
    for kind, body in (b"P", b"\0TABLE mq.t\0\0\0"), (b"B", b"bound\0" + bytes(7)):
        os.write(db.fileno(), kind + struct.pack("!I", len(body) + 4) + body)
    db.execute("DISCARD ALL")
    assert db.value("SELECT to_regclass('mq.t')") is None
    assert "still active" not in shared_cluster.log(since)


def test_it_is_postponed_for_the_owner_of_the_topics_schema(db, dbname, shared_cluster, owner, make_role, scratch):
    name, _ = make_role("keeper", "USAGE ON FOREIGN SERVER mqstore")
    db.execute(f"ALTER SCHEMA mq OWNER TO {name}")
    dump(shared_cluster, dbname, "-Fc", "-f", scratch / "dump")
    restore = shared_cluster.run("pg_restore", "--clean", "--no-owner", "-t", "t", "-U", name, "-d", dbname,
                                 scratch / "dump", check=False)
    assert "cannot replace topic" in restore.stderr
    assert db.column("SELECT body FROM mq.t") == ["x"]


def test_it_keeps_its_search_path(db, shared_cluster, owner):
    db.execute("""
        CREATE SCHEMA a; CREATE SCHEMA b;
        CREATE FUNCTION a.is_fine(text) RETURNS boolean RETURN true;
        CREATE FUNCTION b.is_fine(text) RETURNS boolean RETURN true;
        ALTER TABLE mq.t ADD CHECK (a.is_fine(body))""")
    load(shared_cluster, db, f"""{SETTINGS} DROP FOREIGN TABLE mq.t;
                                 SET search_path = a; DROP FUNCTION is_fine; SET search_path = b; SELECT 1;""",
         warns="is not dropped yet")
    assert db.column("SELECT pronamespace::regnamespace::text FROM pg_proc WHERE proname = 'is_fine'") == ["b"]


def test_the_owner_of_a_schema_drops_what_is_in_it_meanwhile(db, owner):
    name, connection = owner
    db.execute(f"CREATE SCHEMA app AUTHORIZATION {name}; CREATE TABLE app.other (); CREATE TABLE foreign_to_it ()")
    connection.execute(SETTINGS)
    connection.execute("DROP FOREIGN TABLE mq.t")
    connection.execute("DROP TABLE app.other")
    with raises("42501"):
        connection.execute("DROP TABLE public.foreign_to_it")
    assert db.value("SELECT to_regclass('app.other')") is None


def test_a_clean_restore_needs_no_more_than_a_lock_for_each_topic(make_cluster, scratch):
    cluster = make_cluster({"max_connections": 10, "max_locks_per_transaction": 64})
    topics = 1800
    for first in range(0, topics, 100):
        cluster.execute(f"""SELECT mq_create_topic('t' || n, 1), mq_send('t' || n, 'x')
                            FROM generate_series({first}, {first + 99}) n""")
    dump(cluster, "postgres", "-Fc", "-f", scratch / "dump")
    cluster.run("pg_restore", "--clean", "-d", "postgres", scratch / "dump")
    assert cluster.rows("SELECT count(*), sum(messages) FROM mq_topics") == [(topics, topics)]
    assert_finished(cluster)
