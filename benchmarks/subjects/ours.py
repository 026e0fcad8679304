"""Capacity, through its public interface."""

import os
import random
from pathlib import Path

from benchmarks import workloads
from benchmarks.subjects.base import Subject, memory_mb
from benchmarks.workloads import VOLUME_GB
from capacity import VolumeManager, errors
from capacity.drivers.file import FileDriver
from capacity.model import Volume
from capacity.testing import make_driver
from capacity.units import GIB, MIB

BATCH = 100
_CLAIMS_PER_ROUND = 16
OPERATIONS_PER_ROUND = 2 + 3 * _CLAIMS_PER_ROUND


class Manager(Subject):
    def __init__(self, config: str, extra_specs: dict[str, str] | None = None) -> None:
        super().__init__()
        self._manager = VolumeManager.from_config(config)
        down = [pool for pool in self._manager.list_pools() if pool.state != "up"]
        assert not down, down[0]
        self._type = self._manager.create_type("gold", extra_specs).name if extra_specs else None
        self._pools: list[str] | None = None
        self._made: list[str] = []

    def aim_at(self, pool: str) -> None:
        self._pools = [pool]

    def claim(self) -> bool:
        try:
            self._manager.claim(VOLUME_GB, volume_type=self._type, pools=self._pools)
        except errors.NoValidPool:
            return False
        return True

    def claim_batch(self) -> None:
        """Of small volumes, so that the store never fills."""
        self._manager.claim(1, BATCH)

    def refuse(self) -> bool:
        try:
            self._manager.claim(workloads.STORE_GB + 1)
        except errors.NoValidPool as refusal:
            return "has room for" in str(refusal)
        return False

    def create(self) -> None:
        self._made.append(self._manager.create_volume(VOLUME_GB).id)

    def delete(self) -> None:
        self._manager.delete_volume(self._made.pop())

    def refresh(self) -> None:
        self._manager.refresh()

    #: Under another name, its cost is counted apart.
    refresh_after_changes = refresh

    def mixed_round(self) -> None:
        """OPERATIONS_PER_ROUND operations, which leave the books as they were."""
        self.create()
        for _ in range(_CLAIMS_PER_ROUND):
            self._manager.release(*self._manager.claim(VOLUME_GB))
            self._manager.get_volume(self._made[-1])
        self.delete()

    def claimed_gb(self) -> float:
        return sum(pool.claimed_gb for pool in self._manager.list_pools() if pool.name in (self._pools or [pool.name]))

    def peak_mb(self) -> float:
        return memory_mb("VmHWM")

    def close(self) -> None:
        self._manager.close()


class Reader(Manager):
    """Also shows volumes, drawn from all that the ledger has."""

    def __init__(self, config: str) -> None:
        super().__init__(config)
        self._ids = [volume.id for volume in self._manager.list_volumes()]
        self._chance = random.Random(1)

    def show(self) -> None:
        self._manager.get_volume(self._chance.choice(self._ids))


class Planner(Manager):
    def plan(self) -> None:
        self._plan = self._manager.plan_rebalance()

    def outcome(self, pools: int, volumes_each: int, seed: int, names: list[str]) -> dict[str, float]:
        number = {name: at for at, name in enumerate(names)}
        moves = [(number[move.source], number[move.target], move.size_gb) for move in self._plan.moves]
        return workloads.outcome(workloads.cluster(pools, volumes_each, seed), moves)


class Files(Subject):
    def __init__(self, folder: str, count: int) -> None:
        super().__init__()
        self._count = count
        self._driver = make_driver(FileDriver, path=folder, thin_provisioning=True)
        self._driver.setup()
        for number in range(count):
            with Path(folder, f"volume-{number}").open("wb") as file:
                file.truncate(GIB)

    def report(self) -> None:
        assert self._driver.get_capacity_info().provisioned_gb == self._count


class Snapshots(Subject):
    """A thin file pool, with one volume that is written from end to end."""

    def __init__(self, folder: str, disk: str, size_mb: int) -> None:
        super().__init__()
        self._pool, config = Path(disk, "pool"), Path(folder, "capacity.conf")
        self._pool.mkdir()
        options = (
            f"volume_driver = file\npath = {self._pool}\nthin_provisioning = true\nmax_over_subscription_ratio = 100"
        )
        config.write_text(f"[DEFAULT]\nenabled_backends = a\n[a]\n{options}\n")
        self._manager = VolumeManager.from_config(config)
        self._written = self._volume(size_mb)

    def _volume(self, size_mb: int) -> Volume:
        volume, chunk = self._manager.create_volume(size_mb / 1024), random.randbytes(MIB)
        with open(str(volume.location), "r+b") as file:
            file.writelines([chunk] * size_mb)
            file.flush()
            os.fsync(file)
        return volume

    def create(self) -> None:
        self._manager.create_volume(self._written.size_gb)

    def snapshot(self) -> None:
        self._manager.create_snapshot(self._written)

    def clone(self) -> None:
        self._manager.create_volume(source_volume=self._written)

    def clear(self) -> None:
        for snapshot in self._manager.list_snapshots():
            self._manager.delete_snapshot(snapshot)
        for volume in self._manager.list_volumes()[1:]:
            self._manager.delete_volume(volume)

    def crowd(self, files: int, with_snapshots: int) -> None:
        for volume in [self._volume(4) for _ in range(with_snapshots)]:
            self._manager.create_snapshot(volume)
        for number in range(files - with_snapshots - 1):
            with open(self._pool / f"other-{number}", "wb") as file:
                file.truncate(MIB)

    def rewrite(self, places: int) -> None:
        """In each volume that has a snapshot. Each place makes two more extents, in both files."""
        for snapshot in self._manager.list_snapshots():
            volume = self._manager.get_volume(snapshot.volume_id)
            with open(str(volume.location), "r+b", buffering=0) as file:
                for offset in range(0, volume.size_bytes, volume.size_bytes // places):
                    os.pwrite(file.fileno(), bytes(4096), offset)
                os.fsync(file)

    def report(self) -> None:
        self._manager.refresh()

    def close(self) -> None:
        self._manager.close()
