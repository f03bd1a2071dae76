"""The programs in examples/, and what docs/clients.md says of each driver."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import pytest
from psycopg.types.json import Jsonb

from harness import CHECKOUT, raises, wait_until

EXAMPLES = CHECKOUT / "examples"
DRIVER_CHECKS = Path(__file__).parent / "drivers"


@pytest.fixture
def shop(make_cluster):
    cluster = make_cluster(tcp=True)
    cluster.psql((EXAMPLES / "sql/setup.sql").read_text())
    return cluster


@pytest.fixture(scope="module")
def node_project(tmp_path_factory):
    project = tmp_path_factory.mktemp("node")
    shutil.copytree(EXAMPLES / "node", project, dirs_exist_ok=True)
    shutil.copy(DRIVER_CHECKS / "parameters.js", project)
    subprocess.run(["npm", "install", "--no-audit", "--no-fund", "--ignore-scripts"], cwd=project, check=True)
    return project


def java(cluster, source):
    url = f"jdbc:postgresql://127.0.0.1:{cluster.port}/postgres?user=postgres"
    return ["java", "-cp", "/usr/share/java/postgresql.jar", source, url]


def start(cluster, *command, **options):
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("PG")}
    return subprocess.Popen(command, env={**inherited, **cluster.client_env()}, **options)


def check_pair(shop, producer, consumer):
    def invoices():
        return shop.rows("SELECT order_id, total::text FROM invoices ORDER BY 1")

    assert start(shop, *producer, "1", "9.90").wait() == 0
    assert start(shop, *producer, "1", "5.00").wait() != 0, "a duplicate order fails after its send"
    assert shop.rows("SELECT key, tag FROM mq.orders") == [("1", "placed")]

    shop.execute("ALTER TABLE invoices ADD CONSTRAINT closed CHECK (false)")
    assert start(shop, *consumer, "0.1").wait() != 0
    shop.execute("ALTER TABLE invoices DROP CONSTRAINT closed")
    assert start(shop, *consumer, "0.1").wait() == 0
    assert invoices() == [(1, "9.90")]

    waiting = start(shop, *consumer, "600")
    try:
        wait_until(lambda: shop.rows("SELECT FROM pg_stat_activity WHERE wait_event_type = 'Extension' "
                                     "AND query LIKE 'SELECT mq_wait%'"), "the consumer to wait")
        assert start(shop, *producer, "5000000000", "0.10").wait() == 0
        wait_until(lambda: invoices() == [(1, "9.90"), (5000000000, "0.10")], "the second invoice")
    finally:
        waiting.terminate()
        waiting.wait()


def check_worker(shop, worker):
    shop.execute("SELECT mq_send('emails', body, key => 1) FROM unnest('{a@b,nowhere,c@d}'::text[]) body")
    process = start(shop, *worker, "0.1", stdout=subprocess.PIPE, text=True)
    assert (process.communicate()[0], process.returncode) == ("mail to a@b\nmail to c@d\n", 0)
    assert shop.rows("SELECT body, state, reason ~ 'not an address' FROM mq_pending('emails')") == [
        ("nowhere", "retrying", True)]


def test_python(shop):
    check_worker(shop, [sys.executable, EXAMPLES / "python/worker.py"])
    check_pair(shop, *([sys.executable, EXAMPLES / "python" / name] for name in ("producer.py", "consumer.py")))


@pytest.mark.extended
def test_node(shop, node_project):
    check_worker(shop, ["node", node_project / "worker.js"])
    check_pair(shop, ["node", node_project / "producer.js"], ["node", node_project / "consumer.js"])


@pytest.mark.extended
def test_jdbc(shop):
    check_worker(shop, java(shop, EXAMPLES / "java/Worker.java"))
    check_pair(shop, java(shop, EXAMPLES / "java/Producer.java"), java(shop, EXAMPLES / "java/Consumer.java"))


def test_trigger_publishes_row_changes(db):
    db.execute((EXAMPLES / "sql/publish_changes.sql").read_text())
    db.execute("""
        CREATE TABLE orders (id int, state text);
        SELECT mq_create_topic('order_changes');
        CREATE TRIGGER publish AFTER INSERT OR UPDATE OR DELETE ON orders
            FOR EACH ROW EXECUTE FUNCTION publish_change('order_changes', 'id')""")
    db.execute("INSERT INTO orders VALUES (42, 'new'), (43, 'new'); UPDATE orders SET state = 'paid'")
    with db.transaction(force_rollback=True):
        db.execute("UPDATE orders SET state = 'undone'")
    db.execute("SET search_path = ''; DELETE FROM public.orders")
    new, paid = {"id": 42, "state": "new"}, {"id": 42, "state": "paid"}
    assert db.rows("SELECT tag, body::jsonb FROM mq.order_changes WHERE key = '42' ORDER BY queue_offset") == [
        ("insert", {"old": None, "new": new}), ("update", {"old": new, "new": paid}),
        ("delete", {"old": paid, "new": None})]
    assert db.column("SELECT DISTINCT headers FROM mq.order_changes") == [{"schema": "public", "table": "orders"}]


@pytest.mark.extended
def test_node_parameters(shop, node_project):
    assert start(shop, "node", node_project / "parameters.js").wait() == 0


@pytest.mark.extended
def test_jdbc_parameters(shop):
    assert start(shop, *java(shop, DRIVER_CHECKS / "Parameters.java")).wait() == 0


def test_psycopg_parameters(db):
    db.execute("SELECT mq_create_topic('t', %s), mq_subscribe('t', 'g', tags => %s)", [1, ["a", "b"]])
    for body in ("text", b"\x00\xff", Jsonb(["a", "b"]), ["a", "b"]):
        db.execute("SELECT mq_send('t', %s, tag => 'a', extra_keys => %s)", [body, ["x"]])
    with raises("42883"):
        db.execute("SELECT mq_send('t', %s)", [[1, 2]])
    pulled = db.rows("SELECT * FROM mq_pull('t', 'g', %s, lease => %s)", [10, timedelta(minutes=1)])
    assert [(m.body, m.body_bytes) for m in pulled] == [
        ("text", None), (None, b"\x00\xff"), ('["a", "b"]', None), ("{a,b}", None)]
    assert db.value("SELECT mq_ack('t', 'g', %s, %s)", [pulled[0].id, pulled[0].attempt])
    for key in (42, 2 ** 40, "k", pulled[0].id):
        db.execute("SELECT mq_send('t', 'keyed', key => %s)", [key])
        assert db.column("SELECT key FROM mq_find_key('t', %s) WHERE body = 'keyed'", [key]) == [str(key)]


def test_send_in_an_unreferenced_cte_vanishes(db):
    db.execute("SELECT mq_create_topic('t')")
    db.execute("WITH event AS (SELECT mq_send('t', 'lost')) SELECT 1")
    db.execute("WITH event AS (INSERT INTO mq.t (body) VALUES ('sent')) SELECT 1")
    assert db.column("SELECT body FROM mq.t") == ["sent"]


@pytest.mark.parametrize("statement, sent", [
    ("UPDATE orders SET total = total + 1, event = mq_send('t', total::text)", ["1", "2"]),
    ("SELECT mq_send('t', total::text) FROM orders FOR UPDATE", ["1", "2"]),
    ("UPDATE orders SET total = total + 1 RETURNING mq_send('t', total::text)", ["3"])])
def test_under_contention_only_a_send_in_returning_runs_once(db, connect, statement, sent):
    db.execute("SELECT mq_create_topic('t', 1); CREATE TABLE orders AS SELECT 1 AS total, NULL::uuid AS event")
    rival, sender = connect(autocommit=False), connect()
    rival.execute("UPDATE orders SET total = 2")
    with ThreadPoolExecutor() as pool:
        sending = pool.submit(sender.execute, statement)
        wait_until(lambda: db.value("SELECT pg_blocking_pids(%s)", [sender.info.backend_pid]))
        rival.commit()
        sending.result()
    assert db.column("SELECT body FROM mq.t") == sent


def test_bare_number_as_an_interval_is_seconds(db):
    db.execute("SELECT mq_create_topic('t'), mq_send('t', 'b', delay => '5000')")
    assert db.value("SELECT round(extract(epoch FROM due_at - sent_at)) FROM mq_pending('t')") == 5000
    with raises("42883"):
        db.execute("SELECT mq_send('t', 'b', delay => 5000)")


def test_unnamed_third_argument_is_the_key(db):
    db.execute("""SELECT mq_create_topic('t'), mq_send('t', 'b', '{"trace": 1}'), mq_send('t', 'b', 30)""")
    assert db.rows("SELECT key, headers FROM mq.t") == [('{"trace": 1}', None), ("30", None)]


def test_queue_count_caps_parallelism_without_leases(db, connect):
    db.execute("SELECT mq_create_topic('t', 2), mq_subscribe('t', 'g')")
    db.execute("SELECT mq_send('t', 'b', queue => n % 2) FROM generate_series(1, 10) n")
    members = [connect(autocommit=False) for _ in range(3)]
    assert [member.value("SELECT count(*) FROM mq_pull('t', 'g', 1)") for member in members] == [1, 1, 0]
    for member in members:
        member.rollback()
        member.autocommit = True
    assert [member.value("SELECT count(*) FROM mq_pull('t', 'g', 1, '1 h')") for member in members] == [1, 1, 1]


def test_topic_is_not_an_archive(make_cluster):
    db = make_cluster({"mqstore.retention": "1s", "mqstore.max_retention": "1s"}).connect()
    db.execute("SELECT mq_create_topic('t'), mq_subscribe('t', 'never_reads'), mq_send('t', 'old', key => 'old')")
    db.execute("SELECT mq_send('t', repeat('x', 100000)) FROM generate_series(1, 30)")
    wait_until(lambda: db.execute("SELECT mq_expire()") and not db.rows("SELECT * FROM mq_find_key('t', 'old')"))
    assert db.value("SELECT expired_unread FROM mq_groups") > 0
