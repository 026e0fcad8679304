"""Passes over a volume's data, each made where the volume is: in this process, or by its agent.

`agent/passes.py` is the other end. Data goes from its source's machine to its target's, and to no third.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

from capacity.backends import calls, copying
from capacity.backends.backend import Copy
from capacity.backends.copying import Chunks
from capacity.backends.remote import RemoteBackend, to_wire
from capacity.errors import BackendError, InvalidRequest, VolumeInUse


class Pace(NamedTuple):
    #: Called with the offset that was reached. It may raise.
    on_offset: Callable[[int], object] = lambda _: None
    rate_mb: float | None = None

    def tick(self) -> copying.Tick:
        return copying.paced(*self)


_UNWATCHED = Pace()


@contextmanager
def fenced(copy: Copy) -> Iterator[Callable[[], bool] | None]:
    """As `copying.fenced`."""
    if not (isinstance(copy.backend, RemoteBackend) and copy.backend.supports(calls.FENCE)):
        with copying.fenced(copy) as intact:
            yield intact
        return
    with copy.backend.job("fence", copy.volume, _UNWATCHED.on_offset) as job:

        def still_fenced() -> bool:
            with suppress(VolumeInUse):
                job.poll()
                return True
            return False

        yield still_fenced


def require_readable(copy: Copy) -> None:
    if isinstance(copy.backend, RemoteBackend):
        copy.backend.inspect("open", copy.volume)
    else:
        with copying.opened(copy):
            pass


def is_blank(copy: Copy) -> bool:
    backend = copy.backend
    return bool(backend.inspect("blank", copy.volume)) if isinstance(backend, RemoteBackend) else copying.is_blank(copy)


def mapped_bytes(copy: Copy, step_bytes: int) -> int | None:
    if isinstance(copy.backend, RemoteBackend):
        found: int | None = copy.backend.inspect("map", copy.volume, step_bytes=step_bytes)
        return found
    return copying.mapped_bytes(copy, step_bytes)


def data_bytes(copy: Copy, pace: Pace, step_bytes: int) -> int:
    if isinstance(copy.backend, RemoteBackend):
        return int(_by_agent("count", copy, pace, rate_mb=pace.rate_mb, step_bytes=step_bytes))
    return copying.data_bytes(copy, pace.tick(), step_bytes)


def digest(copy: Copy, pace: Pace = _UNWATCHED, exact: bool = False, like: str | None = None) -> str:
    if isinstance(copy.backend, RemoteBackend):
        return str(_by_agent("digest", copy, pace, rate_mb=pace.rate_mb, exact=exact, like=like))
    return copying.digest(copy, pace.tick(), exact, like)


def is_copy(part: Copy, whole: Copy, finished: bool) -> bool:
    if isinstance(part.backend, RemoteBackend):
        return bool(with_source("compare", whole, part, _UNWATCHED, False, finished=finished))
    with read(part, _UNWATCHED, False) as copied, read(whole, _UNWATCHED, False) as original:
        return copying.is_copy(copied, original, finished)


@contextmanager
def read(source: Copy, pace: Pace, exact: bool) -> Iterator[Chunks]:
    """For a target that is in this process."""
    if not isinstance(backend := source.backend, RemoteBackend):
        with copying.read(source, pace.tick(), exact) as chunks:
            yield chunks
        return
    exported = _exported(source, backend, backend.network.address(), pace, exact)
    with exported as ticket, backend.network.fetch(ticket, pace.on_offset) as chunks:
        yield chunks


def with_source(what: str, source: Copy, target: Copy, pace: Pace, exact: bool, **options: Any) -> Any:
    """A pass that the target's agent makes. It reads the source itself if it has that backend, or else fetches it."""
    backend = target.backend
    assert isinstance(backend, RemoteBackend)
    if backend.is_beside(source.backend):
        place = {"backend": source.backend.name, "volume": to_wire(source.volume), "rate_mb": pace.rate_mb}
        return _by_agent(what, target, pace, source=place | {"exact": exact}, **options)
    with _exported(source, backend, backend.address, pace, exact) as ticket:
        return _by_agent(what, target, pace, source={"ticket": ticket}, **options)


def _by_agent(what: str, copy: Copy, pace: Pace, **options: Any) -> Any:
    assert isinstance(copy.backend, RemoteBackend)
    with copy.backend.job(what, copy.volume, pace.on_offset, **options) as job:
        return job.result


@contextmanager
def _exported(source: Copy, remote: RemoteBackend, peer: str | None, pace: Pace, exact: bool) -> Iterator[Any]:
    """Gives the ticket by which the peer fetches it. `remote` is either end that an agent serves."""
    with ExitStack() as stack:
        look: Callable[[], object]
        if isinstance(source.backend, RemoteBackend):
            options = {"peer": peer, "rate_mb": pace.rate_mb, "exact": exact}
            job = stack.enter_context(source.backend.job("export", source.volume, _UNWATCHED.on_offset, **options))
            ticket, look = job.result, job.poll
        else:
            reader = partial(copying.read, source, exact=exact)
            export = stack.enter_context(remote.network.export(reader, source.volume.size_bytes, pace.rate_mb, peer))
            ticket, look = export.ticket, export.raise_if_failed
        try:
            yield ticket
        except BackendError as broken:
            # If the answer broke off, its source knows why.
            try:
                look()
            except (BackendError, InvalidRequest, VolumeInUse) as cause:
                raise cause from broken
            raise
