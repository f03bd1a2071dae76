"""The store works in little address space, however large or many its files are."""

import re
from pathlib import Path

from harness import wait_until
from harness.installation import run_as_server
from mishaps import send_many
from mixed_load import MixedLoad

MB = 1 << 20
WIDE = "SELECT mq_create_topic('wide', 1024), mq_subscribe('wide', 'g')"
SCATTER = "SELECT mq_send('wide', n::text, key => n, queue => n) FROM generate_series(0, 1023) n"


def address_space(pid):
    return int(re.search(r"VmSize:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) * 1024


def mapped(pid, folder):
    return Path(f"/proc/{pid}/maps").read_text().count(f"/mqstore/{folder}/")


def limit(pid, size):
    run_as_server(["prlimit", "--pid", pid, f"--as={size}:"])


def test_default_files_and_many_queues_fit_in_less_than_one_commitlog_file(make_cluster):
    cluster = make_cluster(tiny=False, wrapper=["prlimit", f"--as={900 * MB}"])
    cluster.execute(WIDE)
    standby = cluster.standby()
    cluster.execute(SCATTER)
    cluster.execute("CHECKPOINT")
    cluster.execute(SCATTER)
    standby.wait_for_replay(cluster)
    cluster.restart("kill")
    for server in (cluster, standby):
        assert server.value("SELECT count(*) FROM mq.wide") == 2048
        assert server.column("SELECT body FROM mq_find_key('wide', 1000)") == ["1000", "1000"]
    assert cluster.value("SELECT count(*) FROM mq_pull('wide', 'g', 5000)") == 2048
    assert cluster.rows("SELECT * FROM mq_verify()") == []
    assert "Cannot allocate" not in cluster.log() + standby.log()


def test_a_process_that_runs_out_of_address_space_evicts(make_cluster):
    cluster = make_cluster({"mqstore.index_slots": 1000}, tiny=False)
    cluster.execute(WIDE)
    cluster.execute("SELECT mq_send('wide', 'first', key => 'first')")
    db = cluster.connect()
    assert db.column("SELECT body FROM mq_find_key('wide', 'first')") == ["first"]
    assert db.column("SELECT body FROM mq.wide") == ["first"]
    worker = cluster.worker_pid()
    wait_until(lambda: mapped(worker, "index") and mapped(worker, "commitlog"))
    for pid in (worker, db.info.backend_pid):
        limit(pid, address_space(pid) + 30 * MB)

    db.execute(SCATTER)
    assert db.value("SELECT count(*) FROM mq.wide") == 1025
    assert 0 < mapped(worker, "consumequeue") < 1024
    assert 0 < mapped(db.info.backend_pid, "consumequeue") < 1024
    assert cluster.value("SELECT last_error FROM mq_status") is None


def test_the_largest_messages_are_read_across_windows(make_cluster):
    cluster = make_cluster({"mqstore.max_message_size": "16MB", "mqstore.index_slots": 1000}, tiny=False)
    cluster.execute("SELECT mq_create_topic('t', 1)")
    send_many(cluster, "t", 3, size=15 * MB)
    assert cluster.column("SELECT body = rpad(key, %s) FROM mq.t", [15 * MB]) == [True] * 3
    assert cluster.rows("SELECT * FROM mq_verify()") == []


def test_nobody_keeps_a_pointer_into_a_window_that_may_be_evicted(make_cluster):
    cluster = make_cluster(faults=True, start=False)
    cluster.arm("address_space", "skip")
    cluster.start().execute("CREATE EXTENSION mqstore; SELECT mq_create_topic('filler')")
    with MixedLoad(cluster).create() as load:
        for statement in ("SELECT mq_rebuild()", "SELECT mq_expire()"):
            send_many(cluster, "filler", 300)
            load.wait_for_progress()
            cluster.execute(statement)
        assert mapped(cluster.worker_pid(), "consumequeue") <= 2
    load.check()
