"""A million waiting messages, and a thousand topics, go through a dump."""

import pytest

from dumping import assert_finished

pytestmark = pytest.mark.extended

GROUPS = "SELECT topic, consumer_group, lag, leased + retrying AS out, dead FROM mq_groups ORDER BY 1, 2"
TOPICS = "SELECT topic, messages, delayed FROM mq_topics ORDER BY 1"


@pytest.mark.parametrize("statements", [
    ["SELECT mq_create_topic('t'), mq_subscribe('t', 'g')",
     "SELECT count(mq_send('t', n::text, delay => '1 day')) FROM generate_series(1, 1000000) n"],
    ["SELECT mq_create_topic('t'), mq_subscribe('t', 'g')",
     "SELECT count(mq_send('t', n::text, n)) FROM generate_series(1, 1000000) n",
     *["SELECT count(*) FROM mq_pull('t', 'g', 100000, '1 day')"] * 10],
    ["SELECT count(mq_create_topic('t' || n)) FROM generate_series(1, 1000) n",
     "SELECT count(mq_subscribe(topic, g)) FROM mq_topics, unnest('{a,b}'::text[]) g",
     "SELECT count(mq_send(topic, 'x', 'k', delay => n / 3 * interval '1 h')) FROM mq_topics, generate_series(1, 3) n",
     "SELECT count(*) FROM mq_topics t, mq_pull(t.topic, 'a', 1, '1 h')"],
], ids=["delayed", "pending", "topics"])
def test_dump_and_restore(make_cluster, scratch, statements):
    source = make_cluster(tiny=False)
    for statement in statements:
        source.execute(statement)
    source.run("pg_dump", "-Fc", "-Z0", "-f", scratch / "dump")
    target = make_cluster(tiny=False, extension=False)
    target.run("pg_restore", "--jobs=2", "-d", "postgres", scratch / "dump")
    for query in (GROUPS, TOPICS):
        assert target.rows(query) == source.rows(query)
    assert_finished(target.connect())
