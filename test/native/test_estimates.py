"""The planner is told about as many rows as there are, without ANALYZE."""

import pytest
from plans import explain

from archive.archiving import archive, create

SEND = """SELECT count(mq_send('t', 'x', key => CASE WHEN n % 3 = 0 THEN 'hot' ELSE 'k' || n % 50 END,
                               tag => 'tag' || n % 7, extra_keys => ARRAY['one' || n, 'half' || n % 2]))
          FROM generate_series(1, 6000) n"""


def assert_estimated(db, query):
    top = explain(db, query)[0]
    assert top["Actual Rows"] / 2 <= top["Plan Rows"] <= max(top["Actual Rows"], 1) * 2, query


def test_estimates(db):
    db.execute(f"SELECT mq_create_topic('t', 4); {SEND}")
    db.execute("CREATE TABLE few AS SELECT 'k' || n AS key FROM generate_series(1, 5) n; ANALYZE few")
    for condition in ("key = 'hot'", "key = 'k7'", "key = 'none'", "key IN ('hot', 'k7')", "key = (SELECT 'k7')",
                      "extra_keys @> '{one7}'", "extra_keys @> '{half1}'", "tag = (SELECT 'tag1')"):
        assert_estimated(db, f"SELECT * FROM mq.t WHERE {condition}")
    for column in ("key", "tag", "queue", "id"):
        assert_estimated(db, f"SELECT DISTINCT {column} FROM mq.t")
    assert_estimated(db, "SELECT * FROM few JOIN mq.t USING (key)")
    for arguments in ("", ", queue => 1", ", tags => '{tag1}'", ", max_messages => 17", ", since => now() + '1 day'"):
        assert_estimated(db, f"SELECT * FROM mq_messages('t'{arguments})")

    db.execute("SELECT count(mq_send('t', 'x', key => 'unique' || n)) FROM generate_series(1, 30000) n")
    assert explain(db, "SELECT DISTINCT key FROM mq.t", "COSTS")[0]["Plan Rows"] > 3000


def test_estimates_of_archived_keys(cluster):
    db = cluster.connect()
    create(db)
    db.execute(SEND)
    archive(db)
    for condition in ("key = 'hot'", "extra_keys @> '{one7}'"):
        assert_estimated(db, f"SELECT * FROM mq.t WHERE {condition}")


@pytest.mark.parametrize("arguments", ["'absent'", "NULL", "'t', queue => -1", "'t', max_messages => -1"])
def test_bad_arguments_are_left_to_the_call(db, arguments):
    db.execute("SELECT mq_create_topic('t')")
    assert explain(db, f"SELECT * FROM mq_messages({arguments})", "COSTS")[0]["Node Type"] == "Custom Scan"
