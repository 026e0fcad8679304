"""A subject's side of a measurement: it repeats a step, and accounts for all of its process's CPU time."""

import re
import time
from collections import Counter
from pathlib import Path
from typing import Any


def memory_mb(field: str, pid: int | str = "self") -> float:
    """VmRSS is what is resident now, and VmHWM its peak. Unlike getrusage's, that peak leaves out the parent's."""
    (kib,) = re.findall(rf"{field}:\s+(\d+) kB", Path(f"/proc/{pid}/status").read_text())
    return int(kib) / 1024


class Subject:
    """A step is a method without arguments. It returns False if it was refused."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._cpu_s: dict[str, float] = {}
        self._step: str | None = None
        self._since_s = 0.0

    def repeat(self, step: str, seconds: float, most: int) -> dict[str, float]:
        """At least once, and until either bound is reached."""
        work, count, refused = getattr(self, step), 0, 0
        self._turn_to(step)
        began_s = time.monotonic()
        while count < most:
            refused += work() is False
            count += 1
            if time.monotonic() - began_s >= seconds:
                break
        self._counts[step] += count
        return {"count": count, "accepted": count - refused, "began_s": began_s, "ended_s": time.monotonic()}

    def forget(self) -> None:
        """What has run so far was a warm-up."""
        self._step = None
        self._counts.clear()
        self._cpu_s.clear()

    def finish(self) -> dict[str, Any]:
        self.close()
        return self.costs()

    def costs(self) -> dict[str, Any]:
        """Each step's mean cost so far."""
        self._turn_to(None)
        return {step: {"count": n, "cpu_ms": 1000 * self._cpu_s[step] / n} for step, n in self._counts.items()}

    def close(self) -> None:
        """Do the work that is still owed."""

    def _turn_to(self, step: str | None) -> None:
        # A step pays until the next begins, and so for what it left to other threads.
        now_s = time.process_time()
        if self._step:
            self._cpu_s[self._step] = self._cpu_s.get(self._step, 0) + now_s - self._since_s
        self._step, self._since_s = step, now_s
