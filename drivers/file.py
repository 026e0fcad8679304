"""Volumes as raw files in one folder, on any mounted filesystem."""

import fcntl
import grp
import os
import socket
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import IO, Any, Literal

from oslo_config import cfg

from capacity.drivers import file_locks, file_qcow2, file_system, file_tags
from capacity.drivers.base import BaseDriver, PathOpt
from capacity.drivers.file_folder import Folder, is_volume_name, partial_name
from capacity.errors import AccessDenied, BackendError, ConfigError, InvalidRequest, VolumeInUse
from capacity.model import VOLUME_TAG, BackendVolume, CapacityInfo
from capacity.model.backend import is_for_another_name
from capacity.units import MIB, show_gb, to_gb

#: Never handed out on the filesystem that holds `state_path`, so that the ledger can commit.
LEDGER_HEADROOM_BYTES = 64 * MIB
#: Left out of reports: a file needs a few blocks beyond its size, and xfs refuses to give its very last ones.
SLACK_BYTES = 4 * MIB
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
    ]

    def check(self) -> None:
        self._group_id()
        with self._errors(), closing(Folder(self.conf.path)):
            if not os.access(self.conf.path, os.W_OK | os.X_OK, effective_ids=True):
                raise AccessDenied(f"user {os.geteuid()} needs write access to {self.conf.path}")

    def setup(self) -> None:
        if self.first_contact:
            with self._errors(), closing(Folder(self.conf.path)) as folder:
                folder.mark()

    def get_capacity_info(self) -> CapacityInfo:
        with self._pool() as folder:
            provisioned, allocated = _measure(folder)
            space = file_system.space(folder.mount, folder.fd)
            # Each reflink counts the blocks that it shares, which would make the disk seem larger than it is.
            allocated = min(allocated, max(0, space.f_blocks - space.f_bfree) * space.f_frsize)
            free = max(0, self._free_bytes(folder, space) - SLACK_BYTES)
            # A hole in a thick file, as a guest's trim leaves it, is still promised.
            unbacked = 0 if self.conf.thin_provisioning else min(free, provisioned - allocated)
            return CapacityInfo(
                provisioned_gb=to_gb(provisioned),
                allocated_gb=to_gb(allocated),
                available_gb=to_gb(free - unbacked),
                unbacked_gb=to_gb(unbacked),
                thin=bool(self.conf.thin_provisioning),
                pool_id=folder.pool_id,
                store_id=file_system.store_id(folder.mount, folder.fd),
                capabilities={"shared": True} if folder.mount.shared else {},
            )

    def create_volume(self, volume: BackendVolume) -> str:
        name = volume.backend_name
        with self._pool(volume) as folder:
            for _ in range(_MAX_CREATE_ROUNDS):
                if folder.stat(name):
                    _remove_partial(folder, name)
                    self._extend(folder, volume)
                elif not self._build(folder, volume):
                    continue
                os.fsync(folder.fd)
                return folder.location(name)
            raise BackendError(f"{folder.location(name)} keeps being removed while it is made")

    def _build(self, folder: Folder, volume: BackendVolume) -> bool:
        """Make it under a hidden name, which twins and repeats share. False if one of those came between."""
        name, partial = volume.backend_name, partial_name(volume.backend_name)
        with file_locks.locked(folder, partial, os.O_CREAT) as fd:
            if not _is_named(folder, partial, fd):
                return False
            try:
                if folder.stat(name) or os.fstat(fd).st_nlink > 1:
                    return False
                folder.give(fd, int(self.conf.volume_mode, 8), self._group_id())
                file_tags.write(folder, name, fd, volume.tags)
                self._grow(folder, fd, volume.size_bytes)
                # Unlike a rename, this never replaces a file.
                os.link(folder.at(partial), folder.at(name))
            except BaseException:
                if not _is_named(folder, name, fd):
                    file_tags.remove(folder, name)
                raise
            finally:
                _unlink(folder, partial, fd)
        return True

    def extend_volume(self, volume: BackendVolume) -> None:
        with self._pool(volume) as folder:
            self._extend(folder, volume)

    def _extend(self, folder: Folder, volume: BackendVolume) -> None:
        _require_own(folder, volume)
        with file_locks.locked(folder, volume.backend_name) as fd:
            self._grow(folder, fd, volume.size_bytes)

    def _grow(self, folder: Folder, fd: int, size_bytes: int) -> None:
        """Bring a locked file to at least this size, or leave it as it was."""
        before = os.fstat(fd).st_size
        growth = size_bytes - before
        if growth > 0 and self.conf.thin_provisioning:
            os.ftruncate(fd, size_bytes)
        elif growth > 0:
            # ENOSPC comes too late: it knows nothing of the ledger, and ext4 lets root take the reserved blocks.
            free = self._free_bytes(folder, file_system.space(folder.mount, folder.fd))
            if growth > free:
                raise BackendError(f"{folder.path}: needs {show_gb(growth)} GB, has {show_gb(free)} free")
            try:
                os.posix_fallocate(fd, before, growth)
            except OSError:
                # ext4 keeps what it got before it ran out.
                os.ftruncate(fd, before)
                file_system.settle(folder.mount, folder.fd)
                raise
        os.fsync(fd)

    def delete_volume(self, volume: BackendVolume) -> None:
        name = volume.backend_name
        with self._pool(volume) as folder:
            _remove_partial(folder, name)
            # A twin may get there first.
            with suppress(FileNotFoundError):
                if folder.has_file(name) and file_tags.is_own(file_tags.read(folder, name), volume):
                    _remove(folder, name)
            if folder.stat(name):
                raise _not_own(folder, name)
            file_tags.remove(folder, name)
            file_system.settle(folder.mount, folder.fd)

    def list_volumes(self, pool: str) -> list[BackendVolume]:
        with self._pool() as folder:
            listed = (_listed(folder, pool, name, found) for name, found in folder.files() if is_volume_name(name))
            return [volume for volume in listed if volume]

    def adopt_volume(self, volume: BackendVolume) -> str:
        name = volume.backend_name
        with self._pool(volume) as folder:
            _require_file(folder, name)
            if file_qcow2.probe(folder, name):
                raise InvalidRequest(
                    f"{name!r} is a qcow2 image, and volumes are raw: convert it with `qemu-img convert -O raw`"
                )
            with open(folder.open(name, os.O_RDONLY), "rb") as file:
                _require_sole_name(folder, volume, file.fileno())
                file_tags.write(folder, name, file.fileno(), volume.tags)
                os.fsync(file.fileno())
            return folder.location(name)

    def is_in_use(self, volume: BackendVolume) -> bool | None:
        name = volume.backend_name
        with self._pool(volume) as folder:
            _require_file(folder, name)
            if file_qcow2.overlay_of(folder, name):
                return True
            try:
                with file_locks.alone(folder, name, os.O_RDONLY, fcntl.F_WRLCK) as (_, leased):
                    return False if leased else None
            except VolumeInUse:
                return True

    @contextmanager
    def open_volume(self, volume: BackendVolume, mode: Literal["rb", "wb"]) -> Iterator[IO[bytes]]:
        with self._pool(volume) as folder:
            _require_own(folder, volume)
            fd = folder.open(volume.backend_name, os.O_WRONLY if mode == "wb" else os.O_RDONLY)
        with open(fd, mode) as file:
            yield file
            if mode == "wb":
                with self._errors():
                    file.flush()
                    os.fsync(fd)
                    # So that the copy is verified from the disk, and not from memory.
                    os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)

    @contextmanager
    def fence_volume(self, volume: BackendVolume) -> Iterator[Callable[[], bool]]:
        name = volume.backend_name
        with ExitStack() as stack:
            with self._errors():
                folder = stack.enter_context(self._marked(volume))
                _require_own(folder, volume)
                fd, leased = stack.enter_context(file_locks.alone(folder, name, os.O_RDONLY, fcntl.F_RDLCK))
            yield (lambda: file_locks.still_leased(fd, fcntl.F_RDLCK)) if leased else file_locks.watch(folder, name)

    def connection_info(self, volume: BackendVolume) -> Mapping[str, Any]:
        with self._pool(volume) as folder:
            _require_file(folder, volume.backend_name)
            host = self.conf.backend_host or socket.gethostname()
            return {"kind": "file", "format": "raw", "host": host, "path": folder.location(volume.backend_name)}

    def _free_bytes(self, folder: Folder, space: os.statvfs_result) -> int:
        beside_ledger = self.state_path and file_system.holds(folder.mount, self.state_path)
        return max(0, space.f_bavail * space.f_frsize - (LEDGER_HEADROOM_BYTES if beside_ledger else 0))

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
        """The folder, once its marker has shown that it is the pool."""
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


def _measure(folder: Folder) -> tuple[int, int]:
    """The provisioned and the allocated bytes."""
    provisioned = allocated = 0
    # By inode, since a volume has two names for a moment, as hard links do for good.
    for name, found in {found.st_ino: (name, found) for name, found in folder.files()}.values():
        size_bytes = file_qcow2.nominal_bytes(folder, name, found)
        provisioned += size_bytes
        allocated += min(found.st_blocks * 512, size_bytes)
    return provisioned, allocated


def _listed(folder: Folder, pool: str, name: str, found: os.stat_result) -> BackendVolume | None:
    try:
        # A name that isn't text can't be recorded or shown.
        name.encode()
        tags = file_tags.read(folder, name)
    except (FileNotFoundError, UnicodeEncodeError):
        return None
    except PermissionError:
        tags = None
    # A hard link shows the tags of the volume's own name, but is no copy that could become a volume.
    if tags and found.st_nlink > 1 and is_for_another_name(tags, name):
        tags = None
    size_bytes = file_qcow2.nominal_bytes(folder, name, found)
    allocated = min(found.st_blocks * 512, size_bytes)
    return BackendVolume(name, pool, size_bytes, folder.location(name), tags=tags or {}, allocated_bytes=allocated)


def _require_file(folder: Folder, name: str) -> None:
    if not folder.has_file(name):
        why = "is not a regular file" if folder.stat(name) else "does not exist"
        raise BackendError(f"{folder.location(name)} {why}")


def _require_own(folder: Folder, volume: BackendVolume) -> None:
    _require_file(folder, volume.backend_name)
    if not file_tags.is_own(file_tags.read(folder, volume.backend_name), volume):
        raise _not_own(folder, volume.backend_name)


def _not_own(folder: Folder, name: str) -> BackendError:
    return BackendError(f"{folder.location(name)} is someone else's file, and was left alone")


def _require_sole_name(folder: Folder, volume: BackendVolume, fd: int) -> None:
    """Hard links share their data and their tags, so adopting one would take the volume from under its own name."""
    tagged_as = (file_tags.read(folder, volume.backend_name) or {}).get(VOLUME_TAG)
    if os.fstat(fd).st_nlink > 1 and tagged_as not in (None, volume.tags.get(VOLUME_TAG)):
        raise InvalidRequest(f"{volume.backend_name!r} is a hard link to volume {tagged_as}: remove it, or copy it")


def _is_named(folder: Folder, name: str, fd: int) -> bool:
    found = folder.stat(name)
    return found is not None and os.path.samestat(found, os.fstat(fd))


def _unlink(folder: Folder, name: str, fd: int) -> None:
    os.unlink(folder.at(name))
    if folder.mount.kind == "xfs" and os.fstat(fd).st_nlink == 0:
        # xfs frees an unlinked file in the background, and a truncated one at once.
        os.ftruncate(fd, 0)


def _remove_partial(folder: Folder, name: str) -> None:
    partial = partial_name(name)
    with suppress(FileNotFoundError), file_locks.locked(folder, partial) as fd:
        if _is_named(folder, partial, fd):
            _unlink(folder, partial, fd)


def _remove(folder: Folder, name: str) -> None:
    if overlay := file_qcow2.overlay_of(folder, name):
        raise VolumeInUse(f"{folder.location(name)} is the backing file of {overlay!r}")
    with file_locks.alone(folder, name, os.O_RDWR, fcntl.F_WRLCK) as (fd, leased):
        if leased:
            _unlink(folder, name, fd)
        else:
            # Someone unseen may have it open, so it is not emptied under them.
            os.unlink(folder.at(name))
