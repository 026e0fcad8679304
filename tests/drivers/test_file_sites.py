"""The file driver on what real sites have: layers, containers, quotas, and disks that fail."""

import os
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import mock
import pytest

from capacity import errors
from capacity.drivers.file import mounts
from capacity.drivers.file.mounts import Mount
from capacity.units import GIB, MIB
from tests.drivers.test_file import NOBODY, names, start, volume
from tests.support.filesystems import layer, mounted, run
from tests.support.site import claimed, eventually, fill

pytestmark = pytest.mark.storage

THIN = {"thin_provisioning": True}


def overlay(disk, top):
    for name in ("lower", "upper", "work"):
        (disk / name).mkdir()
    layers = f"lowerdir={disk / 'lower'},upperdir={disk / 'upper'},workdir={disk / 'work'}"
    return layer(top, "mount", "-t", "overlay", "-o", layers, "overlay")


def fuse(folder, top):
    return layer(top, "bindfs", "--multithreaded", "--enable-lock-forwarding", os.fspath(folder))


def room_mb(manager, pool):
    manager.refresh()
    return manager.get_pool(pool).room_gb * 1024


def in_container(config, setup, code):
    """The output of code that has `manager`, in a process with mounts of its own."""
    prelude = "import sys, capacity\nmanager = capacity.VolumeManager.from_config(sys.argv[1])\n"
    command = ["unshare", "--mount", "sh", "-ec", f'{setup}; exec "$@"', "sh", sys.executable, "-c", prelude + code]
    return subprocess.run([*command, config], stdout=subprocess.PIPE, text=True, check=True, timeout=120).stdout


class TestUnknownFilesystem:
    """Two mounts of one folder play two hosts."""

    @pytest.fixture
    def hosts(self, tmp_path):
        (tmp_path / "server").mkdir()
        with (
            fuse(tmp_path / "server", tmp_path / "here") as here,
            fuse(tmp_path / "server", tmp_path / "there") as there,
        ):
            yield here, there

    def test_a_volume_that_qemu_holds_on_another_host_is_neither_moved_nor_deleted(self, site, hosts):
        manager = site.start(shared=site.files("here"), local=site.files("local"))
        made = manager.create_volume(16 / 1024, pools="shared")
        command = ["qemu-io", "-f", "raw", hosts[1] / Path(made.location).name]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as qemu:
            qemu.stdout.read(len("qemu-io>"))
            for call in (lambda: manager.move_volume(made, "local"), lambda: manager.delete_volume(made)):
                with pytest.raises(errors.VolumeInUse):
                    call()
        assert os.path.exists(made.location)

    def test_a_file_is_never_called_idle_but_a_user_on_this_host_is_seen(self, hosts):
        driver = start(hosts[0])
        with open(driver.create_volume(volume("a")), "rb"):
            assert driver.is_in_use(volume("a")) is True
        assert driver.is_in_use(volume("a")) is None
        assert driver.get_capacity_info().thin is True
        driver.delete_volume(volume("a"))
        assert names(hosts[1]) == []


def posing_as(kind, source, *options):
    return mock.patch("capacity.drivers.file.folder.mount_of", return_value=Mount("0:99", kind, source, "/", options))


def store_names(folder, *mount):
    with posing_as(*mount):
        info = start(folder).get_capacity_info()
    return {info.store_id, *info.store_aliases}


@pytest.mark.parametrize(
    ("one", "other", "shared"),
    [
        (("zfs", "tank/a"), ("zfs", "tank/deep/b"), True),
        (("zfs", "tank/a"), ("zfs", "other/a"), False),
        (("nfs", "Filer:/a"), ("nfs4", "filer:/b"), True),
        (("nfs4", "filer:/a", "addr=fd00::1"), ("nfs4", "[fd00::1]:/a", "addr=fd00::1"), True),
        (("nfs4", "filer:/a"), ("nfs4", "other:/a"), False),
        (("cifs", "//filer/a"), ("smb3", "//filer/b"), True),
        (("ceph", "mon1,mon2:/a"), ("fuse.ceph-fuse", "ceph-fuse"), True),
        (("gfs2", "/dev/dm-3"), ("gfs2", "/dev/dm-7"), True),
    ],
    ids=str,
)
def test_filesystems_that_this_machine_lacks_are_one_store_where_they_may_be(tmp_path, one, other, shared):
    assert bool(store_names(tmp_path, *one) & store_names(tmp_path, *other)) is shared


def test_a_pool_on_zfs_is_not_called_thick_but_can_prove_a_file_idle(tmp_path):
    with posing_as("zfs", "tank/a"):
        driver = start(tmp_path)
        driver.create_volume(volume("a"))
        assert (driver.get_capacity_info().thin, driver.is_in_use(volume("a"))) == (True, False)


class TestOneDisk:
    @pytest.fixture(params=["ext4", "xfs", "btrfs"])
    def disk(self, request, tmp_path):
        with mounted(request.param, 500, tmp_path / "disk") as disk:
            yield disk

    on_ext4 = pytest.mark.parametrize("disk", ["ext4"], indirect=True)

    @pytest.mark.parametrize("through", [overlay, fuse])
    def test_reached_directly_and_through_a_layer_is_promised_once(self, site, disk, through):
        with through(disk, site.folder / "top"):
            manager = site.start(a=site.files("disk/a", **THIN), b=site.files("top/b", **THIN))
            manager.create_volume(250 / 1024, pools="a")
            with pytest.raises(errors.NoValidPool, match="other users of its store"):
                manager.create_volume(250 / 1024, pools="b")
            manager.delete_volume(manager.create_volume(50 / 1024, pools="b"))

    def test_through_an_overlay_is_as_thick_as_it_is_itself(self, disk, tmp_path):
        with overlay(disk, tmp_path / "top") as top:
            driver = start(top)
            assert os.stat(driver.create_volume(volume("a", 8))).st_blocks * 512 >= 8 * MIB
            assert (driver.get_capacity_info().thin, driver.is_in_use(volume("a"))) == (False, False)

    @pytest.mark.parametrize("way", ["top", "disk/upper"])
    def test_a_volume_on_an_overlay_stays_while_it_is_open_by_either_path(self, site, disk, way):
        with overlay(disk, site.folder / "top"):
            manager = site.start(a=site.files("top/a"), b=site.files("b"))
            made = manager.create_volume(8 / 1024, pools="a")
            with open(site.folder / way / "a" / made.backend_name, "r+b"):
                for call in (manager.move_volume, manager.delete_volume):
                    with pytest.raises(errors.VolumeInUse):
                        call(made)
            assert manager.move_volume(made).pool == "b"

    @on_ext4
    @pytest.mark.parametrize(
        ("id_file", "other_id"),
        [("/etc/machine-id", "0" * 32), ("/proc/sys/kernel/random/boot_id", "0" * 36)],
        ids=["in a container with its own machine id", "after a reboot"],
    )
    def test_is_one_store_for_a_new_pool_that_reports_alone(self, site, disk, id_file, other_id):
        site.start(a=site.files("disk/a", **THIN)).create_volume(300 / 1024)
        (site.folder / "id").write_text(other_id)
        config = site.write(file="other.conf", b=site.files("disk/b", **THIN))
        setup = f"mount --bind {site.folder}/id {id_file}"
        assert float(in_container(config, setup, "print(manager.get_pool('b').room_gb * 1024)")) < 130

    @on_ext4
    @pytest.mark.parametrize("first", ["host", "container"])
    def test_is_one_store_for_a_container_that_sees_only_an_overlay(self, site, disk, first):
        code = "try: manager.create_volume(300 / 1024)\nexcept capacity.errors.NoValidPool: pass\nmanager.close()"
        with overlay(disk, site.folder / "top"):
            config = site.write(file="container.conf", b=site.files("top/b", **THIN))
            sides = {
                "host": lambda: fill(site.start(a=site.files("disk/a", **THIN)), 300 / 1024, pools="a"),
                "container": lambda: in_container(config, f"umount {disk.path}", code),
            }
            sides.pop(first)()
            sides.popitem()[1]()
            assert sum(claimed(site.manager()).values()) == 300 / 1024

    @on_ext4
    def test_and_another_of_its_size_stay_apart_where_an_overlay_shows_which_it_is_on(self, site, disk):
        with mounted("ext4", 500, site.folder / "same-size"), overlay(disk, site.folder / "top"):
            manager = site.start(a=site.files("same-size/a", **THIN), b=site.files("top/b", **THIN))
            assert fill(manager, 300 / 1024) == 600 / 1024

    @on_ext4
    def test_is_two_stores_on_the_deployers_word(self, site, disk):
        manager = site.start(**{name: site.files(f"disk/{name}", filesystem_name=name, **THIN) for name in "ab"})
        assert fill(manager, 300 / 1024) == 600 / 1024


class TestBtrfs:
    @pytest.fixture
    def disk(self, tmp_path):
        with mounted("btrfs", 600, tmp_path / "disk") as disk:
            yield disk

    def subvolume(self, disk, name, limit=None):
        run("btrfs", "quota", "enable", disk.path)
        run("btrfs", "subvolume", "create", disk / name)
        if limit:
            run("btrfs", "qgroup", "limit", limit, disk / name)

    def test_a_thick_volume_that_fills_the_disk_can_be_rewritten(self, disk):
        run("chattr", "+c", disk.path)
        with open(start(disk / "pool").create_volume(volume("a", 400)), "r+b", buffering=0) as guest:
            block = os.urandom(MIB)
            for step in (1, 2):
                for number in range(0, 400, step):
                    assert os.pwrite(guest.fileno(), block, number * MIB) == MIB
                    if number % 32 == 0:
                        os.fsync(guest.fileno())
            os.fsync(guest.fileno())

    def test_room_is_kept_for_rewriting_a_volume_that_is_copied_on_write(self, disk):
        driver = start(disk / "pool")
        (disk / "pool/old").write_bytes(os.urandom(64 * MIB))
        assert driver.get_capacity_info().unbacked_gb == 0
        driver.adopt_volume(volume("old", 64))
        assert driver.get_capacity_info().unbacked_gb * GIB == 64 * MIB
        with pytest.raises(errors.BackendError, match="copied on write"):
            driver.extend_volume(volume("old", 364))
        driver.extend_volume(volume("old", 164))
        assert driver.get_capacity_info().unbacked_gb * GIB == 164 * MIB

    def test_growth_that_is_copied_on_write_takes_nothing_promised_to_another_pool(self, site, disk):
        manager = site.start(a=site.files("disk/a"), b=site.files("disk/b", **THIN))
        (disk / "a/old").write_bytes(os.urandom(16 * MIB))
        old = manager.adopt_volume("a", "old")
        manager.create_volume((room_mb(manager, "b") - 200) / 1024, pools="b")
        with pytest.raises(errors.NoValidPool, match="growth counts twice"):
            manager.extend_volume(old, (16 + 190) / 1024)
        manager.extend_volume(old, (16 + 80) / 1024)
        assert room_mb(manager, "b") <= 48
        # Until it commits, btrfs can count what it has just reserved twice.
        eventually(lambda: manager.refresh() and room_mb(manager, "b") == pytest.approx(40, abs=8))

    @pytest.mark.parametrize("folder", ["disk/limited", "disk/limited/volumes"])
    @pytest.mark.parametrize("options", [{}, THIN], ids=["thick", "thin"])
    def test_a_subvolumes_limit_binds_its_pool_and_no_other(self, site, disk, folder, options):
        self.subvolume(disk, "limited", "100M")
        manager = site.start(a=site.files(folder, **options), b=site.files("disk/free", **options))
        assert room_mb(manager, "a") == 95
        assert room_mb(manager, "b") > 400
        with open(manager.create_volume(95 / 1024, pools="a").location, "r+b") as guest:
            guest.write(os.urandom(95 * MIB))
            os.fsync(guest)
        assert room_mb(manager, "a") == 0

    def test_a_limit_counts_as_shared_if_a_folder_under_it_cannot_be_read(self, disk):
        self.subvolume(disk, "limited", "100M")
        driver, scandir = start(disk / "limited/a"), os.scandir
        (disk / "limited/private").mkdir()
        assert driver.get_capacity_info().quota_gb is not None

        def refusing(path):
            if str(path).endswith("private"):
                raise PermissionError
            return scandir(path)

        with mock.patch("os.scandir", refusing):
            info = driver.get_capacity_info()
        assert (info.quota_gb, info.available_gb < 100 / 1024) == (None, True)

    def test_two_pools_under_one_limit_promise_it_once(self, site, disk):
        self.subvolume(disk, "limited", "100M")
        manager = site.start(**{name: site.files(f"disk/limited/{name}", **THIN) for name in "ab"})
        assert fill(manager, 30 / 1024) == 90 / 1024

    def test_the_limit_of_a_higher_group_binds_its_members_and_for_all_that_a_user_knows_any(self, disk):
        for name in ("member", "other"):
            self.subvolume(disk, name)
            os.chown(disk / name, NOBODY, NOBODY)
        for words in ("create 1/1", "create 2/1", "assign --no-rescan 0/256 1/1", "assign --no-rescan 1/1 2/1"):
            subprocess.run(["btrfs", "qgroup", *words.split(), disk.path], capture_output=True)
        run("btrfs", "qgroup", "limit", "100M", "2/1", disk.path)
        member, other = start(disk / "member"), start(disk / "other")
        assert member.get_capacity_info().available_gb * 1024 < 100 < other.get_capacity_info().available_gb * 1024
        # pytest keeps its own folders from other users.
        with tempfile.TemporaryDirectory() as top, layer(Path(top), "mount", "--bind", disk.path), as_nobody():
            assert start(Path(top, "member")).get_capacity_info().available_gb * 1024 < 100


@contextmanager
def as_nobody():
    os.seteuid(NOBODY)
    try:
        yield
    finally:
        os.seteuid(0)


class TestUnwritable:
    @pytest.fixture
    def disk(self, tmp_path):
        with mounted("ext4", 100, tmp_path / "disk") as disk:
            yield disk

    def fail(self, disk):
        run("mount", "-o", "remount,errors=remount-ro", disk.path)
        (source,) = (each.source for each in mounts.mounts().values() if each.point == str(disk.path))
        Path("/sys/fs/ext4", Path(source).name, "trigger_fs_error").write_text("test")

    @pytest.mark.parametrize("how", ["remount", "error", "mount", "immutable"])
    def test_pool_is_down_with_the_reason_and_gets_no_claims(self, site, disk, how):
        manager = site.start(a=site.files("disk/a"), b=site.files("b", total_capacity_gb=0.05))
        manager.refresh()
        if how == "error":
            self.fail(disk)
        elif how == "immutable":
            run("chattr", "+i", disk / "a")
        else:
            run("mount", "-o", "remount,ro" if how == "remount" else "remount,bind,ro", disk.path)
        manager.refresh()
        pool = manager.get_pool("a")
        assert pool.state == "down"
        assert ("write access" if how == "immutable" else "read-only") in pool.reason
        assert manager.create_volume(0.01).pool == "b"
        assert claimed(manager)["a"] == 0

    def test_a_create_that_finds_it_read_only_leaves_no_cleanup(self, site, disk):
        manager = site.start(a=site.files("disk/a"), b=site.files("b", total_capacity_gb=0.05))
        manager.refresh()
        run("mount", "-o", "remount,ro", disk.path)
        assert manager.create_volume(0.01).pool == "b"
        assert claimed(manager)["a"] == 0

    def test_pool_without_inodes_says_so_and_can_be_emptied(self, site):
        with layer(site.folder / "few", "mount", "-t", "tmpfs", "-o", "size=64M,nr_inodes=8", "tmpfs") as few:
            manager = site.start(a=site.files("few"))
            made = manager.create_volume(0.001)
            for number in range(os.statvfs(few).f_favail - 1):
                (few / str(number)).touch()
            manager.refresh()
            with pytest.raises(errors.NoValidPool, match="is full: its filesystem has no inodes left"):
                manager.create_volume(0.001)
            manager.delete_volume(made)
            assert manager.create_volume(0.001).pool == "a"
