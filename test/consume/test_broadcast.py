"""Groups with broadcast => true, and mq_drop_consumer."""

import pytest
from consuming import LONG, Group, bodies
from harness import raises, wait_until


@pytest.fixture
def group(subscribe):
    return subscribe(broadcast=True)


def positions(group):
    return {row.consumer: row.next_offset for row in group.offsets() if row.consumer is not None}


def test_each_consumer_gets_everything_at_its_own_pace(group):
    group.send("1", "2", "3")
    assert (group.take(1, consumer="a"), group.take(consumer="b")) == (["1"], ["1", "2", "3"])
    assert positions(group) == {"a": 1, "b": 3}
    assert (group.take(consumer="a"), group.take(consumer="b")) == (["2", "3"], [])


def test_claims_are_per_consumer(group, peer):
    group.send("m")
    with group.db.transaction():
        assert group.take(consumer="a") == ["m"]
        assert (peer.take(consumer="a"), peer.take(consumer="b")) == ([], ["m"])
    assert peer.take(consumer="a") == []


def test_start_latest_holds_for_each_new_consumer_from_its_first_pull(subscribe, peer):
    group = subscribe(queues=2, broadcast=True, start="latest")
    group.send("before a", "before a")
    assert group.take(consumer="a") == []
    group.send("before b", "before b")
    assert group.take(consumer="b") == []
    group.send("last")
    assert sorted(bodies(peer.drain(consumer="a"))) == ["before b", "before b", "last"]
    assert bodies(peer.drain(consumer="b")) == ["last"]


def test_the_filter_is_the_groups(subscribe):
    group = subscribe(broadcast=True, tags=["a"])
    group.send("a", tag="a")
    group.send("b", tag="b")
    assert group.take(consumer="x") == group.take(consumer="y") == ["a"]


def test_what_a_broadcast_group_refuses(group, subscribe):
    (message_id,) = group.send("m")
    with raises("22004", "consumer"):
        group.pull()
    with raises("0A000"):
        group.pull(1, LONG, "a")
    with raises("0A000"), group.db.transaction():
        group.pull(consumer="a")
        group.nack(message_id)
    with raises("0A000"):
        group.subscribe(broadcast=False)
    with raises("0A000"):
        subscribe("shared").subscribe(broadcast=True)
    assert not group.subscribe(broadcast=True)
    assert group.take(consumer="a") == ["m"]


def test_outside_a_broadcast_group_the_consumer_is_only_a_label(subscribe):
    group = subscribe("shared")
    group.send("1", "2")
    assert (group.take(1, consumer="a"), group.take(consumer="b")) == (["1"], ["2"])
    assert not group.call("mq_drop_consumer", "a")


def test_an_undone_first_pull_leaves_no_consumer(group, how):
    group.send("m")
    with group.undone(how):
        assert group.take(consumer="a") == ["m"]
    assert positions(group) == {}
    assert not group.call("mq_drop_consumer", "a")
    assert group.take(consumer="a") == ["m"]


def test_a_dropped_consumer_starts_afresh(group, peer):
    group.send("m")
    assert peer.take(consumer="a") == peer.take(consumer="b") == ["m"]
    assert [group.call("mq_drop_consumer", "a") for _ in range(2)] == [True, False]
    assert positions(group) == {"b": 1}
    assert (peer.take(consumer="a"), peer.take(consumer="b")) == (["m"], [])


def test_undone_drop(group, how):
    group.send("m")
    group.pull(consumer="a")
    with group.undone(how):
        assert group.call("mq_drop_consumer", "a")
    assert (positions(group), group.take(consumer="a")) == ({"a": 1}, [])


def test_drop_and_pull_in_one_transaction(group):
    group.send("1", "2", "3")
    group.pull(2, consumer="a")
    with group.db.transaction():
        assert group.call("mq_drop_consumer", "a")
        assert group.take(1, consumer="a") == ["1"]
    assert group.take(consumer="a") == ["2", "3"]


def test_a_consumer_goes_with_its_group_though_the_transaction_has_pulled_for_it(cluster):
    group = Group(cluster.connect()).create(broadcast=True)
    group.send("1", "2", "3")
    group.pull(1, consumer="old")
    with group.db.transaction():
        group.pull(1, consumer="old")
        group.db.execute("DECLARE c CURSOR FOR SELECT body FROM mq_pull('t', 'g', consumer => 'new')")
        assert group.db.column("FETCH 1 c") == ["1"]
        assert group.call("mq_unsubscribe")
        rest = group.db.column("FETCH ALL c")
    wait_until(lambda: cluster.value("SELECT memory_consumers FROM mq_status") == 0)
    assert rest == []


def test_seek_moves_one_consumer_or_all(group):
    group.send("m")
    assert group.take(consumer="a") == group.take(consumer="b") == ["m"]
    group.seek(start="earliest", consumer="a")
    assert (group.take(consumer="a"), group.take(consumer="b")) == (["m"], [])
    group.seek(start="earliest")
    assert group.take(consumer="a") == group.take(consumer="b") == ["m"]


def test_a_consumer_that_joins_during_a_pause_misses_nothing(subscribe):
    group = subscribe(broadcast=True, start="latest")
    group.alter("paused", True)
    assert group.wait("0", consumer="a") and group.take(consumer="a") == []
    group.send("m")
    assert not group.wait("0", consumer="a") and group.take(consumer="a") == []
    group.alter("paused", False)
    assert group.take(consumer="a") == ["m"]
