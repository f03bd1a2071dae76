"""A throwaway Citus cluster, whose nodes reach each other on loopback."""

from pathlib import Path
from typing import Any, Optional

from harness import QUICK, Cluster, Installation, stage

SETTINGS: dict[str, Any] = {
    **QUICK,
    "shared_preload_libraries": "citus, mqstore",
    "wal_level": "logical",
    "statement_timeout": "2min",
    "max_prepared_transactions": 100,
    "max_worker_processes": 16,
    "mqstore.commitlog_file_size": "16MB",
    "mqstore.index_slots": 50_000,
    "mqstore.index_entries": 200_000,
    "citus.enable_statistics_collection": "off",
    "citus.local_hostname": "127.0.0.1",
    "citus.node_conninfo": "sslmode=disable",
    "citus.shard_count": 8,
    "citus.enable_unsafe_triggers": "on",
    "citus.recover_2pc_interval": "500ms",
    "citus.remote_task_check_interval": "1ms",
}

# An order is announced by its trigger. A note is not.
SHOP = """
CREATE TABLE orders (id bigint PRIMARY KEY, item text);
CREATE TABLE notes (id bigint PRIMARY KEY, item text);
SELECT create_distributed_table('orders', 'id'), create_distributed_table('notes', 'id');
CREATE FUNCTION announce() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    PERFORM mq_send('events', NEW.item, key => NEW.id);
    RETURN NULL;
END $$;
CREATE TRIGGER announce AFTER INSERT OR UPDATE ON orders FOR EACH ROW EXECUTE FUNCTION announce();
SELECT mq_create_topic('events', 4), mq_subscribe('events', 'readers');
"""


def has_citus(installation: Installation) -> bool:
    return (Path(installation.config("--sharedir")) / "extension/citus.control").exists()


def name_of(node: Cluster) -> str:
    return f"127.0.0.1:{node.port}"


class Nodes:
    """`with Nodes(workers=2) as nodes:` gives a running cluster with mqstore_citus, and removes it afterwards."""

    def __init__(self, workers: int = 2, settings: Optional[dict[str, Any]] = None,
                 installation: Optional[Installation] = None, register_coordinator: bool = True):
        self.settings = {**SETTINGS, **(settings or {})}
        self.installation = installation or stage()
        self.workers: list[Cluster] = []
        self.coordinator = self._start()
        if register_coordinator:
            self.coordinator.execute("SELECT citus_set_coordinator_host('127.0.0.1', %s)", [self.coordinator.port])
        self.coordinator.execute("CREATE EXTENSION mqstore_citus CASCADE")
        for _ in range(workers):
            self.add_worker()

    def __enter__(self) -> "Nodes":
        return self

    def __exit__(self, *_: Any) -> None:
        crashes = [line for node in self.all for line in node.unexpected_crashes()]
        for node in self.all:
            node.destroy()
        assert not crashes

    @property
    def all(self) -> list[Cluster]:
        return [self.coordinator, *self.workers]

    def _start(self) -> Cluster:
        node = Cluster(self.settings, installation=self.installation, tcp=True).start()
        node.execute("CREATE EXTENSION citus")
        return node

    def add_worker(self) -> Cluster:
        self.workers.append(self._start())
        self.coordinator.execute("SELECT citus_add_node('127.0.0.1', %s)", [self.workers[-1].port])
        return self.workers[-1]

    def open_shop(self) -> "Nodes":
        self.coordinator.psql(SHOP)
        self.sync()
        return self

    def sync(self, prune: bool = False) -> list[Any]:
        return self.coordinator.rows("SELECT * FROM mq_cluster_sync(%s)", [prune])

    def ids_on(self, node: Cluster, count: int = 1) -> list[int]:
        """The lowest ids whose rows are on that worker."""
        return self.coordinator.column("""
            SELECT n FROM generate_series(1, 1000) n
            JOIN pg_dist_shard_placement ON shardid = get_shard_id_for_distribution_column('orders', n::bigint)
            WHERE nodeport = %s ORDER BY n LIMIT %s""", [node.port, count])

    def keys(self, *nodes: Cluster) -> list[int]:
        """The keys of the events on those nodes, or on all."""
        return sorted(key for node in nodes or self.all for key in node.column("SELECT key::int FROM mq.events"))

    def move_shard_of(self, key: int, source: Cluster, target: Cluster, mode: str = "force_logical") -> None:
        self.coordinator.execute("""
            SELECT citus_move_shard_placement(get_shard_id_for_distribution_column('orders', %s::bigint),
                                              '127.0.0.1', %s, '127.0.0.1', %s, %s)""",
                                 [key, source.port, target.port, mode])
