"""`capacity pool`"""

from collections.abc import Sequence
from typing import Any

import click

from capacity import wording
from capacity.cli import formats, moves
from capacity.cli.params import NAME
from capacity.cli.screen import Cell, Screen, Styled
from capacity.cli.session import Exit, Group, Session
from capacity.model import Forecast, Pool, Sample
from capacity.wording import about_gb

pool = Group("pool", help="See how full the pools are; close, drain or retire one.")

_name = click.argument("name", type=NAME)


@pool.command("list")
def list_(session: Session) -> None:
    """List the pools, with their use and their room."""
    session.show(session.manager.list_pools(), _table)


@pool.command()
@_name
def show(session: Session, name: str) -> None:
    """Show a pool's figures, settings and capabilities."""
    session.show(session.manager.get_pool(name), _details)


@pool.command()
@click.argument("name", type=NAME, required=False)
def refresh(session: Session, name: str | None) -> None:
    """Ask every backend, or one pool's, for a report now.

    It also measures what the volumes on thin pools have written. Where no service runs, run it from cron.
    """
    session.show(session.manager.refresh(name), _table)
    for where, reason in session.manager.measure_volumes(name).items():
        session.err.say(f"warning: the volumes on {where} were not measured: {reason}")


@pool.command()
@click.argument("name", type=NAME, required=False)
def forecast(session: Session, name: str | None) -> None:
    """Say when each pool, or one, will be full."""
    session.show(session.manager.forecast(name), _forecasts)


@pool.command()
@_name
def history(session: Session, name: str) -> None:
    """List a pool's figures over time, oldest first."""
    session.show(session.manager.usage_history(name), _samples)


@pool.command()
@_name
def disable(session: Session, name: str) -> None:
    """Close a pool to new volumes and to growth."""
    session.show(session.manager.disable_pool(name), f"Disabled {name}. Its volumes stay, and it takes no more.")


@pool.command()
@_name
def enable(session: Session, name: str) -> None:
    """Open a pool that was disabled or drained."""
    opened = session.manager.enable_pool(name)
    session.show(opened, f"Enabled {name}" + (f", but it is down: {opened.reason}" if opened.reason else "."))


@pool.command()
@_name
@moves.options
def drain(session: Session, name: str, **how: Any) -> Exit:
    """Disable a pool, and move out all that can move.

    It says why the rest can't, and can be run again.
    """
    with moves.progress_bar(session.err) as progress:
        results = session.manager.drain_pool(name, progress=progress, **how)
    if not session.json:
        session.out.say(f"Disabled {name}, until `capacity pool enable`.")
    return moves.report(session, results)


@pool.command()
@click.argument("old", type=NAME)
@click.argument("new", type=NAME)
def rename(session: Session, old: str, new: str) -> None:
    """Follow a section that was renamed in the configuration."""
    session.show(session.manager.rename_pool(old, new), _table)


@pool.command()
@_name
@click.option("--force", is_flag=True, help="It is gone for good: drop the records of its volumes too.")
def forget(session: Session, name: str, force: bool) -> None:
    """Retire a pool that is empty or gone for good.

    No backend is touched. It comes back, as a new pool, if a process starts while its section is enabled.
    """
    lost = session.manager.forget_pool(name, force=force)

    def view(screen: Screen, _: object) -> None:
        screen.say(f"Forgot {name}" + (f", and {wording.count(len(lost), 'volume')} with it:" if lost else "."))
        for volume_id in lost:
            screen.say(volume_id, indent=2)

    session.show({"name": name, "lost_volumes": lost}, view)


def _usage(screen: Screen, pool: Pool) -> Cell:
    if not pool.total_gb:
        return formats.NOTHING
    bar = formats.bar(screen, pool.physical_fill, pool.fill)
    # A pool that doesn't answer has only its last figures.
    return Styled(bar.text, "dim") if pool.reason else bar


def _table(screen: Screen, pools: Sequence[Pool]) -> None:
    if not pools:
        screen.say("No pools.")
        return
    rows = [
        (
            each.name,
            formats.state(each.state),
            _usage(screen, each),
            *map(about_gb, (each.allocated_gb, each.provisioned_gb, each.limit_gb, each.room_gb)),
        )
        for each in pools
    ]
    titles = ("POOL", "STATE", "USAGE", ">ALLOCATED", ">PROVISIONED", ">LIMIT", ">ROOM")
    screen.table(titles, rows, dict(enumerate(map(_note, pools))))
    if screen.is_terminal:
        taken, promised, _ = formats.marks(screen)
        screen.say(Styled(f"Sizes are GB.  {taken} allocated  {promised} provisioned", "dim"))


def _note(pool: Pool) -> str:
    figures = f"figures of {formats.when(pool.reported_at)}" if pool.reported_at else "no figures"
    since = f" (since {formats.when(pool.down_since)}; {figures})" if pool.down_since else ""
    return "; ".join(filter(None, (pool.reason and pool.reason + since, *pool.warnings)))


def _forecasts(screen: Screen, forecasts: Sequence[Forecast]) -> None:
    if not forecasts:
        screen.say("No pools.")
        return
    cells = ((wording.full_in(f), wording.full_between(f), f.limited_by, wording.growth(f)) for f in forecasts)
    rows = [(f.pool, *(cell or formats.NOTHING for cell in row)) for f, row in zip(forecasts, cells, strict=True)]
    screen.table(
        ("POOL", "FULL IN", "RANGE", "LIMITED BY", ">GROWTH"), rows, dict(enumerate(f.note for f in forecasts))
    )


def _samples(screen: Screen, samples: Sequence[Sample]) -> None:
    if not samples:
        screen.say("It has never reported.")
        return
    rows = [
        (formats.when(s.time), *map(about_gb, (s.total_gb, s.allocated_gb, s.provisioned_gb, s.claimed_gb, s.room_gb)))
        for s in samples
    ]
    screen.table(("TIME", ">TOTAL", ">ALLOCATED", ">PROVISIONED", ">CLAIMED", ">ROOM"), rows)


def _details(screen: Screen, pool: Pool) -> None:
    figures = wording.pool_figures(pool)
    width = max(len(about_gb(size_gb)) for _, size_gb, _ in figures)
    screen.fields(
        [
            ("name", pool.name),
            ("host", pool.host),
            ("state", formats.state(pool.state)),
            ("reason", pool.reason),
            ("down since", formats.when(pool.down_since) if pool.down_since else None),
            ("warning", list(pool.warnings)),
            ("reported", formats.when(pool.reported_at) if pool.reported_at else "no figures on record"),
            ("usage", _usage(screen, pool)),
            *((label, f"{about_gb(size_gb):>{width}} GB  {meaning}") for label, size_gb, meaning in figures),
            *((name, f"{each['claimed']} of {each['limit']} claimed") for name, each in pool.resources.items()),
            ("provisioning", f"thin, at ratio {pool.max_over_subscription_ratio:g}" if pool.thin else "thick"),
            ("reserved", f"{pool.reserved_percentage:g}%"),
            ("shares with", ", ".join(pool.shares_store_with)),
            ("zone", pool.availability_zone),
            ("backend name", pool.volume_backend_name),
            ("capabilities", formats.pairs(pool.capabilities)),
        ]
    )
