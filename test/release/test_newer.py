"""What a later version may write stops recovery, or leaves the store closed, and is never taken for damage."""

import struct

import pytest

from harness import raises
from stored_bytes import FIRST_SECTION, FORMAT, STOPPED_RECOVERY, WalRecord, sealed, wal_records

HINT = r"(?s)FATAL: .*newer version of mqstore.*HINT: +Upgrade mqstore"
TOPIC = 1
RECORD_HEADER_BYTES = 48
TYPE_AT = 8
CONTROL = 4
UNKNOWN = 200


def newer_version(image):
    image[:] = sealed(image, FORMAT + 1)


def topic_section(image):
    place = FIRST_SECTION
    while (header := struct.unpack_from("=II", image, place))[0] != TOPIC:
        place += 8 + (header[1] + 7) // 8 * 8
    return place


def unknown_section(distance):
    """Changes the kind of the section that is so far from the topic's."""
    def edit(image):
        struct.pack_into("=I", image, topic_section(image) + distance, UNKNOWN)
        image[:] = sealed(image)
    return edit


def byte_at(place):
    return lambda data: data.__setitem__(place, UNKNOWN)


# A topic's own sections follow its head and its four queues.
NEWER_IMAGES = {"version": newer_version, "section": unknown_section(0),
                "section of a topic": unknown_section(8 + 144 + 4 * 32)}


@pytest.fixture
def small(cluster):
    cluster.execute("SELECT mq_create_topic('t', 1), mq_subscribe('t', 'g'), mq_send('t', 'first')")
    return cluster


@pytest.fixture
def killed(small):
    """The cluster, and a MARK and an APPEND of operations that its recovery will replay, though not first."""
    small.execute("SELECT pg_switch_wal(); CHECKPOINT")
    start = small.value("SELECT pg_logical_emit_message(true, 'start', '')::text")
    small.execute("SELECT mq_flush()")
    small.execute("SELECT mq_pull('t', 'g')")
    small.execute("SELECT mq_send('t', 'last')")
    small.kill()
    records = [(manager, WalRecord(small, length, lsn))
               for manager, length, lsn in wal_records(small, start) if "custom" in manager]
    mark = next(record for manager, record in records if manager == "custom204")
    append = next(record for manager, record in records if manager == "custom203" and record.data[TYPE_AT] == CONTROL)
    return small, mark, append


def assert_whole(cluster):
    assert cluster.column("SELECT body FROM mq.t") == ["first", "last"]
    assert cluster.column("SELECT body FROM mq_pull('t', 'g')") == ["last"]
    assert cluster.rows("SELECT * FROM mq_verify()") == []


def test_recovery_stops_at_what_it_does_not_know_and_goes_on_later(killed):
    cluster, mark, append = killed
    cluster.expect_crash(STOPPED_RECOVERY)
    changes = [(mark, {"edit": edit}) for edit in NEWER_IMAGES.values()]
    changes += [(mark, {"info": 0xE0}), (append, {"info": 0xE0}),
                (append, {"edit": byte_at(TYPE_AT)}), (append, {"edit": byte_at(RECORD_HEADER_BYTES)})]
    for record, change in changes:
        record.change(**change)
        since = cluster.log_position()
        with pytest.raises(RuntimeError):
            cluster.start()
        cluster.wait_for_log(HINT, since, timeout=0)
        record.restore()
    assert "is damaged" not in cluster.log()
    assert_whole(cluster.start())


def test_a_damaged_append_closes_the_store_and_not_the_server(killed):
    cluster, _, append = killed
    append.change(byte_at(17))
    with raises("XX001", "does not continue"):
        cluster.start().execute("SELECT * FROM mq.t")


def test_a_damaged_mark_closes_the_store_and_not_the_server(killed):
    cluster, mark, _ = killed
    mark.change(byte_at(FIRST_SECTION))
    with raises("XX001", "MARK"):
        cluster.start().execute("SELECT * FROM mq.t")


@pytest.mark.parametrize("edit", NEWER_IMAGES.values(), ids=NEWER_IMAGES)
def test_a_newer_checkpoint_file_leaves_the_store_closed_and_unchanged(small, edit):
    def store_files():
        return {path: path.read_bytes() for path in small.store.rglob("*") if path.is_file()}

    small.execute("SELECT mq_pull('t', 'g')")
    small.execute("SELECT mq_send('t', 'last')")
    small.stop()
    path = small.store / "checkpoint"
    original = path.read_bytes()
    image = bytearray(original)
    edit(image)
    path.write_bytes(image)
    before = store_files()

    small.start().execute("CREATE TABLE works AS SELECT 1; CHECKPOINT")
    for statement in ["* FROM mq.t", "mq_send('t', 'x')", "mq_create_topic('u')", "mq_rebuild()", "mq_expire()"]:
        with raises("55000", "newer version of mqstore(?s:.*)Upgrade mqstore"):
            small.execute(f"SELECT {statement}")
    small.restart("kill")
    small.stop()
    assert store_files() == before

    path.write_bytes(original)
    assert_whole(small.start())


def test_a_newer_checkpoint_file_stops_recovery_before_it_is_overwritten(killed):
    cluster, _, _ = killed
    path = cluster.store / "checkpoint"
    newer = sealed(path.read_bytes(), FORMAT + 1)
    path.write_bytes(newer)
    cluster.expect_crash(STOPPED_RECOVERY)
    with pytest.raises(RuntimeError, match=HINT):
        cluster.start()
    assert path.read_bytes() == newer


@pytest.mark.parametrize("version", [0, 1, 2, FORMAT + 1])
def test_a_changed_version_byte_is_damage(small, version):
    small.stop()
    path = small.store / "checkpoint"
    image = path.read_bytes()
    path.write_bytes(image[:4] + struct.pack("=I", version) + image[8:])
    assert small.start().column("SELECT body FROM mq.t") == ["first"]
    assert "its checksum does not match" in small.log()
