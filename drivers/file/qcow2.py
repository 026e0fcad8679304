"""Other people's qcow2 images in a pool's folder."""

import os
import struct
from contextlib import suppress
from typing import IO, NamedTuple

from capacity.drivers.file import tagging
from capacity.drivers.file.folder import Folder
from capacity.units import MAX_VOLUME_BYTES

# Magic, version, the offset and length of the backing file's name, cluster bits, virtual size.
_HEADER = struct.Struct(">4sIQIIQ")
_MAGIC = b"QFI\xfb"
_MAX_NAME_BYTES = 1023
_MAX_CLUSTER_BYTES = 1 << 21


class Image(NamedTuple):
    size_bytes: int
    backing_file: str


def probe(folder: Folder, name: str) -> Image | None:
    """None unless it is a qcow2 image. A tagged file is raw, whatever header its guest has written."""
    if tagging.read(folder, name) is not None:
        return None
    with opened(folder, name) as file:
        return read_header(file.fileno())


def opened(folder: Folder, name: str) -> IO[bytes]:
    """Without waiting for someone's lease."""
    return open(folder.open(name, os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0)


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
