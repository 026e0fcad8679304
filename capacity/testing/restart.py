"""Asks a driver for its ids from a new interpreter, as after a restart."""

import json
import os
import pickle
import pkgutil
import subprocess
import sys
from contextlib import redirect_stdout
from types import SimpleNamespace
from typing import NamedTuple

from capacity.drivers.base import BaseDriver
from capacity.testing.stand_in import OtherSettings
from capacity.testing.trial import Unchecked, reports

_TIMEOUT_S = 120
# Not through PYTHONPATH, which would reach the driver's own programs too.
_PROGRAM = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import answer; answer()"


class Seen(NamedTuple):
    pool_id: str | None
    store_id: str | None
    #: Of the pool's volumes. None if the driver can't list them.
    names: list[str] | None


def ask(driver: BaseDriver, pool: str) -> Seen:
    cls = type(driver)
    if cls.__module__ == "__main__" or "<locals>" in cls.__qualname__:
        raise Unchecked("a new process can't import the driver's class")
    env = {key: value for key, value in os.environ.items() if key != "PYTHONHASHSEED"}
    try:
        # On stdin, since the options may hold secrets.
        question = (f"{cls.__module__}:{cls.__qualname__}", driver.name, dict(driver.conf), driver.state_path, pool)
        command = [sys.executable, "-c", _PROGRAM, *sys.path]
        done = subprocess.run(command, input=pickle.dumps(question), env=env, capture_output=True, timeout=_TIMEOUT_S)
        return Seen(*json.loads(done.stdout.splitlines()[-1]))
    except Exception as error:
        raise Unchecked("the driver gave no report in a new process") from error


def _look() -> Seen:
    path, name, options, state_path, pool = pickle.load(sys.stdin.buffer)
    driver = pkgutil.resolve_name(path)(name, OtherSettings(SimpleNamespace(), options))
    driver.state_path = state_path
    driver.setup()
    try:
        info = reports(driver)[pool]
        if isinstance(info, Exception):
            raise info
        names = [each.backend_name for each in driver.list_volumes(pool)] if driver.supports("list_volumes") else None
        return Seen(info.pool_id, info.store_id, names)
    finally:
        driver.close()


def answer() -> None:
    """Runs in the new interpreter."""
    with redirect_stdout(sys.stderr):
        seen = _look()
    print(json.dumps(seen))
