"""Limits on what a group and each key have out, on their rates, and shared queues."""

import collections
import itertools
import time

import pytest

from consuming import BRIEF, LONG, PATIENCE, Group, attempts, blocked, bodies, in_background
from harness import raises, wait_until

LIMITS = [("max_leased", 5), ("max_per_key", 3), ("rate", "100/s"), ("rate_per_key", "60/min"), ("share_queues", True)]


def send(group, *texts, **options):
    """Each with its first letter as its key, or with none if that is a dash. Returns the ids by body."""
    return {text: group.send(text, key=None if text[0] == "-" else text[0], **options)[0] for text in texts}


def fill(group, count, keys):
    group.db.execute("SELECT count(mq_send('t', n::text, key => n %% %s)) FROM generate_series(1, %s) n", [keys, count])


# Settings

@pytest.mark.parametrize("setting, value", LIMITS)
def test_a_setting_shows_and_null_lifts_it(subscribe, setting, value):
    group, broadcast = subscribe(), subscribe("all", broadcast=True)
    group.alter(setting, value)
    assert getattr(group.summary(), setting) == value
    group.alter(setting, None)
    assert not getattr(group.summary(), setting)
    with raises("22023", "broadcast"):
        broadcast.alter(setting, value)


@pytest.mark.parametrize("setting, value", [
    ("max_leased", 0), ("max_per_key", -1), ("max_leased", 1 << 31), ("max_per_key", "1.5"), ("share_queues", "maybe"),
    *[("rate", rate) for rate in ("100", "0/s", "-1/s", "1.5/s", "1/m", "/s", "", "1/s/s", "9" * 30 + "/s")]])
def test_bad_values(group, setting, value):
    with raises("22023"):
        group.alter(setting, value)


def test_a_rate_is_shown_in_one_way(group):
    group.alter("rate", " 5 / Minute")
    assert group.summary().rate == "5/min"


def test_an_ordered_group_cannot_share_its_queues(subscribe):
    with raises("22023"):
        subscribe(ordered=True).alter("share_queues", True)
    shared = subscribe("shared")
    shared.alter("share_queues", True)
    with raises("22023"):
        shared.subscribe(ordered=True)


# max_leased

@pytest.mark.parametrize("ordered", [False, True])
def test_max_leased_counts_leases_and_open_pulls_of_all_members(subscribe, peer, ordered):
    group = subscribe(queues=8, ordered=ordered)
    group.alter("max_leased", 3)
    for queue in range(8):
        group.send(str(queue), queue=queue)
    [leased] = group.pull(1, LONG)
    with group.db.transaction():
        assert len(group.pull(1)) == 1
        assert len(peer.pull(8, LONG)) == 1
        assert group.pull() == peer.pull() == [] and not peer.wait(BRIEF)
        assert peer.summary().waiting_for == "max_leased"
    assert (group.summary().lag, group.summary().waiting_for) == (5, None)
    assert group.ack(leased.id)
    assert attempts(group.pull(8, LONG))[1:] == [(bodies(group.pending())[-1], 1)]


@pytest.mark.parametrize("setting", ["max_leased", "max_per_key"])
@pytest.mark.parametrize("freeing", ["ack", "nack", "release", "bury", "expiry", "delete", "raise", "lift"])
def test_a_waiter_wakes_when_there_is_room(group, peer, setting, freeing):
    group.alter(setting, 1)
    ids = send(group, "a1", "a2")
    assert group.take(2, LONG) == ["a1"] and not peer.wait(BRIEF)
    waiting = blocked(group.db, peer, "wait")
    {"ack": lambda: group.ack(ids["a1"]), "nack": lambda: group.nack(ids["a1"], delay=LONG),
     "release": lambda: group.release(ids["a1"], delay=LONG), "bury": lambda: group.nack(ids["a1"], dead=True),
     "expiry": lambda: group.extend(ids["a1"], "100 ms"),
     "delete": lambda: group.db.execute("DELETE FROM mq.t WHERE body = 'a1'"),
     "raise": lambda: group.alter(setting, 2), "lift": lambda: group.alter(setting, None)}[freeing]()
    assert waiting.result(PATIENCE)
    assert attempts(peer.pull(2, LONG)) == [("a1", 2) if freeing == "expiry" else ("a2", 1)]


@pytest.mark.parametrize("setting", ["max_leased", "max_per_key"])
def test_an_ack_makes_room_for_its_own_transaction_alone(group, peer, setting):
    group.alter(setting, 1)
    ids = send(group, "a1", "a2", "a3")
    assert group.take(3, LONG) == ["a1"]
    with group.db.transaction():
        with group.db.transaction(force_rollback=True):
            group.ack(ids["a1"])
            assert group.take(3, LONG) == ["a2"]
        assert group.take(3, LONG) == []
        group.ack(ids["a1"])
        assert peer.take(3, LONG) == []
        assert group.take(3, LONG) == ["a2"] and group.take(3, LONG) == []
    assert bodies(group.rows("mq_next", LONG, [ids["a2"]], max_messages=3)) == ["a3"]


@pytest.mark.parametrize("setting", ["max_leased", "max_per_key"])
def test_due_retries_wait_for_room_with_nothing_counted(group, setting):
    ids = send(group, "a1", "a2", "a3")
    for job in group.pull(3, LONG):
        group.release(job.id)
    group.alter(setting, 1)
    for body in ids:
        assert attempts(group.pull(3, LONG)) == [(body, 2)]
        assert group.pull() == [] and not group.wait(BRIEF)
        group.ack(ids[body])


@pytest.mark.parametrize("setting", ["max_leased", "max_per_key"])
def test_leases_count_that_are_older_than_the_limit_or_the_server(cluster, setting):
    group = Group(cluster.connect()).create()
    fill(group, 1000, 1)
    assert len(group.pull(600, LONG)) == 600
    group.alter(setting, 601)
    assert len(group.pull(600, LONG)) == 1
    group.alter(setting, 602)
    cluster.restart("kill")
    assert len(Group(cluster.connect()).pull(600, LONG)) == 1


def test_a_pull_that_a_rollback_has_left_without_its_lock_does_not_pass_a_new_limit(subscribe, peer):
    group = subscribe(queues=4)
    for queue in range(4):
        group.send(str(queue), queue=queue)
    with group.db.transaction():
        group.db.execute("DECLARE c CURSOR FOR SELECT * FROM mq_pull('t', 'g', lease => '1 h')")
        with group.db.transaction(force_rollback=True):
            group.db.execute("FETCH 1 c")
        peer.alter("max_leased", 1)
        assert group.db.rows("FETCH ALL c") == []
    assert len(group.pull(4, LONG)) == 1


def test_setting_a_limit_waits_for_open_pulls_and_changing_one_does_not(group, peer):
    group.send("1", "2")
    with group.db.transaction():
        group.pull(1)
        setting = blocked(group.db, peer, "alter", "max_leased", 1)
    setting.result(PATIENCE)
    with group.db.transaction():
        group.pull(1)
        peer.alter("max_leased", 2)
        peer.alter("rate", "1/s")


# max_per_key

@pytest.mark.parametrize("lease", [None, LONG])
def test_other_keys_and_messages_without_one_go_on(group, lease):
    group.alter("max_per_key", 2)
    send(group, "a1", "a2", "a3", "-1", "b1", "a4", "-2", "-3", "b2", "b3")
    with group.db.transaction():
        assert group.take(20, lease) == ["a1", "a2", "-1", "b1", "-2", "-3", "b2"]
        assert (group.summary().lag, group.summary().waiting_for) == (3, "max_per_key")
    if lease:
        group.db.execute("SELECT mq_ack('t', 'g', id) FROM mq_pending('t', 'g')")
    assert attempts(group.pull(20, lease)) == [("a3", 1), ("a4", 1), ("b3", 1)]


def test_a_key_counts_over_all_queues(subscribe):
    group = subscribe(queues=3)
    group.alter("max_per_key", 1)
    for queue in range(3):
        send(group, f"a{queue}", queue=queue)
    for _ in range(3):
        [job] = group.pull(3, LONG)
        assert group.pull() == []
        group.ack(job.id)
    assert group.summary().lag == 0


def test_an_ordered_group_lets_nothing_overtake(subscribe):
    group = subscribe(ordered=True)
    group.alter("max_per_key", 1)
    send(group, "a1", "a2", "b1")
    assert (group.take(), group.take()) == (["a1"], ["a2", "b1"])


def test_the_view_says_that_a_queue_waits_for_its_order(subscribe):
    group = subscribe(ordered=True)
    (first,) = group.lease("1")
    assert group.summary().waiting_for is None
    group.send("2")
    assert group.summary().waiting_for == "ordered"
    group.nack(first, delay=LONG)
    assert group.summary().waiting_for == "ordered"
    assert group.call("mq_retry", first) and group.summary().waiting_for is None


def test_only_what_is_behind_the_first_message_waits_for_the_order(subscribe, peer):
    group = subscribe(ordered=True)
    first, second = group.send("1", "2")
    with peer.db.transaction():
        assert peer.take(2, LONG) == ["1", "2"] and group.summary().waiting_for is None
    group.release(second)
    group.nack(first, delay=LONG)
    assert (group.summary().lag, group.summary().waiting_for) == (0, "ordered")


def test_members_that_differ_in_keeping_order_do_not_wake_each_other_for_ever(group):
    group.db.execute("CREATE FUNCTION work(m mq_message) RETURNS void LANGUAGE sql AS ''")
    group.alter("max_per_key", 1)
    send(group, "a1", "a2")
    assert group.take(2, LONG) == ["a1"]
    group.consume("work")
    assert group.take() == []
    group.consume("work")
    assert not group.wait(BRIEF)


def test_an_ack_frees_its_key_only_if_nothing_before_it_is_out(group):
    group.alter("ordered_by_key", True)
    ids = send(group, "a1", "a2", "a3", "a4", "a5", "a6")
    with group.db.transaction():
        assert group.take(2, LONG) == ["a1", "a2"]
        assert group.ack(ids["a2"]) and group.take(1, LONG) == []
        assert group.ack(ids["a1"]) and group.take(1) == ["a3"]
        assert group.take(1, LONG) == ["a4"] and group.ack(ids["a4"])
        with group.undone("savepoint"):
            assert group.take(1, LONG) == ["a5"]
        assert group.nack(ids["a3"], delay=LONG) and group.take(1, LONG) == []


def test_a_second_pull_gets_what_waited_for_its_own_message(group, peer):
    group.alter("ordered_by_key", True)
    ids = send(group, "a1", "a2")
    assert group.take(1, LONG) == ["a1"]
    with group.db.transaction():
        group.ack(ids["a1"])
        assert peer.take(2, LONG) == []
        assert group.take(2, LONG) == ["a2"]


# Rates

@pytest.mark.parametrize("setting", ["rate", "rate_per_key"])
@pytest.mark.parametrize("rate, burst", [("1/h", 1), ("19/day", 1), ("100/day", 10)])
def test_a_burst_is_a_tenth_and_at_least_one(group, setting, rate, burst):
    group.alter(setting, rate)
    fill(group, 30, 1)
    assert len(group.pull(100)) == burst
    assert group.pull() == [] and not group.wait(BRIEF)
    assert (group.summary().lag, group.summary().waiting_for) == (30 - burst, setting)


@pytest.mark.parametrize("setting", ["rate", "rate_per_key"])
def test_a_pause_saves_up_no_more_than_the_burst(group, setting):
    group.alter(setting, "19/s")
    fill(group, 30, 1)
    assert group.take(1) == ["1"]
    time.sleep(0.5)
    began = time.monotonic()
    assert 1 <= len(group.pull(100)) <= 1 + 19 * (time.monotonic() - began)


@pytest.mark.parametrize("setting", ["rate", "rate_per_key"])
@pytest.mark.parametrize("rate", ["600/min", "36000/h"])
def test_longer_units_have_their_length(group, setting, rate):
    group.alter(setting, rate)
    burst = int(rate.split("/")[0]) // 10
    fill(group, 4000, 1)
    began = time.monotonic()
    delivered = len(group.pull(4000))
    time.sleep(0.5)
    delivered += len(group.pull(4000))
    assert 4 <= delivered - burst <= 1 + 10 * (time.monotonic() - began)


@pytest.mark.parametrize("setting", ["rate", "rate_per_key"])
@pytest.mark.parametrize("ordered", [False, True])
def test_a_backlog_and_its_retries_never_go_faster_and_waits_are_not_in_vain(subscribe, setting, ordered):
    group = subscribe(ordered=ordered)
    group.alter(setting, "19/s")
    fill(group, 3, 1)
    began, delivered, pulls = time.monotonic(), [], 0
    while len(delivered) < 6:
        assert group.wait()
        pulls += 1
        for job in group.pull(10, LONG):
            delivered.append((job.body, job.attempt))
            assert (group.ack if job.attempt == 2 else group.release)(job.id)
        assert len(delivered) <= 1 + 19 * (time.monotonic() - began)
    assert sorted(delivered) == [(body, attempt) for body in "123" for attempt in (1, 2)]
    assert pulls <= 3 * len(delivered)


@pytest.mark.parametrize("runner", ["client", "mq_consume"])
def test_under_a_high_rate_a_waiter_lets_messages_gather(group, runner):
    group.alter("rate", "5000/s")
    fill(group, 2000, 10)
    group.db.execute("""SET synchronous_commit = off; CREATE TABLE done (pull xid8 DEFAULT pg_current_xact_id());
        CREATE FUNCTION note(m mq_message) RETURNS void LANGUAGE sql AS 'INSERT INTO done DEFAULT VALUES'""")
    if runner == "mq_consume":
        group.consume("note", batch=500, idle_exit="100 ms")
    while group.summary().lag:
        assert group.wait()
        group.db.execute("INSERT INTO done SELECT FROM mq_pull('t', 'g', 500)")
    sizes = group.db.column("SELECT count(*) FROM done GROUP BY pull ORDER BY pull")
    assert sum(sizes) == 2000 and min(sizes[:-1]) >= 50


@pytest.mark.parametrize("setting", ["rate", "rate_per_key"])
def test_a_higher_rate_takes_effect_at_once(group, setting):
    group.alter(setting, "1/day")
    fill(group, 2, 1)
    assert group.take() == ["1"] and group.take() == []
    group.alter(setting, "100/s")
    assert group.wait() and bodies(group.collect(1)) == ["2"]


@pytest.mark.parametrize("setting", ["rate", "rate_per_key"])
def test_a_higher_rate_counts_from_the_last_delivery(group, setting):
    group.alter(setting, "1/day")
    fill(group, 2, 1)
    assert group.take() == ["1"] and group.take() == []
    group.alter(setting, "1/h")
    assert group.take() == []
    time.sleep(0.11)
    group.alter(setting, "10/s")
    assert group.take() == ["2"]


@pytest.mark.parametrize("setting, value", [("rate", "1/h"), ("max_leased", 1)])
def test_a_waiter_at_a_limit_passes_what_the_filter_rejects(subscribe, peer, setting, value):
    group = subscribe(tags=["wanted"])
    group.alter(setting, value)
    group.lease("1", tag="wanted")
    waiting = blocked(group.db, peer, "wait")
    group.send("2", "3", tag="other")
    wait_until(lambda: group.summary().lag == 0)
    group.send("4", tag="wanted")
    assert not group.wait(BRIEF) and not waiting.done()
    group.alter(setting, None)
    assert waiting.result(PATIENCE) and peer.take() == ["4"]


def test_rate_per_key_leaves_other_keys_alone(group):
    group.alter("rate_per_key", "1/h")
    send(group, "a1", "a2", "b1", "-1", "-2", "b2", "c1")
    assert group.take() == ["a1", "b1", "-1", "-2", "c1"]


def test_the_memory_of_keys_goes_once_they_are_not_limited(cluster):
    slow, quick = (Group(cluster.connect(), name).create() for name in ("slow", "quick"))
    slow.alter("rate_per_key", "1/h")
    quick.alter("rate_per_key", "1/s")
    fill(slow, 5000, 5000)
    assert len(quick.pull(5000)) == 5000
    wait_until(lambda: cluster.value("SELECT memory_pending FROM mq_status") == 0)
    assert len(slow.pull(5000)) == 5000
    assert cluster.value("SELECT memory_pending FROM mq_status") > 0


def test_the_timers_of_a_group_that_never_commits_go_with_it(cluster):
    kept = Group(cluster.connect()).create()
    kept.alter("rate_per_key", "1/s")
    fill(kept, 10, 10)
    with kept.undone():
        undone = Group(kept.db, "undone").create()
        undone.alter("rate_per_key", "1/h")
        assert len(undone.pull()) == len(kept.pull()) == 10
    wait_until(lambda: cluster.value("SELECT memory_pending FROM mq_status") == 0)


# share_queues

def test_members_share_a_queue_and_a_key_is_in_one_open_pull(group, peer, how):
    group.alter("share_queues", True)
    send(group, "a1", "b1", "a2", "-1", "b2", "c1")
    with group.undone(how):
        assert group.take(1) == ["a1"]
        assert peer.take(3) == ["b1", "-1", "b2"]
        assert [row.claimed_by_pid for row in peer.offsets()] == [None]
        assert peer.summary().waiting_for == "share_queues"
        assert group.take(1) == ["a2"]
    assert peer.take() == ["a1", "a2", "c1"]


def test_a_retry_waits_for_the_open_pull_of_its_key(group, peer):
    group.alter("share_queues", True)
    ids = send(group, "a1", "a2")
    assert group.take(1, LONG) == ["a1"]
    with group.db.transaction():
        assert group.take() == ["a2"]
        peer.release(ids["a1"])
        assert peer.take() == []
        waiting = blocked(group.db, peer, "wait")
    assert waiting.result(PATIENCE) and peer.take() == ["a1"]


@pytest.mark.parametrize("reading", ["limit", "cursor", "volatile"])
def test_a_shared_queue_keeps_free_what_a_statement_has_not_read(group, peer, reading):
    group.alter("share_queues", True)
    send(group, "a1", "b1", "c1", "d1")
    pull = "SELECT body FROM mq_pull('t', 'g', 4)"
    peer.db.execute("SELECT pg_advisory_lock(1)")
    with group.db.transaction():
        if reading == "limit":
            assert group.db.column(f"{pull} LIMIT 1") == ["a1"]
        elif reading == "cursor":
            group.db.execute(f"DECLARE rows CURSOR FOR {pull}")
            assert group.db.column("FETCH 1 FROM rows") == ["a1"]
        else:
            rest = in_background(group.db.column, f"{pull} WHERE pg_advisory_xact_lock(1)::text = ''")
            wait_until(lambda: peer.db.value("SELECT count(*) FROM pg_locks WHERE NOT granted"))
        assert peer.take(1) == ["b1"]
        peer.db.execute("SELECT pg_advisory_unlock(1)")
        if reading == "cursor":
            assert group.db.column("FETCH ALL FROM rows") == ["c1", "d1"]
        elif reading == "volatile":
            assert rest.result(PATIENCE) == ["a1", "c1", "d1"]
    assert peer.take() == (["c1", "d1"] if reading == "limit" else [])


def test_a_batch_from_a_shared_queue_is_what_single_messages_would_be(subscribe, connect):
    group = subscribe(tags=["work"])
    group.alter("share_queues", True)
    peer = group.on(connect())
    group.db.execute("""
        SELECT count(mq_send('t', n || repeat('.', CASE WHEN n % 50 = 0 THEN 5000 ELSE 0 END), key => nullif(n % 7, 6),
                             tag => CASE WHEN n % 5 <> 1 THEN 'work' END, headers => jsonb_build_object('n', n),
                             extra_keys => ARRAY['x' || n]))
        FROM generate_series(0, 399) n""")
    with peer.undone():
        assert [message.key for message in peer.pull(1)] == ["0"]
        with group.undone():
            singly = group.db.rows("SELECT * FROM mq_pull('t', 'g', 300) LIMIT 1000")
        assert group.db.rows("SELECT * FROM mq_pull('t', 'g', 300)") == singly
    assert [message.headers["n"] for message in singly] == [n for n in range(400) if n % 5 != 1 and n % 7 != 0]
    assert [message.headers["n"] for message in group.pull(300)] == [n for n in range(0, 400, 7) if n % 5 != 1]


@pytest.mark.parametrize("query", [
    "SELECT each_of(id) FROM {}", "SELECT count(answer(NULL, id)) FROM {}",
    "SELECT count(*) FROM {} WHERE answer(NULL, id) IS NULL", "SELECT id::answered FROM {}",
    "SELECT id::text::answered[] FROM (SELECT ARRAY[id] AS id FROM {}) m",
    "SELECT jsonb_populate_record(NULL::reply, jsonb_build_object('id', id)) FROM {}"])
def test_a_nack_by_users_code_between_rows_stops_its_key_in_a_shared_queue(group, query):
    group.alter("share_queues", True)
    group.alter("ordered_by_key", True)
    ids = send(group, "a1", "b1", "b2", "a2", "b3")
    group.db.execute(f"""
        CREATE FUNCTION answer(state int, id uuid) RETURNS int LANGUAGE plpgsql STABLE AS $$ BEGIN
            PERFORM set_config('seen.ids', concat_ws(' ', current_setting('seen.ids', true), id), false);
            IF id = '{ids["b1"]}' THEN PERFORM mq_nack('t', 'g', id, '0'); END IF; RETURN state; END $$;
        CREATE AGGREGATE each_of(uuid) (sfunc = answer, stype = int);
        CREATE DOMAIN answered AS uuid CHECK (answer(1, VALUE) = 1);
        CREATE TYPE reply AS (id answered)""")
    group.db.execute(query.format("mq_pull('t', 'g')"))
    assert group.db.value("SHOW seen.ids").split() == [str(ids[body]) for body in ("a1", "b1", "a2")]
    assert group.take() == ["b1", "b2", "b3"]


def test_a_batch_from_a_shared_queue_stops_at_its_bytes_and_at_a_removal(group, peer):
    group.alter("share_queues", True)
    ids = group.send(*[f"{n:0300}" for n in range(9)])
    group.db.execute("SET mqstore.max_pull_bytes = '1kB'")
    assert list(map(int, group.take())) == [0, 1, 2]
    with peer.db.transaction():
        peer.db.execute("DELETE FROM mq.t WHERE id = %s", [ids[5]])
        assert list(map(int, group.take())) == [3, 4]
    assert list(map(int, group.take())) == [6, 7, 8]


def test_the_locks_of_many_keys_come_and_go_with_their_savepoints(group, peer):
    group.alter("share_queues", True)
    fill(group, 6000, 3000)
    with group.db.transaction():
        assert len(group.pull(100)) == 100
        with group.undone("savepoint"):
            assert len(group.pull(2900)) == 2900
            assert peer.pull() == []
        assert peer.take(6000) == [str(n) for n in [*range(101, 3001), *range(3101, 6001)]]
        assert group.take(6000) == [str(n) for n in range(3001, 3101)]
    assert group.db.value("SELECT memory_pending FROM mq_status") == 0


@pytest.mark.parametrize("by_key", [False, True])
def test_racing_batches_keep_the_order_of_each_key(group, connect, by_key):
    group.alter("share_queues", True)
    group.alter("ordered_by_key", by_key)
    group.db.execute("CREATE TABLE done (n serial, sent int)")
    fill(group, 3000, 100)

    def consume(member, batch):
        for turn in itertools.count():
            if not member.summary().lag:
                return
            with member.undone() if turn % 5 == 0 else member.db.transaction():
                member.db.execute("INSERT INTO done (sent) SELECT unnest(%s::int[])", [member.take(batch)])

    for worker in [in_background(consume, Group(connect()), batch) for batch in (3, 20, 40, 80)]:
        worker.result(2 * PATIENCE)
    assert group.db.column("SELECT sent FROM done ORDER BY sent % 100, n") == sorted(range(1, 3001),
                                                                                     key=lambda n: n % 100)


# Races, and consumers without a client

@pytest.mark.parametrize("setting, limit", [("max_leased", 3), ("max_per_key", 2), ("share_queues", 1)])
def test_no_race_passes_a_limit(subscribe, connect, setting, limit):
    group = subscribe(queues=2)
    group.alter("share_queues", True)
    group.alter(setting, limit)
    fill(group, 300, 3)
    # A worker has one of these locks for as long as it works: with `limit` of them, one is always free.
    slot = "0" if setting == "max_leased" else "key::int"
    work = f"""SELECT id, body, (SELECT n FROM generate_series(1, {limit}) n
                                WHERE pg_try_advisory_lock({slot}, n) LIMIT 1) AS slot, {slot} AS owner
               FROM mq_pull('t', 'g', 1, %s)"""

    def consume(member, lease):
        done = []
        while member.summary().lag or member.summary().leased:
            with member.db.transaction():
                jobs = member.db.rows(work, [lease])
                if not lease:
                    member.db.execute("SELECT pg_sleep(0.001), pg_advisory_unlock_all()")
            if lease:
                member.db.execute("SELECT pg_advisory_unlock_all()")
                assert all(member.ack(job.id) for job in jobs)
            assert all(job.slot for job in jobs)
            done += bodies(jobs)
            member.wait("5 ms")
        return done

    leases = [None] * 6 if setting == "share_queues" else [None, LONG] * 3
    workers = [in_background(consume, Group(connect()), lease) for lease in leases]
    done = collections.Counter(body for worker in workers for body in worker.result(2 * PATIENCE))
    assert done == {str(number): 1 for number in range(1, 301)}


@pytest.mark.parametrize("runner", ["handler", "mq_consume"])
def test_handlers_keep_the_rate_and_wake_for_it(cluster, runner):
    group = Group(cluster.connect()).create()
    group.db.execute("""CREATE TABLE calls (body text, at timestamptz DEFAULT clock_timestamp());
        CREATE FUNCTION note(m mq_message) RETURNS void LANGUAGE sql AS 'INSERT INTO calls VALUES (m.body)'""")
    group.alter("rate", "10/s")
    fill(group, 5, 5)
    began = group.now()
    if runner == "handler":
        group.alter("handler", "note")
    else:
        group.consume("note", idle_exit="2 s")
    wait_until(lambda: group.db.value("SELECT count(*) FROM calls") == 5)
    assert (group.db.value("SELECT max(at) FROM calls") - began).total_seconds() >= 0.4


def test_a_handler_can_have_more_workers_than_queues(cluster):
    group = Group(cluster.connect()).create()
    group.db.execute("CREATE FUNCTION work(m mq_message) RETURNS void LANGUAGE sql "
                     "AS 'SELECT pg_advisory_xact_lock_shared(1)'; SELECT pg_advisory_lock(1)")
    for setting, value in [("share_queues", True), ("workers", 3), ("batch", 1), ("handler", "work")]:
        group.alter(setting, value)
    fill(group, 6, 6)
    wait_until(lambda: group.db.value("SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND NOT granted") == 3)
    group.db.execute("SELECT pg_advisory_unlock(1)")
    wait_until(lambda: group.summary().lag == 0)
