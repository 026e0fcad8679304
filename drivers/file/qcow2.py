"""Other people's qcow2 images in a pool's folder."""

import os
import stat
import struct
import time
from collections.abc import Callable, Collection, Iterable
from typing import IO, NamedTuple

from capacity.drivers.file import tagging
from capacity.drivers.file.folder import Folder
from capacity.units import MAX_VOLUME_BYTES

# Magic, version, the offset and length of the backing file's name, cluster bits, virtual size.
_HEADER = struct.Struct(">4sIQIIQ")
_MAGIC = b"QFI\xfb"
_MAX_NAME_BYTES = 1023
_MIN_CLUSTER_BYTES = 1 << 9
_MAX_CLUSTER_BYTES = 1 << 21
#: An open asks the holder of a lease to give it up, which a file server does within moments.
LEASE_WAIT_S = 2
_LEASE_POLL_S = 0.01


class Image(NamedTuple):
    size_bytes: int
    backing_file: str


def probe(folder: Folder, name: str) -> Image | None:
    """None unless it is a qcow2 image. A tagged file is raw, whatever header its guest has written."""
    if tagging.read(folder, name) is not None:
        return None
    with opened(folder, name) as file:
        return read_header(file.fileno())


def may_be_image(folder: Folder, name: str) -> bool:
    """For what can't be read. An image is a file with more than its header's cluster."""
    try:
        found = folder.stat(name)
    except OSError:
        return name not in folder.subfolders()
    return found is not None and stat.S_ISREG(found.st_mode) and found.st_size > _MIN_CLUSTER_BYTES


def opened(folder: Folder, name: str) -> IO[bytes]:
    """Without waiting for someone's lease, as the kernel would for 45 s."""
    return open(folder.open(name, os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0)


def read_each(names: Collection[str], read: Callable[[str], object]) -> dict[str, OSError]:
    """Returns why each of the others can't be read. Leased files share one wait, which each release starts anew."""
    errors: dict[str, OSError] = {}
    deadline_s = None
    while True:
        for name in names:
            errors.pop(name, None)
            try:
                read(name)
            except OSError as error:
                errors[name] = error
        leased = [name for name, error in errors.items() if isinstance(error, BlockingIOError)]
        if deadline_s is None or len(leased) < len(names):
            deadline_s = time.monotonic() + LEASE_WAIT_S
        if not leased or time.monotonic() >= deadline_s:
            return errors
        names = leased
        time.sleep(_LEASE_POLL_S)


def read_header(fd: int) -> Image | None:
    """For a file that lacks tags."""
    magic, _, offset, length, _, size_bytes = _HEADER.unpack(os.pread(fd, _HEADER.size, 0).ljust(_HEADER.size, b"\0"))
    if magic != _MAGIC:
        return None
    named = 0 < offset < _MAX_CLUSTER_BYTES and length <= _MAX_NAME_BYTES
    backing = os.pread(fd, length, offset) if named else b""
    return Image(min(size_bytes, MAX_VOLUME_BYTES), os.fsdecode(backing.partition(b"\0")[0]))


def virtual_sizes(folder: Folder, names: Iterable[str]) -> dict[str, int]:
    """In bytes, of the images among these. Only *.qcow2 files are probed, so that a report needn't open them all."""
    sizes = {}

    def measure(name: str) -> None:
        if image := probe(folder, name):
            sizes[name] = image.size_bytes

    read_each([name for name in names if name.endswith(".qcow2")], measure)
    return sizes
