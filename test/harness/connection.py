"""A psycopg connection with shorthands for results."""

import collections
import functools
from typing import Any

import psycopg
from psycopg.rows import namedtuple_row


@functools.cache
def row_type(*names: str) -> Any:
    return collections.namedtuple("Row", names)


class Connection(psycopg.Connection):
    """Cluster.connect() makes these, in autocommit, and collects their messages in `notices`."""

    notices: list[str]

    def rows(self, query: Any, params: Any = None) -> list[Any]:
        """All rows, as named tuples."""
        return self.cursor(row_factory=namedtuple_row).execute(query, params).fetchall()

    def bulk(self, query: str, params: Any = None) -> list[Any]:
        """Like rows(), but by way of JSON: much quicker for many rows, and ids and times are text."""
        rows = self.value(f"SELECT json_agg(bulk) FROM ({query}) bulk", params)
        if not rows:
            return []
        row = row_type(*rows[0])
        return [row(*values.values()) for values in rows]

    def row(self, query: Any, params: Any = None) -> Any:
        """The only row."""
        rows = self.rows(query, params)
        assert len(rows) == 1, f"expected one row, got {len(rows)} from: {query}"
        return rows[0]

    def column(self, query: Any, params: Any = None) -> list[Any]:
        """The first column of all rows."""
        return [row[0] for row in self.execute(query, params)]

    def value(self, query: Any, params: Any = None) -> Any:
        """The first column of the only row."""
        values = self.column(query, params)
        assert len(values) == 1, f"expected one row, got {len(values)} from: {query}"
        return values[0]
