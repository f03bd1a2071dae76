"""A small dump with every kind of row in it. `make samples` saves this build's."""

import json
import tarfile
from pathlib import Path
from typing import Iterable

from harness import Clock, Cluster
from sample_store import (CONTENTS, LATER_CONTENTS, LATEST_CONTENTS, SAMPLES, SETTINGS, add_archive, add_jobs,
                          add_limits_and_times, fill, without_owner)

UNREAD = """SELECT id::text FROM mq_pull('t', {}, max_messages => 1000)
            WHERE attempt = 1 AND tag IS DISTINCT FROM 'delayed' ORDER BY 1"""

# A restore gives new offsets. The queries are rolled back.
QUERIES = {
    "messages": """SELECT md5((id, queue, key, extra_keys, tag, headers, body, body_bytes)::text) FROM mq.t
                   WHERE tag IS DISTINCT FROM 'delayed' ORDER BY queue, queue_offset""",
    "groups": """SELECT concat_ws(' ', consumer_group, broadcast, keep_unread) FROM mq_groups ORDER BY 1""",
    "delayed": CONTENTS["delayed"],
    "pending": """SELECT id || md5(body) FROM mq_pending('t', 'g') ORDER BY 1""",
    "dead": CONTENTS["dead"],
    "unread": UNREAD.format("'g'"),
    "unread by a consumer": UNREAD.format("'fan', consumer => 'one'"),
    "not passed": LATER_CONTENTS["not passed"],
    "sent once": LATER_CONTENTS["sent once"],
    "limits": LATEST_CONTENTS["limits"],
    "limited": """SELECT id::text FROM mq_peek('t', 'limited') UNION
                  SELECT id::text FROM mq_pending('t', 'limited') WHERE tag = 'limited' ORDER BY 1""",
    "stamps": """SELECT id || ' ' || extract(epoch FROM stored_at) FROM mq.t
                 WHERE tag IS DISTINCT FROM 'delayed' AND stored_at IS NOT NULL ORDER BY 1""",
    "checks": """SELECT conname FROM pg_constraint WHERE conrelid = 'mq.t'::regclass AND contype = 'c'""",
}


def dumped_contents(cluster: Cluster, names: Iterable[str]) -> dict[str, list]:
    with cluster.connect() as db, db.transaction(force_rollback=True):
        return {name: db.column(QUERIES[name]) for name in names}


def save(name: str, clock: Clock, folder: Path = SAMPLES) -> Path:
    path = folder / f"{name}-dump.tar.xz"
    with Cluster(SETTINGS, env=clock.env) as cluster:
        cluster.start().execute("CREATE EXTENSION mqstore; SELECT mq_create_topic('t', 3)")
        fill(cluster)
        add_archive(cluster)
        add_jobs(cluster)
        add_limits_and_times(cluster, clock)
        cluster.execute("ALTER FOREIGN TABLE mq.t ADD CONSTRAINT wanted CHECK (tag <> 'unwanted')")
        cluster.run("pg_dump", "-Fc", "-Z0", "-f", cluster.dir / "dump")
        (cluster.dir / "expected.json").write_text(json.dumps(dumped_contents(cluster, QUERIES), indent=1))
        with tarfile.open(path, "x:xz") as archive:
            for member in ("dump", "expected.json"):
                archive.add(cluster.dir / member, member, filter=without_owner)
    return path
