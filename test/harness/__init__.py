"""Private PostgreSQL clusters with mqstore, for the tests, the demo and the benchmark."""

from .checks import raises, wait_until
from .clock import Clock
from .cluster import QUICK, TINY, Cluster
from .connection import Connection
from .installation import CHECKOUT, Installation, give_to_server, run_as_server, scratch_dir, server_config, stage
from .ledger import Ledger
from .release import NoHistory, released, released_source

__all__ = [
    "CHECKOUT", "QUICK", "TINY", "Clock", "Cluster", "Connection", "Installation", "Ledger", "NoHistory",
    "give_to_server", "raises", "released", "released_source", "run_as_server", "scratch_dir", "server_config",
    "stage", "wait_until",
]
