"""One transaction can touch many topics, and every session keeps track as they come and go."""

from harness import wait_until

CREATE = "SELECT mq_create_topic('t' || n, 1) FROM generate_series(%s::int, %s) n"
BODIES = "SELECT m.body FROM mq_topics t, mq_messages(t.topic) m WHERE m.body = t.topic"


def test_a_transaction_sends_to_many_topics_in_turn(db):
    db.execute(CREATE, [1, 100])
    db.execute("SELECT mq_send('t' || n % 100 + 1, repeat('x', n % 100 + 1)) FROM generate_series(1, 300) n")
    assert db.rows("SELECT messages_sent, bytes_sent FROM mq_topics ORDER BY substr(topic, 2)::int") == [
        (3, 3 * n) for n in range(1, 101)]


def test_sessions_find_the_topics_that_others_create_and_drop(cluster):
    owner, reader = cluster.connect(), cluster.connect()
    alive, last = set(), 0
    for created, dropped in [(3, []), (100, [1, 50, 103]), (1, []), (0, range(2, 50)), (5, [109, 51]), (70, [])]:
        owner.execute(CREATE, [last + 1, last + created])
        new = [f"t{n}" for n in range(last + 1, last + created + 1)]
        reader.execute("SELECT mq_send(topic, topic) FROM unnest(%s::text[]) topic", [new])
        gone = [f"t{n}" for n in dropped]
        owner.execute("SELECT mq_drop_topic(topic) FROM unnest(%s::text[]) topic", [gone])
        alive, last = (alive | set(new)) - set(gone), last + created
        wait_until(lambda: len(list(cluster.store.glob("consumequeue/*"))) == len(alive), "the files to follow")
        assert sorted(reader.column(BODIES)) == sorted(alive)
    cluster.restart("kill")
    assert sorted(cluster.column(BODIES)) == sorted(alive)
