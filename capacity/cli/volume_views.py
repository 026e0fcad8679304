"""How the commands show volumes and snapshots."""

from collections.abc import Mapping, Sequence
from typing import Any

from capacity import wording
from capacity.cli import formats
from capacity.cli.formats import NOTHING
from capacity.cli.screen import Cell, Screen
from capacity.model import Adoption, Affinities, Attachment, Event, Snapshot, Volume


def named(volume: Volume) -> str:
    return f"{volume.name} ({volume.id})" if volume.name else volume.id


def placed(volume: Volume) -> str:
    return f"{wording.size(volume.size_gb)} on {volume.pool}"


def former(volume: Volume) -> dict[str, Any]:
    """What stays true of a volume that is no longer on record."""
    return {name: getattr(volume, name) for name in ("id", "name", "tenant", "size_gb", "pool", "backend_name")}


def attached(screen: Screen, volume: Volume) -> None:
    screen.say(f"Volume {named(volume)} is attached to {', '.join(volume.attachments) or 'nothing'}.")


def table(screen: Screen, volumes: Sequence[Volume]) -> None:
    if not volumes:
        screen.say("No volumes.")
        return
    columns: dict[str, list[Cell]] = {
        "ID": [each.id for each in volumes],
        "NAME": [each.name or NOTHING for each in volumes],
        ">SIZE": [wording.size(each.size_gb) for each in volumes],
        "STATUS": [formats.state(each.status) for each in volumes],
        "POOL": [each.pool or NOTHING for each in volumes],
    }
    if any(each.written_gb is not None for each in volumes):
        columns[">WRITTEN"] = [
            NOTHING if each.written_gb is None else wording.amount(each.written_gb) for each in volumes
        ]
    if any(each.tenant != "default" or each.volume_type for each in volumes):
        columns["TENANT"] = [each.tenant for each in volumes]
        columns["TYPE"] = [each.volume_type or NOTHING for each in volumes]
    if deleted := [formats.when(each.trashed_at) for each in volumes if each.trashed_at]:
        columns["DELETED"] = list(deleted)
    screen.table(list(columns), zip(*columns.values(), strict=True))


def history(screen: Screen, events: Sequence[Event]) -> None:
    if not events:
        screen.say("Nothing is on record yet.")
        return
    rows = [
        (
            *(formats.when(each.time), each.action, each.actor, each.name or NOTHING),
            *(wording.size(each.size_gb) if each.size_gb else NOTHING, each.pool or NOTHING),
        )
        for each in events
    ]
    screen.table(("TIME", "ACTION", "BY", "NAME", ">SIZE", "POOL"), rows, dict(enumerate(e.detail for e in events)))


def _written(volume: Volume) -> str | None:
    if volume.written_gb is None or volume.measured_at is None:
        return None
    return f"{wording.amount(volume.written_gb)}, at {formats.when(volume.measured_at)}"


def _held(each: Attachment) -> str:
    return each.holder + (f" on {each.host}" if each.host else "") + (", exclusively" if each.exclusive else "")


def details(
    screen: Screen,
    volume: Volume,
    holders: Sequence[Attachment] = (),
    affinity: Affinities | None = None,
    connection_info: Mapping[str, Any] | None = None,
    why_there: str | None = None,
) -> None:
    screen.fields(
        [
            ("id", volume.id),
            ("name", volume.name),
            ("description", volume.description),
            ("snapshot of", volume.volume_id if isinstance(volume, Snapshot) else None),
            ("size", wording.size(volume.size_gb)),
            ("written", _written(volume)),
            ("status", formats.state(volume.status)),
            ("protected", "yes" if volume.protected else None),
            ("bootable", "yes" if volume.bootable else None),
            ("read-only", "yes" if volume.readonly else None),
            ("made from", volume.snapshot_id or volume.source_volume_id),
            ("causes", list(volume.causes)),
            ("attached to", list(map(_held, holders)) or list(volume.attachments)),
            ("same pool as", list(affinity.same_pool_as) if affinity else None),
            ("different pool from", list(affinity.different_pool_from) if affinity else None),
            ("tenant", volume.tenant),
            ("type", volume.volume_type),
            ("pool", volume.pool),
            ("why there", why_there),
            ("zone", volume.availability_zone),
            ("backend name", volume.backend_name),
            ("location", volume.location),
            ("connection", formats.pairs(connection_info or {})),
            ("metadata", formats.pairs(volume.metadata)),
            ("created", formats.when(volume.created_at)),
            ("updated", formats.when(volume.updated_at)),
        ]
    )


def adoptions(screen: Screen, results: Sequence[Adoption]) -> None:
    if not results:
        screen.say("Nothing to adopt: all that the pool holds is on record.")
        return
    rows = [
        (each.backend_name, formats.state("adopted"), wording.size(each.volume.size_gb), each.volume.id)
        if each.volume
        else (each.backend_name, formats.state("failed"), NOTHING, NOTHING)
        for each in results
    ]
    screen.table(("BACKEND NAME", "OUTCOME", ">SIZE", "ID"), rows, dict(enumerate(each.error for each in results)))
