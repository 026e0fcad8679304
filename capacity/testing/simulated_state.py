"""The SQLite file that holds simulated storage, so that it outlives a process and is shared by several."""

import fcntl
import os
import sqlite3
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from capacity import state_files
from capacity.errors import CapacityError

_SCHEMA = """
PRAGMA journal_mode = WAL;
BEGIN;
CREATE TABLE file AS SELECT lower(hex(randomblob(16))) AS id;
CREATE TABLE sections (section TEXT PRIMARY KEY, other_id TEXT, resized INT, age_s REAL DEFAULT 0);
CREATE TABLE stores (store TEXT PRIMARY KEY, size INT, resized INT, used INT DEFAULT 0) WITHOUT ROWID;
CREATE TABLE pools (
    section TEXT, pool TEXT, store TEXT, thin INT DEFAULT 0, provisioned INT DEFAULT 0, written INT DEFAULT 0,
    PRIMARY KEY (section, pool)) WITHOUT ROWID;
CREATE INDEX pools_by_store ON pools (store);
CREATE TABLE volumes (
    id INTEGER PRIMARY KEY AUTOINCREMENT, section TEXT, pool TEXT, name TEXT, size INT, tags TEXT,
    written INT DEFAULT 0, in_use INT DEFAULT 0, touches INT DEFAULT 0, UNIQUE (section, pool, name));
CREATE INDEX volumes_by_name ON volumes (name, section);
CREATE TABLE chunks (volume INT, number INT, data BLOB, PRIMARY KEY (volume, number));
CREATE TABLE changes (at REAL, section TEXT, pool TEXT, store TEXT, provisioned INT, used INT);
CREATE INDEX changes_by_time ON changes (at);
CREATE TABLE calls (section TEXT, call TEXT, count INT, PRIMARY KEY (section, call)) WITHOUT ROWID;
CREATE TABLE faults (id INTEGER PRIMARY KEY, section TEXT, call TEXT, pool TEXT, error TEXT, moment TEXT, times INT);
CREATE TABLE gates (
    id INTEGER PRIMARY KEY AUTOINCREMENT, section TEXT, call TEXT, moment TEXT,
    reached INT DEFAULT 0, resumed INT DEFAULT 0);
CREATE TABLE late (id INTEGER PRIMARY KEY, section TEXT, call TEXT, volume TEXT);
PRAGMA user_version = 1;
COMMIT;
"""
_SHARING = """
BEGIN;
CREATE TABLE shares (volume INTEGER PRIMARY KEY, family INT, borrowed INT, snapshot INT);
CREATE INDEX shares_by_family ON shares (family);
PRAGMA user_version = 2;
COMMIT;
"""
_MAPPING = """
BEGIN;
CREATE TABLE mappings (volume INT, connector TEXT, password TEXT, PRIMARY KEY (volume, connector));
PRAGMA user_version = 3;
COMMIT;
"""


class StateFile:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._lock = threading.Lock()
        self._kept: sqlite3.Connection | None = None

    def keep_open(self) -> None:
        """Use one connection until `close`. Otherwise each transaction has its own."""
        with self._lock:
            self._kept = self._kept or self._connect()

    def close(self) -> None:
        with self._lock:
            if self._kept:
                self._kept.close()
            self._kept = None

    @contextmanager
    def transaction(self) -> Iterator[sqlite3.Connection]:
        with self._lock:
            db = self._kept or self._connect()
            try:
                db.execute("BEGIN IMMEDIATE")
                yield db
                db.commit()
            except CapacityError:
                # A refusal comes before any change to the storage, and its call still counts.
                db.commit()
                raise
            finally:
                db.rollback()
                if db is not self._kept:
                    db.close()

    def _connect(self) -> sqlite3.Connection:
        state_files.make_folder(self._path.parent)
        folder = os.open(self._path.parent, os.O_RDONLY)
        try:
            # SQLite doesn't wait for another process that is switching the same new file to WAL.
            fcntl.flock(folder, fcntl.LOCK_EX)
            if not self._path.exists():
                os.close(state_files.open_file(self._path, os.O_RDWR))
            db = sqlite3.connect(self._path, timeout=30, isolation_level=None, check_same_thread=False)
            db.row_factory = sqlite3.Row
            db.execute("PRAGMA synchronous = OFF")
            for script in (_SCHEMA, _SHARING, _MAPPING)[db.execute("PRAGMA user_version").fetchone()[0] :]:
                db.executescript(script)
            return db
        finally:
            fcntl.flock(folder, fcntl.LOCK_UN)
            os.close(folder)
