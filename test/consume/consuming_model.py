"""A reference model of a consumer group.

Its state is one flat mapping, so that a transaction or a savepoint is a ChainMap layer over it:

    ("next", group, consumer, queue)    the bookmark
    ("pending", group, message)         an Entry, or None
    ("removed", body)                   True

The store may choose among the deliverable messages, so the model judges a pull rather than predicting it.
"""

from collections import namedtuple

Message = namedtuple("Message", "queue offset id body tag")
Settings = namedtuple("Settings", "name tags ordered broadcast max_attempts", defaults=(None, False, False, 3))

# `attempt` is the one that is running, that comes next, or that was the last.
Entry = namedtuple("Entry", "state attempt failures", defaults=(0,))

LEASED, WAITING, DUE, DEAD = "leased", "waiting", "due", "dead"
# These last only until the commit.
PULLED = "pulled without a lease"
PUT_BACK = "pulled without a lease, after one that failed"
EXPIRING = "leased briefly"
NEARLY_DUE = "due after the commit"
REDRIVEN = "dead until the commit"
SHOWN_AS = {LEASED: "leased", WAITING: "retrying", DUE: "retrying", DEAD: "dead"}


class ModelGroup:
    def __init__(self, settings, queues, state):
        self.settings = settings
        self.queues = queues
        self.state = state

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

    def unread(self, consumer, queue):
        position = self.state.get(("next", self.settings.name, consumer, queue), 0)
        return [message for message in self.queues[queue]
                if message.offset >= position and (not self.settings.tags or message.tag in self.settings.tags)
                and ("removed", message.body) not in self.state]

    def deliverable(self, consumer, ready, ignoring=()):
        """The messages that may come next, with their attempts."""
        entries = {message: entry for message, entry in self.entries().items()
                   if entry.state not in (DEAD, REDRIVEN, PULLED) and message not in ignoring}
        found = {}
        for queue in range(len(self.queues)):
            line = sorted((message, entry) for message, entry in entries.items() if message.queue == queue)
            line += [(message, Entry(DUE, 1)) for message in self.unread(consumer, queue)[:1]]
            found |= {message: entry.attempt for message, entry in (line[:1] if self.settings.ordered else line)
                      if entry.state in ready}
        return found

    def pull(self, consumer, delivered, state, alone):
        """`alone` says that no other transaction can have a claim."""
        if alone and not delivered:
            # A redrive blocks an ordered queue from its commit at the latest.
            blocked = {message.queue for message in self.entries()
                       if self.settings.ordered and self.holds(message, [REDRIVEN])}
            left = [message for message in self.deliverable(consumer, [DUE]) if message.queue not in blocked]
            assert not left, "an empty pull left messages behind"
        batch = []
        for message, attempt in delivered:
            allowed = self.deliverable(consumer, [DUE, NEARLY_DUE], ignoring=batch)
            assert allowed.get(message) == attempt, f"got attempt {attempt} of {message}; allowed are {allowed}"
            if not self.holds(message, [DUE, NEARLY_DUE]):
                self.move(consumer, message.queue, message.offset + 1)
            if not self.settings.broadcast:
                self.put(message, state, attempt)
            batch.append(message)

    def change(self, message, states, attempt, new_state, new_attempt=None, failures=None):
        if not self.holds(message, states, attempt):
            return False
        self.put(message, new_state, new_attempt or self.entry(message).attempt, failures)
        return True

    def ack(self, message, attempt):
        return self.change(message, [LEASED, EXPIRING], attempt, None)

    def extend(self, message, attempt, state):
        return self.change(message, [LEASED, EXPIRING], attempt, state)

    def redrive(self, message):
        return self.change(message, [DEAD], None, REDRIVEN, 1, failures=0)

    def discard(self, message):
        return self.change(message, [DEAD], None, None)

    def nack(self, message, attempt, state):
        in_hand = [LEASED, EXPIRING, PULLED]
        if not self.holds(message, [*in_hand, PUT_BACK], attempt):
            return False
        self.fail(message, state)
        if self.settings.ordered:
            for later, entry in self.entries().items():
                if later.queue == message.queue and later.offset > message.offset:
                    self.change(later, [PULLED], None, PUT_BACK)
                    self.change(later, in_hand, None, NEARLY_DUE, entry.attempt + 1)
        return True

    def fail(self, message, state):
        _, attempt, failures = self.entry(message)
        if state == DEAD or failures + 1 >= self.settings.max_attempts:
            self.put(message, DEAD, attempt, failures + 1)
        else:
            self.put(message, state, attempt + 1, failures + 1)

    def seek(self, consumer, queue, offset):
        self.move(consumer, queue, offset)
        for message in self.entries():
            if message.queue == queue and message.offset >= offset:
                self.put(message)

    def settle(self):
        """A commit, and then a moment in which all that was brief runs out."""
        for message, entry in self.entries().items():
            if entry.state == EXPIRING:
                self.fail(message, DUE)
            elif entry.state in (NEARLY_DUE, REDRIVEN, PUT_BACK, PULLED):
                self.put(message, None if entry.state == PULLED else DUE, entry.attempt + (entry.state == PUT_BACK))

    def shown(self):
        return [(self.settings.name, message.body, SHOWN_AS[entry.state], entry.attempt)
                for message, entry in self.entries().items()]
