"""Sending once, and cancelling, in a large topic."""

import itertools
from functools import partial
from typing import Iterator

from ..contestants import InPostgres, MqStore
from ..lineup import lineup, stores
from ..pgbench import Script
from ..results import Figure, Result, Target
from ..rounds import Plan, expect, interleave, progress, race
from ..server import settle
from ..workload import FIRST_KEY, SMALL

SEND_ONCE = "SELECT count(mq_send_once('events', {key}, {body}, key => {key})) {source}"
SEND_DELAYED = "SELECT count(mq_send_once('events', {key}, {body}, delay => interval '1 day')) {source}"
CANCEL = "SELECT 1 / mq_cancel('events', mq_id(:key::text))::int"
CANCELS_A_TURN = 200
STRIDE = 1_000_003


class UniqueTable(InPostgres):
    """A job table with a second key, by which it refuses duplicates."""

    SEND = "INSERT INTO jobs (dedup_key, key, body) SELECT {key}, {key}, {body} {source} ON CONFLICT DO NOTHING"

    def __init__(self, store: MqStore):
        super().__init__(store.cluster)
        self.db.execute("CREATE TABLE jobs (id bigserial PRIMARY KEY, dedup_key text UNIQUE, key text, body text)")
        self.db.execute("CREATE INDEX ON jobs (key)")


def send_turn(contestant: InPostgres, template: str, transactions: int) -> float:
    seconds = contestant.send(SMALL, transactions, template)
    settle(contestant.cluster)
    return seconds


def send_once(plan: Plan) -> Result:
    """Send batches with mq_send_once to a topic of 10 million messages."""
    messages = plan.size(10_000_000)
    with lineup([]) as contestants:
        store = contestants["mqstore"]
        runs = {"mq_send_once": partial(send_turn, store, SEND_ONCE), "mq_send": partial(send_turn, store, store.SEND)}
        progress("  filling")
        if plan.rivals("table"):
            table = UniqueTable(store)
            runs["table"] = partial(send_turn, table, table.SEND)
            runs["table"](messages // SMALL.messages)
        # Last, and with the call that is measured, so that the topic has the id filter of one in steady use.
        runs["mq_send_once"](messages // SMALL.messages)
        # Short turns, since each makes the topic larger.
        samples = race(runs, SMALL.messages, plan.rounds(7), plan.seconds(0.25))
        if plan.rivals("table"):
            expect("rows stored", table.db.value("SELECT count(*) FROM jobs"), table.next_key - FIRST_KEY)
    return Result([Figure(f"`mq_send_once` to {messages:,} messages, {SMALL}", "msg/s", samples,
                          [Target("mq_send", at_least=0.5), Target("table", at_least=2)])])


def cancel_ms(store: MqStore, delays: int, turns: Iterator[int]) -> float:
    """Each cancel is a transaction. A prime stride scatters them, and takes none twice."""
    first = next(turns) * CANCELS_A_TURN
    script = f"\\set key {FIRST_KEY} + :number * {STRIDE} % {delays}\n\\set number :number + 1\n{CANCEL}"
    return Script(store.cluster, script, variables={"number": first}).run(CANCELS_A_TURN) / CANCELS_A_TURN * 1000


def cancel(plan: Plan) -> Result:
    """Cancel one of 10 million delayed messages, and one of 10,000."""
    sizes = {f"{count:,} delayed": count for count in (plan.size(10_000_000), 10_000)}
    many, few = sizes
    with stores(*sizes) as named:
        for name, store in named.items():
            progress(f"  filling: {name}")
            InPostgres.send(store, SMALL, sizes[name] // SMALL.messages, SEND_DELAYED)
            settle(store.cluster)
            # The flush would hide the rest.
            store.db.execute("ALTER DATABASE postgres SET synchronous_commit = off")
            expect("messages delayed", store.db.value("SELECT delayed FROM mq_topics"), sizes[name])
        samples = interleave({name: partial(cancel_ms, store, sizes[name], itertools.count())
                              for name, store in named.items()}, plan.rounds(11))
    return Result([Figure(f"`mq_cancel` of one of {many} messages, commits not waiting for the disk", "ms",
                          samples, [Target(few, at_most=2)])])
