"""Answers the adapter's requests, one at a time, as lines of JSON."""

import importlib.util
import json
import logging
import os
import sys
from collections import deque
from typing import Any

from . import failures, keeper, masking

_MAX_LOG_LINES = 20


class _Warnings(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.lines: deque[str] = deque(maxlen=_MAX_LOG_LINES)

    def emit(self, record: logging.LogRecord) -> None:
        self.lines.append(record.getMessage())


def main() -> None:
    keeper.fork_worker(int(sys.argv[-1]))
    # Whatever a driver or its commands print or read must not mix with the requests.
    requests, answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "w")
    nothing = os.open(os.devnull, os.O_RDWR)
    for fd in (0, 1):
        os.dup2(nothing, fd)
    logging.getLogger().addHandler(warnings := _Warnings())
    calls: Any = None
    for line in requests:
        request = json.loads(line)
        method, arguments = request["method"], request["arguments"]
        try:
            if calls:
                result = getattr(calls, method)(**arguments)
            else:
                calls, result = _begin(method, arguments)
            text = json.dumps({"result": result}, default=str)
        except (Exception, SystemExit) as error:
            text = json.dumps({"error": failures.kind(error), "message": failures.describe(error)})
        said = [masking.masked(warnings.lines.popleft()) for _ in range(len(warnings.lines))]
        print(f"[{text}, {json.dumps(said)}]", file=answers, flush=True)
    # A driver's own threads would keep the process alive.
    os._exit(0)


def _begin(method: str, arguments: Any) -> tuple[Any, Any]:
    """The first request is `check`, which constructs no driver, or `start`."""
    masking.hide_named({name: text for name, text, *_ in arguments["entries"]})
    if importlib.util.find_spec("cinder") is None:
        raise failures.NoCinder("No module named 'cinder'")
    from . import startup

    driver_class = startup.configure(**arguments)
    if method == "check":
        return None, None
    from .calls import Calls

    calls = Calls(startup.start(driver_class, arguments["section"], arguments["host"]))
    return calls, calls.facts()
