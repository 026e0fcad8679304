"""The backends that this process can use. A driver is made when it is first needed."""

import logging
import os
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator
from concurrent import futures
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import orjson

from capacity import background, errors, hooks
from capacity.config.values import BackendConfig
from capacity.drivers.base import BaseDriver
from capacity.hooks import Point
from capacity.model import BackendVolume

LOG = logging.getLogger(__name__)

#: What a driver may raise, narrowest first. Anything else is a BackendError.
DRIVER_ERRORS = (
    errors.AccessDenied,
    errors.BackendError,
    errors.OutcomeUnknown,
    errors.VolumeInUse,
    errors.InvalidRequest,
)


class Backend:
    def __init__(self, name: str, make: Callable[[bool], BaseDriver], config: BackendConfig | None = None) -> None:
        self.name = name
        #: None for one that an agent serves.
        self.config = config
        self._make = make
        self._driver: BaseDriver | None = None
        self._lock = threading.Lock()

    @classmethod
    def configured(cls, config: BackendConfig, state_path: Path) -> "Backend":
        return cls(config.name, lambda first_contact: make_driver(config, state_path, first_contact), config)

    def driver(self, first_contact: bool = False) -> BaseDriver:
        """The driver, set up. A setup that failed is tried again, and so is one for a pool that was forgotten."""
        with self._lock:
            if self._driver is None or (first_contact and not self._driver.first_contact):
                self.close()
                driver = self._make(first_contact)
                driver.setup()
                self._driver = driver
            self._driver.first_contact = first_contact
            return self._driver

    def supports(self, method: str) -> bool:
        with self.translated():
            return self.driver().supports(method)

    def require(self, method: str, purpose: str) -> None:
        if not self.supports(method):
            text = f"{self.name} can't {purpose}: its driver has no {method}"
            raise errors.InvalidRequest(text, public=f"The storage can't {purpose}.")

    def call(self, method: str, *args: Any) -> Any:
        with self.translated():
            hooks.reached(Point.DRIVER_CALLED, method)
            result = getattr(self.driver(), method)(*args)
            if method == "list_volumes":
                result = _listing(result)
            hooks.reached(Point.DRIVER_ANSWERED, method)
            return _location(result) if method in ("create_volume", "adopt_volume") else result

    def call_within(self, limit_s: float, method: str, *args: Any) -> Any:
        """For a call that changes nothing, and so can be left behind if it hangs."""
        done = background.start(f"{method} {self.name}", lambda: self.call(method, *args))
        if futures.wait([done], limit_s).not_done:
            raise errors.OutcomeUnknown(f"{self.name}: {method} did not answer within {limit_s:g} s")
        return done.result()

    @contextmanager
    def translated(self) -> Iterator[None]:
        """Give whatever the driver raises one of our classes, and keep its words from tenants."""
        try:
            yield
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
        if self.config and self.config.driver:
            for option in self.config.driver.options:
                if option.secret and (value := getattr(self.config.conf, option.dest)):
                    text = text.replace(str(value), "***")
        return text

    def close(self) -> None:
        driver, self._driver = self._driver, None
        try:
            if driver is not None:
                driver.close()
        except Exception as error:
            LOG.warning("%s did not close: %s", self.name, self.describe(error))


def make_driver(config: BackendConfig, state_path: Path, first_contact: bool) -> BaseDriver:
    if config.driver is None:
        raise errors.BackendError(str(config.load_error))
    driver = config.driver(config.section, config.conf)
    driver.first_contact, driver.state_path = first_contact, state_path
    return driver


def _listing(result: Iterable[object]) -> list[BackendVolume]:
    listed = []
    for each in result:
        if not isinstance(each, BackendVolume):
            raise errors.BackendError(f"list_volumes must give BackendVolume records, not {each!r:.60}")
        listed.append(each)
    return listed


def _location(result: object) -> Any:
    """As the ledger will hand it back: JSON as it is, and anything else as text."""
    return orjson.loads(orjson.dumps(result, default=lambda it: os.fsdecode(it) if isinstance(it, bytes) else str(it)))
