"""One check's use of one pool: the volumes that it makes, and ways to look at them."""

import time
import uuid
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import cached_property

from capacity.accounting.report import checked_figures
from capacity.drivers.base import BaseDriver
from capacity.errors import BackendError, describe
from capacity.model import LEDGER_TAG, TENANT_TAG, VOLUME_TAG, BackendVolume, CapacityInfo, Figures
from capacity.testing.hooks import Hooks
from capacity.units import MIB, round_up


class Broken(Exception):
    """The driver broke the contract. The message says what the contract requires."""


class FiguresOff(Broken):
    """Someone else's work on the pool could also explain it, so the check is worth repeating."""


class Skipped(Exception):
    """The check doesn't apply to this driver."""


class Unchecked(Skipped):
    """It applies, but the kit has no way to run it."""


def expect(condition: object, otherwise: str) -> None:
    if not condition:
        raise Broken(otherwise)


def must_succeed(call: Callable[[], object], what: str, contract: str) -> None:
    try:
        call()
    except Exception as error:
        raise Broken(f"{what} raised {describe(error)}; {contract}") from error


def new_tags() -> dict[str, str]:
    return {LEDGER_TAG: str(uuid.uuid4()), VOLUME_TAG: str(uuid.uuid4()), TENANT_TAG: "Driver_check.1"}


def reports(driver: BaseDriver) -> Mapping[str, CapacityInfo | BackendError]:
    report = driver.get_capacity_info()
    return report if isinstance(report, Mapping) else {"": report}


class Trial:
    def __init__(self, driver: BaseDriver, pool: str, hooks: Hooks) -> None:
        self.driver = driver
        self.pool = pool
        self.hooks = hooks
        self._to_remove: dict[str, BackendVolume] = {}

    def needs(self, *methods: str) -> None:
        for method in methods:
            if not self.driver.supports(method):
                raise Skipped(f"the driver has no {method}")

    def supported(self, methods: Iterable[str]) -> list[str]:
        return [method for method in methods if self.driver.supports(method)]

    def info(self) -> CapacityInfo:
        self.needs("get_capacity_info")
        pools = reports(self.driver)
        expect(self.pool in pools, f"the report has no pool {self.pool!r}")
        info = pools[self.pool]
        if isinstance(info, BackendError):
            raise info
        return info

    def figures(self) -> Figures:
        return checked_figures(self.info(), bool(self.driver.conf.thin_provisioning))

    @cached_property
    def first_info(self) -> CapacityInfo:
        return self.info() if self.driver.supports("get_capacity_info") else CapacityInfo(0, 0, 0)

    def up_to_date_figures(self) -> Figures:
        """Wait out the lag of the driver's reports, so that the figures include all earlier work."""
        time.sleep(self.first_info.age_s)
        return self.figures()

    def size_bytes(self, at_least_mb: int) -> int:
        return round_up(at_least_mb * MIB, max(MIB, self.first_info.step_bytes))

    def plan(self, at_least_mb: int = 4) -> BackendVolume:
        """A volume that isn't made yet. Whatever becomes of it, it is removed at the end."""
        name = f"check-{uuid.uuid4().hex[:14]}"
        size_bytes = self.size_bytes(at_least_mb)
        return self.track(BackendVolume(name, self.pool, size_bytes, tags=new_tags(), pool_id=self.first_info.pool_id))

    def track(self, volume: BackendVolume) -> BackendVolume:
        self._to_remove[volume.backend_name] = volume
        return volume

    def create(self, volume: BackendVolume | None = None) -> BackendVolume:
        volume = volume or self.plan()
        return self.track(replace(volume, location=self.driver.create_volume(volume)))

    def double(self, volume: BackendVolume) -> BackendVolume:
        larger = replace(volume, size_bytes=2 * volume.size_bytes)
        self.driver.extend_volume(larger)
        return self.track(larger)

    def delete(self, volume: BackendVolume) -> None:
        self.driver.delete_volume(volume)
        self._to_remove.pop(volume.backend_name, None)

    def listed(self, volume: BackendVolume) -> BackendVolume | None:
        """Its entry in the listing. Whenever a check looks there, `find_volume` must agree."""
        listed = self.in_listing(volume)
        if self.driver.supports("find_volume"):
            found = self.driver.find_volume(self.pool, volume.backend_name)
            # Physical use may change between the two calls.
            ours, theirs = (each and replace(each, allocated_bytes=None) for each in (found, listed))
            expect(ours == theirs, f"find_volume gave {found!r}; it must give what list_volumes does: {listed!r}")
        return listed

    def in_listing(self, volume: BackendVolume) -> BackendVolume | None:
        found = [each for each in self.driver.list_volumes(self.pool) if each.backend_name == volume.backend_name]
        expect(len(found) <= 1, f"list_volumes gave {volume.backend_name} {len(found)} times; each is listed once")
        return found[0] if found else None

    def write(self, volume: BackendVolume, data: bytes) -> None:
        with self.driver.open_volume(volume, "wb") as stream:
            stream.write(data)

    def read(self, volume: BackendVolume, count: int) -> bytes:
        data = bytearray()
        with self.driver.open_volume(volume, "rb") as stream:
            while len(data) < count and (more := stream.read(min(MIB, count - len(data)))):
                data += more
        return bytes(data)

    def clean_up(self) -> list[str]:
        """Remove the volumes, and say which of them would not go."""
        left = []
        # A snapshot goes before its volume.
        for volume in reversed(list(self._to_remove.values())):
            try:
                self.delete(volume)
            except Exception as error:
                left.append(f"{volume.backend_name} may be left behind, as deleting it raised {describe(error)}")
        return left
