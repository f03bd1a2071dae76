"""Seeded statements, each in two spellings: for the topic mq.t, and for the table that models it.

A statement returns one text column. A way runs one spelling, and returns its rows; so any statement can go
through any way that PostgreSQL allows for it. To cover more, add a function under @statement or @way.
"""

import hashlib
from typing import NamedTuple

SCHEMA = """
SELECT mq_create_topic('t', 3);
CREATE TABLE model (id uuid DEFAULT gen_random_uuid(), key text, extra_keys text[], tag text, body text,
                    sent_at timestamptz DEFAULT clock_timestamp(), sender xid8 DEFAULT pg_current_xact_id());
CREATE TABLE keys AS SELECT 'k' || n AS key FROM generate_series(0, 2) n;
ANALYZE keys;

-- What a page shows: no sends of the open transaction.
CREATE VIEW model_page AS SELECT * FROM model WHERE sender IS DISTINCT FROM pg_current_xact_id_if_assigned();

-- Pulls have a topic of their own, with one queue so that their order is known, and more than they will take.
SELECT mq_create_topic('p', 1), mq_subscribe('p', 'plain'), mq_subscribe('p', 'leased');
CREATE TABLE backlog (n int PRIMARY KEY, read_by text[] DEFAULT '{}');
INSERT INTO backlog SELECT n FROM generate_series(1, 3000) n WHERE mq_send('p', n::text) IS NOT NULL;
CREATE FUNCTION take(reader text, count int) RETURNS TABLE (body text) LANGUAGE plpgsql AS $$ BEGIN
    RETURN QUERY UPDATE backlog SET read_by = read_by || reader
    WHERE n = ANY (ARRAY(SELECT n FROM backlog WHERE reader <> ALL (read_by) ORDER BY n LIMIT count)) RETURNING n::text;
END $$;
"""


class Statement(NamedTuple):
    topic: str
    table: str
    writes: bool = False

    # One spelling goes by the moment at which it is read, and not by its snapshot, so no cursor may hold it.
    needs_now: bool = False


def both(text, **kind):
    return Statement(text.replace("{t}", "mq.t"), text.replace("{t}", "model"), **kind)


STATEMENTS = []
WAYS = []


def statement(weight):
    def add(function):
        STATEMENTS.extend([function] * weight)
        return function
    return add


def way(allows=lambda _: True):
    def add(function):
        WAYS.append((function, allows))
        return function
    return add


def key(rng):
    return f"'k{rng.randrange(4)}'"


def condition(rng):
    return rng.choice([
        "true", f"key = {key(rng)}", f"key IN ({key(rng)}, NULL, {key(rng)})", f"key = {key(rng)} OR key = {key(rng)}",
        f"key = {key(rng)} OR tag = 't0'", "key IS NULL", f"tag = 't{rng.randrange(2)}'",
        f"extra_keys @> ARRAY[{key(rng)}]", f"extra_keys @> ARRAY[{key(rng)}, 'x']", "extra_keys @> '{}'",
        f"{key(rng)} = ANY (extra_keys)", f"id = mq_id({key(rng)})", f"body LIKE '%{rng.randrange(10)}%'",
        "key IN (TABLE keys)", "key NOT IN (TABLE keys)"])


def new_rows(rng):
    return f"""(SELECT nullif('k' || (n + {rng.randrange(5)}) % 5, 'k4') AS key, 't' || n % 2 AS tag,
                       CASE WHEN n % 3 = 1 THEN ARRAY[{key(rng)}, 'x'] END AS extra_keys,
                       (n * {rng.randint(1, 9)})::text AS body
                FROM generate_series(1, {rng.choice([1, 1, 7])}) n) new"""


@statement(2)
def insert(rng):
    return both(f"INSERT INTO {{t}} (key, tag, extra_keys, body) SELECT * FROM {new_rows(rng)} RETURNING body",
                writes=True)


@statement(2)
def send(rng):
    rows = new_rows(rng)
    return Statement(f"SELECT body FROM {rows} WHERE mq_send('t', body, key, tag, NULL, extra_keys) IS NOT NULL",
                     f"INSERT INTO model (key, tag, extra_keys, body) SELECT * FROM {rows} RETURNING body", True)


@statement(1)
def send_once(rng):
    name = key(rng)
    return Statement(f"SELECT 'once' WHERE mq_send_once('t', {name}, 'once') IS NOT NULL",
                     f"""INSERT INTO model (id, body) SELECT mq_id({name}), 'once'
                         WHERE NOT EXISTS (SELECT FROM model WHERE id = mq_id({name})) RETURNING body""", True)


@statement(1)
def insert_from_itself(rng):
    return both(rng.choice([
        f"INSERT INTO {{t}} (key, body) SELECT key, 'copy' FROM {{t}} WHERE {condition(rng)} "
        "ORDER BY key LIMIT 4 RETURNING key",
        "INSERT INTO {t} (key, body) SELECT key, 'first' FROM keys k "
        "WHERE NOT EXISTS (SELECT FROM {t} m WHERE m.key = k.key) RETURNING key"]), writes=True)


@statement(2)
def delete(rng):
    return both(rng.choice([
        f"DELETE FROM {{t}} WHERE ({condition(rng)}) AND ({condition(rng)}) RETURNING body",
        "DELETE FROM {t} m USING keys k, generate_series(1, 2) WHERE m.key = k.key AND tag = 't1' RETURNING body",
        f"DELETE FROM {{t}} WHERE ctid IN (SELECT ctid FROM {{t}} WHERE {condition(rng)}) RETURNING body",
        "DELETE FROM {t} a WHERE EXISTS (SELECT FROM {t} b WHERE b.key = a.key AND b.body > a.body) RETURNING body"]),
        writes=True)


@statement(1)
def erase(rng):
    name = key(rng)
    return Statement(f"SELECT 'gone' FROM generate_series(1, mq_erase('t', {name}::text))",
                     f"DELETE FROM model WHERE key = {name} OR {name} = ANY (extra_keys) RETURNING 'gone'", True)


@statement(6)
def read(rng):
    where = condition(rng)
    return both(rng.choice([
        f"SELECT concat_ws(' ', key, tag, extra_keys, body) FROM {{t}} WHERE {where}",
        f"SELECT count(*)::text FROM {{t}} WHERE {where}",
        f"SELECT concat(tag, ' ', count(*), ' ', max(body)) FROM {{t}} WHERE {where} GROUP BY tag",
        f"SELECT body FROM {{t}} WHERE {where} ORDER BY body DESC LIMIT 3",
        "SELECT count(DISTINCT ctid)::text FROM {t}",
        "SELECT concat(key, ' ', body) FROM keys LEFT JOIN {t} USING (key)",
        f"SELECT count(*)::text FROM (SELECT key FROM {{t}} WHERE {where}) a JOIN {{t}} b USING (key)",
        "SELECT (SELECT count(*) FROM {t} m WHERE m.key = k.key)::text FROM keys k"]))


@statement(2)
def read_by_function(rng):
    name = key(rng)
    return rng.choice([
        Statement("SELECT body FROM mq_messages('t')", "SELECT body FROM model"),
        Statement("SELECT body FROM mq_messages('t', tags => '{t1}')", "SELECT body FROM model WHERE tag = 't1'"),
        Statement("SELECT body FROM mq.t ORDER BY log_offset DESC", "SELECT body FROM model"),
        Statement(f"SELECT body FROM mq_find_key('t', {name}::text, max_messages => NULL)",
                  f"SELECT body FROM model WHERE key = {name} OR {name} = ANY (extra_keys)")])


@statement(2)
def page(rng):
    where = condition(rng)
    source = rng.choice(["mq.t", "mq_messages('t')"])
    bound = rng.choice(["log_offset > 0", "queue_offset >= 0"])
    order = rng.choice(["", "ORDER BY log_offset", "ORDER BY log_offset DESC"])
    return Statement(f"SELECT body FROM {source} WHERE {bound} AND ({where}) {order}",
                     f"SELECT body FROM model_page WHERE {where}", needs_now=True)


def pull_of(rng, count):
    """A call of mq_pull or mq_next, and the start of the call of take() for the same group."""
    return rng.choice([(f"mq_pull('p', 'plain', {count})", "take('plain'"),
                       (f"mq_pull('p', 'leased', {count}, '1 h')", "take('leased'"),
                       (f"mq_next('p', 'leased', '1 h', max_messages => {count})", "take('leased'")])


@statement(5)
def pull(rng):
    """It consumes the rows that its statement reads, and no others."""
    count, limit = rng.randint(1, 6), rng.randint(0, 3)
    call, take = pull_of(rng, count)
    text, rows_read = rng.choice([
        ("SELECT body FROM {p}", count),
        (f"SELECT body FROM {{p}} LIMIT {limit}", min(count, limit)),
        ("SELECT 'some' WHERE EXISTS (SELECT FROM {p})", 1),
        ("SELECT body FROM {p} WHERE body::int % 2 = 0", count),
        ("SELECT body FROM {p} ORDER BY body DESC LIMIT 1", count),
        ("SELECT keys.key || body FROM keys LEFT JOIN {p} m ON true", count),
        ("SELECT (SELECT count(*) FROM {p} m WHERE m.body <> keys.key)::text FROM keys", count)])
    if rng.random() < 0.15:
        return Statement(f"SELECT (m).body FROM (SELECT {call} AS m LIMIT {limit}) s",
                         f"SELECT body FROM {take}, {min(count, limit)})", True)
    return Statement(text.replace("{p}", call), text.replace("{p}", f"{take}, {rows_read})"), True)


@statement(1)
def delete_from_backlog(rng):
    rest = rng.randrange(150)
    return Statement(f"DELETE FROM mq.p WHERE queue_offset < 900 AND body::int % 150 = {rest} RETURNING body",
                     f"DELETE FROM backlog WHERE n <= 900 AND n % 150 = {rest} RETURNING n::text", True)


@statement(1)
def lag(rng):
    group = rng.choice(["plain", "leased"])
    return Statement(f"SELECT lag::text FROM mq_groups WHERE consumer_group = '{group}'",
                     f"SELECT count(*)::text FROM backlog WHERE '{group}' <> ALL (read_by)", needs_now=True)


def name_of(text):
    return "x" + hashlib.md5(text.encode()).hexdigest()[:12]


def function(db, language, body, options=""):
    """Kept while the transaction that made it is, so that its cached plans are used again."""
    name = name_of(language + body + options)
    if not db.value("SELECT to_regproc(%s) IS NOT NULL", [name]):
        db.execute(f"CREATE FUNCTION {name}() RETURNS SETOF text LANGUAGE {language} {options} AS $f$ {body} $f$")
    return name


@way()
def plainly(db, sql):
    return db.column(sql)


@way()
def prepared(db, sql):
    if not db.value("SELECT count(*) FROM pg_prepared_statements WHERE name = %s", [name_of(sql)]):
        db.execute(f"PREPARE {name_of(sql)} AS {sql}")
    return db.column(f"EXECUTE {name_of(sql)}")


@way()
def in_a_cte(db, sql):
    return db.column(f"WITH w AS MATERIALIZED ({sql}) TABLE w")


@way(lambda statement: not statement.writes)
def in_a_view(db, sql):
    db.execute(f"CREATE OR REPLACE VIEW {name_of(sql)} (line) AS {sql}")
    return db.column(f"TABLE {name_of(sql)}")


@way()
def in_an_sql_function(db, sql):
    return db.column(f"SELECT * FROM {function(db, 'sql', sql)}()")


@way(lambda statement: not statement.writes)
def in_a_stable_function(db, sql):
    return db.column(f"SELECT * FROM {function(db, 'sql', sql, 'STABLE')}()")


@way()
def twice_in_plpgsql(db, sql):
    body = f"BEGIN RETURN QUERY {sql}; RETURN QUERY {sql}; END"
    return db.column(f"SELECT * FROM {function(db, 'plpgsql', body)}()")


@way()
def in_a_block_that_fails_and_again(db, sql):
    body = f"""DECLARE line text; BEGIN
                   BEGIN FOR line IN {sql} LOOP RETURN NEXT line; END LOOP; RAISE division_by_zero;
                   EXCEPTION WHEN division_by_zero THEN END;
                   RETURN QUERY {sql};
               END"""
    return db.column(f"SELECT * FROM {function(db, 'plpgsql', body)}()")


def in_a_procedure(db, steps):
    """Each step is a statement's spelling, or COMMIT or ROLLBACK. Only outside a transaction block."""
    body = "".join(f"{step};" if step in ("COMMIT", "ROLLBACK") else
                   f"FOR line IN {step} LOOP lines := lines || concat({number}, ' ', line); END LOOP;"
                   for number, step in enumerate(steps))
    db.execute(f"""CREATE OR REPLACE PROCEDURE steps(INOUT lines text[]) LANGUAGE plpgsql
                   AS $f$ DECLARE line text; BEGIN {body} END $f$""")
    return db.value("CALL steps('{}')")
