"""The parent of several workers: it forks them, replaces those that die, and outlives them all."""

import ctypes
import logging
import multiprocessing
import os
import signal
import sys
from collections.abc import Callable
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess

from capacity.errors import CapacityError, ConfigError, describe
from capacity.signals import Stop

LOG = logging.getLogger(__name__)

#: Also the pause between tries, while a worker can't start.
_CHECK_EVERY_S = 1
_PR_SET_PDEATHSIG = 1
_MISCONFIGURED = 2
_FORK = multiprocessing.get_context("fork")

#: Gets a worker's number, and what to call once it serves. Returns when it has stopped.
Work = Callable[[int, Callable[[], object]], None]


class Workers:
    """For the main thread, since a worker is killed when the thread that forked it ends."""

    def __init__(self, work: Work, stop: Stop) -> None:
        self._work = work
        self._stop = stop
        self._processes: dict[int, BaseProcess] = {}

    def start(self, count: int) -> None:
        """Returns once all serve, and raises what kept one from it."""
        for number in range(count):
            reports, report = _FORK.Pipe(duplex=False)
            with reports:
                with report:
                    self._fork(number, report)
                try:
                    error = reports.recv()
                except EOFError:
                    error = CapacityError(f"worker {number} died as it started")
            if error:
                raise error

    def keep_until_stopped(self) -> None:
        while not self._stop.wait(_CHECK_EVERY_S):
            for number, process in self._processes.items():
                if process.exitcode == _MISCONFIGURED:
                    raise ConfigError(f"worker {number} can't go on, and a new one couldn't either; the log says why")
                if not process.is_alive():
                    LOG.warning("worker %d %s, and is being replaced", number, _ending(process))
                    try:
                        self._fork(number, None)
                    except OSError as error:
                        LOG.error("worker %d can't start: %s", number, error)

    def close(self) -> None:
        """Waits however long their requests take."""
        while alive := [process for process in self._processes.values() if process.is_alive()]:
            # Again each time, because Python drops a signal that comes in the midst of a fork.
            for process in alive:
                process.terminate()
            alive[0].join(_CHECK_EVERY_S)
        for number, process in self._processes.items():
            if process.exitcode:
                LOG.warning("worker %d %s", number, _ending(process))

    def _fork(self, number: int, report: Connection | None) -> None:
        process = _FORK.Process(target=self._run, args=(number, os.getpid(), report), name=f"worker-{number}")
        process.start()
        self._processes[number] = process

    def _run(self, number: int, parent: int, report: Connection | None) -> None:
        has_served = False

        def ready() -> None:
            nonlocal report, has_served
            has_served = True
            LOG.info("worker %d is process %d", number, os.getpid())
            if report:
                report.send(None)
                report = None

        try:
            _die_with(parent)
            self._work(number, ready)
        except Exception as error:
            if report:
                report.send(error if isinstance(error, CapacityError) else RuntimeError(describe(error)))
            else:
                # Through the log, which hides passwords.
                LOG.error("worker %d failed: %s", number, error, exc_info=not isinstance(error, CapacityError))
                sys.exit(_MISCONFIGURED if has_served and isinstance(error, ConfigError) else 1)


def _die_with(parent: int) -> None:
    if ctypes.CDLL(None, use_errno=True).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL)):
        raise OSError(ctypes.get_errno(), "a worker can't be tied to its parent")
    if os.getppid() != parent:
        signal.raise_signal(signal.SIGKILL)


def _ending(process: BaseProcess) -> str:
    status = process.exitcode or 0
    return f"was killed by signal {-status}" if status < 0 else f"ended with status {status}"
