"""Asks a driver for its ids from a new interpreter, as after a restart. Run as a module, it is that interpreter."""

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

_PATIENCE_S = 120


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
    env["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))
    try:
        # On stdin, since the options may hold secrets.
        question = (f"{cls.__module__}:{cls.__qualname__}", driver.name, dict(driver.conf), driver.state_path, pool)
        command = [sys.executable, "-P", "-m", __name__]
        done = subprocess.run(command, input=pickle.dumps(question), env=env, capture_output=True, timeout=_PATIENCE_S)
        return Seen(*json.loads(done.stdout.splitlines()[-1]))
    except Exception as error:
        raise Unchecked("the driver gave no report in a new process") from error


def _answer() -> Seen:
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


if __name__ == "__main__":
    with redirect_stdout(sys.stderr):
        seen = _answer()
    print(json.dumps(seen))
