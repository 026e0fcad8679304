"""Further instances of a driver: on the same storage, or with its folder swapped for one that the kit controls."""

import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from capacity.drivers.base import BaseDriver
from capacity.drivers.file.mounts import mounts


class OtherSettings:
    def __init__(self, conf: Any, changes: Mapping[str, object]) -> None:
        self._conf, self._changes = conf, changes

    def __getattr__(self, name: str) -> Any:
        return self._changes[name] if name in self._changes else getattr(self._conf, name)

    def __getitem__(self, name: str) -> Any:
        return getattr(self, name)


class FolderOption(NamedTuple):
    name: str
    path: Path


@contextmanager
def another(
    driver: BaseDriver, changes: Mapping[str, object] | None = None, first_contact: bool = False
) -> Iterator[BaseDriver]:
    other = type(driver)(driver.name, OtherSettings(driver.conf, changes) if changes else driver.conf)
    other.state_path, other.first_contact = driver.state_path, first_contact
    other.setup()
    with closing(other):
        yield other


def folder_option(driver: BaseDriver, volume_path: Path | None) -> FolderOption | None:
    """The option that names the folder which this file lies in or under."""
    if not volume_path or not volume_path.is_file():
        return None
    values = {option.dest: driver.conf[option.dest] for option in driver.options}
    named = (FolderOption(name, Path(value)) for name, value in values.items() if isinstance(value, str))
    found = [each for each in named if each.path in volume_path.parents]
    return found[0] if len(found) == 1 else None


@contextmanager
def scratch_folder(on_disk_of: Path | None = None) -> Iterator[Path]:
    places = [Path(tempfile.gettempdir())]
    if on_disk_of:
        places = [each for each in (*places, on_disk_of.parent) if each.stat().st_dev == on_disk_of.stat().st_dev]
    if not places:
        raise FileNotFoundError(f"no folder but {on_disk_of} is known on its filesystem")
    folder = Path(tempfile.mkdtemp(prefix=".capacity-check-", dir=places[0])).resolve()
    try:
        yield folder
    finally:
        # The driver may have mounted its real storage there.
        if not any(Path(mount.point).is_relative_to(folder) for mount in mounts().values()):
            shutil.rmtree(folder)
