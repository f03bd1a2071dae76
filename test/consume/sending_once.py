"""Shorthands for sending once and taking back."""

import hashlib
import uuid

from consuming import invocation


def id_of(dedup_key):
    """What mq_id gives, worked out from the manual."""
    raw = bytearray(hashlib.sha256(dedup_key.encode()).digest()[:16])
    raw[6] = raw[6] & 0x0F | 0x80
    raw[8] = raw[8] & 0x3F | 0x80
    return uuid.UUID(bytes=bytes(raw))


class Sender:
    """One connection's calls on a topic."""

    def __init__(self, db, topic="t"):
        self.db = db
        self.topic = topic

    def rows(self, function, *arguments, **named):
        call, parameters = invocation(function, self.topic, *arguments, **named)
        return self.db.rows(f"SELECT * FROM {call}", parameters)

    def once(self, dedup_key, body="body", **options):
        return self.rows("mq_send_once", dedup_key, body, **options)[0][0]

    def batch(self, first, last):
        """Sends once under each number; returns how many were new."""
        return self.db.value("SELECT count(mq_send_once(%s, n::text, '')) FROM generate_series(%s::int, %s::int) n",
                             [self.topic, first, last])

    def insert(self, message_id, body="body"):
        """Returns the number of rows."""
        return self.db.execute(f"INSERT INTO mq.{self.topic} (id, body) VALUES (%s, %s) ON CONFLICT DO NOTHING",
                               [message_id, body]).rowcount

    def cancel(self, message_id):
        return self.rows("mq_cancel", message_id)[0][0]

    def reschedule(self, message_id, **when):
        return self.rows("mq_reschedule", message_id, **when)[0][0]

    def trace(self, key):
        return self.rows("mq_trace", key)
