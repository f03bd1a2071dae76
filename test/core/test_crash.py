"""What kill -9 leaves, at chosen moments and at random ones."""

import os
import random

import psycopg
import pytest
from core_helpers import bodies, create_topic, numbers, pull, send_numbers
from harness import Ledger, wait_until
from harness.ledger import MESSAGES, check_consumed


def test_a_commit_that_the_worker_never_saw_survives(fault_cluster):
    db = fault_cluster.connect()
    create_topic(db)
    send_numbers(db, 1, 1)
    assert bodies(db) == ["1"]
    with fault_cluster.paused("apply_before"):
        db.execute("SELECT mq_send('t', 'only in the WAL', key => 'k')")
        fault_cluster.wait_reached("apply_before")
        fault_cluster.kill()
    assert not any(b"only in the WAL" in path.read_bytes() for path in fault_cluster.store.glob("commitlog/*"))
    fault_cluster.start()
    assert fault_cluster.column("SELECT body FROM mq_find_key('t', 'k')") == ["only in the WAL"]
    assert pull(fault_cluster) == ["1", "only in the WAL"]


@pytest.mark.parametrize("point, committed", [("append_before", 0), ("commit_before", 0), ("commit_after", 4)])
def test_a_crash_while_committing_progress_leaves_the_committed_position(fault_cluster, point, committed):
    db = fault_cluster.connect()
    create_topic(db)
    db.execute("CREATE TABLE copied (body text)")
    send_numbers(db, 1, 10)
    assert pull(db, 2) == ["1", "2"]
    db.execute("BEGIN; INSERT INTO copied SELECT body FROM mq_pull('t', 'g', 4)")
    since = fault_cluster.log_position()
    fault_cluster.arm(point, "crash")
    with pytest.raises(psycopg.OperationalError):
        db.execute("COMMIT")
    fault_cluster.wait_recovered(since)
    assert fault_cluster.column("SELECT body FROM copied") == numbers(3, 2 + committed)
    assert pull(fault_cluster) == numbers(3 + committed, 10)


@pytest.mark.parametrize("mode", ["fast", "immediate", "kill"])
def test_messages_and_positions_survive_a_restart(cluster, mode):
    everything = "SELECT * FROM mq_messages('t')"
    create_topic(cluster)
    send_numbers(cluster, 1, 250, ", key => n, tag => 'x', headers => jsonb_build_object('n', n)")
    assert pull(cluster, 120) == numbers(1, 120)
    before = cluster.rows(everything)
    # The second time there is nothing to replay.
    for _ in range(2):
        cluster.restart(mode)
        assert cluster.rows(everything) == before
    send_numbers(cluster, 251, 260)
    assert pull(cluster) == numbers(121, 260)
    assert cluster.column("SELECT queue_offset FROM mq.t") == list(range(260))


@pytest.mark.parametrize("next_xid", [None, 3_000_000_000, 2**32 - 600], ids=["young", "3 billion", "wraparound"])
def test_ledger_under_kill(make_cluster, next_xid):
    seed = int(os.environ.get("MQSTORE_SEED", random.randrange(2**32)))
    print(f"MQSTORE_SEED={seed}")
    rng = random.Random(seed)
    cluster = make_cluster(next_xid=next_xid)
    with Ledger(cluster, seed=seed, pause=0.001).create() as ledger:
        for _ in range(6):
            ledger.wait_for_progress(rng.randint(30, 80))
            if rng.random() < 0.6:
                cluster.execute("CHECKPOINT")
                ledger.wait_for_progress(rng.randint(0, 40))
            cluster.restart("kill")
        ledger.wait_for_progress(200)
    assert ledger.check() > 1000
    assert all(ledger.counts[kind] for kind in ("rollbacks", "savepoints", "failed_commits", "consumed"))
    assert cluster.rows("SELECT * FROM mq_verify()") == []
    assert cluster.value("SELECT txid_current()") > (next_xid or 0) + 600


@pytest.mark.parametrize("damage", [
    "SELECT mq_send('ledger', '1 has no row', key => 'k000')",
    "INSERT INTO ledger VALUES ('k000', 1000000, gen_random_uuid(), 'has no message')",
    "INSERT INTO ledger_consumed SELECT * FROM ledger_consumed LIMIT 1",
    "DELETE FROM ledger_consumed WHERE n = (SELECT max(n) FROM ledger_consumed)",
    "UPDATE ledger_consumed SET n = -n",
])
def test_the_ledger_checker_notices(shared_cluster, dbname, damage):
    with Ledger(shared_cluster, dbname=dbname, keys=3, pause=0).create() as ledger:
        ledger.wait_for_progress(10)
    ledger.check()
    shared_cluster.execute(damage, dbname=dbname)
    with pytest.raises(AssertionError):
        ledger.check()


def test_a_bookmark_can_rest_on_a_failed_send_that_a_rolled_back_pull_skipped(shared_cluster, dbname, db, connect):
    ledger = Ledger(shared_cluster, dbname=dbname, keys=1, queues=1).create()
    ledger._fail_at_commit(db, random.Random(0))
    assert ledger.counts["failed_commits"] == 1
    other = connect()
    with other.transaction(force_rollback=True):
        assert other.value("SELECT ledger_consume(9)") == 0
        db.execute("SELECT ledger_write('k000', 0) FROM generate_series(1, 2)")
        assert db.value("SELECT ledger_consume(1)") == 1
    wait_until(lambda: db.value("SELECT lag FROM mq_offsets") == 1, "the verdict on the failed send")
    assert db.value("SELECT next_offset FROM mq_offsets") == 0
    ledger.check(drain=False)

    with db.transaction(force_rollback=True), pytest.raises(AssertionError, match="1 too many"):
        db.execute("INSERT INTO ledger_consumed (id, key, seq, queue, queue_offset) "
                   "SELECT id, key, 2, queue, queue_offset FROM mq.ledger WHERE queue_offset = 2")
        check_consumed(db, db.bulk(MESSAGES))
    assert db.value("SELECT ledger_consume(9)") == 1
    assert db.row("SELECT next_offset, lag FROM mq_offsets") == (3, 0)
