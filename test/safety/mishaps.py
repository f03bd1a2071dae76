"""Things that the tests and the torture run both do to a cluster."""

import contextlib
import os
import signal
from pathlib import Path
from typing import Any

import psycopg

from harness import Cluster, wait_until

DURABLE = {"fsync": "on", "recovery_init_sync_method": "syncfs"}

# The fault points, by what has to be done for a server under MixedLoad to reach them.
POINTS = {
    None: ["append_before", "append_after_wal", "append_after", "commit_before", "commit_after",
           "apply_before", "apply_after_write", "apply_after", "verdict_before", "verdict_after",
           "file_create", "file_extend", "index_roll", "fire_before", "fire_after"],
    "CHECKPOINT": ["mark_before", "mark_ring_paused", "mark_after_wal", "mark_after_sync", "mark_after_checkpoint",
                   "checkpoint_before_rename", "identity_both", "identity_before_last"],
    "SELECT mq_expire()": ["expire_step", "expire_before_mark", "delete_before", "delete_after",
                           "relocate_before", "relocate_after"],
    "SELECT mq_rebuild()": ["rebuild_slice"],
}
PROVOCATION = {point: statement for statement, points in POINTS.items() for point in points}
EXPIRY_POINTS = POINTS["SELECT mq_expire()"]
REDO_POINTS = ["redo_append", "redo_mark"]

# These are reached by history.ROUND.
ARCHIVE_POINTS = ["archive_write", "archive_after_write", "archive_written", "archive_before_publish",
                  "archive_after_publish", "compact_before", "compact_after", "erase_before", "erase_record",
                  "erase_after"]
ARCHIVE_REDO_POINT = "redo_upkeep"

# An error at any other point is meant to restart the server, like a failed write of a checkpoint.
SURVIVABLE_POINTS = [point for point in PROVOCATION
                     if PROVOCATION[point] != "CHECKPOINT" and point not in ("append_after_wal", "commit_after")]

PLACES = """SELECT t.topic, m.queue, queue_offset, log_offset, stored_at, id
            FROM mq_topics t, mq_messages(t.topic) m WHERE stored_at <= %s"""
PROGRESS = """SELECT topic, consumer_group, queue, next_offset, 0 AS attempt FROM mq_offsets UNION ALL
              SELECT t.topic, consumer_group, queue, queue_offset, attempt
              FROM mq_topics t, mq_pending(t.topic) WHERE state <> 'delayed'"""


def files(cluster: Cluster, kind: str) -> list[Path]:
    """The store's files of one kind, in order. The worker may be removing some."""
    return sorted(Path(folder, name) for folder, _, names in os.walk(cluster.store / kind) for name in names)


def send_many(cluster: Cluster, topic: str, count: int, size: int = 10_000, dbname: str = "postgres") -> None:
    """Message n, from 1, has the key n, and a body that starts with n."""
    cluster.execute("SELECT mq_send(%s, rpad(n::text, %s::int), key => n) FROM generate_series(1, %s::int) n",
                    [topic, size, count], dbname=dbname)


def status(cluster: Cluster, column: str) -> Any:
    return cluster.value(f"SELECT {column} FROM mq_status")


def fire(cluster: Cluster, point: str, action: str, statement: str = "") -> None:
    """Arms a point, and returns once it has acted."""
    def acted() -> bool:
        if provocation := statement or PROVOCATION[point]:
            # The statement may be the one that the fault hits.
            with contextlib.suppress(psycopg.OperationalError, psycopg.InternalError):
                cluster.execute(provocation)
        return not cluster.is_armed(point)

    since = cluster.log_position()
    cluster.arm(point, action)
    wait_until(acted, f"{action} at {point}")
    if action == "crash":
        cluster.wait_recovered(since)


def crash_in_recovery(cluster: Cluster, point: str) -> None:
    """Starts a killed cluster, whose startup process dies at the point; then starts it again."""
    cluster.arm(point, "crash")
    cluster.start(wait=False)
    wait_until(lambda: not cluster.running, f"recovery to die at {point}")
    assert not cluster.is_armed(point)
    cluster.start()


def kill_process(cluster: Cluster, pid: int) -> None:
    """kill -9 of one process, upon which the postmaster restarts them all."""
    since = cluster.log_position()
    cluster.expect_crash()
    os.kill(pid, signal.SIGKILL)
    cluster.wait_recovered(since)


def terminate_worker(cluster: Cluster) -> int:
    pid = cluster.worker_pid()
    assert cluster.value("SELECT pg_terminate_backend(%s)", [pid])
    return pid


def wait_for_new_worker(cluster: Cluster, old_pid: int) -> None:
    wait_until(lambda: cluster.worker_pid() != old_pid, "a new worker")


def rewind(old_primary: Cluster, new_primary: Cluster, *options: str) -> str:
    """Makes a stopped cluster a running standby of the one that replaced it. Returns what pg_rewind said."""
    # pg_rewind reads the new timeline from the control file.
    new_primary.execute("CHECKPOINT")
    result = old_primary.run("pg_rewind", "-D", old_primary.data, "--source-server", new_primary.conninfo(), *options)
    old_primary.follow(new_primary)
    old_primary.start()
    return result.stderr


def assert_same_store(primary: Cluster, standby: Cluster) -> None:
    """Compares the two, when no client is writing. Delays may still be firing."""
    def differences(query: str, *params: Any) -> list[Any]:
        first, second = (set(cluster.value(f"SELECT json_agg(r::text) FROM ({query}) r", params) or [])
                         for cluster in (primary, standby))
        return sorted(first ^ second)[:4]

    moment = primary.value("SELECT clock_timestamp()")
    standby.wait_for_replay(primary)
    places = differences(PLACES, moment)
    assert not places, f"only on one of primary and standby: {places}"

    # A standby learns of a group's progress from the worker's next verdict, not from the commit.
    # And a lease that runs out between the two queries shows as another attempt.
    try:
        wait_until(lambda: standby.wait_for_replay(primary) or not differences(PROGRESS), timeout=20)
    except TimeoutError:
        raise AssertionError(f"only on one of primary and standby: {differences(PROGRESS)}") from None


def expire_until(cluster: Cluster, log_start: int) -> None:
    """Shortens retention to a second, and waits until the commitlog starts there or later."""
    cluster.configure({"mqstore.retention": "1s"})
    wait_until(lambda: cluster.execute("SELECT mq_expire()") or status(cluster, "log_start") >= log_start, "expiry")
