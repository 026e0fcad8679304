"""The commands that resolve `audit`'s findings."""

import json
import shlex
from collections.abc import Iterable, Sequence
from typing import Literal

from capacity.model import Attachment, Finding, Remedy, Snapshot, Volume


def command(words: str, *names: str) -> str:
    """A name on a backend is anyone's text, and may hold a quote or begin with a dash."""
    guard = ["--"] if any(name.startswith("-") for name in names) else []
    return " ".join(["capacity", words, *guard, *map(shlex.quote, names)])


RECONCILE = Remedy("Where its pool can be reached", (command("reconcile"),))


def adopt(purpose: str, pool: str, backend_name: str) -> Remedy:
    return Remedy(purpose, (command("volume adopt", pool, backend_name),))


def forget(purpose: str, volume: Volume, force: bool = False) -> Remedy:
    words = "volume forget --force" if force else "volume forget"
    unprotect = [command("volume set --unprotect", volume.id)] if volume.protected else []
    return Remedy(_forced(purpose, force), (*unprotect, *_detach(volume), command(words, volume.id)))


def delete(purpose: str, volume: Volume) -> Remedy:
    if isinstance(volume, Snapshot):
        return Remedy(purpose, (command("snapshot delete", volume.id),))
    return Remedy(purpose, (command("volume purge" if volume.trashed_at else "volume delete", volume.id),))


def keep(
    purpose: str, volume: Volume, pool: str, backend_name: str, force: bool = False, held: Sequence[Attachment] = ()
) -> Remedy:
    """`held` has the attachments that another copy must get back."""
    keeping = command("volume keep --force" if force else "volume keep", volume.id, pool, backend_name)
    if (pool, backend_name) == (volume.pool, volume.backend_name):
        return Remedy(_forced(purpose, force), (keeping,))
    return Remedy(_forced(purpose, force), (*_detach(volume), keeping, *(_attach(volume, each) for each in held)))


def transfer(purpose: str, volume: Volume, tenant: str, held: Sequence[Attachment]) -> Remedy:
    giving = command("volume transfer", volume.id, tenant)
    return Remedy(purpose, (*_detach(volume), giving, *(_attach(volume, each) for each in held)))


def make_room(pool: str) -> list[Remedy]:
    return [
        Remedy("If other pools have physical space, to move volumes there", (command("rebalance apply"),)),
        Remedy("Once you have added space, or guests have trimmed", (command("pool refresh", pool),)),
    ]


def finding(
    code: str,
    severity: Literal["warning", "error"],
    message: str,
    remedies: Sequence[Remedy],
    pool: str | None = None,
    volume_id: str | None = None,
    backend_name: str | None = None,
) -> Finding:
    advice = " ".join(f"{each.purpose}, run {_in_turn(each.commands)}." for each in remedies)
    return Finding(code, severity, message, advice, pool, volume_id, backend_name, tuple(remedies))


def _in_turn(commands: Iterable[str]) -> str:
    return " and then ".join(f"`{each}`" for each in commands)


def _detach(volume: Volume) -> list[str]:
    return [command("volume detach", volume.id, holder) for holder in volume.attachments]


def _attach(volume: Volume, held: Attachment) -> str:
    words = ["--exclusive"] * held.exclusive + ([f"--host={held.host}"] if held.host else [])
    words += [] if held.connector is None else [f"--connector={json.dumps(held.connector)}"]
    return command(shlex.join(["volume", "attach", *words]), volume.id, held.holder)


def _forced(purpose: str, force: bool) -> str:
    return (
        f"{purpose}, once you are sure that no paused process is still deleting or reverting it" if force else purpose
    )
