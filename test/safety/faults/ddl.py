"""DDL that would destroy the load's topics and groups, were it not refused or undone."""

import contextlib
from typing import Any

import psycopg

from harness import Connection, raises, wait_until

from .catalog import fault
from .pair import Pair

REFUSED = [
    "ALTER FOREIGN DATA WRAPPER mqstore RENAME TO x",
    "ALTER FOREIGN DATA WRAPPER mqstore NO HANDLER",
    "ALTER SERVER mqstore RENAME TO x",
    "ALTER SCHEMA mq RENAME TO x",
    "ALTER TYPE mq_message DROP ATTRIBUTE tag",
    "ALTER TABLE mq_group_settings RENAME TO x",
    "ALTER FOREIGN TABLE mq.ledger DROP COLUMN body",
    "ALTER FOREIGN TABLE mq.ledger SET SCHEMA public",
    "DROP TRIGGER mq_group_settings_changed ON mq_group_settings",
    "ALTER EXTENSION mqstore DROP SERVER mqstore",
    "UPDATE mq_group_settings SET id = id + 1000",
]

FORCED = "SET LOCAL allow_system_table_mods = on;"
UNDONE = [
    f"{FORCED} ALTER FOREIGN DATA WRAPPER mqstore RENAME TO x",
    f"{FORCED} ALTER SERVER mqstore RENAME TO x",
    f"{FORCED} ALTER TABLE mq_group_settings RENAME TO x",
    "DROP FOREIGN TABLE mq.ledger",
    "SELECT mq_drop_topic('jobs'); SELECT mq_create_topic('jobs'); SELECT mq_send('jobs', 'stray')",
    "ALTER FOREIGN TABLE mq.ledger RENAME TO x",
    "TRUNCATE mq_group_settings",
    "ALTER TABLE mq_group_settings DISABLE TRIGGER ALL; DELETE FROM mq_group_settings",
    "SELECT mq_unsubscribe('jobs', 'line')",
    "DROP EXTENSION mqstore CASCADE",
    """CREATE FUNCTION react() RETURNS event_trigger LANGUAGE plpgsql AS 'BEGIN CREATE TEMP TABLE seen (); END';
       CREATE EVENT TRIGGER react ON ddl_command_end WHEN TAG IN ('CREATE FOREIGN TABLE') EXECUTE FUNCTION react();
       CREATE FOREIGN TABLE IF NOT EXISTS mq.ledger () SERVER mqstore""",
]


def catalog(pair: Pair) -> list[Any]:
    return [pair.primary.rows("SELECT topic, owner, queues FROM mq_topics ORDER BY 1"),
            pair.primary.column("SELECT g::text FROM mq_group_settings g ORDER BY id")]


def begin_with(pair: Pair, db: Connection, statement: str) -> None:
    """If the load keeps it from its locks, tries again with the load stopped and its prepared transactions ended."""
    def got_through() -> bool:
        with contextlib.suppress(psycopg.errors.LockNotAvailable):
            db.execute(f"BEGIN; SET LOCAL lock_timeout = '50 ms'; {statement}")
            return True
        db.rollback()
        pair.load.stop()
        pair.load.finish_prepared(db, pair.random, share=1)
        return False

    wait_until(got_through, statement)
    pair.load.resume()


@fault(2)
def refused_ddl(pair: Pair) -> str:
    statement = pair.random.choice(REFUSED)
    before = catalog(pair)
    with pair.primary.session() as db, raises("0A000"):
        begin_with(pair, db, statement)
    pair.load.resume()
    pair.primary.execute("SELECT mq_expire()")
    assert catalog(pair) == before
    return statement


@fault(4)
def undone_ddl(pair: Pair) -> str:
    """In a new session, which has yet to look the extension's objects up."""
    statement = pair.random.choice(UNDONE)
    ending = pair.random.choice(["ROLLBACK", "ROLLBACK", "crash"])
    before = catalog(pair)
    with contextlib.closing(pair.primary.connect()) as db:
        begin_with(pair, db, statement)
        if "DROP EXTENSION" not in statement:
            db.execute("SET LOCAL lock_timeout = 0; SELECT mq_expire()")
        if ending == "crash":
            pair.primary.execute("CHECKPOINT")
            pair.primary.restart("kill")
        else:
            db.execute(ending)
    pair.primary.execute("SELECT mq_expire()")
    assert catalog(pair) == before
    return f"{' '.join(statement.removeprefix(FORCED).split())[:60]}; {ending}"
