"""Particular kinds of damage, and the tools for them."""

import os
import shutil
import struct

import pytest

from harness import give_to_server, raises, wait_until
from mishaps import expire_until, files, send_many


def change_byte(path, offset):
    with open(path, "r+b") as file:
        file.seek(offset)
        byte = file.read(1)[0]
        file.seek(offset)
        file.write(bytes([byte ^ 0x40]))


def last_file_in_use(cluster):
    return [path for path in files(cluster, "consumequeue") if path.parent.name == "0" and any(path.read_bytes())
            and "ledger" in str(path)][-1]


LOSSES = {"a queue's last file": lambda cluster: last_file_in_use(cluster).unlink(),
          "consumequeue": lambda cluster: shutil.rmtree(cluster.store / "consumequeue"),
          "index": lambda cluster: shutil.rmtree(cluster.store / "index"),
          "config": lambda cluster: shutil.rmtree(cluster.store / "config"),
          "checkpoint": lambda cluster: (cluster.store / "checkpoint").unlink()}


@pytest.mark.parametrize("mode", ["fast", "immediate"])
def test_lost_derived_files_are_rebuilt_at_start(cluster, load, mode):
    for lose in LOSSES.values():
        with load:
            load.wait_for_progress(15)
            cluster.execute("CHECKPOINT")
            load.wait_for_progress(5)
        offsets = load.offsets()
        cluster.stop(mode)
        lose(cluster)
        cluster.start()
        assert load.offsets() == offsets
        load.check(drain=False)
    load.check()
    wait_until((cluster.store / "config/topics.json").exists)


def test_a_standby_reports_the_loss_and_rebuilds_when_promoted(cluster, load):
    standby = cluster.standby()
    with load:
        load.wait_for_progress()
    cluster.execute("CHECKPOINT")
    standby.wait_for_replay(cluster)
    standby.execute("CHECKPOINT")
    standby.stop()
    for kind in ["consumequeue", "index"]:
        LOSSES[kind](standby)
    standby.start()
    with raises("XX001", "consumequeue"):
        load.offsets(standby)
    standby.promote()
    assert load.offsets(standby) == load.offsets()
    load.check(standby)


def test_mq_rebuild_under_load_keeps_the_offsets(cluster, load):
    with load:
        load.wait_for_progress(40)
        offsets = load.offsets()
        for _ in range(3):
            cluster.execute("SELECT mq_rebuild()")
            load.wait_for_progress(5)
    assert set(offsets) <= set(load.offsets())
    load.check()


@pytest.fixture
def eleventh(cluster):
    """Changes a byte in the 11th of 100 messages, and returns how an error must name the place."""
    cluster.execute("SELECT mq_create_topic('t', 1), mq_subscribe('t', 'g')")
    send_many(cluster, "t", 100, size=1000)
    position = cluster.value("SELECT log_offset FROM mq_find_key('t', 11)")
    cluster.stop()
    change_byte(files(cluster, "commitlog")[0], position + 500)
    cluster.start()
    assert cluster.rows("SELECT path ~ 'commitlog/0{20}$', file_offset FROM mq_verify()") == [(True, position)]
    return rf"(?s)(?=.*commitlog/0{{20}})(?=.*\b{position}\b)"


OTHERS = [str(n) for n in range(1, 101) if n != 11]


def test_a_changed_byte_costs_one_message(cluster, eleventh):
    for _ in ["as found", "rebuilt"]:
        for source in ["mq.t", "mq_messages('t')", "mq_find_key('t', 11)", "mq_pull('t', 'g')",
                       "mq.t WHERE body LIKE '%absent%'", "mq.t WHERE key LIKE 'absent%'"]:
            with raises("XX001", eleventh):
                cluster.execute(f"SELECT * FROM {source}")
        assert cluster.column("SELECT key FROM unnest(%s::text[]) k, mq_find_key('t', k)", [OTHERS]) == OTHERS
        assert cluster.column("""SELECT key FROM mq_messages('t', max_messages => 10) UNION ALL
                                 SELECT key FROM mq_messages('t', 0, from_offset => 11)""") == OTHERS
        cluster.execute("SELECT mq_rebuild()")


@pytest.mark.parametrize("part", ["key", "body", "second checksum"])
def test_a_large_message_is_checked_as_far_as_it_is_used(cluster, part):
    cluster.execute("SELECT mq_create_topic('t', 1)")
    cluster.execute("SELECT mq_send('t', repeat('x', 20000), key => n::text) FROM generate_series(1, 5) n")
    position = cluster.value("SELECT log_offset FROM mq.t WHERE key = '3'")
    cluster.stop()
    change_byte(files(cluster, "commitlog")[0], position + {"key": 96, "body": 9000, "second checksum": 20098}[part])
    cluster.start()

    assert cluster.column("SELECT file_offset FROM mq_verify()") == [position]
    for query in ["SELECT body FROM mq.t", "SELECT t FROM mq.t", "SELECT key FROM mq.t WHERE body LIKE '%x%'",
                  "SELECT key FROM mq.t WHERE body LIKE '%absent%'", "SELECT key FROM mq.t WHERE length(body) > 0"]:
        with raises("XX001"):
            cluster.execute(query)
    for query, keys in [("SELECT key FROM mq.t", list("12345")), ("SELECT key FROM mq.t WHERE key LIKE '5%'", ["5"])]:
        if part == "body":
            assert cluster.column(query) == keys
        else:
            with raises("XX001"):
                cluster.execute(query)


def test_skip_damaged_steps_over_it_with_a_warning(cluster, eleventh):
    for source in ["mq.t", "mq_pull('t', 'g', 100)"]:
        with cluster.connect() as db:
            db.execute("SET mqstore.skip_damaged = on")
            assert db.column(f"SELECT key FROM {source}") == OTHERS
            assert [notice.split(":")[0] for notice in db.notices] == ["WARNING"]
    send_many(cluster, "t", 1)
    assert cluster.column("SELECT queue_offset FROM mq_pull('t', 'g')") == [100]


@pytest.mark.parametrize("damage", [lambda path: path.unlink(), lambda path: change_byte(path, 50)],
                         ids=["missing", "changed"])
def test_without_a_sound_checkpoint_the_store_is_closed_and_not_empty(cluster, damage):
    cluster.execute("SELECT mq_create_topic('t', 1); CREATE TABLE orders AS SELECT 1 AS n")
    send_many(cluster, "t", 10)
    cluster.stop()
    saved = (cluster.store / "checkpoint").read_bytes()
    log = [path.read_bytes() for path in files(cluster, "commitlog")]
    for name in ["checkpoint", "checkpoint.bak"]:
        damage(cluster.store / name)
    for mode in ["kill", "fast"]:
        cluster.restart(mode)
        for statement in ["* FROM mq.t", "mq_send('t', 'x')"]:
            with raises("XX001", "checkpoint"):
                cluster.execute(f"SELECT {statement}")
        cluster.execute("UPDATE orders SET n = n + 1")
        cluster.execute("CHECKPOINT")
    cluster.stop()
    assert [path.read_bytes() for path in files(cluster, "commitlog")] == log

    cluster.write_file("mqstore/checkpoint")
    (cluster.store / "checkpoint").write_bytes(saved)
    assert cluster.start().value("SELECT count(*) FROM mq.t") == 10


def test_a_file_cut_under_a_reader_is_an_error_and_no_crash(cluster):
    cluster.execute("SELECT mq_create_topic('t', 1)")
    send_many(cluster, "t", 150)
    with cluster.connect() as db:
        assert db.value("SELECT count(body) FROM mq.t") == 150
        files(cluster, "commitlog")[0].write_bytes(b"")
        with raises("XX001", "commitlog/0{20}"):
            db.execute("SELECT body FROM mq.t")
        assert db.column("SELECT key FROM mq_find_key('t', 150)") == ["150"]


def test_a_damaged_file_still_expires(cluster):
    cluster.execute("SELECT mq_create_topic('t', 1)")
    send_many(cluster, "t", 250)
    cluster.stop()
    files(cluster, "commitlog")[0].write_bytes(b"garbage")
    expire_until(cluster.start(), 2 << 20)
    assert cluster.rows("SELECT * FROM mq_verify()") == []


@pytest.mark.parametrize("mode", ["fast", "immediate"])
def test_unreadable_and_foreign_files_stop_neither_checkpoints_nor_recovery(cluster, mode):
    cluster.execute("SELECT mq_create_topic('t', 1)")
    send_many(cluster, "t", 150, size=10)
    cluster.execute("CHECKPOINT")
    cluster.stop(mode)
    files(cluster, "index")[-1].chmod(0)
    [topic] = (cluster.store / "consumequeue").iterdir()
    spare, locked = topic.with_name(f"{topic.name}.bak"), topic.with_name("t-1-2-999")
    give_to_server(shutil.copytree(topic, spare))
    shutil.copytree(topic, locked).chmod(0)
    cluster.start().execute("CHECKPOINT")
    assert cluster.column("SELECT key FROM mq_find_key('t', 150)") == ["150"]
    assert any(spare.iterdir())
    locked.chmod(0o700)


def test_a_damaged_prepared_message_does_not_stop_retention(cluster):
    cluster.execute("SELECT mq_create_topic('t', 1)")
    cluster.execute("BEGIN; SELECT mq_send('t', 'needle'); PREPARE TRANSACTION 'p'")
    send_many(cluster, "t", 250)
    cluster.stop()
    first = files(cluster, "commitlog")[0]
    change_byte(first, first.read_bytes().index(b"needle"))
    cluster.start().execute("COMMIT PREPARED 'p'")
    expire_until(cluster, 2 << 20)


@pytest.mark.parametrize("stamp", [0, 2 ** 62])
def test_a_damaged_stamp_does_not_mislead_a_seek(cluster, stamp):
    db = cluster.connect()
    db.execute("SELECT mq_create_topic('t', queues => 1), mq_subscribe('t', 'g')")
    for _ in range(9):
        db.execute("SELECT mq_send('t', 'body')")
    db.execute("SELECT mq_flush()")
    messages = db.rows("SELECT log_offset, stored_at FROM mq.t ORDER BY log_offset")

    def offset_at(since):
        db.execute("SELECT mq_seek('t', 'g', since => %s)", [since])
        return 9 - db.value("SELECT lag FROM mq_groups WHERE topic = 't'")

    with open(files(cluster, "commitlog")[0], "r+b", buffering=0) as file:
        for victim, message in enumerate(messages):
            place = message.log_offset + 32
            sound = os.pread(file.fileno(), 8, place)
            os.pwrite(file.fileno(), struct.pack("=q", stamp), place)
            # The damaged message may be as new as the next, so a seek to that one keeps it.
            assert [offset_at(each.stored_at) for each in messages] == [n - (n == victim + 1) for n in range(9)]
            os.pwrite(file.fileno(), sound, place)
