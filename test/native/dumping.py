"""Dumping a database, restoring it in parts, and comparing what its groups would receive."""

import contextlib
import re

AS_ROWS = "--include-foreign-data=mqstore"    # the messages are rows of the topics' tables, as in a dump of 1.1
NO_MESSAGES = "--exclude-table-data=mq_dump.*"
OWN_ROW = "chr(31)"    # a message that has this in its tag shares no row of a dump with others
# All that psql shows of a whole restore with --clean: this, for each topic that has messages.
POSTPONED = r"\A(.*WARNING:  topic .* has messages, and is not dropped yet\nDETAIL: .*\nHINT: .*\n)*\Z"
MESSAGE = "id, queue, key, extra_keys, tag, headers, body, body_bytes, sent_at"


def dump(cluster, dbname, *options, warns=None):
    """A plain dump, which warns of that, or else of nothing."""
    result = cluster.run("pg_dump", "--verbose", *options, dbname=dbname)
    warnings = "\n".join(re.findall("(?i).*warning.*", result.stderr))
    assert re.search(warns, warnings) if warns else not warnings, warnings
    return result.stdout


def load(cluster, target, script, *options, warns=None):
    result = cluster.run("psql", "-Xq", "-v", "ON_ERROR_STOP=1", *options, dbname=target.info.dbname, input=script)
    assert re.search(warns, result.stderr) if warns else not result.stderr, result.stderr


@contextlib.contextmanager
def snapshot_of(connection):
    with connection.transaction():
        connection.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ, READ ONLY")
        yield f"--snapshot={connection.value('SELECT pg_export_snapshot()')}"


def restored(cluster, script, name="copy", **options):
    cluster.execute(f"CREATE DATABASE {name}")
    copy = cluster.connect(name)
    load(cluster, copy, script, **options)
    return copy


def parts(script):
    """A plain dump as scripts for "schema", "messages", "groups" and "state", each with the dump's settings.

    Unless it was made with AS_ROWS, the state has the messages too.
    """
    script = re.sub(r"(?m)^\\(un)?restrict .*$", "", script)
    settings, *entries = re.split(r"(?m)^(?=-- (?:Data for )?Name: )", script)
    result = dict.fromkeys(["messages", "groups", "state"], re.sub(r"(?m)^DROP .*$", "", settings))
    result["schema"] = settings
    for entry in entries:
        data = re.match(r"-- Data for Name: (.*); Type: TABLE DATA; Schema: (\w+)", entry)
        result[{"mq": "messages", "mq_dump": "state"}.get(data[2], "groups") if data else "schema"] += entry
    return result


def unread(db, topic="t"):
    """For each group and broadcast consumer, the bodies that pulls give, by queue. Consumes nothing."""
    result = {}
    with db.transaction(force_rollback=True):
        for group, consumer in db.rows("SELECT DISTINCT consumer_group, consumer FROM mq_offsets WHERE topic = %s",
                                       [topic]):
            rows = db.rows("SELECT queue, body, attempt FROM mq_pull(%s, %s, 1000000, consumer => %s)",
                           [topic, group, consumer])
            result[group, consumer] = sorted(rows, key=lambda row: row.queue)
    return result


def pending(db, topic="t"):
    """With each lease as the retry that a restore makes of it."""
    return db.rows(f"""
        SELECT replace(state, 'leased', 'retrying') AS state, consumer_group, due_at, reason,
               attempt + (state = 'leased')::int AS attempt, {MESSAGE},
               CASE WHEN state <> 'delayed' THEN stored_at END AS stored_at
        FROM mq_pending(%s) ORDER BY consumer_group, id""", [topic])


def picture(db, topic="t"):
    """All that a restore must keep of a topic."""
    return {"messages": db.rows(f"SELECT {MESSAGE}, stored_at FROM mq_messages(%s) ORDER BY queue, queue_offset",
                                [topic]),
            "unread": unread(db, topic), "pending": pending(db, topic),
            "missed": db.rows("SELECT consumer_group, expired_unread FROM mq_groups WHERE topic = %s ORDER BY 1",
                              [topic])}


def assert_finished(db, reason=None):
    """With a reason, mq_restores has to show that for topic t until it is cleared."""
    if reason:
        (topic, waiting_for, loaded_at, shown), = db.rows("SELECT * FROM mq_restores")
        assert (topic, waiting_for, loaded_at) == ("t", None, None) and reason in shown
        db.execute("SELECT mq_finish_restore('t')")
    assert db.rows("SELECT * FROM mq_restores") == []
    assert db.value("SELECT (SELECT count(*) FROM mq_dump.staged) + (SELECT count(*) FROM mq_dump.state)") == 0


def fill(db, other):
    """Topic t, with tombstones, and a group of every kind somewhere in it."""
    db.execute("""
        SELECT mq_create_topic('t', 2);
        SELECT mq_subscribe('t', name) FROM unnest('{plain,shared,by_key,idle}'::text[]) name;
        SELECT mq_subscribe('t', 'fan', broadcast => true), mq_subscribe('t', 'ordered', ordered => true),
               mq_subscribe('t', 'picky', '{tag1}', '$.n > 40'), mq_subscribe('t', 'last', max_attempts => 1),
               mq_alter_group('t', 'by_key', 'ordered_by_key', true);
        SELECT mq_send('t', 'm' || n, n % 50, 'tag' || n % 2, jsonb_build_object('n', n), '{extra}')
        FROM generate_series(1, 1500) n;
        SELECT mq_send('t', 'later' || n, n, 'tag', '{"a": 1}', '{x,y}', delay => n * interval '1 h')
        FROM generate_series(1, 3) n;
        SELECT mq_send('t', '\\x00ff'::bytea, delay => '1 day')""")
    with other.transaction(force_rollback=True):
        other.execute("SELECT * FROM mq_pull('t', 'shared', 7, '1 h')")
        db.execute("SELECT count(mq_ack('t', 'shared', id)) FROM mq_pull('t', 'shared', 1200, '1 h')")
    db.execute("""
        SELECT * FROM mq_pull('t', 'plain', 900);
        SELECT mq_nack('t', 'plain', id, '2 h', 'retry ' || body) FROM mq_pull('t', 'plain', 3, consumer => 'w1');
        SELECT mq_nack('t', 'plain', id, reason => E'dead\\n' || body, dead => true) FROM mq_pull('t', 'plain', 3);
        SELECT mq_nack('t', 'plain', id, '0') FROM mq_pull('t', 'plain', 1);
        SELECT * FROM mq_pull('t', 'shared', 3, '1 h', 'w2');
        SELECT * FROM mq_pull('t', 'by_key', 3, '1 h');
        SELECT * FROM mq_pull('t', 'ordered', 3, '1 h');
        SELECT * FROM mq_pull('t', 'last', 3, '1 h');
        SELECT * FROM mq_pull('t', 'picky', 30);
        SELECT * FROM mq_pull('t', 'fan', 10, consumer => 'a');
        SELECT * FROM mq_pull('t', 'fan', 1000, consumer => 'b')""")
    db.execute("SELECT count(mq_ack('t', 'by_key', id)) FROM mq_pull('t', 'by_key', 200, '1 h')")
    db.execute("""DELETE FROM mq.t WHERE (queue_offset % 11 = 10 OR queue_offset BETWEEN 500 AND 650)
                  AND id NOT IN (SELECT id FROM mq_pending('t'))""")
