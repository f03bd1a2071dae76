"""A restore leaves no message in violation of a valid constraint, and a sound database's dump restores."""

import pytest

from dumping import AS_ROWS, OWN_ROW, assert_finished, dump, load, parts, picture
from harness import raises, wait_until

ADD = "ALTER TABLE mq.t ADD CONSTRAINT good CHECK (body <> 'bad')"
FORMS = pytest.mark.parametrize("form", [[], [AS_ROWS]], ids=["stream", "rows"])


@pytest.fixture
def cluster(shared_cluster):
    return shared_cluster


@pytest.fixture(autouse=True)
def topic(db):
    db.execute("SELECT mq_create_topic('t', 1), mq_subscribe('t', 'g')")


@pytest.fixture
def copy(new_database):
    copy = new_database()
    copy.execute("CREATE EXTENSION mqstore; SELECT mq_create_topic('t', 1)")
    return copy


@pytest.fixture
def dead_letter(db):
    """It has left its queue, so the constraint is valid in spite of it."""
    db.execute("SELECT mq_send('t', 'bad', 'k')")
    db.execute("""SELECT mq_nack('t', 'g', id, dead => true) FROM mq_pull('t', 'g');
                  SELECT mq_send('t', 'new', 'k'), mq_alter_topic('t', 'compact_after', '0')""")
    wait_until(lambda: db.value("SELECT messages FROM mq_expire(), mq_topics") == 1, "compaction")
    db.execute(ADD)


def assert_refused(cluster, copy, script):
    result = cluster.run("psql", "-Xq", "-v", "ON_ERROR_STOP=1", "-v", "VERBOSITY=verbose", dbname=copy.info.dbname,
                         input=script, check=False)
    assert result.returncode != 0
    assert '23514: restored message for topic "t" violates check constraint "good"' in result.stderr


def inserts(cluster, dbname):
    return [line for line in dump(cluster, dbname, "--data-only", "--inserts").split("\n")
            if line.startswith("INSERT INTO mq_dump.state")]


@pytest.mark.parametrize("form", [[], [AS_ROWS], ["--inserts"]], ids=["stream", "rows", "inserts"])
@pytest.mark.parametrize("argument", ["tag => NULL", f"tag => {OWN_ROW}", "delay => '1 h'"])
def test_a_violation_fails_the_restore(db, dbname, cluster, copy, form, argument):
    db.execute(f"SELECT mq_send('t', 'bad', {argument})")
    copy.execute(ADD)
    assert_refused(cluster, copy, dump(cluster, dbname, "--data-only", *form))
    assert copy.row("SELECT messages, delayed FROM mq_topics") == (0, 0)


def test_it_can_be_repeated_as_the_hint_says(db, dbname, cluster, copy):
    db.execute("""SELECT mq_create_topic('a'), mq_create_topic('z');
                  SELECT mq_send(t, body) FROM unnest('{a,t,z}'::text[]) t, unnest('{fine,bad}'::text[]) body""")
    copy.execute(f"SELECT mq_create_topic('a'), mq_create_topic('z'); {ADD}")
    path = cluster.dir / f"{dbname}.dump"
    cluster.run("pg_dump", "-Fc", "-f", path, dbname=dbname)
    restore = ["pg_restore", "--data-only", "-d", copy.info.dbname, path]
    result = cluster.run(*restore, check=False)
    assert result.returncode == 1 and 'violates check constraint "good"' in result.stderr

    copy.execute(f"ALTER TABLE mq.t DROP CONSTRAINT good; {ADD} NOT VALID")
    cluster.run(*restore, "--schema=mq_dump")
    assert [picture(copy, topic) for topic in "atz"] == [picture(db, topic) for topic in "atz"]
    assert_finished(copy)


@FORMS
def test_a_sound_database_restores(db, dbname, cluster, new_database, dead_letter, form):
    db.execute("""
        SELECT mq_send('t', 'not a number'), mq_send('t', 'nor this', delay => '1 h');
        ALTER TABLE mq.t ADD CHECK (body::int > 0) NOT VALID,
                         ADD CHECK ((topic = 't' AND queue = 0 AND attempt = 1 AND sent_at IS NOT NULL) IS TRUE)""")
    whole, in_parts = new_database(), new_database()
    load(cluster, whole, dump(cluster, dbname, *form))
    load(cluster, in_parts, dump(cluster, dbname, "--schema-only"))
    load(cluster, in_parts, dump(cluster, dbname, "--data-only", *form))
    for copy in (whole, in_parts):
        assert picture(copy) == picture(db)
        assert_finished(copy)


@pytest.mark.parametrize("jobs, other", [
    (1, "body <> 'bad'"), (2, "body <> 'bad'"), (1, "length(body) BETWEEN 1 AND 9 AND key <> ''"),
    (1, r"sent_at > '2020-01-01 00:00+00' AND body_bytes <> '\x00'")])
def test_also_if_a_constraint_reads_a_table_that_is_loaded_later(db, dbname, cluster, new_database, jobs, other):
    db.execute(f"""
        ALTER DATABASE {dbname} SET TimeZone = 'Europe/Berlin';
        ALTER DATABASE {dbname} SET bytea_output = 'escape';
        CREATE TABLE tenants AS SELECT 'k' AS name;
        CREATE FUNCTION is_tenant(key text) RETURNS boolean LANGUAGE sql AS 'SELECT key IN (TABLE tenants)';
        ALTER TABLE mq.t ADD CHECK (is_tenant(key)), ADD CHECK ({other});
        SELECT mq_send('t', 'now', 'k'), mq_send('t', 'later', 'k', delay => '1 h')""")
    path = cluster.dir / f"{dbname}.dump"
    cluster.run("pg_dump", "-Fc", "-f", path, dbname=dbname)
    copy = new_database()
    cluster.run("pg_restore", f"--jobs={jobs}", "-d", copy.info.dbname, path)
    assert picture(copy) == picture(db)
    assert_finished(copy)


def test_another_constraint_of_the_same_name_is_checked(db, dbname, cluster, copy):
    db.execute(f"{ADD.replace('bad', 'worse')}; SELECT mq_send('t', 'bad')")
    copy.execute(ADD)
    assert_refused(cluster, copy, dump(cluster, dbname, "--data-only"))


@FORMS
@pytest.mark.parametrize("discard", [False, True])
def test_a_dead_letter_is_checked_if_it_is_to_stay_in_its_queue(dbname, cluster, copy, dead_letter, form, discard):
    copy.execute(ADD)
    script = parts(dump(cluster, dbname, *form))
    load(cluster, copy, script["messages"] + script["state"])
    with raises("23514", "good"):
        copy.execute("SELECT mq_finish_restore('t', %s)", [discard])
    copy.execute("DELETE FROM mq.t WHERE body = 'bad'")
    copy.execute("SELECT mq_finish_restore('t', %s)", [discard])
    assert copy.column("SELECT body FROM mq.t") == ["new"]
    assert_finished(copy)


def test_so_it_is_for_a_group_that_is_in_use(dbname, cluster, copy, dead_letter):
    copy.execute(f"{ADD}; SELECT mq_subscribe('t', 'g'), mq_send('t', 'own')")
    copy.execute("SELECT * FROM mq_pull('t', 'g', 1, '1 h')")
    assert_refused(cluster, copy, parts(dump(cluster, dbname))["state"])
    assert copy.column("SELECT body FROM mq.t") == ["own"]


def test_that_check_may_leave_work_for_the_commit(dbname, cluster, copy, dead_letter):
    copy.execute(f"""
        CREATE TABLE banned (body text);
        CREATE EXTENSION postgres_fdw;
        CREATE SERVER here FOREIGN DATA WRAPPER postgres_fdw
            OPTIONS (host '{copy.info.host}', port '{copy.info.port}', dbname '{copy.info.dbname}');
        CREATE USER MAPPING FOR CURRENT_USER SERVER here OPTIONS (user '{copy.info.user}');
        CREATE FOREIGN TABLE far_banned (body text) SERVER here OPTIONS (table_name 'banned');
        CREATE FUNCTION is_allowed(text) RETURNS boolean LANGUAGE plpgsql AS $$DECLARE left_open refcursor; BEGIN
            EXECUTE 'CLOSE ALL';
            OPEN left_open FOR TABLE pg_class;
            MOVE left_open;
            RETURN $1 NOT IN (TABLE public.far_banned); END$$;
        ALTER TABLE mq.t ADD CHECK (is_allowed(body))""")
    script = parts(dump(cluster, dbname))
    load(cluster, copy, script["messages"] + script["state"])
    since = cluster.log_position()
    copy.execute("SELECT mq_finish_restore('t')")
    assert copy.column("SELECT body FROM mq.t ORDER BY 1") == ["bad", "new"]
    assert "leak" not in cluster.log(since)
    assert_finished(copy)


@pytest.mark.parametrize("before, after", [
    ("", "SAVEPOINT s; CLOSE ALL; ROLLBACK TO s"), ("SAVEPOINT s", "RELEASE s; SAVEPOINT s; ROLLBACK TO s")])
def test_a_restore_is_finished_by_its_commit_alone(db, dbname, cluster, copy, dead_letter, before, after):
    script = parts(dump(cluster, dbname))
    load(cluster, copy, f"BEGIN; {before};\n{script['messages']}{script['state']}{script['groups']}{after}; COMMIT;")
    assert picture(copy)["pending"] == picture(db)["pending"] != []
    assert_finished(copy)


def test_and_after_a_dump_that_is_cut_short(dbname, cluster, copy, dead_letter):
    copy.execute(ADD)
    load(cluster, copy, "\n".join(inserts(cluster, dbname)[:-1]))
    with raises("23514", "good"):
        copy.execute("SELECT mq_finish_restore('t')")


@pytest.mark.parametrize("argument", ["tag => NULL", "delay => '1 h'"])
def test_one_that_is_added_while_the_restore_is_open(db, dbname, cluster, copy, argument):
    db.execute(f"SELECT mq_send('t', 'fine', tag => {OWN_ROW}), mq_send('t', 'bad', {argument})")
    head, fine, bad, *_ = inserts(cluster, dbname)
    for statements in ([head, fine, ADD, bad], [head, fine, bad, ADD]):
        with copy.transaction(force_rollback=True):
            for statement in statements[:-1]:
                copy.execute(statement)
            with raises("23514", "good"):
                copy.execute(statements[-1])


def test_validation_waits_for_a_restore(db, dbname, cluster, copy):
    db.execute("SELECT mq_send('t', 'bad')")
    copy.execute(f"{ADD} NOT VALID")
    with cluster.connect(dbname=copy.info.dbname) as other:
        with copy.transaction():
            copy.execute("\n".join(inserts(cluster, dbname)))
            with raises("55P03"):
                other.execute("SET lock_timeout = 10; ALTER TABLE mq.t VALIDATE CONSTRAINT good")
        with raises("23514"):
            other.execute("ALTER TABLE mq.t VALIDATE CONSTRAINT good")


def test_a_new_name_must_suit_the_constraints(db):
    db.execute("SELECT mq_send('t', 'x'); ALTER TABLE mq.t ADD CONSTRAINT named CHECK (topic IN ('t', 'u'))")
    with raises("23514", "named"):
        db.execute("ALTER TABLE mq.t RENAME TO v")
    db.execute("ALTER TABLE mq.t RENAME TO u")
    assert db.column("SELECT topic FROM mq.u") == ["u"]
