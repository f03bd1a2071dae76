"""A primary, its standby and their load: what a fault is inflicted on, and what is checked after each."""

import collections
import contextlib
import random
import shutil
from pathlib import Path
from typing import Callable, Optional

import history
from harness import QUICK, TINY, Clock, scratch_dir, wait_until
from mishaps import DURABLE, assert_same_store
from mounted_disk import LoopDisk

from .load import TortureLoad
from .server import Server

# A power cut copies the disk, and a backup the cluster, so both are kept small.
SETTINGS = {**QUICK, **TINY, "wal_log_hints": "on", "wal_keep_size": "24MB", "min_wal_size": "2MB",
            "shared_buffers": "8MB", "max_connections": 30, "mqstore.shared_memory": "1MB",
            "shared_preload_libraries": "mqstore, plpgsql", "plan_cache_mode": "force_generic_plan"}

# A second database, and the role that owns its topics.
TENANT = "tenant"
TENANT_SETUP = f"""CREATE EXTENSION mqstore; CREATE ROLE {TENANT} LOGIN; GRANT CREATE ON SCHEMA mq, public TO {TENANT};
                   GRANT USAGE ON FOREIGN SERVER mqstore TO {TENANT};
                   GRANT TEMP ON DATABASE {TENANT} TO {TENANT};
                   CREATE TABLE parent (n int); ALTER TABLE parent OWNER TO {TENANT}"""

# A check reads everything, so the topics and tables are made anew this often.
FAULTS_PER_LOAD = 12

BUSY = """SELECT pid FROM pg_stat_activity
          WHERE backend_type = 'client backend' AND state <> 'idle' AND pid <> pg_backend_pid()"""
COMPRESSIONS = "SELECT unnest(array_remove(enumvals, 'on')) FROM pg_settings WHERE name = 'wal_compression'"
LOCKED = "SELECT EXISTS (SELECT FROM pg_locks WHERE mode = 'AccessExclusiveLock')"


class Pair:
    """With `dev_shm`, which is this process's own, the clusters are on disks whose power can be cut."""

    def __init__(self, seed: str, cleanup: contextlib.ExitStack, dev_shm: Optional[Path]):
        self.random = random.Random(seed)
        self.dev_shm = dev_shm
        self.counts: collections.Counter[str] = collections.Counter()
        self.disks: dict[Path, LoopDisk] = {}
        for _ in range(2 if dev_shm else 0):
            disk = LoopDisk()
            cleanup.callback(disk.remove)
            self.disks[disk.data] = disk
        places: list[Optional[Path]] = list(self.disks) or [None, None]
        settings = {**SETTINGS, **(DURABLE if self.disks else {})}
        folder = scratch_dir()
        cleanup.callback(shutil.rmtree, folder)
        self.clock = Clock(folder)
        options = {"faults": True, "env": self.clock.env}
        self.primary = cleanup.enter_context(Server(settings, data=places[0], initdb=["--wal-segsize=1"], **options))
        self.standby = cleanup.enter_context(Server(settings, data=places[1], init=False, **options))
        self.primary.start().execute("CREATE EXTENSION mqstore; SELECT mq_create_topic('filler')")
        for statement in ["template0 IS_TEMPLATE false", "template1 IS_TEMPLATE false",
                          f"template1 RENAME TO {TENANT}"]:
            self.primary.execute(f"ALTER DATABASE {statement}")
        self.primary.execute("DROP DATABASE template0")
        with self.primary.connect(TENANT) as db:
            db.execute(TENANT_SETUP)
        self.compressions = self.primary.column(COMPRESSIONS)
        self.sync_disk(self.primary)
        self.make_standby()
        self.load = self._new_load()

    def _new_load(self) -> TortureLoad:
        load = TortureLoad(self.primary, lambda: self.standby, seed=self.random.getrandbits(32)).create()
        # Or its readers there would page through the last load's topics.
        self.standby.wait_for_replay(self.primary)
        return load

    def sync_disk(self, server: Server) -> None:
        if self.disks:
            self.disks[server.data].sync()

    def make_standby(self) -> None:
        self.primary.base_backup(self.standby.data)
        self.standby.follow(self.primary)
        self.sync_disk(self.standby)
        self.standby.start()

    def shorten_retention(self) -> None:
        """Until this fault is over."""
        self.load.may_have_expired = True
        self.primary.configure({"mqstore.retention": "1s"})

    def restore_retention(self) -> None:
        for server in (self.primary, self.standby):
            if server.settings.get("mqstore.retention"):
                server.configure({"mqstore.retention": None})
                # Returns only when a pass that began under the old setting has ended too.
                self.primary.execute("SELECT mq_expire()")

    def begin_archiving(self) -> None:
        """Until this fault is over."""
        self.primary.execute(history.START)
        self.load.is_archiving = True

    def end_archiving(self) -> None:
        """Compaction is stopped, for it would go on while the two servers are compared."""
        if not self.load.is_archiving:
            return
        self.load.is_archiving = False
        # A failover may have lost it.
        self.primary.execute(history.START)
        self.primary.execute(history.STOP)
        self.primary.execute("SELECT mq_expire()")
        history.assert_erased(self.primary)

    def inflict(self, fault: Callable[["Pair"], Optional[str]]) -> Optional[str]:
        checkpoints = self.random.choice([[], [], [self.primary], [self.primary, self.standby]])
        tolerated = self.load.tolerate
        self.load.change_shift()
        # Then verdicts go past every running transaction, and not only past one that has stalled.
        if self.random.random() < 0.3:
            self.primary.arm("patience", "skip")
        else:
            self.primary.disarm("patience")
        self.primary.configure({"wal_compression": self.random.choice(self.compressions)})
        with self.load:
            if self.random.random() < 0.3:
                self.shorten_retention()
            if self.random.random() < 0.25:
                self.begin_archiving()
            self.load.wait_for_progress(self.random.randint(1, 8))
            for server in checkpoints:
                server.execute("CHECKPOINT")
            self.load.wait_for_progress(self.random.randint(0, 3))
            detail = fault(self)
            self.load.wait_for_progress(2)
        self.load.tolerate = tolerated
        wait_until(lambda: not self.primary.column(BUSY), "the sessions without a client to end")
        self.restore_retention()
        self.end_archiving()
        return detail

    def _free_standby_locks(self) -> None:
        """A standby keeps a crashed transaction's locks until a checkpoint shows that no older one is running."""
        self.standby.wait_for_replay(self.primary)
        if self.standby.value(LOCKED):
            with self.primary.session() as db:
                self.load.finish_prepared(db, self.random, share=1)
                db.execute("CHECKPOINT")

    def check(self, last_of_load: bool) -> int:
        """Returns the number of the ledger's entries."""
        entries = self.load.check(drain=last_of_load)
        self._free_standby_locks()
        assert_same_store(self.primary, self.standby)
        if last_of_load:
            self.load.check(self.standby)
            self.counts.update(self.load.counts, entries=entries,
                               jobs=self.primary.value("SELECT count(*) FROM jobs_sent"))
            self.load.drop()
            self.load = self._new_load()
        for server in (self.primary, self.standby):
            server.assert_no_new_crashes()
        return entries

    def save_evidence(self, folder: Path) -> None:
        for server in (self.primary, self.standby):
            server.kill()
        folder.mkdir(parents=True, exist_ok=True)
        for name, server in [("primary", self.primary), ("standby", self.standby)]:
            shutil.copy(server.log_path, folder / f"{name}.log")
            if server.data.exists():
                shutil.copytree(server.data, folder / name)
