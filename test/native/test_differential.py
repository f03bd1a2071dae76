"""The same seeded statements give the same rows from a topic and from a table."""

import collections
import itertools
import os
import random

import psycopg
import pytest

from differential import SCHEMA, STATEMENTS, WAYS, both, delete, erase, in_a_procedure, insert, pull_of, read, send
from plans import explain

SEEDS = int(os.environ.get("MQSTORE_DIFFERENTIAL_SEEDS", 3))
STEPS = 400
LEVELS = ["READ COMMITTED", "REPEATABLE READ", "SERIALIZABLE"]
PARALLEL = "SET parallel_setup_cost = 0; SET parallel_tuple_cost = 0; SET min_parallel_table_scan_size = 0"
SERIAL = "RESET parallel_setup_cost; RESET parallel_tuple_cost; RESET min_parallel_table_scan_size"
EVERYTHING = both("SELECT concat_ws(' ', key, tag, extra_keys, body) FROM {t}")


class Run:
    def __init__(self, db, other, seed):
        self.db, self.other, self.rng = db, other, random.Random(seed)
        self.depth = 0  # 1 in a transaction, and one more for each savepoint
        self.cursors = []  # (name, depth, whether it is held, rows so far from the topic, and from the table)
        self.names = (f"c{number}" for number in itertools.count())
        self.has_removed = False  # in the open transaction, so the other session could have to wait
        self.is_outdated = False  # the other session has removed during it
        self.earlier = []
        self.counts = collections.Counter()

    def compare(self, what, from_topic, from_table):
        assert collections.Counter(from_topic) == collections.Counter(from_table), what
        self.counts["with rows"] += bool(from_table)

    def draw(self):
        """Often one that has run before, so that a cached plan meets other circumstances."""
        if not self.earlier or self.rng.random() < 0.6:
            self.earlier.append(self.rng.choice(STATEMENTS)(self.rng))
            return self.earlier[-1]
        return self.rng.choice(self.earlier[-30:])

    def run_statement(self):
        statement = self.draw()
        run = self.rng.choice([run for run, allows in WAYS if allows(statement)])
        print(run.__name__, statement.topic)
        removes = "DELETE" in statement.table
        self.has_removed |= removes and self.depth > 0
        if not (removes and self.is_outdated):
            self.compare(statement, run(self.db, statement.topic), run(self.db, statement.table))
        elif "mq_erase" not in statement.topic:  # which goes by the latest state
            self.compare(statement, self.or_conflict(run, statement.topic), self.or_conflict(run, statement.table))

    def or_conflict(self, run, sql):
        try:
            with self.db.transaction():
                return run(self.db, sql)
        except psycopg.errors.SerializationFailure:
            return ["conflict"]

    def let_the_other_commit(self):
        if self.depth == 0:
            statement = self.draw()
        elif self.has_removed or self.rng.random() < 0.4:
            statement = self.rng.choice([insert, send])(self.rng)
        else:
            statement = self.rng.choice([delete, erase])(self.rng)
            self.is_outdated = True
        print("other:", statement.topic)
        with self.other.transaction():
            self.compare(statement, self.other.column(statement.topic), self.other.column(statement.table))
        if self.is_outdated and self.rng.random() < 0.5:
            self.other.execute("SELECT mq_flush()")  # for the verdict

    def open_cursor(self):
        statement = self.draw()
        if self.depth > 0 and not statement.writes and not statement.needs_now:
            name, is_held = next(self.names), self.rng.random() < 0.3
            self.cursors.append((name, self.depth, is_held, [], []))
            for side, sql in (("topic", statement.topic), ("table", statement.table)):
                self.execute(f"DECLARE {name}_{side} NO SCROLL CURSOR {'WITH HOLD' * is_held} FOR {sql}")

    def fetch(self, cursor=None):
        """A few rows; or of the given cursor all, which are then compared."""
        if self.cursors:
            name, _, _, from_topic, from_table = cursor or self.rng.choice(self.cursors)
            from_topic += self.db.column(f"FETCH {'ALL' if cursor else 2} FROM {name}_topic")
            from_table += self.db.column(f"FETCH {'ALL' if cursor else 2} FROM {name}_table")
        if cursor:
            self.compare(name, from_topic, from_table)
            self.execute(f"CLOSE {name}_topic; CLOSE {name}_table")
            self.cursors.remove(cursor)

    def finish_cursors(self, depth, keeps_held=False):
        for cursor in list(self.cursors):
            if cursor[1] >= depth and not (keeps_held and cursor[2]):
                self.fetch(cursor)

    def pull_through_a_cursor(self):
        """A row belongs to the savepoint in which it was fetched, and what is not fetched stays."""
        call, take = pull_of(self.rng, 20)
        with self.db.transaction():
            self.execute(f"DECLARE pulling CURSOR FOR SELECT body FROM {call}")
            for rolls_back in (False, self.rng.random() < 0.5):
                count = self.rng.randint(1, 3)
                with self.db.transaction(force_rollback=rolls_back):
                    self.compare(call, self.db.column(f"FETCH {count} FROM pulling"),
                                 self.db.column(f"SELECT body FROM {take}, {count})"))
            self.execute("CLOSE pulling")

    def execute(self, sql):
        print(sql)
        self.db.execute(sql)

    def begin(self):
        self.execute("SAVEPOINT s" if self.depth else f"BEGIN ISOLATION LEVEL {self.rng.choice(LEVELS)}")
        self.depth += 1

    def end(self):
        if self.depth == 0:
            return
        commits = self.rng.random() < 0.6
        if self.depth > 1 and commits:
            self.cursors = [(name, min(depth, self.depth - 1), *rest) for name, depth, *rest in self.cursors]
            self.execute("RELEASE s")
        elif self.depth > 1:
            self.finish_cursors(self.depth)
            self.execute("ROLLBACK TO s; RELEASE s")
        else:
            self.finish_cursors(1, keeps_held=commits)
            self.execute("COMMIT" if commits else "ROLLBACK")
            self.finish_cursors(1)
            self.has_removed = self.is_outdated = False
        self.depth -= 1
        self.compare("everything", self.db.column(EVERYTHING.topic), self.db.column(EVERYTHING.table))

    def call_procedure(self):
        if self.depth == 0:
            steps = [self.rng.choice([self.draw(), self.draw(), both("COMMIT"), both("ROLLBACK")]) for _ in range(6)]
            print("procedure:", [step.topic for step in steps])
            self.compare(steps, in_a_procedure(self.db, [step.topic for step in steps]),
                         in_a_procedure(self.db, [step.table for step in steps]))

    def truncate(self):
        """It would keep the other session waiting, so it is undone or committed at once."""
        if not self.cursors:
            with self.db.transaction(force_rollback=self.depth > 0):
                self.execute("TRUNCATE mq.t, model")
                self.run_statement()
                self.run_statement()

    def change_planning(self):
        self.execute(self.rng.choice([PARALLEL, SERIAL, SERIAL]))
        for method in ("nestloop", "hashjoin", "material", "memoize"):
            self.execute(f"SET enable_{method} = {self.rng.random() < 0.7}")

    def read_in_parallel(self):
        statement = read(self.rng)
        print("in parallel:", statement.topic)
        with self.db.transaction(force_rollback=True):
            self.db.execute(PARALLEL)
            plan = explain(self.db, statement.topic, "COSTS off")
            self.counts["parallel"] += any(node["Parallel Aware"] and node.get("Relation Name") == "t" for node in plan)
            self.compare(statement, self.db.column(statement.topic), self.db.column(statement.table))

    def step(self):
        weights = {self.run_statement: 20, self.let_the_other_commit: 5, self.open_cursor: 4, self.fetch: 4,
                   self.begin: 3 if self.depth < 2 else 1.5, self.end: 4, self.call_procedure: 2, self.truncate: 0.3,
                   self.change_planning: 2, self.pull_through_a_cursor: 1, self.read_in_parallel: 4}
        self.rng.choices(list(weights), list(weights.values()))[0]()


@pytest.mark.parametrize("seed", range(SEEDS))
def test_a_topic_answers_as_a_table(connect, seed):
    db = connect(prepare_threshold=None)
    db.execute(SCHEMA)
    run = Run(db, connect(), seed)
    for _ in range(STEPS):
        run.step()
    while run.depth:
        run.end()
    print(run.counts)
    assert run.counts["with rows"] > STEPS / 4 and run.counts["parallel"] > 0
