"""Tells which of a folder's files may have changed, without a look at each."""

import os
from contextlib import suppress
from pathlib import Path

from capacity.drivers.file import inotify, locks, mounts, tagging
from capacity.drivers.file.folder import Folder, is_volume_name

#: One folder takes at most one in so many of the user's watches.
_WATCH_SHARE = 4
_NAME_EVENTS = inotify.CREATE | inotify.DELETE | inotify.MOVED_FROM | inotify.MOVED_TO
# These are watched on the file itself, since its folder isn't told what is done through a hard link elsewhere.
_TAG_EVENTS = inotify.ATTRIB | inotify.MOVE_SELF
# A write through a memory mapping or by asynchronous I/O gives no event, but the open before it does.
_DATA_EVENTS = inotify.OPEN | inotify.MODIFY


def is_possible(folder: Folder) -> bool:
    """False where a file can change without an event."""
    # On another host, in an overlay's upper folder, or by `zfs rollback`.
    if not folder.mount.traits.local or folder.mount.kind in ("overlay", "zfs"):
        return False
    path = Path(os.readlink(f"/proc/self/fd/{folder.fd}"))
    for mount in mounts.mounts().values():
        parent, name = os.path.split(mount.point)
        if parent == str(path) and name not in folder.subfolders():
            return False
        # Older kernels don't tell the upper folder what is done through the overlay.
        if mount.kind == "overlay" and (upper := mount.upper_folder) and path.is_relative_to(upper):
            return False
    return True


class FolderWatch:
    """Sees names come and go. A file's tags or data are watched once added, and until their first change."""

    def __init__(self, folder: Folder) -> None:
        self._process_id = os.getpid()
        self._max_files = inotify.max_watches() // _WATCH_SHARE
        self._inotify = inotify.Inotify()
        try:
            self._folder_watch = self._inotify.watch(folder.at(""), _NAME_EVENTS)
        except OSError:
            self.close()
            raise
        #: By name. Hard links share a watch.
        self._watches: dict[str, int] = {}

    def close(self) -> None:
        self._inotify.close()

    def add_tags(self, folder: Folder, name: str) -> bool:
        """Whether the next change of its tags will be told."""
        return self._add(folder, name, _TAG_EVENTS)

    def add_data(self, folder: Folder, name: str, fd: int) -> bool:
        """Whether its data will stay as it is until a change is told.

        The caller has it open already, since a later open would count as a change.
        """
        # A file that was refused a watch is spared the lease.
        if name not in self._watches:
            return False
        return locks.without_writers(fd, lambda: self._add(folder, name, _TAG_EVENTS | _DATA_EVENTS))

    def _add(self, folder: Folder, name: str, events: int) -> bool:
        if name not in self._watches and len(self._watches) >= self._max_files:
            return False
        try:
            self._watches[name] = self._inotify.watch(folder.at(name), events | inotify.ONESHOT | inotify.DONT_FOLLOW)
        except OSError:
            return False
        return True

    def changed(self, folder: Folder) -> set[str] | None:
        """Since the last call. None if that isn't known."""
        if not self._is_for(folder):
            return None
        names, fired = set(), set()
        for watch, name in self._inotify.events():
            if watch == inotify.OVERFLOW or tagging.is_tags_file(name):
                return None
            if watch == self._folder_watch:
                names.add(name)
            else:
                fired.add(watch)
        if fired:
            names.update(name for name, watch in self._watches.items() if watch in fired)
        for name in names:
            self._watches.pop(name, None)
        return set(filter(is_volume_name, names))

    def _is_for(self, folder: Folder) -> bool:
        """A forked child would take its parent's events, and the folder may have been replaced or mounted anew."""
        with suppress(OSError):
            in_this_process = os.getpid() == self._process_id
            return in_this_process and self._inotify.watch(folder.at(""), _NAME_EVENTS) == self._folder_watch
        return False
