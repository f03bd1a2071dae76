"""Backup tools copy a file again only if its time has changed, and mq_verify() finds one that they missed."""

import time

import pytest

from harness import wait_until
from mishaps import files

IN_USE = "the entry is in use, but the commitlog has made a tombstone of it"
NO_REASON = "the entry is a tombstone, but nothing in the commitlog has made it one"


def snapshot(cluster):
    return {path: (path.stat().st_mtime_ns, path.read_bytes())
            for kind in ["commitlog", "consumequeue", "index"] for path in files(cluster, kind)}


def settle(primary, cluster):
    """Returns once the cluster's files have all that has committed."""
    primary.execute("SELECT mq_expire()")
    primary.execute("CHECKPOINT")
    if cluster is not primary:
        cluster.wait_for_replay(primary)


@pytest.fixture
def leased(cluster):
    """Three leased messages."""
    cluster.execute("SELECT mq_create_topic('t', 1), mq_subscribe('t', 'g')")
    cluster.execute("SELECT mq_send('t', 'job', key => n) FROM generate_series(1, 3) n")
    return cluster.column("SELECT id FROM mq_pull('t', 'g', lease => '1 h')")


@pytest.mark.parametrize("role", ["primary", "standby"])
def test_a_file_that_changed_has_a_new_time_by_the_next_mark(cluster, leased, role):
    def change_every_kind(job):
        cluster.execute("SELECT mq_ack('t', 'g', %s), mq_send('t', 'x', delay => '10 ms')", [job])
        wait_until(lambda: cluster.value("SELECT delayed FROM mq_topics") == 0, "the delay")

    subject = cluster if role == "primary" else cluster.standby()
    # The first write to a page may set the time. Later ones find it dirty.
    change_every_kind(leased[1])
    settle(cluster, subject)
    before = snapshot(subject)
    time.sleep(0.05)
    change_every_kind(leased[2])
    settle(cluster, subject)

    after = snapshot(subject)
    changed = [path for path in before if after[path][1] != before[path][1]]
    assert {path.parent.name for path in changed} == {"commitlog", "index", "0", "delay", "pend"}
    assert [path for path in changed if after[path][0] <= before[path][0]] == []

    time.sleep(0.05)
    settle(cluster, subject)
    assert snapshot(subject) == after


def put_back(path, content):
    with open(path, "r+b") as file:
        file.write(content)


@pytest.mark.parametrize("queue", ["pend", "delay", "prep"])
def test_verify_finds_an_entry_that_should_be_a_tombstone(cluster, leased, queue):
    # The first of each stays, so that the queue still begins there.
    cluster.execute("SELECT mq_send('t', 'far', delay => '1 h')")
    for gid in ["stays", "ends"]:
        cluster.execute(f"BEGIN; SELECT mq_send('t', '{gid}'); PREPARE TRANSACTION '{gid}'")
    cluster.execute("SELECT mq_send('t', 'near', delay => '1 s')")
    cluster.execute("SELECT mq_flush()")
    (path,) = cluster.store.glob(f"consumequeue/*/{queue}/*")
    stale = path.read_bytes()

    cluster.execute("SELECT mq_ack('t', 'g', %s)", [leased[1]])
    cluster.execute("COMMIT PREPARED 'ends'")
    wait_until(lambda: cluster.value("SELECT count(*) FROM mq.t") == 5, "the delayed and the prepared message")
    settle(cluster, cluster)
    assert cluster.rows("SELECT * FROM mq_verify()") == []

    put_back(path, stale)
    assert cluster.rows("SELECT * FROM mq_verify()") == [(str(path.relative_to(cluster.data)), 20, IN_USE)]
    cluster.execute("SELECT mq_rebuild()")
    assert cluster.rows("SELECT * FROM mq_verify()") == []


def test_verify_finds_a_tombstone_that_should_be_an_entry(cluster, leased):
    settle(cluster, cluster)
    copy = cluster.copy().start()
    cluster.execute("SELECT mq_ack('t', 'g', %s)", [leased[1]])
    settle(cluster, cluster)
    (path,) = cluster.store.glob("consumequeue/*/pend/*")
    name = path.relative_to(cluster.data)

    assert copy.rows("SELECT * FROM mq_verify()") == []
    put_back(copy.data / name, path.read_bytes())
    assert copy.rows("SELECT * FROM mq_verify()") == [(str(name), 20, NO_REASON)]
    (copy.data / name).unlink()
    copy.restart()
    assert copy.rows("SELECT * FROM mq_verify()") == []
    assert sorted(copy.column("SELECT id FROM mq_pending('t', 'g')")) == sorted(leased)


def test_tombstones_that_are_made_during_a_verify_are_no_fault(cluster, load):
    standby = cluster.standby()
    with load, cluster.connect() as primary, standby.connect() as replica:
        while load.counts["ack"] < 100:
            assert primary.rows("SELECT * FROM mq_verify()") == replica.rows("SELECT * FROM mq_verify()") == []
            load.wait_for_progress(0)
