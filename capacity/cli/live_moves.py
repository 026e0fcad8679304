"""`capacity move`"""

from collections.abc import Sequence
from typing import Any

import click

from capacity.cli import formats, params
from capacity.cli.params import NAME
from capacity.cli.screen import Screen
from capacity.cli.session import Group, Session
from capacity.cli.volume_views import named, placed
from capacity.model import Move

move = Group(
    "move",
    help="Begin and end a move that you mirror yourself.",
    epilog="A MOVE is an id, as `move list` shows. For a move that runs by itself, see `volume move`.",
)

_tenant = click.option("--tenant", type=params.TENANT, help="Look only among this tenant's moves.")
_idle = click.option("--assume-idle", is_flag=True, help="The other copy is closed, though its driver can't tell.")
_move = params.together(click.argument("move", type=NAME), _tenant, _idle)


@move.command()
@params.volume
@click.argument("pool", type=NAME, required=False)
@click.option("--split", is_flag=True, help="Go ahead of the volumes that it must share a pool with.")
def begin(session: Session, **request: Any) -> None:
    """Make an empty target for a volume on POOL, or on the best other pool.

    Both copies stay, and count, until `move commit` or `move abort`.
    """
    session.show(session.manager.begin_move(**request), _details)


@move.command("list")
@_tenant
def list_(session: Session, tenant: str | None) -> None:
    """List the moves that wait for a commit or an abort."""
    session.show(session.manager.list_moves(tenant=tenant), _table)


@move.command()
@_move
@click.option("--force", is_flag=True, help="Even if the target seems to lack the data, or the source's pool is down.")
def commit(session: Session, **request: Any) -> None:
    """Make a move's target the volume, and delete the source.

    It is refused while the source is open.
    """
    moved = session.manager.commit_move(**request)
    session.show(moved, f"Volume {named(moved)} has {placed(moved)}.")


@move.command()
@_move
@click.option("--force", is_flag=True, help="Even if a pool or the hypervisor is down. The target is then kept.")
def abort(session: Session, move: str, **how: Any) -> None:
    """Delete a move's target, and leave the volume where it was.

    It is refused while the target is open.
    """
    session.manager.abort_move(move, **how)
    session.show({"id": move}, f"Aborted move {move}.")


def _details(screen: Screen, begun: Move) -> None:
    fields = [("id", begun.id), ("volume", begun.volume_id), ("from", begun.source), ("to", begun.target)]
    screen.fields([*fields, ("connection", formats.pairs(begun.connection_info))])


def _table(screen: Screen, moves: Sequence[Move]) -> None:
    if not moves:
        screen.say("No moves.")
        return
    rows = [(each.id, each.volume_id, each.source, each.target, each.state) for each in moves]
    screen.table(("ID", "VOLUME", "FROM", "TO", "STATE"), rows)
