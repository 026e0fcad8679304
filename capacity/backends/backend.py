"""One backend, as the core calls it: typed calls, with whatever the driver raises turned into one of our errors."""

import abc
import logging
import threading
import traceback
from collections.abc import Iterator
from concurrent import futures
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from capacity import background, errors, hooks
from capacity.backends import calls
from capacity.backends.calls import Call, P, R
from capacity.config.values import BackendConfig
from capacity.drivers.base import BaseDriver
from capacity.hooks import Point
from capacity.model import BackendVolume

LOG = logging.getLogger(__name__)

#: What a driver may raise, narrowest first. Anything else is a BackendError.
DRIVER_ERRORS = (
    errors.AccessDenied,
    errors.AgentIncompatible,
    errors.BrokerUnavailable,
    errors.CopyInstead,
    errors.BackendError,
    errors.OutcomeUnknown,
    errors.VolumeInUse,
    errors.InvalidRequest,
)


class Backend(abc.ABC):
    def __init__(self, name: str, timeout_s: float) -> None:
        self.name = name
        #: How long a report may take.
        self.timeout_s = timeout_s

    @abc.abstractmethod
    def _has(self, call: Call[Any, Any]) -> bool: ...

    @abc.abstractmethod
    def _invoke(self, call: Call[Any, Any], *args: Any) -> Any: ...

    def supports(self, call: Call[Any, Any]) -> bool:
        with self.translated():
            return self._has(call)

    def require(self, call: Call[Any, Any], purpose: str) -> None:
        if not self.supports(call):
            text = f"{self.name} can't {purpose}: its driver has no {call.name}"
            raise errors.InvalidRequest(text, public=f"The storage can't {purpose}.")

    def call(self, call: Call[P, R], *args: P.args, **_: P.kwargs) -> R:
        with self.translated():
            hooks.reached(Point.DRIVER_CALLED, call.name)
            result: R = call.checked(self._invoke(call, *args))
            hooks.reached(Point.DRIVER_ANSWERED, call.name)
            return result

    def find(self, pool: str, name: str) -> BackendVolume | None:
        """What its driver lists under that name. None if nothing, or if it can't list."""
        if not self.supports(calls.LIST):
            return None
        if self.supports(calls.FIND):
            return self.call(calls.FIND, pool, name)
        return next((each for each in self.call(calls.LIST, pool) if each.backend_name == name), None)

    def call_within(self, limit_s: float, call: Call[P, R], *args: P.args, **kwargs: P.kwargs) -> R:
        """For a call that changes nothing, and so can be left behind if it hangs."""
        done = background.start(f"{call.name} {self.name}", lambda: self.call(call, *args, **kwargs))
        if futures.wait([done], limit_s).not_done:
            raise errors.OutcomeUnknown(f"{self.name}: {call.name} did not answer within {limit_s:g} s")
        return done.result()

    @contextmanager
    def entered(self, call: Call[P, AbstractContextManager[R]], *args: P.args, **_: P.kwargs) -> Iterator[R]:
        """One of the driver's contexts. Its own errors are translated, and those of the block pass as they are."""
        with ExitStack() as stack:
            with self.translated():
                value = stack.enter_context(self._invoke(call, *args))
            try:
                yield value
            except BaseException as error:
                # Closing a stream that has just failed is likely to fail too, and says nothing new.
                with suppress(Exception):
                    stack.__exit__(type(error), error, error.__traceback__)
                raise
            with self.translated():
                stack.close()

    @contextmanager
    def translated(self) -> Iterator[None]:
        """Give whatever the driver raises one of our classes, and keep its words from tenants."""
        try:
            yield
        except (errors.LedgerError, errors.BackendBusy):
            # These arise on the way to an agent, and are no fault of the backend's.
            raise
        except Exception as error:
            kind = next((kind for kind in DRIVER_ERRORS if isinstance(error, kind)), None)
            if kind is None:
                LOG.debug("%s: %s", self.name, self._without_secrets(traceback.format_exc()))
                kind = errors.OutcomeUnknown if isinstance(error, TimeoutError) else errors.BackendError
            public = kind.summary or "The storage can't serve this request."
            raise kind(f"{self.name}: {self.describe(error)}", public=public) from error

    def describe(self, error: BaseException) -> str:
        return self._without_secrets(errors.describe(error))[:2000]

    def _without_secrets(self, text: str) -> str:
        return text


class LocalBackend(Backend):
    """One with a section in this configuration. Its driver is made when it is first needed."""

    def __init__(self, config: BackendConfig, state_path: Path) -> None:
        super().__init__(config.name, config.conf.report_timeout)
        self.config = config
        self._state_path = state_path
        self._driver: BaseDriver | None = None
        self._lock = threading.Lock()

    def new_driver(self, first_contact: bool = False) -> BaseDriver:
        """Not set up."""
        if self.config.driver is None:
            raise errors.BackendError(str(self.config.load_error))
        driver = self.config.driver(self.config.section, self.config.conf)
        driver.first_contact, driver.state_path = first_contact, self._state_path
        return driver

    def driver(self, first_contact: bool = False) -> BaseDriver:
        """The driver, set up. A setup that failed is tried again, and so is one for a pool that was forgotten."""
        with self._lock:
            if self._driver is None or (first_contact and not self._driver.first_contact):
                self.close()
                driver = self.new_driver(first_contact)
                driver.setup()
                self._driver = driver
            self._driver.first_contact = first_contact
            return self._driver

    def close(self) -> None:
        driver, self._driver = self._driver, None
        try:
            if driver is not None:
                driver.close()
        except Exception as error:
            LOG.warning("%s did not close: %s", self.name, self.describe(error))

    def methods(self) -> list[str] | None:
        """The methods of the contract that its driver has, or None if that is not set up. This never waits."""
        driver = self._driver
        return None if driver is None else [name for name in calls.BY_NAME if driver.supports(name)]

    def _has(self, call: Call[Any, Any]) -> bool:
        return self.driver().supports(call.name)

    def _invoke(self, call: Call[Any, Any], *args: Any) -> Any:
        return getattr(self.driver(), call.name)(*args)

    def _without_secrets(self, text: str) -> str:
        for option in self.config.driver.options if self.config.driver else ():
            if option.secret and (value := getattr(self.config.conf, option.dest)):
                text = text.replace(str(value), "***")
        return text


class Copy(NamedTuple):
    """A volume, or a copy of one, on its backend."""

    backend: Backend
    volume: BackendVolume

    def require_unused(self, assume_idle: bool = True) -> None:
        """`assume_idle` decides where the driver can't tell."""
        in_use, name = self.backend.call(calls.IS_IN_USE, self.volume), self.volume.backend_name
        if in_use:
            raise errors.VolumeInUse(
                f"{self.backend.name}: {name} is open, or someone else's snapshot or clone needs it"
            )
        if in_use is None and not assume_idle:
            text = f"{self.backend.name} can't tell whether {name} is open; if you know it is not, use --assume-idle"
            raise errors.VolumeInUse(text)

    def raise_if_in_use(self) -> bool:
        """Returns whether the backend answered. It may not, as when the volume is gone already."""
        with suppress(errors.BackendError, errors.OutcomeUnknown):
            self.require_unused()
            return True
        return False
