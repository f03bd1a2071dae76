"""The messages that 1.0 delayed or prepared had no index entries, and get them at the conversion."""

import pytest

from harness import raises, released
from test_upgrading import update, upgrade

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


@pytest.mark.parametrize("way", ["fast", "kill", "through 1.1"])
def test_they_are_found_on_the_primary_and_on_its_standbys(old_cluster, way):
    cluster = old_cluster
    delayed, prepared = leave_waiting_messages(cluster)
    before = cluster.rows("SELECT id, key, due_at, log_offset FROM mq_pending('t')")
    early_standby = upgrade(cluster.standby()).start()
    if way == "kill":
        cluster.kill()
    elif way == "through 1.1":
        cluster.stop()
        cluster.installation = released("1.1")
        cluster.start().execute("SELECT mq_flush()")
    update(upgrade(cluster).start())
    standbys = [early_standby, cluster.standby()]

    for cancelled in range(2):
        assert cluster.value("SELECT mq_cancel('t', %s)", [delayed[cancelled]])
        assert cluster.column(INSERT, [delayed[7]]) == []
        with cluster.connect(options="-c lock_timeout=10ms") as db, raises("55P03"):
            db.execute(INSERT, [prepared])
        for standby in standbys:
            standby.wait_for_replay(cluster)
            assert standby.column(TRACE, [300]) == cluster.column(TRACE, [delayed[7]]) == ["delayed"]
        cluster.restart("kill")
    assert cluster.rows("SELECT id, key, due_at, log_offset FROM mq_pending('t')") == before[2:]
    cluster.execute("COMMIT PREPARED 'open'")
    assert cluster.value("SELECT mq_erase('t', 'prepared'::text)") == 1
    assert cluster.rows("SELECT * FROM mq_verify()") == []
