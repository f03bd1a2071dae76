"""A dump is exact, or is refused, when the worker takes away what its snapshot needs."""

import contextlib
from concurrent import futures

import pytest

from archive.archiving import archive, roll
from harness import raises, wait_until
from native.dumping import dump, restored, snapshot_of, unread
from test_stalled_commit import stalled

FEEDBACK = {"hot_standby_feedback": "on"}
READ_AND_COMPACT = "SELECT mq_pull('t', 'g'); SELECT mq_alter_topic('t', 'compact_after', '0')"
THREE = "SELECT mq_send('t', n::text) FROM generate_series(1, 3) n"


def create(cluster):
    cluster.execute("SELECT mq_create_topic('other', 1), mq_create_topic('t', 1), mq_subscribe('t', 'g')")


def bodies(cluster, script):
    return [row.body for row in unread(restored(cluster, script))["g", None]]


def as_pg_dump(db):
    """Its transaction then keeps the topics."""
    db.execute("SET synchronize_seqscans = off; SELECT set_config('search_path', '', false)")
    return db


def open_a_gap(cluster):
    """In place of the second file."""
    roll(cluster)
    wait_until(lambda: cluster.execute("SELECT mq_expire()") or not list(cluster.store.glob(f"commitlog/*{1 << 20}")),
               "a gap")


def refused(topic="t"):
    return pytest.raises(RuntimeError, match=f'could not dump topic "{topic}"')


def fill_to_compact(cluster):
    """Compaction leaves only b2, and a group that has read a1 would never learn that it was deleted."""
    create(cluster)
    cluster.execute("""SELECT mq_send('t', body, key)
                       FROM (VALUES ('a1', 'a'), ('b1', 'b'), ('b2', 'b'), ('', 'a')) messages (body, key)""")
    cluster.execute("SELECT mq_pull('t', 'g', 1)")


def test_a_dump_holds_up_compaction(cluster):
    fill_to_compact(cluster)
    with snapshot_of(as_pg_dump(cluster.connect())) as snapshot:
        cluster.execute(READ_AND_COMPACT)
        cluster.execute("SELECT mq_expire()")
        assert cluster.value("SELECT count(*) FROM mq.t") == 4
        script = dump(cluster, "postgres", snapshot)
    assert bodies(cluster, script) == ["b1", "b2", ""]


def test_compaction_of_what_was_unread_at_the_snapshot_fails_a_dump(cluster):
    fill_to_compact(cluster)
    with snapshot_of(cluster.connect()) as snapshot:
        cluster.execute(READ_AND_COMPACT)
        wait_until(lambda: cluster.execute("SELECT mq_expire()") or cluster.column("SELECT body FROM mq.t") == ["b2"],
                   "compaction")
        with refused():
            dump(cluster, "postgres", snapshot)


def test_a_seek_in_a_kept_file_that_commits_after_the_snapshot_is_not_dumped(cluster):
    """The group's earlier place lies before the gap, so the dump cannot be sure of it."""
    create(cluster)
    cluster.execute(f"CREATE TABLE parent (n int); {THREE}")
    with contextlib.ExitStack() as dumping:
        with stalled(cluster, "SELECT mq_seek('t', 'g', 'latest')"):
            roll(cluster)
            open_a_gap(cluster)
            for _ in range(2):    # A verdict, and then a record that the snapshot sees.
                cluster.execute("SELECT mq_send('other', 'x')")
                cluster.execute("SELECT mq_expire()")
            snapshot = dumping.enter_context(snapshot_of(as_pg_dump(cluster.connect())))
        cluster.execute("SELECT mq_expire()")
        with refused():
            dump(cluster, "postgres", snapshot, "--exclude-schema=pg_temp*")


def test_a_gap_that_opens_after_the_copy_of_the_present_is_no_old_one(make_cluster):
    primary = make_cluster(FEEDBACK, faults=True)
    create(primary)
    primary.execute(THREE)
    puller = primary.connect()
    puller.execute("BEGIN; SELECT pg_current_xact_id()")    # Below the snapshot's xmin, so the topic seems unchanged.
    primary.execute("BEGIN; SELECT mq_send('other', 'prepared'); PREPARE TRANSACTION 'keeper'")
    roll(primary)
    primary.execute("SELECT mq_flush()")
    standby = primary.standby()
    with futures.ThreadPoolExecutor() as pool:
        with standby.paused("dump_copied"):
            with primary.paused("verdict_before"):
                puller.execute("SELECT mq_pull('t', 'g', 2); COMMIT")
                standby.wait_for_replay(primary)
                dumping = pool.submit(dump, standby, "postgres")
                standby.wait_reached("dump_copied")
            open_a_gap(primary)
            standby.wait_for_replay(primary)
        with refused("other"):    # the first
            dumping.result()


@pytest.mark.parametrize("removal", ["TRUNCATE mq.t", "DELETE FROM mq.t", None])
def test_a_removal_whose_file_goes_while_an_earlier_topic_is_dumped(make_cluster, removal):
    primary = make_cluster(FEEDBACK)
    create(primary)
    primary.execute("SELECT mq_send('other', 'x'), mq_send('t', 'job')")
    standby = primary.standby()
    db = standby.connect()
    db.execute("BEGIN ISOLATION LEVEL REPEATABLE READ, READ ONLY; SELECT 1")
    primary.execute(removal or "SELECT mq_pull('t', 'g')")
    primary.execute("SELECT mq_expire()")
    standby.wait_for_replay(primary)
    db.execute("DECLARE c CURSOR FOR SELECT (r).topic_name FROM (SELECT mq_dump.stream() r OFFSET 0) s")
    assert db.column("FETCH 1 FROM c") == ["other"]
    archive(primary)
    standby.wait_for_replay(primary)
    if removal:
        with raises("40001", 'could not dump topic "t"'):
            db.execute("FETCH ALL FROM c")
    else:
        assert "t" in db.column("FETCH ALL FROM c")


def test_expiry_that_overtakes_the_scan_of_a_table(make_cluster):
    primary = make_cluster(FEEDBACK)
    create(primary)
    primary.execute("SELECT mq_send('t', n::text) FROM generate_series(1, 1000) n")
    standby = primary.standby()
    db = standby.connect()
    db.execute("BEGIN ISOLATION LEVEL REPEATABLE READ, READ ONLY")
    db.execute("DECLARE c NO SCROLL CURSOR FOR SELECT * FROM mq.t; MOVE 2 IN c")
    primary.execute("SELECT mq_pull('t', 'g', 500); SELECT mq_alter_topic('t', 'retention', '1 ms')")
    wait_until(lambda: primary.value("SELECT messages FROM mq_expire(), mq_topics WHERE topic = 't'") == 500, "expiry")
    standby.wait_for_replay(primary)
    assert len(db.rows("FETCH ALL FROM c")) == 500
    with raises("40001", 'could not dump topic "t"'):
        db.execute("SELECT FROM mq_dump.stream()")
