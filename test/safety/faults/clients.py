"""Clients that are cancelled, thrown out, or gone."""

import contextlib
import socket

from harness import Connection, wait_until

from .catalog import fault
from .pair import Pair

COMMIT_POINTS = ["commit_before", "append_before", "append_after", "commit_after"]


def signal_clients(pair: Pair, function: str) -> str:
    """Signals every busy client, while one of them stands at a point within its commit or wherever they are."""
    query = f"""SELECT count(*) FILTER (WHERE {function}(pid)) FROM pg_stat_get_activity(NULL)
                WHERE backend_type = 'client backend' AND state = 'active' AND pid <> pg_backend_pid()"""
    point = pair.random.choice([*COMMIT_POINTS, None])
    with pair.primary.session() as db, pair.load.brisk(), contextlib.ExitStack() as pause:
        if point:
            pause.enter_context(pair.primary.paused(point))
            pair.primary.wait_reached(point)
        pair.counts["signalled"] += wait_until(lambda: db.value(query), "a client to signal")
    return point or "anywhere"


@fault(4)
def cancel_clients(pair: Pair) -> str:
    pair.load.tolerate += ("57014",)
    return signal_clients(pair, "pg_cancel_backend")


@fault(3)
def terminate_clients(pair: Pair) -> str:
    return signal_clients(pair, "pg_terminate_backend")


def hang_up(pair: Pair, client: Connection) -> None:
    """With or without a goodbye. Returns when its backend has gone."""
    pid = client.info.backend_pid
    if pair.random.random() < 0.5:
        with socket.fromfd(client.fileno(), socket.AF_UNIX, socket.SOCK_STREAM) as its_socket:
            its_socket.shutdown(socket.SHUT_RDWR)
    client.close()
    wait_until(lambda: not pair.primary.rows("SELECT pid FROM pg_stat_get_activity(%s)", [pid]), "its backend to end")


@fault(3)
def drop_connection(pair: Pair) -> str:
    """In a transaction that has sent, pulled and leased. Only one whose COMMIT is under way may count."""
    client = pair.primary.connect()
    client.execute("BEGIN")
    sent = client.value("SELECT ledger_write(%s, 1000)", [pair.random.choice(pair.load.keys)])
    client.execute("SELECT ledger_consume(5), jobs_send(0.01); SELECT jobs_lease(3, 0.1); SELECT line_lease(3, 0.1)")
    last = pair.random.choice(["idle", "COMMIT", "SELECT mq_wait('jobs', 'workers', '1 h')"])
    if last != "idle":
        client.pgconn.send_query(last.encode())
    hang_up(pair, client)
    found = pair.primary.column("SELECT id FROM mq.ledger WHERE id = %s", [sent])
    assert last == "COMMIT" or not found, f"{sent} was never committed"
    return last


@fault(2)
def drop_waiting_connection(pair: Pair) -> None:
    """The pull that it sent with its wait must not run."""
    server = pair.primary
    server.execute("SELECT mq_create_topic('quiet', 1), mq_subscribe('quiet', 'g')")
    client = server.connect()
    pid = client.info.backend_pid
    client.pgconn.send_query(b"SELECT mq_wait('quiet', 'g', '1 h'); SELECT mq_pull('quiet', 'g')")
    wait_until(lambda: server.value("SELECT wait_event_type FROM pg_stat_get_activity(%s)", [pid]) == "Extension",
               "the client to wait")
    hang_up(pair, client)
    sent = server.value("SELECT mq_send('quiet', 'stays')")
    assert server.column("SELECT id FROM mq_pull('quiet', 'g')") == [sent]
    server.execute("SELECT mq_drop_topic('quiet')")
