"""What a release stored still opens, and its extension script is as it was."""

import hashlib
import json
import re
import sys
import tarfile

import pytest

from harness import CHECKOUT, raises, run_as_server
from sample_store import SAMPLES, SETTINGS, alter_topic, contents, create_topic, save
from stored_bytes import section_kinds

RELEASED_SCRIPTS = {
    "mqstore--1.0.sql": "ff0cc3986599bbb5ab10fd1faccb3332c485289f0f95dc57faf8d056cb596286",
    "mqstore--1.0--1.1.sql": "7b834fd8da85441d9a15892f48a02c7a02fa8095fcb5fa0fd54261a1580193e5",
    "mqstore_citus--1.1.sql": "571cdc2b7ddf5e09de0a80c599a8e20b12335d570934346cda6d0234b84e27b4",
    "mqstore--2.0.sql": "f60e45155c76eac30a11f8b4e136e24be851b981832539b69a25603897b84478",
    "mqstore--1.1--2.0.sql": "6c0a058e46fcb7bfa41bb02af916a6a065c2ab8107125962274e527d28785d32",
    "mqstore_citus--1.1--2.0.sql": "ad6ebd791ae24276a2f356463f1284ec88089f4e1dfbc55d9ac41af72ebc009c",
}


@pytest.mark.parametrize("name", RELEASED_SCRIPTS)
def test_a_released_script_is_unchanged(name):
    assert hashlib.sha256((CHECKOUT / "sql" / name).read_bytes()).hexdigest() == RELEASED_SCRIPTS[name]


def open_sample(make_cluster, path):
    """A cluster that has been given the sample's store; and what that held."""
    cluster = make_cluster(SETTINGS, start=False, initdb=["--encoding=UTF8", "--no-locale"])
    archive = cluster.dir / path.name
    archive.write_bytes(path.read_bytes())
    archive.chmod(0o644)
    run_as_server(["tar", "-xf", archive, "-C", cluster.dir])
    expected = json.loads((cluster.dir / "expected.json").read_text())

    create_topic(cluster)
    alter_topic(cluster, expected.get("topic", {}))
    cluster.execute("INSERT INTO mq_group_settings SELECT * FROM json_populate_recordset(NULL::mq_group_settings, %s)",
                    [json.dumps(expected["groups"])])
    cluster.stop()
    # Like pg_upgrade, go on from after the old cluster's transactions.
    cluster.run("pg_resetwal", "-x", 10_000, "-D", cluster.data)
    cluster.store.rename(cluster.dir / "own store")
    (cluster.dir / "mqstore").rename(cluster.store)
    cluster.configure({"mqstore.accept_store": "on"})
    assert all(expected["contents"].values())
    return cluster.start(), expected["contents"]


@pytest.fixture(params=sorted(SAMPLES.glob(f"*-{sys.byteorder}-endian.tar.xz")), ids=lambda path: path.name)
def sample(request, make_cluster):
    cluster, expected = open_sample(make_cluster, request.param)
    if "archived" in expected and "zstd" not in cluster.compression_libraries():
        pytest.skip("the sample's archive needs zstd, which this server was built without")
    return cluster, expected


def test_a_released_store_opens_whole(sample):
    cluster, expected = sample
    assert contents(cluster, expected) == expected
    assert cluster.rows("SELECT * FROM mq_verify()") == []
    assert "rebuilding" not in cluster.log()
    cluster.execute("SELECT mq_rebuild()")
    cluster.restart("kill")
    assert contents(cluster, expected) == expected


def test_a_released_store_goes_on(sample):
    cluster, _ = sample
    unread = cluster.value("SELECT lag FROM mq_groups WHERE consumer_group = 'g'")
    cluster.execute("SELECT mq_send('t', 'new', key => n) FROM generate_series(0, 49) n")
    assert cluster.column("SELECT DISTINCT count(DISTINCT queue) FROM mq.t WHERE key IS NOT NULL GROUP BY key") == [1]
    assert cluster.value("SELECT count(*) FROM mq_pull('t', 'g', 1000) WHERE attempt = 1") == unread + 50


@pytest.mark.extended
def test_so_will_the_sample_of_this_build_which_has_every_lasting_section(make_cluster, clock, tmp_path):
    path = save("next", clock, tmp_path)
    with tarfile.open(path) as archive:
        present = section_kinds(archive.extractfile("mqstore/checkpoint").read())
    kinds = re.findall(r"^\tMQ_SECTION_(\w+),", (CHECKOUT / "src/store/image.h").read_text(), re.MULTILINE)
    absent = {name for kind, name in enumerate(kinds) if kind not in present}
    assert absent <= {"IMAGE", "REINDEX", "OLD_FORMAT", "OPEN", "GAPS"}    # The last two need an open transaction.

    sample = open_sample(make_cluster, path)
    test_a_released_store_opens_whole(sample)
    test_a_released_store_goes_on(sample)


@pytest.mark.skipif(sys.byteorder != "little", reason="the sample is little-endian")
def test_a_server_without_zstd_refuses_such_an_archive_and_keeps_it(make_cluster):
    cluster, _ = open_sample(make_cluster, SAMPLES / "1.1-little-endian.tar.xz")
    if "zstd" in cluster.compression_libraries():
        pytest.skip("this server was built with zstd")
    segments = {path: path.read_bytes() for path in cluster.store.glob("archive/*/*.seg")}
    worker = cluster.worker_pid()
    cluster.configure({"mqstore.skip_damaged": "on"})
    with raises("0A000", "compressed with zstd"):
        cluster.execute("SELECT body FROM mq.t")

    alter_topic(cluster, {"compact_after": "0"})
    with raises("0A000", "compressed with zstd"):
        cluster.execute("SELECT mq_expire()")
    cluster.execute("SELECT mq_create_topic('u'), mq_send('u', 'goes on')")
    assert cluster.column("SELECT body FROM mq.u") == ["goes on"]
    assert cluster.worker_pid() == worker
    assert segments and segments == {path: path.read_bytes() for path in segments}
