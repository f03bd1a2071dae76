"""pg_dump and pg_restore of a topic."""

from functools import partial

from harness import Cluster

from ..contestants import MqStore
from ..machine import MB, peak_during, private_bytes
from ..results import Figure, Result, Samples, Target
from ..rounds import Plan, expect, interleave, timed
from ..server import server, settle
from ..workload import LARGE, SMALL

# The indexes do what a topic's own do: find an id, find a key, and read a queue in order.
TABLE = ["CREATE INDEX ON events (id)", "CREATE INDEX ON events (key)", "CREATE INDEX ON events (queue, queue_offset)",
         "VACUUM (FREEZE, ANALYZE) events"]
NO_TEMPORARY_FILE = {"PGOPTIONS": "-c temp_file_limit=0"}


def dump(cluster: Cluster, dbname: str, *arguments: str, **options: object) -> float:
    settle(cluster)
    return timed(partial(cluster.run, "pg_dump", "-Fc", "--no-sync", "-f", cluster.dir / f"{dbname}.dump", *arguments,
                         dbname=dbname, **options))


def restore(cluster: Cluster, dbname: str, table: str, messages: int, **options: object) -> float:
    cluster.execute("CREATE DATABASE copy")
    settle(cluster)
    seconds = timed(partial(cluster.run, "pg_restore", "-d", "copy", cluster.dir / f"{dbname}.dump", **options))
    expect("messages restored", cluster.value(f"SELECT count(*) FROM {table}", dbname="copy"), messages)
    cluster.execute("DROP DATABASE copy")
    cluster.execute("SELECT mq_expire()")
    return seconds


def copy_to_table(cluster: Cluster) -> None:
    cluster.execute("CREATE DATABASE rows")
    columns = cluster.value("""SELECT string_agg(attname || ' ' || atttypid::regtype, ', ' ORDER BY attnum)
                               FROM pg_attribute WHERE attrelid = 'mq.events'::regclass AND attnum > 0""")
    path = cluster.dir / "rows"
    cluster.execute(f"COPY (TABLE mq.events) TO '{path}'")
    for statement in (f"CREATE TABLE events ({columns})", f"COPY events FROM '{path}'", *TABLE):
        cluster.execute(statement, dbname="rows")
    path.unlink()


def dump_and_restore(plan: Plan) -> Result:
    """pg_dump and pg_restore of a topic, against a table of the same rows with its indexes."""
    figures = []
    for load, messages in ((LARGE, plan.size(200_000)), (SMALL, plan.size(1_000_000))):
        with server() as cluster:
            MqStore(cluster).fill(load, messages)
            cluster.execute(f"DROP TABLE {load.bodies.name}_{load.batch}")
            copy_to_table(cluster)
            times = {" ".join(["pg_dump -Fc", *arguments]): interleave(
                {"mqstore": partial(dump, cluster, "postgres", *arguments),
                 "table": partial(dump, cluster, "rows", *arguments)}, plan.rounds()) for arguments in ([], ["-Z0"])}
            times["pg_restore"] = interleave(
                {"mqstore": partial(restore, cluster, "postgres", "mq.events", messages),
                 "table": partial(restore, cluster, "rows", "events", messages)}, plan.rounds())
        figures += [Figure(f"`{program}` of {messages:,} × {load.size_text}", "s", samples,
                           [Target("table", at_most=1)]) for program, samples in times.items()]
    return Result(figures)


def dump_memory(plan: Plan) -> Result:
    """The backend's memory in a dump and a restore of 10 million messages, against 100,000."""
    counts = {f"{count:,}": count for count in (plan.size(10_000_000), plan.size(100_000))}
    peaks: dict[str, Samples] = {"pg_dump": {}, "pg_restore": {}}
    for name, messages in counts.items():
        with server({"shared_buffers": "128MB"}) as cluster, cluster.connect() as db:
            def used(program: str) -> int:
                try:
                    return sum(map(private_bytes, db.column(
                        "SELECT pid FROM pg_stat_activity WHERE application_name = %s", [program])))
                except (OSError, IndexError):  # It has just ended.
                    return 0

            MqStore(cluster).fill(SMALL, messages)
            for program, run in (("pg_dump", partial(dump, cluster, "postgres", "-Z0")),
                                 ("pg_restore", partial(restore, cluster, "postgres", "mq.events", messages))):
                peaks[program][name] = [peak_during(partial(run, env=NO_TEMPORARY_FILE), partial(used, program)) / MB]
    large, small = counts
    return Result([Figure(f"`{program}` of {large} × {SMALL.size_text}: the backend's peak private memory", "MB",
                          samples, [Target(small, at_most=1.25)]) for program, samples in peaks.items()])
