"""Transactions that leave pg_xact while the worker is away are never guessed at."""

import concurrent.futures
import contextlib

import psycopg
import pytest

from harness import raises, wait_until
from mishaps import status

XIDS_PER_SEGMENT = 1 << 20
UNKNOWN = r"the outcome of transaction \d+ is no longer known"
WORKER_AWAY = {"max_worker_processes": 0}
WORKER_BACK = {"max_worker_processes": None}


@pytest.fixture
def cluster(make_cluster):
    """Its transactions are near the end of pg_xact's first file."""
    cluster = make_cluster({"autovacuum": "off"}, faults=True, next_xid=XIDS_PER_SEGMENT - 2000)
    cluster.execute("ALTER DATABASE template0 ALLOW_CONNECTIONS true")
    cluster.execute("SELECT mq_create_topic('t', 1), mq_subscribe('t', 'g'), mq_send('t', 'consumed')")
    cluster.execute("SELECT mq_expire()")
    return cluster


def forget_transactions(cluster):
    cluster.execute("DO $$ BEGIN FOR n IN 1..2500 LOOP PERFORM pg_current_xact_id(); COMMIT; END LOOP; END $$")
    cluster.run("vacuumdb", "--all", "--freeze")
    assert not (cluster.data / "pg_xact/0000").exists()


def fail_at(cluster, point, statement):
    cluster.arm(point, "error")
    with raises("XX000", "fault point"):
        cluster.execute(statement)


def crash_before_the_verdict(cluster):
    """Leaves undecided what committed, and what was appended but never will."""
    def never_commits():
        with contextlib.suppress(psycopg.OperationalError):
            cluster.execute("SELECT mq_send('t', 'never')")

    with cluster.frozen(cluster.worker_pid()), concurrent.futures.ThreadPoolExecutor() as pool:
        try:
            cluster.execute("SELECT mq_send('t', 'committed'), mq_send('t', 'delayed', delay => '1 ms')")
            fail_at(cluster, "append_after", "SELECT mq_send('t', 'never'), mq_send('t', 'never', delay => '1 ms')")
            fail_at(cluster, "append_after", "BEGIN; SELECT mq_send('t', 'never'); PREPARE TRANSACTION 'never'")
            cluster.arm("commit_before", "pause")
            pool.submit(never_commits)
            cluster.wait_reached("commit_before")
            cluster.execute("CREATE TABLE flushes_the_wal ()")
        finally:
            cluster.kill()
    cluster.disarm("commit_before")


def bodies(cluster):
    return cluster.column("SELECT body FROM mq.t")


def wait_for_bodies(cluster, *expected):
    wait_until(lambda: len(bodies(cluster)) >= len(expected), "the messages")
    cluster.execute("SELECT mq_expire()")
    assert bodies(cluster) == list(expected) and cluster.value("SELECT delayed FROM mq_topics") == 0


def restart_with(cluster, settings):
    cluster.stop()
    cluster.configure(settings)
    cluster.start()


@pytest.mark.parametrize("crashes_again", [False, True])
def test_recovery_saves_the_outcomes_for_a_worker_that_comes_too_late(cluster, crashes_again):
    crash_before_the_verdict(cluster)
    restart_with(cluster, WORKER_AWAY)
    forget_transactions(cluster)
    if crashes_again:
        cluster.restart("kill")
    cluster.stop()
    read = cluster.run("postgres", "--single", "-D", cluster.data, "postgres",
                       input="SELECT string_agg(body, ' ') FROM mq.t\n")
    assert '"consumed committed"' in read.stdout

    restart_with(cluster, WORKER_BACK)
    wait_for_bodies(cluster, "consumed", "committed", "delayed")
    assert cluster.rows("SELECT * FROM mq_verify()") == [] and "no longer known" not in cluster.log()
    cluster.execute("SELECT mq_rebuild()")
    assert bodies(cluster) == ["consumed", "committed", "delayed"]


def test_a_pull_that_committed_before_the_crash_counts_and_one_that_did_not_does_not(cluster):
    cluster.execute("SELECT mq_send('t', 'unread')")
    cluster.execute("SELECT mq_expire()")
    with cluster.frozen(cluster.worker_pid()):
        assert cluster.column("SELECT body FROM mq_pull('t', 'g', 1)") == ["consumed"]
        fail_at(cluster, "commit_before", "SELECT mq_pull('t', 'g', 1)")
        cluster.execute("CREATE TABLE flushes_the_wal ()")
        cluster.kill()
    restart_with(cluster, WORKER_AWAY)
    forget_transactions(cluster)
    restart_with(cluster, WORKER_BACK)
    assert cluster.column("SELECT body FROM mq_pull('t', 'g')") == ["unread"]


def test_a_standby_saves_them_too_and_its_readers_do_not_guess(cluster):
    standby = cluster.standby()
    crash_before_the_verdict(cluster)
    restart_with(cluster, WORKER_AWAY)
    forget_transactions(cluster)
    standby.wait_for_replay(cluster)
    assert bodies(standby) == ["consumed", "committed"]

    saved = standby.store / "outcomes"
    saved.rename(standby.dir / "outcomes")
    for query in ["SELECT * FROM mq.t", "SELECT * FROM mq_messages('t', 0, from_offset => 2)"]:
        with raises("55000", UNKNOWN):
            standby.execute(query)
    (standby.dir / "outcomes").rename(saved)
    standby.promote()
    wait_for_bodies(standby, "consumed", "committed", "delayed")


def test_without_them_the_store_stays_closed_until_the_operator_decides(cluster):
    crash_before_the_verdict(cluster)
    restart_with(cluster, WORKER_AWAY)
    forget_transactions(cluster)
    saved = cluster.store / "outcomes"
    saved.write_bytes(saved.read_bytes()[:-8] + bytes(8))
    restart_with(cluster, WORKER_BACK)

    wait_until(lambda: status(cluster, "state = 'closed' AND last_error LIKE '%no longer known'"), "the report")
    with raises("55000", UNKNOWN + r"(?s:.*)mqstore\.unknown_outcome"):
        bodies(cluster)
    assert cluster.column("SELECT body FROM mq_messages('t', max_messages => 1)") == ["consumed"]
    assert cluster.column("SELECT problem FROM mq_verify()") == [
        "the outcome of the record's transaction is no longer known"] * 4
    cluster.execute("CHECKPOINT")

    cluster.configure({"mqstore.unknown_outcome": "aborted"})
    cluster.execute("SELECT mq_send('t', 'new')")
    wait_until(lambda: not cluster.rows("SELECT * FROM mq_verify()"), "the prepared send to go")
    cluster.configure({"mqstore.unknown_outcome": None})
    wait_for_bodies(cluster, "consumed", "new")


@pytest.mark.parametrize("ending, assumption, expected", [("ROLLBACK", "aborted", []),
                                                          ("COMMIT", "committed", ["prepared"])])
def test_a_prepared_send_that_ends_meanwhile_is_reported_and_holds_up_no_other(cluster, ending, assumption, expected):
    cluster.execute("BEGIN; SELECT mq_send('t', 'prepared'); PREPARE TRANSACTION 'p'")
    cluster.kill()
    restart_with(cluster, WORKER_AWAY)
    cluster.execute(f"{ending} PREPARED 'p'")
    forget_transactions(cluster)
    restart_with(cluster, WORKER_BACK)

    cluster.wait_for_log(f"WARNING: +{UNKNOWN}")
    cluster.execute("BEGIN; SELECT mq_send('t', 'another'); PREPARE TRANSACTION 'q'")
    cluster.execute("COMMIT PREPARED 'q'")
    wait_for_bodies(cluster, "consumed", "another")
    assert len(cluster.rows("SELECT * FROM mq_verify()")) == 1

    cluster.configure({"mqstore.unknown_outcome": assumption})
    wait_until(lambda: not cluster.rows("SELECT * FROM mq_verify()"), "the prepared send to be finished")
    wait_for_bodies(cluster, "consumed", "another", *expected)


def test_a_topic_whose_creator_is_forgotten_stays(cluster):
    with cluster.connect() as db:
        db.execute("BEGIN; SELECT mq_create_topic('new'), mq_send('new', 'kept')")
        cluster.execute("SELECT mq_flush()")
        db.execute("COMMIT")
        cluster.kill()
    restart_with(cluster, WORKER_AWAY)
    forget_transactions(cluster)
    restart_with(cluster, {**WORKER_BACK, "mqstore.unknown_outcome": "aborted"})
    cluster.execute("SELECT mq_expire()")
    assert cluster.column("SELECT body FROM mq.new") == ["kept"]
