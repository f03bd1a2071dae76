"""Conditions on the body that the store tests for itself give what the server's operators give on a table."""

import json
import os
import random

import pytest
from plans import rows_read, store_scan
from psycopg import sql

from harness import raises

# In EUC_JP, the bytes of あ (A4 A2) are found astride イ◆ (A5 A4, A2 A1).
LETTERS = {"UTF8": "é€😀ã", "LATIN1": "éÃ©", "EUC_JP": "あイ◆", "SQL_ASCII": "é€"}


@pytest.fixture
def rng():
    seed = int(os.environ.get("MQSTORE_SEED", random.randrange(2**31)))
    print(f"seed {seed}")
    return random.Random(seed)


@pytest.fixture(params=LETTERS)
def encoded(request, shared_cluster):
    """A database in some encoding, and a few of its letters."""
    name = f"search_{request.param.lower()}"
    shared_cluster.execute(f"CREATE DATABASE {name} TEMPLATE template0 ENCODING '{request.param}' LOCALE 'C'")
    with shared_cluster.connect(name, client_encoding="UTF8") as db:
        db.execute("CREATE EXTENSION mqstore")
        yield db, LETTERS[request.param]
    shared_cluster.execute(f"DROP DATABASE {name} WITH (FORCE)")


def fill(db, bodies):
    """mq.t and `plain`, in which the key numbers the bodies. One more message is binary."""
    db.execute("SELECT mq_create_topic('t', 3)")
    db.execute("SELECT count(mq_send('t', body, key => n::text)) FROM unnest(%s::text[]) WITH ORDINALITY b(body, n)",
               [bodies])
    db.execute("INSERT INTO mq.t (key, body_bytes) VALUES ('binary', convert_to(%s, 'UTF8'))", [bodies[0]])
    db.execute("CREATE TABLE plain AS SELECT key, body FROM mq.t")


def matches(db, condition, value):
    """As a constant and as a value that the plan does not know, against the table. Returns how many rows."""
    def keys(table, operand):
        return db.column(f"SELECT key FROM {table} WHERE {condition.format(operand)} ORDER BY 1")

    literal = sql.Literal(value).as_string(db)
    right = keys("plain", literal)
    cast = "jsonb" if "@>" in condition else "text"
    assert keys("mq.t", literal) == right, (condition, value)
    assert keys("mq.t", f"(SELECT {literal}::{cast})") == right, (condition, value)
    return len(right)


def test_like_in_every_encoding(encoded, rng):
    db, letters = encoded
    alphabet = "aaabb%_\\" + letters
    bodies = ["".join(rng.choices(alphabet, k=rng.choice([0, 1, 2, 3, 5, 31, 33, 70]))) for _ in range(150)]
    fill(db, bodies)
    tokens = [*"aab%%__", "\\%", "\\_", "\\\\", "\\a", *letters]
    patterns = ["", "%", "%%", "_", "%_", "_%", "%_%", "%a%b" * 6 + "%", "%" + "a_" * 9 + "%", f"%{letters[0]}%"]
    patterns += [rng.choice(["%{}%", "%{}%", "{}%", "%{}", "{}"]).format(
        "".join(rng.choices(tokens, k=rng.randint(1, 6)))) for _ in range(150)]

    counts = [matches(db, "body LIKE {}", pattern) for pattern in patterns]

    assert sum(0 < count < len(bodies) for count in counts) > 40


def test_like_on_the_key(encoded, rng):
    db, letters = encoded
    keys = ["".join(rng.choices("aab" + letters, k=rng.randint(0, 4))) for _ in range(200)] + [None]
    db.execute("SELECT mq_create_topic('t', 3)")
    db.execute("INSERT INTO mq.t (key, body_bytes) SELECT k, 'a' FROM unnest(%s::text[]) k", [keys])
    db.execute("CREATE TABLE plain AS SELECT key FROM mq.t")
    patterns = ["", "%", "a", *("".join(rng.choices("aab%%_" + letters, k=rng.randint(1, 4))) for _ in range(60))]

    counts = [matches(db, condition, pattern) for pattern in patterns
              for condition in ("key LIKE {}", "key LIKE {} AND key IN ('a', 'aa', 'ab')")]

    assert sum(0 < count < len(keys) for count in counts) > 10
    scan = store_scan(db, "SELECT key FROM mq.t WHERE key LIKE 'ab%'")
    assert (scan["Access Path"], len(scan["Key Search"])) == ("full scan", 1)
    assert rows_read(scan) == sum(key.startswith("ab") for key in keys[:-1])


def test_like_follows_the_collation(db, icu):
    db.execute("CREATE COLLATION blind (provider = icu, locale = 'und-u-ks-level1', deterministic = false)")
    fill(db, ['{"name": "Élan"}', '{"name": "elan"}', '{"name": "other"}'])

    assert matches(db, 'body COLLATE "und-x-icu" LIKE {}', "%elan%") == 1
    assert matches(db, "body ILIKE {}", "%ELAN%") == 1
    assert matches(db, "body::jsonb ->> 'name' = {} COLLATE blind", "ELAN") == 2
    assert "Body Search" not in store_scan(db, "SELECT FROM mq.t WHERE body LIKE '%elan%' COLLATE blind", "COSTS")


def awkward(rng, value, may_escape):
    """JSON text for a value, with its strings and numbers written in any of the ways."""
    def letter(c):
        if may_escape(c) and rng.random() < 0.1:
            return json.dumps(c)[1:-1] if c > "\uffff" else f"\\u{ord(c):04{rng.choice('xX')}}"
        return rng.choice(["/", "\\/"]) if c == "/" else json.dumps(c, ensure_ascii=False)[1:-1]

    if isinstance(value, str):
        return f'"{"".join(map(letter, value))}"'
    if isinstance(value, dict):
        pairs = (f"{awkward(rng, k, may_escape)} :{awkward(rng, v, may_escape)}" for k, v in value.items())
        return "{" + " ,\n".join(pairs) + "}"
    if isinstance(value, list):
        return "[ " + ",".join(awkward(rng, item, may_escape) for item in value) + "]"
    return rng.choice(["100", "1e2", "1E+2"]) if value == 100 else json.dumps(value)


def test_awkward_json(encoded, rng):
    db, letters = encoded
    is_unicode = db.value("SHOW server_encoding") == "UTF8"
    leaves = ["", "plain", "a/b", 'say "hi"', "back\\slash", "\\u0041", "two\nlines", "100", "true", "{}", "-",
              f"x{letters}", 100, True, None, {}, [100], {"k": "plain"}, ["a/b", "plain"]]
    documents = [{"k": rng.choice(leaves), "a/b": {"k": rng.choice(leaves)}, "list": rng.choices(leaves, k=2)}
                 for _ in range(200)] + leaves
    fill(db, [awkward(rng, document, lambda c: is_unicode or c.isascii()) for document in documents])
    texts = [leaf if isinstance(leaf, str) else json.dumps(leaf) for leaf in leaves] + ["1e2"]

    counts = [matches(db, condition, text) for text in texts for condition in (
        "body::jsonb ->> 'k' = {}", "{} = body::json -> 'a/b' ->> 'k'", "body::jsonb #>> '{{list,1}}' = {}",
        "(body::jsonb)['list'] ->> 0 = {}")]
    counts += [matches(db, condition, json.dumps(part, ensure_ascii=False)) for leaf in leaves for condition, part in (
        ("body::jsonb @> {}", {"k": leaf}), ("{} <@ body::jsonb /* @> */", {"a/b": {"k": leaf}}),
        ("body::jsonb -> 'list' @> {}", [leaf]), ("body::jsonb @> {}", leaf))]

    assert sum(count > 0 for count in counts) > 0.8 * len(counts)


def test_only_candidates_reach_the_executor(db):
    fill(db, [json.dumps({"n": f"value-{n}-"}) for n in range(100)] + ["not JSON"])

    for condition in ("body LIKE '%e-7-%'", "body::jsonb ->> 'n' = 'value-7-'",
                      """body::jsonb @> '{"n": "value-7-"}'"""):
        scan = store_scan(db, f"SELECT key FROM mq.t WHERE {condition}")
        assert (rows_read(scan), scan["Actual Rows"], len(scan["Body Search"])) == (1, 1, 1)
        assert ("Filter" in scan) == ("jsonb" in condition)
    with raises("22025"):
        db.execute(r"SELECT FROM mq.t WHERE body LIKE '%value\'")


def test_an_exact_search_holds_on_every_path(db):
    fill(db, ["hay", "a needle", "hay", "needle"])
    with db.transaction():
        db.execute("SELECT mq_send('t', 'own hay', key => '1'), mq_send('t', 'own needle', key => '1')")
        for rest, keys in (("ORDER BY key", ["1", "2", "4"]), ("AND key IN ('1', '2', '3') ORDER BY key", ["1", "2"]),
                           ("ORDER BY log_offset DESC", ["1", "4", "2"]),
                           ("AND log_offset > 0 ORDER BY log_offset", ["2", "4"])):
            assert db.column(f"SELECT key FROM mq.t WHERE body LIKE '%needle%' {rest}") == keys
        assert db.value("SELECT count(*) FROM mq.t WHERE body LIKE '%needle%'") == 3
        assert db.execute("DELETE FROM mq.t WHERE body LIKE '%needle%'").rowcount == 3
    assert db.column("SELECT body FROM mq.t WHERE body IS NOT NULL") == ["hay", "hay", "own hay"]


def test_a_search_passes_long_stretches_with_tombstones(db):
    fill(db, [f"needle {n}" if n % 397 < 2 else f"hay {n}" for n in range(3000)])
    with db.transaction(force_rollback=True):
        db.execute("SELECT count(mq_send('t', 'needle')) FROM generate_series(1, 100)")
    for table in ("mq.t", "plain"):
        db.execute(f"DELETE FROM {table} WHERE key LIKE '%5'")
    right = db.column("SELECT key FROM plain WHERE body LIKE '%needle%' ORDER BY key::int")

    for rest in ("", "AND log_offset > 0 ORDER BY log_offset"):
        assert db.column(f"SELECT key FROM mq.t WHERE body LIKE '%needle%' {rest}") == right
    assert len(right) == 15


def test_mq_messages_searches_too(db):
    fill(db, ["hay", "a needle", "hay", "needle"])
    query = "SELECT {} FROM mq_messages('t'{}) {} WHERE body LIKE '%needle%'"

    assert rows_read(store_scan(db, query.format("key", "", ""))) == 2
    assert db.column(query.format("key", ", max_messages => 3", "")) == ["2"]
    assert db.column(query.format("ordinality", "", "WITH ORDINALITY")) == [2, 4]
