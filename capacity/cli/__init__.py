"""The `capacity` command. Each command imports what it needs when it runs, so that `--help` needs next to nothing."""

import gc
import sys
from typing import NoReturn

# Start-up makes many objects and little garbage. At the usual 700, looking for it takes a tenth of a short command.
_OBJECTS_PER_COLLECTION = 50_000


def main() -> NoReturn:
    gc.set_threshold(_OBJECTS_PER_COLLECTION)
    from capacity.cli.program import run

    status = run(sys.argv[1:])
    # Everything is closed by now, so the exit needn't search it all once more.
    gc.freeze()
    sys.exit(status)
