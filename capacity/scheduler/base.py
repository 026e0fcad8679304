"""What a filter or weigher plugin is.

A plugin is made with no arguments. Its answer must depend on the pool and the request alone: answers are kept
until the pool changes, and `trace replay` and whoever reads a refusal's verdicts ask again, from any thread.
One that raises excludes that pool and no other.
"""

from abc import ABC, abstractmethod
from typing import ClassVar

from capacity.model import PoolState, Request


class Plugin:
    #: The fields of the request that it looks at; it is given the others blank. Requests that agree on these
    #: share their answers, so the fewer the faster.
    reads: ClassVar[tuple[str, ...]] = (
        "size_bytes",
        "tenant",
        "volume_type",
        "extra_specs",
        "host",
        "availability_zone",
    )


class Filter(Plugin, ABC):
    """Entry point group: capacity.filters."""

    @abstractmethod
    def reject(self, pool: PoolState, request: Request) -> str | None:
        """Why the pool doesn't suit the request, or None if it does."""


class Weigher(Plugin, ABC):
    """Entry point group: capacity.weighers."""

    @abstractmethod
    def weigh(self, pool: PoolState, request: Request) -> float:
        """A score in any unit. It is scaled to 0..1 over the pools that fit, then multiplied."""
