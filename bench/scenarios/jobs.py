"""Workers who lease jobs and acknowledge them, and workers who wait."""

import contextlib
import time
from functools import partial
from typing import Callable

from harness import Cluster, wait_until

from ..contestants import MqStore
from ..job_ceiling import JobWal, NextWal
from ..job_queues import JOB_BYTES, KEYS, JobQueue, JobTable, JobTopic, NextTopic, crew
from ..machine import cpu_seconds
from ..pgbench import Script
from ..redis import redis_program, redis_server
from ..results import Figure, Result, Samples, Target
from ..rounds import Plan, calibrate, expect, interleave, progress, timed
from ..server import server
from ..workload import body

CONNECTIONS = {"max_connections": 300}
ROUNDS = 7
WAITERS = {f"{count} waiters": count for count in (200, 2)}
WAIT_AND_PULL = f"SELECT mq_wait('events', 'readers', '1 hour');\n{MqStore.PULL.format(limit=1)}"
SEND_EVERY_S = 0.005


def redis_turn(stack: contextlib.ExitStack, workers: int, batch: int, seconds: float) -> Callable[[], float]:
    redis = stack.enter_context(redis_server(durable=True))

    def run(batches: int) -> float:
        return redis.finish_jobs(max(batches, workers) * batch, workers, batch, body(JOB_BYTES))

    batches = max(calibrate(run, seconds), workers)
    return lambda: batches * batch / run(batches)


def contest(plan: Plan, entrants: dict[str, tuple[JobQueue, int]], batch: int = 1, seconds: float = 1,
            redis_workers: int = 0) -> tuple[Samples, Samples]:
    """Of each queue and its number of workers: finished jobs a second, and the percentage of empty pulls."""
    seconds = plan.seconds(seconds)
    with contextlib.ExitStack() as stack:
        crews = {}
        for name, (queue, workers) in entrants.items():
            progress(f"  warming up: {name}")
            crews[name] = stack.enter_context(crew(queue, workers, batch, seconds))
        turns: dict[str, Callable[[], float]] = {name: partial(each.turn, seconds) for name, each in crews.items()}
        if redis_workers and plan.rivals("Redis") and redis_program():
            turns["Redis"] = redis_turn(stack, redis_workers, batch, seconds)
        rates = interleave(turns, plan.rounds(ROUNDS))
    return rates, {name: each.empty_percents for name, each in crews.items()}


def only(samples: Samples, *names: str) -> Samples:
    return {name: samples[name] for name in names if name in samples}


def rivals(plan: Plan, cluster: Cluster, workers: int) -> dict[str, tuple[JobQueue, int]]:
    kinds = {"table": partial(JobTable, cluster, "jobs"), "WAL": partial(JobWal, cluster, "ceiling")}
    return {name: (kinds[name](), workers) for name in plan.rivals(*kinds)}


def ceiling(work: str, rates: Samples) -> list[Figure]:
    if "WAL" not in rates:
        return []
    return [Figure(f"The ceiling, a bare WAL write in each commit: {work}", "jobs/s", only(rates, "WAL", "table"))]


def jobs(plan: Plan) -> Result:
    """Lease and acknowledge one job at a time, with 64 workers."""
    with server(CONNECTIONS) as cluster:
        entrants: dict[str, tuple[JobQueue, int]] = {"8 queues": (JobTopic(cluster, "eight"), 64),
                                                     "1 queue": (JobTopic(cluster, "one", queues=1), 64),
                                                     "16 workers": (JobTopic(cluster, "fewer"), 16)}
        rates, empty = contest(plan, entrants | rivals(plan, cluster, 64), redis_workers=64)
    work = f"Lease and ack one job of {JOB_BYTES} B at a time, 64 workers"
    return Result([
        Figure(f"{work}, 8 queues", "jobs/s", only(rates, "8 queues", "table", "16 workers", "WAL", "Redis"),
               [Target("WAL", at_least=0.8), Target("16 workers", at_least=1)]),
        Figure("Empty pulls among those", "%", only(empty, "8 queues"), [Target(at_most=1)]),
        Figure(f"{work}, 1 queue", "jobs/s", only(rates, "1 queue", "8 queues"), [Target("8 queues", at_least=0.9)]),
        *ceiling("one job at a time, 64 workers", rates)])


def jobs_next(plan: Plan) -> Result:
    """One job at a time with mq_next, with 64 workers."""
    with server(CONNECTIONS) as cluster:
        kinds = {"table": partial(JobTable, cluster, "jobs"), "WAL": partial(NextWal, cluster, "ceiling")}
        entrants: dict[str, tuple[JobQueue, int]] = {"mqstore": (NextTopic(cluster, "next"), 64)}
        rates, _ = contest(plan, entrants | {name: (kinds[name](), 64) for name in plan.rivals(*kinds)},
                           redis_workers=64)
    return Result([Figure(f"`mq_next`, one job of {JOB_BYTES} B at a time, 64 workers", "jobs/s", rates,
                          [Target("WAL", at_least=0.7), Target("table", at_least=4), Target("Redis", at_least=0.9)])])


def jobs_batch(plan: Plan) -> Result:
    """Lease and acknowledge 100 jobs at a time, with 4 workers."""
    with server() as cluster:
        entrants: dict[str, tuple[JobQueue, int]] = {"mqstore": (JobTopic(cluster, "batches"), 4)}
        rates, _ = contest(plan, entrants | rivals(plan, cluster, 4), batch=100, seconds=0.5, redis_workers=4)
    return Result([Figure(f"Lease and ack 100 jobs of {JOB_BYTES} B at a time, 4 workers", "jobs/s", rates,
                          [Target("WAL", at_least=0.8)]),
                   *ceiling("100 jobs at a time, 4 workers", rates)])


def stick_a_key(topic: JobTopic, behind: int, leased: int = 1) -> float:
    """Returns the seconds in which one pull finds that all the others have to wait."""
    topic.stuck = leased + behind
    topic.send(topic.stuck, key="'stuck'::text")
    topic.db.execute("SELECT mq_flush()")
    expect("jobs leased", topic.lease(leased), leased)
    return timed(lambda: expect("jobs leased behind it", topic.lease(1), 0))


def jobs_by_key(plan: Plan) -> Result:
    """One job at a time in order by key, with 32 workers; also with one key stuck."""
    behind = plan.size(2_000_000)
    with server(CONNECTIONS) as cluster:
        stuck = JobTopic(cluster, "stuck", ordered_by_key=True)
        parking_s = stick_a_key(stuck, behind)
        rates, _ = contest(plan, {"by key": (JobTopic(cluster, "by_key", ordered_by_key=True), 32),
                                  "stuck": (stuck, 32), "unordered": (JobTopic(cluster, "unordered"), 32)})
    return Result([
        Figure(f"Lease and ack one job at a time with `ordered_by_key`, {KEYS:,} keys, 32 workers", "jobs/s",
               only(rates, "by key", "unordered"), [Target("unordered", at_least=0.7)]),
        Figure(f"The same, with one key stuck and {behind:,} messages behind it", "jobs/s",
               {"stuck": rates["stuck"], "none stuck": rates["by key"]}, [Target("none stuck", at_least=0.8)]),
        Figure(f"The one pull that passes {behind:,} messages behind a stuck key", "s", {"mqstore": [parking_s]})])


def asleep(store: MqStore) -> int:
    return store.db.value("SELECT count(*) FROM pg_stat_activity "
                          "WHERE backend_type = 'client backend' AND wait_event_type = 'Extension'")


def cpu_us_a_message(store: MqStore, messages: int) -> float:
    pids = store.db.column("SELECT pid FROM pg_stat_activity WHERE backend_type <> 'autovacuum worker'")
    before = sum(map(cpu_seconds, pids))
    for _ in range(messages):
        store.db.execute("SELECT mq_send('events', 'job')")
        time.sleep(SEND_EVERY_S)
    used = sum(map(cpu_seconds, pids)) - before
    wait_until(lambda: store.unread() == 0, "the waiters to pull every message")
    return used / messages * 1e6


def waiters(plan: Plan) -> Result:
    """The server's CPU time for a message, with 200 workers waiting and with 2."""
    messages = max(1, round(plan.seconds(1) / SEND_EVERY_S))
    with contextlib.ExitStack() as stack:
        turns = {}
        for name, count in WAITERS.items():
            store = MqStore(stack.enter_context(server({**CONNECTIONS, "shared_buffers": "128MB"})))
            stack.enter_context(Script(store.cluster, WAIT_AND_PULL, count).start("--time=86400"))
            wait_until(lambda: asleep(store) == count, f"{name} to wait")
            turns[name] = partial(cpu_us_a_message, store, messages)
            turns[name]()
        samples = interleave(turns, plan.rounds(ROUNDS))
    many, few = WAITERS
    return Result([Figure(f"The server's CPU time to send and pull a message, with {many}", "µs", samples,
                          [Target(few, at_most=1.5)])])
