"""What is wrong now, and its remedy. The thresholds follow the alerts that are shipped for Prometheus."""

from dataclasses import dataclass
from datetime import timedelta
from typing import Iterator, Optional

from .database import Row, Session
from .formats import count, duration, size
from .monitoring import idle_members

LATE = timedelta(minutes=5)
STUCK = timedelta(minutes=1)
MAX_PROBLEMS = 20
OF_TOPIC = "(%(topic)s::text IS NULL OR topic = %(topic)s)"

STATES = {
    "full": ("The store is full, and refuses sends",
             "Let groups that are behind catch up, shorten the retention of the largest topics, or add disk. "
             "Then run SELECT mq_expire(). Consumers go on meanwhile."),
    "closed": ("The store is closed",
               "Sends and pulls fail until it is open again; tables work. The server's log has the cause."),
    "damaged": ("The store is damaged", "Fail over to a standby, or restore a backup. Tables work."),
    "missing": ("The store's directory is missing",
                "Stop the server, mount or put back mqstore/ in its data directory, and start. Tables work."),
    "refused": ("The store's directory is an older or newer copy, or another cluster's",
                "Stop the server, put the right mqstore/ into its data directory, and start. Tables work."),
    "incomplete": ("A part of the store's commitlog or archive is gone",
                   "Stop the server and put it back. Otherwise fail over to a standby, or restore a backup."),
    "linked": ("The store is behind a symbolic link, which backups skip, and refuses sends",
               "Stop the server, and replace the link with the directory or a mount point."),
    "rebuilding": ("The store is rebuilding its indexes", "Wait for it to finish. No message is lost."),
    "starting": ("The store is starting", "Sends and pulls wait for it. If this lasts, read the server's log."),
}


@dataclass
class Problem:
    is_critical: bool
    title: str
    remedy: str
    detail: Optional[str] = None
    topic: Optional[str] = None
    group: Optional[str] = None
    tab: Optional[str] = None


def of_store(status: Row, server: Row) -> Iterator[Problem]:
    if status["state"] not in ("open", "standby", "absent"):
        title, remedy = STATES.get(status["state"], (f"The store is {status['state']}", STATES["closed"][1]))
        yield Problem(True, title, remedy, status["last_error"])
    elif status["last_error_at"] and server["now"] - status["last_error_at"] < LATE:
        yield Problem(False, "The store's worker has just reported an error", "The server's log has the details.",
                      status["last_error"])

    if status["state"] != "full":
        if (status["max_size"] or 0) > 0 and (status["disk_bytes"] or 0) > 0.8 * status["max_size"]:
            yield Problem(False, f"The store takes {size(status['disk_bytes'])} of {size(status['max_size'])}",
                          "Sends fail at mqstore.max_size. Raise it, or shorten the retention of the largest topics.")
        if status["free_bytes"] is not None and status["free_bytes"] - max(status["min_free_disk"], 0) < 5 << 30:
            yield Problem(False, f"Only {size(status['free_bytes'])} of the disk is free",
                          "Sends fail at mqstore.min_free_disk. Add disk, or shorten the retention of large topics.")
    if status["memory_limit"] and status["memory_used"] > 0.7 * status["memory_limit"]:
        most = status["largest_owner"]
        yield Problem(False, f"{size(status['memory_used'])} of {size(status['memory_limit'])} of memory is in use",
                      "Redrive or discard dead letters, drop broadcast consumers that are gone, "
                      "or raise mqstore.shared_memory and restart.",
                      most and f"The topics of {most['owner']} in {most['database']} take {size(most['bytes'])}.")

    if status["held_by_topic"] and status["held_bytes"]:
        kept = f"{size(status['held_bytes'])} past its retention"
        if not status["held_by_group"]:
            yield Problem(False, f"A prepared transaction that sent to {status['held_by_topic']} keeps {kept}",
                          "Commit it or roll it back; pg_prepared_xacts lists it.")
        elif status["held_by_database"] == server["database"]:
            yield Problem(False, f"keeps {kept}", "Let it catch up, seek ahead, or unsubscribe it.",
                          topic=status["held_by_topic"], group=status["held_by_group"])
        else:
            yield Problem(False, f"The group {status['held_by_group']} of {status['held_by_topic']} keeps {kept}",
                          f"It is in the database {status['held_by_database']}. Let it catch up, or unsubscribe it.")


def why_behind(session: Session, group: Row) -> str:
    if group["paused"]:
        return "It is paused. Resume it."
    queues = session.row("""
        SELECT now() - max(last_pull_at) AS idle, now() - min(claimed_at) AS claimed,
               (array_agg(claimed_by_pid ORDER BY claimed_at))[1] AS pid
        FROM mq_offsets WHERE topic = %(topic)s AND consumer_group = %(consumer_group)s""", **group)
    if queues["claimed"] and queues["claimed"] > STUCK:
        return (f"Process {queues['pid']} pulled {duration(queues['claimed'])} ago, and has not committed. "
                f"After SELECT pg_terminate_backend({queues['pid']}) its messages come again.")
    for member in idle_members(session, group["topic"], group["consumer_group"]):
        if member["idle"] > STUCK:
            return (f"Process {member['pid']} has used the group, and has been idle in that transaction for "
                    f"{duration(member['idle'])}. Its leases do not run out meanwhile. "
                    f"After SELECT pg_terminate_backend({member['pid']}) its messages come again.")
    if group["waiting_for"] in ("ordered_by_key", "share_queues"):
        return "Messages wait for an earlier one with their key, which is being handled or retrying. Read its reason."
    if group["waiting_for"] not in (None, "ordered"):
        return f"Messages wait for its {group['waiting_for']}. If they should not, raise that with mq_alter_group()."
    if group["ordered"] and group["leased"] + group["retrying"]:
        return "The group is ordered, so a leased or retrying message holds back its queue. Read its reason."
    if queues["idle"] is None or queues["idle"] > LATE:
        return "Nobody is pulling. Start its consumers, or unsubscribe it if it is no longer needed."
    return "Its consumers do not keep up. Pull larger batches, or add members."


def of_groups(session: Session, topic: Optional[str], name: Optional[str]) -> Iterator[Problem]:
    for group in session.rows(f"""
            SELECT * FROM mq_groups
            WHERE {OF_TOPIC} AND (%(name)s::text IS NULL OR consumer_group = %(name)s)
              AND (expired_unread > 0 OR dead > 0 OR greatest(oldest_unread_age, oldest_due_age) > %(late)s)
            ORDER BY expired_unread > 0 DESC, greatest(oldest_unread_age, oldest_due_age) > %(late)s IS TRUE DESC,
                     topic, consumer_group
            LIMIT {MAX_PROBLEMS + 1}""", topic=topic, name=name, late=LATE):
        where = {"topic": group["topic"], "group": group["consumer_group"]}
        if group["expired_unread"]:
            yield Problem(True, f"has missed {count(group['expired_unread'], 'message')}",
                          "They expired unread. Turn keep_unread on, or raise the topic's max_retention.", **where)
        if (group["oldest_unread_age"] or LATE) > LATE:
            yield Problem(False, f"is {duration(group['oldest_unread_age'])} behind", why_behind(session, group),
                          **where)
        elif (group["oldest_due_age"] or LATE) > LATE:
            yield Problem(False, f"has had a retry due for {duration(group['oldest_due_age'])}",
                          why_behind(session, group), tab="retrying", **where)
        if group["dead"]:
            yield Problem(False, f"has {count(group['dead'], 'dead letter')}",
                          "Read the reasons, mend the cause, and redrive or discard them.", tab="dead", **where)


def of_handlers(session: Session, topic: Optional[str]) -> Iterator[Problem]:
    for handler in session.rows(f"""
            SELECT * FROM mq_handlers WHERE state = 'broken' AND {OF_TOPIC}
            ORDER BY topic, consumer_group LIMIT {MAX_PROBLEMS + 1}""", topic=topic):
        yield Problem(True, "has a handler that cannot be called",
                      "Create the function again, or let the topic's owner execute it. Its messages wait.",
                      handler["last_error"], handler["topic"], handler["consumer_group"])


def of_restores(session: Session, topic: Optional[str]) -> Iterator[Problem]:
    for restore in session.rows(f"""
            SELECT * FROM mq_restores WHERE {OF_TOPIC}
            ORDER BY topic LIMIT {MAX_PROBLEMS + 1}""", topic=topic):
        if restore["waiting_for"]:
            yield Problem(False, f"is being restored, and waits for its {restore['waiting_for']}",
                          "Load the rest of the dump. If there is no more, call mq_finish_restore().",
                          restore["reason"], restore["topic"])
        else:
            # With no link, since the topic may be one that the restore has skipped.
            yield Problem(False, f"The topic {restore['topic']} was not restored exactly",
                          "Once you have dealt with it, call mq_finish_restore().", restore["reason"])


def of_topics(session: Session, topic: Optional[str] = None) -> list[Problem]:
    """Of one topic, or of all. The critical ones come first."""
    found = [*of_handlers(session, topic), *of_restores(session, topic), *of_groups(session, topic, None)]
    return sorted(found, key=lambda problem: not problem.is_critical)
