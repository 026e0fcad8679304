"""Making, opening, migrating and copying a ledger."""

import contextlib
import os
import sqlite3
import threading
from collections.abc import Iterator
from pathlib import Path

import sqlalchemy as sa

from capacity import private
from capacity.errors import ConfigError, Conflict, InvalidRequest, LedgerUnavailable, NotFound
from capacity.ledger import schema
from capacity.ledger.database import Database

# Alembic keeps the migration under way in module variables.
_ALEMBIC = threading.Lock()
_LOCK_KEY = int.from_bytes(b"capacity", "big")


def open_ledger(db: Database) -> str:
    """The ledger's id. An empty database gets the schema; any other is never changed here."""
    _make_file(db)
    found = db.read(_version) or db.write(_migrate, only_if_empty=True)
    _require_current(db, found)
    return db.read(lambda tx: str(tx.execute(sa.select(schema.ledger.c.id)).scalar_one()))


def check(db: Database) -> None:
    """Raise what opening it would, without making it."""
    if db.file is not None:
        _require_rights(db.file)
    if (db.file is None or os.path.exists(db.file)) and (found := db.read(_version)):
        _require_current(db, found)


def upgrade(db: Database) -> tuple[str | None, str]:
    """The versions before and after."""
    _make_file(db)
    before = db.read(_version)
    if before and before >= schema.VERSION:
        _require_current(db, before)
    return before, db.write(_migrate, only_if_empty=False)


def backup(db: Database, target: Path) -> None:
    if db.file is None:
        raise InvalidRequest("db backup copies a SQLite ledger; for a server, use pg_dump or mariadb-dump")
    if not os.path.exists(db.file):
        raise NotFound(f"there is no ledger at {db.file}")
    # Under another name until it is whole, so that a copy that was cut short is never taken for a backup.
    partial = target.with_name(f".{target.name}.{os.getpid()}")
    try:
        private.touch(partial)
        with db.engine.connect() as source, contextlib.closing(sqlite3.connect(partial)) as copy:
            source.connection.driver_connection.backup(copy)  # type: ignore[union-attr]
        os.link(partial, target)
    except FileExistsError:
        raise Conflict(f"{target} exists, and a backup overwrites nothing") from None
    except (OSError, sqlite3.Error, sa.exc.DBAPIError) as error:
        raise LedgerUnavailable(f"can't copy the ledger to {target}: {getattr(error, 'strerror', error)}") from None
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def _make_file(db: Database) -> None:
    if db.file is not None:
        _require_rights(db.file)
        try:
            private.make_folder(db.file.parent)
            private.touch(db.file)
        except OSError as error:
            raise LedgerUnavailable(f"the ledger at {db.file} can't be used: {error.strerror}") from None


def _require_rights(file: Path) -> None:
    # Even a reader writes SQLite's two files beside it.
    if reason := private.obstacle(file.parent) or private.obstacle(file, folder=False):
        raise LedgerUnavailable(f"the ledger at {file} can't be used: {reason}")


def _require_current(db: Database, found: str) -> None:
    if found > schema.VERSION:
        raise ConfigError(
            f"the ledger at {db.where} has version {found}, newer than this program's {schema.VERSION}; "
            "upgrade capacity"
        )
    if found < schema.VERSION:
        raise ConfigError(f"the ledger at {db.where} has the older version {found}; run `capacity db upgrade`")


def _version(tx: sa.Connection) -> str | None:
    if not sa.inspect(tx).has_table("alembic_version"):
        return None
    return tx.exec_driver_sql("SELECT version_num FROM alembic_version").scalar()


def _migrate(tx: sa.Connection, only_if_empty: bool) -> str:
    from alembic import command, config, util

    with _ALEMBIC, _alone(tx):
        if only_if_empty and (found := _version(tx)):
            return found
        settings = config.Config(attributes={"connection": tx})
        settings.set_main_option("script_location", "capacity.ledger:migrations")
        try:
            command.upgrade(settings, "head")
        except util.CommandError as error:
            raise ConfigError(f"the database holds no ledger that this program can upgrade: {error}") from None
        tx.commit()
    return schema.VERSION


@contextlib.contextmanager
def _alone(tx: sa.Connection) -> Iterator[None]:
    """Keep other processes' migrations out until ours has committed."""
    if tx.dialect.name == "sqlite":
        tx.exec_driver_sql("BEGIN IMMEDIATE")
        yield
    elif tx.dialect.name == "postgresql":
        tx.execute(sa.select(sa.func.pg_advisory_xact_lock(_LOCK_KEY)))
        yield
    else:
        name = "CONCAT('capacity.', MD5(DATABASE()))"
        # In short waits, each within the connection's read timeout.
        if not any(tx.exec_driver_sql(f"SELECT GET_LOCK({name}, 1)").scalar() for _ in range(60)):
            raise LedgerUnavailable("another process has been migrating the ledger for a minute")
        try:
            yield
        finally:
            if not tx.invalidated:
                tx.exec_driver_sql(f"SELECT RELEASE_LOCK({name})")
