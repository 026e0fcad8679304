"""Capacity on a Ceph pool, through its public interface."""

import functools
from typing import Any
from unittest import mock

from benchmarks.subjects.base import Subject
from capacity import VolumeManager
from capacity.drivers.rbd import RbdDriver
from capacity.model import BackendVolume

_SMALL_GB = 1 / 256


class Manager(Subject):
    def __init__(self, config: str) -> None:
        super().__init__()
        self._manager = VolumeManager.from_config(config)
        self._volume_id = ""

    def record(self, count: int) -> list[dict[str, Any]]:
        """Put volumes on the books. Returns the images that the caller must make for them."""
        images = []

        def note(driver: RbdDriver, volume: BackendVolume) -> str:
            images.append({"name": volume.backend_name, "size_bytes": volume.size_bytes, "tags": dict(volume.tags)})
            return f"{driver.conf.rbd_pool}/{volume.backend_name}"

        # The pool stays empty meanwhile, so one report will do.
        report = functools.cache(RbdDriver.get_capacity_info)
        with mock.patch.multiple(RbdDriver, create_volume=note, get_capacity_info=report):
            for _ in range(count):
                self._manager.create_volume(_SMALL_GB, pools=["ceph"])
        return images

    def create(self, size_gb: float) -> str:
        """The volume that the next step moves. Returns its image."""
        volume = self._manager.create_volume(size_gb, pools=["ceph"])
        self._volume_id = volume.id
        return volume.location

    def move(self) -> None:
        self._manager.move_volume(self._volume_id, "files")

    def delete(self) -> None:
        self._manager.delete_volume(self._volume_id)

    def audit(self) -> None:
        findings = self._manager.audit()
        assert not findings, findings[0]

    def close(self) -> None:
        self._manager.close()
