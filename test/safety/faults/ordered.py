"""An ordered group on the topic of jobs: its members, and the check of its order and its attempts.

Every delivery, and every ack or nack that returned true, is a row of `line`. A row is numbered while its
transaction holds the message, so the numbers give the order of whatever could conflict.
"""

import collections
import random
from typing import Any

from harness import Connection, wait_until
from harness.ledger import assert_same, ids

from .keyed import may_have_run_out

SCHEMA = """
CREATE TABLE line (n bigserial, event text, id uuid, attempt int, queue int, queue_offset bigint,
                   xact xid8 DEFAULT pg_current_xact_id(),
                   at float8 DEFAULT date_part('epoch', clock_timestamp()), leased_until float8);
SELECT mq_subscribe('jobs', 'line', ordered => true, max_attempts => 1000, retry_delays => '{5 ms}');

CREATE FUNCTION line_lease(batch int, lease_s float8) RETURNS TABLE (id uuid, attempt int) LANGUAGE plpgsql AS $$
#variable_conflict use_column
BEGIN
    RETURN QUERY INSERT INTO line (event, id, attempt, queue, queue_offset, leased_until)
    SELECT 'delivery', id, attempt, queue, queue_offset, date_part('epoch', now()) + lease_s
    FROM mq_pull('jobs', 'line', batch, lease => lease_s * interval '1 s')
    RETURNING id, attempt;
END $$;

CREATE FUNCTION line_answer(event text, id uuid, attempt int) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO line (event, id, attempt) SELECT event, id, attempt
    WHERE CASE event WHEN 'ack' THEN mq_ack('jobs', 'line', id, attempt)
                     ELSE mq_nack('jobs', 'line', id, attempt => attempt) END;
    RETURN FOUND;
END $$;
"""
REMOVAL = "DROP TABLE line; DROP FUNCTION line_lease, line_answer"


def work(db: Connection, rng: random.Random, old_leases: list[Any], counts: collections.Counter[str]) -> bool:
    """Leases a batch and answers it, after one answer to an earlier lease. Returns whether there was a batch."""
    jobs = db.rows("SELECT * FROM line_lease(%s, %s)", [rng.randint(1, 6), rng.uniform(0.02, 0.1)])
    if jobs and old_leases:
        taken = db.value("SELECT line_answer('ack', %s, %s)", rng.choice(old_leases[-3:]))
        counts["late_acks_taken" if taken else "late_acks_refused"] += 1
    for index, job in enumerate(jobs):
        event = rng.choices(["ack", "nack", None], [16, 3, 1])[0]
        if event and db.value("SELECT line_answer(%s, %s, %s)", [event, *job]):
            counts[f"ordered_{event}"] += 1
        if event != "ack":
            old_leases += jobs[index:]
            break
    return bool(jobs)


def drain(db: Connection) -> None:
    def all_acked() -> bool:
        db.execute("SELECT line_answer('ack', id, attempt) FROM line_lease(1000, 60)")
        return not db.value("""SELECT count(*) FROM (
            SELECT id FROM jobs_sent WHERE due_at IS NULL OR due_at < now() + '1 h'
            EXCEPT SELECT id FROM line WHERE event = 'ack') open""")

    wait_until(all_acked, "the ordered group to get every job")


class Replay:
    def __init__(self) -> None:
        self.open: dict[str, Any] = {}  # the last delivery of each message that is not acked
        self.leased: set[str] = set()
        self.acked: set[str] = set()
        self.reached: dict[int, int] = {}

    def _in_queue(self, queue: int) -> list[Any]:
        return [delivery for delivery in self.open.values() if delivery.queue == queue]

    def delivery(self, row: Any) -> None:
        assert row.id not in self.acked, f"{row} came after its ack"
        if last := self.open.get(row.id):
            assert row.attempt > last.attempt and row.queue_offset == last.queue_offset, f"{row} came after {last}"
        else:
            assert row.attempt == 1, f"{row} is the first delivery"
            assert row.queue_offset > self.reached.get(row.queue, -1), f"{row} was overtaken"
            self.reached[row.queue] = row.queue_offset
        for other in self._in_queue(row.queue):
            assert other.queue_offset >= row.queue_offset or other.xact == row.xact, f"{row} overtook {other}"
        self.open[row.id] = row
        self.leased.add(row.id)

    def _end_lease(self, row: Any) -> Any:
        last = self.open.get(row.id)
        assert row.id in self.leased and row.attempt == last.attempt, f"{row} ended no lease; the last was {last}"
        self.leased.remove(row.id)
        return last

    def ack(self, row: Any) -> None:
        self._end_lease(row)
        del self.open[row.id]
        self.acked.add(row.id)

    def nack(self, row: Any) -> None:
        failed = self._end_lease(row)
        self.leased -= {other.id for other in self._in_queue(failed.queue)
                        if other.queue_offset > failed.queue_offset and not may_have_run_out(other, row)}


def check(db: Connection) -> None:
    replay = Replay()
    for row in db.bulk("SELECT * FROM line ORDER BY n"):
        getattr(replay, row.event)(row)
    pending = db.bulk("SELECT id FROM mq_pending('jobs', 'line') WHERE state <> 'delayed'")
    assert_same("pending in the ordered group", ids(pending), list(replay.open))
    skipped = [job for job in db.bulk("SELECT id, queue, queue_offset FROM mq_messages('jobs')")
               if job.queue_offset < replay.reached.get(job.queue, 0)
               and job.id not in replay.acked and job.id not in replay.open]
    assert not skipped, f"the ordered group skipped {skipped[:3]}"
