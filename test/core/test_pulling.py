"""A group gets every committed message once, whatever order the commits take."""

from core_helpers import bodies, create_topic, in_background, lag, numbers, pull, send_numbers
from harness import raises


def test_a_stalled_commit_is_not_skipped_and_holds_up_only_its_queue(fault_cluster):
    stalled, db = fault_cluster.connect(), fault_cluster.connect()
    create_topic(db, queues=2)
    db.execute("SELECT mq_send('t', 'before', queue => 0)")
    with fault_cluster.paused("commit_before"):
        commit = in_background(stalled.execute, "SELECT mq_send('t', 'A', queue => 0)")
        fault_cluster.wait_reached("commit_before")
        with fault_cluster.frozen(stalled.info.backend_pid):
            fault_cluster.disarm("commit_before")
            db.execute("SELECT mq_send('t', 'B', queue => 0), mq_send('t', 'elsewhere', queue => 1)")
            assert sorted(pull(db)) == ["before", "elsewhere"]
            assert pull(db) == []
            assert db.column("SELECT body FROM mq_messages('t', queue => 0)") == ["before"]
    commit.result(60)
    assert pull(db) == ["A", "B"]
    assert pull(db) == []


def test_a_commit_that_fails_after_its_append_leaves_a_tombstone(fault_cluster):
    db = fault_cluster.connect()
    create_topic(db)
    send_numbers(db, 1, 1)
    fault_cluster.arm("commit_before", "error")
    with raises("XX000"):
        db.execute("SELECT mq_send('t', 'lost', key => 'k')")
    send_numbers(db, 2, 2)
    for _ in range(2):
        assert fault_cluster.rows("SELECT queue_offset, body FROM mq.t") == [(0, "1"), (2, "2")]
        assert fault_cluster.rows("SELECT body FROM mq_find_key('t', 'k')") == []
        fault_cluster.restart("kill")
    assert pull(fault_cluster) == ["1", "2"]


def test_one_pull_gets_past_100000_messages_with_another_tag(db):
    db.execute("SELECT mq_create_topic('t', 1), mq_subscribe('t', 'g', tags => '{wanted}')")
    send_numbers(db, 1, 100_000, ", tag => 'other'")
    db.execute("SELECT mq_send('t', 'match', tag => 'wanted')")
    assert lag(db) == 100_001
    assert pull(db, 32) == ["match"]
    assert lag(db) == 0


def test_one_pull_gets_past_100000_aborted_messages(db, connect):
    create_topic(db)
    db.execute("CREATE TABLE skew (n int)")
    skew = "BEGIN ISOLATION LEVEL SERIALIZABLE; INSERT INTO skew SELECT count(*) FROM skew"
    db.execute(skew)
    send_numbers(db, 1, 100_000)
    connect().execute(f"{skew}; COMMIT")
    with raises("40001"):
        db.execute("COMMIT")
    db.execute("SELECT mq_send('t', 'match')")
    assert db.rows("SELECT queue_offset, body FROM mq_pull('t', 'g')") == [(100_000, "match")]
    assert lag(db) == 0


def test_a_pull_that_moves_nothing_takes_no_transaction_id(db):
    create_topic(db, queues=4)
    send_numbers(db, 1, 10)
    assert len(pull(db)) == 10
    with db.transaction():
        assert pull(db) == []
        assert db.value("SELECT pg_current_xact_id_if_assigned()") is None


def test_max_pull_bytes_bounds_a_pull_but_lets_one_message_through(make_cluster):
    db = make_cluster({"mqstore.max_pull_bytes": "1MB"}, tiny=False).connect()
    create_topic(db)
    sizes = [400_000] * 3 + [2_000_000, 10]
    db.execute("SELECT mq_send('t', repeat('x', size)) FROM unnest(%s::int[]) size", [sizes])
    assert [[len(body) for body in pull(db)] for _ in range(4)] == [[400_000] * 2, [400_000], [2_000_000], [10]]


def test_no_queue_starves_though_every_pull_is_on_a_new_connection(db, connect):
    create_topic(db, queues=4)
    send_numbers(db, 0, 399, ", queue => n % 4")
    served = set()
    for _ in range(12):
        with connect() as member:
            served.update(member.column("SELECT queue FROM mq_pull('t', 'g', 5)"))
    assert served == {0, 1, 2, 3}


def test_concurrent_members_get_each_message_once(db, connect):
    def drain(member):
        got = []
        while batch := pull(member, 7):
            got += batch
        return got

    create_topic(db, queues=8)
    send_numbers(db, 1, 5000, ", key => n")
    members = [in_background(drain, connect()) for _ in range(4)]
    assert sorted((body for member in members for body in member.result(60)), key=int) == numbers(1, 5000)
    assert bodies(db) == numbers(1, 5000)
