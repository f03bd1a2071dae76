"""What a group's limits cost, and how well it keeps a rate."""

import time
from functools import partial

from harness import Cluster, wait_until

from ..job_queues import KEYS, JobTopic, NextTopic, PlainTopic
from ..machine import cpu_seconds
from ..pgbench import Script
from ..results import Figure, Result, Target
from ..rounds import Plan, expect, interleave
from ..server import server
from .jobs import CONNECTIONS, contest, only, stick_a_key

RATES = (1, 100, 20_000)
RATE_WORKERS = 4
NEVER_MET = 1_000_000


def limits(plan: Plan) -> Result:
    """Jobs under max_per_key, under limits that are never met, and beside a key at its limit."""
    behind = plan.size(2_000_000)
    with server(CONNECTIONS) as cluster:
        stuck = NextTopic(cluster, "stuck", max_per_key=3)
        stick_a_key(stuck, behind, leased=3)
        rates, _ = contest(plan, {
            "max_per_key": (NextTopic(cluster, "per_key", max_per_key=3), 64),
            "never met": (NextTopic(cluster, "never", max_leased=NEVER_MET, max_per_key=NEVER_MET,
                                    rate=f"{100 * NEVER_MET}/s"), 64),
            "stuck": (stuck, 64), "no limit": (NextTopic(cluster, "free"), 64)})
    targets = [Target("no limit", at_least=0.8)]
    return Result([
        Figure(f"`mq_next` with `max_per_key` 3 over {KEYS:,} keys, 64 workers", "jobs/s",
               only(rates, "max_per_key", "no limit"), targets),
        Figure("The same with limits that are never met", "jobs/s", only(rates, "never met", "no limit"), targets),
        Figure(f"The same with one key at its limit and {behind:,} messages behind it", "jobs/s",
               {"stuck": rates["stuck"], "none stuck": rates["max_per_key"]}, [Target("none stuck", at_least=0.8)])])


def keep_a_rate(cluster: Cluster, rate: int, seconds: float) -> tuple[float, float]:
    """The share of the rate that was delivered after the first burst, and the workers' share of a core."""
    topic = PlainTopic(cluster, f"rate_{rate}", rate=f"{rate}/s")
    topic.stock(int(rate * (seconds + 5)) + 10)
    work = f"SELECT mq_wait('{topic.name}', 'workers', '1 h');\nSELECT id FROM mq_pull('{topic.name}', 'workers', 100);"

    def next_delivery() -> tuple[float, int]:
        """At a low rate, the count must begin and end with one."""
        before = topic.unfinished()
        while (left := topic.unfinished()) == before:
            time.sleep(0.002)
        return time.monotonic(), left

    with Script(cluster, work, RATE_WORKERS).start("--time=86400"):
        next_delivery()
        time.sleep(0.5)
        pids = topic.db.column("SELECT pid FROM pg_stat_activity WHERE application_name = 'pgbench'")
        (began, first), cpu_before = next_delivery(), sum(map(cpu_seconds, pids))
        time.sleep(seconds)
        (ended, last), cpu = next_delivery(), sum(map(cpu_seconds, pids)) - cpu_before
    topic.db.execute(f"SELECT mq_drop_topic('{topic.name}'); DROP SEQUENCE {topic.name}_empty")
    return (first - last) / (ended - began) / rate, cpu / (ended - began)


def key_memory(cluster: Cluster, keys: int) -> tuple[float, float]:
    """Megabytes after each of so many keys has had a message, and once their rate lets them go again."""
    topic = JobTopic(cluster, "many_keys", rate_per_key="6/min")
    topic.send(keys, key="gen_random_uuid()::text")
    used = partial(topic.db.value, "SELECT memory_pending / 1e6::float8 FROM mq_status")
    topic.db.execute("SET mqstore.max_pull_bytes = '1GB'")
    expect("messages pulled", topic.db.value("SELECT count(*) FROM mq_pull('many_keys', 'workers', %s)", [keys]), keys)
    most = used()
    wait_until(lambda: used() == 0, "the keys' memory to be freed", timeout=120)
    return most, used()


def rates(plan: Plan) -> Result:
    """A backlog behind rates from 1 to 20,000 a second, and the memory of rate_per_key."""
    figures = []
    with server() as cluster:
        turns = {str(rate): partial(keep_a_rate, cluster, rate, plan.seconds(10)) for rate in RATES}
        for rate, runs in interleave(turns, plan.rounds(1)).items():
            figures.append(Figure(f"Delivered of a backlog under `rate` {int(rate):,}/s", "× the rate",
                                  {"mqstore": [share for share, _ in runs]}, [Target(at_least=0.95, at_most=1.05)]))
            figures.append(Figure(f"The CPU time of its {RATE_WORKERS} workers", "% of a core",
                                  {"mqstore": [100 * cpu for _, cpu in runs]}, [Target(at_most=1)] * (rate == "1")))
        keys = plan.size(1_000_000)
        limited, free = key_memory(cluster, keys)
    return Result([*figures,
                   Figure(f"Shared memory while `rate_per_key` limits {keys:,} keys", "MB", {"mqstore": [limited]}),
                   Figure("The same once it limits none", "MB", {"mqstore": [free]}, [Target(at_most=0)])])


def shared_queue(plan: Plan) -> Result:
    """16 members who pull without a lease, from one shared queue and from 16 queues."""
    with server() as cluster:
        samples, _ = contest(plan, {"shared": (PlainTopic(cluster, "one", queues=1, share_queues=True), 16),
                                    "16 queues": (PlainTopic(cluster, "many", queues=16), 16)}, batch=32, seconds=0.5)
    return Result([Figure("Pull and commit 32 messages, 16 members on one queue with `share_queues`", "msg/s", samples,
                          [Target("16 queues", at_least=0.8)])])
