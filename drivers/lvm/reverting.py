"""Reverts a volume by renames. `lvconvert --merge` would use up the snapshot, and wait for an open volume."""

import hashlib
import secrets
from collections.abc import Callable
from dataclasses import replace

from capacity.drivers.lvm.client import Client
from capacity.drivers.lvm.report import LogicalVolume, Pool
from capacity.errors import BackendError, VolumeInUse
from capacity.model import REVERT_TAG, BackendVolume


class Reverting:
    """One call's work. Each step reads the group again, since an earlier or a duplicate call may have done it."""

    def __init__(self, client: Client, volume: BackendVolume, source: BackendVolume) -> None:
        self._client, self._volume, self._source, self._name = client, volume, source, volume.backend_name
        # Of this revert alone, so that a late command can't reach another's.
        digest = hashlib.sha256(f"{self._name} {volume.tags[REVERT_TAG]}".encode()).hexdigest()[:16]
        self._old = f"capacity-replaced-{digest}"
        self._new = f"capacity-reverted-{digest}" if source.is_snapshot else source.backend_name

    def run(self, pool: Pool, delete: Callable[[BackendVolume], object]) -> bool:
        """Put the old volume aside, give the new one its name, and delete the old one.

        A late duplicate's rename can put the reverted volume aside instead. So each rename goes to a name of its own,
        and what it has caught is put back unless it has this revert's mark.
        """
        if self._is_marked(lv := pool.volumes.get(self._name)) and lv:
            pool.require_unused(self._name)
            self._prepare(pool, lv)
            self._rename(self._name, self._old + secrets.token_hex(8))
            pool = self._client.read(self._volume)
        aside = [lv for name, lv in pool.volumes.items() if name.startswith(self._old) and name != self._old]
        old, late = (next((lv for lv in aside if self._is_marked(lv) is want), None) for want in (True, False))
        acted = False
        if self._name not in pool.volumes and late:
            self._rename(late.name, self._name)
        elif self._name not in pool.volumes and old:
            if old.open:
                self._rename(old.name, self._name)
                raise BackendError(f"{self._client.spec(self._name)} was opened while it was being reverted")
            self._client.retag(pool.existing(self._new), self._kept_tags(old))
            self._rename(self._new, self._name)
            acted = True
        if not acted and self._source.is_snapshot and self._new in pool.volumes:
            self._client.remove(self._new)
        if old:
            self._rename(old.name, self._old)
        try:
            delete(replace(self._volume, backend_name=self._old, location=None))
        except VolumeInUse as error:
            raise BackendError(f"the volume is reverted, but its old data is not removed yet: {error}") from error
        return acted

    def _rename(self, name: str, new_name: str) -> None:
        self._client.run("lvrename", self._client.spec(name), new_name)

    def _prepare(self, pool: Pool, lv: LogicalVolume) -> None:
        size_bytes = max(lv.size_bytes, self._volume.size_bytes)
        if self._new not in pool.volumes:
            source = pool.own(self._source)
            self._client.snapshot(pool, source, self._new, self._kept_tags(lv), writable=True)
        # A snapshot that was taken just now is not in this reading, and has its source's size.
        new = pool.volumes.get(self._new) or pool.volumes.get(self._source.backend_name, lv)
        if new.size_bytes < size_bytes:
            if not pool.thin:
                raise BackendError(f"{self._client.spec(self._name)} is larger than the ledger says")
            self._client.run("lvextend", "--size", pool.size_arg(size_bytes), self._client.spec(self._new))

    def _is_marked(self, lv: LogicalVolume | None) -> bool:
        tags = (lv.tags if lv else None) or {}
        return tags.get(REVERT_TAG) == self._volume.tags[REVERT_TAG] and self._volume.owns(tags)

    def _kept_tags(self, lv: LogicalVolume) -> dict[str, str]:
        return {key: value for key, value in (lv.tags or {}).items() if key != REVERT_TAG}
