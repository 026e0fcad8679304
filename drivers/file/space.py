"""How much a pool's folder holds, and how much more it can take."""

import os
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from capacity.drivers.file import btrfs, qcow2, reflinks, tagging
from capacity.drivers.file.disk import disk_holding
from capacity.drivers.file.folder import Folder
from capacity.drivers.file.quotas import quotas
from capacity.errors import AccessDenied, BackendError
from capacity.units import MIB

#: Never handed out on the filesystem that holds `state_path`, so that the ledger can commit.
LEDGER_HEADROOM_BYTES = 64 * MIB
#: Left out of reports: a file needs a few blocks beyond its size, and xfs refuses to give its very last ones.
SLACK_BYTES = 4 * MIB


class Use(NamedTuple):
    provisioned_bytes: int
    allocated_bytes: int
    #: What rewriting the files that share blocks can take beyond their sizes.
    margin_bytes: int


class Free(NamedTuple):
    #: The filesystem's, or what is left of a quota that other pools may draw on too, if that is less.
    shared_bytes: int
    #: What is left of a quota on this pool alone.
    own_bytes: int | None
    disk: os.statvfs_result

    @property
    def usable_bytes(self) -> int:
        return self.shared_bytes if self.own_bytes is None else min(self.shared_bytes, self.own_bytes)


def use(folder: Folder) -> Use:
    # By inode, since a volume has two names for a moment, as hard links do for good.
    files = {found.st_ino: (name, found) for name, found in folder.files()}
    sharing = reflinks.measure(folder, files)
    virtual = qcow2.virtual_sizes(folder, (name for name, _ in files.values()))
    provisioned, allocated = 0, sharing.allocated_bytes
    for inode, (name, found) in files.items():
        size_bytes = max(found.st_size, virtual.get(name, 0))
        provisioned += size_bytes
        allocated += 0 if inode in sharing.inodes else min(found.st_blocks * 512, size_bytes)
    return Use(provisioned, allocated, sharing.margin_bytes)


def rewrite_bytes(folder: Folder) -> int:
    """What it takes to rewrite those of our volumes that btrfs copies on write, such as adopted ones."""
    total = 0
    for name, found in folder.files() if folder.disk.mount.kind == "btrfs" else ():
        # What has gone, is being deleted, or can't be read is passed over.
        with suppress(OSError):
            if tagging.read(folder, name) is not None and not reflinks.is_snapshot(folder, name):
                with open(folder.open(name, os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as file:
                    total += 0 if btrfs.is_nocow(file.fileno()) else min(found.st_blocks * 512, found.st_size)
    return total


def free(folder: Folder, state_path: Path | None, group_id: int) -> Free:
    if folder.disk.mount.kind == "btrfs":
        # Until a transaction commits, btrfs counts neither written nor preallocated space.
        btrfs.commit(folder.disk)
    disk, limits = folder.whole_disk(), list(quotas(folder, group_id))
    ledger = disk_holding(state_path) if state_path else None
    headroom = LEDGER_HEADROOM_BYTES if ledger and ledger.key == folder.disk.key else 0
    shared = min([disk.f_bavail * disk.f_frsize, *(each.left_bytes for each in limits if not each.alone)]) - headroom
    own = min((each.left_bytes for each in limits if each.alone), default=None)
    if own is not None and ledger and headroom and _shares_quota(folder, ledger.path):
        own -= headroom
    return Free(max(0, shared), None if own is None else max(0, own), disk)


def _shares_quota(folder: Folder, there: str) -> bool:
    """A subvolume has a device number of its own, and a project a size of its own."""
    same_size = os.statvfs(there).f_blocks == os.fstatvfs(folder.fd).f_blocks
    return same_size and os.stat(there).st_dev == os.fstat(folder.fd).st_dev


def require_writable(folder: Folder) -> None:
    """Raise if no volume could be made or removed here."""
    if folder.mount.read_only:
        raise BackendError(f"{folder.path} is on a filesystem that is read-only; if not by choice, see `dmesg`")
    # Other processes may have another view or other rights, so these two errors concern only this process.
    if os.fstatvfs(folder.fd).f_flag & os.ST_RDONLY:
        raise AccessDenied(f"{folder.path} is mounted read-only here; under systemd, add it to ReadWritePaths")
    if not os.access(folder.at(""), os.W_OK | os.X_OK, effective_ids=True):
        raise AccessDenied(f"user {os.geteuid()} needs write access to {folder.path}")


def full_because(folder: Folder, disk: os.statvfs_result) -> str | None:
    # The other kinds make inodes out of free space, or don't count them.
    counted = folder.mount.kind in ("ext2", "ext3", "ext4", "tmpfs") and disk.f_files
    # While it is made, a volume may need a second one, for its tags or its other name.
    return "its filesystem has no inodes left" if counted and disk.f_favail < 2 else None


def flush(folder: Folder) -> None:
    """Make the folder's changes durable, and the space that they freed usable."""
    if folder.disk.mount.kind == "btrfs":
        # Freed extents come back only when a transaction commits, by default every 30 s.
        btrfs.commit(folder.disk)
    else:
        os.fsync(folder.fd)
