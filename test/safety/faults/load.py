"""MixedLoad, with an ordered group, shared queues, handlers, removals, and clients whose statements fail halfway."""

import collections
import contextlib
import itertools
import math
import random
import threading
from typing import Any, Callable, ContextManager, Iterator

import psycopg

import history
from harness import Connection
from mixed_load import MixedLoad

from . import handled, keyed, ordered, reminders, removals, stumbles
from .pagers import Pager
from .server import Server

SLACK_S = 0.25
SHARING_WORKERS = 3
KEYS = 8


class TortureLoad(MixedLoad):
    """It is brisk up to a fault and while its progress is waited for, and slack during a restart or a rewind."""

    def __init__(self, cluster: Server, standby: Callable[[], Server], seed: int):
        # XX000 is what a fault point's error raises.
        super().__init__(cluster, seed=seed, tolerate=["XX000"])
        self._regulars = [*self.steps, self.write_history, self.page, self.page_on_standby]
        self._standby = standby
        self._pagers: dict[Server, Pager] = collections.defaultdict(Pager)
        crews = [[self.work_in_order, self.stumble], [self.work_beside_others] * SHARING_WORKERS,
                 [self.remove, self.mail], [self.remind] * 2]
        self._shifts = itertools.cycle([*crews, *crews, sum(crews, []), *crews])
        self.is_archiving = False
        self._old_leases: list[Any] = []
        self._brisk_until = 0.0
        self._knocking = threading.Lock()

    def create(self) -> "TortureLoad":
        super().create()
        self.cluster.execute(ordered.SCHEMA)
        self.cluster.execute(reminders.SCHEMA)
        self.cluster.execute(keyed.SCHEMA)
        self.cluster.execute(history.SCHEMA)
        self.cluster.execute(removals.SCHEMA)
        self.cluster.execute(handled.SCHEMA)
        return self

    def drop(self) -> None:
        self.cluster.execute(handled.REMOVAL)
        self.cluster.execute(ordered.REMOVAL)
        self.cluster.execute(reminders.REMOVAL)
        self.cluster.execute(keyed.REMOVAL)
        self.cluster.execute(history.REMOVAL)
        self.cluster.execute(removals.REMOVAL)
        super().drop()

    def change_shift(self) -> None:
        """The crews take turns, and are seldom all at work, since that slows every restart."""
        self.steps = self._regulars + next(self._shifts)

    @contextlib.contextmanager
    def brisk(self) -> Iterator[None]:
        """And for a few commits more, so that what follows the block meets busy clients."""
        self._brisk_until = math.inf
        yield
        self._brisk_until = self.counts["commits"] + 2

    def wait_for_progress(self, commits: int = 20, timeout: float = 60) -> None:
        with self.brisk():
            super().wait_for_progress(commits, timeout)

    def _rest(self) -> bool:
        for _ in range(10):
            if self.counts["commits"] < self._brisk_until:
                break
            self._stopping.wait(SLACK_S / 10)
        return super()._rest()

    def resume(self) -> None:
        if self._stopping.is_set():
            self.start()

    def _session(self, cluster: Server) -> ContextManager[Connection]:
        # One thread waits for a server that is down, for each refused connection costs it a process.
        with self._knocking:
            while not cluster.answers() and not self._stopping.wait(0.03):
                pass
        return cluster.session()

    def work_in_order(self, db: Connection, rng: random.Random) -> None:
        if not ordered.work(db, rng, self._old_leases, self.counts):
            self._stopping.wait(0.02)

    def work_beside_others(self, db: Connection, rng: random.Random) -> None:
        if not keyed.work(db, rng, keyed.GROUPS, KEYS):
            self._stopping.wait(0.02)

    def remind(self, db: Connection, rng: random.Random) -> None:
        reminders.work(db, rng, self.counts)
        self._stopping.wait(0.02)

    def stumble(self, db: Connection, rng: random.Random) -> None:
        """Also the ordered group's second member."""
        if rng.random() < 0.3:
            self.work_in_order(db, rng)
        else:
            stumble = rng.choice(stumbles.ALL)
            stumble(db, rng, rng.choice(self.keys))
            self.counts[stumble.__name__] += 1
        self._stopping.wait(0.02)

    def write_history(self, db: Connection, rng: random.Random) -> None:
        if self.is_archiving:
            with db.transaction(force_rollback=rng.random() < 0.1):
                db.execute("SELECT history_write(4)")
            db.execute("SELECT mq_expire()")
            self.counts["archiving"] += 1
        self._stopping.wait(0.1)

    def forget_pages(self, server: Server) -> None:
        """For a primary that may have shown more than its successor has."""
        self._pagers.pop(server, None)

    def page(self, db: Connection, rng: random.Random) -> None:
        self._page_through(self.cluster, db, rng)

    def page_on_standby(self, _: Connection, rng: random.Random) -> None:
        standby = self._standby()
        with standby.session() as db:
            # Before it is rewound, a former primary runs by itself for a moment.
            if db.value("SELECT pg_is_in_recovery()"):
                self._page_through(standby, db, rng)

    def _page_through(self, server: Server, db: Connection, rng: random.Random) -> None:
        # The second is a conflict with recovery.
        with contextlib.suppress(psycopg.errors.LockNotAvailable, psycopg.errors.SerializationFailure):
            self.counts["paged"] += self._pagers[server].read_page(db, rng)
        self._stopping.wait(0.02)

    def remove(self, db: Connection, rng: random.Random) -> None:
        removals.change(db, rng, self.counts)
        self._stopping.wait(0.02)

    def mail(self, db: Connection, rng: random.Random) -> None:
        removals.mail(db, rng)
        self._stopping.wait(0.02)

    def _check_all(self, db: Connection, in_recovery: bool) -> list[Any]:
        if not in_recovery:
            handled.wait_for_rest(db)
        entries = super()._check_all(db, in_recovery)
        handled.check(db, entries)
        ordered.check(db)
        reminders.check(db)
        self.counts |= keyed.check(db)
        history.check(db)
        removals.check(db)
        for pager in self._pagers.values():
            pager.check(db, self.may_have_expired)
        claims = db.rows("SELECT * FROM mq_offsets WHERE claimed_by_pid IS NOT NULL")
        assert not claims, f"no transaction is open, but queues are claimed: {claims}"
        return entries

    def _drain(self, db: Connection) -> None:
        super()._drain(db)
        ordered.drain(db)
        keyed.drain(db, keyed.GROUPS)
