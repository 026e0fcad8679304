"""The file driver's calls."""

import fcntl
import grp
import os
import socket
import stat
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import cached_property
from typing import IO, Any, Literal

from oslo_config import cfg

from capacity.drivers.base import BaseDriver, PathOpt
from capacity.drivers.file import btrfs, files, locks, qcow2, reflinks, report, reverting, space, streams, tagging
from capacity.drivers.file.folder import Folder, is_volume_name, partial_name
from capacity.drivers.file.overlays import Overlays
from capacity.errors import AccessDenied, BackendError, ConfigError, CopyInstead, InvalidRequest, VolumeInUse
from capacity.model import VOLUME_TAG, BackendVolume, CapacityInfo
from capacity.model.backend import (
    UNFINISHED_TAG,
    is_for_another_name,
)
from capacity.units import show_gb

_MAX_CREATE_ROUNDS = 100


class FileDriver(BaseDriver):
    """Raw files in a folder: preallocated, or sparse with thin_provisioning."""

    options = [
        PathOpt("path", required=True, help="The folder that holds the volumes. It must exist."),
        cfg.StrOpt(
            "volume_mode",
            default="0600",
            regex=r"^0?6[0246][0246]$",
            help="The permissions of new volumes, in octal. The owner must be able to read and write.",
        ),
        cfg.StrOpt("volume_owner_group", help="The group of new volumes, by name or number."),
        cfg.BoolOpt(
            "trust_preallocation",
            default=False,
            help="Make thick volumes also on a filesystem that is not known to reserve their space, such as NFS.",
        ),
        cfg.StrOpt(
            "filesystem_name",
            regex=r"^[A-Za-z0-9_.-]{1,100}$",
            help="Pools with the same name share one free space, and no others do. By default the driver finds out.",
        ),
    ]

    def __init__(self, name: str, conf: Any) -> None:
        super().__init__(name, conf)
        self._overlays = Overlays()

    def check(self) -> None:
        self._group_id()
        with self._errors(), closing(Folder(self.conf.path)) as folder:
            space.require_writable(folder)

    def setup(self) -> None:
        if self.first_contact:
            with self._errors(), closing(Folder(self.conf.path)) as folder:
                folder.mark()

    def close(self) -> None:
        self._overlays.close()

    def supports(self, method: str) -> bool:
        return super().supports(method) and (method not in ("snapshot_volume", "clone_volume") or self._has_reflinks)

    @cached_property
    def _has_reflinks(self) -> bool:
        with self._pool() as folder:
            return reflinks.possible(folder)

    def get_capacity_info(self) -> CapacityInfo:
        with self._pool() as folder:
            space.require_writable(folder)
            used, free = space.use(folder), self._free(folder)
            return report.capacity_info(folder, used, free, self._is_thin(folder), self.conf.filesystem_name)

    def create_volume(self, volume: BackendVolume) -> str:
        return self._create(volume, None)

    def snapshot_volume(self, snapshot: BackendVolume, volume: BackendVolume) -> str:
        return self._create(snapshot, volume)

    def clone_volume(self, volume: BackendVolume, source: BackendVolume) -> str:
        with self._pool(volume) as folder:
            if folder.mount.kind == "btrfs" and not self._is_thin(folder):
                raise CopyInstead(
                    "btrfs keeps a shared extent whole, so two files that are rewritten can take three sizes"
                )
        return self._create(volume, source)

    def revert_volume(self, volume: BackendVolume, source: BackendVolume) -> bool:
        with self._pool(volume) as folder:
            return reverting.revert(folder, volume, source, self._overlays, thick=not self._is_thin(folder))

    def _create(self, volume: BackendVolume, source: BackendVolume | None) -> str:
        name = volume.backend_name
        with self._pool(volume) as folder:
            for _ in range(_MAX_CREATE_ROUNDS):
                if folder.stat(name):
                    files.remove_partial(folder, name)
                    self._extend(folder, volume)
                elif not self._build(folder, volume, source):
                    continue
                os.fsync(folder.fd)
                return folder.location(name)
            raise BackendError(f"{folder.location(name)} keeps being removed while it is made")

    def _build(self, folder: Folder, volume: BackendVolume, source: BackendVolume | None) -> bool:
        """Make it under a hidden name, which duplicate calls share. False if one of them got there first."""
        name, partial = volume.backend_name, partial_name(volume.backend_name)
        with locks.locked(folder, partial, os.O_CREAT) as fd:
            if not files.is_named(folder, partial, fd):
                return False
            try:
                if folder.stat(name) or os.fstat(fd).st_nlink > 1:
                    return False
                if source:
                    self._reflink(folder, source, volume, fd)
                elif folder.needs_nocow and not self.conf.thin_provisioning:
                    btrfs.set_nocow(fd)
                folder.set_permissions(fd, int(self.conf.volume_mode, 8), self._group_id())
                tagging.write(folder, name, fd, volume.tags)
                self._grow(folder, fd, volume.size_bytes)
                # Unlike a rename, this never replaces a file.
                os.link(folder.at(partial), folder.at(name))
            except BaseException:
                if not files.is_named(folder, name, fd):
                    tagging.remove(folder, name)
                raise
            finally:
                files.unlink(folder, partial, fd)
        return True

    def _reflink(self, folder: Folder, source: BackendVolume, volume: BackendVolume, fd: int) -> None:
        files.require_own(folder, source)
        reflinks.clone(folder, source.backend_name, fd)
        if not (volume.is_snapshot or self._is_thin(folder)):
            # xfs doesn't share what is preallocated but unwritten.
            os.posix_fallocate(fd, 0, os.fstat(fd).st_size)

    def extend_volume(self, volume: BackendVolume) -> None:
        with self._pool(volume) as folder:
            self._extend(folder, volume)

    def _extend(self, folder: Folder, volume: BackendVolume) -> None:
        files.require_own(folder, volume)
        with locks.locked(folder, volume.backend_name) as fd:
            self._grow(folder, fd, volume.size_bytes)

    def _grow(self, folder: Folder, fd: int, size_bytes: int) -> None:
        """Bring a locked file to at least this size, or leave it as it was."""
        before_bytes = os.fstat(fd).st_size
        growth_bytes = size_bytes - before_bytes
        if growth_bytes > 0 and self._is_thin(folder):
            os.ftruncate(fd, size_bytes)
        elif growth_bytes > 0:
            # ENOSPC comes too late: it knows nothing of the ledger, and ext4 lets root take the reserved blocks.
            free_bytes = self._free(folder).usable_bytes
            if growth_bytes > free_bytes:
                raise BackendError(f"{folder.path}: needs {show_gb(growth_bytes)} GB, has {show_gb(free_bytes)} free")
            if folder.needs_nocow and not btrfs.is_nocow(fd):
                _require_room_to_rewrite(folder, growth_bytes, free_bytes)
            try:
                os.posix_fallocate(fd, before_bytes, growth_bytes)
            except OSError:
                # ext4 keeps what it got before it ran out.
                os.ftruncate(fd, before_bytes)
                space.flush(folder)
                raise
        os.fsync(fd)

    def preallocate_volume(self, volume: BackendVolume) -> None:
        with self._pool(volume) as folder:
            files.require_own(folder, volume)
            if not self._is_thin(folder):
                with locks.locked(folder, volume.backend_name) as fd:
                    files.fill_holes(fd)

    def delete_volume(self, volume: BackendVolume) -> bool:
        name, shared = volume.backend_name, False
        with self._pool(volume) as folder:
            files.remove_partial(folder, name)
            # A concurrent delete may get there first.
            with suppress(FileNotFoundError):
                if folder.has_file(name) and tagging.is_own(tagging.read(folder, name), volume):
                    self._overlays.require_none(folder, name)
                    shared = files.remove(folder, name)
            if folder.stat(name):
                raise files.not_own(folder, name)
            tagging.remove(folder, name)
            space.flush(folder)
            # btrfs frees an extent only once no file has any part of it.
            return shared and folder.mount.kind == "btrfs"

    def list_volumes(self, pool: str) -> list[BackendVolume]:
        with self._pool() as folder:
            return list(_listed(folder, pool, {name: found for name, found in folder.files() if is_volume_name(name)}))

    def find_volume(self, pool: str, name: str) -> BackendVolume | None:
        with self._pool() as folder:
            found = folder.stat(name) if is_volume_name(name) else None
            return next(_listed(folder, pool, {name: found}), None) if found and stat.S_ISREG(found.st_mode) else None

    def adopt_volume(self, volume: BackendVolume) -> str:
        name = volume.backend_name
        with self._pool(volume) as folder:
            files.require_file(folder, name)
            # Opened first, since this waits for someone's lease, on which the probe would fail.
            with open(folder.open(name, os.O_RDONLY), "rb") as file:
                if qcow2.probe(folder, name):
                    raise InvalidRequest(
                        f"{name!r} is a qcow2 image, and volumes are raw: convert it with `qemu-img convert -O raw`"
                    )
                _require_sole_name(folder, volume, file.fileno())
                tagging.write(folder, name, file.fileno(), volume.tags)
                os.fsync(file.fileno())
            return folder.location(name)

    def is_in_use(self, volume: BackendVolume) -> bool | None:
        name = volume.backend_name
        with self._pool(volume) as folder:
            files.require_file(folder, name)
            if self._overlays.find(folder, name):
                return True
            try:
                with locks.open_unused(folder, name, os.O_RDONLY, fcntl.F_WRLCK) as (_, leased):
                    return False if leased else None
            except VolumeInUse:
                return True

    @contextmanager
    def open_volume(self, volume: BackendVolume, mode: Literal["rb", "wb"]) -> Iterator[IO[bytes]]:
        with self._pool(volume) as folder:
            files.require_own(folder, volume)
            # A source is read two or three times. An unfinished copy is read only once, to verify it.
            keep_cached = UNFINISHED_TAG not in (tagging.read(folder, volume.backend_name) or {})
            fd = folder.open(volume.backend_name, os.O_WRONLY if mode == "wb" else os.O_RDONLY)
        with streams.Writer(fd) if mode == "wb" else streams.Reader(fd, keep_cached) as file:
            yield file
            if isinstance(file, streams.Writer):
                with self._errors():
                    file.sync()

    @contextmanager
    def fence_volume(self, volume: BackendVolume) -> Iterator[Callable[[], bool]]:
        name = volume.backend_name
        with ExitStack() as stack:
            with self._errors():
                folder = stack.enter_context(self._marked(volume))
                files.require_own(folder, volume)
                fd, leased = stack.enter_context(locks.open_unused(folder, name, os.O_RDONLY, fcntl.F_RDLCK))
            yield (lambda: locks.still_leased(fd, fcntl.F_RDLCK)) if leased else locks.watch(folder, name)

    def connection_info(self, volume: BackendVolume) -> Mapping[str, Any]:
        with self._pool(volume) as folder:
            files.require_file(folder, volume.backend_name)
            host = self.conf.backend_host or socket.gethostname()
            return {"kind": "file", "format": "raw", "host": host, "path": folder.location(volume.backend_name)}

    def _is_thin(self, folder: Folder) -> bool:
        return bool(self.conf.thin_provisioning) or not (folder.reserves or self.conf.trust_preallocation)

    def _free(self, folder: Folder) -> space.Free:
        return space.free(folder, self.state_path, self._group_id())

    def _group_id(self) -> int:
        group = self.conf.volume_owner_group
        if not group:
            return -1
        try:
            return int(group) if group.isdecimal() else grp.getgrnam(group).gr_gid
        except KeyError:
            raise ConfigError(f"[{self.name}] volume_owner_group: there is no group {group!r}") from None

    @contextmanager
    def _pool(self, volume: BackendVolume | None = None) -> Iterator[Folder]:
        with self._errors(volume), self._marked(volume) as folder:
            yield folder

    @contextmanager
    def _marked(self, volume: BackendVolume | None) -> Iterator[Folder]:
        """The open folder, after checking that its marker file names the right pool."""
        if volume and not is_volume_name(volume.backend_name):
            raise InvalidRequest(f"{volume.backend_name!r} is not the name of a volume's file")
        with closing(Folder(self.conf.path)) as folder:
            found = folder.pool_id
            if volume and volume.pool_id not in (None, found):
                raise BackendError(f"{folder.path} holds pool {found}, not {volume.pool_id}")
            yield folder

    @contextmanager
    def _errors(self, volume: BackendVolume | None = None) -> Iterator[None]:
        subject = self.conf.path + (f", volume {volume.backend_name!r}" if volume else "")
        try:
            yield
        except PermissionError as error:
            right = "read and write access to the folder and its volumes"
            if self.conf.volume_owner_group:
                right += f", and membership of group {self.conf.volume_owner_group}"
            raise AccessDenied(f"{subject}: {error.strerror}; user {os.geteuid()} needs {right}") from error
        except OSError as error:
            raise BackendError(f"{subject}: {error.strerror}") from error


def _require_room_to_rewrite(folder: Folder, growth_bytes: int, free_bytes: int) -> None:
    """The ledger has claimed the growth once, and a file that is copied on write needs it twice."""
    provisioned_bytes, allocated_bytes, margin_bytes = space.use(folder)
    needed_bytes = 2 * growth_bytes + space.rewrite_bytes(folder) + margin_bytes + provisioned_bytes - allocated_bytes
    if needed_bytes > free_bytes:
        raise BackendError(
            f"{folder.path}: the volume is copied on write, so it needs {show_gb(needed_bytes)} GB, and "
            f"{show_gb(free_bytes)} are free; a move to another pool and back ends that"
        )


def _listed(folder: Folder, pool: str, found_by_name: Mapping[str, os.stat_result]) -> Iterator[BackendVolume]:
    virtual = qcow2.virtual_sizes(folder, found_by_name)
    for name, found in found_by_name.items():
        try:
            # A name that isn't text can't be recorded or shown.
            name.encode()
            tags = tagging.read(folder, name)
        except (FileNotFoundError, UnicodeEncodeError):
            continue
        except PermissionError:
            tags = None
        # A hard link to a volume shares its tags. List it without them, so that it isn't taken for that volume.
        if tags and found.st_nlink > 1 and is_for_another_name(tags, name):
            tags = None
        size_bytes = max(found.st_size, virtual.get(name, 0))
        allocated = min(found.st_blocks * 512, size_bytes)
        yield BackendVolume(name, pool, size_bytes, folder.location(name), tags=tags or {}, allocated_bytes=allocated)


def _require_sole_name(folder: Folder, volume: BackendVolume, fd: int) -> None:
    """Hard links share their data and their tags, so adopting one would take the volume from under its own name."""
    tagged_as = (tagging.read(folder, volume.backend_name) or {}).get(VOLUME_TAG)
    if os.fstat(fd).st_nlink > 1 and tagged_as not in (None, volume.tags.get(VOLUME_TAG)):
        raise InvalidRequest(f"{volume.backend_name!r} is a hard link to volume {tagged_as}: remove it, or copy it")
