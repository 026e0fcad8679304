"""Hosts one subject: makes it from the first line of JSON, and calls a method for each further line."""

import json
import os
import pkgutil
import sys

from benchmarks.subjects import loopback


def main() -> None:
    # Whatever a subject prints must not get among the answers.
    with os.fdopen(os.dup(1), "w") as answers:
        os.dup2(2, 1)
        name, is_peer, arguments = json.loads(sys.stdin.readline())
        if is_peer:
            loopback.confine()
        subject = pkgutil.resolve_name(f"benchmarks.subjects.{name}")(**arguments)
        print("null", file=answers, flush=True)
        for line in sys.stdin:
            method, values = json.loads(line)
            print(json.dumps(getattr(subject, method)(*values)), file=answers, flush=True)


if __name__ == "__main__":
    main()
