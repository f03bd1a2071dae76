"""Shared memory and address space that run out."""

import re
import shutil
from pathlib import Path
from typing import Any

import psycopg

from harness import raises
from harness.ledger import assert_same
from mishaps import assert_same_store
from mounted_disk import fill

from .catalog import fault
from .pair import Pair
from .server import Server

MB = 1 << 20
NO_ROOM = "54000"
HOARD_MESSAGES = 8000

HOARD = f"""
SELECT mq_create_topic('hoard', 64), mq_subscribe('hoard', 'each', broadcast => true), mq_subscribe('hoard', 'dead');
INSERT INTO mq.hoard (queue, body) SELECT 0, n FROM generate_series(1, {HOARD_MESSAGES}) n
"""
ADD_CONSUMERS = """SELECT name FROM (SELECT gen_random_uuid()::text FROM generate_series(1, %s::int)) names (name),
                                    mq_pull('hoard', 'each', 1, consumer => name)"""
ADD_DEAD_LETTERS = "SELECT body FROM mq_pull('hoard', 'dead', %s::int) WHERE mq_nack('hoard', 'dead', id, dead => true)"


def add_until_refused(server: Server, statement: str, batch: int) -> list[str]:
    """Returns what the statements that committed returned."""
    added: list[str] = []
    while batch:
        try:
            rows = server.value(f"SELECT json_agg(name) FROM ({statement}) added (name)", [batch])
            assert rows, f"{len(added)} were added, and none refused"
            added += rows
        except psycopg.Error as error:
            if error.sqlstate != NO_ROOM:
                raise
            assert "mqstore.shared_memory" in error.diag.message_primary, error
            batch //= 8
    assert added, "there was no room to begin with, so an earlier hoard was not given back"
    return added


def assert_hoard(server: Server, consumers: list[str], dead_letters: list[str]) -> None:
    known = server.value("""SELECT json_agg(consumer) FROM mq_offsets
                            WHERE topic = 'hoard' AND consumer_group = 'each' AND queue = 0 AND next_offset = 1""")
    assert_same("consumers", known, consumers)
    assert_same("dead letters", server.value("SELECT json_agg(body) FROM mq_dead_letters('hoard', 'dead')"),
                dead_letters)
    with server.session() as db:
        db.execute("BEGIN")
        assert db.column("SELECT body FROM mq_pull('hoard', 'dead', 1)") == [str(len(dead_letters) + 1)]


def assert_parallel_query_runs(server: Server) -> None:
    with server.session() as db:
        db.execute("""BEGIN; SET LOCAL parallel_setup_cost = 0; SET LOCAL parallel_tuple_cost = 0;
                      SET LOCAL min_parallel_table_scan_size = 0""")
        plan = db.value("EXPLAIN (ANALYZE, FORMAT JSON) SELECT * FROM ledger")[0]["Plan"]
        assert plan["Workers Launched"] > 0, plan


def hoard(pair: Pair) -> tuple[list[str], list[str]]:
    """Fills the budget, which the load then meets too. Topics still have their share."""
    pair.load.tolerate += (NO_ROOM,)
    pair.primary.execute(HOARD)
    consumers = add_until_refused(pair.primary, ADD_CONSUMERS, 32)
    dead_letters = add_until_refused(pair.primary, ADD_DEAD_LETTERS, 512)
    with raises(NO_ROOM, "mq_drop_consumer"):
        pair.primary.execute(ADD_CONSUMERS, [32])
    pair.primary.execute("SELECT mq_create_topic('spare', 2), mq_subscribe('spare', 'g'), mq_send('spare', 'm')")
    pair.load.wait_for_progress(2)
    return consumers, dead_letters


def restart_with_hoard(pair: Pair, consumers: list[str], dead_letters: list[str]) -> str:
    mode = pair.random.choice(["fast", "kill", "checkpoint and kill"])
    if mode.startswith("checkpoint"):
        pair.primary.execute("CHECKPOINT")
    pair.primary.restart(mode.split()[-1])
    assert_hoard(pair.primary, consumers, dead_letters)
    assert_parallel_query_runs(pair.primary)
    pair.load.stop()
    assert_same_store(pair.primary, pair.standby)
    pair.primary.execute("SELECT mq_drop_topic('hoard'), mq_drop_topic('spare')")
    pair.load.start()
    return f"{len(consumers)} consumers, {len(dead_letters)} dead letters; {mode}"


@fault(1)
def fill_shared_memory(pair: Pair) -> str:
    return restart_with_hoard(pair, *hoard(pair))


@fault(1, mounts=True)
def fill_dev_shm(pair: Pair) -> str:
    """The store grows to its budget with nothing free there, and restarts with what the server itself needs."""
    # Both disks have the same inode numbers, so their servers want the same System V key. A killed server that
    # finds a lower key free than it had never frees its old segments. This one takes the lowest now.
    pair.primary.restart()
    pair.load.wait_for_progress(2)
    filler = fill(pair.dev_shm)
    hoarded = hoard(pair)
    assert shutil.disk_usage(pair.dev_shm).free < MB
    filler.unlink()
    fill(pair.dev_shm, leave_bytes=2 * MB)
    detail = restart_with_hoard(pair, *hoarded)
    filler.unlink()
    return detail


def process_file(pid: int, name: str) -> str:
    return Path(f"/proc/{pid}/{name}").read_text()


def scatter(server: Server) -> list[Any]:
    return server.column("SELECT mq_send('wide', n::text, key => n, queue => n) FROM generate_series(0, 31) n")


@fault(2)
def limit_address_space(pair: Pair) -> str:
    """Under ulimit -v, and half of the time with the fewest mappings that the store can do with."""
    server, wrapper = pair.primary, pair.primary.wrapper
    limit = int(re.search(r"VmSize:\s*(\d+)", process_file(server.pid, "status"))[1]) * 1024 + 48 * MB
    fewest = pair.random.random() < 0.5
    server.execute("SELECT mq_create_topic('wide', 32), mq_alter_topic('wide', 'retention', 'forever')")
    sent = scatter(server)
    server.kill()
    server.wrapper = ["prlimit", f"--as={limit}", *wrapper]
    if fewest:
        server.arm("address_space", "skip")
    server.start()
    server.wrapper = wrapper
    sent += scatter(server)
    server.execute("CHECKPOINT")
    pair.load.wait_for_progress(3)
    assert_same("scattered", server.column("SELECT id FROM mq.wide"), sent)
    worker = server.worker_pid()
    assert re.search(rf"Max address space +{limit} ", process_file(worker, "limits"))
    assert not fewest or process_file(worker, "maps").count("/mqstore/consumequeue/") < 8
    server.execute("SELECT mq_drop_topic('wide')")
    server.disarm("address_space")
    return f"{limit // MB} MB{', fewest mappings' if fewest else ''}"
