"""32 workers nack, release, abandon and roll back at random, and the server crashes under them.

MQSTORE_WORKER_CRASHES is the number of crashes, and so sets how long it runs.
"""

import collections
import os

import pytest

from faults import keyed
from harness import Ledger, wait_until

CRASHES = int(os.environ.get("MQSTORE_WORKER_CRASHES", 2))
WORKERS = 32
KEYS = 40
PULLED_BETWEEN_CRASHES = 1500

Event = collections.namedtuple("Event", "event id attempt key queue_offset pull at leased_until",
                               defaults=("k", None, 2, 20, 30))


class Workers(Ledger):
    """Only the ledger's threads, which reconnect for ever."""

    def __init__(self, cluster, name):
        super().__init__(cluster, pause=0)
        self.name = name
        self.steps = [self.work] * WORKERS

    def work(self, db, rng):
        pulled = keyed.work(db, rng, [self.name], KEYS)
        self.counts["pulled"] += pulled
        if not pulled:
            db.execute("SELECT mq_wait('keyed', %s, '50 ms')", [self.name])

    def wait_for_pulls(self):
        target = self.counts["pulled"] + PULLED_BETWEEN_CRASHES
        wait_until(lambda: self._errors or self.counts["pulled"] >= target, "the workers to advance", 120)


@pytest.mark.parametrize("name", keyed.GROUPS)
def test_leases_and_order_hold(make_cluster, name):
    cluster = make_cluster({"max_connections": WORKERS + 10, "plan_cache_mode": "force_generic_plan"})
    cluster.execute(keyed.SCHEMA)
    with Workers(cluster, name) as workers:
        for crash in range(CRASHES):
            if crash % 2:
                cluster.execute("CHECKPOINT")
            workers.wait_for_pulls()
            cluster.restart("kill")
        workers.wait_for_pulls()
    with cluster.connect() as db:
        counts = keyed.check(db)
        keyed.drain(db, [name] if name == "limited" else ["plain", "by_key"])
        keyed.check(db)
        assert db.rows("SELECT * FROM mq_verify()") == []
    print(dict(counts))
    assert all(counts[f"{name}_{event}"] for event in ["ack", "keep", "nack", "release", "bury", "expiry"])
    assert bool(counts[f"{name}_put_back"]) == (name == "by_key")


def test_the_check_allows_a_late_ack_of_what_an_operator_gave_up(db):
    db.execute(keyed.SCHEMA)
    db.execute("INSERT INTO keyed_sent SELECT mq_send('keyed', 'job', tag => 'work')")
    db.execute("SELECT keyed_pull('plain', 1, 0.001)")
    wait_until(lambda: db.value("SELECT retrying FROM mq_groups WHERE consumer_group = 'plain'"), "the lease to end")
    db.execute("""INSERT INTO keyed_log (consumer_group, event, id, at)
                  SELECT 'plain', 'give_up', id, date_part('epoch', clock_timestamp())
                  FROM keyed_sent WHERE mq_retry('keyed', 'plain', id, dead => true)""")
    assert db.value("SELECT keyed_answer(job, 'ack') FROM keyed_log job WHERE event = 'delivery'")
    assert keyed.check(db) == {"plain_delivery": 1, "plain_give_up": 1, "plain_ack": 1}


@pytest.mark.parametrize("complaint, events", [
    ("overtook", [("delivery", "c", 1, "k", 3)]),
    ("overtook", [("release", "a", 1), ("delivery", "b", 2, "k", 2)]),
    ("was overtaken", [("ack", "a", 1), ("ack", "b", 1), ("delivery", "c", 1, "k", 0)]),
    ("was in hand", [("delivery", "a", 2, "k", 1, 2, 9)]),
    ("was not retrying", [("hurry", "a", None, None, None, None, 5)]),
    ("after it was finished", [("nack", "a", 1), ("give_up", "a", None), ("delivery", "a", 2, "k", 1)]),
    ("wrong attempt", [("release", "a", 1), ("delivery", "a", 1, "k", 1)]),
    ("after it was finished", [("bury", "a", 1), ("delivery", "a", 2, "k", 1)]),
    ("ended no lease", [("nack", "a", 1, None, None, None, 5), ("ack", "b", 1)]),
    ("ended no lease", [("delivery", "a", 2, "k", 1), ("ack", "a", 1)]),
    ("ended no lease", [("nack", "a", 1), ("give_up", "a", None), ("ack", "a", 1)]),
    ("ended no lease", [("give_up", "a", None), ("ack", "a", 2)]),
    ("ended no lease", [("give_up", "a", None), ("nack", "a", 1)]),
    ("ended no lease", [("give_up", "a", None), ("ack", "a", 1), ("ack", "a", 1)]),
])
def test_the_check_notices(complaint, events):
    replay = keyed.Replay(by_key=True)
    first_pull = [("delivery", "a", 1, "k", 1, 1, 0, 10), ("delivery", "b", 1, "k", 2, 1, 0, 10)]
    *sound, wrong = [Event(*event) for event in first_pull + events]
    for event in sound:
        replay.add(event)
    with pytest.raises(AssertionError, match=complaint):
        replay.add(wrong)


@pytest.mark.parametrize("complaint, deliveries", [
    ("passed max_leased", [(str(n), 1, None, n, n, 0, 10) for n in range(keyed.MAX_LEASED + 1)]),
    ("passed max_per_key", [(str(n), 1, "k", n, n, 0, 10) for n in range(keyed.MAX_PER_KEY + 1)]),
    ("during the open pull", [("a", 1, "k", 1, 1, 0, None), ("b", 1, "k", 2, 2, 0, 10)]),
    ("passed the rate", [(str(n), 1, None, n, n, 1, 0.5) for n in range(keyed.RATE // 5 + keyed.MAX_LEASED + 1)]),
    ("passed rate_per_key",
     [(str(n), 1, "k", n, n, 1, 0.5) for n in range(keyed.RATE_PER_KEY // 5 + keyed.MAX_LEASED + 1)]),
])
def test_the_check_of_limits_notices(complaint, deliveries):
    replay = keyed.Replay(by_key=False, is_limited=True)
    *sound, wrong = [Event("delivery", *delivery) for delivery in deliveries]
    for event in sound:
        replay.add(event)
    with pytest.raises(AssertionError, match=complaint):
        replay.add(wrong)
