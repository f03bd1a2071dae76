"""mqstore with the means to have its events archived."""

import contextlib
import time
from typing import Any, Iterator, Optional

from harness import Installation

from .contestants import MqStore
from .machine import files_under
from .rounds import Plan, expect
from .server import server, settle
from .workload import LARGE, Load

FILLER_BYTES = 100_000
# A fill lets the archive catch up after so many, so that the disk need not hold them all unpacked.
STEP_MESSAGES = 1_000_000


def file_mb(plan: Plan) -> int:
    """Smaller than the default, so that a benchmark's data fills many."""
    return 4 if plan.quick else 128


class EventStore(MqStore):
    def bodies_table(self) -> None:
        """Always 1,000 different ones: far more than a block of the archive holds, so no repeat helps compression."""
        if not self.db.value("SELECT to_regclass('event_bodies')"):
            self.db.execute("CREATE TABLE event_bodies AS SELECT n - 1 AS n, body "
                            "FROM unnest(%s::text[]) WITH ORDINALITY AS given(body, n)",
                            [LARGE.bodies.texts])
            self.db.execute("CREATE INDEX ON event_bodies (n)")
            self.db.execute("VACUUM (FREEZE, ANALYZE) event_bodies")

    def bodies(self, load: Load) -> str:
        self.bodies_table()
        if load.batch == LARGE.batch:
            return "event_bodies"
        first = f":turn::int * {load.batch} % {LARGE.batch}"
        return f"(SELECT n % {load.batch} AS n, body FROM event_bodies WHERE n >= {first} ORDER BY event_bodies.n " \
               f"LIMIT {load.batch}) part"

    def alter(self, topic: str = "events", **settings: Optional[str]) -> None:
        for name, value in settings.items():
            self.db.execute("SELECT mq_alter_topic(%s, %s, %s::text)", [topic, name, value])

    def expire(self) -> None:
        self.db.execute("SELECT mq_expire()")

    def status(self, expression: str) -> int:
        return int(self.db.value(f"SELECT {expression} FROM mq_status"))

    def messages(self, topic: str = "events") -> int:
        return self.db.value("SELECT messages FROM mq_topics WHERE topic = %s", [topic])

    def allocated_bytes(self, part: str = "") -> int:
        """What the disk has given to the store's files, which may be coming and going."""
        total = 0
        with contextlib.suppress(FileNotFoundError):
            for path in files_under(self.cluster.store / part):
                with contextlib.suppress(FileNotFoundError):
                    total += path.stat().st_blocks * 512
        return total

    def file_bytes(self) -> int:
        return self.db.value("SELECT pg_size_bytes(current_setting('mqstore.commitlog_file_size'))")

    def end_file(self) -> None:
        """Fills the commitlog file with messages that expire at once."""
        self.db.execute("SELECT mq_create_topic('filler', 1)")
        self.alter("filler", retention="1 ms")
        left = self.file_bytes() - self.status("log_end") % self.file_bytes()
        self.db.execute("SELECT count(mq_send('filler', repeat('x', %s))) FROM generate_series(0, %s::int)",
                        [FILLER_BYTES, left // FILLER_BYTES])

    def fill_archive(self, messages: int) -> None:
        """Sends so many, and leaves them all in the archive."""
        self.begin_archiving()
        for sent in range(0, messages, STEP_MESSAGES):
            self.fill(LARGE, min(STEP_MESSAGES, messages - sent))
            self.expire()
        self.archive_all()
        expect("messages archived", self.messages(), messages)

    def begin_archiving(self) -> None:
        self.alter(retention="forever")
        self.cluster.configure({"mqstore.retention": "1s"})

    def archive_all(self) -> None:
        self.begin_archiving()
        end = self.status("log_end")
        self.end_file()
        time.sleep(1.1)
        self.expire()
        self.cluster.configure({"mqstore.retention": None})
        expect("bytes of events left in the commitlog", max(end - self.status("log_start"), 0), 0)
        settle(self.cluster)

    def restart(self) -> None:
        self.cluster.restart()
        self.db = self.cluster.connect()


@contextlib.contextmanager
def event_store(plan: Plan, settings: Optional[dict[str, Any]] = None,
                installation: Optional[Installation] = None) -> Iterator[EventStore]:
    usual = {"shared_buffers": "128MB", "max_wal_size": "2GB", "min_wal_size": "2GB",
             "mqstore.commitlog_file_size": f"{file_mb(plan)}MB"}
    with server({**usual, **(settings or {})}, installation=installation) as cluster:
        yield EventStore(cluster)
