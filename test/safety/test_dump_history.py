"""A dump is exact, or is refused, when the worker takes away what its snapshot needs."""

import contextlib
from concurrent import futures

import pytest

from archive.archiving import archive, roll
from harness import raises, wait_until
from native.dumping import AS_ROWS, dump, restored, snapshot_of, unread
from test_stalled_commit import stalled

FEEDBACK = {"hot_standby_feedback": "on"}
READ_AND_COMPACT = "SELECT mq_pull('t', 'g'); SELECT mq_alter_topic('t', 'compact_after', '0')"
TOPICS = "DECLARE c CURSOR FOR SELECT (r).topic_name FROM (SELECT mq_dump.stream() r OFFSET 0) s"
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


def wait_for_compaction(cluster, bodies, topic="t"):
    wait_until(lambda: cluster.execute("SELECT mq_expire()") or
               cluster.column(f"SELECT body FROM mq.{topic}") == bodies, "compaction")


def test_compaction_of_what_was_unread_at_the_snapshot_fails_a_dump(cluster):
    fill_to_compact(cluster)
    with snapshot_of(cluster.connect()) as snapshot:
        cluster.execute(READ_AND_COMPACT)
        wait_for_compaction(cluster, ["b2"])
        with refused():
            dump(cluster, "postgres", snapshot)


@pytest.mark.parametrize("options", [[], [AS_ROWS]])
def test_what_was_compacted_before_a_group_began_is_not_missed(cluster, options):
    cluster.execute("CREATE TABLE parent (n int); SELECT mq_create_topic('other', 1), mq_create_topic('t', 1)")
    cluster.execute("SELECT mq_send('t', n::text, 'k') FROM generate_series(1, 5) n")
    with contextlib.ExitStack() as dumping:
        with stalled(cluster, "SELECT mq_send('other', 'x')"):    # The dump reads the commitlog from here.
            cluster.execute("SELECT mq_alter_topic('t', 'compact_after', '0')")
            wait_for_compaction(cluster, ["5"])
            cluster.execute("SELECT mq_subscribe('t', 'g')")
            snapshot = dumping.enter_context(snapshot_of(as_pg_dump(cluster.connect())))
        script = dump(cluster, "postgres", snapshot, "--exclude-schema=pg_temp*", *options)
    assert bodies(cluster, script) == ["5"]


@pytest.mark.parametrize("read", ["SELECT (r).body FROM (SELECT mq_dump.stream() r OFFSET 0) s", "TABLE mq.t"])
@pytest.mark.parametrize("last", ["", "newer"])
def test_a_value_is_not_dumped_without_the_message_that_ends_its_key(make_cluster, read, last):
    """A standby cannot hold up compaction.  A value that has a successor is no harm."""
    primary = make_cluster()
    primary.execute("SELECT mq_create_topic('t', 1), mq_send('t', 'value', 'a')")
    primary.execute("SELECT mq_send('t', repeat('x', 1000), n::text) FROM generate_series(1, 500) n")
    primary.execute("SELECT mq_send('t', 'older', 'a'), mq_send('t', %s, 'a')", [last])
    standby = primary.standby()
    db = standby.connect()
    db.execute(f"BEGIN ISOLATION LEVEL REPEATABLE READ, READ ONLY; DECLARE c NO SCROLL CURSOR FOR {read}; MOVE 2 IN c")
    primary.execute("SELECT mq_alter_topic('t', 'compact_after', '0')")
    wait_until(lambda: primary.execute("SELECT mq_expire()") or not primary.rows("TABLE mq.t OFFSET 501"), "compaction")
    standby.wait_for_replay(primary)
    with contextlib.nullcontext() if last else raises("40001", 'could not dump topic "t"'):
        assert db.rows("FETCH ALL FROM c")
        if read.startswith("TABLE"):
            db.execute("SELECT FROM mq_dump.stream()")


def test_a_topic_that_gains_a_consumer_is_compacted_once_it_is_dumped(cluster):
    cluster.execute("""SELECT mq_create_topic('a', 1024), mq_subscribe('a', 'fan', broadcast => true),
                              mq_create_topic('b', 1), mq_subscribe('b', 'g');
                       SELECT mq_send('a', n::text, 'k') FROM generate_series(1, 5) n;
                       SELECT mq_send('b', repeat('x', 1000)) FROM generate_series(1, 200)""")
    db = cluster.connect()
    db.execute(f"BEGIN ISOLATION LEVEL REPEATABLE READ, READ ONLY; {TOPICS}")
    assert db.column("FETCH 1 FROM c") == ["a"]
    cluster.execute("SELECT mq_pull('a', 'fan', consumer => 'new'); SELECT mq_pull('b', 'g', 1)")
    while db.column("FETCH 1 FROM c") != ["b"]:
        pass
    cluster.execute("SELECT mq_alter_topic('a', 'compact_after', '0')")
    wait_for_compaction(cluster, ["5"], "a")
    assert db.rows("FETCH ALL FROM c")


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
    db.execute(TOPICS)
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
