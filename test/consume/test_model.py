"""Random calls, transactions, restarts and dumps, checked against the reference model.

MQSTORE_MODEL_SEED is the first seed, MQSTORE_MODEL_SEEDS their number, and MQSTORE_MODEL_STEPS the number of
transactions for each. A seed fixes the choices; which messages a pull picks is still up to the store.
"""

import collections
import contextlib
import itertools
import os
import random
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from types import SimpleNamespace
from uuid import UUID

import pytest
from archive.archiving import alter, archive
from consuming import BRIEF, LONG, Group, bodies, invocation
from consuming_model import (DEAD, DUE, EXPIRING, LAPSED, LEASED, NEARLY_DUE, PULLED, PUT_BACK, RAN_OUT, REDRIVEN,
                             SHOWN_AS, WAITING, Message, ModelGroup, Settings)
from harness import raises, wait_until
from sending_once import Sender, id_of

FIRST_SEED = int(os.environ.get("MQSTORE_MODEL_SEED", 1))
SEEDS = int(os.environ.get("MQSTORE_MODEL_SEEDS", 2))
STEPS = int(os.environ.get("MQSTORE_MODEL_STEPS", 300))

QUEUES = 3
GROUPS = [Settings("plain"), Settings("tagged", tags=["Aa"], max_attempts=2), Settings("ordered", ordered=True),
          Settings("broadcast", broadcast=True, tags=["Aa", "c"]),
          Settings("limited", limits={"max_leased": 5, "max_per_key": 2}),
          Settings("shared", limits={"share_queues": True, "max_per_key": 3}),
          Settings("keyed", tags=["Aa", "BB", "c"])]
KEYED = GROUPS[-1]

# Each would destroy the topic or its groups, if it were kept.
HOSTILE = ["DROP FOREIGN TABLE mq.t", "TRUNCATE mq_group_settings", "SELECT mq_unsubscribe('t', 'ordered')",
           "SELECT mq_drop_topic('t'); SELECT mq_create_topic('t'); SELECT mq_send('t', 'stray')",
           "SET LOCAL allow_system_table_mods = on; ALTER FOREIGN DATA WRAPPER mqstore RENAME TO x"]
REFUSED = ["ALTER SERVER mqstore RENAME TO x", "ALTER FOREIGN TABLE mq.t DROP COLUMN tag",
           "UPDATE mq_group_settings SET id = id + 100"]

# What goes on in a database after the snapshot of its dump. Removals would count for the dump too.
AFTER_THE_SNAPSHOT = [
    "SELECT mq_alter_group('t', consumer_group, 'paused', false) FROM mq_groups WHERE topic = 't' AND paused",
    *(f"SELECT * FROM mq_pull('t', '{group.name}', 3, consumer => 'x')" for group in GROUPS),
    *(f"SELECT * FROM mq_pull('t', '{group.name}', 2, '1 h')" for group in GROUPS if not group.broadcast),
    *(f"SELECT {call}('t', consumer_group, id) FROM mq_pending('t') WHERE state = '{state}'" for call, state in [
        ("mq_ack", "leased"), ("mq_nack", "leased"), ("mq_redrive", "dead"), ("mq_discard", "dead")]),
    "SELECT mq_cancel('t', id) FROM (SELECT id FROM mq_pending('t') WHERE state = 'delayed' LIMIT 1) first",
    "SELECT mq_send('t', 'stray'), mq_send('t', 'stray', delay => '1 ms')"]


class Run:
    def __init__(self, cluster, seed):
        self.cluster = cluster
        self.random = random.Random(seed)
        self.numbers = itertools.count()
        self.queues = [[] for _ in range(QUEUES)]
        self.by_id = {}
        self.committed = {}
        self.state = collections.ChainMap(self.committed)
        self.history = collections.deque(maxlen=80)
        self.counts = collections.Counter()
        self.dbname = "postgres"
        self.connect()
        for settings in GROUPS:
            options = settings._asdict()
            limits = options.pop("limits")
            group = Group(self.db, options.pop("name")).create(QUEUES, retry_delays=[LONG], **options)
            for setting, value in limits.items():
                group.alter(setting, value)
        Group(self.db, topic="quiet").create()
        for settings in GROUPS:
            self.db.execute("SELECT mq_subscribe('quiet', %s, broadcast => %s)", [settings.name, settings.broadcast])
        self.order_by_key(True)

    def connect(self):
        self.db, self.peer = self.session(), self.session()

    def session(self):
        return self.cluster.connect(self.dbname, options="-c statement_timeout=60s")

    def note(self, what, *details):
        self.history.append((what, *details))
        self.counts[what] += 1

    def choose(self, weights):
        return self.random.choices(list(weights), list(weights.values()))[0]

    def choose_group(self, db, state, among=GROUPS):
        settings = self.random.choice(among)
        consumer = self.random.choice("xy") if settings.broadcast else None
        rival = collections.ChainMap(*self.state.maps[:-1]) if db is self.peer else ()
        return Group(db, settings.name), ModelGroup(settings, self.queues, state, rival), consumer

    # Calls

    def send(self, db, state):
        queue, tag = self.random.randrange(QUEUES), self.random.choice(["Aa", "BB", "c", None])
        delay = self.choose({None: 12, BRIEF: 2, LONG: 1})
        texts = [str(next(self.numbers)) for _ in range(self.random.randint(1, 3))]
        key = self.random.choice(["k", "k", "l", "m", None])
        ids = Group(db).send(*texts, queue=queue, tag=tag, delay=delay, key=key)
        self.note("send", texts, queue, tag, delay, key)
        state["sent"] = state.get("sent", ()) + tuple(
            (Message(queue, None, message_id, text, tag, key), delay) for message_id, text in zip(ids, texts))

    def unqueued(self, state):
        """The messages that are delayed, or that the transaction has sent."""
        return self.delayed(state) + [message for message, _ in state.get("sent", ())]

    def delayed(self, state):
        return self.remaining([message for key, message in state.items() if key[0] == "delayed" and message], state)

    def send_once(self, db, state):
        """Under one of the last few keys, so that many are duplicates."""
        number = next(self.numbers)
        key = str(number // 16 - self.random.randrange(3))
        message = Message(self.random.randrange(QUEUES), None, id_of(key), str(number), "c", None)
        delay = self.choose({None: 2, BRIEF: 1, LONG: 4})
        present = self.remaining(self.by_id.values(), state) + self.unqueued(state)
        is_free = all(other.id != message.id for other in present)
        self.note("send once" if is_free else "duplicate", key, message.body, delay)
        sent = Sender(db).once(key, message.body, queue=message.queue, tag=message.tag, delay=delay)
        assert sent == (message.id if is_free else None)
        if is_free:
            state["sent"] = state.get("sent", ()) + ((message, delay),)

    def take_back(self, db, state):
        """A cancel or reschedule. An own send with a brief delay is left out: it may have been late from the start."""
        sent = state.get("sent", ())
        delayed = [message for message, delay in sent if delay == LONG] + self.delayed(state)[-4:]
        others = [message for message, delay in sent if not delay] + self.remaining(self.by_id.values(), state)[-2:]
        if not delayed + others:
            return
        message = self.random.choice(delayed + others)
        call, delay = self.random.choice([("cancel", None), ("reschedule", None), ("reschedule", LONG)])
        took = Sender(db).cancel(message.id) if call == "cancel" else Sender(db).reschedule(message.id, delay=delay)
        self.note(f"mq_{call}" if took else f"vain mq_{call}", message.body, delay)
        assert took == (message in delayed)
        if took:
            state["delayed", message.body] = None
            state["sent"] = tuple(own for own in sent if own[0] != message) + (
                ((message, delay),) if call == "reschedule" else ())

    def list_own(self, db, state):
        assert db.column("SELECT body FROM mq_uncommitted('t')") == [own.body for own, _ in state.get("sent", ())]

    def pull(self, db, state, through=Group.pull):
        group, model, consumer = self.choose_group(db, state)
        if db is self.peer and ("sought", group.name) in self.state:
            return  # It would wait for the open transaction.
        lease = None if consumer else self.choose({None: 2, LONG: 3, BRIEF: 2})
        limit = self.random.choice([1, 2, 3, 8])
        rows = through(group, limit, lease, consumer)
        self.note("pull" if rows else "empty pull", group.name, consumer, limit, lease,
                  [(row.body, row.queue, row.attempt) for row in rows])
        assert len(rows) <= limit and bodies(rows) == [self.by_id[row.id].body for row in rows]
        model.pull(consumer, [(self.by_id[row.id], row.attempt) for row in rows],
                   {None: PULLED, LONG: LEASED, BRIEF: EXPIRING}[lease], had_room=len(rows) < limit)

    def look(self, db, state):
        """A wait may be too hopeful, but never overlooks what a pull would owe."""
        group, model, consumer = self.choose_group(db, state, [each for each in GROUPS if not each.broadcast])
        found = db.value("SELECT mq_wait_any('{quiet, t}', %s, '0')", [group.name])
        self.note("wait" if found else "vain wait", group.name)
        assert found in ([None] if model.setting("paused") else ["t"] if model.owed(consumer, []) else ["t", None])

    def answer(self, db, state):
        """An ack, extend, nack, release, retry, redrive or discard: mostly of a message that it applies to."""
        call = self.choose({"ack": 4, "extend": 1, "nack": 4, "release": 2, "redrive": 1.5, "discard": 1.5,
                            "retry": 1.5})
        in_hand = [LEASED, EXPIRING, PULLED]
        states = {"nack": in_hand, "release": in_hand, "redrive": [DEAD, RAN_OUT], "discard": [DEAD, RAN_OUT],
                  "ack": [LEASED, LAPSED, RAN_OUT], "extend": [LEASED], "retry": [WAITING, DUE, LAPSED]}[call]
        groups = [settings for settings in GROUPS if not settings.broadcast]
        apt = [settings for settings in groups
               if any(entry.state in states for entry in ModelGroup(settings, self.queues, state).entries().values())]
        group, model, _ = self.choose_group(db, state, (self.random.random() < 0.5 and apt) or groups)
        entries = model.entries()
        fitting = [message for message in entries if entries[message].state in states]
        candidates = (self.random.random() < 0.9 and fitting) or list(entries) or list(self.by_id.values())
        if not candidates:
            return
        message = self.random.choice(sorted(candidates))
        attempt = (entries[message].attempt if message in entries else 1) + (self.random.random() < 0.1)
        if call == "ack":
            attempt = self.random.choice([attempt, max(attempt - 1, 1), None])
            results = group.ack(message.id, attempt=attempt), model.ack(message, attempt)
        elif call == "extend":
            results = group.extend(message.id, LONG, attempt=attempt), model.extend(message, attempt, LEASED)
        elif call == "nack":
            outcome = self.choose({NEARLY_DUE: 12, DEAD: 7, WAITING: 1})
            results = (group.nack(message.id, attempt=attempt, dead=outcome == DEAD,
                                  delay="0" if outcome == NEARLY_DUE else None), model.nack(message, attempt, outcome))
            attempt = attempt, outcome
        elif call == "release":
            outcome = self.choose({NEARLY_DUE: 20, WAITING: 1})
            results = (group.release(message.id, attempt=attempt, delay=LONG if outcome == WAITING else None),
                       model.nack(message, attempt, outcome, is_release=True))
            attempt = attempt, outcome
        elif call == "retry":
            if model.holds(message, [EXPIRING, PUT_BACK, REDRIVEN]):
                return  # What it is until the commit is up to the store.
            outcome = self.choose({NEARLY_DUE: 6, DEAD: 2, WAITING: 1})
            results = (db.value("SELECT mq_retry('t', %s, %s, %s::interval, %s)",
                                [group.name, message.id, LONG if outcome == WAITING else None, outcome == DEAD]),
                       model.retry(message, outcome))
            attempt = outcome
        else:
            results = getattr(group, call)(message.id), getattr(model, call)(message)
        self.note(call if results[0] else f"vain {call}", group.name, message.body, attempt)
        assert results[0] == results[1]

    def seek(self, db, state):
        group, model, consumer = self.choose_group(db, state)
        queue = self.random.randrange(QUEUES)
        if self.random.random() < 0.3:
            group.seek(start="latest", consumer=consumer)
            targets = {queue: messages[-1].offset + 1 for queue, messages in enumerate(self.queues) if messages}
        elif self.queues[queue][state.get(("truncated", queue), 0):]:
            waiting = [message for message in model.entries() if message.queue == queue][:1]
            recent = self.queues[queue][state.get(("truncated", queue), 0):][-6:]
            targets = {queue: self.random.choice(recent + waiting * 4).offset}
            group.seek(queue=queue, to_offset=targets[queue], consumer=consumer)
        else:
            return
        state["sought", group.name] = None
        self.note("seek", group.name, consumer, targets)
        for queue, offset in targets.items():
            model.seek(consumer, queue, offset)

    def pause(self, db, state):
        """Or, more often, let every group go on."""
        paused = self.random.choice(GROUPS) if self.random.random() < 0.3 else None
        for settings in GROUPS:
            model = ModelGroup(settings, self.queues, state)
            if bool(model.setting("paused")) != (settings == paused):
                self.note("pause" if settings == paused else "resume", settings.name)
                Group(db, settings.name).alter("paused", settings == paused)
                model.alter("paused", settings == paused)

    def order_by_key(self, value):
        """Between transactions. Whatever is out at the time stays out."""
        self.note("order by key", value)
        Group(self.db, KEYED.name).alter("ordered_by_key", value)
        ModelGroup(KEYED, self.queues, self.committed).alter("ordered_by_key", value)

    def remove(self, db, state):
        """Mostly of messages that are pending or recent. Some have been removed before."""
        pending = sorted({key[2] for key, entry in state.items() if key[0] == "pending" and entry})
        queued = pending + [message for messages in self.queues for message in messages[-3:]]
        own = [message for message, _ in state.get("sent", ())]
        if not queued:
            return
        if self.random.random() < 0.5:
            call, chosen = "delete", set(self.random.choices(queued, k=2))
            column = self.random.choice(["id", "body"])
            count = db.execute(f"DELETE FROM mq.t WHERE {column} = ANY (%s)",
                               [[getattr(message, column) for message in chosen]]).rowcount
        else:
            call, chosen = "erase", [self.random.choice(queued + own + self.delayed(state)[-3:])]
            count = db.value("SELECT mq_erase('t', %s)", [chosen[0].id])
        if call == "erase" or column == "id":
            # The id of one that was removed before may have been sent again.
            ids = {message.id for message in chosen}
            reachable = [*self.by_id.values(), *(self.unqueued(state) if call == "erase" else [])]
            chosen = [message for message in reachable if message.id in ids]
        self.note(call, bodies(chosen), count)
        # One that was compacted is not in the table, but may still be pending.
        found = {*self.remaining(chosen, state), *(set(chosen) & set(pending) if call == "erase" else [])}
        assert count == len(found)
        self.forget(found, state)

    def truncate(self, db, state):
        self.note("truncate")
        db.execute("TRUNCATE mq.t")
        self.forget([*self.by_id.values(), *self.unqueued(state)], state)
        state.update({("truncated", queue): len(messages) for queue, messages in enumerate(self.queues)})
        state["locked"] = None

    def remaining(self, messages, state):
        return [message for message in messages if ("removed", message.body) not in state]

    def forget(self, messages, state):
        pending = {key[2] for key, entry in state.items() if key[0] == "pending" and entry}
        for message in {*self.remaining(messages, state), *pending.intersection(messages)}:
            state["removed", message.body] = True
            for settings in GROUPS:
                ModelGroup(settings, self.queues, state).put(message)
        state["sent"] = tuple(sent for sent in state.get("sent", ()) if sent[0] not in messages)

    # Calls that fail halfway

    def pull_by_cursor(self, db, state):
        self.pull(db, state, self.fetch_and_fail)

    def fetch_and_fail(self, group, *arguments):
        """The first fetch pulls and counts. The second pulls again, and fails in a savepoint."""
        call, parameters = invocation("mq_pull", group.topic, group.name, *arguments)
        group.db.execute(f"""DECLARE halfway CURSOR FOR
                             SELECT (SELECT json_agg(m) FROM {call} m WHERE n > 0), 1 / (2 - n)
                             FROM generate_series(1, 2) n""", parameters)
        rows = group.db.value("FETCH halfway") or []
        with raises("22012"), group.db.transaction():
            group.db.execute("FETCH halfway")
        group.db.execute("CLOSE halfway")
        self.note("failed cursor")
        return [SimpleNamespace(**{**row, "id": UUID(row["id"])}) for row in rows]

    def doomed_work(self):
        """A query that sends, pulls and perhaps nacks, and is never kept."""
        group, _, consumer = self.choose_group(self.db, self.state)
        lease = "NULL" if consumer else self.random.choice(["NULL", "'1 h'"])
        nack = "true" if consumer else f"mq_nack('t', '{group.name}', id, dead => true, attempt => attempt)"
        return (f"SELECT mq_send('t', 'stray'), count({self.random.choice(['true', nack])}) "
                f"FROM mq_pull('t', '{group.name}', 3, {lease}, {repr(consumer) if consumer else 'NULL'})")

    def failed_block(self, db, state):
        work = self.doomed_work()
        failure = self.random.choice([
            "INSERT INTO mq.t (body) SELECT 1 / (3 - n) FROM generate_series(1, 5) n",
            f"FOR r IN {self.doomed_work()} LOOP PERFORM 1 / 0; END LOOP"])
        self.note("failed block", work, failure)
        db.execute(f"""DO $$ DECLARE r record; BEGIN {work} INTO r; {failure}; RAISE 'it did not fail';
                       EXCEPTION WHEN division_by_zero THEN END $$""")

    def cancel(self, db, state):
        work = self.doomed_work()
        self.note("cancel", work)
        with raises("57014"), db.transaction():
            db.execute(f"SELECT pg_cancel_backend(pg_backend_pid()), pg_sleep(60), work.* FROM ({work}) work")

    def hostile_ddl(self, db, state):
        statement = self.random.choice(HOSTILE + REFUSED)
        self.note("hostile DDL", statement)
        with raises("0A000") if statement in REFUSED else contextlib.nullcontext(), db.transaction(force_rollback=True):
            db.execute(f"{statement}; SELECT mq_expire()")

    # Transactions

    def meanwhile(self):
        """Another session sends or pulls, and must keep off everything that the open transaction has changed."""
        if "locked" in self.state:
            return
        self.note("another session")
        state = collections.ChainMap({}, self.committed)
        self.random.choice([self.send, self.pull, self.pull])(self.peer, state)
        assert not [key for layer in self.state.maps[:-1] for key in layer if key != "sent" and key in state.maps[0]]
        self.commit(state, self.peer)
        self.note("back")

    def block(self, depth, alone):
        for _ in range(self.random.randint(1, 6)):
            step = self.choose({self.send: 2, self.pull: 8, self.answer: 10, self.seek: 0.5,
                                self.pull_by_cursor: 1.5, self.failed_block: 1, self.cancel: 0.5,
                                self.send_once: 2, self.take_back: 1.5, self.list_own: 0.5, self.look: 1.5,
                                self.hostile_ddl: 0.3, self.remove: 1, self.truncate: 0.15, self.pause: 0.7,
                                self.savepoint: 2 * (depth < 3), self.meanwhile: 2 * (not alone)})
            if step == self.savepoint:
                step(depth + 1, alone)
            elif step == self.meanwhile:
                step()
            else:
                step(self.db, self.state)

    def savepoint(self, depth, alone):
        keep = self.random.random() < 0.5
        self.note("savepoint")
        self.state = self.state.new_child()
        with self.db.transaction(force_rollback=not keep):
            self.block(depth, alone)
        layer, self.state = self.state.maps[0], self.state.parents
        if keep:
            self.state.update(layer)
        self.note("release savepoint" if keep else "rollback to savepoint")

    def transaction(self):
        ending = self.choose({"commit": 40, "rollback": 6, "failed commit": 4, "hang up": 2, "crash": 0.3})
        self.note("begin")
        self.state = collections.ChainMap({}, self.committed)
        endings = {"commit": self.db.transaction(), "hang up": self.hanging_up(), "crash": self.crashing()}
        with endings.get(ending) or Group(self.db).undone(ending):
            # A serializable transaction would not see what another session sends.
            self.block(0, alone=ending == "failed commit")
        self.note(ending)
        if ending == "commit":
            self.commit(self.state, self.db)

    @contextlib.contextmanager
    def crashing(self):
        self.db.execute("BEGIN")
        yield
        self.restart("kill")

    @contextlib.contextmanager
    def hanging_up(self):
        """While idle, or in a wait after which it would pull and commit."""
        self.db.execute("BEGIN")
        yield
        pid = self.db.info.backend_pid

        def activity():
            return self.peer.column("SELECT wait_event_type FROM pg_stat_activity WHERE pid = %s", [pid])
        if self.random.random() < 0.5:
            self.db.pgconn.send_query(f"SELECT mq_wait('quiet', 'g', '1 h'); {self.doomed_work()}; COMMIT".encode())
            wait_until(lambda: activity() == ["Extension"], "the wait")
        with socket.fromfd(self.db.fileno(), socket.AF_UNIX, socket.SOCK_STREAM) as its_socket:
            its_socket.shutdown(socket.SHUT_RDWR)
        self.db.close()
        wait_until(lambda: not activity(), "the backend to end")
        self.db = self.session()

    def commit(self, state, db):
        changes = state.maps[0]
        sent = changes.pop("sent", ())
        for settings in GROUPS:
            ModelGroup(settings, self.queues, state).settle()
        self.committed.update(changes)
        for key in [key for key in changes if changes[key] is None]:
            del self.committed[key]
        self.committed |= {("delayed", message.body): message for message, delay in sent if delay == LONG}
        for queue in {message.queue for message, _ in sent}:
            self.learn_offsets(db, queue, {message: delay for message, delay in sent
                                           if message.queue == queue and delay != LONG})
        db.execute("SELECT pg_sleep_for(%s)", [2 * BRIEF])

    def learn_offsets(self, db, queue, sent):
        known = self.queues[queue]

        def arrivals():
            rows = db.rows("SELECT queue, queue_offset, id, body, tag, key FROM mq_messages('t', %s, %s)",
                           [queue, known[-1].offset + 1 if known else 0])
            return len(rows) >= len(sent) and [rows]
        arrived = [Message(*row) for row in wait_until(arrivals, "the messages")[0]]
        unplaced = [message._replace(offset=None) for message in arrived]
        assert sorted(unplaced, key=repr) == sorted(sent, key=repr)
        assert [message for message in unplaced if not sent[message]] == [m for m in sent if not sent[m]]
        known += arrived
        self.by_id |= {message.id: message for message in arrived}

    def restart(self, mode):
        self.cluster.restart(mode)
        self.connect()

    def archive(self):
        archive(self.db)

    def compact(self):
        """It is up to the store which superseded messages go. Those that are pending stay so."""
        alter(self.db, "t", compact_after="0")
        self.db.execute("SELECT mq_expire()")
        alter(self.db, "t", compact_after=None)
        self.db.execute("SELECT mq_expire()")
        left = set(self.db.column("SELECT body FROM mq.t"))
        for messages in self.queues:
            messages = self.remaining(messages, self.committed)
            latest = {message.key: message for message in messages}
            for message in [message for message in messages if message.body not in left]:
                assert message.key and message != latest[message.key]
                self.note("compacted", message.body)
                self.committed["removed", message.body] = True

    # Going on in a copy

    def dump(self):
        """While timers fire, and consumers run on in the original."""
        options = self.random.choice([[], [], ["--rows-per-insert=50"], ["--include-foreign-data=mqstore"]])
        timers = self.start_timers()
        with self.peer.transaction():
            self.peer.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ, READ ONLY")
            snapshot = self.peer.value("SELECT pg_export_snapshot()")
            with self.consuming_on():
                script = self.cluster.run("pg_dump", f"--snapshot={snapshot}", *options, dbname=self.dbname).stdout
        self.go_on_in("", timers, script)

    def template(self):
        self.go_on_in(f"TEMPLATE {self.dbname}", self.start_timers())

    def start_timers(self):
        """Under no key, and due within the time that a copy takes."""
        timers = {}
        for _ in range(8):
            queue, body = self.random.randrange(QUEUES), str(next(self.numbers))
            delay = timedelta(milliseconds=self.random.randint(1, 200))
            message_id, = Group(self.db).send(body, queue=queue, tag="c", delay=delay)
            timers[Message(queue, None, message_id, body, "c", None)] = delay
        return timers

    @contextlib.contextmanager
    def consuming_on(self):
        choices, done = random.Random(self.random.random()), threading.Event()

        def consume():
            while not done.wait(0.002):
                self.db.execute(choices.choice(AFTER_THE_SNAPSHOT))

        with ThreadPoolExecutor() as pool:
            consumer = pool.submit(consume)
            try:
                yield
            finally:
                done.set()
            consumer.result()

    def go_on_in(self, clause, timers, script=""):
        original, self.dbname = self.dbname, f"copy_{next(self.numbers)}"
        self.db.close()
        self.peer.close()
        self.cluster.execute(f"CREATE DATABASE {self.dbname} {clause}", dbname="template1")
        self.cluster.psql(script, dbname=self.dbname)
        if original != "postgres":
            self.cluster.execute(f"DROP DATABASE {original}")
        self.connect()
        assert self.db.rows("SELECT * FROM mq_restores") == []
        self.renumber()
        for queue in {message.queue for message in timers}:
            self.learn_offsets(self.db, queue, {message: delay for message, delay in timers.items()
                                                if message.queue == queue})

    def renumber(self):
        """The copy has new offsets, nothing of the messages that are gone, and a retry for each lease."""
        offsets = dict(self.db.rows("""SELECT body, queue_offset FROM mq.t UNION
                                       SELECT body, queue_offset FROM mq_pending('t') WHERE state <> 'delayed'"""))
        pending = {key[2] for key in self.committed if key[0] == "pending"}
        kept = [[message for message in messages if message in pending or self.remaining([message], self.committed)]
                for messages in self.queues]
        moved = {message: message._replace(offset=offsets[message.body]) for messages in kept for message in messages}
        state = {}
        for key, value in self.committed.items():
            if key[0] == "next":
                state[key] = max((moved[message].offset + 1 for message in kept[key[3]] if message.offset < value),
                                 default=0)
            elif key[0] == "pending":
                new_state = {LEASED: WAITING, LAPSED: DUE, RAN_OUT: DEAD}.get(value.state, value.state)
                attempt = value.attempt + (value.state == LEASED)
                state[key[:2] + (moved[key[2]],)] = value._replace(state=new_state, attempt=attempt)
            elif key[0] == "read" and key[3] in moved:
                state[key[:3] + (moved[key[3]],)] = value
            elif key[0] not in ("read", "truncated"):
                state[key] = value
        self.committed.clear()
        self.committed.update(state)
        self.queues[:] = [[moved[message] for message in messages] for messages in kept]
        self.by_id = {message.id: moved[message] for message in self.by_id.values() if message in moved}

    def upkeep(self):
        if step := self.choose({None: 20, self.archive: 1, self.compact: 1, self.dump: 0.5, self.template: 0.15}):
            self.note(step.__name__)
            step()
        event = self.choose({None: 300, "CHECKPOINT": 6, "SELECT mq_rebuild()": 1, "kill": 2, "fast": 1})
        if event:
            self.note(event)
        by_key = ModelGroup(KEYED, self.queues, self.committed).setting("ordered_by_key")
        if self.random.random() < (0.02 if by_key else 0.2):
            self.order_by_key(not by_key)
        if event in ("kill", "fast"):
            self.restart(event)
        elif event:
            self.db.execute(event)

    def compare(self):
        expected = [(None, message.body, "delayed", 1) for message in self.delayed(self.committed)]
        for settings in GROUPS:
            expected += ModelGroup(settings, self.queues, self.committed).shown()
        shown = self.peer.rows("SELECT consumer_group, body, state, attempt FROM mq_pending('t')")
        assert sorted(map(tuple, shown), key=repr) == sorted(expected, key=repr)
        kept = self.remaining(self.by_id.values(), self.committed)
        assert sorted(self.peer.column("SELECT body FROM mq.t")) == sorted(bodies(kept))
        assert self.peer.value("SELECT sum(expired_unread) FROM mq_groups") == 0
        for message in kept[-1:] + self.random.sample(kept, min(len(kept), 1)):
            self.compare_trace(message)

    def compare_trace(self, message):
        """A group may pass what its filter rejects at any time, and a broadcast group's consumers come and go."""
        traced = {row.consumer_group: (row.state, row.attempt) for row in Sender(self.peer).trace(message.id)}
        assert len(traced) == len(GROUPS)
        for settings in GROUPS:
            if settings.broadcast or (settings.tags and message.tag not in settings.tags):
                continue
            model = ModelGroup(settings, self.queues, self.committed)
            entry = model.entry(message)
            is_unread = message in model.from_bookmark(None, message.queue) and model.is_unread(None, message)
            assert traced[settings.name] == ((SHOWN_AS[entry.state], entry.attempt) if entry else
                                             ("unread" if is_unread else "passed", None))

    def finish(self):
        """After a last crash, every group gets all that it is still owed, and nothing else."""
        self.restart("kill")
        self.compare()
        for settings in GROUPS:
            group = Group(self.db, settings.name)
            model = ModelGroup(settings, self.queues, collections.ChainMap(self.committed))
            group.alter("paused", False)
            model.alter("paused", False)
            for consumer in "xy" if settings.broadcast else [None]:
                rows = None
                while rows != []:
                    rows = group.pull(100_000, consumer=consumer)
                    model.pull(consumer, [(self.by_id[row.id], row.attempt) for row in rows], PULLED, had_room=True)
                    model.settle()
        assert self.db.rows("SELECT * FROM mq_verify()") == []


@pytest.mark.parametrize("seed", range(FIRST_SEED, FIRST_SEED + SEEDS))
def test_against_the_model(cluster, seed):
    run = Run(cluster, seed)
    try:
        for _ in range(STEPS):
            run.transaction()
            run.upkeep()
            run.compare()
        run.finish()
    finally:
        print(f"seed {seed}: {dict(run.counts)}", *run.history, sep="\n")
    assert all(run.counts[call] for call in ("pull", "ack", "nack", "seek", "redrive", "discard", "failed commit",
                                             "failed cursor", "failed block", "cancel", "hostile DDL", "hang up",
                                             "delete", "erase", "truncate", "release", "pause", "resume",
                                             "send once", "duplicate", "mq_cancel", "mq_reschedule",
                                             "archive", "compact", "dump", "wait", "vain wait", "retry"))
