"""What Cinder would keep in its database, and what its drivers can't store: sizes, tags and mappings."""

import json
import os
import sqlite3
import uuid
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from capacity.errors import BackendError
from capacity.model.backend import TRASHED_TAG, UNFINISHED_TAG

_TABLES = """
CREATE TABLE IF NOT EXISTS volumes (name TEXT PRIMARY KEY, record TEXT NOT NULL);
CREATE TABLE IF NOT EXISTS notes (name TEXT PRIMARY KEY, value TEXT NOT NULL);
"""


@dataclass
class Record:
    #: The core's name for it.
    name: str
    #: Its id and its name for Cinder's driver.
    id: str
    location: str
    pool: str
    #: The size that it is known to have at least.
    size_gb: int
    #: "making" is written before the driver is asked. "offered" is Cinder's, and not adopted yet. "deleted" stays only
    #: for what was Cinder's, so that the export can't bring it back.
    state: Literal["making", "ready", "offered", "deleted"] = "making"
    tags: dict[str, str] = field(default_factory=dict)
    extra_specs: dict[str, str] = field(default_factory=dict)
    #: For a snapshot, its volume's name.
    origin: str | None = None
    #: For a clone, the location of the volume that it came from.
    source: str | None = None
    #: The driver's model updates, such as provider_location. They may hold a CHAP password.
    fields: dict[str, Any] = field(default_factory=dict, repr=False)
    #: Each is written before the driver is asked to map it.
    connectors: list[dict[str, Any]] = field(default_factory=list, repr=False)
    #: The size of an extend that got no answer, and the time until which it, or a delete, may still land.
    unanswered_gb: int = 0
    settles_at: float = 0
    #: For a snapshot: the storage was seen to set its whole size aside.
    reserved: bool = False
    #: The connector whose disconnect has begun and not ended.
    leaving: dict[str, Any] | None = field(default=None, repr=False)
    #: The record comes from a backup, so the volume may have mappings that it lacks.
    restored: bool = False
    #: The volume may have grown since that backup.
    size_in_doubt: bool = False

    def raise_size(self, size_gb: int) -> None:
        """Take in a size that the storage or Cinder has shown. A record's size never falls."""
        self.size_gb, self.size_in_doubt = max(self.size_gb, size_gb), False

    def from_a_backup(self) -> "Record":
        """The volume may have been undeleted or finished since, so nothing here may let it pass for garbage.

        It loses the trash's mark. An unfinished one loses all its tags, which leaves it to the operator.
        """
        tags = {key: value for key, value in self.tags.items() if key != TRASHED_TAG}
        state = self.state
        if state == "making" or UNFINISHED_TAG in tags:
            state, tags = "ready", {}
        return replace(self, state=state, tags=tags, leaving=None, restored=True, size_in_doubt=not self.origin)


class Records:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.lock_path = folder / "lock"
        self._path = folder / "records.sqlite"
        #: Its length is the number of changes, which the records count too. Restored ones have counted fewer.
        self._changes = folder / "changes"

    def make(self) -> None:
        """Where there are records already, they stay as they are."""
        for path in (self._path, self._changes, self.lock_path):
            _make_private(path, is_folder=False)
        with self._open() as db:
            db.executescript(_TABLES)
            db.execute("INSERT OR IGNORE INTO notes VALUES ('id', ?)", [json.dumps(uuid.uuid4().hex)])

    def notice_restore(self) -> None:
        """Mark all records as doubtful if they have come from a backup.

        Records that were restored alone have counted too few changes. In a folder that was restored as a whole, the
        lock's file has another ctime, since nothing of ours ever changes that file.
        """
        with self._open() as db:
            changes, lock_ns = self._changes.stat().st_size, self.lock_path.stat().st_ctime_ns

            def is_restored() -> bool:
                return bool(_note(db, "changes", 0) < changes or _note(db, "lock_ns", None) != lock_ns)

            if not is_restored():
                return
            db.execute("BEGIN IMMEDIATE")
            if is_restored():
                _put(db, [each.from_a_backup() for each in _all(db)])
                _set_note(db, "changes", max(changes, _note(db, "changes", 0)))
                _set_note(db, "lock_ns", lock_ns)

    @contextmanager
    def _changing(self) -> Iterator[sqlite3.Connection]:
        """The file of changes grows only after the commit, so a crash between the two doesn't pass for a restore."""
        with self._open() as db:
            yield db
            _set_note(db, "changes", changes := _note(db, "changes", 0) + 1)
            db.commit()
            os.truncate(self._changes, changes)

    @contextmanager
    def _open(self) -> Iterator[sqlite3.Connection]:
        try:
            with closing(sqlite3.connect(f"{self._path.as_uri()}?mode=rw", uri=True, timeout=30)) as db, db:
                db.execute("PRAGMA synchronous = EXTRA")
                db.execute("PRAGMA secure_delete = ON")
                yield db
        except (sqlite3.Error, OSError) as error:
            raise BackendError(
                f"the records of this backend's volumes, {self._path}, can't be used: {error}. "
                "Restore them, or set cinder_records to the folder that has them"
            ) from error

    def note(self, name: str, default: Any = None) -> Any:
        with self._open() as db:
            return _note(db, name, default)

    def set_note(self, name: str, value: Any) -> None:
        with self._open() as db:
            _set_note(db, name, value)

    def get(self, name: str) -> Record | None:
        with self._open() as db:
            row = db.execute("SELECT record FROM volumes WHERE name = ?", [name]).fetchone()
        return Record(**json.loads(row[0])) if row else None

    def all(self, with_deleted: bool = False) -> list[Record]:
        with self._open() as db:
            return [each for each in _all(db) if with_deleted or each.state != "deleted"]

    def put(self, *records: Record) -> None:
        with self._changing() as db:
            _put(db, records)

    def drop(self, name: str) -> None:
        with self._changing() as db:
            db.execute("DELETE FROM volumes WHERE name = ?", [name])


def _note(db: sqlite3.Connection, name: str, default: Any) -> Any:
    row = db.execute("SELECT value FROM notes WHERE name = ?", [name]).fetchone()
    return json.loads(row[0]) if row else default


def _set_note(db: sqlite3.Connection, name: str, value: Any) -> None:
    db.execute("INSERT OR REPLACE INTO notes VALUES (?, ?)", [name, json.dumps(value)])


def _all(db: sqlite3.Connection) -> list[Record]:
    return [Record(**json.loads(text)) for (text,) in db.execute("SELECT record FROM volumes")]


def _put(db: sqlite3.Connection, records: Iterable[Record]) -> None:
    rows = [(each.name, json.dumps(vars(each))) for each in records]
    db.executemany("INSERT OR REPLACE INTO volumes VALUES (?, ?)", rows)


def _make_private(path: Path, is_folder: bool) -> None:
    """It belongs to the owner of the folder above, also when root makes it."""
    if not path.parent.is_dir():
        _make_private(path.parent, is_folder=True)
    with suppress(FileExistsError):
        if is_folder:
            path.mkdir(0o700)
        else:
            os.mknod(path, 0o600)
        if os.geteuid() == 0:
            owner = path.parent.stat()
            os.chown(path, owner.st_uid, owner.st_gid, follow_symlinks=False)
