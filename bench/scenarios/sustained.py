"""Sending and consuming for minutes, beside a transaction that holds back vacuum."""

from ..contestants import MqStore, SqlQueue, Table
from ..pgbench import Script, alternate
from ..results import Figure, Result, Samples, Target
from ..rounds import Plan, progress
from ..server import server
from ..workload import ORDERS, Load

LOAD = Load(10, ORDERS, clients=4)
BACKLOG = 4000
HELD, FREE = "beside it", "without it"

# Each side cleans up as it goes: the table by an eager autovacuum, the store by retention.
SETTINGS = {"shared_buffers": "1GB", "max_wal_size": "2GB", "min_wal_size": "2GB",
            "autovacuum_naptime": "5s", "autovacuum_vacuum_cost_delay": 0, "mqstore.retention": "10s"}


def send_and_consume(queue: SqlQueue) -> Script:
    """A standing backlog keeps every pull full, so a pass through the script moves one batch in and one out."""
    queue.fill(LOAD, BACKLOG)
    script = queue.send_script(LOAD)
    script.text += queue.PULL.format(limit=LOAD.batch)
    return script


def curves(kind: type[SqlQueue], rounds: int, seconds: float) -> Samples:
    """Two servers take turns. The one with the open transaction works three times as long as the other."""
    with server(SETTINGS) as held, server(SETTINGS) as free, held.connect() as holder:
        queues = {HELD: kind(held), FREE: kind(free)}
        scripts = {name: send_and_consume(queue) for name, queue in queues.items()}
        holder.execute("BEGIN ISOLATION LEVEL REPEATABLE READ")
        # Its first query takes the snapshot.
        rates = alternate(scripts, rounds, seconds, warm_up_s=seconds / 5, slice_s=0.6, shares={FREE: 1 / 3},
                          once_warm=lambda: holder.execute("SELECT count(*) FROM pg_class"))
        holder.execute("COMMIT")
        for name, queue in queues.items():
            if queue.unread() - BACKLOG > 0.01 * sum(rates[name]) * seconds * LOAD.batch:
                raise RuntimeError(f"the consumers fell behind by {queue.unread():,} messages")
    return {name: [rate * LOAD.batch for rate in values] for name, values in rates.items()}


def long_transaction(plan: Plan) -> Result:
    """Send and consume for 2 minutes beside an open REPEATABLE READ transaction."""
    rounds, seconds = plan.rounds(24), plan.seconds(5)
    last = max(1, rounds // 4)
    result = Result([], curve_step_s=seconds)
    for name in ["mqstore", *plan.rivals("table")]:
        progress(f"  {name}")
        samples = curves(MqStore if name == "mqstore" else Table, rounds, seconds)
        targets = [Target(FREE, at_least=0.95)] if name == "mqstore" else []
        result.figures += [
            Figure(f"{name}: send and consume {LOAD}, for {rounds * seconds:g} s beside an open REPEATABLE READ "
                   "transaction", "msg/s", samples, targets),
            Figure(f"{name}: the last {last * seconds:g} s beside that transaction", "msg/s",
                   {side: values[-last:] for side, values in samples.items()}, targets)]
        result.curves.update({f"{name}, {side}": values for side, values in samples.items()})
    return result
