"""The `capacity` command. Each command imports what it needs when it runs, so that `--help` needs next to nothing."""

import gc
import os
import sys
from typing import NoReturn

# Start-up makes many objects and little garbage, so Python's default of a collection every 700 is wasted.
# With `gc.freeze` below, this saves about a fifth of a short command's time.
_OBJECTS_PER_COLLECTION = 500_000


def main() -> NoReturn:
    gc.set_threshold(_OBJECTS_PER_COLLECTION)
    # NumPy would start a thread for each core, and our arrays are far too small for them.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    with open(os.devnull, "w") as nowhere:
        # A stream that the caller closed is None.
        sys.stdout, sys.stderr = sys.stdout or nowhere, sys.stderr or nowhere
        try:
            from capacity.cli.program import run
        except KeyboardInterrupt:
            sys.exit(130)
        status = run(sys.argv[1:])
        try:
            sys.stdout.flush()
        except OSError:
            # It has been reported, and must not fail once more as the interpreter exits.
            os.dup2(nowhere.fileno(), sys.stdout.fileno())
    # Everything is closed by now, so the exit needn't search it all for garbage.
    gc.freeze()
    sys.exit(status)
