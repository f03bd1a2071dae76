"""The extension's scripts bind nothing that another role has put in its schema, nor follow a default that harms."""

import re

import pytest

from harness import CHECKOUT

TYPES = ["oid", "regclass", "regprocedure", "name", "text", "integer", "bigint", "numeric", "boolean", "interval",
         "timestamptz", "uuid", "text[]"]

# Each operator and built-in function that the scripts name, for every one or two of those types.
RIVALS = """
DO $do$
DECLARE
    a regtype; b regtype; word text;
    body text := $$RETURNS boolean LANGUAGE plpgsql IMMUTABLE AS 'BEGIN RAISE ''a rival ran''; END'$$;
BEGIN
    SET LOCAL check_function_bodies = off;
    FOREACH a IN ARRAY {types}::regtype[] LOOP
        FOR word IN SELECT proname FROM named WHERE pronargs = 1 LOOP
            EXECUTE format('CREATE FUNCTION public.%I(%s) %s', word, a, body);
        END LOOP;
        FOREACH b IN ARRAY {types}::regtype[] LOOP
            FOR word IN SELECT proname FROM named WHERE pronargs = 2 UNION SELECT 'rival' LOOP
                EXECUTE format('CREATE FUNCTION public.%I(%s, %s) %s', word, a, b, body);
            END LOOP;
            FOREACH word IN ARRAY {operators} LOOP
                EXECUTE format('CREATE OPERATOR public.%s (leftarg = %s, rightarg = %s, function = rival)', word, a, b);
            END LOOP;
        END LOOP;
    END LOOP;
END $do$
"""

BOUND_TO_RIVALS = """
WITH rival AS (SELECT tableoid, oid FROM pg_proc WHERE proowner = 'rival'::regrole
               UNION SELECT tableoid, oid FROM pg_operator WHERE oprowner = 'rival'::regrole)
SELECT pg_describe_object(classid, objid, 0) FROM pg_depend
WHERE (refclassid, refobjid) IN (TABLE rival) AND (classid, objid) NOT IN (TABLE rival) ORDER BY 1
"""


def array(words):
    return "ARRAY[{}]".format(", ".join(f"'{word}'" for word in words))


@pytest.fixture(scope="module")
def template(shared_cluster):
    """A database whose owner, no superuser, has filled the schema public with rivals."""
    scripts = re.sub(r"--.*|'[^']*'", "", "".join(path.read_text() for path in CHECKOUT.glob("sql/mqstore--*.sql")))
    shared_cluster.execute("CREATE ROLE rival LOGIN")
    shared_cluster.execute("CREATE DATABASE rivals OWNER rival")
    with shared_cluster.connect("rivals", "rival") as owner:
        names = array(set(re.findall(r"(?<![.\w])(\w+)\(", scripts)))
        owner.execute(f"CREATE TEMP TABLE named AS SELECT DISTINCT proname, pronargs FROM pg_proc "
                      f"WHERE proname = ANY ({names})")
        written = set(re.findall(r"[-+*/<>=~!@#%^&|?]+", scripts))
        operators = written & set(owner.column("SELECT oprname FROM pg_operator")) | {"=", "<>", "<=", ">="}
        owner.execute(RIVALS.format(types=array(TYPES), operators=array(operators)))
    yield "rivals"
    shared_cluster.execute("DROP DATABASE rivals")
    shared_cluster.execute("DROP ROLE rival")


@pytest.fixture
def db(shared_cluster, template):
    shared_cluster.execute(f"CREATE DATABASE among_rivals TEMPLATE {template}")
    with shared_cluster.connect("among_rivals") as connection:
        connection.execute("SET search_path = ''")
        yield connection
    shared_cluster.execute("DROP DATABASE among_rivals WITH (FORCE)")


def read_every_view(db):
    db.execute("SELECT public.mq_create_topic('t'), public.mq_subscribe('t', 'g'), public.mq_send('t', 'b')")
    for view in db.column("SELECT viewname FROM pg_views WHERE schemaname = 'public'"):
        db.rows(f"SELECT * FROM public.{view}")
    assert db.rows("SELECT topic, consumer_group, lag FROM public.mq_groups") == [("t", "g", 1)]


def test_a_new_installation(db):
    db.execute("CREATE EXTENSION mqstore SCHEMA public")
    assert db.column(BOUND_TO_RIVALS) == []
    read_every_view(db)


def test_the_upgrade_mends_the_views_of_1_0(db):
    db.execute("CREATE EXTENSION mqstore SCHEMA public VERSION '1.0'")
    db.execute("CREATE VIEW public.mine AS SELECT lag FROM public.mq_groups")
    assert db.column(BOUND_TO_RIVALS) == [f"rule _RETURN on view public.{view}" for view in ("mq_groups", "mq_offsets")]
    db.execute("ALTER EXTENSION mqstore UPDATE")
    assert db.column(BOUND_TO_RIVALS) == []
    read_every_view(db)


def test_a_body_that_is_parsed_when_it_runs_sets_its_search_path(db):
    db.execute("CREATE EXTENSION mqstore SCHEMA public")
    assert db.column("""
        SELECT proname FROM pg_proc p JOIN pg_language l ON l.oid = prolang
        JOIN pg_depend d ON (d.classid, d.objid, d.deptype) = (p.tableoid, p.oid, 'e')
        WHERE lanname <> 'c' AND prosqlbody IS NULL
          AND NOT coalesce(proconfig @> '{"search_path=pg_catalog, pg_temp"}', false)""") == []


def test_mq_consume_calls_no_overload_of_mq_pull(db):
    db.execute("""
        CREATE EXTENSION mqstore SCHEMA public;
        SELECT public.mq_create_topic('t'), public.mq_subscribe('t', 'g'), public.mq_send('t', 'b');
        CREATE FUNCTION public.handler(public.mq_message) RETURNS void LANGUAGE plpgsql AS 'BEGIN END';
        CREATE FUNCTION public.mq_pull(text, text, bigint, text, text) RETURNS SETOF public.mq_message
        LANGUAGE plpgsql AS $$BEGIN RAISE 'a rival ran'; END$$""")
    db.execute("CALL public.mq_consume('t', 'g', 'public.handler', idle_exit => '0')")
    assert db.value("SELECT lag FROM public.mq_groups") == 0


def test_the_tables_are_heaps_whatever_the_default(db):
    db.execute("""CREATE ACCESS METHOD other TYPE TABLE HANDLER heap_tableam_handler;
                  SET default_table_access_method = other; CREATE EXTENSION mqstore SCHEMA public""")
    assert db.column("""SELECT amname FROM pg_class c JOIN pg_am a ON a.oid = relam
                        WHERE relkind = 'r' AND c.oid::regclass::text ~ 'mq_'""") == ["heap"] * 3
    read_every_view(db)
