"""The list of faults."""

from typing import Callable, NamedTuple, Optional

from .pair import Pair

Infliction = Callable[[Pair], Optional[str]]


class Fault(NamedTuple):
    inflict: Infliction
    weight: float
    mounts: bool


FAULTS: dict[str, Fault] = {}


def fault(weight: float, mounts: bool = False) -> Callable[[Infliction], Infliction]:
    """Marks a function as a fault; `mounts` says that it needs the right to mount.

    It is called under load, leaves both servers running, and may return a detail for the report. It asserts what
    is particular to it, and Pair.check() follows.
    """
    def register(inflict: Infliction) -> Infliction:
        FAULTS[inflict.__name__] = Fault(inflict, weight, mounts)
        return inflict
    return register
