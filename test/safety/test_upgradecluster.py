"""Debian's pg_upgradecluster, on a private copy of its scripts in which every system path leads to a test's own."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

import everything
from harness import CHECKOUT, TINY, Cluster, give_to_server, run_as_server, stage
from harness.cluster import free_port

SCRIPTS = ["pg_createcluster", "pg_ctlcluster", "pg_dropcluster", "pg_lsclusters", "pg_upgradecluster"]
LIBRARY = Path("/usr/share/perl5/PgCommon.pm")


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
    if stage().major != 15:
        pytest.skip("the scripts of Debian 12 upgrade only from PostgreSQL 15 or earlier")
    config = subprocess.check_output([CHECKOUT / "tools/conda-postgres.sh", "16"], text=True).strip()
    # conda-forge's server could not read an archive in zstd.
    old, new = stage(cflags=f"-O0 -include {CHECKOUT}/test/release/no_compression.h"), stage(pg_config=config)
    relocate(scratch, [old, new])
    port, sockets = free_port(), scratch / "var/run/postgresql"

    def run(script, *arguments, **options):
        env = {"PG_CLUSTER_CONF_ROOT": str(scratch / "etc/postgresql"), "HOME": str(scratch)}
        return run_as_server([scratch / "bin" / script, *arguments], env=env, **options)

    settings = {**TINY, "shared_preload_libraries": "mqstore", "listen_addresses": "", "ssl": "off",
                "mqstore.min_free_disk": 0}
    try:
        run("pg_createcluster", old.major, "main", "--start", "--port", port, "--socketdir", sockets,
            *(f"--pgoption={name}={value}" for name, value in settings.items()), "--", "--auth=trust",
            "--data-checksums")
        run_as_server([old.bindir / "psql", "-h", sockets, "-p", port, "-c", "CREATE USER postgres SUPERUSER",
                       "postgres"])
        with Cluster(init=False) as cluster:
            cluster.host, cluster.port = str(sockets), port
            everything.fill(cluster)
            expected = everything.picture(cluster, physical=bool(method))
            run("pg_upgradecluster", *method, old.major, "main")
            run("pg_dropcluster", old.major, "main")
            assert cluster.value("SHOW server_version_num").startswith(str(new.major))
            assert everything.picture(cluster, physical=bool(method)) == expected
            everything.assert_goes_on(cluster)
    finally:
        for installation in (old, new):
            run("pg_ctlcluster", installation.major, "main", "stop", "--mode=immediate", check=False)
