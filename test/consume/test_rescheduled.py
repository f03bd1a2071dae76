"""mq_pending and mq_trace show a message that the snapshot sees, whoever reschedules it and when."""

import pytest
from consuming import LONG, PATIENCE, Group, blocked, in_background
from harness import raises, wait_until
from test_looking_on import catch_up, counts_during, repeat
from test_pending_retention import expire, roll

BY_TIME = "ORDER BY due_at LIMIT 100"
LOOKS = ["mq_pending('t')", f"mq_pending('t') {BY_TIME}", "mq_trace('t', 'k')"]
MOVE = "SELECT mq_reschedule('t', %s, deliver_at => %s)"
OLD_SNAPSHOT = "BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1"


def looks(db):
    first, *others = [sorted(db.rows(f"SELECT id, state, due_at FROM {look}")) for look in LOOKS]
    assert others == [first] * len(others)
    return {row.id: row.due_at if row.state == "delayed" else row.state for row in first}


@pytest.mark.parametrize("decided", [False, True])
def test_an_old_snapshot_has_the_new_times_of_the_messages_that_it_sees(fault_cluster, decided):
    group = Group(fault_cluster.connect()).create()
    db, due = group.db, group.now() + LONG
    stays, moved, twice, cancelled, before = group.send(*"abcde", key="k", deliver_at=due)
    assert db.value(MOVE, [before, due + LONG])
    standby = fault_cluster.standby()
    catch_up(standby, fault_cluster)
    readers = fault_cluster.connect(), standby.connect()
    for reader in readers:
        reader.execute(OLD_SNAPSHOT)
    fault_cluster.arm("decide", "skip")
    _, too_new = group.send("f", "g", key="k", deliver_at=due)
    with db.transaction():
        assert db.value(MOVE, [*group.send("h", key="k", deliver_at=due), due + LONG])
    for id in (moved, twice, twice, cancelled, before, too_new, too_new):
        assert db.value(MOVE, [id, due + 2 * LONG])
    assert db.value("SELECT mq_cancel('t', %s)", [cancelled])
    if decided:
        fault_cluster.disarm("decide")
        wait_until(lambda: db.value("SELECT delayed FROM mq_topics") == 7, "the verdict")
    standby.wait_for_replay(fault_cluster)
    for reader in readers:
        assert looks(reader) == {stays: due, **dict.fromkeys((moved, twice, before), due + 2 * LONG)}
    fault_cluster.disarm("decide")


@pytest.mark.parametrize("look", LOOKS)
def test_a_snapshot_is_too_old_once_cleaning_hides_whether_it_saw_the_send(make_cluster, look):
    cluster = make_cluster({"mqstore.retention": "1s"})
    group, reader = Group(cluster.connect()).create(), cluster.connect()
    reader.execute(OLD_SNAPSHOT)
    assert group.db.value(MOVE, [*group.send("m", key="k", delay=LONG), group.now() + 2 * LONG])
    assert reader.rows(f"SELECT FROM {look}") == []
    expire(cluster, roll(cluster))
    with raises("40001"):
        reader.execute(f"SELECT FROM {look}")
    assert len(looks(group.db)) == 1


def test_an_old_snapshot_follows_a_message_that_is_brought_forward_and_leased(group, peer):
    (id,) = group.send("m", key="k", delay=LONG)
    group.db.execute(OLD_SNAPSHOT)
    assert peer.db.value(MOVE, [id, None])
    assert group.db.column("SELECT state FROM mq_trace('t', 'k')") == ["unread"]
    assert peer.take(1, LONG) == ["m"]
    assert looks(group.db) == {id: "leased"}


def test_a_transaction_sees_the_time_that_it_has_given(group, peer):
    due = group.now() + LONG
    (id,) = group.send("m", key="k", deliver_at=due)
    with group.db.transaction():
        assert group.db.column("SELECT mq_reschedule('t', id, deliver_at => due_at + %s) FROM mq_pending('t')",
                               [LONG]) == [True]
        with group.undone("savepoint"):
            assert group.db.value(MOVE, [id, due + 2 * LONG])
            assert looks(group.db) == {id: due + 2 * LONG}
        assert (looks(group.db), looks(peer.db)) == ({id: due + LONG}, {id: due})
        assert group.db.value("SELECT mq_cancel('t', %s)", [id]) and looks(group.db) == {}


def test_a_cursor_lists_each_message_once_though_all_are_rescheduled(group, peer):
    group.send(*"abcd", delay=LONG)
    with group.db.transaction():
        group.db.execute("DECLARE rest CURSOR FOR SELECT body FROM mq_pending('t')")
        assert group.db.column("FETCH 2 FROM rest") == ["a", "b"]
        peer.db.execute("SELECT mq_reschedule('t', id, %s) FROM mq_pending('t')", [2 * LONG])
        assert group.db.column("FETCH ALL FROM rest") == ["c", "d"]


@pytest.mark.parametrize("state", ["delayed", "retrying"])
def test_the_first_by_time_include_one_that_is_brought_forward_meanwhile(group, peer, connect, state):
    if state == "delayed":
        ids = [group.send(str(n), delay=n * LONG)[0] for n in range(1, 6)]
        change = "SELECT mq_reschedule('t', %s, %s)"
    else:
        ids = group.lease(*"12345")
        assert all(group.nack(id, delay=n * LONG) for n, id in enumerate(ids, 1))
        change = "SELECT mq_retry('t', 'g', %s, %s)"
    peer.db.execute("SELECT pg_advisory_lock(1)")
    group.first_two = lambda: group.db.column("""
        SELECT body FROM mq_pending('t')
        WHERE CASE WHEN body = '2' THEN pg_advisory_xact_lock(1) IS NULL ELSE body IN ('1', '5') END
        ORDER BY due_at LIMIT 2""")
    look = blocked(connect(), group, "first_two")
    assert peer.db.value(change, [ids[-1], LONG / 2])
    peer.db.execute("SELECT pg_advisory_unlock(1)")
    assert look.result(PATIENCE) == ["5", "1"]


@pytest.mark.parametrize("query", ["SELECT count(*) FROM mq_trace('t', 'k')", "SELECT mq_erase('t', 'k')"])
def test_a_search_finds_a_message_whose_rescheduling_ends_between_its_two_records(fault_cluster, query):
    group = Group(fault_cluster.connect()).create()
    (id,) = group.send("m", key="k", delay=LONG)
    with fault_cluster.paused("locator_lost"):
        with fault_cluster.paused("commit_before"):
            move = in_background(group.db.value, MOVE, [id, group.now() + 2 * LONG])
            fault_cluster.wait_reached("commit_before")
            search = in_background(fault_cluster.connect().value, query)
            fault_cluster.wait_reached("locator_lost")
        assert move.result(PATIENCE)
        wait_until(lambda: group.db.value("SELECT delayed FROM mq_topics") == 1, "the verdict")
    assert search.result(PATIENCE) == 1


@pytest.mark.parametrize("messages", [1, 20])
def test_no_look_loses_sight_of_messages_that_are_rescheduled_all_the_time(group, peer, db, messages):
    group.send(*"m" * messages, key="k", delay=LONG)
    rounds = repeat(peer.db, 4000 // messages,
                    "PERFORM mq_reschedule('t', id, '1 h'::interval * (1 + random())) FROM mq_pending('t'); COMMIT;")
    queries = [f"SELECT count(*) FROM (SELECT * FROM {look}) look" for look in LOOKS]
    assert counts_during(rounds, db, *queries) == {(query, messages) for query in queries}


def test_a_message_that_was_restored_again_is_listed_twice_wherever_the_two_are(make_cluster):
    cluster = make_cluster({"mqstore.retention": "1s"})
    group = Group(cluster.connect()).create()
    group.send("m", delay=LONG)
    cluster.run("psql", "-v", "ON_ERROR_STOP=1",
                input=cluster.run("pg_dump", "--data-only", "--exclude-table-data=mq_group_settings").stdout)
    assert len(group.delayed()) == 2
    expire(cluster, roll(cluster))
    assert len(group.delayed()) == 2
