"""Runs transactions, again if the database was busy or dropped the connection."""

import itertools
import random
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Concatenate, ParamSpec, TypeVar

import sqlalchemy as sa

from capacity.config.values import Config
from capacity.errors import LedgerUnavailable
from capacity.ledger import engines
from capacity.ledger.schema import NOW

P = ParamSpec("P")
T = TypeVar("T")
Row = sa.Row[*tuple[Any, ...]]

# An IntegrityError means that a rival inserted the row first; the next try finds it there.
_PASSING = (sa.exc.OperationalError, sa.exc.InterfaceError, sa.exc.IntegrityError, sa.exc.TimeoutError)
_SELECT_NOW = sa.select(NOW)


class Database:
    def __init__(self, config: Config) -> None:
        place = config.place("database", "connection")
        self._url = engines.parse_url(config.database_url, place)
        self.timeout_s: float = config.conf.database.timeout
        self.engine = engines.make_engine(self._url, self.timeout_s, place)
        self.file = engines.sqlite_file(self._url)
        # On a server, a read in a transaction costs two more round trips, and its rollback drops prepared statements.
        self._reader = (
            self.engine if self.file else engines.make_engine(self._url, self.timeout_s, place, autocommit=True)
        )
        self.where = str(self.file or self._url.set(query={}).render_as_string(hide_password=True))
        # SQLite makes a second writer sleep and poll; this process's own threads can queue instead.
        self._writer = threading.Lock() if self.file else None

    def read(self, step: Callable[Concatenate[sa.Connection, P], T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        return self._run(lambda tx: step(tx, *args, **kwargs), self._reader, None)

    def write(self, step: Callable[Concatenate[sa.Connection, P], T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Commit the step, or roll all of it back if it raises. It may be run more than once: see `in_doubt`."""

        def committed(tx: sa.Connection) -> T:
            result = step(tx, *args, **kwargs)
            try:
                tx.commit()
            except sa.exc.DBAPIError as error:
                raise _CommitFailed from error
            return result

        return self._run(committed, self.engine, self._writer)

    def now_us(self) -> int:
        return self.read(lambda tx: tx.execute(_SELECT_NOW).scalar_one())

    def close(self) -> None:
        self.engine.dispose()
        self._reader.dispose()

    def _run(self, step: Callable[[sa.Connection], T], engine: sa.Engine, turn: "threading.Lock | None") -> T:
        deadline, doubt = time.monotonic() + self.timeout_s, False
        for attempt in itertools.count():
            try:
                return self._once(step, engine, turn, doubt)
            except _CommitFailed as error:
                doubt, cause = True, error.__cause__
            except (sa.exc.DBAPIError, sa.exc.TimeoutError) as error:
                cause = error
                if not (isinstance(error, _PASSING) or error.connection_invalidated):
                    break
            if attempt and time.monotonic() > deadline:
                break
            time.sleep(random.uniform(0, min(0.5, 0.01 * 2**attempt)))
        text = " ".join(str(getattr(cause, "orig", cause)).split())
        if self._url.password:
            text = text.replace(self._url.password, "***")
        raise LedgerUnavailable(f"the ledger at {self.where} can't be used: {text}")

    def _once(
        self, step: Callable[[sa.Connection], T], engine: sa.Engine, turn: "threading.Lock | None", doubt: bool
    ) -> T:
        if turn and not turn.acquire(timeout=self.timeout_s):
            raise sa.exc.TimeoutError("database is locked")
        try:
            with engine.connect() as tx:
                tx.info["in_doubt"] = doubt
                return step(tx)
        finally:
            if turn:
                turn.release()


class _CommitFailed(Exception):
    pass


def in_doubt(tx: sa.Connection) -> bool:
    """Whether an earlier run of this step may have committed without our hearing of it."""
    return bool(tx.info["in_doubt"])


def chunks(values: Iterable[T]) -> Iterator[list[T]]:
    """Lists short enough for any database's IN."""
    rest = iter(values)
    while chunk := list(itertools.islice(rest, 500)):
        yield chunk
