"""mq_peek shows what a group has yet to get, and changes nothing."""

import random
from datetime import timedelta

import pytest
from consuming import BRIEF, LONG, Group, attempts, bodies
from harness import raises, wait_until

NOW = timedelta()


def peek(group, *arguments, **named):
    return bodies(group.rows("mq_peek", *arguments, **named))


def make_every_state(group):
    """Returns what a peek should show."""
    group.send("passed")
    group.pull()
    due, later, _, expired = group.lease("due", "later", "leased", "expired")
    group.bury("dead")
    group.send("unread", "unread too")
    group.send("delayed", delay=LONG)
    group.extend(expired, BRIEF)
    group.nack(later, delay=LONG)
    group.outlast(group.now() + BRIEF)
    group.nack(due, delay=NOW)
    return [("due", 2), ("expired", 2), ("unread", 1), ("unread too", 1)]


def test_due_retries_come_before_unread_messages(group, db):
    expected = make_every_state(group)
    before = group.pending(), group.offsets(), db.rows("SELECT messages_pulled FROM mq_topics")
    with db.transaction():
        db.execute("SET TRANSACTION READ ONLY")
        peeked = group.rows("mq_peek")
        assert db.value("SELECT pg_current_xact_id_if_assigned()") is None
    assert attempts(peeked) == expected
    assert peek(group, 1) == ["due"] and peek(group, 3) == ["due", "expired", "unread"]
    assert (group.pending(), group.offsets(), db.rows("SELECT messages_pulled FROM mq_topics")) == before
    assert sorted(group.pull()) == sorted(peeked) and peek(group) == []


def test_oldest_first_over_all_queues(subscribe, db):
    group = subscribe(queues=4)
    send = "SELECT mq_send('t', n::text, queue => n * n %% 7 %% 4) FROM generate_series(%s::int, %s) n"
    db.execute(send, [1, 10])
    for message in reversed(group.pull(lease=LONG)):
        group.nack(message.id, delay=NOW)
    db.execute(send, [11, 50])
    assert peek(group) == [str(n) for n in range(1, 33)]
    assert peek(group, 1000) == [str(n) for n in range(1, 51)]


def test_filter(subscribe):
    group = subscribe(tags=["Aa"], filter="$.ok == true")
    for body, tag, headers in [("same hash", "BB", '{"ok": true}'), ("first", "Aa", '{"ok": true}'),
                               ("no headers", "Aa", None), ("no tag", None, None), ("second", "Aa", '{"ok": true}')]:
        group.send(body, tag=tag, headers=headers)
    assert peek(group, 2) == ["first", "second"] and group.summary().lag == 5


def test_what_was_passed_beyond_the_bookmark_is_left_out(group, peer, db):
    group.send(*"abcdefg")
    with peer.undone():
        assert peer.take(1, LONG) == ["a"]
        assert group.take(2, LONG) == ["b", "c"]
        assert peer.take(1, LONG) == ["d"]
        assert group.take(1, LONG) == ["e"]
        assert peek(group) == ["a", "d", "f", "g"] and peek(peer) == ["f", "g"]
    db.execute("DELETE FROM mq.t WHERE body = 'f'")
    assert peek(peer) == ["a", "d", "g"]


def test_own_changes_count_and_others_wait_for_no_peek(group, peer, db):
    first, _, _ = group.send(*"abc")
    with group.undone():
        group.pull(2)
        assert peek(group) == ["c"]
        group.nack(first, delay=NOW)
        assert peek(group) == ["a", "c"]
        group.seek(start="latest")
        assert peek(group) == ["a"] and peek(peer) == ["a", "b", "c"]
    with db.transaction():
        db.execute("DECLARE next CURSOR FOR SELECT body FROM mq_peek('t', 'g')")
        assert db.column("FETCH 1 FROM next") == ["a"]
        peer.seek(start="latest")
        peer.call("mq_unsubscribe")
        peer.send("later")
        assert db.column("FETCH ALL FROM next") == ["b", "c"]


def test_a_statement_may_change_what_it_peeks_at(group, db):
    for id in group.lease(*"abc"):
        group.nack(id, delay=NOW)
    group.send("d")
    assert db.rows("SELECT body, mq_retry('t', 'g', id, '1 h') FROM mq_peek('t', 'g')") == [
        ("a", True), ("b", True), ("c", True), ("d", False)]
    assert db.value("SELECT count(mq_send('t', body)) FROM mq_peek('t', 'g', 1000)") == 1
    assert db.column("SELECT (mq_peek('t', 'g')).body") == ["d", "d"]
    assert "Custom Scan" in db.column("EXPLAIN SELECT * FROM mq_peek('t', 'g')")[0]


@pytest.mark.parametrize("seed", range(3))
def test_a_peek_shows_what_a_pull_then_returns(subscribe, peer, db, seed):
    group = subscribe(queues=3, tags=["a", "b"])
    dice = random.Random(seed)
    for _ in range(25):
        for _ in range(3):
            group.send(*"x" * dice.randint(1, 40), queue=dice.randrange(3), tag=dice.choice("abc"))
        with peer.db.transaction(force_rollback=dice.random() < 0.7):
            peer.pull(dice.randint(1, 9), LONG)
            for message in group.pull(dice.randint(1, 30), LONG)[::3]:
                group.nack(message.id, delay=dice.choice([NOW, LONG]), dead=dice.random() < 0.2)
        db.execute("DELETE FROM mq.t WHERE queue_offset = %s", [dice.randrange(100)])
        if dice.random() < 0.1:
            group.seek(queue=dice.randrange(3), start=dice.choice(["earliest", "latest"]))
        peeked = db.bulk("SELECT id, attempt, queue, queue_offset FROM mq_peek('t', 'g', 10000)")
        with group.undone():
            assert sorted(peeked) == sorted(db.bulk(
                "SELECT id, attempt, queue, queue_offset FROM mq_pull('t', 'g', 10000)"))


def test_snapshot(group, peer, db):
    group.send("seen")
    db.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1")
    peer.send("too new")
    assert peek(group) == ["seen"]
    for message in peer.pull(lease=LONG):
        peer.nack(message.id, delay=NOW)
    assert peek(group) == ["seen"]
    db.execute("COMMIT")
    assert peek(group) == ["seen", "too new"]


def test_a_paused_group_shows_what_waits(group):
    group.send("a")
    group.alter("paused", True)
    assert peek(group) == ["a"] and group.take() == []


def test_broadcast(subscribe):
    group = subscribe(broadcast=True)
    group.send("a", "b")
    late = subscribe("late", broadcast=True, start="latest")
    group.pull(1, consumer="one")
    assert peek(group, consumer="one") == ["b"] and peek(group, consumer="new") == ["a", "b"]
    assert peek(late, consumer="new") == []
    assert [row.consumer for row in group.offsets() + late.offsets()] == ["one"]
    group.call("mq_drop_consumer", "one")
    assert peek(group, consumer="one") == ["a", "b"]
    with raises("22004", "needs a consumer"):
        peek(group)


def test_bad_arguments(group, db):
    for state, arguments in [("22023", "'t', 'g', 0"), ("22004", "'t', 'g', NULL"), ("22004", "NULL, 'g'"),
                             ("22004", "'t', NULL"), ("42704", "'t', 'nope'"), ("42704", "'nope', 'g'")]:
        with raises(state):
            db.execute(f"SELECT * FROM mq_peek({arguments})")


def test_standby_and_restart(cluster):
    group = Group(cluster.connect()).create()
    expected = make_every_state(group)
    standby = cluster.standby()
    standby.wait_for_replay(cluster)
    replica = group.on(standby.connect())
    wait_until(lambda: attempts(replica.rows("mq_peek")) == expected, "the standby's bookmarks")
    group.pull(3)
    wait_until(lambda: peek(replica) == ["unread too"], "the standby's bookmarks")
    cluster.restart("kill")
    assert peek(group.on(cluster.connect())) == ["unread too"]


def test_archived_and_relocated_messages(make_cluster):
    cluster = make_cluster({"mqstore.retention": "1s"})
    group = Group(cluster.connect()).create()
    cluster.execute("SELECT mq_alter_topic('t', 'retention', 'forever'), mq_create_topic('filler')")
    for id in group.lease("a", "b"):
        group.nack(id, delay=NOW)
    group.send("c", "d")
    cluster.execute("SELECT mq_send('filler', repeat('x', 100000)) FROM generate_series(1, 25)")
    wait_until(lambda: cluster.value("SELECT count(*) FROM mq_expire(), mq_files WHERE kind = 'archive'"))
    group.send("e")
    assert peek(group) == list("abcde")
