"""A cluster that keeps its sessions, since a new backend costs more than most of what a run asks of it."""

import contextlib
from typing import Any, Iterator

import psycopg

from harness import Cluster, Connection, wait_until


class Server(Cluster):
    def __init__(self, *arguments: Any, **options: Any):
        self._idle: list[Connection] = []
        self._log_checked = 0
        super().__init__(*arguments, **options)

    def _take_session(self) -> Connection:
        while True:
            try:
                db = self._idle.pop()
            except IndexError:
                return self.connect(prepare_threshold=None)
            try:
                db.execute("")
                return db
            except psycopg.Error:
                db.close()

    @contextlib.contextmanager
    def session(self) -> Iterator[Connection]:
        """Lends a connection, which is used again even after an error. Leave no settings on it."""
        db = self._take_session()
        try:
            yield db
        finally:
            try:
                db.rollback()
                self._idle.append(db)
            except psycopg.Error:
                db.close()

    def answers(self) -> bool:
        with contextlib.suppress(psycopg.OperationalError), self.session():
            return True
        return False

    def execute(self, query: Any, params: Any = None, dbname: str = "postgres") -> None:
        with self.session() as db:
            db.execute(query, params)

    def rows(self, query: Any, params: Any = None, dbname: str = "postgres") -> list[Any]:
        with self.session() as db:
            return db.rows(query, params)

    def column(self, query: Any, params: Any = None, dbname: str = "postgres") -> list[Any]:
        with self.session() as db:
            return db.column(query, params)

    def value(self, query: Any, params: Any = None, dbname: str = "postgres") -> Any:
        with self.session() as db:
            return db.value(query, params)

    def wait_for_replay(self, primary: Cluster, timeout: float = 60) -> None:
        lsn = primary.value("SELECT pg_logical_emit_message(true, 'replay', '')::text "
                            "FROM set_config('synchronous_commit', 'local', true)")
        wait_until(lambda: self.value("SELECT pg_last_wal_replay_lsn() > %s::pg_lsn", [lsn]),
                   f"replay past {lsn}", timeout)

    def assert_no_new_crashes(self) -> None:
        position = self.log_position()
        crashes = self.unexpected_crashes(self._log_checked)
        assert not crashes, crashes
        self._log_checked = position
