"""The faults of the torture run. To add one, write a function under @fault, in a module that is imported here."""

from . import archives, clients, clocks, crashes, ddl, failovers, handlers, limits, stale, tenant  # noqa: F401
from .catalog import FAULTS
from .pair import Pair

__all__ = ["FAULTS", "Pair"]
