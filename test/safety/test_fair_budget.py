"""An owner who takes all the shared memory or disk that it can is refused, and the others go on."""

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


def fill_disk(db, topic):
    with raises("53100") as refusal:
        while True:
            db.execute("SELECT mq_send(%s, repeat('x', 100000)) FROM generate_series(1, 3)", [topic])
    return refusal.error.diag.message_primary


def test_the_last_of_the_disk_is_for_owners_who_hold_little(make_cluster):
    cluster = make_cluster({"mqstore.max_size": "32MB"})
    cluster.execute("CREATE DATABASE other")
    modest, greedy = cluster.connect(), cluster.connect("other")
    modest.execute("SELECT mq_create_topic('ledger', 1)")
    greedy.execute("CREATE EXTENSION mqstore; SELECT mq_create_topic('hoard', 1), mq_create_topic('empty', 1)")
    cluster.execute("SELECT mq_flush()")
    assert 'for the owner of topic "hoard": mqstore.max_size' in fill_disk(greedy, "hoard")
    largest, _ = cluster.rows("SELECT database::text, disk_bytes FROM mq_memory ORDER BY disk_bytes DESC")
    assert largest.database == "other" and 28 << 20 < largest.disk_bytes < 31 << 20

    for _ in ["as it is", "after a crash"]:
        with raises("53100", 'owner of topic "empty"'):
            cluster.execute("SELECT mq_send('empty', repeat('x', 500000))", dbname="other")
        cluster.execute("SELECT mq_send('ledger', repeat('x', 500000))")
        assert cluster.value("SELECT state FROM mq_status") == "open"
        cluster.restart("kill")

    cluster.execute("TRUNCATE mq.hoard", dbname="other")
    cluster.execute("SELECT mq_expire()")
    cluster.execute("SELECT mq_send('empty', repeat('x', 500000))", dbname="other")


def test_an_only_owner_may_fill_the_disk(make_cluster):
    db = make_cluster({"mqstore.max_size": "16MB"}).connect()
    db.execute("SELECT mq_create_topic('t', 1)")
    assert fill_disk(db, "t") == "the message store is full: mqstore.max_size is reached"
