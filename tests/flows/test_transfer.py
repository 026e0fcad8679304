import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from unittest import mock

import pytest

from capacity import errors
from capacity.flows.transfer import Transfers
from capacity.ledger import transfers, volumes
from capacity.ledger.database import Database
from capacity.manager import admin
from capacity.model import TENANT_TAG
from capacity.testing.simulated import SimulatedDriver
from tests.support.site import let_leases_run_out


def use(manager, tenant):
    quota = manager.get_quota(tenant)
    return quota.claimed_gb, quota.claimed_volumes, quota.claimed_snapshots


def tagged(site):
    return {each.tags[TENANT_TAG] for each in site.storage("a").volumes()}


def test_a_volume_and_its_snapshots_change_tenant_quota_and_tags(any_site):
    manager = any_site.start(a=20)
    other = manager.create_volume(1, tenant="blue")
    volume = manager.create_volume(2, "db", tenant="blue", same_pool_as=other)
    own, lent = manager.create_snapshot(volume), manager.create_snapshot(volume, for_tenant="backup")
    transfer = manager.create_transfer("db", tenant="blue")
    assert manager.list_volumes(status="awaiting-transfer") == [manager.get_volume(volume)]
    assert manager.accept_transfer(transfer.id, transfer.auth_key, "red").status == "available"

    assert [use(manager, each) for each in ("blue", "red", "backup")] == [(1, 1, 0), (4, 1, 1), (2, 0, 1)]
    assert [manager.get_snapshot(each).tenant for each in (own, lent)] == ["red", "backup"]
    assert manager.get_affinity(volume).same_pool_as == () and manager.list_transfers() == []
    assert [each.action for each in manager.volume_history(volume, tenant="red")] == ["accept"]
    assert manager.volume_history(volume, tenant="blue")[-1].action == "give away"
    assert manager.audit() == []
    manager.extend_volume(volume, 3)
    manager.delete_volume(volume, cascade=True)
    assert (use(manager, "red"), manager.audit()) == ((0, 0, 0), [])


def test_after_a_lost_ledger_it_comes_back_as_the_new_tenants(site):
    manager = site.start(a=10)
    volume = manager.create_volume(1, tenant="blue")
    manager.create_snapshot(volume)
    manager.transfer_volume(volume, "red/ü")
    manager.close()
    shutil.rmtree(site.folder / "state")
    assert [each.volume.tenant for each in site.manager().adopt_all("a")] == ["red/ü", "red/ü"]


def test_an_offered_volume_stays_as_it_is(site):
    manager = site.start(a=10, b=5)
    volume = manager.create_volume(1)
    snapshot = manager.create_snapshot(volume)
    manager.create_transfer(volume)
    for call in (
        lambda: manager.delete_volume(volume, cascade=True),
        lambda: manager.extend_volume(volume, 2),
        lambda: manager.attach_volume(volume, "vm"),
        lambda: manager.reserve_volume(volume),
        lambda: manager.move_volume(volume, "b"),
        lambda: manager.revert_volume(volume, snapshot),
        lambda: manager.create_snapshot(volume),
        lambda: manager.delete_snapshot(snapshot),
        lambda: manager.create_transfer(volume),
    ):
        with pytest.raises(errors.Conflict, match="awaiting-transfer"):
            call()
    with pytest.raises(errors.VolumeInUse):
        manager.create_transfer(manager.attach_volume(manager.create_volume(1), "vm"))


def test_a_tenant_gets_nothing_past_its_quota_or_outside_its_policy(site):
    manager = site.start(extra="[policy:apart]\npools = b\ntenants = green", a=10, b=5)
    volume = manager.create_volume(2, tenant="blue")
    manager.create_snapshot(volume)
    manager.set_quota("red", gb=3)
    with pytest.raises(errors.QuotaExceeded, match="needs 4 more"):
        manager.transfer_volume(volume, "red")
    with pytest.raises(errors.InvalidRequest, match="policy apart"):
        manager.transfer_volume(volume, "green")
    assert (manager.get_volume(volume).status, use(manager, "blue"), tagged(site)) == ("available", (4, 1, 1), {"blue"})


def test_an_offer_that_is_withdrawn_in_mid_accept_leaves_the_old_tags(site):
    manager, hand_over = site.start(a=10), transfers.hand_over
    transfer = manager.create_transfer(manager.create_volume(1, tenant="blue"))

    def too_late(tx, *arguments):
        transfers.withdraw(tx, transfer)
        return hand_over(tx, *arguments)

    with mock.patch.object(transfers, "hand_over", too_late), pytest.raises(errors.NotFound):
        manager.accept_transfer(transfer, transfer.auth_key, "red")
    assert (tagged(site), use(manager, "red"), manager.audit()) == ({"blue"}, (0, 0, 0), [])


def test_of_rivals_with_one_key_one_gets_it(any_site):
    manager = any_site.start(a=10)
    transfer = manager.create_transfer(manager.create_volume(1, tenant="blue"))
    with ThreadPoolExecutor(4) as threads:
        tries = [threads.submit(manager.accept_transfer, transfer, transfer.auth_key, f"t{n}") for n in range(4)]
    (winner,) = [each.result().tenant for each in tries if not each.exception()]
    assert {each.tenant for each in manager.list_quotas() if each.claimed_gb} == tagged(any_site) == {winner}


def test_a_restored_ledger_has_no_offers_and_audit_finds_a_transfer_that_it_lacks(site):
    manager, backup = site.start(a=10), site.folder / "backup"
    transfer = manager.create_transfer(volume := manager.create_volume(1, tenant="blue"))
    admin.backup_ledger(manager.config, backup)
    manager.accept_transfer(transfer, transfer.auth_key, "red")
    admin.restore_ledger(manager.config, backup, replace=True, keep_tokens=False)
    manager.refresh()
    with pytest.raises(errors.NotFound):
        manager.accept_transfer(transfer, transfer.auth_key, "green")
    for call in (lambda: manager.create_volume(source_volume=volume), lambda: manager.extend_volume(volume, 2)):
        with pytest.raises(errors.CapacityError):
            call()
    assert "another tenant's" in manager.adopt_all("a")[0].error
    (finding,) = manager.audit()
    assert finding.code == "wrong_tenant"
    assert [each.commands for each in finding.remedies] == [
        (f"capacity volume transfer {volume.id} {tenant}",) for tenant in ("blue", "red")
    ]
    for tenant in ("blue", "red"):
        manager.transfer_volume(volume, tenant)
        assert (tagged(site), manager.audit()) == ({tenant}, [])


STALE = {
    "delete": lambda m, v, s: m.delete_volume(v, cascade=True, tenant="blue"),
    "delete its snapshot": lambda m, v, s: m.delete_snapshot(s, tenant="blue"),
    "extend": lambda m, v, s: m.extend_volume(v, 2, tenant="blue"),
    "clone": lambda m, v, s: m.create_volume(source_volume=v, tenant="blue"),
    "clone its snapshot": lambda m, v, s: m.create_volume(snapshot=s, tenant="blue"),
    "snapshot": lambda m, v, s: m.create_snapshot(v, tenant="blue"),
    "revert": lambda m, v, s: m.revert_volume(v, s, tenant="blue"),
    "retype": lambda m, v, s: m.retype_volume(v, "gold", tenant="blue"),
    "update": lambda m, v, s: m.update_volume(v, name="mine", tenant="blue"),
    "attach": lambda m, v, s: m.attach_volume(v, "vm", tenant="blue"),
    "reserve": lambda m, v, s: m.reserve_volume(v, tenant="blue"),
    "forget": lambda m, v, s: m.forget_volume(v, tenant="blue"),
    "offer": lambda m, v, s: m.create_transfer(v, tenant="blue"),
}


@pytest.mark.parametrize("retention", [0, 60])
def test_what_the_old_tenant_had_looked_up_before_the_transfer_does_nothing(site, retention):
    manager, find = site.start({"delete_retention": retention}, a=99), volumes.find
    manager.create_type("gold")
    for name, call in STALE.items():
        snapshot = manager.create_snapshot(volume := manager.create_volume(1, tenant="blue"))
        with closing(Database(manager.config)) as db:
            seen = {each.id: db.read(volumes.get, each.id) for each in (volume, snapshot)}
        manager.transfer_volume(volume, "red")
        before = manager.list_volumes(), manager.list_snapshots()
        with (
            mock.patch.object(
                volumes, "find", lambda tx, its_id, *more, seen=seen: seen.get(its_id) or find(tx, its_id, *more)
            ),
            pytest.raises((errors.NotFound, errors.Conflict)),
        ):
            call(manager, volume, snapshot)
        assert (manager.list_volumes(), manager.list_snapshots()) == before, name
    assert (use(manager, "blue"), manager.audit()) == ((0, 0, 0), [])


def test_a_delete_after_an_accept_that_died_is_called_off_and_a_transfer_mends_it(site):
    manager = site.start(a=site.files("a"))
    transfer = manager.create_transfer(volume := manager.create_volume(0.01, tenant="blue"))
    dead = mock.patch.object(Transfers, "_tag_as_on_record", lambda self: None)
    with (
        dead,
        mock.patch.object(transfers, "hand_over", side_effect=errors.Conflict("x")),
        pytest.raises(errors.Conflict),
    ):
        manager.accept_transfer(transfer, transfer.auth_key, "red")
    manager.delete_transfer(transfer)
    with pytest.raises(errors.BackendError):
        manager.delete_volume(volume)
    let_leases_run_out(manager)
    assert "wrong_tags" not in [each.code for each in manager.audit()]
    manager.reconcile()
    assert [each.code for each in manager.audit()] == ["wrong_tenant"]
    manager.delete_volume(manager.transfer_volume(volume, "blue"))
    assert (manager.list_volumes(), manager.audit()) == ([], [])


@pytest.mark.parametrize("lacking", ["list_volumes", "adopt_volume"])
def test_a_driver_that_could_not_retag_it_keeps_the_volume_for_its_tenant(site, lacking):
    supports = SimulatedDriver.supports
    with mock.patch.object(SimulatedDriver, "supports", lambda self, name: name != lacking and supports(self, name)):
        manager = site.start(a=10)
        volume = manager.create_volume(1, tenant="blue")
        with pytest.raises(errors.InvalidRequest, match="can't list and change tags"):
            manager.transfer_volume(volume, "red")
        manager.delete_volume(volume, tenant="blue")
    assert list(site.storage("a").volumes()) == []
