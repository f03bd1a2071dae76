"""The manual's recipes for workers, run from their page."""

import os
import signal
from datetime import timedelta

import pytest
from consuming import BRIEF, LONG, Group, attempts, bodies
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


def work(worker, handle, last):
    """Runs the recipe's worker, and stops it during the job whose body is `last`."""
    def handle_and_stop(job):
        if job.body == last:
            os.kill(os.getpid(), signal.SIGTERM)
        handle(job)
    old_handler = signal.getsignal(signal.SIGTERM)
    try:
        function(*code_blocks("recipes.md", "A worker with batches"), "work_until_stopped")(worker, handle_and_stop)
    finally:
        signal.signal(signal.SIGTERM, old_handler)


@pytest.mark.parametrize("order", ["ordered", "ordered_by_key"])
def test_nothing_overtakes_a_job_that_fails(jobs, worker, order):
    jobs.alter(order, True)
    jobs.subscribe(retry_delays="{0}", max_attempts=2)
    texts = [str(number) for number in range(50)]
    jobs.send(*texts, key="k")
    failed, handled = set(), []

    def handle(job):
        if int(job.body) % 7 == 3 and job.body not in failed:
            failed.add(job.body)
            raise ValueError("no \0 good")
        handled.append(job.body)
    work(worker, handle, last="49")
    assert (handled, jobs.pending()) == (texts, [])


def test_a_worker_that_is_late_ends_nobody_elses_lease(jobs, worker):
    jobs.send("slow", "last")

    def handle(job):
        if job.body == "slow":
            jobs.release(job.id)
            jobs.pull(1, "1 h")
    work(worker, handle, last="last")
    assert jobs.states() == [("slow", "leased")]


def test_a_worker_that_is_stopped_releases_the_rest(jobs, worker):
    jobs.alter("max_attempts", 1)
    jobs.send("a", "b", "c", "d")
    handled = []
    work(worker, lambda job: handled.append(job.body), last="b")
    assert handled == ["a", "b"] and attempts(jobs.pull()) == [("c", 2), ("d", 2)] and jobs.pending() == []


def test_priorities(db, worker):
    set_up, program = code_blocks("recipes.md", "Priorities")
    db.execute(set_up)
    next_job = function(program, "next_job")
    db.execute("SELECT mq_send(topic, 'job') FROM unnest('{bulk,normal,bulk,urgent}'::text[]) topic")
    assert [next_job(worker).topic for _ in range(3)] == ["urgent", "normal", "bulk"]
    db.execute("SELECT mq_send('urgent', 'job')")
    assert [next_job(worker).topic for _ in range(2)] == ["urgent", "bulk"]


def test_fair_jobs(db):
    db.execute(*code_blocks("recipes.md", "Fair jobs for many customers"))
    group = Group(db, "callers", "calls")
    group.alter("max_attempts", 1)
    group.send(*["busy"] * 2000, key="busy")
    group.send("quiet", key="quiet")

    def start(count):
        jobs = []
        while len(jobs) < count:
            assert group.wait()
            jobs += db.rows("SELECT * FROM mq_next('calls', 'callers', '1 h', max_messages => 10)")
        return jobs
    began = group.now()
    running = start(4)
    assert sorted(bodies(running)) == ["busy"] * 3 + ["quiet"] and group.now() - began >= timedelta(seconds=0.2)
    assert not group.wait(timedelta(seconds=0.2))

    # One worker dies, and one is told to come back later.
    dying, refused, _ = [job for job in running if job.body == "busy"]
    group.extend(dying.id, BRIEF)
    group.release(refused.id, delay=LONG)
    assert bodies(start(2)) == ["busy"] * 2 and [letter.id for letter in group.dead_letters()] == [dying.id]
