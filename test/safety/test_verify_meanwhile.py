"""mq_verify() passes over the files that go while it runs."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import wait_until


def clean_the_commitlog(cluster):
    cluster.configure({"mqstore.retention": "1s"})
    wait_until(lambda: cluster.value("SELECT (SELECT log_start >= 3 << 20 FROM mq_status) FROM mq_expire()"))


@pytest.mark.parametrize("how", ["SELECT mq_drop_topic('t')", "TRUNCATE mq.t"])
@pytest.mark.parametrize("point", ["verify_record", "verify_entry", "verify_block"])
def test_files_go_under_it(fault_cluster, point, how):
    cluster = fault_cluster
    db = cluster.connect()
    db.execute("SELECT mq_create_topic('t', 2), mq_alter_topic('t', 'retention', 'forever')")
    db.execute("SELECT count(mq_send('t', repeat(md5(n::text), 30), n)) FROM generate_series(1, 4000) n")
    if point == "verify_block":
        clean_the_commitlog(cluster)
    with ThreadPoolExecutor() as pool, cluster.paused(point):
        faults = pool.submit(cluster.rows, "SELECT * FROM mq_verify()")
        cluster.wait_reached(point)
        db.execute(how)
        clean_the_commitlog(cluster)
        db.execute("SELECT mq_flush()")
    assert faults.result() == []
