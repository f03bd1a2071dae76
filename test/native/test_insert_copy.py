"""INSERT and COPY FROM into mq.<topic> send."""

import uuid

import pytest

from harness import raises

GIVEN = "id, queue, key, extra_keys, tag, headers, body, body_bytes, sent_at"


@pytest.fixture
def db(db):
    db.execute("SELECT mq_create_topic('t', 4), mq_subscribe('t', 'g')")
    return db


def copy_in(db, columns, text, options=""):
    with db.cursor() as cursor:
        with cursor.copy(f"COPY mq.t {columns} FROM STDIN {options}") as copy:
            copy.write(text)
        return cursor.rowcount


def test_insert_is_a_send(db):
    assert db.execute("INSERT INTO mq.t (key, body) SELECT n, n FROM generate_series(1, 20) n").rowcount == 20
    db.execute("SELECT mq_send('t', n::text, key => n) FROM generate_series(1, 20) n")
    assert db.column("SELECT count(DISTINCT queue) FROM mq.t GROUP BY key") == [1] * 20
    assert db.value("SELECT count(*) FROM mq_find_key('t', 7)") == 2
    assert db.value("SELECT count(DISTINCT id) FROM mq_pull('t', 'g', 100)") == 40


def test_insert_keeps_the_given_columns_and_assigns_the_rest(db):
    db.execute("CREATE TABLE source OF mq_message")
    db.execute("""INSERT INTO source VALUES
        (gen_random_uuid(), NULL, 3, 77, 'k', '{a,b}', 'tag', '{"h": 1}', 'b', NULL, '2001-02-03', '2002-01-01', 9, 5),
        (gen_random_uuid(), 'x', 3, 77, NULL, NULL, NULL, NULL, NULL, '\\x00ff', '2101-02-03', '2002-01-01', 9, 5)""")
    db.execute("INSERT INTO mq.t SELECT * FROM source")
    assert db.rows(f"SELECT {GIVEN} FROM mq.t") == db.rows(f"SELECT {GIVEN} FROM source")
    assert db.rows("SELECT topic, queue_offset, attempt, stored_at > now() - interval '1 h' FROM mq.t") == [
        ("t", 0, 1, True), ("t", 1, 1, True)]
    assert db.value("SELECT count(*) FROM source s WHERE EXISTS (SELECT FROM mq.t WHERE id = s.id OFFSET 0)") == 2


def test_returning_gives_the_id_and_nothing_invented(db):
    returned = db.row("INSERT INTO mq.t (key, body, queue_offset) VALUES ('k', 'b', 77) RETURNING *")
    stored = db.row("SELECT * FROM mq.t")
    assert isinstance(returned.id, uuid.UUID) and returned.id.version == 7
    assert (returned.id, returned.key, returned.body) == (stored.id, "k", "b")
    assert all(early in (None, late) for early, late in zip(returned, stored)), returned


def test_insert_follows_the_transaction(db):
    with db.transaction():
        db.execute("INSERT INTO mq.t (body) VALUES ('kept')")
        with db.transaction(force_rollback=True):
            db.execute("INSERT INTO mq.t (body) VALUES ('undone')")
            copy_in(db, "(body)", "undone\n")
        assert db.rows("SELECT body, log_offset FROM mq.t") == [("kept", None)]
    assert db.column("SELECT body FROM mq.t") == ["kept"]


def test_insert_from_itself_ends(db):
    db.execute("INSERT INTO mq.t (body) VALUES ('a'), ('b')")
    assert db.execute("INSERT INTO mq.t (body) SELECT body FROM mq.t").rowcount == 2


def test_explain_sends_only_with_analyze(db):
    db.execute("EXPLAIN (VERBOSE) INSERT INTO mq.t (body) VALUES ('planned')")
    db.execute("EXPLAIN (ANALYZE) INSERT INTO mq.t (body) VALUES ('run')")
    assert db.column("SELECT body FROM mq.t") == ["run"]


def test_insert_takes_toasted_values(db):
    db.execute("""CREATE TABLE source AS SELECT repeat('compressed', 9000) AS body, repeat('k', 1000) AS key,
                  (SELECT jsonb_object_agg(n, md5(n::text)) FROM generate_series(1, 500) n) AS headers,
                  array_fill(repeat('e', 1000), '{60}') AS extra_keys""")
    db.execute("INSERT INTO mq.t (body, key, headers, extra_keys) TABLE source")
    assert db.row("SELECT body, key, headers, extra_keys FROM mq.t") == db.row("TABLE source")


@pytest.mark.parametrize("columns, values, sqlstate", [
    ("key", "'no body'", "22004"),
    ("body, body_bytes", "'a', 'b'", "22023"),
    ("body, queue", "'a', 4", "22023"),
    ("body, queue", "'a', -1", "22023"),
    ("body, headers", "'a', '[]'", "22023"),
    ("body, key", "'a', repeat('k', 1025)", "54000"),
    ("body, extra_keys", "'a', array_fill('k'::text, '{65}')", "54000"),
    ("body", "repeat('b', 4 * 1024 * 1024 + 1)", "54000"),
])
def test_insert_checks_what_send_checks(db, columns, values, sqlstate):
    with raises(sqlstate):
        db.execute(f"INSERT INTO mq.t ({columns}) VALUES ({values})")


def test_read_only_transaction(db):
    db.execute("SET default_transaction_read_only = on")
    with raises("25006"):
        db.execute("INSERT INTO mq.t (body) VALUES ('a')")
    with raises("25006"):
        copy_in(db, "(body)", "a\n")


def test_copy_from(db):
    lines = "".join(f'{n % 9},"line\n{n}"\n' for n in range(3000))
    assert copy_in(db, "(key, body)", lines, "(FORMAT csv)") == 3000
    assert db.column("SELECT body FROM mq.t WHERE key = '4' ORDER BY queue_offset") == [
        f"line\n{n}" for n in range(4, 3000, 9)]
    assert db.value("SELECT count(DISTINCT id) FROM mq.t") == 3000


def test_failed_copy_names_its_line_and_sends_nothing(db):
    with raises("22023", "line 3"):
        copy_in(db, "(queue, body)", "0\ta\n1\tb\n9\tc\n")
    assert db.rows("SELECT * FROM mq.t") == []


@pytest.mark.parametrize("format", ["text", "csv", "binary"])
def test_copy_out_and_in_again(db, format):
    db.execute("SELECT mq_create_topic('source', 4)")
    db.execute("""SELECT mq_send('source', E'a\\t\\\\.\\n"', 'k', 'tag', '{"h": null}', '{x,"y z"}'),
                         mq_send('source', '\\x00'::bytea), mq_send('source', '')""")
    with db.cursor().copy(f"COPY (TABLE mq.source) TO STDOUT (FORMAT {format})") as copy:
        data = b"".join(bytes(block) for block in copy)
    assert copy_in(db, "", data, f"(FORMAT {format})") == 3
    assert db.rows(f"SELECT {GIVEN} FROM mq.t") == db.rows(f"SELECT {GIVEN} FROM mq.source")


def test_messages_cannot_be_changed(db):
    db.execute("INSERT INTO mq.t (body) VALUES ('a')")
    with raises("0A000", "cannot update messages"):
        db.execute("UPDATE mq.t SET body = 'b'")
    assert db.column("SELECT body FROM mq.t") == ["a"]


def test_row_triggers_fire(db):
    db.execute("""
        CREATE TABLE seen (id uuid);
        CREATE FUNCTION stamp() RETURNS trigger LANGUAGE plpgsql AS $$
        BEGIN
            IF TG_WHEN = 'AFTER' THEN INSERT INTO seen VALUES (NEW.id); END IF;
            NEW.tag := 'stamped';
            RETURN CASE WHEN NEW.body <> 'skip' THEN NEW END;
        END $$;
        CREATE TRIGGER early BEFORE INSERT ON mq.t FOR EACH ROW EXECUTE FUNCTION stamp();
        CREATE TRIGGER late AFTER INSERT ON mq.t FOR EACH ROW EXECUTE FUNCTION stamp()""")
    db.execute("INSERT INTO mq.t (body) VALUES ('a'), ('skip')")
    copy_in(db, "(body)", "b\nskip\n")
    db.execute("SELECT mq_send('t', 'c')")
    assert db.rows("SELECT body, tag, seen IS NOT NULL AS seen FROM mq.t LEFT JOIN seen USING (id) ORDER BY 1") == [
        ("a", "stamped", True), ("b", "stamped", True), ("c", None, False)]
