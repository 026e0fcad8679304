"""An image's bytes, through `rbd export` and `rbd import-diff`."""

import io
import os
import struct
from typing import Any

from capacity.drivers.command import Process
from capacity.errors import BackendError
from capacity.units import MIB

#: `rbd` holds a whole record in memory.
_MAX_RECORD_BYTES = 4 * MIB


class Reader(io.RawIOBase):
    def __init__(self, export: Process, size_bytes: int) -> None:
        self._export, self._left_bytes = export, size_bytes

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if not self._left_bytes or not len(buffer):
            return 0
        data = self._export.read(min(len(buffer), self._left_bytes))
        self._left_bytes -= len(data)
        # An export that broke off, or had a read error, must not pass for the end of the image.
        at_end = not data or not self._left_bytes
        if at_end and (self._export.finish() or self._left_bytes):
            raise BackendError("the image changed its size while it was read")
        buffer[: len(data)] = data
        return len(data)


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
        self._position = offset + {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._size_bytes}[whence]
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
