"""The mounted filesystems, and what each kind is known to do. A kind that is not listed gets the safe answers."""

import os
import re
from pathlib import Path
from typing import NamedTuple

from capacity.errors import BackendError


class Traits(NamedTuple):
    #: Every opener of a file is on this kernel, so a lease proves that there is none.
    local: bool = False
    #: A preallocated file can be written, and written again, without taking more space.
    reserves: bool = False
    #: Every host can mount it.
    shared: bool = False
    #: It grants a lease only while it holds the server's delegation, so a refusal says nothing.
    delegates: bool = False
    #: A hole can be punched in a file. Elsewhere QEMU writes the zeros of a mirror.
    punches: bool = False


_TRAITS = {
    # btrfs only for files that are NOCOW, as ours are.
    **dict.fromkeys(("ext4", "xfs", "btrfs", "tmpfs"), Traits(local=True, reserves=True, punches=True)),
    **dict.fromkeys(("ext2", "ext3", "jfs"), Traits(local=True, reserves=True)),
    **dict.fromkeys(("zfs", "bcachefs", "f2fs"), Traits(local=True, punches=True)),
    **dict.fromkeys(("nilfs2", "overlay"), Traits(local=True)),
    **dict.fromkeys(("nfs", "nfs4", "cifs", "smb3"), Traits(shared=True, delegates=True)),
    **dict.fromkeys(
        ("ceph", "fuse.ceph-fuse", "fuse.glusterfs", "gfs2", "ocfs2", "lustre", "beegfs", "gpfs"), Traits(shared=True)
    ),
}


class Mount(NamedTuple):
    #: Equal for all mounts and subvolumes of one filesystem, until it is unmounted.
    device: str
    kind: str
    source: str
    point: str = "/"
    #: The filesystem's own, which all its mounts have.
    options: tuple[str, ...] = ()

    @property
    def traits(self) -> Traits:
        return _TRAITS.get(self.kind, Traits())

    @property
    def upper_folder(self) -> str | None:
        """Where an overlay keeps the files that were written through it."""
        return next((_unescaped(each[9:]) for each in self.options if each.startswith("upperdir=/")), None)

    @property
    def read_only(self) -> bool:
        # After an error, newer ext4 refuses writes but still calls itself rw.
        return not {"ro", "emergency_ro", "shutdown"}.isdisjoint(self.options)


def mounts() -> dict[int, Mount]:
    found = {}
    for line in os.fsdecode(Path("/proc/self/mountinfo").read_bytes()).split("\n")[:-1]:
        place, _, filesystem = line.partition(" - ")
        mount_id, _, device, _, point = place.split(" ")[:5]
        kind, source, options = filesystem.split(" ", 2)
        found[int(mount_id)] = Mount(device, kind, _unescaped(source), _unescaped(point), tuple(options.split(",")))
    return found


def _unescaped(text: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), text)


def mount_of(fd: int) -> Mount:
    (mount_id,) = re.findall(r"^mnt_id:\s*(\d+)$", Path(f"/proc/self/fdinfo/{fd}").read_text(), re.MULTILINE)
    # Twice, since the kernel's list can skip a line while something else is being unmounted.
    if mount := mounts().get(int(mount_id)) or mounts().get(int(mount_id)):
        return mount
    raise BackendError("the pool's filesystem is no longer mounted")
