"""Statements on the path of every claim or report, where SQLAlchemy's work would cost more than the database's."""

from collections.abc import Mapping, Sequence
from typing import Any

import sqlalchemy as sa
from sqlalchemy.engine.interfaces import DBAPICursor

Values = Mapping[str, Any]


class Prepared:
    """Compiled once for each kind of database. Values go to it, and rows come back, without conversion.

    The values must name every parameter, so a constant in the statement must be a literal column.
    """

    def __init__(self, statement: sa.Executable) -> None:
        self._statement: Any = statement
        self._texts: dict[str, str] = {}

    def rows(self, tx: sa.Connection, values: Values) -> Sequence[Any]:
        rows: Sequence[Any] = self._on_driver(tx, [values], fetch=True)
        return rows

    def run(self, tx: sa.Connection, *values: Values) -> DBAPICursor:
        """Once for each set of values, in their order. The cursor has `rowcount` and `lastrowid`."""
        cursor: DBAPICursor = self._on_driver(tx, values, fetch=False)
        return cursor

    def _on_driver(self, tx: sa.Connection, values: Sequence[Values], fetch: bool) -> Any:
        dialect = tx.dialect
        if (text := self._texts.get(dialect.name)) is None:
            text = self._texts[dialect.name] = str(self._statement.compile(dialect=dialect))
        # SQLAlchemy ends only a transaction that it knows of.
        if not tx.in_transaction():
            tx.begin()
        try:
            cursor = tx.connection.cursor()
            if len(values) == 1:
                cursor.execute(text, values[0])
            else:
                cursor.executemany(text, values)
            return cursor.fetchall() if fetch else cursor
        except dialect.loaded_dbapi.Error as error:
            if lost := dialect.is_disconnect(error, tx.connection, None):
                tx.invalidate(error)
            base = dialect.loaded_dbapi.Error
            raise sa.exc.DBAPIError.instance(text, None, error, base, True, lost, dialect) from error
        except (KeyboardInterrupt, SystemExit):
            # It may have come in the middle of an answer.
            tx.invalidate()
            raise


class PreparedForIds:
    """A query for the rows whose column has any of a chunk of values."""

    def __init__(self, query: sa.Select[Any], column: sa.ColumnElement[Any]) -> None:
        self._query, self._column = query, column
        self._by_count: dict[int, Prepared] = {}

    def rows(self, tx: sa.Connection, ids: Sequence[int]) -> Sequence[Any]:
        # The last is repeated up to a power of two, so that there are only a few statements.
        count = 1 << (len(ids) - 1).bit_length()
        names = [f"id{at}" for at in range(count)]
        if count not in self._by_count:
            self._by_count[count] = Prepared(self._query.where(self._column.in_(list(map(sa.bindparam, names)))))
        return self._by_count[count].rows(tx, dict.fromkeys(names, ids[-1]) | dict(zip(names, ids, strict=False)))
