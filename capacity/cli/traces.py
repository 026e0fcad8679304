"""`capacity trace`"""

import uuid
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from capacity import wording
from capacity.cli import formats, params
from capacity.cli.explain import show_verdicts
from capacity.cli.formats import NOTHING
from capacity.cli.screen import Screen, Styled
from capacity.cli.session import Exit, Group, Session
from capacity.errors import InvalidRequest, LedgerUnavailable, NotFound

if TYPE_CHECKING:
    from capacity.trace.reader import ShownDecision, TracedDecision
    from capacity.trace.replay import Replay
    from capacity.trace.sharing import Decisions
    from capacity.trace.simulate import Outcome, Simulation

trace = Group(
    "trace",
    help="See, replay and simulate past decisions.",
    epilog="`list` and `show` find every host's decisions, and `replay` takes this host's. With FOLDERs, each reads "
    "just those, as one trace, and needs no ledger.",
)

# The parts of a request that `trace show` has on lines of their own, or that tell a reader nothing.
_SHOWN_APART = ("size_bytes", "tenant", "volume_type", "extra_specs", "seed", "beside", "space_only", "from_bytes")

_folders = click.argument(
    "folders", metavar="[FOLDER]...", nargs=-1, type=click.Path(exists=True, file_okay=False, path_type=Path)
)


@trace.command("list")
@_folders
@click.option("--since", type=params.TIME, help="Like 2026-03-02T09:30, or 30m, 2h or 7d for so long ago.")
@click.option("--until", type=params.TIME, help="Likewise. A time without a zone is local.")
@click.option("--volume", type=params.NAME, metavar="VOLUME", help="An id, or the name of one that is on record.")
@click.option("--tenant", type=params.TENANT, help="Only this tenant's.")
@click.option("--outcome", metavar="OUTCOME", help="placed, failed, refused, quota or retried.")
@click.option("--limit", type=int, default=50, show_default=True, metavar="N", help="The size of a page.")
@click.option("--marker", metavar="ID", help="Go on after this decision.")
def list_(
    session: Session,
    folders: Sequence[Path],
    since: datetime | None,
    until: datetime | None,
    volume: str | None,
    **filters: Any,
) -> None:
    """List decisions, newest first."""
    from capacity.trace.reader import list_decisions

    if since and until and since > until:
        raise click.UsageError("--since is later than --until.")
    find = (
        partial(list_decisions, _trace_folders(session, folders)) if folders else _decisions_of_all_hosts(session).list
    )
    volume_id = volume and _volume_id(session, volume, filters["tenant"])
    page = find(since=since, until=until, volume_id=volume_id, **filters)
    session.show(page, _table)
    if len(page) == filters["limit"] and not session.json:
        session.err.say(f"For the next page, add --marker {page[-1].id}")


@trace.command()
@click.argument("decision_id", metavar="ID")
@_folders
def show(session: Session, decision_id: str, folders: Sequence[Path]) -> None:
    """Show one decision, with every pool's verdict."""
    from capacity.trace.reader import show_decision

    find = (
        partial(show_decision, _trace_folders(session, folders)) if folders else _decisions_of_all_hosts(session).show
    )
    session.show(find(decision_id), _decision)


@trace.command()
@_folders
@click.option("--with", "other", metavar="OTHER.conf", help="Simulate the workload under this configuration instead.")
def replay(session: Session, folders: Sequence[Path], other: str | None) -> Exit:
    """Make every decision again, and compare.

    It exits with status 4 if one differs. A simulation is expected to differ, and exits with 0.
    """
    from capacity.trace.replay import replay
    from capacity.trace.simulate import simulate

    where = _trace_folders(session, folders)
    if other is not None:
        session.show(simulate(where, session.load(other)), _simulation)
        return Exit.DONE
    result = replay(where)
    session.show(result, _replay)
    return Exit.DISAGREEMENT if result.different else Exit.DONE


def _decisions_of_all_hosts(session: Session) -> "Decisions":
    from capacity.manager import admin

    return click.get_current_context().with_resource(admin.decisions(session.config))


def _trace_folders(session: Session, folders: Sequence[Path]) -> Sequence[Path]:
    from capacity.manager import admin
    from capacity.trace import records

    for folder in folders:
        # A wrong folder has no decisions that could differ, so its replay would pass.
        if not records.files_in(folder):
            raise InvalidRequest(f"{folder} holds no trace: it has no file like trace-00000001.jsonl")
    return folders or admin.trace_folders(session.config)


def _volume_id(session: Session, volume: str, tenant: str | None) -> str:
    try:
        return str(uuid.UUID(volume))
    except ValueError:
        pass
    try:
        return session.manager.get_volume(volume, tenant=tenant).id
    except (NotFound, LedgerUnavailable) as error:
        raise type(error)(f"{error}; the trace itself knows volumes only by id") from error


def _table(screen: Screen, page: Sequence["TracedDecision"]) -> None:
    if not page:
        screen.say("No decisions.")
        return
    rows = [
        (
            *(each.id, formats.when(each.time, zone=False), each.operation, formats.state(each.outcome)),
            *(
                wording.size(each.size_gb),
                each.pool if each.pool and each.took_its_pool else NOTHING,
                each.volume_id or NOTHING,
                each.tenant,
            ),
        )
        for each in page
    ]
    screen.table(("ID", "TIME", "FOR", "OUTCOME", ">SIZE", "POOL", "VOLUME", "TENANT"), rows)


def _decision(screen: Screen, made: "ShownDecision") -> None:
    limits = {name: _words(value) for name, value in made.request.items() if name not in _SHOWN_APART}
    specs = made.request.get("extra_specs")
    screen.fields(
        [
            ("decision", made.id),
            ("time", formats.when(made.time)),
            ("request", f"{made.operation} {wording.size(made.size_gb)}, attempt {made.attempt}"),
            ("outcome", formats.state(made.outcome)),
            ("pool" if made.took_its_pool else "would have gone to", made.pool),
            ("cause", made.cause),
            ("detail", None if made.verdicts and made.outcome == "refused" else made.detail),
            ("volume", made.volume_id),
            ("made from", made.source_id),
            ("claim", made.claim_id),
            ("tenant", made.tenant),
            ("type", made.volume_type),
            ("extra specs", formats.pairs(specs) if isinstance(specs, Mapping) else None),
            ("limited by", formats.pairs(limits)),
            ("same pool as", list(made.same_pool_as)),
            ("apart from", list(made.different_pool_from)),
            ("policy", made.policy + (f", on {_words(made.rules.pools)}" if made.rules.pools else "")),
            ("filters", _words(made.rules.filters)),
            ("weighers", ", ".join(f"{name}:{multiplier:g}" for name, multiplier in made.rules.weighers)),
            ("leaders", ", ".join(f"{each.pool} ({each.weight:.3f})" for each in made.leaders)),
            ("excluded", ", ".join(f"{number} by {name}" for name, number in made.filtered.items())),
            ("problem", made.problem and Styled(made.problem, "red")),
        ]
    )
    show_verdicts(screen, made.verdicts, made.suggestions)


def _words(value: object) -> str:
    return ", ".join(map(str, value)) if isinstance(value, list | tuple) else str(value)


def _replay(screen: Screen, result: "Replay") -> None:
    screen.say(f"{wording.count(result.decisions, 'decision')}: {result.same} the same, {result.different} different.")
    screen.fields([(each.id, each.message) for each in result.differences], indent=2)
    if result.different > len(result.differences):
        screen.say(f"and {result.different - len(result.differences)} more", indent=2)
    _skipped(screen, result.skipped)
    if result.damaged_lines or result.missing_records:
        damaged = wording.count(result.damaged_lines, "damaged line")
        screen.say(f"The trace has {damaged} and {wording.count(result.missing_records, 'missing record')}.")


def _skipped(screen: Screen, skipped: Mapping[str, int]) -> None:
    for reason, number in skipped.items():
        screen.say(f"Skipped {number}: {reason}")


def _simulation(screen: Screen, run: "Simulation") -> None:
    screen.say(f"{run.changed} of {wording.count(run.requests, 'request')} would have ended otherwise.")
    screen.say()
    recorded, simulated = _measures(run.recorded), _measures(run.simulated)
    rows = [(label, recorded[label], simulated[label]) for label in recorded]
    rows += [("extends refused", NOTHING, str(run.refused_extends)), ("moves refused", NOTHING, str(run.refused_moves))]
    screen.table(("", ">RECORDED", ">SIMULATED"), rows)
    if run.pools:
        screen.say()
        bars = [
            (
                each.name,
                *(formats.bar(screen, each.recorded_fill / 100), wording.about_gb(each.recorded_claimed_gb)),
                *(formats.bar(screen, each.simulated_fill / 100), wording.about_gb(each.simulated_claimed_gb)),
            )
            for each in run.pools
        ]
        screen.table(("POOL", "RECORDED", ">GB", "SIMULATED", ">GB"), bars)
    _skipped(screen, run.skipped)


def _measures(outcome: "Outcome") -> dict[str, str]:
    return {
        "placed": str(outcome.placed),
        "refused": str(outcome.refused),
        "GB refused": wording.gb(outcome.refused_gb),
        "pools used": str(outcome.pools_used),
        "deviation of fill, mean": f"{outcome.mean_deviation:.1f}%",
        "deviation of fill, at the end": f"{outcome.end_deviation:.1f}%",
    }
