"""Uses one of the kit's volumes as a guest would: through the author's hooks, or by its path on this host."""

import os
import random
import socket
import stat
import subprocess
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from capacity.model import BackendVolume
from capacity.testing.trial import Trial, Unchecked, expect
from capacity.units import MIB

_TIMEOUT_S = 60
# Runs in another process, since a process is not blocked by its own locks. It takes QEMU's byte locks, which other
# hosts see too. It exits after the timeout, in case the driver is waiting for it.
_OPEN = f"""
import fcntl, select, sys
with open(sys.argv[1], "r+b", 0) as volume:
    for byte in (100, 101, 201):
        fcntl.lockf(volume, fcntl.LOCK_SH | fcntl.LOCK_NB, 1, byte)
    print(flush=True)
    select.select([sys.stdin], [], [], {_TIMEOUT_S})
"""
_WRITE = """
import os, sys
with open(sys.argv[1], "r+b") as volume:
    volume.write(sys.stdin.buffer.read())
    volume.flush()
    os.fsync(volume)
"""


def named_path(trial: Trial, volume: BackendVolume) -> object:
    """Where the driver says that the volume is, if that is a path on this host."""
    driver = trial.driver
    if not driver.supports("connection_info"):
        return volume.location if os.path.isabs(str(volume.location)) else None
    info = driver.connection_info(volume)
    if info.get("kind") not in ("file", "block"):
        return None
    here = (None, "localhost", socket.gethostname(), driver.conf.backend_host)
    # The full name last, since it may take a DNS query.
    return info.get("path", "") if info.get("host") in here or info["host"] == socket.getfqdn() else None


class Guest:
    """A new volume, with data in it if there is a way to put some."""

    def __init__(self, trial: Trial, at_least_mb: int = 4, *, filled: bool = True) -> None:
        self._trial, self._hooks = trial, trial.hooks
        self.planned = trial.plan(at_least_mb)
        self.volume = trial.create(self.planned)
        self.data = random.randbytes(MIB)
        self._opens = trial.driver.supports("open_volume")
        if self._opens and filled:
            trial.write(self.volume, self.data)
        self.path = self._own_path()
        if filled and not self._opens and self.can_write:
            self.write(self.data)

    def _own_path(self) -> Path | None:
        """A wrong driver may name someone else's file, so the path must show the volume's name or its data."""
        named = named_path(self._trial, self.volume)
        if not isinstance(named, str) or not os.access(named, os.R_OK | os.W_OK, effective_ids=True):
            return None
        path = Path(named)
        if stat.S_IFMT(path.stat().st_mode) not in (stat.S_IFREG, stat.S_IFBLK):
            return None
        return path if self.volume.backend_name in named or start_of(path) == self.data else None

    @property
    def is_raw(self) -> bool:
        if not self.path:
            return False
        if self._trial.driver.supports("connection_info"):
            return self._trial.driver.connection_info(self.volume).get("format") == "raw"
        return size_of(self.path) == self.volume.size_bytes

    @property
    def can_write(self) -> bool:
        return bool(self._hooks.write) or self.is_raw

    def read(self) -> bytes | None:
        """Its first MiB. None if there is no way to tell."""
        if self._opens:
            return self._trial.read(self.volume, MIB)
        return start_of(self.path) if self.path and self.is_raw else None

    def write(self, data: bytes) -> None:
        with self.writing(data) as ended:
            expect(ended(_TIMEOUT_S), "a guest could not write to a new volume")

    def fill(self, data: bytes) -> None:
        """Through `open_volume` if the driver has it, and otherwise as a guest."""
        if self._opens:
            self._trial.write(self.volume, data)
        else:
            self.write(data)

    @contextmanager
    def writing(self, data: bytes) -> Iterator[Callable[[float], bool | None]]:
        """Starts a write. The function waits so long, and says whether it succeeded, or None if it is still at it."""
        if not self.can_write:
            raise Unchecked("the kit can't write to a volume as a guest would: give it the hook `write`")
        hook = self._hooks.write
        with ThreadPoolExecutor(1) as thread:
            if hook:
                done = thread.submit(hook, self.volume, data)
            else:
                command = _python(_WRITE, self.path)
                done = thread.submit(lambda: subprocess.run(command, input=data, capture_output=True, check=True))

            def ended(wait_s: float) -> bool | None:
                try:
                    return done.exception(wait_s) is None
                except TimeoutError:
                    return None

            yield ended

    @contextmanager
    def keeping_open(self) -> Iterator[None]:
        if self._hooks.hold_open:
            with self._hooks.hold_open(self.volume):
                yield
        elif self.path:
            with subprocess.Popen(_python(_OPEN, self.path), stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
                expect(holder.stdout and holder.stdout.readline(), f"a guest could not open and lock {self.path}")
                yield
        else:
            raise Unchecked("the kit can't open a volume as a guest would: give it the hook `hold_open`")


def _python(program: str, path: Path | None) -> list[str]:
    return [sys.executable, "-I", "-S", "-c", program, str(path)]


def start_of(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(MIB)


def size_of(path: Path) -> int:
    """Also of a block device."""
    with path.open("rb") as file:
        return file.seek(0, os.SEEK_END)
