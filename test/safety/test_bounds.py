"""Whatever a caller can grow is refused at a stated limit, and what was accepted fits after every restart."""

import pytest

from harness import raises, wait_until

SMALL = {"mqstore.shared_memory": "2MB"}
LIMIT = r"mqstore.shared_memory \(2 MB\)"
MEMORY = "SELECT memory_topics, memory_consumers, memory_pending FROM mq_status"


def until_refused(db, statement, what):
    """Runs a statement for $1 = 0, 1, … and returns how often it worked."""
    with raises("54000", f"{LIMIT} has no room for another {what}"):
        for count in range(10_000):
            db.execute(statement, [count])
    return count


def fill_with_dead_letters(db):
    db.execute("SELECT mq_create_topic('jobs', 1), mq_subscribe('jobs', 'g');"
               "SELECT mq_send('jobs', 'x') FROM generate_series(1, 20000)")
    for batch in (1000, 1):
        until_refused(db, f"SELECT %s, mq_nack('jobs', 'g', id, dead => true) FROM mq_pull('jobs', 'g', {batch})",
                      "pending message")
    return db.value("SELECT dead FROM mq_groups WHERE topic = 'jobs'")


@pytest.fixture
def small(make_cluster):
    return make_cluster(SMALL, tiny=False)


def test_a_role_that_may_only_pull_is_refused_and_harms_nobody(small):
    small.execute("SELECT mq_create_topic('t', 1024), mq_subscribe('t', 'b', broadcast => true);"
                  "CREATE ROLE puller LOGIN; GRANT SELECT, UPDATE ON mq.t TO puller")
    puller = small.connect(user="puller")
    count = until_refused(puller, "SELECT mq_pull('t', 'b', consumer => 'c' || %s)", "broadcast consumer")
    assert count > 0 and small.value("SELECT memory_consumers <= memory_limit / 4 FROM mq_status")
    small.execute("CHECKPOINT; SELECT mq_create_topic('u'), mq_subscribe('u', 'g'), mq_send('t', 'x')")
    for mode in ("fast", "kill"):
        small.restart(mode)
        assert small.value("SELECT count(DISTINCT consumer) FROM mq_offsets") == count
    assert small.column("SELECT body FROM mq_pull('t', 'b', consumer => 'c0')") == ["x"]

    full = small.value("SELECT memory_consumers FROM mq_status")
    small.execute("SELECT mq_drop_consumer('t', 'b', 'c0')")
    wait_until(lambda: small.value("SELECT memory_consumers FROM mq_status") < full, "the memory to come back")
    assert small.column("SELECT body FROM mq_pull('t', 'b', consumer => 'new')") == ["x"]


@pytest.mark.parametrize("statement", ["SELECT mq_wait('t', 'b', '0', 'c' || %s)",
                                       "SELECT mq_pull('t', 'b', consumer => 'c' || %s)"])
def test_a_consumer_that_never_commits_leaves_nothing_behind(small, statement):
    db = small.connect()
    db.execute("SELECT mq_create_topic('t', 1024), mq_subscribe('t', 'b', broadcast => true)")
    before = db.row(MEMORY)
    for number in range(50):
        with db.transaction(force_rollback=True):
            db.execute(statement, [number])
    assert db.row(MEMORY) == before


def test_topics_and_groups_are_refused_before_they_are_logged(small):
    db = small.connect()
    count = until_refused(db, "SELECT mq_create_topic('t' || %s, 1024)", "topic or group")
    until_refused(db, "SELECT mq_subscribe('t0', 'g' || %s)", "topic or group")
    used = db.row(MEMORY)
    small.restart("kill")
    assert (small.value("SELECT count(*) FROM mq_topics"), small.rows(MEMORY)) == (count, [used])
    small.execute("SELECT mq_drop_topic(topic) FROM mq_topics")
    wait_until(lambda: small.rows(MEMORY) == [(0, 0, 0)], "the memory to come back")


def test_dead_letters_that_fitted_fit_again_and_leave_room_for_the_owner(small):
    dead = fill_with_dead_letters(small.connect())
    assert dead > 5000
    for mode in ("fast", "kill"):
        small.restart(mode)
        assert small.value("SELECT dead FROM mq_groups") == dead
    small.execute("SELECT mq_create_topic('u'), mq_subscribe('u', 'g')")
    small.execute("SELECT mq_discard('jobs', 'g', id) FROM mq_dead_letters('jobs', 'g')")
    assert small.value("SELECT memory_pending FROM mq_status") == 0


def test_retries_go_on_when_memory_is_full(small):
    db = small.connect()
    fill_with_dead_letters(db)
    # The last nack was refused while its pull had a range, whose bytes may just make room for a lease.
    until_refused(db, "SELECT %s, mq_pull('jobs', 'g', 1, '1 h')", "pending message")
    db.execute("SELECT mq_redrive('jobs', 'g', id) FROM (SELECT id FROM mq_dead_letters('jobs', 'g') LIMIT 3) d")
    for batch in (1, 1, 10):
        assert db.value("SELECT count(*) FROM mq_pull('jobs', 'g', %s, '1 h')", [batch]) == 1


def make_large_backlog(make_cluster, **options):
    cluster = make_cluster({"mqstore.shared_memory": "64MB"}, tiny=False, **options)
    cluster.execute("SELECT mq_create_topic('t', 1), mq_subscribe('t', 'g'), mq_subscribe('t', 'other');"
                    "SELECT mq_send('t', 'x') FROM generate_series(1, 60000)")
    cluster.execute("SELECT count(mq_nack('t', 'g', id, dead => true)) FROM mq_pull('t', 'g', 60000)")
    cluster.stop()
    cluster.configure(SMALL)
    return cluster


def test_a_store_that_is_past_the_limit_opens_whole(make_cluster):
    cluster = make_large_backlog(make_cluster).start()
    assert cluster.value("SELECT count(*) FROM mq_dead_letters('t', 'g')") == 60000
    assert cluster.value("SELECT memory_pending > memory_limit FROM mq_status")
    with raises("54000", LIMIT):
        cluster.execute("SELECT mq_pull('t', 'other', 1, '1 h')")
    assert cluster.value("SELECT count(*) FROM mq_pull('t', 'other', 5)") == 5


def assert_starts_within_the_area(cluster):
    """Beyond it lies /dev/shm, which may have no room."""
    cluster.arm("area_overflow", "error")
    cluster.start()
    assert cluster.value("SELECT mq_send('t0', 'x')") and cluster.is_armed("area_overflow")


@pytest.mark.parametrize("topics, queues", [(150, 1024), (1000, 40)])
def test_topics_past_the_limit_fit_in_the_area(make_cluster, topics, queues):
    cluster = make_cluster(faults=True)
    cluster.execute("SELECT mq_create_topic('t' || n, %s) FROM generate_series(0, %s) n", [queues, topics])
    cluster.stop()
    cluster.configure({"mqstore.shared_memory": "1MB"})
    assert_starts_within_the_area(cluster)


def test_recovery_does_not_keep_the_consumers_that_came_and_went(make_cluster):
    cluster = make_cluster({"mqstore.shared_memory": "12MB"}, tiny=False, faults=True)
    db = cluster.connect()
    db.execute("SELECT mq_create_topic('t0', 1024), mq_subscribe('t0', 'b', broadcast => true); CHECKPOINT")
    for _ in range(10):
        db.execute("SELECT mq_pull('t0', 'b', consumer => 'c' || random()) FROM generate_series(1, 30)")
        db.execute("SELECT mq_drop_consumer('t0', 'b', consumer) FROM mq_offsets WHERE queue = 0")
        wait_until(lambda: db.value("SELECT memory_consumers = 0 FROM mq_status"), "their memory")
    cluster.kill()
    assert_starts_within_the_area(cluster)


def test_recovery_does_not_keep_the_topics_of_two_marks_at_once(make_cluster):
    cluster = make_cluster({"mqstore.shared_memory": "16MB"}, tiny=False, faults=True)
    cluster.execute("SELECT mq_create_topic('old' || n, 1024) FROM generate_series(0, 79) n")
    cluster.execute("CHECKPOINT")
    cluster.execute("SELECT mq_drop_topic(topic) FROM mq_topics")
    wait_until(lambda: cluster.value("SELECT memory_topics = 0 FROM mq_status"), "their memory")
    cluster.execute("SELECT mq_create_topic('t' || n, 1024) FROM generate_series(0, 79) n")
    cluster.execute("SELECT mq_flush()")
    cluster.kill()
    assert_starts_within_the_area(cluster)


def test_a_store_that_fits_nowhere_opens_far_enough_to_drop_a_group(make_cluster):
    cluster = make_large_backlog(make_cluster, faults=True)
    cluster.arm("area_overflow", "error")
    db = cluster.start().connect()
    with raises("54000", 'group "g" do not fit in mqstore.shared_memory'):
        db.execute("SELECT mq_pull('t', 'g')")
    assert db.value("SELECT dead FROM mq_groups WHERE consumer_group = 'g'") == 60000
    assert db.value("SELECT count(*) FROM mq_pull('t', 'other', 5, '1 h')") == 5
    assert db.value("SELECT mq_unsubscribe('t', 'g')")
    cluster.restart()
    assert cluster.rows("SELECT consumer_group, leased FROM mq_groups") == [("other", 5)]


def test_one_old_dead_letter_does_not_keep_the_tombstones_of_all_later_acks(make_cluster):
    primary = make_cluster({"mqstore.consumequeue_file_entries": 1000, "mqstore.commitlog_file_size": "64MB",
                            "mqstore.index_entries": 100_000})
    db = primary.connect()
    db.execute("SELECT mq_create_topic('t', 1), mq_subscribe('t', 'g');"
               "SELECT mq_send('t', n::text) FROM generate_series(0, 20000) n")
    standby = primary.standby()
    db.execute("SELECT mq_nack('t', 'g', id, reason => 'why', dead => true) FROM mq_pull('t', 'g', 1)")
    db.execute("SELECT count(*) FROM mq_pull('t', 'g', 20000, '1 h')")
    db.execute("SELECT mq_ack('t', 'g', id) FROM mq_pending('t', 'g') WHERE state = 'leased'")

    def files(cluster):
        db.execute("SELECT mq_expire()")
        return cluster.value("SELECT count(*) FROM mq_files WHERE path LIKE '%/pend/%'")
    wait_until(lambda: files(primary) <= 2 and files(standby) <= 2, "the pending queue to shrink")
    primary.restart("kill")
    for cluster in (primary, standby):
        assert cluster.rows("SELECT body, reason FROM mq_dead_letters('t', 'g')") == [("0", "why")]


def workers_own_bytes(cluster):
    since = cluster.log_position()
    cluster.execute("SELECT pg_log_backend_memory_contexts(worker_pid) FROM mq_status")
    return int(cluster.wait_for_log(r"TopMemoryContext: (\d+) total", since)[1])


@pytest.mark.parametrize("take_away", [
    "SELECT mq_cancel('t', id) FROM sent",
    "SELECT mq_erase('t', 'k')",
    "TRUNCATE mq.t",
    "SELECT mq_drop_topic('t')",
], ids=["cancel", "erase", "truncate", "drop"])
def test_delayed_messages_that_have_gone_take_none_of_the_workers_memory(make_cluster, take_away):
    cluster = make_cluster(tiny=False)
    cluster.execute("SELECT mq_create_topic('t'), mq_send('t', 'first', delay => '1 year');"
                    "SELECT mq_create_topic('other'), mq_send('other', 'stays', delay => '1 year')")
    before = workers_own_bytes(cluster)
    cluster.execute("CREATE TABLE sent AS SELECT mq_send('t', 'x', key => 'k', delay => '1 year') AS id"
                    " FROM generate_series(1, 20000)")
    wait_until(lambda: workers_own_bytes(cluster) > before + 500_000, "the timers")
    cluster.execute(take_away)
    wait_until(lambda: workers_own_bytes(cluster) < before + 200_000, "the timers to go")


def test_timers_that_stay_among_many_that_go_still_fire(make_cluster):
    cluster = make_cluster(tiny=False)
    cluster.execute("SELECT mq_create_topic('t', 1);"
                    "CREATE TABLE sent AS SELECT n, mq_send('t', n::text, delay => '3 s') AS id"
                    " FROM generate_series(1, 5000) n")
    cancelled = cluster.column("SELECT n FROM sent WHERE CASE WHEN mod(n, 7) > 0 THEN mq_cancel('t', id) END")
    expected = sorted(set(range(1, 5001)) - set(cancelled))
    wait_until(lambda: cluster.column("SELECT body::int FROM mq.t") == expected, "the rest to fire")
