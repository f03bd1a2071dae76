"""Plans a seek: how many messages it would repeat, skip and take out of the pending ones."""

from dataclasses import dataclass
from typing import Optional

from psycopg import sql

from .changes import Plan
from .database import Row, Session, table_of
from .explain import Explained
from .formats import count

MAX_COUNTED = 1_000_000


@dataclass
class Target:
    """The arguments of mq_seek."""

    start: Optional[str] = None
    since: Optional[str] = None
    queue: Optional[int] = None
    to_offset: Optional[int] = None
    consumer: Optional[str] = None

    def __str__(self) -> str:
        place = (f"offset {self.to_offset:,}" if self.to_offset is not None else
                 self.since.replace("T", " ") if self.since else
                 "the oldest message" if self.start == "earliest" else "the end")
        return (place + (f" in queue {self.queue}" if self.queue is not None else "")
                + (f" for the consumer {self.consumer}" if self.consumer else ""))


def new_offsets(session: Session, topic: str, target: Target) -> list[Row]:
    queues = session.rows("""
        SELECT queue, min_offset, next_offset,
               CASE WHEN %(start)s::text = 'earliest' THEN min_offset
                    WHEN %(since)s::timestamptz IS NOT NULL THEN coalesce(
                        (SELECT queue_offset
                         FROM mq_messages(%(topic)s, q.queue, since => %(since)s::timestamptz, max_messages => 1)),
                        next_offset)
                    ELSE coalesce(%(to_offset)s::bigint, next_offset) END AS target
        FROM mq_queues q WHERE topic = %(topic)s AND (%(queue)s::bigint IS NULL OR queue = %(queue)s)
        ORDER BY queue""", topic=topic, **vars(target))
    if not queues:
        raise Explained(f"The topic has no queue {target.queue}", "Queues are numbered from 0.")
    for queue in queues:
        if not queue["min_offset"] <= queue["target"] <= queue["next_offset"] and target.to_offset is not None:
            raise Explained(f"Queue {queue['queue']} has no offset {target.to_offset:,}",
                            f"Choose one from {queue['min_offset']:,} to {queue['next_offset']:,}.")
    return queues


def messages_ahead(session: Session, topic: str, queues: list[Row]) -> tuple[list[int], bool]:
    """How many messages each queue has from its target on, and whether that is exact.

    They are counted only if some have been removed. Otherwise the offsets tell.
    """
    spans = [max(queue["next_offset"] - queue["target"], 0) for queue in queues]
    is_sparse = session.row("""
        SELECT messages <> (SELECT sum(next_offset - min_offset) FROM mq_queues WHERE topic = %(topic)s) AS is_sparse
        FROM mq_topics WHERE topic = %(topic)s""", topic=topic)["is_sparse"]
    if not is_sparse or sum(spans) > MAX_COUNTED:
        return spans, not is_sparse
    counts = session.rows(sql.SQL("""
        SELECT (SELECT count(*) FROM {} m WHERE m.queue = q.queue AND m.queue_offset >= q.target)
        FROM unnest(%(queues)s::int[], %(targets)s::bigint[]) q(queue, target) ORDER BY q.queue
        """).format(table_of(topic)), **as_arrays(queues))
    return [row["count"] for row in counts], True


def as_arrays(queues: list[Row]) -> Row:
    return {"queues": [queue["queue"] for queue in queues], "targets": [queue["target"] for queue in queues]}


def plan_seek(session: Session, group: Row, target: Target) -> Plan:
    if [target.start, target.since, target.to_offset].count(None) != 2:
        raise Explained("Say where to seek to", "Choose the oldest message, the end, a time or an offset.")
    if target.to_offset is not None and target.queue is None:
        raise Explained("An offset needs a queue", "Each queue numbers its own messages.")
    names = {"topic": group["topic"], "group": group["consumer_group"]}
    queues = new_offsets(session, group["topic"], target)
    ahead, is_exact = messages_ahead(session, group["topic"], queues)

    # What lies ahead becomes the lag, so the difference is what a bookmark repeats or skips.
    moved = session.row("""
        SELECT count(*) AS bookmarks, count(DISTINCT consumer) AS consumers,
               coalesce(sum(greatest(ahead - lag, 0)), 0)::bigint AS repeated,
               coalesce(sum(greatest(lag - ahead, 0)), 0)::bigint AS skipped
        FROM mq_offsets JOIN unnest(%(queues)s::int[], %(ahead)s::bigint[]) q(queue, ahead) USING (queue)
        WHERE topic = %(topic)s AND consumer_group = %(group)s
          AND (%(consumer)s::text IS NULL OR consumer = %(consumer)s)""",
                        ahead=ahead, consumer=target.consumer, **as_arrays(queues), **names)
    if not moved["bookmarks"]:
        raise Explained("There is no such consumer to move", "A broadcast consumer exists from its first pull on.")
    dropped = session.row("""
        SELECT count(*), count(*) FILTER (WHERE state = 'dead') AS dead
        FROM mq_pending(%(topic)s, %(group)s)
        WHERE queue_offset >= (%(targets)s::bigint[])[array_position(%(queues)s::int[], queue)]""",
                          **as_arrays(queues), **names)

    about = "" if is_exact else "About "
    effects = [f"{about}{count(moved['repeated'], 'message')} will be delivered again.",
               f"{about}{count(moved['skipped'], 'unread message')} will be skipped."]
    if dropped["count"]:
        effects.append(f"{count(dropped['count'], 'pending message')}, with {count(dropped['dead'], 'dead letter')} "
                       "among them, will start again from attempt 1.")
    if moved["consumers"] > 1:
        effects.append(f"The numbers add up {moved['consumers']:,} consumers.")
    effects.append("These numbers are as of now, and before the group's filter.")

    def run(session: Session) -> str:
        session.rows("""SELECT mq_seek(%(topic)s, %(group)s, %(start)s::text, %(since)s::timestamptz, %(queue)s::bigint,
                                       %(to_offset)s::bigint, %(consumer)s::text)""", **vars(target), **names)
        return f"Moved the group to {target}."

    return Plan("Seek", f"Move this group to {target}?", effects, run, group, is_destructive=True)
