"""`make console`: the console on a throwaway cluster, with the traffic of a small shop."""

import math
import random
import signal
import sys
import threading
import time

import psycopg
from harness import Cluster, stage

from mqstore_console.command import main as run_console

SHOP = """
CREATE EXTENSION mqstore;
SELECT mq_create_topic('orders', 4), mq_create_topic('emails', 2), mq_create_topic('page_views', 8),
       mq_create_topic('prices', 2);
SELECT mq_alter_topic('orders', 'retention', '1 hour'), mq_alter_topic('page_views', 'max_bytes', '64MB'),
       mq_alter_topic('prices', 'compact_after', '1 min');
SELECT mq_subscribe('orders', 'billing', max_attempts => 3, retry_delays => '{10 s, 1 min}'),
       mq_subscribe('orders', 'shipping', tags => '{paid}'), mq_subscribe('orders', 'revenue'),
       mq_subscribe('emails', 'mailer', retry_delays => '{1 min, 10 min, 1 h}'),
       mq_subscribe('page_views', 'analytics'), mq_subscribe('prices', 'caches', broadcast => true);

CREATE TABLE revenue AS SELECT 0.0 AS total;
CREATE FUNCTION add_revenue(messages mq_message[]) RETURNS void LANGUAGE sql AS $$
    UPDATE revenue SET total = total + (SELECT sum((body::jsonb ->> 'total')::numeric) FROM unnest(messages)) $$;
SELECT mq_alter_group('orders', 'revenue', 'handler', 'add_revenue');

CREATE SEQUENCE order_numbers START 10001;
CREATE FUNCTION place_orders(orders int) RETURNS bigint LANGUAGE sql AS $$
    SELECT count(mq_send('orders', jsonb_build_object(
               'id', n, 'customer', jsonb_build_object('id', n % 977, 'country', ('{DE,FR,JP,US}'::text[])[1 + n % 4]),
               'items', jsonb_build_array(jsonb_build_object('sku', 'A-' || n % 89, 'quantity', 1 + n % 3)),
               'total', round(5 + random()::numeric * 200, 2), 'gift', n % 7 = 0),
           key => n, tag => ('{placed,paid,paid}'::text[])[1 + n % 3], headers => '{"source": "web"}'))
    FROM (SELECT nextval('order_numbers') AS n FROM generate_series(1, orders)) numbers $$;

SELECT place_orders(2000);
"""

# So that there are dead letters and retries from the start.
FAILURES = """
SELECT count(mq_nack('orders', 'billing', id, '10 min', dead => key::int % 4 = 0,
                     reason => CASE WHEN key::int % 3 = 0 THEN 'no tax rate for the country JP'
                                    ELSE 'the payment provider answered 402: card declined' END))
FROM mq_pull('orders', 'billing', 2000, consumer => 'billing-1') WHERE key::int % 55 = 0
"""

STEPS = [
    "SELECT place_orders(%(load)s)",
    """SELECT count(mq_send('page_views', jsonb_build_object('path', '/products/' || n), key => (random() * 999)::int))
       FROM generate_series(1, 6 * %(load)s) n""",
    """SELECT mq_send('emails', jsonb_build_object('to', 'customer' || n || '@example.com', 'template', 'receipt'),
                      key => n, tag => 'receipt', delay => CASE WHEN n %% 10 = 0 THEN interval '5 min' END)
       FROM (SELECT (random() * 976)::int AS n) customer""",
    "SELECT mq_send('prices', round(random()::numeric * 99, 2)::text, key => 'A-' || (random() * 88)::int)",
    """SELECT mq_nack('orders', 'billing', id, reason => 'the payment provider answered 402: card declined')
       FROM mq_pull('orders', 'billing', 200, consumer => 'billing-1') WHERE key::int %% 499 = 0""",
    "SELECT count(*) FROM mq_pull('orders', 'shipping', 18)",
    "SELECT count(*) FROM mq_pull('page_views', 'analytics', 150)",
    "SELECT count(*) FROM unnest('{web-1,web-2}'::text[]) name, mq_pull('prices', 'caches', consumer => name)",
    """SELECT CASE WHEN random() < 0.1
                   THEN mq_nack('emails', 'mailer', id, reason => 'SMTP 451: try again later')
                   ELSE mq_ack('emails', 'mailer', id) END
       FROM mq_pending('emails', 'mailer') WHERE state = 'leased'""",
    "SELECT count(*) FROM mq_pull('emails', 'mailer', 3, lease => '1 min', consumer => 'mailer-1')",
]


def open_shop(cluster: Cluster) -> None:
    cluster.execute("CREATE DATABASE shop")
    cluster.execute(SHOP, dbname="shop")
    cluster.execute(FAILURES, dbname="shop")


def trade(cluster: Cluster, stop: threading.Event) -> None:
    """The load swells and ebbs around what the consumers manage, so their lag comes and goes."""
    with cluster.connect("shop") as connection:
        while not stop.wait(0.25):
            load = round(20 + 12 * math.sin(time.monotonic() / 5) + random.uniform(-4, 4))
            for step in STEPS:
                try:
                    connection.execute(step, {"load": load})
                except psycopg.Error as error:
                    print(f"The sample traffic has ended: {error}", file=sys.stderr)
                    return


def main() -> int:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with Cluster({"mqstore.commitlog_file_size": "16MB"}, installation=stage(asserts=False)) as cluster:
        open_shop(cluster.start())
        print("A throwaway cluster with sample traffic; it is removed when the console ends.\n"
              f"A prompt: psql -h {cluster.host} -p {cluster.port} -U postgres shop\n", flush=True)
        stop = threading.Event()
        traffic = threading.Thread(target=trade, args=(cluster, stop))
        traffic.start()
        try:
            return run_console([cluster.conninfo("shop"), *sys.argv[1:]])
        finally:
            stop.set()
            traffic.join()


if __name__ == "__main__":
    sys.exit(main())
