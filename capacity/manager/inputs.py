"""Turns what callers pass in into what the operations take, before anything is changed."""

import json
import os
import uuid
from collections.abc import Collection, Mapping, Sequence
from typing import Any, TypedDict

from capacity import units
from capacity.errors import InvalidRequest
from capacity.flows.common.lookup import Arguments
from capacity.flows.common.targets import MoveOptions
from capacity.ledger.volume_pages import SORT_KEYS, Window
from capacity.ledger.volumes import NewVolume
from capacity.model import Attachment, Resource, Snapshot, Status, Volume
from capacity.model.checks import (
    MAX_VALUE_CHARS,
    flag,
    label,
    optional,
    pairs,
    reference,
    references,
    scope,
    sort_order,
    text,
    volume_id,
    whole,
)
from capacity.model.pool import TENANT_COUNTS
from capacity.plugins import did_you_mean
from capacity.pools.copier import Progress
from capacity.rebalance.values import Plan

MAX_CLAIMS = 1000
MAX_CONNECTOR_CHARS = 16384
#: As a quota, no limit.
UNLIMITED = -1
_SOURCES = ("snapshot", "source_volume", "image", "snapshot_of")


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


class CreateKeywords(PlacementKeywords, total=False):
    """Those, and where the data is to come from. With a source, `tenant` is the scope in which it is looked for."""

    snapshot: Snapshot | str | None
    source_volume: Volume | str | None
    #: A raw, qcow2 or vmdk file on this host.
    image: str | os.PathLike[str] | None
    #: For a caller without a `tenant`: whose it is to be, if not its source's tenant's.
    for_tenant: str | None


class WindowKeywords(TypedDict, total=False):
    """Which part of a list, in which order."""

    #: Keys with commas between, each with `:desc` or `:asc` after it or neither, such as "size:desc,name".
    sort: str | None
    #: The last id of the page before.
    marker: str | None
    offset: int | None
    limit: int | None


def window(keywords: Mapping[str, Any]) -> Window:
    _require_known(keywords, WindowKeywords.__optional_keys__)
    sort, offset, limit = optional("a sort order", keywords.get("sort")), keywords.get("offset"), keywords.get("limit")
    return Window(
        sort_order(sort, SORT_KEYS) if sort else (),
        optional("a marker", keywords.get("marker")),
        0 if offset is None else whole("an offset", offset, 0, 10**9),
        None if limit is None else whole("a limit", limit, 1, 10**9),
    )


def filters(tenant: object, status: object, name: object) -> dict[str, Any]:
    """Those that lists of volumes and of snapshots share."""
    if status is not None and status not in list(Status):
        raise InvalidRequest(f"a status is one of {', '.join(Status)}, not {status!r:.40}")
    named = None if name is None else text("a name", name, may_be_empty=True)
    return {"tenant": scope(tenant), "status": status, "name": named}


def _require_known(keywords: Mapping[str, Any], known: Collection[str]) -> None:
    for unknown in (word for word in keywords if word not in known):
        raise InvalidRequest(f"unknown keyword {unknown!r}{did_you_mean(str(unknown), sorted(known))}")


def arguments(
    size_gb: object, keywords: Mapping[str, Any], known: Collection[str] = PlacementKeywords.__optional_keys__
) -> Arguments:
    _require_known(keywords, known)
    sources = {word: keywords[word] for word in _SOURCES if keywords.get(word) is not None}
    if len(sources) > 1:
        raise InvalidRequest(f"a volume can have only one source, not both {' and '.join(list(sources)[:2])}")
    for_tenant = scope(keywords.get("for_tenant"))
    if for_tenant and (keywords.get("tenant") is not None or sources.keys() <= {"image"}):
        raise InvalidRequest("for_tenant is for a snapshot or clone, and for a caller without a tenant")
    pools = None if keywords.get("pools") is None else references("pools", keywords["pools"])
    if pools == ():
        raise InvalidRequest("pools names no pool; leave it out to allow all")
    return Arguments(
        0 if size_gb is None and sources else units.volume_bytes(size_gb),
        scope(keywords.get("tenant")),
        optional("a volume type", keywords.get("volume_type")),
        pools,
        optional("a host", keywords.get("host")),
        optional("an availability zone", keywords.get("availability_zone")),
        references("same_pool_as", keywords.get("same_pool_as")),
        references("different_pool_from", keywords.get("different_pool_from")),
        for_tenant=for_tenant,
        by_name=all(isinstance(value, str) for value in sources.values()),
        **{
            word: _path(value)
            if word == "image"
            else reference("a snapshot" if word == "snapshot" else "a volume", value)
            for word, value in sources.items()
        },
    )


def snapshot_arguments(volume: object, keywords: Mapping[str, Any]) -> Arguments:
    if others := [word for word, value in keywords.items() if value and word not in ("tenant", "for_tenant")]:
        raise InvalidRequest(f"a snapshot has its volume's size and pool, so it takes no {others[0]}")
    given = {word: keywords.get(word) for word in ("tenant", "for_tenant")} | {
        "snapshot_of": "" if volume is None else volume
    }
    return arguments(None, given, given)


def _path(value: object) -> str:
    if not isinstance(value, str | os.PathLike) or not (path := os.fsdecode(value)) or "\0" in path:
        raise InvalidRequest(f"an image must be the path of a file, not {value!r:.60}")
    return os.path.abspath(path)


def members(wanted: object, keywords: Mapping[str, Any]) -> list[tuple[Arguments, NewVolume]]:
    """Each volume of a set. Its own keywords go over the shared ones, but it can't leave the caller's tenant."""
    if not isinstance(wanted, list | tuple) or not 0 < len(wanted) <= MAX_CLAIMS:
        raise InvalidRequest(f"a set must be a list of 1 to {MAX_CLAIMS} volumes")
    found = []
    for number, each in enumerate(wanted, 1):
        try:
            found.append(_member(each, keywords))
        except InvalidRequest as error:
            raise InvalidRequest(f"volume {number} of the set: {error}") from None
    if len({new.id for _, new in found}) < len(found):
        raise InvalidRequest("two volumes of the set have the same volume_id")
    return found


def _member(given: object, keywords: Mapping[str, Any]) -> tuple[Arguments, NewVolume]:
    if not isinstance(given, Mapping):
        raise InvalidRequest(f"it must be a mapping with size_gb, not {given!r:.40}")
    own = {**keywords, **given}
    if keywords.get("tenant") not in (None, own.get("tenant")):
        raise InvalidRequest(f"it must be tenant {keywords['tenant']}'s")
    new = new_volume(*(own.pop(word, None) for word in ("name", "description", "metadata")))
    new = new._replace(id=new_id(own.pop("volume_id", None)))
    return arguments(own.pop("size_gb", None), own, CreateKeywords.__optional_keys__), new


def new_id(given: object) -> str:
    return str(uuid.uuid4()) if given is None else volume_id(given)


def edits(name: object, about: object) -> dict[str, Any]:
    """Of the two, those that are given. Empty text clears one."""
    new = new_volume(name, about, None)
    return {
        field: getattr(new, field) for field, given in (("name", name), ("description", about)) if given is not None
    }


def checked_progress(progress: Progress | None) -> Progress | None:
    if progress is not None and not callable(progress):
        raise InvalidRequest(f"progress must be a function, not {progress!r:.40}")
    return progress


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


def attachment(holder: object, exclusive: object, host: object, connector: object, device: object) -> Attachment:
    where = None if host is None else label("a host", host)
    return Attachment(
        text("a holder", holder),
        where,
        flag("exclusive", exclusive),
        _connector(connector),
        optional("a device", device),
    )


def _connector(value: object) -> dict[str, Any] | None:
    """As the ledger will hand it back."""
    if value is None:
        return None
    fault = InvalidRequest(f"a connector must be a mapping of JSON values, of at most {MAX_CONNECTOR_CHARS} characters")
    if not isinstance(value, Mapping):
        raise fault
    try:
        stored = json.dumps(dict(value), allow_nan=False, sort_keys=True)
    except (TypeError, ValueError, RecursionError):
        raise fault from None
    if len(stored) > MAX_CONNECTOR_CHARS:
        raise fault
    return dict(json.loads(stored))


def move_options(assume_idle: bool, rate_limit_mb: float | None, progress: Progress | None) -> MoveOptions:
    if rate_limit_mb is not None and (units.exact(rate_limit_mb) is None or rate_limit_mb <= 0):
        raise InvalidRequest(f"a rate limit must be a number of MB a second above 0, not {rate_limit_mb!r:.40}")
    return MoveOptions(flag("assume_idle", assume_idle), rate_limit_mb, checked_progress(progress))


def quota_limits(gb: float | None, volumes: int | None, snapshots: int | None) -> dict[Resource, int | None]:
    limits: dict[Resource, int | None] = {}
    if gb is not None:
        size = units.exact(gb)
        if size is None or not (size == UNLIMITED or 0 <= size * units.GIB <= units.MAX_POOL_BYTES):
            raise InvalidRequest(f"a quota must be a number of GB from 0 up, or -1 for none, not {gb!r:.40}")
        limits[Resource.TENANT_SPACE] = None if size == UNLIMITED else units.round_up(int(size * units.GIB), units.MIB)
    for resource, noun, given in zip(TENANT_COUNTS, ("volumes", "snapshots"), (volumes, snapshots), strict=True):
        if given is not None:
            count = whole(f"a quota of {noun}", given, UNLIMITED, 10**12)
            limits[resource] = None if count == UNLIMITED else count
    return limits


def plan(value: object) -> Plan:
    if not isinstance(value, Plan):
        raise InvalidRequest(f"a plan is what plan_rebalance gives, not {value!r:.40}")
    return value


def description(value: object) -> str | None:
    return optional("a description", value, MAX_VALUE_CHARS)
