"""A leased pull takes messages, not queues. What nobody has leased is unread in every respect."""

import random

import pytest

from consuming import BRIEF, LONG, PATIENCE, Group, attempts, bodies, in_background
from harness import raises, wait_until


def numbers(count):
    return [str(number) for number in range(count)]


def place(group):
    offsets, = group.offsets()
    return offsets.next_offset, offsets.lag


def test_two_open_transactions_lease_from_one_queue(group, peer):
    group.send(*numbers(5))
    with group.db.transaction(), peer.db.transaction():
        assert (group.take(2, LONG), peer.take(2, LONG), group.take(2, LONG)) == (["0", "1"], ["2", "3"], ["4"])
        assert (place(group), place(peer)) == ((2, 2), (0, 3))
    assert place(group) == (5, 0) and group.summary().leased == 5


def test_what_is_rolled_back_is_unread_again_and_comes_first(group, peer, how):
    group.send(*numbers(4))
    with group.undone(how):
        group.pull(1, LONG)
        assert peer.ack(peer.pull(1, LONG)[0].id)
    assert (place(peer), peer.pending()) == ((0, 3), [])
    assert attempts(peer.pull(2)) == [("0", 1), ("2", 1)]
    assert place(peer) == (3, 1)


@pytest.fixture
def gap(group, peer):
    """Of four messages, the first and the last are unread."""
    for body, tag in zip(numbers(4), "abab"):
        group.send(body, tag=tag)
    with group.undone():
        group.pull(1, LONG)
        assert all([peer.ack(message.id) for message in peer.pull(2, LONG)])
    return group


def test_a_new_filter_applies_to_a_gap(gap):
    gap.subscribe(tags=["b"])
    assert gap.take(10, LONG) == ["3"] and place(gap) == (4, 0)


@pytest.mark.parametrize("offset", range(5))
def test_a_seek_forgets_what_was_passed_out_of_turn(gap, offset):
    with gap.db.transaction():
        gap.seek(queue=0, to_offset=offset)
        assert place(gap) == (offset, 4 - offset)
        first = gap.take(1, LONG)
    assert first + gap.take(10, LONG) == numbers(4)[offset:]


def test_a_seek_that_rolls_back_leaves_the_gap(gap):
    with gap.undone():
        gap.seek(start="earliest")
        assert gap.take(10, LONG) == numbers(4)
    assert gap.take(10, LONG) == ["0", "3"]


def test_a_pull_without_a_lease_still_claims_the_queue(group, peer):
    group.send(*numbers(3))
    with peer.db.transaction():
        peer.pull(1, LONG)
        with group.db.transaction():
            assert group.take(1) == ["1"] and peer.take(1, LONG) == []
        assert peer.take(1, LONG) == ["2"]
    assert place(group) == (3, 0)


def test_an_old_snapshot_leases_nothing_that_it_cannot_see(group, peer):
    group.db.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1")
    peer.send("new")
    assert group.take(1, LONG) == [] and peer.take(1, LONG) == ["new"]


def test_a_waiter_sees_past_an_open_lease_and_wakes_when_it_is_undone(group, peer):
    group.send("1", "2")
    with group.undone():
        group.pull(1, LONG)
        assert peer.wait(BRIEF) and peer.take(1, LONG) == ["2"] and not peer.wait(BRIEF)
        waiting = in_background(peer.wait)
    assert waiting.result(PATIENCE)


def test_gaps_survive_a_crash_and_reach_a_standby(cluster):
    group = Group(cluster.connect()).create()
    standby = cluster.standby()
    group.send(*numbers(2000))
    others = [Group(cluster.connect()) for _ in range(4)]
    unread = []
    for index, other in enumerate(others):
        other.db.execute("BEGIN")
        unread += other.take(1 + index * 100, LONG)
        group.db.execute("SELECT mq_ack('t', 'g', id) FROM mq_pull('t', 'g', 340, '1 h')")
        if index == 1:
            cluster.execute("CHECKPOINT")
    unread += numbers(2000)[len(unread) + 4 * 340:]
    cluster.restart("kill")
    wait_until(lambda: place(Group(standby.connect())) == (0, len(unread)), "the standby to agree")
    cluster.restart()
    standby.promote()
    for server in (cluster, standby):
        assert Group(server.connect()).take(2000, LONG) == unread


def test_one_old_gap_costs_nothing_for_all_behind_it(make_cluster):
    cluster = make_cluster(tiny=False)
    group, idle = Group(cluster.connect()).create(), Group(cluster.connect())
    cluster.execute("SELECT count(mq_send('t', 'x')) FROM generate_series(1, 50000)")
    before = cluster.value("SELECT memory_topics FROM mq_status")
    with idle.undone():
        idle.pull(1, LONG)
        while group.db.value("SELECT count(mq_ack('t', 'g', id)) FROM mq_pull('t', 'g', 777, '1 h')"):
            pass
        assert cluster.value("SELECT memory_topics FROM mq_status") - before < 1000
    assert len(group.pull(5, LONG)) == 1
    assert cluster.value("SELECT memory_topics FROM mq_status") == before


def test_retention_keeps_a_gap_and_counts_only_it_as_missed(cluster):
    group, peer = Group(cluster.connect()).create(), Group(cluster.connect())
    group.send(*numbers(5))
    with group.undone():
        group.pull(2, LONG)
        peer.db.execute("SELECT mq_ack('t', 'g', id) FROM mq_pull('t', 'g', 2, '1 h')")
    cluster.execute("SELECT mq_alter_topic('t', 'retention', '1 ms'), mq_expire()")
    assert bodies(group.stored()) == numbers(5)
    cluster.execute("SELECT mq_alter_topic('t', 'max_retention', '1 ms')")
    wait_until(lambda: cluster.execute("SELECT mq_expire()") or not group.stored())
    assert group.summary().expired_unread == 3
    assert group.pull(5, LONG) == [] and "3 messages expired" in group.db.notices[-1]
    cluster.restart("kill")
    assert cluster.rows("SELECT expired_unread, lag FROM mq_groups") == [(3, 0)]


@pytest.mark.parametrize("seed", range(3))
def test_random_open_pulls_deliver_each_message_once(subscribe, connect, seed):
    rng = random.Random(seed)
    group = subscribe(tags=["yes"])
    wanted = []
    for block in range(12):
        texts = [f"{block}/{number}" for number in range(rng.choice([1, 30, 700]))]
        tag = rng.choice(["yes", "no"])
        group.send(*texts, tag=tag)
        wanted += texts * (tag == "yes")
    members = {Group(connect()): None for _ in range(4)}
    committed = []
    for _ in range(120):
        member, taken = rng.choice(list(members.items()))
        if taken is not None and rng.random() < 0.4:
            keeps = rng.random() < 0.6
            member.db.execute("COMMIT" if keeps else "ROLLBACK")
            committed += taken * keeps
            members[member] = None
            continue
        member.db.execute("BEGIN; SAVEPOINT s" if taken is None else "SAVEPOINT s")
        batch = member.take(rng.choice([1, 3, 300]), rng.choice([LONG, LONG, LONG, None]))
        keeps = rng.random() < 0.8
        member.db.execute("RELEASE s" if keeps else "ROLLBACK TO s")
        members[member] = (taken or []) + batch * keeps
    for member in members:
        member.db.rollback()
    assert sorted(committed + bodies(group.drain(lease=LONG))) == sorted(wanted)
    assert group.summary().lag == 0


def test_a_release_counts_no_failure(subscribe):
    group = subscribe(max_attempts=1)
    message, = group.send("job")
    for attempt in range(1, 5):
        assert attempts(group.pull(1, LONG)) == [("job", attempt)]
        assert not group.release(message, attempt=attempt + 1)
        assert group.release(message, attempt=attempt)
    with group.db.transaction():
        group.pull()
        assert group.release(message, delay=LONG)
    assert [(row.state, row.attempt) for row in group.pending()] == [("retrying", 6)] and group.pull() == []
    with raises("55000"):
        group.release(message)


def test_a_release_after_the_lease_has_run_out_is_too_late(subscribe):
    group = subscribe(max_attempts=1)
    message, = group.lease("job", lease=BRIEF)
    wait_until(group.dead_letters)
    assert not group.release(message, attempt=1)


def test_an_open_release_keeps_the_lease_from_running_out(subscribe, peer):
    group = subscribe(max_attempts=1)
    message, = group.lease("job")
    with group.db.transaction():
        group.release(message)
        assert peer.pull() == []
    assert attempts(peer.pull()) == [("job", 2)]


def test_a_paused_group_delivers_nothing_and_skips_nothing(group, peer):
    first, second = group.lease("1", "2")
    group.send("3")
    group.alter("paused", True)
    assert group.ack(first) and group.nack(second, delay="0")
    assert (peer.pull(), peer.wait(BRIEF)) == ([], False)
    waiting = in_background(peer.wait)
    group.alter("paused", False)
    assert waiting.result(PATIENCE) and peer.take() == ["2", "3"]


def test_a_restored_group_has_not_missed_what_expired_before_it_read(group):
    group.db.execute("CREATE TABLE saved AS TABLE mq_group_settings; DELETE FROM mq_group_settings")
    group.send(*numbers(3))
    group.db.execute("SELECT mq_alter_topic(topic, 'retention', '1 ms'), pg_sleep(0.01) FROM mq_topics")
    group.db.execute("SELECT mq_expire()")
    group.db.execute("SELECT mq_alter_topic(topic, 'retention', NULL) FROM mq_topics")
    group.db.execute("INSERT INTO mq_group_settings TABLE saved")
    group.send("3", "4")
    assert group.take(1, LONG) == ["3"]
    assert (place(group), group.summary().expired_unread) == ((4, 1), 0)


def test_ids_are_found_while_the_pending_messages_grow_and_shrink(group):
    pending = "SELECT id FROM mq_pending('t', 'g') ORDER BY id"
    group.db.execute("SELECT count(mq_send('t', 'x')) FROM generate_series(1, 17000)")
    assert group.db.value("SELECT count(*) FROM mq_pull('t', 'g', 17000, '1 h')") == 17000
    for count in (15000, 1800, 200):
        assert group.db.value(f"SELECT sum(mq_ack('t', 'g', id)::int) FROM ({pending} LIMIT {count}) p") == count
    assert group.summary().leased == 0
