"""Starts, calls and kills the children that run Cinder's driver."""

import json
import logging
import os
import select
import signal
import socket
import subprocess
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from capacity.drivers import command
from capacity.errors import AccessDenied, BackendError, ConfigError, InvalidRequest, OutcomeUnknown, VolumeInUse

LOG = logging.getLogger(__name__)

#: One for the change that has the lock, and two so that a slow listing holds up no report.
_MAX_CHILDREN = 3
#: Importing Cinder takes seconds, however short the timeout for a call is.
_LEAST_START_S = 60
_GRACE_S = 5
_PROGRAM = """\
import importlib.util, sys
spec = importlib.util.spec_from_file_location("cinder_child", sys.argv[1])
sys.modules[spec.name] = importlib.util.module_from_spec(spec)
importlib.import_module("cinder_child.main").main()
"""


class Unsupported(InvalidRequest):
    """Cinder's driver lacks the method."""


_ERRORS = {
    "config": ConfigError,
    "failed": BackendError,
    "in_use": VolumeInUse,
    "invalid": InvalidRequest,
    "unknown": OutcomeUnknown,
    "unsupported": Unsupported,
}


class Child:
    """The process is the keeper of `child/keeper.py`. The worker under it answers on the pipes."""

    def __init__(self, python: str) -> None:
        self._python = python
        self._lifeline, theirs = socket.socketpair()
        package = Path(__file__).with_name("child") / "__init__.py"
        # Isolated, so that neither PYTHONPATH nor the working folder can lead it to our package.
        argv = [python, "-I", "-c", _PROGRAM, str(package), str(theirs.fileno())]
        with theirs:
            try:
                self._process = subprocess.Popen(
                    argv,
                    bufsize=0,
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    # Nothing masks what a vendor's library prints there.
                    stderr=subprocess.DEVNULL,
                    pass_fds=[theirs.fileno()],
                    cwd="/",
                    env={**os.environ, "PATH": f"{Path(python).parent}:{os.environ.get('PATH', os.defpath)}:/usr/sbin"},
                    start_new_session=True,
                )
            except OSError as error:
                self._lifeline.close()
                raise self._no_cinder(str(error.strerror)) from None
        assert self._process.stdin and self._process.stdout
        self._requests, self._answers = self._process.stdin, self._process.stdout
        os.set_blocking(self._requests.fileno(), False)

    def _no_cinder(self, reason: str) -> AccessDenied:
        return AccessDenied(f"{self._python} can't run Cinder ({reason}); set cinder_python to one that has it")

    def is_ready(self) -> bool:
        return not self._answers.closed and not command.is_ready(self._answers, select.POLLIN, 0)

    def call(self, method: str, arguments: Mapping[str, Any], timeout_s: float, lock_fd: int | None = None) -> Any:
        request = json.dumps({"method": method, "arguments": arguments}).encode() + b"\n"
        try:
            if lock_fd is not None:
                socket.send_fds(self._lifeline, [b"L"], [lock_fd])
            answer, said = json.loads(self._exchange(request, time.monotonic() + timeout_s))
            if lock_fd is not None:
                # The keeper closes its copy.
                self._lifeline.send(b"U")
        except BaseException as error:
            self.stop()
            if isinstance(error, TimeoutError):
                raise OutcomeUnknown(f"Cinder's driver was killed after {timeout_s:g} s in `{method}`") from None
            if isinstance(error, OSError | EOFError | ValueError):
                raise OutcomeUnknown(f"the process of Cinder's driver died in `{method}`") from None
            raise
        for line in said:
            LOG.debug("Cinder's driver: %s", line)
        if answer.get("error") == "no_cinder":
            raise self._no_cinder(answer["message"])
        if "error" in answer:
            raise _ERRORS[answer["error"]](answer["message"])
        return answer["result"]

    def _exchange(self, request: bytes, deadline_s: float) -> bytearray:
        rest, answer = memoryview(request), bytearray()
        while not answer.endswith(b"\n"):
            pipe, event = (self._requests, select.POLLOUT) if rest else (self._answers, select.POLLIN)
            if not command.is_ready(pipe, event, deadline_s - time.monotonic()):
                raise TimeoutError
            if rest:
                rest = rest[os.write(pipe.fileno(), rest) :]
            elif more := os.read(pipe.fileno(), 1 << 20):
                answer += more
            else:
                raise EOFError
        return answer

    def stop(self) -> None:
        if self._answers.closed:
            return
        self._requests.close()
        self._answers.close()
        with self._lifeline, suppress(OSError):
            self._lifeline.shutdown(socket.SHUT_RDWR)
        # A keeper that takes longer is waiting for a command that won't die, and must stay to hold the lock.
        with suppress(subprocess.TimeoutExpired, ProcessLookupError, PermissionError):
            if self._process.wait(_GRACE_S):
                # The keeper itself was killed, and has left the commands to us.
                os.killpg(self._process.pid, signal.SIGKILL)


class Children:
    """They start when they are needed, so one that has died is replaced by the next call."""

    def __init__(self, python: str, settings: Mapping[str, Any], timeout_s: float) -> None:
        self._python, self._settings = python, settings
        self._start_s = max(timeout_s, _LEAST_START_S)
        self._idle: list[Child] = []
        self._slots = threading.Semaphore(_MAX_CHILDREN)
        self._closed = False
        #: What the last one said of itself when it started.
        self.facts: Mapping[str, Any] = {}

    def check(self) -> None:
        self._start("check")[0].stop()

    def _start(self, method: str) -> tuple[Child, Any]:
        child = Child(self._python)
        try:
            return child, child.call(method, self._settings, self._start_s)
        except BaseException as error:
            child.stop()
            if isinstance(error, OutcomeUnknown):
                # The call that needed it has not been made.
                raise BackendError(f"Cinder's driver did not start: {error}") from None
            raise

    @contextmanager
    def one(self, wait_s: float) -> Iterator[Child]:
        if not self._slots.acquire(timeout=wait_s):
            raise BackendError(f"Cinder's driver has been busy with other calls for {wait_s:g} s")
        try:
            child = self._take()
            try:
                yield child
            finally:
                self._idle.append(child)
                if self._closed:
                    self.close()
        finally:
            self._slots.release()

    def _take(self) -> Child:
        with suppress(IndexError):
            while not (child := self._idle.pop()).is_ready():
                child.stop()
            return child
        child, self.facts = self._start("start")
        return child

    def close(self) -> None:
        self._closed = True
        with suppress(IndexError):
            while True:
                self._idle.pop().stop()
