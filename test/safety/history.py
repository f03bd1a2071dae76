"""A load for the archive: an event store with deletions, a compacted topic, and secrets that expire at once.

The secrets are most of each commitlog file, so the files are cleaned, and whatever else is in them is archived.
"""

from typing import Any

from archive.segment_file import files_with
from harness import Cluster
from harness.ledger import assert_same

SECRET = "s3cr3t"
KEYS = 20

SCHEMA = f"""
CREATE TABLE history_events (id uuid, key text, body text);
CREATE TABLE history_state AS SELECT n::text AS key, 0 AS version FROM generate_series(1, {KEYS}) n;
SELECT mq_create_topic(name, 2) FROM unnest('{{events, state, secrets}}'::text[]) name;
SELECT mq_alter_topic(name, 'retention', '1 year') FROM unnest('{{events, state}}'::text[]) name;
SELECT mq_send('state', '0', key => key) FROM history_state;

-- Not in SQL, which would take the later statements' locks before the first.
CREATE FUNCTION history_write(secrets int) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    LOCK history_state IN EXCLUSIVE MODE;
    INSERT INTO history_events
    SELECT mq_send('events', body, key => key), key, body
    FROM (SELECT (n % 7)::text AS key, repeat(md5(random()::text), n) AS body FROM generate_series(1, 20) n) event;
    WITH gone AS (DELETE FROM mq.events WHERE key = (SELECT (random() * 6)::int::text) AND random() < 0.1 RETURNING id)
    DELETE FROM history_events WHERE id IN (TABLE gone);
    UPDATE history_state SET version = version + 1
    WHERE CASE WHEN random() < 0.5 THEN mq_send('state', (version + 1)::text, key => key) IS NOT NULL END;
    PERFORM mq_send('secrets', repeat('{SECRET} ', 14000)) FROM generate_series(1, secrets);
END $$;
"""
REMOVAL = """
SELECT mq_drop_topic(name) FROM unnest('{events, state, secrets}'::text[]) name;
DROP FUNCTION history_write;
DROP TABLE history_events, history_state;
"""

START = "SELECT mq_alter_topic('state', 'compact_after', '0'), mq_alter_topic('secrets', 'retention', '1 ms')"
STOP = "SELECT mq_alter_topic('state', 'compact_after', NULL)"

# About a commitlog file.
WRITE = "SELECT history_write(11)"

# The newest secrets first have to outlive their retention.
EXPIRE = "SELECT pg_sleep(0.002), mq_expire()"

# Reaches each of mishaps.ARCHIVE_POINTS.
ROUND = f"BEGIN; {WRITE}; COMMIT; {EXPIRE}"


def check(db: Any) -> None:
    events = db.rows("SELECT id, key, body FROM history_events")
    assert_same("events", db.rows("SELECT id, key, body FROM mq.events"), events)
    assert_same("events by key", db.column("SELECT id FROM mq.events WHERE key = '3'"),
                [event.id for event in events if event.key == "3"])
    assert_same("latest values", db.rows("SELECT DISTINCT ON (key) key, body::int FROM mq.state "
                                         "ORDER BY key, queue_offset DESC"), db.rows("TABLE history_state"))


def assert_erased(cluster: Cluster) -> None:
    found = files_with(cluster.store, SECRET)
    assert not found, f"expired messages are still in {found}"


def check_at_rest(primary: Cluster, *standbys: Cluster) -> None:
    """When no transaction is open."""
    primary.execute(EXPIRE)
    for standby in standbys:
        standby.wait_for_replay(primary)
    for server in (primary, *standbys):
        check(server)
        assert server.value("SELECT count(*) FROM mq.state") == KEYS
        assert server.rows("SELECT * FROM mq_verify()") == []
        assert_erased(server)
