"""Talks to `child.py`, which reads in bulk through Ceph's Python bindings."""

import json
import logging
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from capacity.drivers.command import CommandFailed, Process
from capacity.drivers.rbd.client import Client
from capacity.errors import BackendError

LOG = logging.getLogger(__name__)

_PROGRAM = Path(__file__).with_name("child.py")
_PYTHON_SCRIPT = re.compile(rb"#! *(?:/usr/bin/env +)?(\S*python[\d.]*)\s")


class Unavailable(BackendError):
    """Ceph's commands must do the work. They are slower, and give the same result or a clearer error."""


class Child:
    def __init__(self, process: Process) -> None:
        self.process = process

    def ask(self, **request: object) -> Any:
        try:
            self.process.write(json.dumps(request).encode() + b"\n")
            length = 0
            while not length:
                length = int.from_bytes(self._read(8), "big")
            return json.loads(self._read(length))
        except CommandFailed as error:
            LOG.warning("Using Ceph's commands, which is slower, since its Python bindings failed: %s", error)
            raise Unavailable(error.detail) from error

    def _read(self, count: int) -> bytearray:
        data = bytearray(count)
        self.process.fill(memoryview(data))
        return data


@contextmanager
def started(client: Client) -> Iterator[Child]:
    if client.runner.root_helper:
        raise Unavailable("root_helper is there to run Ceph's commands, and nothing else")
    # Isolated, so that nothing in our own environment or in the program's folder hides the bindings.
    with client.runner.start(python_of_ceph(), "-I", str(_PROGRAM), unshown=client.scope()) as process:
        yield Child(process)


def python_of_ceph() -> str:
    """The bindings are built for one interpreter, which is seldom ours. The `ceph` command is a script for it."""
    try:
        with open(shutil.which("ceph") or "", "rb") as script:
            found = _PYTHON_SCRIPT.match(script.readline(256))
    except OSError as error:
        raise Unavailable(f"the ceph command can't be read: {error.strerror}") from error
    if not (found and (python := shutil.which(os.fsdecode(found[1])))):
        raise Unavailable("the ceph command is not a Python script")
    return python
