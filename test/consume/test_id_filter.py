"""A topic that is sent to once at a high rate gets a filter in memory, which must never hide an id."""

import itertools

import psycopg
import pytest

from consuming import LONG, PATIENCE, Group, blocked, in_background
from harness import wait_until
from sending_once import Sender, id_of
from test_pending_retention import expire, roll

SMALL_INDEX = {"mqstore.commitlog_file_size": "1MB", "mqstore.index_slots": 50_000, "mqstore.index_entries": 200_000}
numbers = itertools.count(10**6, 1000)


@pytest.fixture
def cluster(make_cluster):
    """Its topic has a delayed message, so that every search comes by the fault point."""
    cluster = make_cluster(SMALL_INDEX, tiny=False, faults=True)
    Group(cluster.connect()).create(queues=4, keep_unread=False)
    Sender(cluster.connect()).once("delayed", delay=LONG)
    return cluster


def memory(cluster):
    return cluster.value("SELECT memory_filters FROM mq_status")


def send_and_undo(sender, batches=1):
    for first in itertools.islice(numbers, batches):
        with sender.db.transaction(force_rollback=True):
            assert sender.batch(first, first + 999) == 1000


def new_id_needs_no_search(cluster, sender):
    cluster.arm("search_waiting", "error")
    try:
        with sender.db.transaction(force_rollback=True):
            return sender.once(str(next(numbers)))
    except psycopg.errors.InternalError_:
        return False
    finally:
        cluster.disarm("search_waiting")


def keep_busy_until_filtered(cluster):
    sender = Sender(cluster.connect())
    wait_until(lambda: send_and_undo(sender, 3) or new_id_needs_no_search(cluster, sender), "the filter", PATIENCE)


def test_it_has_the_ids_from_before_it_was_made_and_those_sent_since(cluster):
    group = Group(cluster.connect())
    sender, unfinished, observer = Sender(group.db), Sender(cluster.connect()), cluster.connect()
    sender.once("dead")
    assert group.pull(1, LONG) and group.nack(id_of("dead"), dead=True)
    cluster.configure({"mqstore.retention": "1s"})
    expire(cluster, roll(cluster))
    cluster.execute("SELECT mq_alter_topic('t', 'retention', 'forever'::text)")
    assert sender.batch(1, 500) == 500
    expire(cluster, roll(cluster))
    assert sender.batch(501, 1000) == 500
    cluster.execute("BEGIN; SELECT mq_send_once('t', 'prepared before', ''); PREPARE TRANSACTION 'before'")
    unfinished.db.execute("BEGIN")
    unfinished.once("open")

    keep_busy_until_filtered(cluster)
    unfinished.db.execute("COMMIT")
    cluster.execute("INSERT INTO mq.t (id, body) VALUES (mq_id('inserted'), '')")
    cluster.execute("BEGIN; SELECT mq_send_once('t', 'prepared since', ''); PREPARE TRANSACTION 'since'")
    plain, = group.send("has a random id")
    assert sender.batch(1, 1100) == 100 and sender.batch(1, 1100) == 0 and sender.insert(plain) == 0
    assert not any(sender.once(key) for key in ["dead", "delayed", "open", "inserted"])
    for name in ["before", "since"]:
        waiting = blocked(observer, sender, "once", f"prepared {name}")
        cluster.execute(f"COMMIT PREPARED '{name}'")
        assert waiting.result(PATIENCE) is None
    assert sender.cancel(id_of("delayed")) and sender.once("delayed")


def test_no_id_is_sent_twice_while_delays_fire_and_the_filter_is_filled_and_outgrown(make_cluster):
    cluster = make_cluster({**SMALL_INDEX, "mqstore.commitlog_file_size": "16MB"}, tiny=False)
    cluster.execute("SELECT mq_create_topic('t')")
    batch = ("SELECT count(mq_send_once('t', n::text, '', delay => n %% 3 * interval '150 ms')) "
             "FROM generate_series(%s::int, %s::int) n")
    sender = Sender(cluster.connect())
    smallest = wait_until(lambda: send_and_undo(sender, 3) or memory(cluster), "the filter of the empty topic")

    def send_until_outgrown():
        db, sent = cluster.connect(), 0
        for first in itertools.count(0, 1000):
            sent += db.value(batch, [first, first + 999]) + db.value(batch, [first // 2, first // 2 + 199])
            if db.value("SELECT memory_filters FROM mq_status") > smallest:
                return sent, first + 1000
    sent, ends = zip(*[future.result(4 * PATIENCE) for future in [in_background(send_until_outgrown) for _ in "ab"]])
    assert sum(sent) == max(ends)
    for first in range(0, max(ends), 10_000):
        assert cluster.value(batch, [first, first + 999]) == 0


def test_its_memory_goes_with_its_topic(cluster):
    assert memory(cluster) == 0
    keep_busy_until_filtered(cluster)
    assert memory(cluster) > 0
    cluster.execute("SELECT mq_drop_topic('t')")
    wait_until(lambda: memory(cluster) == 0, "the memory to be freed")


def test_it_makes_way_for_pending_messages(make_cluster):
    cluster = make_cluster({**SMALL_INDEX, "mqstore.shared_memory": "1MB"}, tiny=False)
    group = Group(cluster.connect()).create()
    sender = Sender(group.db)
    assert sender.batch(1, 10_000) == 10_000
    wait_until(lambda: send_and_undo(sender, 3) or memory(cluster), "the filter")
    while cluster.value("SELECT memory_pending < 0.7 * memory_limit FROM mq_status"):
        assert group.pull(200, LONG)
    wait_until(lambda: memory(cluster) == 0, "the filter to go")
    assert sender.batch(1, 10_001) == 1
