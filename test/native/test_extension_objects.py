"""No DDL on the extension's own objects, and no event trigger, loses a message, strands a group or spoils a dump."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import raises, wait_until


@pytest.fixture
def db(db):
    db.execute("SELECT mq_create_topic('t', 1), mq_subscribe('t', 'g'), mq_send('t', 'leased'), mq_send('t', 'unread')")
    db.execute("SELECT mq_pull('t', 'g', 1, lease => '1 h')")
    db.execute("SELECT mq_expire()")  # Or the topic is new enough to be spared whatever happens.
    return db


def assert_intact(db):
    db.execute("SELECT mq_expire()")
    assert db.column("SELECT body FROM mq.t") == ["leased", "unread"]
    assert db.rows("SELECT consumer_group, lag, leased FROM mq_groups WHERE topic = 't'") == [("g", 1, 1)]


def group_id(db, name="g"):
    return db.value("SELECT id FROM mq_group_settings WHERE consumer_group = %s", [name])


def store_remembers(db, group):
    """Whether the group with that id, which is like g, still has its lease or its position."""
    return db.value("""SELECT p.leased + o.next_offset > 0
                       FROM mq_stat_group('mq.t'::regclass, %(id)s, false, false, false) p,
                       mq_stat_offsets('mq.t'::regclass, %(id)s, false) o""", {"id": group})


def on_ddl(db, event, tag, body):
    db.execute(f"""CREATE FUNCTION react() RETURNS event_trigger LANGUAGE plpgsql AS $$BEGIN {body}; END$$;
                   CREATE EVENT TRIGGER react ON {event} WHEN TAG IN ('{tag}') EXECUTE FUNCTION react()""")


REFUSED = [
    "ALTER FOREIGN DATA WRAPPER mqstore RENAME TO x",
    "ALTER FOREIGN DATA WRAPPER mqstore NO HANDLER",
    "ALTER FOREIGN DATA WRAPPER mqstore NO VALIDATOR",
    "ALTER SERVER mqstore RENAME TO x",
    "ALTER SCHEMA mq RENAME TO x",
    "ALTER TYPE mq_message RENAME TO x",
    "ALTER TYPE mq_message SET SCHEMA mq",
    "ALTER TYPE mq_message ADD ATTRIBUTE x int",
    "ALTER TYPE mq_message DROP ATTRIBUTE tag",
    "ALTER TYPE mq_message RENAME ATTRIBUTE tag TO x",
    "ALTER TYPE mq.t RENAME ATTRIBUTE tag TO x",
    "ALTER TABLE mq_group_settings RENAME TO x",
    "ALTER INDEX mq_group_settings RENAME TO x",
    "ALTER TABLE mq_group_settings SET SCHEMA mq",
    "ALTER TABLE mq_group_settings RENAME role TO x",
    "ALTER TABLE mq_group_settings ADD COLUMN x int",
    "ALTER TABLE mq_group_settings ALTER id TYPE bigint USING id + 1",
    "ALTER TABLE mq_group_settings DROP CONSTRAINT mq_group_settings_pkey",
    "ALTER TABLE mq_group_settings SET UNLOGGED",
    "ALTER TABLE mq_group_settings ENABLE ROW LEVEL SECURITY",
    "CREATE INDEX ON mq_group_settings (lower(role))",
    "CREATE TABLE x () INHERITS (mq_group_settings)",
    "CREATE TABLE x (); ALTER TABLE mq_group_settings INHERIT x",
    "DROP TRIGGER mq_group_settings_changed ON mq_group_settings",
    "ALTER TRIGGER mq_group_settings_changed ON mq_group_settings RENAME TO x",
    "CREATE OR REPLACE TRIGGER mq_group_settings_changed AFTER INSERT ON mq_group_settings "
    "FOR EACH ROW EXECUTE FUNCTION mq_group_settings_changed()",
    "ALTER VIEW mq_groups RENAME TO x",
    "ALTER FUNCTION mq_pull RENAME TO x",
    "ALTER FUNCTION mq_pull SET SCHEMA mq",
    "ALTER EXTENSION mqstore DROP SERVER mqstore",
    "ALTER EXTENSION mqstore DROP TABLE mq_group_settings",
    "ALTER EXTENSION mqstore ADD FOREIGN TABLE mq.t",
    "UPDATE mq_group_settings SET id = id + 1",
    "UPDATE mq_group_settings SET topic = 'pg_class'",
    "UPDATE mq_group_settings SET broadcast = true",
]


def test_what_would_do_harm_is_refused(db):
    for statement in REFUSED:
        with raises("0A000"):
            db.execute(statement)
    assert_intact(db)


def test_what_is_allowed_leaves_a_dump_that_restores(db, shared_cluster, dbname):
    db.execute("""
        ALTER TABLE mq_group_settings OWNER TO pg_monitor, SET (fillfactor = 50), REPLICA IDENTITY FULL;
        ALTER TABLE mq_group_settings DISABLE TRIGGER ALL;
        ALTER SERVER mqstore OWNER TO pg_monitor;
        ALTER SERVER mqstore VERSION '2';
        ALTER FUNCTION mq_pull ROWS 5;
        REVOKE USAGE ON FOREIGN SERVER mqstore FROM PUBLIC;
        COMMENT ON SCHEMA mq IS 'ours';
        CLUSTER mq_group_settings USING mq_group_settings_pkey;
        UPDATE mq_group_settings SET max_attempts = 3;
        CREATE TABLE mine (n int); CREATE INDEX ON mine (n); ALTER TABLE mine RENAME TO yours; TRUNCATE yours""")
    db.execute("VACUUM FULL mq_group_settings")
    assert_intact(db)
    dump = shared_cluster.run("pg_dump", "--include-foreign-data=mqstore", dbname=dbname).stdout
    db.execute("DROP EXTENSION mqstore CASCADE; DROP TABLE yours")
    shared_cluster.psql(dump, dbname=dbname)
    assert db.rows("SELECT consumer_group, max_attempts FROM mq_groups") == [("g", 3)]
    assert "unread" in db.column("SELECT body FROM mq_pull('t', 'g')")


@pytest.mark.parametrize("change, undo", [
    ("ALTER FOREIGN DATA WRAPPER mqstore RENAME TO x", "ALTER FOREIGN DATA WRAPPER x RENAME TO mqstore"),
    ("ALTER TABLE mq_group_settings RENAME TO x", "ALTER TABLE x RENAME TO mq_group_settings"),
])
def test_a_forced_change_destroys_nothing(db, connect, change, undo):
    other = connect(options="-c allow_system_table_mods=on")
    other.execute(f"BEGIN; {change}; SELECT mq_expire(); DROP FOREIGN TABLE mq.t; SELECT mq_expire(); ROLLBACK")
    assert_intact(db)
    other.execute(change)
    connect().execute("SELECT mq_expire()")
    other.execute(undo)
    assert_intact(db)


def test_a_drop_whose_cursor_fails_later_can_still_be_rolled_back(db):
    """The failed cursor gives up the table's lock, though its drop stands."""
    db.execute("""BEGIN; DECLARE c CURSOR FOR SELECT CASE n WHEN 1 THEN mq_drop_topic('t') ELSE 1 / (n - 2) = 0 END
                                              FROM generate_series(1, 2) n;
                  FETCH c; SAVEPOINT s""")
    with raises("22012"):
        db.execute("FETCH c")
    db.execute("ROLLBACK TO s; SELECT mq_expire(); ROLLBACK")
    assert_intact(db)


def test_a_table_of_another_wrapper_with_the_same_handler_takes_no_messages(db):
    db.execute("""CREATE FOREIGN DATA WRAPPER twin HANDLER mq_fdw_handler; CREATE SERVER twin FOREIGN DATA WRAPPER twin;
                  CREATE FOREIGN TABLE x (%s) SERVER twin""" % columns(db))
    with raises("42809", "not a topic"):
        db.execute("INSERT INTO x (body) VALUES ('b')")


def columns(db):
    return db.value("SELECT string_agg(attname || ' ' || atttypid::regtype, ', ' ORDER BY attnum) "
                    "FROM pg_attribute WHERE attrelid = 'mq.t'::regclass AND attnum > 0")


@pytest.mark.parametrize("event", ["ddl_command_start", "ddl_command_end"])
def test_a_skipped_create_beside_an_event_trigger_that_creates_a_table(db, event):
    on_ddl(db, event, "CREATE FOREIGN TABLE", "CREATE TEMP TABLE IF NOT EXISTS seen (n int)")
    for ending in ("ROLLBACK", "COMMIT"):
        db.execute(f"BEGIN; CREATE FOREIGN TABLE IF NOT EXISTS mq.t ({columns(db)}) SERVER mqstore; {ending}")
        assert_intact(db)


def test_an_event_trigger_may_use_and_rename_a_new_topic(db, connect):
    on_ddl(db, "ddl_command_end", "CREATE FOREIGN TABLE", """
        IF to_regclass('mq.new') IS NOT NULL THEN
            PERFORM mq_subscribe('new', 'audit'), mq_send('new', 'created');
            ALTER FOREIGN TABLE mq.new RENAME TO newer;
            PERFORM mq_create_topic('errors');
        END IF""")
    with db.transaction():
        db.execute("SELECT mq_create_topic('new')")
        connect().execute("SELECT mq_expire()")
    assert db.column("SELECT body FROM mq_pull('newer', 'audit')") == ["created"]
    assert db.column("SELECT topic FROM mq_topics ORDER BY 1") == ["errors", "newer", "t"]


def test_an_event_trigger_may_undo_a_drop_or_a_create(db):
    on_ddl(db, "sql_drop", "DROP FOREIGN TABLE", "PERFORM mq_expire(); RAISE 'not here'")
    with raises("P0001"):
        db.execute("SELECT mq_drop_topic('t')")
    db.execute("DROP FUNCTION react CASCADE")
    on_ddl(db, "ddl_command_end", "CREATE FOREIGN TABLE", "DROP FOREIGN TABLE mq.new")
    db.execute("SELECT mq_create_topic('new')")
    assert db.column("SELECT topic FROM mq_topics") == ["t"]
    assert_intact(db)


EMPTYINGS = [
    "DELETE FROM mq_group_settings",
    "TRUNCATE mq_group_settings",
    "CREATE TABLE mine (); TRUNCATE mine, mq_group_settings RESTART IDENTITY CASCADE",
    "ALTER TABLE mq_group_settings DISABLE TRIGGER ALL; DELETE FROM mq_group_settings",
    "ALTER TABLE mq_group_settings ENABLE TRIGGER ALL; SET LOCAL session_replication_role = replica; "
    "DELETE FROM mq_group_settings",
]


@pytest.mark.parametrize("statement", EMPTYINGS)
def test_emptying_the_table_drops_the_groups(db, connect, statement):
    member, group = connect(), group_id(db)
    member.execute("SELECT mq_wait('t', 'g', '0')")
    db.execute(f"BEGIN; {statement}; SELECT mq_expire(); ROLLBACK")
    assert_intact(db)
    assert store_remembers(db, group)
    db.execute(statement)
    assert not store_remembers(db, group)
    with raises("42704"):
        member.execute("SELECT mq_pull('t', 'g')")
    assert db.value("SELECT mq_subscribe('t', 'g')")
    assert member.column("SELECT body FROM mq_pull('t', 'g')") == ["leased", "unread"]


def test_mq_expire_drops_a_group_whose_row_went_unnoticed(db, connect):
    db.execute("SELECT mq_subscribe('t', 'kept'), mq_pull('t', 'kept')")
    group, kept = group_id(db), group_id(db, "kept")
    db.execute("""SET allow_system_table_mods = on; ALTER TABLE mq_group_settings DISABLE TRIGGER ALL;
                  CREATE TABLE saved AS SELECT * FROM mq_group_settings WHERE consumer_group = 'g';
                  DELETE FROM mq_group_settings WHERE consumer_group = 'g';
                  UPDATE mq_group_settings SET consumer_group = 'renamed'""")
    db.execute("BEGIN; SELECT mq_expire(); ROLLBACK")
    assert store_remembers(db, group)

    restorer, sweeper = connect(autocommit=False), connect()
    restorer.execute("INSERT INTO mq_group_settings TABLE saved")
    with ThreadPoolExecutor() as pool:
        sweeping = pool.submit(sweeper.execute, "SELECT mq_expire()")
        wait_until(lambda: db.value("SELECT pg_blocking_pids(%s)", [sweeper.info.backend_pid]))
        restorer.commit()
        sweeping.result()
    assert store_remembers(db, group)

    db.execute("DELETE FROM mq_group_settings WHERE consumer_group = 'g'")
    db.execute("SELECT mq_expire()")
    assert store_remembers(db, kept) and not store_remembers(db, group)


def test_truncate_waits_for_a_member_that_goes_on_to_another_group(db, connect):
    db.execute("SELECT mq_subscribe('t', 'h')")
    member, cleaner, groups = connect(autocommit=False), connect(), [group_id(db), group_id(db, "h")]
    member.execute("SELECT mq_pull('t', 'g')")
    with ThreadPoolExecutor() as pool:
        truncating = pool.submit(cleaner.execute, "TRUNCATE mq_group_settings")
        wait_until(lambda: db.value("SELECT pg_blocking_pids(%s)", [cleaner.info.backend_pid]))
        member.execute("SELECT mq_pull('t', 'h')")
        member.commit()
        truncating.result()
    assert not any(store_remembers(db, group) for group in groups)


def test_a_stranger_cannot_truncate_or_wait_for_members(db, make_role):
    _, stranger = make_role("stranger")
    with db.transaction(force_rollback=True):
        db.execute("SELECT mq_pull('t', 'g')")
        with raises("42501"):
            stranger.execute("SET lock_timeout = '20 s'; TRUNCATE mq_group_settings")
    assert_intact(db)


def test_a_group_that_is_renamed_keeps_its_place(db):
    db.execute("UPDATE mq_group_settings SET consumer_group = 'h'")
    assert db.column("SELECT body FROM mq_pull('t', 'h')") == ["unread"]


@pytest.mark.parametrize("statement", ["DELETE FROM mq_group_settings",
                                       "UPDATE mq_group_settings SET consumer_group = 'h'"])
def test_a_group_cannot_be_altered_by_the_statement_that_takes_its_row_away(db, statement):
    db.execute("""CREATE FUNCTION pause() RETURNS void LANGUAGE plpgsql
                  AS $$BEGIN PERFORM mq_alter_group('t', 'g', 'paused', true); END$$""")
    db.execute("SELECT mq_wait('t', 'g', '0')")  # Now the session has the group in its cache.
    with raises("42704", 'group "g"'):
        db.execute(f"{statement} RETURNING pause()")
    assert_intact(db)


def test_a_copied_row_cannot_share_a_groups_id(db):
    row = {**db.value("SELECT to_json(g) FROM mq_group_settings g"), "consumer_group": "copy"}
    with raises("23505"):
        db.execute("INSERT INTO mq_group_settings SELECT * FROM json_populate_record(NULL::mq_group_settings, %s)",
                   [json.dumps(row)])


def test_the_upgrade_restores_the_trigger(db):
    db.execute("DROP EXTENSION mqstore CASCADE; CREATE EXTENSION mqstore VERSION '1.0'")
    db.execute("SET allow_system_table_mods = on; DROP TRIGGER mq_group_settings_changed ON mq_group_settings")
    db.execute("RESET ALL; ALTER EXTENSION mqstore UPDATE")
    assert db.column("""SELECT tgenabled::text FROM pg_trigger
                        WHERE tgrelid = 'mq_group_settings'::regclass""") == ["A", "A"]


@pytest.mark.parametrize("relation, when, function", [
    ("TABLE other ()", "AFTER", "mq_group_settings_changed"),
    ("TABLE other ()", "BEFORE", "mq_dump.find_topic"),
    ("TABLE other (LIKE mq_group_settings)", "AFTER", "mq_group_settings_changed"),
    ("VIEW other AS TABLE mq_group_settings", "INSTEAD OF", "mq_group_settings_changed")])
def test_the_trigger_functions_refuse_another_table(db, relation, when, function):
    db.execute(f"CREATE {relation}")
    db.execute(f"CREATE TRIGGER copied {when} INSERT ON other FOR EACH ROW EXECUTE FUNCTION {function}()")
    with raises("0A000" if function == "mq_dump.find_topic" else "39P01", "mq_group_settings"):
        db.execute(f"INSERT INTO other SELECT {'' if '()' in relation else '*'} FROM mq_group_settings")
    assert_intact(db)


def test_a_partition_of_an_ordinary_table_is_detached_concurrently(db):
    """That adds a constraint and commits in mid-statement. A server that wipes freed memory shows any use of it."""
    db.execute("CREATE TABLE parted (n int) PARTITION BY RANGE (n)")
    db.execute("CREATE TABLE part PARTITION OF parted FOR VALUES FROM (0) TO (1)")
    db.execute("ALTER TABLE parted DETACH PARTITION part CONCURRENTLY")
    assert not db.value("SELECT relispartition FROM pg_class WHERE oid = 'part'::regclass")


@pytest.mark.parametrize("sqlstate, change", [
    ("22023", "retry_delays = '{2562047788:00:00}'"), ("22023", "retry_delays = '{1s,-100 years}'"),
    ("22023", "max_attempts = 0"), ("22023", "filter = '$.region'"), ("22023", "tags = '{*}'"),
    ("22004", "tags = '{NULL}'")])
def test_a_direct_write_cannot_set_what_the_functions_refuse(db, sqlstate, change):
    with raises(sqlstate):
        db.execute(f"UPDATE mq_group_settings SET {change}")
    db.execute("UPDATE mq_group_settings SET retry_delays = '{10 years 1 day,1 mon -31 days}'")
    assert_intact(db)
