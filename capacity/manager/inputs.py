"""Checks what callers pass in, before anything is changed."""

import uuid
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypedDict

from capacity import units
from capacity.errors import InvalidRequest
from capacity.flows.common.lookup import Arguments
from capacity.flows.move import MoveOptions, Progress
from capacity.ledger.volumes import MAX_METADATA_KEYS, NewVolume
from capacity.model import Resource
from capacity.model.text import MAX_NAME_CHARS, tenant, text
from capacity.plugins import nearest

MAX_VALUE_CHARS = 1024
MAX_LISTED = 1000
MAX_CLAIMS = 1000
#: As a quota, no limit.
UNLIMITED = -1


class PlacementKeywords(TypedDict, total=False):
    """The keywords that `create_volume`, `claim` and `explain` share."""

    volume_type: str | None
    tenant: str | None
    #: Names or globs, of pools or backends.
    pools: Sequence[str] | str | None
    #: That host's pools, and the shared ones.
    host: str | None
    availability_zone: str | None
    #: The tenant's volumes, by id or name.
    same_pool_as: Any
    different_pool_from: Any


def arguments(size_gb: object, keywords: Mapping[str, Any]) -> Arguments:
    for unknown in keywords.keys() - PlacementKeywords.__optional_keys__:
        raise InvalidRequest(f"unknown keyword {unknown!r}{nearest(str(unknown), PlacementKeywords.__annotations__)}")
    pools = None if keywords.get("pools") is None else references("pools", keywords["pools"])
    if pools == ():
        raise InvalidRequest("pools names no pool; leave it out to allow all")
    return Arguments(
        units.volume_bytes(size_gb),
        scope(keywords.get("tenant")),
        optional("a volume type", keywords.get("volume_type")),
        pools,
        optional("a host", keywords.get("host")),
        optional("an availability zone", keywords.get("availability_zone")),
        references("same_pool_as", keywords.get("same_pool_as")),
        references("different_pool_from", keywords.get("different_pool_from")),
    )


def batch(size_gb: object, count: int, keywords: Mapping[str, Any]) -> list[Arguments]:
    """The arguments of each claim that one call asks for."""
    listed = size_gb if isinstance(size_gb, list | tuple) else [size_gb]
    if not 0 < whole("count", count, 1, MAX_CLAIMS) * len(listed) <= MAX_CLAIMS:
        raise InvalidRequest(f"one call can take 1 to {MAX_CLAIMS} claims")
    found = []
    for each in listed:
        own = {**keywords, **each} if isinstance(each, Mapping) else {**keywords, "size_gb": each}
        found += [arguments(own.pop("size_gb", None), own)] * count
    return found


def new_volume(name: object, about: object, metadata: object) -> NewVolume:
    return NewVolume("", optional("a name", name), description(about), pairs("metadata", metadata))


def move_options(assume_idle: bool, rate_limit_mb: float | None, progress: Progress | None) -> MoveOptions:
    if rate_limit_mb is not None and (units.exact(rate_limit_mb) is None or rate_limit_mb <= 0):
        raise InvalidRequest(f"a rate limit must be a number of MB a second above 0, not {rate_limit_mb!r:.40}")
    if progress is not None and not callable(progress):
        raise InvalidRequest(f"progress must be a function, not {progress!r:.40}")
    return MoveOptions(flag("assume_idle", assume_idle), rate_limit_mb, progress)


def quota_limits(gb: float | None, volumes: int | None) -> dict[Resource, int | None]:
    limits: dict[Resource, int | None] = {}
    if gb is not None:
        size = units.exact(gb)
        if size is None or not (size == UNLIMITED or 0 <= size * units.GIB <= units.MAX_POOL_BYTES):
            raise InvalidRequest(f"a quota must be a number of GB from 0 up, or -1 for none, not {gb!r:.40}")
        limits[Resource.TENANT_SPACE] = None if size == UNLIMITED else units.round_up(int(size * units.GIB), units.MIB)
    if volumes is not None:
        count = whole("a quota of volumes", volumes, UNLIMITED, 10**12)
        limits[Resource.TENANT_COUNT] = None if count == UNLIMITED else count
    return limits


def description(value: object) -> str | None:
    return optional("a description", value, MAX_VALUE_CHARS)


def optional(what: str, value: object, longest: int = MAX_NAME_CHARS) -> str | None:
    """Empty text is none."""
    return None if value is None or value == "" else text(what, value, longest)


def scope(value: object) -> str | None:
    """The tenant whose records a call may see. None is all, but empty text never is."""
    return None if value is None else tenant(value)


def reference(what: str, value: object) -> str:
    """An id or name, given as such or as the record itself."""
    found = getattr(value, "id", value)
    return text(what, str(found) if isinstance(found, uuid.UUID) else found)


def references(what: str, values: object) -> tuple[str, ...]:
    """None, one, or a list."""
    if values is None:
        return ()
    listed = (
        list(values) if isinstance(values, Iterable) and not isinstance(values, str | bytes | Mapping) else [values]
    )
    if len(listed) > MAX_LISTED:
        raise InvalidRequest(f"{what} can list at most {MAX_LISTED}")
    return tuple(dict.fromkeys(reference(f"each of {what}", value) for value in listed))


def volume_id(value: object) -> str:
    try:
        return str(uuid.UUID(str(value)))
    except ValueError:
        raise InvalidRequest(f"a volume id must be a UUID, not {value!r:.60}") from None


def pairs(what: str, values: object, removals: bool = False) -> dict[str, Any]:
    """Metadata or extra specs. With `removals`, a value may be None."""
    if values is None:
        return {}
    if not isinstance(values, Mapping) or len(values) > MAX_METADATA_KEYS * (1 + removals):
        raise InvalidRequest(f"{what} must be a mapping of at most {MAX_METADATA_KEYS} keys")
    return {
        text(f"a key of {what}", key): None
        if value is None and removals
        else text(f"a value of {what}", value, MAX_VALUE_CHARS, may_be_empty=True)
        for key, value in values.items()
    }


def flag(what: str, value: object) -> bool:
    """Text like "no" would count as true."""
    if not isinstance(value, bool):
        raise InvalidRequest(f"{what} must be True or False, not {value!r:.40}")
    return value


def whole(what: str, value: object, least: int, most: int) -> int:
    if type(value) is not int or not least <= value <= most:
        raise InvalidRequest(f"{what} must be a whole number from {least} to {most}, not {value!r:.40}")
    return value
