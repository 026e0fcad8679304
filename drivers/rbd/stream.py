"""An image's bytes, as streams."""

import bisect
import errno
import io
import os
import struct
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import IO, Any, cast

from capacity.drivers.command import Process
from capacity.drivers.rbd import bindings
from capacity.drivers.rbd.client import Client
from capacity.drivers.rbd.images import Image
from capacity.drivers.rbd.snapshots import Snapshot
from capacity.errors import BackendError
from capacity.units import MIB

#: `rbd` holds a whole record in memory.
_MAX_RECORD_BYTES = 4 * MIB
_RESIZED = "the image changed its size while it was read"


@contextmanager
def reading(client: Client, image: Image, snapshot: Snapshot | None) -> Iterator[IO[bytes]]:
    size_bytes = (snapshot or image).size_bytes
    with ExitStack() as stack:
        try:
            child = stack.enter_context(bindings.started(client))
            layout = child.ask(image_id=image.id, snapshot_id=snapshot.id if snapshot else None)
        except bindings.Unavailable:
            # It sends the holes too, as zeros.
            which = [f"--image={image.name}", *([f"--snap={snapshot.name}"] if snapshot else [])]
            sender = stack.enter_context(client.start_rbd("export", "--no-progress", *which, "--path=-"))
            ranges = [(0, size_bytes)]
        else:
            sender, ranges = child.process, layout["ranges"]
            if layout["size_bytes"] != size_bytes:
                raise BackendError(_RESIZED)
        yield cast(IO[bytes], Reader(sender, size_bytes, ranges))


@contextmanager
def writing(client: Client, image: Image) -> Iterator[IO[bytes]]:
    # Without the cache, a write that failed shows in the command's status.
    uncached = ("--rbd-cache=false", "--rbd-persistent-cache-mode=disabled")
    with client.start_rbd("import-diff", "--no-progress", *uncached, f"--image={image.name}", "--path=-") as importer:
        writer = Writer(importer, image.size_bytes)
        yield cast(IO[bytes], writer)
        writer.finish()


class Reader(io.RawIOBase):
    """Reads forwards only. A program sends the bytes of the ranges, in order, and all else is zeros.

    It answers `os.SEEK_DATA`, but never says that no data follows, and refuses `os.SEEK_HOLE`. By those two the core
    would claim less for a live mirror, and QEMU copies an image's holes as zeros unless its version and the image's
    features both allow otherwise.
    """

    def __init__(self, sender: Process, size_bytes: int, ranges: Sequence[Sequence[int]]) -> None:
        self._sender, self._size_bytes, self._ranges = sender, size_bytes, ranges
        self._position = 0
        #: All that the sender had for the offsets below this one has been taken from it.
        self._received_to = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if whence == os.SEEK_DATA:
            if offset >= self._size_bytes:
                raise OSError(errno.ENXIO, os.strerror(errno.ENXIO))
            self._position, _ = next(self._data_between(offset, self._size_bytes), (self._size_bytes - 1, 0))
        else:
            self._position = _sought(offset, whence, self._position, self._size_bytes)
        return self._position

    def readinto(self, buffer: Any) -> int:
        view, start = memoryview(buffer).cast("B"), self._position
        end = min(start + len(view), self._size_bytes)
        if end <= start:
            return 0
        if start < self._received_to:
            raise io.UnsupportedOperation("an image is read only forwards")
        # After a failure below, the sender's place is unknown, and no later read may succeed.
        received_to, self._received_to = self._received_to, self._size_bytes
        for first, last in self._data_between(received_to, start):
            for skipped in range(first, last, MIB):
                self._sender.fill(memoryview(bytearray(min(MIB, last - skipped))))
        view[: end - start] = bytes(end - start)
        for first, last in self._data_between(start, end):
            self._sender.fill(view[first - start : last - start])
        self._position = self._received_to = end
        # An export that had a read error says so only by its status.
        if end == self._size_bytes and self._sender.finish():
            raise BackendError(_RESIZED)
        return end - start

    def _data_between(self, start: int, end: int) -> Iterator[tuple[int, int]]:
        index = bisect.bisect_right(self._ranges, start, key=lambda each: each[1])
        while start < end and index < len(self._ranges) and self._ranges[index][0] < end:
            first, last = self._ranges[index]
            yield max(first, start), min(last, end)
            index += 1


class Writer(io.RawIOBase):
    """Speaks version 1 of rbd's diff format, in which whatever is not written stays a hole."""

    def __init__(self, importer: Process, size_bytes: int) -> None:
        self._importer, self._size_bytes, self._position = importer, size_bytes, 0
        importer.write(b"rbd diff v1\n")

    def writable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = _sought(offset, whence, self._position, self._size_bytes)
        return self._position

    def write(self, data: Any) -> int:
        view = memoryview(data).cast("B")
        if self._position + len(view) > self._size_bytes:
            raise BackendError(f"a write reaches past the image's {self._size_bytes} bytes")
        for start in range(0, len(view), _MAX_RECORD_BYTES):
            record = view[start : start + _MAX_RECORD_BYTES]
            self._importer.write(struct.pack("<cQQ", b"w", self._position, len(record)))
            self._importer.write(record)
            self._position += len(record)
        return len(view)

    def finish(self) -> None:
        self._importer.write(b"e")
        self._importer.finish()


def _sought(offset: int, whence: int, position: int, size_bytes: int) -> int:
    base = {os.SEEK_SET: 0, os.SEEK_CUR: position, os.SEEK_END: size_bytes}.get(whence)
    if base is None or base + offset < 0:
        raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
    return base + offset
