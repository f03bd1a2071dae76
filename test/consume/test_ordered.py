"""Groups with ordered => true."""

import collections
import random

import pytest
from consuming import BRIEF, LONG, PATIENCE, SOON, attempts, bodies, in_background


@pytest.fixture
def group(subscribe):
    return subscribe(queues=2, ordered=True, retry_delays=[BRIEF])


def test_a_lease_blocks_its_queue_and_no_other(group, peer):
    (first,) = group.lease("first", queue=0)
    group.send("second", queue=0)
    group.send("elsewhere", queue=1)
    assert (peer.take(), peer.take()) == (["elsewhere"], [])
    assert group.ack(first)
    assert peer.take() == ["second"]


def test_every_lease_of_a_batch_must_end(group):
    first, second = group.lease("1", "2", queue=0)
    group.send("3", queue=0)
    assert (group.ack(second), group.take(), group.ack(first), group.take()) == (True, [], True, ["3"])


def test_a_retry_blocks_its_queue(group):
    group.nack(*group.lease("first", queue=0), delay=LONG)
    group.send("second", queue=0)
    assert group.take() == []


def test_a_nack_puts_back_the_rest_of_the_pull_for_another_attempt(group):
    ids = group.send("1", "2", "3", "4", queue=0)
    group.send("elsewhere", queue=1)
    with group.db.transaction():
        assert len(group.pull()) == 5
        assert group.nack(ids[1], delay=SOON)
    assert attempts(group.collect(3)) == [("2", 2), ("3", 2), ("4", 2)]
    assert (group.take(), group.pending()) == ([], [])


def test_a_nack_puts_back_the_later_leases(group, peer):
    ids = group.lease("1", "2", "3", queue=0)
    group.send("4", queue=0)
    assert group.ack(ids[0]) and peer.nack(ids[1], delay=SOON)
    assert not group.ack(ids[2], attempt=1)
    assert attempts(group.collect(3)) == [("2", 2), ("3", 2), ("4", 1)]
    assert (group.take(), group.pending()) == ([], [])


def test_a_retry_waits_for_earlier_leases(group):
    first, second = group.lease("1", "2", queue=0)
    group.nack(second, delay="0")
    assert group.take() == []
    group.ack(first)
    assert attempts(group.pull()) == [("2", 2)]


def test_leases_that_run_out_come_again_in_order(group):
    texts = [str(number) for number in range(20)]
    group.lease(*texts, lease=BRIEF, queue=0)
    group.send("new", queue=0)
    assert [group.collect(1)[0].body for _ in range(21)] == [*texts, "new"]


def test_a_dead_letter_unblocks_the_queue(group):
    ids = group.send("poison", "next", queue=0)
    with group.db.transaction():
        group.pull()
        group.nack(ids[0], dead=True)
    assert (attempts(group.pull()), bodies(group.dead_letters())) == ([("next", 2)], ["poison"])


def test_running_out_of_attempts_unblocks_the_queue_and_harms_no_follower(subscribe):
    group = subscribe(ordered=True, max_attempts=2, retry_delays=[BRIEF])
    poison, _ = group.send("poison", "next")
    for attempt in (1, 2):
        assert group.wait()
        assert attempts(group.pull(2, LONG))[0] == ("poison", attempt)
        group.nack(poison)
    assert (attempts(group.pull()), bodies(group.dead_letters())) == ([("next", 3)], ["poison"])


def test_a_redriven_letter_comes_before_what_is_unread(group):
    (dead,) = group.bury("dead", queue=0)
    group.send("unread", queue=0)
    group.redrive(dead)
    assert bodies(group.drain()) == ["dead", "unread"]


def test_a_transaction_is_blocked_by_its_own_lease_and_nack(group):
    first, second, _ = group.send("1", "2", "3", queue=0)
    with group.db.transaction():
        assert (group.take(1, LONG), group.take(1, LONG)) == (["1"], [])
        assert group.ack(first)
        assert group.take(1) == ["2"]
        assert group.nack(second, delay=LONG)
        assert group.take() == []
    assert (group.take(), group.states()) == ([], [("2", "retrying")])


def test_an_open_ack_does_not_unblock_other_members(group, peer, how):
    (first,) = group.lease("first", queue=0)
    group.send("second", queue=0)
    with group.undone(how):
        assert group.ack(first)
        assert peer.take() == []
    assert peer.take() == []


def test_an_undone_nack_puts_nothing_back(group):
    ids = group.send("1", "2", "3", queue=0)
    with group.db.transaction():
        group.pull()
        with group.db.transaction(force_rollback=True):
            group.nack(ids[0])
    assert (group.take(), group.pending(), group.summary().lag) == ([], [], 0)


def test_a_message_being_retried_in_an_open_transaction_blocks_its_queue(group, peer):
    group.nack(*group.lease("first", queue=0), delay="0")
    group.send("second", queue=0)
    with group.db.transaction():
        assert group.take(1) == ["first"]
        assert peer.take() == []
    assert peer.take() == ["second"]


def test_racing_workers_that_fail_at_random_keep_each_key_in_order(subscribe, connect):
    group = subscribe(queues=3, ordered=True, max_attempts=1000, retry_delays=[BRIEF])
    group.db.execute("CREATE TABLE handled (at bigserial, key text, n int)")
    group.db.execute("SELECT mq_send('t', n::text, key => n % 6) FROM generate_series(0, 239) n")

    def handle(member, message, rng):
        """False if the rest of the batch must be left alone."""
        if rng.random() < 0.15:
            member.nack(message.id, attempt=message.attempt)
            return False
        with member.db.transaction():
            if acknowledged := member.ack(message.id, attempt=message.attempt):
                member.db.execute("INSERT INTO handled (key, n) VALUES (%s, %s)", [message.key, message.body])
        return acknowledged

    def work(member, rng):
        while member.db.value("SELECT count(*) FROM handled") < 240:
            member.wait(10 * BRIEF)
            stopped = set()
            for message in member.pull(4, rng.choice([5 * BRIEF, SOON])):
                if message.queue not in stopped and not handle(member, message, rng):
                    stopped.add(message.queue)

    for future in [in_background(work, group.on(connect()), random.Random(seed)) for seed in range(4)]:
        future.result(PATIENCE)
    by_key = collections.defaultdict(list)
    for key, number in group.db.rows("SELECT key, n FROM handled ORDER BY at"):
        by_key[int(key)].append(number)
    assert by_key == {key: list(range(key, 240, 6)) for key in range(6)}
    assert (group.take(), group.pending()) == ([], [])
