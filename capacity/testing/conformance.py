"""The conformance kit: does a driver keep the contract, in behaviour and in numbers?

It is safe on a live backend. It touches only small volumes of its own, named `check-...`, and removes them.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal

from capacity.drivers.base import BaseDriver
from capacity.errors import describe
from capacity.testing import (
    checks_calls,
    checks_figures,
    checks_guests,
    checks_live,
    checks_outages,
    checks_pools,
    checks_snapshots,
)
from capacity.testing.hooks import Hooks
from capacity.testing.trial import Broken, FiguresOff, Skipped, Trial, Unchecked, reports

Status = Literal["passed", "failed", "skipped"]

#: A check of figures is repeated, since other work on the pool can spoil a measurement. A wrong driver fails them all.
MAX_ATTEMPTS = 5

CHECKS: Mapping[str, Callable[[Trial], None]] = {
    check.__name__: check
    for check in (
        checks_figures.report_is_valid,
        checks_figures.ratio_and_reserve_are_left_to_the_core,
        checks_figures.provisioned_follows_sizes,
        checks_figures.thick_volumes_take_their_size,
        checks_figures.thin_volumes_take_what_is_written,
        checks_figures.thin_available_is_in_binary_gb,
        checks_figures.outside_use_shows,
        checks_pools.identity_never_changes,
        checks_pools.identity_survives_a_restart,
        checks_pools.pools_have_ids_of_their_own,
        checks_pools.shared_space_is_one_store,
        checks_pools.listing_keeps_to_its_pool,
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
        checks_guests.connection_info_leads_to_the_volume,
        checks_guests.no_secret_is_handed_out,
        checks_guests.open_volume_is_in_use,
        checks_guests.open_volume_is_not_deleted,
        checks_guests.open_volume_survives_other_calls,
        checks_guests.open_volume_is_not_fenced,
        checks_guests.fence_stops_or_notices_a_writer,
        checks_live.mapping_calls_can_be_repeated,
        checks_live.each_host_has_its_own_mapping,
        checks_live.only_connect_gives_its_secrets,
        checks_live.preallocation_keeps_the_data,
        checks_snapshots.snapshot_keeps_its_data,
        checks_snapshots.snapshot_counts_once,
        checks_snapshots.clone_stands_alone,
        checks_snapshots.revert_happens_once,
        checks_outages.no_call_succeeds_without_the_storage,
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
    #: It was skipped although it applies to the driver, so a fault there would have gone unseen.
    unchecked: bool = False


def run_checks(driver: BaseDriver, pool: str | None = None, hooks: Hooks | None = None) -> list[CheckResult]:
    """Every check, on one pool or on all of a driver that is set up."""
    try:
        pools = pools_of(driver) if pool is None else [pool]
    except Exception as error:
        return [CheckResult(_FIRST, "", "failed", describe(error))]
    results = []
    for key in pools:
        results.append(first := run_check(driver, _FIRST, key, hooks))
        # A pool that is down or nearly full is no place for volumes.
        if first.status == "failed":
            results += [CheckResult(name, key, "skipped", f"{_FIRST} failed", unchecked=True) for name in _REST]
        else:
            results += [run_check(driver, name, key, hooks) for name in _REST]
    return results


def pools_of(driver: BaseDriver) -> list[str]:
    return (list(reports(driver)) if driver.supports("get_capacity_info") else []) or [""]


def run_check(driver: BaseDriver, name: str, pool: str, hooks: Hooks | None = None) -> CheckResult:
    for _ in range(MAX_ATTEMPTS):
        trial = Trial(driver, pool, hooks or Hooks())
        try:
            outcome = _attempt(CHECKS[name], trial)
        finally:
            left = trial.clean_up()
        faults = [str(outcome)] if isinstance(outcome, Broken) else []
        if left or not isinstance(outcome, FiguresOff):
            break
    if faults or left:
        return CheckResult(name, pool, "failed", "; ".join([*faults, *left]))
    if outcome:
        return CheckResult(name, pool, "skipped", str(outcome), unchecked=isinstance(outcome, Unchecked))
    return CheckResult(name, pool, "passed")


def _attempt(check: Callable[[Trial], None], trial: Trial) -> Broken | Skipped | None:
    try:
        check(trial)
    except (Broken, Skipped) as outcome:
        return outcome
    except Exception as error:
        return Broken(f"a call that must succeed raised {describe(error)}")
    return None
