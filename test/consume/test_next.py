"""mq_next, and acks that come late."""

import pytest

from consuming import BRIEF, LONG, attempts, bodies
from harness import raises, wait_until


def next_jobs(group, done=(), fence=True, **named):
    return group.rows("mq_next", LONG, [job.id for job in done] or None,
                      (fence and [job.attempt for job in done]) or None, **named)


def test_a_worker_is_one_statement(group):
    group.send("1", "2", "3")
    seen, jobs = [], []
    while jobs := next_jobs(group, jobs):
        assert group.states() == [(jobs[0].body, "leased")]
        seen += bodies(jobs)
    assert (seen, group.pending(), group.summary().lag) == (["1", "2", "3"], [], 0)


def test_it_takes_batches_and_names_its_consumer(group):
    group.send(*"12345")
    first = next_jobs(group, max_messages=3, consumer="me")
    assert bodies(next_jobs(group, first[:2], fence=False, max_messages=3)) == ["4", "5"]
    assert [body for body, _ in group.states()] == ["3", "4", "5"]
    assert group.db.value("SELECT consumer FROM mq_trace('t', %s)", [first[2].id]) == "me"


def test_an_ack_that_would_be_false_is_passed_over(group):
    group.send("1", "2")
    [stale] = next_jobs(group)
    group.release(stale.id)
    assert attempts(next_jobs(group)) == [("1", 2)]
    assert bodies(next_jobs(group, [stale, stale])) == ["2"]
    assert group.states() == [("1", "leased"), ("2", "leased")]


def test_acks_and_leases_roll_back_together(group, how):
    group.send("1", "2")
    jobs = next_jobs(group)
    with group.undone(how):
        assert bodies(next_jobs(group, jobs)) == ["2"]
    assert (group.states(), group.summary().lag) == ([("1", "leased")], 1)


@pytest.mark.parametrize("order", ["ordered", "ordered_by_key"])
def test_the_ack_frees_the_next_message_in_order(group, order):
    group.alter(order, True)
    group.send("1", "2", "3", key="k")
    jobs = next_jobs(group)
    for body in "23":
        assert next_jobs(group) == []
        jobs = next_jobs(group, jobs)
        assert bodies(jobs) == [body]


def test_a_paused_group_takes_the_acks(group):
    group.send("1", "2")
    jobs = next_jobs(group)
    group.alter("paused", True)
    assert (next_jobs(group, jobs), group.pending()) == ([], [])


@pytest.mark.parametrize("arguments, sqlstate", [
    ("'g', NULL", "22004"), ("'g', '0'", "22023"), ("'g', '1 h', ARRAY[{id}], '{{1,1}}'", "22023"),
    ("'g', '1 h', NULL, '{{1}}'", "22023"), ("'g', '1 h', ARRAY[{id}], '{{}}'", "22023"),
    ("'g', '1 h', ARRAY[{id}, NULL]", "22004"), ("'g', '1 h', ARRAY[{id}], '{{0}}'", "22023"),
    ("'g', '1 h', ARRAY[{id}], max_messages => 0", "22023"), ("'none', '1 h'", "42704"),
    ("'all', '1 h', consumer => 'c'", "0A000")])
def test_bad_arguments(subscribe, arguments, sqlstate):
    group = subscribe()
    subscribe("all", broadcast=True)
    [leased] = group.lease("m")
    with raises(sqlstate):
        group.db.execute("SELECT * FROM mq_next('t', " + arguments.format(id=f"'{leased}'::uuid") + ")")
    assert group.states() == [("m", "leased")]


@pytest.mark.parametrize("max_attempts, state", [(17, "retrying"), (1, "dead")])
@pytest.mark.parametrize("fence", [None, 1])
def test_a_late_ack_counts(subscribe, max_attempts, state, fence):
    group = subscribe(max_attempts=max_attempts)
    [late] = group.lease("m", lease=BRIEF)
    wait_until(lambda: group.states() == [("m", state)])
    assert not group.ack(late, attempt=2)
    assert group.ack(late, attempt=fence) and not group.ack(late, attempt=fence)
    assert (group.pending(), group.take()) == ([], [])


def test_but_not_once_the_message_was_delivered_again(group):
    [late] = group.lease("m", lease=BRIEF)
    assert attempts(group.collect(1, lease=LONG)) == [("m", 2)]
    assert not group.ack(late, attempt=1)
    group.nack(late)
    assert not group.ack(late) and group.states() == [("m", "retrying")]


@pytest.mark.parametrize("call, left", [("redrive", [("m", "retrying")]), ("discard", [])])
def test_a_late_ack_is_false_after_a_redrive_or_discard(subscribe, call, left):
    group = subscribe(max_attempts=1)
    [late] = group.lease("m", lease=BRIEF)
    wait_until(lambda: getattr(group, call)(late))
    assert not group.ack(late) and group.states() == left


def test_a_late_ack_counts_after_a_delivery_that_was_undone(group, how):
    [late] = group.lease("m", lease=BRIEF)
    with group.undone(how):
        assert attempts(group.collect(1, lease=LONG)) == [("m", 2)]
    assert group.ack(late, attempt=1) and group.pending() == []


def test_a_late_ack_counts_after_a_crash(cluster):
    cluster.execute("SELECT mq_create_topic('t'), mq_subscribe('t', 'g'), mq_send('t', 'm')")
    late = cluster.value("SELECT id FROM mq_next('t', 'g', '1 ms')")
    cluster.restart("kill")
    assert cluster.rows("SELECT * FROM mq_next('t', 'g', '1 h', ARRAY[%s], '{1}')", [late]) == []
    assert cluster.rows("SELECT * FROM mq_pending('t')") == []
