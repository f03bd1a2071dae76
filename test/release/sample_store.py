"""A small store with every kind of record in it. `make samples` saves this build's."""

import json
import sys
import tarfile
from pathlib import Path
from typing import Iterable

from harness import QUICK, TINY, Clock, Cluster, wait_until

SAMPLES = Path(__file__).parent / "samples"
SETTINGS = {**QUICK, **TINY, "mqstore.retention": "20000d", "mqstore.max_retention": -1}
# The store knows a topic by its OID, so the cluster that opens a sample must give out the same one.
TOPIC_OID = 100_000
TOPIC_SETTINGS = {"retention": "forever", "max_bytes": "1GB", "compact_after": "100 years"}

SEND = """SELECT count(mq_send('t', rpad(n::text, 20000), key => n %% 50, tag => 'tag ' || n %% 3,
                               headers => jsonb_build_object('n', n), extra_keys => ARRAY['é' || n, 'all']))
          FROM generate_series(%s::int, %s::int) n"""

# Nothing here changes when a lease or a delay runs out.
# Not mq_messages(): 1.0's plans for it fail an assertion of an --enable-cassert server.
CONTENTS = {
    "messages": """SELECT md5(m::text) FROM mq.t m WHERE tag IS DISTINCT FROM 'delayed'""",
    "delayed": """SELECT id || body FROM mq.t WHERE tag = 'delayed' UNION
                  SELECT id || body FROM mq_pending('t') WHERE tag = 'delayed' ORDER BY 1""",
    "found": """SELECT n || ' ' || id FROM generate_series(1, 200) n, mq_find_key('t', 'é' || n) ORDER BY n""",
    "pending": """SELECT concat_ws(' ', id, queue, queue_offset, md5(body)) FROM mq_pending('t', 'g') ORDER BY id""",
    "dead": """SELECT concat_ws(' ', id, reason, attempt) FROM mq_dead_letters('t', 'g')""",
    "offsets": """SELECT concat_ws(' ', consumer_group, consumer, queue, next_offset) FROM mq_offsets
                  WHERE topic = 't' ORDER BY 1""",
}

# What format 2 adds. The queries are rolled back.
LATER_CONTENTS = {
    "archived": """SELECT count(*) > 0 FROM mq_files WHERE kind = 'archive'""",
    "not passed": """SELECT id::text FROM mq_pull('t', 'shared', 1000, lease => '1 hour') WHERE attempt = 1
                     AND tag IS DISTINCT FROM 'delayed' ORDER BY 1""",
    "sent once": """SELECT mq_send_once('t', k, 'again') IS NULL
                    FROM unnest('{archived,queued,moved,cancelled}'::text[]) k""",
    "released": """SELECT concat_ws(' ', id, key, attempt) FROM mq_pending('t', 'keyed') ORDER BY id""",
}

# What format 3 adds.
LATEST_CONTENTS = {
    "limits": """SELECT concat_ws(' ', max_leased, max_per_key, rate, rate_per_key, share_queues) FROM mq_groups
                 WHERE consumer_group = 'limited'""",
    "within limits": """SELECT id::text FROM mq_pull('t', 'limited', 1000, lease => '1 hour')
                        WHERE tag IS DISTINCT FROM 'delayed' ORDER BY 1""",
    "by time": """SELECT id::text FROM mq.t WHERE tag = 'behind' OR tag = 'restored' ORDER BY stored_at, id""",
    "before the step": """SELECT id::text FROM mq_messages('t', until => (SELECT max(stored_at) FROM mq.t
                                                                          WHERE tag = 'behind')) ORDER BY 1""",
    "missed": """SELECT expired_unread FROM mq_groups WHERE consumer_group = 'fan'""",
}
ALL_CONTENTS = CONTENTS | LATER_CONTENTS | LATEST_CONTENTS


def contents(cluster: Cluster, names: Iterable[str] = CONTENTS) -> dict[str, list]:
    with cluster.connect() as db, db.transaction(force_rollback=True):
        return {name: db.column(ALL_CONTENTS[name]) for name in names}


def create_topic(cluster: Cluster) -> None:
    """Takes a stopped cluster, and leaves it running."""
    cluster.start().execute("CREATE EXTENSION mqstore")
    cluster.stop()
    cluster.run("pg_resetwal", "-o", TOPIC_OID, "-D", cluster.data)
    cluster.start().execute("SELECT mq_create_topic('first name', 3)")
    cluster.execute('ALTER TABLE mq."first name" RENAME TO t')
    assert cluster.value("SELECT 'mq.t'::regclass::oid") == TOPIC_OID


def add_waiting_messages(cluster: Cluster) -> None:
    cluster.execute("SELECT mq_send('t', 'later', tag => 'delayed', delay => '9 years')")
    ids = cluster.column("SELECT id FROM mq_pull('t', 'g', 4, lease => '9 years')")
    cluster.execute("SELECT mq_ack('t', 'g', %s), mq_nack('t', 'g', %s, '9 years', 'again'), "
                    "mq_nack('t', 'g', %s, reason => 'hopeless', dead => true)", ids[:3])


def clean_until(cluster: Cluster, condition: str) -> None:
    cluster.configure({"mqstore.retention": "1s"})
    wait_until(lambda: cluster.execute("SELECT mq_expire()") or cluster.value(condition))
    cluster.configure({"mqstore.retention": SETTINGS["mqstore.retention"]})


def fill(cluster: Cluster) -> None:
    """With what 1.0 can store."""
    cluster.execute("SELECT mq_subscribe('t', 'g', keep_unread => false), "
                    "mq_subscribe('t', 'fan', broadcast => true, keep_unread => false)")
    cluster.execute(SEND, [1, 60])
    add_waiting_messages(cluster)

    # Expiring the first file copies those forward.
    clean_until(cluster, "SELECT log_start > 0 FROM mq_status")

    cluster.execute(SEND, [61, 200])
    cluster.execute("SELECT mq_create_topic('gone')")
    cluster.execute("SELECT mq_send('t', '\\x00ff'::bytea), mq_send('gone', 'x'), mq_drop_topic('gone')")
    for ending in ("COMMIT", "ROLLBACK"):
        cluster.execute(f"BEGIN; SELECT mq_send('t', '{ending}'); PREPARE TRANSACTION 'p'")
        cluster.execute(f"{ending} PREPARED 'p'")
    cluster.execute("SELECT mq_pull('t', 'g', 70)")
    cluster.execute("SELECT mq_pull('t', 'fan', 20, consumer => 'one')")
    wait_until(lambda: cluster.value("SELECT count(*) FROM mq.t WHERE body = 'COMMIT'"))


def alter_topic(cluster: Cluster, settings: dict[str, str]) -> None:
    for setting in settings.items():
        cluster.execute("SELECT mq_alter_topic('t', %s, %s::text)", setting)


def add_archive(cluster: Cluster) -> None:
    """Compacted, with an erased message, and with a removed one whose bytes are still there."""
    alter_topic(cluster, TOPIC_SETTINGS | {"compact_after": "0"})
    wait_until(lambda: cluster.execute("SELECT mq_expire()") or
               cluster.value("SELECT count(*) = 1 FROM mq_find_key('t', 1)"))
    alter_topic(cluster, TOPIC_SETTINGS)
    cluster.execute("SELECT mq_send_once('t', 'archived', 'once')")
    cluster.execute(SEND, [201, 300])
    clean_until(cluster, "SELECT log_end - log_start <= 2 ^ 20 FROM mq_status")
    cluster.execute(SEND, [301, 320])
    assert cluster.value("SELECT mq_erase('t', 'é160'::text) + mq_erase('t', 'é310'::text)") == 2
    cluster.execute("SELECT mq_expire()")
    cluster.execute("DELETE FROM mq.t WHERE headers->>'n' IN ('170', '315')")


def add_jobs(cluster: Cluster) -> None:
    cluster.execute("SELECT mq_send_once('t', 'queued', 'once'), "
                    "mq_send_once('t', 'moved', 'once', tag => 'delayed', delay => '1 year'), "
                    "mq_send_once('t', 'cancelled', 'once', delay => '1 year')")
    assert cluster.value("SELECT mq_reschedule('t', mq_id('moved'), '9 years') AND mq_cancel('t', mq_id('cancelled'))")
    cluster.execute("SELECT mq_subscribe('t', g, keep_unread => false) FROM unnest('{keyed,shared}'::text[]) g")
    cluster.execute("SELECT mq_alter_group('t', 'keyed', 'ordered_by_key', true)")
    leased = cluster.column("SELECT id FROM mq_pull('t', 'keyed', 3, lease => '9 years')")
    assert cluster.value("SELECT mq_release('t', 'keyed', %s, '9 years')", leased[:1])

    # The rollback leaves unread messages before those that the other pull has passed.
    with cluster.connect() as db, db.transaction(force_rollback=True):
        db.execute("SELECT mq_pull('t', 'shared', 5, lease => '9 years')")
        cluster.execute("SELECT mq_pull('t', 'shared', 130, lease => '9 years')")


def add_limits_and_times(cluster: Cluster, clock: Clock) -> None:
    """Messages that wait for their key's limit, were stored while the clock was behind, or were restored."""
    cluster.execute("SELECT mq_subscribe('t', 'limited', tags => '{limited}', keep_unread => false)")
    for setting in {"max_leased": "50", "max_per_key": "2", "rate": "10000/s", "rate_per_key": "10000/s",
                    "share_queues": "true"}.items():
        cluster.execute("SELECT mq_alter_group('t', 'limited', %s, %s::text)", setting)
    busy = "SELECT mq_send('t', 'job', key => %s::text, tag => 'limited') FROM generate_series(1, 4)"
    cluster.execute(busy, ["busy"])
    assert cluster.value("SELECT count(*) FROM mq_pull('t', 'limited', 1000, lease => '9 years')") == 2
    cluster.execute(busy, ["idle"])

    with Cluster(SETTINGS, installation=cluster.installation) as source:
        source.start().execute("CREATE EXTENSION mqstore; SELECT mq_create_topic('t', 3)")
        source.execute("SELECT mq_send('t', 'copy', key => n, tag => 'restored') FROM generate_series(1001, 1003) n")
        cluster.psql(source.run("pg_dump", "--data-only", "--table=mq_dump.state").stdout)

    clock.step(days=-1)
    for body in "abc":
        cluster.execute("SELECT mq_send('t', %s::text, tag => 'behind')", [body])
    clock.correct()


def without_owner(member: tarfile.TarInfo) -> tarfile.TarInfo:
    member.uid = member.gid = 0
    member.uname = member.gname = ""
    return member


def save(name: str, clock: Clock, folder: Path = SAMPLES) -> Path:
    path = folder / f"{name}-{sys.byteorder}-endian.tar.xz"
    with Cluster(SETTINGS, initdb=["--encoding=UTF8", "--no-locale"], env=clock.env) as cluster:
        create_topic(cluster)
        fill(cluster)
        add_archive(cluster)
        add_jobs(cluster)
        add_limits_and_times(cluster, clock)
        expected = {"groups": cluster.value("SELECT json_agg(g) FROM mq_group_settings g"), "topic": TOPIC_SETTINGS,
                    "contents": contents(cluster, ALL_CONTENTS)}
        cluster.stop()
        for filler in ("ballast", "spare"):
            (cluster.store / filler).unlink(missing_ok=True)
        cluster.write_file("expected.json", json.dumps(expected, indent=1))
        with tarfile.open(path, "x:xz") as archive:
            for member in ("mqstore", "expected.json"):
                archive.add(cluster.data / member, member, filter=without_owner)
    return path
