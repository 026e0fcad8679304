"""`capacity db`"""

from pathlib import Path

import click

from capacity import wording
from capacity.cli import data, params, recovery
from capacity.cli.screen import Screen
from capacity.cli.session import Exit, Group, Session

db = Group("db", help="Upgrade, back up, restore or recount the ledger.")


@db.command()
def upgrade(session: Session) -> None:
    """Make the ledger, or migrate it to this version."""
    from capacity.manager import admin

    before, after = admin.upgrade_ledger(session.config)
    sentences = {None: f"Made the ledger, at version {after}.", after: f"The ledger is at version {after} already."}
    sentence = sentences.get(before, f"Upgraded the ledger from version {before} to {after}.")
    session.show({"before": before, "after": after}, sentence)


@db.command()
@click.argument("file", type=params.PATH)
def backup(session: Session, file: Path) -> None:
    """Copy the ledger, even in use, to a new SQLite file."""
    from capacity.manager import admin

    admin.backup_ledger(session.config, file.absolute())
    session.show({"path": file.absolute()}, f"Copied the ledger to {file}.")


@db.command()
@click.argument("file", type=params.PATH)
@click.option("--replace", is_flag=True, help="Drop what the ledger holds now. Its tokens stay.")
@click.option("--keep-tokens", is_flag=True, help="Where the ledger has no tokens, take the backup's.")
def restore(session: Session, file: Path, replace: bool, keep_tokens: bool) -> Exit:
    """Load a backup into the ledger, and audit it.

    It is all or nothing, and touches no volume. Status 4 means that it is restored, and that the audit has findings.
    """
    from capacity.manager import admin

    restored = admin.restore_ledger(session.config, file.absolute(), replace=replace, keep_tokens=keep_tokens)
    # Said at once, since the audit can take long, or fail.
    if not session.json:
        session.out.say(f"Restored {wording.count(restored.volumes, 'volume')} from {file}.")
    if restored.damaged_file:
        session.err.say(f"The damaged ledger is now {restored.damaged_file}.")
    if restored.tokens_left_out:
        hint = (
            "" if keep_tokens or restored.tokens else " If none was revoked since, repeat with --replace --keep-tokens."
        )
        session.err.say(f"Left out {wording.count(restored.tokens_left_out, 'token')} of the backup.{hint}")
    session.manager.refresh()
    findings = session.manager.audit()

    def view(screen: Screen, _: object) -> None:
        recovery.show_findings(screen, findings, even_in_a_pipe=True)

    session.show(data.attributes(restored) | {"findings": findings}, view)
    return Exit.DISAGREEMENT if findings else Exit.DONE


@db.command()
def recount(session: Session) -> None:
    """Work the ledger's totals out again from its claims.

    For a ledger that was edited or damaged. No backend is touched.
    """
    from capacity.manager import admin

    count = admin.recount_ledger(session.config)
    session.show({"corrected": count}, f"Corrected {wording.count(count, 'figure')}." if count else "All adds up.")
