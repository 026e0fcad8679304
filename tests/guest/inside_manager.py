"""The manager over active LVM."""

from pathlib import Path

import pytest

from capacity import errors
from capacity.units import MIB
from tests.guest.moving import jobs


def test_an_empty_thin_pool_that_fills_its_whole_group_takes_volumes(site, lvm):
    lvm.run("vgcreate", "whole", "/dev/vdb")
    lvm.run("lvcreate", "--thin", "--extents", "100%FREE", "whole/any-name")
    assert lvm.run("vgs", "--noheadings", "-o", "free_count", "whole").strip() == "0"
    manager = site.start(thin={"volume_driver": "lvm", "volume_group": "whole", "thin_provisioning": True})
    manager.create_volume(5)
    (pool,) = manager.list_pools()
    assert pool.total_gb > 200
    assert (pool.provisioned_gb, pool.room_gb) == (5, pool.total_gb - 5)
    with pytest.raises(errors.NoValidPool):
        manager.create_volume(pool.room_gb + 0.001)
    site.close()
    lvm.run("vgremove", "--yes", "whole")


def test_data_and_holes_survive_moves_between_files_and_lvm(site, lvm, thin):
    move, data = jobs(site)
    assert Path(move("thick")).read_bytes() == data
    assert Path(move("thin")).read_bytes() == data
    assert thin.list_volumes("")[0].allocated_bytes < 2 * MIB
    file = Path(move("files"))
    assert file.read_bytes() == data
    assert file.stat().st_blocks * 512 < 2 * MIB
    assert list(lvm.sizes("vg")) == ["pool"]
