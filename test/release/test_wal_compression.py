"""Sends under wal_compression: what they log, and what recovery, standbys and backups make of it."""

import re
import struct

import pytest

from harness import CHECKOUT, raises, stage, wait_until
from stored_bytes import STOPPED_RECOVERY, WalRecord, wal_records

METHODS = ["lz4", "zstd"]
PACKING_AT, RAW_SIZE_AT, RECORDS_AT = 16, 24, 28
EVENT = """jsonb_build_object('order', n, 'token', md5(n::text), 'note', repeat('handle with care ', 20))::text"""
NOISE = "(SELECT string_agg(sha512((n * 100 + i)::text::bytea), '') FROM generate_series(1, 64) i)"
EVERYTHING = """SELECT name, queue, queue_offset, log_offset, stored_at, id, key, md5(body)
                FROM unnest('{t,u}'::text[]) name, mq_messages(name) ORDER BY log_offset"""


def compress_with(cluster, method):
    if method in METHODS and method not in cluster.compression_libraries():
        pytest.skip(f"this server was built without {method}")
    cluster.configure({"wal_compression": method})


@pytest.fixture
def topics(make_cluster):
    cluster = make_cluster({"mqstore.consumequeue_file_entries": 1000, "mqstore.index_entries": 5000})
    cluster.execute("SELECT mq_create_topic('t', 3), mq_create_topic('u', 1), mq_subscribe('t', 'g')")
    return cluster


def send(cluster, count, body=EVENT, options=""):
    cluster.execute(f"SELECT mq_send(CASE WHEN n % 7 = 0 THEN 'u' ELSE 't' END, {body}, key => n {options}) "
                    f"FROM generate_series(1, {count}) n")


def logged(cluster, *arguments):
    """The store's WAL records for one send."""
    start = cluster.value("SELECT pg_current_wal_insert_lsn()::text")
    send(cluster, *arguments)
    return cluster.rows("""SELECT record_type, record_length, description
                           FROM pg_get_wal_records_info(%s, pg_current_wal_flush_lsn())
                           WHERE resource_manager LIKE 'mqstore%%'""", [start])


def send_all_kinds(cluster):
    """They cross the ends of commitlog files, and some are appended again by the worker."""
    send(cluster, 3000)
    send(cluster, 2, "repeat('x', 700000)")
    send(cluster, 50, EVENT, ", delay => '1 ms'")
    cluster.execute(f"BEGIN; SELECT mq_send('t', {EVENT}) FROM generate_series(1, 50) n; PREPARE TRANSACTION 'p'")
    cluster.execute("COMMIT PREPARED 'p'")
    cluster.execute("SELECT mq_nack('t', 'g', id) FROM mq_pull('t', 'g', 100, lease => '1h')")
    wait_until(lambda: len(cluster.rows(EVERYTHING)) == 3102, "the delayed and prepared messages")
    return cluster.rows(EVERYTHING)


@pytest.mark.parametrize("method", METHODS)
def test_batches_are_compressed_unless_small_or_random(topics, method):
    topics.execute("CREATE EXTENSION pg_walinspect")
    plain = sum(record.record_length for record in logged(topics, 200))
    compress_with(topics, method)
    records = logged(topics, 200)
    assert sum(record.record_length for record in records) < plain / 3
    assert any(re.fullmatch(rf"position \d+, \d+ bytes, packing {METHODS.index(method) + 1}", record.description)
               for record in records if record.record_type == "PACKED")
    for arguments in [(1,), (20, NOISE)]:
        assert {record.record_type for record in logged(topics, *arguments)} == {"APPEND"}


def test_pglz_leaves_them_plain(topics):
    topics.execute("CREATE EXTENSION pg_walinspect")
    compress_with(topics, "pglz")
    assert {record.record_type for record in logged(topics, 200)} == {"APPEND"}


@pytest.mark.parametrize("method", METHODS)
def test_a_standby_a_backup_and_a_crash_have_the_same_bytes(topics, method):
    standby = topics.standby()
    compress_with(topics, method)
    messages = send_all_kinds(topics)
    standby.wait_for_replay(topics)
    backup = standby.copy()
    end = topics.value("SELECT max(log_offset) FROM mq.t")

    def commitlog(cluster):
        """A file may stop short after its last record."""
        paths = sorted((cluster.store / "commitlog").iterdir())
        return b"".join(path.read_bytes().ljust(1 << 20, b"\0") for path in paths)[:end]

    written = commitlog(topics)
    topics.restart("kill")
    for cluster in (topics, standby, backup.start()):
        assert cluster.rows(EVERYTHING) == messages
        assert commitlog(cluster) == written
        assert cluster.rows("SELECT * FROM mq_verify()") == []


@pytest.fixture
def killed(topics):
    """The cluster, and a compressed APPEND of 20 messages that its recovery will replay."""
    compress_with(topics, "lz4")
    topics.execute("SELECT pg_switch_wal(); CHECKPOINT")
    start = topics.value("SELECT pg_logical_emit_message(true, 'start', '')::text")
    send(topics, 20)
    topics.kill()
    records = [WalRecord(topics, length, lsn) for manager, length, lsn in wal_records(topics, start)
               if manager == "custom204"]
    return topics, next(record for record in records if struct.unpack_from("=I", record.data, RECORDS_AT) == (20,))


def field(place, value):
    return lambda data: struct.pack_into("=I", data, place, value)


@pytest.mark.parametrize("edit", [field(RAW_SIZE_AT, 2 ** 32 - 8), field(RAW_SIZE_AT, 4096), field(RECORDS_AT, 21)])
def test_damage_closes_the_store_and_not_the_server(killed, edit):
    cluster, append = killed
    append.change(edit)
    with raises("XX001", "cannot be unpacked"):
        cluster.start().execute("SELECT * FROM mq.t")


def assert_recovery_stops(cluster, message):
    cluster.expect_crash(STOPPED_RECOVERY)
    with pytest.raises(RuntimeError, match=message):
        cluster.start()


def test_recovery_stops_at_an_unknown_compression_and_goes_on_later(killed):
    cluster, append = killed
    append.change(field(PACKING_AT, 3))
    assert_recovery_stops(cluster, "FATAL: .*newer version of mqstore")
    append.restore()
    assert len(cluster.start().rows(EVERYTHING)) == 20


@pytest.mark.extended
def test_recovery_stops_without_the_library_and_goes_on_with_it(killed):
    cluster, _ = killed
    header = CHECKOUT / "test/release/no_compression.h"
    complete, cluster.installation = cluster.installation, stage(cflags=f"-O0 -include {header}")
    assert_recovery_stops(cluster, "FATAL: .*compressed with lz4")
    cluster.installation = complete
    assert len(cluster.start().rows(EVERYTHING)) == 20
