"""Every change is confirmed first, and touches as many messages as the confirmation says."""

import pytest
from mqstore_console import changes, seek
from visiting import Visitor

GROUP = "topics/t/groups/g"


def keys(db, state):
    return sorted(db.column("SELECT key::int FROM mq_pending('t', 'g') WHERE state = %s", [state]))


def lag(db):
    return db.value("SELECT lag FROM mq_groups WHERE consumer_group = 'g'")


def test_redrive_one_and_discard_the_rest(console, db, jobs, monkeypatch):
    monkeypatch.setattr(changes, "BATCH", 1)
    question = console.get(f"{GROUP}/dead").click("Redrive")
    assert "Redrive 1 dead letter?" in question.text and keys(db, "dead") == [3, 4, 5]
    page = question.confirm()
    assert "Redrove 1 dead letter." in page.text and keys(db, "dead") == [4, 5]
    assert "Discarded 2 dead letters." in page.click("Discard all").confirm().text
    assert keys(db, "dead") == [] and keys(db, "retrying") == [3, 6]
    assert "no dead letter to redrive" in console.get(f"{GROUP}/redrive", 409).text


def test_retry_now_and_give_up(console, db, jobs):
    db.execute("SELECT mq_nack('t', 'g', %s, '1 h')", [jobs[7]])
    question = console.get(f"{GROUP}/retrying").click("Retry now")
    assert "Retry 1 retrying message?" in question.text
    page = question.confirm()
    assert db.column("SELECT key FROM mq_peek('t', 'g')") == ["6", "8", "9", "10"]
    assert "Gave up 2 retrying messages." in page.click("Give up all").confirm().text
    assert keys(db, "dead") == [3, 4, 5, 6, 7]


def test_all_means_those_that_were_counted(console, db, jobs):
    question = console.get(f"{GROUP}/discard")
    assert "Discard 3 dead letters?" in question.text
    db.execute("SELECT mq_nack('t', 'g', %s, dead => true), mq_redrive('t', 'g', %s)", [jobs[7], jobs[3]])
    assert "Discarded 2 dead letters. 1 had moved on meanwhile." in question.confirm().text
    assert keys(db, "dead") == [7] and keys(db, "retrying") == [3, 6]


def test_a_confirmation_works_once_and_not_for_long(console, db, jobs, monkeypatch):
    question = console.get(f"{GROUP}/seek", to="earliest")
    console.open(question.action, 405)
    assert lag(db) == 3
    question.confirm()
    db.execute("SELECT * FROM mq_pull('t', 'g')")
    question.confirm(409)
    monkeypatch.setattr(changes, "PLAN_SECONDS", -1)
    console.get(f"{GROUP}/seek", to="earliest").confirm(409)
    assert lag(db) == 0


def test_pause_and_resume(console, db, jobs):
    question = console.get(GROUP).click("Pause")
    assert "3 unread messages and 1 retrying message will wait" in question.text
    page = question.confirm()
    assert db.rows("SELECT FROM mq_pull('t', 'g')") == []
    page.click("Resume").confirm()
    assert db.column("SELECT key FROM mq_pull('t', 'g')") == ["8", "9", "10"]


@pytest.mark.parametrize("with_gaps", [False, True])
def test_a_seek_does_what_it_announced(console, db, with_gaps):
    db.execute("SELECT mq_create_topic('t', 2), mq_subscribe('t', 'g')")
    send = "SELECT mq_send('t', 'b', key => n, queue => n % 2) FROM generate_series(1, 10) n"
    db.execute(send)
    middle = db.value("SELECT clock_timestamp()").isoformat()
    db.execute(send)
    if with_gaps:
        db.execute("DELETE FROM mq.t WHERE key IN ('3', '4')")
    half = 8 if with_gaps else 10
    for target, repeated, skipped in [({"to": "latest"}, 0, 2 * half), ({"to": "time", "since": middle}, half, 0),
                                      ({"to": "earliest", "queue": 1}, half // 2, 0),
                                      ({"to": "offset", "queue": 0, "offset": 8}, 0, half // 2 - 2)]:
        before = lag(db)
        question = console.get(f"{GROUP}/seek", **target)
        assert f"{repeated} messages will be delivered again. {skipped} unread messages will be" in question.text
        question.confirm()
        assert len(db.rows("SELECT FROM mq_offsets o JOIN mq.t USING (queue) WHERE queue_offset >= next_offset")) == (
            before + repeated - skipped)


def test_a_seek_tells_of_pending_messages_and_of_estimates(console, db, jobs, monkeypatch):
    question = console.get(f"{GROUP}/seek", to="offset", queue=0, offset=3)
    assert "4 pending messages, with 2 dead letters among them" in question.text
    question.confirm()
    assert db.column("SELECT key FROM mq_pending('t', 'g')") == ["3"]
    db.execute("DELETE FROM mq.t WHERE key = '1'")
    monkeypatch.setattr(seek, "MAX_COUNTED", 5)
    assert "About 3 messages will be delivered again" in console.get(f"{GROUP}/seek", to="earliest").text


def test_seeking_one_broadcast_consumer(console, db):
    db.execute("SELECT mq_create_topic('t'), mq_subscribe('t', 'g', broadcast => true)")
    db.execute("SELECT mq_send('t', 'b') FROM generate_series(1, 5)")
    db.execute("SELECT FROM unnest('{a,b}'::text[]) name, mq_pull('t', 'g', consumer => name)")
    assert "10 messages will be delivered again" in console.get(f"{GROUP}/seek", to="earliest").text
    console.get(f"{GROUP}/seek", to="earliest", consumer="b").confirm()
    assert db.rows("SELECT consumer, sum(lag) FROM mq_offsets GROUP BY 1 ORDER BY 1") == [("a", 0), ("b", 5)]


def test_a_seek_does_not_wait_long_for_a_member(conninfo, db, connect, jobs):
    question = Visitor(conninfo, timeout=2).get(f"{GROUP}/seek", to="earliest")
    member = connect(autocommit=False)
    member.execute("SELECT * FROM mq_pull('t', 'g', 1)")
    assert "Another transaction holds a lock. Nothing was changed." in question.confirm(503).text
    assert lag(db) == 3
