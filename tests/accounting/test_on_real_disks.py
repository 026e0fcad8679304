import pytest

from capacity import errors
from tests.support.filesystems import mounted
from tests.support.site import claimed, fill, let_leases_run_out

pytestmark = pytest.mark.storage
STEP_GB = 1 / 32


@pytest.mark.parametrize("thin", [False, True])
def test_two_folders_on_one_filesystem_promise_it_once(site, thin):
    with mounted("tmpfs", 330, site.folder / "disk"):
        manager = site.start(
            a=site.files("disk/a", thin_provisioning=thin), b=site.files("disk/b", thin_provisioning=thin)
        )
        assert fill(manager, STEP_GB) == 10 * STEP_GB


def test_thick_files_that_take_an_extra_block_still_fill_the_cap(site):
    with mounted("ext4", 2600, site.folder / "disk"):
        assert fill(site.start(a=site.files("disk/a", total_capacity_gb=2)), 1) == 2


def test_an_unmounted_pool_is_down_and_no_delete_there_counts(site):
    with mounted("ext4", 128, site.folder / "disk") as disk:
        manager = site.start(a=site.files("disk"))
        volume = manager.create_volume(STEP_GB)
        disk.unmount()
        for each in (manager, site.manager()):
            with pytest.raises(errors.BackendError):
                each.delete_volume(volume)
            # First, because it waits for the report that follows the delete.
            assert each.get_pool("a").state == "down"
            with pytest.raises(errors.NoValidPool, match="mounted"):
                each.create_volume(STEP_GB)
        assert list(disk.path.iterdir()) == []
        assert claimed(manager) == {"a": STEP_GB}
        disk.mount()
        manager.reconcile()
        assert claimed(manager) == {"a": 0}
        assert not (disk / volume.backend_name).exists()


def test_a_pool_on_the_ledgers_disk_leaves_it_room_to_commit(site):
    with mounted("ext4", 256, site.folder / "disk"):
        manager = site.start({"state_path": "disk/state"}, a=site.files("disk/a"))
        manager.create_volume(manager.list_pools()[0].room_gb - 1 / 512)
        fill(manager, 1 / 1024)
        for volume in manager.list_volumes():
            manager.delete_volume(volume)
        assert manager.audit() == []
        manager.close()


def fill_disk(path):
    with pytest.raises(OSError, match="No space"), open(path, "wb", buffering=0) as file:
        for _ in range(100_000):
            file.write(bytes(1 << 16))


def test_a_full_disk_under_the_pool_fails_over_and_leaks_nothing(site):
    with mounted("tmpfs", 128, site.folder / "disk") as disk:
        manager = site.start(a=site.files("disk/a"), b=site.files("b", total_capacity_gb=STEP_GB))
        volume = manager.create_volume(STEP_GB)
        fill_disk(disk / "junk")
        with pytest.raises((errors.BackendError, errors.NoValidPool)):
            manager.extend_volume(volume, 2 * STEP_GB)
        assert manager.create_volume(STEP_GB).pool == "b"
        assert claimed(manager) == {"a": STEP_GB, "b": STEP_GB}
        assert (manager.reconcile(), manager.audit()) == ([], [])


@pytest.mark.parametrize("commits_left", range(0, 12, 2))
def test_a_full_disk_under_the_ledger_is_a_clear_error_and_loses_nothing(site, commits_left):
    with mounted("tmpfs", 16, site.folder / "disk") as disk:
        manager = site.start({"state_path": "disk/state"}, "[database]\ntimeout = 0.2", a=site.files("a"))
        acknowledged = [manager.create_volume(1 / 1024)]
        (disk / "spare").write_bytes(bytes(commits_left * 20_000))
        fill_disk(disk / "junk")
        (disk / "spare").unlink()
        with pytest.raises(errors.LedgerUnavailable, match="full"):
            for _ in range(50):
                acknowledged.append(manager.create_volume(1 / 1024))
        (disk / "junk").unlink()
        let_leases_run_out(manager)
        manager.reconcile()
        assert manager.audit() == []
        listed = manager.list_volumes()
        assert {volume.id for volume in acknowledged} <= {volume.id for volume in listed}
        assert {path.name for path in (site.folder / "a").glob("vol-*")} == {volume.backend_name for volume in listed}
        manager.close()
