"""Further instances of a driver: on the same storage, or with its folder swapped for one that the kit controls."""

import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from oslo_config import cfg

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
    driver: BaseDriver, changes: Mapping[str, object] | None = None, new_state_path: Path | None = None
) -> Iterator[BaseDriver]:
    """With a new state path it has first contact, as on a new ledger."""
    other = type(driver)(driver.name, OtherSettings(driver.conf, changes) if changes else driver.conf)
    other.state_path, other.first_contact = new_state_path or driver.state_path, bool(new_state_path)
    other.setup()
    with closing(other):
        yield other


def folder_option(driver: BaseDriver, volume_path: Path | None) -> FolderOption | None:
    """The option that names the folder which this file lies in or under, if no other option could lead to the storage.

    Otherwise an instance on another folder might mark the real storage anew, or drop its records of other volumes.
    """
    if not volume_path or not volume_path.is_file():
        return None
    leads = [option.dest for option in driver.options if _could_name_storage(option, driver.conf[option.dest])]
    if len(leads) == 1 and isinstance(value := driver.conf[leads[0]], str) and Path(value) in volume_path.parents:
        return FolderOption(leads[0], Path(value))
    return None


def _could_name_storage(option: cfg.Opt, value: object) -> bool:
    if not value or isinstance(value, int | float) or str(value).isdecimal() or getattr(option.type, "choices", None):
        return False
    return bool(re.search(r"[/:]|\d\.\d", str(value))) or not (option.secret or value == option.default)


@contextmanager
def scratch_folder(near: Path | None = None) -> Iterator[Path]:
    """On that folder's filesystem, if the temporary folder or its own parent is, and can be written."""
    places = [Path(tempfile.gettempdir()), *([near.parent] if near and os.access(near.parent, os.W_OK) else [])]
    place = next((each for each in places if near and same_filesystem(each, near)), places[0])
    folder = Path(tempfile.mkdtemp(prefix=".capacity-check-", dir=place)).resolve()
    try:
        yield folder
    finally:
        # The driver may have mounted its real storage there.
        if not any(Path(mount.point).is_relative_to(folder) for mount in mounts().values()):
            shutil.rmtree(folder)


def same_filesystem(one: Path, other: Path) -> bool:
    return one.stat().st_dev == other.stat().st_dev
