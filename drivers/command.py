"""Runs a backend's programs: argument lists only, in a fixed locale, and never for longer than a timeout."""

import os
import re
import select
import shlex
import shutil
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import IO, Any, Self

from oslo_config import cfg

from capacity.errors import AccessDenied, BackendError, ConfigError, OutcomeUnknown

COMMAND_OPTIONS = [
    cfg.StrOpt("root_helper", help="Put before every command of the backend, such as `sudo -n`."),
    cfg.FloatOpt(
        "command_timeout",
        default=120,
        min=0.01,
        max=86400,
        help="Seconds that a command may take, or a copy may stall, before its outcome counts as unknown.",
    ),
]

_GRACE_S = 1
_MAX_MESSAGE_CHARS = 600


class CommandFailed(BackendError):
    """A program ended with a status other than 0."""

    def __init__(self, detail: str = "", *, public: str | None = None, stdout: str = "", stderr: str = "") -> None:
        super().__init__(detail, public=public)
        self.stdout = stdout
        self.stderr = stderr


class CommandCrashed(OutcomeUnknown):
    """A program died of a fault of its own, as opposed to being killed."""


@dataclass(frozen=True)
class Runner:
    #: The package that has each program, for the message when it is missing.
    packages: Mapping[str, str]
    timeout_s: float
    root_helper: Sequence[str] = ()
    env: Mapping[str, str] = field(default_factory=dict)
    #: Variables of our own environment that the programs must not see.
    unset: Sequence[str] = ()
    #: Matches the lines of stderr that would only hide the cause of a failure.
    noise: re.Pattern[str] | None = None
    #: By `time.monotonic`. No command runs past it.
    deadline_s: float = float("inf")

    @classmethod
    def from_conf(cls, conf: Any, packages: Mapping[str, str], env: Mapping[str, str] | None = None) -> Self:
        """For a driver that has `COMMAND_OPTIONS`."""
        try:
            helper = shlex.split(conf.root_helper or "")
        except ValueError as error:
            raise ConfigError(f"root_helper = {conf.root_helper}: {error}") from error
        return cls(packages, conf.command_timeout, helper, env or {})

    def within(self, total_s: float) -> Self:
        """A runner whose commands together end within this time from now."""
        return replace(self, deadline_s=time.monotonic() + total_s)

    def check(self) -> None:
        for program in self.packages:
            self._command([program])

    def run(self, *argv: str, unshown: Sequence[str] = ()) -> str:
        """Its output, or `CommandFailed`, `AccessDenied` or `OutcomeUnknown`. Messages leave out `unshown`."""
        with self.start(*argv, unshown=unshown) as process:
            return process.finish()

    @contextmanager
    def start(self, *argv: str, unshown: Sequence[str] = ()) -> Iterator["Process"]:
        """A running program to read from and write to. It is stopped when the context ends."""
        command = self._command([*argv, *unshown])
        inherited = {key: value for key, value in os.environ.items() if key not in self.unset}
        # A file, so that a program which writes many errors never blocks on it.
        with tempfile.TemporaryFile() as stderr:
            try:
                child = subprocess.Popen(
                    command,
                    bufsize=0,
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=stderr,
                    env={**inherited, **self.env, "LC_ALL": "C"},
                    # Without a terminal, nothing can stop to ask for a password.
                    start_new_session=True,
                )
            except OSError as error:
                raise BackendError(f"can't run {command[0]}: {error.strerror}") from error
            process = Process(self, shlex.join(argv), child, stderr)
            try:
                yield process
            finally:
                process.stop()

    def _command(self, argv: Sequence[str]) -> list[str]:
        program = _find(argv[0], f"install the package {self.packages.get(argv[0], argv[0])}")
        if not self.root_helper:
            return [program, *argv[1:]]
        helper = _find(self.root_helper[0], "install it, or mend root_helper")
        # sudo would drop the variables without a word.
        env = ["env", *(f"{key}={value}" for key, value in self.env.items())] if self.env else []
        return [helper, *self.root_helper[1:], *env, *argv]


class Process:
    """Every wait for it ends in `OutcomeUnknown` after the runner's timeout."""

    def __init__(self, runner: Runner, shown: str, child: "subprocess.Popen[bytes]", stderr: IO[bytes]) -> None:
        assert child.stdin and child.stdout
        self._runner, self._shown, self._child = runner, shown, child
        self._stdin, self._stdout, self._stderr = child.stdin, child.stdout, stderr
        os.set_blocking(self._stdin.fileno(), False)

    def read(self, most_bytes: int) -> bytes:
        """Some of its output; nothing at the end."""
        self._await(self._stdout, select.POLLIN)
        return os.read(self._stdout.fileno(), most_bytes)

    def fill(self, buffer: memoryview) -> None:
        """Read exactly as much of its output as the buffer holds."""
        while buffer:
            self._await(self._stdout, select.POLLIN)
            if not (count := os.readv(self._stdout.fileno(), [buffer])):
                self.finish()
                raise BackendError(f"`{self._shown}` ended before it had given all its output")
            buffer = buffer[count:]

    def write(self, data: bytes | memoryview) -> None:
        rest = memoryview(data)
        while rest:
            self._await(self._stdin, select.POLLOUT)
            try:
                rest = rest[os.write(self._stdin.fileno(), rest) :]
            except BrokenPipeError:
                self.finish()
                raise BackendError(f"`{self._shown}` ended before it had read all its input") from None

    def is_silent(self) -> bool:
        """Whether it still runs, and has printed nothing since the last read."""
        return not is_ready(self._stdout, select.POLLIN, 0)

    def stderr_text(self) -> str:
        """What it has written to stderr so far."""
        fd = self._stderr.fileno()
        return os.pread(fd, os.fstat(fd).st_size, 0).decode(errors="replace")

    def finish(self) -> str:
        """End its input and wait for it. Gives the rest of its output."""
        wait_s = self._wait_s()
        try:
            stdout = self._child.communicate(timeout=wait_s)[0].decode(errors="replace")
        except subprocess.TimeoutExpired:
            raise self._timed_out(wait_s) from None
        if status := self._child.returncode:
            raise self._failure(status, stdout, self.stderr_text())
        return stdout

    def stop(self, wait_s: float = 0) -> None:
        """Close its pipes, give it this long to end by itself, and then end it."""
        self._stdin.close()
        self._stdout.close()
        with suppress(subprocess.TimeoutExpired):
            self._child.wait(wait_s)
        # sudo passes on SIGTERM but not SIGKILL. One that is stuck in the kernel is left behind.
        for send in (self._child.terminate, self._child.kill):
            with suppress(PermissionError, subprocess.TimeoutExpired):
                send()
                self._child.wait(_GRACE_S)

    def _failure(self, status: int, stdout: str, stderr: str) -> Exception:
        if noise := self._runner.noise:
            stderr = "\n".join(line for line in stderr.splitlines() if not noise.search(line))
        said = " ".join(stderr.split())[-_MAX_MESSAGE_CHARS:]
        if status < 0:
            kind = CommandCrashed if -status in (signal.SIGABRT, signal.SIGSEGV) else OutcomeUnknown
            return kind(f"`{self._shown}` was ended by signal {-status}: {said}")
        helper = self._runner.root_helper
        last_line = stderr.strip().rpartition("\n")[2]
        prefixes = (f"{os.path.basename(word)}{end}:" for word in helper for end in ("", "-rs"))
        if helper and status == 1 and last_line.startswith((*prefixes, "Sorry, user")):
            return AccessDenied(
                f"user {os.geteuid()} needs the right to run `{self._shown}` through {helper[0]} "
                f"without a password: {said}"
            )
        return CommandFailed(f"`{self._shown}` failed with status {status}: {said}", stdout=stdout, stderr=stderr)

    def _await(self, pipe: IO[bytes], event: int) -> None:
        wait_s = self._wait_s()
        if not is_ready(pipe, event, wait_s):
            raise self._timed_out(wait_s)

    def _wait_s(self) -> float:
        return max(0, min(self._runner.timeout_s, self._runner.deadline_s - time.monotonic()))

    def _timed_out(self, wait_s: float) -> OutcomeUnknown:
        return OutcomeUnknown(f"`{self._shown}` did not answer within {wait_s:.1f} s")


def paced(check: Callable[[], bool], burst_s: float = 1) -> Callable[[], bool]:
    """Rate-limit a check that runs a command. After its first `burst_s` of work, it may use a tenth of the time.

    A call that is skipped repeats the last answer. Once the answer is false, it stays false.
    """
    due_s = time.monotonic() - 10 * burst_s
    answer = True

    def call() -> bool:
        nonlocal due_s, answer
        began_s = time.monotonic()
        if answer and began_s >= due_s:
            answer = check()
            due_s += 10 * (time.monotonic() - began_s)
        return answer

    return call


def _find(program: str, remedy: str) -> str:
    # An ordinary user's PATH has no sbin.
    found = shutil.which(program) or shutil.which(program, path="/usr/sbin:/sbin")
    if not found:
        raise AccessDenied(f"the program {program} is missing: {remedy}")
    return found


def is_ready(pipe: IO[bytes], event: int, wait_s: float) -> bool:
    """Wait at most this long for one of `select.poll`'s events."""
    poller = select.poll()
    poller.register(pipe, event)
    return bool(poller.poll(max(0, wait_s) * 1000))
