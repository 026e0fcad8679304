"""Runs transactions, again if the database was busy or dropped the connection."""

import itertools
import math
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar

import sqlalchemy as sa
import tenacity

from capacity import hooks
from capacity.config.values import Config
from capacity.errors import LedgerError, LedgerUnavailable
from capacity.hooks import Point
from capacity.ledger import engines
from capacity.ledger.clock import NOW
from capacity.ledger.engines import Connections, Failure
from capacity.ledger.schema import VERSION

P = ParamSpec("P")
T = TypeVar("T")
Row = sa.Row[*tuple[Any, ...]]

_ERRORS = (sa.exc.DBAPIError, sa.exc.TimeoutError)
# A rival inserted the row first, and the next try finds it there. One that goes on failing so is a bug.
_MAX_DUPLICATES = 10
_BACKOFF = tenacity.wait_random_exponential(multiplier=0.01, max=0.5)
_SELECT_NOW = sa.select(NOW)
_SELECT_VERSION = sa.text("SELECT version_num FROM alembic_version")
_VERSION_EVERY_S = 1
_SHARING_WAIT_S = 0.25


class LedgerMigrated(LedgerUnavailable):
    """This process must end."""


class Database:
    def __init__(
        self, config: Config, file: Path | None = None, least_timeout_s: float = 0, one_connection: bool = False
    ) -> None:
        """The configured ledger or, with `file`, a SQLite copy of one.

        With `one_connection`, threads take turns on a server, and open another only while that one is held up.
        """
        place = config.place("database", "connection")
        self._url = (
            sa.URL.create("sqlite", database=str(file)) if file else engines.parse_url(config.database_url, place)
        )
        self.timeout_s: float = max(least_timeout_s, config.conf.database.timeout)
        self.file = engines.sqlite_file(self._url)
        self._sharing = threading.Lock() if one_connection and not self.file else None
        engine = engines.make_engine(self._url, self.timeout_s, place, keep_one=bool(self._sharing))
        self._writing = self._reading = Connections(engine, keeps_spare=not self._sharing)
        self.engine = engine
        # On a server, a read in a transaction costs two more round trips, and its rollback drops prepared statements.
        if not (self.file or self._sharing):
            self._reading = Connections(engines.make_engine(self._url, self.timeout_s, place, autocommit=True), True)
        self.where = str(self.file or self._url.set(query={}).render_as_string(hide_password=True))
        # SQLite makes a second writer sleep and poll; this process's own threads can queue instead.
        self._writer = threading.Lock() if self.file else None
        self._version_due_s = math.inf
        self._other_version: str | None = None

    def watch_version(self) -> None:
        """From now on, nothing is read or written once the ledger has been migrated under this process."""
        self._version_due_s = time.monotonic() + _VERSION_EVERY_S

    def require_same_version(self) -> None:
        """By the last look, which asks nothing of the database."""
        if self._other_version is not None:
            raise LedgerMigrated(
                f"the ledger at {self.where} now has version {self._other_version}, and this process knows {VERSION}; "
                "install the version of capacity that migrated it, and start again"
            )

    def read(self, step: Callable[Concatenate[sa.Connection, P], T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        return self._run(lambda tx: step(tx, *args, **kwargs), self._reading, writes=False)

    def write(self, step: Callable[Concatenate[sa.Connection, P], T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Commit the step, or roll it back if it raises. It may be run more than once: see `may_have_committed`."""

        def committed(tx: sa.Connection) -> T:
            result = step(tx, *args, **kwargs)
            try:
                tx.commit()
            except sa.exc.DBAPIError as error:
                raise _CommitFailed from error
            return result

        result = self._run(committed, self._writing, writes=True)
        hooks.reached(Point.COMMITTED)
        return result

    @contextmanager
    def snapshot(self) -> Iterator[sa.Connection]:
        """For reading every table as it was at one moment. A SQLite file must be one that nobody writes to."""
        with self.engine.connect() as tx:
            yield tx if self.file else tx.execution_options(isolation_level="REPEATABLE READ")

    def now_us(self) -> int:
        return self.read(lambda tx: tx.execute(_SELECT_NOW).scalar_one())

    def close(self) -> None:
        self._writing.close()
        self._reading.close()

    def _run(self, step: Callable[[sa.Connection], T], connections: Connections, writes: bool) -> T:
        began_s = time.monotonic()
        if began_s >= self._version_due_s:
            self.watch_version()
            found = self._run(lambda tx: tx.execute(_SELECT_VERSION).scalar(), self._reading, writes=False)
            self._other_version = None if found == VERSION else str(found)
            began_s = time.monotonic()
        self.require_same_version()
        # The first try is made directly: nearly all succeed, and a claim shouldn't pay for setting up retries.
        try:
            return self._once(step, connections, writes, in_doubt=False)
        except (_CommitFailed, *_ERRORS) as error:
            first = error
        return self._again(partial(self._once, step, connections, writes), first, began_s + self.timeout_s)

    def _again(self, once: Callable[[bool], T], first: Exception, deadline_s: float) -> T:
        errors = [first]

        def attempt() -> T:
            try:
                return once(any(isinstance(each, _CommitFailed) for each in errors))
            except (_CommitFailed, *_ERRORS) as error:
                errors.append(error)
                raise

        def give_up(_: tenacity.RetryCallState) -> bool:
            if _failure(errors[-1]) is Failure.DUPLICATE:
                return sum(_failure(each) is Failure.DUPLICATE for each in errors) >= _MAX_DUPLICATES
            return time.monotonic() > deadline_s

        if _may_pass(first):
            again = tenacity.retry_if_exception(_may_pass)
            with suppress(_CommitFailed, *_ERRORS):
                return tenacity.Retrying(retry=again, stop=give_up, wait=_BACKOFF, reraise=True)(attempt)
        last = errors[-1]
        raise self._error(last.__cause__ if isinstance(last, _CommitFailed) else last, _failure(last)) from None

    def _once(self, step: Callable[[sa.Connection], T], connections: Connections, writes: bool, in_doubt: bool) -> T:
        has_turn = self._sharing and self._sharing.acquire(timeout=_SHARING_WAIT_S)
        try:
            return self._in_turn(step, connections, in_doubt) if writes else connections.run(step, in_doubt)
        finally:
            if self._sharing and has_turn:
                self._sharing.release()

    def _in_turn(self, step: Callable[[sa.Connection], T], connections: Connections, in_doubt: bool) -> T:
        hooks.reached(Point.TRANSACTION_BEGINS)
        try:
            if self._writer and not self._writer.acquire(timeout=self.timeout_s):
                raise sa.exc.TimeoutError("database is locked")
            try:
                return connections.run(step, in_doubt)
            finally:
                if self._writer:
                    self._writer.release()
        finally:
            hooks.reached(Point.TRANSACTION_ENDED)

    def _error(self, cause: BaseException | None, failure: Failure) -> LedgerError:
        text = " ".join(str(getattr(cause, "orig", cause)).split())
        if self._url.password:
            text = text.replace(self._url.password, "***")
        if failure in (Failure.REJECTED, Failure.DUPLICATE):
            # PostgreSQL goes on to quote the row.
            return LedgerError(f"the ledger at {self.where} rejected a statement: {text.partition(' DETAIL:')[0]}")
        return LedgerUnavailable(f"the ledger at {self.where} can't be used: {text}")


class _CommitFailed(Exception):
    pass


def _failure(error: BaseException) -> Failure:
    return engines.failure(error) if isinstance(error, _ERRORS) else Failure.PASSING


def _may_pass(error: BaseException) -> bool:
    return isinstance(error, (_CommitFailed, *_ERRORS)) and _failure(error) in (Failure.PASSING, Failure.DUPLICATE)


def may_have_committed(tx: sa.Connection) -> bool:
    """Whether an earlier run of this step may have committed without our hearing of it."""
    return bool(tx.info["in_doubt"])


def chunks(values: Iterable[T]) -> Iterator[list[T]]:
    """Lists short enough for any database's IN."""
    rest = iter(values)
    while chunk := list(itertools.islice(rest, 500)):
        yield chunk
