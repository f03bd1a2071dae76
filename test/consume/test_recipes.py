"""The manual's guide and recipes, run from their pages."""

import collections
import contextlib
import json
import os
import random
import re
import subprocess
import sys
import threading
import urllib.parse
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
    """Accepts events, but for: poison; and at first flaky, moved, and stall, which it never answers."""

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
        endpoint.requests[urllib.parse.unquote(self.headers["Customer"])].append(event)
        endpoint.tries[message_id] += 1
        first = endpoint.tries[message_id] == 1
        if event == "together":
            endpoint.eight_at_once.wait(PATIENCE)
        if event == "stall" and first:
            endpoint.stalled_port = self.client_address[1]
            self.rfile.read()
            return
        fails = (event == "poison" and not endpoint.mended) or (event == "flaky" and first)
        self.send_response(500 if fails else 302 if event == "moved" and first else 204)
        self.send_header("Location", "/")
        self.end_headers()

    def do_GET(self):
        self.send_response(204)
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
    set_up, program, redrive = code_blocks("recipes.md", "A webhook relay")
    db.execute(set_up)
    group = Group(db, "relay", "webhooks")
    group.subscribe(retry_delays=[BRIEF])
    (tmp_path / "relay.py").write_text(program)
    (tmp_path / "worker.py").write_text(code_blocks("guide.md", "A job worker")[0])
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
    events["顧客\n"] = [0, 1, "moved", *range(7)]
    for step in range(10):
        for customer, its_events in events.items():
            group.send(json.dumps({"event": its_events[step]}), key=customer)

    process_on_port(workers, wait_until(lambda: endpoint.stalled_port, "the stalled request")).kill()
    (orphan,) = [row for row in group.pending() if "stall" in row.body]
    wait_until(lambda: db.value("SELECT (lag, leased, retrying) = (4, 1, 0) FROM mq_groups"), "the other customers")
    assert (orphan.state, endpoint.requests["customer 2"]) == ("leased", [0, 1, 2, 3, 4, "stall"])
    # Spares the test the rest of the minute; the lease still ends by running out.
    assert group.extend(orphan.id, 100 * BRIEF)
    wait_until_idle()

    tries = {"poison": 5, "flaky": 2, "moved": 2, "stall": 2}
    expected = {customer: [event for event in its_events for _ in range(tries.get(event, 1))]
                for customer, its_events in events.items()}
    assert endpoint.requests == {**expected, "acme": ["signed up"], **{f"queue {n}": ["together"] for n in range(8)}}
    assert [(row.body, row.attempt) for row in group.dead_letters()] == [('{"event": "poison"}', 5)]

    endpoint.mended = True
    assert db.rows(redrive) == [("customer 0", "<HTTPError 500: 'Internal Server Error'>", True)]
    wait_until_idle()
    assert (endpoint.requests["customer 0"], group.pending()) == ([*expected["customer 0"], "poison"], [])
    assert [worker.poll() is None for worker in workers].count(True) == 7


def balances_of(payments):
    balances = {}
    for account, cents in payments:
        total, lowest = balances.get(account, (0, 0))
        balances[account] = total + cents, min(lowest, total + cents)
    return sorted((account, *figures) for account, figures in balances.items())


def test_projection(db, connect):
    set_up, is_exact, rebuild = code_blocks("guide.md", "A projection")
    db.execute(set_up)
    db.execute("""SELECT mq_alter_group('payments', 'balances', 'workers', 3);
                  SELECT mq_subscribe('payments', 'balances', retry_delays => '{1 ms}');
                  CREATE SEQUENCE calls; ALTER TABLE balances ADD CHECK (nextval('calls') % 20 > 0) NOT VALID""")
    sent = [("alice", 1250)]
    stopping = threading.Event()

    def produce(group, rng):
        while not stopping.wait(0.001):
            account, cents, undo = f"account {rng.randrange(10)}", rng.randint(-500, 500), rng.random() < 0.1
            with group.db.transaction(force_rollback=undo):
                group.send(json.dumps({"cents": cents}), key=account)
            if not undo:
                sent.append((account, cents))

    producer = in_background(produce, Group(connect(), topic="payments"), random.Random(1))
    try:
        for _ in range(3):
            target = db.value("SELECT handled FROM mq_handlers") + 100
            wait_until(lambda: db.value("SELECT handled FROM mq_handlers") >= target, "progress")
            db.execute("SELECT pg_terminate_backend(unnest(pids)) FROM mq_handlers")
            db.execute(rebuild)
    finally:
        stopping.set()
    producer.result(PATIENCE)
    wait_until(lambda: db.value(is_exact), "the projection to catch up")
    assert sorted(db.rows("TABLE balances")) == balances_of(sent)
    assert db.value("SELECT failed FROM mq_handlers") > 0


def test_a_payment_that_keeps_failing_holds_back_its_account(db):
    set_up, is_exact, _ = code_blocks("guide.md", "A projection")
    db.execute(set_up)
    group = Group(db, "balances", "payments")
    group.subscribe(retry_delays=[BRIEF])
    db.execute("ALTER TABLE balances ADD CONSTRAINT no_debts CHECK (cents >= 0)")
    payments = [("alice", -2000), ("alice", 5000), ("bob", 1)]
    for account, cents in payments:
        group.send(json.dumps({"cents": cents}), key=account)
    wait_until(lambda: db.value("SELECT failed > 20 AND handled = 2 FROM mq_handlers"), "more failures than is usual")
    assert not db.value(is_exact) and sorted(db.rows("TABLE balances")) == [("alice", 1250, 0), ("bob", 1, 0)]
    db.execute("ALTER TABLE balances DROP CONSTRAINT no_debts")
    wait_until(lambda: db.value(is_exact), "the projection to catch up")
    assert sorted(db.rows("TABLE balances")) == balances_of([("alice", 1250), *payments])


def test_a_projection_is_not_rebuilt_from_a_topic_that_has_lost_its_start(db):
    set_up, is_exact, rebuild = code_blocks("guide.md", "A projection")
    db.execute(set_up)
    wait_until(lambda: db.value(is_exact), "the first payment")

    # First it expires in the middle of a rebuild, and then before one.
    db.execute("SELECT mq_alter_group('payments', 'balances', 'paused', true)")
    db.execute(rebuild)
    db.execute("SELECT mq_alter_topic('payments', name, '1 ms') FROM unnest('{retention,max_retention}'::text[]) name")
    wait_until(lambda: db.execute("SELECT mq_expire()") and not db.rows("TABLE mq.payments"), "it to expire")
    assert not db.value(is_exact)
    db.execute("INSERT INTO balances VALUES ('kept', 0, 0)")
    with raises("22023", "out of range"):
        db.execute(rebuild)
    db.execute("COMMIT")
    assert db.column("SELECT account FROM balances") == ["kept"]


def test_debouncing(db):
    set_up, = code_blocks("recipes.md", "Debouncing")
    db.execute(set_up)
    due_times = "SELECT due_at FROM mq_pending('reindex') WHERE key = '1'"
    db.execute("INSERT INTO documents VALUES (1, 'draft'), (2, 'other')")
    first = db.value(due_times)
    with db.transaction(force_rollback=True):
        db.execute("UPDATE documents SET content = 'undone'")
    assert db.value(due_times) == first
    db.execute("UPDATE documents SET content = 'edited' WHERE id = 1")
    db.execute("INSERT INTO documents VALUES (1, 'upserted') ON CONFLICT (id) DO UPDATE SET content = excluded.content")
    assert db.value(due_times) > first and db.column("SELECT key FROM mq.reindex") == []

    db.execute("INSERT INTO documents SELECT 3, content, reindex_job FROM documents WHERE id = 2")
    assert sorted(db.column("SELECT key FROM mq_pending('reindex')")) == ["1", "2", "3"]

    assert db.value("SELECT mq_reschedule('reindex', reindex_job) FROM documents WHERE id = 1")
    db.execute("UPDATE documents SET content = 'later' WHERE id = 1")
    assert db.column("SELECT key FROM mq.reindex") == ["1"] and db.value(due_times)


def test_check_of_a_json_body(db):
    db.execute("".join(code_blocks("recipes.md", "A check of a JSON body")))
    for body in ("'{}'", """'{"amount": "12"}'""", "'binary'::bytea"):
        with raises("23514", "has_amount"):
            db.execute(f"SELECT mq_send('payments', {body})")
    assert db.value("SELECT count(*) FROM mq.payments") == 1


def test_optimistic_concurrency(db, connect):
    set_up, append = code_blocks("recipes.md", "Optimistic concurrency")
    db.execute(set_up)

    def append_twenty():
        writer, appended = connect(), 0
        while appended < 20:
            with contextlib.suppress(SerializationFailure):
                with writer.transaction(force_rollback=True):
                    writer.execute(append)
                writer.execute(append)
                appended += 1
    for future in [in_background(append_twenty) for _ in range(4)]:
        future.result(PATIENCE)
    assert db.column("SELECT headers -> 'version' FROM mq.streams ORDER BY log_offset") == list(range(1, 81))
    for stream, version in [("order-42", 7), ("order-42", 81), ("order-42", None), ("empty", 5), ("empty", -1)]:
        with raises("40001", "is not at version"):
            db.execute("SELECT append_event(%s, %s, '{}')", [stream, version])
    db.execute(f"BEGIN; {append} {append} COMMIT")
    assert db.value("SELECT stream_version('order-42')") == 82


def test_tenants(cluster):
    set_up, add_tenant = code_blocks("recipes.md", "Tenants that share a topic")
    cluster.psql(set_up + add_tenant + add_tenant.replace("acme", "other").replace("7", "8"))
    cluster.execute("CREATE ROLE stranger LOGIN")
    acme, other, stranger = (cluster.connect(user=name) for name in ("acme", "other", "stranger"))
    message = acme.row("SELECT * FROM next_events()")
    assert message.body == '{"invoice": 7}'
    assert other.column("SELECT body FROM next_events(%s)", [[message.id]]) == ['{"invoice": 8}']
    assert cluster.value("SELECT leased FROM mq_groups WHERE consumer_group = 'acme'") == 1
    assert acme.rows("SELECT * FROM next_events(%s)", [[message.id]]) == []
    assert cluster.column("SELECT consumer_group FROM mq_pending('events')") == ["other"]
    for source in ("mq.events", "mq_pull('events', 'other')", "mq_messages('events')", "mq_pending('events')"):
        with raises("42501"):
            acme.execute(f"SELECT * FROM {source}")
    with raises("42501"):
        stranger.execute("SELECT next_events()")

    # A tenant with no tag, one with no group, and one that has lost the tag of a message that is due again.
    cluster.execute("""CREATE ROLE untagged LOGIN IN ROLE tenants; CREATE ROLE groupless LOGIN IN ROLE tenants;
                       SELECT mq_subscribe('events', 'untagged', tags => '{}');
                       SELECT mq_release('events', 'other', id) FROM mq_pending('events');
                       SELECT mq_subscribe('events', 'other', tags => '{new}')""")
    for name in ("untagged", "groupless", "other"):
        assert cluster.connect(user=name).rows("SELECT * FROM next_events()") == []
    assert cluster.value("SELECT lag FROM mq_groups WHERE consumer_group = 'untagged'") == 2
