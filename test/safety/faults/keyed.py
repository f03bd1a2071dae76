"""Workers who share a topic's queues, in a plain group, one ordered by key and one with limits, and the check.

Every delivery, and every answer that returned true, is a row of `keyed_log`. A row is numbered while its
transaction holds the message, so the numbers give the order of whatever could conflict.
"""

import collections
import contextlib
import math
import random
from typing import Any

import psycopg

from harness import Connection, wait_until
from harness.ledger import assert_same, ids

GROUPS = ["plain", "by_key", "limited"]
MAX_LEASED = 6
MAX_PER_KEY = 2
RATE = 400
RATE_PER_KEY = 100

SCHEMA = """
CREATE TABLE keyed_sent (id uuid);
CREATE TABLE keyed_log (n bigserial PRIMARY KEY, consumer_group text, event text, id uuid, attempt bigint, key text,
                        queue_offset bigint, pull uuid, at float8, leased_until float8);
SELECT mq_create_topic('keyed', 2);
SELECT mq_subscribe('keyed', name, tags => '{work}', max_attempts => 1000, retry_delays => '{5 ms}')
FROM unnest('{plain, by_key, limited}'::text[]) name;
SELECT mq_alter_group('keyed', 'by_key', 'ordered_by_key', true);
""" + f"""
SELECT mq_alter_group('keyed', 'limited', setting, value)
FROM (VALUES ('max_leased', '{MAX_LEASED}'), ('max_per_key', '{MAX_PER_KEY}'), ('rate', '{RATE}/s'),
             ('rate_per_key', '{RATE_PER_KEY}/s'), ('share_queues', 'true')) limits (setting, value);
""" + """
-- A few keys are busy, some messages have none, and some are for no group.
CREATE FUNCTION keyed_send(messages int, keys int) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    WITH sent AS (
        SELECT tag, mq_send('keyed', 'job', tag => tag,
                            key => CASE WHEN random() < 0.9 THEN floor(keys * random() ^ 2)::int END) AS id
        FROM (SELECT CASE WHEN random() < 0.85 THEN 'work' END AS tag FROM generate_series(1, messages)) job)
    INSERT INTO keyed_sent SELECT id FROM sent WHERE tag = 'work';
END $$;

CREATE FUNCTION keyed_pull(name text, batch int, lease_s float8) RETURNS keyed_log[] LANGUAGE plpgsql AS $$
DECLARE
    this_pull uuid := gen_random_uuid();
    began float8 := date_part('epoch', clock_timestamp());
    jobs keyed_log[];
BEGIN
    WITH logged AS (
        INSERT INTO keyed_log (consumer_group, event, id, attempt, key, queue_offset, pull, at, leased_until)
        SELECT name, 'delivery', id, attempt, key, queue_offset, this_pull, date_part('epoch', clock_timestamp()),
               began + lease_s
        FROM mq_pull('keyed', name, batch, lease => lease_s * interval '1 s')
        RETURNING keyed_log AS job)
    SELECT coalesce(array_agg(job), '{}') INTO jobs FROM logged;
    RETURN jobs;
END $$;

-- "keep" is what a worker does in place of an ack, with a message that it has pulled without a lease.
CREATE FUNCTION keyed_answer(job keyed_log, answer text) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO keyed_log (consumer_group, event, id, attempt, at)
    SELECT job.consumer_group, answer, job.id, job.attempt, date_part('epoch', clock_timestamp())
    WHERE CASE answer WHEN 'keep' THEN true
                      WHEN 'ack' THEN mq_ack('keyed', job.consumer_group, job.id, job.attempt)
                      WHEN 'release' THEN mq_release('keyed', job.consumer_group, job.id, attempt => job.attempt)
                      ELSE mq_nack('keyed', job.consumer_group, job.id, attempt => job.attempt, dead => answer = 'bury')
          END;
    RETURN FOUND;
END $$;

CREATE FUNCTION keyed_choose(success text) RETURNS text LANGUAGE sql AS $$
    SELECT (ARRAY['bury', 'nack', 'release', success])[width_bucket(random(), '{0, 0.02, 0.12, 0.22}'::float8[])]
$$;

-- An operator looks at what comes next, and hurries or gives up a retry.
CREATE FUNCTION keyed_operate(name text) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    finished uuid[];
    shown uuid[];
    chosen uuid;
    dead boolean := random() < 0.2;
BEGIN
    -- A transaction's rows show a moment before its pulls are over, which they are when it lets go of its locks.
    finished := ARRAY(SELECT id FROM keyed_log
                      WHERE consumer_group = name AND event IN ('ack', 'keep', 'bury', 'give_up')
                        AND xmin NOT IN (SELECT transactionid FROM pg_locks WHERE locktype = 'transactionid'));
    shown := ARRAY(SELECT id FROM mq_peek('keyed', name));
    ASSERT NOT shown && finished, format('mq_peek shows %s, of which %s has finished one', shown, name);
    ASSERT cardinality(shown) = (SELECT count(DISTINCT id) FROM unnest(shown) id), 'mq_peek shows a message twice';

    SELECT id INTO chosen FROM keyed_log WHERE consumer_group = name AND event = 'nack' ORDER BY n DESC LIMIT 1;
    IF FOUND AND mq_retry('keyed', name, chosen, dead => dead) THEN
        INSERT INTO keyed_log (consumer_group, event, id, at)
        VALUES (name, CASE WHEN dead THEN 'give_up' ELSE 'hurry' END, chosen, date_part('epoch', clock_timestamp()));
    END IF;
END $$;

CREATE PROCEDURE keyed_work(name text, INOUT pulled int) LANGUAGE plpgsql AS $$
DECLARE
    lease_s float8 := CASE WHEN random() < 0.8 THEN 0.002 + random() ^ 2 / 5 END;
    jobs keyed_log[];
    job keyed_log;
    answer text;
    stopped_keys text[] := '{}';
BEGIN
    IF random() < 0.1 THEN
        -- Answer somebody's recent delivery, which may be stale.
        SELECT * INTO job FROM keyed_log WHERE event = 'delivery' ORDER BY n DESC OFFSET random() * 10 LIMIT 1;
        PERFORM keyed_answer(job, keyed_choose('ack')) WHERE FOUND;
        COMMIT;
    END IF;
    IF random() < 0.1 THEN
        PERFORM keyed_operate(name);
        COMMIT;
    END IF;
    IF random() < 0.1 THEN
        BEGIN
            PERFORM keyed_answer(undone, keyed_choose('keep')) FROM unnest(keyed_pull(name, 2, lease_s)) undone;
            PERFORM pg_sleep(0.001);
            RAISE division_by_zero;
        EXCEPTION WHEN division_by_zero THEN
        END;
    END IF;

    jobs := keyed_pull(name, ceil(random() ^ 2 * 8)::int, lease_s);
    pulled := cardinality(jobs);
    PERFORM pg_sleep(0.002) WHERE random() < 0.3;
    IF lease_s IS NOT NULL AND random() < 0.1 THEN
        ROLLBACK;
        RETURN;
    ELSIF lease_s IS NOT NULL THEN
        COMMIT;
    END IF;

    FOREACH job IN ARRAY jobs LOOP
        CONTINUE WHEN name = 'by_key' AND job.key = ANY (stopped_keys);
        answer := keyed_choose(CASE WHEN lease_s IS NULL THEN 'keep' ELSE 'ack' END);
        EXIT WHEN answer = 'ack' AND random() < 0.05;
        IF NOT keyed_answer(job, answer) OR answer NOT IN ('ack', 'keep') THEN
            stopped_keys := stopped_keys || job.key;
        END IF;
    END LOOP;
    IF random() < 0.1 THEN
        ROLLBACK;
    END IF;
END $$;
"""
REMOVAL = """
SELECT mq_drop_topic('keyed');
DROP ROUTINE keyed_send, keyed_pull, keyed_answer, keyed_choose, keyed_operate, keyed_work;
DROP TABLE keyed_sent, keyed_log;
"""

UNDELIVERED = "SELECT id FROM keyed_sent EXCEPT SELECT id FROM keyed_log WHERE consumer_group = %(name)s"
UNFINISHED = f"{UNDELIVERED} AND event IN ('ack', 'keep', 'bury', 'give_up')"
UNREAD = """SELECT id FROM mq_messages('keyed') JOIN mq_offsets USING (queue)
            WHERE mq_offsets.topic = 'keyed' AND consumer_group = %(name)s AND queue_offset >= next_offset"""


def work(db: Connection, rng: random.Random, names: list[str], keys: int) -> int:
    """One pull and its answers. Whoever finds nothing may send more, unless much is waiting behind its keys."""
    pulled = 0
    # A nack waits for the later messages of its key, which a rival with a stale batch may hold.
    with contextlib.suppress(psycopg.errors.DeadlockDetected):
        pulled = db.value("CALL keyed_work(%s, NULL)", [rng.choice(names)])
    if not pulled and rng.random() < 0.5:
        db.execute("SELECT keyed_send(%s, %s) FROM mq_groups WHERE topic = 'keyed' AND consumer_group = ANY (%s) "
                   "HAVING max(lag) < %s", [rng.randint(1, 2 * keys), keys, names, 20 * keys])
    elif not pulled:
        db.execute("SELECT mq_wait_any('{keyed}', %s, '5 ms')", [rng.choice(names)])
    return pulled


def drain(db: Connection, names: list[str]) -> None:
    def all_finished(name: str) -> bool:
        # A wait that overlooked a job would leave it unfinished.
        while db.value("SELECT mq_wait_any('{keyed}', %s, '20 ms')", [name]) and db.rows(
                "SELECT keyed_answer(job, 'ack') FROM unnest(keyed_pull(%s, 10000, 60)) job", [name]):
            pass
        return not db.rows(UNFINISHED, {"name": name})

    for name in names:
        wait_until(lambda: all_finished(name), f"the group {name} to finish every job")


def may_have_run_out(delivery: Any, later: Any) -> bool:
    """Such a lease counts against no limit, is not put back by a nack, and can still be acknowledged."""
    return bool(delivery.leased_until and later.at and delivery.leased_until <= later.at)


class Meter:
    """Of the deliveries that one rate applies to."""

    def __init__(self, per_second: int) -> None:
        self.per_second = per_second
        self.debt = self.last_at = 0.0

    def allows(self, row: Any) -> bool:
        # A restart grants another burst, rows are logged a little after their pulls, and the clock may be set back.
        elapsed = row.at - self.last_at if row.at > self.last_at - 0.1 else math.inf
        self.debt = max(self.debt - self.per_second * elapsed, 0) + 1
        self.last_at = row.at
        return self.debt <= 2 * self.per_second / 10 + MAX_LEASED


class Replay:
    """Of one group. `counts` has its events, and how often a lease ran out or a message was put back."""

    def __init__(self, by_key: bool, is_limited: bool = False) -> None:
        self.by_key = by_key
        self.is_limited = is_limited
        self.meter = Meter(RATE)
        self.key_meters: dict[str, Meter] = collections.defaultdict(lambda: Meter(RATE_PER_KEY))
        self.open: dict[str, Any] = {}  # the last delivery of each message that is not finished
        self.in_hand: set[str] = set()
        self.finished: set[str] = set()
        self.dead: set[str] = set()
        self.late_acks: set[tuple[str, int]] = set()  # the leases that had run out when an operator gave them up
        self.reached: dict[str, int] = {}
        self.counts: collections.Counter[str] = collections.Counter()

    def add(self, row: Any) -> None:
        self.counts[row.event] += 1
        if row.event == "delivery":
            self._deliver(row)
        elif row.event in ("hurry", "give_up"):
            self._retry(row)
        elif row.event == "ack" and (row.id, row.attempt) in self.late_acks:
            self.late_acks.remove((row.id, row.attempt))
            self.dead.remove(row.id)
        else:
            self._answer(row)

    def _with_its_key(self, row: Any) -> list[Any]:
        return [other for other in self.open.values() if other.key == row.key] if self.by_key and row.key else []

    def _deliver(self, row: Any) -> None:
        assert row.id not in self.finished, f"{row} came after it was finished"
        last = self.open.get(row.id)
        assert row.attempt == (last.attempt + 1 if last else 1), f"{row} has the wrong attempt after {last}"
        if row.id in self.in_hand:
            assert last.leased_until and row.at >= last.leased_until, f"{row} came while {last} was in hand"
            self.counts["expiry"] += 1
        if self.by_key and row.key and not last:
            assert row.queue_offset > self.reached.get(row.key, -1), f"{row} was overtaken"
            self.reached[row.key] = row.queue_offset
        for other in self._with_its_key(row):
            assert other.queue_offset >= row.queue_offset or other.pull == row.pull, f"{row} overtook {other}"
        self.open[row.id] = row
        self.in_hand.add(row.id)
        if self.is_limited:
            self._check_limits(row)

    def _check_limits(self, row: Any) -> None:
        others = [self.open[other] for other in self.in_hand - {row.id}]
        out = [row, *(other for other in others if not may_have_run_out(other, row))]
        assert len(out) <= MAX_LEASED, f"{out} passed max_leased"
        with_its_key = [other for other in out if row.key and other.key == row.key]
        assert len(with_its_key) <= MAX_PER_KEY, f"{with_its_key} passed max_per_key"
        for other in with_its_key:
            assert other.leased_until or other.pull == row.pull, f"{row} came during the open pull of {other}"
        assert self.meter.allows(row), f"{row} passed the rate"
        assert not row.key or self.key_meters[row.key].allows(row), f"{row} passed rate_per_key"

    def _retry(self, row: Any) -> None:
        last = self.open.get(row.id)
        assert last and (row.id not in self.in_hand or may_have_run_out(last, row)), f"{row} was not retrying: {last}"
        if row.event == "give_up":
            del self.open[row.id]
            if row.id in self.in_hand:
                self.in_hand.remove(row.id)
                self.late_acks.add((row.id, last.attempt))
            self.finished.add(row.id)
            self.dead.add(row.id)

    def _answer(self, row: Any) -> None:
        last = self.open.get(row.id)
        assert row.id in self.in_hand and row.attempt == last.attempt, f"{row} ended no lease; the last was {last}"
        self.in_hand.remove(row.id)
        if row.event not in ("ack", "keep"):
            later = {other.id for other in self._with_its_key(last)
                     if other.queue_offset > last.queue_offset and not may_have_run_out(other, row)}
            self.counts["put_back"] += len(later & self.in_hand)
            self.in_hand -= later
        if row.event not in ("nack", "release"):
            del self.open[row.id]
            self.finished.add(row.id)
        if row.event == "bury":
            self.dead.add(row.id)


def check(db: Connection) -> collections.Counter[str]:
    """When no worker is running. Returns what happened how often, such as "by_key_release"."""
    counts: collections.Counter[str] = collections.Counter()
    for name in GROUPS:
        replay = Replay(name == "by_key", name == "limited")
        for row in db.bulk("SELECT * FROM keyed_log WHERE consumer_group = %s ORDER BY n", [name]):
            replay.add(row)
        assert_same(f"pending in {name}", ids(db.bulk("SELECT id FROM mq_pending('keyed', %s)", [name])),
                    [*replay.open, *replay.dead])
        skipped = db.column(f"{UNDELIVERED} EXCEPT {UNREAD}", {"name": name})
        assert not skipped, f"{name} skipped {skipped[:3]}"
        counts.update({f"{name}_{event}": count for event, count in replay.counts.items()})
    return +counts
