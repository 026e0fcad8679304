"""`capacity rebalance`, and what all commands that move volumes share."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from capacity import wording
from capacity.cli import data, formats, params
from capacity.cli.screen import Screen
from capacity.cli.session import Exit, Group, Session
from capacity.errors import CapacityError, InvalidRequest, NotFound
from capacity.model import MoveResult, Status
from capacity.model.states import ClaimState

if TYPE_CHECKING:
    from capacity.pools.copier import Progress
    from capacity.rebalance.values import Plan

rebalance = Group("rebalance", help="Plan and make the moves that even out the pools.")

#: Under the names of the manager's keywords.
options = params.together(
    click.option("--rate-limit", "rate_limit_mb", type=params.RATE, help="Copy at most so many MB a second."),
    click.option("--assume-idle", is_flag=True, help="Move it even if its driver can't tell whether it is open."),
)
_bounds = params.together(
    click.option("--max-moves", type=params.COUNT, metavar="N", help="Plan at most so many moves."),
    click.option("--max-gb", type=params.SIZE, help="Plan to move at most so much."),
)


@rebalance.command()
@_bounds
@click.option("--save", type=params.PATH, metavar="FILE", help="Also write it to a file, for `rebalance apply`.")
def plan(session: Session, save: Path | None, **bounds: Any) -> None:
    """Show the moves that would even out the pools."""
    if save:
        _require_place_for_plan(save)
    planned = session.manager.plan_rebalance(**bounds)
    if save:
        _save(planned, save)
    session.show(planned.to_json(), lambda screen, _: _plan(screen, planned))
    if save:
        session.err.say(f"Saved to {save}.")


@rebalance.command()
@click.argument("file", type=params.PATH, required=False)
@_bounds
@options
def apply(session: Session, file: Path | None, max_moves: int | None, max_gb: float | None, **how: Any) -> Exit:
    """Make the moves of a saved plan, or of a new one.

    Each is checked again first. It can be interrupted, and run again.
    """
    from capacity.rebalance.values import Plan

    if file and (max_moves or max_gb):
        raise click.UsageError("--max-moves and --max-gb bound a new plan, and don't go with FILE.")
    planned = Plan.read(file) if file else session.manager.plan_rebalance(max_moves=max_moves, max_gb=max_gb)
    with progress_bar(session.err) as progress:
        results = session.manager.apply_plan(planned, progress=progress, **how)
    status = report(session, results)
    for note in planned.notes:
        session.err.say("note: ", note)
    return status


def _save(plan: "Plan", path: Path) -> None:
    opened = False
    try:
        with path.open("w") as file:
            opened = True
            data.write(plan.to_json(), file)
    except OSError as error:
        if opened:
            # Half a plan would pass for some other file, which the next --save would refuse to overwrite.
            with suppress(OSError):
                os.truncate(path, 0)
        raise CapacityError(f"{path} can't be written: {error.strerror}") from error


def _require_place_for_plan(path: Path) -> None:
    from capacity.rebalance.values import Plan

    try:
        if not path.parent.is_dir():
            raise InvalidRequest(f"{path} can't be written: there is no folder {path.parent}")
        occupied = path.is_dir() or (path.exists() and path.stat().st_size)
    except OSError as error:
        raise InvalidRequest(f"{path} can't be written: {error.strerror}") from error
    if occupied:
        try:
            Plan.read(path)
        except InvalidRequest:
            raise InvalidRequest(f"{path} exists and is not a plan, so it was left as it is") from None


@contextmanager
def progress_bar(screen: Screen, what: str = "move") -> Iterator["Progress | None"]:
    """On a terminal, a bar for the volume that is being copied."""
    if not screen.is_terminal:
        yield None
        return
    with ExitStack() as stack:
        shown: Any = None
        current, number = "", 0

        def advance(volume_id: str, done_bytes: int, total_bytes: int) -> None:
            nonlocal shown, current, number
            # Only once there is something to copy: most creates and snapshots have nothing.
            bar, task = shown = shown or _start_bar(screen, stack)
            if volume_id != current:
                current, number = volume_id, number + 1
                bar.reset(task, description=f"{what} {number}: {volume_id}", total=total_bytes, visible=True)
            bar.update(task, completed=done_bytes)

        yield advance


def _start_bar(screen: Screen, stack: ExitStack) -> tuple[Any, Any]:
    from rich import progress

    columns = progress.BarColumn(16), progress.TaskProgressColumn(), progress.TimeRemainingColumn()
    label = progress.TextColumn("{task.description}", markup=False)
    bar = progress.Progress(label, *columns, console=screen.console, transient=True, redirect_stdout=False)
    return stack.enter_context(bar), bar.add_task("", visible=False)


def report(session: Session, results: Sequence[MoveResult]) -> Exit:
    """Show a drain's or a plan's results. It has failed if a volume, or its old copy, is still on its source."""
    manager = session.manager
    unmoved = {(each.volume_id, each.source) for each in results if each.outcome != "moved"}
    present: set[tuple[str, str]] = set()
    for pool in {pool for _, pool in unmoved}:
        # A saved plan may name a pool that has since been renamed or forgotten.
        with suppress(NotFound):
            for status in (None, Status.TRASHED):
                present.update((each.id, pool) for each in manager.list_volumes(pool=pool, status=status))
    retiring = {(each.volume_id, each.pool) for each in manager.list_work() if each.state == ClaimState.RETIRING}
    behind, copies = unmoved & present, retiring & {(each.volume_id, each.source) for each in results}
    session.show(results, _results)
    if behind:
        session.complain(f"{wording.count(len(behind), 'volume')} could not be moved")
    if copies:
        session.complain(f"the old copy of {wording.count(len(copies), 'volume')} is left; run `capacity reconcile`")
    return Exit.FAILED if behind or copies or any(each.outcome == "failed" for each in results) else Exit.DONE


def _results(screen: Screen, results: Sequence[MoveResult]) -> None:
    if not results:
        screen.say("Nothing to move.")
        return
    rows = [
        (
            each.volume_id,
            wording.size(each.size_gb),
            each.source,
            each.target or formats.NOTHING,
            formats.state(each.outcome),
        )
        for each in results
    ]
    screen.table(("VOLUME", ">SIZE", "FROM", "TO", "OUTCOME"), rows, dict(enumerate(each.reason for each in results)))
    moved_gb = [each.size_gb for each in results if each.outcome == "moved"]
    screen.say(f"Moved {len(moved_gb)} of {wording.count(len(results), 'volume')}, {wording.size(sum(moved_gb))}.")


def _plan(screen: Screen, plan: "Plan") -> None:
    if plan.moves:
        ending = "would even out the pools" if plan.balanced else "would leave the pools still uneven"
        screen.say(f"{wording.count(len(plan.moves), 'move')}, {wording.size(plan.total_gb)} in all, {ending}.")
        screen.say()
        rows = [(each.volume_id, wording.size(each.size_gb), each.source, each.target) for each in plan.moves]
        screen.table(("VOLUME", ">SIZE", "FROM", "TO"), rows)
    elif not plan.groups:
        screen.say("No two pools could be compared.")
    else:
        screen.say("No move is needed." if plan.balanced else "The pools are uneven, but no move is planned.")
    for metric, deviation in plan.deviations.items():
        figures = f"{deviation.before:.3f} before, {deviation.after:.3f} after, threshold {plan.thresholds[metric]:g}"
        screen.heading(f"Deviation of {metric}: {figures}")
        bars = [
            (pool, formats.bar(screen, shares[metric].before), formats.bar(screen, shares[metric].after))
            for pool, shares in sorted(plan.shares.items())
        ]
        screen.table(("POOL", "BEFORE", "AFTER"), bars)
    if len(plan.groups) > 1:
        screen.heading("Each of these groups is evened out apart")
        for group in plan.groups:
            screen.say("- ", ", ".join(group.pools), indent=2)
    if plan.notes:
        screen.heading("Notes")
        for note in plan.notes:
            screen.say("- ", note, indent=2)
