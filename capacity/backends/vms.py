"""The hypervisor, as the core calls it: whatever the plugin raises becomes one of our errors, and names the VM."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, cast

from capacity import hooks
from capacity.config.values import Config
from capacity.errors import HypervisorError, InvalidRequest, VmNotRunning, describe
from capacity.hooks import Point
from capacity.hypervisors.base import Vm


class Vms:
    def __init__(self, config: Config) -> None:
        self._hypervisor = config.hypervisor and config.hypervisor[0](config.conf.hypervisor, config.hypervisor[1])
        self.enabled = self._hypervisor is not None

    def check(self) -> None:
        if self._hypervisor:
            self._hypervisor.check()

    @contextmanager
    def open(self, holder: str, host: str | None) -> Iterator[Vm]:
        """The errors of the block itself pass as they are."""
        if not self._hypervisor:
            raise HypervisorError(f"VM {holder} can't be asked, since [DEFAULT] hypervisor is not set here")
        stack = ExitStack()
        with _translated(holder):
            vm = stack.enter_context(self._hypervisor.vm(holder, host))
        try:
            yield cast(Vm, _Translating(vm, holder))
        finally:
            # A connection that can't be closed has undone nothing.
            with suppress(Exception):
                stack.close()


class _Translating:
    def __init__(self, vm: Vm, holder: str) -> None:
        self._vm, self._holder = vm, holder

    def __getattr__(self, method: str) -> Any:
        def call(*args: object) -> object:
            with _translated(self._holder):
                result = getattr(self._vm, method)(*args)
            hooks.reached(Point.HYPERVISOR_ANSWERED, method)
            return result

        return call


@contextmanager
def _translated(holder: str) -> Iterator[None]:
    try:
        yield
    except (VmNotRunning, InvalidRequest) as error:
        raise type(error)(
            f"VM {holder}: {describe(error)}", public="The VM that has the volume can't move it."
        ) from error
    except Exception as error:
        raise HypervisorError(f"VM {holder}: {describe(error)}") from error
