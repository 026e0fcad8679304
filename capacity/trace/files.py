"""A folder of numbered files, to which any number of processes append whole lines without a lock."""

import io
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from capacity import state_files

MAX_LINE_BYTES = 64 << 20

_NAME = re.compile(r"trace-([0-9]{8,18})\.jsonl")
_BLOCK_BYTES = 1 << 18


def numbered(folder: Path) -> list[tuple[int, Path]]:
    """The folder's trace files, oldest first."""
    return sorted((int(match[1]), path) for path in folder.iterdir() if (match := _NAME.fullmatch(path.name)))


class Appender:
    """Files are never renamed, so writers need no coordination: each sees for itself that a file is full."""

    def __init__(self, folder: Path, max_file_bytes: int, max_files: int) -> None:
        self._folder = folder
        self._max_file_bytes = max_file_bytes
        self._max_files = max_files
        self._fd: int | None = None
        self._end_bytes = 0

    @property
    def is_open(self) -> bool:
        return self._fd is not None

    def turn(self) -> bool:
        """Get ready to append. True if that meant opening a file."""
        if self._fd is not None:
            status = os.fstat(self._fd)
            if status.st_nlink and self._end_bytes <= status.st_size < self._max_file_bytes:
                return False
        self.close()
        state_files.make_folder(self._folder)
        files = numbered(self._folder)
        number = files[-1][0] if files else 1
        with suppress(FileNotFoundError):
            if files and files[-1][1].stat().st_size >= self._max_file_bytes:
                number += 1
        # Old files go first, so that a full disk may get room for the new one.
        for old_number, path in files:
            if old_number <= number - self._max_files:
                path.unlink(missing_ok=True)
        self._fd = state_files.open_file(self._folder / f"trace-{number:08}.jsonl", os.O_RDWR | os.O_APPEND)
        return True

    def append(self, line: bytes) -> None:
        assert self._fd is not None
        # A line that is appended to a half-written one is unreadable. But it ends that line, so a second try works.
        for _ in range(2):
            if os.write(self._fd, line) < len(line):
                raise OSError("the disk took only part of a line")
            previous_end_bytes, self._end_bytes = self._end_bytes, os.lseek(self._fd, 0, os.SEEK_CUR)
            start = self._end_bytes - len(line)
            if start in (0, previous_end_bytes) or os.pread(self._fd, 1, start - 1) == b"\n":
                return
        raise OSError("other writers keep leaving torn lines")

    def close(self) -> None:
        fd, self._fd, self._end_bytes = self._fd, None, 0
        if fd is not None:
            with suppress(OSError):
                os.close(fd)


def lines(file: BinaryIO) -> Iterator[bytes]:
    """An overlong line comes in pieces, none of which is a record."""
    while line := file.readline(MAX_LINE_BYTES):
        yield line


def lines_backward(file: BinaryIO) -> Iterator[bytes]:
    position = file.seek(0, os.SEEK_END)
    rest = b""
    while position:
        # Growing with the line keeps a long one from being copied over and over.
        size = min(position, max(_BLOCK_BYTES, len(rest)))
        position = file.seek(position - size)
        # Several times faster than `split` over the long lines that have every pool.
        rest, *whole = io.BytesIO(file.read(size) + rest).readlines() or [b""]
        yield from reversed(whole)
        if len(rest) > MAX_LINE_BYTES:
            rest = b""
    yield rest
