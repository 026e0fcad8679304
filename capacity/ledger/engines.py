"""Connections to SQLite, PostgreSQL and MariaDB, set up to behave alike.

On all three a statement sees what was committed when it began, a write locks its rows until the commit,
and no wait is endless.
"""

import math
import queue
import sqlite3
import time
from collections.abc import Callable
from contextlib import suppress
from enum import Enum, auto
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import unquote

import sqlalchemy as sa

from capacity.errors import ConfigError

T = TypeVar("T")

_DRIVERS = {
    "sqlite": ("sqlite", ""),
    "postgresql": ("postgresql+psycopg", "postgresql"),
    "mysql": ("mysql+pymysql", "mysql"),
    "mariadb": ("mysql+pymysql", "mysql"),
}
# The server ends the transaction of a process that was paused in it, so that its rows are free again.
_IDLE_TRANSACTION_S = 30
_SQLITE_DUPLICATES = (sqlite3.SQLITE_CONSTRAINT_UNIQUE, sqlite3.SQLITE_CONSTRAINT_PRIMARYKEY)
_POSTGRESQL_DUPLICATE = "23505"
_MYSQL_DUPLICATE = 1062
# PyMySQL calls these operational: an unknown column, a missing right, a missing value, a failed check.
_MYSQL_REJECTIONS = (1054, 1142, 1143, 1364, 4025)


class Failure(Enum):
    #: Busy, or the connection dropped.
    PASSING = auto()
    DUPLICATE = auto()
    #: The statement is wrong for this database.
    REJECTED = auto()
    #: The database can't be used, and waiting won't help.
    LASTING = auto()


def failure(error: sa.exc.DBAPIError | sa.exc.TimeoutError) -> Failure:
    if isinstance(error, sa.exc.TimeoutError) or error.connection_invalidated:
        return Failure.PASSING
    sqlite_code = getattr(error.orig, "sqlite_errorcode", None)
    mysql_code = next(iter(getattr(error.orig, "args", ())), None)
    sqlstate = getattr(error.orig, "sqlstate", None)
    if sqlite_code in _SQLITE_DUPLICATES or sqlstate == _POSTGRESQL_DUPLICATE or mysql_code == _MYSQL_DUPLICATE:
        return Failure.DUPLICATE
    wrong = isinstance(error, sa.exc.IntegrityError | sa.exc.DataError | sa.exc.ProgrammingError)
    if wrong or sqlite_code == sqlite3.SQLITE_ERROR or mysql_code in _MYSQL_REJECTIONS:
        return Failure.REJECTED
    return Failure.PASSING if isinstance(error, sa.exc.OperationalError | sa.exc.InterfaceError) else Failure.LASTING


def parse_url(text: str, place: str) -> sa.URL:
    # No message repeats the text, which may hold a password.
    try:
        url = sa.make_url(text)
    except (sa.exc.ArgumentError, ValueError):
        raise ConfigError(f"{place}: not a database URL, such as postgresql://USER:PASSWORD@HOST/NAME") from None
    if "@" in (url.host or "") or (url.host and "@" in (url.database or "")):
        raise ConfigError(f"{place}: write an @ in the password as %40, and a / as %2F")
    kind = url.drivername.partition("+")[0]
    if kind not in _DRIVERS:
        raise ConfigError(f"{place}: the database must be one of {', '.join(_DRIVERS)}")
    if kind == "sqlite" and url.database in (None, "", ":memory:"):
        raise ConfigError(f"{place}: a SQLite ledger must be a file")
    if kind == "sqlite":
        # SQLAlchemy decodes the path only from 2.1.
        url = url.set(database=unquote(text.partition(":///")[2].partition("?")[0]))
    return url.set(drivername=_DRIVERS[kind][0])


def sqlite_file(url: sa.URL) -> Path | None:
    return Path(url.database or "") if url.drivername == "sqlite" else None


def make_engine(
    url: sa.URL, timeout_s: float, place: str, autocommit: bool = False, keep_one: bool = False
) -> sa.Engine:
    kind, whole_s = url.get_backend_name(), max(2, math.ceil(timeout_s))
    arguments: dict[str, dict[str, Any]] = {
        "sqlite": {"timeout": timeout_s, "isolation_level": "IMMEDIATE"},
        "postgresql": {"connect_timeout": whole_s, "tcp_user_timeout": whole_s * 2000, "keepalives_idle": whole_s},
        "mysql": {"connect_timeout": whole_s, "read_timeout": whole_s * 2, "charset": "utf8mb4"},
    }
    try:
        engine = sa.create_engine(
            url,
            connect_args={key: value for key, value in arguments[kind].items() if key not in url.query},
            isolation_level=None if kind == "sqlite" else "AUTOCOMMIT" if autocommit else "READ COMMITTED",
            skip_autocommit_rollback=autocommit,
            paramstyle="named" if kind == "sqlite" else "pyformat",
            hide_parameters=True,
            pool_size=1 if keep_one else 5,
            max_overflow=11,
            pool_timeout=timeout_s,
            pool_use_lifo=True,
        )
    except ImportError as error:
        raise ConfigError(f"{place}: install volume-capacity with its {_DRIVERS[kind][1]} extra ({error})") from None

    @sa.event.listens_for(engine, "connect")
    def prepare(connection: Any, _record: object) -> None:
        cursor = connection.cursor()
        if kind == "sqlite":
            connection.create_function("now_us", 0, lambda: time.time_ns() // 1000)
            cursor.execute("PRAGMA journal_mode = WAL")
            cursor.execute("PRAGMA synchronous = FULL")
        elif kind == "postgresql":
            cursor.execute(f"SET lock_timeout = {math.ceil(timeout_s * 1000)}")
            cursor.execute(f"SET idle_in_transaction_session_timeout = {_IDLE_TRANSACTION_S * 1000}")
        else:
            # The other engines have no transactions, so a claim that lost its race would stay half taken.
            cursor.execute("SET default_storage_engine = InnoDB")
            cursor.execute(f"SET innodb_lock_wait_timeout = {whole_s}")
            # A volume's holders are read as one text.
            cursor.execute("SET group_concat_max_len = 4194304")
            if "MariaDB" in connection.get_server_info():
                cursor.execute(f"SET idle_write_transaction_timeout = {_IDLE_TRANSACTION_S}")
        cursor.close()
        connection.commit()

    return engine


class Connections:
    """Going through the engine's pool costs as much as a small query, so the last connection used is kept at hand."""

    def __init__(self, engine: sa.Engine, keeps_spare: bool) -> None:
        self._engine = engine
        self._keeps_spare = keeps_spare
        self._spare: queue.SimpleQueue[sa.Connection] = queue.SimpleQueue()

    def run(self, step: Callable[[sa.Connection], T], in_doubt: bool) -> T:
        """What the step has not committed is rolled back."""
        try:
            tx = self._spare.get_nowait()
        except queue.Empty:
            tx = self._engine.connect()
        try:
            tx.info["in_doubt"] = in_doubt
            result = step(tx)
            tx.rollback()
        except BaseException:
            tx.close()
            raise
        if self._keeps_spare and self._spare.empty():
            self._spare.put(tx)
        else:
            tx.close()
        return result

    def close(self) -> None:
        self._keeps_spare = False
        with suppress(queue.Empty):
            while True:
                self._spare.get_nowait().close()
        self._engine.dispose()
