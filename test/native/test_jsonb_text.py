"""A jsonb body is stored as the text that the server prints for it, byte for byte."""

import json
import os
import random

import psycopg
import pytest

from harness import raises

PLAIN = "abcXYZ019 !#[]/{}:,\x7f"
ESCAPED = '"\\' + "".join(map(chr, range(1, 32)))
WIDE = "\x80é¢\u071c订\u2028\ufeff😀\U0010ffff"
# All that a server can have. The quick ones are a multibyte one, a single-byte one, and none.
ENCODINGS = ["EUC_JP", "LATIN1", "SQL_ASCII"] + [pytest.param(name, marks=pytest.mark.extended) for name in [
    "UTF8", "EUC_CN", "EUC_KR", "EUC_TW", "EUC_JIS_2004", "MULE_INTERNAL", "KOI8R", "KOI8U", "WIN866", "WIN874",
    *(f"LATIN{n}" for n in range(2, 11)), *(f"WIN{n}" for n in range(1250, 1259)),
    *(f"ISO_8859_{n}" for n in range(5, 9))]]


@pytest.fixture
def rng():
    seed = int(os.environ.get("MQSTORE_SEED", random.randrange(2**32)))
    print(f"MQSTORE_SEED={seed}")
    return random.Random(seed)


def check(db, query, params=None):
    """Sends the query's documents, and returns how many there were."""
    db.execute("SELECT mq_create_topic('t', 1); CREATE TABLE documents (n serial, doc jsonb)")
    count = db.execute(f"INSERT INTO documents (doc) {query}", params).rowcount
    db.execute("SELECT mq_send('t', doc, key => n) FROM documents")
    assert db.value("SELECT count(*) FROM mq.t") == count > 0
    assert db.rows("SELECT left(doc::text, 2000) AS wanted, left(body, 2000) AS found "
                   "FROM documents FULL JOIN mq.t ON key::int = n "
                   "WHERE textsend(body) IS DISTINCT FROM textsend(doc::text) LIMIT 1") == []
    return count


def check_texts(db, texts):
    assert check(db, "SELECT unnest(%s::text[])::jsonb", [texts]) == len(texts)


def some_string(rng):
    length = rng.choice([rng.randrange(6), rng.randrange(20), rng.randrange(70), rng.randrange(13, 19)])
    alphabet = rng.choice([PLAIN, PLAIN, PLAIN * 20 + ESCAPED, PLAIN + WIDE, PLAIN + WIDE + ESCAPED, ESCAPED])
    return json.dumps("".join(rng.choices(alphabet, k=length)), ensure_ascii=False)


def some_number(rng):
    def digits():
        return "".join(rng.choices(rng.choice(["0123456789", "0000001", "09"]), k=rng.randint(1, rng.choice([5, 70]))))

    return (rng.choice(["", "-"]) + rng.choice(["0", str(int(digits()))]) + rng.choice(["", f".{digits()}"])
            + rng.choice(["", "", f"e{rng.randint(-70, 70)}", f"e{rng.randint(-300, 300)}"]))


def some_value(rng, depth):
    kind = rng.randrange(6 if depth > 0 else 3)
    if kind < 3:
        return [some_string, some_number, lambda _: rng.choice(["null", "true", "false"])][kind](rng)
    # Every 32nd entry of a container is stored in another way.
    count = rng.choice([rng.randrange(5)] * 6 + [rng.randrange(14, 70)])
    values = [some_value(rng, depth - 1 - count // 10) for _ in range(count)]
    if kind == 3:
        return f"[{','.join(values)}]"
    return "{" + ",".join(f"{some_string(rng)}:{value}" for value in values) + "}"


def test_random_documents(db, rng):
    check_texts(db, [some_value(rng, rng.randrange(6)) for _ in range(int(os.environ.get("MQSTORE_DOCUMENTS", 3000)))])


def test_scalars_and_empty_containers(db):
    values = ["null", "true", "false", '""', "0", "-0", "-0.00", "0e5", "0e-70", "1e131071", "-1e-16383", "[]", "{}"]
    check_texts(db, [form % value for value in values for form in ("%s", "[%s]", '{"": %s}', '["a", [%s], {}]')])


def test_every_digit_weight_and_scale(db):
    check(db, """SELECT jsonb_build_array(n, -n, n * 0.0001) FROM generate_series(0, 10001) n
                 UNION ALL
                 SELECT jsonb_agg(round(('-1234.50006e' || power)::numeric, scale))
                 FROM generate_series(-70, 70) power, generate_series(0, 66) scale GROUP BY power""")


def test_every_ascii_byte_at_every_place_of_a_string(db):
    check(db, """SELECT doc FROM generate_series(1, 127) code, generate_series(0, 33) before,
                      unnest('{0, 1, 17}'::int[]) after, concat(repeat('a', before), chr(code), repeat('z', after)) s,
                      unnest(ARRAY[to_jsonb(s), jsonb_build_object(s, repeat('"', 16))]) doc""")


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_characters_of_an_encoding(shared_cluster, encoding):
    candidates = [bytes([byte]) for byte in range(1, 256)] + [bytes.fromhex(sample) for sample in (
        "a1a2", "b0dc", "c3a2", "dca2", "fefe", "81a2", "8ea2", "8fa2dc", "92a2dc", "8ea2a2dc", "e2809c")]
    shared_cluster.execute(f"CREATE DATABASE printed TEMPLATE template0 ENCODING '{encoding}' LOCALE 'C'")
    try:
        with shared_cluster.connect("printed", client_encoding="SQL_ASCII") as db:
            db.execute(f"""
                CREATE EXTENSION mqstore;
                CREATE FUNCTION if_valid(bytea) RETURNS text LANGUAGE plpgsql AS $$
                BEGIN RETURN convert_from($1, '{encoding}');
                EXCEPTION WHEN character_not_in_repertoire THEN RETURN NULL; END $$""")
            assert check(db, """SELECT jsonb_build_object(c, repeat(c, 40), 'mixed', repeat(c || '"\\' || c, 9))
                                FROM unnest(%s::bytea[]) b, if_valid(b) c WHERE c IS NOT NULL""", [candidates]) > 127
    finally:
        shared_cluster.execute("DROP DATABASE printed")


def test_compressed_and_toasted_documents(db):
    check(db, """SELECT jsonb_agg(md5(n::text)) FROM generate_series(1, 100000) n
                 UNION ALL SELECT jsonb_object_agg(n, n) FROM generate_series(1, 100000) n
                 UNION ALL SELECT to_jsonb(repeat(E'\\x01', 600000))
                 UNION ALL SELECT to_jsonb(repeat('a', 10000))""")
    assert db.value("SELECT pg_relation_size(reltoastrelid) FROM pg_class WHERE relname = 'documents'") > 0


@pytest.mark.parametrize("opening, closing", [("[", "]"), ('{"a":', "}")])
def test_deep_nesting_is_printed_or_refused(db, opening, closing):
    check_texts(db, [opening * 3000 + "1" + closing * 3000])
    db.execute("SET max_stack_depth = '100kB'")
    with pytest.raises(psycopg.errors.StatementTooComplex):
        db.execute("SELECT mq_send('t', doc) FROM documents")
    assert db.value("SELECT count(*) FROM mq.t") == 1


def test_the_limit_is_on_the_text(db, rng):
    db.execute("SELECT mq_create_topic('t', 1)")
    for text in ["[[[[[[[[{}]]]]]]]]", '"\\u0001\\u0001"', "1e200", *(some_value(rng, 3) for _ in range(100))]:
        length = db.value("SELECT octet_length(%s::jsonb::text)", [text])
        db.execute(f"SET mqstore.max_message_size = {length}")
        db.execute("SELECT mq_send('t', %s::jsonb)", [text])
        for limit in {length - 1, length // 2, 1} - {0, length}:
            db.execute(f"SET mqstore.max_message_size = {limit}")
            with raises("54000", "max_message_size"):
                db.execute("SELECT mq_send('t', %s::jsonb)", [text])
    assert db.value("SELECT count(*) FROM mq.t") == 103


def test_a_small_document_with_gigabytes_of_text_is_refused_at_the_limit(db):
    db.execute("SELECT mq_create_topic('t', 1)")
    with raises("54000", "max_message_size"):
        db.execute("SELECT mq_send('t', jsonb_agg('1e131071'::jsonb)) FROM generate_series(1, 50000)")
