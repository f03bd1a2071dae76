"""Debian's pg_upgradecluster, on a private copy of its scripts in which every system path leads to a test's own."""

import re
import shutil
import subprocess
from pathlib import Path

import psycopg
import pytest

from harness import CHECKOUT, Connection, give_to_server, run_as_server, stage
from harness.cluster import free_port

SCRIPTS = ["pg_createcluster", "pg_ctlcluster", "pg_dropcluster", "pg_lsclusters", "pg_upgradecluster"]
LIBRARY = Path("/usr/share/perl5/PgCommon.pm")

FILL = """CREATE EXTENSION mqstore;
          SELECT mq_create_topic('t', 2), mq_subscribe('t', 'g');
          SELECT mq_send('t', n::text, key => n % 7) FROM generate_series(1, 100) n;
          SELECT mq_send('t', 'later', delay => '1 year')"""
CONSUME = "SELECT mq_nack('t', 'g', id, dead => true) FROM mq_pull('t', 'g', 30) WHERE body::int % 10 = 0"
STATE = ["SELECT id, queue, key, body, stored_at FROM mq.t ORDER BY queue, queue_offset",
         "SELECT state, id, body FROM mq_pending('t') ORDER BY id", "SELECT lag FROM mq_groups"]


def relocate(root, installations):
    for folder in ["bin", "etc/postgresql", "etc/postgresql-common", "var/run/postgresql", "var/log/postgresql"]:
        (root / folder).mkdir(parents=True)
    for source in [LIBRARY, *(Path("/usr/bin", name) for name in SCRIPTS)]:
        text = re.sub(r"/(usr/lib|etc|var/lib|var/run|var/log)/postgresql", rf"{root}\g<0>", source.read_text())
        text = re.sub(r"'(/sbin:)?/bin:", f"'{root}/bin:/bin:", text)
        (root / "bin" / source.name).write_text(text.replace("use PgCommon;", f"use lib '{root}/bin'; use PgCommon;"))
        (root / "bin" / source.name).chmod(0o755)
    for installation in installations:
        (root / f"usr/lib/postgresql/{installation.major}").mkdir(parents=True)
        (root / f"usr/lib/postgresql/{installation.major}/bin").symlink_to(installation.bindir)
    give_to_server(root)


@pytest.mark.extended
@pytest.mark.parametrize("method", [[], ["--method=upgrade"], ["--method=link"]], ids=["default", "upgrade", "link"])
def test_pg_upgradecluster(scratch, method):
    if not LIBRARY.exists() or not shutil.which("micromamba"):
        pytest.skip("this takes Debian's postgresql-common, and micromamba for a second major version")
    old = stage()
    if old.major >= 18:
        pytest.skip("conda-forge has no later major version")
    config = subprocess.check_output([CHECKOUT / "tools/conda-postgres.sh", str(old.major + 1)], text=True).strip()
    new = stage(pg_config=config)
    relocate(scratch, [old, new])
    port, sockets = free_port(), scratch / "var/run/postgresql"

    def run(script, *arguments, **options):
        env = {"PG_CLUSTER_CONF_ROOT": str(scratch / "etc/postgresql"), "HOME": str(scratch)}
        return run_as_server([scratch / "bin" / script, *arguments], env=env, **options)

    def connect():
        return Connection.connect(psycopg.conninfo.make_conninfo(host=sockets, port=port, dbname="shop", user=owner),
                                  autocommit=True)

    owner = scratch.owner()
    try:
        run("pg_createcluster", old.major, "main", "--start", "--port", port, "--socketdir", sockets,
            "-o", "shared_preload_libraries=mqstore", "-o", "listen_addresses=", "-o", "mqstore.min_free_disk=0",
            "-o", "ssl=off", "--", "--auth=trust")
        run_as_server([old.bindir / "createdb", "-h", sockets, "-p", port, "shop"])
        with connect() as db:
            db.execute(FILL)
            db.execute(CONSUME)
            before = [db.rows(query) for query in STATE]
        run("pg_upgradecluster", *method, old.major, "main")
        run("pg_dropcluster", old.major, "main")
        with connect() as db:
            assert db.info.server_version // 10000 == new.major
            assert all(before) and [db.rows(query) for query in STATE] == before
    finally:
        for installation in (old, new):
            run("pg_ctlcluster", installation.major, "main", "stop", "--mode=immediate", check=False)
