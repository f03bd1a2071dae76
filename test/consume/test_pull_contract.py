"""mq_pull without leases: claims, transactions, snapshots and limits."""

import collections

from consuming import PATIENCE, bodies, in_background
from harness import raises


def numbers(count):
    return [str(number) for number in range(count)]


def test_a_pull_returns_32_in_order_and_the_next_goes_on(group):
    group.send(*numbers(40))
    first = group.pull()
    assert [(m.body, m.queue_offset, m.attempt, m.topic) for m in first] == [(str(n), n, 1, "t") for n in range(32)]
    assert (group.summary().lag, group.take(), group.take(), group.summary().lag) == (8, numbers(40)[32:], [], 0)


def test_undone_pull_is_no_attempt(group, peer, how):
    group.send("1", "2")
    with group.undone(how):
        assert (group.take(1), group.take(1), group.take(1)) == (["1"], ["2"], [])
    assert [(message.body, message.attempt) for message in peer.pull()] == [("1", 1), ("2", 1)]


def test_savepoint_puts_back_only_its_own_pulls(group, peer):
    group.send(*numbers(5))
    with group.db.transaction():
        assert group.take(1) == ["0"]
        with group.db.transaction():
            assert group.take(1) == ["1"]
            with group.db.transaction(force_rollback=True):
                assert group.take(2) == ["2", "3"]
        assert peer.take() == []
        assert group.take(1) == ["2"]
    assert peer.take() == ["3", "4"]


def test_a_claim_given_up_with_a_savepoint_is_not_trusted_afterwards(group, peer):
    group.send(*numbers(4))
    with group.db.transaction():
        with group.db.transaction(force_rollback=True):
            assert group.take(1) == ["0"]
        assert peer.take(2) == ["0", "1"]
        assert group.take(1) == ["2"]
    assert peer.take() == ["3"]


def test_a_lost_connection_gives_its_messages_back(group, peer):
    group.send("m")
    peer.db.execute("BEGIN")
    assert peer.take() == ["m"]
    peer.db.close()
    assert bodies(group.collect(1)) == ["m"]


def test_an_outer_limit_leaves_the_rest_and_a_where_puts_nothing_back(group):
    group.send(*numbers(7))
    assert group.db.column("SELECT body FROM mq_pull('t', 'g', 3) LIMIT 1") == ["0"]
    assert group.db.column("SELECT body FROM mq_pull('t', 'g', 3) WHERE body = '2'") == ["2"]
    assert group.take() == ["4", "5", "6"]


def test_members_claim_few_queues_and_never_wait(subscribe, peer, connect):
    group = subscribe(queues=2)
    for queue in range(2):
        group.send(*numbers(5), queue=queue)
    with group.db.transaction(), peer.db.transaction():
        mine, theirs = group.pull(3, consumer="me"), peer.pull(10, consumer="them")
        assert (bodies(mine), bodies(theirs)) == (numbers(3), numbers(5))
        third = group.on(connect())
        assert third.take() == []
        claims = {row.queue: (row.claimed_by, row.claimed_by_pid) for row in third.offsets()}
        assert claims == {mine[0].queue: ("me", group.db.info.backend_pid),
                          theirs[0].queue: ("them", peer.db.info.backend_pid)}
    assert [row.claimed_by_pid for row in third.offsets()] == [None, None]
    assert third.take() == ["3", "4"]


def test_an_empty_pull_claims_nothing(group, peer):
    with group.db.transaction():
        assert group.take() == []
        peer.send("m")
        assert peer.take() == ["m"]


def test_groups_do_not_claim_from_one_another(subscribe, peer):
    group, other = subscribe(), subscribe("other").on(peer.db)
    group.send("m")
    with group.db.transaction():
        assert group.take() == other.take() == ["m"]


def test_no_queue_starves_even_with_a_new_connection_for_each_pull(subscribe, connect):
    group = subscribe(queues=4)
    for queue in range(4):
        group.send(*numbers(100), queue=queue)
    served = set()
    for _ in range(8):
        with connect() as db:
            served |= {message.queue for message in group.on(db).pull(2)}
    assert served == {0, 1, 2, 3}


def test_the_one_unclaimed_queue_with_a_message_is_found(subscribe):
    group = subscribe(queues=1024)
    for queue in (0, 1023, 500, 499):
        group.send(str(queue), queue=queue)
        assert group.take() == [str(queue)]


def test_only_what_the_snapshot_sees_is_returned(group, peer):
    group.send("before")
    with group.db.transaction():
        group.db.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
        group.now()
        peer.send("after")
        assert (group.take(), group.take()) == (["before"], [])
    assert group.take() == ["after"]


def test_an_old_snapshot_does_not_repeat_what_another_member_took(group, peer):
    group.send("1", "2")
    with group.db.transaction():
        group.db.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
        group.now()
        assert peer.take(1) == ["1"]
        assert group.take() == ["2"]


def test_max_pull_bytes_lets_at_least_one_message_through(group):
    group.send(*["x" * 10_000] * 5)
    group.db.execute("SET mqstore.max_pull_bytes = 100")
    assert len(group.pull()) == 1
    group.db.execute("SET mqstore.max_pull_bytes = 25000")
    assert [len(group.pull()) for _ in range(3)] == [2, 2, 0]


def test_a_pull_that_moves_nothing_takes_no_transaction_id(group):
    group.send("m")
    group.pull()
    with group.db.transaction():
        assert group.take() == group.take(lease="1 min") == []
        assert group.db.value("SELECT pg_current_xact_id_if_assigned()") is None


def test_bad_arguments(group):
    group.send("m")
    for arguments in ({"max_messages": 0}, {"max_messages": -1}, {"lease": "-1 s"}, {"consumer": ""}):
        with raises("22023"):
            group.pull(**arguments)
    with raises("42622"):
        group.pull(consumer="x" * 64)
    assert group.take((1 << 63) - 1) == ["m"]


def test_racing_members_see_each_message_once_with_its_row(subscribe, connect):
    group = subscribe(queues=4)
    group.db.execute("CREATE TABLE source (n int PRIMARY KEY); CREATE TABLE copy (at bigserial, key text, n int)")

    def produce(db):
        for number in range(300):
            db.execute("WITH new AS (INSERT INTO source VALUES (%s) RETURNING n) "
                       "SELECT mq_send('t', n::text, key => n %% 7) FROM new", [number])

    def consume(db):
        while not producer.done() or db.value("SELECT lag FROM mq_groups"):
            db.execute("INSERT INTO copy (key, n) "
                       "SELECT key, (SELECT n FROM source WHERE n = body::int) FROM mq_pull('t', 'g', 3)")
            db.execute("SELECT mq_wait('t', 'g', '20 ms')")

    producer = in_background(produce, connect())
    for future in [producer] + [in_background(consume, connect()) for _ in range(3)]:
        future.result(PATIENCE)
    by_key = collections.defaultdict(list)
    for key, number in group.db.rows("SELECT key, n FROM copy ORDER BY at"):
        by_key[int(key)].append(number)
    assert by_key == {key: list(range(key, 300, 7)) for key in range(7)}
