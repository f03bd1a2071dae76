"""Streaming replication, failover and pg_rewind."""

import pytest

from harness import raises, wait_until
from mishaps import REDO_POINTS, assert_same_store, expire_until, files, rewind, send_many
from mixed_load import MixedLoad


def check_both(load, standby):
    assert_same_store(load.cluster, standby)
    load.check(standby)
    load.check()


def test_a_standby_reads_and_refuses_to_write(cluster):
    standby = cluster.standby()
    assert not standby.store.exists()
    cluster.execute("SELECT mq_create_topic('t', 1), mq_subscribe('t', 'g')")
    send_many(cluster, "t", 300)
    cluster.execute("SELECT mq_pull('t', 'g', 100)")
    assert_same_store(cluster, standby)
    assert standby.column("SELECT queue_offset FROM mq_find_key('t', 7)") == [6]
    assert standby.value("SELECT lag FROM mq_groups") == 200
    for statement in ["mq_send('t', 'x')", "mq_pull('t', 'g')"]:
        with raises("25006"):
            standby.execute(f"SELECT {statement}")


def test_a_standby_under_load_shows_no_message_without_its_row_and_skips_none(cluster, load):
    standby = cluster.standby()
    seen = []
    with load, standby.connect() as db:
        while load.counts["commits"] < 100:
            load.wait_for_progress(1)
            rows = db.rows("""SELECT queue_offset, m.id, l.id AS row_id
                              FROM mq_messages('ledger', 0, from_offset => %s) m LEFT JOIN ledger l USING (id)
                              ORDER BY 1""", [seen[-1].queue_offset + 1 if seen else 0])
            assert all(row.row_id for row in rows)
            seen += rows
    assert seen
    assert [row.id for row in seen] == cluster.column("SELECT id FROM mq_messages('ledger', 0)")[:len(seen)]


def test_the_standby_crashes_and_restarts(cluster, load):
    standby = cluster.standby()
    with load, load.expiring():
        for mode in ["kill", "fast", "immediate"]:
            load.wait_for_progress()
            cluster.execute("CHECKPOINT")
            standby.wait_for_replay(cluster)
            if mode != "immediate":
                standby.execute("CHECKPOINT")
            load.wait_for_progress(5)
            standby.restart(mode)
    check_both(load, standby)


def test_the_standby_crashes_in_redo(fault_cluster):
    standby = fault_cluster.standby()
    with MixedLoad(fault_cluster).create() as load:
        for point in [*REDO_POINTS, "file_create", "index_roll", "checkpoint_before_rename"]:
            standby.arm(point, "crash")
            wait_until(lambda: fault_cluster.execute("CHECKPOINT") or not standby.running, f"a crash at {point}")
            standby.start()
    check_both(load, standby)


def test_the_primary_crashes_and_restarts(cluster, load):
    standby = cluster.standby()
    with load:
        for mode in ["kill", "fast", "kill"]:
            load.wait_for_progress()
            cluster.restart(mode)
            standby.wait_for_replay(cluster)
            standby.execute("CHECKPOINT")
            standby.restart("kill")
    check_both(load, standby)


def test_files_expire_on_the_standby_too(cluster):
    cluster.execute("SELECT mq_create_topic('t', 1)")
    standby = cluster.standby()
    send_many(cluster, "t", 320)
    cluster.execute("SELECT mq_create_topic('kept'), mq_alter_topic('kept', 'retention', 'forever')")
    send_many(cluster, "kept", 55)
    expire_until(cluster, 3 << 20)
    assert_same_store(cluster, standby)
    for kind in ["commitlog", "consumequeue", "index"]:
        assert files(standby, kind)[0].name == files(cluster, kind)[0].name


def test_synchronous_failover_loses_no_commit(cluster, load):
    standby = cluster.standby()
    cluster.configure({"synchronous_standby_names": "standby"})
    wait_until(lambda: cluster.column("SELECT sync_state FROM pg_stat_replication") == ["sync"], "a sync standby")
    with load:
        load.wait_for_progress(40)
        cluster.kill()
        standby.promote()
        load.cluster = standby
        load.wait_for_progress()
    load.check()


def test_a_commit_that_only_sends_waits_for_the_synchronous_standby(cluster):
    cluster.execute("SELECT mq_create_topic('t')")
    standby = cluster.standby()
    cluster.configure({"synchronous_standby_names": "standby", "synchronous_commit": "remote_apply"})
    wait_until(lambda: cluster.column("SELECT sync_state FROM pg_stat_replication") == ["sync"], "a sync standby")
    with cluster.connect() as primary, standby.connect() as replica:
        for count in range(1, 30):
            primary.execute("SELECT mq_send('t', 'x')")
            assert replica.value("SELECT count(*) FROM mq.t") == count


def test_a_reader_on_the_standby_lives_through_promotion(cluster):
    cluster.execute("SELECT mq_create_topic('t', 1), mq_subscribe('t', 'g')")
    send_many(cluster, "t", 150)
    standby = cluster.standby()
    with standby.connect() as db:
        assert db.value("SELECT count(*) FROM mq.t") == 150
        standby.promote()
        db.execute("SELECT mq_send('t', 'new', key => 'new')")
        assert db.column("SELECT queue_offset FROM mq_pull('t', 'g', 1000)") == list(range(151))
        assert db.column("SELECT body FROM mq_find_key('t', 'new')") == ["new"]


@pytest.mark.parametrize("ending", ["kill", "fast"])
def test_pg_rewind_drops_what_only_the_old_primary_had(make_cluster, ending):
    old = make_cluster({"wal_log_hints": "on"})
    load = MixedLoad(old).create()
    new = old.standby()
    with load:
        load.wait_for_progress()
        new.promote()
        load.wait_for_progress(40)
        old.execute("SELECT mq_create_topic('diverged'), mq_send('diverged', 'x')")
        old.kill() if ending == "kill" else old.stop()
    diverged = set(load.confirmed)
    load.forget_confirmations()
    load.cluster = new
    with load:
        load.wait_for_progress()
        assert "rewinding from last common checkpoint" in rewind(old, new, "--no-sync")
        load.wait_for_progress()
    assert_same_store(new, old)
    assert diverged - set(old.column("SELECT id FROM mq.ledger"))
    assert not list(old.store.glob("consumequeue/diverged*"))

    new.stop()
    old.promote()
    load.cluster = old
    with load:
        load.wait_for_progress()
    load.check()
