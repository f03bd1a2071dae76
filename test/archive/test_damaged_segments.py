"""Damage in the archive is reported, and costs no message but its own."""

import contextlib
import random
from concurrent import futures

import psycopg
import pytest
from archiving import alter, archive, create, segments, send_events
from harness import raises, wait_until
from segment_file import ENTRY, Segment, files_with

PLACES = "SELECT queue, queue_offset FROM mq.t"
NOT_ERASED = "WARNING: could not erase from all of the archive"


@pytest.fixture
def db(cluster):
    db = cluster.connect()
    create(db, retention="forever")
    send_events(db, 1500)
    return db


def flip(path, at):
    with open(path, "r+b") as file:
        file.seek(at)
        byte = file.read(1)[0]
        file.seek(at)
        file.write(bytes([byte ^ 0x10]))


def skipping(cluster, query):
    with cluster.connect() as db:
        db.execute("SET mqstore.skip_damaged = on")
        return db.rows(query), db.notices


def faults(cluster):
    return {row.path for row in cluster.rows("SELECT * FROM mq_verify()")}


@pytest.mark.parametrize("part", ["records", "slots", "entry"])
def test_a_damaged_block_costs_its_own_messages(cluster, db, part):
    everything = db.rows(PLACES)
    archive(db)
    (path,) = segments(cluster)
    segment = Segment(path)
    block = segment.blocks[2]
    flip(path, {"records": block.packed_at + 50, "slots": block.at + 9,
                "entry": segment.directory_at + 2 * ENTRY.size + 30}[part])
    others = [(queue, offset) for queue, offset in everything
              if queue != block.queue or not block.first_offset <= offset <= block.last_offset]

    for _ in ["as it is", "written again"]:
        with raises("XX001", r"\.seg"):
            cluster.rows(PLACES)
        rows, warnings = skipping(cluster, PLACES)
        assert rows == others and len(warnings) == 1
        assert faults(cluster) == {str(segments(cluster)[0].relative_to(cluster.data))}
        assert len(cluster.rows(f"{PLACES} WHERE queue = {1 - block.queue}")) > 500

        alter(db, "t", max_bytes=db.value("SELECT bytes - 1 FROM mq_topics WHERE topic = 't'"))
        db.execute("SELECT mq_expire()")
        assert segments(cluster) != [path]
        others = others[1:]


def test_no_changed_byte_gives_a_wrong_answer(cluster, db):
    queries = ["SELECT m::text FROM mq.t m",
               "SELECT m.id FROM generate_series(1, 1500) n, mq_find_key('t', 'extra' || n) m"]
    expected = [db.column(query) for query in queries]
    archive(db)
    (path,) = segments(cluster)
    segment = Segment(path)
    rng = random.Random(1)
    parts = [segment.directory_at, segment.buckets_at, segment.keys_at, segment.states_at,
             segment.states_at + segment.messages]
    places = [rng.randrange(start, end) for start, end in zip(parts, parts[1:]) for _ in range(4)]
    for at in [*places, segment.trailer_at + 40]:
        flip(path, at)
        assert faults(cluster), at
        for query, answer in zip(queries, expected):
            try:
                assert cluster.column(query) == answer
            except psycopg.errors.DataCorrupted:
                pass
        flip(path, at)


def test_a_missing_segment_costs_its_own_and_can_be_put_back(cluster, db):
    archive(db)
    (path,) = segments(cluster)
    send_events(db, 10, first=2000)
    archive(db)
    away = path.rename(cluster.dir / "away")
    with raises("XX001", "missing"):
        cluster.rows(PLACES)
    assert len(skipping(cluster, PLACES)[0]) == 10 and len(faults(cluster)) == 1
    cluster.execute("SELECT mq_rebuild(), mq_expire()")
    away.rename(path)
    assert len(cluster.rows(PLACES)) == 1510


@pytest.mark.parametrize("harm", ["changed", "deleted"])
def test_mq_rebuild_restores_the_list(cluster, db, harm):
    archive(db)
    send_events(db, 10, first=2000)
    archive(db)
    everything = db.rows(PLACES)
    cluster.stop()
    (path,) = cluster.store.glob("archive/*/*.list")
    flip(path, 40) if harm == "changed" else path.unlink()
    cluster.start()
    if harm == "changed":
        assert len(faults(cluster)) == 1
        assert cluster.rows(PLACES) == everything
    cluster.execute("SELECT mq_rebuild()")
    assert cluster.rows(PLACES) == everything and not faults(cluster)


def lose_list(cluster):
    cluster.stop()
    (path,) = cluster.store.glob("archive/*/*.list")
    path.unlink()
    return cluster.start().connect()


def test_cleaning_restores_a_lost_list(cluster, db):
    archive(db)
    db = lose_list(cluster)
    send_events(db, 10, first=2000)
    archive(db)
    assert len(db.rows(PLACES)) == 1510 and not faults(cluster)


def test_the_worker_restores_a_list_that_a_reader_has_missed(cluster, db):
    archive(db)
    everything = db.rows(PLACES)
    db = lose_list(cluster)
    with contextlib.suppress(psycopg.errors.DataCorrupted):
        db.rows(PLACES)
    cluster.wait_for_log("restored the list")
    assert db.rows(PLACES) == everything and not faults(cluster)


def test_a_list_that_only_recovery_has_missed_is_no_damage(cluster, db):
    archive(db)
    db.execute("CHECKPOINT")
    db.execute("TRUNCATE mq.t")
    db.execute("SELECT mq_expire()")
    wait_until(lambda: not list(cluster.store.glob("archive/*/*.list")), "the list to go")
    cluster.restart("kill")
    cluster.execute("SELECT mq_expire()")
    assert "is damaged" not in cluster.log() and not faults(cluster)


def test_a_list_is_made_without_a_missing_segment_only_under_skip_damaged(cluster, db):
    archive(db)
    send_events(db, 10, first=2000)
    archive(db)
    segments(cluster)[0].unlink()
    db = lose_list(cluster)
    with raises("XX001", r"\.list"):
        db.execute("SELECT mq_rebuild()")
    cluster.configure({"mqstore.skip_damaged": "on"})
    db.execute("SELECT mq_rebuild()")
    cluster.configure({"mqstore.skip_damaged": None})
    archive(db)
    assert len(cluster.rows(PLACES)) == 10


@pytest.mark.parametrize("lost, left", [(0, 20), (1, 1510)])
def test_a_missing_segment_and_list_stop_cleaning_only_until_space_is_short(cluster, db, lost, left):
    archive(db)
    send_events(db, 10, first=2000)
    archive(db)
    segments(cluster)[lost].unlink()
    cluster.configure({"mqstore.max_size": 0})
    db = lose_list(cluster)
    with contextlib.suppress(psycopg.errors.DataCorrupted):
        db.rows(PLACES)
    cluster.wait_for_log("restored the list")
    cluster.configure({"mqstore.max_size": None})
    send_events(db, 10, first=3000)
    archive(db)
    cluster.restart("kill")
    with raises("XX001", r"\.seg.*missing"):
        cluster.rows(PLACES)
    assert len(skipping(cluster, PLACES)[0]) == left and len(faults(cluster)) == 1


def test_erasure_comes_back_to_a_topic_whose_list_was_lost(cluster, db):
    db.execute("SELECT mq_send('t', 's3cr3t')")
    archive(db)
    db.execute("DELETE FROM mq.t WHERE body = 's3cr3t'")
    db = lose_list(cluster)
    db.execute("SELECT mq_expire()")
    db.execute("SELECT mq_expire()")
    assert not files_with(cluster.store, "s3cr3t")


def test_erasure_comes_back_to_a_segment_that_was_away(cluster, db):
    db.execute("SELECT mq_send('t', 's3cr3t')")
    archive(db)
    db.execute("DELETE FROM mq.t WHERE body = 's3cr3t'")
    cluster.stop()
    (path,) = segments(cluster)
    away = path.rename(cluster.dir / "away")
    db = cluster.start().connect()
    db.execute("SELECT mq_expire()")
    away.rename(path)
    assert files_with(cluster.store, "s3cr3t") and db.notices == [NOT_ERASED]
    db.execute("SELECT mq_expire()")
    assert not files_with(cluster.store, "s3cr3t") and db.notices == [NOT_ERASED]


def test_a_segment_that_is_put_back_revives_no_key_that_has_ended(cluster):
    db = cluster.connect()
    create(db, queues=1)
    db.execute("SELECT mq_send('t', 'old', key => 'ended')")
    archive(db)
    db.execute("SELECT mq_send('t', '', key => 'ended')")
    db.execute("SELECT mq_send('t', body, key => 'other') FROM unnest('{1,2}'::text[]) body")
    cluster.stop()
    (path,) = segments(cluster)
    away = path.rename(cluster.dir / "away")
    db = cluster.start().connect()
    alter(db, "t", compact_after="0")
    db.execute("SELECT mq_expire()")
    away.rename(path)
    assert cluster.rows("SELECT key, body FROM mq.t") == [("ended", "old"), ("ended", ""), ("other", "2")]


@pytest.mark.parametrize("part", ["buckets_at", "keys_at"])
def test_mq_rebuild_restores_a_segments_keys(cluster, db, part):
    lookups = "SELECT m::text FROM generate_series(1, 1500) n, mq_find_key('t', 'extra' || n) m"
    expected = db.column(lookups)
    archive(db)
    send_events(db, 10, first=2000)
    archive(db)
    damaged, sound = segments(cluster)
    flip(damaged, getattr(Segment(damaged), part) + 20)
    assert faults(cluster)
    cluster.execute("SELECT mq_rebuild()")
    assert cluster.column(lookups) == expected and not faults(cluster)
    assert sound.exists() and not damaged.exists()


def test_mq_expire_does_not_wait_for_the_repair_of_a_rebuild_that_has_failed(fault_cluster):
    db, slow = fault_cluster.connect(), fault_cluster.connect()
    create(db, retention="forever")
    send_events(db, 1500)
    archive(db)
    [damaged] = segments(fault_cluster)
    flip(damaged, Segment(damaged).keys_at + 20)
    pool = futures.ThreadPoolExecutor()

    # Cleaning will have a file to take, once mq_expire() has let its messages go.
    create(db, "full", 1)
    db.execute("SELECT mq_send('full', repeat('x', 100000)) FROM generate_series(1, 21)")

    # A slow commit keeps mq_expire() at its beginning, until the repair is under way.
    fault_cluster.arm("commit_before", "pause")
    pool.submit(slow.execute, "SELECT mq_send('t', 'slow')")
    fault_cluster.wait_reached("commit_before")
    with fault_cluster.frozen(slow.info.backend_pid):
        fault_cluster.disarm("commit_before")
        expiring = pool.submit(fault_cluster.execute, "SELECT mq_expire()")
        wait_until(lambda: db.value("SELECT count(*) FROM pg_stat_activity WHERE query = 'expiring messages'"))
        alter(db, "full", retention="1 ms")
        with fault_cluster.paused("archive_after_write"):
            rebuilding = pool.submit(fault_cluster.execute, "SELECT mq_rebuild()")
            fault_cluster.wait_reached("archive_after_write")
            (fault_cluster.store / "index").chmod(0o500)
            db.execute("SELECT mq_send('t', 'x', key => 'k', queue => 0) FROM generate_series(1, 51)")
        with raises("42501", "index"):
            rebuilding.result()
    (fault_cluster.store / "index").chmod(0o700)
    expiring.result(timeout=20)


def test_a_damaged_record_is_still_reported_once_its_file_has_gone(cluster, db):
    victim = db.row("SELECT queue, queue_offset, log_offset FROM mq.t OFFSET 700 LIMIT 1")
    flip(cluster.store / f"commitlog/{0:020}", victim.log_offset + 120)
    archive(db)
    with raises("XX001", "already damaged"):
        db.rows(PLACES)
    rows, _ = skipping(cluster, PLACES)
    assert len(rows) == 1499 and victim[:2] not in rows


def damage_an_entry(cluster):
    flip(sorted(cluster.store.glob("consumequeue/t-*/0/*"))[1], 20 * 7 + 2)


def test_a_damaged_entry_is_mended_before_its_file_goes(cluster, db):
    everything = db.rows(PLACES)
    damage_an_entry(cluster)
    archive(db)
    assert db.rows(PLACES) == everything


def test_a_damaged_entry_is_not_given_up_because_its_rebuild_failed(fault_cluster):
    db = fault_cluster.connect()
    create(db, retention="forever")
    send_events(db, 1500)
    everything = db.rows(PLACES)
    damage_an_entry(fault_cluster)
    fault_cluster.arm("rebuild_begin", "error")
    # The worker may meet the failure in a run of its own.
    with contextlib.suppress(psycopg.errors.DataCorrupted):
        archive(db)
    archive(db)
    assert db.rows(PLACES) == everything
    assert "could not mend a damaged consumequeue entry" in fault_cluster.log()
