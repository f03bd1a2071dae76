"""Waiting for several topics, and many waiters for one."""

from concurrent.futures import FIRST_COMPLETED, wait

import pytest

from consuming import LONG, PATIENCE, Group, in_background
from harness import raises, wait_until

WAIT = "SELECT mq_wait_any(%s, 'g', %s)"


@pytest.fixture
def topics(db):
    return {name: Group(db, topic=name).create() for name in ("high", "low")}


def all_asleep(db, count):
    wait_until(lambda: db.value("SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() "
                                "AND wait_event_type = 'Extension' AND query LIKE '%mq_wait%'") == count)


def test_the_order_of_the_array_is_a_priority(db, topics):
    assert db.value(WAIT, [list(topics), "1 ms"]) is None
    topics["low"].send("x")
    assert db.value(WAIT, [list(topics), "0"]) == "low"
    topics["high"].send("x")
    assert (db.value(WAIT, [["high", "low"], "0"]), db.value(WAIT, [["low", "high"], "0"])) == ("high", "low")


@pytest.mark.parametrize("cause", ["send", "delay", "lease"])
def test_any_of_them_ends_the_wait(db, topics, peer, cause):
    if cause == "lease":
        topics["low"].lease("x", lease="300 ms")
    waiting = in_background(peer.db.value, WAIT, [list(topics), LONG])
    if cause != "lease":
        all_asleep(db, 1)
        topics["low"].send("x", delay="50 ms" if cause == "delay" else None)
    assert waiting.result(PATIENCE) == "low"


@pytest.mark.parametrize("names, sqlstate", [(None, "22004"), ([], "22023"), (["high", None], "22004"),
                                             (["high", "missing"], "42704"), (["high"] * 1001, "54000")])
def test_bad_arguments_fail_even_if_the_first_topic_is_ready(db, topics, names, sqlstate):
    topics["high"].send("x")
    with raises(sqlstate):
        db.execute(WAIT, [names, "0"])


def test_a_wait_on_a_thousand_topics_keeps_no_lock(make_cluster):
    cluster = make_cluster(tiny=False)
    db = cluster.connect()
    names = [f"t{number}" for number in range(1000)]
    db.execute("SELECT mq_create_topic(t, 1), mq_subscribe(t, 'g') FROM unnest(%s::text[]) t", [names])
    waiting = in_background(cluster.connect().value, WAIT, [names, LONG])
    all_asleep(db, 1)
    assert db.value("SELECT count(*) FROM pg_locks") < 20
    db.execute("SELECT mq_send('t999', 'x')")
    assert waiting.result(PATIENCE) == "t999"


def test_a_waiter_that_does_not_pull_keeps_no_other_asleep(group, connect):
    waits = [in_background(Group(connect()).wait) for _ in range(8)]
    all_asleep(group.db, 8)
    group.send("x")
    assert all(waiting.result(PATIENCE) for waiting in waits)


def test_each_message_finds_a_waiter_while_the_others_keep_their_transactions_open(group, connect):
    def work(member):
        while member.wait():
            member.db.execute("BEGIN")
            if taken := member.take(1, LONG):
                return taken[0]
            member.db.execute("ROLLBACK")

    workers = [in_background(work, Group(connect())) for _ in range(6)]
    all_asleep(group.db, 6)
    group.send(*"abcdef")
    assert sorted(worker.result(PATIENCE) for worker in workers) == list("abcdef")


def test_a_due_time_is_not_lost_with_the_waiter_who_knew_of_it(group, connect):
    members = [Group(connect()) for _ in range(2)]
    waits = []
    for member in members:
        waits.append(in_background(member.wait))
        all_asleep(group.db, len(waits))
    with group.db.transaction():
        group.db.execute("SELECT pg_cancel_backend(%s)", [members[1].db.info.backend_pid])
        group.send("x", delay="100 ms")
    assert wait(waits, PATIENCE, FIRST_COMPLETED).done and waits[0].result(PATIENCE)


def test_a_locked_topic_holds_up_no_wait(db, topics, connect):
    alone = in_background(Group(connect(), topic="low").wait, LONG)
    all_asleep(db, 1)
    both = in_background(connect().value, WAIT, [list(topics), LONG])
    all_asleep(db, 2)
    owner = connect()
    with owner.transaction():
        owner.execute("TRUNCATE mq.high")
        topics["low"].send("x")
        assert alone.result(5) and both.result(PATIENCE) == "low"
        assert not topics["high"].wait("1 ms")
