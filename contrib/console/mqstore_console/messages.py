"""Finding and reading messages. Bodies are cut short in the server, so a large one costs a page nothing."""

import uuid
from dataclasses import dataclass
from datetime import timedelta
from typing import Optional

from psycopg import sql

from .database import PAGE_ROWS, Page, Row, Session, table_of
from .explain import Explained

EXCERPT = 200
MAX_BODY_SHOWN = 256 * 1024
MAX_BODY = 2**31 - 2
MAX_TRACED = 500
REASONS_SAMPLE = 10_000


def cut(column: str, length: str) -> str:
    """SQL for the start of a text. As bytes, since in a database without an encoding a cut can split a character."""
    return (f"convert_to(substr({column}, 1, {length}), "
            "CASE getdatabaseencoding() WHEN 'SQL_ASCII' THEN 'SQL_ASCII' ELSE 'UTF8' END)")


REASON = cut("reason", "300") + " AS reason"
COLUMNS = f"""
    id, queue, queue_offset, log_offset, key, tag, sent_at, stored_at, attempt, body IS NULL AS is_binary,
    coalesce(octet_length(body), octet_length(body_bytes)) AS bytes,
    coalesce({cut("body", "%(length)s::int")}, substr(body_bytes, 1, %(length)s::int)) AS content"""

# What a group has in each state. All of them stream, so a LIMIT ends them early.
PENDING = {
    "dead": "(SELECT *, NULL::timestamptz AS due_at FROM mq_dead_letters(%(topic)s, %(group)s)) m",
    "retrying": "(SELECT * FROM mq_pending(%(topic)s, %(group)s) WHERE state = 'retrying') m",
    "leased": "(SELECT * FROM mq_pending(%(topic)s, %(group)s) WHERE state = 'leased') m",
}


@dataclass
class Search:
    key: str = ""
    tag: str = ""
    text: str = ""
    since: str = ""
    until: str = ""
    before: Optional[int] = None


@dataclass
class Found:
    rows: list[Row]
    last: Optional[Row] = None  # the message after which the next page begins
    is_cut_short: bool = False


def search(session: Session, topic: str, wanted: Search) -> Found:
    """Newest first, and paged by log_offset, so that new messages shift no page.

    Text has no index. Once its time is up, the query lets every row through and so reaches its LIMIT at once. The last
    row then says how far the search got, and the next page goes on from there.
    """
    conditions = ["true"]
    conditions += ["tag = %(tag)s"] if wanted.tag else []
    conditions += ["log_offset < %(before)s::bigint"] if wanted.before is not None else []
    if wanted.key:
        source = sql.SQL("mq_find_key(%(topic)s, %(key)s::text, nullif(%(since)s, '')::timestamptz, "
                         "nullif(%(until)s, '')::timestamptz, max_messages => NULL)").format()
    else:
        source = sql.Composed([table_of(topic)])
        conditions += ["stored_at >= %(since)s::timestamptz"] if wanted.since else []
        conditions += ["stored_at < %(until)s::timestamptz"] if wanted.until else []
    matches = ("coalesce(strpos(body, %(text)s), position(convert_to(%(text)s, 'UTF8') IN body_bytes)) > 0"
               if wanted.text else "true")
    query = sql.SQL(f"""
        SELECT {COLUMNS}, matches
        FROM (SELECT *, {matches} AS matches FROM {{source}} WHERE {" AND ".join(conditions)}
              {"" if wanted.key else "ORDER BY log_offset DESC"} OFFSET 0) m
        WHERE matches OR clock_timestamp() > statement_timestamp() + %(budget)s
        LIMIT {PAGE_ROWS + 1}""").format(source=source)
    rows = session.rows(query, topic=topic, length=EXCERPT, budget=timedelta(seconds=session.timeout / 5),
                        **vars(wanted))
    page = rows[:PAGE_ROWS]
    found = [row for row in page if row["matches"]]
    if len(rows) <= PAGE_ROWS:
        return Found(found)
    return Found(found, page[-1], len(found) < PAGE_ROWS)


def outside_queues(session: Session, topic: str, key: str) -> list[Row]:
    """The messages of a key that a search cannot find: delayed, or only left as some group's retry or dead letter."""
    return session.rows(f"""
        SELECT DISTINCT ON (id) id, state, consumer_group, due_at FROM mq_trace(%(topic)s, %(key)s::text)
        WHERE state NOT IN ('unread', 'passed')
          AND id NOT IN (SELECT id FROM mq_find_key(%(topic)s, %(key)s::text, max_messages => NULL))
        ORDER BY id LIMIT {PAGE_ROWS}""", topic=topic, key=key)


def trace(session: Session, topic: str, id: uuid.UUID) -> list[Row]:
    return session.rows(f"""
        SELECT * FROM mq_trace(%(topic)s, %(id)s) WHERE id = %(id)s
        ORDER BY consumer_group, queue, queue_offset LIMIT {MAX_TRACED}""", topic=topic, id=id)


def message(session: Session, topic: str, id: uuid.UUID, log_offset: Optional[int], length: int) -> Row:
    """An INSERT can give several messages one id. Then `log_offset` says which is meant."""
    for source in ("mq_find_key(%(topic)s, %(id)s, max_messages => NULL)", "mq_pending(%(topic)s)"):
        row = session.first(f"""
            SELECT {COLUMNS}, extra_keys, headers::text,
                   coalesce(length(body), length(body_bytes)) > %(length)s AS is_cut
            FROM {source}
            WHERE id = %(id)s AND (%(at)s::bigint IS NULL OR log_offset = %(at)s) LIMIT 1""",
                            topic=topic, id=id, at=log_offset, length=length)
        if row:
            return row
    if log_offset is not None:
        # A delayed message gets another position when it joins its queue.
        return message(session, topic, id, None, length)
    raise Explained(f"The topic {topic} has no message {id}", "It may have expired, or have been removed.", status=404)


def delayed(session: Session, topic: str, page: int) -> Page:
    return session.page(f"SELECT {COLUMNS}, due_at FROM mq_pending(%(topic)s) WHERE state = 'delayed'", page,
                        topic=topic, length=EXCERPT)


def pending(session: Session, topic: str, group: str, state: str, page: int) -> Page:
    return session.page(f"SELECT {COLUMNS}, due_at, {REASON} FROM {PENDING[state]}", page,
                        topic=topic, group=group, length=EXCERPT)


def upcoming(session: Session, topic: str, group: str, consumer: Optional[str], page: int) -> Page:
    return session.page(f"SELECT {COLUMNS} FROM mq_peek(%(topic)s, %(group)s, %(most)s::bigint, %(consumer)s)", page,
                        topic=topic, group=group, consumer=consumer, most=page * PAGE_ROWS + 1, length=EXCERPT)


def reasons(session: Session, topic: str, group: str, state: str) -> list[Row]:
    """The most frequent ones, among the first messages."""
    return session.rows(f"""
        SELECT reason, count(*)
        FROM (SELECT {REASON} FROM {PENDING[state]} LIMIT {REASONS_SAMPLE}) sample
        GROUP BY reason ORDER BY count(*) DESC, reason LIMIT 5""", topic=topic, group=group)
