"""DDL on topics is refused or harmless: no altered table may crash a scan."""

import psycopg
import pytest

from harness import raises


@pytest.fixture
def db(db):
    db.execute("SELECT mq_create_topic('t', 2), mq_subscribe('t', 'g'), mq_send('t', 'first', key => 'k')")
    return db


def assert_works(db, topic="t"):
    db.execute(f"SELECT mq_send('{topic}', 'second', key => 'k')")
    db.execute(f"INSERT INTO mq.{topic} (key, body) VALUES ('k', 'third')")
    for source in (f"mq.{topic}", f"mq_messages('{topic}')", f"mq_pull('{topic}', 'g')"):
        assert db.rows(f"SELECT m.topic, to_jsonb(m) ->> 'body' FROM {source} m") == [
            (topic, "first"), (topic, "second"), (topic, "third")]
    assert db.rows("SELECT topic, queues, messages FROM mq_topics") == [(topic, 2, 3)]


def columns(db):
    return db.value("SELECT string_agg(attname || ' ' || format_type(atttypid, atttypmod), ', ' ORDER BY attnum) "
                    "FROM pg_attribute WHERE attrelid = 'mq.t'::regclass AND attnum > 0")


def assert_survives(db, statements):
    """Each statement works or raises an ordinary error, and the views go on working."""
    for statement in statements:
        try:
            db.execute(statement)
        except psycopg.DatabaseError as error:
            assert error.sqlstate and not error.sqlstate.startswith("XX"), f"{statement}: {error}"
    db.execute("TABLE mq_topics; TABLE mq_queues; TABLE mq_groups; TABLE mq_offsets; SELECT mq_expire()")


def uses_of(table, topic):
    return [f"SELECT * FROM {table}", f"SELECT m FROM {table} m WHERE key = 'k'",
            f"INSERT INTO {table} (body) VALUES ('1')", f"SELECT mq_send('{topic}', 'b')",
            f"SELECT m, m.* FROM mq_messages('{topic}') m", f"SELECT * FROM mq_find_key('{topic}', 'k')",
            f"SELECT * FROM mq_pull('{topic}', 'g')", f"SELECT * FROM {table}"]


@pytest.mark.parametrize("keyword", ["FOREIGN TABLE", "TABLE"])
def test_changing_columns_or_options_is_refused(db, keyword):
    for action in [
        "ADD COLUMN more int", "DROP COLUMN tag", "RENAME COLUMN key TO name", "ALTER COLUMN queue TYPE text",
        "ALTER COLUMN body TYPE varchar(3)", 'ALTER COLUMN key TYPE text COLLATE "POSIX"',
        "OPTIONS (SET queues '4')", "OPTIONS (DROP queues)", "OWNER TO postgres, DROP COLUMN id",
        "ALTER COLUMN key OPTIONS (ADD x 'y')", "SET SCHEMA public",
    ]:
        with raises("0A000"):
            db.execute(f"ALTER {keyword} mq.t {action}")
    assert_works(db)


@pytest.mark.parametrize("statement", [
    "ALTER FOREIGN TABLE mq.t OWNER TO pg_monitor",
    "ALTER FOREIGN TABLE mq.t DISABLE TRIGGER ALL",
    "COMMENT ON FOREIGN TABLE mq.t IS 'orders'; COMMENT ON COLUMN mq.t.key IS 'order number'",
    "ALTER FOREIGN TABLE IF EXISTS mq.none ADD COLUMN more int",
    "ANALYZE mq.t", "ANALYZE", "VACUUM mq.t",
    "CREATE TABLE archive (LIKE mq.t); ALTER TABLE archive ADD COLUMN more int",
    "BEGIN; ALTER FOREIGN TABLE mq.t RENAME TO u; SELECT mq_send('u', 'undone'); ROLLBACK",
    "BEGIN; DROP FOREIGN TABLE mq.t; SELECT mq_create_topic('t', 5); ROLLBACK",
])
def test_harmless_statement(db, statement):
    db.execute(statement)
    assert_works(db)


def test_rename_keeps_messages_and_groups(db, connect):
    other = connect()
    other.execute("SELECT * FROM mq_messages('t')")
    db.execute("ALTER FOREIGN TABLE mq.t RENAME TO u")
    with raises("42704"):
        other.execute("SELECT mq_send('t', 'b')")
    assert_works(other, "u")
    assert other.value("SELECT count(*) FROM mq_find_key('u', 'k')") == 3


@pytest.mark.parametrize("statements", [
    ["ALTER FOREIGN TABLE mq.t ALTER COLUMN tag SET DEFAULT 'x'", "ALTER FOREIGN TABLE mq.t ALTER tag DROP DEFAULT"],
    ["ALTER FOREIGN TABLE mq.t ALTER COLUMN tag SET NOT NULL", "ALTER FOREIGN TABLE mq.t ALTER body SET NOT NULL"],
    ["ALTER FOREIGN TABLE mq.t ALTER COLUMN key SET STATISTICS 5, ALTER COLUMN key SET (n_distinct = 5)"],
    ["ALTER FOREIGN TABLE mq.t ALTER COLUMN body SET STORAGE plain"],
    ["ALTER FOREIGN TABLE mq.t ADD CONSTRAINT c CHECK (queue > 5) NOT VALID", "ALTER TABLE mq.t VALIDATE CONSTRAINT c"],
    ["ALTER TABLE mq.t ALTER attempt SET NOT NULL, ALTER attempt ADD GENERATED ALWAYS AS IDENTITY"],
    ["ALTER TABLE mq.t OF mq_message", "ALTER TYPE mq_message DROP ATTRIBUTE id CASCADE"],
    ["ALTER TYPE mq_message ADD ATTRIBUTE more text"],
    ["ALTER TYPE mq_message ALTER ATTRIBUTE queue TYPE text"],
    ["ALTER TYPE mq_message DROP ATTRIBUTE log_offset"],
    ["ALTER SERVER mqstore OPTIONS (ADD x 'y')", "ALTER SERVER mqstore RENAME TO other"],
    ["ALTER FOREIGN DATA WRAPPER mqstore RENAME TO other", "CREATE FOREIGN TABLE mq.u ({columns}) SERVER mqstore",
     "INSERT INTO mq.u (body) VALUES ('b')", "SELECT * FROM mq.u"],
    ["ALTER SCHEMA mq RENAME TO other", "SELECT * FROM other.t", "SELECT mq_create_topic('u')"],
    ["ALTER INDEX mq.t RENAME TO u", "ALTER VIEW mq.t RENAME COLUMN key TO name"],
], ids=lambda statements: statements[0])
def test_other_alteration(db, statements):
    db.execute("SET allow_system_table_mods = on")
    assert_survives(db, [statement.format(columns=columns(db)) for statement in statements] + uses_of("mq.t", "t"))


@pytest.mark.parametrize("change", [
    "ADD COLUMN more text DEFAULT 'x'", "DROP COLUMN topic", "ALTER COLUMN queue_offset TYPE text",
    "RENAME COLUMN key TO name",
])
@pytest.mark.parametrize("adoption", [
    ["CREATE TABLE parent (LIKE mq.t)", "ALTER FOREIGN TABLE mq.t INHERIT parent"],
    ["CREATE TABLE parent (LIKE mq.t) PARTITION BY LIST (tag)", "ALTER TABLE parent ATTACH PARTITION mq.t DEFAULT"],
    ["CREATE TABLE parent (LIKE mq.t) PARTITION BY LIST (tag)",
     "CREATE FOREIGN TABLE mq.u PARTITION OF parent DEFAULT SERVER mqstore OPTIONS (queues '2')"],
    ["CREATE TABLE parent (LIKE mq.t)",
     "CREATE FOREIGN TABLE mq.u () INHERITS (parent) SERVER mqstore OPTIONS (queues '2')"],
], ids=["inherit", "attach", "partition of", "inherits"])
def test_change_through_a_parent(db, adoption, change):
    uses = uses_of("parent", "t") + uses_of("mq.t", "t") + uses_of("mq.u", "u")
    assert_survives(db, adoption + uses + [f"ALTER TABLE parent {change}"] + uses)


def test_topic_as_a_parent(db):
    assert_survives(db, ["CREATE TABLE child (more int) INHERITS (mq.t)", "INSERT INTO child (key) VALUES ('k')",
                         *uses_of("mq.t", "t"), "UPDATE mq.t SET key = 'x'"])
    assert db.value("SELECT body FROM ONLY mq.t LIMIT 1") == "first"


@pytest.mark.parametrize("definition", [
    "mq.u (id int) SERVER mqstore OPTIONS (queues '2')",
    "mq.u () SERVER mqstore",
    "mq.u ({columns}, more int) SERVER mqstore OPTIONS (queues '2')",
    "mq.u ({retyped}) SERVER mqstore OPTIONS (queues '2')",
    "mq.u ({columns}) SERVER mqstore",
    "mq.u ({columns}) SERVER second OPTIONS (queues '2')",
    "public.u ({columns}) SERVER mqstore OPTIONS (queues '2')",
    "pg_temp.u ({columns}) SERVER mqstore OPTIONS (queues '2')",
])
def test_table_made_by_hand(db, definition):
    definition = definition.format(columns=columns(db), retyped=columns(db).replace("queue integer", "queue text"))
    assert_survives(db, ["CREATE SERVER second FOREIGN DATA WRAPPER mqstore", f"CREATE FOREIGN TABLE {definition}",
                         *uses_of(definition.split()[0], "u")])
    assert db.column("SELECT body FROM mq_pull('t', 'g')") == ["first"]


def test_bad_option(db):
    for option, sqlstate in [("queues '0'", "22023"), ("queues '1025'", "22023"), ("queues '2x'", "22P02"),
                             ("colour 'red'", "0A000")]:
        with raises(sqlstate):
            db.execute(f"CREATE FOREIGN TABLE mq.u ({columns(db)}) SERVER mqstore OPTIONS ({option})")


def test_other_relation_in_the_schema_is_no_topic(db):
    db.execute("CREATE TABLE mq.plain (LIKE mq.t)")
    for statement in ("SELECT mq_send('plain', 'b')", "SELECT mq_drop_topic('plain')"):
        with raises("42704"):
            db.execute(statement)
    with raises("42P07"):
        db.execute("SELECT mq_create_topic('plain')")
    db.execute("ALTER TABLE mq.plain ADD COLUMN more int")
    assert_works(db)
