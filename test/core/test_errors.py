"""Each kind of error has its SQLSTATE and names what was wrong."""

import shutil

import pytest
from core_helpers import bodies, create_topic, send_numbers
from harness import raises

LONG = "n" * 64

# SQLSTATE, what the error must mention, call
REFUSED = [
    ("42704", "nowhere", "mq_send('nowhere', 'x')"),
    ("42704", "mq_create_topic", "mq_send('nowhere', 'x')"),
    ("42704", '"T"', "mq_send('T', 'x')"),
    ("42704", "nowhere", "mq_drop_topic('nowhere')"),
    ("42704", "nowhere", "mq_subscribe('nowhere', 'g')"),
    ("42704", "nowhere", "mq_pull('nowhere', 'g')"),
    ("42704", "nowhere", "mq_messages('nowhere')"),
    ("42704", "nowhere", "mq_find_key('nowhere', 1)"),
    ("42704", "nobody", "mq_pull('t', 'nobody')"),
    ("42704", "mq_subscribe", "mq_pull('t', 'nobody')"),

    ("22004", "topic", "mq_create_topic(NULL)"),
    ("22004", "topic", "mq_drop_topic(NULL)"),
    ("22004", "topic", "mq_send(NULL, 'x')"),
    *[("22004", "body", f"mq_send('t', NULL::{kind})") for kind in ("text", "json", "jsonb", "bytea")],
    ("22004", "topic", "mq_subscribe(NULL, 'g')"),
    ("22004", "group", "mq_subscribe('t', NULL)"),
    ("22004", "group", "mq_unsubscribe('t', NULL)"),
    ("22004", "topic", "mq_pull(NULL, 'g')"),
    ("22004", "group", "mq_pull('t', NULL)"),
    ("22004", "topic", "mq_messages(NULL)"),
    ("22004", "topic", "mq_find_key(NULL, 1)"),
    ("22004", "key", "mq_find_key('t', NULL::text)"),

    ("22023", "topic", "mq_create_topic('')"),
    ("22023", "group", "mq_subscribe('t', '')"),
    ("22023", "queues", "mq_create_topic('u', 0)"),
    ("22023", "1025", "mq_create_topic('u', 1025)"),
    ("22023", "4294967297", "mq_create_topic('u', 4294967297)"),
    ("22023", "queues", "mq_create_topic('t', 3)"),
    ("22023", "queue", "mq_send('t', 'x', queue => 2)"),
    ("22023", "-1", "mq_send('t', 'x', queue => -1)"),
    ("22023", "4294967296", "mq_send('t', 'x', queue => 4294967296)"),
    *[("22023", "headers", f"mq_send('t', 'x', headers => '{value}')") for value in ("[]", "1", "null")],
    ("22023", "deliver_at", "mq_send('t', 'x', delay => '1 s', deliver_at => now())"),
    ("22023", "max_messages", "mq_pull('t', 'g', 0)"),
    ("22023", "-5", "mq_pull('t', 'g', -5)"),
    ("22023", "max_messages", "mq_messages('t', max_messages => -1)"),
    ("22023", "max_messages", "mq_find_key('t', 1, max_messages => -1)"),
    ("22023", "queue", "mq_messages('t', queue => 2)"),
    ("22023", "queue", "mq_messages('t', from_offset => 0)"),
    ("22023", "from_offset", "mq_messages('t', 0, from_offset => -1)"),
    ("22023", "middle", "mq_subscribe('t', 'h', start => 'middle')"),
    ("22023", "HINT", "mq_subscribe('t', 'h', tags => '{*}')"),
    ("22023", "HINT", "mq_subscribe('t', 'h', tags => ARRAY['a || b'])"),

    ("42622", LONG, f"mq_create_topic('{LONG}')"),
    ("42622", "63", f"mq_create_topic('{'单' * 21}x')"),
    ("42622", LONG, f"mq_send('{LONG}', 'x')"),
    ("42622", LONG, f"mq_subscribe('t', '{LONG}')"),
    ("42622", LONG, f"mq_pull('t', 'g', consumer => '{LONG}')"),

    ("54000", "max_message_size", "mq_send('t', repeat('x', 4 * 1024 * 1024 + 1))"),
    ("54000", "key", "mq_send('t', 'x', key => repeat('k', 1025))"),
    ("54000", "key", "mq_send('t', 'x', key => repeat('单', 342))"),
    ("54000", "tag", "mq_send('t', 'x', tag => repeat('t', 1025))"),
    ("54000", "key", "mq_send('t', 'x', extra_keys => ARRAY[repeat('k', 1025)])"),
    ("54000", "65", "mq_send('t', 'x', extra_keys => ARRAY(SELECT generate_series(1, 65)::text))"),
    ("54000", "headers", "mq_send('t', 'x', headers => jsonb_build_object('h', repeat('x', 65536)))"),
]


@pytest.fixture(scope="module")
def session(shared_cluster):
    shared_cluster.execute("CREATE DATABASE errors")
    with shared_cluster.connect("errors") as db:
        db.execute("CREATE EXTENSION mqstore")
        create_topic(db, queues=2)
        yield db
    shared_cluster.execute("DROP DATABASE errors WITH (FORCE)")


@pytest.mark.parametrize("sqlstate, mention, call", REFUSED, ids=[f"{row[0]} {row[2][:50]}" for row in REFUSED])
def test_refused(session, sqlstate, mention, call):
    with raises(sqlstate, mention):
        session.execute(f"SELECT * FROM {call}")
    assert bodies(session) == []


def test_values_at_the_limits_are_accepted(db):
    create_topic(db)
    extra_keys = [f"{n:02}" * 512 for n in range(64)]
    db.execute("SELECT mq_send('t', 'x', key => repeat('k', 1024), tag => repeat('t', 1024), "
               "extra_keys => %s::text[], headers => jsonb_build_object('h', repeat('x', 65000)))", [extra_keys])
    message = db.row("SELECT * FROM mq_find_key('t', %s::text)", [extra_keys[-1]])
    assert (message.key, message.tag, message.extra_keys) == ("k" * 1024, "t" * 1024, extra_keys)
    assert message.headers == {"h": "x" * 65000}


def test_a_message_must_fit_in_a_commitlog_file(cluster):
    create_topic(cluster)
    with raises("54000"):
        cluster.execute("SELECT mq_send('t', repeat('x', 1024 * 1024))")
    cluster.execute("SELECT mq_send('t', repeat('x', 900000)) FROM generate_series(1, 3)")
    assert bodies(cluster) == ["x" * 900_000] * 3


def test_no_privilege(db):
    create_topic(db)
    db.execute("BEGIN; CREATE ROLE stranger; SET LOCAL ROLE stranger")
    for call in ("mq_create_topic('u')", "mq_drop_topic('t')", "mq_send('t', 'x')", "mq_subscribe('t', 'h')",
                 "mq_unsubscribe('t', 'g')", "mq_pull('t', 'g')", "mq_messages('t')", "mq_find_key('t', 1)", "mq.t"):
        with raises("42501"), db.transaction():
            db.execute(f"SELECT * FROM {call}")
    db.execute("ROLLBACK")


def test_read_only_transaction(db):
    create_topic(db)
    send_numbers(db, 1, 1)
    db.execute("SET default_transaction_read_only = on")
    for call in ("mq_send('t', 'x')", "mq_pull('t', 'g')", "mq_create_topic('u')", "mq_drop_topic('t')",
                 "mq_subscribe('t', 'h')", "mq_unsubscribe('t', 'g')"):
        with raises("25006"):
            db.execute(f"SELECT {call}")
    assert bodies(db) == ["1"]


def test_library_not_preloaded(make_cluster):
    cluster = make_cluster({"shared_preload_libraries": None}, extension=False)
    with raises("55000", "shared_preload_libraries"):
        cluster.execute("CREATE EXTENSION mqstore; SELECT mq_create_topic('t')")


def test_library_no_longer_preloaded(cluster):
    create_topic(cluster)
    send_numbers(cluster, 1, 1)
    cluster.configure({"shared_preload_libraries": None})
    cluster.restart()
    db = cluster.connect()
    for source in ("mq_send('t', 'x')", "mq_pull('t', 'g')", "mq_messages('t')", "mq_find_key('t', 1)", "mq.t",
                   "mq_topics", "mq_status", "mq_send('t', jsonb '[1]')"):
        with raises("55000", "shared_preload_libraries"):
            db.execute(f"SELECT * FROM {source}")
    cluster.configure({"shared_preload_libraries": "mqstore"})
    cluster.restart()
    assert bodies(cluster) == ["1"]


def test_worker_not_ready(cluster):
    create_topic(cluster)
    cluster.configure({"max_worker_processes": 0})
    cluster.restart()
    with raises("55000", "worker"):
        send_numbers(cluster, 1, 1)


def test_topics_without_their_store(cluster):
    create_topic(cluster)
    send_numbers(cluster, 1, 1)
    cluster.stop()
    shutil.rmtree(cluster.store)
    db = cluster.start().connect()
    for source in ("mq_send('t', 'x')", "mq_pull('t', 'g')", "mq.t"):
        with raises("55000", "HINT"):
            db.execute(f"SELECT * FROM {source}")


def test_disk_full(cluster):
    create_topic(cluster)
    send_numbers(cluster, 1, 1)
    cluster.configure({"mqstore.min_free_disk": "1000TB"})
    cluster.restart()
    with raises("53100", "min_free_disk"):
        send_numbers(cluster, 2, 2)
    assert bodies(cluster) == ["1"]


def test_checksum_fault_names_file_and_offset(cluster):
    create_topic(cluster)
    send_numbers(cluster, 1, 3)
    cluster.execute("SELECT mq_send('t', 'soon damaged')")
    offset = cluster.value("SELECT max(log_offset) FROM mq.t")
    cluster.stop()
    path = cluster.store / "commitlog" / ("0" * 20)
    path.write_bytes(path.read_bytes().replace(b"soon damaged", b"soon_damaged"))
    with raises("XX001", f"{path.name}.*{offset}|{offset}.*{path.name}"):
        bodies(cluster.start())
