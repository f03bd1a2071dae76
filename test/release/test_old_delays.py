"""The messages that 1.0 delayed or prepared have no index entries, and are found all the same."""

import pytest

from harness import raises, wait_until
from test_from_1_0 import upgrade

TRACE = "SELECT state FROM mq_trace('t', %s)"
INSERT = "INSERT INTO mq.t (id, body) VALUES (%s, 'again') ON CONFLICT DO NOTHING RETURNING id"


def leave_waiting_messages(cluster):
    """Returns the ids of the delayed ones, and of the prepared one."""
    with cluster.connect() as db:
        db.execute("SELECT mq_create_topic('t')")
        delayed = db.column("SELECT mq_send('t', 'later', key => n, delay => '1 h') FROM generate_series(1, 300) n")
        db.execute("BEGIN")
        prepared = db.value("SELECT mq_send('t', 'prepared', key => 'prepared', delay => '1 h')")
        db.execute("PREPARE TRANSACTION 'open'")
    return delayed, prepared


def oldest_delayed(cluster):
    return cluster.value("SELECT min(log_offset) FROM mq_pending('t')")


@pytest.mark.parametrize("stop", ["fast", "kill"])
def test_they_are_found_before_and_after_the_worker_has_indexed_them(old_cluster, stop):
    cluster = old_cluster
    delayed, prepared = leave_waiting_messages(cluster)
    before = cluster.rows("SELECT id, key, due_at FROM mq_pending('t')")
    end_of_1_0 = cluster.value("SELECT log_end FROM mq_status")
    if stop == "kill":
        cluster.kill()
    upgrade(cluster).start().execute("ALTER EXTENSION mqstore UPDATE")
    cluster.restart(stop)
    standby = cluster.standby()
    assert oldest_delayed(cluster) < end_of_1_0

    def check(cancelled):
        assert cluster.value("SELECT mq_cancel('t', %s)", [delayed[cancelled]])
        assert cluster.column(INSERT, [delayed[7]]) == []
        with cluster.connect(options="-c lock_timeout=10ms") as db, raises("55P03"):
            db.execute(INSERT, [prepared])
        standby.wait_for_replay(cluster)
        assert standby.column(TRACE, [300]) == cluster.column(TRACE, [delayed[7]]) == ["delayed"]

    assert standby.column(TRACE, [1]) == ["delayed"]
    check(cancelled=0)
    wait_until(lambda: oldest_delayed(cluster) >= end_of_1_0, "the worker to append them again")
    check(cancelled=1)
    assert cluster.rows("SELECT id, key, due_at FROM mq_pending('t')") == before[2:]
    cluster.execute("COMMIT PREPARED 'open'")
    assert cluster.value("SELECT mq_erase('t', 'prepared'::text)") == 1
    assert cluster.rows("SELECT * FROM mq_verify()") == []
