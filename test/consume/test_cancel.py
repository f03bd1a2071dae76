"""mq_cancel and mq_reschedule, and their races with the timer and with each other."""

import pytest
from psycopg.types.json import Jsonb

from consuming import LONG, PATIENCE, SOON, Group, blocked, bodies, in_background
from harness import raises, wait_until
from sending_once import Sender, id_of
from test_pending_retention import expire, roll

ID = id_of("k")


@pytest.fixture
def sender(group):
    return Sender(group.db)


@pytest.fixture
def rival(peer):
    return Sender(peer.db)


def due_times(group):
    return [(row.body, row.due_at) for row in group.delayed()]


def outlast_timers(group, moment):
    """Returns once the worker has fired all that was due by then."""
    group.db.execute("SELECT mq_create_topic('clock')")
    tick = group.db.value("SELECT mq_send('clock', '', deliver_at => greatest(%s, clock_timestamp()) + '20 ms')",
                          [moment])
    wait_until(lambda: group.db.rows("SELECT FROM mq.clock WHERE id = %s", [tick]), "the timers")


def test_a_cancelled_message_never_comes_and_its_id_is_free(group, sender):
    with group.db.transaction():
        due = group.now() + 5 * SOON
        sender.once("k", "cancelled", deliver_at=due)
        group.send("kept", deliver_at=due)
    assert sender.cancel(ID) and not sender.cancel(ID)
    assert bodies(group.delayed()) == ["kept"]
    outlast_timers(group, due)
    assert sender.once("k", "again")
    assert group.take() == ["kept", "again"]


def test_only_a_delayed_message_of_that_topic_can_be_taken_back(group, sender):
    other = Group(group.db, topic="u").create()
    ids = [ID, *group.lease("leased"), *group.send("queued"), *other.send("elsewhere", delay=LONG)]
    group.send("has it as its key", key=ID, delay=LONG)
    with group.db.transaction():
        ids += group.send("own")
        assert not any(sender.cancel(each) or sender.reschedule(each, delay=LONG) for each in ids)
    assert group.take() == ["queued", "own"]


def test_a_rescheduled_message_keeps_all_but_its_time(subscribe):
    group = subscribe(queues=8)
    sender = Sender(group.db)
    sender.once("k", b"\0", key=7, tag="a", headers=Jsonb({"h": 1}), extra_keys=["x"], queue=5, delay=LONG)
    before, = group.delayed()
    later = before.due_at + LONG
    assert sender.reschedule(ID, deliver_at=later)
    moved, = group.delayed()
    assert moved == before._replace(due_at=later, stored_at=moved.stored_at, log_offset=moved.log_offset)

    assert sender.once("k") is None
    assert sender.reschedule(ID, delay=SOON)
    message, = group.collect(1)
    assert (message.id, message.queue, message.body_bytes, message.sent_at) == (ID, 5, b"\0", before.sent_at)
    assert group.delayed() == [] and not sender.reschedule(ID, delay=LONG)


@pytest.mark.parametrize("when", [{}, {"delay": "-1 s"}, {"deliver_at": "2000-01-01"}])
def test_rescheduling_to_no_time_or_a_past_one_delivers_at_commit(group, sender, when):
    sender.once("k", "now", delay=LONG)
    assert sender.reschedule(ID, **when)
    assert group.take() == ["now"] and group.delayed() == []


@pytest.mark.parametrize("call, sqlstate", [
    ("mq_cancel('t', NULL)", "22004"), ("mq_cancel(NULL, mq_id('k'))", "22004"),
    ("mq_cancel('none', mq_id('k'))", "42704"), ("mq_reschedule('t', NULL, '1 s')", "22004"),
    ("mq_reschedule('t', mq_id('k'), '1 s', now())", "22023"), ("mq_reschedule('t', mq_id('k'), '11 years')", "22023")])
def test_bad_arguments_change_nothing(group, sender, call, sqlstate):
    sender.once("k", delay=LONG)
    before = group.delayed()
    with raises(sqlstate):
        group.db.execute(f"SELECT {call}")
    assert group.delayed() == before


@pytest.mark.parametrize("call", ["cancel", "reschedule"])
def test_both_need_delete_and_cannot_be_prepared(group, sender, dbname, call):
    db, take_back = group.db, getattr(sender, call)
    sender.once("k", delay=LONG)
    for key in ["k", "own"]:
        db.execute("BEGIN")
        sender.once(key, delay=LONG)
        assert take_back(id_of(key))
        with raises("0A000"):
            db.execute(f"PREPARE TRANSACTION '{dbname}'")
    with raises("25006"), db.transaction():
        db.execute("SET TRANSACTION READ ONLY")
        take_back(ID)
    db.execute(f"CREATE ROLE {dbname}_app; GRANT SELECT, INSERT, UPDATE ON mq.t TO {dbname}_app; SET ROLE {dbname}_app")
    with raises("42501", "DELETE"):
        take_back(ID)
    db.execute(f"RESET ROLE; REVOKE ALL ON mq.t FROM {dbname}_app; GRANT DELETE ON mq.t TO {dbname}_app; "
               f"SET ROLE {dbname}_app")
    assert take_back(ID)


def test_an_undone_call_leaves_the_message_at_its_time(group, sender, how):
    ids = group.send("1", "2", delay=LONG)
    before = group.delayed()
    with group.undone(how):
        assert sender.cancel(ids[0]) and sender.reschedule(ids[1])
    assert group.delayed() == before and group.take() == []
    assert sender.cancel(ids[0]) and sender.cancel(ids[1])


def test_a_transaction_takes_back_its_own_sends_also_once_they_have_spilled(group, sender):
    db = group.db
    later = group.now() + 2 * LONG
    with db.transaction():
        cancelled, moved, restored = group.send("cancelled", "moved", "restored", deliver_at=later - LONG)
        group.send(*["x" * 10_000] * 400)
        assert sender.cancel(cancelled) and not sender.cancel(cancelled)
        assert sender.reschedule(moved, delay=LONG) and sender.reschedule(moved, deliver_at=later)
        with db.transaction(force_rollback=True):
            assert sender.cancel(restored)
        listed = db.rows("SELECT body, due_at FROM mq_uncommitted() WHERE due_at IS NOT NULL")
    assert listed == due_times(group) == [("restored", later - LONG), ("moved", later)]
    assert len(group.stored()) == 400


def test_one_transaction_can_move_cancel_and_replace_a_stored_message(group, sender):
    sender.once("k", "old", delay=LONG)
    with group.db.transaction():
        assert sender.reschedule(ID, delay=LONG) and sender.once("k") is None
        assert sender.cancel(ID) and not sender.cancel(ID)
        assert sender.once("k", "new") and sender.once("k") is None
    assert group.take() == ["new"] and group.delayed() == []


def test_a_send_that_is_open_or_prepared_is_not_taken_back(group, sender, rival, dbname):
    group.db.execute("BEGIN")
    sender.once("k", delay=LONG)
    assert not rival.cancel(ID)
    group.db.execute(f"PREPARE TRANSACTION '{dbname}'")
    assert not rival.cancel(ID)
    group.db.execute(f"COMMIT PREPARED '{dbname}'")
    assert rival.cancel(ID) and group.delayed() == []


@pytest.mark.parametrize("call", ["cancel", "reschedule"])
@pytest.mark.parametrize("undone", [False, True])
def test_a_message_that_falls_due_waits_for_the_transaction_that_took_it(group, peer, sender, call, undone):
    due = group.now() + 5 * SOON
    sender.once("k", "due", deliver_at=due)
    with group.db.transaction(force_rollback=undone):
        assert sender.cancel(ID) if call == "cancel" else sender.reschedule(ID, delay=LONG)
        outlast_timers(peer, due)
        assert peer.take() == []
    if undone:
        assert bodies(peer.collect(1)) == ["due"]
    outlast_timers(peer, due)
    assert peer.take() == [] and len(peer.delayed()) == (call == "reschedule" and not undone)


@pytest.mark.parametrize("point", ["fire_before", "fire_after"])
def test_a_cancel_that_comes_during_the_firing_returns_false(fault_cluster, point):
    cluster = fault_cluster
    group = Group(cluster.connect()).create()
    sender = Sender(cluster.connect())
    with cluster.paused(point):
        sender.once("k", "fired", delay=SOON)
        cluster.wait_reached(point)
        cancelled = blocked(group.db, sender, "cancel", ID) if point == "fire_before" else in_background(
            sender.cancel, ID)
    assert cancelled.result(PATIENCE) is False
    assert group.take() == ["fired"]


def test_of_messages_cancelled_as_they_fall_due_exactly_the_others_arrive(group):
    db = group.db
    db.execute("""
        CREATE TABLE outcome (key int, cancelled boolean);
        CREATE PROCEDURE race() LANGUAGE plpgsql AS $$ BEGIN
            FOR n IN 1..400 LOOP
                PERFORM mq_send_once('t', n::text, n::text, delay => '2 ms');
                COMMIT;
                PERFORM pg_sleep(random() * 0.005 * (n % 2));
                INSERT INTO outcome VALUES (n, mq_cancel('t', mq_id(n::text)));
                COMMIT;
            END LOOP;
        END $$""")
    db.execute("CALL race()")
    outlast_timers(group, group.now())
    assert db.column("SELECT key::text FROM outcome WHERE NOT cancelled ORDER BY outcome.key") == bodies(group.drain())
    assert db.value("SELECT count(DISTINCT cancelled) FROM outcome") == 2


@pytest.mark.parametrize("first, undone, second, result, left", [
    ("cancel", False, "cancel", False, 0), ("cancel", True, "cancel", True, 0),
    ("cancel", False, "reschedule", False, 0), ("reschedule", False, "cancel", True, 0),
    ("reschedule", False, "reschedule", True, 1), ("reschedule", True, "reschedule", True, 1),
    ("cancel", False, "once", ID, 1), ("cancel", True, "once", None, 1), ("reschedule", False, "once", None, 1)])
def test_a_rival_waits_and_then_acts_on_what_is_left(group, sender, rival, connect, first, undone, second, result,
                                                     left):
    arguments = {"cancel": ([ID], {}), "reschedule": ([ID], {"delay": LONG}), "once": (["k"], {"delay": LONG})}
    sender.once("k", delay=LONG)
    with group.db.transaction(force_rollback=undone):
        assert getattr(sender, first)(*arguments[first][0], **arguments[first][1])
        waiting = blocked(connect(), rival, second, *arguments[second][0], **arguments[second][1])
    assert waiting.result(PATIENCE) == result
    assert len(group.delayed()) == left


@pytest.mark.parametrize("call, argument, result", [("cancel", ID, True), ("once", "k", None)])
def test_a_message_that_is_rescheduled_during_the_search_is_found(fault_cluster, call, argument, result):
    cluster = fault_cluster
    Group(cluster.connect()).create()
    sender, rival = Sender(cluster.connect()), Sender(cluster.connect())
    sender.once("k", delay=LONG)
    with sender.db.transaction():
        assert sender.reschedule(ID, delay=2 * LONG)
        cluster.arm("search_waiting", "pause")
        waiting = in_background(getattr(rival, call), argument)
        cluster.wait_reached("search_waiting")
    cluster.disarm("search_waiting")
    assert waiting.result(PATIENCE) == result


@pytest.mark.parametrize("call", ["mq_cancel", "mq_erase"])
def test_a_message_rescheduled_since_the_snapshot_is_a_serialization_failure(group, sender, rival, call):
    sender.once("k", delay=LONG)
    rival.db.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1")
    assert sender.reschedule(ID, delay=2 * LONG)
    with raises("40001"):
        rival.db.execute(f"SELECT {call}('t', %s::uuid)", [ID])
    rival.db.execute("ROLLBACK")
    assert len(group.delayed()) == 1


def test_rivals_who_keep_moving_one_message_always_find_it(group, connect):
    def move():
        sender = Sender(connect())
        return all(sender.reschedule(ID, delay=LONG) and not sender.once("k") for _ in range(150))
    Sender(group.db).once("k", delay=LONG)
    assert all(future.result(2 * PATIENCE) for future in [in_background(move) for _ in range(4)])
    assert len(group.delayed()) == 1


@pytest.mark.parametrize("event", ["kill", "rebuild", "expiry", "backup", "failover"])
def test_what_was_committed_survives_and_the_rest_can_still_be_cancelled(make_cluster, event):
    cluster = make_cluster({"mqstore.retention": "1s" if event == "expiry" else "1h"})
    group = Group(cluster.connect()).create()
    sender = Sender(group.db)
    server = cluster.standby() if event == "failover" else cluster
    cancelled, moved, unfinished = group.send("cancelled", "moved", "unfinished", delay=LONG)
    assert sender.cancel(cancelled) and sender.reschedule(moved, delay=2 * LONG)
    expected = due_times(group)
    assert [body for body, _ in expected] == ["unfinished", "moved"]
    group.db.execute("BEGIN")
    assert sender.cancel(unfinished)
    if event in ("rebuild", "expiry"):
        group.db.execute("ROLLBACK")
    if event == "kill":
        cluster.restart("kill")
    elif event == "rebuild":
        cluster.execute("SELECT mq_rebuild()")
    elif event == "expiry":
        expire(cluster, roll(cluster))
    elif event == "backup":
        server = cluster.copy().start()
    else:
        server.wait_for_replay(cluster)
        cluster.kill()
        server.promote()

    group = group.on(server.connect())
    assert due_times(group) == expected
    assert [Sender(group.db).cancel(each) for each in (cancelled, moved, unfinished)] == [False, True, True]
    assert group.delayed() == server.rows("SELECT * FROM mq_verify()") == []


@pytest.mark.parametrize("point, is_moved", [("commit_before", False), ("commit_after", True)])
def test_a_crash_in_the_commit_leaves_the_message_at_one_of_its_times(fault_cluster, point, is_moved):
    cluster = fault_cluster
    group = Group(cluster.connect()).create()
    old = group.now() + LONG
    Sender(group.db).once("k", "moving", deliver_at=old)
    with cluster.paused(point):
        in_background(Sender(group.db).reschedule, ID, deliver_at=old + LONG)
        cluster.wait_reached(point)
        cluster.execute("SELECT mq_flush()")
        cluster.kill()
    assert due_times(group.on(cluster.start().connect())) == [("moving", old + is_moved * LONG)]
