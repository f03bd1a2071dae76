"""Reminders that rivals send once, cancel and move just as they fall due.

Every call that took effect is a row of `reminders`, numbered while its transaction holds the id. Replaying the rows
gives what the topic, which keeps everything, must have.
"""

import collections
import contextlib
import random
import uuid
from typing import Any

import psycopg

from harness import Connection, wait_until
from harness.ledger import assert_same

FAR_OFF_S = 86400
MAX_PREPARED = 4

SCHEMA = """
CREATE TABLE reminders (n bigserial, event text, id uuid, body text, due_at timestamptz);
SELECT mq_create_topic('reminders', 2);
SELECT mq_alter_topic('reminders', 'retention', 'forever'::text);

-- The keys in use move on, so that each is competed for by a few transactions.
CREATE SEQUENCE reminders_turn OWNED BY reminders.n;

CREATE FUNCTION reminders_call(event text, dedup_key text, delay_s float8) RETURNS boolean LANGUAGE plpgsql
SET lock_timeout = '200 ms' AS $$
DECLARE
    due timestamptz := clock_timestamp() + delay_s * interval '1 s';
    content text := md5(random()::text);
BEGIN
    IF NOT (CASE event WHEN 'send' THEN mq_send_once('reminders', dedup_key, content, deliver_at => due) IS NOT NULL
                       WHEN 'cancel' THEN mq_cancel('reminders', mq_id(dedup_key))
                       ELSE mq_reschedule('reminders', mq_id(dedup_key), deliver_at => due) END) THEN
        RETURN false;
    END IF;
    INSERT INTO reminders (event, id, body, due_at) VALUES (event, mq_id(dedup_key), content, due);
    RETURN true;
END $$;
"""
REMOVAL = "SELECT mq_drop_topic('reminders'); DROP FUNCTION reminders_call; DROP TABLE reminders"


def work(db: Connection, rng: random.Random, counts: collections.Counter[str]) -> None:
    """One transaction on one key. Its rival may be prepared, and is then waited for only briefly."""
    key = db.value("SELECT (nextval('reminders_turn') / 4 + %s)::text", [rng.randrange(2)])
    events = rng.choices(["send", "cancel", "reschedule"], [4, 2, 2], k=rng.randint(1, 3))
    endings = ["COMMIT"] * 5 + ["ROLLBACK"]
    if set(events) == {"send"} and db.value("SELECT count(*) FROM pg_prepared_xacts") < MAX_PREPARED:
        endings += [f"PREPARE TRANSACTION '{uuid.uuid4()}'"] * 2
    db.execute("BEGIN")
    for event in events:
        delay_s = rng.choices([0, rng.random() / 5, FAR_OFF_S], [1, 6, 1])[0]
        with contextlib.suppress(psycopg.errors.LockNotAvailable), db.transaction(force_rollback=rng.random() < 0.1):
            took = db.value("SELECT reminders_call(%s, %s, %s)", [event, key, delay_s])
            counts[f"reminder_{event}" if took else f"reminder_vain_{event}"] += 1
    db.execute(rng.choice(endings))


def replay(rows: list[Any]) -> dict[Any, Any]:
    kept = {}
    for row in rows:
        assert (row.id in kept) == (row.event != "send"), f"{row} took effect after {kept.get(row.id)}"
        if row.event == "cancel":
            del kept[row.id]
        else:
            kept[row.id] = row._replace(body=kept.get(row.id, row).body)
    return kept


def check(db: Connection) -> None:
    """The worker may be moving some meanwhile, so each has to be seen in one of several looks."""
    rows = db.bulk("SELECT *, extract(epoch FROM due_at) AS due FROM reminders ORDER BY n")
    kept = replay(rows)
    missing = set(kept)

    def all_found() -> bool:
        delayed = db.bulk("SELECT id, body, extract(epoch FROM due_at) AS due FROM mq_pending('reminders')")
        queued = db.bulk("SELECT id, body, extract(epoch FROM stored_at) AS at FROM mq.reminders")
        for found in (delayed, queued):
            assert_same("reminders", [message[:2] for message in found],
                        {(message.id, kept[message.id].body) for message in found if message.id in kept})
            missing.difference_update(message.id for message in found)
        wrong = ([message for message in delayed if message.due != kept[message.id].due] +
                 [message for message in queued if message.at < kept[message.id].due])
        assert not wrong, f"{wrong[0]} is not due as {kept[wrong[0].id]} says"
        return not missing

    with contextlib.suppress(TimeoutError):
        wait_until(all_found, timeout=20)
    assert not missing, f"{len(missing)} reminders are lost, such as {kept[min(missing)]}"

    unindexed = db.bulk("""SELECT id FROM mq_pending('reminders') p WHERE due_at > now() + '1 h'
                           AND ARRAY(SELECT state FROM mq_trace('reminders', p.id)) <> ARRAY['delayed']""")
    assert not unindexed, f"mq_trace does not find {unindexed[:3]} once"
