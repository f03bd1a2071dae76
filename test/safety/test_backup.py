"""Base backups and point-in-time recovery."""

import concurrent.futures
import tarfile

import pytest

from harness import give_to_server, run_as_server, wait_until
from mishaps import files, send_many, status
from mixed_load import MixedLoad

STATE = ["SELECT queue, queue_offset, log_offset, stored_at, id FROM mq.ledger ORDER BY 1, 2",
         "SELECT topic, queue, next_offset FROM mq_offsets ORDER BY 1, 2",
         "SELECT id FROM mq_pending('jobs', 'workers') WHERE state <> 'delayed' ORDER BY 1"]


def unpack(archive, target):
    with tarfile.open(archive) as tar:
        tar.extractall(target)


def take_backup(source, target, layout):
    """Slowly enough for files to roll and expire meanwhile."""
    if layout == "plain":
        return source.base_backup(target / "data", "--max-rate=16M")
    archives = source.base_backup(target / "tar", "--max-rate=16M", "--format=tar")
    unpack(archives / "base.tar", target / "data")
    unpack(archives / "pg_wal.tar", target / "data/pg_wal")
    (archives / "backup_manifest").rename(target / "data/backup_manifest")
    give_to_server(target / "data").chmod(0o700)
    return target / "data"


@pytest.mark.parametrize("origin, layout", [("primary", "plain"), ("primary", "tar"),
                                            ("standby", "plain"), ("standby", "tar")])
def test_a_backup_taken_while_files_roll_and_expire(scratch, make_cluster, cluster, load, origin, layout):
    source = cluster if origin == "primary" else cluster.standby()
    cluster.execute("SELECT mq_create_topic('filler')")
    send_many(cluster, "filler", 200)
    with load, load.expiring(), concurrent.futures.ThreadPoolExecutor() as pool:
        load.wait_for_progress()
        if source is not cluster:
            source.wait_for_replay(cluster)
        confirmed_before = set(load.confirmed)
        start, end = status(source, "log_start"), status(source, "log_end")
        backup = pool.submit(take_backup, source, scratch, layout)
        while not backup.done():
            send_many(cluster, "filler", 30)
            cluster.execute("SELECT mq_expire()")
            load.wait_for_progress(5)
        assert status(source, "log_start") > start and status(source, "log_end") > end + (1 << 20)

    data = backup.result()
    cluster.run("pg_verifybackup", data)
    (data / "standby.signal").unlink(missing_ok=True)
    restored = make_cluster(data=data, extension=False)
    assert confirmed_before <= set(restored.column("SELECT id FROM ledger"))
    load.check(restored, durable=False)


def test_pg_checksums_leaves_the_store_alone(make_cluster):
    cluster = make_cluster(initdb=["--data-checksums"])
    with MixedLoad(cluster).create() as load:
        load.wait_for_progress()
        copy = cluster.copy()
    cluster.stop()
    before = [path.read_bytes() for path in files(cluster, "")]
    for action in ["--check", "--disable", "--enable", "--check"]:
        cluster.run("pg_checksums", action, "--no-sync", "-D", cluster.data)
    assert [path.read_bytes() for path in files(cluster, "")] == before
    load.check(cluster.start())
    load.check(copy.start(), durable=False)


def test_recovery_to_a_restore_point_gives_that_moment(scratch, make_cluster):
    cluster = make_cluster({"archive_mode": "on", "archive_command": f"cp %p {scratch}/%f"})
    recovery = {"archive_mode": "off", "restore_command": f"cp {scratch}/%f %p", "recovery_target_action": "promote"}
    copies = {"first": cluster.copy(recovery)}  # older than the store itself
    with MixedLoad(cluster).create() as load:
        load.wait_for_progress()
        copies["second"] = cluster.copy(recovery)

    moments = {}
    for name in copies:
        with load:
            load.wait_for_progress()
        cluster.execute("SELECT pg_create_restore_point(%s)", [name])
        moments[name] = [cluster.rows(query) for query in STATE]
    with load:
        load.wait_for_progress()
    load.check()
    load.drop()
    segment = cluster.value("SELECT pg_walfile_name(pg_switch_wal())")
    wait_until(lambda: cluster.value("SELECT last_archived_wal >= %s FROM pg_stat_archiver", [segment]), "archiving")

    for name, copy in copies.items():
        copy.write_file("recovery.signal")
        copy.configure({"recovery_target_name": name})
        copy.start()
        wait_until(lambda: not copy.value("SELECT pg_is_in_recovery()"), "the end of recovery")
        assert [copy.rows(query) for query in STATE] == moments[name]
        load.check(copy, durable=False)


def test_a_new_store_is_small_in_a_backup(scratch, make_cluster):
    cluster = make_cluster(tiny=False)
    cluster.execute("SELECT mq_create_topic('t'), mq_send('t', 'one', key => 1)")
    cluster.base_backup(scratch / "tar", "--format=tar", "--wal-method=none")
    with tarfile.open(scratch / "tar/base.tar") as tar:
        assert 0 < sum(member.size for member in tar if member.name.lstrip("./").startswith("mqstore/")) < 100e6


def test_a_rebuild_during_a_backup(make_cluster, cluster):
    """pg_basebackup fills up with zeros a file that is emptied while it is being read."""
    cluster.execute("SELECT mq_create_topic('t')")
    cluster.execute("SELECT mq_send('t', 'x', key => n) FROM generate_series(1, 300) n")
    copy = make_cluster(start=False, init=False)
    with cluster.connect() as db:
        db.execute("SELECT pg_backup_start('by hand', true)")
        run_as_server(["cp", "-a", cluster.data, copy.data])
        db.execute("SELECT mq_rebuild()")
        label = db.value("SELECT labelfile FROM pg_backup_stop(false)")
    for path in files(copy, "index")[:2]:
        path.write_bytes(path.read_bytes()[:200].ljust(path.stat().st_size, b"\0"))
    run_as_server(["cp", "-a", cluster.data / "pg_wal", copy.data])
    copy.write_file("backup_label", label)
    copy.configure()
    assert copy.start().value("SELECT count(*) FROM generate_series(1, 300) n, mq_find_key('t', n)") == 300
    assert copy.rows("SELECT * FROM mq_verify()") == []
