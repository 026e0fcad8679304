"""`capacity audit` and `capacity reconcile`. With nothing to report, they are silent except on a terminal, for cron."""

from collections.abc import Sequence

import click

from capacity import wording
from capacity.cli import formats
from capacity.cli.formats import NOTHING
from capacity.cli.screen import Screen
from capacity.cli.session import Command, Exit, Session
from capacity.model import Finding, Repair


@click.command(cls=Command)
def audit(session: Session) -> Exit:
    """List where the ledger and the backends disagree.

    It changes nothing, and exits with status 4 if it finds anything.
    """
    findings = session.manager.audit()
    session.show(findings, show_findings)
    return Exit.DISAGREEMENT if findings else Exit.DONE


@click.command(cls=Command)
def reconcile(session: Session) -> Exit:
    """Finish work that was interrupted.

    Work is taken over once its lease has run out: a minute after its process died, by default.
    """
    repairs = session.manager.reconcile()
    session.show(repairs, _repairs)
    if session.err.is_terminal and (leased := sum(not each.overdue for each in session.manager.list_work())):
        session.err.say(f"{wording.count(leased, 'claim')} still within a lease: under way, or for a later reconcile.")
    return Exit.FAILED if any(each.error for each in repairs) else Exit.DONE


def show_findings(screen: Screen, findings: Sequence[Finding], even_in_a_pipe: bool = False) -> None:
    if not findings and (screen.is_terminal or even_in_a_pipe):
        screen.say("The ledger and the backends agree.")
    for each in findings:
        where = f" on {each.pool}" if each.pool else ""
        screen.say(formats.state(each.severity), f": {each.code}{where}")
        screen.say(each.message, indent=2)
        for remedy in each.remedies:
            screen.say(f"{remedy.purpose}:", indent=2)
            for command in remedy.commands:
                # On one line however narrow the terminal, so that it can be pasted.
                screen.verbatim(f"    {command}")


def _repairs(screen: Screen, repairs: Sequence[Repair]) -> None:
    if repairs:
        rows = [
            (
                formats.state("failed" if each.error else "done"),
                each.action,
                each.pool or NOTHING,
                each.volume_id or NOTHING,
            )
            for each in repairs
        ]
        screen.table(("OUTCOME", "WORK", "POOL", "VOLUME"), rows, dict(enumerate(each.error for each in repairs)))
    elif screen.is_terminal:
        screen.say("Nothing to finish.")
