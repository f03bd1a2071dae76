"""The dumps that earlier releases made restore, however they are loaded."""

import json
import tarfile

import pytest

from sample_dump import dumped_contents, save
from sample_store import SAMPLES, SETTINGS


@pytest.mark.parametrize("loader", ["psql", "--single-transaction", "--jobs=3"])
@pytest.mark.parametrize("path", sorted(SAMPLES.glob("*-dump.tar.xz")), ids=lambda path: path.name)
def test_a_released_dump_restores(make_cluster, path, loader):
    assert_restores(make_cluster, path, loader)


@pytest.mark.extended
def test_so_will_the_sample_of_this_build(make_cluster, clock, tmp_path):
    assert_restores(make_cluster, save("next", clock, tmp_path), "--jobs=3")


def assert_restores(make_cluster, path, loader):
    cluster = make_cluster(SETTINGS, extension=False)
    dump = cluster.dir / "dump"
    with tarfile.open(path) as archive:
        dump.write_bytes(archive.extractfile("dump").read())
        expected = json.load(archive.extractfile("expected.json"))
    dump.chmod(0o644)

    if loader == "psql":
        cluster.psql(cluster.run("pg_restore", "-f", "-", dump).stdout)
    else:
        cluster.run("pg_restore", "--exit-on-error", loader, "-d", "postgres", dump)
    assert all(expected.values()) and dumped_contents(cluster, expected) == expected
    assert cluster.rows("SELECT * FROM mq_verify()") == []
