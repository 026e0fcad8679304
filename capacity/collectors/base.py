"""The contract between the core and a collector."""

import abc
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

from oslo_config import cfg

from capacity.model.load import Load


class Upkeep(NamedTuple):
    """Take new reports from every backend, start to finish interrupted work, and measure the volumes that are due."""

    refresh: Callable[[], object]
    reconcile: Callable[[], object]
    measure: Callable[[], object] = list


class BaseCollector(abc.ABC):
    """Subclass this, and register the class in the entry point group `capacity.collectors`.

    Only `collect` is required. It runs in a thread of its own, and never twice at once.
    """

    #: The options of `[collector:NAME]`, read as `self.conf.NAME`. `interval` is there too.
    options: ClassVar[Sequence[cfg.Opt]] = ()

    def __init__(self, name: str, conf: Any, upkeep: Upkeep) -> None:
        """Raise `ConfigError` here for options that make no sense, but reach out to nothing."""
        self.name = name
        self.conf = conf
        self.upkeep = upkeep

    def metrics(self) -> Collection[str]:
        """The names of the loads that `collect` returns, for `[rebalance] metrics`."""
        return ()

    @abc.abstractmethod
    def collect(self) -> Mapping[str, Load]:
        """One round of work, and its measurements by metric. If it raises, the last ones serve until stale."""

    def side_jobs(self) -> Mapping[str, Callable[[], object]]:
        """More work for the same interval, by name. Each runs apart from `collect` and from the others."""
        return {}
