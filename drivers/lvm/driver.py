"""The LVM driver's calls."""

import fcntl
import io
import os
import socket
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cached_property
from typing import IO, Any, Literal

from oslo_config import cfg

from capacity.drivers.base import BaseDriver, PathOpt
from capacity.drivers.command import COMMAND_OPTIONS, CommandFailed, paced
from capacity.drivers.lvm import device
from capacity.drivers.lvm.client import NAME, Client
from capacity.drivers.lvm.report import LogicalVolume, Pool
from capacity.drivers.lvm.reverting import Reverting
from capacity.drivers.lvm.zeroing import SCRATCH, Zeroing
from capacity.errors import VolumeInUse
from capacity.model import BackendVolume, CapacityInfo

#: udev opens a device for a moment after it was activated or written.
_UDEV_WAIT_S = 0.3
_UDEV_TRIES = 3


class LvmDriver(BaseDriver):
    """Logical volumes in a volume group or a thin pool."""

    options = [
        cfg.StrOpt("volume_group", required=True, regex=f"^{NAME}$", help="The volume group. It must exist."),
        cfg.StrOpt(
            "lvm_type",
            default="auto",
            choices=["auto", "default", "thin"],
            help="`default` is thick. `auto` is thin with thin_provisioning, lvm_thin_pool or a thin pool GROUP-pool.",
        ),
        cfg.StrOpt(
            "lvm_thin_pool",
            regex=f"^{NAME}$",
            help="The thin pool, which must exist. By default GROUP-pool, or the group's only one.",
        ),
        PathOpt("lvm_conf_file", help="An lvm.conf to use in place of the system's."),
        cfg.StrOpt(
            "volume_clear",
            default="zero",
            choices=["zero", "none"],
            help="With `none`, thick volumes are never zeroed, and can show the data of earlier ones.",
        ),
        *COMMAND_OPTIONS,
    ]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._client = Client(self.name, self.conf)
        # The descriptors of fenced volumes, by name.
        self._fences: dict[str, int] = {}

    def check(self) -> None:
        self._client.runner.check()
        self._client.read().require_room()
        self._client.require_changeable()

    def supports(self, method: str) -> bool:
        if method in ("snapshot_volume", "clone_volume"):
            # A thick snapshot can overflow, slows its origin, and keeps that from being extended.
            return self._is_thin
        needs_devices = method in ("open_volume", "fence_volume", "revert_volume")
        return super().supports(method) and (not needs_devices or self._client.activates)

    @cached_property
    def _is_thin(self) -> bool:
        return self._client.read().thin is not None

    def get_capacity_info(self) -> CapacityInfo:
        runner = self._client.runner.within(self.conf.report_timeout)
        pool = self._client.read(runner=runner)
        self._client.require_changeable()
        if pool.thin and pool.thin.allocated_bytes is None:
            self._client.activate(pool.thin.name, runner)
            pool = self._client.read(runner=runner)
        return pool.capacity()

    def create_volume(self, volume: BackendVolume) -> str:
        name, pool = volume.backend_name, self._client.read(volume)
        if self._zeroes(pool):
            pool = Zeroing(self._client, volume).create(pool)
        elif name not in pool.group.volumes:
            with self._unless_done(volume, lambda now: name in now.volumes):
                self._client.create(pool, name, volume, volume.size_bytes)
                return self._client.path(name)
            pool = self._client.read(volume)
        if pool.own(volume).size_bytes < volume.size_bytes:
            self._grow(pool, volume)
        return self._client.device(pool.own(volume))

    def snapshot_volume(self, snapshot: BackendVolume, volume: BackendVolume) -> str:
        self._take_thin_snapshot(snapshot, volume)
        return self._client.path(snapshot.backend_name)

    def clone_volume(self, volume: BackendVolume, source: BackendVolume) -> str:
        self._take_thin_snapshot(volume, source)
        return self.create_volume(volume)

    def _take_thin_snapshot(self, new: BackendVolume, source: BackendVolume) -> None:
        pool = self._client.read(new)
        if new.backend_name in pool.group.volumes:
            pool.own(new)
            return
        with self._unless_done(new, lambda now: new.backend_name in now.volumes):
            self._client.snapshot(pool, pool.own(source), new.backend_name, new.tags, writable=not new.is_snapshot)

    def revert_volume(self, volume: BackendVolume, source: BackendVolume) -> bool:
        return Reverting(self._client, volume, source).run(self._read_after_udev(volume), self.delete_volume)

    def extend_volume(self, volume: BackendVolume) -> None:
        self._grow(self._client.read(volume), volume)

    def _grow(self, pool: Pool, volume: BackendVolume) -> None:
        def large_enough(now: Pool) -> bool:
            return now.own(volume).size_bytes >= volume.size_bytes

        if self._zeroes(pool):
            Zeroing(self._client, volume).grow(pool)
        elif not large_enough(pool):
            pool.require_room()
            with self._unless_done(volume, large_enough):
                size = pool.size_arg(volume.size_bytes)
                self._client.run("lvextend", "--size", size, self._client.spec(volume.backend_name))

    def delete_volume(self, volume: BackendVolume) -> None:
        name, zeroing = volume.backend_name, Zeroing(self._client, volume)
        pool = zeroing.remove_scratch(self._read_after_udev(volume))
        if name not in pool.group.volumes:
            return
        lv = pool.own(volume)
        pool.require_unused(name)
        with self._unless_done(volume, lambda now: name not in now.group.volumes):
            if not self._zeroes(pool):
                self._client.remove(name)
                return
            zeroing.rename_for_clearing(lv)
        zeroing.remove_scratch(self._client.read(volume))

    def list_volumes(self, pool: str) -> list[BackendVolume]:
        now = self._client.read()
        return [
            BackendVolume(
                name,
                pool,
                lv.size_bytes,
                self._client.path(name),
                tags=lv.tags or {},
                allocated_bytes=now.group.beneath_cache(lv).allocated_bytes,
            )
            for name, lv in now.volumes.items()
            if not name.startswith(SCRATCH)
        ]

    def adopt_volume(self, volume: BackendVolume) -> str:
        lv = self._client.read(volume).existing(volume.backend_name)
        self._client.retag(lv, volume.tags)
        return self._client.path(lv.name)

    def is_in_use(self, volume: BackendVolume) -> bool | None:
        pool = self._read_after_udev(volume)
        if pool.existing(volume.backend_name).open or pool.group.snapshots_of(volume.backend_name):
            return True
        return None if pool.group.shared else False

    @contextmanager
    def open_volume(self, volume: BackendVolume, mode: Literal["rb", "wb"]) -> Iterator[IO[bytes]]:
        pool = self._client.read(volume)
        path = self._device(pool.own(volume))
        if mode == "rb":
            # A second descriptor would look to the fence like someone else's.
            fenced = self._fences.get(volume.backend_name)
            source = device.opened(self._client.runner, path, os.O_RDONLY) if fenced is None else nullcontext(fenced)

            def is_open() -> bool:
                return fenced in (None, self._fences.get(volume.backend_name))

            with source as fd, io.BufferedReader(device.Reader(fd, path, is_open)) as reader:
                yield reader
            return
        with device.opened(self._client.runner, path, os.O_WRONLY | os.O_EXCL) as fd:
            target = device.Writer(fd, path, zero_gaps=not (pool.thin or self._zeroes(pool)))
            with io.BufferedWriter(target) as writer:
                yield writer
                writer.flush()
                target.finish()

    @contextmanager
    def fence_volume(self, volume: BackendVolume) -> Iterator[Callable[[], bool]]:
        name = volume.backend_name
        pool = self._read_after_udev(volume)
        lv = pool.own(volume)
        pool.require_unused(name)
        path = self._device(lv)
        with ExitStack() as stack:
            # O_EXCL keeps out mounts, and the lock keeps out QEMU. Any other writer is noticed.
            fd = stack.enter_context(device.opened(self._client.runner, path, os.O_RDONLY | os.O_EXCL))
            with device.device_errors(path):
                fcntl.lockf(fd, fcntl.LOCK_SH | fcntl.LOCK_NB)
                before = device.changed_sectors(fd)
            alone = paced(lambda: self._is_only_opener(path))
            if not alone():
                raise VolumeInUse(f"{path} is open")
            self._fences[name] = fd
            stack.callback(self._fences.pop, name)
            yield lambda: alone() and device.changed_sectors(fd) == before

    def _is_only_opener(self, path: str) -> bool:
        for _ in range(_UDEV_TRIES):
            if int(self._client.runner.run("dmsetup", "info", "--columns", "--noheadings", "-o", "open", path)) == 1:
                return True
            time.sleep(_UDEV_WAIT_S)
        return False

    def connection_info(self, volume: BackendVolume) -> Mapping[str, Any]:
        path = self._client.device(self._client.read(volume).own(volume))
        return {"kind": "block", "format": "raw", "host": self.conf.backend_host or socket.gethostname(), "path": path}

    def _zeroes(self, pool: Pool) -> bool:
        """A thin pool zeroes each block by itself, as it hands it out."""
        return not pool.thin and self.conf.volume_clear == "zero"

    def _read_after_udev(self, volume: BackendVolume) -> Pool:
        """Read the pool. If the volume is open, wait and read again, in case only udev had it open."""
        for _ in range(_UDEV_TRIES - 1):
            pool = self._client.read(volume)
            if not ((lv := pool.volumes.get(volume.backend_name)) and lv.open):
                return pool
            time.sleep(_UDEV_WAIT_S)
        return self._client.read(volume)

    @contextmanager
    def _unless_done(self, volume: BackendVolume, done: Callable[[Pool], bool]) -> Iterator[None]:
        """Ignore a command's failure if a concurrent duplicate call has done the work."""
        try:
            yield
        except CommandFailed:
            if not done(self._client.read(volume)):
                raise

    def _device(self, lv: LogicalVolume) -> str:
        if not self._client.activates:
            raise NotImplementedError("volumes have no devices while lvm.conf has activation = 0")
        return self._client.device(lv)
