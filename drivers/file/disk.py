"""The filesystem that really holds a folder's data, and the names by which other pools would know it."""

import fcntl
import hashlib
import os
import re
import socket
import stat
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from capacity.drivers.file.mounts import Mount, mount_of, mounts

# The request, the size of its answer and the place of the UUID in it. Any user may ask.
# On these two, `f_fsid` won't do: it is the device number on xfs, and differs between btrfs subvolumes.
_UUID_IOCTLS = {"btrfs": (0x8400941F, 1024, 16), "xfs": (0x8070587C, 112, 64)}
_SAME_PROTOCOL = {"nfs4": "nfs", "smb3": "cifs", "fuse.ceph-fuse": "ceph"}
#: In `server:/export`, `user@server:folder` and `//server/share`.
_SERVER = re.compile(r"//([^/]+)/|(?:[^@/]+@)?(\[.+?\]|[^:/]+):")


class Store(NamedTuple):
    id: str
    aliases: tuple[str, ...] = ()
    resembles: str | None = None


class Disk(NamedTuple):
    mount: Mount
    #: A file or folder on it.
    path: str
    #: It was picked from the filesystems of the same size as the best match, and may be the wrong one.
    guessed: bool = False

    def opened(self) -> AbstractContextManager[int]:
        return _opened(self.path, os.O_RDONLY | os.O_NONBLOCK)

    @property
    def key(self) -> str:
        """Equal for all disks that share their free space. Valid only on this host, until the next mount or unmount."""
        return f"zfs:{self.mount.source.partition('/')[0]}" if self.mount.kind == "zfs" else self.mount.device

    def own_id(self) -> str:
        if self.mount.kind == "zfs":
            return self.key
        if self.mount.kind not in _UUID_IOCTLS:
            return str(os.statvfs(self.path).f_fsid or self.mount.device)
        request, size, start = _UUID_IOCTLS[self.mount.kind]
        with self.opened() as fd:
            return fcntl.ioctl(fd, request, bytes(size))[start : start + 16].hex()


def disk_of(fd: int, mount: Mount) -> Disk:
    """An overlay, or a FUSE layer, shows the figures of the filesystem beneath it, and is matched to that by them."""
    own = Disk(mount, f"/proc/self/fd/{fd}")
    if mount.traits.shared or _is_real(mount):
        return own
    shown, matches = os.fstatvfs(fd), []
    # In a container the match is often a single file, such as /etc/hosts.
    for other in filter(_is_real, mounts().values()):
        with suppress(OSError):
            if (distance := _distance(shown, other)) is not None:
                matches.append((distance, Disk(other, other.point, guessed=True)))
    upper = _upper_device(mount)
    if certain := [disk for _, disk in matches if disk.mount.device == upper]:
        return certain[0]._replace(guessed=False)
    # Another machine's disk may be the same size as one of ours, but is unlikely to have the same free space too.
    if matches and (mount.kind == "overlay" or min(matches)[0][0] < _size_bytes(shown) // 100):
        return min(matches)[1]
    return own


def _upper_device(mount: Mount) -> str | None:
    """The device of the folder that an overlay writes to, if that folder can be seen from here."""
    if mount.upper_folder:
        with suppress(OSError), _opened(mount.upper_folder) as fd:
            return mount_of(fd).device
    return None


@contextmanager
def _opened(path: str | Path, flags: int = os.O_PATH) -> Iterator[int]:
    """With the default flags, the descriptor needs no right to read."""
    fd = os.open(path, flags)
    try:
        yield fd
    finally:
        os.close(fd)


def _is_real(mount: Mount) -> bool:
    return mount.traits.local and mount.kind != "overlay"


def _distance(shown: os.statvfs_result, other: Mount) -> tuple[int, int] | None:
    """How far its free space is from what is shown. None if it has another size, or is of no use to us."""
    space = os.statvfs(other.point)
    # The size of a ZFS dataset moves with its neighbours' use.
    leeway = _size_bytes(space) // 1000 if other.kind == "zfs" else 0
    if not space.f_blocks or abs(_size_bytes(space) - _size_bytes(shown)) > leeway:
        return None
    if stat.S_IFMT(os.stat(other.point).st_mode) not in (stat.S_IFDIR, stat.S_IFREG):
        return None
    with Disk(other, other.point).opened() as fd:
        # Another mount may cover it.
        if mount_of(fd).device != other.device:
            return None
    return abs(space.f_bfree * space.f_frsize - shown.f_bfree * shown.f_frsize), abs(space.f_ffree - shown.f_ffree)


def _size_bytes(space: os.statvfs_result) -> int:
    return space.f_blocks * space.f_frsize


def disk_holding(path: Path) -> Disk:
    """Where the path is, or will be once it is made."""
    existing = next(each for each in (path, *path.parents) if os.path.exists(each))
    with _opened(existing) as fd:
        return disk_of(fd, mount_of(fd))._replace(path=str(existing))


def store_of(disk: Disk, pool_id: str, size_bytes: int) -> Store:
    kind = disk.mount.kind
    if not disk.mount.traits.local:
        return _remote_store(disk.mount)
    # Containers have machine ids of their own, but their host's boot id.
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    by_size = _name("size", boot, str(size_bytes))
    if kind == "overlay":
        # What lies beneath can't be seen from here, so it is taken for every disk of this size on this kernel.
        return Store(f"overlay:{pool_id}", (by_size,))
    # Hosts that were cloned from one image have the same filesystem UUID. The alias outlasts a reboot.
    own = disk.own_id()
    aliases = (_name(kind, _machine_id(), own), *([by_size] if disk.guessed else []))
    return Store(_name(kind, boot, own), aliases, by_size)


def _remote_store(mount: Mount) -> Store:
    """Nothing shows whether two exports draw on one disk, so each server counts as one store.

    Where the mount names no server, all filesystems of its kind count as one store.
    """
    kind = _SAME_PROTOCOL.get(mount.kind, mount.kind)
    # Ceph's source lists monitors, in any order and number.
    if kind == "ceph" or not (server := _SERVER.match(mount.source)):
        return Store(kind)
    addresses = (option.removeprefix("addr=") for option in mount.options if option.startswith("addr="))
    return Store(f"{kind}:{(server[1] or server[2]).lower()}", tuple(f"{kind}:{each}" for each in addresses))


def _name(kind: str, host: str, own: str) -> str:
    return f"{kind}:{hashlib.sha256(os.fsencode(f'{host} {own}')).hexdigest()[:32]}"


def _machine_id() -> str:
    path = Path("/etc/machine-id")
    return (path.read_text().strip() if path.exists() else "") or socket.gethostname()
