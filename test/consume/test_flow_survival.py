"""A group's limits hold in every copy of it, and for the consumers that the server runs."""

import pytest

from consuming import BRIEF, LONG, PATIENCE, Group, in_background
from harness import wait_until

# Each group is named for its one setting. With six messages of one key, so many can be leased at first.
LIMITS = {"max_leased": (2, 2), "max_per_key": (3, 3), "rate": ("10/day", 1), "rate_per_key": ("20/day", 2)}


def dump(cluster):
    cluster.execute("CREATE DATABASE copy")
    cluster.psql(cluster.run("pg_dump", dbname="shop").stdout, dbname="copy")
    return cluster.connect("copy")


def template(cluster):
    cluster.execute("CREATE DATABASE copy TEMPLATE shop")
    return cluster.connect("copy")


def failover(cluster):
    standby = cluster.standby()
    standby.wait_for_replay(cluster)
    standby.promote()
    return standby.connect("shop")


@pytest.mark.parametrize("copy", [dump, template, failover])
def test_limits_come_along(cluster, copy):
    cluster.execute("CREATE DATABASE shop")
    with cluster.connect("shop") as db:
        db.execute("CREATE EXTENSION mqstore")
        Group(db, "shared").create().alter("share_queues", True)
        Group(db).send(*"123456", key="k")
        for setting, (value, room) in LIMITS.items():
            group = Group(db, setting).create()
            group.alter(setting, value)
            assert len(group.pull(6, LONG)) == room

    db = copy(cluster)
    assert Group(db, "shared").summary().share_queues
    for setting, (value, room) in LIMITS.items():
        group = Group(db, setting)
        assert getattr(group.summary(), setting) == value
        if copy is not failover:
            db.execute("SELECT mq_retry('t', %(g)s, id) FROM mq_pending('t', %(g)s)", {"g": setting})

        # A dump makes retries of the leases, and any new server may grant one more burst.
        assert len(group.pull(6, LONG)) == (0 if copy is failover and setting.startswith("max_") else room)
        assert group.pull(6, LONG) == [] and group.summary().waiting_for == setting


@pytest.mark.parametrize("runner", ["handler", "mq_consume"])
@pytest.mark.parametrize("setting", ["max_leased", "max_per_key"])
def test_a_handler_has_the_room_that_leases_leave_and_wakes_for_more(cluster, setting, runner):
    group = Group(cluster.connect()).create()
    group.db.execute("""CREATE TABLE calls (body text, batch xid8 DEFAULT pg_current_xact_id());
        CREATE FUNCTION note(m mq_message) RETURNS void LANGUAGE sql AS 'INSERT INTO public.calls VALUES (m.body)'""")
    group.alter("ordered_by_key", False)
    group.alter(setting, 3)
    leased = group.lease(*"abc", key="k")
    group.send(*"123456", key="k")
    if runner == "handler":
        group.alter("handler", "note")
    else:
        member = group.on(cluster.connect())
        consuming = in_background(member.consume, "note", idle_exit=LONG)
    wait_until(lambda: group.summary().waiting_for == setting)
    assert not group.wait(BRIEF) and group.db.rows("TABLE calls") == []

    group.db.execute("SELECT mq_ack('t', 'g', unnest(%s))", [leased[:2]])
    wait_until(lambda: group.summary().lag == 0)
    assert group.db.column("SELECT count(*) FROM calls GROUP BY batch") == [2, 2, 2]
    if runner == "mq_consume":
        member.db.cancel()
        assert consuming.exception(PATIENCE).sqlstate == "57014"
