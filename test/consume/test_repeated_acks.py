"""Acks by the hundred: they open their group once, and still notice whatever changes in between."""

import pytest

from consuming import LONG, Group
from harness import raises, wait_until


def test_they_can_alternate_between_groups_and_topics(group, subscribe):
    others = [subscribe("g2"), Group(group.db, topic="t2").create()]
    ids = group.lease("1", "2", "3")
    foreign, = others[1].lease("4")
    with group.db.transaction():
        assert group.ack(ids[0]) and group.ack(ids[1])
        assert not any(other.ack(ids[2]) for other in others) and not group.ack(foreign)
        assert group.ack(ids[2]) and others[1].ack(foreign)


@pytest.mark.parametrize("change, error", [
    ("SET LOCAL ROLE pg_read_all_data", "42501"), ("SET TRANSACTION READ ONLY", "25006"),
    ("SELECT mq_unsubscribe('t', 'g')", "42704"), ("SELECT mq_drop_topic('t')", "42704")])
def test_a_change_within_the_transaction_counts(group, change, error):
    ids = group.lease("1", "2", "3")
    with raises(error), group.db.transaction():
        assert group.ack(ids[0]) and group.ack(ids[1])
        group.db.execute(change)
        group.ack(ids[2])


def test_so_does_a_revoke_by_another_session(group, peer):
    ids = group.lease("1", "2", "3")
    group.db.execute("GRANT SELECT, UPDATE ON mq.t TO pg_monitor")
    with raises("42501"), peer.db.transaction():
        peer.db.execute("SET LOCAL ROLE pg_monitor")
        assert peer.ack(ids[0]) and peer.ack(ids[1])
        group.db.execute("REVOKE ALL ON mq.t FROM pg_monitor")
        peer.ack(ids[2])


def test_the_group_is_locked_again_after_a_savepoint_has_let_go_of_it(group, peer):
    ids = group.lease("1", "2")
    peer.db.execute("SET lock_timeout = '50ms'")
    with group.db.transaction():
        with group.db.transaction(force_rollback=True):
            assert group.ack(ids[0]) and group.ack(ids[1])
        assert group.ack(ids[0])
        with raises("55P03"):
            peer.seek(start="earliest")


def test_one_short_lease_among_thousands_runs_out(group):
    group.send(*map(str, range(3001)))
    early = group.pull(1500, LONG)
    group.pull(1, "100 ms")
    late = group.pull(1500, LONG)
    assert [(row.body, row.attempt) for row in wait_until(group.pull)] == [("1500", 2)]
    assert group.db.value("SELECT bool_and(mq_ack('t', 'g', id)) FROM unnest(%s::uuid[]) id",
                          [[row.id for row in (early + late)[::2]]])
    assert [row.id for row in group.pending()] == [row.id for row in (early + late)[1::2]]


def test_thousands_of_changes_in_random_order_commit_together(cluster):
    groups = [Group(cluster.connect(), name).create(queues=3) for name in ("g", "h")]
    db = groups[0].db
    db.execute("SELECT count(mq_send('t', n::text, key => n % 50)) FROM generate_series(0, 2999) n")
    for group in groups:
        group.db.execute("SELECT count(*) FROM mq_pull('t', %(g)s, 3000) WHERE mq_nack('t', %(g)s, id, dead => true)",
                         {"g": group.name})
    assert db.value("""SELECT bool_and(CASE body::int % 3 WHEN 0 THEN mq_redrive('t', consumer_group, id)
                                                          ELSE mq_discard('t', consumer_group, id) END)
                       FROM (SELECT * FROM mq_pending('t') WHERE body::int % 3 < 2 ORDER BY random()) dead""")
    expected = sorted((str(n), "dead" if n % 3 else "retrying") for n in range(3000) if n % 3 != 1)
    assert [group.states() for group in groups] == [expected] * 2
    cluster.restart("kill")
    assert [group.on(cluster.connect()).states() for group in groups] == [expected] * 2
