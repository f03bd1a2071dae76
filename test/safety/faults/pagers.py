"""Readers who page through the ledger and the jobs by log_offset, on the primary and on the standby.

Whatever a topic holds in the end, up to the last message of a page and after its cursor, that page has shown.
"""

import collections
import random
from typing import Any

from harness import Connection
from harness.ledger import assert_same

TOPICS = ["ledger", "jobs"]
SOURCES = ["mq.{}", "mq_messages('{}')"]


class Pager:
    """Of one server."""

    def __init__(self) -> None:
        self._seen: dict[str, list[Any]] = collections.defaultdict(list)

    def read_page(self, db: Connection, rng: random.Random) -> int:
        topic = rng.choice(TOPICS)
        seen = self._seen[topic]
        with db.transaction():
            # A standby keeps the locks of a crashed transaction for a while.
            db.execute("SET LOCAL lock_timeout = '200 ms'")
            page = db.rows(f"SELECT log_offset, id FROM {rng.choice(SOURCES).format(topic)} "
                           "WHERE log_offset > %s ORDER BY log_offset LIMIT 500", [seen[-1].log_offset if seen else 0])
        seen += page
        return len(page)

    def check(self, db: Connection, may_have_expired: bool) -> None:
        for topic, seen in self._seen.items():
            last = seen[-1].log_offset if seen else 0
            stored = db.rows(f"SELECT log_offset, id FROM mq.{topic} WHERE log_offset <= %s", [last])
            kept = set(stored)
            assert_same(f"pages of {topic}", [row for row in seen if row in kept or not may_have_expired], stored)
