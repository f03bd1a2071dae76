"""mq_nack, the retry ladder, and dead letters."""

import uuid
from datetime import timedelta

from consuming import BRIEF, LONG, PATIENCE, Group, attempts, blocked, bodies
from harness import raises, wait_until


def test_nack_of_a_leased_message(subscribe, peer):
    group, other = subscribe(), subscribe("other")
    (message_id,) = group.lease("m")
    before = group.now()
    assert peer.nack(message_id, delay=2 * LONG, reason="busy", attempt=1)
    (row,) = group.pending()
    assert (row.state, row.reason, row.id) == ("retrying", "busy", message_id)
    assert before + 2 * LONG <= row.due_at <= group.now() + 2 * LONG
    assert (group.take(), group.summary().retrying, group.summary().leased) == ([], 1, 0)
    assert (attempts(other.pull()), other.pending()) == ([("m", 1)], [])


def test_nack_of_a_message_pulled_in_this_transaction_spares_the_others(subscribe):
    group, other = subscribe(), subscribe("other")
    ids = group.send("1", "2", "3")
    other.drain()
    with group.db.transaction():
        first = group.pull()
        assert group.nack(ids[1], delay=BRIEF)
    assert group.collect(1) == [first[1]._replace(attempt=2)]
    assert (group.take(), group.pending(), other.take(), len(group.stored())) == ([], [], [], 3)


def test_nack_in_the_statement_that_pulls(group):
    group.send("good", "bad", "good")
    group.db.execute("SELECT mq_nack('t', 'g', id, delay => '1 h') FROM mq_pull('t', 'g') WHERE body = 'bad'")
    assert (group.states(), group.take()) == ([("bad", "retrying")], [])


def test_nack_of_any_other_message(group, peer):
    (done,) = group.send("done")
    group.pull()
    (retrying,) = group.lease("retrying")
    group.nack(retrying, delay=LONG)
    (dead,) = group.bury("dead")
    (theirs,) = group.send("theirs")
    with peer.undone():
        peer.pull()
        (unread,) = group.send("unread")
        for message_id in (uuid.uuid4(), done, retrying, dead, theirs, unread):
            assert group.nack(message_id, attempt=1) is False
            with raises("55000", str(message_id)):
                group.nack(message_id)


def test_a_pull_undone_by_a_savepoint_cannot_be_nacked(group):
    (message_id,) = group.send("m")
    with group.db.transaction():
        with group.db.transaction(force_rollback=True):
            group.pull()
        assert group.nack(message_id, attempt=1) is False
    assert (group.pending(), group.take()) == ([], ["m"])


def test_a_second_nack_in_one_transaction_finds_nothing(group):
    (message_id,) = group.send("m")
    with group.db.transaction():
        group.pull()
        assert [group.nack(message_id, delay=LONG, attempt=n) for n in (2, 1, 1)] == [False, True, False]
    assert group.states() == [("m", "retrying")]


def test_undone_nack(group, peer, how):
    (leased,) = group.lease("leased")
    (pulled,) = group.send("pulled")
    with group.undone(how):
        group.pull()
        assert group.nack(leased, dead=True) and group.nack(pulled, delay=LONG)
    assert (peer.states(), attempts(peer.pull())) == ([("leased", "leased")], [("pulled", 1)])
    assert peer.ack(leased, attempt=1)


def test_a_savepoint_undoes_the_nack_but_not_the_pull(group):
    first, second = group.send("1", "2")
    with group.db.transaction():
        group.pull()
        with group.db.transaction(force_rollback=True):
            assert group.nack(first) and group.nack(second)
        assert group.nack(second, dead=True)
    assert (group.states(), group.take()) == ([("2", "dead")], [])


def delay_chosen_at(group, attempt):
    """Brings a new message to that attempt, nacks it, and returns bounds on the delay that it was given."""
    (message_id,) = group.lease("m")
    for _ in range(attempt - 1):
        group.nack(message_id, delay="0")
        group.collect(1, lease=LONG)
    before = group.now()
    assert group.nack(message_id, attempt=attempt)
    (row,) = [row for row in group.pending() if row.id == message_id]
    group.seek(start="earliest")
    group.drain()
    return row.state == "retrying" and (row.due_at - group.now(), row.due_at - before)


def test_the_default_ladder_ends_in_a_dead_letter_at_attempt_17(group):
    for attempt, seconds in ((1, 10), (2, 30), (3, 60), (12, 600), (13, 1200), (16, 7200)):
        low, high = delay_chosen_at(group, attempt)
        assert low <= timedelta(seconds=seconds) <= high, attempt
    assert delay_chosen_at(group, 17) is False


def test_the_last_delay_repeats(subscribe):
    group = subscribe(retry_delays=[LONG, 3 * LONG])
    for attempt, delay in ((1, LONG), (2, 3 * LONG), (5, 3 * LONG)):
        low, high = delay_chosen_at(group, attempt)
        assert low <= delay <= high, attempt


def test_nacks_and_leases_that_run_out_both_count_as_attempts(subscribe):
    group = subscribe(max_attempts=3, retry_delays=[BRIEF])
    (message_id,) = group.lease("m", lease=BRIEF, key="k")
    with group.db.transaction():
        assert attempts(group.collect(1)) == [("m", 2)]
        group.nack(message_id, reason="second")
    assert attempts(group.collect(1, lease=LONG)) == [("m", 3)]
    group.nack(message_id, reason="third")
    (letter,) = group.dead_letters()
    assert (letter.id, letter.body, letter.key, letter.attempt, letter.reason) == (message_id, "m", "k", 3, "third")
    assert (group.take(), group.states(), group.summary().dead) == ([], [("m", "dead")], 1)


def test_the_last_lease_running_out_makes_a_dead_letter(subscribe):
    group = subscribe(max_attempts=2)
    (message_id,) = group.lease("m", lease=BRIEF)
    group.collect(1, lease=BRIEF)
    assert attempts(wait_until(group.dead_letters)) == [("m", 2)]
    assert (group.take(), group.extend(message_id, LONG), group.summary().dead) == ([], False, 1)
    assert group.redrive(message_id) and not group.ack(message_id)
    assert attempts(group.pull()) == [("m", 1)]


def test_the_last_lease_can_still_be_extended_and_acknowledged(subscribe):
    group = subscribe(max_attempts=1)
    (message_id,) = group.lease("m")
    assert (group.states(), group.dead_letters()) == ([("m", "leased")], [])
    assert group.extend(message_id, LONG) and group.ack(message_id)
    assert group.pending() == []


def test_redrive_starts_again_from_attempt_1_for_this_group_only(subscribe):
    group, other = subscribe(max_attempts=2), subscribe("other")
    (message_id,) = group.lease("m", lease=BRIEF)
    other.drain()
    group.collect(1, lease=LONG)
    group.nack(message_id)
    assert (other.dead_letters(), other.redrive(message_id)) == ([], False)
    assert (group.redrive(message_id), group.redrive(message_id), group.dead_letters()) == (True, False, [])
    assert attempts(group.pull(1, BRIEF)) == [("m", 1)]
    assert attempts(group.collect(1)) == [("m", 2)]
    assert other.take() == []


def test_discard_forgets_the_letter_and_keeps_the_message(group):
    first, _ = group.bury("1", "2")
    assert (group.discard(first), group.discard(first), group.redrive(first)) == (True, False, False)
    assert (bodies(group.dead_letters()), group.take(), bodies(group.stored())) == (["2"], [], ["1", "2"])


def test_redrive_and_discard_touch_only_dead_letters(group):
    leased, retrying = group.lease("leased", "retrying")
    group.nack(retrying, delay=LONG)
    for message_id in (leased, retrying, uuid.uuid4()):
        assert (group.redrive(message_id), group.discard(message_id)) == (False, False)
    assert group.states() == [("leased", "leased"), ("retrying", "retrying")]


def test_redrive_all_in_one_statement(group):
    texts = [f"{number:03}" for number in range(100)]
    group.bury(*texts)
    assert group.db.value("SELECT count(*) FROM mq_dead_letters('t', 'g') WHERE mq_redrive('t', 'g', id)") == 100
    assert sorted(bodies(group.drain())) == texts


def test_undone_redrive_and_discard(group, peer, how):
    first, second = group.bury("1", "2")
    before = group.dead_letters()
    with group.undone(how):
        assert group.redrive(first) and group.discard(second)
        assert (peer.take(), peer.dead_letters()) == ([], before)
    assert (group.take(), group.dead_letters()) == ([], before)


def test_redrive_against_discard(group, peer):
    (message_id,) = group.bury("m")
    with group.db.transaction():
        assert group.redrive(message_id)
        discard = blocked(group.db, peer, "discard", message_id)
    assert discard.result(PATIENCE) is False
    assert peer.take() == ["m"]


def test_retries_are_not_starved_by_new_messages(group):
    group.nack(*group.lease("retry"), delay="0")
    group.send(*["new"] * 100)
    assert "retry" in [body for _ in range(10) for body in group.take(1)]


def test_binary_bodies_and_long_reasons(group):
    message_id = group.db.value("SELECT mq_send('t', %s::bytea)", [b"\0\xff"])
    group.pull(1, LONG)
    assert group.nack(message_id, dead=True, reason="订" * 100_000)
    (letter,) = group.dead_letters()
    assert (letter.body, letter.body_bytes, set(letter.reason)) == (None, b"\0\xff", {"订"})


def test_pending_for_the_whole_topic(subscribe):
    group, other = subscribe(), subscribe("other")
    Group(group.db, topic="elsewhere").create().lease("elsewhere")
    group.lease("m")
    other.nack(other.pull(1, LONG)[0].id, dead=True)
    group.send("later", delay=LONG)
    assert group.db.rows("SELECT state, consumer_group, body FROM mq_pending('t') ORDER BY 1") == [
        ("dead", "other", "m"), ("delayed", None, "later"), ("leased", "g", "m")]
    assert {row.consumer_group for row in group.rows("mq_pending")} <= {"g", None}
