"""mq_wait: what wakes it, what does not, and how it is interrupted."""

import re
from datetime import timedelta
from pathlib import Path

import pytest
from consuming import BRIEF, LONG, PATIENCE, SOON, UNDOINGS, Group, attempts, blocked, bodies, in_background
from harness import raises, wait_until

GLANCE = timedelta(milliseconds=30)


def asleep_in_wait(group, member, **named):
    """Its timeout is beyond the test's patience, so only a wake-up can end it."""
    return blocked(group.db, member, "wait", LONG, **named)


def times_woken(member):
    status = Path(f"/proc/{member.db.info.backend_pid}/status").read_text()
    return int(re.search(r"^voluntary_ctxt_switches:\s*(\d+)", status, re.M)[1])


def test_false_only_after_the_timeout(group):
    start = group.now()
    assert group.wait(SOON) is False
    assert group.now() >= start + SOON
    assert group.wait(timedelta(0)) is False


def test_setting_the_clock_changes_no_timeout(make_cluster, clock):
    cluster = make_cluster(env=clock.env)
    group = Group(cluster.connect()).create()
    member = group.on(cluster.connect())
    waiting = asleep_in_wait(group, member)
    clock.step(days=400)
    group.alter("max_attempts", 5)
    assert group.wait(SOON) is False
    group.send("m")
    assert waiting.result(PATIENCE) is True
    assert group.take() == ["m"]
    waiting = blocked(group.db, member, "wait", timedelta(seconds=2))
    clock.step(days=-800)
    assert waiting.result(PATIENCE) is False


def test_true_at_once_and_consumes_nothing(group):
    group.send("m")
    with group.db.transaction():
        assert group.wait(timedelta(0)) and group.wait(LONG)
        assert group.db.value("SELECT pg_current_xact_id_if_assigned()") is None
    assert (group.take(), group.wait(GLANCE)) == (["m"], False)


def test_a_commit_wakes_every_group_and_the_next_pull_has_the_message(subscribe, connect):
    groups = [subscribe(name, queues=4) for name in "abc"]
    members = [group.on(connect()) for group in groups]
    waits = [asleep_in_wait(groups[0], member) for member in members]
    groups[0].send("m")
    for member, wait in zip(members, waits):
        assert wait.result(PATIENCE) is True
        assert member.take() == ["m"]


def test_a_pull_in_the_same_query_string_has_the_message(db, connect):
    db.execute("SELECT mq_create_topic('both'), mq_subscribe('both', 'g')")
    member = connect()
    member.pgconn.send_query(b"SELECT mq_wait('both', 'g', '1 h'); SELECT body FROM mq_pull('both', 'g')")
    wait_until(lambda: db.value("SELECT wait_event_type = 'Extension' FROM pg_stat_activity WHERE pid = %s",
                                [member.info.backend_pid]), "the wait to begin")
    db.execute("SELECT mq_send('both', 'm')")
    assert [result.get_value(0, 0) for result in iter(member.pgconn.get_result, None)] == [b"t", b"m"]


def test_no_wake_up_is_lost_in_a_rally(subscribe, peer):
    """Each send races with the other side's going to sleep."""
    here = subscribe()
    there = Group(here.db, topic="back").create()

    def rally(incoming, outgoing):
        for _ in range(200):
            while not incoming.take():
                assert incoming.wait()
            outgoing.send("ball")

    partner = in_background(rally, here.on(peer.db), there.on(peer.db))
    here.send("ball")
    rally(there, here)
    partner.result(PATIENCE)


def test_what_is_not_committed_or_not_due_does_not_end_it(group, peer):
    for how in UNDOINGS:
        with group.undone(how):
            group.send("undone")
    peer.pull()
    group.lease("leased")
    group.bury("dead")
    group.nack(*group.lease("retrying"), delay=LONG)
    group.send("delayed", delay=LONG)
    with group.db.transaction():
        group.send("open")
        assert peer.wait(GLANCE) is False


def test_rejected_messages_do_not_keep_a_loop_spinning(subscribe):
    for group in (subscribe(tags=["yes"]), subscribe("filtered", filter="exists($.yes)")):
        group.send("no", tag="no")
        assert group.take() == []
        assert group.wait(GLANCE) is False


def test_other_topics_do_not_wake_it(group, peer):
    other = Group(group.db, topic="other").create()
    wait = asleep_in_wait(group, peer)
    before = times_woken(peer)
    for _ in range(200):
        other.ack(*other.lease("m"))
    group.outlast(group.now() + timedelta(seconds=1))
    assert times_woken(peer) - before <= 3
    group.send("m")
    assert wait.result(PATIENCE) is True


@pytest.mark.parametrize("ending, left", [("COMMIT", ["2"]), ("ROLLBACK", ["1", "2"]), ("ROLLBACK TO s", ["1", "2"])])
def test_it_sleeps_while_the_queue_is_claimed_and_wakes_when_it_is_free(group, peer, ending, left):
    group.send("1", "2")
    group.db.execute("BEGIN; SAVEPOINT s")
    assert group.take(1) == ["1"]
    wait = asleep_in_wait(group, peer)
    group.db.execute(ending)
    assert wait.result(PATIENCE) is True
    assert peer.take() == left


def test_it_wakes_when_the_claiming_member_is_terminated(group, peer, connect):
    victim = group.on(connect())
    group.send("m")
    victim.db.execute("BEGIN")
    assert victim.take() == ["m"]
    wait = asleep_in_wait(group, peer)
    group.db.execute("SELECT pg_terminate_backend(%s)", [victim.db.info.backend_pid])
    assert wait.result(PATIENCE) is True
    assert bodies(peer.collect(1)) == ["m"]


def test_a_delay_wakes_it(group, peer):
    wait = asleep_in_wait(group, peer)
    group.send("m", delay=SOON)
    assert wait.result(PATIENCE) is True
    assert peer.take() == ["m"]


@pytest.mark.parametrize("cause, attempt", [("extend", 2), ("nack", 2), ("redrive", 1), ("seek", 1)])
def test_a_message_coming_back_wakes_it(group, peer, cause, attempt):
    (message_id,) = group.bury("m") if cause == "redrive" else group.lease("m")
    wait = asleep_in_wait(group, peer)
    {"extend": lambda: group.extend(message_id, SOON), "nack": lambda: group.nack(message_id, delay=SOON),
     "redrive": lambda: group.redrive(message_id), "seek": lambda: group.seek(start="earliest")}[cause]()
    assert wait.result(PATIENCE) is True
    assert attempts(peer.pull()) == [("m", attempt)]


@pytest.mark.parametrize("cause", ["ack", "dead letter", "last lease"])
def test_an_ordered_queue_wakes_it_when_unblocked(subscribe, peer, cause):
    group = subscribe(ordered=True, max_attempts=1)
    (first,) = group.lease("first")
    group.send("second")
    wait = asleep_in_wait(group, peer)
    {"ack": lambda: group.ack(first), "dead letter": lambda: group.nack(first),
     "last lease": lambda: group.extend(first, SOON)}[cause]()
    assert wait.result(PATIENCE) is True
    assert peer.take() == ["second"]


def test_widening_the_filter_wakes_it(subscribe, peer):
    group = subscribe(tags=["none"])
    for number in range(20):
        group.send("m", tag=str(number))
        wait = asleep_in_wait(group, peer)
        group.subscribe(tags=[str(number)])
        assert wait.result(PATIENCE) is True
        assert peer.take() == ["m"]


def test_its_timeout_holds_while_a_seek_is_open(group, peer):
    with group.db.transaction():
        group.seek(start="earliest")
        assert in_background(peer.wait, GLANCE).result(PATIENCE) is False


def test_commit_prepared_wakes_it(group, peer, dbname):
    wait = asleep_in_wait(group, peer)
    group.db.execute(f"BEGIN; SELECT mq_send('t', 'm'); PREPARE TRANSACTION '{dbname}'")
    group.db.execute(f"COMMIT PREPARED '{dbname}'")
    assert wait.result(PATIENCE) is True
    assert bodies(peer.collect(1)) == ["m"]


def test_broadcast_consumers_wait_each_for_their_own_position(subscribe, peer):
    group = subscribe(broadcast=True)
    group.send("1")
    assert group.take(consumer="done") == ["1"]
    assert (group.wait(GLANCE, consumer="done"), group.wait(consumer="new")) == (False, True)
    wait = asleep_in_wait(group, peer, consumer="done")
    group.send("2")
    assert wait.result(PATIENCE) is True


def test_a_waiter_does_not_hold_up_dropping_its_group_or_topic(group, peer):
    group.db.execute(f"SET lock_timeout = '{PATIENCE}s'")
    for drop in ("SELECT mq_unsubscribe('t', 'g')", "SELECT mq_drop_topic('t')"):
        wait = asleep_in_wait(group, peer)
        group.db.execute(drop)
        with raises("42704"):
            wait.result(PATIENCE)
            peer.pull()
        group.create()


def test_cancel_and_statement_timeout_end_it_and_nothing_is_consumed(group, peer):
    wait = asleep_in_wait(group, peer)
    peer.db.cancel()
    with raises("57014"):
        wait.result(PATIENCE)
    with raises("57014"):
        peer.db.execute("SET LOCAL statement_timeout = 50; SELECT mq_wait('t', 'g', '1 h')")
    wait = asleep_in_wait(group, peer)
    group.send("m")
    assert wait.result(PATIENCE) is True
    assert peer.take() == ["m"]


def test_a_terminated_waiter_leaves_nothing_behind(group, peer, connect):
    pid = peer.db.info.backend_pid
    wait = asleep_in_wait(group, peer)
    group.db.execute("SELECT pg_terminate_backend(%s)", [pid])
    assert wait.exception(PATIENCE)
    wait_until(lambda: not Path(f"/proc/{pid}").exists(), "the backend to exit")
    wait = asleep_in_wait(group, group.on(connect()))
    group.send("m")
    assert wait.result(PATIENCE) is True


def test_statement_timeout_in_a_huge_send_sends_nothing(group):
    with raises("57014"):
        group.db.execute("SET LOCAL statement_timeout = 200; "
                         "SELECT count(mq_send('t', 'huge')) FROM (SELECT generate_series(1, 10000000000)) endless")
    group.send("next")
    assert bodies(group.stored()) == group.take() == ["next"]


def test_a_negative_timeout_is_refused(group):
    with raises("22023"):
        group.wait(-BRIEF)
