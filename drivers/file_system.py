"""What differs between filesystems: how each is identified, and when it gives space back."""

import fcntl
import hashlib
import os
import re
import socket
from pathlib import Path
from typing import NamedTuple

from capacity.errors import BackendError

_NETWORK = ("nfs", "nfs4", "cifs", "smb3", "ceph", "fuse.glusterfs")
_BTRFS_IOC_SYNC = 0x9408
# The request, the size of its answer and the place of the UUID in it. Any user may ask.
# On these two, `f_fsid` won't do: it is the device number on xfs, and differs between btrfs subvolumes.
_UUID_IOCTLS = {"btrfs": (0x8400941F, 1024, 16), "xfs": (0x8070587C, 112, 64)}


class Mount(NamedTuple):
    #: Equal for all mounts and subvolumes of one filesystem, until it is unmounted.
    device: str
    kind: str
    source: str

    @property
    def shared(self) -> bool:
        return self.kind in _NETWORK


def mount_of(fd: int) -> Mount:
    details = Path(f"/proc/self/fdinfo/{fd}").read_text()
    (mount_id,) = re.findall(r"^mnt_id:\s*(\d+)$", details, re.MULTILINE)
    for line in Path("/proc/self/mountinfo").read_text(errors="replace").split("\n"):
        if line.startswith(f"{mount_id} "):
            place, _, filesystem = line.partition(" - ")
            kind, source = filesystem.split(" ")[:2]
            return Mount(place.split(" ")[2], kind, source)
    raise BackendError("the pool's filesystem is no longer mounted")


def holds(mount: Mount, path: Path) -> bool:
    """Whether the path is on this filesystem, or will be once it is made."""
    fd = os.open(next(each for each in (path, *path.parents) if os.path.exists(each)), os.O_PATH)
    try:
        return mount_of(fd).device == mount.device
    finally:
        os.close(fd)


def store_id(mount: Mount, fd: int) -> str:
    if mount.shared:
        return f"{mount.kind.removesuffix('4')}:{mount.source.rstrip('/')}"
    if mount.kind in _UUID_IOCTLS:
        request, size, start = _UUID_IOCTLS[mount.kind]
        own = fcntl.ioctl(fd, request, bytes(size))[start : start + 16].hex()
    else:
        own = str(os.fstatvfs(fd).f_fsid or mount.device)
    # Hosts that were cloned from one image have the same filesystem UUID.
    return f"{mount.kind}:{hashlib.sha256(f'{_host_id()} {own}'.encode()).hexdigest()[:32]}"


def _host_id() -> str:
    path = Path("/etc/machine-id")
    return (path.read_text().strip() if path.exists() else "") or socket.gethostname()


def space(mount: Mount, fd: int) -> os.statvfs_result:
    if mount.kind == "btrfs":
        # Until a transaction commits, btrfs counts neither written nor preallocated space.
        fcntl.ioctl(fd, _BTRFS_IOC_SYNC)
    return os.fstatvfs(fd)


def settle(mount: Mount, fd: int) -> None:
    """Make the folder's changes durable, and the space that they freed usable."""
    if mount.kind == "btrfs":
        # Freed extents come back only when a transaction commits, by default every 30 s.
        fcntl.ioctl(fd, _BTRFS_IOC_SYNC)
    else:
        os.fsync(fd)
