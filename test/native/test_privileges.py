"""Who may do what, cell by cell."""

import psycopg
import pytest

from harness import raises

NIL = "'00000000-0000-0000-0000-000000000000'"
ACTIONS = {
    "create": ["SELECT mq_create_topic('new')"],
    "send": [
        *(f"SELECT mq_send('t', '1'::{body})" for body in ("text", "json", "jsonb", "bytea")),
        "SELECT mq_send('t', 'b', delay => '1 h')", "INSERT INTO mq.t (body) VALUES ('b')",
        "SELECT mq_send_once('t', 'once', 'b')",
    ],
    "read": [
        "SELECT * FROM mq.t", "SELECT * FROM mq_messages('t')", "SELECT mq_messages('t')",
        "SELECT * FROM mq_find_key('t', 'k')", "SELECT * FROM mq_pending('t')",
        "SELECT * FROM mq_dead_letters('t', 'g')", "SELECT * FROM mq_trace('t', 'k')",
        "SELECT * FROM mq_uncommitted('t')", "SELECT * FROM mq_peek('t', 'g')",
    ],
    "consume": [
        "SELECT * FROM mq_pull('t', 'g')", "SELECT * FROM mq_pull('t', 'g', lease => '1 min')",
        "SELECT * FROM mq_next('t', 'g', '1 min')",
        "SELECT mq_wait('t', 'g', '0')", f"SELECT mq_ack('t', 'g', {NIL})",
        f"SELECT mq_nack('t', 'g', {NIL}, attempt => 1)", f"SELECT mq_extend('t', 'g', {NIL}, '1 min')",
        "CALL mq_consume('t', 'g', 'handler', idle_exit => '0')", "SELECT mq_wait_any('{t}', 'g', '0')",
        f"SELECT mq_release('t', 'g', {NIL}, attempt => 1)",
    ],
    "own": [
        "SELECT mq_subscribe('t', 'new')", "SELECT mq_subscribe('t', 'g', max_attempts => 3)",
        "SELECT mq_unsubscribe('t', 'g')", "SELECT mq_seek('t', 'g', 'latest')", f"SELECT mq_redrive('t', 'g', {NIL})",
        f"SELECT mq_discard('t', 'g', {NIL})", "SELECT mq_drop_consumer('t', 'fan', 'c')", "SELECT mq_drop_topic('t')",
        "SELECT mq_drop_topic('t', if_exists => true)", "DROP FOREIGN TABLE mq.t",
        "SELECT mq_alter_topic('t', 'retention', '1 day')", "SELECT mq_alter_group('t', 'g', 'paused', true)",
        "SELECT mq_finish_restore('t')", f"SELECT mq_retry('t', 'g', {NIL})",
    ],
    "monitor": ["SELECT * FROM mq_status", "SELECT * FROM mq_files", "SELECT * FROM mq_progress"],
    "operate": ["SELECT * FROM mq_verify()", "SELECT mq_rebuild()", "SELECT mq_flush()", "SELECT mq_expire()"],
}
VIEWS = ["mq_topics", "mq_queues", "mq_groups", "mq_offsets"]


@pytest.fixture
def db(db):
    db.execute("""
        SELECT mq_create_topic('t', 1), mq_subscribe('t', 'g'), mq_subscribe('t', 'fan', broadcast => true);
        SELECT mq_send('t', 'secret', key => 'k');
        CREATE FUNCTION handler(mq_message) RETURNS void LANGUAGE plpgsql AS 'BEGIN END'""")
    return db


def is_allowed(connection, statement):
    try:
        if statement.startswith("CALL"):
            connection.execute(statement)
        else:
            with connection.transaction(force_rollback=True):
                connection.execute(statement)
        return True
    except psycopg.errors.InsufficientPrivilege:
        return False


def assert_allowed(connection, kinds):
    wrong = [statement for kind, statements in ACTIONS.items() for statement in statements
             if is_allowed(connection, statement) != (kind in kinds)]
    assert not wrong


@pytest.mark.parametrize("grant, kinds", [
    ("USAGE ON SCHEMA public", []),
    ("CREATE ON SCHEMA mq", ["create"]),
    ("INSERT ON mq.t", ["send"]),
    ("SELECT ON mq.t", ["read"]),
    ("UPDATE ON mq.t", []),
    ("SELECT, UPDATE ON mq.t", ["read", "consume"]),
    ("ALL ON mq.t", ["send", "read", "consume"]),
    ("pg_monitor", ["monitor"]),
    ("pg_write_all_data", ["send"]),
])
def test_grant(make_role, grant, kinds):
    assert_allowed(make_role("user", grant)[1], kinds)


def test_owner_and_its_members(db, make_role):
    owner, as_owner = make_role("owner")
    db.execute(f"ALTER FOREIGN TABLE mq.t OWNER TO {owner}")
    for connection in (as_owner, make_role("member", owner)[1]):
        assert_allowed(connection, ["send", "read", "consume", "own"])


def test_creator_owns_the_topic_and_default_privileges_apply(make_role):
    reader, as_reader = make_role("reader")
    creator, as_creator = make_role("creator", "CREATE ON SCHEMA mq")
    as_creator.execute(f"ALTER DEFAULT PRIVILEGES IN SCHEMA mq GRANT SELECT ON TABLES TO {reader}")
    as_creator.execute("SELECT mq_create_topic('mine'), mq_subscribe('mine', 'g'), mq_send('mine', 'b')")
    assert as_reader.rows("SELECT topic, owner::text FROM mq_topics") == [("mine", creator)]
    assert as_creator.value("SELECT mq_drop_topic('mine')")


def test_the_update_takes_nothing_away_where_new_functions_are_not_public(db, dbname, shared_cluster, make_role):
    db.execute("""
        DROP EXTENSION mqstore CASCADE; ALTER DEFAULT PRIVILEGES REVOKE EXECUTE ON FUNCTIONS FROM PUBLIC;
        CREATE EXTENSION mqstore VERSION '1.0';
        SELECT mq_create_topic('t', 1), mq_send('t', 'b');
        CREATE FUNCTION handler(mq_message) RETURNS void LANGUAGE plpgsql AS 'BEGIN END'""")
    name, user = make_role("user", "SELECT, UPDATE ON mq.t", "EXECUTE ON ALL ROUTINES IN SCHEMA public", "pg_monitor")
    db.execute("ALTER EXTENSION mqstore UPDATE; SELECT mq_subscribe('t', 'g')")
    for view in [*VIEWS, "mq_status"]:
        assert user.rows(f"SELECT * FROM {view}")
    user.execute("CALL mq_consume('t', 'g', 'handler', idle_exit => '0')")
    assert user.value("SELECT lag FROM mq_groups") == 0
    assert "COPY mq_dump.state" in shared_cluster.run("pg_dump", "--username", name, dbname=dbname).stdout


def test_role_of_a_group(db, make_role):
    team, _ = make_role("team")
    db.execute("SELECT mq_subscribe('t', 'g', role => %s)", [team])
    name, outsider = make_role("outsider", "SELECT, UPDATE ON mq.t")
    assert_allowed(outsider, ["read"])
    assert_allowed(make_role("member_only", team)[1], [])
    db.execute(f"GRANT {team} TO {name}")
    assert_allowed(outsider, ["read", "consume"])
    db.execute(f"ALTER ROLE {team} RENAME TO {team}_renamed")
    _, stranger = make_role("stranger", "SELECT, UPDATE ON mq.t")
    assert_allowed(stranger, ["read"])
    db.execute("SELECT mq_subscribe('t', 'g', role => 'public')")
    assert_allowed(stranger, ["read", "consume"])


def test_views_show_the_topics_one_may_read(db, make_role):
    db.execute("SELECT mq_create_topic('hidden'), mq_subscribe('hidden', 'g')")
    _, reader = make_role("reader", "SELECT ON mq.t")
    _, sender = make_role("sender", "INSERT ON mq.t")
    _, monitor = make_role("monitor", "pg_monitor")
    for view in VIEWS:
        assert monitor.column(f"SELECT DISTINCT topic FROM {view} ORDER BY 1") == ["hidden", "t"]
        assert reader.column(f"SELECT DISTINCT topic FROM {view}") == ["t"]
        assert sender.rows(f"SELECT * FROM {view}") == []


def test_revoke_reaches_open_sessions_and_cached_plans(db, make_role):
    name, user = make_role("user", "ALL ON mq.t")
    statements = ["SELECT mq_send('t', 'b')", "SELECT * FROM mq_messages('t')", "SELECT * FROM mq_pull('t', 'g')"]
    for number, statement in enumerate(statements):
        user.execute(f"PREPARE s{number} AS {statement}; EXECUTE s{number}")
    db.execute(f"REVOKE ALL ON mq.t FROM {name}")
    for number in range(len(statements)):
        with raises("42501"):
            user.execute(f"EXECUTE s{number}")


@pytest.mark.parametrize("give, take", [
    ("GRANT {senders} TO {user}", "REVOKE {senders} FROM {user}"),
    ("GRANT {senders} TO {user}", "REVOKE USAGE ON SCHEMA mq FROM PUBLIC"),
    ("ALTER ROLE {user} SUPERUSER", "ALTER ROLE {user} NOSUPERUSER"),
    ("ALTER TABLE mq.t OWNER TO {user}", "ALTER TABLE mq.t OWNER TO postgres"),
    ("ALTER DATABASE {dbname} OWNER TO {user}", "ALTER DATABASE {dbname} OWNER TO postgres"),
])
def test_a_right_that_is_lost_indirectly_is_not_remembered(db, dbname, make_role, give, take):
    names = {"dbname": dbname}
    names["senders"], _ = make_role("senders", "INSERT ON mq.t")
    names["user"], user = make_role("user")
    db.execute("GRANT INSERT ON mq.t TO pg_database_owner")
    db.execute(give.format(**names))
    for _ in range(3):
        user.execute("SELECT mq_send('t', 'b')")
    db.execute(take.format(**names))
    with raises("42501"):
        user.execute("SELECT mq_send('t', 'b')")


def test_set_role_inside_a_transaction(db, make_role):
    name, _ = make_role("user")
    for statement in ("SELECT mq_send('t', 'b')", "SELECT * FROM mq_pull('t', 'g')", "SELECT * FROM mq_messages('t')"):
        with raises("42501"), db.transaction():
            db.execute(f"{statement}; SET LOCAL ROLE {name}; {statement}")


def test_revoked_execute_stops_the_streaming_scan(db, make_role):
    _, user = make_role("user", "SELECT ON mq.t")
    user.execute("PREPARE q AS SELECT * FROM mq_messages('t'); EXECUTE q")
    db.execute("REVOKE EXECUTE ON FUNCTION mq_messages FROM PUBLIC")
    with raises("42501"):
        user.execute("EXECUTE q")


def test_views_column_grants_and_definer_functions_delegate(db, make_role):
    db.execute("""CREATE VIEW keys AS SELECT key FROM mq.t;
                  CREATE FUNCTION publish() RETURNS uuid SECURITY DEFINER RETURN mq_send('t', 'delegated')""")
    _, user = make_role("user", "SELECT ON keys", "SELECT (queue) ON mq.t")
    assert user.rows("SELECT * FROM keys, (SELECT queue FROM mq.t) q") == [("k", 0)]
    user.execute("SELECT publish()")
    assert db.column("SELECT body FROM mq.t") == ["secret", "delegated"]
    assert_allowed(user, [])


def test_group_settings_cannot_be_written_directly(db, make_role):
    name, user = make_role("user", "ALL ON mq.t")
    writable = db.rows("""
        SELECT dumped::regclass::text, privilege
        FROM pg_extension, unnest(extconfig) dumped, unnest('{INSERT,UPDATE,DELETE,TRUNCATE}'::text[]) privilege
        WHERE extname = 'mqstore' AND has_table_privilege(%s, dumped, privilege)""", [name])
    # Every restore copies into that one, so its trigger does the checking.
    assert writable == [("mq_dump.state", "INSERT")]
    with raises("42501"):
        user.execute("INSERT INTO mq_dump.state (topic, line, kind, consumer_group) VALUES ('mq.t', 1, 'group', 'g')")


def test_topic_of_the_same_name_in_another_database(db, dbname, shared_cluster):
    twin = f"{dbname}_twin"
    db.execute(f"CREATE DATABASE {twin}")
    with shared_cluster.connect(twin) as other:
        other.execute("CREATE EXTENSION mqstore")
        with raises("42704"):
            other.execute("SELECT * FROM mq_messages('t')")
        other.execute("SELECT mq_create_topic('t', 1), mq_subscribe('t', 'g'), mq_send('t', 'twin', key => 'k')")
        for source in ("mq.t", "mq_messages('t')", "mq_find_key('t', 'k')", "mq_pull('t', 'g')"):
            assert other.column(f"SELECT body FROM {source}") == ["twin"]
        assert other.rows("SELECT topic, messages FROM mq_topics") == [("t", 1)]
    db.execute(f"DROP DATABASE {twin}")
    assert db.column("SELECT body FROM mq_pull('t', 'g')") == ["secret"]
