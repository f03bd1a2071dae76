"""Pending messages and positions through crashes, backups and failover."""

import shutil
from datetime import timedelta

import psycopg
import pytest
from consuming import BRIEF, LONG, PATIENCE, SOON, Group, attempts, blocked, bodies, in_background
from consuming_scene import pending_ids, play_scene_out, positions, set_scene, what_waits
from harness import raises, wait_until


def restart(cluster):
    cluster.restart()


def kill(cluster):
    cluster.restart("kill")


def kill_after_a_checkpoint(cluster):
    cluster.execute("CHECKPOINT")
    cluster.restart("kill")


def terminate_the_worker(cluster):
    pid = cluster.worker_pid()
    cluster.execute("SELECT pg_terminate_backend(%s)", [pid])
    wait_until(lambda: cluster.worker_pid() != pid, "a new worker")


def rebuild(cluster):
    cluster.execute("SELECT mq_rebuild()")


def lose_the_consumequeues(cluster):
    cluster.stop()
    shutil.rmtree(cluster.store / "consumequeue")
    cluster.start()


def restore_a_base_backup(cluster):
    return cluster.copy().start()


@pytest.mark.parametrize("event", [restart, kill, kill_after_a_checkpoint, terminate_the_worker, rebuild,
                                   lose_the_consumequeues, restore_a_base_backup])
def test_every_state_survives(cluster, event):
    set_scene(cluster.connect())
    before = what_waits(cluster), positions(cluster)
    survivor = event(cluster) or cluster
    assert (what_waits(survivor), positions(survivor)) == before
    play_scene_out(survivor.connect())
    after = what_waits(survivor), positions(survivor)
    survivor.restart("kill")
    assert (what_waits(survivor), positions(survivor)) == after


@pytest.mark.parametrize("standby_first", [True, False])
def test_a_standby_shows_every_state_and_takes_over(cluster, standby_first):
    standby = cluster.standby() if standby_first else None
    set_scene(cluster.connect())
    standby = standby or cluster.standby()
    standby.wait_for_replay(cluster)
    before = what_waits(cluster), positions(cluster)
    for event in (lambda: None, lambda: standby.restart("kill")):
        event()
        # A standby learns of progress from the worker's next verdict.
        wait_until(lambda: (what_waits(standby), positions(standby)) == before, "the standby to show the same")

    group = Group(standby.connect())
    assert sorted(bodies(group.dead_letters())) == ["dead", "ran out twice"]
    ids = pending_ids(group)
    for function, *arguments in (["mq_pull"], ["mq_ack", ids["leased"]], ["mq_nack", ids["leased"]],
                                 ["mq_extend", ids["leased"], LONG], ["mq_redrive", ids["dead"]],
                                 ["mq_discard", ids["dead"]], ["mq_seek", "latest"]):
        with raises("25006"):
            group.rows(function, *arguments)

    cluster.kill()
    standby.promote()
    assert (what_waits(standby), positions(standby)) == before
    play_scene_out(group.db)


def test_a_delay_fires_on_a_standby_only_through_the_primary_or_promotion(cluster):
    standby = cluster.standby()
    group = Group(cluster.connect()).create()
    group.send("replayed", delay=BRIEF)
    group.collect(1)
    group.send("inherited", delay=timedelta(seconds=1))
    standby.wait_for_replay(cluster)
    cluster.kill()
    group = group.on(standby.connect())
    assert sorted(bodies(group.stored() + group.delayed())) == ["inherited", "replayed"]
    standby.promote()
    assert bodies(group.collect(1)) == ["inherited"]
    assert (bodies(group.stored()), group.delayed()) == (["replayed", "inherited"], [])


def test_open_transactions_count_for_nothing_after_a_crash(fault_cluster):
    group = set_scene(fault_cluster.connect())
    before = what_waits(fault_cluster), positions(fault_cluster)
    ids = pending_ids(group)
    group.db.execute("BEGIN")
    assert group.ack(ids["leased"]) and group.discard(ids["dead"]) and group.take(1, LONG) == ["ran out"]
    group.send("uncommitted", delay=BRIEF)
    Group(group.db, "ordered").seek(start="earliest")
    with fault_cluster.paused("commit_before"):
        commit = in_background(group.db.execute, "COMMIT")
        fault_cluster.wait_reached("commit_before")
        fault_cluster.execute("CHECKPOINT")
        assert what_waits(fault_cluster) == before[0]
        fault_cluster.kill()
    assert commit.exception(PATIENCE)
    fault_cluster.start()
    assert (what_waits(fault_cluster), positions(fault_cluster)) == before
    play_scene_out(fault_cluster.connect())


def test_a_crash_just_after_the_commit_record_keeps_its_leases_and_acks(fault_cluster):
    group = Group(fault_cluster.connect()).create()
    (old,) = group.lease("old")
    group.send("new")
    since = fault_cluster.log_position()
    with pytest.raises(psycopg.OperationalError), group.db.transaction():
        assert group.ack(old) and group.take(1, LONG) == ["new"]
        fault_cluster.arm("commit_after", "crash")
    fault_cluster.wait_recovered(since)
    group = group.on(fault_cluster.connect())
    assert (group.states(), group.take()) == ([("new", "leased")], [])


def test_a_stalled_commit_keeps_its_messages_from_other_members(fault_cluster):
    group = Group(fault_cluster.connect()).create()
    peer = group.on(fault_cluster.connect())
    for point in ("commit_before", "commit_after"):
        group.lease("again", lease=BRIEF)
        group.send("new")
        group.outlast(group.now() + BRIEF)
        group.db.execute("BEGIN")
        assert sorted(group.take()) == ["again", "new"]
        with fault_cluster.paused(point):
            commit = in_background(group.db.execute, "COMMIT")
            fault_cluster.wait_reached(point)
            # A commit would pause at the same point.
            with peer.undone():
                assert peer.take() == []
        commit.result(PATIENCE)
        assert (peer.take(), peer.pending()) == ([], [])


def test_a_commit_that_others_can_see_counts_though_it_has_not_returned(fault_cluster):
    group = Group(fault_cluster.connect()).create()
    observer = fault_cluster.connect()
    (message_id,) = group.send("m")
    group.db.execute("BEGIN")
    group.pull(1, LONG)
    late = Group(group.db, "late").create(start="latest")
    acker, puller = group.on(fault_cluster.connect()), late.on(fault_cluster.connect())
    with fault_cluster.paused("commit_after"):
        commit = in_background(group.db.execute, "COMMIT")
        fault_cluster.wait_reached("commit_after")
        ack, pull = blocked(observer, acker, "ack", message_id), blocked(observer, puller, "pull")
    commit.result(PATIENCE)
    assert (ack.result(PATIENCE), pull.result(PATIENCE)) == (True, [])


@pytest.mark.parametrize("action", ["crash", "error"])
@pytest.mark.parametrize("point", ["fire_before", "fire_after"])
def test_a_delay_fires_once_though_the_worker_fails_at_it(fault_cluster, point, action):
    group = Group(fault_cluster.connect()).create()
    since = fault_cluster.log_position()
    fault_cluster.arm(point, action)
    group.send("1", "2", "3", delay=SOON)
    wait_until(lambda: not fault_cluster.is_armed(point), "the fault")
    if action == "crash":
        fault_cluster.wait_recovered(since)
    group = group.on(fault_cluster.connect())
    group.send("last", delay=SOON)
    assert bodies(group.collect(4)) == bodies(group.stored()) == ["1", "2", "3", "last"]
    assert group.delayed() == []


def cut_wal(cluster, segment, offset):
    """What a power cut may do: the store's files have reached the disk, and the end of the WAL has not."""
    with open(cluster.data / "pg_wal" / segment, "r+b") as file:
        size = file.seek(0, 2)
        file.seek(offset)
        file.write(bytes(size - offset))


@pytest.mark.parametrize("fired_in_lost_tail", [False, True])
def test_delays_fire_once_with_their_own_messages_when_log_positions_are_reused(cluster, fired_in_lost_tail):
    group = Group(cluster.connect()).create()
    group.db.execute("SELECT pg_switch_wal()")
    group.db.execute("CHECKPOINT")
    due = group.now() + timedelta(seconds=1)
    expected = {message_id: "kept" for message_id in group.send(*["kept"] * 5, deliver_at=due)}
    cut = group.db.row("SELECT * FROM pg_walfile_name_offset(pg_current_wal_insert_lsn())")
    group.send(*["lost"] * 5, deliver_at=due)
    group.send(*["lost"] * 5, delay=LONG)
    wait_until(lambda: len(group.stored() if fired_in_lost_tail else group.delayed()) >= 5, "the tail to be written")
    cluster.kill()
    cut_wal(cluster, *cut)

    group = group.on(cluster.start().connect())
    group.send(*["far!"] * 5, delay=LONG)
    expected |= {message_id: "anew" for message_id in group.send(*["anew"] * 5, delay=SOON)}
    assert {message.id: message.body for message in group.collect(10)} == expected
    cluster.restart("kill")
    group = group.on(cluster.connect())
    group.send("last", delay=BRIEF)
    assert bodies(group.collect(1)) == ["last"]
    assert (len(group.stored()), bodies(group.delayed())) == (11, ["far!"] * 5)


def test_what_falls_due_while_the_server_is_down_comes_afterwards(cluster):
    group = Group(cluster.connect()).create()
    group.lease("leased", lease=SOON)
    group.send("delayed", delay=SOON)
    cluster.restart("kill")
    assert sorted(attempts(group.on(cluster.connect()).collect(2))) == [("delayed", 1), ("leased", 2)]


def test_a_waiter_outlives_the_worker_and_does_not_hold_up_shutdown(cluster):
    group = Group(cluster.connect()).create()
    peer = group.on(cluster.connect())
    wait = blocked(group.db, peer, "wait", LONG)
    terminate_the_worker(cluster)
    group.send("m", delay=BRIEF)
    assert wait.result(PATIENCE) and peer.take() == ["m"]
    wait = blocked(group.db, peer, "wait", LONG)
    cluster.stop()
    assert "administrator command" in str(wait.exception(PATIENCE))


def test_consuming_writes_no_tuples(cluster):
    group = set_scene(cluster.connect())
    group.db.execute("CREATE EXTENSION pg_walinspect; CREATE FUNCTION fail(mq_message) RETURNS int "
                     "LANGUAGE sql AS 'SELECT 1 / ($1.attempt - 1)'")
    # Reading the catalog may prune it, which is no work of the store's.
    group.db.execute("VACUUM")
    start = group.db.value("SELECT pg_current_wal_insert_lsn()::text")
    play_scene_out(group.db)
    group.send("for the handler")
    group.consume("fail")
    group.seek(start="earliest")
    leased = group.pull(2, LONG)
    assert group.wait() and group.extend(leased[0].id, LONG) and group.nack(leased[1].id)
    assert Group(group.db, "broadcast").take(consumer="kept")
    assert Group(group.db, "broadcast").call("mq_drop_consumer", "kept")
    written = group.db.column("SELECT DISTINCT resource_manager FROM "
                              "pg_get_wal_records_info(%s::pg_lsn, pg_current_wal_flush_lsn())", [start])
    assert {"mqstore", "Transaction"} <= set(written) <= {"mqstore", "Transaction", "Standby", "XLOG"}
