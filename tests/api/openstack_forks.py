"""Run by the client's own Python: imports it once, and runs each line's command in a fork, as `openstack` would."""

import importlib
import json
import os
import sys
import tempfile
import traceback

from openstackclient import shell

for name in ("volume", "volume_type", "volume_backend"):
    importlib.import_module(f"openstackclient.volume.v3.{name}")

while line := sys.stdin.readline():
    words, environment = json.loads(line)
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err:
        if not (child := os.fork()):
            os.dup2(out.fileno(), 1)
            os.dup2(err.fileno(), 2)
            os.environ.update(environment)
            status = 1
            try:
                status = shell.main(words)
            except BaseException:
                traceback.print_exc()
            sys.stdout.flush()
            os._exit(status)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        out.seek(0)
        err.seek(0)
        print(json.dumps([status, out.read(), err.read()]), flush=True)
