"""`capacity type` and `capacity quota`"""

from collections.abc import Sequence
from typing import Any

import click

from capacity import wording
from capacity.cli import formats, params
from capacity.cli.params import NAME, Pairs
from capacity.cli.screen import Screen
from capacity.cli.session import Group, Session
from capacity.model import Quota, VolumeType

type_ = Group("type", help="Manage volume types: named sets of extra specs.")
quota = Group("quota", help="Limit what a tenant may hold.")

_contents = params.together(
    click.option("--spec", type=params.PAIR, multiple=True, help="An extra spec, such as tier=gold. Repeatable."),
    click.option("--description", type=params.TEXT, help="Any text."),
)


@type_.command()
@click.argument("name", type=params.LABEL)
@_contents
def create(session: Session, name: str, spec: Pairs, description: str | None) -> None:
    """Create a volume type."""
    specs = _specs(spec)
    session.show(session.manager.create_type(name, specs, description=description), _type)


@type_.command("set")
@click.argument("name", type=NAME)
@_contents
@click.option("--unset", type=NAME, metavar="KEY", multiple=True, help="Remove this extra spec. Repeatable.")
def set_type(session: Session, name: str, spec: Pairs, description: str | None, unset: tuple[str, ...]) -> None:
    """Change a type's extra specs or description.

    Existing volumes keep the specs that they were made with.
    """
    params.require_some(spec=spec, unset=unset, description=description)
    specs = _specs(spec, unset)
    session.show(session.manager.update_type(name, specs, description=description), _type)


@type_.command("list")
def list_(session: Session) -> None:
    """List the volume types."""
    session.show(session.manager.list_types(), _types)


@type_.command()
@click.argument("name", type=NAME)
def delete(session: Session, name: str) -> None:
    """Delete a volume type."""
    found = session.manager.get_type(name)
    session.manager.delete_type(found.id)
    session.show(found, f"Deleted the type {found.name}.")


@quota.command("set")
@click.argument("tenant", type=params.TENANT, required=False)
@click.option("--default", is_flag=True, help="For every tenant that has not been given that limit.")
@click.option("--gb", type=params.QUOTA_GB, help="The most that its volumes and snapshots may add up to, or `none`.")
@click.option("--volumes", type=params.QUOTA_COUNT, help="The most volumes that it may have, or `none`.")
@click.option("--snapshots", type=params.QUOTA_COUNT, help="The most snapshots that it may have, or `none`.")
def set_quota(session: Session, tenant: str | None, default: bool, **limits: Any) -> None:
    """Set or lift a tenant's limits, or the default ones.

    A limit below its present use only stops growth.
    """
    if default == (tenant is not None):
        raise click.UsageError("Give either TENANT or --default.")
    params.require_some(**limits)
    if tenant is None:
        session.show(session.manager.set_default_quota(**limits), _default)
    else:
        session.show(session.manager.set_quota(tenant, **limits), _quota)


@quota.command()
@click.argument("tenant", type=params.TENANT)
def reset(session: Session, tenant: str) -> None:
    """Drop a tenant's own limits, so that the default applies."""
    session.show(session.manager.reset_quota(tenant), _quota)


@quota.command()
@click.argument("tenant", type=params.TENANT, required=False)
@click.option("--default", is_flag=True, help="The limits of a tenant that has been given none.")
def show(session: Session, tenant: str | None, default: bool) -> None:
    """Show the limits and use of one tenant, or of all."""
    if default and tenant is not None:
        raise click.UsageError("Give either TENANT or --default.")
    if default:
        session.show(session.manager.get_default_quota(), _default)
    elif tenant is None:
        session.show(session.manager.list_quotas(), _quotas)
    else:
        session.show(session.manager.get_quota(tenant), _quota)


def _specs(given: Pairs, removed: Sequence[str] = ()) -> dict[str, Any]:
    from capacity.scheduler import extra_specs

    changes = params.mapping("extra specs", given, removed)
    extra_specs.check(dict(given))
    return changes


def _type(screen: Screen, kind: VolumeType) -> None:
    specs = formats.pairs(kind.extra_specs) or "none"
    fields = [("name", kind.name), ("id", kind.id), ("description", kind.description), ("extra specs", specs)]
    screen.fields([*fields, ("private to", None if kind.tenants is None else list(kind.tenants) or "no tenant")])


def _types(screen: Screen, kinds: Sequence[VolumeType]) -> None:
    if not kinds:
        screen.say("No volume types.")
    for number, kind in enumerate(kinds):
        if number:
            screen.say()
        _type(screen, kind)


def _quota(screen: Screen, one: Quota) -> None:
    _quotas(screen, [one])


def _quotas(screen: Screen, quotas: Sequence[Quota]) -> None:
    if not quotas:
        screen.say("No tenant has a limit or a volume.")
        return
    rows = [(each.tenant, *(cell for pair in wording.quota_figures(each).values() for cell in pair)) for each in quotas]
    screen.table(("TENANT", ">GB", ">GB LIMIT", ">VOLUMES", ">VOLUME LIMIT", ">SNAPSHOTS", ">SNAPSHOT LIMIT"), rows)


def _default(screen: Screen, default: Quota) -> None:
    screen.say("The limits of each tenant that has not been given its own:")
    screen.fields([(name, limit) for name, (_, limit) in wording.quota_figures(default).items()], indent=2)
