"""Cinder's LVM driver, on a thick volume group."""

import uuid

import pytest

from capacity import errors
from capacity.testing import Hooks
from capacity.testing.conformance import CHECKS, run_check
from capacity.units import GIB
from tests.support import cinder
from tests.support.lvm import loop_group

pytestmark = [pytest.mark.storage, pytest.mark.slow]
#: They activate a volume, which takes device-mapper.
NEED_A_DEVICE = ("snapshot_keeps_its_data", "snapshot_counts_once", "clone_stands_alone")
HOSTS = [{"host": name, "initiator": f"iqn.2020-01.org.example:{name}"} for name in ("one", "two")]


@pytest.fixture
def lvm(tmp_path):
    with loop_group(tmp_path / "lvm", disk_mb=(6 * 1024 + 4,)) as lvm:
        yield lvm


def options(lvm):
    own = {"lvm_type": "default", "volume_clear": "none", "target_helper": "fake", "my_ip": "127.0.0.1"}
    return lvm.options("vg", target_ip_address="$my_ip", **own)


def test_the_contract_is_kept(lvm, tmp_path):
    hooks = Hooks(cut_off=lvm.hidden, connectors=HOSTS)
    with cinder.adapter(cinder.LVM, tmp_path, options(lvm)) as driver:
        results = [run_check(driver, check, "", hooks) for check in CHECKS if check not in NEED_A_DEVICE]
    passed, failed = cinder.outcomes(results)
    assert (failed, len(passed), lvm.sizes("vg")) == ({}, 22, {})


def test_a_pasted_section_takes_over_cinders_volumes_and_no_others(site, lvm):
    volume_id = str(uuid.uuid4())
    for name in (f"volume-{volume_id}", "root"):
        lvm.run("lvcreate", "--zero=n", "--size=1g", "--name", name, "vg")
    manager = site.start(disks={"volume_driver": cinder.LVM, "cinder_python": cinder.python(), **options(lvm)})
    refused, adopted = manager.adopt_all("disks")
    assert (adopted.volume.id, refused.volume) == (volume_id, None)
    assert "rename root on the storage first" in refused.error
    manager.extend_volume(volume_id, 2)
    new = manager.create_volume(2.5)
    with pytest.raises(errors.NoValidPool):
        manager.create_volume(1)
    assert lvm.sizes("vg") == {f"volume-{volume_id}": 2 * GIB, new.location: 3 * GIB, "root": GIB}
    manager.attach_volume(new, "vm", connector=HOSTS[0])
    assert manager.connection_info(new, holder="vm")["data"]["target_portal"] == "127.0.0.1:3260"
    manager.detach_volume(new, "vm")
    manager.delete_volume(volume_id)

    site.lose_ledger()
    assert [each.volume.id for each in site.manager().adopt_all("disks") if each.volume] == [new.id]
    assert lvm.sizes("vg") == {new.location: 3 * GIB, "root": GIB}
