"""The manual's recipes that join mqstore to other tools, run from their page against those tools."""

import json
import struct
from pathlib import Path

import pytest
from consuming import PATIENCE, in_background
from harness import wait_until
from test_recipes import code_blocks
from test_worker_recipes import function


def require(cluster, library):
    if not Path(cluster.installation.config("--pkglibdir"), f"{library}.so").exists():
        pytest.skip(f"this server has no {library}")


@pytest.mark.extended
def test_recurring_jobs(make_cluster, clock):
    # pg_cron connects to its own server over TCP.
    cluster = make_cluster({"shared_preload_libraries": "mqstore, pg_cron"}, env=clock.env, tcp=True, start=False)
    require(cluster, "pg_cron")
    cluster.start().execute("CREATE EXTENSION mqstore")

    def stay_down_until(time, days):
        seconds = cluster.value("SELECT extract(epoch FROM current_date + %s + %s::time - localtimestamp)::float",
                                [days, time])
        cluster.stop()
        clock.step(seconds=seconds)
        cluster.start()

    def jobs_after_a_run():
        wait_until(lambda: cluster.rows("""SELECT 1 FROM cron.job_run_details
                                           WHERE status = 'succeeded' AND start_time > pg_postmaster_start_time()"""),
                   "pg_cron to run the job", 90)
        return cluster.column("SELECT tag FROM mq.recurring")

    stay_down_until("11:59:56", days=1)
    cluster.psql(*code_blocks("recipes.md", "Recurring jobs"))
    assert jobs_after_a_run() == ["report"]
    stay_down_until("23:59:56", days=0)
    assert jobs_after_a_run() == ["report"]
    stay_down_until("09:59:56", days=0)
    assert jobs_after_a_run() == ["report"] * 2

    # A job whose period is longer than the default retention.
    yearly = "SELECT send_recurring('audit', '365 days', %s)", [cluster.value("SELECT now()")]
    assert cluster.value(*yearly) and cluster.value("SELECT count(*) FROM mq_pull('recurring', 'workers')") == 3
    clock.step(days=300)
    cluster.execute("SELECT mq_expire()")
    assert cluster.value(*yearly) is None


def from_pgoutput(db, query):
    for change in db.column(query):
        if change[:1] == b"M":
            prefix, _, rest = change[10:].partition(b"\0")
            assert struct.unpack("!i", rest[:4]) == (len(rest) - 4,)
            yield prefix.decode(), json.loads(rest[4:])


def from_wal2json(db, _):
    for transaction in db.column("SELECT data::json FROM pg_logical_slot_get_changes('capture', NULL, NULL)"):
        for change in transaction["change"]:
            if change["kind"] == "message":
                yield change["prefix"], json.loads(change["content"])


@pytest.mark.parametrize("plugin, read", [("pgoutput", from_pgoutput),
                                          pytest.param("wal2json", from_wal2json, marks=pytest.mark.extended)])
def test_change_capture(make_cluster, plugin, read):
    slot, set_up, query = code_blocks("recipes.md", "Change capture")
    cluster = make_cluster({"wal_level": "logical"})
    require(cluster, plugin)
    cluster.psql(slot.replace("pgoutput", plugin) + set_up)

    # Every seventh call fails after it has written its message, and one hangs there until the server is killed.
    cluster.execute("""
        CREATE SEQUENCE calls; CREATE TABLE hang ();
        CREATE FUNCTION unreliable(m mq_message) RETURNS void LANGUAGE plpgsql AS $$ BEGIN
            PERFORM capture(m);
            IF m.body = '20' AND to_regclass('hang') IS NOT NULL THEN PERFORM pg_sleep(3600); END IF;
            IF nextval('calls') % 7 = 0 THEN RAISE 'no good'; END IF;
        END $$;
        SELECT mq_alter_group('shipments', 'capture', 'handler', 'unreliable'::text),
               mq_subscribe('shipments', 'capture', retry_delays => '{0}')""")
    cluster.execute("BEGIN; SELECT mq_send('shipments', 'undone'); ROLLBACK")
    cluster.execute("SELECT mq_send('shipments', n::text, key => n % 3) FROM generate_series(1, 30) n")
    wait_until(lambda: cluster.rows("SELECT 1 FROM pg_stat_activity WHERE wait_event = 'PgSleep'"), "the call to hang")
    cluster.execute("DROP TABLE hang")
    cluster.restart("kill")
    wait_until(lambda: cluster.value("SELECT lag + leased + retrying = 0 FROM mq_groups"), "the handler")

    captured = list(read(cluster, query))
    assert len(captured) == 30 and {prefix for prefix, _ in captured} == {"shipments"}
    for key in range(3):
        assert [int(row["body"]) for _, row in captured if row["key"] == str(key)] == [
            n for n in range(1, 31) if n % 3 == key]


def test_request_and_reply(db, connect):
    set_up, program = code_blocks("recipes.md", "Request and reply")
    db.execute(set_up)
    ask = function(program, "ask")

    def converse(caller):
        connection = connect()
        return [ask(connection, caller, f"{caller} {number}", PATIENCE) for number in range(10)]
    callers = {caller: in_background(converse, caller) for caller in "abc"}
    for caller, replies in callers.items():
        assert replies.result(PATIENCE) == [f"{caller.upper()} {number}" for number in range(10)]

    db.execute("SELECT mq_alter_group('requests', 'servers', 'paused', true)")
    with pytest.raises(TimeoutError):
        ask(db, "a", "late", 0.1)
    db.execute("SELECT mq_seek('requests', 'servers', 'earliest')")
    db.execute("SELECT mq_alter_group('requests', 'servers', 'paused', false)")
    wait_until(lambda: db.value("SELECT handled FROM mq_handlers") == 61, "every request to be handled again")
    assert db.value("SELECT count(*) FROM mq.replies") == 31
