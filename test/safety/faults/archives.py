"""Crashes and errors while messages are archived, compacted and erased."""

import history
from mishaps import ARCHIVE_POINTS, fire

from .catalog import fault
from .pair import Pair


def fire_one(pair: Pair, action: str) -> str:
    point = pair.random.choice(ARCHIVE_POINTS)
    pair.begin_archiving()
    with pair.load.brisk():
        fire(pair.primary, point, action, history.ROUND)
    return point


@fault(10)
def crash_in_archive(pair: Pair) -> str:
    return fire_one(pair, "crash")


@fault(3)
def error_in_archive(pair: Pair) -> str:
    return fire_one(pair, "error")
