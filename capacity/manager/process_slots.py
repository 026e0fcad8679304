"""A fixed number of slots that a service's workers share. The kernel frees those of a worker that dies."""

import fcntl
import tempfile
import threading


class ProcessSlots:
    """Make it before the fork. Each slot is a lock on one byte of a file that has no name."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        # Such locks belong to a process, and don't keep its own threads apart.
        self._ours: set[int] = set()
        self._lock = threading.Lock()

    def take(self) -> int | None:
        """None if all are taken."""
        with self._lock:
            for slot in set(range(self._count)) - self._ours:
                try:
                    fcntl.lockf(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, slot)
                except BlockingIOError:
                    continue
                self._ours.add(slot)
                return slot
        return None

    def give_back(self, slot: int) -> None:
        with self._lock:
            fcntl.lockf(self._file, fcntl.LOCK_UN, 1, slot)
            self._ours.remove(slot)

    def close(self) -> None:
        self._file.close()
