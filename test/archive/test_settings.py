"""A topic's settings: how they are given and kept, and what the three limits let go."""

from concurrent import futures

import pytest
from archiving import alter, archive, create, segments, send_events, wait_until_older
from harness import raises, wait_until

SHOWN = "SELECT retention, max_retention, max_bytes, compact_after FROM mq_topics WHERE topic = 't'"
BODIES = "SELECT body FROM mq.t"


def send(db, *bodies, topic="t"):
    db.execute("SELECT mq_send(%s, body) FROM unnest(%s::text[]) body", [topic, list(bodies)])


def expires_at_once(db):
    """Whether the store, and not only the catalog, has a retention of a millisecond."""
    send(db, "probe")
    wait_until_older(db, "t", "2 ms")
    db.execute("SELECT mq_expire()")
    return db.column(BODIES) == []


def test_they_are_the_tables_options(db):
    create(db)
    assert db.row(SHOWN) == (None, None, None, None)
    db.execute("SELECT mq_alter_topic('t', 'retention', interval '7 years'), mq_alter_topic('t', 'max_bytes', 5000)")
    db.execute("ALTER FOREIGN TABLE mq.t OPTIONS (max_retention 'forever', SET max_bytes '10GB', compact_after '0')")
    assert db.row(SHOWN) == ("7 years", "forever", "10GB", "0")
    db.execute("SELECT mq_alter_topic('t', 'retention', NULL), mq_alter_topic('t', 'retention', NULL)")
    db.execute("ALTER FOREIGN TABLE mq.t OPTIONS (DROP max_bytes)")
    assert db.value("SELECT ftoptions FROM pg_foreign_table") == ["queues=2", "max_retention=forever",
                                                                  "compact_after=0"]


@pytest.mark.parametrize("setting, value", [
    ("colour", "red"), ("retention", "soon"), ("retention", "-1 day"), ("retention", "0"), ("retention", ""),
    ("max_retention", "1e99 years"), ("max_bytes", "10 parsecs"), ("max_bytes", "0"), ("max_bytes", "forever"),
    ("max_bytes", "1e99 TB"), ("compact_after", "forever")])
def test_bad_ones_are_refused_with_a_hint(db, setting, value):
    create(db)
    for statement in [f"SELECT mq_alter_topic('t', '{setting}', '{value}')",
                      f"ALTER FOREIGN TABLE mq.t OPTIONS ({setting} '{value}')"]:
        with raises("22023", "HINT"):
            db.execute(statement)


def test_only_the_owner_changes_them_and_never_the_queues(db, dbname):
    create(db)
    with raises("22023"):
        alter(db, "t", queues=3)
    db.execute(f"CREATE ROLE {dbname}; GRANT ALL ON mq.t TO {dbname}; SET ROLE {dbname}")
    with raises("42501"):
        alter(db, "t", retention="1 h")


@pytest.mark.parametrize("change", ["SELECT mq_alter_topic('t', 'retention', '1 ms')",
                                    "ALTER FOREIGN TABLE mq.t OPTIONS (retention '1 ms')"])
def test_a_change_commits_and_rolls_back_with_the_caller(db, change):
    create(db)
    db.execute(f"BEGIN; {change}; ROLLBACK")
    db.execute(f"BEGIN; SAVEPOINT s; {change}; ROLLBACK TO s; COMMIT")
    assert not expires_at_once(db)
    db.execute(change)
    assert expires_at_once(db)
    db.execute("ALTER FOREIGN TABLE mq.t OPTIONS (DROP retention)")
    assert not expires_at_once(db)


def test_a_change_waits_for_no_sender_or_reader_nor_they_for_it(db, connect):
    create(db)
    user, owner = connect(autocommit=False), connect(autocommit=False)
    for session in (db, owner):
        session.execute("SET lock_timeout = '2 s'")
    user.execute("SELECT mq_send('t', 'open'); TABLE mq.t")
    alter(owner, "t", retention="1 h")
    send(db, "meanwhile")
    assert db.column(BODIES) == ["meanwhile"]


def test_they_survive_a_crash_a_failover_a_dump_and_a_template(cluster):
    standby = cluster.standby()
    cluster.execute("CREATE DATABASE model")
    with cluster.connect("model") as db:
        db.execute("CREATE EXTENSION mqstore")
        create(db, retention="1 ms")
    cluster.restart("kill")
    cluster.execute("CREATE DATABASE copied TEMPLATE model STRATEGY wal_log")
    cluster.execute("CREATE DATABASE restored")
    cluster.psql(cluster.run("pg_dump", dbname="model").stdout, dbname="restored")
    standby.wait_for_replay(cluster)
    standby.promote()
    for server, dbname in [(cluster, "model"), (cluster, "copied"), (cluster, "restored"), (standby, "model")]:
        assert expires_at_once(server.connect(dbname)), dbname


def test_a_short_retention_acts_by_itself_on_a_quiet_store_and_its_standby(cluster):
    db = cluster.connect()
    create(db, retention="1 s")
    create(db, "other")
    standby = cluster.standby()
    send(db, "brief")
    send(db, "lasting", topic="other")
    assert db.column(BODIES) == ["brief"]
    standby.wait_for_replay(cluster)
    for server in (cluster, standby):
        wait_until(lambda: server.column(BODIES) == [], "the message to go", 11)
        assert server.column("SELECT body FROM mq.other") == ["lasting"]
        assert server.rows("SELECT messages, bytes FROM mq_topics WHERE topic = 't'") == [(0, 0)]


@pytest.mark.parametrize("setting, left", [("retention", []), ("compact_after", ["new"])])
def test_a_topic_that_keeps_failing_holds_up_no_other(cluster, setting, left):
    db = cluster.connect()
    for topic in ("failing", "t"):
        create(db, topic, queues=1)
        db.execute("SELECT mq_send(%s, body, key => 'k') FROM unnest('{old,new}'::text[]) body", [topic])
    archive(db)
    cluster.stop()
    next(cluster.store.glob("archive/failing-*/*.seg")).chmod(0)
    db = cluster.start().connect()
    alter(db, "failing", **{setting: "1 ms"})
    with raises("42501", r"\.seg"):
        db.execute("SELECT mq_expire()")
    alter(db, "t", **{setting: "1 ms"})
    wait_until(lambda: db.column(BODIES) == left)


def test_a_list_that_cannot_be_opened_holds_up_no_other_archive(cluster):
    db = cluster.connect()
    for topic in ("failing", "t"):
        create(db, topic, queues=1)
        send(db, "old", topic=topic)
    archive(db)
    cluster.stop()
    next(path for path in cluster.store.glob("archive/failing-*/*") if path.suffix != ".seg").chmod(0)
    db = cluster.start().connect()
    cluster.wait_for_log("could not open file")
    db.execute("TRUNCATE mq.t")
    wait_until(lambda: not list(cluster.store.glob("archive/t-*/*.seg")), "the segment to go", 20)


def test_a_topic_with_endless_work_holds_up_no_other(fault_cluster):
    db = fault_cluster.connect()
    create(db, "busy", queues=1, max_bytes="1MB")
    fault_cluster.arm("expire_excess", "skip")
    for _ in range(3):
        send(db, "x" * 500_000, topic="busy")
    create(db, retention="1 ms")
    for body in ("first", "second"):
        send(db, body)
        wait_until(lambda: db.column(BODIES) == [], "expiry", 10)
    assert db.value("SELECT count(*) FROM mq.busy") == 3
    fault_cluster.disarm("expire_excess")
    wait_until(lambda: db.value("SELECT count(*) FROM mq.busy") == 2)


def test_retention_goes_on_during_a_long_mq_expire(fault_cluster):
    db = fault_cluster.connect()
    create(db, retention="1 ms")
    send(db, "before")
    wait_until_older(db, "t", "2 ms")
    fault_cluster.arm("expire_end", "skip")
    with futures.ThreadPoolExecutor() as pool:
        expiring = pool.submit(fault_cluster.execute, "SELECT mq_expire()")
        try:
            wait_until(lambda: db.value("SELECT count(*) FROM pg_stat_activity WHERE query = 'expiring messages'"))
            wait_until(lambda: db.column(BODIES) == [])
            send(db, "during")
            wait_until(lambda: db.column(BODIES) == [])
            assert not expiring.done()
        finally:
            fault_cluster.disarm("expire_end")


def test_only_what_is_old_enough_goes(db):
    create(db, queues=1)
    send(db, "old")
    wait_until_older(db, "t", "1 s")
    with db.transaction():
        send(db, "young")
        alter(db, "t", retention="1 s")
    db.execute("SELECT mq_expire()")
    assert db.column(BODIES) == ["young"]


@pytest.mark.parametrize("archived", [False, True])
def test_unread_messages_stay_until_the_larger_of_the_two(cluster, archived):
    db = cluster.connect()
    create(db, queues=1)
    db.execute("SELECT mq_subscribe('t', 'g')")
    send(db, "read", "leased", "unread", "unread")
    if archived:
        archive(db)
    db.execute("SELECT mq_pull('t', 'g', 1); SELECT mq_pull('t', 'g', 1, '1 h')")
    for settings, left in [({"retention": "1 year", "max_retention": "1 ms"}, ["read", "leased", "unread", "unread"]),
                           ({"max_retention": "forever", "retention": "1 ms"}, ["unread", "unread"]),
                           ({"max_retention": "1 ms"}, [])]:
        alter(db, "t", **settings)
        db.execute("SELECT mq_expire()")
        assert db.column(BODIES) == left
    assert db.value("SELECT expired_unread FROM mq_groups") == 2
    assert db.column("SELECT body FROM mq_pending('t', 'g')") == ["leased"]


def test_a_long_retention_outlasts_the_clusters(make_cluster):
    cluster = make_cluster({"mqstore.retention": "1s", "mqstore.max_retention": "1s"})
    db = cluster.connect()
    create(db, retention="7 years")
    create(db, "other")
    for topic in ("t", "other"):
        send_events(db, 2000, topic)
    wait_until(lambda: segments(cluster) and db.value("SELECT messages < 2000 FROM mq_topics WHERE topic = 'other'"))
    assert db.value("SELECT count(*) FROM mq.t") == 2000


@pytest.mark.parametrize("archived", [False, True])
def test_max_bytes_takes_the_oldest_of_all_queues(cluster, archived):
    db = cluster.connect()
    create(db, queues=3)
    send_events(db, 1000)
    if archived:
        archive(db)
    alter(db, "t", max_bytes="100kB")
    send_events(db, 100, first=1001)
    wait_until(lambda: db.value("SELECT bytes <= 102400 FROM mq_topics WHERE topic = 't'"), "the oldest to go")
    left = db.column("SELECT (headers->'n')::int FROM mq.t")
    assert left == list(range(left[0], 1101))
    assert db.value("SELECT bytes FROM mq_topics WHERE topic = 't'") > 102400 - 500


@pytest.mark.parametrize("removal", ["TRUNCATE mq.t", "DELETE FROM mq.t"])
def test_a_removal_makes_room_under_max_bytes_at_once(db, removal):
    create(db, max_bytes="10kB")
    db.execute("SELECT mq_subscribe('t', 'slow')")
    send(db, *["x" * 1000] * 9)
    with db.transaction(force_rollback=True):
        db.execute(removal)
        send(db, *["y" * 1000] * 9)
        with raises("53100"):
            send(db, "y" * 1000)
    with raises("53100"):
        send(db, "y" * 1000)
    db.execute(removal)
    send(db, *["y" * 1000] * 9)
    assert db.column(BODIES) == ["y" * 1000] * 9


def test_max_bytes_takes_nothing_for_what_is_being_deleted(fault_cluster):
    db = fault_cluster.connect()
    create(db, queues=1, max_bytes="10kB")
    send(db, "oldest", *["x" * 1000] * 8)
    db.execute("SELECT mq_expire()")
    with futures.ThreadPoolExecutor() as pool, fault_cluster.paused("commit_before"):
        replacing = pool.submit(db.execute, """
            DELETE FROM mq.t WHERE body LIKE 'x%';
            INSERT INTO mq.t (body) SELECT repeat('y', 1000) FROM generate_series(1, 8)""")
        fault_cluster.wait_reached("commit_before")
        fault_cluster.execute("SELECT mq_expire()")
    replacing.result()
    assert db.column(BODIES) == ["oldest"] + ["y" * 1000] * 8


def test_max_bytes_refuses_sends_to_that_topic_until_its_group_has_read(db):
    create(db, max_bytes="10kB")
    create(db, "other", max_bytes="1MB")
    db.execute("SELECT mq_subscribe('t', 'slow'), mq_subscribe('t', 'careless', keep_unread => false)")
    with raises("53100", 'max_bytes(?s:.*)"slow"'):
        send(db, *["x" * 1000] * 10)
    for _ in range(9):
        send(db, "x" * 1000)
    with raises("53100"):
        db.execute("INSERT INTO mq.t (body) VALUES (repeat('x', 1000))")
    with db.transaction():
        send(db, *["x" * 1000] * 50, topic="other")
        send(db, "fits")
    db.execute("SELECT mq_send('t', repeat('x', 1000), delay => '1 h')")

    db.execute("SELECT mq_pull('t', 'slow', 3)")
    send(db, "x" * 1000, "x" * 1000)
    db.execute("SELECT mq_expire()")
    assert len(db.rows("SELECT FROM mq_pull('t', 'slow')")) == 9
    assert db.value("SELECT expired_unread FROM mq_groups WHERE consumer_group = 'slow'") == 0


def test_delayed_and_prepared_messages_join_above_max_bytes(db, dbname):
    create(db, max_bytes="10kB")
    db.execute("SELECT mq_subscribe('t', 'slow')")
    db.execute(f"BEGIN; SELECT mq_send('t', repeat('p', 8000)); PREPARE TRANSACTION '{dbname}'")
    db.execute("SELECT mq_alter_topic('t', 'max_bytes', '1kB')")
    db.execute(f"COMMIT PREPARED '{dbname}'")
    db.execute("SELECT mq_send('t', repeat('d', 8000), delay => '50 ms')")
    wait_until(lambda: len(db.column(BODIES)) == 2, "both to join")
    db.execute("SELECT mq_expire()")
    assert sorted(db.column(BODIES)) == ["d" * 8000, "p" * 8000]


@pytest.mark.parametrize("settings", [{"retention": "1 ms"}, {"retention": "1 ms", "max_retention": "1 ms"},
                                      {"max_bytes": "1"}, {"compact_after": "0"}], ids=lambda each: [*each][-1])
def test_pending_messages_outlive_each_setting(db, settings):
    create(db, queues=1)
    db.execute("""SELECT mq_subscribe('t', 'g', keep_unread => false);
                  SELECT mq_send('t', body, key => 'k') FROM unnest('{dead,leased,retrying,""}'::text[]) body""")
    db.execute("""SELECT mq_nack('t', 'g', id, '1 h', dead => body = 'dead')
                  FROM mq_pull('t', 'g', 3, '1 h') WHERE body <> 'leased'""")
    alter(db, "t", **settings)
    wait_until(lambda: db.execute("SELECT mq_expire()") and not db.column(BODIES), "the topic to empty")
    assert db.rows("SELECT state, body FROM mq_pending('t') ORDER BY 1") == [
        (state, state) for state in ("dead", "leased", "retrying")]
