"""A huge name or setting gets a refusal that quotes its start, and a duration needs a unit."""

import re
from pathlib import Path

import pytest

from harness import raises

NIL = "'00000000-0000-0000-0000-000000000000'"

NAMES = [
    "mq_create_topic(x)", "mq_drop_topic(x)", "mq_send(x, 'b')", "mq_send_once(x, 'k', 'b')", "mq_messages(x)",
    "mq_find_key(x, 1)", "mq_erase(x, 1)", "mq_trace(x, 1)", "mq_uncommitted(x)", "mq_subscribe(x, 'g')",
    "mq_subscribe('t', x)", "mq_unsubscribe('t', x)", "mq_pull(x, 'g')", "mq_pull('t', x)", "mq_pending('t', x)",
    "mq_pull('t', 'g', consumer => x)", "mq_wait('t', x, '0')", "mq_wait('t', 'g', '0', x)", f"mq_ack(x, 'g', {NIL})",
    f"mq_ack('t', x, {NIL})", "mq_drop_consumer('t', 'g', x)", "mq_seek('t', 'g', 'latest', consumer => x)"]
SETTINGS = [
    "mq_alter_topic('t', x, 1)", "mq_alter_topic('t', 'retention', x)", "mq_alter_topic('t', 'max_bytes', x)",
    "mq_alter_group('t', 'g', x, 1)", "mq_subscribe('t', 'g', start => x)", "mq_seek('t', 'g', x)",
    *(f"mq_alter_group('t', 'g', '{name}', x)" for name in ("filter", "tags", "paused", "batch", "handler", "start",
                                                            "retry_delays", "handler_timeout"))]


@pytest.fixture(autouse=True)
def group(db):
    db.execute("SELECT mq_create_topic('t'), mq_subscribe('t', 'g')")


def peak_kb(db):
    return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{db.info.backend_pid}/status").read_text())[1])


@pytest.mark.parametrize("characters", [5_000, 25_000_000])
def test_it_is_neither_unpacked_nor_echoed(db, connect, characters):
    db.execute("CREATE TABLE huge AS SELECT 'start' || repeat('é', %s) AS x", [characters])
    db = connect()
    for calls, sqlstate in ((NAMES, "42622"), (SETTINGS, "22023")):
        for call in calls:
            with raises(sqlstate, "starté" if characters > 1_000_000 else "") as caught:
                db.execute(f"SELECT {call} FROM huge")
            assert len(str(caught.error)) < 500, call
    assert peak_kb(db) < 50_000


def test_nor_is_it_in_a_list_an_option_or_a_call(db):
    huge = "'start' || repeat('x', 2000000)"
    for sqlstate, statement in [
            ("42622", f"SELECT mq_wait_any(ARRAY[{huge}], 'g', '0')"),
            ("42622", f"CALL mq_consume('t', 'g', {huge})"),
            ("22023", f"SELECT mq_subscribe('t', 'g', tags => ARRAY[{huge}])"),
            ("22023", f"SELECT mq_subscribe('t', 'g', filter => to_json({huge})::text::jsonpath)"),
            ("22023", "SELECT mq_subscribe('t', 'g', filter => to_json(repeat('x', 9000))::text::jsonpath)"),
            ("22023", f"UPDATE mq_group_settings SET handler = {huge}"),
            ("22023", f"ALTER FOREIGN TABLE mq.t OPTIONS (retention '{'1' * 9000}')"),
            ("22023", f"CREATE FOREIGN TABLE mq.u () SERVER mqstore OPTIONS (queues '{'1' * 9000}')"),
            ("22023", "SELECT mq_send('t', 'b', key => (repeat('1', 9000) || '.5')::numeric)")]:
        with raises(sqlstate) as caught:
            db.execute(statement)
        assert len(str(caught.error)) < 500, statement[:60]


@pytest.mark.parametrize("number", ["2", "2.5", "'2'::text", "' +2 '::text", "'@ 2'::text"])
def test_a_bare_number_is_no_duration(db, number):
    text = db.value(f"SELECT ({number})::text")
    for statement in [
            *(f"SELECT mq_alter_topic('t', '{name}', {number})"
              for name in ("retention", "max_retention", "compact_after")),
            f"ALTER FOREIGN TABLE mq.t OPTIONS (retention '{text}')",
            f"CREATE FOREIGN TABLE mq.u () SERVER mqstore OPTIONS (retention '{text}')",
            f"SELECT mq_alter_group('t', 'g', 'handler_timeout', {number})",
            f"""SELECT mq_alter_group('t', 'g', 'retry_delays', '{{1 s,"{text}"}}'::text)"""]:
        with raises("22023", "has no unit"):
            db.execute(statement)


def test_zero_a_size_and_every_style_of_interval_need_no_more(db):
    db.execute("""SELECT mq_alter_topic('t', 'compact_after', 0), mq_alter_topic('t', 'max_bytes', 1000000),
                         mq_alter_group('t', 'g', 'retry_delays', '{0,1s}'::text)""")
    for style in ("postgres", "postgres_verbose", "sql_standard", "iso_8601"):
        db.execute(f"SET intervalstyle = {style}")
        db.execute("""SELECT mq_alter_topic('t', 'retention', i), mq_alter_group('t', 'g', 'handler_timeout', i)
                      FROM unnest('{2 s,2 days,1 year}'::interval[]) i""")
