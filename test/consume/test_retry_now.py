"""mq_retry moves a retry's time, or gives the message up."""

from datetime import timedelta

import pytest
from consuming import BRIEF, LONG, PATIENCE, Group, attempts, blocked
from harness import raises, wait_until


def retry(group, id, **named):
    return group.call("mq_retry", id, **named)


def fail(group, body="a", **options):
    """A message whose retry is an hour away."""
    id, = group.send(body, **options)
    group.pull(1, LONG, consumer="box-1")
    assert group.nack(id, delay=LONG, reason="declined")
    return id


def expire(group):
    id, = group.send("a")
    group.pull(1, BRIEF, consumer="box-1")
    wait_until(lambda: group.states() == [("a", "retrying")])
    return id


def traced(group, id):
    return group.db.row("SELECT state, attempt, reason, consumer FROM mq_trace('t', %s)", [id])


def test_at_once_and_with_no_failure_counted(subscribe):
    group = subscribe(max_attempts=3)
    id = fail(group)
    assert group.take() == []
    assert retry(group, id) and retry(group, id)
    assert traced(group, id) == ("retrying", 2, "declined", "box-1")
    assert attempts(group.pull(lease=LONG)) == [("a", 2)]
    group.nack(id)
    assert group.states() == [("a", "retrying")]


def test_a_delay_runs_from_the_commit(group, db):
    id = fail(group)
    retry(group, id)
    with db.transaction():
        assert retry(group, id, delay=2 * LONG)
        before_commit = group.now()
    assert group.take() == [] and before_commit <= group.pending()[0].due_at - 2 * LONG <= group.now()


def test_a_due_retry_keeps_its_place(group):
    first, second = fail(group, "a"), fail(group, "b")
    for id in (first, second, first):
        retry(group, id)
    assert group.take() == ["a", "b"]


def test_dead(group):
    id = fail(group)
    assert retry(group, id, dead=True) and not retry(group, id)
    assert traced(group, id) == ("dead", 1, "declined", "box-1") and group.summary().dead == 1
    assert group.redrive(id) and retry(group, id, dead=True)
    assert attempts(group.dead_letters()) == [("a", 1)]


def test_any_other_message_gives_false(subscribe, db):
    group, other, fan = subscribe(), subscribe("other"), subscribe("fan", broadcast=True)
    ids = group.send("passed")
    group.pull()
    ids += group.lease("leased") + group.bury("dead")
    retrying = fail(group)
    ids += group.send("unread") + group.send("delayed", delay=LONG) + [db.value("SELECT mq_id('none')")]
    before = group.pending()
    assert not any(retry(group, id, dead=dead) for id in ids for dead in (False, True))
    assert not retry(other, retrying) and not retry(fan, retrying)
    assert group.pending() == before


@pytest.mark.parametrize("change, trace, can_ack", [
    ({}, ("retrying", 2), True), ({"dead": True}, ("dead", 1), True), ({"delay": LONG}, ("retrying", 2), False)])
def test_a_lease_that_has_run_out(group, change, trace, can_ack):
    id = expire(group)
    assert retry(group, id, **change)
    assert traced(group, id) == (*trace, "lease expired", "box-1")
    with group.undone():
        assert attempts(group.pull()) == ([] if change else [("a", 2)])
    assert group.ack(id) == can_ack


@pytest.mark.parametrize("setting", ["max_leased", "max_per_key"])
@pytest.mark.parametrize("change", [{}, {"dead": True}, {"delay": LONG}])
def test_it_takes_no_room_under_a_limit(group, setting, change):
    group.alter(setting, 1)
    id, = group.lease("a", lease=BRIEF, key="k")
    wait_until(lambda: retry(group, id, **change))
    group.send("b", "c", key="k")
    assert len(group.pull(lease=LONG)) == 1 and group.pull(lease=LONG) == []


def test_undone(group, how):
    id = fail(group)
    before = group.pending()
    with group.undone(how):
        assert retry(group, id) and retry(group, id, dead=True)
        assert traced(group, id) == ("dead", 1, "declined", "box-1")
    assert group.pending() == before


def test_after_a_nack_of_the_same_transaction(group, db):
    id = fail(group)
    retry(group, id)
    with db.transaction():
        group.pull(consumer="box-2")
        assert not retry(group, id)
        group.nack(id, delay=LONG, reason="again")
        assert retry(group, id)
    assert traced(group, id) == ("retrying", 3, "again", "box-2") and group.take() == ["a"]


@pytest.mark.parametrize("setting", ["ordered", "ordered_by_key"])
@pytest.mark.parametrize("dead, delivered", [(False, ["a", "b"]), (True, ["b"])])
def test_it_frees_what_waits_and_wakes_a_waiter(group, peer, setting, dead, delivered):
    group.alter(setting, True)
    id = fail(group, key="k")
    group.send("b", key="k")
    assert peer.take() == []
    waiter = blocked(group.db, peer, "wait")
    retry(group, id, dead=dead)
    assert waiter.result(PATIENCE) and [message.body for message in peer.collect(len(delivered))] == delivered


def test_a_later_nack_still_puts_back_all_that_follows(subscribe, db):
    group = subscribe(ordered=True)
    first, second, _ = group.lease(*"abc")
    group.extend(second, BRIEF)
    group.outlast(group.now() + BRIEF)
    with db.transaction():
        assert retry(group, second, delay=LONG)
        group.nack(first)
    assert group.states() == [(body, "retrying") for body in "abc"]


def test_rivals(group, peer, db):
    id = fail(group)
    with db.transaction():
        retry(group, id, dead=True)
        rival = blocked(db, peer, "call", "mq_retry", id)
    assert rival.result(PATIENCE) is False
    group.redrive(id)
    with peer.db.transaction():
        assert peer.take() == ["a"] and not retry(group, id, dead=True)
    assert group.pending() == []


def test_bad_arguments(group):
    id = fail(group)
    for state, named in [("22023", {"delay": -LONG}), ("22023", {"delay": timedelta(days=4000)}),
                         ("22004", {"dead": None})]:
        with raises(state):
            retry(group, id, **named)
    with raises("22004"):
        retry(group, None)


def test_it_survives_a_crash_and_reaches_a_standby(cluster):
    group = Group(cluster.connect()).create()
    now, dead = fail(group, "now"), fail(group, "dead")
    standby = cluster.standby()
    expired = group.lease("expired", lease=BRIEF)[0]
    wait_until(lambda: retry(group, expired, dead=True))
    assert retry(group, now) and retry(group, dead, dead=True)
    before = group.pending()
    standby.wait_for_replay(cluster)
    replica = group.on(standby.connect())
    wait_until(lambda: replica.pending() == before, "the standby's pending messages")
    with raises("25006"):
        retry(replica, now)
    cluster.restart("kill")
    group = group.on(cluster.connect())
    assert group.pending() == before and group.take() == ["now"]
