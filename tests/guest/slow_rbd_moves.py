"""Moves between the guest's LVM and the host's test cluster. Under emulation each of Ceph's commands takes seconds."""

import os
from pathlib import Path

from capacity.units import MIB
from tests.guest.moving import jobs
from tests.support.ceph import CephClient


def test_data_and_holes_survive_moves_between_lvm_and_rbd(site, lvm, thin):
    ceph = CephClient(os.environ["TEST_CEPH_CONF"])
    options = ceph.options("b", report_timeout=600, report_interval=3600)
    move, data = jobs(site, ceph={"volume_driver": "rbd", **options})
    move("thick")
    assert sum(extent["length"] for extent in ceph.json("rbd", "diff", move("ceph"))) < 12 * MIB
    assert Path(move("thin")).read_bytes() == data
    (moved,) = thin.list_volumes("")
    assert moved.allocated_bytes < 2 * MIB
    assert (sorted(lvm.sizes("vg")), ceph.json("rbd", "list", "b")) == (sorted(["pool", moved.backend_name]), [])
