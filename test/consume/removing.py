"""Shorthands for the three ways to remove messages."""

import contextlib

from consuming import Group, in_background

WAYS = ["delete", "erase", "truncate"]


class Topic(Group):
    """A group's calls, and those on its topic."""

    def on(self, db):
        return Topic(db, self.name, self.topic)

    def delete(self, condition="true"):
        return self.db.execute(f"DELETE FROM mq.{self.topic} WHERE {condition}").rowcount

    def erase(self, key):
        return self.db.value("SELECT mq_erase(%s, %s)", [self.topic, key])

    def truncate(self):
        self.db.execute(f"TRUNCATE mq.{self.topic}")

    def remove(self, way, key="k"):
        """Removes the messages with a key, which for TRUNCATE must be all."""
        if way == "truncate":
            return self.truncate()
        return self.erase(key) if way == "erase" else self.delete(f"key = '{key}'")

    def table(self):
        return self.db.column(f"SELECT body FROM mq.{self.topic}")

    def counts(self):
        return self.db.row("SELECT messages, bytes, delayed FROM mq_topics WHERE topic = %s", [self.topic])

    def everything_shown(self, key="k"):
        """The bodies that any way of reading gives."""
        return set(self.db.column(f"""
            SELECT body FROM mq.{self.topic} UNION SELECT body FROM mq.{self.topic} WHERE key = %(key)s
            UNION (SELECT body FROM mq.{self.topic} ORDER BY log_offset DESC LIMIT 1000)
            UNION SELECT body FROM mq_messages(%(topic)s) UNION SELECT body FROM mq_find_key(%(topic)s, %(key)s::text)
            UNION SELECT body FROM mq_pending(%(topic)s) UNION SELECT body FROM mq_dead_letters(%(topic)s, %(group)s)
            """, {"topic": self.topic, "key": key, "group": self.name}))


@contextlib.contextmanager
def stalled_commit(cluster, query):
    """A transaction that has appended its records and does not commit, so that no verdict gets past it."""
    db = cluster.connect()
    pid = db.info.backend_pid
    with cluster.paused("commit_before"):
        committing = in_background(db.execute, query)
        cluster.wait_reached("commit_before")
        with cluster.frozen(pid):
            cluster.disarm("commit_before")
            yield
    if cluster.running and not db.closed:
        committing.exception(60)


def without_verdicts(cluster):
    cluster.execute("SELECT mq_create_topic('stalled', 1)")
    return stalled_commit(cluster, "SELECT mq_send('stalled', 'x')")
