"""Snapshots, clones and the trash on active LVM: its own in a thin pool, and copies in a thick group."""

from contextlib import contextmanager

import mock
import pytest

from capacity.drivers.lvm import LvmDriver
from capacity.drivers.lvm.client import Client
from capacity.testing import make_driver
from tests.support import snapshot_cases as cases


@pytest.fixture(scope="module")
def group(lvm):
    lvm.run("vgcreate", "--physicalextentsize", "1m", "small", "/dev/vdb")
    lvm.run("lvcreate", "--thin", "--size", "512m", "small/thin")
    yield {"volume_driver": "lvm", "volume_group": "small"}
    lvm.run("vgremove", "--yes", "small")


@pytest.fixture
def thick(site, lvm, group):
    rig = cases.Rig(site, LvmDriver, **group)
    yield rig
    site.close()
    if left := [f"small/{name}" for name in lvm.sizes("small") if name != "thin"]:
        assert all(name.startswith(("small/vol-", "small/snap-")) for name in left), left
        # Quicker than a delete of each.
        lvm.run("lvremove", "--yes", *left)


@pytest.fixture
def thin(thick):
    thick.section["lvm_thin_pool"], thick.clones = "thin", True
    return thick


@contextmanager
def before_the_first_rename(act):
    """Between the driver's look at the mark and its command."""
    real, acts = Client.run, [act]

    def run(client, *args, **keywords):
        if "lvrename" in args and acts:
            acts.pop()()
        return real(client, *args, **keywords)

    with mock.patch.object(Client, "run", run):
        yield
    assert not acts


def test_a_thick_snapshot_is_refused_or_can_always_be_diverged_from(thick):
    held_gb = make_driver(LvmDriver, volume_group="small").get_capacity_info().provisioned_gb
    cases.a_thick_snapshot_is_refused_or_can_always_be_diverged_from(thick, cap_gb=held_gb + cases.gb(100))


def test_a_clone_is_claimed_in_full(thin):
    cases.a_clone_is_claimed_in_full(thin)


def test_a_clone_stays_beside_its_source_if_it_fits(thin):
    cases.a_clone_stays_beside_its_source_if_it_fits(thin)


def test_a_clone_that_fails_to_grow_is_whole_or_gone(thin):
    cases.a_clone_that_fails_to_grow_is_whole_or_gone(thin)


def test_a_deleted_parent_no_longer_counts(thin):
    cases.a_deleted_parent_counts_for_as_long_as_it_is_kept(thin)


def test_clones_take_no_physical_space(thin):
    cases.copies_never_fill_a_thin_pool(thin, copied=False, size_mb=8)


def test_an_interrupted_revert_is_whole_and_costs_no_quota(thick):
    cases.an_interrupted_revert_is_whole_and_costs_no_quota(thick, [cases.BEFORE_THE_CALL])


def test_a_late_revert_does_nothing(thin):
    cases.a_late_revert_does_nothing(thin, before_the_first_rename)


def test_an_old_ledger_purges_nothing_that_was_undeleted(thin):
    cases.an_old_ledger_purges_nothing_that_was_undeleted(thin)
