"""Clusters that the real libraries of earlier releases wrote, and those in which they meet the present one."""

import pytest

from harness import Ledger, raises, stage, wait_until
from sample_store import CONTENTS, LATER_CONTENTS, add_archive, add_jobs, contents, fill
from stored_bytes import FORMAT, STOPPED_RECOVERY, format_of, wal_records

CONVERTED = f"converted the message store to format {FORMAT}"
OLD_FORMAT = {"1.0": 1, "1.1": 2}
REFUSAL = {"1.0": "FATAL: +resource manager with ID 204 not registered", "1.1": "FATAL: .*newer version of mqstore"}
READS = ["messages", "found"]
HANDLER = """CREATE TABLE handled (body text, attempt int);
             CREATE FUNCTION handle(m mq_message) RETURNS void LANGUAGE sql
                 AS 'INSERT INTO public.handled VALUES (m.body, m.attempt)';
             SELECT mq_create_topic('jobs', 1), mq_subscribe('jobs', 'h'),
                    mq_alter_group('jobs', 'h', 'handler', 'handle'::text), mq_send('jobs', 'before')"""

each_release = pytest.mark.parametrize("version", ["1.0", "1.1"])
last_release = pytest.mark.parametrize("version", ["1.1"])


def is_at_1_0(cluster):
    return cluster.value("SELECT extversion = '1.0' FROM pg_extension WHERE extname = 'mqstore'")


def all_contents(cluster):
    return contents(cluster, CONTENTS if is_at_1_0(cluster) else CONTENTS | LATER_CONTENTS)


def reads(expected):
    """The part that can be seen before the extension is updated."""
    return {name: expected[name] for name in READS}


def fill_with_everything(cluster):
    """Delayed, leased, retrying and dead messages, expired files, and a send that is still prepared.

    From 1.1 on also an archive, removals, order by key and a handler.
    """
    cluster.execute("SELECT mq_create_topic('t', 3)")
    fill(cluster)
    if not is_at_1_0(cluster):
        add_archive(cluster)
        add_jobs(cluster)
        cluster.execute(HANDLER)
        wait_until(lambda: cluster.rows("TABLE handled"), "the handler")
    cluster.execute("BEGIN; SELECT mq_send('t', 'still prepared'); PREPARE TRANSACTION 'open'")
    expected = all_contents(cluster)
    assert all(expected.values()) and format_of(cluster) < FORMAT
    return expected


def add_more(cluster, names):
    cluster.execute("SELECT mq_send('t', 'more', key => n) FROM generate_series(1, 30) n")
    cluster.execute("SELECT mq_send('t', 'much later', tag => 'delayed', delay => '9 years')")
    ids = cluster.column("SELECT id FROM mq_pull('t', 'g', 3, lease => '9 years')")
    cluster.execute("SELECT mq_ack('t', 'g', %s), mq_nack('t', 'g', %s, dead => true)", ids[:2])
    cluster.execute("BEGIN; SELECT mq_send('t', 'never'); PREPARE TRANSACTION 'undone'")
    cluster.execute("ROLLBACK PREPARED 'undone'")
    return contents(cluster, names)


def upgrade(cluster, **build):
    cluster.stop()
    cluster.installation = stage(**build)
    return cluster


def update(cluster):
    cluster.execute("ALTER EXTENSION mqstore UPDATE")
    return cluster


def wait_for_contents(standby, primary, expected):
    """A group's progress reaches a standby with the next verdict."""
    wait_until(lambda: standby.wait_for_replay(primary) or contents(standby, expected) == expected,
               "the same contents", 20)


def assert_whole_and_in_use(cluster, expected):
    assert contents(cluster, READS) == reads(expected)
    has_handler = cluster.value("SELECT count(mq_send(relname, 'after')) FROM pg_class WHERE relname = 'jobs'")
    if has_handler:
        cluster.wait_for_log("mqstore handler.*has not been updated")
        assert cluster.rows("TABLE handled") == [("before", 1)]
    assert contents(update(cluster), expected) == expected
    if has_handler:
        wait_until(lambda: len(cluster.rows("TABLE handled")) == 2, "the handler")
        assert cluster.rows("TABLE handled") == [("before", 1), ("after", 1)]
    assert cluster.rows("SELECT * FROM mq_verify()") == []
    assert format_of(cluster) == FORMAT and CONVERTED in cluster.log() and "rebuilding" not in cluster.log()
    cluster.restart("kill")
    assert contents(cluster, expected) == expected

    unread = cluster.value("SELECT lag FROM mq_groups WHERE consumer_group = 'g'")
    cluster.execute("COMMIT PREPARED 'open'")
    wait_until(lambda: cluster.value("SELECT count(*) FROM mq.t WHERE body = 'still prepared'") == 1)
    assert set(cluster.column("SELECT mq_ack('t', 'g', id) FROM mq_pending('t', 'g') WHERE state = 'leased'")) == {True}
    redriven = cluster.column("SELECT mq_redrive('t', 'g', id) FROM mq_dead_letters('t', 'g')")
    assert set(redriven) == {True}
    assert cluster.value("SELECT count(*) FROM mq_pull('t', 'g', 1000)") == unread + 1 + len(redriven)


def stored_files(cluster, kind):
    return {path: (path.stat().st_ino, path.read_bytes().rstrip(b"\0")) for path in (cluster.store / kind).iterdir()}


@each_release
def test_after_a_clean_stop(old_cluster, version):
    expected = fill_with_everything(old_cluster)
    old_cluster.stop()
    kept = ["commitlog"] if version == "1.0" else ["commitlog", "index"]
    before = {path: file for kind in kept for path, file in stored_files(old_cluster, kind).items()}
    upgrade(old_cluster).start()
    assert contents(old_cluster, READS) == reads(expected)
    after = {path: file for kind in kept for path, file in stored_files(old_cluster, kind).items()}
    assert all(after[path][0] == inode and after[path][1].startswith(data) for path, (inode, data) in before.items())
    assert_whole_and_in_use(old_cluster, expected)


@each_release
@pytest.mark.parametrize("replayed", ["all", "since a checkpoint"])
def test_after_a_kill(old_cluster, replayed):
    expected = fill_with_everything(old_cluster)
    if replayed != "all":
        old_cluster.execute("CHECKPOINT")
    expected = add_more(old_cluster, expected)
    old_cluster.kill()
    assert_whole_and_in_use(upgrade(old_cluster).start(), expected)


@each_release
def test_from_a_base_backup_and_its_wal(old_cluster):
    expected = fill_with_everything(old_cluster)
    copy = old_cluster.copy({"restore_command": f"cp {old_cluster.data}/pg_wal/%f %p"})
    expected = add_more(old_cluster, expected)
    old_cluster.kill()
    copy.write_file("recovery.signal")
    upgrade(copy).start()
    wait_until(lambda: not copy.value("SELECT pg_is_in_recovery()"), "the end of recovery")
    assert_whole_and_in_use(copy, expected)


@each_release
def test_sends_and_reads_need_no_update_and_the_rest_asks_for_it(old_cluster):
    old_cluster.execute("SELECT mq_create_topic('t', 1), mq_subscribe('t', 'g'), mq_send('t', 'old')")
    db = upgrade(old_cluster).start().connect()
    db.execute("SELECT mq_send('t', 'sent', key => 1); INSERT INTO mq.t (body) VALUES ('inserted')")
    for server in [old_cluster, old_cluster.standby()]:
        assert server.column("SELECT body FROM mq.t") == ["old", "sent", "inserted"]
        assert server.column("SELECT body FROM mq_messages('t')") == ["old", "sent", "inserted"]
        assert server.column("SELECT body FROM mq_find_key('t', 1)") == ["sent"]
    for source in ["mq_pull('t', 'g')", "mq_subscribe('t', 'h')", "mq_pending('t', 'g')"]:
        with raises("55000", "ALTER EXTENSION mqstore UPDATE"):
            db.execute(f"SELECT * FROM {source}")
    with db.transaction(force_rollback=True):
        db.execute("DROP EXTENSION mqstore CASCADE")
    update(old_cluster)
    assert db.rows("SELECT body, attempt FROM mq_pull('t', 'g')") == [("old", 1), ("sent", 1), ("inserted", 1)]


def test_a_delay_and_a_lease_that_run_out_during_the_upgrade(old_cluster):
    old_cluster.execute("SELECT mq_create_topic('t', 1), mq_subscribe('t', 'g'), mq_send('t', 'leased')")
    old_cluster.execute("SELECT mq_pull('t', 'g', lease => '1 s'); SELECT mq_send('t', 'delayed', delay => '1 s')")
    old_cluster.kill()
    update(upgrade(old_cluster).start())
    pulled = []
    wait_until(lambda: pulled.extend(old_cluster.rows("SELECT body, attempt FROM mq_pull('t', 'g')")) or pulled[1:])
    assert sorted(pulled) == [("delayed", 1), ("leased", 2)]


@each_release
def test_a_new_standby_follows_an_old_primary(old_cluster, version):
    standby = upgrade(old_cluster.standby()).start()
    expected = fill_with_everything(old_cluster)
    old_cluster.execute("CHECKPOINT")
    wait_for_contents(standby, old_cluster, reads(expected))

    # The end of a crash's recovery has no MARK, so the standby writes a checkpoint file of its own making.
    expected = add_more(old_cluster, expected)
    old_cluster.restart("kill")
    wait_for_contents(standby, old_cluster, reads(expected))
    standby.execute("CHECKPOINT")
    standby.stop()
    assert format_of(standby) == OLD_FORMAT[version]

    wait_for_contents(standby.start(), old_cluster, reads(expected))
    assert standby.rows("SELECT * FROM mq_verify()") == [] and "is damaged" not in standby.log()
    standby.promote()
    assert_whole_and_in_use(standby, expected)


@each_release
def test_standbys_first_and_then_the_primary_under_load(old_cluster, version):
    with Ledger(old_cluster, tolerate=["55000"]).create() as ledger:  # Pulls wait for the update.
        standby = upgrade(old_cluster.standby()).start()
        ledger.wait_for_progress()
        assert format_of(standby) == OLD_FORMAT[version]
        update(upgrade(old_cluster).start())
        ledger.wait_for_progress()
        standby.wait_for_replay(old_cluster)
        assert format_of(standby) == FORMAT

        # From a restartpoint before the conversion, with a checkpoint file from after it.
        standby.restart("kill")
        ledger.wait_for_progress()
    standby.wait_for_replay(old_cluster)
    assert format_of(standby) == FORMAT and ledger.offsets(standby) == ledger.offsets()
    standby.promote()
    ledger.check(standby)


@pytest.mark.parametrize("version, made", [("1.0", "before"), ("1.1", "before"), ("1.1", "from a later backup")])
def test_an_old_standby_stops_behind_a_new_primary_and_loses_nothing(old_cluster, old_installation, version, made):
    fill_with_everything(old_cluster)
    standby = old_cluster.standby() if made == "before" else None
    add_more(update(upgrade(old_cluster).start()), [])
    if not standby:
        standby = old_cluster.copy()
        standby.installation = old_installation
        standby.follow(old_cluster)
        standby.start(wait=False)
    standby.expect_crash(STOPPED_RECOVERY)
    expected = add_more(old_cluster, CONTENTS)

    for _ in range(2):
        wait_until(lambda: not standby.running, "the standby to stop")
        standby.wait_for_log(REFUSAL[version])
        standby.start(wait=False)
    wait_until(lambda: not standby.running, "the standby to stop again")

    wait_for_contents(upgrade(standby).start(), old_cluster, expected)
    assert format_of(standby) == FORMAT and standby.rows("SELECT * FROM mq_verify()") == []
    standby.promote()
    assert contents(standby) == expected


@each_release
def test_an_old_standby_stops_at_the_first_topic_of_a_new_primary(old_cluster, version):
    standby = old_cluster.standby()
    standby.expect_crash(STOPPED_RECOVERY)
    upgrade(old_cluster).start().execute("SELECT mq_create_topic('t'), mq_send('t', 'first')")
    wait_until(lambda: not standby.running, "the standby to stop")
    standby.wait_for_log(REFUSAL[version])
    upgrade(standby).start().wait_for_replay(old_cluster)
    assert standby.column("SELECT body FROM mq.t") == ["first"]


@each_release
def test_the_mark_is_flushed_before_anything_else_of_the_new_format(old_cluster, old_installation, version):
    expected = fill_with_everything(old_cluster)
    start = old_cluster.value("SELECT pg_current_wal_insert_lsn()::text")
    upgrade(old_cluster, faults=True).configure({"wal_writer_delay": "10s"})
    with old_cluster.paused("mark_after_sync"):
        old_cluster.start().wait_reached("mark_after_sync")
        old_cluster.kill()
    assert format_of(old_cluster) == OLD_FORMAT[version]
    assert [manager for manager, _, _ in wal_records(old_cluster, start) if "custom" in manager][-1] == "custom204"

    old_cluster.installation = old_installation
    old_cluster.expect_crash(STOPPED_RECOVERY)
    with pytest.raises(RuntimeError, match=REFUSAL[version]):
        old_cluster.start()
    assert_whole_and_in_use(upgrade(old_cluster).start(), expected)


@pytest.mark.parametrize("version, error", [("1.0", ("XX001", "its format version is unknown")),
                                            ("1.1", ("55000", "newer version of mqstore"))])
def test_an_old_library_leaves_a_converted_store_alone(old_cluster, old_installation, error):
    expected = fill_with_everything(old_cluster)
    assert contents(upgrade(old_cluster).start(), READS) == reads(expected)
    old_cluster.stop()

    old_cluster.installation = old_installation
    old_cluster.start().execute("CREATE TABLE works AS SELECT 1; CHECKPOINT")
    for statement in ["SELECT * FROM mq.t", "SELECT mq_send('t', 'x')", "SELECT mq_rebuild()"]:
        with raises(*error):
            old_cluster.execute(statement)
    old_cluster.restart("kill")
    assert_whole_and_in_use(upgrade(old_cluster).start(), expected)


@last_release
@pytest.mark.parametrize("upgraded", ["source", "target"])
def test_pg_rewind_across_the_conversion(old_cluster, upgraded):
    fill_with_everything(old_cluster)
    target, source = old_cluster, old_cluster.standby()
    if upgraded == "source":
        upgrade(source).start()
    source.promote()
    if upgraded == "source":
        update(source)
    else:
        upgrade(target).start()
    target.execute("SELECT mq_create_topic('diverged'), mq_send('t', 'diverged')")
    target.stop()
    expected = add_more(source, CONTENTS if upgraded == "source" else READS)
    assert {format_of(source), format_of(target)} == {2, FORMAT}

    source.execute("CHECKPOINT")
    upgrade(target).run("pg_rewind", "-D", target.data, "--source-server", source.conninfo(), "--no-sync")
    target.follow(source)
    wait_for_contents(target.start(), source, expected)
    assert format_of(target) == format_of(source) and target.rows("SELECT * FROM mq_verify()") == []
