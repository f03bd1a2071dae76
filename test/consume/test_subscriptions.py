"""mq_subscribe and mq_unsubscribe: settings, start, roles and transactions."""

import uuid
from datetime import timedelta

import psycopg
from consuming import BRIEF, LONG, PATIENCE, Group, blocked, bodies
from harness import raises


def test_defaults(group):
    settings = group.summary()
    assert (settings.tags, settings.filter, settings.broadcast, settings.ordered) == ([], "true", False, False)
    assert (settings.max_attempts, settings.keep_unread, settings.role) == (17, True, None)
    seconds = [10, 30, *range(60, 601, 60), 1200, 1800, 3600, 7200]
    assert settings.retry_delays == [timedelta(seconds=n) for n in seconds]


def test_subscribing_again_changes_only_what_is_given(subscribe):
    group = subscribe(tags=["a"], max_attempts=3, retry_delays=[LONG], ordered=True)
    group.send("1", "2", tag="a")
    assert group.take(1) == ["1"]
    assert not group.subscribe(max_attempts=5, start="latest")
    settings = group.summary()
    assert (settings.tags, settings.max_attempts, settings.retry_delays, settings.ordered) == (["a"], 5, [LONG], True)
    assert group.take() == ["2"]


def test_start(subscribe):
    first = subscribe("first", queues=2)
    first.send("old", "old")
    latest, earliest = subscribe("latest", queues=2, start="latest"), subscribe(queues=2, start="earliest")
    first.send("new")
    assert bodies(latest.drain()) == ["new"]
    assert sorted(bodies(earliest.drain())) == ["new", "old", "old"]


def test_bad_settings_are_refused(group):
    new = Group(group.db, "new")
    for settings in ({"start": "middle"}, {"max_attempts": 0}, {"max_attempts": 1 << 40}, {"retry_delays": "{}"},
                     {"retry_delays": [-LONG]}):
        with raises("22023"):
            new.subscribe(**settings)
    with raises("42704"):
        new.subscribe(role="no_such_role")
    for name, sqlstate in (("", "22023"), ("x" * 64, "42622"), (None, "22004")):
        with raises(sqlstate):
            Group(group.db, name).subscribe()
    assert group.db.column("SELECT consumer_group FROM mq_groups") == ["g"]


def test_group_names_are_exact(subscribe):
    groups = [subscribe(name) for name in ("g", "G", "a/../b", "订单", "x'\"y", "x" * 63)]
    groups[0].send("m")
    assert [group.take() for group in groups] == [["m"]] * len(groups)


def test_every_call_wants_an_existing_topic_and_group(group):
    some_id = uuid.uuid4()
    for missing in (Group(group.db, "nobody"), Group(group.db, topic="nothing")):
        for function, *arguments in (["mq_pull"], ["mq_wait", BRIEF], ["mq_ack", some_id], ["mq_nack", some_id],
                                     ["mq_extend", some_id, LONG], ["mq_pending"], ["mq_dead_letters"],
                                     ["mq_redrive", some_id], ["mq_discard", some_id], ["mq_seek", "latest"]):
            with raises("42704", "nobody|nothing"):
                missing.rows(function, *arguments)


def test_null_is_no_silent_no_op(group):
    for function, *arguments in (["mq_wait", None], ["mq_ack", None], ["mq_nack", None], ["mq_extend", None, LONG],
                                 ["mq_extend", uuid.uuid4(), None], ["mq_redrive", None], ["mq_discard", None],
                                 ["mq_drop_consumer", None]):
        with raises("22004"):
            group.rows(function, *arguments)


def test_undone_subscribe_leaves_no_group(group, how):
    group.send("m")
    new = Group(group.db, "new")
    with new.undone(how):
        assert new.subscribe(start="latest")
    with raises("42704"):
        new.pull()
    assert new.subscribe()
    assert new.take() == ["m"]


def test_undone_change_of_settings(subscribe, how):
    group = subscribe(tags=["a"])
    group.send("a", tag="a")
    group.send("b", tag="b")
    with group.undone(how):
        group.subscribe(tags=["b"])
        assert group.take() == ["b"]
    assert group.take() == ["a"]


def test_other_members_follow_a_change_of_settings(group, peer):
    assert peer.take() == []
    group.subscribe(tags=["b"])
    group.send("a", tag="a")
    group.send("b", tag="b")
    assert peer.take() == ["b"]


def test_topic_group_and_send_in_one_transaction(db):
    with db.transaction():
        group = Group(db).create(start="latest")
        group.send("m")
        assert group.take() == []
        assert group.pending() == []
    assert group.take() == ["m"]


def test_subscribe_and_pull_in_one_transaction(group):
    group.send("1", "2", "3")
    with group.db.transaction():
        new, late = Group(group.db, "new").create(), Group(group.db, "late").create(start="latest")
        assert (new.take(1), new.take(1, LONG), late.take()) == (["1"], ["2"], [])
    assert (new.take(), new.states(), late.take()) == (["3"], [("2", "leased")], [])


def test_two_sessions_subscribe_at_once(group, peer):
    group.send("m")
    new = Group(group.db, "new")
    with group.db.transaction():
        assert new.subscribe()
        second = blocked(group.db, new.on(peer.db), "subscribe", start="latest")
    assert second.result(PATIENCE) is False
    assert new.take() == ["m"]


def test_unsubscribe_forgets_position_and_pending_messages(group, peer):
    group.lease("leased")
    group.bury("dead")
    assert peer.take() == []
    assert group.call("mq_unsubscribe")
    assert not group.call("mq_unsubscribe")
    with raises("42704"):
        peer.pull()
    assert group.db.rows("SELECT * FROM mq_pending('t')") == []
    assert group.subscribe()
    assert group.pending() == []
    assert peer.take() == ["leased", "dead"]


def test_undone_unsubscribe_keeps_everything(group, how):
    group.lease("leased")
    group.send("unread")
    with group.undone(how):
        assert group.call("mq_unsubscribe")
    assert (group.states(), group.take()) == ([("leased", "leased")], ["unread"])


def test_unsubscribe_and_subscribe_in_one_transaction(group):
    group.lease("1")
    group.send("2")
    with group.db.transaction():
        assert group.take() == ["2"]
        assert group.call("mq_unsubscribe")
        assert group.subscribe()
        assert group.take(1) == ["1"]
    assert (group.pending(), group.take()) == ([], ["2"])


def test_dropping_the_topic_drops_its_groups_and_what_waits(group):
    group.lease("leased")
    group.send("delayed", delay=LONG)
    group.db.execute("SELECT mq_drop_topic('t')")
    group.create()
    assert (group.pending(), group.delayed(), group.take()) == ([], [], [])


def test_role_guards_the_group(subscribe, connect, dbname):
    team, insider, outsider = (f"{dbname}_{name}" for name in ("team", "insider", "outsider"))
    db = subscribe("open").db
    db.execute(f"CREATE ROLE {team}; CREATE ROLE {insider} LOGIN IN ROLE {team}; CREATE ROLE {outsider} LOGIN;"
               f"GRANT SELECT, UPDATE ON mq.t TO {insider}, {outsider};"
               "CREATE PROCEDURE ignore(mq_message) LANGUAGE sql AS ''")
    group = subscribe(role=team)
    inside, outside = group.on(connect(user=insider)), group.on(connect(user=outsider))
    group.send("1", "2")
    (message,) = inside.pull(1, LONG)
    for function, *arguments in (["mq_pull"], ["mq_wait", BRIEF], ["mq_ack", message.id], ["mq_nack", message.id],
                                 ["mq_extend", message.id, LONG], ["mq_next", LONG, [message.id]]):
        with raises("42501", team):
            outside.rows(function, *arguments)
    with raises("42501", team):
        outside.consume("ignore")
    assert Group(outside.db, "open").take() == ["1", "2"]
    assert inside.ack(message.id)

    db.execute(f"REVOKE {team} FROM {insider}; GRANT {team} TO {outsider}")
    with raises("42501"):
        inside.pull()
    assert outside.take() == ["2"]


def test_prepare_is_refused_after_consuming(group):
    (leased,) = group.lease("leased")
    (dead,) = group.bury("dead")
    group.send("unread")
    for function, *arguments in (["mq_pull"], ["mq_ack", leased], ["mq_nack", leased], ["mq_extend", leased, BRIEF],
                                 ["mq_redrive", dead], ["mq_discard", dead], ["mq_seek", "latest"],
                                 ["mq_subscribe", ["tag"]], ["mq_unsubscribe"]):
        group.db.execute("BEGIN")
        group.rows(function, *arguments)
        with raises("0A000"):
            group.db.execute("PREPARE TRANSACTION 'consumed'")
    assert (group.states(), group.take()) == ([("dead", "dead"), ("leased", "leased")], ["unread"])


def test_a_pull_that_found_nothing_leaves_no_lock_in_a_prepared_transaction(group, dbname):
    group.db.execute("BEGIN")
    assert group.pull(1, LONG) == []
    try:
        group.db.execute(f"PREPARE TRANSACTION '{dbname}'")
    except psycopg.errors.FeatureNotSupported:
        prepared = False
    else:
        prepared = True
    try:
        group.db.execute("SET lock_timeout = '5 s'")
        assert group.ack(*group.lease("m"))
    finally:
        if prepared:
            group.db.execute(f"ROLLBACK PREPARED '{dbname}'")


def test_read_only_transactions_cannot_consume(group):
    (leased,) = group.lease("leased")
    (dead,) = group.bury("dead")
    group.db.execute("SET default_transaction_read_only = on")
    for function, *arguments in (["mq_pull"], ["mq_ack", leased], ["mq_nack", leased], ["mq_extend", leased, LONG],
                                 ["mq_redrive", dead], ["mq_discard", dead], ["mq_seek", "latest"],
                                 ["mq_subscribe"], ["mq_unsubscribe"]):
        with raises("25006"):
            group.rows(function, *arguments)
    assert group.states() == [("dead", "dead"), ("leased", "leased")]
