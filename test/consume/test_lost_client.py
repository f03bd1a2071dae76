"""A client that has gone consumes nothing more."""

import socket

import pytest
from consuming import PATIENCE
from harness import wait_until

PULL = b"SELECT * FROM mq_pull('t', 'g')"
WAIT = b"SELECT mq_wait('t', 'g', '1 h')"


def start(db, client, statements, wait_event_type):
    """Sends them without reading the answer, and returns the backend's pid once it waits."""
    pid, libpq = client.info.backend_pid, client.pgconn
    if len(statements) == 1:
        libpq.send_query(statements[0])
    else:
        libpq.enter_pipeline_mode()
        for statement in statements:
            libpq.send_query_params(statement, None)
        libpq.pipeline_sync()
    libpq.flush()
    wait_until(lambda: db.value("SELECT wait_event_type FROM pg_stat_activity WHERE pid = %s", [pid])
               == wait_event_type, "the client to wait", PATIENCE)
    return pid


def wait_for_exit(db, pid):
    wait_until(lambda: not db.rows("SELECT FROM pg_stat_activity WHERE pid = %s", [pid]), "its backend", PATIENCE)


@pytest.mark.parametrize("statements", [[WAIT + b"; " + PULL], [WAIT, PULL], [b"CALL mq_consume('t', 'g', 'ignore')"]],
                         ids=["one string", "pipeline", "mq_consume"])
@pytest.mark.parametrize("polite", [True, False], ids=["closed", "died"])
def test_a_wait_ends_with_its_client(group, db, connect, statements, polite):
    db.execute("CREATE FUNCTION ignore(mq_message) RETURNS int RETURN 0")
    client = connect()
    pid = start(db, client, statements, "Extension")
    if not polite:
        with socket.fromfd(client.fileno(), socket.AF_UNIX, socket.SOCK_STREAM) as its_socket:
            its_socket.shutdown(socket.SHUT_RDWR)
    client.close()
    wait_for_exit(db, pid)
    group.send("m")
    assert group.take() == ["m"]


def test_a_message_that_comes_as_the_client_goes_stays(group, db, connect, shared_cluster):
    client = connect()
    pid = start(db, client, [WAIT, PULL], "Extension")
    with shared_cluster.frozen(pid):
        group.send("m")
        client.close()
    wait_for_exit(db, pid)
    assert group.take() == ["m"]


def test_a_pull_that_waited_for_a_lock_leaves_the_messages(group, db, connect):
    group.send("m")
    client, seeker = connect(), connect(autocommit=False)
    seeker.execute("SELECT mq_seek('t', 'g', 'earliest')")
    pid = start(db, client, [PULL], "Lock")
    client.close()
    seeker.execute("SELECT pg_sleep(0.1)")
    seeker.commit()
    wait_for_exit(db, pid)
    assert group.take() == ["m"]
