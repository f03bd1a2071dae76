"""The ledger, plus a topic of jobs that are delayed, prepared, leased, acknowledged and retried.

As in the ledger, every step leaves a row in the transaction that takes it, so
any copy of the cluster can be checked. This checker also allows for retention.
"""

import collections
import contextlib
import random
import uuid
from typing import Any, Iterator, Optional

from harness import Cluster, Connection, Ledger, wait_until
from harness.ledger import (ENTRIES, MESSAGES, assert_in_key_order, assert_kept, assert_same, check_consumed,
                            check_lookups, ids)

MAX_ATTEMPTS = 4

SCHEMA = f"""
CREATE TABLE jobs_sent (id uuid PRIMARY KEY, body text, due_at timestamptz);
CREATE TABLE jobs_delivered (id uuid, attempt int, body text, queue int, queue_offset bigint, at timestamptz);
CREATE TABLE jobs_done (id uuid, attempt int);
SELECT mq_create_topic('jobs', 2);
SELECT mq_subscribe('jobs', 'workers', max_attempts => {MAX_ATTEMPTS}, retry_delays => '{{20 ms, 100 ms}}');

CREATE FUNCTION jobs_send(delay_s float8) RETURNS uuid LANGUAGE plpgsql AS $$
DECLARE sent uuid;
BEGIN
    INSERT INTO jobs_sent
    SELECT mq_send('jobs', body, deliver_at => due_at), body, due_at
    FROM (SELECT repeat(md5(random()::text), 8) AS body, clock_timestamp() + delay_s * interval '1 s' AS due_at) job
    RETURNING id INTO sent;
    RETURN sent;
END $$;

CREATE FUNCTION jobs_lease(batch int, lease_s float8) RETURNS TABLE (id uuid, attempt int) LANGUAGE plpgsql AS $$
#variable_conflict use_column
BEGIN
    RETURN QUERY INSERT INTO jobs_delivered
    SELECT id, attempt, body, queue, queue_offset, clock_timestamp()
    FROM mq_pull('jobs', 'workers', batch, lease => lease_s * interval '1 s')
    RETURNING id, attempt;
END $$;

CREATE FUNCTION jobs_ack(id uuid, attempt int) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO jobs_done SELECT id, attempt WHERE mq_ack('jobs', 'workers', id, attempt);
END $$;
"""

REMOVAL = """
SELECT mq_drop_topic('ledger'), mq_drop_topic('jobs');
DROP TABLE ledger, ledger_keys, ledger_consumed, ledger_skew, jobs_sent, jobs_delivered, jobs_done;
DROP FUNCTION ledger_write, ledger_consume, jobs_send, jobs_lease, jobs_ack;
"""

# Of the messages that a table shows as consumed, those before their queue's start.
EXPIRED = """SELECT DISTINCT c.* FROM {} c JOIN mq_queues q USING (queue)
             WHERE q.topic = %s AND c.queue_offset < q.min_offset"""

FAR_OFF_S = 86400


class MixedLoad(Ledger):
    def __init__(self, cluster: Cluster, **options: Any):
        super().__init__(cluster, **{"producers": 2, "consumers": 1, **options})
        self.steps += [self.send_job, self.work]
        self.confirmed_jobs: set[Any] = set()
        self.may_have_expired = False

    def create(self) -> "MixedLoad":
        super().create()
        self.cluster.execute(SCHEMA, dbname=self.dbname)
        # These two stay pending for good, so retention has to carry them forward.
        with self.cluster.connect(self.dbname) as db:
            self.confirmed_jobs.update(db.value("SELECT jobs_send(%s)", [delay]) for delay in (FAR_OFF_S, None))
            job = db.row("SELECT * FROM jobs_lease(1, 60)")
            assert db.value("SELECT mq_nack('jobs', 'workers', %s, dead => true)", [job.id])
        return self

    def drop(self) -> None:
        self.cluster.execute(REMOVAL, dbname=self.dbname)

    @contextlib.contextmanager
    def expiring(self) -> Iterator[None]:
        """Inside the block, files go as soon as they are consumed and a second old."""
        self.may_have_expired = True
        self.cluster.configure({"mqstore.retention": "1s"})
        yield
        self.cluster.configure({"mqstore.retention": None})
        # Returns only when a pass that began under the old setting has ended too.
        self.cluster.execute("SELECT mq_expire()", dbname=self.dbname)

    def forget_confirmations(self) -> None:
        """For after a failover to an asynchronous standby, which may lack the last commits."""
        self.confirmed.clear()
        self.confirmed_jobs.clear()

    # The workload

    def send_job(self, db: Connection, rng: random.Random) -> None:
        if rng.random() < 0.2:
            self.finish_prepared(db, rng)
            return
        db.execute("BEGIN")
        sent = [db.value("SELECT jobs_send(%s)", [rng.choice([None, rng.random() / 2])])
                for _ in range(rng.randint(1, 2))]
        ending = rng.choices(["COMMIT", "ROLLBACK", f"PREPARE TRANSACTION '{uuid.uuid4()}'"], [5, 1, 3])[0]
        if ending.startswith("PREPARE") and db.value("SELECT count(*) FROM pg_prepared_xacts") >= 4:
            ending = "COMMIT"
        db.execute(ending)
        if ending == "COMMIT":
            self.confirmed_jobs.update(sent)

    def finish_prepared(self, db: Connection, rng: random.Random, share: float = 0.5) -> None:
        """Leaves a transaction whose name begins with "own " to whoever prepared it."""
        for gid in db.column("SELECT gid FROM pg_prepared_xacts WHERE database = current_database() "
                             "AND gid !~ '^own '"):
            if rng.random() < share:
                db.execute(f"{'COMMIT' if rng.random() < 0.7 else 'ROLLBACK'} PREPARED '{gid}'")
                self.counts["prepared"] += 1

    def work(self, db: Connection, rng: random.Random) -> None:
        with db.transaction(force_rollback=rng.random() < 0.1):
            jobs = db.rows("SELECT * FROM jobs_lease(%s, %s)", [rng.randint(1, 8), rng.uniform(0.01, 0.3)])
        with db.transaction(force_rollback=rng.random() < 0.1):
            for job in jobs:
                fate = rng.choices(["ack", "nack", "abandon"], [6, 3, 1])[0]
                if fate == "ack":
                    db.execute("SELECT jobs_ack(%s, %s)", job)
                elif fate == "nack":
                    db.execute("SELECT mq_nack('jobs', 'workers', %s, attempt => %s)", job)
                self.counts[fate] += 1
        if not jobs:
            self._stopping.wait(0.02)

    # The checker

    def check(self, cluster: Optional[Cluster] = None, *, durable: bool = True, drain: bool = True) -> int:
        with self._session(cluster or self.cluster) as db:
            in_recovery = db.value("SELECT pg_is_in_recovery()")
            entries = self._check_all(db, in_recovery)
            if durable:
                assert_kept("confirmed commits", self.confirmed, entries)
                assert_kept("confirmed jobs", self.confirmed_jobs, db.bulk("SELECT id FROM jobs_sent"))
            if drain and not in_recovery:
                self._drain(db)
                self._check_all(db, in_recovery)
                assert_same("consumed", ids(db.bulk("SELECT id FROM ledger_consumed")), ids(entries))
            damage = db.rows("SELECT * FROM mq_verify()")
            assert not damage, damage[:5]
        return len(entries)

    def _check_all(self, db: Connection, in_recovery: bool) -> list[Any]:
        entries = self._check_ledger(db)
        self._check_jobs(db, in_recovery)
        return entries

    def _expired(self, db: Connection, table: str, topic: str) -> list[Any]:
        return db.bulk(EXPIRED.format(table), [topic]) if self.may_have_expired else []

    def _check_ledger(self, db: Connection) -> list[Any]:
        entries = db.bulk(ENTRIES)
        expired = sorted(self._expired(db, "ledger_consumed", "ledger"))
        expired_ids = set(ids(expired))
        kept = [entry for entry in entries if entry.id not in expired_ids]
        messages = db.bulk(MESSAGES)
        assert_same("messages", [message[:4] for message in messages], [tuple(entry) for entry in kept])
        assert_in_key_order("messages", expired + messages)
        check_lookups(db, kept)
        check_consumed(db, expired + messages)
        return entries

    def _check_jobs(self, db: Connection, in_recovery: bool) -> None:
        sent = {job.id: job for job in db.bulk("SELECT * FROM jobs_sent")}
        self._check_jobs_arrive(db, sent, in_recovery)

        attempts = collections.defaultdict(list)
        for delivery in db.bulk("SELECT d.*, d.at < s.due_at AS early FROM jobs_delivered d "
                                "LEFT JOIN jobs_sent s USING (id) ORDER BY attempt"):
            job = sent.get(delivery.id)
            assert job and job.body == delivery.body, f"{delivery} was never sent"
            assert not delivery.early, f"{delivery} came before {job.due_at}"
            attempts[job.id].append(delivery.attempt)
        for job_id, numbers in attempts.items():
            assert numbers == list(range(1, MAX_ATTEMPTS + 1))[:len(numbers)], f"{job_id} had attempts {numbers}"

        done = db.bulk("SELECT * FROM jobs_done")
        for ack in done:
            assert attempts[ack.id][-1:] == [ack.attempt], f"{ack}, but it had attempts {attempts[ack.id]}"
        pending = db.bulk("SELECT id, body FROM mq_pending('jobs', 'workers') WHERE state <> 'delayed'")
        assert_same("jobs done or pending", ids(done + pending), list(attempts))
        assert all(job.body == sent[job.id].body for job in pending)

    def _check_jobs_arrive(self, db: Connection, sent: dict[Any, Any], in_recovery: bool) -> None:
        """Every job is in the topic once, or still delayed. The worker may be moving some meanwhile."""
        expired = set(ids(self._expired(db, "jobs_delivered", "jobs")))
        missing = set(sent)

        def all_found() -> bool:
            delayed = ids(db.bulk("SELECT id FROM mq_pending('jobs') WHERE state = 'delayed'"))
            queued = ids(db.bulk("SELECT id FROM mq_messages('jobs')")) + list(expired)
            assert_same("queued jobs", queued, set(queued) & set(sent))
            assert_same("delayed jobs", delayed, set(delayed) & set(sent))
            missing.difference_update(delayed, queued)
            return not missing

        with contextlib.suppress(TimeoutError):
            wait_until(all_found, timeout=10 if in_recovery else 20)
        assert not missing, f"{len(missing)} jobs are lost, such as {sent[min(missing)]}"

    def _drain(self, db: Connection) -> None:
        self.finish_prepared(db, self._random, share=1)
        while db.value("SELECT ledger_consume(1000)"):
            pass

        def all_finished() -> bool:
            with db.transaction():
                jobs = db.rows("SELECT * FROM jobs_lease(1000, 60)")
            with db.transaction():
                db.cursor().executemany("SELECT jobs_ack(%s, %s)", jobs)
            return not db.value("""SELECT count(*) FROM (
                SELECT id FROM jobs_sent WHERE due_at IS NULL OR due_at < now() + '1 h'
                EXCEPT SELECT id FROM jobs_done EXCEPT SELECT id FROM mq_dead_letters('jobs', 'workers')) open""")

        wait_until(all_finished, "every job to be done or dead")
