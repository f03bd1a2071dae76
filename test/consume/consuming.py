"""Shorthands for the consuming calls, and for running one of them beside the test."""

import contextlib
import threading
from concurrent.futures import Future
from datetime import timedelta

from harness import Connection, raises, wait_until

# No test outlives LONG, so nothing depends on how fast the machine is.
LONG = timedelta(hours=1)
BRIEF = timedelta(milliseconds=1)
SOON = timedelta(milliseconds=200)
PATIENCE = 30


def invocation(function, *arguments, **named):
    """The SQL of a call, and its parameters."""
    slots = ["%s"] * len(arguments) + [f"{name} => %s" for name in named]
    return f"{function}({', '.join(slots)})", [*arguments, *named.values()]


def bodies(messages):
    return [message.body for message in messages]


def attempts(messages):
    return [(message.body, message.attempt) for message in messages]


class Group:
    """One connection's calls on a consumer group."""

    def __init__(self, db, name="g", topic="t"):
        self.db = db
        self.name = name
        self.topic = topic

    def create(self, queues=1, **settings):
        """Makes the topic too, if it is missing."""
        self.db.execute("SELECT mq_create_topic(%s, %s)", [self.topic, queues])
        assert self.subscribe(**settings)
        return self

    def on(self, db):
        return Group(db, self.name, self.topic)

    def rows(self, function, *arguments, **named):
        call, parameters = invocation(function, self.topic, self.name, *arguments, **named)
        return self.db.rows(f"SELECT * FROM {call}", parameters)

    def call(self, function, *arguments, **named):
        return self.rows(function, *arguments, **named)[0][0]

    def subscribe(self, **settings):
        return self.call("mq_subscribe", **settings)

    def alter(self, setting, value):
        self.call("mq_alter_group", setting, value)

    def send(self, *texts, **options):
        """Sends in one transaction, and returns the ids."""
        named = "".join(f", {name} => %s" for name in options)
        return self.db.column(f"SELECT mq_send(%s, body{named}) FROM unnest(%s::text[]) body",
                              [self.topic, *options.values(), list(texts)])

    def pull(self, *arguments, **named):
        return self.rows("mq_pull", *arguments, **named)

    def take(self, *arguments, **named):
        return bodies(self.pull(*arguments, **named))

    def drain(self, **named):
        messages = []
        while batch := self.pull(1000, **named):
            messages += batch
        return messages

    def collect(self, count, **named):
        """Pulls until that many messages have come."""
        messages = []

        def enough():
            messages.extend(self.pull(count - len(messages), **named))
            return len(messages) == count
        wait_until(enough, f"{count} messages")
        return messages

    def lease(self, *texts, lease=LONG, **options):
        """Sends these and leases them; returns the ids."""
        ids = self.send(*texts, **options)
        assert [message.id for message in self.pull(len(texts), lease)] == ids
        return ids

    def bury(self, *texts, **options):
        """Sends these and makes them dead letters; returns the ids."""
        ids = self.lease(*texts, **options)
        for message_id in ids:
            assert self.nack(message_id, dead=True, reason="buried")
        return ids

    def wait(self, timeout=timedelta(seconds=PATIENCE), **named):
        return self.call("mq_wait", timeout, **named)

    def ack(self, message_id, **named):
        return self.call("mq_ack", message_id, **named)

    def extend(self, message_id, lease, **named):
        return self.call("mq_extend", message_id, lease, **named)

    def nack(self, message_id, **named):
        return self.call("mq_nack", message_id, **named)

    def release(self, message_id, **named):
        return self.call("mq_release", message_id, **named)

    def redrive(self, message_id):
        return self.call("mq_redrive", message_id)

    def discard(self, message_id):
        return self.call("mq_discard", message_id)

    def seek(self, **named):
        self.call("mq_seek", **named)

    def consume(self, handler, idle_exit=BRIEF, **named):
        call, parameters = invocation("mq_consume", self.topic, self.name, handler, idle_exit=idle_exit, **named)
        self.db.execute(f"CALL {call}", parameters)

    def pending(self):
        """The group's own pending messages, without the topic's delayed ones."""
        return [row for row in self.rows("mq_pending") if row.consumer_group is not None]

    def states(self):
        return sorted((row.body, row.state) for row in self.pending())

    def delayed(self):
        return self.db.rows("SELECT * FROM mq_pending(%s) WHERE state = 'delayed' ORDER BY due_at", [self.topic])

    def dead_letters(self):
        return self.rows("mq_dead_letters")

    def summary(self):
        return self.db.row("SELECT * FROM mq_groups WHERE topic = %s AND consumer_group = %s", [self.topic, self.name])

    def offsets(self):
        return self.db.rows("SELECT * FROM mq_offsets WHERE topic = %s AND consumer_group = %s "
                            "ORDER BY consumer, queue", [self.topic, self.name])

    def stored(self):
        return self.db.rows("SELECT * FROM mq_messages(%s)", [self.topic])

    def now(self):
        return self.db.value("SELECT clock_timestamp()")

    def outlast(self, moment):
        """Returns once the server's clock is past that moment."""
        wait_until(lambda: self.now() > moment, f"the clock to pass {moment}")

    @contextlib.contextmanager
    def undone(self, how="rollback"):
        """Undoes the block: by ROLLBACK, by a savepoint of a transaction that commits, or by a failing COMMIT."""
        if how == "rollback":
            with self.db.transaction(force_rollback=True):
                yield
        elif how == "savepoint":
            with self.db.transaction(), self.db.transaction(force_rollback=True):
                yield
        else:
            with failing_commit(self.db):
                yield


@contextlib.contextmanager
def failing_commit(db):
    """Write skew with a rival, which is noticed only after the store has logged the transaction's records."""
    skew = "INSERT INTO skew SELECT count(*) FROM skew"
    db.execute("CREATE TABLE IF NOT EXISTS skew (n bigint)")
    db.execute("BEGIN ISOLATION LEVEL SERIALIZABLE")
    db.execute(skew)
    yield
    with Connection.connect(db.info.dsn, autocommit=True) as rival:
        rival.execute(f"BEGIN ISOLATION LEVEL SERIALIZABLE; {skew}; COMMIT")
    with raises("40001"):
        db.execute("COMMIT")


UNDOINGS = ["rollback", "savepoint", "failed commit"]


def in_background(function, *arguments, **named):
    future = Future()

    def run():
        try:
            future.set_result(function(*arguments, **named))
        except BaseException as error:
            future.set_exception(error)
    threading.Thread(target=run, daemon=True).start()
    return future


def blocked(observer, member, method, *arguments, **named):
    """Starts member.method(...), and returns its future once the backend sleeps on a lock or in mq_wait."""
    pid = member.db.info.backend_pid
    future = in_background(getattr(member, method), *arguments, **named)

    def asleep():
        assert not future.done(), f"{method} did not wait, and gave {future.result()!r}"
        observer.execute("SELECT pg_stat_clear_snapshot()")
        return observer.value("SELECT wait_event_type IN ('Lock', 'Extension') FROM pg_stat_activity WHERE pid = %s",
                              [pid])
    wait_until(asleep, f"{method} to wait")
    return future
