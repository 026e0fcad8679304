import subprocess
import sys
import time
from dataclasses import replace
from functools import cached_property
from itertools import count

import pytest

from capacity import BaseDriver
from capacity.errors import BackendError
from capacity.testing import SimulatedDriver, make_driver, run_checks
from capacity.testing.conformance import run_check
from capacity.units import GIB, MIB
from tests.support.kit import simulated_hooks


@pytest.fixture
def start(tmp_path):
    drivers = []

    def start(cls=SimulatedDriver, **options):
        drivers.append(make_driver(cls, state_path=tmp_path, **{"size_gb": 10, **options}))
        drivers[-1].setup()
        return drivers[-1]

    yield start
    for driver in drivers:
        driver.close()


def outcomes(results, status):
    return {result.name: result.message for result in results if result.status == status}


def reporting(**changes):
    class Misreporting(SimulatedDriver):
        def get_capacity_info(self):
            info = super().get_capacity_info()
            return replace(info, **{field: change(self, info) for field, change in changes.items()})

    return Misreporting


def ratio_from_the_section(driver, info):
    return info.available_gb * float(driver.conf.max_over_subscription_ratio)


class Cached(SimulatedDriver):
    @cached_property
    def first_report(self):
        return super().get_capacity_info()

    def get_capacity_info(self):
        return self.first_report


class CountsOnlyItsOwn(SimulatedDriver):
    def get_capacity_info(self):
        own_gb = sum(volume.size_gb for volume in self.list_volumes("") if volume.tags)
        return replace(super().get_capacity_info(), provisioned_gb=own_gb)


class DeletesOnlyOnce(SimulatedDriver):
    def delete_volume(self, volume):
        self.is_in_use(volume)
        super().delete_volume(volume)


class Recreates(SimulatedDriver):
    def create_volume(self, volume):
        self.delete_volume(volume)
        return super().create_volume(volume)


class ExtendCreates(SimulatedDriver):
    def extend_volume(self, volume):
        self.create_volume(volume)


class CreatesDecimalGb(SimulatedDriver):
    def create_volume(self, volume):
        return super().create_volume(replace(volume, size_bytes=int(volume.size_gb * 10**9)))


class DropsTags(SimulatedDriver):
    def list_volumes(self, pool):
        return [replace(volume, tags={}) for volume in super().list_volumes(pool)]

    adopt_volume = BaseDriver.adopt_volume


class SkipsForeignVolumes(SimulatedDriver):
    def delete_volume(self, volume):
        if all(volume.owns(each.tags) for each in self.list_volumes("") if each.backend_name == volume.backend_name):
            super().delete_volume(volume)


class MergesTags(SimulatedDriver):
    def adopt_volume(self, volume):
        (old,) = (each for each in self.list_volumes("") if each.backend_name == volume.backend_name)
        return super().adopt_volume(replace(volume, tags={**old.tags, **volume.tags}))


class FindsWithoutTags(SimulatedDriver):
    def find_volume(self, pool, name):
        return next((replace(each, tags={}) for each in self.list_volumes(pool) if each.backend_name == name), None)


class NotThreadSafe(SimulatedDriver):
    busy = False

    def create_volume(self, volume):
        if self.busy:
            raise RuntimeError("the connection is in use")
        self.busy = True
        try:
            time.sleep(0.03)
            return super().create_volume(volume)
        finally:
            self.busy = False


WRONG = {
    "written bytes as provisioned": (
        reporting(provisioned_gb=lambda _, info: info.allocated_gb),
        True,
        "provisioned_follows_sizes",
        "nominal sizes",
    ),
    "decimal GB provisioned": (
        reporting(provisioned_gb=lambda _, info: info.provisioned_gb * GIB / 10**9),
        False,
        "provisioned_follows_sizes",
        "2**30",
    ),
    "decimal GB available": (
        reporting(available_gb=lambda _, info: info.available_gb * GIB / 10**9),
        False,
        "thick_volumes_take_their_size",
        "not yet promised",
    ),
    "decimal GB available in a thin pool": (
        reporting(available_gb=lambda _, info: info.available_gb * GIB / 10**9),
        True,
        "thin_available_is_in_binary_gb",
        "10**9",
    ),
    "decimal GB created": (CreatesDecimalGb, False, "create_can_be_repeated", "at least this size"),
    "the section's ratio": (
        reporting(available_gb=ratio_from_the_section),
        True,
        "ratio_and_reserve_are_left_to_the_core",
        "the core applies",
    ),
    "its own ratio on free space": (
        reporting(available_gb=lambda _, info: info.available_gb * 1.5),
        True,
        "thin_volumes_take_what_is_written",
        "before any ratio",
    ),
    "its own ratio on the total": (
        reporting(available_gb=lambda _, info: 10 * 2 - info.provisioned_gb),
        True,
        "thin_volumes_take_what_is_written",
        "physical free space",
    ),
    "cached without an age": (Cached, False, "provisioned_follows_sizes", "age_s"),
    "blind to outside use": (CountsOnlyItsOwn, False, "outside_use_shows", "other people"),
    "second delete fails": (DeletesOnlyOnce, False, "delete_can_be_repeated", "known to be absent succeeds"),
    "create rewrites": (Recreates, False, "create_can_be_repeated", "never rewritten"),
    "create shrinks": (Recreates, False, "provisioned_follows_sizes", "never shrink"),
    "extend creates": (ExtendCreates, False, "extend_never_creates", "extend never creates"),
    "tags lost": (DropsTags, False, "listing_has_size_location_and_tags", "tags"),
    "silent delete": (SkipsForeignVolumes, False, "delete_never_pretends", "remove it or raise"),
    "tags merged": (MergesTags, False, "adopt_changes_only_the_tags", "replace them all"),
    "look-up differs": (FindsWithoutTags, False, "adopt_changes_only_the_tags", "what list_volumes does"),
    "not thread-safe": (NotThreadSafe, False, "twins_can_overlap", "calls may overlap, duplicates too"),
    "infinite": (reporting(available_gb=lambda *_: float("inf")), False, "report_is_valid", "not a size"),
}


@pytest.mark.parametrize(("cls", "thin", "check", "words"), WRONG.values(), ids=WRONG)
def test_wrong_driver_is_told_what_the_contract_requires_and_keeps_no_volume(start, cls, thin, check, words):
    driver = start(cls, thin_provisioning=thin)
    result = run_check(driver, check, "")
    assert (result.status, words in result.message) == ("failed", True), result
    assert driver.backend.volumes() == []


@pytest.mark.parametrize(
    "options",
    [{}, {"thin_provisioning": True}, {"age_s": 0.1}, {"age_s": 0.1, "thin_provisioning": True}, {"step_mb": 1000}],
    ids=str,
)
def test_simulated_driver_passes_and_leaves_other_volumes_alone(start, options):
    driver = start(maps_volumes=True, **options)
    driver.backend.put("theirs", 1)
    before = driver.backend.volumes()
    results = run_checks(driver, hooks=simulated_hooks(driver, start(name="other", **options)))
    assert outcomes(results, "failed") == {}
    assert set(outcomes(results, "skipped").values()) == {
        f"the pool is {'thin' if 'thin_provisioning' in options else 'thick'}"
    }
    assert driver.backend.volumes() == before


def test_all_pools_are_checked_unless_one_is_named(start):
    driver = start(pools=["a", "b"], store="disk")
    assert {result.pool for result in run_checks(driver) if result.status == "passed"} == {"a", "b"}
    assert {result.pool for result in run_checks(driver, "b")} == {"b"}
    assert "no pool 'c'" in outcomes(run_checks(driver, "c"), "failed")["report_is_valid"]


def test_some_outside_activity_fails_no_check(start):
    creates = count()

    class OnABusyPool(SimulatedDriver):
        def create_volume(self, volume):
            if (number := next(creates)) % 5 == 0:
                self.backend.put(f"theirs-{number}", 0.1)
            return super().create_volume(volume)

    assert outcomes(run_checks(start(OnABusyPool)), "failed") == {}


def test_driver_with_only_create_and_delete_passes_what_applies(tmp_path):
    class Minimal(BaseDriver):
        def create_volume(self, volume):
            (tmp_path / volume.backend_name).touch()

        def delete_volume(self, volume):
            (tmp_path / volume.backend_name).unlink(missing_ok=True)

    results = run_checks(make_driver(Minimal))
    assert outcomes(results, "failed") == {}
    assert "delete_can_be_repeated" in outcomes(results, "passed")
    assert outcomes(results, "skipped")["report_is_valid"] == "the driver has no get_capacity_info"
    assert list(tmp_path.iterdir()) == []


def test_nearly_full_pool_gets_no_volumes(start):
    driver = start(size_gb=100 * MIB / GIB)
    assert "the checks need 0.125 GB" in outcomes(run_checks(driver), "failed")["report_is_valid"]
    assert driver.backend.calls["create_volume"] == 0


def test_backend_that_is_down_fails_with_the_cause(start):
    driver = start()
    driver.backend.fail("get_capacity_info", times=None)
    assert outcomes(run_checks(driver), "failed") == {"report_is_valid": "simulated error in get_capacity_info"}


def test_volume_of_a_create_that_failed_is_removed(start):
    driver = start()
    driver.backend.fail("create_volume", error="timeout", when="after")
    assert "simulated timeout" in outcomes(run_checks(driver), "failed")["provisioned_follows_sizes"]
    assert driver.backend.volumes() == []


def test_volumes_are_removed_after_ctrl_c(start):
    class Interrupted(SimulatedDriver):
        def extend_volume(self, volume):
            raise KeyboardInterrupt

    driver = start(Interrupted)
    with pytest.raises(KeyboardInterrupt):
        run_checks(driver)
    assert driver.backend.volumes() == []


def test_volumes_that_cannot_be_removed_are_named(start):
    class Undeletable(SimulatedDriver):
        def delete_volume(self, volume):
            raise BackendError("read-only")

    driver = start(Undeletable)
    messages = " ".join(outcomes(run_checks(driver), "failed").values())
    left = driver.backend.volumes()
    assert left
    assert all(f"{volume.backend_name} may be left behind" in messages for volume in left)


def test_only_the_suite_imports_pytest():
    code = "import sys; from capacity.testing import SimulatedDriver, make_driver, run_checks; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "capacity.testing.conformance" in modules
    assert "pytest" not in modules
    assert "sqlalchemy" not in modules


def test_suite_fails_a_wrong_driver_under_pytest(tmp_path):
    (tmp_path / "test_mine.py").write_text(f"""
import pytest
from capacity.testing import DriverSuite, SimulatedDriver, make_driver

class Wrong(SimulatedDriver):
    def is_in_use(self, volume):
        return True

class TestMine(DriverSuite):
    @pytest.fixture
    def driver(self):
        driver = make_driver(Wrong, state_file={str(tmp_path / "state")!r})
        driver.setup()
        yield driver
        driver.close()
""")
    done = subprocess.run([sys.executable, "-m", "pytest", "-q"], cwd=tmp_path, capture_output=True, text=True)
    assert "2 failed, " in done.stdout
    assert "NOT CHECKED: open_volume_is_not_deleted: the kit can't open a volume" in done.stdout
    assert "is_in_use gave True for a new volume" in done.stdout


@pytest.mark.parametrize(("unit", "status"), [(1, "passed"), (1024, "failed")])
def test_written_sizes_must_be_bytes(tmp_path, unit, status):
    class Measuring(SimulatedDriver):
        def measure_volumes(self, pool, name):
            return {each.backend_name: each.allocated_bytes // unit for each in self.list_volumes(pool)}

    driver = make_driver(Measuring, state_file=tmp_path / "storage", thin_provisioning=True)
    driver.setup()
    assert run_check(driver, "thin_volumes_take_what_is_written", "", simulated_hooks(driver)).status == status
