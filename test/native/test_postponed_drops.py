"""A DROP that a dump's script has postponed is, in the end, the statement that it was."""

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
            INSERT INTO drops SELECT current_user || ' ' || object_identity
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
    assert db.column("SELECT body FROM mq.audit") == db.column("TABLE drops") == [f"{owner[0]} mq.t"]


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
