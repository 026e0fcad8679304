"""Other people's qcow2 images in a pool's folder."""

import os
import stat
import struct
from contextlib import suppress
from typing import IO, NamedTuple

import tenacity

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


class Image(NamedTuple):
    size_bytes: int
    backing_file: str


def probe(folder: Folder, name: str) -> Image | None:
    """None unless it is a qcow2 image. A tagged file is raw, whatever header its guest has written."""
    if tagging.read(folder, name) is not None:
        return None
    with opened(folder, name) as file:
        return read_header(file.fileno())


def is_large_enough(folder: Folder, name: str) -> bool:
    """Whether it is a file that could be an image, which has more than its header's cluster."""
    found = folder.stat(name)
    return found is not None and stat.S_ISREG(found.st_mode) and found.st_size > _MIN_CLUSTER_BYTES


def opened(folder: Folder, name: str) -> IO[bytes]:
    """Waits only briefly for someone's lease, where the kernel would wait 45 s."""

    def once() -> IO[bytes]:
        return open(folder.open(name, os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0)

    # The first try is made directly, since setting up retries costs more than an open.
    with suppress(BlockingIOError):
        return once()
    leased = tenacity.retry_if_exception_type(BlockingIOError)
    stop, wait = tenacity.stop_after_delay(LEASE_WAIT_S), tenacity.wait_fixed(0.01)
    return tenacity.Retrying(retry=leased, stop=stop, wait=wait, reraise=True)(once)


def read_header(fd: int) -> Image | None:
    """For a file that lacks tags."""
    magic, _, offset, length, _, size_bytes = _HEADER.unpack(os.pread(fd, _HEADER.size, 0).ljust(_HEADER.size, b"\0"))
    if magic != _MAGIC:
        return None
    named = 0 < offset < _MAX_CLUSTER_BYTES and length <= _MAX_NAME_BYTES
    backing = os.pread(fd, length, offset) if named else b""
    return Image(min(size_bytes, MAX_VOLUME_BYTES), os.fsdecode(backing.partition(b"\0")[0]))


def nominal_bytes(folder: Folder, name: str, found: os.stat_result) -> int:
    """The size that a file may grow to. Only *.qcow2 files are probed, so that a report needn't open them all."""
    if name.endswith(".qcow2"):
        with suppress(OSError):
            if image := probe(folder, name):
                return max(image.size_bytes, found.st_size)
    return found.st_size
