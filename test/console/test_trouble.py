"""Whatever stands in the way gets a plain explanation."""

import re
import shutil

from harness import CHECKOUT, wait_until
from mqstore_console import problems
from mqstore_console.database import Database
from visiting import Visitor

SETUP = """SELECT mq_create_topic('t'), mq_subscribe('t', 'g'), mq_send('t', 'a secret body');
           COMMIT; SELECT mq_nack('t', 'g', id, NULL, 'a secret reason', true) FROM mq_pull('t', 'g')"""


def test_bad_input(console, jobs):
    for path, status, words in [
            ("topics/nope", 404, "no topic nope"), ("topics/t/groups/nope", 404, "no group nope"),
            ("topics/~FF", 404, "no topic"), ("topics/~00", 400, "not understood"), ("nowhere", 404, "Not Found"),
            ("?page=-1", 400, "whole number"), ("?page=" + "9" * 30, 400, "whole number"),
            ("topics/t/messages?since=soon", 400, '"soon"'), ("topics/t/messages?text=%00", 400, "not understood"),
            ("topics/t/groups/g/seek", 400, "Say where"), ("topics/t/groups/g/seek?to=time&since=", 400, "Say where"),
            ("topics/t/groups/g/seek?to=offset&offset=1", 400, "needs a queue"),
            ("topics/t/groups/g/seek?to=latest&queue=1", 400, "no queue 1"),
            ("topics/t/groups/g/seek?to=latest&consumer=x", 400, "no such consumer"),
            ("topics/t/groups/g/seek?to=offset&queue=0&offset=11", 400, "from 0 to 10")]:
        assert words in console.get(path, status).text, path
    assert console.get(order="1; SELECT", page="9" * 17).rows == []


def test_missing_rights(cluster):
    cluster.execute(SETUP)
    cluster.execute("""CREATE ROLE stranger LOGIN; CREATE ROLE monitor LOGIN IN ROLE pg_monitor;
                       CREATE ROLE reader LOGIN; GRANT SELECT ON mq.t TO reader""")
    stranger, monitor, reader = (Visitor(cluster.conninfo(user=role)) for role in ("stranger", "monitor", "reader"))
    assert "no topic that you may see" in stranger.get().text
    stranger.get("topics/t", 404)

    assert "Store open" in monitor.get().text
    assert not [page.url for page in monitor.crawl(None) if "secret" in page.text]
    assert "Your role lacks a privilege" in monitor.get("topics/t/messages", 403).text

    assert "need the role pg_monitor" in reader.get().text
    pages = reader.crawl()
    assert any("a secret reason" in page.text for page in pages) and not any(page.action for page in pages)
    assert "Only the topic's owner, postgres," in reader.get("topics/t/groups/g/discard", 403).text


def test_standby(cluster):
    cluster.execute(SETUP)
    standby = cluster.standby()
    standby.wait_for_replay(cluster)
    console = Visitor(standby.conninfo())
    assert "This is a standby" in console.get().text
    pages = console.crawl()
    assert any("a secret reason" in page.text for page in pages) and not any(page.action for page in pages)
    assert "start the console on the primary" in console.get("topics/t/groups/g/pause", 409).text


def test_lost_connection_and_missing_store(cluster):
    cluster.execute(SETUP)
    console = Visitor(cluster.conninfo())
    cluster.stop()
    assert "No connection to the database" in console.get("", 503).text
    cluster.start()
    assert console.get().column(0) == ["t"]

    cluster.stop()
    shutil.rmtree(cluster.store)
    cluster.start()
    wait_until(lambda: "The store's directory is missing. Stop the server" in console.get().text)
    assert "The store is not available" in console.get("topics/t/messages", 503).text


def test_every_state_of_the_store_has_a_remedy():
    row = re.search(r"(?s)### mq_status.*?\| `state` \|(.*?)\n", (CHECKOUT / "docs/monitoring.md").read_text())[1]
    assert set(re.findall(r"`([a-z]+)`", row)) == {"absent", "open", "standby", *problems.STATES}


def test_full_store(make_cluster):
    cluster = make_cluster()
    cluster.execute(SETUP)
    cluster.configure({"mqstore.min_free_disk": "1000TB"})
    wait_until(lambda: cluster.value("SELECT state = 'full' FROM mq_status"))
    assert "The store is full, and refuses sends. Let groups" in Visitor(cluster.conninfo()).get().text


def test_memory_that_is_nearly_full_names_who_has_it(make_cluster):
    cluster = make_cluster({"mqstore.shared_memory": "16MB"})
    cluster.execute("CREATE ROLE greedy; GRANT CREATE ON SCHEMA mq TO greedy; SELECT mq_create_topic('small')")
    with cluster.connect() as db:
        db.execute("SET ROLE greedy; SELECT mq_create_topic('t' || n, 1024) FROM generate_series(1, 72) n")
    assert "The topics of greedy in postgres take" in Visitor(cluster.conninfo()).get().text


def test_no_extension(console, db):
    db.execute("DROP EXTENSION mqstore CASCADE")
    assert "does not have mqstore" in console.get("", 503).text


def test_a_locked_topic(conninfo, connect, jobs):
    connect(autocommit=False).execute("TRUNCATE mq.t")
    assert "holds a lock" in Visitor(conninfo, timeout=2).get("topics/t/messages", 503).text


def test_pages_are_read_only_and_have_a_timeout(conninfo):
    with Database(conninfo, 7).session() as session:
        assert session.row("SELECT current_setting('transaction_read_only') AS a, "
                           "current_setting('statement_timeout') AS b") == {"a": "on", "b": "7s"}
