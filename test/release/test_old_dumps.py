"""The dumps that earlier releases made restore, however they are loaded."""

import json
import tarfile

import pytest

from sample_dump import dumped_contents
from sample_store import SAMPLES, SETTINGS


@pytest.mark.parametrize("loader", ["psql", "--single-transaction", "--jobs=3"])
@pytest.mark.parametrize("version", ["1.0", "1.1"])
def test_a_released_dump_restores(make_cluster, version, loader):
    cluster = make_cluster(SETTINGS, extension=False)
    dump = cluster.dir / "dump"
    with tarfile.open(SAMPLES / f"{version}-dump.tar.xz") as archive:
        dump.write_bytes(archive.extractfile("dump").read())
        expected = json.load(archive.extractfile("expected.json"))
    dump.chmod(0o644)

    if loader == "psql":
        cluster.psql(cluster.run("pg_restore", "-f", "-", dump).stdout)
    else:
        cluster.run("pg_restore", "--exit-on-error", loader, "-d", "postgres", dump)
    assert all(expected.values()) and dumped_contents(cluster, version) == expected
    assert cluster.rows("SELECT * FROM mq_verify()") == []
