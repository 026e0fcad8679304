"""The contract between the core and a hypervisor."""

import abc
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, ClassVar, NamedTuple

from oslo_config import cfg

#: A copy of a volume, as its driver's connection info.
Info = Mapping[str, Any]


class Disk(NamedTuple):
    #: As the guest sees it.
    size_bytes: int
    #: A mirror of it leaves the source's holes as holes. Otherwise a thin target is claimed in full.
    keeps_holes: bool = False


class Mirror(NamedTuple):
    done_bytes: int
    total_bytes: int
    #: The target has every write that the guest has been told is done, and gets each new one.
    ready: bool


class Vm(abc.ABC):
    """Any call may be repeated. Raise `VmNotRunning` only if you know that; anything else is a `HypervisorError`."""

    @abc.abstractmethod
    def disk(self, info: Info) -> Disk | None:
        """The disk that the running VM has on this copy, if any. A mirror's target is none until the pivot."""

    @abc.abstractmethod
    def start_mirror(self, source: Info, target: Info, target_bytes: int, rate_bytes: int | None) -> None:
        """Onto a target that exists, and may be larger than the disk. The mirror must outlive this process.

        Raise `InvalidRequest` if the target would not get the source's very bytes.
        """

    @abc.abstractmethod
    def mirror(self, source: Info, target: Info) -> Mirror | None:
        """None if there is none between these two: it has failed, or has been cancelled or pivoted."""

    @abc.abstractmethod
    def pivot(self, source: Info, target: Info) -> None:
        """Switch the VM to the target of a ready mirror, and return once the source is closed."""

    @abc.abstractmethod
    def cancel_mirror(self, source: Info, target: Info) -> None:
        """Return once there is none between these two. Leave any other alone."""

    @abc.abstractmethod
    def redefine(self, old: Info, new: Info) -> None:
        """Have the VM's next start use the new copy where it would have used the old one. It may be stopped."""

    @abc.abstractmethod
    def grow(self, info: Info, size_bytes: int) -> None:
        """Tell the guest that this copy, if it has it, has grown to that size. Never shrink it."""


class BaseHypervisor(abc.ABC):
    """Subclass this, and register the class in the entry point group `capacity.hypervisors`."""

    #: The options of `[hypervisor:NAME]`, read as `self.conf.NAME`.
    options: ClassVar[Sequence[cfg.Opt]] = ()

    def __init__(self, name: str, conf: Any) -> None:
        self.name = name
        self.conf = conf

    def check(self) -> None:  # noqa: B027
        """For `config check`: raise `ConfigError` if a library is missing or an option is wrong. Connect to nothing."""

    @abc.abstractmethod
    def vm(self, holder: str, host: str | None) -> AbstractContextManager[Vm]:
        """An attachment's VM, running or not, for one thread's use. Raises `VmNotRunning` if there is no such VM."""
