"""Changing one setting of a group, and who may."""

from datetime import timedelta

import pytest

from consuming import BRIEF, LONG, Group
from harness import raises, wait_until

SETTINGS = [("tags", "{a,b}", ["a", "b"], []), ("filter", "$.a == 1", '($."a" == 1)', "true"),
            ("start", "latest", "latest", "earliest"), ("ordered", True, True, False), ("max_attempts", 3, 3, 17),
            ("keep_unread", "off", False, True), ("role", "postgres", "postgres", None), ("paused", True, True, False),
            ("ordered_by_key", "yes", True, None)]


@pytest.mark.parametrize("setting, value, shown, default", SETTINGS)
def test_a_setting_changes_and_returns_to_its_default(group, setting, value, shown, default):
    group.alter(setting, value)
    assert getattr(group.summary(), setting) == shown
    assert not group.subscribe() and getattr(group.summary(), setting) == shown
    group.alter(setting, None)
    assert getattr(group.summary(), setting) == default


def test_a_value_of_any_type_is_taken_as_its_text(group):
    group.alter("retry_delays", [timedelta(seconds=1), LONG])
    assert group.summary().retry_delays == [timedelta(seconds=1), LONG]


@pytest.mark.parametrize("setting, value, hint", [
    ("pause", "true", "settings are: tags.*paused"), ("broadcast", "true", "settings are"),
    ("paused", "maybe", "true or false"), ("max_attempts", "0", "from 1"), ("max_attempts", "1e99", "from 1"),
    ("filter", "$.a ==", "predicate"), ("filter", "$.a", "predicate"), ("tags", "a", "array"),
    ("tags", "{NULL}", "array"), ("retry_delays", "{}", "intervals"), ("role", "nobody here", "role"),
    ("start", "", "earliest or latest")])
def test_a_bad_setting_says_what_is_valid(group, setting, value, hint):
    with raises("22023", f"HINT.*{hint}"):
        group.alter(setting, value)


def test_a_topic_lists_its_settings_and_says_what_stands_in_for_more_queues(group):
    with raises("22023", "HINT.*retention, .*dump.*share_queues"):
        group.db.execute("SELECT mq_alter_topic('t', 'queues', 16)")


def test_order_by_key_excludes_the_other_kinds(subscribe):
    for other in ("ordered", "broadcast"):
        with raises("22023", other):
            subscribe(other, **{other: True}).alter("ordered_by_key", True)
    group = subscribe()
    group.alter("ordered_by_key", True)
    with raises("22023", "ordered"):
        group.subscribe(ordered=True)


def test_a_change_is_undone_with_its_transaction(group, how):
    with group.undone(how):
        group.alter("paused", True)
    assert not group.summary().paused


def test_a_change_waits_for_no_sender_or_member_nor_they_for_it(group, peer):
    group.send("a", "b")
    for member in (group, peer):
        member.db.execute("SET lock_timeout = '1 s'")
    with peer.db.transaction():
        peer.send("c")
        assert peer.take(1) == ["a"]
        group.alter("max_attempts", 3)
    with group.db.transaction():
        group.alter("paused", True)
        peer.send("d")
        assert len(peer.stored()) == 4 and peer.take() == ["b", "c", "d"]


def test_leases_and_retention_go_on_during_a_pause(subscribe):
    group = subscribe(keep_unread=False, max_attempts=1)
    [leased] = group.lease("leased")
    group.send("unread")
    group.alter("paused", True)
    assert group.extend(leased, BRIEF)
    group.db.execute("SELECT mq_alter_topic('t', 'retention', '1 ms')")
    wait_until(lambda: group.db.execute("SELECT mq_expire()") and not group.stored(), "both to expire")
    assert group.states() == [("leased", "dead")] and group.summary().expired_unread == 1


def test_a_member_may_subscribe_only_to_what_is_so(group, connect, dbname):
    role = f"member_{dbname}"
    group.subscribe(max_attempts=5)
    group.db.execute(f"CREATE ROLE {role} LOGIN; GRANT SELECT ON mq.t TO {role}")
    member = Group(connect(user=role))
    with raises("42501"):
        member.subscribe()
    group.db.execute(f"GRANT UPDATE ON mq.t TO {role}")
    assert member.subscribe() is False and member.subscribe(max_attempts=5) is False
    for call in (lambda: member.subscribe(max_attempts=6), Group(member.db, "new").subscribe,
                 lambda: member.alter("paused", True)):
        with raises("42501", "must be owner"):
            call()
    group.subscribe(role="postgres")
    with raises("42501", "for group"):
        member.subscribe()
