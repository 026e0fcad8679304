"""Runs the command line, in this process or as a user would."""

import io
import json
import re
import shlex
import subprocess
import sys
from contextlib import redirect_stderr, redirect_stdout
from typing import NamedTuple

from capacity.cli.program import run


class Result(NamedTuple):
    status: int
    out: str
    err: str


class _Stream(io.TextIOWrapper):
    def __init__(self, terminal, encoding):
        super().__init__(io.BytesIO(), encoding, write_through=True)
        self._terminal = terminal

    def isatty(self):
        return self._terminal

    def text(self):
        return self.buffer.getvalue().decode(self.encoding)


class Shell:
    def __init__(self, site):
        self.site = site

    def __call__(self, line, *words, terminal=False, encoding="utf-8"):
        """`words` follow the line as they are. The site's file is found, since its folder is the home folder."""
        out, err = _Stream(terminal, encoding), _Stream(terminal, encoding)
        with redirect_stdout(out), redirect_stderr(err):
            status = run([*shlex.split(line), *map(str, words)])
        return Result(status, out.text(), err.text())

    def text(self, line, *words, status=0, **keywords):
        result = self(line, *words, **keywords)
        assert result.status == status, result
        return result.out

    def json(self, line, *words, status=0):
        return json.loads(self.text(line, *words, "--json", status=status))

    def error(self, line, *words, status):
        """The one line of a command that fails."""
        result = self(line, *words)
        assert (result.status, result.out, result.err.count("\n")) == (status, "", 1), result
        assert result.err.startswith("error: ")
        return result.err

    def start(self, line, python=(), **keywords):
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | keywords
        return subprocess.Popen([sys.executable, *python, "-m", "capacity", *shlex.split(line)], text=True, **streams)

    def process(self, line, **keywords):
        with self.start(line, **keywords) as process:
            out, err = process.communicate(timeout=120)
        return Result(process.returncode, out, err)


def uncoloured(text):
    return re.sub("\x1b\\[[0-9;]*m", "", text)


def row(text, word):
    """The words of the first line that has this one."""
    return next(line.split() for line in text.splitlines() if word in line.split())
