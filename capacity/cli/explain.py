"""`capacity explain`, and the verdicts that `trace show` shares with it."""

from collections.abc import Sequence
from typing import Any

import click

from capacity import wording
from capacity.cli import params
from capacity.cli.screen import Screen, Styled
from capacity.cli.session import Command, Exit, Session
from capacity.model import Explanation, Verdict, VerdictKind

MAX_POOLS_OF_A_KIND = 20

_HEADINGS = {
    VerdictKind.FITS: "Fits, best first",
    VerdictKind.FULL: "Full: suitable, but short of room",
    VerdictKind.UNSUITABLE: "Unsuitable: more room would not help",
    VerdictKind.DOWN: "Down or disabled",
}


@click.command(cls=Command)
@params.content
@click.option("--snapshot-of", type=params.NAME, metavar="VOLUME", help="Ask about a snapshot of this volume instead.")
@params.placement
@params.for_tenant
def explain(session: Session, **request: Any) -> Exit:
    """Say where a volume or snapshot would go and why, without making it.

    For a refusal, it gives the smallest changes that would make it fit, and exits with status 3.
    """
    params.require_content(request)
    explanation = session.manager.explain(**request)
    session.show(explanation, _explanation)
    return Exit.NO_ROOM if explanation.quota or explanation.pool is None else Exit.DONE


def _explanation(screen: Screen, found: Explanation) -> None:
    size = wording.size(found.size_gb)
    if found.quota:
        screen.say(Styled(f"The quota refuses {size}: {found.quota}", "bold red"))
        screen.say("The verdicts below are the pools' own, and leave the quota aside.")
    elif found.pool is None:
        screen.say(Styled(f"No pool can take {size} under the policy {found.policy}.", "bold red"))
    else:
        screen.say(Styled(f"{size} would go to {found.pool} under the policy {found.policy}.", "bold green"))
    show_verdicts(screen, found.verdicts, found.suggestions)


def show_verdicts(screen: Screen, verdicts: Sequence[Verdict], suggestions: Sequence[str]) -> None:
    for kind, heading in _HEADINGS.items():
        if alike := [each for each in verdicts if each.kind is kind]:
            screen.heading(heading)
            screen.fields([(each.pool, _why(each)) for each in alike[:MAX_POOLS_OF_A_KIND]], indent=2)
            if len(alike) > MAX_POOLS_OF_A_KIND:
                screen.say(f"and {len(alike) - MAX_POOLS_OF_A_KIND} more; --json has them all", indent=2)
    if suggestions:
        screen.heading("Any one of these would make it fit")
        for suggestion in suggestions:
            screen.say("- ", suggestion, indent=2)


def _why(verdict: Verdict) -> str:
    if verdict.kind is VerdictKind.FITS:
        room = f"weight {verdict.weight or 0:.3f}, room for {wording.about_gb(verdict.room_gb)} GB"
        return f"{room}; {verdict.reason}" if verdict.reason else room
    by = f" ({verdict.filter})" if verdict.kind is VerdictKind.UNSUITABLE and verdict.filter else ""
    return f"{verdict.reason}{by}"
