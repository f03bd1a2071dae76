"""pg_upgrade, which leaves the store behind for the operator to copy."""

import shutil
import subprocess

import pytest

import history
from harness import CHECKOUT, raises, run_as_server, stage
from mixed_load import MixedLoad


def upgrade(make_cluster, old_installation, new_installation):
    """Returns the load, its stopped cluster, and the upgraded one, which has no store yet."""
    initdb = ["--data-checksums"] if old_installation is not new_installation else []
    old = make_cluster(installation=old_installation, initdb=initdb)
    with MixedLoad(old).create() as load:
        load.wait_for_progress()
    load.check()
    for statement in (history.SCHEMA, history.START, history.ROUND):
        old.execute(statement)
    # Leave unread messages, delays and leases behind; pg_upgrade refuses prepared transactions.
    with load:
        load.wait_for_progress()
    for gid in old.column("SELECT gid FROM pg_prepared_xacts"):
        old.execute(f"COMMIT PREPARED '{gid}'")
    offsets = load.offsets()
    old.stop()

    new = make_cluster(installation=new_installation, initdb=initdb, start=False)
    new.run("pg_upgrade", "--no-sync", "-b", old.installation.bindir, "-B", new.installation.bindir,
            "-d", old.data, "-D", new.data, "--socketdir", new.dir, cwd=new.dir)
    assert not new.store.exists()
    return load, offsets, old, new


def finish_and_check(load, offsets, old, new):
    run_as_server(["cp", "-a", old.store, new.data])
    load.cluster = new.start()
    assert load.offsets() == offsets
    with load:
        load.wait_for_progress()
        new.restart("kill")
        load.wait_for_progress()
    load.check()
    new.execute(history.ROUND)
    history.check(new)
    history.assert_erased(new)


def test_upgrade_with_the_step_forgotten_at_first(make_cluster):
    load, offsets, old, new = upgrade(make_cluster, stage(), stage())
    new.start()
    assert new.value("SELECT count(*) FROM ledger") == len(offsets)
    for statement in ["mq_send('ledger', 'x')", "* FROM mq.ledger", "mq_pull('ledger', 'copier')",
                      "mq_find_key('ledger', 1)", "mq_create_topic('another')"]:
        with raises("55000", "pg_upgrade"):
            new.execute(f"SELECT {statement}")
    new.stop()
    assert not new.store.exists()
    finish_and_check(load, offsets, old, new)


@pytest.mark.extended
def test_upgrade_to_another_major_version(make_cluster):
    if not shutil.which("micromamba"):
        pytest.skip("two major versions come from conda-forge, which takes micromamba")
    configs = [subprocess.check_output([CHECKOUT / "tools/conda-postgres.sh", major], text=True).strip()
               for major in ("16", "18")]
    finish_and_check(*upgrade(make_cluster, *(stage(pg_config=config) for config in configs)))
