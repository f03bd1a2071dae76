"""Consuming behind PgBouncer in transaction mode, where no two transactions need share a backend."""

import os
import shutil
import subprocess
from concurrent import futures

import psycopg
import pytest
from consuming import BRIEF, LONG, PATIENCE, attempts, in_background
from harness import Connection, wait_until
from harness.installation import server_process_options

CONFIGURATION = """
[databases]
* = host={host} port={port} user=postgres
[pgbouncer]
unix_socket_dir = {directory}
listen_port = 6432
auth_type = any
pool_mode = transaction
server_round_robin = 1
default_pool_size = 3
"""


@pytest.fixture
def pooled(shared_cluster, dbname, scratch):
    """Opens connections through a private PgBouncer, whose three backends take turns."""
    program = shutil.which("pgbouncer", path=os.environ["PATH"] + ":/usr/sbin")
    assert program, "install pgbouncer"
    configuration = scratch / "pgbouncer.ini"
    configuration.write_text(CONFIGURATION.format(host=shared_cluster.host, port=shared_cluster.port,
                                                  directory=scratch))
    bouncer = subprocess.Popen([program, configuration], **server_process_options())
    connections = []

    def connect():
        try:
            # Before version 1.21, PgBouncer cannot carry prepared statements between backends.
            connections.append(Connection.connect(host=str(scratch), port=6432, dbname=dbname, user="postgres",
                                                  autocommit=True, prepare_threshold=None))
        except psycopg.OperationalError:
            return None
        return connections[-1]

    try:
        warm = [wait_until(connect, "PgBouncer") for _ in range(3)]
        for statement in ("BEGIN", "COMMIT"):
            for connection in warm:
                connection.execute(statement)
        yield connect
    finally:
        for connection in connections:
            connection.close()
        bouncer.kill()
        bouncer.wait()


def test_lease_on_one_backend_and_ack_on_another(group, pooled):
    first, second = group.on(pooled()), group.on(pooled())
    ids = first.send("acknowledged", "nacked")
    with second.db.transaction():
        with first.db.transaction():
            assert first.db.value("SELECT pg_backend_pid()") != second.db.value("SELECT pg_backend_pid()")
            assert len(first.pull(2, LONG)) == 2
        assert second.extend(ids[0], LONG) and second.ack(ids[0]) and second.nack(ids[1], delay=BRIEF)
    assert first.wait()
    assert (attempts(first.pull()), first.pending()) == ([("nacked", 2)], [])


def test_more_members_than_backends_take_each_message_once(subscribe, pooled):
    group = subscribe(queues=4)
    texts = [f"{number:03}" for number in range(300)]
    group.send(*texts)

    def work(member):
        taken = []
        while batch := member.pull(2, LONG):
            taken += [message.body for message in batch if member.ack(message.id)]
        return taken

    workers = [in_background(work, group.on(pooled())) for _ in range(6)]
    assert sorted(body for worker in workers for body in worker.result(PATIENCE)) == texts
    assert group.pending() == []


def test_each_wait_occupies_a_server_connection(group, pooled):
    other, *waiters = [group.on(pooled()) for _ in range(4)]
    waits = [in_background(waiter.wait) for waiter in waiters]
    wait_until(lambda: group.db.value("SELECT count(*) FROM pg_stat_activity WHERE query ~ '^SELECT .*mq_wait\\('"
                                      "AND state = 'active' AND datname = current_database()") == 3, "the waits")
    query = in_background(other.db.value, "SELECT 1")
    with pytest.raises(futures.TimeoutError):
        query.result(0.2)
    group.send("m")
    assert query.result(PATIENCE) == 1 and all(wait.result(PATIENCE) for wait in waits)
