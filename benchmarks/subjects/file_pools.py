"""File pools, through the manager. The last release can run `Mover` too."""

import logging
import os
import time
from collections.abc import Callable
from pathlib import Path

from benchmarks.subjects.base import Subject
from capacity import VolumeManager
from capacity.units import MIB


def evict(*paths: Path | str) -> None:
    """Sync everything, and drop these files from the page cache."""
    os.sync()
    for path in paths:
        with open(path, "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def wall_s(work: Callable[[], object]) -> float:
    began_s = time.monotonic()
    work()
    return time.monotonic() - began_s


class _Pools(Subject):
    def __init__(self, config: str) -> None:
        super().__init__()
        self._manager = VolumeManager.from_config(config)

    def close(self) -> None:
        self._manager.close()


class Mover(_Pools):
    def create(self, size_mb: int, pool: str) -> str:
        """Returns its file."""
        self._volume = self._manager.create_volume(size_mb / 1024, pools=[pool])
        return str(self._volume.location)

    def move(self, pool: str) -> float:
        return wall_s(lambda: self._manager.move_volume(self._volume, pool))

    def delete(self) -> None:
        self._manager.delete_volume(self._volume)


class AmongFiles(_Pools):
    """Each step gives its time on the wall. The report that would follow it is skipped."""

    def __init__(self, config: str) -> None:
        # The last release has no hooks.
        from capacity import errors, hooks

        def skip_report(point: hooks.Point, _detail: str) -> None:
            if point is hooks.Point.REPORTING_AFTER_WORK:
                raise errors.LedgerUnavailable("skipped by the benchmark")

        super().__init__(config)
        logging.getLogger("capacity.pools.follow_ups").disabled = True
        self._skipping = hooks.observing(skip_report)
        self._skipping.__enter__()

    def round(self) -> dict[str, float]:
        """A volume of 1 MB is written on the thin pool, moved to the thick one and back, and deleted."""
        manager = self._manager
        volume = manager.create_volume(1 / 1024, pools=["thin"])
        with open(str(volume.location), "r+b") as file:
            file.write(os.urandom(MIB))
        return {
            "to thick": wall_s(lambda: manager.move_volume(volume, "thick")),
            "to thin": wall_s(lambda: manager.move_volume(volume, "thin")),
            "delete": wall_s(lambda: manager.delete_volume(volume)),
        }
