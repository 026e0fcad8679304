"""Copies a ledger from any database to a SQLite file, and from such a file into any database."""

import contextlib
import os
import sqlite3
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import sqlalchemy as sa

from capacity import state_files
from capacity.config.values import Config
from capacity.errors import ConfigError, Conflict, InvalidRequest, LedgerError, LedgerUnavailable, NotFound
from capacity.ledger import migrate, schema, settings
from capacity.ledger.clock import NOW
from capacity.ledger.database import Database, may_have_committed
from capacity.ledger.schema import backends, changes, claims, ledger, pools, rounds, tokens, volumes
from capacity.model.states import ClaimState, Operation, states_where

#: One statement may have a whole table to get through.
TIMEOUT_S = 60
_BATCH = 1000
_SQLITE_SUFFIXES = ("", "-wal", "-shm")
_UNREPORTED = "the ledger was restored, and it has not reported since"
# These tell of the processes and trace files that there are now, so a restore leaves them as they are.
_PRESENT = (schema.agents, schema.trace_files, schema.trace_parts)
# A new ledger has rows in some of these, and none holds anything of a user's.
_BOOKKEEPING = (ledger, rounds, changes, backends, *_PRESENT)
_TOKEN_TABLES = (tokens, schema.revoked_tokens)


@dataclass(frozen=True, slots=True)
class Restored:
    #: The backup's, before it was migrated.
    version: str
    volumes: int
    #: Those that are valid now, and those of the backup that are not.
    tokens: int
    tokens_left_out: int
    #: Where a SQLite ledger that could not be read was put.
    damaged_file: Path | None = None


def backup(config: Config, target: Path) -> None:
    with contextlib.closing(Database(config, least_timeout_s=TIMEOUT_S)) as db:
        if (db.file and not os.path.exists(db.file)) or (version := db.read(migrate.version)) is None:
            raise NotFound(f"there is no ledger at {db.where}")
        # Under another name until it is whole, so that a copy that was cut short is never taken for a backup.
        partial = target.with_name(f".{target.name}.{os.getpid()}")
        try:
            if os.path.lexists(target):
                raise FileExistsError
            _remove(partial)
            state_files.touch(partial)
            if db.file:
                with db.engine.connect() as source, contextlib.closing(sqlite3.connect(partial)) as copy:
                    source.connection.driver_connection.backup(copy)  # type: ignore[union-attr]
            else:
                _copy_from_server(config, db, version, partial)
            with contextlib.closing(sqlite3.connect(partial)) as copy:
                # One file, which can be read where nothing can be written.
                copy.execute("PRAGMA journal_mode = DELETE")
            os.link(partial, target)
            _sync(target.parent)
        except FileExistsError:
            raise Conflict(f"{target} exists, and a backup overwrites nothing") from None
        except (OSError, sqlite3.Error, sa.exc.DBAPIError) as error:
            raise LedgerUnavailable(f"can't copy the ledger to {target}: {getattr(error, 'strerror', error)}") from None
        finally:
            with contextlib.suppress(OSError):
                _remove(partial)


def restore(config: Config, file: Path, replace: bool, keep_tokens: bool) -> Restored:
    with contextlib.closing(Database(config, least_timeout_s=TIMEOUT_S)) as db:
        if db.file and os.path.exists(file) and os.path.exists(db.file) and file.samefile(db.file):
            raise InvalidRequest(f"{file} is the ledger itself, not a backup of it")
        with _current_copy(config, file) as (source, version):
            if db.file and _is_damaged(db, db.file):
                if not replace:
                    raise Conflict(f"the ledger at {db.where} is damaged; --replace puts it aside, and restores anew")
                return _replace_damaged(config, db.file, source, version, keep_tokens)
            if not replace and (db.file is None or os.path.exists(db.file)) and db.read(_holds_anything):
                raise _occupied(db)
            migrate.upgrade(db)
            return Restored(version, *db.write(_load, db, source, replace, keep_tokens))


def _copy_from_server(config: Config, db: Database, version: str, file: Path) -> None:
    """At the version that it has, so that a ledger can be backed up before it is upgraded."""
    migrate.require_known(db, version)

    def copy_tables(copy: sa.Connection) -> None:
        tables = sa.MetaData()
        tables.reflect(copy)
        with db.snapshot() as source:
            for name in tables.tables.keys() - {table.name for table in _PRESENT}:
                copy.execute(sa.delete(tables.tables[name]))
                _copy_rows(source, copy, tables.tables[name])

    with contextlib.closing(Database(config, file)) as local:
        migrate.upgrade(local, version)
        local.write(copy_tables)


@contextlib.contextmanager
def _current_copy(config: Config, file: Path) -> Iterator[tuple[Database, str]]:
    """A checked and migrated copy of the backup, which is itself left as it is, and the version that it had."""
    if not file.is_file():
        raise NotFound(f"there is no backup at {file}")
    with tempfile.TemporaryDirectory(prefix="capacity-restore-") as folder:
        path = Path(folder, "ledger.db")
        # With a log beside it, it is a ledger that was in use, and the log has its last commits.
        access = "mode=ro" if os.path.exists(f"{file}-wal") else "immutable=1"
        try:
            with (
                contextlib.closing(sqlite3.connect(f"{file.absolute().as_uri()}?{access}", uri=True)) as original,
                contextlib.closing(sqlite3.connect(path)) as copy,
            ):
                original.backup(copy)
                if (verdict := copy.execute("PRAGMA integrity_check(1)").fetchone()[0]) != "ok":
                    raise sqlite3.DatabaseError(" ".join(verdict.split()))
        except sqlite3.Error as error:
            raise InvalidRequest(f"{file} is not a whole file from `capacity db backup`: {error}") from None
        with contextlib.closing(Database(config, path)) as source:
            source.where = str(file)
            try:
                if (version := source.read(migrate.version)) is None:
                    raise InvalidRequest(f"{file} holds no ledger")
                migrate.upgrade(source)
                migrate.open_ledger(source)
            except (ConfigError, LedgerError, sa.exc.InvalidRequestError) as error:
                raise InvalidRequest(f"{file} can't be restored: {error}") from None
            yield source, version


def _is_damaged(db: Database, file: Path) -> bool:
    if not os.path.exists(file):
        return False
    migrate.require_rights(file)
    try:
        with contextlib.closing(sqlite3.connect(file, timeout=db.timeout_s)) as current:
            return bool(current.execute("PRAGMA quick_check(1)").fetchone()[0] != "ok")
    except sqlite3.DatabaseError as error:
        if error.sqlite_errorcode & 0xFF in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
            return True
        raise LedgerUnavailable(f"the ledger at {db.where} can't be used: {error}") from None


def _replace_damaged(config: Config, file: Path, source: Database, version: str, keep_tokens: bool) -> Restored:
    """The new ledger is made beside it, so that a failure never leaves an empty one in its place."""
    new, aside = (file.with_name(f"{file.name}.{word}-{time.time_ns()}") for word in ("restored", "damaged"))
    try:
        with contextlib.closing(Database(config, new)) as db:
            migrate.upgrade(db)
            counts = db.write(_load, db, source, True, keep_tokens)
        os.link(file, aside)
        # Left beside the new file, the log would be taken for that one's.
        for suffix in _SQLITE_SUFFIXES[1:]:
            with contextlib.suppress(FileNotFoundError):
                os.rename(f"{file}{suffix}", f"{aside}{suffix}")
        os.replace(new, file)
        _sync(file.parent)
    finally:
        _remove(new)
    return Restored(version, *counts, aside)


def _holds_anything(tx: sa.Connection) -> bool:
    """At any version."""
    names = set(sa.inspect(tx).get_table_names()) & schema.metadata.tables.keys()
    tables = [sa.table(name) for name in names - {table.name for table in _BOOKKEEPING}]
    return any(tx.execute(sa.select(sa.literal(1)).select_from(table).limit(1)).first() for table in tables)


def _occupied(db: Database) -> Conflict:
    return Conflict(f"the ledger at {db.where} is not empty; to put the backup in its place, add --replace")


def _load(tx: sa.Connection, db: Database, backup: Database, replace: bool, keep_tokens: bool) -> tuple[int, int, int]:
    """Returns how many volumes and tokens it has now, and how many of the backup's tokens it lacks."""
    tables = list(schema.metadata.tables.values())
    if tx.dialect.name == "postgresql":
        tx.exec_driver_sql(f"LOCK TABLE {', '.join(table.name for table in tables)} IN EXCLUSIVE MODE")
    tx.execute(sa.update(ledger).values(restores=ledger.c.restores + 1))
    if not (replace or may_have_committed(tx)) and _holds_anything(tx):
        raise _occupied(db)
    numbers = (ledger.c.restores, changes.c.id, rounds.c.id, pools.c.generation)
    before = [_highest(tx, column) for column in numbers]
    decided = settings.decisions(tx)
    with backup.snapshot() as source:
        for table in tables:
            if table not in (*_TOKEN_TABLES, *_PRESENT):
                tx.execute(sa.delete(table))
                _copy_rows(source, tx, table)
        left_out = _merge_tokens(source, tx, keep_tokens)

    settings.keep_newer(tx, decided)

    # Past all that a process which is still running has seen, so that it reads everything again.
    restores, change, round_number, generation = (
        max(was, _highest(tx, column)) + 1 for was, column in zip(before, numbers, strict=True)
    )
    tx.execute(sa.update(ledger).values(restores=restores))
    tx.execute(sa.insert(changes).values(id=change, store_id=None, totals_only=False))
    tx.execute(sa.insert(rounds).values(id=round_number, boot_id="", began_us=0))
    tx.execute(sa.update(pools).values(generation=generation))
    _await_reports(tx)
    _doubt_work_in_flight(tx)
    if tx.dialect.name == "postgresql":
        _advance_sequences(tx, tables)
    return _count(tx, volumes, volumes.c.parent_id.is_(None)), _count(tx, tokens), left_out


def _await_reports(tx: sa.Connection) -> None:
    """The limits know nothing of what was made since the backup, so nothing may be claimed before a new report."""
    window, figures_us = (
        sa.select(column).where(backends.c.name == pools.c.backend).scalar_subquery()
        for column in (backends.c.window_round, backends.c.began_us)
    )
    unreported = {"fault": _UNREPORTED, "window_round": sa.func.coalesce(window, 0)}
    unreported |= {"down_us": NOW, "figures_us": figures_us}
    tx.execute(sa.update(pools).where(pools.c.fault.is_(None)).values(unreported))


def _doubt_work_in_flight(tx: sa.Connection) -> None:
    """Its owners have long gone, and may have finished it or called it off."""
    in_flight = claims.c.state.in_(states_where(lambda rule: rule.resumed_by))
    tx.execute(sa.update(claims).where(in_flight).values(lease_until_us=0))
    # Ledger version 0001 left no mark on the backend when it called a delete off.
    unmarked = (claims.c.state == ClaimState.DELETING) & claims.c.delete_ids.is_(None)
    tx.execute(sa.update(claims).where(unmarked).values(disputed=True))
    # These may have been finished and used since, which only tags can rule out.
    unconfirmed = claims.c.state.in_([ClaimState.FILLING, ClaimState.SCRATCH])
    tx.execute(sa.update(claims).where(unconfirmed).values(disputed=True))
    tx.execute(sa.update(volumes).where(volumes.c.operation == Operation.CREATE).values(lease_until_us=0))
    # An offer may have been withdrawn since, and its key must not work again.
    tx.execute(sa.update(volumes).where(volumes.c.transfer_id.is_not(None)).values(transfer_id=None, transfer=None))


def _merge_tokens(source: sa.Connection, tx: sa.Connection, keep_tokens: bool) -> int:
    """The ledger's own tokens stand: a backup can't know which of its tokens were revoked after it was taken."""
    revoked_ids = sa.select(schema.revoked_tokens.c.id)
    revoked = set(tx.execute(revoked_ids).scalars())
    if more := set(source.execute(revoked_ids).scalars()) - revoked:
        tx.execute(sa.insert(schema.revoked_tokens), [{"id": token_id} for token_id in more])
    theirs = [row._asdict() for row in source.execute(sa.select(tokens))]
    if keep_tokens and not _count(tx, tokens) and (valid := [row for row in theirs if row["id"] not in revoked]):
        tx.execute(sa.insert(tokens), valid)
    tx.execute(sa.delete(tokens).where(tokens.c.id.in_(revoked_ids)))
    return len({row["id"] for row in theirs} - set(tx.execute(sa.select(tokens.c.id)).scalars()))


def _advance_sequences(tx: sa.Connection, tables: list[sa.Table]) -> None:
    """PostgreSQL doesn't count the ids that an insert names. A rollback won't undo this, so they only ever rise."""
    for table in tables:
        if (column := table.autoincrement_column) is not None:
            sequence = sa.func.pg_get_serial_sequence(table.name, column.name)
            highest = sa.func.greatest(_highest(tx, column), sa.func.nextval(sequence))
            tx.execute(sa.select(sa.func.setval(sequence, highest)))


def _copy_rows(source: sa.Connection, target: sa.Connection, table: sa.Table) -> None:
    for rows in source.execute(sa.select(table).execution_options(yield_per=_BATCH)).mappings().partitions():
        target.execute(sa.insert(table), [dict(row) for row in rows])


def _highest(tx: sa.Connection, column: sa.ColumnElement[int]) -> int:
    return tx.execute(sa.select(sa.func.max(column))).scalar() or 0


def _count(tx: sa.Connection, table: sa.Table, *conditions: sa.ColumnElement[bool]) -> int:
    return tx.execute(sa.select(sa.func.count()).select_from(table).where(*conditions)).scalar_one()


def _remove(file: Path) -> None:
    for suffix in _SQLITE_SUFFIXES:
        Path(f"{file}{suffix}").unlink(missing_ok=True)


def _sync(folder: Path) -> None:
    fd = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)
