"""mq_seek."""

import pytest
from consuming import BRIEF, LONG, PATIENCE, Group, attempts, blocked, bodies
from harness import raises


def test_start_replays_or_skips_for_this_group_only(subscribe):
    group, other = subscribe(queues=2), subscribe("other", queues=2)
    group.send("1", "2")
    group.seek(start="latest")
    assert (group.take(), group.summary().lag, len(other.drain())) == ([], 0, 2)
    group.seek(start="earliest")
    assert (group.summary().lag, sorted(bodies(group.drain())), other.take()) == (2, ["1", "2"], [])


def test_since_is_inclusive(subscribe):
    group = subscribe(queues=2)
    for number in range(6):
        group.send(str(number), queue=number % 2)
    stored = group.stored()
    for since, expected in ((stored[3].stored_at, "345"), ("2001-01-01", "012345"), (group.now() + LONG, ""),
                            ("-infinity", "012345"), ("infinity", "")):
        group.seek(since=since)
        assert sorted(bodies(group.drain())) == list(expected), since


def test_one_queue(subscribe):
    group = subscribe(queues=2)
    group.send("a0", "a1", "a2", queue=0)
    group.send("b0", queue=1)
    group.drain()
    group.seek(queue=0, to_offset=1)
    assert group.take() == ["a1", "a2"]
    group.seek(queue=1, start="earliest")
    assert group.take() == ["b0"]
    group.seek(queue=0, to_offset=3)
    assert group.take() == []


def test_bad_arguments(group):
    group.send("1", "2")
    for arguments in ({}, {"queue": 0}, {"start": "earliest", "since": "2001-01-01"}, {"start": "middle"},
                      {"start": "latest", "queue": 0, "to_offset": 0}, {"to_offset": 0}, {"queue": 1, "to_offset": 0},
                      {"queue": 0, "to_offset": 3}, {"queue": 0, "to_offset": -1}, {"queue": -1, "start": "latest"}):
        with raises("22023"):
            group.seek(**arguments)
    assert group.take() == ["1", "2"]


def test_pending_messages_that_will_be_replayed_are_dropped(group):
    ids = group.lease("0", "1", "2", "3", "4", "5")
    for index in (1, 4):
        group.nack(ids[index], delay=LONG)
    for index in (2, 5):
        group.nack(ids[index], dead=True)
    group.seek(queue=0, to_offset=3)
    assert group.states() == [("0", "leased"), ("1", "retrying"), ("2", "dead")]
    assert not group.ack(ids[3])
    assert attempts(group.pull()) == [("3", 1), ("4", 1), ("5", 1)]


def test_skipping_keeps_pending_messages(group):
    (leased,) = group.lease("leased")
    group.send("skipped")
    group.seek(start="latest")
    assert (group.take(), group.ack(leased)) == ([], True)


def test_undone_seek(group, peer, how):
    group.lease("leased")
    group.send("unread")
    for start, found in (("earliest", ["leased", "unread"]), ("latest", [])):
        with group.undone(how):
            group.seek(start=start)
            assert group.take() == found
    assert (peer.states(), peer.take()) == ([("leased", "leased")], ["unread"])


def test_lease_seek_and_lease_again_in_one_transaction(group):
    group.send("1", "2", "3")
    with group.db.transaction():
        assert group.take(3, LONG) == ["1", "2", "3"]
        group.seek(start="earliest")
        assert group.take(1, LONG) == ["1"]
    assert (group.states(), group.take()) == ([("1", "leased")], ["2", "3"])


def test_what_was_pulled_before_a_seek_back_is_no_longer_in_hand(group):
    (message_id,) = group.lease("m", lease=BRIEF)
    with group.db.transaction():
        assert attempts(group.collect(1)) == [("m", 2)]
        group.seek(start="earliest")
        assert attempts(group.pull(1, LONG)) == [("m", 1)]
        assert group.ack(message_id)
        assert not group.nack(message_id, attempt=2)
    assert group.pending() == []


def test_seek_on_a_topic_created_in_the_same_transaction(db):
    with db.transaction():
        group = Group(db).create()
        group.seek(start="latest")
        group.send("m")
    assert group.take() == ["m"]


@pytest.mark.parametrize("lease", [None, LONG])
def test_it_waits_for_a_claim_and_then_wins(group, peer, lease):
    group.send("1", "2")
    with group.db.transaction():
        assert group.take(1, lease) == ["1"]
        seek = blocked(group.db, peer, "seek", start="earliest")
    seek.result(PATIENCE)
    assert (group.pending(), group.take()) == ([], ["1", "2"])


def test_an_open_nack_does_not_outlive_a_seek(group, peer):
    (message_id,) = group.lease("m")
    with group.db.transaction():
        group.nack(message_id, delay="0")
        seek = blocked(group.db, peer, "seek", start="earliest")
    seek.result(PATIENCE)
    assert (attempts(group.drain()), group.pending()) == ([("m", 1)], [])


def test_a_pull_during_an_open_seek_starts_from_the_new_position(group, peer):
    group.lease("retry", lease=BRIEF)
    group.send("unread")
    with group.db.transaction():
        group.seek(start="earliest")
        pull = blocked(group.db, peer, "pull")
    assert attempts(pull.result(PATIENCE)) == [("retry", 1), ("unread", 1)]


def test_latest_does_not_skip_a_message_that_commits_afterwards(group, peer):
    with peer.db.transaction():
        peer.send("open")
        group.seek(start="latest")
    assert group.take() == ["open"]
