"""Times crash recovery on stores of different sizes, with the same WAL since the last checkpoint."""

import argparse
import os
import statistics
import time

from harness import Cluster, Connection, stage
from mishaps import files, status

MESSAGE_BYTES = 1024
BATCH = 10_000
SETTINGS = {"max_wal_size": "2GB", "checkpoint_timeout": "1h", "recovery_init_sync_method": "syncfs"}


def send(db: Connection, messages: int) -> None:
    for _ in range(messages // BATCH):
        db.execute("SELECT count(mq_send('t', %s::text, key => gen_random_uuid())) FROM generate_series(1, %s::int)",
                   ["x" * MESSAGE_BYTES, BATCH])


def evict_store(cluster: Cluster) -> None:
    """Drops the store from the page cache, so that recovery pays for whatever it reads."""
    for path in files(cluster, ""):
        with open(path, "rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def time_recovery(cluster: Cluster, tail: int) -> tuple[float, int]:
    """Seconds from starting the killed server to a lookup and a send, and the bytes of WAL replayed."""
    with cluster.connect() as db:
        db.execute("CHECKPOINT")
        send(db, tail)
        last = db.value("SELECT mq_send('t', 'last')")
        wal = db.value("SELECT pg_current_wal_lsn() - redo_lsn FROM pg_control_checkpoint()")
    cluster.kill()
    evict_store(cluster)
    started = time.monotonic()
    with cluster.start().connect() as db:
        assert db.value("SELECT body FROM mq.t WHERE id = %s", [last]) == "last"
        db.execute("SELECT mq_send('t', 'first')")
    return time.monotonic() - started, int(wal)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gigabytes", type=float, nargs="*", default=[1, 10])
    parser.add_argument("--tail", type=int, default=50_000, help="messages sent after the checkpoint")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    print("| Commitlog | Current index file | WAL replayed | Recovery: median (range) |\n|---|---|---|---|")
    with Cluster(SETTINGS, installation=stage(asserts=False)) as cluster:
        cluster.start().execute("CREATE EXTENSION mqstore; SELECT mq_create_topic('t')")
        entries_per_file = int(cluster.value("SHOW mqstore.index_entries"))
        for gigabytes in sorted(options.gigabytes):
            with cluster.connect() as db:
                while status(cluster, "log_end") < gigabytes * (1 << 30):
                    send(db, 5 * BATCH)
                # One for the id and one for the key.
                entries = 2 * db.value("SELECT messages FROM mq_topics") % entries_per_file
            seconds, wal = zip(*(time_recovery(cluster, options.tail) for _ in range(options.rounds)))
            print(f"| {gigabytes:g} GB | {entries / 1e6:.1f}M entries | {statistics.median(wal) / (1 << 20):.0f} MB "
                  f"| {statistics.median(seconds):.2f} s ({min(seconds):.2f} to {max(seconds):.2f}) |", flush=True)


if __name__ == "__main__":
    main()
