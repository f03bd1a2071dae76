"""Whatever happens to one file, a read gives the right rows or XX001, and the server carries on.

MQSTORE_DAMAGE_SEEDS=FIRST-LAST runs other seeds.
"""

import itertools
import os
import random
import re

import psycopg
import pytest

from harness import QUICK, TINY, Cluster, run_as_server
from mishaps import files

KINDS = ["commitlog", "consumequeue", "index", "checkpoint", "config"]
HARMS = ["byte", "cut", "delete", "garbage"]
# Consecutive seeds go through every kind of file and of harm, and over 60 seeds at every moment.
CASES = list(itertools.product(KINDS, HARMS))
MOMENTS = ["stopped", "crashed", "running"]
FIRST, LAST = map(int, os.environ.get("MQSTORE_DAMAGE_SEEDS", "0-19").split("-"))

SEND = """SELECT mq_send('t', rpad(n::text, n * 7919 %% 12000), key => n %% 40, tag => 't' || n %% 3,
                         extra_keys => ARRAY['x' || n], delay => CASE WHEN n %% 50 = 0 THEN interval '1 day' END)
          FROM generate_series(%s::int, %s::int) n"""
COLUMNS = "id, queue, queue_offset, key, tag, extra_keys::text, md5(body)"
SCANS = ["mq.t", "mq_messages('t', 1, from_offset => 120)", "mq_messages('t', tags => '{t1}')",
         "mq_pull('t', 'g', 1000)", "mq_pending('t')", "mq_dead_letters('t', 'g')"]
LOOKUPS = ["generate_series(0, 39) k, mq_find_key('t', k, max_messages => NULL)",
           "generate_series(1, 500) k, mq_find_key('t', 'x' || k)"]


def read(db, source):
    with db.transaction(force_rollback=True):
        return sorted(db.rows(f"SELECT {COLUMNS} FROM {source}"))


def fill(cluster):
    with cluster.connect() as db:
        db.execute("""CREATE EXTENSION mqstore; CREATE TABLE orders AS SELECT 1 AS n;
                      SELECT mq_create_topic('t', 2), mq_subscribe('t', 'g')""")
        for first in range(1, 500, 100):
            db.execute(SEND, [first, first + 99])
            # An abort after the append leaves tombstones.
            with pytest.raises(psycopg.errors.InternalError_):
                cluster.arm("commit_before", "error")
                db.execute(SEND, [1, 5])
            db.execute("SELECT mq_nack('t', 'g', id, delay => '1 day', dead => queue_offset % 2 = 0) "
                       "FROM mq_pull('t', 'g', 4)")
            if first == 301:
                db.execute("CHECKPOINT")
        return {source: read(db, source) for source in SCANS + LOOKUPS}


@pytest.fixture(scope="module")
def originals():
    """Data directories after a crash and after a clean stop, and what each read must return from them."""
    with Cluster({**QUICK, **TINY}, faults=True) as cluster:
        expected = fill(cluster.start())
        assert all(expected.values())
        cluster.kill()
        run_as_server(["cp", "-a", cluster.data, cluster.dir / "crashed"])
        cluster.start().stop()
        yield {"crashed": cluster.dir / "crashed", "stopped": cluster.data, "running": cluster.data}, expected


def do_harm(cluster, kind, harm, rng):
    paths = files(cluster, kind) or [cluster.store / "checkpoint", cluster.store / "checkpoint.bak"]
    path = rng.choice([path for path in paths if any(path.read_bytes())])
    content = path.read_bytes()
    offset = rng.randrange(len(content.rstrip(b"\0")))
    print(f"{harm} at {offset} of {path}")
    with open(path, "r+b") as file:
        file.seek(offset)
        if harm == "byte":
            file.write(bytes([content[offset] ^ rng.randint(1, 255)]))
        elif harm == "garbage":
            length = min(rng.choice([8, 512, 4096, 1 << 20]), len(content) - offset)
            file.write(rng.choice([rng.randbytes(length), bytes(length), b"\xff" * length]))
        elif harm == "cut":
            file.truncate()
        else:
            path.unlink()


def count_failed_reads(cluster, expected, sources):
    failures = 0
    for source in sources:
        with cluster.connect() as db:
            try:
                assert read(db, source) == expected[source], source
            except psycopg.errors.DataCorrupted as error:
                assert re.search(r"mqstore/\w+", str(error)) and re.search(r"offset \d+", str(error))
                failures += 1
                db.execute("SET mqstore.skip_damaged = on")
                rows = read(db, source)
                assert set(rows) <= set(expected[source]) and len(set(rows)) == len(rows), source
                assert rows == expected[source] or any(notice.startswith("WARNING") for notice in db.notices), source
    return failures


@pytest.mark.parametrize("seed", range(FIRST, LAST + 1))
def test_damage(originals, make_cluster, seed):
    directories, expected = originals
    kind, harm = CASES[seed % len(CASES)]
    moment = MOMENTS[seed % len(MOMENTS)]
    print(f"{kind}, while the server is {moment}")
    cluster = make_cluster(faults=True, start=False, init=False)
    run_as_server(["cp", "-a", directories[moment], cluster.data])
    cluster.configure()
    if moment == "running":
        assert count_failed_reads(cluster.start(), expected, SCANS[:1]) == 0
    do_harm(cluster, kind, harm, random.Random(seed))
    if moment != "running":
        cluster.start()

    if count_failed_reads(cluster, expected, SCANS + LOOKUPS):
        assert kind not in ("checkpoint", "config")
        assert any(kind in path for path in cluster.column("SELECT path FROM mq_verify()"))
    cluster.execute("UPDATE orders SET n = 2")
    cluster.execute("CHECKPOINT")

    cluster.execute("SELECT mq_rebuild()")
    if kind == "commitlog":
        # Nothing tells the keys of a record that is lost, so a new index cannot miss them.
        count_failed_reads(cluster, expected, SCANS)
    else:
        assert count_failed_reads(cluster, expected, SCANS + LOOKUPS) == 0
        assert cluster.rows("SELECT * FROM mq_verify()") == []
    cluster.execute("SELECT mq_send('t', 'new', key => 'new')")
    assert cluster.column("SELECT body FROM mq_find_key('t', 'new')") == ["new"]
