"""Image files on this host, read through `qemu-img`. An image is anyone's file, so it is trusted for nothing."""

import bisect
import errno
import io
import json
import os
import shutil
import stat
import struct
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any, NamedTuple

from capacity.backends import calls, memory_file
from capacity.backends.backend import Backend, Copy
from capacity.backends.calls import Call
from capacity.errors import AccessDenied, InvalidRequest
from capacity.model import BackendVolume
from capacity.units import GIB, MAX_VOLUME_BYTES, MIB, show_gb

#: For each run of `qemu-img`.
MAX_MEMORY_BYTES = GIB
MAX_TIME_S = 120
_MAX_OUTPUT_BYTES = 128 * MIB
#: So much is converted at a time, into memory. A whole raw copy would take disk space that nobody has claimed.
_WINDOW_BYTES = 32 * MIB

_FORMATS = {b"QFI\xfb": "qcow2", b"KDMV": "vmdk"}
#: By offset and signature. Taken for raw, each would give a volume of rubbish.
_OTHERS = {
    (0, b"vhdxfile"): "a VHDX image",
    (0, b"conectix"): "a VHD image",
    (64, b"\x7f\x10\xda\xbe"): "a VDI image",
    (0, b"QED\0"): "a QED image",
    (0, b"QFI\xfb\0\0\0\1"): "a qcow image of version 1",
    (0, b"WithoutFreeSpace"): "a Parallels image",
    (0, b"WithouFreSpacExt"): "a Parallels image",
    (0, b"Bochs Virtual HD"): "a Bochs image",
    (0, b"COWD"): "an ESX sparse vmdk",
    (0, b"\x1f\x8b\x08"): "compressed with gzip",
    (0, b"\xfd7zXZ\0"): "compressed with xz",
    (0, b"\x28\xb5\x2f\xfd"): "compressed with zstd",
    (4, b"1AY&SY"): "compressed with bzip2",
    (0, b"PK\x03\x04"): "a zip archive",
    (257, b"ustar"): "a tar or OVA archive",
}
#: These are in the last sector.
_FOOTERS = {b"conectix": "a VHD image", b"koly\0\0\0\4": "a DMG image"}
_ALONE = "refers to another file; make one that stands alone with `qemu-img convert`"
#: The exit statuses of `qemu-img check` for no fault, for unused clusters, and for a format that has no check.
_CHECKED = (0, 3, 63)


class Image(NamedTuple):
    path: str
    format: str
    #: Changes with the file's content.
    identity: tuple[int, ...]
    size_bytes: int = 0
    #: Where it has data, as (start, end), in order.
    ranges: tuple[tuple[int, int], ...] = ()

    def as_copy(self) -> Copy:
        return Copy(_ImageBackend(self), BackendVolume("", "", self.size_bytes))


def inspect(path: str) -> Image:
    """Raises InvalidRequest unless it is a whole raw, qcow2 or vmdk image that needs no other file."""
    try:
        with _opened(path) as fd:
            return _inspected(Image(path, _format_of(path, fd), _identity(fd)), fd)
    except InvalidRequest as error:
        raise InvalidRequest(f"{path}: {error}") from None


def _inspected(image: Image, fd: int) -> Image:
    info = json.loads(_qemu_img(fd, "info", "--output=json", "-f", image.format, _path(fd)))
    details = info.get("format-specific", {}).get("data", {})
    files = {extent["filename"] for extent in details.get("extents", ())} | {_path(fd)}
    if "backing-filename" in info or "data-file" in details or len(files) > 1:
        raise InvalidRequest(f"it {_ALONE}")
    if info.get("encrypted"):
        raise InvalidRequest("it is encrypted")
    if not 0 < info["virtual-size"] <= MAX_VOLUME_BYTES:
        raise InvalidRequest(f"it holds {show_gb(info['virtual-size'])} GB, which is no size for a volume")
    if info.get("dirty-flag"):
        raise InvalidRequest("it was not closed cleanly, or is in use; once it isn't, run `qemu-img check -r all`")
    if image.format != "raw":
        # One that was cut short converts without complaint.
        _qemu_img(fd, "check", "-q", _source(image, fd), statuses=_CHECKED)
    ranges, file_bytes = list[tuple[int, int]](), os.fstat(fd).st_size
    for run in json.loads(_qemu_img(fd, "map", "--output=json", _source(image, fd))):
        if run["data"] and not run["zero"]:
            # QEMU counts in whole sectors.
            if run.get("offset", -run["length"]) + run["length"] >= file_bytes + 512:
                raise InvalidRequest("it is cut short")
            joins = ranges and ranges[-1][1] == run["start"]
            ranges.append((ranges.pop()[0] if joins else run["start"], run["start"] + run["length"]))
    return image._replace(size_bytes=info["virtual-size"], ranges=tuple(ranges))


def _format_of(path: str, fd: int) -> str:
    """From the header alone, since QEMU would open the files that it names before it could be asked about them."""
    head = os.pread(fd, 4096, 0).ljust(4096, b"\0")
    found, named = _FORMATS.get(head[:4], "raw"), os.path.splitext(path)[1][1:].lower()
    others = [what for (offset, signature), what in _OTHERS.items() if head.startswith(signature, offset)]
    footer = os.pread(fd, 8, max(0, os.fstat(fd).st_size - 512)) if found == "raw" else b""
    if other := next(iter(others), _FOOTERS.get(footer)):
        raise InvalidRequest(f"it is {other}; unpack it, or convert it to raw, qcow2 or vmdk")
    if found == "qcow2":
        version, backing_offset, features = struct.unpack_from(">IQ56xQ", head, 4)
        refers = backing_offset or (version > 2 and features & 4)
    else:
        # A vmdk without a capacity of its own, or in text, only lists the files that have the data.
        refers = not any(head[12:20]) if found == "vmdk" else b"createType=" in head.partition(b"\0")[0]
    if refers:
        raise InvalidRequest(f"it {_ALONE}")
    if found == "raw" and named in _FORMATS.values():
        raise InvalidRequest(f"it has no {named} header, so it is damaged; if it is raw, give it another name")
    return found


@contextmanager
def _opened(path: str) -> Iterator[int]:
    try:
        fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    except OSError as error:
        raise InvalidRequest(f"it can't be read: {error.strerror}") from None
    try:
        if not stat.S_ISREG(os.fstat(fd).st_mode):
            raise InvalidRequest("it is not a regular file")
        yield fd
    finally:
        os.close(fd)


def _identity(fd: int) -> tuple[int, ...]:
    found = os.fstat(fd)
    return found.st_dev, found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns


def _path(fd: int) -> str:
    """QEMU gets the file that was inspected, and never a name that it could take for an option or a protocol."""
    return f"/proc/self/fd/{fd}"


def _source(image: Image, fd: int, **window: int) -> str:
    node: dict[str, Any] = {"driver": image.format, "file": {"driver": "file", "filename": _path(fd)}}
    node |= {} if image.format == "raw" else {"backing": None}
    return "json:" + json.dumps({"driver": "raw", "file": node, **window} if window else node)


def _qemu_img(fd: int, *args: str, statuses: tuple[int, ...] = (0,), out_fd: int | None = None) -> bytes:
    for program, package in (("qemu-img", "qemu-utils"), ("prlimit", "util-linux")):
        if not shutil.which(program):
            raise AccessDenied(f"images need the program {program}, which is missing: install the package {package}")
    limits = (f"--as={MAX_MEMORY_BYTES}", f"--fsize={_MAX_OUTPUT_BYTES}", "--core=0")
    # An arena for each of its threads would use up the address space.
    env = {**os.environ, "LC_ALL": "C", "MALLOC_ARENA_MAX": "1"}
    with tempfile.TemporaryFile() as stdout, tempfile.TemporaryFile() as stderr:
        try:
            status = subprocess.run(
                ["prlimit", *limits, "qemu-img", *args],
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
                env=env,
                pass_fds=[fd, out_fd or fd],
                timeout=MAX_TIME_S,
            ).returncode
        except subprocess.TimeoutExpired:
            raise InvalidRequest(f"qemu-img could not read it within {MAX_TIME_S} s") from None
        if status < 0:
            raise InvalidRequest(f"qemu-img could not read it within {show_gb(MAX_MEMORY_BYTES)} GB of memory")
        if status not in statuses:
            said = os.pread(stderr.fileno(), 2000, 0).decode(errors="replace").partition("\n")[0].rpartition("': ")[2]
            fault = "in use" if said.endswith('" lock') else "damaged or cut short"
            raise InvalidRequest(f"it is {fault}; qemu-img says: {said}")
        stdout.seek(0)
        return stdout.read()


class _ImageBackend(Backend):
    """An image as the source of a copy."""

    def __init__(self, image: Image) -> None:
        super().__init__(image.path, MAX_TIME_S)
        self._image = image

    def _has(self, call: Call[Any, Any]) -> bool:
        return call is calls.OPEN

    @contextmanager
    def _invoke(self, call: Call[Any, Any], *args: Any) -> Iterator[IO[bytes]]:
        with _opened(self._image.path) as fd, open(memory_file.create("image"), "r+b", buffering=0) as window:
            yield _Reader(self._image, fd, window.fileno())  # type: ignore[misc]


class _Reader(io.RawIOBase):
    def __init__(self, image: Image, fd: int, window_fd: int) -> None:
        self._image, self._fd, self._window_fd = image, fd, window_fd
        self._position = 0
        #: The part of the image that the window holds.
        self._held = range(0)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if whence == os.SEEK_DATA:
            ranges = self._image.ranges
            if (at := bisect.bisect_right(ranges, offset, key=lambda each: each[1])) == len(ranges):
                raise OSError(errno.ENXIO, os.strerror(errno.ENXIO))
            offset = max(offset, ranges[at][0])
        self._position = offset
        return offset

    def readinto(self, buffer: Any) -> int:
        if self._position >= self._image.size_bytes:
            return 0
        if self._position not in self._held:
            self._convert(range(self._position, min(self._position + _WINDOW_BYTES, self._image.size_bytes)))
        count = os.preadv(self._window_fd, [buffer], self._position - self._held.start)
        self._position += count
        return count

    def _convert(self, part: range) -> None:
        self._require_unchanged()
        os.ftruncate(self._window_fd, 0)
        os.ftruncate(self._window_fd, len(part))
        source = _source(self._image, self._fd, offset=part.start, size=len(part))
        convert = ("convert", "-n", "--target-is-zero", "-O", "raw", source, _path(self._window_fd))
        _qemu_img(self._fd, *convert, out_fd=self._window_fd)
        self._require_unchanged()
        self._held = part

    def _require_unchanged(self) -> None:
        if _identity(self._fd) != self._image.identity:
            raise InvalidRequest("it was changed while it was being read")
