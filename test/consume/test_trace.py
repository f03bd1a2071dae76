"""mq_trace: what has become of a message in each group."""

import pytest

from consuming import BRIEF, LONG, Group
from harness import raises, wait_until
from sending_once import Sender
from test_looking_on import catch_up, counts_during, repeat
from test_pending_retention import expire, roll
from test_rescheduled import OLD_SNAPSHOT, wait_for_verdict


def trace(db, key):
    return Sender(db).trace(key)


def states(db, key):
    return sorted((row.queue_offset, row.consumer_group, row.state) for row in trace(db, key))


def test_it_follows_a_message_through_every_state(group):
    db = group.db
    message, = group.send("job", key="k", delay=LONG)
    due = group.delayed()[0].due_at
    assert trace(db, "k") == [(message, 0, None, None, None, "delayed", None, None, due, None)]
    Sender(db).reschedule(message)
    assert trace(db, "k") == [(message, 0, 0, "g", None, "unread", None, None, None, None)]

    def step(action):
        before = group.now()
        action()
        row, = trace(db, "k")
        assert before <= row.changed_at <= group.now()
        assert (row.due_at, row.reason) == (group.pending()[0].due_at, group.pending()[0].reason)
        return row.state, row.consumer, row.attempt, row.reason
    assert step(lambda: group.pull(1, LONG, "anna")) == ("leased", "anna", 1, None)
    assert step(lambda: group.nack(message, delay="0", reason="busy")) == ("retrying", "anna", 2, "busy")
    assert step(lambda: group.pull(1, LONG, "ben"))[:3] == ("leased", "ben", 2)
    assert step(lambda: group.nack(message, dead=True, reason="bad")) == ("dead", "ben", 2, "bad")
    assert group.discard(message)
    assert trace(db, "k") == [(message, 0, 0, "g", None, "passed", None, None, None, None)]


def test_a_lease_that_has_run_out_shows_who_let_it(group):
    group.send("job", key="k")
    group.pull(1, BRIEF, "anna")
    row = wait_until(lambda: [row for row in trace(group.db, "k") if row.state == "retrying"])[0]
    assert (row.consumer, row.attempt, row.reason, row.changed_at) == ("anna", 2, "lease expired", row.due_at)


@pytest.mark.parametrize("delay", [None, LONG])
def test_it_finds_a_key_an_extra_key_and_an_id(group, delay):
    message, = group.send("wanted", key=42, extra_keys=["42", "extra"], delay=delay)
    group.send("other", key=43, delay=delay)
    for key in [42, "42", "extra", message, str(message)]:
        assert [row.id for row in trace(group.db, key)] == [message]
    assert trace(group.db, "none") == []


def test_each_message_has_a_row_for_each_group(subscribe):
    ahead, behind, everyone = subscribe("ahead"), subscribe("behind"), subscribe("everyone", broadcast=True)
    db = ahead.db
    ahead.send("1", "2", key="k")
    assert {row.state for row in trace(db, "k")} == {"unread"}
    ahead.pull(1), ahead.pull(1, LONG), behind.pull(1), everyone.pull(2, consumer="x"), everyone.pull(1, consumer="y")
    assert states(db, "k") == [(0, "ahead", "passed"), (0, "behind", "passed"), (0, "everyone", "passed"),
                               (1, "ahead", "leased"), (1, "behind", "unread"), (1, "everyone", "unread")]


def test_it_shows_own_changes_and_not_those_of_others(group, peer):
    delayed, = group.send("later", key="d", delay=LONG)
    group.send("job", key="k")
    with group.db.transaction(force_rollback=True):
        group.pull(1, LONG, "anna")
        assert Sender(group.db).cancel(delayed)
        assert [(row.state, row.consumer) for row in trace(group.db, "k") + trace(group.db, "d")] == [
            ("leased", "anna")]
        assert [row.state for row in trace(peer.db, "k") + trace(peer.db, "d")] == ["unread", "delayed"]
    group.db.execute("DELETE FROM mq.t")
    assert trace(group.db, "k") == []


def test_a_cursor_keeps_the_messages_that_its_transaction_erases_later(group):
    group.send("queued", key="k")
    group.send("delayed", key="k", delay=LONG)
    with group.db.transaction():
        group.db.execute("DECLARE earlier CURSOR FOR SELECT state FROM mq_trace('t', 'k') ORDER BY 1")
        assert group.db.value("SELECT mq_erase('t', 'k')") == 2
        assert group.db.column("FETCH ALL FROM earlier") == ["delayed", "deleted"]
        assert trace(group.db, "k") == []


def test_a_prepared_send_is_not_shown(group, dbname):
    group.db.execute(f"BEGIN; SELECT mq_send('t', 'x', key => 'k', delay => '1 h'); PREPARE TRANSACTION '{dbname}'")
    assert trace(group.db, "k") == []
    group.db.execute(f"COMMIT PREPARED '{dbname}'")
    assert states(group.db, "k") == [(None, None, "delayed")]


def test_it_needs_select_and_checks_its_arguments(group, dbname):
    db = group.db
    for call, sqlstate in [("'t', NULL::text", "22004"), ("'none', 1", "42704"), ("'t', 1.5", "22023"),
                           ("'t', repeat('x', 1025)", "54000")]:
        with raises(sqlstate):
            db.execute(f"SELECT * FROM mq_trace({call})")
    group.send("job", key="k")
    db.execute(f"CREATE ROLE {dbname}_app; SET ROLE {dbname}_app")
    with raises("42501"):
        trace(db, "k")
    db.execute(f"RESET ROLE; GRANT SELECT ON mq.t TO {dbname}_app; SET ROLE {dbname}_app")
    assert states(db, "k") == [(0, "g", "unread")]


def test_a_dead_letter_is_found_after_its_message_has_expired_and_on_a_standby(make_cluster):
    cluster = make_cluster({"mqstore.retention": "1s"})
    groups = [Group(cluster.connect(), name).create(keep_unread=False) for name in ["a", "b", "c"]]
    message, _ = groups[0].send("1", "2", key="k", extra_keys=["extra"])
    for group in groups[:2]:
        group.pull(1, LONG, group.name * 2)
        group.nack(message, dead=True, reason="bad")
    expire(cluster, roll(cluster))
    cluster.execute("ALTER SYSTEM SET mqstore.retention = '1h'")
    cluster.restart("kill")
    group = groups[0].on(cluster.connect())
    group.lease("3", key="k")
    group.send("4", key="k", delay=LONG)

    found = trace(group.db, "k")
    assert [(row.queue_offset, row.consumer_group, row.state, row.consumer) for row in found] == [
        (None, None, "delayed", None), (2, "a", "leased", None), (2, "b", "unread", None), (2, "c", "unread", None),
        (0, "a", "dead", "aa"), (0, "b", "dead", "bb"), (0, "c", "passed", None)]
    assert trace(group.db, "extra") == trace(group.db, message) == found[4:]
    standby = cluster.standby()
    wait_until(lambda: trace(standby.connect(), "k") == found, "the standby to show the same")


def test_one_session_keeps_finding_dead_letters_as_they_leave_their_queue(make_cluster):
    cluster = make_cluster()
    group = Group(cluster.connect(), "g").create(keep_unread=False)
    db = group.db

    def states(key):
        return [row.state for row in trace(db, key)]

    def expire_all():
        db.execute("SELECT mq_alter_topic('t', 'retention', '1 ms')")
        wait_until(lambda: db.execute("SELECT mq_expire()") and not db.rows("SELECT FROM mq.t"), "expiry")
        db.execute("SELECT mq_alter_topic('t', 'retention', '1 h')")

    [first] = group.bury("1", key="first", extra_keys=["extra"])
    assert states("first") == states("first") == ["dead"]
    expire_all()
    assert states("none") == []
    assert states("first") == states("extra") == states(first) == ["dead"]

    # Compaction takes a dead letter, and then a lease that dies only afterwards.
    def compact(*left):
        wait_until(lambda: db.execute("SELECT mq_expire()") and db.column("SELECT body FROM mq.t") == list(left),
                   "compaction")

    db.execute("SELECT mq_alter_topic('t', 'compact_after', '1 ms')")
    group.send("stays")
    group.pull(1)
    group.bury("2", key="second")
    [third] = group.lease("3", key="third")
    assert states("none") == []
    group.send("4", key="second")
    group.send("5", key="third")
    compact("stays", "4", "5")
    assert states("second") == states("second") == ["unread", "dead"]
    assert states("third") == ["unread", "leased"]
    group.nack(third, dead=True)
    assert states("third") == ["unread", "dead"]

    assert db.value("SELECT mq_erase('t', 'extra')") == 1
    assert states("first") == []


@pytest.mark.parametrize("decided", [False, True])
def test_an_old_snapshot_has_what_was_deleted_since(fault_cluster, decided):
    group = Group(fault_cluster.connect()).create()
    group.send("handled", key="k")
    assert group.take(1) == ["handled"]
    group.bury("dead", key="k")
    group.lease("leased", key="k")
    group.send("unread", "stays", key="k")
    standby = fault_cluster.standby()
    catch_up(standby, fault_cluster)
    readers = fault_cluster.connect(), standby.connect()
    for reader in readers:
        reader.execute(OLD_SNAPSHOT)
    fault_cluster.arm("decide", "skip")
    with group.db.transaction():
        group.db.execute("DELETE FROM mq.t WHERE body <> 'stays'")
        group.send("too new", key="k")
        assert [state for *_, state in states(readers[0], "k")] == ["passed", "dead", "leased", "unread", "unread"]
    if decided:
        fault_cluster.disarm("decide")
        wait_for_verdict(fault_cluster)
    standby.wait_for_replay(fault_cluster)
    for reader in readers:
        assert [state for *_, state in states(reader, "k")] == ["deleted"] * 4 + ["unread"]
        reader.execute("COMMIT")
        assert states(reader, "k") == [(4, "g", "unread"), (5, "g", "unread")]
    fault_cluster.disarm("decide")


def test_an_old_snapshot_is_too_old_for_what_was_erased_since(make_cluster):
    cluster = make_cluster()
    group, reader = Group(cluster.connect()).create(), cluster.connect()
    group.send("m", key="k")
    reader.execute(OLD_SNAPSHOT)
    assert group.db.value("SELECT mq_erase('t', 'k')") == 1
    cluster.execute("SELECT mq_expire()")
    with raises("40001", "too old"):
        trace(reader, "k")


def test_it_never_loses_sight_of_a_message_that_is_replaced_all_the_time(make_cluster):
    cluster = make_cluster(tiny=False)
    group, db = Group(cluster.connect()).create(), cluster.connect()
    group.send("m", key="k")
    rounds = repeat(group.db, 3000,
                    "DELETE FROM mq.t WHERE key = 'k'; PERFORM mq_send('t', 'new', key => 'k'); COMMIT;")
    query = "SELECT count(*) FROM mq_trace('t', 'k') WHERE state IN ('unread', 'deleted')"
    assert counts_during(rounds, db, query) == {(query, 1)}
