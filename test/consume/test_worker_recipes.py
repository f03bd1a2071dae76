"""The manual's recipes for workers, run from their page."""

import os
import signal
from datetime import timedelta

import pytest
from consuming import Group, attempts, bodies
from psycopg.rows import namedtuple_row
from test_recipes import code_blocks


def function(program, name):
    names = {}
    exec(program, names)
    return names[name]


@pytest.fixture
def worker(connect):
    return connect(row_factory=namedtuple_row)


@pytest.fixture
def jobs(db):
    return Group(db, "workers", "jobs").create()


def test_acknowledging_a_batch(jobs, worker):
    work_off_a_batch = function(*code_blocks("recipes.md", "Acknowledging a batch"), "work_off_a_batch")
    ids = jobs.send("good", "bad", "slow", "good")

    def handle(message):
        if message.body == "bad":
            raise ValueError("no good")
        if message.body == "slow":
            jobs.release(message.id)
            jobs.pull(1, "1 h")
    assert work_off_a_batch(worker, handle) == [ids[2]]
    assert [(row.body, row.state, row.reason) for row in jobs.pending()] == [("bad", "retrying", "no good"),
                                                                             ("slow", "leased", None)]
    jobs.alter("paused", True)
    assert work_off_a_batch(worker, handle) == []


def test_priorities(db, worker):
    set_up, program = code_blocks("recipes.md", "Priorities")
    db.execute(set_up)
    next_job = function(program, "next_job")
    db.execute("SELECT mq_send(topic, 'job') FROM unnest('{bulk,normal,bulk,urgent}'::text[]) topic")
    assert [next_job(worker).topic for _ in range(3)] == ["urgent", "normal", "bulk"]
    db.execute("SELECT mq_send('urgent', 'job')")
    assert [next_job(worker).topic for _ in range(2)] == ["urgent", "bulk"]


def test_rate_limits(db):
    db.execute(*code_blocks("recipes.md", "Rate limits"))
    group = Group(db, "callers", "calls")
    group.alter("max_attempts", 1)
    group.send(*["busy"] * 70, key="busy")
    group.send("quiet", key="quiet")
    # One transaction, so that the minute stays the same.
    with db.transaction():
        started = db.column("SELECT body FROM pull_calls(50)") + db.column("SELECT body FROM pull_calls(50)")
        next_minute = db.value("SELECT date_trunc('minute', now())") + timedelta(minutes=1)
    assert sorted(started) == ["busy"] * 60 + ["quiet"]
    waiting = [row for row in group.pending() if row.state != "leased"]
    assert [(row.state, row.due_at >= next_minute) for row in waiting] == [("retrying", True)] * 10

    db.execute("UPDATE call_counts SET minute = minute - interval '1 min'")
    group.send("next minute", key="busy")
    assert "next minute" in bodies(db.rows("SELECT * FROM pull_calls(50)"))


def test_graceful_shutdown(jobs, worker):
    work_until_stopped = function(*code_blocks("recipes.md", "Graceful shutdown"), "work_until_stopped")
    jobs.alter("max_attempts", 1)
    jobs.send("a", "b", "c", "d")
    handled = []

    def handle(message):
        if message.body == "b":
            os.kill(os.getpid(), signal.SIGTERM)
        handled.append(message.body)
    old_handler = signal.getsignal(signal.SIGTERM)
    try:
        work_until_stopped(worker, handle)
    finally:
        signal.signal(signal.SIGTERM, old_handler)
    assert handled == ["a", "b"] and attempts(jobs.pull()) == [("c", 2), ("d", 2)] and jobs.pending() == []
