"""SIGTERM and SIGINT: the first asks a service or an agent to stop, and the second ends it."""

import os
import queue
import signal
from contextlib import suppress

_SIGNALS = (signal.SIGTERM, signal.SIGINT)


class Stop:
    """A forked worker inherits it, and then hears its own signals."""

    def __init__(self) -> None:
        self._pid = os.getpid()
        self._asked = False
        # Unlike an Event, it is safe to use in a signal handler.
        self._wakeups: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._before = {number: signal.signal(number, self._hear) for number in _SIGNALS}

    def wait(self, timeout_s: float) -> bool:
        """Whether a stop has been asked for, by now or within that time.

        Keep the time short: a signal that the kernel gives to another thread is heard only once this one wakes.
        """
        if not self._asked:
            with suppress(queue.Empty):
                self._wakeups.get(timeout=timeout_s)
        return self._asked

    def close(self) -> None:
        for number, handler in self._before.items():
            signal.signal(number, handler)

    def _hear(self, *_: object) -> None:
        self._asked = True
        self._wakeups.put(None)
        # A worker gets one Ctrl-C twice, from the terminal and through its parent, so only the parent counts them.
        if os.getpid() == self._pid:
            for number in _SIGNALS:
                signal.signal(number, signal.SIG_DFL)
