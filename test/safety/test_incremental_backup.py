"""Backups that leave out what they believe unchanged: pgBackRest's, and PostgreSQL's own from 17 on."""

import concurrent.futures
import json
import shutil
import time

import pytest

import history
from harness import run_as_server, wait_until
from mishaps import files
from mixed_load import MixedLoad


class PgBackRest:
    """A repository in a local directory. Nothing of the system's own configuration is read."""

    def __init__(self, home):
        self.home = home
        self.config = home / "pgbackrest.conf"
        self.config.write_text(f"""[global]
repo1-path={home}/repository
repo1-retention-full=9
lock-path={home}/lock
spool-path={home}/spool
log-level-file=off
compress-type=lz4
start-fast=y
""")
        self.config.chmod(0o644)
        run_as_server(["mkdir", home / "conf.d"])
        self.command = ["pgbackrest", f"--config={self.config}", f"--config-include-path={home}/conf.d",
                        "--stanza=test"]

    def settings(self):
        return {"archive_mode": "on", "archive_command": " ".join([*self.command, "archive-push", "$PWD/%p"])}

    def run_on(self, cluster, *arguments):
        run_as_server([*self.command, f"--pg1-path={cluster.data}", f"--pg1-socket-path={cluster.host}",
                       "--pg1-user=postgres", *arguments])

    def back_up(self, cluster, kind):
        """Returns the backup's label."""
        self.run_on(cluster, f"--type={kind}", "backup")
        backup = json.loads(run_as_server([*self.command, "--output=json", "info"]).stdout)[0]["backup"][-1]
        assert backup["type"] == kind
        return backup["label"]

    def restore(self, label, make_cluster):
        """A running primary, as it was when that backup ended."""
        data = self.home / "restored"
        shutil.rmtree(data, ignore_errors=True)
        run_as_server([*self.command, f"--pg1-path={data}", f"--set={label}", "--type=immediate",
                       "--target-action=promote", "--archive-mode=off", "restore"])
        restored = make_cluster(data=data, extension=False)
        wait_until(lambda: not restored.value("SELECT pg_is_in_recovery()"), "the end of recovery")
        return restored


@pytest.fixture
def archived(scratch, make_cluster):
    """A cluster that archives to a new repository, and that repository."""
    backrest = PgBackRest(scratch)
    cluster = make_cluster(backrest.settings())
    try:
        backrest.run_on(cluster, "stanza-create")
    except RuntimeError as error:
        if "unexpected control version" not in str(error):
            raise
        pytest.skip("this pgBackRest is older than this PostgreSQL")
    return cluster, backrest


def check_restored(load, restored, confirmed=()):
    assert "rebuilding" not in restored.log()
    assert restored.rows("SELECT * FROM mq_verify()") == []
    assert set(confirmed) <= set(restored.column("SELECT id FROM ledger"))
    load.check(restored, durable=False)
    restored.stop()


@pytest.mark.extended
def test_pgbackrest_under_load_and_across_quiet_spells(archived, make_cluster):
    cluster, backrest = archived
    load = MixedLoad(cluster).create()
    backups = []

    def back_up(kind):
        confirmed = set(load.confirmed)
        backups.append((backrest.back_up(cluster, kind), confirmed))

    for busy, quiet in [(["full"], ["incr"]), (["incr", "diff"], ["diff", "incr"]), ([], ["incr"])]:
        with load, load.expiring():
            load.wait_for_progress()
            for kind in busy:
                back_up(kind)
        for kind in quiet:
            back_up(kind)
    for label, confirmed in backups:
        check_restored(load, backrest.restore(label, make_cluster), confirmed)


@pytest.mark.extended
def test_pgbackrest_while_segments_are_replaced_and_get_tombstones(archived, make_cluster):
    cluster, backrest = archived
    for statement in (history.SCHEMA, history.START, history.ROUND, history.ROUND):
        cluster.execute(statement)
    assert list(cluster.store.glob("archive/events-*/*.seg"))
    labels = []
    for kind in ("full", "incr"):
        with concurrent.futures.ThreadPoolExecutor() as pool:
            backup = pool.submit(backrest.back_up, cluster, kind)
            while concurrent.futures.wait([backup], 0.2).not_done:
                cluster.execute(history.ROUND)
        labels.append(backup.result())

    # This only changes one byte of a segment.
    cluster.execute("""WITH gone AS (DELETE FROM mq.events WHERE id = (SELECT id FROM mq.events LIMIT 1) RETURNING id)
                       DELETE FROM history_events WHERE id IN (TABLE gone)""")
    for label in [*labels, backrest.back_up(cluster, "incr")]:
        restored = backrest.restore(label, make_cluster)
        history.check_at_rest(restored)
        restored.stop()


@pytest.mark.extended
@pytest.mark.parametrize("kind", ["incr", "diff"])
def test_pgbackrest_after_tombstones_that_were_made_during_the_full_backup(archived, make_cluster, kind):
    """They only change pages that are dirty already, in files that do not grow."""
    cluster, backrest = archived
    cluster.execute("SELECT mq_create_topic('t', 1), mq_subscribe('t', 'g')")
    cluster.execute("SELECT mq_send('t', 'job') FROM generate_series(1, 50)")
    jobs = cluster.column("SELECT id FROM mq_pull('t', 'g', 50, lease => '1 h')")
    cluster.execute("SELECT mq_send('t', 'far', delay => '1 h')")
    cluster.execute("SELECT mq_send('t', 'near', delay => n * interval '0.2 s') FROM generate_series(1, 40) n")
    with concurrent.futures.ThreadPoolExecutor() as pool:
        full = pool.submit(backrest.back_up, cluster, "full")
        for job in jobs[1:]:
            assert cluster.value("SELECT mq_ack('t', 'g', %s)", [job])
            time.sleep(0.16)
        full.result()
    wait_until(lambda: cluster.value("SELECT delayed FROM mq_topics") == 1, "the delays")
    expected = cluster.rows("SELECT queue_offset, id FROM mq.t")

    restored = backrest.restore(backrest.back_up(cluster, kind), make_cluster)
    assert restored.rows("SELECT * FROM mq_verify()") == []
    assert restored.column("SELECT id FROM mq_pending('t', 'g') WHERE state <> 'delayed'") == jobs[:1]
    restored.execute("SELECT mq_expire()")
    assert restored.rows("SELECT queue_offset, id FROM mq.t") == expected


def test_pg_basebackup_incremental(scratch, make_cluster, cluster):
    if cluster.installation.major < 17:
        pytest.skip("incremental backups came with PostgreSQL 17")
    cluster.configure({"summarize_wal": "on"})
    load = MixedLoad(cluster).create()
    chain = []

    def back_up():
        previous = [f"--incremental={chain[-1]}/backup_manifest"] if chain else []
        chain.append(cluster.base_backup(scratch / str(len(chain)), *previous))

    with load, load.expiring():
        for _ in range(2):
            load.wait_for_progress()
            back_up()
    back_up()

    # Only tables are copied by the block: the last one has all of the store again.
    assert list(chain[-1].glob("base/*/INCREMENTAL.*")) and not list(chain[-1].glob("mqstore/**/INCREMENTAL.*"))
    assert {path.name for path in files(cluster, "commitlog")} <= {
        path.name for path in (chain[-1] / "mqstore/commitlog").iterdir()}
    for length in [2, 3]:
        data = scratch / f"combined-{length}"
        cluster.run("pg_combinebackup", "--no-sync", "-o", data, *chain[:length])
        check_restored(load, make_cluster(data=data, extension=False), load.confirmed if length == 3 else ())


def test_a_lost_and_found_of_root_fails_pg_basebackup_until_it_is_removed(scratch, cluster):
    cluster.execute("SELECT mq_create_topic('t'), mq_send('t', 'x')")
    unreadable = cluster.store / "lost+found"
    unreadable.mkdir(mode=0)
    with pytest.raises(RuntimeError, match=r"lost\+found.*Permission denied"):
        cluster.base_backup(scratch / "backup")
    unreadable.rmdir()
    assert cluster.copy().start().column("SELECT body FROM mq.t") == ["x"]
