"""Messages come of age while a seek, or a new group, has yet to commit."""

import contextlib

import pytest
from consuming import PATIENCE, Group, in_background
from harness import raises, wait_until

MISSED = "SELECT expired_unread FROM mq_groups WHERE consumer_group = 'g'"
WAITING = "SELECT FROM pg_stat_activity WHERE wait_event = 'MqstoreGroup'"
STARTS = pytest.mark.parametrize("read_before", [None, 1, 6], ids=["new", "behind", "at the end"])
DELETIONS = pytest.mark.parametrize("deleted", ["", "235"], ids=["whole", "with deletions"])


def fill(cluster, deleted=""):
    """Returns a group that has read all of six messages."""
    other = Group(cluster.connect(), "other").create()
    other.send(*"123456")
    other.pull(6)
    other.db.execute("DELETE FROM mq.t WHERE body = ANY (%s)", [list(deleted)])
    other.db.execute("SELECT mq_expire()")
    return other


def begin_at_the_start(cluster, read_before, keep_unread=False):
    group = Group(cluster.connect())
    if read_before:
        group.create(keep_unread=keep_unread).pull(read_before)
    group.db.execute("BEGIN")
    group.seek(start="earliest") if read_before else group.subscribe(keep_unread=keep_unread)
    return group


def expire(other):
    """Returns how many messages stay."""
    other.db.execute("SELECT mq_alter_topic('t', 'retention', '1 ms')")
    other.db.execute("SELECT mq_expire()")
    return len(other.stored())


def assert_missed(group, count):
    assert (group.take(), group.summary().expired_unread) == ([], count)
    assert [notice.split()[1] for notice in group.db.notices if "expired" in notice] == [str(count)] * (count > 0)


@pytest.mark.parametrize("read_before", [None, 6], ids=["new", "at the end"])
@pytest.mark.parametrize("ending, stay", [("COMMIT", 6), ("ROLLBACK", 0)])
def test_by_default_an_open_seek_keeps_what_it_has_yet_to_read(cluster, read_before, ending, stay):
    other = fill(cluster)
    group = begin_at_the_start(cluster, read_before, keep_unread=None)
    assert expire(other) == 6
    assert other.db.value("SELECT held_by_group FROM mq_status") == "g"
    group.db.execute(ending)
    assert expire(other) == stay
    if ending == "COMMIT":
        assert (group.take(), group.summary().expired_unread) == (list("123456"), 0)


def test_a_consumers_first_pull_keeps_what_it_has_yet_to_read(cluster):
    other = fill(cluster)
    group = Group(cluster.connect()).create(broadcast=True)
    with group.db.transaction():
        assert group.take(1, consumer="c") == ["1"]
        assert expire(other) == 6
    assert (expire(other), group.take(consumer="c")) == (5, list("23456"))


def test_a_seek_that_a_savepoint_can_bring_back_keeps_its_messages(cluster):
    other = fill(cluster)
    group = begin_at_the_start(cluster, 6, keep_unread=True)
    group.seek(queue=0, to_offset=2)
    with group.db.transaction(force_rollback=True):
        group.seek(start="latest")
        assert expire(other) == 4
    group.db.execute("COMMIT")
    assert group.take() == list("3456")


def test_a_send_that_an_open_seek_leaves_no_room_for_names_the_group(cluster):
    other = Group(cluster.connect(), "other").create(keep_unread=False)
    other.db.execute("SELECT mq_alter_topic('t', 'max_bytes', '1MB')")
    group = begin_at_the_start(cluster, None, keep_unread=True)
    with raises("53100", f'group "{group.name}" has yet to read'):
        for _ in range(30):
            other.send("x" * 100_000)


@STARTS
@DELETIONS
def test_what_expires_ahead_of_an_open_seek_is_counted_once(cluster, read_before, deleted):
    other = fill(cluster, deleted)
    group = begin_at_the_start(cluster, read_before)
    assert group.take(1) == ["1"]
    assert expire(other) == 0
    assert group.summary().expired_unread == 5 - len(deleted)
    group.db.execute("COMMIT")
    assert_missed(group, 5 - len(deleted))
    cluster.restart("kill")
    assert Group(cluster.connect()).summary().expired_unread == 5 - len(deleted)


@DELETIONS
def test_savepoints_undo_pulls_and_seeks_of_what_has_expired(cluster, deleted):
    other = fill(cluster, deleted)
    group = begin_at_the_start(cluster, 6)
    assert group.take(1) == ["1"]
    with group.db.transaction(force_rollback=True):
        assert len(group.take(2)) == 2
        group.seek(start="latest")
        assert (expire(other), group.summary().expired_unread) == (0, 0)
    group.db.execute("COMMIT")
    assert_missed(group, 5 - len(deleted))


def test_a_seek_that_is_rolled_back_has_missed_nothing_and_leaves_no_memory(cluster):
    other = fill(cluster)
    group = Group(cluster.connect()).create(keep_unread=False)
    group.pull(6)
    before = cluster.rows("SELECT bytes FROM mq_memory")
    with group.undone():
        for _ in range(3):
            with group.db.transaction():
                group.seek(start="earliest")
        assert expire(other) == 0
    assert_missed(group, 0)
    assert cluster.rows("SELECT bytes FROM mq_memory") == before


@STARTS
@DELETIONS
@pytest.mark.parametrize("point", ["commit_before", "commit_after"])
def test_what_expires_while_a_seek_commits_is_counted_once(make_cluster, read_before, deleted, point):
    cluster = make_cluster(faults=True)
    other = fill(cluster, deleted)
    missed = 5 - len(deleted)
    standby = cluster.standby()
    group = begin_at_the_start(cluster, read_before)
    assert group.take(1) == ["1"]
    with other.undone(), cluster.paused(point):
        commit = in_background(group.db.execute, "COMMIT")
        cluster.wait_reached(point)
        cluster.configure({"mqstore.retention": "1s"})
        wait_until(lambda: not other.stored(), "all to expire")
    commit.result(PATIENCE)
    assert_missed(group, missed)
    cluster.wait_for_log(f'{missed} messages of topic "t" .* expired before group "g" read them')
    cluster.execute("SELECT mq_flush()")
    standby.wait_for_replay(cluster)
    wait_until(lambda: standby.value(MISSED) == missed, "the standby's count")


@pytest.mark.parametrize("commits_at_once", [False, True])
def test_a_seek_saves_messages_that_expiry_has_chosen_but_not_taken(make_cluster, commits_at_once):
    cluster = make_cluster(faults=True)
    other = fill(cluster)
    group = Group(cluster.connect()).create()
    group.pull(6)
    with cluster.paused("expire_measured"):
        cluster.configure({"mqstore.retention": "1s"})
        cluster.wait_reached("expire_measured")
        group.db.execute("BEGIN")
        group.seek(start="earliest")
        if commits_at_once:
            group.db.execute("COMMIT")
    assert expire(other) == 6
    assert (group.take(), group.summary().expired_unread) == (list("123456"), 0)


def overtake(cluster, group, statement):
    """Runs it when expiry has counted what the groups miss, and has yet to hide the messages."""
    with cluster.paused("expire_counted"):
        cluster.configure({"mqstore.retention": "1s"})
        cluster.wait_reached("expire_counted")
        done = in_background(group.db.execute, statement)
        wait_until(lambda: cluster.rows(WAITING), "its wait")
    done.result(PATIENCE)


def test_a_seek_that_commits_in_the_middle_of_an_expiry_has_missed_it_all(make_cluster):
    cluster = make_cluster(faults=True)
    fill(cluster)
    group = begin_at_the_start(cluster, 6)
    overtake(cluster, group, "COMMIT")
    assert_missed(group, 6)


@pytest.mark.parametrize("target, error, warnings", [("start => 'earliest'", None, 0),
                                                     ("since => '2000-01-01'", None, 1),
                                                     ("queue => 0, to_offset => 0", "22023", 0)])
def test_a_seek_in_the_middle_of_an_expiry_comes_after_it(make_cluster, target, error, warnings):
    cluster = make_cluster(faults=True)
    fill(cluster)
    group = Group(cluster.connect()).create()
    group.pull(6)
    with raises(error, "out of range") if error else contextlib.nullcontext():
        overtake(cluster, group, f"SELECT mq_seek('t', 'g', {target})")
    assert (group.take(), group.summary().expired_unread, len(group.db.notices)) == ([], 0, warnings)


def test_groups_that_start_at_the_end_miss_nothing_of_an_expiry_that_their_commits_meet(make_cluster):
    cluster = make_cluster(faults=True)
    other = Group(cluster.connect(), "other").create(64)
    other.send(*"m" * 640)
    other.drain()
    groups = [Group(cluster.connect(), f"g{number}") for number in range(6)]
    for group in groups:
        group.db.execute("BEGIN")
        group.subscribe(start="latest", keep_unread=False)
    with cluster.paused("expire_counted"):
        cluster.configure({"mqstore.retention": "1s"})
        cluster.wait_reached("expire_counted")
        commits = [in_background(group.db.execute, "COMMIT") for group in groups]
        wait_until(lambda: len(cluster.rows(WAITING)) == len(groups), "their waits")
    for commit in commits:
        commit.result(PATIENCE)
    wait_until(lambda: not other.stored(), "all to expire")
    for group in groups:
        assert_missed(group, 0)


def test_a_pull_after_an_open_seek_leaves_what_has_been_counted_as_missed(make_cluster):
    cluster = make_cluster(faults=True)
    fill(cluster)
    group = begin_at_the_start(cluster, 6)
    with cluster.paused("expire_counted"):
        cluster.configure({"mqstore.retention": "1s"})
        cluster.wait_reached("expire_counted")
        with group.db.transaction(force_rollback=True):
            assert group.take() == []
    group.db.execute("COMMIT")
    assert_missed(group, 6)


def test_seeks_in_released_savepoints_do_not_pile_up(cluster):
    other = fill(cluster)
    group = begin_at_the_start(cluster, 6, keep_unread=True)
    before = cluster.rows("SELECT bytes FROM mq_memory")
    for offset in range(1, 5):
        with group.db.transaction(), group.db.transaction():
            group.seek(queue=0, to_offset=offset)
    assert (cluster.rows("SELECT bytes FROM mq_memory"), expire(other)) == (before, 2)
    with group.db.transaction(force_rollback=True), group.db.transaction():
        group.seek(start="latest")
    group.db.execute("COMMIT")
    assert group.take() == ["5", "6"]


@pytest.mark.parametrize("stops_at_once", [False, True])
def test_a_standby_learns_what_a_pull_missed_by_rolling_back(make_cluster, stops_at_once):
    cluster = make_cluster()
    other = fill(cluster)
    group = Group(cluster.connect()).create(keep_unread=False)
    standby = cluster.standby()
    standby.wait_for_replay(cluster)
    with group.undone():
        assert (group.take(2), expire(other), other.db.value(MISSED)) == (["1", "2"], 0, 4)
    if stops_at_once:
        cluster.stop()
    wait_until(lambda: standby.value(MISSED) == 6, "the standby's count")
    cluster.restart("kill")
    assert cluster.value(MISSED) == 6


def test_what_expires_between_a_seek_and_its_verdict_is_counted_once(make_cluster):
    cluster = make_cluster(faults=True)
    group = Group(cluster.connect()).create(keep_unread=False)
    group.send("1", "2", "3", "4")
    group.pull(4)
    group.db.execute("SELECT mq_alter_topic('t', 'retention', '1 s')")
    group.db.execute("SELECT mq_expire()")
    cluster.arm("decide", "skip")
    group.seek(start="earliest")
    wait_until(lambda: group.summary().expired_unread == 4, "all to expire")
    group.db.execute("CREATE TABLE flushes_the_wal ()")
    cluster.kill()
    cluster.disarm("decide")
    assert Group(cluster.start().connect()).summary().expired_unread == 4
