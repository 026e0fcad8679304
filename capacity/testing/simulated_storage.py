"""What simulated storage does, within one transaction. With running totals, no call has to sum the volumes."""

import json
import sqlite3
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from capacity.drivers.file.tagging import is_own
from capacity.errors import BackendError, VolumeInUse
from capacity.model import REVERT_TAG, BackendVolume, CapacityInfo
from capacity.units import GIB, show_gb

CHUNK_BYTES = 1 << 16
_SHARED = "store:"


class Storage:
    def __init__(self, db: sqlite3.Connection, section: str) -> None:
        self.db = db
        self.section = section

    def one(self, query: str, *values: object) -> Any:
        rows = self.db.execute(query, values).fetchall()
        return rows[0] if rows else None

    def configure(self, pools: Sequence[str], size_bytes: int, store: str | None, thin: bool, age_s: float) -> None:
        resized = self._set_section("age_s", age_s)["resized"]
        stores = {pool: _SHARED + store if store else f"pool:{self.section}#{pool}" for pool in pools}
        self.db.execute("UPDATE pools SET store = NULL WHERE section = ?", (self.section,))
        self.db.executemany(
            "INSERT INTO pools (section, pool, store, thin) VALUES (?, ?, ?, ?)"
            " ON CONFLICT DO UPDATE SET store = excluded.store, thin = excluded.thin",
            [(self.section, pool, key, thin) for pool, key in stores.items()],
        )
        self.db.executemany(
            "INSERT INTO stores (store, size, resized) VALUES (?, ?, ?) ON CONFLICT DO UPDATE SET size = excluded.size",
            [(key, size_bytes, resized) for key in set(stores.values())],
        )
        self.db.execute(
            "UPDATE stores SET used = (SELECT coalesce(sum(iif(thin, written, provisioned)), 0)"
            " FROM pools WHERE pools.store = stores.store)"
        )

    def resize(self, size_bytes: int) -> None:
        self._set_section("resized", size_bytes)
        query = "UPDATE stores SET resized = ? WHERE store IN (SELECT store FROM pools WHERE section = ?)"
        self.db.execute(query, (size_bytes, self.section))

    def set_identity(self, other_id: str | None) -> None:
        self._set_section("other_id", other_id)

    def _set_section(self, column: str, value: object) -> Any:
        self.db.execute("INSERT OR IGNORE INTO sections (section) VALUES (?)", (self.section,))
        return self.one(f"UPDATE sections SET {column} = ? WHERE section = ? RETURNING *", value, self.section)

    def _identity(self) -> str:
        query = "SELECT coalesce(other_id, id || ':' || section) FROM sections, file WHERE section = ?"
        return str(self.one(query, self.section)[0])

    def report(self, step_bytes: int, age_s: float) -> dict[str, CapacityInfo]:
        """Each pool as it was `age_s` ago."""
        new_provisioned: Counter[str] = Counter()
        new_used: Counter[str] = Counter()
        new_in_store: Counter[str] = Counter()
        query = "SELECT section, pool, store, provisioned, used FROM changes WHERE at > ?"
        for section, pool, store, provisioned, used in self.db.execute(query, (time.time() - age_s,)):
            new_in_store[store] += used
            if section == self.section:
                new_provisioned[pool] += provisioned
                new_used[pool] += used
        identity, file_id = self._identity(), self.one("SELECT id FROM file")[0]
        rows = self.db.execute(
            "SELECT pool, store, thin, provisioned, iif(thin, written, provisioned), coalesce(resized, size) - used"
            " FROM pools JOIN stores USING (store) WHERE section = ?",
            (self.section,),
        )
        return {
            pool: CapacityInfo(
                provisioned_gb=(provisioned - new_provisioned.get(pool, 0)) / GIB,
                allocated_gb=(used - new_used.get(pool, 0)) / GIB,
                available_gb=max(0, free + new_in_store.get(store, 0)) / GIB,
                thin=bool(thin),
                pool_id=_pool_id(identity, pool),
                store_id=f"{file_id}:{store}" if store.startswith(_SHARED) else None,
                step_bytes=step_bytes,
                age_s=age_s,
            )
            for pool, store, thin, provisioned, used, free in rows
        }

    def volumes(self, pool: str | None) -> list[BackendVolume]:
        query = "SELECT v.*, thin FROM volumes v JOIN pools USING (section, pool) WHERE section = ?"
        if pool is None:
            rows = self.db.execute(query + " ORDER BY v.id", (self.section,))
        else:
            rows = self.db.execute(query + " AND pool = ? ORDER BY v.name", (self.section, pool))
        return [
            BackendVolume(
                row["name"],
                row["pool"],
                row["size"],
                self._location(row["pool"], row["name"]),
                tags=json.loads(row["tags"]) or {},
                allocated_bytes=row["written" if row["thin"] else "size"],
            )
            for row in rows
        ]

    def _location(self, pool: str, name: str) -> str:
        return "/".join(filter(None, (self.section, pool, name)))

    def _find(self, volume: BackendVolume) -> Any:
        if not self.one("SELECT 1 FROM pools WHERE section = ? AND pool = ? AND store > ''", self.section, volume.pool):
            raise BackendError(f"{self.section} has no pool {volume.pool!r}")
        if volume.pool_id not in (None, _pool_id(self._identity(), volume.pool)):
            raise BackendError(f"{self.section} is not the storage that the ledger knows")
        query = "SELECT * FROM volumes WHERE section = ? AND pool = ? AND name = ?"
        return self.one(query, self.section, volume.pool, volume.backend_name)

    def require(self, volume: BackendVolume) -> Any:
        row = self._find(volume)
        if not row:
            raise BackendError(f"{self._location(volume.pool, volume.backend_name)} does not exist")
        return row

    def _require_own(self, volume: BackendVolume) -> Any:
        row = self.require(volume)
        if not is_own(json.loads(row["tags"]), volume):
            raise BackendError(f"{self._location(volume.pool, volume.backend_name)} is someone else's")
        return row

    def create_volume(self, volume: BackendVolume) -> str:
        location = self._location(volume.pool, volume.backend_name)
        if self._find(volume):
            self.extend_volume(volume)
        else:
            self._need(volume.pool, volume.size_bytes)
            self.put(volume.pool, volume.backend_name, volume.size_bytes, volume.tags)
        return location

    def snapshot_volume(self, snapshot: BackendVolume, volume: BackendVolume) -> str:
        return self.clone_volume(snapshot, volume)

    def clone_volume(self, volume: BackendVolume, source: BackendVolume) -> str:
        if self._find(volume):
            return self.create_volume(volume)
        old = self._require_own(source)
        location = self.create_volume(volume)
        self._share(old, self.require(volume), volume.is_snapshot)
        return location

    def revert_volume(self, volume: BackendVolume, source: BackendVolume) -> bool:
        row = self._find(volume)
        tags = (row and json.loads(row["tags"])) or {}
        if tags.pop(REVERT_TAG, None) != volume.tags[REVERT_TAG] or not volume.owns(tags):
            return False
        if row["in_use"]:
            raise VolumeInUse(f"{volume.backend_name} is open")
        self._require_own(source)
        self.remove(row)
        self.put(volume.pool, volume.backend_name, row["size"], tags)
        self._share(self.require(source), self.require(volume), snapshot=False)
        return True

    def _share(self, old: sqlite3.Row, new: sqlite3.Row, snapshot: bool) -> None:
        """Each block counts as written by one of a family, and as borrowed by the rest. A snapshot takes them over."""
        self.db.execute("INSERT OR IGNORE INTO shares VALUES (?, ?, 0, 0)", (old["id"], old["id"]))
        _, family, borrowed, _ = self.one("SELECT * FROM shares WHERE volume = ?", old["id"])
        self.db.execute(
            "INSERT INTO shares VALUES (?, ?, ?, ?)", (new["id"], family, borrowed + old["written"], snapshot)
        )
        self.db.execute(
            "INSERT INTO chunks SELECT ?, number, data FROM chunks WHERE volume = ?", (new["id"], old["id"])
        )
        if snapshot:
            self._hand_over(old["id"], new["id"], old["written"])

    def _hand_over(self, from_id: int, to_id: int, size_bytes: int) -> None:
        for volume_id, more in ((from_id, -size_bytes), (to_id, size_bytes)):
            self.db.execute("UPDATE volumes SET written = written + ? WHERE id = ?", (more, volume_id))
            self.db.execute("UPDATE shares SET borrowed = borrowed - ? WHERE volume = ?", (more, volume_id))

    def snapshot_bytes(self, pool: str) -> int:
        query = "SELECT total(size) FROM shares JOIN volumes ON id = volume WHERE snapshot AND section = ? AND pool = ?"
        return int(self.one(query, self.section, pool)[0])

    def extend_volume(self, volume: BackendVolume) -> None:
        row = self._require_own(volume)
        growth = volume.size_bytes - row["size"]
        if growth > 0:
            self._need(volume.pool, growth)
            self.db.execute("UPDATE volumes SET size = ? WHERE id = ?", (volume.size_bytes, row["id"]))
            self._count(volume.pool, growth, 0)

    def delete_volume(self, volume: BackendVolume) -> None:
        if self._find(volume):
            row = self._require_own(volume)
            if row["in_use"]:
                raise VolumeInUse(f"{volume.backend_name} is open")
            if self.one("SELECT 1 FROM mappings WHERE volume = ?", row["id"]):
                raise VolumeInUse(f"{volume.backend_name} is mapped to a host")
            self.remove(row)

    def connect_volume(self, volume: BackendVolume, connector: Mapping[str, Any]) -> dict[str, Any]:
        key = self._require_own(volume)["id"], json.dumps(connector, sort_keys=True)
        self.db.execute("INSERT OR IGNORE INTO mappings VALUES (?, ?, hex(randomblob(12)))", key)
        (password,) = self.one("SELECT password FROM mappings WHERE volume = ? AND connector = ?", *key)
        return {
            "kind": "simulated",
            "format": "raw",
            "pool": volume.pool,
            "name": volume.backend_name,
            "password": password,
        }

    def disconnect_volume(self, volume: BackendVolume, connector: Mapping[str, Any]) -> None:
        if row := self._find(volume):
            key = row["id"], json.dumps(connector, sort_keys=True)
            self.db.execute("DELETE FROM mappings WHERE volume = ? AND connector = ?", key)

    def adopt_volume(self, volume: BackendVolume) -> str:
        row = self.require(volume)
        self.db.execute("UPDATE volumes SET tags = ? WHERE id = ?", (json.dumps(dict(volume.tags)), row["id"]))
        return self._location(volume.pool, volume.backend_name)

    def put(self, pool: str, name: str, size_bytes: int, tags: Mapping[str, str] | None) -> None:
        self.db.execute("INSERT OR IGNORE INTO pools (section, pool) VALUES (?, ?)", (self.section, pool))
        self.db.execute(
            "INSERT INTO volumes (section, pool, name, size, tags) VALUES (?, ?, ?, ?, ?)",
            (self.section, pool, name, size_bytes, json.dumps(None if tags is None else dict(tags))),
        )
        self._count(pool, size_bytes, 0)

    def remove(self, row: sqlite3.Row) -> None:
        inherited = 0
        if own := self.one("DELETE FROM shares WHERE volume = ? RETURNING family", row["id"]):
            heir = self.one("SELECT * FROM shares WHERE family = ? ORDER BY borrowed DESC LIMIT 1", own["family"])
            if heir and (inherited := min(row["written"], heir["borrowed"])):
                self._hand_over(row["id"], heir["volume"], inherited)
        self.db.execute("DELETE FROM volumes WHERE id = ?", (row["id"],))
        for table in ("chunks", "mappings"):
            self.db.execute(f"DELETE FROM {table} WHERE volume = ?", (row["id"],))
        self._count(row["pool"], -row["size"], inherited - row["written"])

    def use(self, row: sqlite3.Row, more_bytes: int) -> None:
        """Count a write, which takes this much more physical space."""
        more = min(more_bytes, row["size"] - row["written"])
        self.db.execute(
            "UPDATE volumes SET written = written + ?, touches = touches + 1 WHERE id = ?", (more, row["id"])
        )
        self.db.execute("UPDATE shares SET borrowed = max(0, borrowed - ?) WHERE volume = ?", (more, row["id"]))
        self._count(row["pool"], 0, more)

    def read(self, row: sqlite3.Row, offset: int, count: int) -> bytes:
        end = max(offset, min(offset + count, row["size"]))
        first, last = offset // CHUNK_BYTES, (end - 1) // CHUNK_BYTES
        query = "SELECT number, data FROM chunks WHERE volume = ? AND number BETWEEN ? AND ?"
        chunks = dict(self.db.execute(query, (row["id"], first, last)).fetchall())
        data = b"".join(chunks.get(number) or bytes(CHUNK_BYTES) for number in range(first, last + 1))
        return data[offset % CHUNK_BYTES :][: end - offset]

    def write(self, row: sqlite3.Row, offset: int, data: bytes) -> None:
        if offset + len(data) > row["size"]:
            raise BackendError(f"a write goes past the end of {row['name']}")
        new_chunks = done = 0
        (borrowed,) = self.one("SELECT total(borrowed) FROM shares WHERE volume = ?", row["id"])
        while done < len(data):
            number, start = divmod(offset + done, CHUNK_BYTES)
            piece = data[done : done + CHUNK_BYTES - start]
            stored = self.one("SELECT data FROM chunks WHERE volume = ? AND number = ?", row["id"], number)
            chunk = bytearray(stored[0] if stored else CHUNK_BYTES)
            chunk[start : start + len(piece)] = piece
            self.db.execute("REPLACE INTO chunks VALUES (?, ?, ?)", (row["id"], number, chunk))
            new_chunks += not stored or new_chunks * CHUNK_BYTES < borrowed
            done += len(piece)
        self.use(row, new_chunks * CHUNK_BYTES)

    def _need(self, pool: str, size_bytes: int) -> None:
        thin, free = self.one(
            "SELECT thin, coalesce(resized, size) - used FROM pools JOIN stores USING (store)"
            " WHERE section = ? AND pool = ?",
            self.section,
            pool,
        )
        if not thin and size_bytes > free:
            raise BackendError(f"no space: needs {show_gb(size_bytes)} GB, has {show_gb(max(0, free))}")

    def _count(self, pool: str, provisioned: int, written: int) -> None:
        store, thin = self.one(
            "UPDATE pools SET provisioned = provisioned + ?, written = written + ? WHERE section = ? AND pool = ?"
            " RETURNING store, thin",
            *(provisioned, written, self.section, pool),
        )
        used = written if thin else provisioned
        self.db.execute("UPDATE stores SET used = used + ? WHERE store = ?", (used, store))
        oldest_s = self.one("SELECT max(age_s) FROM sections")[0]
        if oldest_s and store:
            now = time.time()
            self.db.execute("DELETE FROM changes WHERE at < ?", (now - oldest_s,))
            change = (now, self.section, pool, store, provisioned, used)
            self.db.execute("INSERT INTO changes VALUES (?, ?, ?, ?, ?, ?)", change)


def _pool_id(identity: str, pool: str) -> str:
    return f"{identity}#{pool}" if pool else identity
