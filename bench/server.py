"""The PostgreSQL server that every contestant gets."""

import contextlib
import os
from typing import Any, Iterator, Optional

from harness import Cluster, Installation, stage

from .machine import GB, MB, memory_bytes

SETTINGS: dict[str, Any] = {
    "shared_buffers": f"{min(memory_bytes() // 4, 4 * GB) // MB}MB",
    "wal_buffers": "64MB",
    # No checkpoint but the benchmark's own, and WAL segments are recycled, not made anew.
    "checkpoint_timeout": "1h",
    "max_wal_size": "4GB",
    "min_wal_size": "4GB",
    "jit": "off",
    "max_parallel_workers_per_gather": 0,
    # The harness lifts this limit; the benchmark must not fill a disk.
    "mqstore.min_free_disk": None,
}

WITHOUT_LIBRARY: dict[str, Any] = {"shared_preload_libraries": None}


def production_build() -> Installation:
    return stage(cflags="", asserts=False)


@contextlib.contextmanager
def server(settings: Optional[dict[str, Any]] = None, wrapper: tuple[str, ...] = (),
           installation: Optional[Installation] = None) -> Iterator[Cluster]:
    with Cluster({**SETTINGS, **(settings or {})}, installation=installation or production_build(),
                 wrapper=wrapper) as cluster:
        yield cluster.start()
        if crashes := cluster.unexpected_crashes():
            raise RuntimeError(f"the server crashed: {crashes}")


def settle(cluster: Cluster) -> None:
    """Leaves no dirty page to be written during somebody else's turn."""
    os.sync()
    cluster.execute("CHECKPOINT")
