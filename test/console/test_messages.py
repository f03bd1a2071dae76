"""Searching, and the page of one message."""

import json
from datetime import timedelta

import pytest
from mqstore_console import formats, messages
from visiting import Visitor


def found(page, between=lambda: None):
    """The bodies on this page and on all the older ones."""
    bodies = page.column(3)
    while page.link("Older"):
        between()
        page = page.click("Older")
        bodies += page.column(3)
    return bodies


def test_search(console, db):
    db.execute("SELECT mq_create_topic('t', 4)")
    send = """SELECT mq_send('t', '<' || n || '>', key => n %% 2, tag => 'tag' || n %% 3, queue => n %% 4,
                             extra_keys => ARRAY['x' || n]) FROM generate_series(%s::int, %s) n"""
    ids = db.column(send, [0, 59])
    middle = db.value("SELECT clock_timestamp()").replace(tzinfo=None).isoformat()
    db.execute(send, [60, 159])

    def search(**wanted):
        return [int(body.strip("<>")) for body in found(console.get("topics/t/messages", **wanted))][::-1]

    assert search(key=1) == list(range(1, 160, 2))
    assert search(key="x7") == search(key=ids[7]) == [7]
    assert search(tag="tag0") == list(range(0, 160, 3))
    assert search(text="<15") == [15, *range(150, 160)]
    assert search(text="%") == search(text="_") == []
    assert search(until=middle) == list(range(60)) and search(since=middle) == list(range(60, 160))
    assert search(key=0, tag="tag0", text="2>", until=middle) == [12, 42]
    assert found(console.get("topics/t/messages"), lambda: db.execute(send, [200, 210])) == [
        f"<{n}>" for n in range(159, -1, -1)]


def test_a_search_that_runs_out_of_time_goes_on_from_there(console, db, monkeypatch):
    monkeypatch.setattr(messages, "timedelta", lambda seconds: timedelta(days=-1))
    db.execute("SELECT mq_create_topic('t'), mq_send('t', 'first needle'::bytea)")
    db.execute("SELECT mq_send('t', concat(CASE WHEN n % 50 < 2 THEN 'needle ' END, n)) FROM generate_series(1, 150) n")
    page = console.get("topics/t/messages", text="needle")
    assert "The search is not finished" in page.text
    assert found(page) == [f"needle {n}" for n in (150, 101, 100, 51, 50, 1)] + ["12 B, binary"]


def test_message_and_its_trace(console, db, jobs):
    db.execute("SELECT mq_subscribe('t', 'early'), mq_subscribe('t', 'late', start => 'latest')")
    page = console.get("topics/t/messages", key=3).click(f"…{str(jobs[3])[-8:]}")
    assert [row[:4] + row[6:7] for row in page.rows] == [
        ["early", "unread", "", "", ""], ["g", "dead", "1", "box-1", "no tax rate"], ["late", "passed", "", "", ""]]
    assert "job 3" in page.text and page.click("Download").response.data == b"job 3"
    console.get(f"topics/t/messages/{db.value('SELECT gen_random_uuid()')}", 404)


def test_a_delayed_message(console, db):
    id = db.value("SELECT mq_send('t', 'later', key => 'k', delay => '1 h') FROM mq_create_topic('t')")
    assert console.get("topics/t").click("Delayed 1").column(3) == ["later"]
    page = console.get("topics/t/messages", key="k").click(str(id))
    assert page.rows[0][:2] == ["all groups", "delayed"] and "later" in page.text


def test_messages_that_share_an_id(console, db):
    db.execute("SELECT mq_create_topic('t'); INSERT INTO mq.t (id, body) VALUES (mq_id('x'), 'a'), (mq_id('x'), 'b')")
    urls = [url for text, url in console.get("topics/t/messages").links if text.startswith("…")]
    assert [console.open(url).click("Download").response.data for url in urls] == [b"b", b"a"]


@pytest.mark.parametrize("type", ["text", "bytea"])
def test_the_largest_body(console, db, type):
    db.execute("SELECT mq_create_topic('t'); SET mqstore.max_message_size = '16MB'")
    id = db.value(f"SELECT mq_send('t', repeat('é<p>', 3200000)::{type})")
    assert len(console.get("topics/t/messages").response.data) < 10_000
    page = console.get(f"topics/t/messages/{id}")
    assert "Body 15 MB" in page.text and "only the first" in page.text and len(page.response.data) < 1_000_000
    download = page.click("Download").response
    assert download.data == "é<p>".encode() * 3200000 and download.mimetype == "application/octet-stream"


@pytest.mark.parametrize("encoding", ["SQL_ASCII", "LATIN1"])
def test_other_encodings(cluster, encoding):
    cluster.execute(f"CREATE DATABASE other TEMPLATE template0 ENCODING {encoding}")
    db = cluster.connect("other")
    db.execute("CREATE EXTENSION mqstore; SELECT mq_create_topic('é'), mq_send('é', 'x' || repeat('é', 300))")
    page = Visitor(cluster.conninfo("other")).get().click("é").click("Messages 1")
    assert page.column(3)[0].startswith("x" + "é" * 99)


def formatted(source):
    tokens = formats.json_tokens(source)
    return tokens and "".join(text for _, text in tokens)


def test_json_is_indented_and_otherwise_unchanged():
    value = {"a": [1, {"b": None}, [], {}], 'q"\\: ,{': "x \\\" ]", "": True}
    assert formatted(json.dumps(value, separators=(" ,", " :\t"))) == json.dumps(value, indent=2)
    assert formatted('{"n":1.10,"n":' + "9" * 5000 + "}") == '{\n  "n": 1.10,\n  "n": ' + "9" * 5000 + "\n}"
    assert [formatted(text) for text in ("", "{'a': 1}", "NaN", '{"a": 1', "[" * 100_000)] == [None] * 5
