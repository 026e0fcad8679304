"""Streams a volume's bytes to another, keeping holes, and checksums them. All of it happens in this process."""

import errno
import os
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import IO, Literal

from capacity import hooks
from capacity.backends import calls
from capacity.backends.backend import Copy
from capacity.backends.checksum import Checksum
from capacity.errors import BackendError
from capacity.hooks import Point
from capacity.units import MIB, round_up

#: Called with the offset that was reached and the bytes that were read to get there. It may raise.
Tick = Callable[[int, int], object]
#: A volume's aligned chunks that aren't all zeros, each after its offset.
Chunks = Iterator[tuple[int, bytes]]

CHUNK = MIB
_PAGE = 4096
_ZEROS = bytes(CHUNK)
_ZERO_PAGE = bytes(_PAGE)


def opened(copy: Copy, mode: Literal["rb", "wb"] = "rb") -> AbstractContextManager[IO[bytes]]:
    return copy.backend.entered(calls.OPEN, copy.volume, mode)


@contextmanager
def fenced(copy: Copy) -> Iterator[Callable[[], bool] | None]:
    """Keep writers out. Gives a function that turns false once one has come, or None if the driver has no fence."""
    if not copy.backend.supports(calls.FENCE):
        yield None
        return
    with copy.backend.entered(calls.FENCE, copy.volume) as intact:
        yield copy.backend.translated()(intact)


@contextmanager
def read(copy: Copy, tick: Tick, exact: bool) -> Iterator[Chunks]:
    """With `exact`, a stream of another size than the volume's is an error."""
    with opened(copy) as reader:
        yield _chunks(copy, reader, tick, exact)


def write(chunks: Chunks, target: Copy, before_write: Callable[[int], object]) -> str:
    """Returns the digest of the chunks. `before_write` is told the bytes sent so far, the next chunk included."""
    sent = 0
    with Checksum() as checksum, opened(target, "wb") as writer:
        for offset, chunk in chunks:
            checksum.add(offset, chunk)
            before_write(sent := sent + len(chunk))
            for start, end in runs(chunk):
                with target.backend.translated():
                    writer.seek(offset + start)
                    _write_all(writer, chunk[start:end])
    return checksum.digest()


def digest(copy: Copy, tick: Tick, exact: bool, like: str | None = None) -> str:
    """Of the first `size_bytes`; the same whether zeros are stored or are holes. `like` is a stored one to match."""
    with Checksum(like) as checksum, opened(copy) as reader:
        for offset, chunk in _chunks(copy, reader, tick, exact):
            checksum.add(offset, chunk)
    return checksum.digest()


def data_bytes(source: Copy, tick: Tick, step_bytes: int) -> int:
    """The most that a copy of it can take on a thin pool, which gives out space in steps of at most this size."""
    total = counted_to = 0
    with opened(source) as reader:
        for offset, chunk in _chunks(source, reader, tick, exact=True):
            end = round_up(offset + len(chunk), step_bytes)
            total += end - max(counted_to, offset // step_bytes * step_bytes)
            counted_to = end
    return total


def mapped_bytes(source: Copy, step_bytes: int) -> int | None:
    """As `data_bytes`, for a mirror, which skips holes but copies stored zeros. None if the stream shows no holes."""
    total, offset, size = 0, 0, source.volume.size_bytes
    with opened(source) as reader:
        try:
            while offset < size:
                start = reader.seek(offset, os.SEEK_DATA)
                offset = round_up(reader.seek(start, os.SEEK_HOLE), step_bytes)
                total += offset - start // step_bytes * step_bytes
        except (OSError, ValueError, AttributeError) as error:
            if getattr(error, "errno", None) != errno.ENXIO:
                return None
    return total


def is_blank(copy: Copy) -> bool:
    with opened(copy) as reader:
        return next(_chunks(copy, reader, lambda *_: None, exact=False), None) is None


def is_copy(part: Chunks, whole: Chunks, finished: bool) -> bool:
    """Whether `part` is what a copy of `whole` leaves. One that isn't `finished` may turn to zeros at any point."""
    for offset, chunk in part:
        at, wanted = next(whole, (None, b""))
        data, wanted = chunk.rstrip(b"\0"), wanted.rstrip(b"\0")
        if at != offset or not wanted.startswith(data):
            return False
        if data != wanted:
            return not finished and next(part, None) is None
    return not finished or next(whole, None) is None


def paced(on_offset: Callable[[int], object], rate_mb: float | None) -> Tick:
    wait = throttle(rate_mb)

    def tick(offset: int, count: int) -> None:
        on_offset(offset)
        wait(count)

    return tick


def throttle(rate_mb: float | None) -> Callable[[int], None]:
    """A function that is told of bytes, and sleeps so that they pass no faster than this many MB a second."""
    due_s = time.monotonic()

    def wait(count: int) -> None:
        nonlocal due_s
        if rate_mb:
            # A pause earns at most a tenth of a second's worth of burst.
            due_s = max(due_s, time.monotonic() - 0.1) + count / (rate_mb * MIB)
            time.sleep(max(0, due_s - time.monotonic()))

    return wait


def _chunks(copy: Copy, stream: IO[bytes], tick: Tick, exact: bool) -> Chunks:
    backend, size, offset = copy.backend, copy.volume.size_bytes, 0
    with backend.translated():
        skips = hasattr(stream, "seekable") and stream.seekable()
    while offset < size:
        with backend.translated():
            if skips:
                offset, skips = _next_data(stream, offset, size)
            chunk = _read_all(stream, min(CHUNK, size - offset))
        if chunk != _ZEROS[: len(chunk)]:
            hooks.reached(Point.CHUNK_READ)
            yield offset, chunk
        offset += len(chunk)
        tick(offset, len(chunk))
    with backend.translated():
        if exact and stream.read(1):
            raise BackendError("the volume is larger than the ledger says; extend it to its real size first")


def _next_data(stream: IO[bytes], offset: int, size: int) -> tuple[int, bool]:
    """Seek to the next chunk with data, and say whether the stream can tell holes."""
    try:
        found = stream.seek(offset, os.SEEK_DATA)
    except (OSError, ValueError) as error:
        if getattr(error, "errno", None) != errno.ENXIO:
            return offset, False
        found = size
    # The last chunk is always read, which shows a volume that is too short.
    start = max(offset, min(found, size - 1) // CHUNK * CHUNK)
    stream.seek(start)
    return start, True


def _read_all(stream: IO[bytes], count: int) -> bytes:
    data = stream.read(count)
    while len(data) < count:
        if not (more := stream.read(count - len(data))):
            raise BackendError("open_volume gave fewer bytes than the volume's size in the ledger")
        data += more
    return data


def _write_all(stream: IO[bytes], data: bytes) -> None:
    while data:
        if (count := stream.write(data)) == 0:
            raise BackendError("the stream of open_volume took no bytes of a write")
        data = b"" if count is None else data[count:]


def runs(chunk: bytes) -> Iterator[tuple[int, int]]:
    """The stretches of pages that aren't all zeros."""
    start = None
    for at in range(0, len(chunk), _PAGE):
        # The first byte settles it for most pages, without a copy of the page.
        if not chunk[at] and _ZERO_PAGE.startswith(chunk[at : at + _PAGE]):
            if start is not None:
                yield start, at
            start = None
        elif start is None:
            start = at
    if start is not None:
        yield start, len(chunk)
