"""A clock that nobody sets, and that all processes of one machine share until it reboots."""

import functools
import time
from pathlib import Path


@functools.cache
def boot_id() -> str:
    """Two readings can be compared only if this is the same for both."""
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


def now_us() -> int:
    return time.clock_gettime_ns(time.CLOCK_BOOTTIME) // 1000
