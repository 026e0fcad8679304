"""Named points at which a test can stop, kill or fail the core. With no observer, passing one costs a call."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import StrEnum


class Point(StrEnum):
    #: Around each try of a transaction that writes, whether or not it commits.
    TRANSACTION_BEGINS = "transaction begins"
    TRANSACTION_ENDED = "transaction ended"
    COMMITTED = "committed"
    #: A pool has been chosen, and its claim is not yet taken.
    DECIDED = "decided"
    #: Around a driver's call that succeeds. The detail is the method's name.
    DRIVER_CALLED = "driver called"
    DRIVER_ANSWERED = "driver answered"
    #: Before each message to an agent. The detail is the driver's method, the pass over the data, or the agent's own.
    AGENT_CALLED = "agent called"
    #: After a hypervisor's call that succeeds. The detail is the method's name.
    HYPERVISOR_ANSWERED = "hypervisor answered"
    #: A copy or a checksum has read a chunk of data.
    CHUNK_READ = "chunk read"
    #: In background threads. An observer that raises here skips that work once.
    RENEWING_LEASES = "renewing leases"
    REPORTING_AFTER_WORK = "reporting after work"


Observer = Callable[[Point, str], object]

_observers: list[Observer] = []


def reached(point: Point, detail: str = "") -> None:
    for observer in tuple(_observers):
        observer(point, detail)


@contextmanager
def observing(observer: Observer) -> Iterator[None]:
    """Call it at every point, in whichever thread of this process gets there."""
    _observers.append(observer)
    try:
        yield
    finally:
        _observers.remove(observer)
