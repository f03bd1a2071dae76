"""A transaction that does not end keeps its own commitlog file, and later ones go all the same."""

import shutil
from concurrent import futures

import pytest

from archive.archiving import archive, roll
from archive.segment_file import files_with
from harness import give_to_server, run_as_server, wait_until
from mishaps import assert_same_store, files, status
from native.dumping import assert_finished, dump, load, pending
from test_stalled_commit import stalled

MB = 1 << 20
SETUP = """CREATE TABLE parent (n int);
           SELECT mq_create_topic('t', 2), mq_subscribe('t', 'g'), mq_subscribe('t', 'jobs');
           SELECT mq_create_topic('other', 1), mq_send('other', 's3cr3t', key => 'gone'),
                  mq_send('other', 'late s3cr3t', key => 'gone', delay => '1 h');
           SELECT mq_send('t', body, key => body, queue => 0) FROM unnest('{acked, leased, deleted}'::text[]) body;
           SELECT mq_send('t', 'cancelled', key => 'cancelled', delay => '1 h')"""
CANCEL = "SELECT mq_cancel('t', id) FROM mq_pending('t') WHERE key = 'cancelled'"
WORK = f"""SELECT mq_send('t', 'stalled', key => 'stalled', queue => 0), mq_send('t', 'delayed', delay => '1 h');
           SELECT mq_pull('t', 'g', 1); SELECT mq_ack('t', 'jobs', id) FROM mq_pending('t') WHERE key = 'acked';
           SELECT mq_pull('t', 'jobs', 1, '1 h'); DELETE FROM mq.t WHERE body = 'deleted'; {CANCEL}"""
STATE = """SELECT array(SELECT body FROM mq.t WHERE queue = 0 ORDER BY queue_offset + 0) AS bodies,
                  (SELECT next_offset FROM mq_offsets WHERE topic = 't' AND consumer_group = 'g' AND queue = 0),
                  array(SELECT body FROM mq_pending('t') WHERE state = 'leased') AS leased,
                  array(SELECT body FROM mq_pending('t') WHERE state = 'delayed') AS delayed,
                  (SELECT count(*) FROM mq_find_key('t', 'stalled'::text)),
                  (SELECT messages FROM mq_topics WHERE topic = 't')"""
LATER = ["later"] * 3
COMMITTED = (["acked", "leased", "stalled"] + LATER, 1, ["leased"], ["delayed"], 1, 9)
ABORTED = (["acked", "leased", "deleted"] + LATER, 0, ["acked"], ["cancelled"], 0, 9)


def set_up(cluster):
    cluster.execute(SETUP)
    cluster.execute("SELECT mq_pull('t', 'jobs', 1, '1 h')")


def commitlog(cluster):
    return [int(file.name) // MB for file in files(cluster, "commitlog")
            if int(file.name) < status(cluster, "log_end")]


def fill_files(cluster):
    """Three files' worth, with tombstones in the topic's own internal queues, and messages behind the stalled one."""
    for _ in range(3):
        cluster.execute("SELECT mq_send('t', 'later', queue => n) FROM generate_series(0, 1) n")
        cluster.execute("SELECT mq_cancel('t', %s)", [cluster.value("SELECT mq_send('t', 'x', delay => '1 h')")])
        cluster.execute("SELECT mq_subscribe('t', 'busy')")
        ids = cluster.column("SELECT id FROM mq_pull('t', 'busy', 100, '1 h')")
        cluster.execute("SELECT mq_ack('t', 'busy', id) FROM unnest(%s::uuid[]) id", [ids])
        roll(cluster)
    wait_until(lambda: cluster.execute("SELECT mq_expire()") or len(commitlog(cluster)) <= 2, "files to go")
    assert commitlog(cluster)[0] == 0 and commitlog(cluster)[-1] >= 3
    assert status(cluster, "disk_bytes") < 2.5 * MB


def without_counts(cluster):
    return cluster.rows(STATE)[0][:-1]


def assert_sound(cluster):
    assert cluster.rows("SELECT * FROM mq_verify()") == []
    assert status(cluster, "last_error") is None


def assert_first_file_goes(cluster):
    wait_until(lambda: status(cluster, "log_start") >= 3 * MB and commitlog(cluster)[0] >= 3, "the file to go")


@pytest.mark.parametrize("cause, end", [("lock", "commit"), ("lock", "cancel"), ("lock", "crash"),
                                        ("lock", "failover"), ("lock", "backup"), ("standby", "crash")])
def test_a_stalled_commit(cluster, cause, end):
    set_up(cluster)
    survivor = cluster
    standby = cluster.standby() if end in ("commit", "failover") else None
    with stalled(cluster, WORK, cause) as pid:
        fill_files(cluster)
        assert without_counts(cluster) == ABORTED[:-1]
        assert_sound(cluster)
        if standby:
            standby.wait_for_replay(cluster)
            standby.restart()
            standby.wait_for_replay(cluster)
            assert commitlog(standby) == commitlog(cluster) and without_counts(standby) == ABORTED[:-1]
            assert_sound(standby)
        if end == "cancel":
            cluster.execute("SELECT pg_cancel_backend(%s)", [pid])
        elif end == "failover":
            survivor = standby
            standby.promote()
        elif end == "backup":
            survivor = cluster.copy().start()
        elif end == "crash":
            cluster.restart("kill")

    # A commit that waits for a standby is already in the WAL.
    expected = COMMITTED if end == "commit" or cause == "standby" else ABORTED
    assert_first_file_goes(survivor)
    if end == "commit":
        assert_same_store(cluster, standby)
    for _ in ["as it is", "rebuilt after a crash"]:
        assert survivor.rows(STATE) == [expected]
        assert_sound(survivor)
        survivor.restart("kill")
        survivor.execute("SELECT mq_rebuild()")


@pytest.mark.parametrize("late", [["commitlog"], ["consumequeue", "index"], ["commitlog", "archive", "checkpoint"],
                                  ["commitlog", "consumequeue", "index", "archive"]], ids=" ".join)
def test_a_backup_during_which_gaps_open(make_cluster, scratch, cluster, late):
    """It copies some parts of the store before the files go, and the others afterwards."""
    cluster.configure({"wal_keep_size": "1GB"})
    set_up(cluster)
    data, db = scratch / "data", cluster.connect()
    with stalled(cluster, WORK):
        roll(cluster)
        db.execute("SELECT pg_backup_start('by hand', true)")
        worker = cluster.worker_pid()
        with cluster.frozen(worker):    # cp fails at a file that goes
            run_as_server(["cp", "-a", cluster.data, data])
        fill_files(cluster)
        with cluster.frozen(worker):
            for part in late:
                run_as_server(["rm", "-rf", data / "mqstore" / part])
                run_as_server(["cp", "-a", cluster.store / part, data / "mqstore"])
    (data / "backup_label").write_text(db.value("SELECT labelfile FROM pg_backup_stop(false)"))
    cluster.stop()
    run_as_server(["cp", "-a", cluster.data / "pg_wal", data])
    give_to_server(data / "backup_label")
    (data / "postmaster.pid").unlink()
    restored = make_cluster(data=data, extension=False)
    assert_first_file_goes(restored)
    assert restored.rows(STATE) == [COMMITTED]
    assert_sound(restored)


def test_what_is_erased_leaves_the_file_that_stays(cluster):
    set_up(cluster)
    with stalled(cluster, WORK):
        fill_files(cluster)
        assert cluster.column("SELECT body FROM mq_find_key('other', 'gone'::text)") == ["s3cr3t"]
        assert cluster.value("SELECT mq_erase('other', 'gone'::text)") == 2
        cluster.execute("SELECT mq_expire()")
        assert files_with(cluster.store, "s3cr3t") == []


def test_an_archived_send_stops_expiry_and_a_new_group_until_it_commits(cluster):
    set_up(cluster)
    with stalled(cluster, "SELECT mq_send('t', 'stalled', queue => 0)"):
        fill_files(cluster)
        cluster.execute("SELECT mq_subscribe('t', 'new', start => 'latest')")
        cluster.execute("SELECT mq_alter_topic('t', 'retention', '1 ms'), mq_alter_topic('t', 'max_retention', '1 ms')")
        cluster.execute("SELECT mq_expire()")
        assert cluster.column("SELECT min_offset FROM mq_queues WHERE topic = 't' ORDER BY queue") == [3, 3]
        cluster.execute("SELECT mq_alter_topic('t', 'retention', '1 h'), mq_alter_topic('t', 'max_retention', '1 h')")
    assert cluster.column("SELECT body FROM mq_pull('t', 'new')") == ["stalled"] + LATER


def test_a_pending_message_that_has_expired_survives_its_stalled_nack(cluster):
    set_up(cluster)
    cluster.execute("SELECT mq_alter_topic('t', 'retention', '1 ms'), mq_alter_topic('t', 'max_retention', '1 ms')")
    with stalled(cluster, "SELECT mq_nack('t', 'jobs', id, '1 h', reason => 'why') FROM mq_pending('t', 'jobs')"):
        fill_files(cluster)
    assert_first_file_goes(cluster)
    cluster.restart("kill")
    assert cluster.rows("SELECT body, state, reason FROM mq_pending('t', 'jobs')") == [("acked", "retrying", "why")]


@pytest.mark.parametrize("end", ["COMMIT", "ROLLBACK"])
def test_an_idle_transaction_that_cancels_a_message_and_holds_another(cluster, end):
    set_up(cluster)
    db = cluster.connect()
    db.execute(f"BEGIN; {CANCEL}; SELECT mq_ack('t', 'jobs', id) FROM mq_pending('t', 'jobs')")
    fill_files(cluster)
    db.execute(end)
    assert_first_file_goes(cluster)
    cluster.restart("kill")
    assert cluster.rows(STATE)[0][2:4] == (([], []) if end == "COMMIT" else (["acked"], ["cancelled"]))
    assert_sound(cluster)


def test_a_prepared_send_is_found_and_rebuilt(cluster):
    set_up(cluster)
    cluster.execute("BEGIN; SELECT mq_send_once('t', 'once', 'first', queue => 0); PREPARE TRANSACTION 'first'")
    for number in range(2):
        cluster.execute(f"BEGIN; SELECT mq_send('t', 'x', queue => 1); PREPARE TRANSACTION 'x{number}'")
        cluster.execute(f"ROLLBACK PREPARED 'x{number}'")
        roll(cluster)
    fill_files(cluster)
    assert cluster.rows("SELECT held_by_topic, held_by_group, held_bytes FROM mq_status") == [("t", None, MB)]

    cluster.stop()
    for part in ["consumequeue", "index"]:
        shutil.rmtree(cluster.store / part)
    cluster.start()
    cluster.execute("SELECT mq_rebuild()")
    assert_sound(cluster)
    rival = cluster.connect()
    rival.execute("SET lock_timeout = '50 ms'")
    with pytest.raises(Exception, match="lock timeout"):
        rival.execute("SELECT mq_send_once('t', 'once', 'second')")
    cluster.execute("COMMIT PREPARED 'first'")
    assert_first_file_goes(cluster)
    assert cluster.column("SELECT body FROM mq.t WHERE body IN ('first', 'second', 'x')") == ["first"]
    assert status(cluster, "held_by_topic") is None


def test_the_index_goes_with_the_files(make_cluster):
    cluster = make_cluster({"mqstore.index_entries": 1000, "mqstore.index_slots": 100})
    set_up(cluster)
    with stalled(cluster, WORK):
        cluster.execute("SELECT mq_send('other', 'x', key => n) FROM generate_series(1, 2000) n")
        roll(cluster)
        cluster.execute("SELECT mq_send('other', 'x', key => n) FROM generate_series(2001, 7000) n")
        cluster.execute("TRUNCATE mq.other")
        cluster.execute("SELECT mq_send('other', 'kept', key => 'k')")
        fill_files(cluster)
        assert len(files(cluster, "index")) <= 7
        assert_sound(cluster)
        cluster.restart("kill")
    assert cluster.column("SELECT body FROM mq_find_key('other', 'k'::text)") == ["kept"]
    assert_sound(cluster)


def test_a_dump_is_exact(cluster):
    set_up(cluster)
    cluster.execute("CREATE DATABASE copy")
    with stalled(cluster, WORK, "standby"):
        fill_files(cluster)
        script = dump(cluster, "postgres")
        before = pending(cluster.connect())
    copy = cluster.connect("copy")
    load(cluster, copy, script)
    assert_finished(copy)
    assert without_counts(copy)[:2] == ABORTED[:2] and pending(copy) == before


@pytest.mark.parametrize("end", ["COMMIT", "ROLLBACK"])
def test_entries_are_rebuilt_whose_file_was_kept_for_a_while(cluster, end):
    """It goes in a step of its own, behind a file that still stays."""
    cluster.execute("SELECT mq_create_topic('t', 1)")
    for name in ["first", "second"]:
        cluster.execute(f"BEGIN; SELECT mq_send('t', '{name}'); PREPARE TRANSACTION '{name}'")
        roll(cluster)
    roll(cluster)
    wait_until(lambda: cluster.execute("SELECT mq_expire()") or 2 not in commitlog(cluster), "a later file to go")
    assert commitlog(cluster)[:2] == [0, 1]
    cluster.execute(f"{end} PREPARED 'second'")
    wait_until(lambda: cluster.execute("SELECT mq_expire()") or 1 not in commitlog(cluster), "the second file to go")
    cluster.stop()
    shutil.rmtree(cluster.store / "consumequeue")
    cluster.start().execute("COMMIT PREPARED 'first'")
    expected = ["second", "first"] if end == "COMMIT" else ["first"]
    wait_until(lambda: cluster.column("SELECT body FROM mq.t ORDER BY log_offset") == expected, "the messages")
    assert_sound(cluster)


def test_a_lookup_leaves_alone_the_index_files_of_a_gap_which_are_about_to_go(make_cluster):
    cluster = make_cluster(faults=True)
    cluster.execute("SELECT mq_create_topic('t', 1), mq_send('t', 'first', key => 'k')")
    cluster.execute("BEGIN; SELECT mq_send('t', 'prepared'); PREPARE TRANSACTION 'keeper'")
    roll(cluster)
    cluster.execute("SELECT mq_flush()")
    before = set(files(cluster, "index"))
    cluster.execute("SELECT mq_send('t', 'many', key => n) FROM generate_series(1, 500) n")
    cluster.execute("SELECT mq_flush()")
    doomed = sorted(set(files(cluster, "index")) - before)[:-1]
    roll(cluster)
    cluster.execute("SELECT mq_flush()")
    reader = cluster.connect()
    lookup = "SELECT body FROM mq_find_key('t', 'k') UNION ALL SELECT state FROM mq_trace('t', 'k')"
    assert doomed and reader.column(lookup) == ["first"]
    with futures.ThreadPoolExecutor() as pool:
        with cluster.paused("sweep_before_index"):
            cleaning = pool.submit(cluster.execute, "SELECT mq_expire()")
            cluster.wait_reached("sweep_before_index")
            assert commitlog(cluster)[0] == 0 and 1 not in commitlog(cluster)
            for file in doomed:
                file.write_bytes(b"")
                file.unlink()
            assert reader.column(lookup) == ["first"]
        cleaning.result()
    assert_sound(cluster)


@pytest.mark.parametrize("query, right", [("SELECT body FROM mq_find_key('t', 'k')", ["first"]),
                                          ("SELECT problem FROM mq_verify()", [])])
def test_a_gap_that_closes_is_not_taken_for_a_missing_index_file(make_cluster, query, right):
    cluster = make_cluster(faults=True)
    cluster.execute("SELECT mq_create_topic('t', 1), mq_send('t', 'first', key => 'k')")
    cluster.execute("BEGIN; SELECT mq_send('t', 'prepared'); PREPARE TRANSACTION 'keeper'")
    roll(cluster)
    cluster.execute("SELECT mq_send('t', 'many', key => n) FROM generate_series(1, 500) n")
    roll(cluster)
    wait_until(lambda: cluster.execute("SELECT mq_expire()") or 1 not in commitlog(cluster), "a gap")
    cluster.execute("SELECT mq_flush()")
    with futures.ThreadPoolExecutor() as pool:
        with cluster.paused("index_chain"):
            reading = pool.submit(cluster.connect().column, query)
            cluster.wait_reached("index_chain")
            cluster.execute("ROLLBACK PREPARED 'keeper'")
            cleaning = pool.submit(cluster.connect().execute, "SELECT mq_expire()")
            wait_until(lambda: status(cluster, "log_start") >= 2 * MB, "the gap to close")
        assert reading.result() == right
        cleaning.result()


def test_a_dump_is_refused_if_a_gap_opens_in_the_history_that_it_reads(make_cluster):
    """On a standby, where it cannot keep the files."""
    primary = make_cluster({"hot_standby_feedback": "on"}, faults=True)
    primary.execute("SELECT mq_create_topic('t', 1), mq_create_topic('other', 1), mq_subscribe('t', 'g')")
    primary.execute("SELECT mq_send('t', 'm') FROM generate_series(1, 3)")
    primary.execute("BEGIN; SELECT mq_send('other', 'prepared'); PREPARE TRANSACTION 'keeper'")
    standby = primary.standby()
    roll(primary)
    primary.execute("SELECT mq_flush()")
    standby.wait_for_replay(primary)
    exporter = standby.connect()
    exporter.execute("BEGIN ISOLATION LEVEL REPEATABLE READ")
    snapshot = exporter.value("SELECT pg_export_snapshot()")
    assert len(primary.rows("SELECT FROM mq_pull('t', 'g', 2)")) == 2
    primary.execute("BEGIN; SELECT mq_send('other', 'prepared'); PREPARE TRANSACTION 'second'")
    roll(primary)
    primary.execute("SELECT mq_flush()")
    standby.wait_for_replay(primary)
    with futures.ThreadPoolExecutor() as pool:
        with standby.paused("history_record"):
            dumping = pool.submit(standby.run, "pg_dump", f"--snapshot={snapshot}", check=False)
            standby.wait_reached("history_record")
            primary.execute("ROLLBACK PREPARED 'second'")
            wait_until(lambda: primary.execute("SELECT mq_expire()") or 1 not in commitlog(primary), "a gap")
            standby.wait_for_replay(primary)
        result = dumping.result()
    assert result.returncode != 0 and 'could not dump topic "t"' in result.stderr


def test_a_dump_is_refused_if_the_file_goes_that_has_what_awaited_a_verdict(make_cluster):
    """Though nothing has changed since its snapshot."""
    primary = make_cluster({"hot_standby_feedback": "on"}, faults=True)
    primary.execute("SELECT mq_create_topic('t', 1), mq_subscribe('t', 'g'), mq_send('t', 'm')")
    primary.execute("SELECT mq_flush()")
    standby = primary.standby()
    with futures.ThreadPoolExecutor() as pool:
        with standby.paused("history_record"):
            with primary.paused("verdict_before"):
                assert primary.column("SELECT body FROM mq_pull('t', 'g', lease => '1 h')") == ["m"]
                standby.wait_for_replay(primary)
                dumping = pool.submit(standby.run, "pg_dump", check=False)
                standby.wait_reached("history_record")
            archive(primary)
            standby.wait_for_replay(primary)
        result = dumping.result()
    assert result.returncode != 0 and 'could not dump topic "t"' in result.stderr


def test_a_dump_has_a_lease_in_a_kept_file_that_is_acked_meanwhile(make_cluster):
    cluster = make_cluster(faults=True)
    cluster.execute("CREATE DATABASE copy")
    cluster.execute("""CREATE TABLE parent (n int); CREATE TABLE other (n int);
                       SELECT mq_create_topic('t', 1), mq_subscribe('t', 'g'), mq_create_topic('late', 1)""")
    id = cluster.value("SELECT mq_send('t', 'm')")
    leaser, blocker = cluster.connect(), cluster.connect()
    leaser.execute("CREATE TEMP TABLE child () INHERITS (other) ON COMMIT DELETE ROWS")
    with futures.ThreadPoolExecutor() as pool, stalled(cluster, "SELECT mq_send('late', 'x')"):
        with blocker.transaction():
            blocker.execute("LOCK other IN ACCESS SHARE MODE")
            lease = pool.submit(leaser.execute, "SELECT mq_pull('t', 'g', 1, '1 h'); INSERT INTO child VALUES (1)")
            wait_until(lambda: cluster.value("SELECT count(*) FROM pg_locks WHERE NOT granted") == 2, "the stall")
            roll(cluster)
            roll(cluster)
            wait_until(lambda: cluster.execute("SELECT mq_expire()") or 1 not in commitlog(cluster), "a gap")
        lease.result()
        cluster.execute("SELECT mq_flush()")
        with cluster.paused("history_record"):
            script = pool.submit(dump, cluster, "postgres", "--exclude-schema=pg_temp*", "--exclude-table=parent")
            cluster.wait_reached("history_record")
            assert cluster.value("SELECT mq_ack('t', 'g', %s)", [id])
            cluster.execute("SELECT mq_flush()")
        script = script.result()
    copy = cluster.connect("copy")
    load(cluster, copy, script)
    assert copy.column("SELECT body FROM mq_pending('t')") == ["m"]


def test_a_lookup_goes_on_when_the_file_goes_that_it_scans_ahead_of_the_index(make_cluster):
    cluster = make_cluster(faults=True)
    cluster.execute("SELECT mq_create_topic('t', 1), mq_send('t', 'first', key => 'k')")
    cluster.execute("SELECT mq_flush()")
    with futures.ThreadPoolExecutor() as pool:
        with cluster.paused("search_tail"):
            with cluster.paused("index_roll"):
                cluster.execute("SELECT mq_send('t', 'many', key => n) FROM generate_series(1, 600) n")
                cluster.wait_reached("index_roll")
                lookup = pool.submit(cluster.connect().column, "SELECT body FROM mq_find_key('t', 'k')")
                cluster.wait_reached("search_tail")
            roll(cluster)
            wait_until(lambda: cluster.execute("SELECT mq_expire()") or 0 not in commitlog(cluster), "the file to go")
        assert lookup.result() == ["first"]


@pytest.mark.parametrize("point", ["index_read", "verify_index_file"])
@pytest.mark.parametrize("is_cleaned", [False, True])
def test_an_index_that_is_rebuilt_during_its_check_is_sound(make_cluster, point, is_cleaned):
    """The new files have the names of the old, unless the commitlog's start has moved."""
    cluster = make_cluster(faults=True)
    cluster.execute("SELECT mq_create_topic('t', 1)")
    if is_cleaned:
        cluster.execute("SELECT mq_send('t', 'early', key => n) FROM generate_series(1, 30) n")
        roll(cluster)
    cluster.execute("SELECT mq_send('t', 'many', key => n) FROM generate_series(1, 200) n")
    if is_cleaned:
        wait_until(lambda: cluster.execute("SELECT mq_expire()") or 0 not in commitlog(cluster), "the file to go")
    cluster.execute("SELECT mq_flush()")
    with futures.ThreadPoolExecutor() as pool:
        with cluster.paused(point):
            check = pool.submit(cluster.connect().rows, "SELECT * FROM mq_verify()")
            cluster.wait_reached(point)
            cluster.execute("SELECT mq_rebuild()")
            cluster.execute("SELECT mq_flush()")
        assert check.result() == []
