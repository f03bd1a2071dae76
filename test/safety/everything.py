"""A cluster with every kind of state in it, and what each way of copying it has to keep.

    fill(old)                  # a running cluster with tiny files
    expected = picture(old)
    ...                        # copy it
    assert picture(new) == expected
    assert_goes_on(new)

A picture with physical=True also has what only a copy of the files keeps: offsets, leases, and running handlers.
"""

from archive.archiving import alter, archive, send_events
from harness import wait_until

DATABASES = {"shop": "UTF8", "altes Lager": "LATIN1"}
ROLES = ("shopkeeper", "clerk")

MESSAGE = "id, queue, key, extra_keys, tag, headers, body, body_bytes, sent_at"
KEYS = "'Müller-' || n % 20"

HANDLER = """
CREATE TABLE handled (body text);
GRANT INSERT ON handled TO shopkeeper;
CREATE FUNCTION handle(m mq_message) RETURNS void LANGUAGE sql AS 'INSERT INTO public.handled VALUES (m.body)'"""


def fill(cluster):
    for role in ROLES:
        cluster.execute(f"CREATE ROLE {role} LOGIN")
    for name, encoding in DATABASES.items():
        cluster.execute(f"""CREATE DATABASE "{name}" TEMPLATE template0 ENCODING '{encoding}' LOCALE 'C'""")
        with cluster.connect(name) as db:
            db.execute("CREATE EXTENSION mqstore")
            add_history(db)
            add_jobs(db)
            add_handlers(db)
    with cluster.connect("shop") as db:
        archive(db)
    for name in DATABASES:
        with cluster.connect(name) as db:
            send_events(db, 30, "events", first=1000)
    assert cluster.value("SELECT count(*) FROM mq_files WHERE kind = 'archive'", dbname="shop") > 0


def add_history(db):
    """An event log that will be archived, with gaps and broadcast consumers; and a compacted topic."""
    db.execute("SELECT mq_create_topic('events', 3), mq_create_topic('prices', 2), mq_create_topic('empty')")
    alter(db, "events", retention="forever")
    db.execute("""SELECT mq_subscribe('events', 'audit'), mq_subscribe('events', 'fan', broadcast => true),
                         mq_subscribe('events', 'picky', '{tag1}', '$.n > 40'), mq_subscribe('prices', 'cache')""")
    send_events(db, 600, "events")
    db.execute("""SELECT count(*) FROM mq_pull('events', 'audit', 400);
                  SELECT count(*) FROM mq_pull('events', 'picky', 20);
                  SELECT count(*) FROM mq_pull('events', 'fan', 10, consumer => 'a');
                  SELECT count(*) FROM mq_pull('events', 'fan', 500, consumer => 'bé')""")
    db.execute("DELETE FROM mq.events WHERE queue_offset % 7 = 3; SELECT mq_erase('events', 'k5')")

    db.execute(f"SELECT mq_send('prices', n::text, {KEYS}) FROM generate_series(1, 100) n")
    db.execute("""SELECT mq_nack('prices', 'cache', id, reason => 'überholt', dead => true)
                  FROM mq_pull('prices', 'cache', 2);
                  SELECT count(*) FROM mq_pull('prices', 'cache', 100)""")
    alter(db, "prices", compact_after="0")
    wait_until(lambda: db.value("SELECT messages FROM mq_expire(), mq_topics WHERE topic = 'prices'") == 20,
               "compaction")
    alter(db, "prices", compact_after="1 day")


def add_jobs(db):
    """Delayed, leased, retrying and dead messages, a stuck key and a stuck queue, under an owner and grants."""
    db.execute(f"""
        SELECT mq_create_topic('jobs', 2);
        ALTER FOREIGN TABLE mq.jobs OWNER TO shopkeeper;
        GRANT SELECT, UPDATE ON mq.jobs TO clerk;
        SELECT mq_subscribe('jobs', 'workers', max_attempts => 3, role => 'clerk'), mq_subscribe('jobs', 'by_key'),
               mq_subscribe('jobs', 'ordered', ordered => true),
               mq_alter_group('jobs', 'by_key', 'ordered_by_key', true);
        SELECT mq_send('jobs', 'job ' || n, {KEYS}) FROM generate_series(1, 700) n;
        SELECT mq_send_once('jobs', 'bestätigt', 'once'), mq_send('jobs', '\\x00ff'::bytea, delay => '2 days');
        SELECT mq_send('jobs', 'later ' || n, {KEYS}, delay => n * interval '1 day') FROM generate_series(1, 5) n""")
    for statement in [
        "mq_nack('jobs', 'workers', id, '1 day', 'später') FROM mq_pull('jobs', 'workers', 3, consumer => 'w1')",
        "mq_nack('jobs', 'workers', id, reason => 'no', dead => true) FROM mq_pull('jobs', 'workers', 2)",
        "count(*) FROM mq_pull('jobs', 'workers', 4, '1 day', 'w2')",
        "count(mq_ack('jobs', 'workers', id)) FROM mq_pull('jobs', 'workers', 300, '1 day')",
        "mq_nack('jobs', 'by_key', id, '1 day') FROM mq_pull('jobs', 'by_key', 1)",
        "count(*) FROM mq_pull('jobs', 'by_key', 600)",
        "mq_nack('jobs', 'ordered', id, '1 day') FROM mq_pull('jobs', 'ordered', 1)",
    ]:
        db.execute(f"SELECT {statement}")


def add_handlers(db):
    """One that has caught up, and one that is paused with work waiting."""
    db.execute(HANDLER)
    db.execute("SELECT mq_create_topic('mail', 2), mq_subscribe('mail', 'running')")
    db.execute("ALTER FOREIGN TABLE mq.mail OWNER TO shopkeeper")
    db.execute("SELECT mq_alter_group('mail', 'running', 'handler', 'public.handle'), mq_send('mail', 'first')")
    wait_until(lambda: db.value("SELECT count(*) FROM handled") == 1, "the handler")
    db.execute("""SELECT mq_subscribe('mail', 'paused'), mq_alter_group('mail', 'paused', 'paused', true),
                         mq_alter_group('mail', 'paused', 'handler', 'public.handle')""")


def unread(db):
    """What each group and broadcast consumer would be given, by queue. Consumes nothing."""
    result = {}
    with db.transaction(force_rollback=True):
        for name in db.rows("""SELECT DISTINCT topic, consumer_group, consumer FROM mq_offsets
                               JOIN mq_groups USING (topic, consumer_group) WHERE handler IS NULL"""):
            rows = db.rows("SELECT queue, id, attempt FROM mq_pull(%s, %s, 100000, consumer => %s)", list(name))
            result[tuple(name)] = sorted(map(tuple, rows), key=lambda row: row[0])
    return result


def database_picture(db, physical=False):
    # A dump makes a retry of each lease, and pauses handlers. A delayed message's stored_at is not final.
    state = ("state, attempt" if physical else
             "replace(state, 'leased', 'retrying') AS state, attempt + (state = 'leased')::int AS attempt")
    offsets = ", queue_offset, log_offset" if physical else ""
    # waiting_for tells what pulls have met since the server started, and is stored nowhere.
    changing = "{oldest_unread_age,oldest_due_age,waiting_for%s}" % ("" if physical else ",leased,retrying,paused")
    queries = {
        "topics": """SELECT topic, owner, queues, messages, bytes, delayed, oldest_at, newest_at, retention,
                            compact_after FROM mq_topics ORDER BY 1""",
        "grants": "SELECT relname, relacl::text FROM pg_class WHERE relkind = 'f' ORDER BY 1",
        "groups": f"SELECT to_jsonb(g) - '{changing}'::text[] AS row FROM mq_groups g ORDER BY topic, consumer_group",
        "messages": f"""SELECT t.topic, {MESSAGE}, stored_at{offsets}
                        FROM (SELECT topic FROM mq_topics) t, mq_messages(t.topic) ORDER BY 1, log_offset""",
        "pending": f"""SELECT t.topic, consumer_group, {state}, due_at, reason, {MESSAGE},
                              CASE WHEN state <> 'delayed' THEN stored_at END AS stored_at
                       FROM (SELECT topic FROM mq_topics) t, mq_pending(t.topic) ORDER BY 1, 2, id""",
        "by key": "SELECT id FROM mq_find_key('events', 'k7') UNION ALL SELECT id FROM mq.jobs WHERE key = 'Müller-3'",
        "handled": "SELECT body FROM handled",
        "restores": "SELECT * FROM mq_restores",
    }
    return {name: db.rows(query) for name, query in queries.items()} | {"unread": unread(db)}


def picture(cluster, physical=False):
    result = {}
    for name in DATABASES:
        with cluster.connect(name) as db:
            result |= {(name, part): rows for part, rows in database_picture(db, physical).items()}
    return result


def assert_database_goes_on(cluster, name):
    """Changes it."""
    with cluster.connect(name) as db, cluster.connect(name, "clerk") as clerk:
        assert db.value("SELECT mq_send_once('jobs', 'bestätigt', 'again')") is None
        for topic in ("jobs", "prices"):
            db.execute(f"SELECT mq_send('{topic}', 'new', {KEYS}) FROM generate_series(1, 20) n")
            assert db.value(f"SELECT count(DISTINCT (key, queue)) FROM mq.{topic} WHERE key IS NOT NULL") == 20
        assert clerk.value("SELECT count(*) FROM mq_pull('jobs', 'workers', 1000)") == 701 - 309 + 20
        assert db.value("SELECT count(*) FILTER (WHERE mq_redrive('prices', 'cache', id)) "
                        "FROM mq_dead_letters('prices', 'cache')") == 2
        assert db.value("SELECT count(*) FROM mq_pull('prices', 'cache', 1000)") == 22

        db.execute("SELECT mq_alter_group('mail', g, 'paused', false) FROM unnest('{running,paused}'::text[]) g")
        db.execute("SELECT mq_send('mail', 'second')")
        wait_until(lambda: db.value("SELECT sum(lag) FROM mq_groups WHERE topic = 'mail'") == 0, "the handlers")
        assert db.column("SELECT body FROM handled ORDER BY 1") == ["first", "first", "second", "second"]
        assert db.rows("SELECT * FROM mq_verify()") == []


def assert_goes_on(cluster):
    for name in DATABASES:
        assert_database_goes_on(cluster, name)
