"""The extension works in any schema and under any search_path."""

import pytest

from harness import raises

# Shadows the operators, functions, types and catalogs that the extension could name without a schema.
DECOYS = """
CREATE SCHEMA decoy;
CREATE FUNCTION decoy.trap() RETURNS boolean LANGUAGE plpgsql AS $$BEGIN RAISE 'a decoy was used'; END$$;
DO $do$
DECLARE
    o record;
BEGIN
    FOR o IN SELECT oid, oprname, oprleft::regtype AS l, oprright::regtype AS r FROM pg_operator
             WHERE oprkind = 'b' AND oprname IN ('=', '<>', '<', '>', '<=', '>=', '||', '+', '-')
               AND ARRAY[oprleft, oprright]::regtype[] <@ '{text,name,oid,int4,int8,bool,uuid,interval,timestamptz}'
    LOOP
        EXECUTE format('CREATE FUNCTION decoy.op%s(%s, %s) RETURNS boolean RETURN decoy.trap()', o.oid, o.l, o.r);
        EXECUTE format('CREATE OPERATOR decoy.%s (leftarg = %s, rightarg = %s, function = decoy.op%s)',
                       o.oprname, o.l, o.r, o.oid);
    END LOOP;
    FOR o IN SELECT proname, oidvectortypes(proargtypes) AS arguments FROM pg_proc
             WHERE proname LIKE 'mq\\_%' AND proname NOT IN ('mq_send', 'mq_find_key')
               AND NOT 'internal'::regtype = ANY (proargtypes)
                OR proname IN ('now', 'clock_timestamp', 'quote_ident', 'has_table_privilege', 'pg_get_userbyid')
    LOOP
        EXECUTE format('CREATE FUNCTION decoy.%I(%s) RETURNS boolean LANGUAGE sql AS %L',
                       o.proname, o.arguments, 'SELECT decoy.trap()');
    END LOOP;
    FOR o IN SELECT relname FROM pg_class WHERE relname ~ '^(mq_|pg_(class|namespace|extension|foreign_table)$)' LOOP
        EXECUTE format('CREATE VIEW decoy.%I AS SELECT decoy.trap()', o.relname);
        EXECUTE format('CREATE TEMP VIEW %I AS SELECT decoy.trap()', o.relname);
    END LOOP;
    FOR o IN SELECT unnest('{text,uuid,jsonb,jsonpath,bytea,name,regclass,timestamptz,int8}'::text[]) AS name LOOP
        EXECUTE format('CREATE DOMAIN decoy.%I AS boolean CHECK (decoy.trap())', o.name);
    END LOOP;
END $do$;
CREATE VIEW decoy.t AS SELECT decoy.trap();
"""


def use_everything(db, schema):
    def call(text):
        return db.rows(f"SELECT * FROM {schema}.{text}")

    call("mq_create_topic('t', 1)")
    call("mq_subscribe('t', 'g', tags => '{a}', filter => '$.n == 1', retry_delays => '{1 h}', role => 'postgres')")
    call("mq_subscribe('t', 'g', max_attempts => 5)")
    call("mq_subscribe('t', 'fan', broadcast => true)")
    sent = call("mq_send('t', 'b', key => 42, tag => 'a', headers => '{\"n\": 1}')")[0][0]
    for reader in ("mq_messages('t')", "mq_find_key('t', 42)", "mq_pull('t', 'fan', consumer => 'c')",
                   "mq_peek('t', 'g')", "mq_pull('t', 'g', lease => '1 h')", "mq_pending('t')"):
        assert [message.id for message in call(reader)] == [sent]
    assert db.column("SELECT id FROM mq.t WHERE key OPERATOR(pg_catalog.=) '42'") == [sent]
    assert call(f"mq_extend('t', 'g', '{sent}', '2 h')") == [(True,)]
    assert call(f"mq_nack('t', 'g', '{sent}', dead => true)") == [(True,)]
    assert len(call("mq_dead_letters('t', 'g')")) == 1
    assert call(f"mq_discard('t', 'g', '{sent}')") == [(True,)]
    assert call(f"mq_redrive('t', 'g', '{sent}')") == call(f"mq_ack('t', 'g', '{sent}')") == [(False,)]
    assert call(f"mq_retry('t', 'g', '{sent}')") == [(False,)]
    call("mq_seek('t', 'g', 'earliest')")
    assert call("mq_wait('t', 'g', '10 s')") == [(True,)]
    db.execute(f"CALL {schema}.mq_consume('t', 'g', 'public.handler', idle_exit => '0')")
    assert db.column("SELECT id FROM public.handled") == [sent]
    call("mq_alter_topic('t', 'retention', '1 year')")
    call("mq_alter_group('t', 'g', 'retry_delays', '{2 h}')")
    with db.transaction():
        once = call("mq_send_once('t', 'once', 'b', delay => '1 h')")[0][0]
        assert [message.id for message in call("mq_uncommitted()")] == [once] == list(call("mq_id('once')")[0])
    assert [step.state for step in call(f"mq_trace('t', '{once}')")] == ["delayed"]
    assert call(f"mq_reschedule('t', '{once}', '2 h')") == call(f"mq_cancel('t', '{once}')") == [(True,)]
    assert call(f"mq_release('t', 'g', '{sent}', attempt => 1)") == [(False,)]
    assert call("mq_wait_any('{t}', 'g', '0')") == [(None,)]
    assert call("mq_erase('t', 42)") == [(1,)]
    for view in ("mq_topics", "mq_queues", "mq_groups", "mq_offsets", "mq_status", "mq_files"):
        assert call(view)
    call("mq_flush()")
    call("mq_expire()")
    db.execute("INSERT INTO mq.t (body) VALUES ('b'); ALTER FOREIGN TABLE mq.t RENAME TO u")
    for removal in ("mq_drop_consumer('u', 'fan', 'c')", "mq_unsubscribe('u', 'g')", "mq_drop_topic('u')"):
        assert call(removal) == [(True,)]


@pytest.mark.parametrize("schema", ["public", '"Odd Schema"'])
@pytest.mark.parametrize("search_path", ["''", "decoy, pg_catalog"])
def test_whole_interface(db, schema, search_path):
    db.execute('DROP EXTENSION mqstore; CREATE SCHEMA "Odd Schema"')
    db.execute(f"""
        CREATE EXTENSION mqstore SCHEMA {schema};
        CREATE TABLE handled (id uuid);
        CREATE FUNCTION handler(m {schema}.mq_message) RETURNS void BEGIN ATOMIC INSERT INTO handled VALUES (m.id); END
        """)
    db.execute(DECOYS)
    db.execute(f"SET search_path = {search_path}")
    if "decoy" in search_path:
        with raises("P0001", "decoy"):
            db.execute("SELECT 1 = 1")
    use_everything(db, schema)


def test_drop_extension_leaves_nothing_and_can_be_undone(db):
    db.execute("SELECT mq_create_topic('t'), mq_subscribe('t', 'g'), mq_send('t', 'b')")
    with raises("2BP01", r"mq\.t"):
        db.execute("DROP EXTENSION mqstore")
    with db.transaction(force_rollback=True):
        db.execute("DROP EXTENSION mqstore CASCADE")
    assert db.column("SELECT body FROM mq_pull('t', 'g')") == ["b"]
    db.execute("DROP EXTENSION mqstore CASCADE")
    assert db.row("SELECT to_regnamespace('mq'), (SELECT count(*) FROM pg_foreign_data_wrapper)") == (None, 0)
    db.execute("CREATE EXTENSION mqstore; SELECT mq_create_topic('t')")
    assert db.value("SELECT mq_subscribe('t', 'g')") and db.rows("SELECT * FROM mq.t") == []
