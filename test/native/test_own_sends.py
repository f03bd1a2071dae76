"""A statement sees what earlier statements of its transaction have sent, as it sees rows."""

import pytest

from harness import raises

READS = [
    "SELECT body FROM mq.t",
    "SELECT body FROM mq.t WHERE key = 'k' ORDER BY log_offset, sent_at",
    "SELECT body FROM mq.t WHERE key = 'k' OR key = 'other' ORDER BY log_offset, sent_at",
    "SELECT body FROM mq.t WHERE extra_keys @> '{x}' ORDER BY log_offset, sent_at",
    "SELECT body FROM mq.t WHERE tag = 'tag' AND queue = 1",
    "SELECT body FROM mq.t ORDER BY log_offset, sent_at",
    "SELECT body FROM mq.t ORDER BY stored_at",
    "SELECT body FROM mq_messages('t', tags => '{tag}')",
]
NEWEST_FIRST = [
    "SELECT body FROM mq.t ORDER BY log_offset DESC",
    "SELECT body FROM mq_find_key('t', 'k')",
    "SELECT body FROM mq_find_key('t', 'x')",
    "SELECT (mq_find_key('t', 'k')).body",
]
PAGES = [
    "SELECT body FROM mq.t ORDER BY log_offset",
    "SELECT body FROM mq.t ORDER BY queue, queue_offset",
    "SELECT body FROM mq.t WHERE log_offset > 0",
    "SELECT body FROM mq.t WHERE key = 'k' AND queue_offset >= 0",
    "SELECT body FROM mq_messages('t', 1)",
    "SELECT body FROM mq_messages('t') ORDER BY log_offset",
    "SELECT body FROM mq_pull('t', 'g')",
]


def send(db, body, more=""):
    return db.value(f"SELECT mq_send('t', %s::text, 'k', 'tag', extra_keys => '{{x,k}}', queue => 1 {more})", [body])


@pytest.fixture(autouse=True)
def topic(db):
    db.execute("SELECT mq_create_topic('t', 2), mq_create_topic('u', 2), mq_subscribe('t', 'g')")
    send(db, "old")
    db.execute("BEGIN")


def test_they_are_the_newest_and_have_no_offsets(db, connect):
    first = send(db, "a")
    db.execute("SELECT mq_send('u', 'elsewhere', 'k', 'tag')")
    send(db, "delayed", ", delay => '1 h'")
    send(db, "b")
    for query in READS:
        assert db.column(query) == ["old", "a", "b"], query
        assert connect().column(query) == ["old"], query
    for query in NEWEST_FIRST:
        assert db.column(query) == ["b", "a", "old"], query
    for query in PAGES:
        assert db.column(query) == ["old"], query
    for source in ("mq.t WHERE id = %s", "mq_find_key('t', %s)"):
        assert db.row(f"SELECT body, queue, queue_offset, stored_at, log_offset FROM {source}", [first]) == (
            "a", 1, None, None, None)
    assert db.value("SELECT count(*) FROM mq.t WHERE queue = 0 OR tag = 'other'") == 0


def test_sent_at_rises_strictly(db):
    db.execute("SELECT count(mq_send('u', n::text)) FROM generate_series(1, 20000) n")
    assert db.column("SELECT body::int FROM mq.u ORDER BY log_offset, sent_at, random()") == list(range(1, 20001))


def test_a_check_before_an_insert_holds(db):
    db.execute("""DO $$ BEGIN FOR i IN 1..3 LOOP
                      IF NOT EXISTS (SELECT FROM mq.u WHERE key = 'once') THEN
                          INSERT INTO mq.u (key, body) VALUES ('once', 'b');
                      END IF;
                  END LOOP; END $$; COMMIT""")
    assert db.value("SELECT count(*) FROM mq.u") == 1


def test_a_statement_does_not_see_its_own_changes(db):
    for expected in (2, 4, 8):
        db.execute("INSERT INTO mq.t (key, body) SELECT key, body FROM mq.t")
        assert db.value("SELECT count(*) FROM mq.t") == expected
    assert db.row("WITH gone AS (DELETE FROM mq.t RETURNING 1) "
                  "SELECT (SELECT count(*) FROM gone) AS gone, (SELECT count(*) FROM mq.t) AS seen") == (8, 8)
    assert db.value("SELECT count(*) FROM mq.t") == 0


def test_delete_takes_them_back_once_and_savepoints_undo_it(db):
    send(db, "a")
    send(db, "b")
    send(db, "delayed", ", delay => '1 h'")
    db.execute("SAVEPOINT s")
    assert sorted(db.column("DELETE FROM mq.t USING generate_series(1, 3) WHERE key = 'k' RETURNING body")) == [
        "a", "b", "old"]
    assert db.column("SELECT body FROM mq_uncommitted('t')") == ["delayed"]
    db.execute("ROLLBACK TO s; DELETE FROM mq.t WHERE body = 'a'; COMMIT")
    assert db.column("SELECT body FROM mq.t") == ["old", "b"]


@pytest.mark.parametrize("size", [1, 400_000])
@pytest.mark.parametrize("order", ["", "WHERE key = 'k'", "ORDER BY log_offset DESC"])
def test_a_cursor_keeps_its_view(db, size, order):
    """With the larger size, the buffer spills to its file between two fetches, and is then cut back."""
    for letter in "abcdef":
        send(db, letter * size)
    db.execute(f"DECLARE c CURSOR FOR SELECT left(body, 1) FROM mq.t {order}")
    seen = []
    for round_number in range(7):
        db.execute("SAVEPOINT s; DELETE FROM mq.t")
        for _ in range(4):
            send(db, "z" * (size + 8 * round_number))
        seen += db.column("FETCH 1 FROM c")
        db.execute("ROLLBACK TO s")
        send(db, "y" * (size // 3))
    assert seen + db.column("FETCH ALL FROM c") == list("fedcbao" if order else "oabcdef")


@pytest.mark.parametrize("source", ["mq.t", "mq_messages('t')"])
def test_a_cursor_first_read_among_sends_that_are_rolled_back(db, source):
    """Where the topic's first send stood at the first fetch, there is later the middle of another."""
    db.execute(f"DECLARE c CURSOR FOR SELECT body FROM {source}; SAVEPOINT s; SELECT mq_send('u', repeat('u', 300))")
    send(db, "undone")
    assert db.column("FETCH 1 FROM c") == ["old"]
    db.execute("ROLLBACK TO s")
    send(db, "x" * 5000)
    assert db.column("FETCH ALL FROM c") == []


def test_a_held_cursor_keeps_them(db):
    send(db, "a")
    db.execute("DECLARE c CURSOR WITH HOLD FOR SELECT body FROM mq.t; COMMIT")
    assert db.column("FETCH ALL FROM c") == ["old", "a"]


LOCKING_STATEMENTS = [
    "{} {}",
    "({}) {}",
    "SELECT 1; WITH m AS ({} {}) TABLE m",
    "SELECT * FROM ({} {}) s",
    "UPDATE other SET key = ({} {})",
    "INSERT INTO other {} {}",
    "CREATE TABLE copy AS {} {}",
    "DECLARE c CURSOR FOR {} {}; FETCH c",
    "COPY ({} {}) TO '/dev/null'",
    "DO $$ DECLARE b text; BEGIN b := ({} {}); END $$",
]


@pytest.mark.parametrize("clause", ["FOR UPDATE SKIP LOCKED", "FOR NO KEY UPDATE", "FOR SHARE", "FOR KEY SHARE"])
def test_rows_cannot_be_locked(db, clause):
    db.execute("CREATE TABLE other AS SELECT 'k' AS key; CREATE VIEW v AS TABLE mq.t;"
               "CREATE VIEW f AS SELECT * FROM mq_messages('t'); COMMIT")
    for source in ("mq.t", "v", "(SELECT * FROM mq.t LIMIT 1) s", "other JOIN mq.t USING (key)",
                   "mq_messages('t') LIMIT 1", "mq_find_key('t', 'k')", "f", "(TABLE f LIMIT 1) s",
                   "(public . mq_messages('t') JOIN generate_series(1, 2) ON true)"):
        for statement in LOCKING_STATEMENTS:
            with raises("0A000", "mq_pull"):
                db.execute(statement.format(f"SELECT body FROM {source}", clause))
    for statement in ["CREATE FUNCTION g() RETURNS text BEGIN ATOMIC SELECT 1; {}; END",
                      "CREATE RULE r AS ON INSERT TO other DO {}", "CREATE VIEW w AS {}"]:
        with raises("0A000", "mq_pull"):
            db.execute(statement.format(f"SELECT body FROM mq_messages('t') {clause}"))
    for statement in ["SELECT key FROM other WHERE (key IN (SELECT key FROM mq_messages('t'))) {}",
                      "WITH m AS (SELECT key FROM mq_messages('t')) SELECT key FROM other JOIN m USING (key) {}",
                      "SELECT key FROM (TABLE other LIMIT 1) o JOIN f USING (key) {}",
                      "SELECT key FROM mq_messages('t') WHERE key IN (SELECT key FROM other {})",
                      "SELECT key FROM mq_messages('t') WHERE body <> '{0}' -- {0}"]:
        assert db.column(statement.format(clause)) == ["k"]
    assert db.column("SELECT body FROM other JOIN mq.t USING (key) FOR UPDATE OF other") == ["old"]
    assert db.column(f"SELECT body FROM other JOIN mq_messages('t') USING (key) {clause}") == ["old"]
    assert db.column(f"SELECT key FROM other WHERE key IN (SELECT key FROM mq.t) {clause}") == ["k"]


@pytest.mark.parametrize("queues", [1, 7])
def test_a_copy_puts_each_key_where_later_sends_go(db, queues):
    db.execute("SELECT mq_create_topic('copy', %s)", [queues])
    db.execute("SELECT mq_send('u', 'first', n) FROM generate_series(1, 40) n")
    db.execute("SELECT mq_send('u', 'keyless', queue => 0); INSERT INTO mq.copy SELECT * FROM mq.u")
    db.execute("SELECT mq_send('copy', 'second', n) FROM generate_series(1, 40) n; COMMIT")
    assert db.row("SELECT count(*) AS sent, count(DISTINCT (key, queue)) FROM mq.copy") == (81, 41)

    # A row of the same topic, or of none, keeps the queue that it names.
    db.execute("INSERT INTO mq.u (topic, key, queue, body) "
               "SELECT topic, 'same', queue, '' FROM (VALUES ('u'), (NULL)) t(topic), generate_series(0, 1) queue")
    assert sorted(db.column("SELECT queue FROM mq.u WHERE key = 'same'")) == [0, 0, 1, 1]
