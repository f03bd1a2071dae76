"""The code of docs/retention.md, and the recipes that rest on it."""

import re

from archiving import alter, archive
from harness import raises
from native.test_manual import blocks, page, run_page
from segment_file import files_with


def test_erasure_an_event_store_and_the_latest_value_for_each_key(cluster):
    run_page(cluster, "docs/retention.md")
    for recipe in ["Forgetting a person", "An event store", "The latest value for each key"]:
        cluster.psql(*blocks(page("docs/recipes.md", recipe)))
    db = cluster.connect()
    assert db.column("SELECT body FROM mq.mail UNION SELECT body FROM mq_pending('mail')") == ["Welcome, Bo"]
    assert files_with(cluster.store, "customer-7") == []
    for _ in ["as sent", "compacted and archived"]:
        assert db.rows("TABLE account_7") == [("deposited", 100), ("withdrawn", 70)]
        assert db.rows("TABLE latest_prices") == [("tea", "12.50")]
        alter(db, "prices", compact_after="0")
        archive(db)
    assert db.value("SELECT count(*) FROM mq.prices") == 1


def test_forgetting_a_person_skips_no_topic(cluster):
    erase = re.search(r"(?m)^SELECT .*mq_erase.*", page("docs/recipes.md"))[0]
    cluster.execute("""SELECT mq_create_topic('mine'), mq_create_topic('hidden');
                       CREATE ROLE clerk LOGIN; GRANT ALL ON mq.mine TO clerk""")
    with raises("42501", "hidden"):
        cluster.connect(user="clerk").execute(erase)
