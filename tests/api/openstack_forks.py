"""Run by the clients' own Python: imports them once, and runs each line's `openstack` or `cinder` in a fork."""

import importlib
import json
import os
import sys
import tempfile
import traceback

from cinderclient import shell as cinder
from openstackclient import shell

for name in ("volume", "volume_type", "volume_backend", "volume_snapshot", "volume_transfer_request"):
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
                sys.argv = words
                status = (cinder.main() or 0) if words[0] == "cinder" else shell.main(words[1:])
            except SystemExit as end:
                status = end.code or 0
            except BaseException:
                traceback.print_exc()
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(status)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        out.seek(0)
        err.seek(0)
        print(json.dumps([status, out.read(), err.read()]), flush=True)
