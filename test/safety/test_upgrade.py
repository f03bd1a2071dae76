"""pg_upgrade brings the store along in every mode, or fails and leaves the old cluster whole."""

import concurrent.futures
import os
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

import everything
import history
from harness import CHECKOUT, NoHistory, raises, released, run_as_server, server_config, stage, wait_until
from mishaps import send_many, status
from mounted_disk import MemoryDisk


def pg_upgrade(old, new, *options, **how):
    """It recovers a killed cluster before it looks at --socketdir."""
    return new.run("pg_upgrade", "--no-sync", "-b", old.installation.bindir, "-B", new.installation.bindir,
                   "-d", old.data, "-D", new.data, "--socketdir", new.dir, *options, cwd=new.dir,
                   env={"PGHOST": old.host, **how.pop("env", {})}, **how)


def failure_of(old, new, *options, **how):
    """What a pg_upgrade that must fail has said, on its output or in the logs that it names."""
    result = pg_upgrade(old, new, *options, check=False, **how)
    assert result.returncode != 0
    logs = [path.read_text() for name in ("*.txt", "pg_upgrade_dump_*.log")
            for path in new.data.glob(f"pg_upgrade_output.d/**/{name}")]
    return result.stdout + result.stderr + "".join(logs)


def upgrade_everything(make_cluster, old_installation, new_installation, mode):
    old = make_cluster(installation=old_installation, initdb=["--data-checksums"])
    everything.fill(old)
    expected = everything.picture(old, physical=True)
    old.stop()
    old.data = old.data.rename(old.dir / "renamed")
    inode = (old.data / "mqstore/checkpoint").stat().st_ino

    new = make_cluster(installation=new_installation, initdb=["--data-checksums"], start=False)
    pg_upgrade(old, new, "--jobs=2", *mode.split())
    assert ((new.store / "checkpoint").stat().st_ino == inode) == (mode in ("--link", "--swap"))
    shutil.rmtree(old.data)
    assert everything.picture(new.start(), physical=True) == expected
    everything.assert_goes_on(new)


def release(version):
    try:
        return released(version)
    except NoHistory as reason:
        pytest.skip(str(reason))


def with_messages(cluster):
    cluster.execute("SELECT mq_create_topic('t', 1), mq_subscribe('t', 'g')")
    send_many(cluster, "t", 300)
    cluster.execute("SELECT mq_pull('t', 'g', 100)")
    return cluster


@pytest.fixture
def old(cluster):
    return with_messages(cluster)


def assert_whole(cluster):
    assert cluster.rows("SELECT count(*), (SELECT lag FROM mq_groups) FROM mq.t") == [(300, 200)]
    assert cluster.rows("SELECT * FROM mq_verify()") == []


@pytest.mark.parametrize("mode", ["", "--link"], ids=["copy", "link"])
def test_with_the_old_directory_deleted(make_cluster, mode):
    upgrade_everything(make_cluster, stage(), stage(), mode)


def test_with_copy_file_range(make_cluster):
    if "#define HAVE_COPY_FILE_RANGE" not in Path(server_config("--includedir-server"), "pg_config.h").read_text():
        pytest.skip("this pg_upgrade was built without --copy-file-range")
    upgrade_everything(make_cluster, stage(), stage(), "--copy-file-range")


@pytest.mark.extended
@pytest.mark.parametrize("mode", ["--copy", "--link", "--swap"])
def test_to_another_major_version(make_cluster, mode):
    if not shutil.which("micromamba"):
        pytest.skip("two major versions come from conda-forge, which takes micromamba")
    configs = [subprocess.check_output([CHECKOUT / "tools/conda-postgres.sh", major], text=True).strip()
               for major in ("17", "18")]
    upgrade_everything(make_cluster, *(stage(pg_config=config) for config in configs), mode)


def test_a_load_goes_on(make_cluster, cluster, load):
    for statement in (history.SCHEMA, history.START, history.ROUND):
        cluster.execute(statement)
    # Leave unread messages, delays and leases behind; pg_upgrade refuses prepared transactions.
    with load:
        load.wait_for_progress()
    for gid in cluster.column("SELECT gid FROM pg_prepared_xacts"):
        cluster.execute(f"COMMIT PREPARED '{gid}'")
    offsets = load.offsets()
    cluster.stop()
    new = load.cluster = make_cluster(start=False)
    pg_upgrade(cluster, new)

    new.start()
    assert load.offsets() == offsets
    with load:
        load.wait_for_progress()
        new.restart("kill")
        load.wait_for_progress()
    load.check()
    new.execute(history.ROUND)
    history.check(new)
    history.assert_erased(new)


def test_of_a_cluster_that_was_killed_and_with_the_copy_by_hand(make_cluster, old):
    old.kill()
    new = make_cluster(start=False)
    pg_upgrade(old, new, "--check")
    assert not new.store.exists()
    pg_upgrade(old, new)
    run_as_server(["cp", "-a", old.store, new.data])
    assert_whole(new.start())
    assert_whole(old.start())


def test_the_way_back_from_link_mode(make_cluster, old):
    old.stop()
    new = make_cluster(start=False)
    pg_upgrade(old, new, "--link")
    (old.data / "global/pg_control.old").rename(old.data / "global/pg_control")
    with raises("55000", f"is missing(?s:.*){new.data}"):
        old.start().execute("TABLE mq.t")
    old.stop()
    run_as_server(["mv", new.store, old.data])
    assert_whole(old.start())


def test_a_store_behind_a_symbolic_link_is_copied(make_cluster, old):
    old.stop()
    (old.store / "commitlog").symlink_to((old.store / "commitlog").rename(old.data / "elsewhere"))
    new = make_cluster(start=False)
    pg_upgrade(old, new, "--link")
    shutil.rmtree(old.data)
    assert_whole(new.start())
    assert status(new, "state") == "open"


def test_without_room(make_disk, make_cluster, old):
    old.stop()
    new = make_cluster(start=False)
    make_disk(MemoryDisk, 1, new.store)
    assert "The old cluster still has its store" in failure_of(old, new, "--link")
    assert_whole(old.start())


def test_without_the_library_or_without_the_old_store(make_cluster, old):
    old.stop()
    unprepared = make_cluster(start=False)
    unprepared.configure({"shared_preload_libraries": None})
    assert "shared_preload_libraries" in failure_of(old, unprepared, "--check")
    old.store.rename(old.dir / "not mounted")
    assert "is missing or empty" in failure_of(old, make_cluster(start=False))


@pytest.mark.extended
@pytest.mark.parametrize("version", [None, "1.1"])
def test_to_a_server_that_cannot_read_the_archive(make_cluster, version):
    cluster = make_cluster(installation=version and release(version))
    if not cluster.compression_libraries():
        pytest.skip("this server compresses nothing")
    for statement in (history.SCHEMA, history.START, history.ROUND, history.ROUND):
        cluster.execute(statement)
    cluster.stop()
    plain = stage(cflags=f"-O0 -include {CHECKOUT}/test/release/no_compression.h")
    assert "was built without" in failure_of(cluster, make_cluster(installation=plain, start=False), "--link")
    history.check(cluster.start())


def test_interrupted(make_cluster, old):
    old.stop()
    new = make_cluster(start=False, faults=True)
    with new.paused("upgrade_copying"), concurrent.futures.ThreadPoolExecutor() as pool:
        upgrading = pool.submit(failure_of, old, new)
        new.wait_reached("upgrade_copying")
        os.kill(int((new.data / "postmaster.pid").read_text().split()[0]), signal.SIGQUIT)
        upgrading.result()
    wait_until(lambda: not (new.data / "postmaster.pid").exists(), "the server to exit")
    with raises("55000", f"pg_upgrade did not finish.*{old.data}"):
        new.start().execute("TABLE mq.t")
    assert_whole(old.start())


@pytest.mark.extended
def test_with_a_damaged_identity_file(make_cluster, old):
    old.stop()
    (old.data / "pg_xact/mqstore").write_bytes(b"garbage")
    assert "Start and stop the old server" in failure_of(old, make_cluster(start=False), "--link")
    assert_whole(old.start())


@pytest.mark.parametrize("version, mode", [("1.0", "--link"), ("1.1", ""),
                                           pytest.param("1.0", "", marks=pytest.mark.extended),
                                           pytest.param("1.1", "--link", marks=pytest.mark.extended)])
def test_from_a_cluster_that_still_runs_an_earlier_release(make_cluster, version, mode):
    old = with_messages(make_cluster(installation=release(version)))
    old.execute("CREATE DATABASE other")
    old.execute("CREATE EXTENSION mqstore; SELECT mq_create_topic('u'), mq_send('u', 'kept')", dbname="other")
    old.stop()
    new = make_cluster(start=False)
    pg_upgrade(old, new, "--jobs=2", "-d", os.path.relpath(old.data, new.dir), *mode.split())
    assert (old.store / "checkpoint").exists()
    if (version, mode) == ("1.1", ""):
        run_as_server(["cp", "-a", old.store, new.data])
    shutil.rmtree(old.data)

    assert new.start().column("SELECT body FROM mq.u", dbname="other") == ["kept"]
    new.execute("ALTER EXTENSION mqstore UPDATE")
    new.restart("kill")
    assert_whole(new)


def test_from_an_earlier_release_that_never_made_a_store(make_cluster):
    old = make_cluster(installation=release("1.1"))
    old.stop()
    new = make_cluster(start=False)
    pg_upgrade(old, new)
    new.start().execute("ALTER EXTENSION mqstore UPDATE; SELECT mq_create_topic('t'), mq_send('t', 'first')")
    assert new.column("SELECT body FROM mq.t") == ["first"]


@pytest.mark.parametrize("trouble", ["another cluster", *(pytest.param(name, marks=pytest.mark.extended)
                                                          for name in ("an early copy", "no log", "no store"))])
def test_an_earlier_release_keeps_a_store_that_cannot_be_brought(make_cluster, trouble):
    old = with_messages(make_cluster(installation=release("1.1")))
    new = make_cluster(start=False)
    old.stop()
    early = old.dir / "early"
    run_as_server(["cp", "-a", old.data, early])
    old.start().execute("CREATE TABLE later ()")
    old.stop()

    # pg_upgrade copies pg_xact with cp, just before the server that looks for the old cluster.
    log = f"{new.data}/pg_upgrade_output.d/*/log/pg_upgrade_utility.log"
    meddling, reason = {
        "another cluster": (f"sed -i 's|{old.data}/|{early}/|' {log}", "could not be identified"),
        "no log": (f"rm -f {log}", "could not be identified"),
        "an early copy": (f"/bin/cp -a {early}/mqstore {new.data}", "holds another store"),
        "no store": (f"mv {old.store} {old.dir}/unmounted || true", "is missing or empty"),
    }[trouble]
    (old.dir / "cp").write_text(f'#!/bin/sh\n/bin/cp "$@" && {meddling}\n')
    (old.dir / "cp").chmod(0o755)
    assert reason in failure_of(old, new, "--link", env={"PATH": f"{old.dir}:{os.environ['PATH']}"})
    if trouble == "no store":
        (old.dir / "unmounted").rename(old.store)
    assert_whole(old.start())
