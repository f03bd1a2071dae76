"""Turns a hang into a failure, with a record of what everybody was waiting for."""

import contextlib
import sys
import threading
import traceback
from typing import Iterator

import psycopg

from .pair import Pair
from .server import Server

ACTIVITY = """SELECT pid, backend_type, state, wait_event_type, wait_event, pg_blocking_pids(pid), left(query, 200)
              FROM pg_stat_activity"""


def activity(server: Server) -> list[str]:
    try:
        with server.connect(connect_timeout=5, options="-c statement_timeout=5s") as db:
            return [str(row) for row in db.execute(ACTIVITY)]
    except psycopg.Error as error:
        return [str(error)]


def describe_waits(pair: Pair) -> str:
    stacks = ["".join(traceback.format_stack(frame)) for frame in sys._current_frames().values()]
    return "\n".join(["The primary:", *activity(pair.primary), "The standby:", *activity(pair.standby),
                      "The clients:", *stacks])


@contextlib.contextmanager
def deadline(pair: Pair, seconds: float) -> Iterator[None]:
    """Past it, the servers are killed, which ends every statement that the block may be waiting for."""
    waits: list[str] = []

    def give_up() -> None:
        waits.append(describe_waits(pair))
        pair.primary.kill()
        pair.standby.kill()

    timer = threading.Timer(seconds, give_up)
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()
        if waits:
            raise TimeoutError(f"not done after {seconds} s\n{waits[0]}")
