"""mq_uncommitted: what a transaction has sent so far."""

from consuming import LONG, Group, bodies
from harness import raises

GIVEN_AT_COMMIT = {"queue_offset": None, "stored_at": None, "log_offset": None}


def uncommitted(db, topic=None):
    return db.rows("SELECT * FROM mq_uncommitted(%s)", [topic])


def test_a_send_is_listed_as_it_will_be_stored(subscribe):
    group = subscribe(queues=4)
    db = group.db
    with db.transaction():
        db.execute("""SELECT mq_send('t', 'text', key => 7, tag => 'a', headers => '{"h": 1}', extra_keys => '{x}');
                      INSERT INTO mq.t (body_bytes) VALUES ('\\x00ff')""")
        listed = [row._asdict() for row in uncommitted(db)]
    assert listed == [{"due_at": None, **row._asdict(), **GIVEN_AT_COMMIT} for row in group.stored()]
    assert len(listed) == 2 and uncommitted(db) == []


def test_a_delayed_send_has_its_due_time(group):
    due = group.now() + LONG
    with group.db.transaction():
        group.send("later", deliver_at=due)
        assert [(row.body, row.due_at) for row in uncommitted(group.db)] == [("later", due)]


def test_it_follows_savepoints_and_shows_nobody_elses_sends(group, peer):
    db = group.db
    with db.transaction(), peer.db.transaction():
        peer.send("the other's")
        group.send("1")
        with db.transaction(force_rollback=True):
            group.send("undone")
            assert bodies(uncommitted(db)) == ["1", "undone"]
        group.send("2")
        assert bodies(uncommitted(db)) == ["1", "2"]


def test_a_batch_that_has_spilled_is_listed_in_order_and_still_commits(group):
    db = group.db
    with db.transaction():
        db.execute("SELECT count(mq_send('t', repeat('x', CASE WHEN n = 7 THEN 3000000 ELSE 900 END), key => n)) "
                   "FROM generate_series(1, 8000) n")
        assert db.column("SELECT key::int FROM mq_uncommitted('t')") == list(range(1, 8001))
        assert db.value("SELECT count(mq_send('t', 'copy')) FROM mq_uncommitted()") == 8000
    assert db.value("SELECT count(*) FROM mq.t") == 16_000


def test_topics_go_by_their_present_names_and_a_dropped_one_is_left_out(group):
    db = group.db
    others = [Group(db, topic=name).create() for name in ["u", "v"]]
    with db.transaction():
        for each in [group, *others]:
            each.send(each.topic)
        assert bodies(uncommitted(db, "u")) == ["u"]
        db.execute("ALTER TABLE mq.u RENAME TO renamed; SELECT mq_drop_topic('v')")
        assert [(row.topic, row.body) for row in uncommitted(db)] == [("t", "t"), ("renamed", "u")]
    with raises("42704"):
        uncommitted(db, "v")


def test_it_lists_only_the_topics_that_the_role_may_read(group, dbname):
    db = group.db
    other = Group(db, topic="u").create()
    db.execute(f"CREATE ROLE {dbname}_app; GRANT INSERT ON mq.t, mq.u TO {dbname}_app; "
               f"GRANT SELECT ON mq.u TO {dbname}_app; SET ROLE {dbname}_app")
    with db.transaction(force_rollback=True):
        group.send("hidden")
        other.send("shown")
        assert bodies(uncommitted(db)) == ["shown"]
        with raises("42501"):
            uncommitted(db, "t")
