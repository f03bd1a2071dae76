"""An id is in use for exactly as long as its message is there, through expiry, crashes and failovers."""

import pytest

from consuming import LONG, PATIENCE, SOON, Group, blocked, in_background
from harness import wait_until
from sending_once import Sender, id_of
from test_pending_retention import expire, roll

KEYS = ["leased", "retrying", "dead", "queued", "delayed"]


def send_in_every_state(cluster):
    group = Group(cluster.connect()).create(keep_unread=False)
    sender = Sender(group.db)
    for key in KEYS:
        assert sender.once(key, key, key=f"key of {key}", delay=LONG if key == "delayed" else None)
    assert group.take(3, LONG) == KEYS[:3]
    assert group.nack(id_of("retrying"), delay=LONG) and group.nack(id_of("dead"), dead=True)
    return group, sender


def in_use(cluster, keys=KEYS):
    with cluster.connect() as db, db.transaction(force_rollback=True):
        return [key for key in keys if not Sender(db).once(key)]


def test_an_id_is_free_once_its_message_has_expired_and_no_group_has_it(make_cluster):
    cluster = make_cluster({"mqstore.retention": "1s"})
    group, sender = send_in_every_state(cluster)
    expire(cluster, roll(cluster))
    assert group.stored() == []
    assert in_use(cluster) == ["leased", "retrying", "dead", "delayed"]
    cluster.restart("kill")
    assert in_use(cluster) == ["leased", "retrying", "dead", "delayed"]

    group, sender, observer = group.on(cluster.connect()), Sender(cluster.connect()), cluster.connect()
    for undone in [True, False]:
        with group.db.transaction(force_rollback=undone):
            assert group.ack(id_of("leased"))
            waiting = blocked(observer, sender, "once", "leased")
        assert waiting.result(PATIENCE) == (None if undone else id_of("leased"))
    with group.db.transaction():
        assert group.discard(id_of("dead"))
        assert Sender(group.db).once("dead")
    cluster.execute("SELECT mq_unsubscribe('t', 'g')")
    assert sender.once("retrying")


def test_an_id_stays_in_use_in_the_archive(make_cluster):
    cluster = make_cluster({"mqstore.retention": "1s"})
    cluster.execute("SELECT mq_create_topic('t'); SELECT mq_alter_topic('t', 'retention', 'forever'::text)")
    sender = Sender(cluster.connect())
    assert sender.batch(1, 500) == 500
    expire(cluster, roll(cluster))
    assert sender.batch(1, 600) == 100


@pytest.mark.parametrize("event", ["kill", "rebuild", "backup", "failover"])
def test_ids_and_prepared_rivals_survive(cluster, event):
    send_in_every_state(cluster)
    server = cluster.standby() if event == "failover" else cluster
    for end in ["COMMIT", "ROLLBACK"]:
        cluster.execute(f"BEGIN; SELECT mq_send_once('t', '{end}', 'first'); PREPARE TRANSACTION '{end}'")
    unfinished = Sender(cluster.connect())
    unfinished.db.execute("BEGIN")
    unfinished.once("unfinished")
    if event == "kill":
        cluster.restart("kill")
    elif event == "rebuild":
        unfinished.db.close()
        cluster.execute("SELECT mq_rebuild()")
    elif event == "backup":
        server = cluster.copy().start()
    else:
        server.wait_for_replay(cluster)
        cluster.kill()
        server.promote()

    assert in_use(server, [*KEYS, "unfinished"]) == KEYS
    sender, observer = Sender(server.connect()), server.connect()
    for end in ["COMMIT", "ROLLBACK"]:
        waiting = blocked(observer, sender, "once", end, "second")
        server.execute(f"{end} PREPARED '{end}'")
        assert waiting.result(PATIENCE) == (None if end == "COMMIT" else id_of(end))
    assert server.column("SELECT problem FROM mq_verify()") == []


@pytest.mark.parametrize("point, is_sent", [("commit_before", False), ("commit_after", True)])
def test_a_retry_after_a_crash_in_the_commit_leaves_one_message(fault_cluster, point, is_sent):
    cluster = fault_cluster
    cluster.execute("SELECT mq_create_topic('t')")
    with cluster.paused(point):
        in_background(Sender(cluster.connect()).once, "k", "first")
        cluster.wait_reached(point)
        cluster.execute("SELECT mq_flush()")
        cluster.kill()
    cluster.start()
    assert Sender(cluster.connect()).once("k", "retry") == (None if is_sent else id_of("k"))
    assert cluster.column("SELECT body FROM mq.t") == ["first" if is_sent else "retry"]


def test_a_message_that_fires_just_before_it_is_looked_at_is_found_in_its_queue(fault_cluster):
    cluster = fault_cluster
    group = Group(cluster.connect()).create()
    sender = Sender(cluster.connect())
    with cluster.paused("search_waiting"):
        with cluster.paused("fire_before"):
            sender.once("k", "first", delay=SOON)
            cluster.wait_reached("fire_before")
            waiting = in_background(sender.once, "k", "second")
            cluster.wait_reached("search_waiting")
        wait_until(group.stored, "the message to fire")
    assert waiting.result(PATIENCE) is None


def test_a_delayed_message_that_is_copied_forward_during_the_search_is_found(make_cluster):
    cluster = make_cluster({"mqstore.retention": "1s"}, faults=True)
    cluster.execute("SELECT mq_create_topic('t')")
    sender = Sender(cluster.connect())
    sender.once("k", delay=LONG)
    with cluster.paused("search_waiting"):
        waiting = in_background(sender.once, "k")
        cluster.wait_reached("search_waiting")
        expire(cluster, roll(cluster))
    assert waiting.result(PATIENCE) is None
