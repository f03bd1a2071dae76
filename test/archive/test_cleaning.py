"""Which commitlog files and segments go, and what is moved for that."""

import os

import pytest
from archiving import MB, alter, archive, create, segments, send_events, status
from harness import wait_until


def send_noise(db, topic, count, size=10_000):
    """Bytes that do not compress."""
    for _ in range(count):
        db.execute("SELECT mq_send(%s, %s::bytea)", [topic, os.urandom(size)])


def test_nothing_moves_with_default_settings_and_groups_that_keep_up(make_cluster):
    cluster = make_cluster({"mqstore.retention": "2s"})
    db = cluster.connect()
    create(db)
    db.execute("SELECT mq_subscribe('t', 'g')")
    for first in range(1, 6000, 1000):
        send_events(db, 1000, first=first)
        db.execute("SELECT mq_ack('t', 'g', id) FROM mq_pull('t', 'g', 1000, '1 h')")
    wait_until(lambda: status(db, "log_start") == status(db, "log_end") // MB * MB > 0, "old files to go")
    assert not (cluster.store / "archive").exists()


def test_one_unread_message_keeps_nothing_else(make_cluster):
    cluster = make_cluster({"mqstore.retention": "1s"})
    db = cluster.connect()
    create(db)
    create(db, "busy")
    db.execute("SELECT mq_subscribe('t', 'g'), mq_send('t', '7 bytes')")
    send_noise(db, "busy", 35, 100_000)
    wait_until(lambda: status(db, "log_start") == 3 * MB, "old files to go")
    assert db.column("SELECT body FROM mq_pull('t', 'g')") == ["7 bytes"]
    wait_until(lambda: not list(cluster.store.glob("archive/*/*")), "its segment to go once it is read")


def test_the_index_follows_what_is_kept_and_not_what_has_passed_through(make_cluster):
    cluster = make_cluster({"mqstore.index_slots": 1000, "mqstore.index_entries": 1_000_000})
    db = cluster.connect()
    create(db, retention="1 ms")
    create(db, "kept", retention="forever")
    for number in range(12):
        db.execute("SELECT count(mq_send('t', 'x', key => n)) FROM generate_series(1, 10000) n")
        db.execute("SELECT mq_send('kept', %s::text, key => 'k'::text)", [str(number)])
        db.execute("SELECT mq_expire()")
    assert sum(path.stat().st_size for path in cluster.store.glob("index/*")) < 2.5 * MB
    cluster.restart("kill")
    assert cluster.column("SELECT body::int FROM mq_find_key('kept', 'k'::text)") == list(reversed(range(12)))
    assert cluster.rows("SELECT * FROM mq_verify()") == []


@pytest.mark.parametrize("kept, goes", [(4, True), (6, False)])
def test_a_young_file_goes_when_more_than_half_of_it_has(cluster, kept, goes):
    db = cluster.connect()
    create(db)
    create(db, "brief", retention="1 ms")
    send_noise(db, "t", kept, 100_000)
    send_noise(db, "brief", 10 - kept, 100_000)
    send_noise(db, "t", 30, 100_000)
    db.execute("SELECT mq_expire()")
    assert status(db, "log_start") == (MB if goes else 0)
    assert db.value("SELECT count(*) FROM mq.t") == kept + 30


def test_a_trickle_makes_few_segments_and_no_larger_mark(cluster):
    db = cluster.connect()
    create(db, retention="forever")
    sizes = []
    for n in range(1, 41):
        send_events(db, 1, first=n)
        archive(db)
        sizes.append((cluster.store / "checkpoint").stat().st_size)
    assert len(segments(cluster)) <= 6 and max(sizes) <= min(sizes) + 16
    assert db.column("SELECT (headers->'n')::int FROM mq.t") == list(range(1, 41))


def test_a_segment_is_written_again_when_half_of_it_has_gone(cluster):
    db = cluster.connect()
    create(db, queues=1)
    db.execute("SELECT mq_subscribe('t', 'g')")
    send_noise(db, "t", 40)
    archive(db)
    (first,) = segments(cluster)
    alter(db, "t", retention="1 ms")
    db.execute("SELECT mq_pull('t', 'g', 10)")
    wait_until(lambda: db.value("SELECT count(*) FROM mq.t") == 30)
    db.execute("SELECT mq_flush()")
    assert segments(cluster) == [first]
    db.execute("SELECT mq_pull('t', 'g', 20)")
    wait_until(lambda: first not in segments(cluster), "the segment to be replaced")
    assert 100_000 < db.value("SELECT disk_bytes FROM mq_topics WHERE topic = 't'") < 110_000
    assert db.column("SELECT queue_offset FROM mq_pull('t', 'g')") == list(range(30, 40))


def test_a_dropped_topics_archive_goes_with_it(cluster):
    db = cluster.connect()
    create(db)
    send_events(db, 10)
    archive(db)
    db.execute("SELECT mq_drop_topic('t')")
    wait_until(lambda: not list(cluster.store.glob("archive/*")), "its directory to go")


def test_a_store_at_max_size_cleans_itself_free(cluster):
    db = cluster.connect()
    create(db)
    create(db, "brief")
    for _ in range(8):
        send_noise(db, "t", 7, 100_000)
        send_noise(db, "brief", 3, 100_000)
    cluster.configure({"mqstore.max_size": "7MB"})
    wait_until(lambda: status(db, "state") == "full")
    alter(db, "brief", retention="1 ms")
    wait_until(lambda: status(db, "state") == "open", "room")
    assert db.value("SELECT count(*) FROM mq.t") == 56
