"""mq_pending and mq_trace show the delayed messages of their snapshot, whoever takes them back and when."""

import time

import pytest
from consuming import LONG, PATIENCE, SOON, Group, blocked, in_background
from harness import raises, wait_until
from test_looking_on import catch_up, counts_during, repeat
from test_pending_retention import expire, roll

BY_TIME = "ORDER BY due_at LIMIT 100"
LOOKS = ["mq_pending('t')", f"mq_pending('t') {BY_TIME}", "mq_trace('t', 'k')"]
MOVE = "SELECT mq_reschedule('t', %s, deliver_at => %s)"
COUNT = "SELECT delayed FROM mq_topics"
OLD_SNAPSHOT = "BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1"
TRIMMED_S = 2.5    # No view shows that the delayed queue has forgotten its tombstones, as it does each second.


def wait_for_verdict(cluster):
    """Not by mq_expire(), which would erase the records too."""
    wait_until(lambda: cluster.value("SELECT memory_removals FROM mq_status") == 0, "the verdict")


def looks(db):
    first, *others = [sorted(db.rows(f"SELECT id, state, due_at FROM {look}")) for look in LOOKS]
    assert others == [first] * len(others)
    return {row.id: row.due_at if row.state == "delayed" else row.state for row in first}


@pytest.mark.parametrize("decided", [False, True])
def test_an_old_snapshot_has_the_delayed_messages_as_they_were(fault_cluster, decided):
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
        wait_for_verdict(fault_cluster)
    standby.wait_for_replay(fault_cluster)
    for reader in readers:
        assert looks(reader) == {before: due + LONG, **dict.fromkeys((stays, moved, twice, cancelled), due)}
    fault_cluster.disarm("decide")


def test_an_old_snapshot_outlasts_the_tombstones_and_the_delivery(group, peer):
    due = group.now() + LONG
    (id,) = group.send("m", key="k", deliver_at=due)
    group.db.execute(OLD_SNAPSHOT)
    assert peer.db.value(MOVE, [id, None]) and peer.take(1, LONG) == ["m"]
    time.sleep(TRIMMED_S)
    assert looks(group.db) == {id: due}


@pytest.mark.parametrize("look", LOOKS)
@pytest.mark.parametrize("cause", ["no longer stored", "keep track of"])
def test_a_snapshot_that_cannot_recall_is_too_old(make_cluster, look, cause):
    cluster = make_cluster({"mqstore.shared_memory": "8MB"}, tiny=False)
    group, reader = Group(cluster.connect()).create(), cluster.connect()
    (id,) = group.send("m", key="k", delay=LONG)
    reader.execute(OLD_SNAPSHOT)
    assert group.db.value("SELECT mq_cancel('t', %s)", [id])
    if cause == "no longer stored":
        cluster.execute("SELECT mq_expire()")
    else:
        cluster.execute("SELECT mq_create_topic('busy'), mq_send('busy', 'x', key => 'k', delay => '1 h') "
                        "FROM generate_series(1, 14000)")
        cluster.execute("SELECT mq_erase('busy', 'k')")
        wait_for_verdict(cluster)
    assert reader.rows("SELECT FROM mq.t") == []
    with raises("40001", cause):
        reader.execute(f"SELECT FROM {look}")
    assert looks(group.db) == {}


def test_a_cursor_does_not_miss_the_record_of_a_message_that_it_has_listed(make_cluster):
    cluster = make_cluster()
    group = Group(cluster.connect()).create()
    first, _ = group.send("a", "b", delay=LONG)
    group.db.execute("BEGIN; DECLARE rest CURSOR FOR SELECT body FROM mq_pending('t'); MOVE 1 IN rest")
    assert cluster.value("SELECT mq_cancel('t', %s)", [first])
    cluster.execute("SELECT mq_expire()")
    assert group.db.column("FETCH ALL FROM rest") == ["b"]


@pytest.mark.parametrize("is_relocated", [False, True])
def test_a_cursor_lists_a_message_once_though_it_fires_and_is_leased(make_cluster, is_relocated):
    cluster = make_cluster({"mqstore.retention": "1s"}, faults=True)
    group, reader = Group(cluster.connect()).create(), cluster.connect()
    with cluster.paused("fire_before"):
        group.send("a", delay=SOON)
        cluster.wait_reached("fire_before")
        reader.execute("BEGIN; DECLARE rest CURSOR FOR SELECT state FROM mq_pending('t')")
        assert reader.column("FETCH 1 FROM rest") == ["delayed"]
    wait_until(lambda: group.take(1, LONG), "the message to fire")
    if is_relocated:
        expire(cluster, roll(cluster))
    assert group.db.column("SELECT state FROM mq_pending('t')") == ["leased"]
    assert reader.column("FETCH ALL FROM rest") == []


def test_a_commit_that_is_under_way_counts_a_rescheduled_message_once(fault_cluster):
    group, reader = Group(fault_cluster.connect()).create(), fault_cluster.connect()
    (id,) = group.send("m", delay=LONG)
    with fault_cluster.paused("commit_before"):
        move = in_background(group.db.value, MOVE, [id, group.now() + 2 * LONG])
        fault_cluster.wait_reached("commit_before")
        assert len(reader.rows("SELECT FROM mq_pending('t')")) == reader.value(COUNT) == 1
    assert move.result(PATIENCE)


def test_a_commit_that_ends_during_the_count_leaves_a_rescheduled_message_once(fault_cluster):
    group, reader = Group(fault_cluster.connect()).create(), fault_cluster.connect()
    (id,) = group.send("m", delay=LONG)
    fault_cluster.arm("decide", "skip")
    with fault_cluster.paused("count_delayed"):
        with fault_cluster.paused("commit_before"):
            move = in_background(group.db.value, MOVE, [id, group.now() + 2 * LONG])
            fault_cluster.wait_reached("commit_before")
            count = in_background(reader.value, COUNT)
            fault_cluster.wait_reached("count_delayed")
        assert move.result(PATIENCE)
    assert count.result(PATIENCE) == 1
    fault_cluster.disarm("decide")


def test_a_move_that_begins_and_is_decided_during_the_count_leaves_its_message_once(fault_cluster):
    group = Group(fault_cluster.connect()).create()
    (id,) = group.send("m", delay=LONG)
    fault_cluster.arm("decide", "skip")
    with fault_cluster.paused("count_delayed"):
        with fault_cluster.paused("count_delayed_before"):
            count = in_background(fault_cluster.connect().value, COUNT)
            fault_cluster.wait_reached("count_delayed_before")
            assert group.db.value(MOVE, [id, group.now() + 2 * LONG])
            fault_cluster.execute("SELECT mq_flush()")
        fault_cluster.wait_reached("count_delayed")
        fault_cluster.disarm("decide")
        wait_for_verdict(fault_cluster)
    assert count.result(PATIENCE) == 1


def test_a_standby_counts_a_message_once_that_it_has_only_the_new_record_of(fault_cluster):
    group = Group(fault_cluster.connect()).create()
    (id,) = group.send("m", delay=LONG)
    standby = fault_cluster.standby()
    catch_up(standby, fault_cluster)
    with fault_cluster.paused("append_after"):
        move = in_background(group.db.value, MOVE, [id, group.now() + 2 * LONG])
        fault_cluster.wait_reached("append_after")
        standby.wait_for_replay(fault_cluster)
        assert fault_cluster.value(COUNT) == standby.value(COUNT) == 1
    assert move.result(PATIENCE)


@pytest.mark.parametrize("delay", [None, 2 * LONG])
def test_a_transaction_counts_a_message_that_it_has_rescheduled(group, delay):
    id, _ = group.send("a", "b", delay=LONG)
    with group.db.transaction():
        for _ in range(2 if delay else 1):
            assert group.db.value("SELECT mq_reschedule('t', %s, %s::interval)", [id, delay])
            assert group.db.value(COUNT) == 2
        assert group.db.value("SELECT mq_erase('t', %s)", [id]) == group.db.value(COUNT) == 1


def test_the_count_works_in_a_parallel_plan(group):
    group.send("m", delay=LONG)
    group.db.execute(f"""CREATE FUNCTION delayed() RETURNS bigint LANGUAGE plpgsql STABLE PARALLEL RESTRICTED
                         AS 'BEGIN RETURN ({COUNT}); END';
                         SELECT set_config(name, 'on', false) FROM pg_settings
                         WHERE name IN ('force_parallel_mode', 'debug_parallel_query')""")
    assert group.db.value("SELECT delayed()") == 1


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
        with group.undone("savepoint"):
            assert group.db.value(MOVE, [id, None])
            assert group.db.rows("SELECT state, queue_offset FROM mq_trace('t', 'k')") == [("unread", None)]
        assert group.db.value("SELECT mq_cancel('t', %s)", [id]) and looks(group.db) == {}


def test_a_cursor_lists_each_message_once_though_all_are_rescheduled(group, peer):
    group.send(*"abcd", delay=LONG)
    with group.db.transaction():
        group.db.execute("DECLARE rest CURSOR FOR SELECT body FROM mq_pending('t')")
        assert group.db.column("FETCH 2 FROM rest") == ["a", "b"]
        peer.db.execute("SELECT mq_reschedule('t', id, %s) FROM mq_pending('t')", [2 * LONG])
        assert group.db.column("FETCH ALL FROM rest") == ["c", "d"]


@pytest.mark.parametrize("state, right", [("delayed", ["1", "5"]), ("retrying", ["5", "1"])])
def test_the_first_by_time_include_one_that_is_brought_forward_meanwhile(group, peer, connect, state, right):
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
    assert look.result(PATIENCE) == right


def test_erasing_finds_a_message_whose_rescheduling_ends_between_its_two_records(fault_cluster):
    group = Group(fault_cluster.connect()).create()
    (id,) = group.send("m", key="k", delay=LONG)
    with fault_cluster.paused("locator_lost"):
        with fault_cluster.paused("commit_before"):
            move = in_background(group.db.value, MOVE, [id, group.now() + 2 * LONG])
            fault_cluster.wait_reached("commit_before")
            search = in_background(fault_cluster.connect().value, "SELECT mq_erase('t', 'k')")
            fault_cluster.wait_reached("locator_lost")
        assert move.result(PATIENCE)
        wait_for_verdict(fault_cluster)
    assert search.result(PATIENCE) == 1


@pytest.mark.parametrize("messages", [1, 20])
@pytest.mark.parametrize("change", ["mq_reschedule('t', id, '1 h'::interval * (1 + random()))",
                                    "mq_cancel('t', id), mq_send('t', 'new', key => 'k', delay => '1 h')"])
def test_no_look_loses_sight_of_messages_that_are_replaced_all_the_time(make_cluster, messages, change):
    cluster = make_cluster(tiny=False)
    group, db = Group(cluster.connect()).create(), cluster.connect()
    group.send(*"m" * messages, key="k", delay=LONG)
    rounds = repeat(group.db, 3000 // messages, f"PERFORM {change} FROM mq_pending('t'); COMMIT;")
    queries = [f"SELECT count(*) FROM (SELECT * FROM {look}) look" for look in LOOKS]
    assert counts_during(rounds, db, *queries) == {(query, messages) for query in queries}


@pytest.mark.parametrize("messages", [1, 20])
def test_the_count_is_steady_while_messages_are_rescheduled_all_the_time(make_cluster, messages):
    cluster = make_cluster(tiny=False)
    group, db = Group(cluster.connect()).create(), cluster.connect()
    group.send(*"m" * messages, delay=LONG)
    rounds = repeat(group.db, 3000 // messages, "PERFORM mq_reschedule('t', id, '1 h') FROM mq_pending('t'); COMMIT;")
    assert {count for _, count in counts_during(rounds, db, COUNT)} == {messages}


def restore_again(cluster):
    cluster.run("psql", "-v", "ON_ERROR_STOP=1",
                input=cluster.run("pg_dump", "--data-only", "--exclude-table-data=mq_group_settings").stdout)


def test_a_dump_has_both_copies_of_a_relocated_message_that_was_restored_again(make_cluster):
    cluster = make_cluster({"mqstore.retention": "1s"})
    group = Group(cluster.connect()).create()
    group.send("m", delay=LONG)
    restore_again(cluster)
    expire(cluster, roll(cluster))
    restore_again(cluster)
    assert len(group.delayed()) == 4


def test_a_message_that_was_restored_again_is_there_twice_wherever_the_two_are(make_cluster):
    cluster = make_cluster({"mqstore.retention": "1s"})
    group, reader = Group(cluster.connect()).create(), cluster.connect()
    group.send("m", key="k", delay=LONG)
    restore_again(cluster)
    reader.execute(f"{OLD_SNAPSHOT}; DECLARE rest CURSOR FOR SELECT body FROM mq_pending('t'); MOVE 1 IN rest")
    expire(cluster, roll(cluster))
    assert reader.column("FETCH ALL FROM rest") == ["m"]
    assert [len(reader.rows(f"SELECT FROM {look}")) for look in LOOKS] == [2, 2, 2]
    assert group.db.value("SELECT mq_erase('t', 'k')") == 2
    wait_for_verdict(cluster)
    assert [len(reader.rows(f"SELECT FROM {look}")) for look in LOOKS] == [2, 2, 2]


@pytest.mark.parametrize("is_own", [False, True])
@pytest.mark.parametrize("is_empty", [False, True])
def test_a_truncation_counts_for_an_old_snapshot(make_cluster, is_own, is_empty):
    cluster = make_cluster()
    group, reader = Group(cluster.connect()).create(), cluster.connect()
    first, *_ = group.send(*"a" if is_empty else "ab", key="k", delay=LONG)
    reader.execute(OLD_SNAPSHOT)
    assert group.db.value("SELECT mq_cancel('t', %s)", [first])
    wait_for_verdict(cluster)
    if is_empty:
        time.sleep(TRIMMED_S)
    (reader if is_own else group.db).execute("TRUNCATE mq.t")
    assert looks(reader) == {}
    if not is_own:
        wait_for_verdict(cluster)
        assert looks(reader) == {}
