"""`capacity volume`"""

from contextlib import suppress
from typing import Any

import click

from capacity import wording
from capacity.cli import data, moves, params, volume_views
from capacity.cli.params import NAME, Pairs
from capacity.cli.session import Exit, Group, Session
from capacity.cli.volume_views import former, named, placed
from capacity.errors import BackendError, OutcomeUnknown
from capacity.model import Status

volume = Group("volume", help="Create, change, move and delete volumes.", epilog="A VOLUME is an id or a name.")

_MEASURE_S = 3

_force = click.option(
    "--force", is_flag=True, help="You know that no unanswered delete or revert of it can still land."
)


@volume.command()
@click.argument("name", type=params.NAME_OR_EMPTY, required=False)
@params.content
@params.placement
@params.for_tenant
@click.option("--description", type=params.TEXT, help="Any text.")
@params.metadata
@click.option("--id", "volume_id", type=params.UUID, help="Its id. Repeating the command then makes no second volume.")
@click.option("--claim", type=NAME, metavar="ID", help="Use the space that this claim holds.")
def create(session: Session, metadata: Pairs, **request: Any) -> None:
    """Create a volume on the best pool that has room.

    It is empty, or has the data of a snapshot, another volume or an image.
    """
    params.require_content(request)
    checked = params.mapping("metadata", metadata)
    with moves.progress_bar(session.err, "copy") as progress:
        made = session.manager.create_volume(metadata=checked, progress=progress, **request)
    session.show(made, f"Created {named(made)}: {placed(made)}.")


@volume.command("list")
@click.option("--tenant", type=params.TENANT, help="Only this tenant's.")
@click.option("--pool", type=NAME, help="Only those on this pool or backend.")
@click.option("--status", type=click.Choice(list(map(str, Status))), metavar="STATUS", help=f"{', '.join(Status)}.")
@click.option("--name", type=NAME, help="Only those of this name.")
@click.option("--metadata", type=params.PAIR, multiple=True, help="Only those with this pair. Repeatable.")
@click.option("--holder", type=NAME, help="Only those attached to this holder.")
@click.option("--limit", type=params.COUNT, metavar="N", help="At most so many.")
@click.option("--marker", type=params.UUID, help="Go on after the volume with this id.")
def list_(session: Session, metadata: Pairs, **filters: Any) -> None:
    """List volumes, oldest first."""
    checked = params.mapping("metadata", metadata)
    session.show(session.manager.list_volumes(metadata=checked, **filters), volume_views.table)


@volume.command()
@params.volume
@click.option("--connection-info", is_flag=True, help="Also ask its backend how to connect to it.")
@click.option("--holder", type=NAME, help="How this holder connects to it. The answer may hold a secret.")
def show(session: Session, volume: str, tenant: str | None, connection_info: bool, holder: str | None) -> None:
    """Show all that is on record of a volume."""
    manager = session.manager
    found = manager.get_volume(volume, tenant=tenant)
    # The last figure will do where the backend is away, or slow.
    with suppress(BackendError, OutcomeUnknown):
        found = manager.measure_volume(found, timeout_s=_MEASURE_S)
    more: dict[str, Any] = {"holders": manager.list_attachments(found), "affinity": manager.get_affinity(found)}
    more["why_there"] = manager.browser.why_there(found)
    if connection_info or holder:
        more["connection_info"] = manager.connection_info(found, holder=holder)
    session.show(data.attributes(found) | more, lambda screen, _: volume_views.details(screen, found, **more))


@volume.command()
@params.volume
def history(session: Session, volume: str, tenant: str | None) -> None:
    """Say who did what to a volume, and when.

    It works for one that has been deleted too.
    """
    session.show(session.manager.volume_history(volume, tenant=tenant), volume_views.history)


@volume.command("set")
@params.volume
@params.edits
@click.option("--type", "volume_type", type=NAME, help="Its new type. It is moved if its pool doesn't suit that.")
@click.option("--protect", is_flag=True, help="Keep it from being deleted or reverted.")
@click.option("--unprotect", is_flag=True, help="Allow that again.")
@moves.options
def set_(
    session: Session,
    volume: str,
    tenant: str | None,
    metadata: Pairs,
    unset: tuple[str, ...],
    name: str | None,
    description: str | None,
    volume_type: str | None,
    protect: bool,
    unprotect: bool,
    **how: Any,
) -> None:
    """Change a volume's name, description, metadata, type or protection."""
    if protect and unprotect:
        raise click.UsageError("Give either --protect or --unprotect.")
    protected = protect if protect or unprotect else None
    params.require_some(
        name=name, description=description, metadata=metadata, unset=unset, type=volume_type, protect=protected
    )
    changes = params.mapping("metadata", metadata, unset)
    found = session.manager.get_volume(volume, tenant=tenant)
    # First, since it is the likeliest to be refused.
    if volume_type:
        with moves.progress_bar(session.err) as progress:
            session.manager.retype_volume(found, volume_type, progress=progress, **how)
    changed = session.manager.update_volume(
        found, name=name, description=description, metadata=changes, protected=protected
    )
    session.show(changed, volume_views.details)


@volume.command()
@params.size
@params.volume
def extend(session: Session, volume: str, tenant: str | None, size_gb: float) -> None:
    """Grow a volume to a new size, on the pool where it is."""
    grown = session.manager.extend_volume(volume, size_gb, tenant=tenant)
    session.show(grown, f"Volume {named(grown)} has {placed(grown)}.")


@volume.command()
@params.volume
@click.argument("snapshot", type=NAME)
@click.option("--assume-idle", is_flag=True, help="Revert it even if its driver can't tell whether it is open.")
def revert(session: Session, volume: str, snapshot: str, **how: Any) -> None:
    """Give a volume the data of one of its snapshots.

    What it holds now is lost. All its snapshots stay. One that is attached or open is refused.
    """
    with moves.progress_bar(session.err, "copy") as progress:
        reverted = session.manager.revert_volume(volume, snapshot, progress=progress, **how)
    session.show(reverted, f"Reverted {named(reverted)} to {snapshot}.")


@volume.command()
@params.volume
@click.option("--cascade", is_flag=True, help="Its snapshots too.")
def delete(session: Session, volume: str, tenant: str | None, cascade: bool) -> None:
    """Delete a volume and its data, or put it in the trash if delete_retention is set.

    One that is attached, open or protected is refused, and so is one with snapshots, but for --cascade.
    """
    found = session.manager.get_volume(volume, tenant=tenant)
    session.manager.delete_volume(found, cascade=cascade, tenant=tenant)
    text = f"Deleted {named(found)}{f': {placed(found)}' if found.pool else ''}."
    trash = session.manager.list_volumes(status=Status.TRASHED, tenant=found.tenant, name=found.name)
    if trashed := any(each.id == found.id for each in trash):
        text += f" It is in the trash: `capacity volume undelete {found.id}` brings it back."
    session.show(former(found) | {"trashed": trashed}, text)


@volume.command()
@params.volume
def undelete(session: Session, volume: str, tenant: str | None) -> None:
    """Take a volume out of the trash, with its snapshots.

    `volume list --status trashed` shows what is there.
    """
    back = session.manager.undelete_volume(volume, tenant=tenant)
    session.show(back, f"Undeleted {named(back)}: {placed(back)}.")


@volume.command()
@params.volume
def purge(session: Session, volume: str, tenant: str | None) -> None:
    """Delete a volume that is in the trash for good, with its snapshots."""
    gone = session.manager.purge_volume(volume, tenant=tenant)
    session.show(former(gone), f"Purged {named(gone)}: {placed(gone)}.")


@volume.command()
@params.volume
@click.argument("pool", type=NAME, required=False)
@moves.options
def move(session: Session, volume: str, tenant: str | None, pool: str | None, **how: Any) -> None:
    """Move a volume to POOL, or to the best other pool.

    The copy is verified before the original is deleted. One that is attached is mirrored by the hypervisor, if set.
    """
    found = session.manager.get_volume(volume, tenant=tenant)
    with moves.progress_bar(session.err) as progress:
        moved = session.manager.move_volume(found, pool, progress=progress, **how)
    stayed = f"Volume {named(moved)} is on {moved.pool} already."
    session.show(moved, stayed if moved.pool == found.pool else f"Moved {named(moved)} to {moved.pool}.")


@volume.command()
@params.volume
@click.argument("to_tenant", type=params.TENANT)
def transfer(session: Session, volume: str, tenant: str | None, to_tenant: str) -> None:
    """Give a volume and its snapshots to another tenant.

    An offer that was made of it through the API is withdrawn.
    """
    given = session.manager.transfer_volume(volume, to_tenant, tenant=tenant)
    session.show(given, f"Volume {named(given)} is tenant {given.tenant}'s.")


@volume.command()
@click.argument("pool", type=NAME)
@click.argument("backend_name", type=NAME, required=False)
@click.option("--all", "everything", is_flag=True, help="Every volume on the pool that is not on record.")
@click.option("--name", type=NAME, help="Its name. The default is BACKEND_NAME.")
@click.option("--tenant", type=params.TENANT, help="Whose it is. The default is the one in its tags, or `default`.")
@click.option("--type", "volume_type", type=NAME, help="The volume type.")
@params.metadata
def adopt(
    session: Session,
    pool: str,
    backend_name: str | None,
    everything: bool,
    name: str | None,
    metadata: Pairs,
    **owner: Any,
) -> Exit:
    """Put a volume that is already on a pool on record.

    BACKEND_NAME is what the backend calls it. Its data is not touched. A volume on record that was moved, resized or
    retagged without this ledger is put right, and keeps its id and name.
    """
    if everything == (backend_name is not None):
        raise click.UsageError("Give either BACKEND_NAME or --all.")
    if backend_name is not None:
        checked = params.mapping("metadata", metadata)
        adopted = session.manager.adopt_volume(pool, backend_name, name=name, metadata=checked, **owner)
        session.show(adopted, f"Adopted {named(adopted)}: {placed(adopted)}.")
        return Exit.DONE
    if name or metadata:
        raise click.UsageError("--name and --metadata are for one volume, and don't go with --all.")
    results = session.manager.adopt_all(pool, **owner)
    session.show(results, volume_views.adoptions)
    return Exit.FAILED if any(each.error for each in results) else Exit.DONE


@volume.command()
@params.volume
@click.argument("pool", type=NAME)
@click.argument("backend_name", type=NAME)
@_force
def keep(session: Session, volume: str, tenant: str | None, pool: str, backend_name: str, force: bool) -> None:
    """Keep one copy of a volume, and delete its others.

    For where `capacity audit` finds several. BACKEND_NAME on POOL is the one that stays.
    """
    kept = session.manager.keep_copy(volume, pool, backend_name, tenant=tenant, force=force)
    session.show(kept, f"Volume {named(kept)} is now {kept.backend_name}: {placed(kept)}.")


@volume.command()
@params.volume
@_force
def forget(session: Session, volume: str, tenant: str | None, force: bool) -> None:
    """Take a volume and its snapshots off the record, and leave their data."""
    found = session.manager.forget_volume(volume, tenant=tenant, force=force)
    left = f" {found.backend_name} on {found.pool} was not touched." if found.pool else ""
    session.show(former(found), f"Forgot {named(found)}.{left}")


@volume.command()
@params.volume
@click.argument("holder", type=NAME)
@click.option("--exclusive", is_flag=True, help="Let it have no other holder.")
@click.option("--host", type=params.LABEL, help="Where HOLDER runs.")
@click.option("--connector", type=params.JSON_OBJECT, help="What its driver needs to map it to that host.")
def attach(session: Session, volume: str, holder: str, **how: Any) -> None:
    """Mark a volume as in use by HOLDER, such as a VM's name.

    It can't be deleted until every holder has detached, and moves only under its running VM.
    """
    session.show(session.manager.attach_volume(volume, holder, **how), volume_views.attached)


@volume.command()
@params.volume
@click.argument("holder", type=NAME)
def detach(session: Session, volume: str, tenant: str | None, holder: str) -> None:
    """Remove HOLDER's mark from a volume, and any mapping that only it needed."""
    session.show(session.manager.detach_volume(volume, holder, tenant=tenant), volume_views.attached)


@volume.command()
@params.volume
@click.argument("other", type=NAME, required=False)
def untie(session: Session, volume: str, tenant: str | None, other: str | None) -> None:
    """Remove a volume's --same-pool-as and --different-pool-from rules.

    With OTHER, only the rule between those two volumes.
    """
    found = session.manager.get_volume(volume, tenant=tenant)
    before, left = session.manager.get_affinity(found), session.manager.remove_affinity(found, other)
    had, has = (len(each.same_pool_as) + len(each.different_pool_from) for each in (before, left))
    session.show(left, f"Removed {wording.count(had - has, 'rule')}. Volume {named(found)} has {has} left.")
