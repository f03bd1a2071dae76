"""An owner who takes all the shared memory that it can is refused, and the others go on."""

import psycopg
import pytest

from harness import raises, wait_until

GREED = {
    "leases": "SELECT mq_pull('hoard', 'g', %s::int, '10 years')",
    "topics": "SELECT mq_create_topic('t' || md5(random()::text), %s::int)",
    "groups": "SELECT mq_subscribe('hoard', 'g' || md5(random()::text)) FROM generate_series(1, %s::int)",
    "consumers": """SELECT mq_pull('hoard', 'each', 1, consumer => md5(random()::text))
                    FROM generate_series(1, %s::int)""",
}
HELD = "SELECT owner::text, bytes FROM mq_memory ORDER BY bytes DESC"


def take_all(db, statement):
    batch = 512
    while batch:
        try:
            db.execute(statement, [batch])
        except psycopg.errors.ProgramLimitExceeded as error:
            assert "mqstore.shared_memory" in error.diag.message_primary
            batch //= 8


@pytest.fixture
def cluster(make_cluster):
    cluster = make_cluster({"mqstore.shared_memory": "1MB"})
    cluster.execute("CREATE ROLE greedy LOGIN; CREATE ROLE modest LOGIN; GRANT CREATE ON SCHEMA mq TO greedy, modest;"
                    "GRANT USAGE ON FOREIGN SERVER mqstore TO greedy, modest")
    cluster.connect(user="greedy").execute("""
        SELECT mq_create_topic('hoard', 8), mq_subscribe('hoard', 'g'),
               mq_subscribe('hoard', 'each', broadcast => true);
        SELECT mq_send('hoard', 'x') FROM generate_series(1, 8000)""")
    return cluster


@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.parametrize("greed", GREED)
def test_only_the_owner_who_took_it_is_refused(cluster, greed, restarts):
    take_all(cluster.connect(user="greedy"), GREED[greed])
    if restarts:
        cluster.restart()
    with raises("54000"):
        cluster.connect(user="greedy").execute(GREED[greed], [64])

    db = cluster.connect(user="modest")
    db.execute("""SELECT mq_create_topic('t'), mq_subscribe('t', 'jobs'), mq_subscribe('t', 'keyed'),
                         mq_alter_group('t', 'keyed', 'ordered_by_key', true),
                         mq_subscribe('t', 'each', broadcast => true);
                  SELECT mq_send('t', 'x', key => n) FROM generate_series(1, 30) n""")
    assert db.value("SELECT count(*) FROM mq_pull('t', 'jobs', lease => '1 h') WHERE mq_nack('t', 'jobs', id)") == 30
    assert db.value("SELECT count(*) FROM mq_pull('t', 'keyed')") == 30
    assert db.value("SELECT count(*) FROM mq_pull('t', 'each', consumer => 'me')") == 30
    db.execute("TRUNCATE mq.t")
    assert [row.owner for row in cluster.rows(HELD)] == ["greedy", "modest"]


def test_the_memory_goes_with_a_topic_to_its_new_owner_and_comes_back_with_the_drop(cluster):
    db = cluster.connect()
    db.execute(GREED["leases"], [1000])
    [(owner, before)] = db.rows(HELD)
    assert owner == "greedy" and before > 1000 * 150
    db.execute("ALTER FOREIGN TABLE mq.hoard OWNER TO modest")
    db.execute("SELECT mq_send('hoard', 'x')")
    assert db.rows(HELD) == [("modest", before)]
    db.execute("SELECT mq_drop_topic('hoard')")
    wait_until(lambda: db.rows(HELD) == [], "the memory to come back")
