"""The conformance kit as pytest tests."""

import warnings

import pytest

from capacity.drivers.base import BaseDriver
from capacity.testing.conformance import CHECKS, pools_of, run_check
from capacity.testing.hooks import Hooks


class NotChecked(UserWarning):
    """A check applies to the driver, but the kit had no way to run it."""


class DriverSuite:
    """Subclass it as `Test...`, with a fixture `driver` that gives your driver, set up, and perhaps one for `hooks`.

    A check that doesn't apply to the driver is skipped, with the reason. One that can't be run also warns.
    """

    @pytest.fixture
    def hooks(self) -> Hooks:
        return Hooks()

    @pytest.mark.parametrize("check", CHECKS)
    def test_contract(self, driver: BaseDriver, hooks: Hooks, check: str) -> None:
        results = [run_check(driver, check, pool, hooks) for pool in pools_of(driver)]
        failed = [f"{each.pool or driver.name}: {each.message}" for each in results if each.status == "failed"]
        if failed:
            pytest.fail("\n".join(failed), pytrace=False)
        if unchecked := [each for each in results if each.unchecked]:
            warnings.warn(f"NOT CHECKED: {check}: {unchecked[0].message}", NotChecked, stacklevel=1)
        if all(each.status == "skipped" for each in results):
            pytest.skip(results[0].message)
