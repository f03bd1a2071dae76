"""What an old release kept past its time does not vanish with the upgrade."""

from harness import stage


def test_an_overdue_topic_gets_one_more_retention(make_cluster, old_installation, clock):
    cluster = make_cluster(installation=old_installation, env=clock.env)
    cluster.execute("SELECT mq_create_topic(name) FROM unnest('{overdue, rescued, young}'::text[]) name")
    cluster.execute("SELECT mq_send('overdue', 'a'), mq_send('rescued', 'b')")
    clock.step(days=100)
    cluster.execute("SELECT mq_send('young', 'c')")
    cluster.stop()
    clock.step(hours=48)
    cluster.installation = stage()
    db = cluster.start().connect()
    db.execute("ALTER EXTENSION mqstore UPDATE")
    assert [notice for notice in db.notices if "retention" in notice] == [
        f'WARNING: topic "{name}" has messages that are older than mqstore.retention'
        for name in ("overdue", "rescued")]

    def left():
        cluster.execute("SELECT mq_expire()")
        return cluster.column("SELECT topic FROM mq_topics WHERE messages > 0 ORDER BY 1")

    assert left() == ["overdue", "rescued", "young"]
    assert 'topic "overdue" in database 5 has messages that are past their retention' in cluster.log()
    cluster.restart("kill")
    clock.step(hours=71)
    assert left() == ["overdue", "rescued"]
    cluster.execute("SELECT mq_alter_topic('rescued', 'retention', 'forever')")
    clock.step(hours=2)
    assert left() == ["rescued"]
