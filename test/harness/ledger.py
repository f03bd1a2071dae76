"""A workload whose every message has a row to prove it, and the checker for it.

Producers write a row of `ledger` and a message in one transaction. Consumers copy
messages into `ledger_consumed`. A key's entries are numbered 1, 2, 3 under a row
lock, so the numbers are the commit order. All evidence is in the database, so any
copy of the cluster can be checked.
"""

import collections
import json
import random
import threading
from typing import Any, Callable, ContextManager, Iterable, Optional

import psycopg

from .checks import wait_until
from .cluster import Cluster
from .connection import Connection

# PL/pgSQL keeps its plans, where an SQL function would spend most of its time making them.
SCHEMA = """
CREATE EXTENSION IF NOT EXISTS mqstore;
CREATE TABLE ledger_keys (key text PRIMARY KEY, seq bigint NOT NULL DEFAULT 0);
CREATE TABLE ledger (key text, seq bigint, id uuid NOT NULL, body_md5 text NOT NULL, PRIMARY KEY (key, seq));
CREATE TABLE ledger_consumed (n bigserial, id uuid, key text, seq bigint, queue int, queue_offset bigint);
CREATE TABLE ledger_skew (n int);

CREATE FUNCTION ledger_write(entry_key text, padding int) RETURNS uuid LANGUAGE plpgsql AS $$
DECLARE written uuid;
BEGIN
    WITH next AS (UPDATE ledger_keys SET seq = seq + 1 WHERE key = entry_key RETURNING seq),
         entry AS (SELECT seq, seq || ' ' || repeat(md5(random()::text), padding / 32) AS body FROM next)
    INSERT INTO ledger
    SELECT entry_key, seq,
           mq_send('ledger', body, key => entry_key, tag => 't' || seq % 3,
                   extra_keys => ARRAY[entry_key || '/' || seq]),
           md5(body)
    FROM entry RETURNING id INTO written;
    RETURN written;
END $$;

CREATE FUNCTION ledger_consume(batch int) RETURNS bigint LANGUAGE plpgsql AS $$
DECLARE total bigint;
BEGIN
    WITH copied AS (
        INSERT INTO ledger_consumed (id, key, seq, queue, queue_offset)
        SELECT id, key, split_part(body, ' ', 1)::bigint, queue, queue_offset
        FROM mq_pull('ledger', 'copier', batch) RETURNING 1)
    SELECT count(*) FROM copied INTO total;
    RETURN total;
END $$;
"""

# The server went away, is not up yet, or is still a standby.
INTERRUPTIONS = ("08", "57P", "25006")
LOOKUP_SAMPLE = 100

ENTRIES = "SELECT key, seq, id, body_md5 FROM ledger ORDER BY key, seq"
MESSAGES = """SELECT key, split_part(body, ' ', 1)::bigint AS seq, id, md5(body), queue, queue_offset
              FROM mq_messages('ledger')"""

Step = Callable[[Connection, random.Random], None]


class Ledger:
    """`with Ledger(cluster).create() as ledger:` runs the load; then call check().

    Its threads reconnect for ever, to whichever cluster `ledger.cluster` is at the time.
    `tolerate` lists more SQLSTATEs (or prefixes) to retry after; any other error fails stop().
    `pause` is each thread's rest between transactions, in seconds.
    """

    def __init__(self, cluster: Cluster, *, dbname: str = "postgres", producers: int = 3, consumers: int = 2,
                 keys: int = 24, queues: int = 4, seed: int = 0, pause: float = 0.005, tolerate: Iterable[str] = ()):
        self.cluster = cluster
        self.dbname = dbname
        self.keys = [f"k{number:03}" for number in range(keys)]
        self.queues = queues
        self.pause = pause
        self.tolerate = INTERRUPTIONS + tuple(tolerate)
        self.steps: list[Step] = [self.produce] * producers + [self.consume] * consumers
        self.confirmed: set[Any] = set()
        self.counts: collections.Counter[str] = collections.Counter()
        self._random = random.Random(seed)
        self._threads: list[threading.Thread] = []
        self._stopping = threading.Event()
        self._errors: list[Exception] = []

    def create(self) -> "Ledger":
        with self.cluster.connect(self.dbname) as db, db.transaction():
            db.execute(SCHEMA)
            db.execute("INSERT INTO ledger_keys SELECT unnest(%s::text[])", [self.keys])
            db.execute("SELECT mq_create_topic('ledger', %s)", [self.queues])
            db.execute("SELECT mq_subscribe('ledger', 'copier')")
        return self

    def start(self) -> "Ledger":
        """Starts a thread for each of `steps`, to which a caller may add its own."""
        self._stopping.clear()
        self._threads = [threading.Thread(target=self._repeat, args=(step, self._random.random()), daemon=True)
                         for step in self.steps]
        for thread in self._threads:
            thread.start()
        return self

    def stop(self) -> None:
        self._stopping.set()
        for thread in self._threads:
            thread.join(60)
        self._raise_errors()
        assert not any(thread.is_alive() for thread in self._threads), "a ledger transaction hangs"

    def __enter__(self) -> "Ledger":
        return self.start()

    def __exit__(self, *_: Any) -> None:
        self.stop()

    def wait_for_progress(self, commits: int = 20, timeout: float = 60) -> None:
        """Waits until producers have committed that many more transactions."""
        target = self.counts["commits"] + commits
        wait_until(lambda: self._errors or self.counts["commits"] >= target, "the ledger to advance", timeout)
        self._raise_errors()

    def _raise_errors(self) -> None:
        if self._errors:
            raise self._errors[0]

    def _session(self, cluster: Cluster) -> ContextManager[Connection]:
        return cluster.connect(self.dbname)

    def _rest(self) -> bool:
        """Returns whether to go on."""
        return not self._stopping.wait(self.pause)

    def _repeat(self, step: Step, seed: float) -> None:
        rng = random.Random(seed)
        while not self._stopping.is_set():
            cluster = self.cluster
            try:
                with self._session(cluster) as db:
                    while self.cluster is cluster and self._rest():
                        step(db, rng)
            except Exception as error:
                if not self._is_interruption(error):
                    self._errors.append(error)
                    return
                self.counts["interruptions"] += 1
                self._stopping.wait(0.05)

    def _is_interruption(self, error: Exception) -> bool:
        if getattr(error, "sqlstate", None):
            return error.sqlstate.startswith(self.tolerate)
        return isinstance(error, psycopg.OperationalError)

    # The workload

    def _write(self, db: Connection, rng: random.Random, key: str) -> Any:
        padding = rng.choice([0, 100, 1000, 1000, 4000]) if rng.random() < 0.99 else 100_000
        return db.value("SELECT ledger_write(%s, %s)", [key, padding])

    def produce(self, db: Connection, rng: random.Random) -> None:
        if rng.random() < 0.1:
            self._fail_at_commit(db, rng)
            return
        written = []
        db.execute("BEGIN")
        # In key order, so that producers cannot deadlock.
        for key in sorted(rng.choices(self.keys, k=rng.randint(1, 5))):
            if rng.random() < 0.2:
                db.execute("SAVEPOINT undone")
                self._write(db, rng, key)
                db.execute("ROLLBACK TO undone")
                self.counts["savepoints"] += 1
            written.append(self._write(db, rng, key))
        if rng.random() < 0.15:
            db.execute("ROLLBACK")
            self.counts["rollbacks"] += 1
        else:
            db.execute("COMMIT")
            self.confirmed.update(written)
            self.counts["commits"] += 1

    def _fail_at_commit(self, db: Connection, rng: random.Random) -> None:
        """Write skew with a rival: COMMIT fails after the message has been appended."""
        skew = "INSERT INTO ledger_skew SELECT count(*) FROM ledger_skew"
        with Connection.connect(db.info.dsn, autocommit=True) as rival:
            try:
                db.execute("BEGIN ISOLATION LEVEL SERIALIZABLE")
                written = self._write(db, rng, rng.choice(self.keys))
                db.execute(skew)
                rival.execute(f"BEGIN ISOLATION LEVEL SERIALIZABLE; {skew}; COMMIT")
            except psycopg.errors.SerializationFailure:
                db.rollback()
                rival.rollback()
                return
        try:
            db.execute("COMMIT")
            self.confirmed.add(written)
        except psycopg.errors.SerializationFailure:
            self.counts["failed_commits"] += 1

    def consume(self, db: Connection, rng: random.Random) -> None:
        db.execute("BEGIN")
        copied = sum(db.value("SELECT ledger_consume(%s)", [rng.randint(1, 20)]) for _ in range(rng.randint(1, 2)))
        if rng.random() < 0.15:
            db.execute("ROLLBACK")
        else:
            db.execute("COMMIT")
            self.counts["consumed"] += copied
        if not copied:
            self._stopping.wait(0.02)

    # The checker

    def check(self, cluster: Optional[Cluster] = None, *, durable: bool = True, drain: bool = True) -> int:
        """Checks a cluster on which no ledger transaction is running, and returns its number of entries.

        durable  every commit that a producer saw succeed must be there; not so on an earlier copy
        drain    then consume the rest and check again; never done on a standby
        """
        with (cluster or self.cluster).connect(self.dbname) as db:
            with db.transaction():
                db.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
                entries = db.bulk(ENTRIES)
                messages = check_messages(db, entries)
                check_lookups(db, entries)
                check_consumed(db, messages)
            if durable:
                assert_kept("confirmed commits", self.confirmed, entries)
            if drain and not db.value("SELECT pg_is_in_recovery()"):
                while db.value("SELECT ledger_consume(1000)"):
                    pass
                check_consumed(db, messages)
                assert_same("consumed", ids(db.bulk("SELECT id FROM ledger_consumed")), ids(entries))
        return len(entries)

    def offsets(self, cluster: Optional[Cluster] = None) -> list[Any]:
        """Every message's place, to compare between copies."""
        return (cluster or self.cluster).rows(
            "SELECT queue, queue_offset, log_offset, stored_at, id FROM mq_messages('ledger') ORDER BY 1, 2",
            dbname=self.dbname)


def ids(rows: Iterable[Any]) -> list[str]:
    return [row.id for row in rows]


def assert_kept(what: str, confirmed: Iterable[Any], rows: Iterable[Any]) -> None:
    lost = sorted({str(message_id) for message_id in confirmed} - set(ids(rows)))
    assert not lost, f"{what}: {len(lost)} are lost, such as {lost[:3]}"


def assert_same(what: str, actual: Iterable[Any], expected: Iterable[Any]) -> None:
    have, want = collections.Counter(actual), collections.Counter(expected)
    if have.items() == want.items():
        return
    missing, extra = list((want - have).elements()), list((have - want).elements())
    raise AssertionError(f"{what}: {len(missing)} missing, such as {missing[:3]}; "
                         f"{len(extra)} too many, such as {extra[:3]}")


def assert_in_key_order(what: str, rows: Iterable[Any]) -> None:
    last: collections.Counter[str] = collections.Counter()
    for row in rows:
        assert row.seq == last[row.key] + 1, f"{what}: {row} follows entry {last[row.key]} of its key"
        last[row.key] = row.seq


def check_messages(db: Connection, entries: list[Any]) -> list[Any]:
    messages = db.bulk(MESSAGES)
    assert_same("messages", [message[:4] for message in messages], [tuple(entry) for entry in entries])
    assert_in_key_order("messages", messages)
    last_offset: dict[int, int] = {}
    for message in messages:
        assert message.queue_offset > last_offset.get(message.queue, -1), f"offsets go back at {message}"
        last_offset[message.queue] = message.queue_offset
    return messages


def check_lookups(db: Connection, entries: list[Any]) -> None:
    found = db.bulk("SELECT k.key, m.id FROM ledger_keys k, mq_find_key('ledger', k.key, max_messages => NULL) m")
    assert_same("found by key", [tuple(row) for row in found], [(entry.key, entry.id) for entry in entries])
    sample = entries[::len(entries) // LOOKUP_SAMPLE + 1]
    found = db.bulk("""SELECT ARRAY(SELECT id FROM mq_find_key('ledger', e.key || '/' || e.seq)) AS by_extra_key,
                              ARRAY(SELECT id FROM mq.ledger WHERE id = e.id) AS by_id
                       FROM json_to_recordset(%s) e (key text, seq bigint, id uuid)""",
                    [json.dumps([entry._asdict() for entry in sample])])
    for entry, row in zip(sample, found, strict=True):
        assert row.by_extra_key == row.by_id == [entry.id], f"{entry}: found {row}"


def check_consumed(db: Connection, messages: list[Any]) -> None:
    """What was copied is exactly what the group has passed."""
    consumed = db.bulk("SELECT key, seq, id, queue, queue_offset FROM ledger_consumed ORDER BY n")
    assert_in_key_order("consumed", consumed)
    positions = dict(db.rows("SELECT queue, next_offset FROM mq_offsets "
                             "WHERE topic = 'ledger' AND consumer_group = 'copier'"))
    passed = [message for message in messages if message.queue_offset < positions.get(message.queue, 0)]

    # A pull that only skips failed sends claims no queue, so another can pass it before it rolls back.
    at_failed_send = positions.items() - {(message.queue, message.queue_offset) for message in messages}
    beyond = [message for queue, position in at_failed_send for message in messages
              if message.queue == queue and message.queue_offset > position]
    if set(ids(beyond)) & set(ids(consumed)):
        unread = set(ids(db.bulk("SELECT id FROM mq_peek('ledger', 'copier', %s)", [len(messages)])))
        passed += [message for message in beyond if message.id not in unread]
    assert_same("consumed", [(row.id, row.queue, row.queue_offset) for row in consumed],
                [(message.id, message.queue, message.queue_offset) for message in passed])
