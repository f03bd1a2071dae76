"""A statement that waits for a table's row computes it again, with the message that it was joined to."""

import pytest

from consuming import PATIENCE, blocked
from harness import raises

STATEMENTS = [
    "UPDATE notes SET n = n + 10 FROM {t} m WHERE m.ctid = place RETURNING body, n",
    "UPDATE notes SET n = n + 10 FROM {t} m WHERE m.key = name RETURNING body, n, m.ctid = place",
    "DELETE FROM notes USING {t} m WHERE m.key = name AND m.tableoid = '{t}'::regclass RETURNING body, n",
    "DELETE FROM notes WHERE place IN (SELECT ctid FROM {t} WHERE body LIKE '%m%') RETURNING name, n",
    "UPDATE notes SET n = (SELECT length(body) FROM {t} WHERE ctid = place) + n RETURNING name, n",
    "SELECT body, n FROM notes LEFT JOIN {t} m ON m.ctid = place FOR UPDATE OF notes",
    "DELETE FROM {t} WHERE ctid IN (SELECT m.ctid FROM {t} m JOIN notes ON key = name FOR UPDATE OF notes) "
    "RETURNING body",
    "DELETE FROM {t} m USING (SELECT * FROM notes FOR UPDATE) s WHERE m.ctid = place RETURNING body, n"]


def note(db, table):
    db.execute(f"DROP TABLE IF EXISTS notes;"
               f"CREATE TABLE notes AS SELECT ctid AS place, key AS name, 0 AS n FROM {table}")


def run_behind_an_update(group, peer, statement):
    """One row keeps its message, and one is turned to another."""
    peer.run = lambda: peer.db.execute(statement).fetchall()
    with group.db.transaction():
        group.db.execute("UPDATE notes SET n = 1 WHERE name = 'a'")
        group.db.execute("UPDATE notes SET (place, name) = (SELECT place, name FROM notes WHERE name = 'c') "
                         "WHERE name = 'b'")
        running = blocked(group.db, peer, "run")
    return sorted(running.result(PATIENCE), key=repr)


@pytest.mark.parametrize("statement", STATEMENTS)
def test_the_answer_is_a_tables(group, peer, statement):
    for key in "abc":
        group.send("m" + key, key=key)
    group.db.execute("CREATE TABLE model AS TABLE mq.t")
    answers = []
    for table in ("model", "mq.t"):
        note(group.db, table)
        answers.append(run_behind_an_update(group, peer, statement.format(t=table)))
    assert answers[1] == answers[0] and len(answers[0]) >= 2


def test_an_own_send_is_rechecked_too_but_has_lost_its_ctid(group, peer):
    group.db.execute("CREATE TABLE notes AS SELECT '(0,1)'::tid AS place, 'a' AS name, 0 AS n")
    statement = "UPDATE notes SET {} FROM mq.t m WHERE key = name RETURNING body, n"
    with peer.undone():
        peer.send("ma", key="a")
        assert run_behind_an_update(group, peer, statement.format("n = n + 10")) == [("ma", 11)]
    with raises("40001", "concurrent update"), peer.db.transaction():
        peer.send("ma", key="a")
        run_behind_an_update(group, peer, statement.format("place = m.ctid"))
