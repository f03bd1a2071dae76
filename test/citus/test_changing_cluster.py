"""Messages equal rows, and each is consumed once, through crashes, a new node and shard moves."""

import collections
import itertools
import random
import threading
import time

import psycopg
import pytest

from harness import raises, wait_until

pytestmark = pytest.mark.citus

# A receipt has no unique key, so that a second delivery shows. Its shard is seldom on the consumer's node.
LEDGER = """
CREATE TABLE receipts (order_id bigint, n bigint);
SELECT create_distributed_table('receipts', 'n');
CREATE TABLE handled (id bigint);
SELECT create_distributed_table('handled', 'id', colocate_with => 'orders');
CREATE FUNCTION handle(m mq_message) RETURNS void LANGUAGE plpgsql AS $$
    BEGIN INSERT INTO public.handled VALUES (m.key::bigint); END $$;
CREATE FUNCTION place(key bigint) RETURNS void LANGUAGE plpgsql AS $$
    BEGIN INSERT INTO notes VALUES (key, 'note'); PERFORM mq_send('events', 'note', key => key); END $$;
SELECT create_distributed_function('place(bigint)', 'key', 'orders');
SELECT mq_subscribe('events', 'handlers', retry_delays => '{200ms}', max_attempts => 100000);
SELECT mq_alter_group('events', 'handlers', 'handler', 'public.handle');
"""


class Ledger:
    """Producers on the coordinator; on every node, a client that consumes, and a handler."""

    def __init__(self, nodes):
        self.nodes = nodes
        self.ids = itertools.count(1)
        self.confirmed = set()
        self.errors = collections.Counter()
        self.stopping = threading.Event()
        self.threads = []
        nodes.coordinator.psql(LEDGER)
        nodes.sync()

    def __enter__(self):
        for _ in range(2):
            self.start(self.nodes.coordinator, self.produce)
        for node in self.nodes.all:
            self.start(node, self.consume)
        return self

    def __exit__(self, *_):
        self.stopping.set()
        for thread in self.threads:
            thread.join()

    def start(self, node, step):
        self.threads.append(threading.Thread(target=self.repeat, args=(node, step, len(self.threads)), daemon=True))
        self.threads[-1].start()

    def repeat(self, node, step, seed):
        rng = random.Random(seed)
        while not self.stopping.wait(0.1):
            try:
                with node.connect() as db:
                    while not self.stopping.wait(0.02):
                        step(db, rng)
            except psycopg.Error as error:
                self.errors[error.sqlstate] += 1

    def produce(self, db, rng):
        keys = [next(self.ids) for _ in range(rng.choice([1, 1, 2, 6]))]
        if len(keys) == 1 and rng.random() < 0.5:
            db.execute(f"SELECT place({keys[0]})")
            self.confirmed.update(keys)
            return
        db.execute("BEGIN")
        if len(keys) == 2:
            for key in keys:
                db.execute("INSERT INTO notes VALUES (%s, 'note')", [key])
                db.execute("SELECT mq_send('events', 'note', key => %s)", [key])
        else:
            db.execute("INSERT INTO orders SELECT unnest(%s::bigint[]), 'book'", [keys])
        if rng.random() < 0.2:
            db.execute("ROLLBACK")
        else:
            db.execute("COMMIT")
            self.confirmed.update(keys)

    def consume(self, db, rng):
        with db.transaction():
            keys = db.column("SELECT key::bigint FROM mq_pull('events', 'readers', %s)", [rng.choice([1, 20])])
            for key in keys:
                db.execute("INSERT INTO receipts VALUES (%s, %s)", [key, rng.randrange(1000)])
        return keys

    def wait_for_progress(self, rows=40):
        target = len(self.confirmed) + rows
        wait_until(lambda: len(self.confirmed) >= target, f"the ledger to advance, after errors {self.errors}")

    def check(self):
        nodes, db = self.nodes, self.nodes.coordinator.connect()
        wait_until(lambda: not any(node.column("SELECT 1 FROM pg_prepared_xacts") for node in nodes.all), "recovery")
        rows = sorted(db.column("SELECT id FROM orders") + db.column("SELECT id FROM notes"))
        assert self.confirmed <= set(rows)
        wait_until(lambda: len(nodes.keys()) >= len(rows), "the last prepared sends")
        assert nodes.keys() == rows
        for node in nodes.all:
            with node.connect() as consumer:
                while self.consume(consumer, random.Random(0)):
                    pass
        wait_until(lambda: db.value("SELECT sum(lag + leased + retrying) FROM mq_cluster_groups") == 0, "the handlers")
        wait_until(lambda: not any(node.column("SELECT 1 FROM pg_prepared_xacts") for node in nodes.all), "recovery")
        assert db.column("SELECT order_id FROM receipts ORDER BY 1") == rows
        assert db.column("SELECT id FROM handled ORDER BY 1") == rows
        assert [node.rows("SELECT * FROM mq_verify()") for node in nodes.all] == [[]] * len(nodes.all)


def test_the_ledger_through_crashes_of_every_node(make_nodes):
    nodes = make_nodes().open_shop()
    with Ledger(nodes) as ledger:
        for victim in nodes.all * 2:
            ledger.wait_for_progress()
            victim.kill()
            time.sleep(0.2)
            victim.start()
        ledger.wait_for_progress()
    assert ledger.errors
    ledger.check()


def test_the_ledger_through_a_new_node_and_shard_moves(make_nodes):
    nodes = make_nodes().open_shop()
    first, second = nodes.workers
    (one,), (other,) = map(nodes.ids_on, nodes.workers)
    with Ledger(nodes) as ledger:
        ledger.wait_for_progress()
        new = nodes.add_worker()
        nodes.sync()
        ledger.start(new, ledger.consume)
        for key, source in [(one, first), (other, second)]:
            nodes.move_shard_of(key, source, new, "block_writes")
            ledger.wait_for_progress()
    assert nodes.keys(new)
    ledger.check()


def test_a_shard_that_moves_leaves_its_messages_behind(make_nodes):
    nodes = make_nodes(workers=1).open_shop()
    db, (old,) = nodes.coordinator.connect(), nodes.workers
    db.execute("CREATE FUNCTION once(key bigint) RETURNS bool LANGUAGE plpgsql AS "
               "$$ BEGIN RETURN mq_send_once('events', 'welcome/' || key, 'once') IS NOT NULL; END $$")
    db.execute("SELECT create_distributed_function('once(bigint)', 'key', 'orders')")
    db.execute("INSERT INTO orders VALUES (7, 'before')")
    assert [db.value("SELECT once(7)") for _ in range(2)] == [True, False]

    new = nodes.add_worker()
    nodes.move_shard_of(7, old, new)
    update = "UPDATE orders SET item = 'after' WHERE id = 7"
    with raises("42704", 'topic "events" does not exist'):
        db.execute(update)
    assert {row.node for row in nodes.sync()} == {f"127.0.0.1:{new.port}"}
    db.execute(update)

    assert [db.value("SELECT once(7)") for _ in range(2)] == [True, False]
    bodies = "SELECT body FROM mq.events ORDER BY log_offset"
    assert (old.column(bodies), new.column(bodies)) == (["before", "once"], ["after", "once"])
    assert db.column("SELECT body FROM mq_cluster_find_key('events', 7)") == ["after", "before"]


def test_a_trigger_sends_once_for_each_copy_of_a_row(make_nodes):
    """Which is why the manual says to distribute a table first, and to keep such triggers off reference tables."""
    nodes = make_nodes().open_shop()
    nodes.coordinator.psql("""
        CREATE TABLE prices (id bigint, item text);
        SELECT create_reference_table('prices');
        CREATE TRIGGER announce AFTER INSERT ON prices FOR EACH ROW EXECUTE FUNCTION announce();
        INSERT INTO prices VALUES (1, 'book');
        CREATE TABLE returns (id bigint, item text);
        CREATE TRIGGER announce AFTER INSERT ON returns FOR EACH ROW EXECUTE FUNCTION announce();
        INSERT INTO returns VALUES (2, 'book');
        SELECT create_distributed_table('returns', 'id');""")
    assert nodes.keys() == [1, 1, 1, 2, 2]
