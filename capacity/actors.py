"""Who is asking, for a volume's history. It goes with the thread, so that no operation has to pass it on."""

import functools
import os
import pwd
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

#: For the work that nobody has asked for, such as purging the trash when it is due.
RECONCILE = "reconcile"

_ACTOR: ContextVar[str | None] = ContextVar("actor", default=None)


def current() -> str:
    return _ACTOR.get() or _account(os.geteuid())


@contextmanager
def acting_as(actor: str | None) -> Iterator[None]:
    """None is the account that runs this process."""
    before = _ACTOR.set(actor)
    try:
        yield
    finally:
        _ACTOR.reset(before)


@functools.cache
def _account(uid: int) -> str:
    try:
        name = pwd.getpwuid(uid).pw_name
    except KeyError:
        # As in a container.
        name = f"uid {uid}"
    by = os.environ.get("SUDO_USER")
    return f"{name}@{socket.gethostname()}" + (f" (sudo by {by})" if by and by != name else "")
