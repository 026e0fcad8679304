"""A pool's folder, kept open so that, if its mount goes away, a call can't write to the disk beneath."""

import hashlib
import os
import stat
import uuid
from collections.abc import Callable
from contextlib import closing, suppress
from functools import cached_property

from capacity.drivers.file.disk import Disk, disk_of
from capacity.drivers.file.mounts import Mount, mount_of
from capacity.errors import BackendError

MARKER = ".capacity-pool"
PARTIAL = ".capacity-partial-"
_OURS = ".capacity-"
# What NFS and FUSE rename a deleted file to while it is open.
_DELETED = (".nfs0", ".fuse_hidden")
_MAX_SMALL_FILE_BYTES = 1 << 16


def is_volume_name(name: str) -> bool:
    return not (name in ("", ".", "..") or name.startswith((_OURS, *_DELETED)) or "/" in name or "\0" in name)


def holds_data(name: str) -> bool:
    """Volumes and partial ones do; the marker and tags don't."""
    return not name.startswith(_OURS) or name.startswith(PARTIAL)


def partial_name(name: str) -> str:
    return PARTIAL + hashlib.sha256(os.fsencode(name)).hexdigest()[:32]


class Folder:
    def __init__(self, path: str) -> None:
        self.path = path
        self.fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY)

    def close(self) -> None:
        os.close(self.fd)

    @cached_property
    def mount(self) -> Mount:
        return mount_of(self.fd)

    @cached_property
    def disk(self) -> Disk:
        return disk_of(self.fd, self.mount)

    @property
    def reserves(self) -> bool:
        """Whether preallocation is known to keep a file's space for it."""
        return self.mount.traits.local and self.disk.mount.traits.reserves

    @property
    def needs_nocow(self) -> bool:
        """Whether preallocation keeps the space only for files that are NOCOW."""
        return self.reserves and self.disk.mount.kind == "btrfs"

    def whole_disk(self) -> os.statvfs_result:
        """The filesystem's figures. Those of a folder may be a project quota's, but a file's never are."""
        return os.statvfs(self.at(MARKER))

    def group_of_new_files(self) -> int:
        found = os.fstat(self.fd)
        return found.st_gid if found.st_mode & stat.S_ISGID else os.getegid()

    @cached_property
    def pool_id(self) -> str:
        text = self.read(MARKER)
        if text is None:
            raise BackendError(f"{self.path} has no {MARKER} file, so it is not the pool: is its filesystem mounted?")
        try:
            return str(uuid.UUID(text.decode().strip()))
        except ValueError:
            raise BackendError(f"{self.path}/{MARKER} is damaged: it must hold the pool's id") from None

    def mark(self) -> None:
        """Give the pool an id, unless it has one or another process is quicker."""
        if not self.stat(MARKER):
            with suppress(FileExistsError):
                self.write(MARKER, f"{uuid.uuid4()}\n".encode(), os.link)

    def at(self, name: str) -> str:
        """A path through the open folder. Unlike `dir_fd`, it works with every system call."""
        return f"/proc/self/fd/{self.fd}/{name}"

    def location(self, name: str) -> str:
        return os.path.join(self.path, name)

    def stat(self, name: str) -> os.stat_result | None:
        try:
            return os.lstat(self.at(name))
        except FileNotFoundError:
            return None

    def has_file(self, name: str) -> bool:
        found = self.stat(name)
        return found is not None and stat.S_ISREG(found.st_mode)

    def open(self, name: str, flags: int) -> int:
        return os.open(self.at(name), flags | os.O_NOFOLLOW, 0o600)

    def open_lowest(self, name: str, flags: int) -> int:
        """On an overlay, the file in its upper folder: only a lease there sees the openers of both paths."""
        if upper := self.mount.upper_folder:
            inside = os.path.relpath(os.readlink(f"/proc/self/fd/{self.fd}"), self.mount.point)
            with suppress(OSError, BackendError), closing(Folder(os.path.join(upper, inside))) as beneath:
                if beneath.pool_id == self.pool_id:
                    return beneath.open(name, flags)
        return self.open(name, flags)

    def names(self) -> set[str]:
        # Opened anew, since btrfs lists only what was there when a folder was opened.
        return set(os.listdir(self.at(".")))

    def subfolders(self) -> set[str]:
        """As the folder itself tells. What is mounted on one may refuse a `stat`, as another user's FUSE does."""
        with os.scandir(self.at(".")) as entries:
            return {entry.name for entry in entries if entry.is_dir(follow_symlinks=False)}

    def files(self) -> list[tuple[str, os.stat_result]]:
        """The regular files that hold data."""
        found = []
        with os.scandir(self.fd) as entries:
            for entry in entries:
                try:
                    if holds_data(entry.name) and entry.is_file(follow_symlinks=False):
                        found.append((entry.name, entry.stat(follow_symlinks=False)))
                except FileNotFoundError:
                    continue
        return found

    def read(self, name: str) -> bytes | None:
        """One of our small files, or None if it is missing."""
        try:
            with open(self.open(name, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
                return file.read(_MAX_SMALL_FILE_BYTES)
        except FileNotFoundError:
            return None

    def write(self, name: str, data: bytes, publish: Callable[[str, str], None]) -> None:
        """One of our small files, which appears whole and durable, or not at all."""
        draft = f"{_OURS}draft-{uuid.uuid4().hex}"
        try:
            with open(self.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL), "wb") as file:
                file.write(data)
                file.flush()
                self.set_permissions(file.fileno(), 0o644)
                os.fsync(file.fileno())
            publish(self.at(draft), self.at(name))
        finally:
            with suppress(FileNotFoundError):
                os.unlink(self.at(draft))
        os.fsync(self.fd)

    def set_permissions(self, fd: int, mode: int, group_id: int = -1) -> None:
        """A file that root makes is given to the folder's owner, because that user's service has to manage it."""
        owner_id = os.fstat(self.fd).st_uid if os.fstat(fd).st_uid == 0 else -1
        if owner_id > 0 or group_id != -1:
            os.fchown(fd, owner_id, group_id)
        os.fchmod(fd, mode)
