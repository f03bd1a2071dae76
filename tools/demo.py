"""`make demo`: a tour of mqstore on a throwaway cluster."""

import textwrap

from harness import Cluster, stage, wait_until


def heading(text: str) -> None:
    print(f"\n== {text}\n", flush=True)


def show(cluster: Cluster, title: str, script: str) -> None:
    heading(title)
    print(cluster.psql(textwrap.dedent(script), "--echo-queries", "--quiet", "--pset=footer=off").rstrip(), flush=True)


def show_files(cluster: Cluster) -> None:
    heading("The store is a directory of files, outside the heap")
    cluster.execute("SELECT mq_flush()")
    for path in sorted(path for path in cluster.store.rglob("*") if path.is_file()):
        print(f"{path.stat().st_size:>12,}  {path.relative_to(cluster.data)}")


def tour(cluster: Cluster) -> None:
    show(cluster, "A table, a topic and a consumer group", """
        CREATE EXTENSION mqstore;
        CREATE TABLE orders (id int PRIMARY KEY, status text);
        CREATE TABLE invoices (event jsonb);
        SELECT mq_create_topic('orders', queues => 2);
        SELECT mq_subscribe('orders', 'billing');""")
    show(cluster, "An order and its event commit together", """
        BEGIN;
        INSERT INTO orders VALUES (42, 'paid');
        SELECT mq_send('orders', '{"id": 42}', key => 42, tag => 'paid');
        COMMIT;""")
    show(cluster, "A rollback sends nothing", """
        BEGIN;
        INSERT INTO orders VALUES (43, 'paid');
        SELECT mq_send('orders', '{"id": 43}', key => 43, tag => 'paid');
        ROLLBACK;
        SELECT queue, queue_offset, key, tag, body FROM mq_messages('orders');""")
    show(cluster, "Billing consumes in a transaction of its own, so exactly once", """
        BEGIN;
        INSERT INTO invoices SELECT body::jsonb FROM mq_pull('orders', 'billing') RETURNING *;
        COMMIT;
        SELECT count(*) AS left_for_billing FROM mq_pull('orders', 'billing');""")
    show(cluster, "A batch is one statement; messages can be found by key, and queried like a table", """
        SELECT count(mq_send('audit', 'entry ' || n, key => n, tag => (ARRAY['read', 'write'])[1 + n % 2]))
        FROM mq_create_topic('audit', queues => 2), generate_series(1, 100000) n;
        SELECT queue, queue_offset, key, tag, body FROM mq_find_key('audit', 77777);
        SELECT tag, count(*) FROM mq.audit GROUP BY 1 ORDER BY 1;""")
    show(cluster, "Shipping needs no client: the server calls its handler for each event", """
        CREATE TABLE parcels (order_id int, event text);
        CREATE FUNCTION ship(m mq_message) RETURNS void LANGUAGE sql AS $$
            INSERT INTO parcels VALUES (m.key::int, m.tag) $$;
        SELECT mq_subscribe('orders', 'shipping');
        SELECT mq_alter_group('orders', 'shipping', 'handler', 'ship');""")
    wait_until(lambda: cluster.value("SELECT handled = 1 AND state = 'idle' FROM mq_handlers"), "the handler")
    show(cluster, "A moment later", """
        SELECT * FROM parcels;
        SELECT consumer_group, handler, state, handled, failed FROM mq_handlers;""")
    show_files(cluster)
    show(cluster, "One more event, then kill -9 of every server process", """
        SELECT mq_send('orders', '{"id": 42}', key => 42, tag => 'shipped');""")
    cluster.restart("kill")
    wait_until(lambda: cluster.value("SELECT count(*) = 2 FROM parcels"), "the handler")
    show(cluster, "After recovery the messages are there, and billing and shipping go on where they were", """
        SELECT queue, queue_offset, key, tag, body FROM mq_messages('orders');
        SELECT key, tag, body FROM mq_pull('orders', 'billing');
        SELECT * FROM parcels;
        SELECT count(*) FROM mq.audit;""")


def main() -> None:
    with Cluster(installation=stage(asserts=False)) as cluster:
        tour(cluster.start())
    print("\nThe cluster has been removed. `make psql` gives you a prompt on a new one.")


if __name__ == "__main__":
    main()
