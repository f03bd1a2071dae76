"""Processes that die, power that fails, and files that are lost."""

import shutil

from harness import raises, run_as_server, wait_until
from mishaps import (EXPIRY_POINTS, PROVOCATION, REDO_POINTS, SURVIVABLE_POINTS, crash_in_recovery, fire, kill_process,
                     send_many, terminate_worker, wait_for_new_worker)

from . import removals
from .catalog import fault
from .pair import Pair
from .server import Server


def cut_power(pair: Pair, server: Server) -> None:
    pair.disks[server.data].cut_power(server)
    # A point that has fired may be back, since its file's removal was never synced.
    shutil.rmtree(server.data / "mq_faults", ignore_errors=True)
    if server is pair.standby:
        server.follow(pair.primary)


def fire_one(pair: Pair, points: list[str], action: str) -> str:
    point = pair.random.choice(points)
    if point in EXPIRY_POINTS:
        # Its file is sure to expire with a pending message in it.
        pair.primary.execute("SELECT jobs_send(86400)")
        send_many(pair.primary, "filler", 110)
        pair.shorten_retention()
    with pair.load.brisk():
        fire(pair.primary, point, action)
    return point


@fault(24)
def crash_at_point(pair: Pair) -> str:
    return fire_one(pair, list(PROVOCATION), "crash")


@fault(5)
def error_at_point(pair: Pair) -> str:
    return fire_one(pair, SURVIVABLE_POINTS, "error")


@fault(6)
def crash_in_removal(pair: Pair) -> str:
    point = pair.random.choice(removals.POINTS)
    with pair.load.brisk():
        fire(pair.primary, point, "crash", removals.ROUND)
    return point


@fault(16, mounts=True)
def power_loss(pair: Pair) -> None:
    cut_power(pair, pair.primary)
    pair.primary.start()


@fault(6, mounts=True)
def standby_power_loss(pair: Pair) -> None:
    cut_power(pair, pair.standby)
    pair.standby.start()


@fault(3, mounts=True)
def both_lose_power(pair: Pair) -> None:
    cut_power(pair, pair.primary)
    standby_power_loss(pair)
    pair.primary.start()


@fault(6)
def kill_server(pair: Pair) -> None:
    pair.primary.restart("kill")


@fault(6)
def kill_standby(pair: Pair) -> str:
    mode = pair.random.choice(["kill", "fast"])
    pair.standby.restart(mode)
    return mode


@fault(4)
def kill_one_process(pair: Pair) -> str:
    kind = pair.random.choice(["mqstore worker", "checkpointer", "walwriter"])
    query = "SELECT pid FROM pg_stat_activity WHERE backend_type = %s"
    kill_process(pair.primary, wait_until(lambda: pair.primary.column(query, [kind]))[0])
    return kind


@fault(6)
def shut_down(pair: Pair) -> str:
    mode = pair.random.choice(["fast", "immediate"])
    pair.primary.restart(mode)
    return mode


@fault(3)
def end_worker(pair: Pair) -> None:
    pid = terminate_worker(pair.primary)
    pair.primary.execute("CHECKPOINT")
    wait_for_new_worker(pair.primary, pid)


@fault(4)
def crash_twice(pair: Pair) -> None:
    pair.primary.execute("CHECKPOINT")
    pair.load.wait_for_progress(3)
    pair.primary.kill()
    crash_in_recovery(pair.primary, pair.random.choice(REDO_POINTS))


@fault(4)
def lose_derived_files(pair: Pair) -> str:
    kind = pair.random.choice(["consumequeue", "index"])
    pair.primary.stop(pair.random.choice(["fast", "immediate"]))
    shutil.rmtree(pair.primary.store / kind)
    pair.primary.start()
    return kind


@fault(3)
def start_with_the_wrong_store(pair: Pair) -> str:
    """An old copy, or none, is refused. With its own store back, the cluster has lost nothing."""
    primary, kind = pair.primary, pair.random.choice(["older", "missing"])
    own, stale = primary.data / "own", primary.data / "stale"
    if kind == "older":
        primary.stop()
        run_as_server(["cp", "-a", primary.store, stale])
        primary.start()
        pair.load.wait_for_progress(3)
    primary.stop(pair.random.choice(["fast", "immediate"]))
    primary.store.rename(own)
    if kind == "older":
        stale.rename(primary.store)
    pair.load.tolerate += ("55000",)
    with raises("55000", f"is {kind}"):
        primary.start().execute("SELECT FROM mq.filler")
    primary.stop(pair.random.choice(["fast", "immediate"]))
    shutil.rmtree(primary.store, ignore_errors=True)
    own.rename(primary.store)
    primary.start()
    return kind


@fault(3)
def rebuild(pair: Pair) -> None:
    pair.primary.execute("SELECT mq_rebuild()")
