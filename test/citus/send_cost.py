"""What a message costs the node that stores it, with 1 to 4 Citus workers, and what it costs the other nodes.

Rows go through the coordinator, in batches, to the shards of one worker. They go once into a table whose trigger
sends, and once into one without: the difference is the messages'. Clusters of all sizes take turns.
"""

import contextlib
import statistics
from pathlib import Path
from typing import NamedTuple

from harness import Cluster, stage
from nodes import Nodes

WORKERS = (1, 2, 3, 4)
ROUNDS = 5
BATCHES = 40
BATCH = 1000
BODY_BYTES = 200

# Nothing but the load may write WAL.
SETTINGS = {"autovacuum": "off", "checkpoint_timeout": "1h", "full_page_writes": "off", "wal_level": "replica",
            "citus.recover_2pc_interval": -1, "citus.shard_count": 12, "mqstore.commitlog_file_size": None,
            "mqstore.index_slots": None, "mqstore.index_entries": None}


class Cost(NamedTuple):
    wal_bytes: float
    cpu_us: float


def reading(node: Cluster) -> Cost:
    lsn = node.value("SELECT (pg_current_wal_insert_lsn() - '0/0')::float")
    return Cost(lsn, int(Path(f"/proc/{node.worker_pid()}/schedstat").read_text().split()[0]) / 1000)


def load(nodes: Nodes, table: str) -> list[Cost]:
    """For each row: its cost on the first worker, and on all other nodes together."""
    target = nodes.workers[0]
    order = [target, *(node for node in nodes.all if node is not target)]
    with nodes.coordinator.connect() as db:
        db.execute(f"TRUNCATE {table}")
        before = [reading(node) for node in order]
        for batch in range(BATCHES):
            db.execute(f"INSERT INTO {table} SELECT id, repeat('x', {BODY_BYTES}) FROM ids WHERE batch = {batch}")
        rows = db.value(f"SELECT count(*) FROM {table}")
        target.execute("SELECT mq_flush()")
        after = [reading(node) for node in order]
    assert rows == BATCHES * BATCH
    own, *others = [Cost((b.wal_bytes - a.wal_bytes) / rows, (b.cpu_us - a.cpu_us) / rows)
                    for a, b in zip(before, after)]
    return [own, Cost(*map(sum, zip(*others)))]


def prepare(nodes: Nodes) -> Nodes:
    nodes.open_shop().coordinator.psql(f"""
        CREATE TABLE ids AS
        SELECT id, (row_number() OVER () - 1) / {BATCH} AS batch
        FROM (SELECT id, get_shard_id_for_distribution_column('orders', id) AS shardid
              FROM generate_series(1::bigint, {BATCHES * BATCH * 5}) id) candidates
        JOIN pg_dist_shard_placement USING (shardid) WHERE nodeport = {nodes.workers[0].port}""")
    return nodes


def measure(nodes: Nodes) -> list[float]:
    with_sends, without = load(nodes, "orders"), load(nodes, "notes")
    return [a - b for pair in zip(with_sends, without) for a, b in zip(*pair)]


def main() -> None:
    installation = stage(cflags="", asserts=False)
    with contextlib.ExitStack() as stack:
        clusters = [prepare(stack.enter_context(Nodes(count, SETTINGS, installation))) for count in WORKERS]
        rounds = [[measure(nodes) for nodes in clusters] for _ in range(ROUNDS)]
        for nodes in clusters:
            assert nodes.workers[0].value("SELECT messages FROM mq_topics") == ROUNDS * BATCHES * BATCH
        print(clusters[0].coordinator.value("SELECT citus_version()"))
    print("| Workers | WAL on the node | Worker CPU on the node | WAL on all others | Worker CPU on all others |")
    print("|---|---|---|---|---|")
    for count, results in zip(WORKERS, zip(*rounds)):
        wal, cpu, other_wal, other_cpu = map(statistics.median, zip(*results))
        print(f"| {count} | {wal:.0f} B | {cpu:.2f} µs | {other_wal:.1f} B | {other_cpu:.2f} µs |")


if __name__ == "__main__":
    main()
