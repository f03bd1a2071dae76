"""The cluster-wide views, lookup and erasure, and the extension that holds them."""

import pytest
from psycopg.types.json import Jsonb

from harness import raises
from nodes import name_of

pytestmark = pytest.mark.citus

ODD = """o'd"d\\ %s $$ ü;{}"""
CALLS = ["TABLE mq_cluster_topics", "TABLE mq_cluster_groups", "SELECT mq_cluster_find_key('events', 1)",
         "SELECT mq_cluster_erase('events', 1)", "SELECT mq_cluster_sync()"]


def test_the_views_have_a_row_for_each_node(nodes, db):
    for count, node in enumerate(nodes.all, 1):
        node.execute("SELECT mq_send('events', 'x') FROM generate_series(1, %s)", [count])
    expected = {name_of(node): count for count, node in enumerate(nodes.all, 1)}
    for origin in (db, nodes.workers[0].connect()):
        assert dict(origin.rows("SELECT node, messages FROM mq_cluster_topics")) == expected
        assert dict(origin.rows("SELECT node, lag FROM mq_cluster_groups WHERE oldest_unread_age > '0'")) == expected
    for view in ("topics", "groups"):
        columns = [[(column.name, column.type_code) for column in db.execute(f"TABLE {name}").description]
                   for name in (f"mq_{view}", f"mq_cluster_{view}")]
        assert columns[1] == [("node", 25), *columns[0]]


def test_a_found_message_is_exactly_the_nodes_own(nodes, db):
    db.execute("SELECT mq_create_topic(%s)", [ODD])
    nodes.sync()
    expected = []
    for node, body in zip(nodes.all * 2, [ODD, '{"a":  1}', "null", "", b"\0\xff\\", "x" * 1_000_000]):
        node.execute("SELECT mq_send(%s, %b, key => %s::text, tag => 'NULL', headers => %s, extra_keys => %s)",
                     [ODD, body, ODD, Jsonb({ODD: [1.5, None]}), [ODD, "NULL"]])
        expected.insert(0, (name_of(node), *node.rows("SELECT * FROM mq_find_key(%s, %s::text)", [ODD, ODD])[0]))
    db.execute("SET search_path = ''; SET timezone = 'Asia/Kolkata'; SET standard_conforming_strings = off")
    find = "SELECT * FROM public.mq_cluster_find_key(%s, %s::text, %s, %s, %s)"
    assert db.rows(find, [ODD, ODD, None, None, None]) == expected
    assert db.rows(find, [ODD, ODD, None, None, 2]) == expected[:2]
    assert db.rows(find, [ODD, ODD, expected[3][12], expected[1][12], None]) == expected[2:4]
    db.execute("SET DateStyle = 'SQL, DMY'")
    assert db.value(find.replace("*", "count(*)"), [ODD, ODD, expected[3][12], None, None]) == 4


@pytest.mark.parametrize("key", ["42", "42::int2", "'text'", "'two'::char(3)", "mq_id('x')", "$$it's$$"])
def test_erasing_counts_on_each_node_and_can_be_repeated(nodes, db, key):
    for count, node in enumerate(nodes.all):
        node.execute(f"SELECT mq_send('events', 'x', key => {key}) FROM generate_series(1, {count})")
        node.execute(f"SELECT mq_send('events', 'x', key => {key}, delay => '1 h'), mq_send('events', 'x', key => 7)")
    assert db.value(f"SELECT count(*) FROM mq_cluster_find_key('events', {key})") == 3
    erase = f"SELECT * FROM mq_cluster_erase('events', {key})"
    assert dict(db.rows(erase)) == {name_of(node): count for count, node in enumerate(nodes.all, 1)}
    assert [row.erased for row in db.rows(erase)] == [0, 0, 0]
    assert nodes.keys() == [7, 7, 7]


def test_erasing_does_not_wait_for_its_own_transaction(nodes, db):
    db.execute("SELECT mq_subscribe('events', 'own'), mq_send('events', 'x', key => 1); SET statement_timeout = '20s'")
    for earlier in ("SELECT mq_pull('events', 'own')", "SELECT mq_next('events', 'own', '1 h')", "TRUNCATE mq.events"):
        with raises("25001", "mq_cluster_erase"):
            db.execute(f"{earlier}; SELECT mq_cluster_erase('events', 1)")
    db.execute("SELECT mq_unsubscribe('events', 'own')")
    assert db.value("SELECT sum(erased) FROM mq_cluster_erase('events', 1)") == 1


@pytest.mark.parametrize("change", ["SELECT mq_erase('events', 1)", "DELETE FROM mq.events"])
def test_erasing_does_not_wait_for_ever_for_its_caller(nodes, db, change):
    db.execute("SELECT mq_send('events', 'x', key => 1); SET deadlock_timeout = '20 ms'")
    with raises("55P03", "the transaction that called it"), db.transaction():
        db.execute(change)
        db.execute("SELECT mq_cluster_erase('events', 1)")
    with db.transaction():
        db.execute("INSERT INTO notes VALUES (1, 'note')")
        assert db.value("SELECT sum(erased) FROM mq_cluster_erase('events', 1)") == 1


def test_erasing_by_itself_waits_for_others(nodes, db):
    db.execute("SELECT mq_send('events', 'x', key => 1); SET deadlock_timeout = '1 ms'")
    with nodes.coordinator.connect() as other:
        other.execute("BEGIN; SELECT mq_pull('events', 'readers')")
        other.pgconn.send_query(b"SELECT pg_sleep(0.5); ROLLBACK")
        assert db.value("SELECT sum(erased) FROM mq_cluster_erase('events', 1)") == 1
        while other.pgconn.get_result():
            pass


def test_bad_arguments_keep_their_sqlstates(db):
    for call in ("mq_cluster_find_key", "mq_cluster_erase"):
        for sqlstate, arguments in [("42704", "'absent', 1"), ("22004", "NULL, 1"), ("22004", "'events', NULL")]:
            with raises(sqlstate, "on node 127"):
                db.execute(f"SELECT {call}({arguments})")
    with raises("25006"):
        db.execute("SET TRANSACTION READ ONLY; SELECT mq_cluster_erase('events', 1)")


def test_they_have_the_callers_privileges(nodes, db):
    db.execute("CREATE ROLE clerk LOGIN; INSERT INTO orders VALUES (1, 'book')")
    by_role = nodes.coordinator.connect()
    by_role.execute("SET ROLE clerk")
    for clerk in (nodes.coordinator.connect(user="clerk"), by_role):
        assert clerk.rows(CALLS[0]) == clerk.rows(CALLS[1]) == []
        for call in CALLS[2:]:
            with raises("42501"):
                clerk.execute(call)
    db.execute("GRANT SELECT ON mq.events TO clerk")
    nodes.sync()
    assert [len(by_role.rows(call)) for call in CALLS[:3]] == [3, 3, 1]
    with raises("42501"):
        by_role.execute(CALLS[3])
    db.execute("GRANT DELETE ON mq.events TO clerk")
    nodes.sync()
    by_role.execute(CALLS[3])
    assert nodes.keys() == []


def test_a_node_that_is_down_or_disabled_fails_every_call(make_nodes):
    nodes = make_nodes(register_coordinator=False).open_shop()
    db, (up, down) = nodes.coordinator.connect(), nodes.workers
    assert sorted(db.column("SELECT node FROM mq_cluster_topics")) == sorted(map(name_of, nodes.all))
    with raises("55000", "does not know the coordinator"):
        up.execute(CALLS[0])
    down.execute("SELECT mq_send('events', 'x', key => 1)")
    down.stop()
    for call in CALLS:
        with raises("08006", f"node {name_of(down)} did not answer"):
            db.execute(call)
    down.start()
    assert db.value("SELECT sum(erased) FROM mq_cluster_erase('events', 1)") == 1

    spare = nodes.add_worker()
    db.execute("SELECT citus_disable_node('127.0.0.1', %s, synchronous => true)", [spare.port])
    for call in CALLS:
        with raises("55000", f"node {name_of(spare)} is not active"):
            db.execute(call)


def test_every_object_has_a_comment_and_every_function_a_search_path(db):
    members = db.rows("""
        SELECT pg_describe_object(classid, objid, 0) AS name, obj_description(objid, classid::regclass::name),
               p.oid IS NULL OR 'search_path=pg_catalog, pg_temp' = ANY (proconfig) AND NOT prosecdef AS is_safe
        FROM pg_depend d LEFT JOIN pg_proc p ON (p.tableoid, p.oid) = (classid, objid)
        WHERE refobjid = (SELECT oid FROM pg_extension WHERE extname = 'mqstore_citus') AND deptype = 'e'
          AND NOT EXISTS (SELECT FROM pg_depend WHERE (classid, objid, deptype) = (d.classid, d.objid, 'i'))""")
    assert len(members) > 10
    assert [row.name for row in members if not (row.obj_description and row.is_safe)] == []


def test_it_goes_into_the_schema_of_mqstore_and_binds_no_strangers_function(make_nodes):
    nodes = make_nodes(workers=1)
    db = nodes.coordinator.connect()
    db.execute("DROP EXTENSION mqstore_citus, mqstore")
    db.execute('CREATE SCHEMA "My Queue"')
    db.execute('''CREATE EXTENSION mqstore SCHEMA "My Queue" VERSION '1.0' ''')
    create = 'CREATE EXTENSION mqstore_citus SCHEMA "My Queue"'
    with raises("55000", "ALTER EXTENSION mqstore UPDATE"):
        db.execute(create)
    db.execute("ALTER EXTENSION mqstore UPDATE")
    with raises("22023", 'Add SCHEMA "My Queue"'):
        db.execute("CREATE EXTENSION mqstore_citus")
    rival = '''CREATE FUNCTION "My Queue".mq_alter_topic(text, text, text) RETURNS void LANGUAGE sql AS 'SELECT' '''
    with raises("42723", "hides one of mqstore"):
        db.execute(f"{rival}; {create}")
    db.execute(create)
    db.execute('''SELECT "My Queue".mq_create_topic('t'), "My Queue".mq_alter_topic('t', 'max_bytes', '1GB')''')
    db.execute(rival)
    db.execute('SELECT "My Queue".mq_cluster_sync()')
    assert db.column('SELECT max_bytes FROM "My Queue".mq_cluster_topics') == ["1GB", "1GB"]
