"""What a send and a pull write, and how often they wait for the disk."""

import re

import pytest
from core_helpers import bodies, create_topic, numbers, pull, send_numbers, strace

COMMITS = 50


def wal_written(cluster, db, work):
    """The resource manager of each WAL record that the work causes."""
    start = db.value("SELECT pg_current_wal_insert_lsn()")
    work()
    end = db.value("SELECT pg_logical_emit_message(true, 'end', '')")
    dump = cluster.run("pg_waldump", "-p", cluster.data / "pg_wal", "-s", start, "-e", end).stdout
    return re.findall(r"^rmgr: (\S+) .* desc: (\S+)", dump, re.MULTILINE)


def test_sending_and_pulling_change_no_tuple(make_cluster):
    cluster = make_cluster({"autovacuum": "off"})
    db = cluster.connect()
    create_topic(db, queues=4)
    db.execute("VACUUM")

    def work():
        for first in range(1, 500, 50):
            send_numbers(db, first, first + 49, ", key => n, tag => 'x'")
            assert len(pull(db)) == 50

    managers = {manager for manager, _ in wal_written(cluster, db, work)}
    assert "custom203" in managers
    assert managers <= {"custom203", "Transaction", "Standby", "LogicalMessage"}


def test_the_store_writes_no_wal_before_the_first_topic(make_cluster):
    cluster = make_cluster(extension=False)
    db = cluster.connect()
    records = wal_written(cluster, db, lambda: [db.execute("CREATE EXTENSION mqstore"), db.execute("CHECKPOINT")])
    assert not {"custom203", "custom204"} & {manager for manager, _ in records}
    assert not cluster.store.exists()


class Traced:
    """A connection to a cluster whose flushing system calls are recorded."""

    def __init__(self, make_cluster, directory):
        self.trace = directory / "flushes"
        wrapper = strace(self.trace, "fsync,fdatasync,msync,sync,syncfs")
        settings = {"fsync": "on", "wal_sync_method": "fdatasync", "autovacuum": "off", "wal_writer_delay": "10s"}
        self.cluster = make_cluster(settings, tiny=False, wrapper=wrapper)
        self.db = self.cluster.connect()
        create_topic(self.db)
        self.db.execute("CREATE TABLE rows (n int); INSERT INTO rows VALUES (0)")
        send_numbers(self.db, 0, 0, ", key => n")
        self.db.execute("SELECT mq_flush()")

    def calls(self):
        """A call that is under way has only the beginning of its line, so count lines and not bytes."""
        return [line for line in self.trace.read_text().split("\n")[:-1]
                if "resumed>" not in line and "MS_ASYNC" not in line]

    def flushes(self, statements, durable):
        """Commits the statements COMMITS times; returns this backend's flushes and all processes'."""
        start = len(self.calls())
        for n in range(1, COMMITS + 1):
            self.db.execute("BEGIN; " + statements.format(n=n))
            before_commit = self.db.value("SELECT pg_current_wal_insert_lsn()")
            self.db.execute("COMMIT")
            if durable:
                assert self.db.value("SELECT pg_current_wal_flush_lsn() > %s::pg_lsn", [before_commit])
        calls = self.calls()[start:]
        return [call for call in calls if int(call.split()[0]) == self.db.info.backend_pid], calls


@pytest.fixture
def traced(make_cluster, scratch):
    return Traced(make_cluster, scratch)


SEND = "SELECT mq_send('t', '{n}', key => {n})"
INSERT = "INSERT INTO rows VALUES ({n})"
PULL = "SELECT mq_pull('t', 'g', 1)"


def test_a_commit_costs_one_wal_flush(traced):
    for statements in (SEND, f"{INSERT}; {SEND}", PULL, f"{PULL}; {INSERT}; {SEND}"):
        own, everyones = traced.flushes(statements, durable=True)
        assert all("/pg_wal/" in call for call in own), statements
        assert COMMITS / 2 < len(own) <= COMMITS, statements
        # The worker and the WAL writer flush now and then, but not for each commit.
        assert len(everyones) < COMMITS * 1.2, statements


def test_async_flush_spares_only_transactions_that_wrote_no_table(traced):
    traced.db.execute("SET mqstore.flush_disk_type = async_flush")
    assert traced.flushes(SEND, durable=False)[0] == []
    assert bodies(traced.db) == numbers(0, COMMITS)
    assert traced.flushes(PULL, durable=False)[0] == []
    for statements in (f"{INSERT}; {SEND}", f"{SEND}; {INSERT}", f"{SEND}; SAVEPOINT s; {INSERT}; RELEASE s", INSERT):
        assert traced.flushes(statements, durable=True)[0], statements
    assert traced.db.value("SHOW synchronous_commit") == "on"


def test_sync_flush_follows_synchronous_commit(traced):
    traced.db.execute("SET synchronous_commit = off")
    assert traced.flushes(SEND, durable=False)[0] == []
