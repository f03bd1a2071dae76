"""The standby takes over, or is made again."""

import contextlib
import shutil
import time
from typing import Any

import psycopg

from harness import wait_until
from harness.ledger import assert_same, ids
from mishaps import rewind

from .catalog import fault
from .pair import Pair
from .server import Server

DELAY_S = 0.2


class Reader:
    """Pages through the load's queues by offset, as a client does that keeps its own place."""

    PLACES = "SELECT %s::text AS topic, queue, queue_offset, log_offset, stored_at, id FROM mq_messages(%s, %s, %s)"

    def __init__(self, server: Server):
        queues = server.rows("SELECT topic, queue FROM mq_queues WHERE topic IN ('ledger', 'jobs')")
        self.next = dict.fromkeys(queues, 0)
        self.seen: list[Any] = []

    def read(self, server: Server, timeout_ms: int = 0) -> None:
        with server.session() as db:
            db.execute(f"BEGIN; SET LOCAL statement_timeout = {timeout_ms}")
            for (topic, queue), offset in self.next.items():
                if page := db.bulk(self.PLACES, [topic, topic, queue, offset]):
                    self.seen += page
                    self.next[topic, queue] = page[-1].queue_offset + 1

    def wait_for(self, server: Server, *sent: Any) -> None:
        wanted = {str(job) for job in sent}
        wait_until(lambda: self.read(server) or wanted <= set(ids(self.seen)), "the reader to see the jobs", 20)

    def check(self, server: Server) -> None:
        """All that it saw is where it was, and there is nothing else behind it."""
        again = Reader(server)
        again.read(server)
        behind = [row for row in again.seen if row.queue_offset < self.next[row.topic, row.queue]]
        assert_same("offsets that were read", behind, self.seen)


def prepare_job(server: Server, name: str) -> Any:
    """In a transaction that the load leaves alone."""
    with server.session() as db:
        db.execute("BEGIN")
        job = db.value("SELECT jobs_send(NULL)")
        db.execute(f"PREPARE TRANSACTION 'own {name}'")
    return job


def swap(pair: Pair) -> None:
    """For when the primary is dead and the standby promoted. Leaves the load stopped."""
    pair.load.stop()
    pair.primary, pair.standby = pair.standby, pair.primary
    pair.load.cluster = pair.primary


def rejoin(pair: Pair) -> None:
    pair.standby.configure({"synchronous_standby_names": None})
    # pg_rewind would recover it in single-user mode, where the checkpoint drops the WAL that it needs.
    pair.standby.start().stop()
    rewind(pair.standby, pair.primary)


@fault(3)
def fail_over(pair: Pair) -> None:
    """What was confirmed before the standby caught up must survive; what came later may be rewound."""
    kept = set(pair.load.confirmed), set(pair.load.confirmed_jobs)
    pair.standby.wait_for_replay(pair.primary)
    pair.standby.promote()
    pair.load.wait_for_progress(3)
    pair.primary.kill()
    swap(pair)
    pair.load.confirmed, pair.load.confirmed_jobs = kept
    pair.load.forget_pages(pair.standby)
    pair.load.start()
    rejoin(pair)


def make_synchronous(pair: Pair) -> None:
    pair.primary.configure({"synchronous_standby_names": "standby"})
    # Commits begin to wait once the checkpointer has read the setting.
    pair.primary.execute("CHECKPOINT")
    wait_until(lambda: pair.primary.column("SELECT sync_state FROM pg_stat_replication") == ["sync"], "the standby")
    pair.standby.wait_for_replay(pair.primary)


def cut_link(pair: Pair) -> None:
    pair.standby.configure({"primary_conninfo": None})
    wait_until(lambda: not pair.primary.column("SELECT pid FROM pg_stat_replication"), "the link to end")


@fault(3)
def synchronous_fail_over(pair: Pair) -> None:
    """Every confirmed commit survives, and every offset that was read, up to the primary's last moment."""
    old, new = pair.primary, pair.standby
    # The reader is no group, so retention would not wait for it.
    pair.restore_retention()
    make_synchronous(pair)
    reader = Reader(old)
    early = [old.value("SELECT jobs_send(0.001)"), prepare_job(old, "early")]
    old.execute("COMMIT PREPARED 'own early'")
    reader.wait_for(old, *early)

    # The worker gives these their offsets when the standby can no longer hear of it.
    late = [prepare_job(old, "late"), *old.column("SELECT jobs_send(%s) FROM generate_series(1, 5)", [DELAY_S])]
    end = time.monotonic() + DELAY_S
    with old.paused("fire_before"):
        old.execute("COMMIT PREPARED 'own late'")
        cut_link(pair)
    end = max(end, time.monotonic()) + 0.1
    while time.monotonic() < end:
        time.sleep(0.05)
        with contextlib.suppress(psycopg.errors.QueryCanceled):
            reader.read(old, timeout_ms=200)

    old.kill()
    new.promote()
    swap(pair)
    pair.load.confirmed_jobs.update(early + late)
    pair.load.start()
    reader.check(new)
    reader.wait_for(new, *late, new.value("SELECT jobs_send(NULL)"))
    reader.check(new)
    rejoin(pair)


@fault(3)
def restore_backup(pair: Pair) -> None:
    pair.standby.stop("immediate")
    shutil.rmtree(pair.standby.data)
    pair.make_standby()
