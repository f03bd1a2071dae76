"""max_bytes is exact within a transaction, and is never passed twice over."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from archiving import create
from harness import raises

LIMIT = 1 << 20


def send(db, kilobytes, topic="t"):
    db.execute("SELECT count(mq_send(%s, repeat('x', 9900), 'k')) FROM generate_series(1, %s)",
               [topic, kilobytes // 10])


def size(db):
    return db.value("SELECT bytes FROM mq_topics WHERE topic = 't'")


@pytest.fixture
def held(db):
    """Two topics whose groups read nothing."""
    for topic in "tu":
        create(db, topic, max_bytes="1MB")
        db.execute("SELECT mq_subscribe(%s, 'slow')", [topic])


@pytest.mark.parametrize("undo", ["TRUNCATE mq.t", "DELETE FROM mq.t", "SELECT mq_erase('t', 'k'::text)",
                                  "ROLLBACK TO s"])
def test_what_is_taken_back_makes_room(db, held, undo):
    db.execute("BEGIN; SAVEPOINT s")
    for _ in range(3):
        send(db, 600)
        db.execute(undo)
    send(db, 1000)
    with raises("53100"), db.transaction():
        send(db, 100)
    db.execute("COMMIT")
    assert 0.9 * LIMIT < size(db) < LIMIT


@pytest.mark.parametrize("is_committed", [False, True])
def test_a_savepoint_undoes_just_its_own_share(db, held, is_committed):
    db.execute("BEGIN")
    send(db, 600)
    if is_committed:
        db.execute("COMMIT; BEGIN")
    for undone in ("SELECT 1", "DELETE FROM mq.t", "TRUNCATE mq.t"):
        with db.transaction(force_rollback=True):
            db.execute(undone)
            send(db, 900, "u")
            send(db, 10)
        with raises("53100"), db.transaction():
            send(db, 600)
    send(db, 400)


def test_open_transactions_cannot_add_up(db, connect, held):
    senders = [connect() for _ in range(6)]
    for sender in senders:
        sender.execute("BEGIN")
        send(sender, 900)
    for sender in senders[:2]:
        sender.execute("COMMIT")
    for sender in senders[2:]:
        with raises("53100", '"slow"'):
            sender.execute("COMMIT")
    assert size(db) < 2 * LIMIT


def test_busy_senders_wait_for_the_worker(db, connect):
    create(db, max_bytes="1MB")

    def keep_sending(sender):
        sizes = []
        for _ in range(15):
            send(sender, 300)
            sizes.append(size(sender))
        return max(sizes)

    with ThreadPoolExecutor(4) as pool:
        assert LIMIT < max(pool.map(keep_sending, [connect() for _ in range(4)])) <= 2 * LIMIT
