"""What the views, mq_peek and mq_trace show of a message while others move it."""

from datetime import timedelta

import pytest
from consuming import LONG, PATIENCE, Group, blocked, in_background
from harness import wait_until
from removing import without_verdicts
from test_pending_retention import expire, roll

NOW = timedelta()
RELEASE_ALL = "PERFORM mq_release('t', 'g', id) FROM mq_pull('t', 'g', 1000, lease => '1 h'); COMMIT;"
PEEKED = "SELECT count(*) FROM mq_peek('t', 'g', 1000)"
TRACED = "SELECT count(*) FROM mq_trace('t', 'k') WHERE state <> 'passed'"
PENDING = "SELECT count(*) FROM mq_pending('t', 'g')"
RETRYING = "SELECT retrying FROM mq_groups"


def repeat(db, times, steps):
    return in_background(db.execute, f"DO $$ BEGIN FOR i IN 1 .. {times} LOOP {steps} END LOOP; END $$")


def counts_during(rounds, db, *queries):
    counts = set()
    while not counts or not rounds.done():
        counts.update((query, db.value(query)) for query in queries)
    rounds.result()
    return counts


@pytest.mark.parametrize("point", ["commit_after", "commit_half_published"])
def test_a_lease_whose_commit_has_not_returned_is_unread_and_cannot_be_ended(fault_cluster, point):
    group = Group(fault_cluster.connect()).create()
    observer, acker = group.on(fault_cluster.connect()), group.on(fault_cluster.connect())
    (message_id,) = group.send("m", key="k")
    with fault_cluster.paused(point), observer.undone():
        pull = in_background(group.take, 1, LONG)
        fault_cluster.wait_reached(point)
        wait_until(lambda: observer.offsets()[0].next_offset == 1, "the offset to be passed")
        assert (observer.summary().lag, observer.summary().leased) == (1, 0)
        assert observer.db.column("SELECT state FROM mq_trace('t', 'k')") == ["unread"]
        assert [message.id for message in observer.rows("mq_peek")] == [message_id]
        ack = blocked(observer.db, acker, "ack", message_id)
    assert (pull.result(PATIENCE), ack.result(PATIENCE)) == (["m"], True)
    assert (observer.summary().lag, observer.summary().leased, observer.rows("mq_peek")) == (0, 0, [])


def test_no_view_loses_sight_of_a_message_that_is_leased_and_sought_again(group, peer):
    group.send("m", key="k")
    rounds = in_background(peer.db.execute, """DO $$ BEGIN FOR i IN 1 .. 5000 LOOP
        PERFORM mq_pull('t', 'g', 1, lease => '1 h'); COMMIT;
        PERFORM mq_seek('t', 'g', 'earliest'); COMMIT; END LOOP; END $$""")
    while True:
        looks = group.db.rows("""SELECT DISTINCT (SELECT lag + leased FROM mq_groups WHERE n = n) AS unfinished,
                                        (SELECT state FROM mq_trace('t', 'k') WHERE n = n)
                                 FROM generate_series(1, 200) n""")
        assert all(look.unfinished > 0 and look.state in ("unread", "leased") for look in looks), looks
        if rounds.done():
            break
    rounds.result()


@pytest.mark.parametrize("messages", [1, 300])
def test_a_peek_has_each_message_once_as_it_goes_between_unread_and_due(group, peer, db, messages):
    group.send(*"m" * messages)
    rounds = repeat(peer.db, 3000 // messages + 200,
                    RELEASE_ALL * 2 + "PERFORM mq_seek('t', 'g', 'earliest'); COMMIT;")
    assert counts_during(rounds, db, PEEKED) == {(PEEKED, messages)}


def test_a_cursor_over_a_peek_shows_its_start(group, peer, db):
    for id in group.lease(*"abc"):
        group.nack(id, delay=NOW)
    group.send("d", "e")
    with db.transaction():
        db.execute("DECLARE next CURSOR FOR SELECT body, attempt FROM mq_peek('t', 'g')")
        assert db.rows("FETCH 1 FROM next") == [("a", 2)]
        peer.seek(start="earliest")
        assert peer.take(2) == ["a", "b"]
        for message in peer.pull(2, LONG):
            peer.nack(message.id, delay=NOW)
        assert db.rows("FETCH ALL FROM next") == [("b", 2), ("c", 2), ("d", 1), ("e", 1)]


def test_a_peek_with_more_gaps_than_it_copies_at_once(subscribe, db):
    group = subscribe()
    group.alter("ordered_by_key", True)
    db.execute("SELECT mq_send('t', n::text, key => CASE n % 2 WHEN 0 THEN 'held' END) FROM generate_series(0, 5999) n")
    assert len(group.pull(1, LONG)) == 1 and len(group.pull(6000)) == 3000
    assert db.column("SELECT body::int FROM mq_peek('t', 'g', 6000)") == list(range(2, 6000, 2))


def catch_up(standby, cluster):
    cluster.execute("SELECT mq_expire()")
    standby.wait_for_replay(cluster)


def begin_look(standby, query):
    """Returns once the query has ended, or waits for replay."""
    db = standby.connect()
    waits = f"SELECT wait_event_type = 'Extension' FROM pg_stat_activity WHERE pid = {db.info.backend_pid}"
    look = in_background(db.value, query)
    wait_until(lambda: look.done() or standby.value(waits), "the look to wait")
    return look


@pytest.fixture
def replicated(fault_cluster):
    """The group on the primary, and the standby."""
    return Group(fault_cluster.connect()).create(), fault_cluster.standby()


def test_a_standby_keeps_sight_of_messages_whose_records_are_replaced(replicated):
    group, standby = replicated
    replica = standby.connect()
    for id in group.lease(*"m" * 1000, key="k"):
        group.release(id)
    wait_until(lambda: replica.value(RETRYING) == 1000, "the standby's retries")
    queries = PEEKED, TRACED, PENDING, RETRYING
    assert counts_during(repeat(group.db, 600, RELEASE_ALL), replica, *queries) == {(query, 1000) for query in queries}


def test_a_standby_keeps_sight_of_messages_between_unread_and_due(replicated, fault_cluster):
    group, standby = replicated
    group.send(*"m" * 1000, key="k")
    standby.wait_for_replay(fault_cluster)
    rounds = repeat(group.db, 30, f"""{RELEASE_ALL} PERFORM pg_sleep(0.06);
                                      PERFORM mq_seek('t', 'g', 'earliest'); COMMIT; PERFORM pg_sleep(0.06);""")
    assert counts_during(rounds, standby.connect(), PEEKED, TRACED) == {(PEEKED, 1000), (TRACED, 1000)}


@pytest.mark.parametrize("query", [PEEKED, TRACED, PENDING, RETRYING])
def test_a_standby_shows_no_half_of_a_verdict(replicated, fault_cluster, query):
    group, standby = replicated
    group.send("m", key="k")
    catch_up(standby, fault_cluster)
    with standby.paused("verdict_half_applied"):
        group.db.execute(f"DO $$ BEGIN {RELEASE_ALL} END $$")
        standby.wait_reached("verdict_half_applied")
        look = begin_look(standby, query)
    assert look.result(PATIENCE) == 1


def test_a_standby_shows_no_half_of_a_relocation(make_cluster):
    cluster = make_cluster({"mqstore.retention": "1s"}, faults=True)
    Group(cluster.connect()).create().bury("m")
    standby = cluster.standby()
    catch_up(standby, cluster)
    with standby.paused("apply_retired"):
        expire(cluster, roll(cluster))
        standby.wait_reached("apply_retired")
        looks = [begin_look(standby, query) for query in (PENDING, "SELECT dead FROM mq_groups")]
    assert [look.result(PATIENCE) for look in looks] == [1, 1]


def test_cleaning_keeps_a_pending_record_until_the_verdict_that_retires_it(replicated, fault_cluster):
    group, standby = replicated
    _, extended = group.lease("relocated", "extended")
    catch_up(standby, fault_cluster)
    with fault_cluster.paused("expire_before_mark"):
        with fault_cluster.paused("relocate_before"):
            files = roll(fault_cluster)
            fault_cluster.execute("SELECT mq_drop_topic('filler')")
            fault_cluster.wait_reached("relocate_before")
            fault_cluster.arm("decide", "skip")
            assert group.extend(extended, 2 * LONG)
        fault_cluster.wait_reached("expire_before_mark")
        standby.wait_for_replay(fault_cluster)
        assert standby.value(PENDING) == 2
        fault_cluster.disarm("decide")
    expire(fault_cluster, files)


def test_a_standby_keeps_sight_of_messages_while_a_seek_takes_several_verdicts(make_cluster):
    cluster = make_cluster(faults=True, tiny=False)
    db, standby = Group(cluster.connect()).create().db, cluster.standby()
    db.execute("SELECT count(mq_send('t', n::text, key => 'k')) FROM generate_series(1, 20000) n")
    db.execute("SELECT count(*) FROM mq_pull('t', 'g', 20000, lease => '1 h')")
    db.execute("SELECT count(mq_ack('t', 'g', id)) FROM mq.t WHERE body::int % 2 = 0")
    catch_up(standby, cluster)
    with cluster.paused("verdict_after"):
        db.execute("SELECT mq_seek('t', 'g', 'earliest')")
        cluster.wait_reached("verdict_after")
        standby.wait_for_replay(cluster)
        assert standby.value("SELECT leased FROM mq_groups") > 0
        assert standby.value("SELECT lag + leased FROM mq_groups") >= 10000 and standby.value(TRACED) >= 10000


def test_a_standby_traces_no_deleted_message_whose_verdict_comes_meanwhile(replicated, fault_cluster):
    group, standby = replicated
    group.bury("m", key="k")
    catch_up(standby, fault_cluster)
    with standby.paused("left_over_copied"):
        with without_verdicts(fault_cluster):
            group.db.execute("DELETE FROM mq.t")
            standby.wait_for_replay(fault_cluster)
            look = in_background(standby.column, "SELECT state FROM mq_trace('t', 'k')")
            standby.wait_reached("left_over_copied")
        wait_until(lambda: standby.value("SELECT messages FROM mq_topics WHERE topic = 't'") == 0, "the verdict")
    assert look.result(PATIENCE) == []


@pytest.mark.parametrize("function", ["mq_pending", "mq_dead_letters", "mq_peek"])
def test_a_cursor_follows_relocated_messages_and_loses_erased_ones(make_cluster, function):
    cluster = make_cluster({"mqstore.retention": "1s"})
    group = Group(cluster.connect()).create()
    ids = group.lease(*"abcd")
    for id in ids:
        group.nack(id, delay=NOW, dead=function == "mq_dead_letters", reason="why")
    standby = cluster.standby()
    catch_up(standby, cluster)
    readers = cluster.connect(), standby.connect()
    for db in readers:
        db.execute(f"BEGIN; DECLARE rest CURSOR FOR SELECT body FROM {function}('t', 'g')")
        assert db.column("FETCH 1 FROM rest") == ["a"]
    expire(cluster, roll(cluster))
    assert cluster.value("SELECT mq_erase('t', %s)", [ids[2]]) == 1
    catch_up(standby, cluster)
    assert [db.column("FETCH ALL FROM rest") for db in readers] == [["b", "d"]] * 2


def test_a_standby_knows_that_a_group_is_paused(replicated, fault_cluster):
    group, standby = replicated
    group.send("m")
    group.alter("paused", True)
    standby.wait_for_replay(fault_cluster)
    assert standby.value("SELECT waiting_for FROM mq_groups") == "paused"


@pytest.mark.parametrize("order", ["", "ORDER BY due_at LIMIT 10"])
@pytest.mark.parametrize("cleanings", [1, 2])
def test_a_cursor_lists_each_delayed_message_once_though_it_is_relocated(make_cluster, order, cleanings):
    cluster = make_cluster({"mqstore.retention": "1s"})
    group = Group(cluster.connect()).create()
    group.send(*"abcd", deliver_at=group.now() + LONG)
    standby = cluster.standby()
    catch_up(standby, cluster)
    readers = cluster.connect(), standby.connect()
    for db in readers:
        db.execute(f"BEGIN; DECLARE rest CURSOR FOR SELECT body FROM mq_pending('t') {order}")
        assert db.column("FETCH 2 FROM rest") == ["a", "b"]
    for _ in range(cleanings):
        expire(cluster, roll(cluster))
    standby.wait_for_replay(cluster)
    assert [db.column("FETCH ALL FROM rest") for db in readers] == [["c", "d"]] * 2
