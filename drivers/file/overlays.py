"""Finds other people's qcow2 images that have a volume as their backing file.

Any file without our tags may be one, and only its header tells. So that a delete doesn't cost a look at every file,
a large folder is watched, and a file that was found to be ours, or no image, is skipped while it can't have changed.
"""

import os
import threading
from collections.abc import Set
from contextlib import suppress

from capacity.drivers.file import qcow2, tagging, watching
from capacity.drivers.file.folder import Folder
from capacity.drivers.file.watching import FolderWatch
from capacity.errors import VolumeInUse
from capacity.model.backend import UNFINISHED_TAG

#: A smaller folder is read whole in a few milliseconds, and a user may have only 128 inotify instances by default.
MIN_WATCHED_FILES = 256
#: To begin watching costs more than a look, and would not pay in a command, whose move looks three times.
UNWATCHED_LOOKS = 3

#: By name, each file that may be an overlay: its header, or why that can't be read.
_Headers = dict[str, qcow2.Image | OSError]


class Overlays:
    """For one driver, and all its threads."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._looks = 0
        self._watch: FolderWatch | None = None
        #: The files that are read each time: images, and those whose changes would go unseen.
        self._suspects: set[str] = set()

    def close(self) -> None:
        # A call that hangs must not hold this up. Its watch then ends when the driver is collected.
        if self._lock.acquire(blocking=False):
            self._stop_watching()
            self._lock.release()

    def find(self, folder: Folder, name: str) -> str | None:
        """An image in the folder that has this file as its backing file. Raises `VolumeInUse` if it can't tell."""
        doubts = {}
        for other, header in self._headers(folder).items():
            if other == name:
                continue
            if isinstance(header, OSError):
                doubts[other] = _why(header)
                continue
            try:
                if _names_as_backing(folder, header, name):
                    return other
            except OSError as error:
                doubts[other] = f"that names {header.backing_file!r}, which can't be reached ({error.strerror})"
        # Nobody was given an unfinished copy, so only proof keeps one.
        if doubts and not _is_known_unfinished(folder, name):
            other = min(doubts)
            raise VolumeInUse(f"{folder.location(name)} may be the backing file of {other!r}: {doubts[other]}")
        return None

    def require_none(self, folder: Folder, name: str) -> None:
        if overlay := self.find(folder, name):
            raise VolumeInUse(f"{folder.location(name)} is the backing file of {overlay!r}")

    def _headers(self, folder: Folder) -> _Headers:
        if not watching.is_possible(folder):
            with self._lock:
                self._stop_watching()
            return _read(folder, folder.names(), None)[0]
        with self._lock:
            try:
                changed = self._watch.changed(folder) if self._watch else None
                names = self._start_over(folder) if changed is None else self._suspects | changed
                headers, self._suspects = _read(folder, names, self._watch)
                return headers
            except BaseException:
                # The events that were taken would not come again.
                self._stop_watching()
                raise

    def _start_over(self, folder: Folder) -> set[str]:
        """Returns all the folder's names."""
        self._stop_watching()
        self._looks += 1
        if len(names := folder.names()) < MIN_WATCHED_FILES or self._looks <= UNWATCHED_LOOKS:
            return names
        # Without a watch, as when the user has none left, it is only slower.
        with suppress(OSError):
            self._watch = FolderWatch(folder)
        # Again, since a file may have come before the watch began.
        names = folder.names()
        # Each change of a tags file would have it start over.
        if any(map(tagging.is_tags_file, names)):
            self._stop_watching()
        return names

    def _stop_watching(self) -> None:
        watch, self._watch = self._watch, None
        if watch:
            watch.close()


def _names_as_backing(folder: Folder, image: qcow2.Image, name: str) -> bool:
    """Raises if its path ends in this name and can't be followed: it may lead here for another user or host."""
    try:
        return bool(image.backing_file) and os.path.samefile(folder.location(image.backing_file), folder.at(name))
    except OSError:
        if os.path.basename(image.backing_file) == name:
            raise
        return False


def _is_known_unfinished(folder: Folder, name: str) -> bool:
    with suppress(PermissionError):
        return UNFINISHED_TAG in (tagging.read(folder, name) or {})
    return False


def _why(error: OSError) -> str:
    if isinstance(error, PermissionError):
        return f"user {os.geteuid()} needs the right to read that file"
    if isinstance(error, BlockingIOError):
        return "another process has a lease on that file"
    return f"that file can't be read ({error.strerror})"


def _read(folder: Folder, names: Set[str], watch: FolderWatch | None) -> tuple[_Headers, set[str]]:
    """The headers among these files, and the names that must be read the next time even if no change is told.

    Each watch comes before the read that it vouches for, so that no change can fall between them.
    """
    headers: _Headers = {}
    suspects = {name for name in names if not watch.add_tags(folder, name)} if watch else set()

    def read(name: str) -> None:
        if not folder.has_file(name):
            suspects.discard(name)
            return
        image, watched = _read_header(folder, name, watch)
        # Its tags file may have come after the names were listed.
        if image and tagging.read(folder, name) is None:
            headers[name] = image
        if not watched:
            suspects.add(name)

    for name, error in qcow2.read_each(tagging.untagged(folder, names), read).items():
        suspects.add(name)
        if qcow2.may_be_image(folder, name):
            headers[name] = error
    return headers, suspects


def _read_header(folder: Folder, name: str, watch: FolderWatch | None) -> tuple[qcow2.Image | None, bool]:
    """The image, if it is one, and whether the file can be skipped until a change is told."""
    with qcow2.opened(folder, name) as file:
        image = qcow2.read_header(file.fileno())
        if image or not (watch and watch.add_data(folder, name, file.fileno())):
            return image, False
        image = qcow2.read_header(file.fileno())
        return image, image is None
