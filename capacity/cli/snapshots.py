"""`capacity snapshot`"""

from collections.abc import Sequence
from typing import Any

import click

from capacity import wording
from capacity.cli import formats, moves, params
from capacity.cli.formats import NOTHING
from capacity.cli.params import NAME, Pairs
from capacity.cli.screen import Screen
from capacity.cli.session import Group, Session
from capacity.cli.volume_views import details, former, named, placed
from capacity.model import Snapshot

snapshot = Group(
    "snapshot",
    help="Take, change and delete snapshots.",
    epilog="A SNAPSHOT or VOLUME is an id or a name. See also `volume revert` and `volume create --snapshot`.",
)

_snapshot = params.together(
    click.argument("snapshot", type=NAME),
    click.option("--tenant", type=params.TENANT, help="Look only among this tenant's snapshots."),
)


@snapshot.command()
@params.volume
@click.argument("name", type=params.NAME_OR_EMPTY, required=False)
@click.option("--description", type=params.TEXT, help="Any text.")
@params.metadata
@click.option("--id", "snapshot_id", type=params.UUID, help="Its id. Repeating the command then takes no second one.")
@params.for_tenant
def create(session: Session, metadata: Pairs, **request: Any) -> None:
    """Keep a volume's data as it is now.

    It counts at the volume's whole size on the volume's pool, since that is what it can come to need.
    """
    checked = params.mapping("metadata", metadata)
    with moves.progress_bar(session.err, "copy") as progress:
        made = session.manager.create_snapshot(metadata=checked, progress=progress, **request)
    session.show(made, f"Created snapshot {named(made)}: {placed(made)}.")


@snapshot.command("list")
@click.argument("volume", type=NAME, required=False)
@click.option("--tenant", type=params.TENANT, help="Only this tenant's.")
def list_(session: Session, volume: str | None, tenant: str | None) -> None:
    """List the snapshots of one volume or of all, oldest first."""
    session.show(session.manager.list_snapshots(volume, tenant=tenant), _table)


@snapshot.command()
@_snapshot
def show(session: Session, snapshot: str, tenant: str | None) -> None:
    """Show all that is on record of a snapshot."""
    session.show(session.manager.get_snapshot(snapshot, tenant=tenant), details)


@snapshot.command("set")
@_snapshot
@params.edits
def set_(
    session: Session, snapshot: str, tenant: str | None, metadata: Pairs, unset: tuple[str, ...], **texts: str | None
) -> None:
    """Change a snapshot's name, description or metadata."""
    params.require_some(**texts, metadata=metadata, unset=unset)
    changes = params.mapping("metadata", metadata, unset)
    session.show(session.manager.update_snapshot(snapshot, tenant=tenant, metadata=changes, **texts), details)


@snapshot.command()
@_snapshot
def delete(session: Session, snapshot: str, tenant: str | None) -> None:
    """Delete a snapshot for good. Its clones stay."""
    found = session.manager.get_snapshot(snapshot, tenant=tenant)
    session.manager.delete_snapshot(found)
    session.show(former(found), f"Deleted snapshot {named(found)}{f': {placed(found)}' if found.pool else ''}.")


def _table(screen: Screen, snapshots: Sequence[Snapshot]) -> None:
    if not snapshots:
        screen.say("No snapshots.")
        return
    rows = [
        (
            *(each.id, each.name or NOTHING, wording.size(each.size_gb), formats.state(each.status)),
            *(each.pool or NOTHING, each.volume_id, formats.when(each.created_at)),
        )
        for each in snapshots
    ]
    screen.table(("ID", "NAME", ">SIZE", "STATUS", "POOL", "VOLUME", "TAKEN"), rows)
