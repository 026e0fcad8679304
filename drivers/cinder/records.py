"""What Cinder would keep in its database, and what its drivers can't store: sizes, tags and mappings."""

import fcntl
import json
import os
import sqlite3
import time
import uuid
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from capacity.errors import BackendError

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


class Records:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._path = folder / "records.sqlite"

    def make(self) -> None:
        """Where there are records already, they stay as they are."""
        _make_private(self._path, is_folder=False)
        _make_private(self.folder / "lock", is_folder=False)
        with self._open() as db:
            db.executescript(_TABLES)
            db.execute("INSERT OR IGNORE INTO notes VALUES ('id', ?)", [json.dumps(uuid.uuid4().hex)])

    @contextmanager
    def _open(self) -> Iterator[sqlite3.Connection]:
        try:
            with closing(sqlite3.connect(f"{self._path.as_uri()}?mode=rw", uri=True, timeout=30)) as db, db:
                db.execute("PRAGMA synchronous = EXTRA")
                db.execute("PRAGMA secure_delete = ON")
                yield db
        except sqlite3.Error as error:
            raise BackendError(
                f"the records of this backend's volumes, {self._path}, can't be used: {error}. "
                "Restore them, or set cinder_records to the folder that has them"
            ) from error

    def note(self, name: str, default: Any = None) -> Any:
        with self._open() as db:
            row = db.execute("SELECT value FROM notes WHERE name = ?", [name]).fetchone()
        return json.loads(row[0]) if row else default

    def set_note(self, name: str, value: Any) -> None:
        with self._open() as db:
            db.execute("INSERT OR REPLACE INTO notes VALUES (?, ?)", [name, json.dumps(value)])

    def get(self, name: str) -> Record | None:
        with self._open() as db:
            row = db.execute("SELECT record FROM volumes WHERE name = ?", [name]).fetchone()
        return Record(**json.loads(row[0])) if row else None

    def all(self, with_deleted: bool = False) -> list[Record]:
        with self._open() as db:
            found = [Record(**json.loads(text)) for (text,) in db.execute("SELECT record FROM volumes")]
        return [each for each in found if with_deleted or each.state != "deleted"]

    def put(self, *records: Record) -> None:
        with self._open() as db:
            rows = [(each.name, json.dumps(vars(each))) for each in records]
            db.executemany("INSERT OR REPLACE INTO volumes VALUES (?, ?)", rows)

    def drop(self, name: str) -> None:
        with self._open() as db:
            db.execute("DELETE FROM volumes WHERE name = ?", [name])

    @contextmanager
    def locked(self, wait_s: float) -> Iterator[int]:
        """One change at a time among all processes, since a driver guards its storage only against its own threads.

        It is closed and never unlocked, so that it lasts while a child's keeper still has a copy.
        """
        try:
            fd = os.open(self.folder / "lock", os.O_RDWR | os.O_NOFOLLOW)
        except OSError as error:
            raise BackendError(f"{self.folder / 'lock'} can't be opened: {error.strerror}") from error
        try:
            deadline = time.monotonic() + wait_s
            while not _try_lock(fd):
                if time.monotonic() > deadline:
                    raise BackendError(
                        f"another call, or a command of one, has held {self.folder}/lock for {wait_s:g} s"
                    )
                time.sleep(0.02)
            yield fd
        finally:
            os.close(fd)


def _try_lock(fd: int) -> bool:
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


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
