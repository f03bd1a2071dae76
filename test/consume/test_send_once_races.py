"""Two senders of one id, and the ids that open transactions hold."""

from concurrent import futures

import pytest

from consuming import LONG, PATIENCE, blocked, failing_commit, in_background
from harness import raises, wait_until
from sending_once import Sender, id_of

# A transaction that has reserved so many ids takes all of the topic's.
LARGE_BATCH = 100_000


@pytest.fixture
def first(group):
    return Sender(group.db)


@pytest.fixture
def second(peer):
    return Sender(peer.db)


@pytest.fixture
def observer(connect):
    return connect()


def stored(db):
    return sorted(db.column("SELECT body FROM mq.t UNION ALL SELECT body FROM mq_pending('t')"))


@pytest.mark.parametrize("delay", [None, LONG])
@pytest.mark.parametrize("end, winner", [("COMMIT", "first"), ("ROLLBACK", "second")])
def test_the_second_sender_waits_for_the_first(first, second, observer, delay, end, winner):
    first.db.execute("BEGIN")
    assert first.once("k", "first", delay=delay)
    assert second.once("other", "other")
    waiting = blocked(observer, second, "once", "k", "second")
    first.db.execute(end)
    assert waiting.result(PATIENCE) == (id_of("k") if winner == "second" else None)
    assert stored(observer) == sorted([winner, "other"])


def test_on_conflict_waits_and_is_waited_for(first, second, observer):
    with first.db.transaction():
        assert first.insert(id_of("k")) == 1
        waiting = blocked(observer, second, "insert", id_of("k"))
    assert waiting.result(PATIENCE) == 0


def test_a_rollback_to_a_savepoint_lets_the_second_go_on_at_once(first, second, observer):
    with first.db.transaction():
        first.once("kept", "kept")
        with first.db.transaction(force_rollback=True):
            first.once("k", "first")
            waiting = blocked(observer, second, "once", "k", "second")
        assert waiting.result(PATIENCE)
        assert first.once("k") is None
    assert stored(observer) == ["kept", "second"]


def test_a_commit_that_fails_after_its_append_frees_the_id(first, second, observer):
    with failing_commit(first.db):
        first.once("k", "first")
        waiting = blocked(observer, second, "once", "k", "second")
    assert waiting.result(PATIENCE)
    assert stored(observer) == ["second"]


def test_a_session_that_is_terminated_frees_its_ids(first, second, observer):
    first.db.execute("BEGIN")
    first.once("k", "first")
    waiting = blocked(observer, second, "once", "k", "second")
    observer.execute("SELECT pg_terminate_backend(%s)", [first.db.info.backend_pid])
    assert waiting.result(PATIENCE)


@pytest.mark.parametrize("delay", [None, LONG])
@pytest.mark.parametrize("since", ["before", "after"])
@pytest.mark.parametrize("end, winner", [("COMMIT", "first"), ("ROLLBACK", "second")])
def test_the_second_sender_waits_for_a_prepared_one(first, second, observer, dbname, delay, since, end, winner):
    first.db.execute("BEGIN; SAVEPOINT inner_one")
    first.once("k", "first", delay=delay)
    if since == "before":
        waiting = blocked(observer, second, "once", "k", "second")
    first.db.execute(f"PREPARE TRANSACTION '{dbname}'")
    if since == "after":
        waiting = blocked(observer, second, "once", "k", "second")
    assert not futures.wait([waiting], 0.05).done
    first.db.execute(f"{end} PREPARED '{dbname}'")
    assert waiting.result(PATIENCE) == (id_of("k") if winner == "second" else None)
    wait_until(lambda: stored(observer) == [winner], "the winner's message")


def test_the_wait_obeys_lock_timeout_and_a_deadlock_is_broken(first, second, observer):
    second.db.execute("SET deadlock_timeout = '1 h'")
    first.db.execute("SET deadlock_timeout = '10 ms'; BEGIN")
    first.once("a")
    with raises("55P03"), second.db.transaction():
        second.db.execute("SET LOCAL lock_timeout = '10 ms'")
        second.once("a")
    with second.db.transaction():
        second.once("b")
        waiting = blocked(observer, second, "once", "a")
        with raises("40P01"):
            first.once("b")
        assert waiting.result(PATIENCE)


def test_finding_a_duplicate_holds_up_nobody(first, second):
    first.once("k")
    with first.db.transaction():
        first.once("another")
        assert first.once("k") is None and second.once("k") is None


@pytest.mark.parametrize("level", ["REPEATABLE READ", "SERIALIZABLE"])
@pytest.mark.parametrize("delay", [None, LONG])
def test_a_duplicate_that_the_snapshot_cannot_see_is_a_serialization_failure(first, second, observer, level, delay):
    first.once("old", delay=delay)
    second.db.execute(f"BEGIN ISOLATION LEVEL {level}")
    assert second.once("old") is None
    first.once("new", delay=delay)
    with raises("40001"), second.db.transaction():
        second.once("new")

    with first.db.transaction(force_rollback=True):
        first.once("undone", delay=delay)
        waiting = blocked(observer, second, "once", "undone")
    assert waiting.result(PATIENCE)
    with first.db.transaction():
        first.once("awaited", delay=delay)
        waiting = blocked(observer, second, "insert", id_of("awaited"))
    with raises("40001"):
        waiting.result(PATIENCE)


def memory_for_ids(db):
    return db.value("SELECT memory_ids FROM mq_status")


def test_a_very_large_batch_trades_its_ids_for_all_of_the_topics(first, second, observer, connect):
    third = Sender(connect())
    first.once("old")
    third.db.execute("BEGIN")
    third.once("the third's")
    with first.db.transaction():
        first.once("before the savepoint")
        with first.db.transaction(force_rollback=True):
            assert first.batch(2, LARGE_BATCH) == LARGE_BATCH - 1
            assert memory_for_ids(observer) > 24 * LARGE_BATCH
            assert second.once("meanwhile")
            assert first.batch(0, 1) == 2

            assert second.once("old") is None
            second.db.execute("SELECT mq_send('t', 'a plain send')")
            waiting = blocked(observer, second, "once", "7")
            behind = blocked(observer, first, "once", "the third's")
            third.db.execute("COMMIT")
            assert behind.result(PATIENCE) is None
        assert waiting.result(PATIENCE)
        assert second.once("8")
        waiting = blocked(observer, second, "once", "before the savepoint")
    assert waiting.result(PATIENCE) is None
    assert memory_for_ids(observer) == 0


def test_the_trade_gives_the_memory_back(first, second, observer):
    with first.db.transaction():
        assert first.batch(0, LARGE_BATCH) == LARGE_BATCH + 1
        assert memory_for_ids(observer) == 0
        waiting = blocked(observer, second, "once", "7")
    assert waiting.result(PATIENCE) is None


def test_without_room_in_the_budget_a_batch_takes_all_ids_and_is_not_refused(make_cluster):
    cluster = make_cluster({"mqstore.shared_memory": "1MB"}, tiny=False)
    cluster.execute("SELECT mq_create_topic('t')")
    first, second, observer = Sender(cluster.connect()), Sender(cluster.connect()), cluster.connect()
    with first.db.transaction():
        for start in range(0, 10_000, 500):
            assert first.batch(start, start + 499) == 500
            assert memory_for_ids(observer) <= 2**20 / 8
        waiting = blocked(observer, second, "batch", 9000, 10_999)
    assert waiting.result(PATIENCE) == 1000


def test_of_many_senders_exactly_one_sends_each_id(group, connect):
    def send_all(number):
        sender = Sender(connect())
        sent = []
        for key in range(0, 600, 3):
            with sender.db.transaction(force_rollback=(undone := (key + number) % 5 == 0)):
                ids = [sender.once(str(key + i), delay=f"{key % 4} ms") for i in range(3)]
            sent += [] if undone else filter(None, ids)
        return sent
    sent = [each for future in [in_background(send_all, n) for n in range(6)] for each in future.result(2 * PATIENCE)]
    assert sorted(sent) == sorted(id_of(str(key)) for key in range(600))
    assert sorted(message.id for message in group.collect(600)) == sorted(sent)
    assert group.pull() == group.delayed() == []
