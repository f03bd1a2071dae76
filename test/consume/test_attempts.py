"""Deliveries are counted apart from failures, and work that is due gets its turn and is seen."""

from datetime import timedelta

import pytest

from consuming import BRIEF, LONG, attempts
from harness import wait_until


def test_a_stale_worker_cannot_ack_a_message_that_was_put_back(subscribe, peer):
    group = subscribe(ordered=True)
    first, second = group.lease("1", "2")
    group.nack(first, delay="0")
    assert attempts(peer.pull(2, LONG)) == [("1", 2), ("2", 2)]
    assert not group.ack(second, attempt=1)
    assert not group.extend(second, LONG, attempt=1) and not group.nack(second, attempt=1)
    assert peer.ack(second, attempt=2)


def test_being_put_back_is_no_failure(subscribe):
    group = subscribe(ordered=True, max_attempts=3, retry_delays=[timedelta(0), timedelta(0), LONG])
    poison, follower = group.send("poison", "follower")
    for attempt in (1, 2, 3):
        assert attempts(group.pull(2, LONG)) == [("poison", attempt), ("follower", attempt)]
        group.nack(poison)
    for attempt in (4, 5, 6):
        assert attempts(group.pull(2, LONG)) == [("follower", attempt)]
        group.nack(follower)
    assert attempts(group.dead_letters()) == [("poison", 3), ("follower", 6)]


def test_failures_survive_a_crash(cluster):
    cluster.execute("SELECT mq_create_topic('t', 1), mq_subscribe('t', 'g', ordered => true, max_attempts => 2);"
                    "SELECT mq_send('t', 'poison'), mq_send('t', 'follower')")
    nack_first = ("WITH m AS MATERIALIZED (SELECT * FROM mq_pull('t', 'g', 2)) "
                  "SELECT body, attempt, mq_nack('t', 'g', id, '0') "
                  "FROM (SELECT * FROM m ORDER BY queue_offset LIMIT 1) m")
    seen = []
    for _ in range(4):
        seen += [row[:2] for row in cluster.rows(nack_first)]
        cluster.restart("kill")
    assert seen == [("poison", 1), ("poison", 2), ("follower", 3), ("follower", 4)]
    assert cluster.value("SELECT dead FROM mq_groups") == 2


@pytest.mark.parametrize("ordered, effects", [(True, ["1", "2", "3"]), (False, ["2", "3", "1"])])
def test_a_handler_may_nack_its_own_message(subscribe, ordered, effects):
    group = subscribe(ordered=ordered)
    group.db.execute("""
        CREATE TABLE effects (n serial, body text);
        CREATE FUNCTION handle(m mq_message) RETURNS void LANGUAGE plpgsql AS $$ BEGIN
            IF m.body = '1' AND m.attempt = 1 THEN
                PERFORM mq_nack('t', 'g', m.id, delay => '0');
            ELSE
                INSERT INTO effects (body) VALUES (m.body);
            END IF;
        END $$""")
    group.send("1", "2", "3")
    group.consume("handle")
    assert group.db.column("SELECT body FROM effects ORDER BY n") == effects


def test_a_handler_may_nack_a_later_message_of_its_batch(group):
    ids = group.send("1", "2", "3")
    group.db.execute(f"""
        CREATE TABLE effects (n serial, body text);
        CREATE FUNCTION handle(m mq_message) RETURNS void LANGUAGE sql AS $$
            SELECT mq_nack('t', 'g', '{ids[1]}', delay => '0') WHERE m.body = '1';
            INSERT INTO effects (body) VALUES (m.body)
        $$""")
    group.consume("handle")
    assert group.db.column("SELECT body FROM effects ORDER BY n") == ["1", "3", "2"]


@pytest.mark.parametrize("lease", [None, LONG])
def test_retries_and_new_messages_take_turns(subscribe, lease):
    group = subscribe(retry_delays=[timedelta(0)], max_attempts=1000)
    good = [str(number) for number in range(8)]
    group.send("poison", *good)
    seen = []
    for _ in range(17):
        with group.db.transaction():
            message, = group.pull(1, lease)
            seen.append(message.body)
            if message.body == "poison":
                group.nack(message.id)
    assert seen[1::2] == ["poison"] * 8 and seen[2::2] == good


@pytest.mark.parametrize("ordered", [False, True])
def test_expired_leases_that_nobody_pulls_show_their_age(subscribe, ordered):
    group = subscribe(ordered=ordered)
    assert group.summary().oldest_due_age is None
    group.lease("1", "2", lease=BRIEF)
    age = wait_until(lambda: group.summary().oldest_due_age)
    assert group.summary().oldest_due_age > age and group.summary().lag == 0
    group.pull(2, LONG)
    assert group.summary().oldest_due_age is None


def test_a_message_behind_a_delayed_retry_is_not_waiting_for_a_pull(subscribe):
    group = subscribe(ordered=True)
    first, _ = group.lease("1", "2")
    group.nack(first, delay=LONG)
    assert (group.summary().retrying, group.summary().oldest_due_age) == (2, None)


def test_a_nack_in_any_order_puts_each_follower_back_once(subscribe):
    group = subscribe(ordered=True)
    ids = group.send(*map(str, range(2000)))
    with group.db.transaction():
        group.pull(2000)
        assert all(group.db.column("SELECT mq_nack('t', 'g', id, '0') FROM unnest(%s) id", [ids[::-7]]))
    assert attempts(group.pull(2000))[-1995:] == [(str(number), 2) for number in range(5, 2000)]
