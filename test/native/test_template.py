"""CREATE DATABASE ... TEMPLATE copies topics as it copies tables."""

import pytest

from dumping import assert_finished, dump, fill, load, parts, picture
from harness import raises, wait_until

IN_STORE = "SELECT count(DISTINCT split_part(path, '/', 3)) FROM mq_files WHERE kind = 'consumequeue'"


def model(cluster):
    cluster.execute("CREATE DATABASE model")
    db = cluster.connect("model")
    db.execute("CREATE EXTENSION mqstore")
    return db


@pytest.mark.parametrize("strategy, isolation", [("wal_log", "read committed"), ("file_copy", "serializable")])
def test_copy_has_everything_after_a_crash_and_on_a_standby(cluster, strategy, isolation):
    standby = cluster.standby()
    with model(cluster) as db, cluster.connect("model") as other:
        fill(db, other)
        db.execute("SELECT mq_alter_topic('t', 'dump', false)")
        expected = picture(db)
    creator = cluster.connect()
    creator.execute(f"SET default_transaction_isolation = '{isolation}'")
    creator.execute(f"CREATE DATABASE twin TEMPLATE model STRATEGY {strategy}")
    assert picture(cluster.connect("twin")) == expected
    assert_finished(cluster.connect("twin"))
    cluster.restart("kill")
    standby.wait_for_replay(cluster)
    standby.promote()
    for server, dbname in [(cluster, "model"), (cluster, "twin"), (standby, "twin")]:
        assert picture(server.connect(dbname)) == expected
        assert server.rows("SELECT * FROM mq_verify()") == []


def test_copy_that_does_not_fit_fails_and_leaves_nothing(cluster):
    with model(cluster) as db:
        db.execute("SELECT mq_create_topic('t', 1), mq_send('t', repeat('x', 100000)) FROM generate_series(1, 100)")
    size = cluster.value("SELECT disk_bytes >> 20 FROM mq_status")
    cluster.configure({"mqstore.max_size": f"{size + 3}MB"})
    with raises("53100"):
        cluster.execute("CREATE DATABASE twin TEMPLATE model")
    assert cluster.rows("SELECT FROM pg_database WHERE datname = 'twin'") == []
    wait_until(lambda: cluster.value("SELECT (" + IN_STORE + ") FROM mq_expire()") == 1, "the copy's topic to go")
    cluster.configure({"mqstore.max_size": None})
    cluster.execute("CREATE DATABASE twin TEMPLATE model")
    assert cluster.connect("twin").value("SELECT count(*) FROM mq.t") == 100


def test_delays_that_fire_during_the_copy_come_once(cluster):
    with model(cluster) as db:
        db.execute("SELECT mq_create_topic('t', 2), mq_create_topic('gone'), mq_send('gone', 'x')")
        db.execute("SELECT mq_send('t', n::text, delay => n * interval '0.1 ms') FROM generate_series(1, 5000) n")
        db.execute("SELECT mq_drop_topic('gone')")
    cluster.execute("CREATE DATABASE twin TEMPLATE model")
    twin = cluster.connect("twin")
    wait_until(lambda: twin.value("SELECT delayed FROM mq_topics") == 0, "the delays to fire")
    assert twin.column("SELECT body::int FROM mq.t ORDER BY 1") == list(range(1, 5001))
    cluster.execute("SELECT mq_flush()")
    assert cluster.value(IN_STORE) == 2


def test_template_with_an_unfinished_restore_is_refused(cluster):
    cluster.execute("SELECT mq_create_topic('t'), mq_subscribe('t', 'g'), mq_send('t', 'x')")
    scripts = parts(dump(cluster, "postgres"))
    with model(cluster) as db:
        load(cluster, db, scripts["schema"] + scripts["state"])
    with raises("55000", "being restored"):
        cluster.execute("CREATE DATABASE twin TEMPLATE model")
