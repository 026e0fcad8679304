"""Places volumes on storage backends and keeps the books right."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from capacity import errors

if TYPE_CHECKING:
    from capacity.drivers.base import BaseDriver
    from capacity.manager import VolumeManager
    from capacity.model import BackendVolume, CapacityInfo

__all__ = ["BackendVolume", "BaseDriver", "CapacityInfo", "VolumeManager", "errors"]

# Imported on first use, so that a driver or `--help` doesn't pay for the ledger.
_HOMES = {
    "BackendVolume": "capacity.model",
    "BaseDriver": "capacity.drivers.base",
    "CapacityInfo": "capacity.model",
    "VolumeManager": "capacity.manager",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'capacity' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
