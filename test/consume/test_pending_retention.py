"""Pending messages outlive retention, and keep no old file alive."""

from concurrent import futures

import pytest
from consuming import BRIEF, LONG, PATIENCE, Group, attempts, bodies, in_background
from consuming_scene import play_scene_out, set_scene, what_waits
from harness import raises, wait_until

SETTINGS = {"mqstore.retention": "1s"}


@pytest.fixture
def cluster(make_cluster):
    return make_cluster(SETTINGS, faults=True)


def commitlog_files(cluster):
    return {path.name for path in (cluster.store / "commitlog").iterdir() if path.name.isdigit()}


def roll(cluster):
    """Moves the end of the log on to a later file, and returns the files that held something before."""
    end = cluster.value("SELECT log_end FROM mq_status")
    cluster.execute("SELECT mq_create_topic('filler', 1)")
    cluster.execute("SELECT mq_send('filler', repeat('x', 100000)) FROM generate_series(1, 12)")
    return {name for name in commitlog_files(cluster) if int(name) < end}


def expire(cluster, files):
    def gone():
        cluster.execute("SELECT mq_expire()")
        return not files & commitlog_files(cluster)
    wait_until(gone, "the old files to go", PATIENCE)


def test_every_state_outlives_its_file_again_and_again(cluster):
    group = set_scene(cluster.connect())
    before = what_waits(cluster)
    standby = cluster.standby()
    for event in (lambda: None, lambda: cluster.restart("kill"), lambda: cluster.execute("SELECT mq_rebuild()")):
        expire(cluster, roll(cluster))
        event()
        assert what_waits(cluster) == before
    group = group.on(cluster.connect())
    assert group.stored() == group.db.rows("SELECT * FROM mq_find_key('t', 'k'::text)") == []

    standby.wait_for_replay(cluster)
    assert what_waits(standby) == before
    standby.promote()
    for server in (cluster, standby):
        play_scene_out(server.connect())


@pytest.mark.parametrize("point", ["relocate_before", "relocate_after", "expire_before_mark", "delete_after"])
def test_a_crash_while_copying_forward_loses_and_doubles_nothing(cluster, point):
    set_scene(cluster.connect())
    before = what_waits(cluster)
    with cluster.paused(point):
        old = roll(cluster)
        in_background(expire, cluster, old)
        cluster.wait_reached(point)
        cluster.kill()
    cluster.start()
    assert what_waits(cluster) == before
    expire(cluster, old)
    assert what_waits(cluster) == before
    play_scene_out(cluster.connect())


@pytest.mark.parametrize("point", ["relocate_before", "relocate_after"])
def test_an_ack_during_the_copy_is_not_undone_by_it(cluster, point):
    group = Group(cluster.connect()).create()
    acknowledged, nacked = group.lease("acknowledged", "nacked")
    with cluster.paused(point):
        old = roll(cluster)
        expiry = in_background(expire, cluster, old)
        cluster.wait_reached(point)
        changes = in_background(lambda: group.ack(acknowledged) and group.nack(nacked, delay=LONG))
        futures.wait([changes], timeout=1)
    assert changes.result(PATIENCE)
    expiry.result(PATIENCE)
    assert group.states() == [("nacked", "retrying")]
    cluster.restart("kill")
    assert group.on(cluster.connect()).states() == [("nacked", "retrying")]


def test_a_transaction_that_is_open_while_the_file_expires_loses_nothing(cluster):
    """Its records are written only at commit, and then name messages whose file has gone."""
    group = Group(cluster.connect()).create(keep_unread=False)
    (extended,) = group.lease("extended")
    (redriven,) = group.bury("redriven")
    _, nacked = group.send("leased", "nacked")
    with group.db.transaction():
        assert (group.take(1, LONG), group.take(1)) == (["leased"], ["nacked"])
        assert group.nack(nacked, dead=True) and group.extend(extended, LONG) and group.redrive(redriven)
        old = roll(cluster)
        group.outlast(group.now() + 2100 * BRIEF)
        cluster.execute("SELECT mq_expire()")
    expected = [("extended", "leased"), ("leased", "leased"), ("nacked", "dead"), ("redriven", "retrying")]
    assert group.states() == expected
    expire(cluster, old)
    cluster.restart("kill")
    assert group.on(cluster.connect()).states() == expected


def test_a_delay_that_was_copied_forward_fires_once_and_in_order(cluster):
    group = Group(cluster.connect()).create()
    ids = group.send("1", "2", "3", delay="4 s")
    expire(cluster, roll(cluster))
    assert [message.id for message in group.collect(3)] == ids
    assert (group.take(), group.delayed()) == ([], [])


def test_max_retention_takes_unread_messages_with_a_warning_but_no_pending_one(cluster):
    group = Group(cluster.connect()).create()
    (dead,) = group.bury("dead")
    group.send("missed", "missed", "missed")
    cluster.configure({"mqstore.max_retention": "1s"})
    expire(cluster, roll(cluster))
    cluster.configure({"mqstore.max_retention": -1})
    group.send("new")
    assert group.take() == ["new"]
    assert [notice for notice in group.db.notices if notice.startswith("WARNING") and " 3 " in notice]
    assert (group.summary().expired_unread, bodies(group.dead_letters())) == (3, ["dead"])

    # The dead letter's own place in the queue is gone, so no seek replays it.
    for arguments in ({"start": "earliest"}, {"since": "2001-01-01"}):
        group.db.notices.clear()
        group.seek(**arguments)
        assert (group.take(), bodies(group.dead_letters())) == (["new"], ["dead"])
    assert [notice for notice in group.db.notices if notice.startswith("WARNING") and "expired" in notice]
    with raises("22023"):
        group.seek(queue=0, to_offset=0)
    assert group.redrive(dead)
    assert attempts(group.pull()) == [("dead", 1)]


def test_a_broadcast_consumer_keeps_messages_until_it_is_dropped(cluster):
    group = Group(cluster.connect()).create(broadcast=True)
    group.send("1", "2")
    assert (group.take(1, consumer="slow"), group.take(consumer="quick")) == (["1"], ["1", "2"])
    expire(cluster, roll(cluster))
    assert cluster.column("SELECT body FROM mq.t") == ["2"]
    group.call("mq_drop_consumer", "slow")
    cluster.execute("SELECT mq_expire()")
    assert cluster.column("SELECT body FROM mq.t") == []


def test_a_full_store_still_takes_leases_acks_and_nacks(cluster):
    group = Group(cluster.connect()).create()
    group.send("acknowledged", "dead")
    group.send("delayed", delay="1 s")
    cluster.configure({"mqstore.max_size": 0})

    def refused():
        return in_background(group.send, "in time").exception(PATIENCE)
    assert wait_until(refused, "sends to be refused").sqlstate == "53100"
    arrived = {}
    wait_until(lambda: arrived.update({m.body: m.id for m in group.pull(lease=LONG)}) or "delayed" in arrived)
    assert group.ack(arrived["acknowledged"]) and group.nack(arrived["dead"], dead=True)
    assert group.redrive(arrived["dead"])
    assert "dead" in group.take()


@pytest.mark.parametrize("setting", ["retention", "compact_after"])
def test_a_key_finds_leases_that_left_their_queues_after_the_last_search(db, setting):
    db.execute("SELECT mq_create_topic('t', 2), mq_subscribe('t', 'g')")
    db.execute("SELECT mq_send('t', 'old', key => n) FROM generate_series(1, 8) n")
    db.execute("SELECT mq_pull('t', 'g', 8, '1 h')")
    assert db.value("SELECT mq_erase('t', 'none'::text)") == 0
    db.execute("SELECT mq_send('t', 'new', key => n) FROM generate_series(1, 8) n")
    db.execute("SELECT mq_alter_topic('t', %s, '1 ms')", [setting])
    wait_until(lambda: db.execute("SELECT mq_expire()") and db.column("SELECT body FROM mq.t") == ["new"] * 8)
    for key in range(1, 9):
        assert db.value("SELECT mq_erase('t', %s::text)", [key]) == 2
    assert db.rows("SELECT * FROM mq_pending('t')") == []
