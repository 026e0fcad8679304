"""The conformance kit as pytest tests."""

import pytest

from capacity.drivers.base import BaseDriver
from capacity.testing.conformance import CHECKS, pools_of, run_check


class DriverSuite:
    """Subclass it as `Test...`, with a fixture `driver` that gives your driver, set up.

    A check that doesn't apply to the driver is skipped, with the reason.
    """

    @pytest.mark.parametrize("check", CHECKS)
    def test_contract(self, driver: BaseDriver, check: str) -> None:
        results = [run_check(driver, check, pool) for pool in pools_of(driver)]
        failed = [f"{each.pool or driver.name}: {each.message}" for each in results if each.status == "failed"]
        if failed:
            pytest.fail("\n".join(failed), pytrace=False)
        if all(each.status == "skipped" for each in results):
            pytest.skip(results[0].message)
