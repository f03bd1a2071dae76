"""Dumps, restores and copies beside a stalled commit, each other, and a crash."""

import contextlib
import time

import psycopg
import pytest

from harness import wait_until
from mishaps import status
from native.dumping import OWN_ROW, assert_finished, dump, load, parts, pending, unread
from safety.test_proportion import fill_files
from safety.test_stalled_commit import stalled


def new_copy(cluster, script):
    cluster.execute("CREATE DATABASE copy")
    copy = cluster.connect("copy")
    load(cluster, copy, script)
    return copy


@contextlib.contextmanager
def as_pg_dump(cluster, dbname="postgres", **options):
    dumper = cluster.connect(dbname, application_name="pg_dump", **options)
    dumper.execute("SET synchronize_seqscans = off; SELECT set_config('search_path', '', false)")
    with dumper.transaction():
        dumper.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ, READ ONLY")
        yield f"--snapshot={dumper.value('SELECT pg_export_snapshot()')}"


def test_truncated_dead_letter_stays_out_of_a_dump(cluster):
    db = cluster.connect()
    db.execute("""SELECT mq_create_topic('other'), mq_create_topic('t', 1), mq_subscribe('t', 'g'),
                         mq_send('t', 'truncated'); SET synchronous_commit = local""")
    bury = "SELECT mq_nack('t', 'g', id, dead => true) FROM mq_pull('t', 'g')"
    with stalled(cluster, "SELECT mq_send('other', 'x')", cause="standby"):
        for statement in bury, "TRUNCATE mq.t", "SELECT mq_send('t', 'kept')", bury:
            db.execute(statement)
        script = dump(cluster, "postgres")
    copy = new_copy(cluster, script)
    assert [row.body for row in pending(copy)] == ["kept"]
    assert_finished(copy)


def test_standby_that_started_during_a_commit_dumps_what_its_snapshot_saw(cluster):
    cluster.execute("""CREATE TABLE parent (n int);
                       SELECT mq_create_topic('t', 1), mq_subscribe('t', 'g'), mq_send('t', 'job')""")
    with contextlib.ExitStack() as stack:
        with stalled(cluster, "SELECT mq_pull('t', 'g')"):
            standby = cluster.standby()
            snapshot = stack.enter_context(as_pg_dump(standby))
        cluster.execute("SELECT mq_expire()")
        standby.wait_for_replay(cluster)
        script = dump(standby, "postgres", snapshot)
    assert [row.body for row in unread(new_copy(cluster, script))["g", None]] == ["job"]


def test_overdue_messages_that_are_restored_during_a_dump_get_their_stay(cluster):
    cluster.execute(f"SELECT mq_create_topic('t', 1), mq_send('t', 'old', tag => {OWN_ROW})")
    year = cluster.value("SELECT to_char(stored_at, 'YYYY-MM-') FROM mq.t")
    scripts = parts(dump(cluster, "postgres").replace(year, "2001-01-"))
    copy = new_copy(cluster, scripts["schema"])
    with as_pg_dump(cluster, "copy"):
        load(cluster, copy, scripts["state"] + scripts["groups"])
        copy.execute("SELECT mq_expire()")
    copy.execute("SELECT mq_expire()")
    assert copy.rows("SELECT body, extract(year FROM stored_at) FROM mq.t") == [("old", 2001)]
    cluster.wait_for_log('topic "t" .* has messages that are past their retention')


def test_crash_voids_what_a_savepoint_has_restored(cluster):
    """Recovery gives out again each transaction id that is in no WAL record's header."""
    cluster.execute("SELECT mq_create_topic('t', 1)")
    cluster.execute(f"SELECT mq_send('t', n::text, tag => {OWN_ROW}) FROM generate_series(1, 2) n")
    scripts = parts(dump(cluster, "postgres", "--inserts"))
    head, first, second, end = [line for line in scripts["state"].split("\n") if line.startswith("INSERT")]
    copy = new_copy(cluster, scripts["schema"])
    copy.execute(head + first)
    copy.execute(f"BEGIN; SAVEPOINT s; {second} RELEASE s; {end}")
    cluster.execute("SELECT pg_switch_wal()")
    cluster.restart("kill")
    for _ in range(3):
        cluster.execute("SELECT pg_current_xact_id()")
    cluster.execute("SELECT mq_expire()")
    assert cluster.column("SELECT body FROM mq.t", dbname="copy") == ["1"]


def test_restore_with_many_savepoints_holds_up_no_other_topic(cluster):
    cluster.execute("SELECT mq_create_topic('t', 1)")
    cluster.execute(f"SELECT mq_send('t', n::text, tag => {OWN_ROW}) FROM generate_series(1, 300) n")
    scripts = parts(dump(cluster, "postgres", "--inserts"))
    copy = new_copy(cluster, scripts["schema"])
    with copy.transaction():
        copy.execute("".join(f"SAVEPOINT s; {line} RELEASE s;"
                             for line in scripts["state"].split("\n") if line.startswith("INSERT")))
        cluster.execute("SELECT mq_send('t', 'later'), mq_alter_topic('t', 'retention', '1 ms')")
        wait_until(lambda: cluster.value("SELECT messages FROM mq_expire(), mq_topics") == 0, "it to expire")
    cluster.restart("kill")
    assert cluster.column("SELECT body::int FROM mq.t", dbname="copy") == list(range(1, 301))


def test_restore_that_is_rolled_back_has_its_verdict_while_snapshots_overflow(cluster):
    cluster.execute("SELECT mq_create_topic('t', 1), mq_send('t', 'dumped'); CREATE TABLE plain ()")
    scripts = parts(dump(cluster, "postgres", "--inserts"))
    head, message, _ = [line for line in scripts["state"].split("\n") if line.startswith("INSERT")]
    copy = new_copy(cluster, scripts["schema"])
    with copy.transaction():
        copy.execute("SAVEPOINT s; INSERT INTO public.plain DEFAULT VALUES; RELEASE s;" * 70)
        cluster.execute("SELECT pg_current_xact_id()")
        copy.execute(f"SAVEPOINT s; {head} {message} ROLLBACK TO s")
        wait_until(lambda: cluster.value("SELECT messages FROM mq_expire(), mq_topics", dbname="copy") == 0,
                   "its tombstone")
    assert cluster.rows("SELECT * FROM mq.t", dbname="copy") == []


def start_after_expiry(cluster):
    cluster.execute("SELECT mq_expire()")
    return status(cluster, "log_start")


def test_idle_dump_is_named_and_keeps_the_files_for_a_day(make_cluster, clock):
    cluster = make_cluster(env=clock.env)
    cluster.execute("SELECT mq_create_topic('t', 1)")
    with as_pg_dump(cluster):
        pid = cluster.value("SELECT pid FROM pg_stat_activity WHERE application_name = 'pg_dump'")
        fill_files(cluster, 2)
        assert start_after_expiry(cluster) == 0
        clock.wait(hours=23)
        assert start_after_expiry(cluster) == 0
        cluster.wait_for_log(f"process {pid} keeps the commitlog files for a dump")
        clock.wait(hours=1)
        assert start_after_expiry(cluster) > 0


@pytest.mark.parametrize("grant, keeps", [("SELECT ON mq.t", False), ("pg_read_all_data", True)])
def test_reader_keeps_no_files_from_another_database(cluster, grant, keeps):
    cluster.execute(f"SELECT mq_create_topic('t', 1); CREATE ROLE reader LOGIN; GRANT {grant} TO reader")
    new_copy(cluster, "CREATE EXTENSION mqstore; SELECT FROM mq_create_topic('other')")
    with as_pg_dump(cluster, user="reader"):
        fill_files(cluster, 2)
        assert (start_after_expiry(cluster) == 0) == keeps


def test_overlapping_dumps_keep_the_files_for_two_days(make_cluster, clock):
    cluster = make_cluster(env=clock.env)
    cluster.execute("SELECT mq_create_topic('t', 1)")
    with contextlib.ExitStack() as stack:
        stack.enter_context(as_pg_dump(cluster))
        fill_files(cluster, 2)
        for _ in range(3):
            assert start_after_expiry(cluster) == 0
            clock.wait(hours=16)
            stack.enter_context(as_pg_dump(cluster))
        assert start_after_expiry(cluster) > 0


def test_idle_restore_is_named_and_ended_only_when_space_is_short(make_cluster, clock):
    cluster = make_cluster(env=clock.env)
    cluster.execute("SELECT mq_create_topic('t', 1), mq_send('t', 'dumped')")
    scripts = parts(dump(cluster, "postgres", "--inserts"))
    head, message, _ = [line for line in scripts["state"].split("\n") if line.startswith("INSERT")]
    copy = new_copy(cluster, scripts["schema"])
    pid = copy.info.backend_pid
    copy.execute(f"BEGIN; SAVEPOINT s; {head} {message} RELEASE s")
    fill_files(cluster, 3)
    wait_until(lambda: status(cluster, "blocked_by_pid") == pid, "the restore to be named")
    clock.wait(hours=1)
    time.sleep(0.6)  # two looks of the worker
    copy.execute("SELECT")
    assert start_after_expiry(cluster) == 0 and status(cluster, "disk_bytes") < 2 << 20

    cluster.configure({"mqstore.max_size": "1MB"})
    wait_until(lambda: clock.wait(minutes=1) or f"terminating process {pid}," in cluster.log(), "its end")
    wait_until(lambda: start_after_expiry(cluster) > 0, "the files to go")
    with pytest.raises(psycopg.OperationalError):
        copy.execute("COMMIT")
    assert cluster.rows("SELECT * FROM mq.t", dbname="copy") == []
    assert cluster.column("SELECT body FROM mq.t") == ["dumped"]
