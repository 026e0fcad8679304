"""A file's tags: in an extended attribute, or in a hidden file beside it where the filesystem has none."""

import errno
import hashlib
import json
import os
from collections.abc import Mapping, Set
from contextlib import suppress

from capacity.drivers.file.folder import Folder, is_volume_name
from capacity.model import BackendVolume

_ATTRIBUTE = "user.capacity"
_TAGS_FILE = ".capacity-tags-"


def is_own(stored: Mapping[str, str] | None, volume: BackendVolume) -> bool:
    """Whether the file that has the volume's name and these tags is that volume."""
    if stored is None:
        # A plain copy drops tags. A location shows that the create or adoption of this name did succeed.
        return volume.location is not None
    return volume.owns(stored)


def read(folder: Folder, name: str) -> dict[str, str] | None:
    """None if the file was never tagged."""
    try:
        text = os.getxattr(folder.at(name), _ATTRIBUTE, follow_symlinks=False)
    except OSError as error:
        if error.errno not in (errno.ENODATA, errno.ENOTSUP):
            raise
        text = folder.read(_beside(name)) or b""
    try:
        tags = json.loads(text)
    except ValueError:
        return None
    return tags if isinstance(tags, dict) else None


def untagged(folder: Folder, names: Set[str]) -> list[str]:
    """Of all the folder's names, those that lack tags, found without reading any."""
    found = []
    for name in filter(is_volume_name, names):
        # Unlike its value, an attribute's name needs no right to read the file, which libvirt may have taken over.
        with suppress(OSError):
            if _ATTRIBUTE in os.listxattr(folder.at(name), follow_symlinks=False):
                continue
        if _beside(name) not in names:
            found.append(name)
    return found


def write(folder: Folder, name: str, fd: int, tags: Mapping[str, str]) -> None:
    """Tag the open file, which has this name or is about to get it."""
    text = json.dumps(dict(tags), separators=(",", ":")).encode()
    try:
        os.setxattr(fd, _ATTRIBUTE, text)
    except OSError as error:
        if error.errno != errno.ENOTSUP:
            raise
        folder.write(_beside(name), text, os.replace)


def remove(folder: Folder, name: str) -> None:
    # A read-only filesystem refuses even to unlink what isn't there.
    if folder.stat(_beside(name)):
        with suppress(FileNotFoundError):
            os.unlink(folder.at(_beside(name)))


def is_tags_file(name: str) -> bool:
    return name.startswith(_TAGS_FILE)


def _beside(name: str) -> str:
    # Hashed, since an adopted name may leave no room for a prefix.
    return _TAGS_FILE + hashlib.sha256(os.fsencode(name)).hexdigest()[:32]
