"""A small dump with every kind of row in it. Run as a program, it saves that release's as a sample."""

import json
import sys
import tarfile

from harness import Cluster, released
from sample_store import CONTENTS, LATER_CONTENTS, SAMPLES, SETTINGS, add_archive, add_jobs, fill, without_owner

UNREAD = """SELECT id::text FROM mq_pull('t', {}, max_messages => 1000)
            WHERE attempt = 1 AND tag IS DISTINCT FROM 'delayed' ORDER BY 1"""

# A restore gives new offsets. The queries are rolled back.
QUERIES = {
    "messages": """SELECT md5((id, queue, key, extra_keys, tag, headers, body, body_bytes)::text) FROM mq.t
                   WHERE tag IS DISTINCT FROM 'delayed' ORDER BY queue, queue_offset""",
    "groups": """SELECT concat_ws(' ', consumer_group, broadcast, keep_unread) FROM mq_groups ORDER BY 1""",
}
LATER_QUERIES = {
    "delayed": CONTENTS["delayed"],
    "pending": """SELECT id || md5(body) FROM mq_pending('t', 'g') ORDER BY 1""",
    "dead": CONTENTS["dead"],
    "unread": UNREAD.format("'g'"),
    "unread by a consumer": UNREAD.format("'fan', consumer => 'one'"),
    "not passed": LATER_CONTENTS["not passed"],
    "sent once": LATER_CONTENTS["sent once"],
}


def dumped_contents(cluster: Cluster, version: str) -> dict[str, list]:
    queries = QUERIES if version == "1.0" else QUERIES | LATER_QUERIES
    with cluster.connect() as db, db.transaction(force_rollback=True):
        return {name: db.column(query) for name, query in queries.items()}


def save(version: str) -> None:
    with Cluster(SETTINGS, installation=released(version)) as cluster:
        cluster.start().execute("CREATE EXTENSION mqstore; SELECT mq_create_topic('t', 3)")
        fill(cluster)
        if version != "1.0":
            add_archive(cluster)
            add_jobs(cluster)
        cluster.run("pg_dump", "--include-foreign-data=mqstore", "-Fc", "-Z0", "-f", cluster.dir / "dump")
        (cluster.dir / "expected.json").write_text(json.dumps(dumped_contents(cluster, version), indent=1))
        with tarfile.open(SAMPLES / f"{version}-dump.tar.xz", "x:xz") as archive:
            for member in ("dump", "expected.json"):
                archive.add(cluster.dir / member, member, filter=without_owner)


if __name__ == "__main__":
    save(sys.argv[1])
