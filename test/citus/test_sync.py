"""mq_cluster_sync makes the workers match the coordinator, and loses no message."""

import re

import pytest

from harness import raises, wait_until

pytestmark = pytest.mark.citus

ODD = """o'd"d\\ %s $$ ü;"""

STATE = [
    "SELECT topic, owner, queues, retention, max_retention, max_bytes, compact_after, dump FROM mq_topics ORDER BY 1",
    """SELECT conrelid::regclass::text, conname, pg_get_constraintdef(oid) FROM pg_constraint
       WHERE connamespace = 'mq'::regnamespace ORDER BY 1, 2""",
    """SELECT to_jsonb(g) - '{lag, oldest_unread_age, oldest_due_age, leased, retrying, dead, expired_unread}'::text[]
       FROM mq_groups g ORDER BY topic, consumer_group""",
    """SELECT DISTINCT table_name, column_name, grantee, privilege_type, is_grantable
       FROM information_schema.column_privileges WHERE table_schema = 'mq' ORDER BY 1, 2, 3, 4, 5""",
    """SELECT DISTINCT table_name, grantee, privilege_type, is_grantable
       FROM information_schema.table_privileges WHERE table_schema = 'mq' ORDER BY 1, 2, 3, 4""",
]

TOPIC_SETTINGS = {"retention": "7 years", "max_retention": "forever", "max_bytes": "10GB", "compact_after": "1 day",
                  "dump": "false"}
GROUP_SETTINGS = {
    "tags": '{a,"b,\'c"}', "filter": '$.region == "e\'u"', "start": "latest", "ordered": "true", "max_attempts": "3",
    "retry_delays": "{1s,1 day 2h}", "keep_unread": "false", "role": "billing", "paused": "true",
    "ordered_by_key": "false", "handler": "bill", "workers": "3", "batch": "7", "handler_timeout": "90 s",
    "max_leased": "20", "max_per_key": "2", "rate": "60/min", "rate_per_key": "5/s", "share_queues": "false",
}


@pytest.fixture(scope="module", autouse=True)
def roles(shared_nodes):
    shared_nodes.coordinator.psql("""
        CREATE ROLE shop LOGIN; CREATE ROLE billing LOGIN; CREATE ROLE "Audit Team" LOGIN;
        CREATE FUNCTION bill(mq_message) RETURNS void LANGUAGE sql AS 'SELECT';""")


def state(node):
    return [node.rows(query) for query in STATE]


def sync_and_compare(nodes, prune=False):
    before = state(nodes.coordinator)
    changes = nodes.sync(prune)
    for node in nodes.all:
        assert state(node) == before
    assert nodes.sync() == []
    return sorted({(row.topic, row.consumer_group or "", row.change) for row in changes})


def settings_in_hint(db, call):
    with raises("22023") as caught:
        db.execute(call)
    return set(re.findall(r"\w+", caught.error.diag.message_hint)) - {"The", "settings", "are", "and", "queues"}


def test_every_setting_reaches_the_workers_and_is_reset_there(nodes, db):
    db.execute("SELECT mq_create_topic(%s, 3), mq_subscribe(%s, %s)", [ODD] * 3)
    db.execute("SELECT mq_subscribe(%s, 'all', broadcast => true)", [ODD])
    assert settings_in_hint(db, "SELECT mq_alter_group('events', 'readers', '?', '')") == set(GROUP_SETTINGS)
    assert settings_in_hint(db, "SELECT mq_alter_topic('events', '?', '')") >= set(TOPIC_SETTINGS)
    for reset in (False, True):
        for setting, value in TOPIC_SETTINGS.items():
            db.execute("SELECT mq_alter_topic(%s, %s, %s::text)", [ODD, setting, None if reset else value])
        for setting, value in GROUP_SETTINGS.items():
            db.execute("SELECT mq_alter_group(%s, %s, %s, %s::text)", [ODD, ODD, setting, None if reset else value])
        changes = sync_and_compare(nodes)
        assert (ODD, "", "set retention to " + ("its default" if reset else "7 years")) in changes
        assert ((ODD, "all", "created") in changes) != reset


def test_one_order_can_replace_the_other(nodes, db):
    db.execute("SELECT mq_create_topic('t'), mq_subscribe('t', 'g')")
    for off, on in [("ordered", "ordered_by_key"), ("ordered_by_key", "ordered")] * 2:
        db.execute("SELECT mq_alter_group('t', 'g', %s, false), mq_alter_group('t', 'g', %s, true)", [off, on])
        sync_and_compare(nodes)


def test_check_constraints(nodes, db):
    db.execute("SELECT mq_create_topic('t')")
    for change in ["ADD CONSTRAINT keyed CHECK (key IS NOT NULL), ADD CHECK (tag <> 'o''dd') NOT VALID",
                   "DROP CONSTRAINT keyed, ADD CONSTRAINT keyed CHECK (key <> '')",
                   "DROP CONSTRAINT keyed, DROP CONSTRAINT t_tag_check"]:
        db.execute(f"ALTER FOREIGN TABLE mq.t {change}")
        assert ("t", "", "set checks") in sync_and_compare(nodes)


def test_a_check_holds_on_every_node_whatever_the_session_that_synced_it(nodes, db):
    db.execute(r"""SELECT mq_create_topic('t');
                   ALTER FOREIGN TABLE mq.t ADD CHECK (key::timestamptz > '2020-01-02 UTC' AND tag <> '\')""")
    db.execute("SET timezone = 'Asia/Kolkata'; SET DateStyle = 'SQL, DMY'")
    db.execute("SELECT mq_cluster_sync()")
    assert sync_and_compare(nodes) == []
    for node in nodes.all:
        node.execute("SELECT mq_send('t', 'x', key => '2020-01-03'::text)")
        with raises("23514"):
            node.execute("SELECT mq_send('t', 'x', key => '2020-01-01'::text)")


def test_owners_grants_and_revocations(nodes, db):
    db.execute("SELECT mq_create_topic('t')")
    for statement in [
        'GRANT INSERT ON mq.t TO shop; GRANT SELECT (key, tag) ON mq.t TO "Audit Team"; GRANT SELECT ON mq.t TO PUBLIC',
        "GRANT SELECT, UPDATE ON mq.t TO billing WITH GRANT OPTION",
        "SET ROLE billing; GRANT UPDATE ON mq.t TO shop; RESET ROLE",
        'REVOKE SELECT (tag) ON mq.t FROM "Audit Team"; REVOKE ALL ON mq.t FROM PUBLIC',
        "REVOKE GRANT OPTION FOR UPDATE ON mq.t FROM billing CASCADE",
        'ALTER FOREIGN TABLE mq.t OWNER TO "Audit Team"',
        'REVOKE DELETE ON mq.t FROM "Audit Team"; REVOKE INSERT ON mq.t FROM shop',
    ]:
        db.execute(statement)
        assert sync_and_compare(nodes)
    nodes.workers[0].execute("GRANT DELETE ON mq.t TO shop")
    assert sync_and_compare(nodes) == [("t", "", "set grants")]


def test_it_does_not_vouch_for_a_handler_that_has_changed_hands(nodes, db):
    db.execute("CREATE FUNCTION lent(mq_message) RETURNS void LANGUAGE sql AS 'SELECT'")
    db.execute("SELECT mq_create_topic('t'), mq_subscribe('t', 'g'), mq_alter_group('t', 'g', 'handler', 'lent')")
    db.execute("ALTER FUNCTION lent OWNER TO shop")
    is_broken = "SELECT state = 'broken' FROM mq_handlers"
    sync_and_compare(nodes)
    assert [node.value(is_broken) for node in nodes.all] == [True] * 3
    db.execute("SELECT mq_alter_group('t', 'g', 'handler', 'lent')")
    sync_and_compare(nodes)
    assert [node.value(is_broken) for node in nodes.all] == [False] * 3


def test_the_grants_on_the_schema(nodes, db):
    for statement, allowed in [("GRANT {} TO shop", True), ("REVOKE {} FROM shop", False)]:
        db.execute(statement.format("CREATE ON SCHEMA mq"))
        nodes.sync()
        assert {node.value("SELECT has_schema_privilege('shop', 'mq', 'CREATE')") for node in nodes.all} == {allowed}


def test_it_moves_no_group_and_a_new_one_starts_where_it_says(nodes, db):
    worker = nodes.workers[0]
    db.execute("SELECT mq_create_topic('t'), mq_subscribe('t', 'old')")
    nodes.sync()
    worker.execute("SELECT mq_send('t', 'x') FROM generate_series(1, 3)")
    worker.execute("SELECT FROM mq_pull('t', 'old', 1)")
    db.execute("SELECT mq_subscribe('t', 'old', max_attempts => 2), mq_subscribe('t', 'early'), "
               "mq_subscribe('t', 'late', start => 'latest')")
    sync_and_compare(nodes)
    assert dict(worker.rows("SELECT consumer_group, lag FROM mq_groups WHERE topic = 't'")) == {
        "old": 2, "early": 3, "late": 0}


def test_what_the_coordinator_lacks_is_kept_and_reported(nodes, db):
    db.execute("SELECT mq_create_topic('t'), mq_create_topic('u'), mq_subscribe('u', 'g')")
    nodes.sync()
    db.execute("SELECT mq_drop_topic('t'), mq_unsubscribe('u', 'g')")
    assert db.rows("SELECT DISTINCT topic, consumer_group, change FROM mq_cluster_sync() ORDER BY 1") == [
        ("t", None, "kept: not on the coordinator"), ("u", "g", "kept: not on the coordinator")]
    assert db.notices == ["WARNING: workers keep 4 topics or groups that the coordinator lacks"]
    assert sync_and_compare(nodes, prune=True) == [("t", "", "dropped"), ("u", "g", "dropped")]


@pytest.mark.parametrize("script", [
    "SELECT mq_send('t', 'x')",
    "SELECT mq_send('t', 'x', delay => '1 h')",
    """SELECT mq_send('t', 'x'); SELECT mq_nack('t', 'g', id, dead => true) FROM mq_pull('t', 'g');
       SELECT mq_alter_topic('t', 'retention', '1 ms'); SELECT pg_sleep(0.01); SELECT mq_expire()""",
])
def test_pruning_spares_a_renamed_topic_where_it_has_messages(nodes, db, script):
    full, empty = nodes.workers
    db.execute("SELECT mq_create_topic('t'), mq_subscribe('t', 'g')")
    nodes.sync()
    full.psql(script)
    db.execute("ALTER FOREIGN TABLE mq.t RENAME TO u")
    assert {(row.node, row.change) for row in nodes.sync(prune=True) if row.topic == "t"} == {
        (f"127.0.0.1:{full.port}", "kept: it has messages"), (f"127.0.0.1:{empty.port}", "dropped")}
    assert full.column("SELECT body FROM mq.t UNION ALL SELECT body FROM mq_pending('t')") == ["x"]


def test_pruning_waits_for_a_prepared_send(nodes, db):
    worker = nodes.workers[0]
    worker.execute("SELECT mq_create_topic('t')")
    worker.execute("BEGIN; SELECT mq_send('t', 'x'); PREPARE TRANSACTION 'late'")
    db.pgconn.send_query(b"SELECT change FROM mq_cluster_sync(true)")
    wait_until(lambda: worker.column("SELECT 1 FROM pg_locks WHERE NOT granted"), "the sync to wait")
    worker.execute("COMMIT PREPARED 'late'")
    assert db.pgconn.get_result().get_value(0, 0) == b"kept: it has messages"
    assert worker.column("SELECT body FROM mq.t") == ["x"]


def test_pruning_spares_a_group_with_a_backlog(nodes, db):
    worker = nodes.workers[0]
    db.execute("SELECT mq_create_topic('t')")
    nodes.sync()
    worker.psql("SELECT mq_subscribe('t', 'g'); SELECT mq_send('t', 'x')")
    for step in ["SELECT", "SELECT FROM mq_pull('t', 'g', lease => '1 h')"]:
        worker.execute(step)
        assert [row.change for row in nodes.sync(prune=True)] == ["kept: it has messages"]
    worker.execute("SELECT mq_ack('t', 'g', id) FROM mq.t")
    assert sync_and_compare(nodes, prune=True) == [("t", "g", "dropped")]


@pytest.mark.parametrize("there, message", [
    ("SELECT mq_create_topic('t', 2)", 'topic "t" has queues = 2, but 4 on the coordinator'),
    ("SELECT mq_create_topic('t', 4), mq_subscribe('t', 'g', broadcast => true), mq_pull('t', 'g', consumer => 'c')",
     'group "g" of topic "t" has broadcast = true, but false'),
])
def test_a_difference_that_cannot_change_fails_everywhere_until_it_is_empty(nodes, db, there, message):
    odd, other = nodes.workers
    odd.execute(there)
    odd.execute("SELECT mq_send('t', 'x')")
    db.execute("SELECT mq_create_topic('t', 4), mq_subscribe('t', 'g')")
    before = state(odd), state(other)
    for prune in (False, True):
        with raises("55000", f"on node 127.0.0.1:{odd.port}: {message}"):
            nodes.sync(prune)
    assert (state(odd), state(other)) == before
    assert odd.column("SELECT body FROM mq.t") == ["x"]
    odd.execute("TRUNCATE mq.t")
    sync_and_compare(nodes, prune=True)


def test_who_may_call_it_and_when(nodes, db):
    with raises("42501", "superuser"):
        nodes.coordinator.connect(user="shop").execute("SELECT mq_cluster_sync()")
    with raises("55000", "on the coordinator"):
        nodes.workers[0].execute("SELECT mq_cluster_sync()")
    with raises("22004"):
        db.execute("SELECT mq_cluster_sync(NULL)")
    with raises("25006"):
        db.execute("SET TRANSACTION READ ONLY; SELECT mq_cluster_sync()")
    with raises("25001", "Commit first"):
        db.execute("SELECT mq_create_topic('t'); SELECT mq_cluster_sync()")
    with raises("25001", "READ COMMITTED"):
        db.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; SELECT mq_cluster_sync()")
    assert db.column("SELECT DISTINCT topic FROM mq_cluster_topics") == ["events"]
