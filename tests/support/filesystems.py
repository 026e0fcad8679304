"""Small real filesystems, mounted for the length of a test."""

import os
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

KINDS = ("ext4", "xfs", "btrfs", "tmpfs")


def run(*command):
    subprocess.run([str(word) for word in command], check=True, stdout=subprocess.DEVNULL, timeout=60)


@contextmanager
def mounted(kind, size_mb, folder, image_folder=None):
    """An empty filesystem on `folder`, which is made if missing. xfs needs 300 MB and btrfs 120.

    The value has `path`, and `unmount()` and `mount()` for tests that take the filesystem away.
    """
    if os.geteuid() != 0:
        pytest.skip("mounting a filesystem needs root")
    if kind != "tmpfs" and not shutil.which(f"mkfs.{kind}"):
        pytest.skip(f"mkfs.{kind} is not installed")
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(suffix=".img", dir=image_folder) as image:
        if kind == "tmpfs":
            filesystem = Filesystem(folder, "-t", "tmpfs", "-o", f"size={size_mb}M", "tmpfs")
        else:
            image.truncate(size_mb << 20)
            run(f"mkfs.{kind}", "-q", image.name)
            filesystem = Filesystem(folder, "-o", "loop", image.name)
        try:
            filesystem.mount()
        except subprocess.CalledProcessError:
            pytest.skip(f"this machine does not allow mounting {kind}")
        try:
            yield filesystem
        finally:
            # Lazily, so that a file which a failed test left open can't leave the mount behind.
            filesystem.unmount("--lazy")


@contextmanager
def layer(top, *command):
    """Mounts something on `top`, which is the command's last argument."""
    if os.geteuid() != 0:
        pytest.skip("mounting a filesystem needs root")
    if not shutil.which(command[0]):
        pytest.skip(f"{command[0]} is not installed")
    top.mkdir(exist_ok=True)
    run(*command, top)
    try:
        yield top
    finally:
        run("umount", "--lazy", top)


class Filesystem(os.PathLike):
    def __init__(self, path, *source):
        self.path = path
        self._source = source
        self._mounted = False

    def __fspath__(self):
        return str(self.path)

    def __truediv__(self, name):
        return self.path / name

    def mount(self):
        run("mount", *self._source, self.path)
        self._mounted = True

    def unmount(self, *options):
        if self._mounted:
            run("umount", *options, self.path)
            self._mounted = False
