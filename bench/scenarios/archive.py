"""The archive against the commitlog: space, catching up, lookups and restarts."""

from functools import partial

from ..event_store import EventStore, event_store
from ..machine import read_through, written_bytes
from ..results import Figure, Result, Target
from ..rounds import Plan, interleave, progress, timed
from ..server import settle
from ..workload import LARGE
from .reading import LOOKUP_CLIENTS, catch_up, lookup_rates
from .scale import mark_bytes


def fill_both(archived: EventStore, logged: EventStore, messages: int) -> dict[str, EventStore]:
    progress("  filling: archive")
    archived.fill_archive(messages)
    progress("  filling: commitlog")
    logged.fill(LARGE, messages)
    settle(logged.cluster)
    return {"archive": archived, "commitlog": logged}


def logged_bytes(store: EventStore) -> int:
    """Without the fixed slot table of each index file."""
    slots = 4 * int(store.db.value("SHOW mqstore.index_slots"))
    return store.disk_bytes() - slots * len(list((store.cluster.store / "index").iterdir()))


def cached_catch_up(store: EventStore, messages: int) -> float:
    read_through(store.cluster.store)
    return catch_up(store, messages, from_disk=False)


def archive_read(plan: Plan) -> Result:
    """An archived event's size, and catching up from the archive, cached and cold."""
    messages = plan.size(1_000_000)
    with event_store(plan) as archived, event_store(plan) as logged:
        stores = fill_both(archived, logged, messages)
        sizes = {"archive": [written_bytes(archived.cluster.store / "archive") / messages],
                 "commitlog": [logged_bytes(logged) / messages]}
        # Pages that the worker has mapped cannot be evicted.
        for store in stores.values():
            store.restart()
        cached = interleave({name: partial(cached_catch_up, store, messages) for name, store in stores.items()},
                            plan.rounds())
        cold = interleave({name: partial(catch_up, store, messages, from_disk=True) for name, store in stores.items()},
                          plan.rounds())
    work = f"Catch up on {messages:,} archived events, 1 client"
    return Result([Figure("An archived event with its id and key indexes", "B", sizes,
                          [Target("commitlog", at_most=0.3)]),
                   Figure(f"{work}, cached", "msg/s", cached, [Target("commitlog", at_least=0.8)]),
                   Figure(f"{work}, from a cold cache", "msg/s", cold, [Target("commitlog", at_least=1)])])


def archive_find(plan: Plan) -> Result:
    """mq_find_key among 10 million archived events."""
    messages = plan.size(10_000_000)
    with event_store(plan) as archived, event_store(plan) as logged:
        stores = fill_both(archived, logged, messages)
        for store in stores.values():
            read_through(store.cluster.store)
        samples = lookup_rates(dict(stores), plan)
    return Result([Figure(f"Find a key among {messages:,} archived events, {LOOKUP_CLIENTS} clients", "lookups/s",
                          samples, [Target("commitlog", at_least=0.5)])])


def restart_ms(store: EventStore) -> float:
    """Until the oldest message can be pulled."""
    def restart() -> None:
        store.restart()
        with store.db.transaction(force_rollback=True):
            store.db.row("SELECT id FROM mq_pull('events', 'readers', 1)")
    return timed(restart) * 1000


def archive_restart(plan: Plan) -> Result:
    """A restart, and the size of MARK, with ten times the archive."""
    messages = plan.size(5_000_000)
    with event_store(plan) as large, event_store(plan) as small:
        stores = {"mqstore": large, "a tenth of it": small}
        for store, count in ((large, messages), (small, messages // 10)):
            progress(f"  filling: {count:,}")
            store.fill_archive(count)
        marks = {name: [mark_bytes(store)] for name, store in stores.items()}
        times = interleave({name: partial(restart_ms, store) for name, store in stores.items()}, plan.rounds(9))
    within = [Target("a tenth of it", at_most=1.5)]
    return Result([Figure(f"With {messages:,} archived events: a restart", "ms", times, within),
                   Figure(f"With {messages:,} archived events: the size of MARK", "B", marks, within)])
