"""State files are private, and belong to the owner of the folder that they are in, also when root makes them."""

import os
from pathlib import Path


def make_folder(path: Path) -> None:
    """Make the folder, and any missing parent."""
    if path.is_dir():
        return
    make_folder(path.parent)
    path.mkdir(mode=0o700, exist_ok=True)
    if os.geteuid() == 0:
        owner = path.parent.stat()
        os.chown(path, owner.st_uid, owner.st_gid, follow_symlinks=False)


def open_file(path: Path, flags: int) -> int:
    """A descriptor for the file, which is made if it is missing."""
    # Root must not be led by a link, in a folder that another user owns, to write or give away some other file.
    try:
        fd = os.open(path, flags | os.O_CREAT | os.O_EXCL, 0o600)
    except FileExistsError:
        if flags & os.O_EXCL:
            raise
        return os.open(path, flags & ~os.O_CREAT | os.O_NOFOLLOW)
    if os.geteuid() == 0:
        owner = path.parent.stat()
        os.fchown(fd, owner.st_uid, owner.st_gid)
    return fd


def touch(path: Path) -> None:
    """Make an empty file if there is none, without opening it: a close drops all of a process's locks on it."""
    try:
        os.mknod(path, 0o600)
    except FileExistsError:
        return
    if os.geteuid() == 0:
        owner = path.parent.stat()
        os.chown(path, owner.st_uid, owner.st_gid, follow_symlinks=False)


def obstacle(path: Path, folder: bool = True) -> str | None:
    """Why this user can't write to the folder or file, or make it."""
    if not os.path.exists(path):
        return obstacle(path.parent)
    if folder and not path.is_dir():
        return f"{path} is not a folder"
    if not os.access(path, os.W_OK | (os.X_OK if folder else os.R_OK), effective_ids=True):
        return f"user {os.geteuid()} can't write to {path}"
    return None
