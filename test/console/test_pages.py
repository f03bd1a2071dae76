"""The overview, topics and groups."""

from datetime import timedelta

from harness import wait_until
from mqstore_console import problems
from visiting import AWKWARD, Visitor


def test_overview(console, db, jobs):
    db.execute("SELECT mq_create_topic('quiet')")
    page = console.get()
    assert "Store open" in page.text and "Messages 10 2 topics, 1 group" in page.text and "of 256 MB" in page.text
    assert [(row[0], row[1], *row[3:7]) for row in page.rows] == [
        ("quiet", "0", "0", "0", "0", "0"), ("t", "3", "1", "3", "1", "10")]
    assert page.sample == {"sent": [["sent", 10]], "pulled": [["pulled", 7]], "lag": [["lag", 3]]}
    assert "t / g has 3 dead letters. Read the reasons" in page.text
    assert "no tax rate" in page.click("t / g").text
    assert page.click("Dead").column(0) == ["t", "quiet"]


def test_topics_come_in_pages(console, db):
    db.execute("SELECT mq_create_topic('t' || 100 + n, 1) FROM generate_series(1, 55) n")
    first = console.get()
    second = first.click("Next")
    assert first.column(0) + second.column(0) == [f"t{n}" for n in range(101, 156)] and not second.link("Next")
    assert console.get(name="T15").column(0) == [f"t{n}" for n in range(150, 156)]


def test_topic_and_group(console, db, connect, jobs):
    db.execute("SELECT mq_alter_topic('t', 'retention', '9 days'), mq_subscribe('t', 'h', retry_delays => '{90 s}')")
    member = connect(autocommit=False)
    member.execute("SELECT * FROM mq_pull('t', 'h', 1, consumer => 'box-2')")
    page = console.get().click("t")
    g, h, queue = page.rows
    assert (g[:2], g[3:6], h[:2]) == (["g", "3"], ["1", "1", "3"], ["h", "10"])
    assert queue[:4] + queue[5:] == ["0", "0", "10", "10", "h"] and "retention 9 days" in page.text
    assert page.sample["lag"] == [["g", 3], ["h", 10]] and all(age > 0 for _, age in page.sample["age"])

    page = page.click("h")
    assert f"box-2 process {member.info.backend_pid}" in page.text and "retry_delays 90 s" in page.text


def test_pending_messages_show_their_reasons(console, jobs):
    group = console.get("topics/t/groups/g")
    dead = group.click("Dead letters 3").rows
    assert dead[:2] == [["2", "declined"], ["1", "no tax rate"]]
    assert [row[3:5] for row in dead[2:]] == [["job 3", "no tax rate"], ["job 4", "declined"], ["job 5", "declined"]]
    assert group.click("Retrying 1").rows[1][3:7] == ["job 6", "timed out", "2", "in 60 min"]
    assert group.click("Leased 1").column(3) == ["job 7"]


def test_what_a_group_gets_next(console, db, jobs):
    db.execute("SELECT mq_retry('t', 'g', %s), mq_subscribe('t', 'fan', broadcast => true)", [jobs[6]])
    assert [row[3:5] for row in console.get("topics/t/groups/g").click("Next").rows] == [
        ["job 6", "2"], ["job 8", "1"], ["job 9", "1"], ["job 10", "1"]]
    db.execute("SELECT * FROM mq_pull('t', 'fan', 9, consumer => 'web-1')")
    fan = console.get("topics/t/groups/fan")
    assert "Name one" in fan.click("Next").text and fan.click("web-1").column(3) == ["job 10"]
    db.execute("SELECT mq_send('t', 'job ' || n) FROM generate_series(11, 60) n")
    assert console.get("topics/t/groups/fan/next", consumer="web-1", page=2).column(3) == ["job 60"]


def test_leases_of_an_idle_transaction_are_traced_to_it(console, db, connect, monkeypatch):
    monkeypatch.setattr(problems, "LATE", timedelta())
    monkeypatch.setattr(problems, "STUCK", timedelta())
    for topic in ("t", "Other"):
        db.execute("SELECT mq_create_topic(%(t)s), mq_subscribe(%(t)s, 'billing'), mq_subscribe(%(t)s, 'g'), "
                   "mq_send(%(t)s, 'job')", {"t": topic})
    member = connect()
    process = f"Process {member.info.backend_pid} has used the group"
    with member.transaction():
        member.execute("SELECT * FROM mq_pull('Other', 'billing', lease => '1 us')")
        assert f"pg_terminate_backend({member.info.backend_pid})" in console.get().text
        assert f"{process} and not committed" in console.get("topics/Other/groups/billing").text
        assert process not in console.get("topics/Other/groups/g").text + console.get("topics/t/groups/billing").text
    assert process not in console.get("topics/Other/groups/billing").text


def test_why_a_group_is_behind(console, db, monkeypatch):
    monkeypatch.setattr(problems, "LATE", timedelta())
    db.execute("SELECT mq_create_topic('t', 1), mq_subscribe('t', 'g', ordered => true)")
    assert "behind" not in console.get("topics/t").text
    db.execute("SELECT mq_send('t', 'b') FROM generate_series(1, 3)")
    assert "behind. Nobody is pulling." in console.get().text
    db.execute("SELECT mq_nack('t', 'g', id, '1 h') FROM mq_pull('t', 'g', 1)")
    assert "holds back its queue" in console.get().text
    assert "waits for ordered" in console.get("topics/t").column(0)[0]
    db.execute("SELECT mq_alter_group('t', 'g', 'paused', true)")
    assert "It is paused." in console.get("topics/t").text and "It is paused." in console.get("topics/t/groups/g").text


def test_a_group_at_its_limit(console, db, jobs, monkeypatch):
    monkeypatch.setattr(problems, "LATE", timedelta())
    db.execute("SELECT mq_alter_group('t', 'g', 'max_leased', 1)")
    assert console.get("topics/t").column(0)[0] == "g waits for max_leased"
    page = console.get("topics/t/groups/g")
    assert "Messages wait for its max_leased" in page.text and "max_leased 1" in page.text


def test_a_restore_that_fell_short(cluster):
    cluster.execute("SELECT mq_create_topic('t'), mq_subscribe('t', 'g'), mq_send('t', 'b')")
    cluster.execute("CREATE DATABASE copy")
    cluster.psql(cluster.run("pg_dump", "--exclude-table=mq.t").stdout, dbname="copy")
    page = Visitor(cluster.conninfo("copy")).get()
    assert "The topic t was not restored exactly" in page.text and "no topic of that name" in page.text


def test_a_broken_handler(cluster):
    cluster.execute("""SELECT mq_create_topic('t'), mq_subscribe('t', 'g');
                       CREATE FUNCTION f(mq_message) RETURNS void LANGUAGE sql AS '';
                       SELECT mq_alter_group('t', 'g', 'handler', 'f'); DROP FUNCTION f""")
    page = Visitor(cluster.conninfo()).get()
    assert "t / g has a handler that cannot be called" in page.text
    assert ["g", "public.f", "broken"] in [row[:3] for row in page.click("t").rows]


def test_messages_that_expired_unread(cluster):
    cluster.execute("""SELECT mq_create_topic('t'), mq_subscribe('t', 'g', keep_unread => false);
                       SELECT mq_alter_topic('t', 'retention', '1 s'), mq_send('t', 'a'), mq_send('t', 'b')""")
    wait_until(lambda: cluster.value("SELECT expired_unread = 2 FROM mq_expire(), mq_groups"))
    console = Visitor(cluster.conninfo())
    assert "t / g has missed 2 messages" in console.get().text
    assert "The server warns: " in console.get("topics/t/groups/g/seek", to="time", since="2020-01-01").confirm().text


def test_looking_changes_nothing_and_text_stays_text(console, db):
    names = {"n": AWKWARD}
    db.execute("SELECT mq_create_topic(%(n)s, 1), mq_subscribe(%(n)s, %(n)s), mq_create_topic('..')", names)
    db.execute("SELECT mq_subscribe(%(n)s, '.', broadcast => true)", names)
    db.execute("""SELECT mq_send(%(n)s, CASE i WHEN 1 THEN to_json(%(n)s::text)::text ELSE %(n)s END,
                                 %(n)s::text, %(n)s, jsonb_build_object(%(n)s::text, %(n)s::text), ARRAY[%(n)s::text],
                                 delay => CASE i WHEN 4 THEN interval '1 h' END) FROM generate_series(1, 4) i""", names)
    db.execute("""SELECT mq_nack(%(n)s, %(n)s, id, '0', %(n)s, dead => queue_offset = 0)
                  FROM mq_pull(%(n)s, %(n)s, 2, consumer => %(n)s)""", names)
    db.execute("SELECT * FROM mq_pull(%(n)s, '.', 1, consumer => %(n)s)", names)

    def state():
        return [db.rows(query, names) for query in (
            "SELECT consumer_group, consumer, next_offset FROM mq_offsets", "SELECT * FROM mq_pending(%(n)s)",
            "SELECT messages, messages_pulled FROM mq_topics", "SELECT paused FROM mq_groups")]

    before = state()
    pages = console.crawl()
    assert state() == before
    for words in ("Discard 1 dead letter?", "Pause this group?", "Topic ..", "Group .", f"Group {AWKWARD}", "Trace"):
        assert any(words in page.raw_text for page in pages), words
    for page in pages:
        assert not [attributes for _, attributes in page.tags if "onerror" in attributes]
        assert all(url.startswith("/") for _, url in page.links)

    dead = console.get().click(f"{AWKWARD} / {AWKWARD}")
    assert "Discarded 1 dead letter." in dead.click("Discard").confirm().text


def test_any_schema_and_session_defaults(make_cluster):
    cluster = make_cluster({"DateStyle": "German", "IntervalStyle": "iso_8601", "timezone": "Asia/Tokyo",
                            "default_transaction_isolation": "serializable"}, extension=False)
    cluster.execute('CREATE SCHEMA "My, Queue"; CREATE EXTENSION mqstore SCHEMA "My, Queue"')
    cluster.execute("""SET search_path = "My, Queue"; SELECT mq_create_topic('t'), mq_subscribe('t', 'g');
                       INSERT INTO mq.t (body, sent_at) VALUES ('b', '2020-01-02 03:04:05+00')""")
    assert any("sent_at 2020-01-02 12:04:05.000" in page.text and "times are in Asia/Tokyo" in page.text
               for page in Visitor(cluster.conninfo()).crawl())
