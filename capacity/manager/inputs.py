"""Turns what callers pass in into what the operations take, before anything is changed."""

from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

from capacity import units
from capacity.errors import InvalidRequest
from capacity.flows.common.lookup import Arguments
from capacity.flows.move import MoveOptions, Progress
from capacity.ledger.volumes import NewVolume
from capacity.model import Resource
from capacity.model.checks import MAX_VALUE_CHARS, flag, optional, pairs, references, scope, whole
from capacity.plugins import did_you_mean
from capacity.rebalance.values import Plan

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
        raise InvalidRequest(
            f"unknown keyword {unknown!r}{did_you_mean(str(unknown), PlacementKeywords.__annotations__)}"
        )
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


def plan(value: object) -> Plan:
    if not isinstance(value, Plan):
        raise InvalidRequest(f"a plan is what plan_rebalance gives, not {value!r:.40}")
    return value


def description(value: object) -> str | None:
    return optional("a description", value, MAX_VALUE_CHARS)
