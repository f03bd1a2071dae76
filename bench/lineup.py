"""mqstore and its rivals, ready to run."""

import contextlib
from typing import Any, Iterator, Optional

from .contestants import JsonbTable, MqStore, PgQ, Table, Wal
from .redis import redis_program, redis_server
from .rounds import progress
from .server import server

OTHER_QUEUES = ("table", "PgQ", "WAL", "Redis")
RIVALS = (*OTHER_QUEUES, "jsonb table")
IN_POSTGRES = {"table": Table, "jsonb table": JsonbTable, "PgQ": PgQ, "WAL": Wal}


@contextlib.contextmanager
def lineup(rivals: list[str], durable: bool = True,
           settings: Optional[dict[str, Any]] = None) -> Iterator[dict[str, Any]]:
    """Contestants by name, mqstore first. Those in PostgreSQL share one server."""
    settings = {"synchronous_commit": "on" if durable else "off", **(settings or {})}
    with contextlib.ExitStack() as stack:
        cluster = stack.enter_context(server(settings))
        installed = {"PgQ": cluster.column("SELECT 1 FROM pg_available_extensions WHERE name = 'pgq'"),
                     "Redis": redis_program()}
        contestants: dict[str, Any] = {"mqstore": MqStore(cluster)}
        for name in rivals:
            if not installed.get(name, True):
                progress(f"  {name} is not installed and is left out")
            elif name == "Redis":
                contestants[name] = stack.enter_context(redis_server(durable))
            else:
                contestants[name] = IN_POSTGRES[name](cluster)
        yield contestants


@contextlib.contextmanager
def stores(*names: str, wrapper: tuple[str, ...] = ()) -> Iterator[dict[str, MqStore]]:
    """A server with mqstore for each name, to compare it with itself."""
    with contextlib.ExitStack() as stack:
        yield {name: MqStore(stack.enter_context(server({"shared_buffers": "128MB"}, wrapper))) for name in names}
