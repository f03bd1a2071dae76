"""The files on disk are the documented ones."""

import datetime
import json
import re
import struct

import pytest
from core_helpers import bodies, create_topic, numbers, pull, send_numbers

MEGABYTE = 2**20
QUEUE_ENTRY = struct.Struct(">qiq")
TAG_HASHES = {None: 0, "TagA": 2598919, "订单": 1129459, "😀": 1772899, "Aa": 2112, "BB": 2112,
              "polygenelubricants": -2147483648}


def written_files(directory):
    """Without the files that are only allocated ahead."""
    return [path for path in sorted(directory.iterdir()) if path.read_bytes().strip(b"\0")]


def queue_directory(cluster, queue=0):
    (topic,) = (cluster.store / "consumequeue").iterdir()
    return topic / str(queue)


def queue_entries(cluster):
    content = b"".join(path.read_bytes() for path in written_files(queue_directory(cluster)))
    whole = len(content) - len(content) % QUEUE_ENTRY.size
    return [entry for entry in QUEUE_ENTRY.iter_unpack(content[:whole]) if any(entry)]


@pytest.fixture
def filled(cluster):
    """350 messages of 10 kB in one queue, on disk."""
    create_topic(cluster)
    cluster.execute("SELECT mq_send('t', rpad('<' || n || '>', 10000), key => n) FROM generate_series(0, 349) n")
    cluster.execute("SELECT mq_flush()")
    return cluster


def test_commitlog_and_consumequeue_roll(filled):
    logs = written_files(filled.store / "commitlog")
    assert [path.name for path in logs] == [f"{n * MEGABYTE:020}" for n in range(4)]
    assert all(path.stat().st_size <= MEGABYTE for path in logs)
    queues = written_files(queue_directory(filled))
    assert [path.name for path in queues] == [f"{n * 100 * 20:020}" for n in range(4)]
    assert [path.stat().st_size for path in queues[:-1]] == [2000] * 3


def test_queue_entries_point_at_whole_records(filled):
    entries = queue_entries(filled)
    assert [offset for offset, _, _ in entries] == filled.column("SELECT log_offset FROM mq.t")
    logs = [path.read_bytes() for path in written_files(filled.store / "commitlog")]
    for n, (offset, size, _) in enumerate(entries):
        file, start = divmod(offset, MEGABYTE)
        assert 10_000 < size < 10_200 and start + size <= MEGABYTE
        assert f"<{n}>".ljust(10_000).encode() in logs[file][start:start + size]


def test_index_files_roll_and_are_named_by_utc_time(filled):
    files = written_files(filled.store / "index")
    # An entry for each id and each key, at most 100 a file.
    assert len(files) in (7, 8)
    assert {path.stat().st_size for path in files[:-1]} == {40 + 16 * 4 + 100 * 20}
    stored_at = filled.value("SELECT min(stored_at) FROM mq.t")
    for path in files:
        assert re.fullmatch(r"\d{17}", path.name)
        named = datetime.datetime.strptime(path.name + "+0000", "%Y%m%d%H%M%S%f%z")
        assert abs(named - stored_at) < datetime.timedelta(minutes=5)


def test_tag_hash_is_javas(cluster):
    create_topic(cluster)
    for tag in TAG_HASHES:
        cluster.execute("SELECT mq_send('t', 'x', tag => %s)", [tag])
    cluster.execute("SELECT mq_flush()")
    assert [tag_hash for _, _, tag_hash in queue_entries(cluster)] == list(TAG_HASHES.values())


def test_topics_share_one_commitlog(cluster):
    cluster.execute("SELECT mq_create_topic('a'), mq_create_topic('b')")
    for topic in "abab":
        cluster.execute("SELECT mq_send(%s, 'x')", [topic])
    assert cluster.column("SELECT topic FROM (TABLE mq.a UNION ALL TABLE mq.b) m ORDER BY log_offset") == list("abab")
    assert len(written_files(cluster.store / "commitlog")) == 1


def test_resource_managers_have_their_documented_names(db):
    assert db.rows("SELECT rm_id, rm_name FROM pg_get_wal_resource_managers() WHERE NOT rm_builtin") == [
        (203, "mqstore"), (204, "mqstore2")]


def test_abort_marks_an_unclean_stop(cluster):
    abort = cluster.store / "abort"
    create_topic(cluster)
    send_numbers(cluster, 1, 3)
    assert abort.exists()
    cluster.stop()
    assert not abort.exists() and (cluster.store / "checkpoint").exists()

    since = cluster.log_position()
    send_numbers(cluster.start(), 4, 6)
    assert abort.exists() and "mqstore was not shut down cleanly" not in cluster.log(since)
    cluster.kill()
    assert abort.exists()
    assert bodies(cluster.start()) == numbers(1, 6)
    cluster.wait_for_log("mqstore was not shut down cleanly", since)


def test_config_shows_the_state_at_the_last_mark(cluster):
    create_topic(cluster, queues=2)
    send_numbers(cluster, 1, 10, ", queue => 1")
    assert len(pull(cluster, 7)) == 7
    cluster.stop()
    config = {path.name: json.loads(path.read_text()) for path in (cluster.store / "config").iterdir()}
    assert sorted(config) == ["consumerOffset.json", "subscriptionGroup.json", "topics.json"]
    assert [(row["topic"], row["queues"], row["directory"]) for row in config["topics.json"]] == [
        ("t", 2, queue_directory(cluster).parent.name)]
    assert [(row["topic"], row["group"]) for row in config["subscriptionGroup.json"]] == [("t", "g")]
    assert [(row["topic"], row["group"], row["offsets"]) for row in config["consumerOffset.json"]] == [
        ("t", "g", [0, 7])]


def test_geometry_is_fixed_when_the_store_is_created(filled):
    filled.configure({"mqstore.commitlog_file_size": "4MB", "mqstore.consumequeue_file_entries": 1000,
                      "mqstore.index_slots": 64, "mqstore.index_entries": 1000})
    filled.restart()
    filled.execute("SELECT mq_send('t', repeat('x', 10000), key => n) FROM generate_series(350, 699) n")
    assert filled.value("SELECT count(*) FROM generate_series(0, 699) n, mq_find_key('t', n)") == 700
    assert len(written_files(filled.store / "commitlog")) == 7
    assert len(written_files(queue_directory(filled))) == 7


def test_any_name_stays_inside_the_store_and_fits_a_backup(cluster, scratch):
    names = ["hello-world", "a/../b", "../../../escaped", ".", "订单", "x'\"y", "a b\n", "N" * 63, "单" * 21, "n" * 63]
    db = cluster.connect()
    outside = set(cluster.data.iterdir()) | {cluster.store}
    for name in names:
        db.execute("SELECT mq_create_topic(%(n)s, 1024), mq_subscribe(%(n)s, %(n)s)", {"n": name})
        db.execute("SELECT mq_send(%(n)s, %(n)s, key => %(n)s, queue => 1023)", {"n": name})
    db.execute("SELECT mq_flush()")
    assert set(cluster.data.iterdir()) == outside
    directories = [path.name for path in (cluster.store / "consumequeue").iterdir()]
    assert len(directories) == len(names) and all(re.fullmatch(r"[\w-]+", name, re.ASCII) for name in directories)

    cluster.base_backup(scratch / "tar", "--format=tar")
    copy = cluster.copy().start()
    for name in names:
        assert copy.rows("SELECT topic, body FROM mq_pull(%(n)s, %(n)s)", {"n": name}) == [(name, name)]
    copy.stop()
    for path in (copy.store / "config").iterdir():
        json.loads(path.read_text())
