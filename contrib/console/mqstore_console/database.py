"""Connections. Each request has its own, with one transaction, so nothing is held between two pages."""

import contextlib
import os
import threading
from dataclasses import dataclass
from typing import Any, Iterator, Optional, Union

import psycopg
from psycopg import sql
from psycopg.conninfo import conninfo_to_dict
from psycopg.rows import dict_row

from .explain import Explained

Row = dict[str, Any]
Query = Union[str, sql.Composed]

PAGE_ROWS = 50
MAX_CONNECTIONS = 4
MAX_WARNINGS = 3

# So that a server that has vanished gives an error, and not a page that never loads.
CONNECTION_DEFAULTS = {"fallback_application_name": "mqstore-console", "connect_timeout": "10", "keepalives_idle": "10",
                       "keepalives_interval": "5", "keepalives_count": "3", "tcp_user_timeout": "25000"}

# Local to the transaction, so that a pooler hands none of it to another client. The driver needs the two styles.
BEGIN = """
    SELECT pg_catalog.set_config('search_path', 'pg_catalog', true),
           pg_catalog.set_config('statement_timeout', %(statement_ms)s, true),
           pg_catalog.set_config('lock_timeout', %(lock_ms)s, true),
           pg_catalog.set_config('DateStyle', 'ISO', true),
           pg_catalog.set_config('IntervalStyle', 'postgres', true),
           pg_catalog.set_config('jit', 'off', true)"""

SERVER = """
    SELECT current_database() AS database, current_user AS role, pg_is_in_recovery() AS standby, now(),
           current_setting('TimeZone') AS time_zone, current_setting('server_encoding') AS encoding,
           extversion AS version,
           set_config('search_path', concat_ws(', ', 'pg_catalog', extnamespace::regnamespace, 'pg_temp'), true)
    FROM (SELECT) one LEFT JOIN pg_extension ON extname = 'mqstore'"""


@dataclass
class Page:
    rows: list[Row]
    number: int
    has_next: bool


class Session:
    def __init__(self, connection: psycopg.Connection[Row], timeout: float) -> None:
        self.connection = connection
        self.timeout = timeout
        self.warnings: list[str] = []
        connection.add_notice_handler(self.note_warning)
        # A seek that waits for a lock makes the group's members wait behind it, so it gives up early.
        self.rows(BEGIN, statement_ms=str(int(timeout * 1000)), lock_ms=str(int(min(timeout / 2, 3) * 1000)))
        self.server = self.row(SERVER)
        if not self.server["version"]:
            raise Explained(f"The database {self.server['database']} does not have mqstore",
                            "Name the database that has your topics, or run CREATE EXTENSION mqstore.", status=503)
        if self.server["version"].startswith("1."):
            raise Explained(f"This database still has mqstore {self.server['version']}",
                            "Run ALTER EXTENSION mqstore UPDATE.", status=503)

    def note_warning(self, notice: psycopg.errors.Diagnostic) -> None:
        if notice.severity_nonlocalized == "WARNING" and len(self.warnings) < MAX_WARNINGS:
            self.warnings.append(f"The server warns: {notice.message_primary}.")

    def rows(self, query: Query, **params: Any) -> list[Row]:
        return self.connection.execute(query, params).fetchall()

    def row(self, query: Query, **params: Any) -> Row:
        row, = self.rows(query, **params)
        return row

    def first(self, query: Query, **params: Any) -> Optional[Row]:
        return self.connection.execute(query, params).fetchone()

    def page(self, query: str, number: int, **params: Any) -> Page:
        rows = self.rows(f"{query} LIMIT {PAGE_ROWS + 1} OFFSET {(number - 1) * PAGE_ROWS}", **params)
        return Page(rows[:PAGE_ROWS], number, len(rows) > PAGE_ROWS)


def table_of(topic: str) -> sql.Identifier:
    """The driver would take a percent sign in the name for a parameter."""
    return sql.Identifier("mq", topic.replace("%", "%%"))


class Database:
    def __init__(self, conninfo: str, timeout: float) -> None:
        self.conninfo = conninfo
        self.timeout = timeout
        self.slots = threading.BoundedSemaphore(MAX_CONNECTIONS)

    def connect(self) -> psycopg.Connection[Row]:
        given = set(conninfo_to_dict(self.conninfo))
        if "PGCONNECT_TIMEOUT" in os.environ:
            given.add("connect_timeout")
        defaults: Row = {name: value for name, value in CONNECTION_DEFAULTS.items() if name not in given}
        return psycopg.Connection.connect(self.conninfo, row_factory=dict_row, prepare_threshold=None,
                                          client_encoding="UTF8", **defaults)

    @contextlib.contextmanager
    def session(self, writes: bool = False) -> Iterator[Session]:
        """Unless it `writes`, the server itself refuses to consume or change anything."""
        if not self.slots.acquire(timeout=self.timeout):
            raise Explained("The console is busy", "Other pages are waiting for the database. Try again.", status=503)
        try:
            with self.connect() as connection:
                connection.isolation_level = psycopg.IsolationLevel.READ_COMMITTED
                connection.read_only = None if writes else True
                yield Session(connection, self.timeout)
        finally:
            self.slots.release()
