"""Agents over active LVM."""

from pathlib import Path

from capacity.units import MIB
from tests.support.broker import through_agents


def test_data_survives_moves_between_the_agents_of_thick_and_thin_lvm(site, lvm):
    thick = {"volume_driver": "lvm", "volume_group": "vg"}
    with through_agents(site, thick=thick, thin=thick | {"lvm_thin_pool": "pool"}) as manager:
        volume = manager.create_volume(8 / 1024, pools="thick")
        with open(volume.location, "r+b") as device:
            device.write(data := b"data".ljust(5 * MIB, b"\0") + b"more")
        assert Path(manager.move_volume(volume).location).read_bytes() == data.ljust(8 * MIB, b"\0")
        assert len(lvm.sizes("vg")) == 2
        manager.delete_volume(volume)
