"""A program written against a released SQL interface keeps working, before and after ALTER EXTENSION UPDATE."""

import os
import subprocess

import pytest

from harness import raises, released_source, stage
from sample_store import contents, fill

RELEASED_VERSIONS = ["1.0", "1.1"]

MEMBERS = """SELECT objid FROM pg_depend WHERE deptype = 'e' AND classid = '{}'::regclass
             AND refobjid = (SELECT oid FROM pg_extension WHERE extname = 'mqstore')"""
FUNCTIONS = f"({MEMBERS.format('pg_proc')})"
RELATIONS = f"({MEMBERS.format('pg_class')} UNION SELECT 'mq_message'::regclass)"

# Functions that the manual has never shown.
INTERNAL = "^mq_(stat_|handler_call|in_hand|group_settings_)|^stage$|^state_rows$|^stream$|^find_topic$"

SIGNATURES = f"""SELECT proname, array_agg(concat_ws(' | ', prokind, pg_get_function_arguments(oid),
                                                     pg_get_function_result(oid)) ORDER BY proargtypes)
                 FROM pg_proc WHERE oid IN {FUNCTIONS} AND proname !~ '{INTERNAL}' GROUP BY 1"""
COLUMNS = f"""SELECT relname, array_agg(concat_ws(' ', attname, format_type(atttypid, atttypmod),
                                                  attcollation::regcollation) ORDER BY attnum)
              FROM pg_class c JOIN pg_attribute ON attrelid = c.oid AND attnum > 0
              WHERE c.oid IN {RELATIONS} AND NOT attisdropped GROUP BY 1"""

DEFINITIONS = f"""
    SELECT concat_ws(' ', pg_describe_object(classid, objid, 0), obj_description(objid, classid::regclass::name))
    FROM pg_depend WHERE deptype = 'e' AND refobjid = (SELECT oid FROM pg_extension WHERE extname = 'mqstore')
    UNION ALL SELECT concat_ws(' ', pg_get_functiondef(oid), proacl) FROM pg_proc WHERE oid IN {FUNCTIONS}
    UNION ALL SELECT concat_ws(' ', relname, relacl, reloptions, pg_get_viewdef(oid)) FROM pg_class
              WHERE oid IN {RELATIONS}
    UNION ALL SELECT concat_ws(' ', relname, array_agg) FROM ({COLUMNS}) c
    UNION ALL SELECT concat_ws(' ', pg_get_triggerdef(oid), tgenabled) FROM pg_trigger WHERE tgrelid IN {RELATIONS}
    UNION ALL SELECT concat_ws(' ', conname, pg_get_constraintdef(oid)) FROM pg_constraint WHERE conrelid IN {RELATIONS}
    UNION ALL SELECT concat_ws(' ', attrelid::regclass, attname, attnum, attnotnull, attacl) FROM pg_attribute
              WHERE attrelid IN {RELATIONS} AND attnum > 0 AND NOT attisdropped
    UNION ALL SELECT pg_get_indexdef(indexrelid) FROM pg_index WHERE indrelid IN {RELATIONS}
    UNION ALL SELECT concat_ws(' ', extversion, extconfig::regclass[], extcondition) FROM pg_extension
              WHERE extname = 'mqstore'"""


def interface(db):
    return dict(db.rows(SIGNATURES)), dict(db.rows(COLUMNS))


def broken_promises(before, after):
    """The released names that have changed. Only mq_message may not gain columns at its end."""
    (old_functions, old_columns), (functions, columns) = before, after
    return ([name for name in old_functions if functions.get(name) != old_functions[name]] +
            [name for name, old in old_columns.items()
             if columns.get(name, [])[:None if name == "mq_message" else len(old)] != old])


def interface_of(db, version):
    with db.transaction(force_rollback=True):
        db.execute(f"DROP EXTENSION mqstore CASCADE; CREATE EXTENSION mqstore VERSION '{version}'")
        return interface(db)


@pytest.mark.parametrize("version", RELEASED_VERSIONS)
def test_no_released_signature_or_column_has_changed(db, version):
    released = interface_of(db, version)
    assert len(released[0]["mq_send"]) == 4 and "mq_message" in released[1] and "mq_groups" in released[1]
    assert broken_promises(released, interface(db)) == []


@pytest.mark.parametrize("name, change", [
    ("mq_flush", "CREATE FUNCTION mq_flush(int) RETURNS int RETURN 1; "
                 "ALTER EXTENSION mqstore ADD FUNCTION mq_flush(int)"),
    ("mq_flush", "ALTER FUNCTION mq_flush RENAME TO gone; CREATE FUNCTION mq_flush() RETURNS int RETURN 1; "
                 "ALTER EXTENSION mqstore ADD FUNCTION mq_flush()"),
    ("mq_queues", "ALTER VIEW mq_queues RENAME min_offset TO first_offset"),
    ("mq_message", "ALTER TYPE mq_message ADD ATTRIBUTE more int")], ids=["overload", "result", "column", "attribute"])
def test_such_a_change_would_be_noticed(db, name, change):
    released = interface_of(db, "1.0")
    db.execute(f"SET allow_system_table_mods = on; {change}")
    assert broken_promises(released, interface(db)) == [name]


# What the changelog lists: an outer LIMIT leaves the rest of a pull unread, and a statement sees earlier sends.
CHANGED_RESULTS = {
    "pull": [("= 'h';\n body \n------\n h\n(1 row)", "= 'h';\n body \n------\n(0 rows)"),
             (" pull \n------\n i j\n", " pull  \n-------\n h i j\n")],
    "transactions": [("own_sends_seen \n----------------\n              0",
                      "own_sends_seen \n----------------\n              1")],
}


def test_the_programs_of_1_0_still_run(make_cluster, old_installation, tmp_path):
    """The release's own regression tests, against the present library."""
    cluster = make_cluster(tiny=False, extension=False)
    cluster.execute("CREATE EXTENSION mqstore VERSION '1.0'; ALTER EXTENSION mqstore UPDATE")
    for name in ("Makefile", "mqstore.control", "sql"):
        (tmp_path / name).symlink_to(released_source("1.0") / name)
    (tmp_path / "expected").mkdir()
    for path in (released_source("1.0") / "expected").iterdir():
        text = path.read_text()
        for old, new in CHANGED_RESULTS.get(path.stem, []):
            assert text.count(old) == 1
            text = text.replace(old, new)
        (tmp_path / "expected" / path.name).write_text(text)
    env = {name: value for name, value in os.environ.items() if not name.startswith(("PG", "MAKE"))}
    result = subprocess.run(["make", "installcheck", f"PG_CONFIG={os.environ.get('PG_CONFIG', 'pg_config')}",
                             "REGRESS_OPTS=--use-existing --dbname=postgres"],
                            cwd=tmp_path, env={**env, **cluster.client_env()}, capture_output=True, text=True)
    diffs = "".join(path.read_text() for path in tmp_path.glob("regression.diffs"))
    assert result.returncode == 0, f"{result.stdout}{result.stderr}{diffs}"
    assert len(list(tmp_path.glob("results/*.out"))) == 5


def use_every_object(db):
    """Makes a view on each of the extension's views and row sources, and grants something on each object."""
    db.execute("CREATE ROLE app LOGIN; CREATE SCHEMA mine; GRANT USAGE ON SCHEMA mine TO app")
    sources = {name: name for name in db.column(f"SELECT relname FROM pg_class WHERE oid IN {RELATIONS} "
                                                "AND relkind IN ('r', 'v') AND pg_table_is_visible(oid)")}
    sources.update(topic="mq.t", messages="mq_messages('t')", pending="mq_pending('t')", faults="mq_verify()",
                   dead="mq_dead_letters('t', 'g')", found="mq_find_key('t', 1)")
    for name, source in sources.items():
        db.execute(f"CREATE VIEW mine.{name} AS SELECT * FROM {source}")
    db.execute("CREATE TABLE mine.kept (message mq_message)")
    db.execute("GRANT SELECT ON ALL TABLES IN SCHEMA public, mq, mine TO app; "
               "GRANT EXECUTE ON ALL ROUTINES IN SCHEMA public TO app; REVOKE ALL ON FUNCTION mq_seek FROM PUBLIC, app")
    return list(sources)


@pytest.mark.parametrize("version", RELEASED_VERSIONS)
def test_alter_extension_update_keeps_views_grants_and_messages(old_cluster):
    def privileges(db):
        return set(db.rows("SELECT oid, proacl::text FROM pg_proc WHERE proname LIKE 'mq%' "
                           f"AND proname !~ '{INTERNAL}' "
                           "UNION ALL SELECT oid, relacl::text FROM pg_class WHERE relname LIKE 'mq%'"))

    def read_views():
        with old_cluster.connect(user="app") as app:
            return {view: len(app.rows(f"SELECT * FROM mine.{view}")) for view in views if view != "mq_files"}

    old_cluster.execute("SELECT mq_create_topic('t', 3)")
    fill(old_cluster)
    with old_cluster.connect() as db:
        views = use_every_object(db)
        granted = privileges(db)
    expected = contents(old_cluster), read_views()

    old_cluster.stop()
    old_cluster.installation = stage()
    db = old_cluster.start().connect()
    db.execute("ALTER EXTENSION mqstore UPDATE")
    assert db.value("SELECT installed_version = default_version FROM pg_available_extensions WHERE name = 'mqstore'")
    assert (contents(old_cluster), read_views()) == expected
    assert granted <= privileges(db)
    with old_cluster.connect(user="app") as app, raises("42501"):
        app.execute("SELECT mq_seek('t', 'g', 'earliest')")

    # The session that made the update goes on with its caches.
    unread = db.value("SELECT lag FROM mq_groups WHERE consumer_group = 'g'")
    db.execute("SELECT mq_send('t', 'new'), mq_subscribe('t', 'another')")
    assert db.value("SELECT count(*) FROM mq_pull('t', 'g', 1000)") == unread + 1


@pytest.mark.parametrize("version", RELEASED_VERSIONS)
def test_a_fresh_extension_and_an_updated_one_are_the_same(db, version):
    def definitions():
        db.execute("SELECT mq_create_topic('t'), mq_subscribe('t', 'g')")
        return set(db.column(DEFINITIONS) + db.column("SELECT g::text FROM mq_groups g"))

    fresh = definitions()
    db.execute(f"DROP EXTENSION mqstore CASCADE; CREATE EXTENSION mqstore VERSION '{version}'")
    db.execute("ALTER EXTENSION mqstore UPDATE")
    assert len(fresh) > 100 and definitions() == fresh
