"""Live moves onto LVM and off it, under a libvirtd in the guest. Its VM has no system: the monitor writes for one."""

from pathlib import Path

from capacity.units import MIB
from tests.support.libvirtd import Libvirtd, VmSite
from tests.support.site import sql


def test_a_running_vms_disk_moves_between_files_and_lvm(lvm, thin):
    import libvirt_qemu

    with Libvirtd(groups=["disk"]) as libvirtd:
        site = VmSite(libvirtd)
        manager = site.start(
            files=site.files("files", thin_provisioning=True),
            thick={"volume_driver": "lvm", "volume_group": "vg"},
            thin={"volume_driver": "lvm", "volume_group": "vg", "lvm_thin_pool": "pool"},
        )
        volume = manager.attach_volume(manager.create_volume(16 / 1024, pools="files"), "vm")
        claimed_bytes = set()
        with libvirtd.vm("vm", manager.connection_info(volume), writes=False) as vm:
            for number, pool in enumerate(("thin", "thick", "files"), 1):

                def write(*_, number=number):
                    claimed_bytes.update(
                        n for (n,) in sql(manager, "SELECT copy_bytes FROM claims WHERE copy_bytes > 0")
                    )
                    line = f'qemu-io -d virtio-disk0/virtio-backend "write -q -P {number} {number}M 4k"'
                    assert not libvirt_qemu.qemuMonitorCommand(vm.domain, line, 1).strip()

                moved = manager.move_volume(volume, pool, progress=write)
                assert (
                    manager.extend_volume(volume, moved.size_gb + 4 / 1024).size_bytes == vm.domain.blockInfo("vda")[0]
                )
                if pool == "thin":
                    # QEMU writes a block device's zeros, so all of it must have been claimed.
                    assert claimed_bytes == {thin.list_volumes("")[0].allocated_bytes} == {16 * MIB}
        assert Path(moved.location).read_bytes()[MIB : 4 * MIB : MIB] == bytes([1, 2, 3])
        assert (list(lvm.sizes("vg")), manager.audit()) == (["pool"], [])
        site.close()
