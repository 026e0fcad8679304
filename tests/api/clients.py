"""Runs the unmodified `openstack` and `cinder` commands."""

import json
import shlex
import subprocess
from pathlib import Path

from tests.support.keystone import BIN


def forking(home):
    command = [BIN / "python", "-I", Path(__file__).with_name("openstack_forks.py")]
    return subprocess.Popen(command, env={"HOME": home}, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


class Clients:
    """A command is `openstack`'s unless it begins with `cinder`. A subclass gives each user's `environment`."""

    def __init__(self, forks):
        self._forks = forks

    def _run(self, user, command, **keywords):
        words = shlex.split(command if command.startswith("cinder ") else f"openstack {command}")
        print(json.dumps([words, self.environment(user, **keywords)]), file=self._forks.stdin, flush=True)
        return json.loads(self._forks.stdout.readline())

    def do(self, user, command, **keywords):
        status, out, err = self._run(user, command, **keywords)
        assert status == 0, out + err
        return out

    def read(self, user, command, **keywords):
        return json.loads(self.do(user, f"{command} -f json", **keywords))

    def refusal(self, user, command, **keywords):
        status, out, err = self._run(user, command, **keywords)
        assert status == 1 and "Traceback" not in err, out + err
        return out + err
