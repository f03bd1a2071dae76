"""The ledger once more, copied by two handlers that fail now and then: one by message, one by array."""

from typing import Any

from harness import Connection, wait_until
from harness.ledger import assert_in_key_order, assert_same

GROUPS = ["by_message", "by_array"]

# Every crash may count as a failure, and no entry is to end as a dead letter.
SCHEMA = """
CREATE TABLE ledger_handled (n bigserial, consumer_group text, id uuid, key text, seq bigint, body_md5 text);

CREATE FUNCTION ledger_copy(copier text, messages mq_message[]) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO ledger_handled (consumer_group, id, key, seq, body_md5)
    SELECT copier, id, key, split_part(body, ' ', 1)::bigint, md5(body) FROM unnest(messages);
    IF random() < 0.05 THEN
        RAISE 'not this time';
    END IF;
END $$;
CREATE FUNCTION by_message(m mq_message) RETURNS void RETURN ledger_copy('by_message', ARRAY[m]);
CREATE FUNCTION by_array(ms mq_message[]) RETURNS void RETURN ledger_copy('by_array', ms);

SELECT mq_subscribe('ledger', name, ordered => name = 'by_array', max_attempts => 1000000, retry_delays => '{0}'),
       mq_alter_group('ledger', name, 'ordered_by_key', name = 'by_message'),
       mq_alter_group('ledger', name, 'workers', 2), mq_alter_group('ledger', name, 'batch', 4),
       mq_alter_group('ledger', name, 'handler', name)
FROM unnest('{by_message,by_array}'::text[]) name;
"""
REMOVAL = """SELECT mq_unsubscribe('ledger', 'by_message'), mq_unsubscribe('ledger', 'by_array');
             DROP FUNCTION by_message, by_array, ledger_copy; DROP TABLE ledger_handled"""

AT_REST = """SELECT bool_and(h.state = 'idle' AND g.lag + g.leased + g.retrying = 0)
             FROM mq_handlers h JOIN mq_groups g USING (topic, consumer_group)"""


def wait_for_rest(db: Connection) -> None:
    """Nobody starts them after a fault, or wakes them."""
    try:
        wait_until(lambda: db.value(AT_REST), timeout=30)
    except TimeoutError:
        raise AssertionError(f"the handlers are stuck: {db.rows('TABLE mq_handlers')}, "
                             f"{db.rows('TABLE mq_groups')}") from None


def check(db: Connection, entries: list[Any]) -> None:
    for group in GROUPS:
        copied = db.bulk("SELECT key, seq, id, body_md5 FROM ledger_handled WHERE consumer_group = %s ORDER BY n",
                         [group])
        assert_same(f"handled {group}", map(tuple, copied), map(tuple, entries))
        assert_in_key_order(f"handled {group}", copied)
