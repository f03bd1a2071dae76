"""An older copy of the store is put in the place of the right one."""

import shutil
from pathlib import Path

from harness import raises, run_as_server

from .catalog import fault
from .failovers import restore_backup
from .pair import Pair
from .server import Server

CLOSED = "55000"


def copy_store(pair: Pair) -> Path:
    """Of a running server, so files may go meanwhile."""
    copy = pair.primary.dir / "stale"
    run_as_server(["cp", "-a", pair.primary.store, copy], check=False)
    pair.load.wait_for_progress(2)
    pair.load.tolerate += (CLOSED,)
    return copy


def replace_store(server: Server, copy: Path) -> None:
    shutil.rmtree(server.store, ignore_errors=True)
    run_as_server(["mv", copy, server.store])


def assert_refused(server: Server) -> None:
    with raises(CLOSED, "is older than its cluster"):
        server.execute("SELECT FROM mq.ledger")
    assert server.value("SELECT count(*) FROM ledger") > 0


@fault(2)
def stale_store(pair: Pair) -> str:
    """The load goes on knocking, and once the right store is back nothing is missing."""
    server, own = pair.primary, pair.primary.data / "own store"
    copy = copy_store(pair)
    server.execute("CHECKPOINT")
    pair.load.wait_for_progress(2)
    first, second = pair.random.choices(["fast", "kill"], k=2)
    server.kill() if first == "kill" else server.stop()
    server.store.rename(own)
    replace_store(server, copy)
    server.start()
    assert_refused(server)
    server.kill() if second == "kill" else server.stop()
    replace_store(server, own)
    server.start()
    return f"{first}, then {second}"


@fault(1)
def stale_store_in_backup(pair: Pair) -> None:
    copy = copy_store(pair)
    pair.standby.stop("immediate")
    shutil.rmtree(pair.standby.data)
    pair.primary.base_backup(pair.standby.data)
    replace_store(pair.standby, copy)
    pair.standby.follow(pair.primary)
    pair.standby.start()
    assert_refused(pair.standby)
    restore_backup(pair)
