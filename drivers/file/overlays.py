"""Finds other people's qcow2 images that have a volume as their backing file.

Any file without our tags may be one, and only its header tells. So that a delete doesn't cost a look at every file,
a large folder is watched, and a file that was found to be no image is read again only once it has changed.
"""

import os
import threading
from collections.abc import Iterable
from contextlib import suppress

from capacity.drivers.file import inotify, qcow2, tagging
from capacity.drivers.file.folder import Folder, is_volume_name
from capacity.errors import VolumeInUse

#: A smaller folder is read whole in a few milliseconds, and a user may have only 128 inotify instances by default.
MIN_WATCHED_FILES = 256
#: One folder takes at most one in so many of the user's watches. Files beyond those are read each time.
_WATCH_SHARE = 4
# Not MODIFY, which would add an event to each write of each guest.
_FOLDER_EVENTS = inotify.CREATE | inotify.DELETE | inotify.MOVED_FROM | inotify.MOVED_TO | inotify.ATTRIB
# A watch on the file itself also sees a write through a hard link in another folder.
_FILE_EVENTS = inotify.MODIFY | inotify.CLOSE_WRITE | inotify.ONESHOT | inotify.DONT_FOLLOW


class Overlays:
    """For one driver, and all its threads."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._watch: _Watch | None = None
        #: The files that are read each time: images, and those whose changes would go unseen.
        self._suspects: set[str] = set()

    def close(self) -> None:
        # A call that hangs must not hold this up. Its watch then ends when the driver is collected.
        if self._lock.acquire(blocking=False):
            self._stop_watching()
            self._lock.release()

    def find(self, folder: Folder, name: str) -> str | None:
        """An image in the folder that has this file as its backing file."""
        for other, image in self._images(folder).items():
            # A backing file that is missing is another file than this one.
            with suppress(OSError):
                backing = image.backing_file and other != name
                if backing and os.path.samefile(folder.location(image.backing_file), folder.at(name)):
                    return other
        return None

    def require_none(self, folder: Folder, name: str) -> None:
        if overlay := self.find(folder, name):
            raise VolumeInUse(f"{folder.location(name)} is the backing file of {overlay!r}")

    def _images(self, folder: Folder) -> dict[str, qcow2.Image]:
        # Here a file can change without an event: on another host, in an overlay's upper folder, or by `zfs rollback`.
        if not folder.mount.traits.local or folder.mount.kind in ("overlay", "zfs"):
            return _read(folder, tagging.untagged(folder, folder.names()), None)[0]
        with self._lock:
            try:
                changed = self._watch.changed(folder) if self._watch else None
                names = self._start_over(folder) if changed is None else self._suspects | changed
                images, self._suspects = _read(folder, names, self._watch)
                return images
            except BaseException:
                # The events that were taken would not come again.
                self._stop_watching()
                raise

    def _start_over(self, folder: Folder) -> list[str]:
        """Returns the names that lack tags."""
        self._stop_watching()
        if len(names := folder.names()) >= MIN_WATCHED_FILES:
            # Without a watch, as when the user has none left, it is only slower.
            with suppress(OSError):
                self._watch = _Watch(folder)
            # Again, since a file may have come before the watch began.
            names = folder.names()
        return tagging.untagged(folder, names)

    def _stop_watching(self) -> None:
        watch, self._watch = self._watch, None
        if watch:
            watch.close()


def _read(folder: Folder, names: Iterable[str], watch: "_Watch | None") -> tuple[dict[str, qcow2.Image], set[str]]:
    """The images among these files, and the names that must be read the next time even if no change is told."""
    images, suspects = {}, set()
    for name in names:
        try:
            if not folder.has_file(name) or tagging.read(folder, name) is not None:
                continue
            # The watch comes first, so that no write can fall between it and the read.
            watched = watch is not None and watch.add(folder, name)
            image = qcow2.read_header(folder, name)
        except OSError:
            # What has vanished or can't be read is no evidence, but it may be readable the next time.
            watched, image = False, None
        if image:
            images[name] = image
        # QEMU may rewrite an image's header by asynchronous I/O, of which the kernel gives no notice.
        if image or not watched:
            suspects.add(name)
    return images, suspects


class _Watch:
    """Tells which of a folder's names have come, gone or been retagged, and which added files were written to."""

    def __init__(self, folder: Folder) -> None:
        self._process_id = os.getpid()
        self._max_files = inotify.max_watches() // _WATCH_SHARE
        self._inotify = inotify.Inotify()
        try:
            self._folder_watch = self._inotify.watch(folder.at(""), _FOLDER_EVENTS)
        except OSError:
            self.close()
            raise
        #: By watch. Hard links share one.
        self._names: dict[int, tuple[str, ...]] = {}

    def close(self) -> None:
        self._inotify.close()

    def add(self, folder: Folder, name: str) -> bool:
        """Whether its next change will be told."""
        if len(self._names) >= self._max_files:
            return False
        try:
            watch = self._inotify.watch(folder.at(name), _FILE_EVENTS)
        except OSError:
            return False
        self._names[watch] = tuple({name, *self._names.get(watch, ())})
        return True

    def changed(self, folder: Folder) -> set[str] | None:
        """Since the last call. None if that isn't known."""
        if not self._is_for(folder):
            return None
        names: set[str] = set()
        for watch, name in self._inotify.events():
            if watch == inotify.OVERFLOW or tagging.is_tags_file(name):
                return None
            names.update([name] if watch == self._folder_watch else self._names.pop(watch, ()))
        return set(filter(is_volume_name, names))

    def _is_for(self, folder: Folder) -> bool:
        """A forked child would take its parent's events, and the folder may have been replaced or mounted anew."""
        with suppress(OSError):
            in_this_process = os.getpid() == self._process_id
            return in_this_process and self._inotify.watch(folder.at(""), _FOLDER_EVENTS) == self._folder_watch
        return False
