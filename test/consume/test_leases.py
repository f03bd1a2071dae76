"""Leases: mq_pull with lease, mq_ack and mq_extend."""

import collections
import random
import uuid

import pytest
from consuming import BRIEF, LONG, PATIENCE, SOON, attempts, blocked, bodies, in_background
from harness import raises


def test_a_lease_hides_the_message_but_not_its_queue(group, peer):
    group.send("1", "2", "3")
    assert (group.take(1, LONG), peer.take(1, LONG), peer.take(), group.take()) == (["1"], ["2"], ["3"], [])
    assert [(row.body, row.state, row.attempt, row.consumer_group) for row in peer.pending()] == [
        ("1", "leased", 1, "g"), ("2", "leased", 1, "g")]
    assert (group.summary().leased, group.summary().lag) == (2, 0)


def test_the_lease_counts_from_the_commit(group):
    group.send("m")
    with group.db.transaction():
        group.pull(1, LONG)
        group.outlast(group.now() + 20 * BRIEF)
        before = group.now()
    assert before + LONG <= group.pending()[0].due_at <= group.now() + LONG


def test_a_lease_that_runs_out_brings_the_same_message_again(subscribe, peer):
    group, other = subscribe(), subscribe("other")
    group.send("m", key="k", tag="tag", headers='{"h": 1}', extra_keys=["e"])
    start = group.now()
    (first,) = group.pull(1, SOON)
    (second,) = peer.collect(1, lease=BRIEF)
    assert group.now() >= start + SOON
    (third,) = group.collect(1)
    assert (second, third) == (first._replace(attempt=2), first._replace(attempt=3))
    assert (group.pending(), group.pull()) == ([], [])
    assert other.pull() == group.stored() == [first]


def test_ack_ends_a_lease_once(group, peer):
    first, second = group.lease("1", "2")
    assert (peer.ack(second), peer.ack(second), group.ack(second)) == (True, False, False)
    assert (group.states(), group.summary().leased) == ([("1", "leased")], 1)
    assert not group.extend(second, BRIEF)
    assert group.ack(first, attempt=1)
    assert (group.pending(), group.take()) == ([], [])


def test_ack_and_extend_are_false_without_a_lease(subscribe):
    group, other = subscribe(), subscribe("other")
    (retrying,) = group.lease("retrying")
    group.nack(retrying, delay=LONG)
    (dead,) = group.bury("dead")
    (leased,) = group.lease("leased")
    (unread,) = group.send("unread")
    for member, message_id in [(group, uuid.uuid4()), (group, unread), (group, retrying), (group, dead),
                               (other, leased)]:
        assert (member.ack(message_id), member.extend(message_id, LONG)) == (False, False)
    assert group.states() == [("dead", "dead"), ("leased", "leased"), ("retrying", "retrying")]


def test_attempt_fences_off_a_worker_whose_lease_ran_out(group, peer):
    (message_id,) = group.lease("m", lease=BRIEF)
    assert attempts(peer.collect(1, lease=LONG)) == [("m", 2)]
    assert not group.ack(message_id, attempt=1)
    assert not group.extend(message_id, BRIEF, attempt=1)
    assert not group.nack(message_id, attempt=1, dead=True)
    assert group.states() == [("m", "leased")]
    assert peer.ack(message_id, attempt=2)


def test_a_lease_is_over_when_its_time_has_passed(group):
    (message_id,) = group.lease("m", lease=BRIEF)
    group.outlast(group.now() + BRIEF)
    assert not group.extend(message_id, LONG)
    assert (group.states(), group.summary().leased, group.summary().retrying) == ([("m", "retrying")], 0, 1)
    assert attempts(group.pull()) == [("m", 2)]


def test_extend_counts_from_now_in_both_directions(group, peer):
    (message_id,) = group.lease("m")
    before = group.now()
    assert peer.extend(message_id, 5 * LONG, attempt=1)
    (row,) = group.pending()
    assert before + 5 * LONG <= row.due_at <= group.now() + 5 * LONG and row.attempt == 1
    assert peer.extend(message_id, BRIEF)
    assert attempts(group.collect(1)) == [("m", 2)]


def test_an_extended_lease_outlives_its_first_end(group):
    group.send("m")
    with group.db.transaction():
        (message,) = group.pull(1, BRIEF)
        assert group.extend(message.id, LONG)
    group.outlast(group.now() + BRIEF)
    assert (group.take(), group.states()) == ([], [("m", "leased")])


def test_undone_lease_is_no_attempt(group, peer, how):
    (message_id,) = group.send("m")
    with group.undone(how):
        assert group.take(1, LONG) == ["m"]
    assert (peer.pending(), peer.ack(message_id)) == ([], False)
    assert attempts(peer.pull(1, BRIEF)) == [("m", 1)]
    assert group.wait()
    for lease in (None, LONG):
        with group.undone(how):
            assert attempts(group.pull(1, lease)) == [("m", 2)]
            assert group.pull() == []
    assert attempts(peer.pull()) == [("m", 2)]


def test_undone_ack_and_extend_change_nothing(group, peer, how):
    (message_id,) = group.lease("m")
    before = group.pending()
    with group.undone(how):
        assert group.extend(message_id, 2 * LONG)
        assert group.ack(message_id)
        assert not group.ack(message_id)
        assert peer.pending() == before
    assert group.pending() == before
    assert peer.ack(message_id)


def test_lease_and_ack_in_one_transaction(group):
    first, second = group.send("1", "2")
    with group.db.transaction():
        group.pull(2, LONG)
        assert group.ack(first)
        with group.db.transaction(force_rollback=True):
            assert group.ack(second)
    assert (group.states(), group.take()) == ([("2", "leased")], [])


@pytest.mark.parametrize("commit", [True, False])
def test_a_lease_runs_out_while_its_ack_is_open(group, peer, commit):
    """An ack that returned true must hold if its transaction commits, whatever the clock does meanwhile."""
    lease = SOON
    while True:
        (message_id,) = group.lease("m", lease=lease)
        group.db.execute("BEGIN")
        if group.ack(message_id):
            break
        group.db.execute("ROLLBACK")
        assert group.take() == ["m"]
        lease *= 2
    peer.outlast(peer.now() + lease)
    assert peer.take() == []
    group.db.execute("COMMIT" if commit else "ROLLBACK")
    assert attempts(peer.pull()) == ([] if commit else [("m", 2)])


@pytest.mark.parametrize("commit", [True, False])
def test_of_two_acks_exactly_one_counts(group, peer, commit):
    (message_id,) = group.lease("m")
    with group.db.transaction(force_rollback=not commit):
        assert group.ack(message_id)
        second = blocked(group.db, peer, "ack", message_id)
    assert second.result(PATIENCE) is not commit
    assert group.pending() == []


def test_acks_of_different_messages_do_not_wait_for_each_other_or_for_a_pull(group, peer, connect):
    first, second = group.lease("1", "2")
    group.send("3")
    with group.db.transaction(), peer.db.transaction():
        assert group.ack(first)
        assert peer.take() == ["3"]
        assert group.on(connect()).ack(second)
    assert group.pending() == []


def test_a_message_that_came_again_goes_to_one_member(group, peer):
    group.lease("m", lease=BRIEF)
    assert group.wait()
    with group.db.transaction():
        assert group.take() == ["m"]
        assert peer.take() == []
    assert (peer.take(), peer.pending()) == ([], [])


def test_one_transaction_may_lease_and_ack_very_many(group):
    group.db.execute("SELECT count(mq_send('t', '')) FROM generate_series(1, 30000)")
    group.db.execute("CREATE TABLE leased AS SELECT id FROM mq_pull('t', 'g', 30000, '1 h')")
    assert group.summary().leased == 30000
    assert group.db.value("SELECT count(*) FROM leased WHERE mq_ack('t', 'g', id)") == 30000
    assert group.pending() == []


def test_messages_that_share_an_id_are_both_kept(group):
    """INSERT takes an id from the caller, so a topic can hold one twice."""
    shared = uuid.uuid4()
    group.db.execute("INSERT INTO mq.t (id, body) VALUES (%(id)s, 'first'), (%(id)s, 'second')", {"id": shared})
    assert group.take(2, BRIEF) == ["first", "second"]
    assert sorted(bodies(group.collect(2, lease=LONG))) == ["first", "second"]
    assert [group.ack(shared) for _ in range(3)] == [True, True, False]


def test_max_pending_bounds_a_group(subscribe):
    group, other = subscribe(), subscribe("other")
    group.db.execute("SET mqstore.max_pending = 3")
    (dead,) = group.bury("dead")
    group.nack(*group.lease("retrying"), delay=LONG)
    (leased,) = group.lease("leased")
    (over,) = group.send("over")
    with raises("54000", "mqstore.max_pending"):
        group.pull(1, LONG)
    with raises("54000", "mqstore.max_pending"), group.db.transaction():
        group.pull()
        group.nack(over)
    assert other.take(1, LONG) == ["dead"]

    # At the bound, everything that does not add to it still works.
    assert group.extend(leased, LONG) and group.nack(leased, delay="0")
    assert group.take(2, LONG) == ["leased"]
    assert group.discard(dead)
    assert attempts(group.pull(1, LONG)) == [("over", 1)]


def test_racing_workers_with_leases_that_keep_running_out(subscribe, connect):
    """Each attempt goes to one worker, and each message is acknowledged exactly once."""
    group = subscribe(queues=2, max_attempts=1000, retry_delays=[BRIEF])
    ids = group.send(*["m"] * 300)
    delivered, acknowledged = [], []

    def work(member, rng):
        while len(acknowledged) < len(ids):
            member.wait(10 * BRIEF)
            for message in member.pull(3, rng.choice([BRIEF, 5 * BRIEF, SOON])):
                delivered.append((message.id, message.attempt))
                if rng.random() < 0.2:
                    member.nack(message.id, attempt=message.attempt)
                elif rng.random() < 0.2:
                    with member.undone():
                        member.ack(message.id, attempt=message.attempt)
                elif member.ack(message.id, attempt=message.attempt):
                    acknowledged.append((message.id, message.attempt))

    for future in [in_background(work, group.on(connect()), random.Random(seed)) for seed in range(4)]:
        future.result(PATIENCE)
    assert sorted(message_id for message_id, _ in acknowledged) == sorted(ids)
    expected = [(message_id, attempt) for message_id, last in acknowledged for attempt in range(1, last + 1)]
    assert collections.Counter(delivered) == collections.Counter(expected)
    assert group.pending() == []
