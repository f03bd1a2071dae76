"""Removing archived messages, and what is left of a removed one in the files."""

import pytest
from archiving import alter, archive, create, send_events, wait_until_older
from harness import wait_until
from segment_file import files_with

SECRET = "s3cr3t"
KEY = f"key {SECRET}"
SEND = f"""SELECT mq_send('t', 'body {SECRET}', key => '{KEY}', headers => '{{"who": "{SECRET}"}}',
                          extra_keys => ARRAY['extra {SECRET}'], delay => %s::interval)"""
REMOVALS = {"erase": f"SELECT mq_erase('t', '{KEY}')", "delete": f"DELETE FROM mq.t WHERE key = '{KEY}'",
            "truncate": "TRUNCATE mq.t"}


def wait_until_queued(db):
    wait_until(lambda: db.rows("SELECT FROM mq.t WHERE key = %s", [KEY]))


def prepare(db, ending):
    db.execute("BEGIN")
    db.execute(SEND, [None])
    db.execute("PREPARE TRANSACTION 'p'")
    db.execute(f"{ending} PREPARED 'p'")


def queued(db):
    db.execute(SEND, [None])


def archived(db):
    queued(db)
    archive(db)


def delayed(db):
    db.execute(SEND, ["1 h"])


def delayed_and_carried(db):
    delayed(db)
    archive(db)


def fired(db):
    db.execute(SEND, ["20 ms"])
    wait_until_queued(db)


def prepared_and_committed(db):
    prepare(db, "COMMIT")
    wait_until_queued(db)


def rolled_back(db):
    prepare(db, "ROLLBACK")


def dead(db):
    queued(db)
    db.execute("SELECT mq_subscribe('t', 'g')")
    db.execute("SELECT mq_nack('t', 'g', id, dead => true, reason => body) FROM mq_pull('t', 'g', 1000)")


def dead_and_archived(db):
    dead(db)
    archive(db)


def dead_and_expired(db):
    dead(db)
    wait_until_older(db, "t", "2 ms")
    alter(db, "t", retention="1 ms")
    archive(db)
    assert db.rows("SELECT FROM mq.t") == []


STATES = [queued, archived, delayed, delayed_and_carried, fired, prepared_and_committed, rolled_back, dead,
          dead_and_archived, dead_and_expired]


@pytest.fixture
def db(cluster):
    db = cluster.connect()
    create(db)
    send_events(db, 100)
    return db


@pytest.mark.parametrize("way, states", [
    ("erase", STATES), ("delete", [archived, dead]), ("truncate", [dead_and_archived, delayed])])
def test_mq_expire_leaves_no_byte_of_a_removed_message_on_primary_or_standby(cluster, db, way, states):
    standby = cluster.standby()
    for state in states:
        state(db)
        db.execute("SELECT mq_flush()")
        assert files_with(cluster.store, SECRET), state.__name__
        kept = db.column("SELECT m::text FROM mq.t m WHERE key <> %s AND %s", [KEY, way != "truncate"])
        removal = db.execute(REMOVALS[way])
        assert way != "erase" or removal.fetchone() == (int(state is not rolled_back),), state.__name__
        db.execute("SELECT mq_expire()")
        standby.wait_for_replay(cluster)
        for server in (cluster, standby):
            assert files_with(server.store, SECRET) == [], state.__name__
            assert server.column("SELECT m::text FROM mq.t m") == kept
            assert server.rows("SELECT * FROM mq_verify()") == []


def test_a_removal_from_the_archive_outlasts_the_file_that_logged_it(cluster, db):
    send_events(db, 2900, first=101)
    archive(db)
    send_events(db, 100, first=3001)
    kept = db.column("SELECT m::text FROM mq.t m WHERE tag <> 'tag0' AND key <> 'k1'")
    gone = db.execute("DELETE FROM mq.t WHERE tag = 'tag0'").rowcount + db.value("SELECT mq_erase('t', 'k1')")
    assert gone == 3100 - len(kept)
    for step in (lambda: None, lambda: archive(db), lambda: cluster.restart("kill"),
                 lambda: cluster.execute("SELECT mq_rebuild()")):
        step()
        assert cluster.column("SELECT m::text FROM mq.t m") == kept
        assert cluster.column("SELECT m::text FROM mq.t m ORDER BY log_offset DESC LIMIT 1000") == kept[:-1001:-1]
        assert cluster.rows("SELECT * FROM mq_find_key('t', 'k1')") == []
        assert cluster.value("SELECT messages FROM mq_topics WHERE topic = 't'") == len(kept)
    assert cluster.rows("SELECT * FROM mq_verify()") == []


def test_a_message_that_is_compacted_while_it_is_being_deleted_is_uncounted_once(cluster, db):
    with db.transaction():
        assert db.execute("DELETE FROM mq.t WHERE key = 'k1'").rowcount == 2
        other = cluster.connect()
        alter(other, "t", compact_after="0")
        wait_until(lambda: other.execute("SELECT mq_expire()") and other.value("SELECT count(*) FROM mq.t") == 50)
    db.execute("SELECT mq_expire()")
    assert db.value("SELECT messages FROM mq_topics") == db.value("SELECT count(*) FROM mq.t") == 49
