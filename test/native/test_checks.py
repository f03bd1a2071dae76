"""CHECK constraints on a topic."""

import pytest

from harness import raises

SENDS = [
    "SELECT mq_send('t', %s::text)",
    "SELECT mq_send('t', %s::json)",
    "SELECT mq_send('t', %s::jsonb)",
    "SELECT mq_send('t', %s::text, delay => '1 h')",
    "SELECT mq_send_once('t', gen_random_uuid()::text, %s::text)",
    "INSERT INTO mq.t (body) VALUES (%s)",
    "INSERT INTO mq.t (id, body) VALUES (gen_random_uuid(), %s) ON CONFLICT DO NOTHING",
]
ADD = "ALTER FOREIGN TABLE mq.t ADD CONSTRAINT has_id CHECK (body::jsonb ? 'id')"


@pytest.fixture(autouse=True)
def topic(db):
    db.execute("SELECT mq_create_topic('t', 2)")


def test_every_kind_of_send_is_checked(db, connect):
    sender = connect()
    sender.execute(SENDS[0], ['{"id": 0}'])
    db.execute(ADD)
    for send in SENDS:
        sender.execute(send, ['{"id": 1}'])
        with raises("23514", "has_id") as caught:
            sender.execute(send, ["{}"])
        assert (caught.error.diag.table_name, caught.error.diag.constraint_name) == ("t", "has_id")
    with raises("23514"), sender.cursor().copy("COPY mq.t (body) FROM STDIN") as copy:
        copy.write('{"id": 1}\n{}\n')

    # As on a table, NULL passes.
    sender.execute("SELECT mq_send('t', 'binary'::bytea)")
    assert db.row("SELECT messages, delayed FROM mq_topics") == (len(SENDS) + 1, 1)
    db.execute("ALTER FOREIGN TABLE mq.t DROP CONSTRAINT has_id")
    sender.execute(SENDS[0], ["{}"])


def test_a_binary_body_is_checked(db):
    db.execute("ALTER TABLE mq.t ADD CHECK (length(body_bytes) < 3)")
    db.execute("SELECT mq_send('t', 'ok'::bytea)")
    with raises("23514"):
        db.execute("SELECT mq_send('t', 'binary'::bytea)")
    assert db.column("SELECT body_bytes FROM mq.t") == [b"ok"]


def test_a_refused_send_goes_with_its_block(db):
    db.execute("ALTER TABLE mq.t ADD CHECK (body::int % 3 > 0 AND queue >= 0 AND id IS NOT NULL AND topic = 't')")
    db.execute("""DO $$ BEGIN FOR n IN 1..7 LOOP
                      BEGIN PERFORM mq_send('t', n::text); EXCEPTION WHEN check_violation THEN END;
                      IF n = 4 THEN COMMIT; END IF;
                  END LOOP; END $$""")
    assert db.column("SELECT body::int FROM mq.t") == [1, 2, 4, 5, 7]


def test_a_constraint_may_send(db):
    db.execute("""CREATE FUNCTION echo(n int) RETURNS boolean LANGUAGE plpgsql
                  AS $$ BEGIN IF n > 0 THEN PERFORM mq_send('t', (n - 1)::text); END IF; RETURN n <> 5; END $$;
                  ALTER TABLE mq.t ADD CHECK (echo(body::int));
                  SELECT mq_send('t', n::text) FROM generate_series(1, 2) n""")
    with raises("23514"):
        db.execute("SELECT mq_send('t', '7')")
    assert db.column("SELECT body::int FROM mq.t") == [1, 0, 2, 1, 0]


@pytest.mark.parametrize("is_own", [False, True])
@pytest.mark.parametrize("delay", [None, "1 h"])
def test_adding_one_checks_what_is_there(db, is_own, delay):
    db.execute("""SELECT mq_send('t', '{"id": 1}', delay => d) FROM unnest('{0, 1 h}'::interval[]) d; BEGIN""")
    db.execute("SELECT mq_send('t', '{}', 'bad', delay => %s)", [delay])
    if not is_own:
        db.execute("COMMIT; BEGIN")
    with raises("23514", "violated by some message"), db.transaction():
        db.execute(ADD)
    db.execute(ADD + " NOT VALID")
    for refused in ("ALTER TABLE mq.t VALIDATE CONSTRAINT has_id", "SELECT mq_send('t', '{}')"):
        with raises("23514"), db.transaction():
            db.execute(refused)
    db.execute("SELECT mq_erase('t', 'bad'::text); ALTER TABLE mq.t VALIDATE CONSTRAINT has_id; COMMIT")


@pytest.mark.parametrize("check", ["queue_offset > 0", "stored_at < now()", "log_offset IS NULL", "t IS NOT NULL"])
def test_one_on_what_the_commit_assigns_is_refused(db, check):
    with raises("0A000", "assigned at commit"):
        db.execute(f"ALTER TABLE mq.t ADD CHECK ({check}) NOT VALID")


def test_they_are_dumped(db, dbname, shared_cluster, new_database):
    db.execute(f"""{ADD}; SELECT mq_send('t', '{{"id": 1}}');
                   ALTER TABLE mq.t ADD CONSTRAINT has_key CHECK (key IS NOT NULL) NOT VALID""")
    copy = new_database()
    shared_cluster.psql(shared_cluster.run("pg_dump", dbname=dbname).stdout, dbname=copy.info.dbname)
    assert copy.column("SELECT body FROM mq.t") == ['{"id": 1}']
    for name, arguments in (("has_id", "'{}', 'k'"), ("has_key", """'{"id": 2}'""")):
        with raises("23514", name):
            copy.execute(f"SELECT mq_send('t', {arguments})")


def test_rescheduling_is_checked_as_an_update_is(db):
    old, good = (db.value(SENDS[3], [body]) for body in ("{}", '{"id": 1}'))
    db.execute(f"{ADD} NOT VALID")
    with raises("23514", "has_id"):
        db.execute("SELECT mq_reschedule('t', %s)", [old])
    assert db.value("SELECT mq_reschedule('t', %s)", [good])
    assert db.column("SELECT id FROM mq.t") == [good]
    assert db.column("SELECT id FROM mq_pending('t')") == [old]


def test_a_restore_creates_a_topic_before_what_its_check_reads(cluster):
    cluster.execute("""CREATE TABLE sizes AS SELECT 3 AS most;
                       CREATE FUNCTION fits(text) RETURNS boolean LANGUAGE sql STABLE
                           AS 'SELECT length($1) <= most FROM public.sizes';
                       SELECT mq_create_topic('t');
                       ALTER TABLE mq.t ADD CHECK (fits(body));
                       SELECT mq_send('t', 'abc')""")
    dump = cluster.run("pg_dump").stdout
    assert dump.index("CREATE FOREIGN TABLE mq.t") < dump.index("CREATE TABLE public.sizes")
    cluster.execute("CREATE DATABASE restored")
    cluster.psql(dump, dbname="restored")
    assert cluster.column("SELECT body FROM mq.t", dbname="restored") == ["abc"]
    with raises("23514"):
        cluster.execute("SELECT mq_send('t', 'abcd')", dbname="restored")
