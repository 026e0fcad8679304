"""Makes, grows and removes thick volumes so that no tenant reads another's data.

Space is zeroed only while it is in a scratch volume, which has a name of its own and no user. So a call that is late,
or repeated after a crash, can't zero what a guest has written.
"""

import hashlib
import os
import random
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from capacity.drivers.lvm import device
from capacity.drivers.lvm.client import Client
from capacity.drivers.lvm.report import Extents, LogicalVolume, Pool
from capacity.errors import BackendError, OutcomeUnknown, VolumeInUse
from capacity.model import BackendVolume

#: The prefixes of the scratch volumes' names.
_MAKING, _GROWING, _CLEARING = SCRATCH = ("capacity-making-", "capacity-growing-", "capacity-clearing-")
#: How often a step is retried when a concurrent change to the group may explain its failure.
_MAX_RETRIES = 12


class Zeroing:
    """One call's work on one volume. Each step reads the group again, since a duplicate call may have done it."""

    def __init__(self, client: Client, volume: BackendVolume) -> None:
        self._client, self._volume, self._name = client, volume, volume.backend_name
        self._digest = hashlib.sha256(self._name.encode()).hexdigest()[:16]
        #: The UUIDs of the scratch volumes that this call has zeroed.
        self._zeroed: set[str] = set()
        self._clean_extents: list[Extents] = []
        self._was_making = False

    def create(self, pool: Pool) -> Pool:
        return self._run(self._create_step, pool)

    def _create_step(self, pool: Pool) -> bool:
        scratch = self._scratch(pool, _MAKING)
        if self._name in pool.group.volumes:
            if not scratch:
                return True
            self._client.remove(scratch.name)
        elif not scratch:
            if self._was_making:
                raise BackendError(f"{self._client.spec(self._name)} was deleted while it was being made")
            self._client.create(pool, _MAKING + self._digest, self._volume, self._volume.size_bytes)
            self._was_making = True
        else:
            self._was_making = True
            with self._locked_and_zeroed(pool, scratch):
                self._client.run("lvrename", self._client.spec(scratch.name), self._name)
        return False

    def grow(self, pool: Pool) -> None:
        """LVM can't join two volumes, so the zeroed scratch one is removed, and the volume extended onto its place."""
        try:
            self._run(self._grow_step, pool)
        except BackendError as error:
            try:
                if scratch := self._scratch(self._client.read(self._volume), _GROWING):
                    self._client.remove(scratch.name)
            except (BackendError, VolumeInUse):
                # So that the space stays claimed, and the call is repeated.
                raise OutcomeUnknown(f"{error}; its scratch volume may remain") from error
            raise

    def _grow_step(self, pool: Pool) -> bool:
        lv, scratch = pool.own(self._volume), self._scratch(pool, _GROWING)
        if lv.size_bytes >= self._volume.size_bytes:
            if scratch:
                # An open one belongs to a later extend.
                with suppress(VolumeInUse):
                    self._client.remove(scratch.name)
            return True
        stripes, size_bytes = pool.group.growth(lv, self._volume.size_bytes)
        if scratch:
            if scratch.size_bytes == size_bytes:
                with self._locked_and_zeroed(pool, scratch):
                    self._clean_extents = pool.group.extents(scratch)
            self._client.remove(scratch.name)
        elif self._clean_extents and pool.group.are_free(self._clean_extents):
            size = pool.size_arg(self._volume.size_bytes)
            places = (each.argument for each in self._clean_extents)
            self._client.run("lvextend", "--size", size, self._client.spec(self._name), *places)
        else:
            self._clean_extents = []
            near = pool.group.room_near(lv, stripes, size_bytes)
            self._client.create(pool, _GROWING + self._digest, self._volume, size_bytes, stripes, near)
        return False

    def rename_for_clearing(self, lv: LogicalVolume) -> None:
        """Rename an unused volume, so that nobody opens it half cleared, and a repeated delete finds it."""
        client, spec = self._client, self._client.spec(lv.name)
        if lv.row["lv_permissions"] == "read-only-override":
            raise BackendError(f"{spec} can't be zeroed, since lvm.conf has it in read_only_volume_list")
        if not client.activates and not lv.layout <= {"linear", "striped"}:
            raise BackendError(f"{spec} can't be zeroed while lvm.conf has activation = 0")
        if lv.cached:
            # LVM drops the cache of a volume that it removes, and with it any zeros that are not yet written back.
            client.run("lvconvert", "--yes", "--uncache", spec)
        # This fails if it was opened meanwhile, and afterwards it can't be.
        client.run("lvchange", "--activate", "n", spec)
        try:
            client.run("lvrename", spec, _CLEARING + self._digest)
        except BackendError:
            if lv.active:
                with suppress(BackendError):
                    client.activate(lv.name)
            raise

    def remove_scratch(self, pool: Pool) -> Pool:
        return self._run(self._remove_step, pool)

    def _remove_step(self, pool: Pool) -> bool:
        found = (self._scratch(pool, prefix) for prefix in SCRATCH)
        if not (scratch := next(filter(None, found), None)):
            return True
        # LVM would remove them with it.
        if snapshots := pool.group.snapshots_of(scratch.name):
            raise BackendError(f"{self._client.spec(scratch.name)} got the snapshot {snapshots[0]} while being deleted")
        if scratch.name.startswith(_CLEARING) and scratch.uuid not in self._zeroed:
            with self._locked_and_zeroed(pool, scratch):
                return False
        self._client.remove(scratch.name)
        return False

    def _scratch(self, pool: Pool, prefix: str) -> LogicalVolume | None:
        name = prefix + self._digest
        # The tags of a scratch volume for growth aren't checked. It has no data, and they may predate an adoption.
        if prefix == _GROWING or name not in pool.volumes:
            return pool.volumes.get(name)
        return pool.own(self._volume, name)

    def _run(self, step: Callable[[Pool], bool], pool: Pool) -> Pool:
        """Take steps until one finds nothing left to do, and give the reading that it saw."""
        waited_s, retries = 0.0, 0
        while True:
            try:
                if step(pool):
                    return pool
            except VolumeInUse as error:
                if waited_s > self._client.runner.timeout_s:
                    raise OutcomeUnknown(f"{self._client.spec(self._name)} is still being zeroed: {error}") from error
                waited_s += _pause()
            except BackendError:
                retries += 1
                if retries > _MAX_RETRIES or self._client.read(self._volume).group.version == pool.group.version:
                    raise
                _pause()
            pool = self._client.read(self._volume)

    @contextmanager
    def _locked_and_zeroed(self, pool: Pool, scratch: LogicalVolume) -> Iterator[None]:
        """The lock is an exclusive open, which makes concurrent calls take turns."""
        if not self._client.activates:
            for extents in pool.group.extents(scratch):
                # No volume has a device, so the disks are written directly.
                # While a disk is open exclusively, no volume on it can be active.
                with self._locked(scratch, extents.disk) as fd:
                    self._zero(scratch, fd, extents.start_bytes, extents.end_bytes)
            self._zeroed.add(scratch.uuid)
            yield
            return
        if scratch.row["lv_permissions"] == "read-only":
            self._client.run("lvchange", "--permission", "rw", self._client.spec(scratch.name))
        with self._locked(scratch, self._client.device(scratch)) as fd:
            self._zero(scratch, fd, 0, scratch.size_bytes)
            self._zeroed.add(scratch.uuid)
            yield

    @contextmanager
    def _locked(self, scratch: LogicalVolume, path: str) -> Iterator[int]:
        with device.opened(self._client.runner, path, os.O_WRONLY | os.O_EXCL) as fd:
            now = self._client.read(self._volume).volumes.get(scratch.name)
            if not now or now.uuid != scratch.uuid:
                raise BackendError(f"{self._client.spec(scratch.name)} went before it could be zeroed")
            yield fd

    def _zero(self, scratch: LogicalVolume, fd: int, start: int, end: int) -> None:
        if scratch.uuid not in self._zeroed:
            with device.device_errors(self._client.spec(scratch.name)):
                device.zero(fd, start, end)
                os.fsync(fd)


def _pause() -> float:
    """Of random length, so that concurrent calls don't keep colliding."""
    time.sleep(seconds := random.uniform(0.05, 0.4))
    return seconds
