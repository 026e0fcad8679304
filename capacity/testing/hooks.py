"""What a driver's author gives the kit, for the checks that the driver's own methods can't set up."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from capacity.drivers.base import BaseDriver
from capacity.model import BackendVolume


@dataclass(frozen=True)
class Hooks:
    """The kit does without the first three where volumes are files in one of the driver's folders."""

    #: Has the volume open for the length of the context, as a guest would.
    hold_open: Callable[[BackendVolume], AbstractContextManager[object]] | None = None
    #: Connects as a guest would, by the connection info, writes these bytes at the start, and disconnects.
    write: Callable[[BackendVolume, bytes], object] | None = None
    #: Makes the storage unreachable for the length of the context. The driver's calls must end meanwhile.
    cut_off: Callable[[], AbstractContextManager[object]] | None = None
    #: Drivers of other pools, set up, best on the same disks. The kit only reads them.
    neighbours: Sequence[BaseDriver] = ()
    #: For `connect_volume`: those of two hosts that the kit may map its own volumes to.
    connectors: Sequence[Mapping[str, Any]] = ()
    #: Whether the storage has the volume mapped to that connector's host.
    is_mapped: Callable[[BackendVolume, Mapping[str, Any]], bool] | None = None
