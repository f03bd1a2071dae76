"""Who a handler runs as, who may decide that, and what one call leaves for the next."""

import pytest

from handling import HANG, Handled
from harness import raises

WHO = "note := concat_ws(' ', session_user, current_user, current_setting('is_superuser'));"

AT_COMMIT = """
CREATE FUNCTION at_commit() RETURNS trigger LANGUAGE plpgsql AS $$
<<own>> DECLARE note text; BEGIN {} UPDATE seen SET note = own.note WHERE n = NEW.n; RETURN NULL; END $$;
CREATE CONSTRAINT TRIGGER at_commit AFTER INSERT ON seen INITIALLY DEFERRED
    FOR EACH ROW EXECUTE FUNCTION at_commit()"""


def at_commit(db, statements):
    db.execute(AT_COMMIT.format(statements))


@pytest.fixture
def owner(group, db, role):
    name = role("NOLOGIN")
    db.execute(f"ALTER TABLE mq.t OWNER TO {name}")
    return name


def test_it_runs_as_the_topics_owner_who_need_not_log_in(group, owner):
    assert group.start(WHO).send("a").seen(1)[0].note == f"{owner} {owner} off"


def test_so_do_its_deferred_triggers(group, db, owner):
    at_commit(db, WHO)
    assert group.start().send("a").seen(1)[0].note == f"{owner} {owner} off"


def test_so_do_its_parallel_workers(group, db, owner):
    force = db.value("SELECT name FROM pg_settings WHERE name IN ('force_parallel_mode', 'debug_parallel_query')")
    db.execute("""CREATE FUNCTION who() RETURNS text PARALLEL SAFE LANGUAGE plpgsql AS $$ BEGIN
                      RETURN concat_ws(' ', session_user, current_user, pg_backend_pid()); END $$""")
    (row,) = group.start(f"SET {force} = on; EXECUTE 'SELECT who()' INTO note;").send("a").seen(1)
    session_user, current_user, pid = row.note.split()
    assert (session_user, current_user) == (owner, owner) and int(pid) != row.pid


def test_it_has_no_more_privileges_than_the_owner(group, owner):
    assert "permission denied" in group.start("PERFORM FROM pg_authid;").send("a").dead(1)[0].reason


@pytest.mark.parametrize("deferred", [False, True])
def test_it_cannot_change_its_role(group, db, owner, role, deferred):
    other = role()
    db.execute(f"GRANT {other} TO {owner}")
    statements = ["SET ROLE postgres", f"SET ROLE {other}", "RESET ROLE", "SET SESSION AUTHORIZATION postgres",
                  "RESET SESSION AUTHORIZATION", "SET SESSION AUTHORIZATION DEFAULT",
                  "SELECT set_config('session_authorization', 'postgres', true)"]
    if deferred:
        at_commit(db, "EXECUTE NEW.body;" + WHO)
    group.alter(max_attempts=1).send(*statements, "RESET ALL").start("" if deferred else "EXECUTE m.body;" + WHO)
    letters = group.dead(len(statements))
    assert all("cannot set parameter" in letter.reason for letter in letters)
    assert [(row.body, row.note) for row in group.seen(1)] == [("RESET ALL", f"{owner} {owner} off")]


def test_a_change_of_owner_is_followed_in_another_process(group, db, owner, role):
    group.start(WHO).send("a").seen(1)
    heir = role()
    db.execute(f"ALTER TABLE mq.t OWNER TO {heir}")
    first, second = group.send("b").seen(2)
    assert second.note == f"{heir} {heir} off" and second.pid != first.pid


def test_it_has_the_settings_of_the_owner_and_not_the_superusers(group, db, dbname, owner):
    db.execute(f"""ALTER ROLE postgres IN DATABASE {dbname} SET work_mem = '11MB';
                   ALTER ROLE postgres IN DATABASE {dbname} SET lock_timeout = '11s';
                   ALTER DATABASE {dbname} SET lock_timeout = '22s';
                   ALTER DATABASE {dbname} SET role = postgres;
                   ALTER ROLE {owner} SET timezone = 'Asia/Tokyo'""")
    group.start("note := concat_ws(' ', current_setting('work_mem'), current_setting('lock_timeout'),"
                "                  current_setting('timezone'), current_user);")
    assert group.send("a").seen(1)[0].note == f"4MB 22s Asia/Tokyo {owner}"


def test_the_owner_sees_and_may_terminate_the_process(group, db, connect, role):
    name = role()
    db.execute(f"ALTER TABLE mq.t OWNER TO {name}")
    (pid,) = group.alter(max_attempts=1).start(HANG).send("bad").blocked()
    own = connect(user=name)
    assert own.row("SELECT usename, query FROM pg_stat_activity WHERE pid = %s", [pid]) == (
        name, 'public.handle for group "g" of topic "t"')
    own.execute("SELECT pg_terminate_backend(%s)", [pid])
    group.dead(1)


def test_only_one_who_can_act_as_the_owner_sets_a_handler(group, db, connect, role):
    name = role()
    db.execute(f"GRANT ALL ON mq.t, mq_group_settings TO {name}")
    other = connect(user=name)
    Handled(other).define(name="public.theirs")
    with raises("42501", "must be owner"):
        Handled(other).alter(handler="theirs")
    with raises("42501", "must be owner"):
        other.execute(f"""UPDATE mq_group_settings SET handler = 'public.theirs', handler_runs_as = 'postgres',
                                                       handler_owned_by = '{name}'""")
    group.start().alter(paused=True)
    with raises("42501", "must be owner"):
        other.execute("UPDATE mq_group_settings SET paused = false")
    with raises("42501", "must be owner"):
        other.execute("""CREATE TEMP TABLE copied AS TABLE mq_group_settings;
                         UPDATE copied SET consumer_group = 'twin', id = 1, handler = 'public.theirs';
                         INSERT INTO mq_group_settings TABLE copied""")


def test_inheriting_from_the_owner_is_not_enough(group, db, connect, role, owner):
    if db.info.server_version < 160000:
        pytest.skip("every member can SET ROLE")
    name = role()
    db.execute(f"GRANT {owner} TO {name} WITH SET false")
    with raises("42501", "SET ROLE"):
        Handled(connect(user=name)).start()
    group.start(name="public.mine").alter(paused=True)
    db.execute(f"GRANT UPDATE ON mq_group_settings TO {name}")
    with raises("42501", "SET ROLE"):
        connect(user=name).execute("UPDATE mq_group_settings SET paused = false")


def test_a_former_owners_function_does_not_run_as_the_new_owner(group, db, connect, role):
    former, heir = role(), role()
    db.execute(f"ALTER TABLE mq.t OWNER TO {former}")
    Handled(connect(user=former)).start(WHO).send("a").seen(1)
    db.execute(f"ALTER TABLE mq.t OWNER TO {heir}")
    row = group.send("b").until(lambda row: row.last_error_at, state="broken")
    assert "must be set again" in row.last_error and group.calls() == 1
    Handled(connect(user=heir)).alter(handler="handle")
    assert group.seen(2)[1].note == f"{heir} {heir} off"


def test_a_function_that_takes_over_the_name_is_not_called(group, db, connect, role):
    group.start()
    db.execute("DROP FUNCTION handle")
    Handled(connect(user=role())).define()
    group.send("a").until(lambda row: row.last_error_at, state="broken")
    assert group.calls() == 0


def test_the_search_path_does_not_choose_the_function(group, db, dbname):
    db.execute(f"CREATE SCHEMA front; ALTER DATABASE {dbname} SET search_path = front, pg_catalog")
    group.define("note := 'the wrong one';", name="front.handle").start("note := current_schema;")
    assert group.send("a").seen(1)[0].note == "front"


LEAVE = """
    note := concat_ws(' ', current_setting('work_mem'), nullif(current_setting('app.user', true), ''),
                      to_regclass('pg_temp.scratch'), (SELECT count(*) FROM pg_prepared_statements),
                      (SELECT count(*) FROM pg_cursors WHERE name = 'left_open'),
                      (SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND pid = pg_backend_pid()));
    SET work_mem = '77MB'; SET app."user" = 'me'; SET search_path = public, pg_temp;
    SET default_transaction_read_only = on;
    CREATE TEMP TABLE scratch (n int);
    EXECUTE 'PREPARE left_over AS SELECT 1';
    EXECUTE 'DECLARE left_open CURSOR WITH HOLD FOR SELECT 1';
    PERFORM pg_advisory_lock(1);"""


@pytest.mark.parametrize("batch", [1, 100])
def test_a_call_leaves_nothing_for_the_next(group, batch):
    group.alter(batch=batch, max_attempts=1).send("a", "bad", "b", "c")
    seen = group.start(LEAVE + "IF m.body = 'bad' THEN RAISE 'no good'; END IF;").seen(3)
    assert [row.note for row in seen] == ["4MB 0 0 0"] * 3
    assert len({row.pid for row in seen}) == 1


def test_nor_does_a_deferred_trigger(group, db):
    at_commit(db, LEAVE)
    assert [row.note for row in group.alter(batch=1).send(*"abc").start().seen(3)] == ["4MB 0 0 0"] * 3


def test_a_lock_of_the_transaction_lasts_until_its_commit(group):
    group.send("a", "b").start("""PERFORM pg_advisory_xact_lock(ascii(m.body));
        note := (SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND pid = pg_backend_pid());""")
    assert [row.note for row in group.seen(2)] == ["1", "2"]


def test_it_can_neither_listen_nor_commit(group, db):
    db.execute("""CREATE PROCEDURE run(m mq_message) LANGUAGE plpgsql AS $$
                  BEGIN IF m.body = 'commit' THEN COMMIT; ELSE LISTEN x; END IF; END $$""")
    letters = group.alter(max_attempts=1, handler="run").send("commit", "listen").dead(2)
    assert [letter.reason for letter in letters] == [
        "invalid transaction termination", "cannot execute LISTEN within a background process"]


def test_a_function_does_not_keep_a_right_that_its_owner_has_lost(group, db, connect, role, owner):
    member = role()
    db.execute(f"GRANT {owner} TO {member}")
    Handled(connect(user=member)).start().send("a").seen(1)
    db.execute(f"REVOKE {owner} FROM {member}")
    assert group.send("b").row().state == "broken"
    group.until(lambda row: row.last_error_at)
    assert group.calls() == 1
    assert group.alter(handler="handle").bodies(2) == ["a", "b"]


@pytest.mark.parametrize("statement, name", [
    ('ALTER FUNCTION app.handle RENAME TO "New one"', 'app."New one"'),
    ("ALTER ROUTINE app.handle SET SCHEMA public", "public.handle"),
    ('ALTER SCHEMA app RENAME TO "App 2"', '"App 2".handle')])
def test_it_follows_its_function_and_not_the_name(group, db, statement, name):
    db.execute("CREATE SCHEMA app")
    group.start("note := 'mine';", name="app.handle")
    second = Handled(db, "second").create().alter(handler="app.handle")
    with db.transaction(force_rollback=True):
        db.execute(statement)
    db.execute("CREATE FUNCTION app.handle(int) RETURNS int RETURN 1; ALTER FUNCTION app.handle(int) RENAME TO other")
    assert group.row().handler == "app.handle"
    db.execute(f"{statement}; CREATE SCHEMA IF NOT EXISTS app")
    group.define("note := 'the newcomer';", name="app.handle")
    assert group.row().handler == second.row().handler == name
    assert [row.note for row in group.send("a").seen(2)] == ["mine"] * 2


def test_it_follows_the_renaming_of_both_owners_also_into_a_dump(group, db, dbname, shared_cluster, role, owner):
    author = role()
    group.define(WHO)
    db.execute(f"ALTER FUNCTION handle OWNER TO {author}")
    group.alter(handler="handle")
    db.execute(f"ALTER ROLE {author} RENAME TO {author}_2; ALTER ROLE {owner} RENAME TO {owner}_2")
    assert group.send("a").seen(1)[0].note == f"{owner}_2 {owner}_2 off"
    shared_cluster.psql(shared_cluster.run("pg_dump", "--clean", "--if-exists", dbname=dbname).stdout, dbname=dbname)
    assert group.alter(paused=False).send("b").bodies(2) == ["a", "b"]
    db.execute(f"CREATE ROLE {author}; ALTER FUNCTION handle OWNER TO {author}")
    assert group.row().state == "broken"
