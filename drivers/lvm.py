"""Volumes as logical volumes: thick in a volume group, or thin in one of its thin pools."""

import fcntl
import hashlib
import io
import os
import re
import socket
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cached_property
from pathlib import Path
from typing import IO, Any, Literal

from oslo_config import cfg

from capacity.drivers import lvm_device
from capacity.drivers.base import BaseDriver, PathOpt
from capacity.drivers.command import COMMAND_OPTIONS, CommandFailed, Runner, paced
from capacity.drivers.lvm_report import REPORT_ARGS, Group, LogicalVolume, Pool, lvm_tags
from capacity.errors import AccessDenied, BackendError, ConfigError, InvalidRequest, OutcomeUnknown, VolumeInUse
from capacity.model import BackendVolume, CapacityInfo
from capacity.units import round_up

_NAME = r"[A-Za-z0-9+_.][A-Za-z0-9+_.-]{0,126}"
_CLEARING = "capacity-clearing-"
_PACKAGES = {"lvm": "lvm2", "dmsetup": "dmsetup", "chown": "coreutils"}
#: udev opens a device for a moment after it was activated or written.
_SETTLE_S = 0.3
_SETTLE_TRIES = 3


class LvmDriver(BaseDriver):
    """Logical volumes in a volume group or a thin pool."""

    options = [
        cfg.StrOpt("volume_group", required=True, regex=f"^{_NAME}$", help="The volume group. It must exist."),
        cfg.StrOpt(
            "lvm_type",
            default="auto",
            choices=["auto", "default", "thin"],
            help="`default` is thick. `auto` is thin with thin_provisioning, lvm_thin_pool or a thin pool GROUP-pool.",
        ),
        cfg.StrOpt(
            "lvm_thin_pool",
            regex=f"^{_NAME}$",
            help="The thin pool, which must exist. By default GROUP-pool, or the group's only one.",
        ),
        PathOpt("lvm_conf_file", help="An lvm.conf to use in place of the system's."),
        cfg.StrOpt(
            "volume_clear",
            default="zero",
            choices=["zero", "none"],
            help="With `none`, thick volumes are not zeroed before removal, and later ones can read their data.",
        ),
        *COMMAND_OPTIONS,
    ]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # The descriptors of fenced volumes, by name.
        self._fences: dict[str, int] = {}

    def check(self) -> None:
        self._runner.check()
        self._read().require_healthy()

    def supports(self, method: str) -> bool:
        return super().supports(method) and (method not in ("open_volume", "fence_volume") or self._activates)

    def get_capacity_info(self) -> CapacityInfo:
        runner = self._runner.within(self.conf.report_timeout)
        pool = self._read(runner=runner)
        if pool.thin and pool.thin.allocated_bytes is None:
            runner.run("lvm", "lvchange", "--activate", "y", "--ignoreactivationskip", pool.label)
            pool = self._read(runner=runner)
        return pool.capacity()

    def create_volume(self, volume: BackendVolume) -> str:
        name = volume.backend_name
        pool = self._read(volume)
        if name not in pool.group.volumes:
            pool.require_healthy()
            tags = [word for tag in sorted(lvm_tags(volume.tags)) for word in ("--addtag", tag)]
            size = ["--virtualsize" if pool.thin else "--size", _size_arg(pool, volume)]
            where = ["--thinpool", pool.label] if pool.thin else [pool.label]
            # Volume and tags appear in one step, so no create is ever half done.
            args = ["lvcreate", "--yes", "--name", name, *tags, *size, *where]
            if self._change(volume, args, unless=lambda now: name in now.volumes):
                return self._path(name)
            pool = self._read(volume)
        self._grow(pool, volume)
        return self._activated(_own(pool, volume))

    def extend_volume(self, volume: BackendVolume) -> None:
        self._grow(self._read(volume), volume)

    def _grow(self, pool: Pool, volume: BackendVolume) -> None:
        def large_enough(now: Pool) -> bool:
            return _own(now, volume).size_bytes >= volume.size_bytes

        if not large_enough(pool):
            pool.require_healthy()
            args = ["lvextend", "--size", _size_arg(pool, volume), self._spec(volume.backend_name)]
            self._change(volume, args, unless=large_enough)

    def delete_volume(self, volume: BackendVolume) -> None:
        name = volume.backend_name
        # Under this name nobody comes upon a half-cleared volume, and a repeated delete finds it.
        clearing = _CLEARING + hashlib.sha256(name.encode()).hexdigest()[:16]
        pool = self._settled(volume)
        self._purge(pool, volume, clearing)
        if name not in pool.group.volumes:
            return
        _own(pool, volume)
        _require_unused(pool, name)

        def gone(now: Pool) -> bool:
            return name not in now.volumes

        if pool.thin or self.conf.volume_clear == "none":
            self._change(volume, ["lvremove", "--yes", self._spec(name)], unless=gone)
        else:
            # This fails if it was opened meanwhile, and afterwards it can't be.
            self._change(volume, ["lvchange", "--activate", "n", self._spec(name)], unless=gone)
            self._change(volume, ["lvrename", self._spec(name), clearing], unless=gone)
            self._purge(self._read(volume), volume, clearing)

    def _purge(self, pool: Pool, volume: BackendVolume, name: str) -> None:
        """Zero and remove a volume that was set aside for it, taking turns with any twin."""
        deadline = time.monotonic() + self.conf.command_timeout
        cleared = False
        while name in pool.group.volumes:
            if not _is_own(lv := _existing(pool, name), volume):
                raise BackendError(f"{self._spec(name)} is someone else's volume, and was left alone")
            if snapshots := pool.group.snapshots_of(name):
                raise BackendError(f"{self._spec(name)} got the snapshot {snapshots[0]} while it was being deleted")
            try:
                if not cleared:
                    self._clear(pool, lv, volume)
                    cleared = True
                self._change(volume, ["lvremove", "--yes", self._spec(name)])
                return
            except VolumeInUse as error:
                if time.monotonic() > deadline:
                    raise OutcomeUnknown(f"{self._spec(name)} is still being cleared: {error}") from error
                time.sleep(_SETTLE_S)
            except BackendError:
                if name in self._read(volume).volumes:
                    raise
            pool = self._read(volume)

    def _clear(self, pool: Pool, lv: LogicalVolume, volume: BackendVolume) -> None:
        if not self._activates:
            self._clear_extents(pool, lv, volume)
            return
        if lv.row["lv_permissions"] == "read-only":
            self._runner.run("lvm", "lvchange", "--permission", "rw", self._spec(lv.name))
        path = self._activated(lv)
        with lvm_device.opened(self._runner, path, os.O_WRONLY | os.O_EXCL) as fd, lvm_device.device_errors(path):
            lvm_device.zero(fd, 0, lv.size_bytes)
            os.fsync(fd)

    def _clear_extents(self, pool: Pool, lv: LogicalVolume, volume: BackendVolume) -> None:
        """Where a volume has no device, zero it on the disks. While we hold one, nothing on it can be active."""
        if lv.row["lv_layout"] not in ("linear", "striped"):
            raise BackendError(f"{self._spec(lv.name)} can't be cleared while lvm.conf has activation = 0")
        for extents in pool.group.extents(lv):
            with lvm_device.opened(self._runner, extents.disk, os.O_WRONLY | os.O_EXCL) as fd:
                # A twin may have freed them since.
                now = self._read(volume)
                if lv.name in now.volumes and extents in now.group.extents(lv):
                    with lvm_device.device_errors(extents.disk):
                        lvm_device.zero(fd, extents.start, extents.end)
                        os.fsync(fd)

    def list_volumes(self, pool: str) -> list[BackendVolume]:
        return [
            BackendVolume(
                name, pool, lv.size_bytes, self._path(name), tags=lv.tags or {}, allocated_bytes=lv.allocated_bytes
            )
            for name, lv in self._read().volumes.items()
            if not name.startswith(_CLEARING)
        ]

    def adopt_volume(self, volume: BackendVolume) -> str:
        lv = _existing(self._read(volume), volume.backend_name)
        wanted = lvm_tags(volume.tags)
        changes = [("--deltag", tag) for tag in sorted(lv.own_lvm_tags - wanted)]
        changes += [("--addtag", tag) for tag in sorted(wanted)]
        self._change(volume, ["lvchange", *(word for change in changes for word in change), self._spec(lv.name)])
        return self._path(lv.name)

    def is_in_use(self, volume: BackendVolume) -> bool:
        pool = self._settled(volume)
        return _existing(pool, volume.backend_name).open or bool(pool.group.snapshots_of(volume.backend_name))

    @contextmanager
    def open_volume(self, volume: BackendVolume, mode: Literal["rb", "wb"]) -> Iterator[IO[bytes]]:
        pool = self._read(volume)
        path = self._device(_own(pool, volume))
        if mode == "rb":
            # A second descriptor would look to the fence like someone else's.
            fenced = self._fences.get(volume.backend_name)
            source = lvm_device.opened(self._runner, path, os.O_RDONLY) if fenced is None else nullcontext(fenced)
            with source as fd, io.BufferedReader(lvm_device.Reader(fd, path)) as reader:
                yield reader
            return
        with lvm_device.opened(self._runner, path, os.O_WRONLY | os.O_EXCL) as fd:
            device = lvm_device.Writer(fd, path, zero_gaps=not pool.thin)
            with io.BufferedWriter(device) as writer:
                yield writer
                writer.flush()
                device.finish()

    @contextmanager
    def fence_volume(self, volume: BackendVolume) -> Iterator[Callable[[], bool]]:
        name = volume.backend_name
        pool = self._settled(volume)
        lv = _own(pool, volume)
        _require_unused(pool, name)
        path = self._device(lv)
        with ExitStack() as stack:
            # O_EXCL keeps out mounts, and the lock keeps out QEMU. Any other writer is noticed.
            fd = stack.enter_context(lvm_device.opened(self._runner, path, os.O_RDONLY | os.O_EXCL))
            with lvm_device.device_errors(path):
                fcntl.lockf(fd, fcntl.LOCK_SH | fcntl.LOCK_NB)
                before = lvm_device.changed_sectors(fd)
            alone = paced(lambda: self._is_alone(path))
            if not alone():
                raise VolumeInUse(f"{path} is open")
            self._fences[name] = fd
            stack.callback(self._fences.pop, name)
            yield lambda: alone() and lvm_device.changed_sectors(fd) == before

    def _is_alone(self, path: str) -> bool:
        for _ in range(_SETTLE_TRIES):
            if int(self._runner.run("dmsetup", "info", "--columns", "--noheadings", "-o", "open", path)) == 1:
                return True
            time.sleep(_SETTLE_S)
        return False

    def connection_info(self, volume: BackendVolume) -> Mapping[str, Any]:
        path = self._activated(_own(self._read(volume), volume))
        return {"kind": "block", "format": "raw", "host": self.conf.backend_host or socket.gethostname(), "path": path}

    @cached_property
    def _runner(self) -> Runner:
        if os.geteuid() != 0 and not self.conf.root_helper:
            # LVM itself would only say that it finds no volume group.
            raise AccessDenied(f"LVM needs root: run as root, or set root_helper = sudo -n in [{self.name}]")
        if not self.conf.lvm_conf_file:
            return Runner.from_conf(self.conf, _PACKAGES)
        file = Path(self.conf.lvm_conf_file)
        # LVM takes only a folder, and without the file it would look at every disk.
        if file.name != "lvm.conf" or not os.path.isfile(file):
            raise ConfigError(f"[{self.name}] lvm_conf_file: {file} must exist and be named lvm.conf")
        return Runner.from_conf(self.conf, _PACKAGES, {"LVM_SYSTEM_DIR": str(file.parent)})

    @cached_property
    def _activates(self) -> bool:
        return self._runner.run("lvm", "lvmconfig", "--typeconfig", "full", "global/activation").strip()[-1:] != "0"

    def _read(self, volume: BackendVolume | None = None, runner: Runner | None = None) -> Pool:
        if volume and not re.fullmatch(_NAME, volume.backend_name):
            raise InvalidRequest(f"{volume.backend_name!r} is not the name of a logical volume")
        name = self.conf.volume_group
        try:
            group = Group(name, (runner or self._runner).run("lvm", *REPORT_ARGS, name))
        except CommandFailed as error:
            if f'"{name}" not found' in error.stderr:
                raise BackendError(f"LVM finds no volume group {name}; `vgs` lists those that it sees") from error
            raise
        pool = Pool(group, self._thin_pool(group))
        if volume and volume.pool_id not in (None, pool.id):
            raise BackendError(f"{pool.label} is pool {pool.id}, not {volume.pool_id}")
        return pool

    def _thin_pool(self, group: Group) -> str | None:
        if self.conf.lvm_type == "default":
            return None
        pools = group.thin_pools()
        named: str = self.conf.lvm_thin_pool or f"{group.name}-pool"
        if named in pools:
            return named
        if not (self.conf.lvm_type == "thin" or self.conf.lvm_thin_pool or self.conf.thin_provisioning):
            return None
        if len(pools) == 1 and not self.conf.lvm_thin_pool:
            return pools[0]
        remedy = (
            f"set lvm_thin_pool to one of {', '.join(pools)}"
            if pools
            else f"make it with `lvcreate --thin --extents 95%FREE {group.name}/{named}`"
        )
        raise BackendError(f"volume group {group.name} has no thin pool {named}: {remedy}")

    def _settled(self, volume: BackendVolume) -> Pool:
        """A reading in which the volume is open only if it stays so."""
        for _ in range(_SETTLE_TRIES - 1):
            pool = self._read(volume)
            if not ((lv := pool.volumes.get(volume.backend_name)) and lv.open):
                return pool
            time.sleep(_SETTLE_S)
        return self._read(volume)

    def _change(self, volume: BackendVolume, args: list[str], unless: Callable[[Pool], bool] | None = None) -> bool:
        """Run an LVM command. False if it failed because a twin had done the work, which `unless` tells."""
        try:
            self._runner.run("lvm", *args)
        except CommandFailed as error:
            if re.search(r"in use|used by another device", error.stderr):
                raise VolumeInUse(error.detail) from error
            if unless and unless(self._read(volume)):
                return False
            raise
        return True

    def _device(self, lv: LogicalVolume) -> str:
        if not self._activates:
            raise NotImplementedError("volumes have no devices while lvm.conf has activation = 0")
        return self._activated(lv)

    def _activated(self, lv: LogicalVolume) -> str:
        if not lv.active and self._activates:
            self._runner.run("lvm", "lvchange", "--activate", "y", "--ignoreactivationskip", self._spec(lv.name))
        return self._path(lv.name)

    def _spec(self, name: str) -> str:
        return f"{self.conf.volume_group}/{name}"

    def _path(self, name: str) -> str:
        return f"/dev/{self._spec(name)}"


def _size_arg(pool: Pool, volume: BackendVolume) -> str:
    return f"{round_up(volume.size_bytes, pool.group.extent_bytes)}b"


def _is_own(lv: LogicalVolume, volume: BackendVolume) -> bool:
    if (tags := lv.tags) is None:
        if volume.location is None:
            return False
        raise BackendError(f"{volume.location} has lost its tags, and was left alone: adopt it again")
    return volume.owns(tags)


def _existing(pool: Pool, name: str) -> LogicalVolume:
    if name not in pool.volumes:
        other = " (a logical volume of another kind has that name)" if name in pool.group.volumes else ""
        raise BackendError(f"{pool.label} holds no volume {name}{other}")
    return pool.volumes[name]


def _own(pool: Pool, volume: BackendVolume) -> LogicalVolume:
    lv = _existing(pool, volume.backend_name)
    if not _is_own(lv, volume):
        raise BackendError(f"{pool.group.name}/{lv.name} is someone else's volume, and was left alone")
    return lv


def _require_unused(pool: Pool, name: str) -> None:
    if snapshots := pool.group.snapshots_of(name):
        raise VolumeInUse(f"{pool.group.name}/{name} has the snapshot {snapshots[0]}")
    if pool.volumes[name].open:
        raise VolumeInUse(f"{pool.group.name}/{name} is open")
