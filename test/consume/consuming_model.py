"""A reference model of a consumer group.

Its state is one flat mapping, so that a transaction or a savepoint is a ChainMap layer over it:

    ("next", group, consumer, queue)    the bookmark
    ("read", group, consumer, message)  True, if it has been read ahead of the bookmark
    ("claim", group, consumer, queue)   True, until the commit
    ("pending", group, message)         an Entry, or None
    ("setting", group, name)            True or None, for those that a run changes
    ("removed", body)                   True
    ("delayed", body)                   the Message, or None

The store may choose among the deliverable messages, so the model judges a pull rather than predicting it.
"""

import itertools
import math
from collections import ChainMap, namedtuple

Message = namedtuple("Message", "queue offset id body tag key")
Settings = namedtuple("Settings", "name tags ordered broadcast max_attempts limits",
                      defaults=(None, False, False, 3, {}))

# `attempt` is the one that is running, that comes next, or that was the last.
Entry = namedtuple("Entry", "state attempt failures", defaults=(0,))

LEASED, WAITING, DUE, LAPSED, DEAD = "leased", "waiting", "due", "due after its lease", "dead"
RAN_OUT = "dead after its last lease"
# These last only until the commit.
PULLED = "pulled without a lease"
PUT_BACK = "pulled without a lease, after one that failed"
EXPIRING = "leased briefly"
NEARLY_DUE = "due after the commit"
REDRIVEN = "dead until the commit"
SHOWN_AS = {LEASED: "leased", WAITING: "retrying", DUE: "retrying", LAPSED: "retrying", DEAD: "dead",
            RAN_OUT: "dead"}
OUT = [LEASED, EXPIRING, PULLED]
READY = [DUE, LAPSED]


class ModelGroup:
    """`rival` holds the changes of another transaction, which is still open."""

    def __init__(self, settings, queues, state, rival=()):
        self.settings = settings
        self.queues = queues
        self.state = state
        self.rival = rival

    def setting(self, name):
        return self.state.get(("setting", self.settings.name, name))

    def alter(self, name, value):
        self.state["setting", self.settings.name, name] = value or None

    def minds_keys(self):
        return self.setting("ordered_by_key") or {"max_per_key", "share_queues"} & set(self.settings.limits)

    def is_at_limit(self, message, is_in_doubt=False):
        """In doubt, whatever the rival has changed and whatever this transaction has removed may still count."""
        limits, name = self.settings.limits, self.settings.name
        own = ChainMap(*self.state.maps[:-1])
        rivals = {key[2] for key in self.rival if key[:2] == ("pending", name)
                  and (is_in_doubt or self.rival[key] and self.rival[key].state in OUT)}
        out = rivals | {other for other, entry in self.entries().items() if entry.state in OUT}
        if is_in_doubt:
            out |= {other for other in self.changed_in(own) if ("removed", other.body) in own}
        in_rivals_pull = {other.key for other in rivals
                          if is_in_doubt or self.rival["pending", name, other].state == PULLED}
        with_its_key = [other for other in out if message.key and other.key == message.key]
        return (len(out) >= limits.get("max_leased", math.inf)
                or len(with_its_key) >= limits.get("max_per_key", math.inf)
                or (limits.get("share_queues") and message.key and message.key in in_rivals_pull))

    def line_of(self, message):
        """Messages wait for the earlier ones of their line, if they have one."""
        if self.settings.ordered:
            return message.queue, None
        return (message.queue, message.key) if message.key and self.setting("ordered_by_key") else None

    def changed_in(self, changes):
        return {key[-1] for key in changes if key[0] in ("pending", "read") and key[1] == self.settings.name}

    def entries(self):
        return {key[2]: entry for key, entry in self.state.items()
                if key[:2] == ("pending", self.settings.name) and entry}

    def entry(self, message):
        return self.state.get(("pending", self.settings.name, message))

    def put(self, message, state=None, attempt=None, failures=None):
        if failures is None:
            failures = self.entry(message).failures if self.entry(message) else 0
        self.state["pending", self.settings.name, message] = state and Entry(state, attempt, failures)

    def holds(self, message, states, attempt=None):
        entry = self.entry(message)
        return entry is not None and entry.state in states and attempt in (None, entry.attempt)

    def move(self, consumer, queue, offset):
        self.state["next", self.settings.name, consumer, queue] = offset

    def from_bookmark(self, consumer, queue):
        position = self.state.get(("next", self.settings.name, consumer, queue), 0)
        return [message for message in self.queues[queue] if message.offset >= position]

    def is_unread(self, consumer, message):
        return ((not self.settings.tags or message.tag in self.settings.tags)
                and ("removed", message.body) not in self.state
                and not self.state.get(("read", self.settings.name, consumer, message)))

    def next_unread(self, consumer, queue):
        """The first that the rival has not taken; where keys matter, the first of each key."""
        if ("claim", self.settings.name, consumer, queue) in self.rival:
            return []
        free = (message for message in self.from_bookmark(consumer, queue) if self.is_unread(consumer, message)
                and ("read", self.settings.name, consumer, message) not in self.rival)
        firsts = {}
        for message in free if self.minds_keys() else itertools.islice(free, 1):
            firsts.setdefault(message.key, message)
        return list(firsts.values())

    def deliverable(self, consumer, ready, batch):
        """The messages that may come next in a batch, with their attempts."""
        if self.setting("paused"):
            return {}
        entries = {message: entry for message, entry in self.entries().items()
                   if entry.state not in (DEAD, RAN_OUT, REDRIVEN, PULLED) and message not in batch}
        leased_by_rival = [key[2] for key in self.rival if key[:2] == ("pending", self.settings.name)
                           and ("read", self.settings.name, consumer, key[2]) in self.rival]
        out = [(self.line_of(message), message.offset) for message in [*entries, *leased_by_rival]]
        found = {message: entry.attempt for message, entry in entries.items()
                 if entry.state in ready and ("pending", self.settings.name, message) not in self.rival}
        found |= {message: 1 for queue in range(len(self.queues)) for message in self.next_unread(consumer, queue)}
        return {message: attempt for message, attempt in found.items() if not self.is_at_limit(message)
                and not any(line == self.line_of(message) and offset < message.offset for line, offset in out if line)}

    def owed(self, consumer, batch):
        """Of those, the ones that a pull with room for them must not leave."""
        own = ChainMap(*self.state.maps[:-1])
        if self.settings.broadcast and self.rival:
            return []  # It may be creating this consumer.
        if self.minds_keys() and ("sought", self.settings.name) in own:
            return []  # Until the commit, a key that is out then stops its queue.
        # A redrive blocks its line from the commit at the latest.
        unsettled = self.changed_in(self.rival) | {
            message for message in self.changed_in(own) if self.holds(message, [REDRIVEN, PUT_BACK])
            or self.setting("ordered_by_key") and ("removed", message.body) in own}
        lines = {self.line_of(message) for message in unsettled} - {None}
        being_removed = {message.queue for messages in self.queues for message in messages
                         if ("removed", message.body) in self.rival}
        return [message for message in self.deliverable(consumer, READY, batch)
                if self.line_of(message) not in lines and message.queue not in being_removed
                and not self.is_at_limit(message, is_in_doubt=True)]

    def pull(self, consumer, delivered, state, had_room):
        batch = []
        for message, attempt in delivered:
            allowed = self.deliverable(consumer, [*READY, NEARLY_DUE], batch)
            assert allowed.get(message) == attempt, f"got attempt {attempt} of {message}; allowed are {allowed}"
            is_new = not self.holds(message, [*READY, NEARLY_DUE])
            if is_new:
                self.state["read", self.settings.name, consumer, message] = True
            # A leased pull takes messages, not queues.
            if self.settings.ordered or (is_new and state == PULLED and not self.settings.limits.get("share_queues")):
                self.state["claim", self.settings.name, consumer, message.queue] = True
            if not self.settings.broadcast:
                self.put(message, state, attempt)
            batch.append(message)
        if had_room:
            assert not self.owed(consumer, batch), "a pull left messages behind"

    def change(self, message, states, attempt, new_state, new_attempt=None, failures=None):
        if not self.holds(message, states, attempt):
            return False
        self.put(message, new_state, new_attempt or self.entry(message).attempt, failures)
        return True

    def ack(self, message, attempt):
        """Also of a lease that has run out, whose attempt is one before the next, unless it was the last."""
        if self.holds(message, [LAPSED]):
            return self.change(message, [LAPSED], attempt and attempt + 1, None)
        return self.change(message, [LEASED, EXPIRING, RAN_OUT], attempt, None)

    def extend(self, message, attempt, state):
        return self.change(message, [LEASED, EXPIRING], attempt, state)

    def redrive(self, message):
        return self.change(message, [DEAD, RAN_OUT], None, REDRIVEN, 1, failures=0)

    def discard(self, message):
        return self.change(message, [DEAD, RAN_OUT], None, None)

    def retry(self, message, state):
        """A lease that has run out stays one, unless it is put off."""
        if not self.holds(message, [WAITING, NEARLY_DUE, *READY]):
            return False
        old, attempt, _ = self.entry(message)
        if state == DEAD:
            self.put(message, RAN_OUT if old == LAPSED else DEAD, max(attempt - 1, 1))
        else:
            self.put(message, old if state == NEARLY_DUE and old in READY else state, attempt)
        return True

    def nack(self, message, attempt, state, is_release=False):
        if not self.holds(message, [LEASED, EXPIRING, PULLED, PUT_BACK], attempt):
            return False
        if is_release:
            self.put(message, state, self.entry(message).attempt + 1)
        else:
            self.fail(message, state)
        if self.line_of(message):
            self.put_back_behind(message)
        return True

    def put_back_behind(self, message):
        for later, entry in sorted(self.entries().items()):
            if self.line_of(later) != self.line_of(message) or later.offset <= message.offset:
                continue
            # What is out behind a retry of its key has overtaken that already, as after a redrive.
            if not self.settings.ordered and entry.state in (WAITING, DUE, NEARLY_DUE, PUT_BACK):
                break
            self.change(later, [PULLED], None, PUT_BACK)
            self.change(later, [LEASED, EXPIRING], None, NEARLY_DUE, entry.attempt + 1)

    def fail(self, message, state):
        _, attempt, failures = self.entry(message)
        if state == DEAD or failures + 1 >= self.settings.max_attempts:
            self.put(message, RAN_OUT if state == LAPSED else DEAD, attempt, failures + 1)
        else:
            self.put(message, state, attempt + 1, failures + 1)

    def seek(self, consumer, queue, offset):
        for message in self.from_bookmark(consumer, queue):
            self.forget_reading(consumer, message)
        self.move(consumer, queue, offset)
        for message in self.entries():
            if message.queue == queue and message.offset >= offset:
                self.put(message)

    def forget_reading(self, consumer, message):
        if self.state.get(("read", self.settings.name, consumer, message)):
            self.state["read", self.settings.name, consumer, message] = None

    def catch_up(self, consumer, queue):
        for message in self.from_bookmark(consumer, queue):
            if self.is_unread(consumer, message):
                break
            self.forget_reading(consumer, message)
            self.move(consumer, queue, message.offset + 1)

    def settle(self):
        """A commit, and then a moment in which all that was brief runs out."""
        for key in [key for key in self.state if key[:2] == ("claim", self.settings.name)]:
            self.state[key] = None
        for consumer, queue in {(key[2], key[3].queue) for key in self.state.maps[0]
                                if key[:2] == ("read", self.settings.name)}:
            self.catch_up(consumer, queue)
        for message, entry in self.entries().items():
            if entry.state == EXPIRING:
                self.fail(message, LAPSED)
            elif entry.state in (NEARLY_DUE, REDRIVEN, PUT_BACK, PULLED):
                self.put(message, None if entry.state == PULLED else DUE, entry.attempt + (entry.state == PUT_BACK))

    def shown(self):
        return [(self.settings.name, message.body, SHOWN_AS[entry.state], entry.attempt)
                for message, entry in self.entries().items()]
