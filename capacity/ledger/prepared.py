"""Statements on the path of every claim, where SQLAlchemy's work on each call would cost more than the database's."""

from collections.abc import Mapping, Sequence
from typing import Any

import sqlalchemy as sa


class Prepared:
    """Compiled once for each kind of database. Values go to it, and rows come back, without conversion."""

    def __init__(self, statement: sa.ClauseElement) -> None:
        self._statement = statement
        self._texts: dict[str, str] = {}

    def run(
        self, tx: sa.Connection, values: Mapping[str, Any] | Sequence[Mapping[str, Any]]
    ) -> sa.CursorResult[*tuple[Any, ...]]:
        """The values must name every parameter, so a constant in the statement must be a literal column."""
        if (text := self._texts.get(tx.dialect.name)) is None:
            text = self._texts[tx.dialect.name] = str(self._statement.compile(dialect=tx.dialect))
        return tx.exec_driver_sql(text, values)
