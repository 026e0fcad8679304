"""The configuration that `capacity init` writes."""

import os
from pathlib import Path

from capacity import state_files
from capacity.errors import ConfigError, Conflict

STARTER = """\
# Relative paths start at this file's folder, and GB means 2^30 bytes.
# After a change, run `capacity config check`.

[DEFAULT]
enabled_backends = fast, bulk

# Holds the ledger and the trace. Back it up with `capacity db backup`.
state_path = state

# spread picks the pool with the most room; pack fills one pool before the next.
default_policy = spread

# Every backend has these values, unless its own section gives others.
[backend_defaults]
# The percentage of each pool that is never given to volumes.
reserved_percentage = 0

# Thick: a volume takes all of its space when it is created.
[fast]
volume_driver = file
# The folder must exist.
path = pools/fast
# Without this cap, the pool may use all the free space of its filesystem.
total_capacity_gb = 5

# Thin: a volume takes space as it is written.
[bulk]
volume_driver = file
path = pools/bulk
total_capacity_gb = 10
thin_provisioning = true
# Above 1.0, the pool promises more than it has, and writes can fail when it fills up.
max_over_subscription_ratio = 1.0
"""


def init(folder: str | os.PathLike[str]) -> Path:
    """Write capacity.conf in the folder, and make the folders of its two pools. Returns the file."""
    path = Path(os.path.expanduser(folder)).absolute() / "capacity.conf"
    try:
        if os.path.lexists(path):
            raise Conflict(f"{path} exists already, and was left as it is")
        for pool in ("fast", "bulk"):
            state_files.make_folder(path.parent / "pools" / pool)
        _write_new(path)
    except OSError as error:
        raise ConfigError(f"{error.filename or path}: can't be made: {error.strerror}") from error
    return path


def _write_new(path: Path) -> None:
    fd = state_files.open_file(path, os.O_WRONLY | os.O_EXCL)
    try:
        with open(fd, "w", encoding="utf-8") as file:
            file.write(STARTER)
    except OSError:
        # Half a file would make the next `init` refuse.
        path.unlink()
        raise
