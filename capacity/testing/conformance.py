"""The conformance kit: does a driver keep the contract, in behaviour and in numbers?

It is safe on a live backend. It touches only small volumes of its own, named `check-...`, and removes them.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal

from capacity.drivers.base import BaseDriver
from capacity.errors import describe
from capacity.testing import checks_calls, checks_figures
from capacity.testing.trial import Broken, FiguresOff, Skipped, Trial, reports

Status = Literal["passed", "failed", "skipped"]

#: A wrong driver is wrong every time; other people's work on the pool rarely spoils this many measurements.
MAX_ATTEMPTS = 5

CHECKS: Mapping[str, Callable[[Trial], None]] = {
    check.__name__: check
    for check in (
        checks_figures.report_is_valid,
        checks_figures.ratio_and_reserve_are_left_to_the_core,
        checks_figures.provisioned_follows_sizes,
        checks_figures.thick_volumes_take_their_size,
        checks_figures.thin_volumes_take_what_is_written,
        checks_figures.outside_use_shows,
        checks_calls.create_can_be_repeated,
        checks_calls.delete_can_be_repeated,
        checks_calls.delete_needs_no_location,
        checks_calls.delete_never_pretends,
        checks_calls.late_calls_never_shrink,
        checks_calls.extend_never_creates,
        checks_calls.twins_can_overlap,
        checks_calls.volumes_can_be_made_at_once,
        checks_calls.listing_has_size_location_and_tags,
        checks_calls.adopt_changes_only_the_tags,
        checks_calls.data_survives_a_copy_with_holes,
        checks_calls.idle_volume_is_not_in_use,
        checks_calls.fenced_volume_can_be_read,
        checks_calls.connection_info_names_kind_and_format,
    )
}
_FIRST, *_REST = CHECKS


@dataclass(frozen=True)
class CheckResult:
    name: str
    #: The driver's own key for the pool; "" where it reports a single one.
    pool: str
    status: Status
    message: str = ""


def run_checks(driver: BaseDriver, pool: str | None = None) -> list[CheckResult]:
    """Every check, on one pool or on all of a driver that is set up."""
    try:
        pools = pools_of(driver) if pool is None else [pool]
    except Exception as error:
        return [CheckResult(_FIRST, "", "failed", describe(error))]
    results = []
    for key in pools:
        results.append(first := run_check(driver, _FIRST, key))
        # A pool that is down or nearly full is no place for volumes.
        if first.status == "failed":
            results += [CheckResult(name, key, "skipped", f"{_FIRST} failed") for name in _REST]
        else:
            results += [run_check(driver, name, key) for name in _REST]
    return results


def pools_of(driver: BaseDriver) -> list[str]:
    return (list(reports(driver)) if driver.supports("get_capacity_info") else []) or [""]


def run_check(driver: BaseDriver, name: str, pool: str) -> CheckResult:
    for _ in range(MAX_ATTEMPTS):
        trial = Trial(driver, pool)
        try:
            status, message, in_doubt = _attempt(CHECKS[name], trial)
        finally:
            left = trial.clean_up()
        if left:
            return CheckResult(name, pool, "failed", "; ".join([message, *left] if status == "failed" else left))
        if not in_doubt:
            break
    return CheckResult(name, pool, status, message)


def _attempt(check: Callable[[Trial], None], trial: Trial) -> tuple[Status, str, bool]:
    try:
        check(trial)
    except Skipped as reason:
        return "skipped", str(reason), False
    except Broken as fault:
        return "failed", str(fault), isinstance(fault, FiguresOff)
    except Exception as error:
        return "failed", f"a call that must succeed raised {describe(error)}", False
    return "passed", "", False
