"""A commit that stalls after its append, or a transaction that stays open, holds up nothing but its own."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

from archive.segment_file import files_with
from harness import wait_until
from mishaps import assert_same_store, status, terminate_worker, wait_for_new_worker

SETUP = """SELECT mq_create_topic('t', 2), mq_subscribe('t', 'g'), mq_subscribe('t', 'jobs');
           SELECT mq_send('t', body, queue => 0) FROM unnest('{first, deleted, third}'::text[]) body;
           CREATE TABLE parent (n int)"""
WORK = """SELECT mq_send('t', 'stalled', queue => 0); SELECT mq_pull('t', 'g', 1);
          SELECT mq_pull('t', 'jobs', 1, '1 h'); DELETE FROM mq.t WHERE body = 'deleted'"""
STATE = """SELECT array(SELECT body FROM mq.t WHERE queue = 0 ORDER BY queue_offset),
                  (SELECT next_offset FROM mq_offsets WHERE topic = 't' AND consumer_group = 'g' AND queue = 0),
                  (SELECT count(*) FROM mq_pending('t'))"""
COMMITTED, ABORTED = (["first", "third", "stalled"], 1, 1), (["first", "deleted", "third"], 0, 0)


@contextlib.contextmanager
def stalled(cluster, work=WORK, cause="lock"):
    """Yields the process id of a commit that has appended, and goes on when the block ends."""
    db, blocker = cluster.connect(), cluster.connect()
    if cause == "lock":
        db.execute("CREATE TEMP TABLE child () INHERITS (parent) ON COMMIT DELETE ROWS")
        blocker.execute("BEGIN; LOCK parent IN ACCESS SHARE MODE")
        work += "; INSERT INTO child VALUES (1)"
    else:
        cluster.configure({"synchronous_commit": "local", "synchronous_standby_names": "missing"})
        db.execute("SET synchronous_commit = on")
    pid = db.info.backend_pid
    db.execute(f"BEGIN; {work}")
    with ThreadPoolExecutor(1) as pool:
        commit = pool.submit(db.execute, "COMMIT")
        try:
            wait_until(lambda: status(cluster, "blocked_by_pid") == pid, "the commit to stall")
            yield pid
        finally:
            with contextlib.suppress(psycopg.OperationalError):
                blocker.execute("ROLLBACK")
            cluster.configure({"synchronous_standby_names": None})
            commit.exception()


def other_database(cluster):
    cluster.execute("CREATE DATABASE other")
    cluster.execute("CREATE EXTENSION mqstore", dbname="other")
    return cluster.connect("other")


@pytest.mark.parametrize("cause, same_database", [("lock", False), ("lock", True), ("standby", False)])
def test_other_topics_expire_compact_and_erase(make_cluster, cause, same_database):
    cluster = make_cluster({"mqstore.shared_memory": "1MB"})
    cluster.execute(SETUP)
    db = cluster.connect() if same_database else other_database(cluster)
    db.execute("""SELECT mq_create_topic(name, 1) FROM unnest('{aged, capped, compacted, timers}'::text[]) name;
                  SELECT mq_alter_topic('aged', 'retention', '1 ms'), mq_alter_topic('capped', 'max_bytes', '10kB'),
                         mq_alter_topic('compacted', 'compact_after', '0')""")
    with stalled(cluster, cause=cause):
        db.execute("SELECT mq_send('aged', 's3cr3t')")
        for number in range(30):
            db.execute("SELECT mq_send('capped', repeat('x', 900)), mq_send('compacted', %s::text, key => 'k')",
                       [number])
        cluster.execute("SELECT mq_send('t', 'another s3cr3t', key => 'gone', queue => 1)")
        cluster.execute("SELECT mq_erase('t', 'gone'::text)")
        db.execute("SELECT mq_expire()")
        assert db.column("SELECT body FROM mq.aged UNION ALL SELECT body FROM mq.compacted") == ["29"]
        assert db.value("SELECT count(*) FROM mq.capped") == 10
        assert files_with(cluster.store, "s3cr3t") == [] and db.notices == []

        db.execute("SELECT mq_cancel('timers', id) FROM (SELECT mq_send('timers', 'x', delay => '1 h') id) sent")
        assert db.value("SELECT mq_cancel('timers', %s)", [db.value("SELECT mq_send('timers', 'x', delay => '1 h')")])
        wait_until(lambda: db.value("SELECT delayed FROM mq_topics WHERE topic = 'timers'") == 0)
        wait_until(lambda: status(cluster, "memory_removals") <= 256, "only the stalled removal to be left")
    assert cluster.rows(STATE) == [COMMITTED]


def test_hundreds_stall_at_once_and_swell_no_verdict(make_cluster):
    cluster = make_cluster({"max_connections": 320, "synchronous_commit": "local",
                            "synchronous_standby_names": "missing"})
    db = cluster.connect()
    db.execute("SELECT mq_create_topic('t', 1), mq_create_topic('aged', 1)")
    db.execute("SELECT mq_alter_topic('aged', 'retention', '1 ms')")
    sessions = [cluster.connect() for _ in range(300)]
    for session in sessions:
        session.pgconn.send_query(b"SET synchronous_commit = on; SELECT mq_send('t', 'stalled')")
    wait_until(lambda: db.value("SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'SyncRep'") == 300)
    for _ in range(2):
        before = status(cluster, "log_end")
        db.execute("SELECT mq_send('aged', 'x')")
        wait_until(lambda: db.execute("SELECT mq_expire()") and db.column("SELECT body FROM mq.aged") == [], "expiry")
    assert status(cluster, "log_end") - before < 1000
    cluster.restart("kill")
    assert cluster.value("SELECT count(*) FROM mq.t") == 300
    wait_until(lambda: status(cluster, "blocked_by_pid") is None)


def test_its_own_queue_expires_only_up_to_it(cluster):
    cluster.execute("CREATE TABLE parent (n int); SELECT mq_create_topic('t', 2), "
                    "mq_alter_topic('t', 'retention', '1 ms'), mq_send('t', 'before', queue => 0)")
    with stalled(cluster, "SELECT mq_send('t', 'stalled', queue => 0)") as pid:
        cluster.execute("SELECT mq_send('t', 'after', queue => n) FROM generate_series(0, 1) n")
        wait_until(lambda: cluster.column("SELECT min_offset FROM mq_queues ORDER BY queue") == [1, 1], "expiry")
        cluster.execute("SELECT mq_expire()")
        assert cluster.column("SELECT min_offset FROM mq_queues ORDER BY queue") == [1, 1]
        assert cluster.column("SELECT body FROM mq.t ORDER BY log_offset") == []
        cluster.execute("SELECT pg_cancel_backend(%s)", [pid])
    wait_until(lambda: cluster.rows("SELECT messages, bytes FROM mq_topics") == [(0, 0)], "the rest to expire")


@pytest.mark.parametrize("end", ["commit", "cancel", "new worker", "crash", "failover"])
def test_it_gets_its_verdict_however_it_ends(cluster, end):
    cluster.execute(SETUP)
    standby = cluster.standby()
    with stalled(cluster) as pid:
        cluster.execute("SELECT mq_send('t', 'later', queue => 1)")
        assert cluster.column("SELECT body FROM mq_pull('t', 'g')") == ["later"]
        cluster.execute("SELECT mq_expire()")
        cluster.execute("CHECKPOINT")
        standby.wait_for_replay(cluster)
        standby.execute("CHECKPOINT")
        standby.restart()
        assert standby.rows(STATE) == [ABORTED]
        assert standby.value("SELECT next_offset FROM mq_offsets WHERE consumer_group = 'g' AND queue = 1") == 1
        if end == "cancel":
            cluster.execute("SELECT pg_cancel_backend(%s)", [pid])
            wait_until(lambda: status(cluster, "blocked_by_pid") is None)
        elif end == "new worker":
            wait_for_new_worker(cluster, terminate_worker(cluster))
        elif end == "failover":
            standby.promote()
        elif end == "crash":
            cluster.restart("kill")

    survivor = standby if end == "failover" else cluster
    survivor.execute("SELECT mq_expire()")
    if survivor is cluster:
        assert_same_store(cluster, standby)
    for _ in ["as it is", "rebuilt after a crash"]:
        assert survivor.rows(STATE) == [COMMITTED if end in ("commit", "new worker") else ABORTED]
        assert survivor.rows("SELECT * FROM mq_verify()") == []
        survivor.restart("kill")
        survivor.execute("SELECT mq_rebuild()")


def test_compaction_minds_only_the_snapshots_that_could_miss_a_message(cluster):
    cluster.execute("SELECT mq_create_topic('t', 1), mq_send('t', 'old', key => 'k')")
    elsewhere = other_database(cluster)
    elsewhere.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT pg_current_xact_id()")
    before = cluster.connect()
    before.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1")
    cluster.execute("SELECT mq_send('t', 'new', key => 'k'), mq_alter_topic('t', 'compact_after', '0')")
    cluster.execute("SELECT mq_expire()")
    assert before.column("SELECT body FROM mq.t") == ["old"]

    # From here on there is always a snapshot, whose xmin is that of the transaction elsewhere.
    readers = [before, cluster.connect()]

    def compacted():
        readers.reverse()
        readers[0].execute("BEGIN ISOLATION LEVEL REPEATABLE READ")
        bodies = readers[0].column("SELECT body FROM mq.t")
        readers[1].execute("COMMIT")
        return bodies == ["new"]
    wait_until(compacted, "compaction")
