"""The queues that live in PostgreSQL, behind one interface."""

import os
import re
import time
from abc import ABC, abstractmethod

from harness import Cluster

from .machine import GB, touch_free_memory, written_bytes
from .pgbench import Script
from .rounds import expect, timed
from .server import settle
from .workload import FIRST_KEY, LARGE, PULL_BATCH, Load


class Contestant(ABC):
    # Whether a turn is worth 2 s of waiting for warm memory: so where rivals fill very different amounts of it.
    patient = False

    @abstractmethod
    def send(self, load: Load, transactions: int) -> float:
        """The seconds until so many transactions a client can be read."""

    @abstractmethod
    def reset(self) -> None:
        """Clears up after a turn, leaving nothing to be done in the background."""

    @abstractmethod
    def logged_bytes(self) -> int:
        """A position in its log."""


class Queue(Contestant):
    """A contestant whose messages can be consumed."""

    @abstractmethod
    def stock(self, messages: int) -> None:
        """Sees to it that at least so many messages are unread."""

    @abstractmethod
    def unread(self) -> int:
        """The messages that pulls have yet to return."""

    @abstractmethod
    def run_pulls(self, transactions: int) -> float:
        """The seconds that so many pulls take."""

    @abstractmethod
    def disk_bytes(self) -> int:
        """What its messages and indexes take."""

    def pull(self, transactions: int) -> float:
        self.stock(transactions * PULL_BATCH)
        # No checkpoint here: it would make a table log whole pages for its deletes.
        os.sync()
        before = self.unread()
        seconds = self.run_pulls(transactions)
        expect("messages pulled", before - self.unread(), transactions * PULL_BATCH)
        return seconds


class InPostgres(Contestant):
    # Templates: the values of {body} and {key} come from {source}.
    SEND: str

    def __init__(self, cluster: Cluster):
        self.cluster = cluster
        self.db = cluster.connect()
        self.next_key = FIRST_KEY

    def bodies(self, load: Load) -> str:
        """A table of one batch's bodies, which is the cheapest way to give each message its own."""
        name = f"{load.bodies.name}_{load.batch}"
        if not self.db.value("SELECT to_regclass(%s)", [name]):
            self.db.execute(f"CREATE TABLE {name} AS SELECT n - 1 AS n, body::{load.bodies.sql_type} "
                            "FROM unnest(%s::text[]) WITH ORDINALITY AS given(body, n)",
                            [load.bodies.texts[:load.batch]])
            self.db.execute(f"VACUUM (FREEZE, ANALYZE) {name}")
        return name

    def send_script(self, load: Load, template: str = "") -> Script:
        template = template or self.SEND
        if load.batch == 1:
            # The aggregate is there only to keep a batch's results from the client.
            template = re.sub(r"count\((.*)\)", r"\1", template)
            values = {"body": f":body::{load.bodies.sql_type}", "key": ":key::text", "source": ""}
        else:
            values = {"body": "body", "key": "(:key::bigint + n)::text", "source": f"FROM {self.bodies(load)}"}
        text = (f"\\set key {self.next_key} + (:turn * {load.clients} + :client_id) * {load.batch}\n"
                f"\\set turn :turn + 1\n{template.format(**values)};\n")
        return Script(self.cluster, text, load.clients, {"turn": 0, "body": load.bodies.typical})

    def send(self, load: Load, transactions: int, template: str = "") -> float:
        script = self.send_script(load, template)
        self.next_key += transactions * load.messages
        touch_free_memory(transactions * load.footprint, self.patient)
        return script.run(transactions) + timed(self.make_readable)

    def make_readable(self) -> None:
        """Whatever has to follow a commit before a consumer can have its messages."""

    def reset(self) -> None:
        settle(self.cluster)

    def logged_bytes(self) -> int:
        return int(self.db.value("SELECT pg_current_wal_insert_lsn() - '0/0'"))


class Wal(InPostgres):
    SEND = "SELECT count(pg_logical_emit_message(true, 'events', {body})) {source}"


class SqlQueue(InPostgres, Queue):
    PULL: str
    FIND: str

    @abstractmethod
    def stored(self) -> int:
        """A count that each message sent raises by one."""

    def send(self, load: Load, transactions: int, template: str = "") -> float:
        before = self.stored()
        seconds = super().send(load, transactions, template)
        expect("messages stored", self.stored() - before, transactions * load.messages)
        return seconds

    def fill(self, load: Load, messages: int) -> None:
        if messages > 0:
            self.send(load, -(-messages // load.messages))

    def stock(self, messages: int) -> None:
        self.fill(LARGE, messages - self.unread())

    def run_pulls(self, transactions: int) -> float:
        return Script(self.cluster, self.PULL.format(limit=PULL_BATCH)).run(transactions)


class Table(SqlQueue):
    BODY_TYPE = "text"
    SEND = "INSERT INTO events (key, body) SELECT {key}, {body} {source}"
    PULL = ("DELETE FROM events WHERE id = ANY (ARRAY("
            "SELECT id FROM events ORDER BY id LIMIT {limit} FOR UPDATE SKIP LOCKED)) RETURNING id, key, body")
    FIND = "SELECT id, key, body FROM events WHERE key = :key::text"

    def __init__(self, cluster: Cluster):
        super().__init__(cluster)
        self.db.execute(f"CREATE TABLE events (id bigserial PRIMARY KEY, key text, body {self.BODY_TYPE})")
        self.db.execute("CREATE INDEX ON events (key)")
        # A plan made while the table was nearly empty must not be what slows it down.
        self.db.execute("ALTER DATABASE postgres SET enable_seqscan = off")

    def stored(self) -> int:
        return self.db.value("SELECT count(*) FROM events")

    def unread(self) -> int:
        return self.stored()

    def reset(self) -> None:
        self.db.execute("TRUNCATE events")
        super().reset()

    def disk_bytes(self) -> int:
        return self.db.value("SELECT pg_total_relation_size('events')")


class JsonbTable(Table):
    """Takes the place of the other table."""

    BODY_TYPE = "jsonb"


class PgQ(SqlQueue):
    SEND = "SELECT count(pgq.insert_event('events', {key}, {body})) {source}"
    PULL = ("BEGIN;\nSELECT pgq.next_batch('events', 'readers') AS batch \\gset\n"
            "SELECT ev_id, ev_type, ev_data FROM pgq.get_batch_events(:batch);\n"
            "SELECT pgq.finish_batch(:batch);\nCOMMIT")
    TICK = "SELECT pgq.force_tick('events'), pgq.ticker('events')"

    def __init__(self, cluster: Cluster):
        super().__init__(cluster)
        self.db.execute("CREATE EXTENSION pgq")
        self.create_queue()

    def create_queue(self) -> None:
        self.db.execute("SELECT pgq.create_queue('events'), pgq.register_consumer('events', 'readers')")

    def make_readable(self) -> None:
        self.db.execute(self.TICK)

    def stored(self) -> int:
        return self.db.value("SELECT count(*) FROM pgq.event_template")

    def stock(self, messages: int) -> None:
        """A consumer gets what lies between two ticks, so there is one after each pull's worth."""
        script = self.send_script(Load(PULL_BATCH, LARGE.bodies))
        script.text += self.TICK
        script.run(messages // PULL_BATCH)
        self.next_key += messages
        self.db.execute("ANALYZE pgq.tick, pgq.subscription")

    def unread(self) -> int:
        return PULL_BATCH * self.db.value(
            "SELECT count(*) FROM pgq.tick JOIN pgq.subscription ON tick_queue = sub_queue AND tick_id > sub_last_tick")

    def reset(self) -> None:
        self.db.execute("SELECT pgq.drop_queue('events', true)")
        self.create_queue()
        super().reset()

    def disk_bytes(self) -> int:
        return self.db.value("SELECT pg_total_relation_size(pgq.current_event_table('events'))")


class MqStore(SqlQueue):
    SEND = "SELECT count(mq_send('events', {body}, key => {key})) {source}"
    PULL = "SELECT id, key, body FROM mq_pull('events', 'readers', {limit})"
    FIND = "SELECT id, key, body FROM mq_find_key('events', :key::text)"

    def __init__(self, cluster: Cluster):
        super().__init__(cluster)
        self.db.execute("CREATE EXTENSION mqstore")
        self.topics = ["events"]
        self.db.execute("SELECT mq_create_topic('events')")
        self.db.execute("SELECT mq_subscribe('events', 'readers', keep_unread => false)")

    def make_readable(self) -> None:
        """A lookup waits until the worker has written all that was committed to its topic."""
        self.db.execute("SELECT FROM unnest(%s::text[]) topic, mq_find_key(topic, %s::text)",
                        [self.topics, str(self.next_key - 1)])

    def stored(self) -> int:
        return int(self.db.value("SELECT sum(next_offset) FROM mq_queues"))

    def unread(self) -> int:
        return int(self.db.value("SELECT sum(lag) FROM mq_groups WHERE topic = 'events'"))

    def rewind(self) -> None:
        self.db.execute("SELECT mq_seek('events', 'readers', start => 'earliest')")

    def stock(self, messages: int) -> None:
        if self.unread() < messages:
            self.rewind()
            super().stock(messages)

    def log_bytes(self) -> int:
        return self.db.value("SELECT log_end - log_start FROM mq_status")

    def reset(self) -> None:
        if self.log_bytes() > 8 * GB:
            self.cluster.configure({"mqstore.retention": "1s"})
            time.sleep(1)
            self.db.execute("SELECT mq_expire()")
            self.cluster.configure({"mqstore.retention": None})
        super().reset()

    def disk_bytes(self) -> int:
        self.db.execute("SELECT mq_flush()")
        return self.log_bytes() + sum(written_bytes(self.cluster.store / kind) for kind in ("consumequeue", "index"))
