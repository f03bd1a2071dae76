"""A streaming standby has the same messages at the same offsets."""

from core_helpers import create_topic, send_numbers
from harness import Ledger, raises


def test_standby_matches_the_primary(cluster):
    before_the_store = cluster.standby()
    with Ledger(cluster, pause=0.001).create() as ledger:
        ledger.wait_for_progress(100)
        under_load = cluster.standby()
        ledger.wait_for_progress(200)
    entries = ledger.check(drain=False)
    # A standby learns the bookmarks from the worker's next verdict, and this waits for that.
    cluster.execute("SELECT mq_expire()")
    for standby in (before_the_store, under_load):
        standby.wait_for_replay(cluster)
        assert ledger.check(standby) == entries
        assert ledger.offsets(standby) == ledger.offsets(cluster)


def test_standby_refuses_to_send_and_pull(cluster):
    create_topic(cluster)
    send_numbers(cluster, 1, 3)
    standby = cluster.standby()
    for call in ("mq_send('t', 'x')", "mq_pull('t', 'g')", "mq_create_topic('u')", "mq_subscribe('t', 'h')"):
        with raises("25006"):
            standby.execute(f"SELECT {call}")
    assert standby.value("SELECT count(*) FROM mq.t") == 3
