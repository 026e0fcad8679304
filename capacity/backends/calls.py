"""The driver methods that the core calls, with their types. Local and remote calls both go by this table."""

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar

import orjson

from capacity.drivers.base import BaseDriver
from capacity.errors import BackendError
from capacity.model import BackendVolume

P = ParamSpec("P")
R = TypeVar("R")


@dataclass(eq=False, repr=False)
class Call(Generic[P, R]):
    method: Callable[Concatenate[BaseDriver, P], R]
    #: Checks a driver's result, and puts it into a form that the ledger and the bus can carry.
    checked: Callable[[Any], Any] = lambda result: result
    #: It may go to a second agent while a first, gone silent, could still make it. A late one must do no harm.
    repeatable: bool = True

    @property
    def name(self) -> str:
        return self.method.__name__


def _location(result: object) -> Any:
    """As the ledger will hand it back: JSON as it is, and anything else as text."""
    return orjson.loads(orjson.dumps(result, default=lambda it: os.fsdecode(it) if isinstance(it, bytes) else str(it)))


def _listing(result: Iterable[object]) -> list[object]:
    listed = list(result)
    for each in listed:
        if not isinstance(each, BackendVolume):
            raise BackendError(f"list_volumes must give BackendVolume records, not {each!r:.60}")
    return listed


def _found(result: object) -> object:
    if not isinstance(result, BackendVolume | None):
        raise BackendError(f"find_volume must give a BackendVolume record or None, not {result!r:.60}")
    return result


def _sizes(result: Mapping[str, object]) -> dict[str, object]:
    for size_bytes in result.values():
        if type(size_bytes) is not int or size_bytes < 0:
            raise BackendError(f"measure_volumes must give whole numbers of bytes, not {size_bytes!r:.60}")
    return dict(result)


CREATE = Call(BaseDriver.create_volume, _location)
DELETE = Call(BaseDriver.delete_volume, lambda kept: kept is True)
EXTEND = Call(BaseDriver.extend_volume)
ADOPT = Call(BaseDriver.adopt_volume, _location, repeatable=False)
SNAPSHOT = Call(BaseDriver.snapshot_volume, _location)
CLONE = Call(BaseDriver.clone_volume, _location)
REVERT = Call(BaseDriver.revert_volume, bool, repeatable=False)
IS_IN_USE = Call(BaseDriver.is_in_use)
CONNECTION_INFO = Call(BaseDriver.connection_info, dict)
CONNECT = Call(BaseDriver.connect_volume, dict, repeatable=False)
DISCONNECT = Call(BaseDriver.disconnect_volume, repeatable=False)
PREALLOCATE = Call(BaseDriver.preallocate_volume)
LIST = Call(BaseDriver.list_volumes, _listing)
FIND = Call(BaseDriver.find_volume, _found)
MEASURE = Call(BaseDriver.measure_volumes, _sizes)
OPEN = Call(BaseDriver.open_volume)
FENCE = Call(BaseDriver.fence_volume)

BY_NAME: dict[str, Call[Any, Any]] = {each.name: each for each in list(globals().values()) if isinstance(each, Call)}
