"""An archived message is read as it was in the commitlog."""

import pytest
from archiving import EVERYTHING, archive, create, segments, send_events

QUERIES = [
    EVERYTHING.format("t"),
    "SELECT m::text FROM mq.t m WHERE queue = 1 AND queue_offset BETWEEN 300 AND 1200",
    "SELECT m::text FROM mq.t m WHERE tag = 'tag1'",
    "SELECT m::text FROM mq.t m WHERE key = 'k7'",
    "SELECT m::text FROM mq.t m WHERE id IN (SELECT id FROM mq.t WHERE key = 'k8') ORDER BY log_offset",
    "SELECT count(*) FROM mq.t, LATERAL (SELECT FROM mq.t l WHERE l.stored_at >= t.stored_at) x WHERE key = 'k9'",
    "SELECT m::text FROM mq_messages('t', 0, 17, max_messages => 400) m",
    "SELECT m::text FROM mq_find_key('t', 'k7'::text, max_messages => NULL) m",
    "SELECT m::text FROM mq_find_key('t', 'extra1500'::text) m",
    "SELECT (messages, bytes, oldest_at, newest_at)::text FROM mq_topics WHERE topic = 't'",
    "SELECT q::text FROM mq_queues q WHERE topic = 't'",
]


@pytest.fixture
def db(cluster):
    db = cluster.connect()
    create(db, queues=3, retention="forever")
    for first in range(1, 3000, 100):
        send_events(db, 100, first=first)
    db.execute(r"SELECT mq_send('t', '\x00ff'::bytea), mq_send('t', ''), mq_send('t', repeat('large', 100000))")
    return db


def answers(db):
    return [db.column(query) for query in QUERIES]


def test_every_way_of_reading_gives_the_same(cluster, db):
    before = answers(db)
    standby = cluster.standby()
    archive(db)
    assert segments(cluster) and answers(db) == before
    cluster.restart("kill")
    cluster.execute("SELECT mq_rebuild()")
    standby.wait_for_replay(cluster)
    for server in (cluster, standby):
        assert answers(server) == before
        assert server.rows("SELECT * FROM mq_verify()") == []
    assert [path.read_bytes() for path in segments(standby)] == [path.read_bytes() for path in segments(cluster)]
