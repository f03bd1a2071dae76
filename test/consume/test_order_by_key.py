"""With ordered_by_key, a message waits for earlier ones with its key, and for no other."""

import contextlib
import random

import pytest
from psycopg.errors import QueryCanceled

from consuming import BRIEF, LONG, PATIENCE, Group, attempts, blocked, bodies, in_background
from harness import raises, wait_until


def send(group, *texts):
    """A body's first letter is its key, and "-" stands for none."""
    ids = group.db.column("SELECT mq_send('t', b, key => nullif(left(b, 1), '-')) FROM unnest(%s::text[]) b",
                          [list(texts)])
    return dict(zip(texts, ids))


@pytest.fixture
def group(group):
    group.alter("ordered_by_key", True)
    return group


def test_other_keys_go_on_behind_a_lease(group):
    ids = send(group, "a1", "a2", "b1", "-1", "-2", "a3", "b2")
    assert [group.take(1, LONG) for _ in range(5)] == [["a1"], ["b1"], ["-1"], ["-2"], []]
    summary = group.summary()
    assert (summary.lag, summary.leased, group.offsets()[0].next_offset) == (3, 4, 1)
    group.ack(ids["a1"])
    assert group.take(10, LONG) == ["a2", "a3"]
    group.ack(ids["b1"])
    assert group.take() == ["b2"] and group.summary().lag == 0


@pytest.mark.parametrize("lease", [LONG, None])
def test_a_nack_puts_back_the_later_ones_of_its_key(group, lease):
    ids = send(group, "a1", "b1", "a2", "a3", "b2")
    with group.db.transaction():
        assert len(group.pull(10, lease)) == 5
        group.nack(ids["a2"], delay="0")
    assert sorted(row.body for row in group.pending() if row.state == "retrying") == ["a2", "a3"]
    if lease:
        assert group.take() == [] and group.ack(ids["a1"])
    assert attempts(group.pull()) == [("a2", 2), ("a3", 2)]


def test_a_nack_puts_back_what_was_pulled_behind_a_new_dead_letter(group):
    ids = send(group, "a1", "a2", "a3")
    with group.db.transaction():
        group.pull(2)
        group.nack(ids["a2"], dead=True)
        assert group.take() == ["a3"]
        group.nack(ids["a1"], delay="0")
    assert attempts(group.pull()) == [("a1", 2), ("a3", 2)]


def test_a_nack_puts_back_what_was_pulled_before_the_order_was_turned_on(group):
    group.alter("ordered_by_key", False)
    ids = send(group, "a1", "a2", "b1", "a3", "a4", "a5")
    with group.db.transaction():
        assert len(group.pull(5)) == 5
        group.alter("ordered_by_key", True)
        assert group.take() == ["a5"]
        with group.db.transaction(force_rollback=True):
            group.nack(ids["a1"], delay="0")
        group.nack(ids["a2"], delay="0")
    assert attempts(group.pull()) == [("a2", 2), ("a3", 2), ("a4", 2), ("a5", 2)]


@pytest.mark.parametrize("lease", [LONG, None])
def test_a_nack_puts_back_what_is_out_behind_a_redriven_message(group, peer, lease):
    ids = send(group, "a1", "a2", "a3")
    group.pull(2, LONG)
    group.nack(ids["a2"], dead=True)
    group.release(ids["a1"])
    with group.db.transaction():
        assert group.take(10, lease) == ["a1", "a3"]
        assert peer.redrive(ids["a2"])
        group.nack(ids["a1"], delay="0")
    assert attempts(group.pull()) == [("a1", 3), ("a2", 1), ("a3", 2)]


def test_a_redrive_between_two_pulls_of_a_transaction_holds_up_its_key(group, peer):
    ids = send(group, "a1", "a2", "a3", "a4", "b1")
    group.nack(group.pull(1, LONG)[0].id, dead=True)
    with group.db.transaction():
        assert group.take(1) == ["a2"]
        assert peer.redrive(ids["a1"]) and peer.take(1, LONG) == ["a1"]
        with group.db.transaction(force_rollback=True):
            assert group.take() == ["b1"]
        assert group.take() == ["b1"]
        assert peer.ack(ids["a1"])
        assert group.take() == ["a3", "a4"]


def test_a_retry_that_overtook_does_not_free_its_key_when_the_order_is_turned_on(group):
    group.alter("ordered_by_key", False)
    ids = send(group, "a1", "a2", "a3", "b1")
    group.pull(2, LONG)
    group.release(ids["a2"])
    with group.db.transaction():
        assert group.take(1) == ["a2"]
        group.alter("ordered_by_key", True)
        assert group.take() == ["b1"]
    assert group.ack(ids["a1"]) and group.take() == ["a3"]


@pytest.mark.parametrize("dead", [False, True])
@pytest.mark.parametrize("order", ["ordered_by_key", "ordered"])
def test_a_nack_puts_back_what_a_nack_before_the_order_left_out(group, order, dead):
    group.alter("ordered_by_key", False)
    ids = send(group, "a1", "a2", "a3")
    group.pull(3, LONG)
    with group.db.transaction():
        group.nack(ids["a2"], delay=LONG, dead=dead)
        group.alter(order, True)
        group.nack(ids["a1"], delay=LONG)
    assert group.states() == [("a1", "retrying"), ("a2", "dead" if dead else "retrying"), ("a3", "retrying")]


@pytest.mark.parametrize("retries, others", [(1, 9), (9, 1)])
def test_a_nack_puts_back_a_lease_that_had_overtaken_retries(group, retries, others):
    group.alter("ordered_by_key", False)
    failing = [f"a{n}" for n in range(retries)]
    ids = send(group, "a-first", *failing, *(f"b{n}" for n in range(others)), "a-last", "b-last")
    group.pull(100, LONG)
    for body in failing:
        group.nack(ids[body], delay=LONG)
    group.alter("ordered_by_key", True)
    group.nack(ids["a-first"], delay=LONG)
    assert group.states() == sorted((body, "retrying" if body[0] == "a" else "leased") for body in ids)


def test_a_retry_behind_its_key_is_not_due_on_a_standby(cluster):
    group = Group(cluster.connect()).create()
    group.alter("ordered_by_key", True)
    replica = Group(cluster.standby().connect())
    ids = send(group, "a1", "a2", "b1")
    group.pull(3, LONG)
    group.nack(ids["a1"], delay=LONG)
    wait_until(lambda: replica.summary().retrying == 2, "the standby to learn of the retries")
    assert replica.summary().oldest_due_age is None
    group.nack(ids["b1"], delay="0")
    wait_until(lambda: replica.summary().oldest_due_age, "the standby to show the retry that is due")


def test_a_retry_blocks_its_key_until_it_is_dead(group):
    ids = send(group, "a1", "a2")
    group.pull(2, LONG)
    group.nack(ids["a1"], delay=LONG)
    send(group, "a3", "b1")
    assert group.take() == ["b1"] and not group.wait(BRIEF) and group.summary().oldest_due_age is None
    group.seek(start="earliest")
    group.pull(1, LONG)
    assert group.take() == ["b1"]
    group.nack(ids["a1"], dead=True)
    assert group.take() == ["a2", "a3"]


def test_a_last_lease_that_runs_out_frees_its_key(group):
    group.subscribe(max_attempts=1)
    send(group, "a1", "a2")
    group.pull(1, "300 ms")
    group.pull()
    assert group.wait() and group.take() in (["a2"], [])
    assert bodies(group.dead_letters()) == ["a1"] and group.summary().lag == 0


def test_a_key_in_an_open_pull_is_out(group, peer, how):
    send(group, "a1", "a2", "b1")
    with group.undone(how):
        group.pull(1, LONG)
        assert peer.take(10, LONG) == ["b1"]
        waiting = in_background(peer.wait)
    assert waiting.result(PATIENCE) and peer.take(10, LONG) == ["a1", "a2"]


def test_so_is_a_retry_that_is_pulled_without_a_lease(group, peer):
    ids = send(group, "a1", "a2")
    group.pull(1, LONG)
    group.release(ids["a1"])
    with group.db.transaction():
        assert group.take(1) == ["a1"] and peer.take() == []
    assert peer.take() == ["a2"]


def test_expired_leases_come_again_in_order(group):
    texts = [f"a{number}" for number in range(20)]
    send(group, *texts)
    group.pull(19, BRIEF)
    assert [group.collect(1)[0].body for _ in texts] == texts


def test_messages_that_are_out_count_when_it_is_turned_on(group, peer):
    group.alter("ordered_by_key", False)
    ids = send(group, "a1", "a2", "a3")
    with peer.db.transaction():
        peer.pull(1, LONG)
        group.db.execute("SET lock_timeout = '50ms'")
        with raises("55P03"):
            group.alter("ordered_by_key", True)
    group.pull(1, LONG)
    group.alter("ordered_by_key", True)
    group.ack(ids["a2"])
    assert group.take() == []
    group.ack(ids["a1"])
    assert group.take() == ["a3"]


def test_turning_it_off_frees_everything_that_waited(group):
    ids = send(group, "a1", "a2", "a3")
    group.pull(2, LONG)
    group.nack(ids["a1"], delay=LONG)
    assert group.take() == []
    with group.undone():
        group.alter("ordered_by_key", False)
        assert group.take() == ["a2", "a3"]
    assert group.take() == []
    group.alter("ordered_by_key", False)
    assert group.take() == ["a2", "a3"]


def test_a_group_made_in_the_same_transaction_keeps_the_order(subscribe):
    send(subscribe("other"), "a1", "a2", "a3")
    group = Group(subscribe("third").db)
    with group.db.transaction():
        group.subscribe()
        group.alter("ordered_by_key", True)
        assert group.take(2, LONG) == ["a1", "a2"] and group.take(2, LONG) == []


def test_a_long_backlog_behind_one_key_is_small_and_stays_unread(make_cluster):
    cluster = make_cluster({"mqstore.max_pending": 10}, tiny=False)
    group = Group(cluster.connect()).create()
    group.alter("ordered_by_key", True)
    first = send(group, "a")["a"]
    group.pull(1, LONG)
    cluster.execute("SELECT count(mq_send('t', n::text, key => CASE n % 2 WHEN 0 THEN 'a' ELSE n::text END)) "
                    "FROM generate_series(1, 40000) n")
    assert len(group.drain()) == 20000
    assert cluster.value("SELECT memory_topics + memory_pending FROM mq_status") < 100_000
    cluster.restart("kill")
    group = Group(cluster.connect())
    assert group.take() == [] and group.summary().lag == 20000
    group.ack(first)
    assert bodies(group.drain()) == [str(number) for number in range(2, 40001, 2)]
    wait_until(lambda: cluster.value("SELECT memory_pending FROM mq_status") == 0)


def test_a_nack_does_not_bring_back_a_message_that_was_deleted(group):
    ids = send(group, "a1", "a2", "a3")
    with group.db.transaction():
        group.pull()
        group.db.execute("DELETE FROM mq.t WHERE id = %s", [ids["a2"]])
        group.nack(ids["a1"], delay="0")
    assert group.summary().retrying == 2 and group.take() == ["a1", "a3"]


@pytest.mark.parametrize("skip", ["SELECT mq_seek('t', 'g', start => 'latest')", "TRUNCATE mq.t"])
def test_a_wait_sleeps_once_what_waited_for_its_key_is_skipped(group, skip):
    ids = send(group, "a1", "a2")
    assert group.take(1, LONG) == ["a1"] and group.take() == []
    group.db.execute(skip)
    group.ack(ids["a1"])
    group.db.execute("SELECT mq_expire()")
    assert group.take() == [] and not group.wait(BRIEF)
    send(group, "a3")
    assert group.wait() and group.take() == ["a3"]


@pytest.mark.parametrize("skip", ["SELECT mq_seek('t', 'g', start => 'latest')", "TRUNCATE mq.t"])
def test_skipping_what_waited_for_its_key_frees_its_memory(cluster, skip):
    group = Group(cluster.connect()).create(queues=2)
    group.alter("ordered_by_key", True)
    send(group, *(f"{key}{turn}" for turn in range(2) for key in "abcdefgh"))
    leases = [group.pull(1, LONG)[0] for _ in range(8)]
    assert group.take() == []
    group.db.execute(skip)
    for lease in leases:
        group.ack(lease.id)
    wait_until(lambda: cluster.value("SELECT memory_pending FROM mq_status") == 0, "the memory to be freed")


def test_a_wait_sleeps_while_a_free_key_is_behind_a_message_that_cannot_be_parked(make_cluster):
    cluster = make_cluster({"mqstore.shared_memory": "1MB"}, tiny=False)
    group = Group(cluster.connect()).create()
    group.alter("ordered_by_key", True)
    ids = send(group, "a1", "a2", "b1", "b2")
    group.nack(group.pull(1, LONG)[0].id, dead=True)
    peer = Group(cluster.connect())
    with peer.undone():
        assert peer.take(1, LONG) == ["a2"]
        assert group.take(1, LONG) == ["b1"] and group.take() == []
    group.redrive(ids["a1"])
    assert group.take(1, LONG) == ["a1"]
    filler = Group(cluster.connect(), topic="filler").create()
    filler.send(*["x"] * 6000)
    filler.pull(6000, LONG)
    group.ack(ids["b1"])
    assert group.take() == [] and not group.wait(BRIEF)
    group.ack(ids["a1"])
    assert group.wait() and group.take() == ["a2", "b2"]


def test_a_cancelled_pull_loses_nothing_while_the_order_is_briefly_off(make_cluster):
    group = Group(make_cluster(tiny=False).connect()).create()
    group.alter("ordered_by_key", True)
    send(group, *(f"{chr(0x4e00 + key)}{turn}" for turn in range(2) for key in range(8000)))
    leases = group.pull(8000, LONG)
    assert group.take() == []
    for milliseconds in (1, 2):
        assert group.take() == []
        with group.undone(), contextlib.suppress(QueryCanceled):
            group.alter("ordered_by_key", False)
            group.db.execute(f"SET LOCAL statement_timeout = {milliseconds}; SELECT mq_pull('t', 'g', 1); "
                             "RESET statement_timeout")
    group.db.execute("SELECT count(mq_ack('t', 'g', id)) FROM unnest(%s::uuid[]) id", [[row.id for row in leases]])
    assert len(group.drain()) == 8000


def test_with_little_memory_pulls_are_shorter_and_a_wait_sleeps(make_cluster):
    cluster = make_cluster({"mqstore.shared_memory": "1MB"}, tiny=False)
    group = Group(cluster.connect()).create()
    group.alter("ordered_by_key", True)
    fill = "SELECT count(mq_send('t', 'x', key => n)) FROM generate_series(1, 6000) n"
    count = "SELECT count(*) FROM mq_pull('t', 'g', 6000)"
    cluster.execute(fill)
    assert cluster.value(count) == 6000

    # Beside a pending message, each key that is pulled takes memory.
    [leased] = group.lease("leased")
    cluster.execute(fill)
    assert 0 < cluster.value(count) < 6000
    cluster.execute(count)
    assert group.ack(leased)

    ids = send(group, "a1", "a2")
    assert group.take(1, LONG) == ["a1"]
    other = Group(cluster.connect(), "other").create()
    other.pull(6000, LONG)
    assert group.take() == [] and not group.wait(BRIEF)
    waiting = blocked(other.db, group, "wait")
    group.on(other.db).ack(ids["a1"])
    assert waiting.result(PATIENCE) and group.take() == ["a2"]


@pytest.mark.parametrize("seed", range(2))
def test_backlogs_of_a_few_keys_drain_in_order_among_open_pulls(group, connect, seed):
    """Each key's backlog spans many windows of offsets. A pull is empty only if every key is out or done."""
    chance = random.Random(seed)
    texts = [f"{chance.choice('aaabbcd')}{number}" for number in range(3000)]
    send(group, *texts)
    left = {key: [text for text in texts if text[0] == key] for key in "abcd"}
    members = {Group(connect()): [] for _ in range(3)}
    while any(left.values()):
        member, rows = chance.choice(list(members.items()))
        if not rows:
            out = {row.body[0] for held in members.values() for row in held}
            member.db.execute("BEGIN")
            rows += member.pull(chance.choice([1, 3, 40]), LONG)
            assert bool(rows) == any(left[key] for key in set(left) - out)
            for key in left:
                got = [text for text in bodies(rows) if text[0] == key]
                assert got == ([] if key in out else left[key][:len(got)])
            if not rows:
                member.db.execute("COMMIT")
            continue
        if chance.random() < 0.3:
            member.db.execute("ROLLBACK")
        else:
            member.db.execute("SELECT mq_ack('t', 'g', id) FROM unnest(%s::uuid[]) id", [[row.id for row in rows]])
            member.db.execute("COMMIT")
            for row in rows:
                left[row.body[0]].remove(row.body)
        rows.clear()
    assert group.summary().lag == 0 and not group.wait(BRIEF)
