"""Cinder's SPDK driver, which can't list its volumes, against a mock on loopback."""

import json
import shutil
import uuid
from dataclasses import replace

import pytest

from capacity import errors
from capacity.testing import Hooks, run_checks
from capacity.units import GIB
from tests.support import cinder, spdk
from tests.support.cinder import create, planned, sized

pytestmark = [pytest.mark.servers, pytest.mark.slow, pytest.mark.xdist_group("cinder")]
HOSTS = [{"host": name, "nqn": f"nqn.2014-08.org.example:{name}"} for name in ("one", "two")]


@pytest.fixture(scope="module")
def target():
    with spdk.serving(spdk.Target(first=100, second=50)) as target:
        yield target


@pytest.fixture(scope="module")
def driver(target, tmp_path_factory):
    with cinder.adapter(cinder.SPDK, tmp_path_factory.mktemp("spdk"), target.options()) as driver:
        yield driver


def test_the_contract_is_kept(target, driver):
    passed, failed = cinder.outcomes(run_checks(driver, "first", Hooks(cut_off=target.down, connectors=HOSTS)))
    assert (failed, len(passed)) == ({}, 28)
    assert (target.lvols, target.subsystems) == ({}, {})


def test_a_pool_that_the_driver_would_not_use_takes_nothing(driver):
    pools = driver.get_capacity_info()
    assert (pools["first"].full_because, pools["second"].available_gb) == (None, 50)
    assert "would put a volume in first" in pools["second"].full_because


def test_an_extend_without_an_answer_can_never_shrink_the_volume(target, driver):
    volume = create(driver, pool="first")
    target.hold = "bdev_lvol_resize"
    with pytest.raises(errors.OutcomeUnknown):
        driver.extend_volume(sized(volume, 3))
    # Only the records are left of what this process knew.
    driver.close()
    driver.setup()
    with pytest.raises(errors.BackendError, match="could shrink it; ask for 3 GB"):
        driver.extend_volume(sized(volume, 2))
    driver.extend_volume(sized(volume, 3))
    with pytest.raises(errors.BackendError, match="would shrink it by landing after this one"):
        driver.extend_volume(sized(volume, 4))
    target.land()
    driver.extend_volume(sized(volume, 2))
    assert target.sizes_gb()[volume.location] == 3
    driver.delete_volume(volume)


def test_a_larger_extend_waits_only_for_the_settle_time_and_a_refused_one_blocks_nothing(target, driver):
    volume = create(driver, pool="first")
    target.hold = "bdev_lvol_resize"
    with cinder.setting(driver, cinder_settle_time=0), pytest.raises(errors.OutcomeUnknown):
        driver.extend_volume(sized(volume, 2))
    with pytest.raises(errors.BackendError, match="no space"):
        driver.extend_volume(sized(volume, 1000))
    driver.extend_volume(sized(volume, 4))
    assert target.sizes_gb()[volume.location] == 4
    driver.delete_volume(volume)


def test_a_create_that_lands_after_its_delete_goes_with_the_next(target, driver):
    volume, target.hold = planned(pool="first"), "bdev_lvol_create"
    with pytest.raises(errors.OutcomeUnknown):
        driver.create_volume(volume)
    driver.delete_volume(volume)
    target.land()
    assert len(target.lvols) == 1
    driver.delete_volume(volume)
    assert target.lvols == {}


def test_a_volume_is_not_made_anew_while_a_delete_may_land_on_it(target, driver):
    volume, target.hold = planned(pool="first"), "bdev_lvol_create"
    with pytest.raises(errors.OutcomeUnknown):
        driver.create_volume(volume)
    target.land()
    target.hold = "bdev_lvol_delete"
    with pytest.raises(errors.OutcomeUnknown):
        driver.create_volume(volume)
    with pytest.raises(errors.BackendError, match="may still land"):
        driver.create_volume(volume)
    target.land()
    driver.delete_volume(volume)
    assert target.lvols == {}


def test_the_export_stays_until_the_last_host_has_left(target, driver):
    volume = create(driver, pool="first")
    (nqn,) = {driver.connect_volume(volume, host)["data"]["nqn"] for host in HOSTS}
    with pytest.raises(errors.InvalidRequest, match="nqn"):
        driver.connect_volume(volume, {"host": "three"})
    driver.disconnect_volume(volume, HOSTS[0])
    with pytest.raises(errors.VolumeInUse, match="is mapped"):
        driver.delete_volume(volume)
    assert list(target.subsystems) == [nqn]
    driver.disconnect_volume(volume, HOSTS[1])
    assert target.subsystems == {}
    driver.delete_volume(volume)


def test_a_password_that_the_array_repeats_is_in_no_error(target, driver):
    with target.down(), pytest.raises(errors.BackendError, match=r"nothing is served to operator:\*\*\*") as caught:
        driver.get_capacity_info()
    assert spdk.PASSWORD not in str(caught.value)


def test_other_storage_under_the_section_is_left_alone(target, driver):
    with pytest.raises(errors.BackendError, match="not cinder:other"):
        driver.create_volume(replace(planned(pool="first"), pool_id="cinder:other"))
    assert target.lvols == {}


def test_a_site_is_taken_over_from_an_export_and_is_down_without_its_records(site):
    volume_id, moved_to, snapshot_id = (str(uuid.uuid4()) for _ in range(3))
    rows = [
        {"id": snapshot_id, "volume_id": volume_id, "volume_size": 2, "project_id": "blue"},
        {"id": volume_id, "_name_id": moved_to, "size": 2, "host": "old@array#lvs", "project_id": "blue"}
        | {"metadata": {"lun": "7"}, "admin_metadata": {"readonly": "False"}, "provider_auth": None},
        {"id": str(uuid.uuid4()), "size": 9, "host": "old@another#lvs"},
    ]
    (site.folder / "rows.json").write_text("\n".join(map(json.dumps, rows)))
    with spdk.serving(spdk.Target(lvs=10)) as target:
        for name in (f"volume-{moved_to}", f"snapshot-{snapshot_id}"):
            target.add(name, 2 * GIB, "lvs")
        own = {"volume_driver": cinder.SPDK, "cinder_python": cinder.python(), "cinder_stats_lag": 0}
        manager = site.start(array={**own, "cinder_export": "rows.json", **target.options()})
        assert [each.volume.id for each in manager.adopt_all("array#lvs")] == [volume_id, snapshot_id]
        assert manager.extend_volume(volume_id, 3).tenant == "blue"
        assert target.sizes_gb() == {f"volume-{moved_to}": 3, f"snapshot-{snapshot_id}": 2}
        manager.delete_snapshot(snapshot_id)
        site.close()

        manager = site.manager()
        assert (manager.adopt_all("array#lvs"), manager.audit()) == ([], [])
        assert manager.refresh()[0].room_gb == 7
        site.close()

        shutil.rmtree(site.folder / "state" / "cinder")
        with pytest.raises(errors.CapacityError, match="Restore them"):
            site.manager().delete_volume(volume_id)
        assert target.sizes_gb() == {f"volume-{moved_to}": 3}


def test_a_clone_that_was_cut_short_leaves_nothing_on_its_source(target, driver):
    before, volume = target.sizes_gb(), create(driver, pool="first")
    clone, target.hold = replace(planned(pool="first"), origin=volume.backend_name), "bdev_lvol_clone"
    with pytest.raises(errors.OutcomeUnknown):
        driver.clone_volume(clone, volume)
    target.held.clear()
    driver.delete_volume(clone)
    assert target.sizes_gb() == {**before, volume.location: 1}
    driver.delete_volume(volume)


def test_after_a_restore_a_size_that_nothing_shows_must_be_given(target, driver, tmp_path):
    volume, path = create(driver, pool="first"), driver.state_path / "cinder/test/records.sqlite"
    older = path.read_bytes()
    driver.extend_volume(sized(volume, 5))
    path.write_bytes(older)
    for call in (lambda: driver.extend_volume(sized(volume, 2)), lambda: cinder.clone(driver, volume)):
        with pytest.raises(errors.BackendError, match="may have grown"):
            call()
    row = {"id": volume.location.removeprefix("volume-"), "host": "any@test#first", "size": 5}
    (tmp_path / "rows").write_text(json.dumps(row))
    with cinder.setting(driver, cinder_export=str(tmp_path / "rows")):
        driver.setup()
    driver.extend_volume(sized(volume, 2))
    assert target.sizes_gb()[volume.location] == 5
    driver.extend_volume(sized(volume, 6))
    assert target.sizes_gb()[volume.location] == 6
    driver.delete_volume(volume)
