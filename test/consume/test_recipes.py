"""The manual's recipes and consuming examples, run from their pages."""

import collections
import contextlib
import json
import os
import random
import re
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from psycopg.errors import SerializationFailure
from consuming import BRIEF, PATIENCE, Group, in_background
from harness import CHECKOUT, raises, wait_until


def code_blocks(page, section=None):
    text = (CHECKOUT / "docs" / page).read_text()
    if section:
        text = text.split(f"\n## {section}\n")[1].split("\n## ")[0]
    return re.findall(r"^```\w+\n(.*?)^```", text, re.M | re.S)


class Endpoint(ThreadingHTTPServer):
    """Accepts events, but for: poison, flaky at first, and stall, whose first request it never answers."""

    request_queue_size = 32

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Request)
        self.requests = collections.defaultdict(list)
        self.tries = collections.Counter()
        self.mended = False
        self.stalled_port = None
        self.eight_at_once = threading.Barrier(8)


class Request(BaseHTTPRequestHandler):
    def do_POST(self):
        endpoint, message_id = self.server, self.headers["Idempotency-Key"]
        event = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["event"]
        endpoint.requests[self.headers["Customer"]].append(event)
        endpoint.tries[message_id] += 1
        first = endpoint.tries[message_id] == 1
        if event == "together":
            endpoint.eight_at_once.wait(PATIENCE)
        if event == "stall" and first:
            endpoint.stalled_port = self.client_address[1]
            self.rfile.read()
            return
        self.send_response(500 if (event == "poison" and not endpoint.mended) or (event == "flaky" and first) else 204)
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def endpoint():
    with Endpoint() as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def workers():
    processes = []
    yield processes
    for process in processes:
        process.kill()
        process.wait()


def process_on_port(processes, port):
    """The one that has a TCP socket with this local port."""
    with open("/proc/net/tcp") as table:
        sockets = {f"socket:[{row[9]}]" for row in map(str.split, table) if row[1].endswith(f":{port:04X}")}
    for process in processes:
        for descriptor in os.scandir(f"/proc/{process.pid}/fd"):
            with contextlib.suppress(FileNotFoundError):
                if os.readlink(descriptor) in sockets:
                    return process
    raise AssertionError(f"no worker is on port {port}")


def test_webhook_relay(shared_cluster, dbname, db, endpoint, workers, tmp_path):
    set_up, send_one, program, _, list_dead, redrive = code_blocks("recipes.md", "A webhook relay")
    db.execute(set_up)
    db.execute(send_one)
    group = Group(db, "relay", "webhooks")
    group.subscribe(retry_delays=[BRIEF])
    (tmp_path / "relay.py").write_text(program)
    environment = {**os.environ, **shared_cluster.client_env(dbname), "no_proxy": "*"}
    workers += [subprocess.Popen([sys.executable, tmp_path / "relay.py", f"http://127.0.0.1:{endpoint.server_port}/"],
                                 env=environment) for _ in range(8)]

    def wait_until_idle():
        wait_until(lambda: db.value("SELECT lag + leased + retrying = 0 FROM mq_groups"), "the relay to catch up")

    # None of these is answered until all eight workers hold one.
    for queue in range(8):
        group.send('{"event": "together"}', key=f"queue {queue}", queue=queue)
    wait_until_idle()
    assert not endpoint.eight_at_once.broken

    events = {f"customer {number}": list(range(10)) for number in range(20)}
    events["customer 0"][3], events["customer 1"][4], events["customer 2"][5] = "poison", "flaky", "stall"
    for step in range(10):
        for customer, its_events in events.items():
            group.send(json.dumps({"event": its_events[step]}), key=customer)

    process_on_port(workers, wait_until(lambda: endpoint.stalled_port, "the stalled request")).kill()
    (orphan,) = [row for row in group.pending() if "stall" in row.body]
    wait_until(lambda: db.value("SELECT sum(lag) = 0 FROM mq_offsets WHERE queue <> %s", [orphan.queue]),
               "the other queues to drain")
    assert (orphan.state, endpoint.requests["customer 2"]) == ("leased", [0, 1, 2, 3, 4, "stall"])
    # Spares the test the rest of the minute; the lease still ends by running out.
    assert group.extend(orphan.id, 100 * BRIEF)
    wait_until_idle()

    tries = {"poison": 5, "flaky": 2, "stall": 2}
    expected = {customer: [event for event in its_events for _ in range(tries.get(event, 1))]
                for customer, its_events in events.items()}
    assert endpoint.requests == {**expected, "acme": ["signed up"], **{f"queue {n}": ["together"] for n in range(8)}}
    assert db.rows(list_dead) == [("customer 0", '{"event": "poison"}', 5, "HTTP Error 500: Internal Server Error")]

    endpoint.mended = True
    assert db.column(redrive) == [True]
    wait_until_idle()
    assert (endpoint.requests["customer 0"], group.pending()) == ([*expected["customer 0"], "poison"], [])
    assert [worker.poll() is None for worker in workers].count(True) == 7


def test_projection(db, connect):
    set_up, send_one, keep_current, rebuild, is_exact = code_blocks("recipes.md", "A projection")
    db.execute(set_up)
    db.execute(send_one)
    sent = [("alice", 1250)]
    stopping = threading.Event()

    def produce(group, rng):
        while not stopping.wait(0.001):
            account, cents, undo = f"account {rng.randrange(30)}", rng.randint(-500, 500), rng.random() < 0.1
            with group.db.transaction(force_rollback=undo):
                group.send(json.dumps({"cents": cents}), key=account)
            if not undo:
                sent.append((account, cents))

    consumers = [connect() for _ in range(3)]
    calls = [in_background(consumer.execute, keep_current) for consumer in consumers]
    producer = in_background(produce, Group(connect(), topic="payments"), random.Random(1))
    try:
        for _ in range(5):
            target = len(sent) + 100
            wait_until(lambda: db.value("SELECT coalesce(sum(payments), 0) FROM balances") >= target, "progress")
            db.execute("UPDATE balances SET cents = 0 WHERE account = 'alice'")
            db.execute(rebuild)
    finally:
        stopping.set()
    producer.result(PATIENCE)
    wait_until(lambda: db.value(is_exact), "the projection to catch up")

    expected = collections.defaultdict(list)
    for account, cents in sent:
        expected[account].append(cents)
    assert sorted(db.rows("SELECT * FROM balances")) == sorted(
        (account, sum(amounts), len(amounts)) for account, amounts in expected.items())
    for consumer, call in zip(consumers, calls):
        consumer.cancel()
        with raises("57014"):
            call.result(PATIENCE)


def test_a_projection_is_not_rebuilt_from_a_topic_that_has_lost_its_start(cluster):
    set_up, _, _, rebuild, is_exact = code_blocks("recipes.md", "A projection")
    db = cluster.connect()
    db.execute(set_up)
    db.execute("SELECT mq_send('payments', json_build_object('cents', 1, 'note', repeat('x', 10000)), key => n % 30) "
               "FROM generate_series(1, 300) n")
    db.execute("SELECT apply_payment(m) FROM mq_pull('payments', 'balances', 300) m")
    assert db.value(is_exact)

    # First they expire in the middle of a rebuild, and then before one.
    db.execute(rebuild)
    cluster.configure({"mqstore.retention": "1s", "mqstore.max_retention": "1s"})
    db.execute("SELECT pg_sleep(1.1), mq_expire()")
    db.execute("SELECT apply_payment(m) FROM mq_pull('payments', 'balances', 300) m")
    applied = db.value("SELECT sum(payments) FROM balances")
    assert 0 < applied < 300 and not db.value(is_exact)
    with raises("22023", "out of range"):
        db.execute(rebuild)
    db.execute("COMMIT")
    assert db.value("SELECT sum(payments) FROM balances") == applied


def test_debouncing(db):
    set_up, = code_blocks("recipes.md", "Debouncing")
    db.execute(set_up)
    due_times = "SELECT due_at FROM mq_pending('reindex') WHERE key = '1'"
    db.execute("INSERT INTO documents VALUES (1, 'draft'), (2, 'other')")
    first = db.value(due_times)
    for number in range(5):
        db.execute("UPDATE documents SET content = %s WHERE id = 1", [str(number)])
    assert db.value(due_times) > first and db.column("SELECT key FROM mq.reindex") == []

    assert db.value("SELECT mq_reschedule('reindex', reindex_job) FROM documents WHERE id = 1")
    db.execute("UPDATE documents SET content = 'later' WHERE id = 1")
    assert db.column("SELECT key FROM mq.reindex") == ["1"] and db.value(due_times)


def test_optimistic_concurrency(db, connect):
    set_up, append = code_blocks("recipes.md", "Optimistic concurrency")
    db.execute(set_up)

    def append_twenty():
        writer, appended = connect(), 0
        while appended < 20:
            with contextlib.suppress(SerializationFailure):
                writer.execute(append)
                appended += 1
    for future in [in_background(append_twenty) for _ in range(4)]:
        future.result(PATIENCE)
    assert db.column("SELECT headers -> 'version' FROM mq.streams ORDER BY log_offset") == list(range(1, 81))
    with raises("40001", "past version 7"):
        db.execute("SELECT append_event('order-42', 7, '{}')")


def test_tenants(cluster):
    set_up, add_tenant = code_blocks("recipes.md", "Tenants that share a topic")
    cluster.psql(set_up + add_tenant + add_tenant.replace("acme", "other").replace("7", "8"))
    cluster.execute("CREATE ROLE stranger LOGIN")
    acme, other, stranger = (cluster.connect(user=name) for name in ("acme", "other", "stranger"))
    message = acme.row("SELECT * FROM pull_events(10, '1 h')")
    assert message.body == '{"invoice": 7}'
    assert other.column("SELECT body FROM pull_events(10)") == ['{"invoice": 8}']
    assert [tenant.value("SELECT ack_event(%s, 1)", [message.id]) for tenant in (other, acme)] == [False, True]
    for source in ("mq.events", "mq_pull('events', 'other')", "mq_messages('events')", "mq_pending('events')"):
        with raises("42501"):
            acme.execute(f"SELECT * FROM {source}")
    with raises("42501"):
        stranger.execute("SELECT pull_events(1)")


def test_the_examples_of_the_consuming_page(shared_cluster, dbname, db):
    shared_cluster.psql("".join(code_blocks("consuming.md")), dbname=dbname)
    assert db.column("SELECT doc FROM invoices") == [{"id": 42}, {"id": 44}]
    assert db.column("SELECT state FROM mq_pending('orders')") == ["delayed", "delayed"]
