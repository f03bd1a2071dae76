"""A topic whose messages are deleted, erased and truncated while they are delayed, leased, retried and dead.

A table has a row for each message that should exist, and changes in the same transactions.
"""

import contextlib
import random
from typing import Any

from harness import Connection, wait_until
from harness.ledger import assert_same

SCHEMA = """
CREATE TABLE people (id uuid PRIMARY KEY, key text);
CREATE TABLE people_wrong (what text);
SELECT mq_create_topic('people', 2), mq_alter_topic('people', 'retention', 'forever');
SELECT mq_subscribe('people', 'mailer', max_attempts => 3, retry_delays => '{20 ms}');

CREATE FUNCTION people_change(how text, person text) RETURNS void LANGUAGE plpgsql AS $$
DECLARE counted bigint; expected bigint;
BEGIN
    LOCK people IN EXCLUSIVE MODE;
    IF how = 'send' THEN
        INSERT INTO people
        SELECT mq_send('people', repeat(person, 300), key => person, delay => delay), person
        FROM unnest('{0, 0, 0, 30 ms, 200 ms, 1 day}'::interval[]) delay;
    ELSIF how = 'delete' THEN
        WITH gone AS (DELETE FROM mq.people WHERE key = person AND random() < 0.7 RETURNING id),
             rows AS (DELETE FROM people WHERE id IN (TABLE gone) RETURNING id)
        SELECT (SELECT count(*) FROM gone), (SELECT count(*) FROM rows) INTO counted, expected;
    ELSIF how = 'erase' THEN
        counted := mq_erase('people', person);
        DELETE FROM people WHERE key = person;
        GET DIAGNOSTICS expected = ROW_COUNT;
    ELSE
        TRUNCATE mq.people;
        DELETE FROM people;
    END IF;
    INSERT INTO people_wrong SELECT format('%s removed %s of %s', how, counted, expected) WHERE counted <> expected;
END $$;

-- The pull and the look at the table have one snapshot.
CREATE FUNCTION people_mail(lease interval) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    WITH pulled AS MATERIALIZED (
        SELECT id, CASE WHEN random() < 0.5 THEN mq_nack('people', 'mailer', id, attempt => attempt) END
        FROM mq_pull('people', 'mailer', 4, lease))
    INSERT INTO people_wrong SELECT 'delivered ' || id FROM pulled WHERE id NOT IN (SELECT id FROM people);
END $$;
"""
REMOVAL = """
SELECT mq_drop_topic('people');
DROP FUNCTION people_change, people_mail;
DROP TABLE people, people_wrong;
"""

WEIGHTS = {"send": 10, "delete": 4, "erase": 4, "truncate": 1}

POINTS = ["remove_after_take", "commit_before", "commit_after", "verdict_before", "verdict_after"]

# Reaches each of those.
ROUND = "BEGIN; SELECT people_change('send', 'a'); COMMIT; SELECT people_change('erase', 'a')"


def change(db: Connection, rng: random.Random, counts: Any) -> None:
    with db.transaction(force_rollback=rng.random() < 0.15):
        for how in rng.choices(list(WEIGHTS), list(WEIGHTS.values()), k=rng.randint(1, 3)):
            with db.transaction(force_rollback=rng.random() < 0.15):
                db.execute("SELECT people_change(%s, %s)", [how, rng.choice("abcde")])
            counts[f"people_{how}"] += 1


def mail(db: Connection, rng: random.Random) -> None:
    with db.transaction(force_rollback=rng.random() < 0.1):
        db.execute("SELECT people_mail(%s)", [rng.choice([None, "50 ms", "1 h"])])


def check(db: Connection) -> None:
    """No removed message is back, and no other has gone. Delays may be firing meanwhile."""
    assert_same("wrong removals", db.column("TABLE people_wrong"), [])
    kept = set(db.column("SELECT id FROM people"))
    missing = set(kept)

    def all_found() -> bool:
        pending = db.rows("SELECT id, state FROM mq_pending('people')")
        queued = db.column("SELECT id FROM mq.people")
        assert_same("people's pending messages", {row.id for row in pending} - kept, [])
        assert_same("people's messages", queued, set(queued) & kept)
        missing.difference_update(queued, (row.id for row in pending if row.state == "delayed"))
        return not missing

    with contextlib.suppress(TimeoutError):
        wait_until(all_found, timeout=10)
    assert_same("people's lost messages", missing, [])
    assert db.column("SELECT expired_unread FROM mq_groups WHERE topic = 'people'") == [0]
