"""pg_dump carries topics, grants and group settings and messages."""

import re

import pytest

from dumping import AS_ROWS, MESSAGE, NO_MESSAGES, POSTPONED, assert_finished, dump, load, pending, unread
from harness import raises

ODD = "x'\"y 订单"
SETTINGS = ("topic, consumer_group, tags, filter::text, broadcast, ordered, max_attempts, retry_delays, keep_unread, "
            "role::text")


@pytest.fixture
def db(db, make_role):
    """Topics with an owner, grants, groups, positions and pending messages."""
    owner, _ = make_role("owner", "CREATE ON SCHEMA mq")
    db.execute("SELECT mq_create_topic('dropped'), mq_subscribe('dropped', 'g'), mq_drop_topic('dropped')")
    db.execute("SELECT mq_create_topic('t', 3), mq_create_topic(%s, 1), mq_create_topic('empty')", [ODD])
    db.execute(f"""
        ALTER FOREIGN TABLE mq.t OWNER TO {owner};
        GRANT SELECT, UPDATE ON mq.t TO pg_monitor;
        COMMENT ON FOREIGN TABLE mq.t IS 'a comment';
        SELECT mq_send('t', E'line\\r\\n\\\\.' || n, n % 7, 'tag' || n % 2, jsonb_build_object('n', n), '{{extra}}')
        FROM generate_series(1, 50) n;
        SELECT mq_send('t', '\\x00ff'::bytea), mq_send('t', ''), mq_send('t', 'delayed', delay => '1 h');
        SELECT mq_subscribe('t', 'plain'), mq_subscribe('t', 'fan', broadcast => true),
               mq_subscribe('t', 'tuned', '{{tag1}}', '$.n > 40', ordered => true, max_attempts => 3,
                            retry_delays => '{{1 s, 2 min}}', keep_unread => false, role => '{owner}')""")
    db.execute("SELECT mq_subscribe('t', 'late', start => 'latest')")
    db.execute("SELECT mq_subscribe(%(name)s, %(name)s), mq_send(%(name)s, '😀')", {"name": ODD})
    db.execute("SELECT * FROM mq_pull('t', 'plain', 10, lease => '1 h')")
    return db


@pytest.fixture
def transfer(shared_cluster, dbname, scratch):
    """Dumps the test's database and restores it through a connection's; any warning but --clean's is a failure."""
    def run(target, format, dump_options=(), restore_options=()):
        path = scratch / "dump"
        assert not shared_cluster.run("pg_dump", "-F", format, "-f", path, *dump_options, dbname=dbname).stderr
        restore = (["psql", "-Xq", "-v", "ON_ERROR_STOP=1", "-f"] if format == "plain" else ["pg_restore"])
        shown = shared_cluster.run(*restore, path, *restore_options, "-d", target.info.dbname).stderr
        assert re.search(POSTPONED, shown) if "--clean" in dump_options else not shown
    return run


def definitions(db):
    return [db.rows(query) for query in (
        "SELECT topic, owner, queues FROM mq_topics ORDER BY 1",
        f"SELECT {SETTINGS} FROM mq_groups ORDER BY 1, 2",
        "SELECT relname, relacl::text, obj_description(oid) FROM pg_class WHERE relkind = 'f' ORDER BY 1",
        "SELECT nspacl::text FROM pg_namespace WHERE nspname = 'mq'",
    )]


def messages(db):
    return db.rows(f"SELECT {MESSAGE} FROM mq.t ORDER BY queue, queue_offset")


def assert_restored(copy, original, expected):
    assert definitions(copy) == definitions(original)
    assert messages(copy) == expected
    assert pending(copy) == (pending(original) if expected else [])
    assert copy.value("SELECT count(*) FROM mq_find_key('t', 3)") == (7 if expected else 0)
    copy.execute("SELECT mq_subscribe('t', 'new'), mq_send('t', 'new', tag => 'tag1', headers => '{\"n\": 99}')")
    for group, passed in [("plain", 10), ("late", len(expected)), ("new", 0), ("fan", 0)]:
        pulled = copy.value("SELECT count(*) FROM mq_pull('t', %s, 100, consumer => 'c')", [group])
        assert pulled == len(expected[passed:]) + 1
    assert copy.value("SELECT count(*) FROM mq_pull('t', 'tuned')") == (6 if expected else 1)
    assert copy.column("SELECT body FROM mq_pull(%s, %s)", [ODD, ODD]) == (["😀"] if expected else [])


@pytest.mark.parametrize("format, dump_options, restore_options", [
    ("plain", [], []),
    ("plain", [AS_ROWS], []),
    ("plain", ["--column-inserts"], ["--single-transaction"]),
    ("plain", [AS_ROWS, "--column-inserts", "--on-conflict-do-nothing"], ["--single-transaction"]),
    ("tar", [], []),
    ("custom", [], ["--single-transaction"]),
    ("custom", [AS_ROWS], ["--jobs=3"]),
    ("directory", ["--jobs=3"], ["--jobs=3"]),
    ("custom", [NO_MESSAGES], []),
    ("custom", ["--exclude-table-data=mq.t"], []),
])
def test_dump_and_restore(db, new_database, transfer, format, dump_options, restore_options):
    copy = new_database()
    transfer(copy, format, dump_options, restore_options)
    assert_finished(copy)
    assert_restored(copy, db, [] if NO_MESSAGES in dump_options else messages(db))


def test_each_message_is_dumped_once(dbname, shared_cluster, db, form):
    script = shared_cluster.run("pg_dump", *form, dbname=dbname).stdout
    assert [script.count(text) for text in ("\\.17", "\tdelayed\t\\N\t2", "😀")] == [1, 1, 1]
    assert "😀" not in shared_cluster.run("pg_dump", "--schema-only", dbname=dbname).stdout


@pytest.mark.parametrize("style", [[], ["--inserts"]])
def test_every_shape_of_message_comes_back(db, new_database, transfer, style):
    db.execute("""
        SELECT mq_send('t', body, key, tag, headers, extra)
        FROM unnest(ARRAY['', E'\\t\\\\N\\x1e''ü', E'a\\x1fb']) body, unnest(ARRAY[NULL, '', 'ü', E'\\x1f']) key,
             unnest(ARRAY[NULL, '', E'\\x1f']) tag,
             unnest(ARRAY[NULL, '{}', '{"\\u001f": [1.50, "ü"]}']::jsonb[]) headers,
             (VALUES (NULL), ('{}'::text[]), ('{""}'), ('{a,"",ü}'), (ARRAY[E'\\x1f'])) v (extra);
        SELECT mq_send('t', body) FROM unnest(ARRAY['', '\\x1f001f', repeat('x', 20000)]::bytea[]) body;
        SELECT mq_send('t', repeat('ü', n)) FROM generate_series(8190, 8193) n;
        INSERT INTO mq.t (body, sent_at) VALUES ('early', '1900-01-01')""")
    copy = new_database()
    transfer(copy, "plain", style)
    query = f"SELECT ({MESSAGE}, stored_at)::text FROM mq.t ORDER BY queue, queue_offset"
    assert copy.rows(query) == db.rows(query)


def test_the_setting_dump_keeps_a_topics_messages_out(db, new_database, transfer):
    with raises("22023", "dump"):
        db.execute("SELECT mq_alter_topic('t', 'dump', 'sometimes')")
    with raises("22023", "dump"):
        db.execute("ALTER FOREIGN TABLE mq.t OPTIONS (dump 'sometimes')")
    db.execute("SELECT mq_alter_topic('t', 'dump', false)")
    copy = new_database()
    transfer(copy, "custom")
    assert copy.rows("SELECT topic, messages + delayed, dump FROM mq_topics ORDER BY 1") == [
        ("empty", 0, True), ("t", 0, False), (ODD, 1, True)]
    assert definitions(copy) == definitions(db)
    assert_finished(copy)


def test_dump_by_a_role_that_may_not_read_a_topic_fails(db, dbname, shared_cluster, make_role):
    reader, _ = make_role("reader", "SELECT ON ALL TABLES IN SCHEMA mq")
    db.execute(f"REVOKE SELECT ON mq.t FROM {reader}")
    with pytest.raises(RuntimeError, match='permission denied for topic "t"'):
        shared_cluster.run("pg_dump", "--username", reader, dbname=dbname)
    shared_cluster.run("pg_dump", "--username", reader, NO_MESSAGES, dbname=dbname)
    db.execute("ALTER FOREIGN TABLE mq.t OPTIONS (dump 'off')")
    assert "😀" in shared_cluster.run("pg_dump", "--username", reader, dbname=dbname).stdout


@pytest.mark.parametrize("format, dump_options, restore_options", [
    ("plain", ["--clean"], []),
    ("plain", ["--clean", "--if-exists"], ["--single-transaction"]),
    ("custom", [], ["--clean"]),
])
def test_clean_restore_replaces_what_is_there(db, new_database, transfer, format, dump_options, restore_options):
    copy = new_database()
    transfer(copy, format)
    copy.execute("SELECT mq_send('t', 'stale'), mq_subscribe('t', 'stale'); SELECT * FROM mq_pull('t', 'plain')")
    transfer(copy, format, dump_options, restore_options)
    assert_restored(copy, db, messages(db))


def test_dump_by_a_role_that_may_only_read(db, make_role, new_database, transfer):
    reader, _ = make_role("reader", "SELECT ON ALL TABLES IN SCHEMA mq")
    copy = new_database()
    transfer(copy, "custom", ["--username", reader])
    assert_restored(copy, db, messages(db))


def test_dump_without_one_topic(db, dbname, shared_cluster, new_database):
    copy = new_database()
    load(shared_cluster, copy, dump(shared_cluster, dbname, "--exclude-table=mq.t"), warns='skipped .* of topic "t"')
    assert copy.column("SELECT topic FROM mq_topics ORDER BY 1") == ["empty", ODD]
    assert copy.column("SELECT body FROM mq_pull(%s, %s)", [ODD, ODD]) == ["😀"]
    assert_finished(copy, "no topic of that name")


def test_dump_of_one_schema_has_the_state_with_the_extension(db, new_database, transfer):
    copy = new_database()
    transfer(copy, "custom", ["--schema=mq", "--extension=mqstore"])
    assert (messages(copy), pending(copy), unread(copy)) == (messages(db), pending(db), unread(db))
    assert copy.rows("SELECT * FROM mq_restores") == []


def test_database_from_a_template(db, dbname, shared_cluster, new_database):
    before = definitions(db), messages(db)
    shared_cluster.execute("SELECT pg_terminate_backend(pid, 10000) FROM pg_stat_activity WHERE datname = %s", [dbname])
    copy = new_database(f"TEMPLATE {dbname}")
    with shared_cluster.connect(dbname) as original:
        assert_restored(copy, original, before[1])
        copy.execute("SELECT mq_drop_topic('t')")
        assert (definitions(original), messages(original)) == before
        assert original.value("SELECT count(*) FROM mq_pull('t', 'plain', 100)") == 42


def test_restore_into_a_cluster_without_a_store(db, dbname, shared_cluster, make_cluster):
    target = make_cluster(extension=False)
    target.execute(f"CREATE ROLE {dbname}_owner")
    target.psql(shared_cluster.run("pg_dump", dbname=dbname).stdout)
    target.restart("kill")
    assert_restored(target.connect(), db, messages(db))


def test_dump_of_one_topic(db, dbname, shared_cluster, new_database):
    copy = new_database()
    load(shared_cluster, copy, dump(shared_cluster, dbname, "--table=mq.t", "--extension=mqstore"), warns="skipped")
    assert (messages(copy), pending(copy)) == (messages(db), pending(db))
    assert copy.rows("SELECT topic, waiting_for FROM mq_restores ORDER BY 1") == [("empty", None), (ODD, None)]
    copy.execute("SELECT mq_finish_restore(topic) FROM mq_restores")
    assert_finished(copy)


def test_no_temporary_file(db, dbname, shared_cluster, new_database, scratch, form):
    db.execute("""SELECT mq_send('t', repeat('x', 100000), delay => n % 2 * interval '1 h')
                  FROM generate_series(1, 120) n""")
    strict = {"PGOPTIONS": "-c temp_file_limit=0"}
    copy = new_database()
    shared_cluster.run("pg_dump", "-Fc", "-Z0", *form, "-f", scratch / "dump", dbname=dbname, env=strict)
    shared_cluster.run("pg_restore", "-d", copy.info.dbname, scratch / "dump", env=strict)
    assert (messages(copy), pending(copy)) == (messages(db), pending(db))


def test_retention_goes_on_in_the_copy(make_cluster, clock, form):
    cluster = make_cluster(env=clock.env)
    cluster.execute("SELECT mq_create_topic('t', 2), mq_alter_topic('t', 'retention', '7 days')")
    for day in range(6):
        cluster.execute("SELECT mq_send('t', %s)", [str(day)])
        clock.step(days=1)
    cluster.execute("CREATE DATABASE copy")
    copy = cluster.connect("copy")
    load(cluster, copy, dump(cluster, "postgres", *form))
    assert copy.column("SELECT body FROM mq_messages('t', since => now() - interval '36 h')") == ["5"]
    copy.execute("SELECT mq_expire()")    # The worker sees that nothing was past its time at the restore.
    clock.step(days=2, hours=12)
    for db in (cluster, copy):
        db.execute("SELECT mq_expire()")
        assert db.column("SELECT body FROM mq.t ORDER BY stored_at") == ["2", "3", "4", "5"]
