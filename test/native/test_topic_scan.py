"""SELECT from mq.<topic>: the same rows as from a plain table, found through the store's indexes."""

import random

import pytest
from plans import explain, rows_read, store_scan

from harness import raises

MESSAGES = 6000
SEND = """
    SELECT count(mq_send('t', 'body ' || n, key => CASE WHEN n %% 50 > 0 THEN 'k' || n %% 1000 END,
                         tag => (ARRAY['Aa', 'BB', '', 'common', 'common', 'common', NULL])[1 + n %% 7],
                         extra_keys => CASE WHEN n %% 3 = 0 THEN ARRAY['k' || n %% 1000, 'k1', 'extra'] END,
                         headers => jsonb_build_object('n', n)))
    FROM generate_series(%s::int, %s::int) n"""


@pytest.fixture(scope="module")
def filled(shared_cluster):
    """mq.t beside a topic with the same keys and an aborted batch, its copy `plain`, and `middle`, one of its rows."""
    shared_cluster.execute("CREATE DATABASE topic_scan")
    with shared_cluster.connect("topic_scan") as db:
        db.execute("CREATE EXTENSION mqstore; SELECT mq_create_topic('t', 4), mq_create_topic('other', 4)")
        for first in range(0, MESSAGES, 100):
            db.execute(SEND, [first, first + 99])
            db.execute("SELECT mq_send('other', 'other', key => 'k7', tag => 'Aa')")
        with db.transaction(force_rollback=True):
            db.execute(SEND, [0, 99])
        db.execute("""
            CREATE TABLE plain AS SELECT * FROM mq.t;
            CREATE TABLE middle AS SELECT * FROM plain WHERE body = 'body 3001';
            CREATE TABLE wanted AS SELECT * FROM plain WHERE body IN ('body 7', 'body 50', 'body 2001', 'body 5999');
            ANALYZE plain, middle, wanted""")
        assert db.value("SELECT count(DISTINCT body) FROM plain") == MESSAGES
        yield db
    shared_cluster.execute("DROP DATABASE topic_scan")


@pytest.fixture
def db(filled):
    with filled.transaction(force_rollback=True):
        yield filled


def same_as_plain(db, query):
    """Runs a query on the topic and on its copy, and returns the number of rows."""
    rows = [db.column(f"SELECT q::text FROM ({query.format(t=table)}) q ORDER BY 1") for table in ("mq.t", "plain")]
    assert rows[0] == rows[1], query
    return len(rows[0])


INDEXED = [
    "id = (SELECT id FROM middle)",
    "key = 'k7'",
    "'k7' = key",
    "key = 'k7'::varchar",
    "key IN ('k7', 'k8', 'k7', NULL)",
    "id = ANY (ARRAY(SELECT id FROM wanted))",
    "tag = 'BB'",
    "tag = ''",
    "tag IN ('Aa', 'BB', 'none')",
    "queue = 2",
    "queue = 2::bigint",
    "queue = 2::smallint",
    "queue = 1 AND queue_offset = 17",
    "queue = 1 AND queue_offset > 1000",
    "queue = 1 AND 1000 <= queue_offset AND queue_offset < 1010::bigint",
    "queue_offset BETWEEN 10 AND 12",
    "queue_offset <= 0",
    "stored_at = (SELECT stored_at FROM middle)",
    "stored_at >= (SELECT stored_at FROM middle)",
    "stored_at > (SELECT stored_at FROM middle)",
    "stored_at <= (SELECT stored_at FROM middle)",
    "(SELECT stored_at FROM middle) > stored_at",
    "queue = 3 AND tag = 'Aa' AND stored_at >= (SELECT stored_at FROM middle)",
]


@pytest.mark.parametrize("condition", INDEXED)
def test_condition_reads_only_what_matches(db, condition):
    matches = same_as_plain(db, f"SELECT * FROM {{t}} WHERE {condition}")
    assert 0 < matches < MESSAGES
    assert rows_read(store_scan(db, f"SELECT * FROM mq.t WHERE {condition}")) == matches


@pytest.mark.parametrize("condition", [
    "key = 'extra'", "key = 'none'", "key = ''", "key = repeat('k', 5000)", "key = (SELECT NULL::text)",
    "key = 'k7' AND key = (SELECT 'k8')", "key = ANY ('{{}}')", "key = ANY ((SELECT NULL::text[])::text[])",
    "key = ALL ('{{k7,k8}}')", "key = (SELECT id::text FROM middle)", "id = gen_random_uuid()",
    "tag = (SELECT NULL::text)", "tag = repeat('t', 5000)", "tag = ANY ('{{}}')", "tag = ANY ('{{NULL}}')", "tag = '*'",
    "queue = 4", "queue = -1", "queue = 4294967297", "queue = (SELECT NULL::int)", "queue = 1 AND queue = (SELECT 2)",
    "queue_offset < 0", "queue_offset = -1", "queue_offset > 9223372036854775807", "queue_offset = 1.5",
    "queue_offset < '-9223372036854775808'::bigint", "queue_offset BETWEEN 9 AND 3",
    "stored_at > 'infinity'", "stored_at >= 'infinity'", "stored_at <= '-infinity'", "stored_at < '2001-01-01'::date",
    "stored_at > (SELECT NULL::timestamptz)",
])
def test_condition_that_nothing_meets(db, condition):
    assert same_as_plain(db, f"SELECT * FROM {{t}} WHERE {condition}") == 0


@pytest.mark.parametrize("condition", [
    "key = 'k1'", "key IS NULL", "tag IS NULL", "key <> 'k7'", "key > 'k99'", "key LIKE 'k7_'", "key = 'k7'::name",
    "key = 'k7' OR queue = 1", "NOT (queue = 1)", "queue IN (0, 3, 9)", "queue > 2", "queue <> ALL ('{{1,2}}')",
    "tag = ALL ('{{}}')", "key = ANY ('{{{{k7}},{{k8}}}}')", "queue = queue_offset", "'extra' = ANY (extra_keys)",
    "key = 'k7' AND tag = 'Aa'", "key = 'k7' AND queue_offset > 500", "headers @> '{{\"n\": 5}}'",
    "key = 'k1' AND stored_at = (SELECT stored_at FROM middle)", "queue_offset < 2.5", "queue_offset > -5",
    "queue_offset <= 9223372036854775807", "stored_at <= 'infinity'", "stored_at > '-infinity'",
    "stored_at >= current_date - 1", "stored_at < localtimestamp + interval '1 h'", "sent_at <= stored_at",
    "id > (SELECT id FROM middle)", "topic = 't'",
])
def test_other_condition(db, condition):
    assert same_as_plain(db, f"SELECT * FROM {{t}} WHERE {condition}") > 0


def test_random_conjunctions(db):
    rng = random.Random(5)
    found = sum(same_as_plain(db, "SELECT id FROM {t} WHERE " + " AND ".join(rng.sample(INDEXED, rng.randint(2, 3))))
                for _ in range(150))
    assert found > MESSAGES


def test_volatile_operand_is_evaluated_for_each_row(db):
    db.execute("CREATE TEMP SEQUENCE calls")
    db.execute("SELECT count(*) FROM mq.t WHERE queue = nextval('calls')")
    assert db.value("SELECT currval('calls')") == MESSAGES


def test_case_insensitive_collation_bypasses_the_hashes(db, icu):
    db.execute("CREATE COLLATION any_case (provider = icu, locale = 'und-u-ks-level2', deterministic = false)")
    for condition in ("key = 'K7' COLLATE any_case", "tag COLLATE any_case IN ('AA', 'bb')"):
        assert same_as_plain(db, f"SELECT * FROM {{t}} WHERE {condition}") > 0


def test_lookalike_operator_bypasses_the_index(db):
    db.execute("""
        CREATE FUNCTION same_length(text, text) RETURNS boolean LANGUAGE plpgsql IMMUTABLE
            AS 'BEGIN RETURN length($1) = length($2); END';
        CREATE OPERATOR public.= (leftarg = text, rightarg = text, function = same_length)""")
    assert same_as_plain(db, "SELECT * FROM {t} WHERE key OPERATOR(public.=) 'xx'") == 54


@pytest.mark.parametrize("types, condition, arguments", [
    ("text", "key = $1", ["'k7'", "'k8'", "NULL"]),
    ("text[]", "tag = ANY ($1)", ["'{Aa}'", "'{BB,common}'", "NULL"]),
    ("bigint, int", "queue = $1 AND queue_offset >= $2", ["1, 1400", "2, 0", "7, 0"]),
    ("timestamptz", "stored_at < $1", ["'-infinity'", "'infinity'"]),
])
def test_parameters_of_a_generic_plan(db, types, condition, arguments):
    db.execute("SET LOCAL plan_cache_mode = force_generic_plan; DEALLOCATE ALL")
    for name, table in (("on_topic", "mq.t"), ("on_plain", "plain")):
        db.execute(f"PREPARE {name}({types}) AS SELECT id FROM {table} WHERE {condition} ORDER BY id")
    for argument in arguments:
        expected = db.column(f"EXECUTE on_plain({argument})")
        assert db.column(f"EXECUTE on_topic({argument})") == expected
        assert rows_read(store_scan(db, f"EXECUTE on_topic({argument})")) == len(expected)


@pytest.mark.parametrize("query", [
    "SELECT m.* FROM wanted w JOIN {t} m USING (id)",
    "SELECT m.* FROM wanted w JOIN {t} m ON m.key = w.key",
    "SELECT m.* FROM wanted w LEFT JOIN {t} m ON w.key = m.key",
    "SELECT m.* FROM generate_series(5, 9) n JOIN {t} m ON m.key = 'k' || n",
    "SELECT m.* FROM wanted w JOIN {t} m USING (queue, queue_offset)",
    "SELECT m.* FROM wanted w JOIN {t} m ON m.queue = w.queue AND m.queue_offset BETWEEN w.queue_offset - 2 "
    "AND w.queue_offset",
    "SELECT w.* FROM wanted w WHERE NOT EXISTS (SELECT FROM {t} m WHERE m.key = w.key)",
    "SELECT (SELECT count(*) FROM {t} m WHERE m.key = w.key) FROM wanted w",
])
def test_join_probes_the_store(db, query):
    assert same_as_plain(db, query) > 0
    scan = store_scan(db, query.format(t="mq.t"))
    assert scan["Actual Loops"] > 1 and rows_read(scan) < 50


@pytest.mark.parametrize("only", ["nestloop", "hashjoin", "mergejoin"])
def test_self_join_by_each_method(db, only):
    for method in {"nestloop", "hashjoin", "mergejoin"} - {only}:
        db.execute(f"SET LOCAL enable_{method} = off")
    assert same_as_plain(db, "SELECT a, b.id FROM {t} a JOIN {t} b USING (key) WHERE a.queue_offset < 5") > 20


@pytest.mark.parametrize("query", [
    "SELECT count(*) FROM {t}",
    "SELECT m FROM {t} m WHERE key = 'k7'",
    "SELECT to_jsonb(m) FROM {t} m WHERE queue = 0",
    "SELECT tag, count(*), max(body) FROM {t} GROUP BY 1",
    "SELECT id FROM {t} WHERE body = 'body 9' AND extra_keys IS NOT NULL",
    "SELECT array_agg(body) FROM (SELECT body FROM {t} WHERE key = 'k7' ORDER BY queue_offset LIMIT 3) s",
    "SELECT array_agg(body) FROM (SELECT body FROM {t} ORDER BY log_offset DESC LIMIT 3) s",
])
def test_projection(db, query):
    assert same_as_plain(db, query) > 0


def test_parallel_plan(db):
    db.execute("SET LOCAL parallel_setup_cost = 0; SET LOCAL parallel_tuple_cost = 0;"
               "SET LOCAL min_parallel_table_scan_size = 0")
    assert same_as_plain(db, "SELECT count(*), sum(m.queue_offset) FROM plain p JOIN {t} m USING (id)") == 1


def test_scan_is_in_log_order(db):
    positions = db.column("SELECT log_offset FROM mq.t")
    assert positions == sorted(set(positions))


def test_limit_stops_the_scan(db):
    assert rows_read(store_scan(db, "SELECT * FROM mq.t LIMIT 5")) == 5


@pytest.mark.parametrize("condition, tolerance", [
    ("true", 1.05), ("queue = 1", 1.3), ("queue = 1 AND queue_offset >= 1000", 1.5), ("queue_offset < 10", 1.5),
    ("stored_at >= '{middle.stored_at}'", 1.5), ("stored_at > now() + interval '1 h'", 2),
    ("id = '{middle.id}'", 1), ("key = 'k7'", 10),
    ("tag = 'common'", 1.5), ("tag IN ('Aa', 'BB', 'common') AND queue = 2", 1.5), ("tag = 'none'", 20),
])
def test_estimate(db, condition, tolerance):
    condition = condition.format(middle=db.row("SELECT * FROM middle"))
    scan = store_scan(db, f"SELECT * FROM mq.t WHERE {condition}")
    actual = max(scan["Actual Rows"], 1)
    assert actual / tolerance <= scan["Plan Rows"] <= actual * tolerance


def test_estimate_of_a_join_by_id(db):
    assert explain(db, "SELECT * FROM wanted JOIN mq.t USING (id)")[0]["Plan Rows"] == 4


@pytest.mark.parametrize("clauses, sorts", [
    ("ORDER BY log_offset", False),
    ("WHERE tag = 'Aa' ORDER BY log_offset", False),
    ("WHERE queue = 1 AND queue_offset >= 70 ORDER BY queue, queue_offset", False),
    ("WHERE queue = (SELECT 1) ORDER BY queue_offset", False),
    ("WHERE queue IN (0, 1) ORDER BY queue_offset, queue", True),
    ("WHERE queue = 1 ORDER BY queue_offset DESC", False),
    ("ORDER BY log_offset DESC", False),
    ("WHERE tag = 'Aa' AND queue_offset BETWEEN 3 AND 700 ORDER BY log_offset DESC", False),
    ("WHERE queue IN (0, 1) ORDER BY queue_offset DESC, queue", True),
    ("WHERE key = 'k7' ORDER BY log_offset DESC", True),
    ("WHERE key = 'k7' ORDER BY log_offset", True),
])
def test_order_by_with_a_limit(db, clauses, sorts):
    query = f"SELECT id FROM {{t}} {clauses} LIMIT 5"
    assert db.column(query.format(t="mq.t")) == db.column(query.format(t="plain"))
    assert (rows_read(store_scan(db, query.format(t="mq.t"))) > 5) == sorts


@pytest.mark.parametrize("query", [
    "SELECT max(log_offset) FROM {t}", "SELECT stored_at FROM {t} ORDER BY stored_at DESC LIMIT 1"])
def test_the_newest_message_is_read_alone(db, query):
    assert same_as_plain(db, query) == 1
    scan = store_scan(db, query.format(t="mq.t"))
    assert (rows_read(scan), scan["Scan Direction"]) == (1, "Backward")


@pytest.mark.parametrize("condition", ["true", "queue_offset < 0", "stored_at < (SELECT stored_at FROM middle)",
                                       "stored_at >= (SELECT stored_at FROM middle) AND tag = 'BB'"])
def test_a_backward_scan_gives_the_rows_of_a_forward_one(db, condition):
    query = f"SELECT id FROM mq.t WHERE {condition}"
    assert db.column(f"{query} ORDER BY log_offset DESC") == db.column(query)[::-1]


def test_merge_join_in_log_order(db):
    db.execute("SET LOCAL enable_hashjoin = off; SET LOCAL enable_nestloop = off")
    assert same_as_plain(db, "SELECT a.id, b.id AS other FROM {t} a FULL JOIN {t} b USING (log_offset)") == MESSAGES


@pytest.mark.parametrize("condition, path, columns", [
    ("body = 'b'", "full scan", None),
    ("id = (SELECT id FROM middle)", "hash index", ["id"]),
    ("key = 'k7' AND stored_at < now()", "hash index", ["key", "stored_at"]),
    ("tag = 'Aa'", "consumequeue", ["tag"]),
    ("queue > 1 AND queue_offset > 5", "consumequeue", ["queue", "queue_offset"]),
    ("stored_at > now()", "consumequeue", ["stored_at"]),
])
def test_explain_shows_the_access_path(db, condition, path, columns):
    scan = store_scan(db, f"SELECT * FROM mq.t WHERE {condition}", "COSTS off")
    assert (scan["Access Path"], scan.get("Access Columns")) == (path, columns)


def test_explain_without_analyze_evaluates_nothing(db):
    db.execute("CREATE FUNCTION broken() RETURNS text LANGUAGE plpgsql AS 'BEGIN RAISE division_by_zero; END'")
    query = "SELECT * FROM mq.t WHERE key = (SELECT broken())"
    assert explain(db, query, "VERBOSE")[0]["Relation Name"] == "t"
    with raises("22012"):
        explain(db, query)
