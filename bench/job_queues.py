"""Job queues whose workers lease in one transaction and acknowledge in the next."""

import contextlib
import os
from abc import ABC, abstractmethod
from typing import Any, Iterator

from harness import Cluster

from .pgbench import Run, Script
from .workload import body

JOB_BYTES = 100
KEYS = 10_000
# No lease runs out, not even while its worker is stopped.
LEASE = "interval '1 hour'"
FIRST_STOCK = 5000
COUNT_EMPTY = "SELECT nextval('{name}_empty')"


class JobQueue(ABC):
    # Templates. `got` is the attempt of one job or the size of a batch, and stays 0 if there is none.
    LEASE_ONE: str
    ACK_ONE: str
    LEASE_BATCH: str
    ACK_BATCH: str
    SEND: str

    def __init__(self, cluster: Cluster, name: str):
        self.cluster = cluster
        self.db = cluster.connect()
        self.name = name
        self.db.execute(f"CREATE UNLOGGED SEQUENCE {name}_empty")

    @abstractmethod
    def unfinished(self) -> int:
        """The jobs that are waiting or leased."""

    def empty_pulls(self) -> int:
        return self.db.value(f"SELECT last_value * is_called::int FROM {self.name}_empty")

    def send(self, jobs: int, key: str = f"floor(random() * {KEYS})::text") -> None:
        self.db.execute(self.SEND.format(name=self.name, key=key), [body(JOB_BYTES), jobs])

    def stock(self, jobs: int) -> None:
        self.send(jobs - self.unfinished())

    def script(self, workers: int, batch: int) -> Script:
        lease, ack = (self.LEASE_ONE, self.ACK_ONE) if batch == 1 else (self.LEASE_BATCH, self.ACK_BATCH)
        text = f"\\set got 0\n{lease} \\aset\n\\if :got\n{ack};\n\\else\n{COUNT_EMPTY};\n\\endif"
        return Script(self.cluster, text.format(name=self.name, batch=batch, lease=LEASE), workers)


class JobTable(JobQueue):
    FREE = "SELECT id FROM {name} WHERE leased_until <= now() ORDER BY id LIMIT {batch} FOR UPDATE SKIP LOCKED"
    UPDATE = "UPDATE {name} SET leased_until = now() + {lease}, attempt = attempt + 1"
    LEASE_ONE = f"{UPDATE} WHERE id = ({FREE}) RETURNING id, attempt AS got, body"
    ACK_ONE = "DELETE FROM {name} WHERE id = :id AND attempt = :got"
    LEASE_BATCH = (f"WITH leased AS ({UPDATE} WHERE id = ANY (ARRAY({FREE})) RETURNING id, body) "
                   "SELECT count(*) AS got, array_agg(id) AS ids, array_agg(body) AS bodies FROM leased")
    ACK_BATCH = "DELETE FROM {name} WHERE id = ANY (:ids)"
    SEND = "INSERT INTO {name} (key, body) SELECT {key}, %s FROM generate_series(1, %s::int)"

    def __init__(self, cluster: Cluster, name: str):
        super().__init__(cluster, name)
        self.db.execute(f"""CREATE TABLE {name} (id bigserial PRIMARY KEY, key text, body text, attempt int DEFAULT 0,
                                                 leased_until timestamptz DEFAULT '-infinity')""")
        # A plan made while the table was small must not be what slows it down.
        self.db.execute("ALTER DATABASE postgres SET enable_seqscan = off")

    def unfinished(self) -> int:
        return self.db.value(f"SELECT count(*) FROM {self.name}")

    def stock(self, jobs: int) -> None:
        super().stock(jobs)
        self.db.execute(f"VACUUM (ANALYZE, INDEX_CLEANUP ON) {self.name}")


class JobTopic(JobQueue):
    PULL = "mq_pull('{name}', 'workers', {batch}, {lease})"
    LEASE_ONE = f"SELECT id, attempt AS got, body FROM {PULL}"
    ACK_ONE = "SELECT mq_ack('{name}', 'workers', :id, :got)"
    LEASE_BATCH = f"SELECT count(*) AS got, array_agg(id) AS ids, array_agg(body) AS bodies FROM {PULL}"
    ACK_BATCH = "SELECT count(mq_ack('{name}', 'workers', id)) FROM unnest(:ids::uuid[]) id"
    SEND = "SELECT count(mq_send('{name}', %s::text, key => {key})) FROM generate_series(1, %s::int)"

    def __init__(self, cluster: Cluster, name: str, queues: int = 8, **settings: Any):
        super().__init__(cluster, name)
        self.stuck = 0
        self.db.execute("CREATE EXTENSION IF NOT EXISTS mqstore")
        self.db.execute("SELECT mq_create_topic(%s, %s), mq_subscribe(%s, 'workers')", [name, queues, name])
        for setting, value in settings.items():
            self.db.execute("SELECT mq_alter_group(%s, 'workers', %s, %s::text)", [name, setting, str(value)])

    def unfinished(self) -> int:
        return int(self.db.value("SELECT lag + leased + retrying + dead FROM mq_groups WHERE topic = %s",
                                 [self.name])) - self.stuck

    def stock(self, jobs: int) -> None:
        super().stock(jobs)
        self.db.execute("SELECT mq_flush()")

    def lease(self, jobs: int) -> int:
        return self.db.value(f"SELECT count(*) FROM {self.PULL.format(name=self.name, batch=jobs, lease=LEASE)}")


class NextTopic(JobTopic):
    """Its workers acknowledge one job and lease the next in one statement."""

    NEXT = ("SELECT id, attempt, 1 AS got, body "
            "FROM mq_next('{name}', 'workers', {lease}, ARRAY[:id::uuid], ARRAY[:attempt::bigint])")

    def script(self, workers: int, batch: int) -> Script:
        text = f"\\set got 0\n{self.NEXT} \\aset\n\\if :got = 0\n{COUNT_EMPTY};\n\\endif"
        return Script(self.cluster, text.format(name=self.name, lease=LEASE), workers, {"id": "0" * 32, "attempt": 1})


class PlainTopic(JobTopic):
    """Its members pull without a lease."""

    def script(self, workers: int, batch: int) -> Script:
        return Script(self.cluster, f"SELECT id, body FROM mq_pull('{self.name}', 'workers', {batch});", workers)


class Crew:
    """A queue's workers, who stay connected and are stopped between their turns."""

    def __init__(self, queue: JobQueue, run: Run):
        self.queue = queue
        self.run = run
        self.stock = FIRST_STOCK
        self.empty_percents: list[float] = []  # of each turn's pulls, if they take one job each

    def turn(self, seconds: float) -> float:
        """Finished jobs a second. A turn that may have run out of them is made again."""
        while True:
            self.queue.stock(self.stock)
            os.sync()
            before, empty_before = self.queue.unfinished(), self.queue.empty_pulls()
            start, stop = self.run.resume_for(seconds)
            finished = before - self.queue.unfinished()
            self.stock = max(self.stock, 3 * finished)
            if finished < 0.7 * before:
                empty = self.queue.empty_pulls() - empty_before
                self.empty_percents.append(100 * empty / max(empty + finished, 1))
                return finished / (stop - start)


@contextlib.contextmanager
def crew(queue: JobQueue, workers: int, batch: int, seconds: float) -> Iterator[Crew]:
    """Warmed up, for turns of so many seconds."""
    queue.stock(FIRST_STOCK)
    with queue.script(workers, batch).start("--time=86400") as run:
        while queue.unfinished() > FIRST_STOCK - workers:
            run.resume_for(0.1)
        hands = Crew(queue, run)
        hands.turn(seconds)
        hands.empty_percents.clear()
        yield hands
