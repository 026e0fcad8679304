"""A volume's file as a stream for a copy."""

import io
import os
from contextlib import suppress
from typing import Any

from capacity.units import MIB

_DROP_EVERY_BYTES = 16 * MIB


class Reader(io.FileIO):
    """Drops from the page cache what the kernel has read ahead into a hole.

    In preallocated space, `SEEK_DATA` takes cached zeros for data. The caller would read those, the kernel would
    read on ahead of it, and so on to the end of a thick volume.
    """

    def __init__(self, fd: int, keep_cached: bool) -> None:
        """Without `keep_cached`, what has been read is dropped too."""
        super().__init__(fd, "rb")
        self._keep_cached = keep_cached
        self._dropped_to = 0
        self._next_hole = range(0)

    def read(self, size: int | None = -1, /) -> bytes:
        if (offset := self.tell()) >= self._next_hole.start:
            self._next_hole = self._hole_from(offset)
            self.seek(offset)
        data = super().read(size)
        if (hole := self._next_hole) and offset + len(data) >= hole.start:
            os.posix_fadvise(self.fileno(), hole.start, len(hole), os.POSIX_FADV_DONTNEED)
        if not self._keep_cached and offset >= self._dropped_to + _DROP_EVERY_BYTES:
            os.posix_fadvise(self.fileno(), self._dropped_to, offset - self._dropped_to, os.POSIX_FADV_DONTNEED)
            self._dropped_to = offset
        return data

    def _hole_from(self, offset: int) -> range:
        start = end = os.fstat(self.fileno()).st_size
        # These fail where no more hole or data follows.
        with suppress(OSError):
            start = self.seek(offset, os.SEEK_HOLE)
            end = self.seek(start, os.SEEK_DATA)
        return range(start, end)


class Writer(io.BufferedWriter):
    """Writes back as it goes, so that the disk doesn't idle until the end, and a copy doesn't fill the page cache."""

    def __init__(self, fd: int) -> None:
        super().__init__(io.FileIO(fd, "wb"))
        self._dirty_bytes = 0

    def write(self, data: Any, /) -> int:
        count = super().write(data)
        self._dirty_bytes += count
        if self._dirty_bytes >= _DROP_EVERY_BYTES:
            self._evict()
        return count

    def sync(self) -> None:
        self.flush()
        os.fsync(self.fileno())
        # So that the copy is verified from the disk, and not from memory.
        self._evict()

    def _evict(self) -> None:
        """Drops the clean pages, and starts to write the others. An error in that is left for `fsync` to report."""
        os.posix_fadvise(self.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        self._dirty_bytes = 0
