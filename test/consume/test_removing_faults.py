"""Removals before their verdict, through crashes, on a standby, and against the worker's moves."""

import pytest
from consuming import BRIEF, LONG, PATIENCE, blocked, bodies, in_background
from harness import raises, wait_until
from removing import WAYS, Topic, stalled_commit, without_verdicts


@pytest.fixture
def t(fault_cluster):
    return Topic(fault_cluster.connect()).create()


def fill(t, way):
    t.bury("dead", key="k")
    t.lease("leased", key="k")
    t.send(*["unread"] * 200, key="k")
    if way != "delete":
        t.send("delayed", key="k", delay=LONG)


def assert_empty(server):
    t = Topic(server.connect())
    assert t.everything_shown() == set()
    assert t.counts() == (0, 0, 0)
    summary = t.summary()
    assert (summary.lag, summary.leased, summary.dead, summary.expired_unread) == (0, 0, 0, 0)


def fill_files(db):
    db.execute("SELECT mq_create_topic('filler', 1)")
    db.execute("SELECT mq_send('filler', repeat('x', 100000)) FROM generate_series(1, 25)")
    db.execute("SELECT mq_drop_topic('filler')")


@pytest.mark.parametrize("way", WAYS)
def test_a_removal_holds_everywhere_before_its_verdict(fault_cluster, t, way):
    fill(t, way)
    standby = fault_cluster.standby()
    with without_verdicts(fault_cluster):
        t.remove(way)
        assert t.pull() == []
        fault_cluster.execute("CHECKPOINT")
        standby.wait_for_replay(fault_cluster)
        assert_empty(fault_cluster)
        assert_empty(standby)
        standby.execute("CHECKPOINT")
        standby.restart("kill")
        assert_empty(standby)
        fault_cluster.kill()
    standby.promote()
    for server in (fault_cluster.start(), standby):
        server.execute("SELECT mq_rebuild()")
        assert_empty(server)
        assert server.rows("SELECT * FROM mq_verify()") == []


@pytest.mark.parametrize("way", WAYS)
def test_a_removal_that_is_logged_but_does_not_commit_hides_nothing(fault_cluster, t, way):
    fill(t, way)
    standby = fault_cluster.standby()
    before = t.everything_shown(), t.counts()
    statement = {"delete": "DELETE FROM mq.t", "erase": "SELECT mq_erase('t', 'k')", "truncate": "TRUNCATE mq.t"}[way]
    with stalled_commit(fault_cluster, statement):
        fault_cluster.execute("CHECKPOINT")
        standby.wait_for_replay(fault_cluster)
        assert Topic(standby.connect()).counts() == before[1]
        fault_cluster.kill()
    fault_cluster.start().execute("SELECT mq_expire()")
    standby.wait_for_replay(fault_cluster)
    for server in (fault_cluster, standby):
        t = Topic(server.connect())
        assert (t.everything_shown(), t.counts()) == before


def test_delete_reaches_behind_a_commit_in_progress_and_a_backward_page_does_not(fault_cluster, t):
    t.send("before")
    with stalled_commit(fault_cluster, "SELECT mq_send('t', 'stalled')"):
        t.send("behind")
        assert t.db.column("SELECT body FROM mq.t WHERE log_offset > 0 ORDER BY log_offset DESC LIMIT 5") == ["before"]
        assert t.delete() == 2
    assert t.table() == ["stalled"]


@pytest.mark.parametrize("way", ["erase", "truncate"])
@pytest.mark.parametrize("waits_as", ["delayed", "prepared"])
def test_a_message_that_the_worker_has_chosen_to_release_is_removed_where_it_lands(fault_cluster, t, way, waits_as):
    with fault_cluster.paused("fire_before"):
        if waits_as == "delayed":
            t.send("a", key="k", delay=50 * BRIEF)
        else:
            t.db.execute("BEGIN; SELECT mq_send('t', 'a', key => 'k'); PREPARE TRANSACTION 'p'")
            t.db.execute("COMMIT PREPARED 'p'")
        fault_cluster.wait_reached("fire_before")
        removing = blocked(fault_cluster.connect(), t, "remove", way)
    assert removing.result(PATIENCE) in (1, None)
    t.db.execute("SELECT mq_expire()")
    assert_empty(fault_cluster)


def test_a_delayed_message_that_falls_due_as_it_is_taken_stays_where_it_is(fault_cluster, t):
    clock = Topic(fault_cluster.connect(), topic="clock").create()
    with fault_cluster.paused("remove_after_take"):
        t.send("a", key="k", delay=1000 * BRIEF)
        clock.send("tick", delay=1000 * BRIEF)
        erasing = in_background(t.erase, "k")
        fault_cluster.wait_reached("remove_after_take")
        wait_until(clock.table)
    assert erasing.result(PATIENCE) == 1
    assert_empty(fault_cluster)


@pytest.mark.parametrize("state", ["delayed", "dead"])
def test_a_message_that_the_worker_is_carrying_is_erased_where_it_lands(fault_cluster, t, state):
    if state == "delayed":
        t.send("a", key="k", delay=LONG)
    else:
        t.bury("a", key="k")
        t.db.execute("SELECT mq_alter_topic('t', 'retention', '1 ms')")
        wait_until(lambda: not t.table())
    with fault_cluster.paused("relocate_before"):
        fill_files(t.db)
        expiring = in_background(fault_cluster.execute, "SELECT mq_expire()")
        fault_cluster.wait_reached("relocate_before")
        if state == "delayed":
            erasing = blocked(fault_cluster.connect(), t, "erase", "k")
        else:
            erasing = in_background(t.erase, "k")
            erasing.result(PATIENCE)
    assert erasing.result(PATIENCE) == 1
    expiring.result(PATIENCE)
    fault_cluster.restart("kill")
    assert_empty(fault_cluster)


@pytest.mark.parametrize("way", ["erase", "truncate"])
@pytest.mark.parametrize("commits", [True, False])
def test_files_wait_for_an_open_removal_of_what_must_be_carried(fault_cluster, t, way, commits):
    t.bury("dead", key="k")
    t.send("delayed", key="k", delay=LONG)
    with t.db.transaction(force_rollback=not commits):
        t.remove(way)
        fill_files(fault_cluster.connect())
        fault_cluster.execute("SELECT mq_expire()")
        assert fault_cluster.value("SELECT log_start FROM mq_status") == 0
    t.db.execute("SELECT mq_expire()")
    assert t.db.value("SELECT log_start FROM mq_status") > 0
    fault_cluster.restart("kill")
    assert Topic(fault_cluster.connect()).everything_shown() == (set() if commits else {"dead", "delayed"})


def test_a_removal_past_the_budget_is_refused_and_gives_its_memory_back(make_cluster):
    t = Topic(make_cluster({"mqstore.shared_memory": "1MB"}, tiny=False).connect()).create()
    t.db.execute("SELECT count(mq_send('t', '')) FROM generate_series(1, 6000)")
    one_by_one = "DO $$ BEGIN FOR n IN 0..{} LOOP DELETE FROM mq.t WHERE queue_offset = n; END LOOP; END $$"
    with raises("54000", "shared_memory"):
        t.db.execute(one_by_one.format(5999))
    assert t.db.value("SELECT memory_removals FROM mq_status") == 0
    with t.db.transaction():
        t.db.execute(one_by_one.format(2999))
        assert t.db.value("SELECT memory_removals FROM mq_status") == 3000 * 112
    assert t.delete() == 3000
    wait_until(lambda: t.db.value("SELECT memory_removals FROM mq_status") == 0)


def test_a_large_scattered_delete_fits_the_smallest_files(cluster):
    t = Topic(cluster.connect()).create(queues=2)
    t.db.execute("SELECT count(mq_send('t', n::text)) FROM generate_series(1, 60000) n")
    assert t.delete("queue_offset % 2 = 0") == 30000
    t.db.execute("SELECT mq_expire()")
    assert t.counts().messages == t.summary().lag == len(bodies(t.drain())) == 30000
    assert t.db.rows("SELECT * FROM mq_verify()") == []
