"""What the monitoring views say of the store, its topics and their groups."""

from typing import Optional

from .database import Page, Row, Session
from .explain import Explained

TOPIC_ORDERS = {"name": "topic", "messages": "messages DESC", "disk": "disk_bytes DESC", "lag": "lag DESC",
                "age": "age DESC NULLS LAST", "retrying": "retrying DESC", "dead": "dead DESC"}

TOPIC_SETTINGS = ["owner", "queues", "retention", "max_retention", "max_bytes", "compact_after", "dump"]
GROUP_SETTINGS = ["tags", "filter", "start", "broadcast", "ordered", "ordered_by_key", "share_queues", "max_attempts",
                  "retry_delays", "keep_unread", "role", "max_leased", "max_per_key", "rate", "rate_per_key"]
HANDLER_SETTINGS = ["handler", "workers", "batch", "handler_timeout"]


def may_read(session: Session, view: str) -> bool:
    return bool(session.row("SELECT has_table_privilege(%(view)s::text, 'SELECT') AS allowed", view=view)["allowed"])


def status(session: Session) -> Optional[Row]:
    """None for a role that may not see it."""
    if not may_read(session, "mq_status"):
        return None
    row = session.row("""
        SELECT *, (SELECT setting::bigint << 20 FROM pg_settings WHERE name = 'mqstore.max_size') AS max_size,
               (SELECT setting::bigint << 20 FROM pg_settings WHERE name = 'mqstore.min_free_disk') AS min_free_disk
        FROM mq_status""")
    row["memory_used"] = sum(value or 0 for name, value in row.items()
                             if name.startswith("memory_") and name != "memory_limit")
    row["largest_owner"] = session.first("""
        SELECT database, owner, bytes FROM mq_memory WHERE owner IS NOT NULL ORDER BY bytes DESC LIMIT 1
        """) if may_read(session, "mq_memory") else None
    return row


def jobs(session: Session) -> list[Row]:
    return session.rows("SELECT job, pid, bytes_done, bytes_total FROM mq_progress LIMIT 10")


def totals(session: Session) -> Row:
    return session.row("""
        SELECT * FROM (SELECT count(*) AS topics, coalesce(sum(messages), 0)::bigint AS messages,
                              coalesce(sum(messages_sent), 0)::bigint AS messages_sent,
                              coalesce(sum(messages_pulled), 0)::bigint AS messages_pulled FROM mq_topics) t,
                      (SELECT count(*) AS groups, coalesce(sum(lag), 0)::bigint AS lag FROM mq_groups) g""")


def topics(session: Session, containing: str, order: str, page: int) -> Page:
    return session.page(f"""
        WITH g AS MATERIALIZED (
            SELECT topic, count(*) AS groups, sum(lag)::bigint AS lag, max(oldest_unread_age) AS age,
                   sum(retrying)::bigint AS retrying, sum(dead)::bigint AS dead
            FROM mq_groups WHERE strpos(lower(topic), lower(%(containing)s)) > 0 GROUP BY topic)
        SELECT topic, messages, disk_bytes, newest_at, age, coalesce(groups, 0) AS groups, coalesce(lag, 0) AS lag,
               coalesce(retrying, 0) AS retrying, coalesce(dead, 0) AS dead
        FROM mq_topics LEFT JOIN g USING (topic)
        WHERE strpos(lower(topic), lower(%(containing)s)) > 0
        ORDER BY {TOPIC_ORDERS.get(order, "topic")}, topic""", page, containing=containing)


def topic(session: Session, name: str) -> Row:
    row = session.first("SELECT *, pg_has_role(owner, 'USAGE') AS is_owner FROM mq_topics WHERE topic = %(topic)s",
                        topic=name)
    if not row:
        raise Explained(f"There is no topic {name} that you may see",
                        "It may have been dropped or renamed. Seeing one needs SELECT on its table, or pg_monitor.",
                        status=404)
    return row


def queues(session: Session, topic: str, page: int) -> Page:
    return session.page("""
        WITH o AS MATERIALIZED (
            SELECT queue, max(lag) AS lag, min(oldest_unread_at) AS oldest_unread_at,
                   (array_agg(consumer_group ORDER BY consumer_group) FILTER (WHERE claimed_by_pid IS NOT NULL))[:5]
                       AS claimed_for
            FROM mq_offsets WHERE topic = %(topic)s GROUP BY queue)
        SELECT * FROM mq_queues LEFT JOIN o USING (queue) WHERE topic = %(topic)s ORDER BY queue""", page, topic=topic)


def groups(session: Session, topic: str, page: int) -> Page:
    return session.page("SELECT * FROM mq_groups WHERE topic = %(topic)s ORDER BY consumer_group", page, topic=topic)


def group(session: Session, topic: str, name: str) -> Row:
    row = session.first("SELECT * FROM mq_groups WHERE topic = %(topic)s AND consumer_group = %(group)s",
                        topic=topic, group=name)
    if not row:
        raise Explained(f"The topic {topic} has no group {name}", "It may have been unsubscribed.", status=404)
    return row


def idle_members(session: Session, topic: str, group: str) -> list[Row]:
    """The sessions that have used the group and sit in an open transaction, longest idle first.

    A pull with a lease claims no queue, so mq_offsets does not show it. Every member has the group's lock, though,
    whose tag docs/monitoring.md gives.
    """
    return session.rows("""
        SELECT pid, state_change AS idle_since, now() - state_change AS idle FROM pg_stat_activity
        WHERE datname = current_database() AND starts_with(state, 'idle in transaction') AND pid IN (
            SELECT pid FROM pg_locks
            WHERE locktype = 'userlock' AND granted AND objsubid = 1025 AND objid = hashtext(%(group)s)::oid
              AND classid = to_regclass('mq.' || quote_ident(%(topic)s)))
        ORDER BY state_change LIMIT 5""", topic=topic, group=group)


def handlers(session: Session, topic: str, groups: list[Row]) -> list[Row]:
    return session.rows("""
        SELECT * FROM mq_handlers WHERE topic = %(topic)s AND consumer_group = ANY (%(groups)s::text[])
        ORDER BY consumer_group""", topic=topic, groups=[group["consumer_group"] for group in groups])


def bookmarks(session: Session, topic: str, group: str, page: int) -> Page:
    return session.page("""
        SELECT * FROM mq_offsets WHERE topic = %(topic)s AND consumer_group = %(group)s ORDER BY consumer, queue""",
                        page, topic=topic, group=group)
