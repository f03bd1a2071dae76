"""Under Citus a change to the store commits with its transaction, or is refused."""

import pytest

from harness import raises, wait_until

pytestmark = pytest.mark.citus

IDS = list(range(1, 41))
SEND = "mq_send('events', item, key => id)"
FILL = "INSERT INTO notes SELECT n, 'note' FROM generate_series(1, 40) n"

ROUTINES = """
CREATE TABLE reference (id bigint, item text);
CREATE TABLE sent (id bigint, message uuid);
CREATE TABLE by_item (item text, message uuid);
SELECT create_reference_table('reference'), create_distributed_table('sent', 'id'),
       create_distributed_table('by_item', 'item');
INSERT INTO reference VALUES (1, 'one');
CREATE FUNCTION by_function(id bigint) RETURNS uuid LANGUAGE plpgsql AS $$
    BEGIN RETURN mq_send('events', 'wrapped', key => id); END $$;
CREATE FUNCTION by_insert(id bigint) RETURNS bigint LANGUAGE plpgsql AS $$
    BEGIN INSERT INTO mq.events (key, body) VALUES (id, 'inserted'); RETURN id; END $$;
CREATE FUNCTION take_note(key bigint, fails boolean) RETURNS bigint LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO notes VALUES (key, 'note');
    PERFORM mq_send('events', n.item, key => n.id) FROM notes n WHERE n.id = take_note.key;
    RETURN 1 / (NOT fails)::int;
END $$;
CREATE FUNCTION take_note_there(key bigint, fails boolean) RETURNS bigint LANGUAGE plpgsql AS $$
    BEGIN INSERT INTO notes VALUES (key, 'note'); PERFORM by_function(key); RETURN 1 / (NOT fails)::int; END $$;
CREATE PROCEDURE call_note(key bigint, fails boolean) LANGUAGE plpgsql AS $$
    BEGIN INSERT INTO notes VALUES (key, 'note'); PERFORM by_function(key), 1 / (NOT fails)::int; END $$;
SELECT create_distributed_function('take_note(bigint, boolean)', 'key', 'notes'),
       create_distributed_function('call_note(bigint, boolean)', 'key', 'notes'),
       create_distributed_function('take_note_there(bigint, boolean)', 'key', 'notes', force_delegation => true);
"""


@pytest.fixture(scope="module", autouse=True)
def routines(shared_nodes):
    shared_nodes.coordinator.psql(ROUTINES)


def refused():
    return raises("0A000", r"(?s)runs on a shard as a read.*HINT: +Use INSERT INTO mq\.<topic>")


def expect(nodes, keys, *where):
    wait_until(lambda: len(nodes.keys(*where)) >= len(keys), "the messages", 10)
    assert nodes.keys(*where) == nodes.keys() == keys


READS = {
    "every shard": f"SELECT {SEND} FROM notes",
    "counted": f"SELECT count({SEND}) FROM notes",
    "one shard": f"SELECT {SEND} FROM notes WHERE id = 7",
    "locking": f"SELECT {SEND} FROM notes WHERE id = 7 FOR UPDATE",
    "in a condition": f"SELECT id FROM notes WHERE {SEND} IS NULL",
    "once": "SELECT mq_send_once('events', id::text, item) FROM notes",
    "in a function": "SELECT by_function(id) FROM notes",
    "by an insert in a function": "SELECT by_insert(id) FROM notes",
    "from a function": f"DO $$ BEGIN PERFORM {SEND} FROM notes; END $$",
    "in a CTE": f"WITH s AS MATERIALIZED (SELECT {SEND} FROM notes) SELECT count(*) FROM s",
    "over a CTE of one shard": f"WITH n AS MATERIALIZED (SELECT * FROM notes WHERE id = 7) SELECT {SEND} FROM n",
    "joined to a result": f"SELECT {SEND} FROM notes WHERE id IN (SELECT id FROM notes ORDER BY id LIMIT 5)",
    "from a result alone": f"""SET LOCAL citus.task_assignment_policy = 'round-robin';
                               SELECT {SEND} FROM (SELECT * FROM notes ORDER BY id LIMIT 5) n""",
    "from no shard": """SET LOCAL citus.enable_local_execution = off;
                        SELECT mq_send('events', count(*)::text) FROM notes WHERE false""",
    "reference table": f"SET LOCAL citus.enable_local_execution = off; SELECT {SEND} FROM reference",
    "into a colocated table": f"INSERT INTO sent SELECT id, {SEND} FROM notes",
    "into another table": f"INSERT INTO by_item SELECT item, {SEND} FROM notes",
    "into a new table": f"CREATE TEMP TABLE kept AS SELECT {SEND} FROM notes",
    "copied out": f"COPY (SELECT {SEND} FROM notes) TO '/dev/null'",
    "explained": f"EXPLAIN ANALYZE SELECT {SEND} FROM notes",
}


@pytest.mark.parametrize("begin", ["", "BEGIN;"])
@pytest.mark.parametrize("name", READS)
def test_a_send_in_a_pushed_read_is_refused(nodes, db, name, begin):
    db.execute(FILL)
    with refused():
        db.execute(begin + READS[name])
    db.execute("ROLLBACK")
    assert nodes.keys() == []


def test_also_with_parameters_and_a_cached_plan(db):
    db.execute(FILL)
    for key in range(1, 9):
        with refused():
            db.execute(f"SELECT {SEND} FROM notes WHERE id = %s", [key], prepare=True)


@pytest.mark.parametrize("call", [
    "(SELECT count(*) FROM mq_pull('events', 'readers', id))",
    "(SELECT count(*) FROM mq_pull('events', 'readers', id, lease => '1 h'))",
    "mq_ack('events', 'readers', mq_id('leased' || item))",
    "mq_nack('events', 'readers', mq_id('leased' || item))",
    "mq_cancel('events', mq_id('delayed' || item))",
    "mq_erase('events', item)",
    "mq_seek('events', 'readers', 'latest', queue => id * 0)",
    "mq_subscribe('events', item)",
    "mq_create_topic(item)",
])
def test_so_is_every_other_change(nodes, db, call):
    worker = nodes.workers[0]
    (key,) = nodes.ids_on(worker)
    db.execute("INSERT INTO notes VALUES (%s, 'note')", [key])
    worker.psql("""SELECT mq_send_once('events', 'leasednote', 'x');
                   SELECT FROM mq_pull('events', 'readers', lease => '1 h');
                   SELECT mq_send_once('events', 'delayednote', 'x', delay => '1 h');
                   SELECT mq_send('events', 'x', key => 'note', queue => 0);""")
    state = "SELECT topic, messages, delayed, consumer_group, lag FROM mq_topics LEFT JOIN mq_groups USING (topic)"
    before = worker.rows(state)
    with refused():
        db.execute(f"SELECT {call} FROM notes WHERE id = {key}")
    assert worker.rows(state) == before


def test_also_after_a_function_has_renamed_the_session_on_the_worker(db):
    db.execute(FILL)
    db.execute("SELECT set_config('application_name', item, false) FROM notes WHERE id = 7")
    with refused():
        db.execute(READS["one shard"])


def test_a_pushed_read_may_read_messages(nodes, db):
    db.execute("INSERT INTO orders VALUES (7, 'book')")
    assert db.column("SELECT m.body FROM orders, mq_find_key('events', orders.id) m") == ["book"]


def test_a_write_on_another_connection_does_not_let_a_read_send(nodes, db):
    (here,), (there,) = map(nodes.ids_on, nodes.workers)
    db.execute(FILL)
    db.execute(f"BEGIN; UPDATE notes SET item = 'new' WHERE id = {here}")
    with refused():
        db.execute(f"SELECT {SEND} FROM notes WHERE id = {there}")
    db.execute("ROLLBACK")


def test_nor_does_a_write_in_the_last_transaction(db):
    db.execute("INSERT INTO notes VALUES (7, 'note')")
    with refused():
        db.execute(f"SELECT {SEND} FROM notes WHERE id = 7")


WRITES = {
    "trigger": "INSERT INTO orders SELECT n, 'book' FROM generate_series(1, 40) n",
    "trigger, from a colocated table": f"{FILL}; INSERT INTO orders SELECT * FROM notes",
    "trigger, repartitioned": f"{FILL}; INSERT INTO orders SELECT 41 - id, item FROM notes",
    "trigger, explained": f"{FILL}; EXPLAIN ANALYZE INSERT INTO orders SELECT * FROM notes",
    "read after an update": f"{FILL}; UPDATE notes SET item = 'new'; SELECT {SEND} FROM notes",
    "read after a copy": f"{FILL}; SELECT {SEND} FROM notes",
    "modifying CTE": f"WITH n AS ({FILL} RETURNING *) SELECT {SEND} FROM n",
}


@pytest.mark.parametrize("name", WRITES)
def test_a_send_beside_a_write_commits_and_rolls_back_with_it(nodes, db, name):
    db.execute(f"BEGIN; {WRITES[name]}; ROLLBACK")
    db.execute(f"BEGIN; SAVEPOINT s; {WRITES[name]}; ROLLBACK TO s; COMMIT")
    with raises("22012"):
        db.execute(f"{WRITES[name]}; SELECT 1 / 0")
    assert nodes.keys() == []
    db.execute(WRITES[name])
    expect(nodes, IDS)


@pytest.mark.parametrize("statement", [
    "INSERT INTO orders VALUES (7, 'book')",
    "EXPLAIN ANALYZE INSERT INTO orders VALUES (7, 'book')",
    f"WITH n AS (INSERT INTO notes VALUES (7, 'note') RETURNING *) SELECT {SEND} FROM n",
    f"BEGIN; INSERT INTO notes VALUES (7, 'note'); SELECT {SEND} FROM notes WHERE id = 7; COMMIT",
])
def test_a_send_with_a_write_to_one_shard(nodes, db, statement):
    db.execute(statement)
    expect(nodes, [7])


@pytest.mark.parametrize("call", ["SELECT take_note({}, {})", "SELECT * FROM take_note({}, {})",
                                  "CALL call_note({}, {})", "BEGIN; SELECT take_note_there({}, {}); COMMIT"])
def test_a_distributed_function_sends_on_the_node_of_its_row(nodes, db, call):
    worker = nodes.workers[1]
    failed, kept = nodes.ids_on(worker, 2)
    with raises("22012"):
        db.execute(call.format(failed, "true"))
    db.execute("ROLLBACK")
    db.execute(call.format(kept, "false"))
    expect(nodes, [kept], worker)


def test_the_form_in_the_hint_sends_on_the_coordinator(nodes, db):
    db.execute(FILL)
    for condition in ("true", "id = 7"):
        db.execute(f"BEGIN; INSERT INTO mq.events (key, body) SELECT id, item FROM notes WHERE {condition}; ROLLBACK")
    assert nodes.keys() == []
    db.execute("INSERT INTO mq.events (key, body) SELECT id, item FROM notes WHERE id <> 7")
    db.execute("INSERT INTO mq.events (key, body) SELECT id, item FROM notes WHERE id = 7")
    expect(nodes, IDS, nodes.coordinator)


def test_from_a_worker_its_own_shards_can_send_and_those_of_others_cannot(nodes, db):
    (own,), (other,) = map(nodes.ids_on, nodes.workers)
    db.execute(FILL)
    with nodes.workers[0].connect() as worker:
        with refused():
            worker.execute(f"SELECT {SEND} FROM notes WHERE id = {other}")
        with refused():
            worker.execute(f"SELECT {SEND} FROM notes")
        worker.execute(f"BEGIN; SELECT {SEND} FROM notes WHERE id = {own}; ROLLBACK")
        worker.execute(f"SELECT {SEND} FROM notes WHERE id = {own}")
    expect(nodes, [own], nodes.workers[0])


def test_an_administrator_can_run_anything_on_the_workers(nodes, db):
    command = "SELECT count(mq_send('events', 'x', key => 1)) FROM pg_dist_local_group"
    assert db.rows("SELECT success, result FROM run_command_on_workers(%s)", [command]) == [(True, "1")] * 2
    expect(nodes, [1, 1], *nodes.workers)


def test_a_send_on_a_node_can_still_be_prepared(nodes, db):
    db.execute("BEGIN; SELECT mq_send('events', 'x', key => 1); PREPARE TRANSACTION 'mine'")
    db.execute("COMMIT PREPARED 'mine'")
    expect(nodes, [1])


def run_in_a_pipeline(db, statements):
    with db.pipeline():
        for statement in statements:
            db.execute(statement)


def run_in_an_after_trigger(db, statements):
    body = "".join(f"EXECUTE $q${statement}$q$;" for statement in statements)
    db.execute(f"""
        CREATE TEMP TABLE IF NOT EXISTS cause (n int);
        CREATE OR REPLACE FUNCTION pg_temp.effect() RETURNS trigger LANGUAGE plpgsql AS $$
            BEGIN {body} RETURN NULL; END $$;
        CREATE OR REPLACE TRIGGER effect AFTER INSERT ON cause EXECUTE FUNCTION pg_temp.effect()""")
    db.execute("INSERT INTO cause VALUES (1)")


@pytest.mark.parametrize("run", [run_in_a_pipeline, run_in_an_after_trigger])
def test_a_send_cannot_follow_a_write_that_citus_has_committed_at_once(nodes, db, run):
    write, send = "INSERT INTO notes VALUES ({}, 'note')".format, "SELECT mq_send('events', 'x', key => {})".format
    with raises("0A000", "Citus has committed a write"):
        run(db, [write(1), send(1)])
    with raises("22012"):
        run(db, [send(2), write(2), "SELECT 1 / 0"])
    run(db, [send(3), write(3)])
    with db.transaction():
        run(db, ["DELETE FROM notes WHERE false", write(4), send(4)])
    assert db.column("SELECT id FROM notes ORDER BY 1") == [1, 3, 4]

    own = nodes.ids_on(nodes.workers[0], 5)[-1]
    worker = nodes.workers[0].connect()
    worker.execute("SET citus.enable_ddl_propagation = off")
    run(worker, [write(own), send(own)])
    expect(nodes, [3, 4, own])


def test_a_distributed_procedure_in_a_pipeline(nodes, db):
    call, send = "CALL call_note({}, false)".format, "SELECT mq_send('events', 'x', key => {})".format
    with raises("0A000", "Citus has committed a write"):
        run_in_a_pipeline(db, [call(1), send(11)])
    with raises("22012"):
        run_in_a_pipeline(db, [send(12), call(2), "SELECT 1 / 0"])
    run_in_a_pipeline(db, [send(13), call(3)])
    db.execute("CREATE PROCEDURE pg_temp.here() LANGUAGE plpgsql AS 'BEGIN END'")
    run_in_a_pipeline(db, ["CALL pg_temp.here()", send(14)])
    assert db.column("SELECT id FROM notes ORDER BY 1") == [1, 3]
    assert nodes.keys() == [1, 3, 13, 14]


@pytest.mark.parametrize("origin, statement", [
    (0, "BEGIN; INSERT INTO notes VALUES ({0}, 'note'); SELECT mq_send('events', 'x', key => {0}); COMMIT"),
    (0, "INSERT INTO notes VALUES ({0}, mq_send('events', 'x', key => {0}))"),
    (1, "INSERT INTO notes SELECT {0}, body FROM mq_pull('events', 'readers')"),
    (1, "BEGIN; SELECT FROM mq_pull('events', 'readers'); INSERT INTO notes VALUES ({0}, 'note'); COMMIT"),
])
def test_a_change_here_and_a_row_on_one_other_node_commit_in_two_phases(make_nodes, origin, statement):
    """This node dies just before its commit record. In one phase, the other would have committed by then."""
    nodes = make_nodes().open_shop()
    here, there = nodes.all[origin], nodes.workers[1]
    first, second = nodes.ids_on(there, 2)
    seed = "SELECT mq_send('events', 'x', key => 0)"
    db = here.connect()
    db.execute(seed)
    db.execute(statement.format(first))
    assert db.notices == []
    db.execute(seed)
    before = here.rows("SELECT lag FROM mq_groups")

    # The other node's commit or prepare waits for a standby that never comes, when it is already durable.
    there.configure({"synchronous_standby_names": "absent"})
    db.pgconn.send_query(statement.format(second).encode())
    wait_until(lambda: there.column("SELECT 1 FROM pg_stat_activity WHERE wait_event = 'SyncRep'"), "the commit")
    here.restart("kill")
    there.configure({"synchronous_standby_names": None})
    wait_until(lambda: not there.column("SELECT 1 FROM pg_prepared_xacts"), "Citus's recovery")
    assert here.column("SELECT id FROM notes") == [first]
    assert here.rows("SELECT lag FROM mq_groups") == before


HANDLER = """
CREATE ROLE clerk LOGIN;
GRANT ALL ON notes TO clerk;
ALTER FOREIGN TABLE mq.events OWNER TO clerk;
CREATE FUNCTION take(m mq_message) RETURNS void LANGUAGE plpgsql AS $$
    BEGIN INSERT INTO public.notes VALUES (m.key::bigint, 'handled'); END $$;
SELECT mq_alter_group('events', 'readers', 'handler', 'take');
"""


@pytest.mark.parametrize("writer", ["a handler", "a session"])
def test_so_do_those_of_an_ordinary_role(make_nodes, writer):
    nodes = make_nodes().open_shop()
    here, there = nodes.workers
    nodes.coordinator.psql(HANDLER)
    nodes.sync()
    (key,) = nodes.ids_on(there)
    # Citus counts from 1 at each start, and does not recover a transaction while another has its number.
    here.psql("DELETE FROM notes;" * 5)
    there.configure({"synchronous_standby_names": "absent"})
    statement = f"SELECT mq_send('events', 'x', key => {key})"
    if writer == "a session":
        statement = f"BEGIN; INSERT INTO notes VALUES ({key}, 'sent'); {statement}; COMMIT"
    db = here.connect(user="clerk")
    db.pgconn.send_query(statement.encode())
    waiting = wait_until(lambda: there.column("SELECT query FROM pg_stat_activity WHERE wait_event = 'SyncRep'"))
    assert waiting[0].startswith("PREPARE TRANSACTION")

    here.restart("kill")
    there.configure({"synchronous_standby_names": None})
    expected = ["handled"] if writer == "a handler" else []
    wait_until(lambda: not there.column("SELECT 1 FROM pg_prepared_xacts") and
               here.value("SELECT lag + leased + retrying FROM mq_groups") == 0, "Citus's recovery and the handler")
    assert here.column("SELECT item FROM notes") == expected and len(nodes.keys()) == len(expected)


def test_they_are_refused_until_mq_cluster_sync_has_run(make_nodes):
    nodes = make_nodes(workers=1)
    db = nodes.coordinator.connect()
    db.execute("CREATE TABLE notes (id bigint); SELECT create_distributed_table('notes', 'id')")
    db.execute("SELECT mq_create_topic('events')")
    write, send = "INSERT INTO notes VALUES (1)", "SELECT mq_send('events', 'x', key => 1)"
    for statements in [(write, send), (send, write)]:
        with raises("0A000", "mq_cluster_sync"), db.transaction():
            for statement in statements:
                db.execute(statement)
    assert db.rows("TABLE notes") == db.rows("TABLE mq.events") == []
    nodes.sync()
    db.execute(f"{write}; {send}")
    assert nodes.keys() == db.column("TABLE notes") == [1]


def test_a_commit_that_decides_for_other_nodes_is_never_asynchronous(make_nodes):
    nodes = make_nodes(settings={"mqstore.flush_disk_type": "async_flush"}).open_shop()
    coordinator = nodes.coordinator
    db = coordinator.connect()
    coordinator.configure({"synchronous_standby_names": "absent"})
    db.execute("SELECT mq_send('events', 'not waited for')")
    db.pgconn.send_query(f"BEGIN; {FILL}; SELECT mq_send('events', 'x'); COMMIT".encode())
    waits = "SELECT 1 FROM pg_stat_activity WHERE wait_event = 'SyncRep' AND pid = %s"
    wait_until(lambda: coordinator.column(waits, [db.info.backend_pid]), "the commit to wait", 20)
