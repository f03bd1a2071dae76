"""A topic may be named like the files that base backups and pg_rewind leave out."""

import pytest

from harness import wait_until
from test_upgrading import update, upgrade

NAMES = ["pgsql_tmp_jobs", "pgsql_tmp", "pgsql tmp.1", "pg_internal.init", "pg_stat_tmp", "pg_wal", "backup_label"]


def create_topics(cluster):
    for name in NAMES:
        cluster.execute("SELECT mq_create_topic(%(n)s, 1), mq_subscribe(%(n)s, 'g'), mq_send(%(n)s, 'leased')",
                        {"n": name})
        cluster.execute("SELECT mq_pull(%s, 'g', lease => '1 h')", [name])
    send(cluster, "first")


def send(cluster, body):
    cluster.execute("SELECT mq_send(name, %s) FROM unnest(%s::text[]) name", [body, NAMES])


def assert_whole(cluster, *bodies):
    for name in NAMES:
        assert cluster.column("SELECT body FROM mq_messages(%s)", [name]) == ["leased", *bodies]
        wait_until(lambda: cluster.column("SELECT body FROM mq_pending(%s, 'g')", [name]) == ["leased"], timeout=10)
    assert cluster.rows("SELECT * FROM mq_verify()") == [] and "rebuilding" not in cluster.log()


def skipped_names(cluster):
    return list(cluster.store.rglob("pgsql_tmp*"))


def test_in_a_base_backup_and_through_pg_rewind(make_cluster):
    cluster = make_cluster({"wal_log_hints": "on"})
    create_topics(cluster)
    standby = cluster.standby()
    assert_whole(standby, "first")

    standby.promote()
    send(cluster, "diverged")
    cluster.stop()
    send(standby, "second")
    standby.execute("CHECKPOINT")
    cluster.run("pg_rewind", "-D", cluster.data, "--source-server", standby.conninfo(), "--no-sync")
    cluster.follow(standby)
    cluster.start().wait_for_replay(standby)
    assert_whole(cluster, "first", "second")


def test_made_by_1_0(old_cluster):
    standby = upgrade(old_cluster.standby()).start()
    create_topics(old_cluster)
    old_cluster.execute("CHECKPOINT")
    standby.wait_for_replay(old_cluster)
    standby.execute("CHECKPOINT")
    assert len(skipped_names(old_cluster)) == len(skipped_names(standby)) == 3

    with standby.connect() as reader:
        assert reader.column("SELECT body FROM mq.pgsql_tmp_jobs") == ["leased", "first"]
        send(update(upgrade(old_cluster).start()), "second")
        standby.wait_for_replay(old_cluster)
        assert reader.column("SELECT body FROM mq.pgsql_tmp_jobs") == ["leased", "first", "second"]
    assert skipped_names(old_cluster) == skipped_names(standby) == []

    # These two replay from a MARK that has the old names.
    from_standby = standby.copy()
    standby.restart("kill")
    standby.wait_for_replay(old_cluster)
    for cluster in [old_cluster, standby, old_cluster.standby(), from_standby.start()]:
        assert_whole(cluster, "first", "second")


@pytest.mark.parametrize("point", ["rename_before", "rename_after"])
def test_made_by_1_0_with_a_crash_in_the_middle_of_renaming(old_cluster, point):
    create_topics(old_cluster)
    old_cluster.kill()
    upgrade(old_cluster, faults=True).arm(point, "crash")
    since = old_cluster.log_position()
    old_cluster.start(wait=False).wait_recovered(since)
    send(update(old_cluster), "second")
    assert skipped_names(old_cluster) == []
    assert_whole(old_cluster, "first", "second")
    assert_whole(old_cluster.standby(), "first", "second")
