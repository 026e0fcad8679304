"""Making, opening and migrating a ledger."""

import contextlib
import os
import threading
from collections.abc import Iterator
from pathlib import Path

import sqlalchemy as sa

from capacity import state_files
from capacity.errors import ConfigError, Conflict, LedgerUnavailable
from capacity.ledger import schema
from capacity.ledger.clock import NOW
from capacity.ledger.database import Database

# Alembic keeps the migration under way in module variables.
_ALEMBIC = threading.Lock()
_LOCK_KEY = int.from_bytes(b"capacity", "big")


def open_ledger(db: Database) -> str:
    """The ledger's id. An empty database gets the schema; any other is never changed here."""
    _make_file(db)
    found = db.read(version)
    # MySQL commits each migration on its own, so an older version may be that of a ledger which a rival is making.
    if found is None or found < schema.VERSION:
        found = db.write(_migrate, only_if_empty=True)
    _require_current(db, found)
    db.watch_version()
    return db.read(lambda tx: str(tx.execute(sa.select(schema.ledger.c.id)).scalar_one()))


def check(db: Database) -> bool:
    """Raise what opening it would, without making it. Returns whether it exists."""
    if db.file is not None:
        require_rights(db.file)
    if (db.file is None or os.path.exists(db.file)) and (found := db.read(version)):
        _require_current(db, found)
        return True
    return False


def upgrade(db: Database, to: str = schema.VERSION) -> tuple[str | None, str]:
    """The versions before and after."""
    _make_file(db)
    if before := db.read(version):
        require_known(db, before)
    return before, db.write(_migrate, only_if_empty=False, to=to)


def require_no_old_agents(db: Database) -> None:
    """Agents of ledger version 0001 check the version only when they start, so they'd go on with the new tables."""

    def served(tx: sa.Connection) -> list[str]:
        columns = sa.inspect(tx).get_columns("backends") if version(tx) == "0001" else []
        if all(column["name"] != "agent_until_us" for column in columns):
            return []
        return list(tx.execute(sa.select(schema.backends.c.name).where(sa.column("agent_until_us") > NOW)).scalars())

    if (db.file is None or os.path.exists(db.file)) and (names := db.read(served)):
        raise Conflict(
            f"agents still serve {', '.join(sorted(names)):.500}; stop them, and wait until they count as down"
        )


def _make_file(db: Database) -> None:
    if db.file is not None:
        require_rights(db.file)
        try:
            state_files.make_folder(db.file.parent)
            state_files.touch(db.file)
        except OSError as error:
            raise LedgerUnavailable(f"the ledger at {db.file} can't be used: {error.strerror}") from None


def require_rights(file: Path) -> None:
    # Even a reader writes SQLite's two files beside it.
    if reason := state_files.obstacle(file.parent) or state_files.obstacle(file, folder=False):
        raise LedgerUnavailable(f"the ledger at {file} can't be used: {reason}")


def require_known(db: Database, found: str) -> None:
    if found > schema.VERSION:
        raise ConfigError(
            f"the ledger at {db.where} has version {found}, newer than this program's {schema.VERSION}; "
            "upgrade capacity"
        )


def _require_current(db: Database, found: str) -> None:
    require_known(db, found)
    if found < schema.VERSION:
        raise ConfigError(f"the ledger at {db.where} has the older version {found}; run `capacity db upgrade`")
    if unsafe := db.read(_without_transactions):
        raise ConfigError(
            f"the ledger at {db.where} has tables that are not InnoDB ({', '.join(unsafe)}), and so could promise "
            "space twice; run `capacity db upgrade`"
        )


def _without_transactions(tx: sa.Connection) -> list[str]:
    if tx.dialect.name != "mysql":
        return []
    query = "SELECT table_name FROM information_schema.tables WHERE table_schema = DATABASE() AND engine <> 'InnoDB'"
    return sorted(set(tx.exec_driver_sql(query).scalars()) & {*schema.metadata.tables, "alembic_version"})


def version(tx: sa.Connection) -> str | None:
    if not sa.inspect(tx).has_table("alembic_version"):
        return None
    return tx.exec_driver_sql("SELECT version_num FROM alembic_version").scalar()


def _migrate(tx: sa.Connection, only_if_empty: bool, to: str = schema.VERSION) -> str:
    from alembic import command, config, util

    with _ALEMBIC, _alone(tx):
        if only_if_empty and (found := version(tx)):
            return found
        for table in _without_transactions(tx):
            tx.exec_driver_sql(f"ALTER TABLE {table} ENGINE = InnoDB")
        settings = config.Config(attributes={"connection": tx})
        settings.set_main_option("script_location", "capacity.ledger:migrations")
        try:
            command.upgrade(settings, to)
        except util.CommandError as error:
            raise ConfigError(f"the database holds no ledger that this program can upgrade: {error}") from None
        tx.commit()
    return to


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
