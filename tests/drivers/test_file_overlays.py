"""An overlay, or what may be one, keeps its backing file, though in a large folder only what has changed is read."""

import errno
import fcntl
import mmap
import os
import signal
import tempfile
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import mock
import pytest

from capacity import VolumeManager
from capacity.drivers.file import inotify, locks, overlays
from capacity.drivers.file import qcow2 as headers
from capacity.errors import VolumeInUse
from capacity.hooks import Point
from capacity.units import MIB
from tests.drivers.test_file import NOBODY, as_root, qcow2, start, volume
from tests.drivers.test_file_filesystems import free_mb
from tests.drivers.test_file_sites import as_nobody, overlay, posing_as
from tests.support.faults import interrupt
from tests.support.filesystems import KINDS, layer, mounted, run
from tests.support.site import Site, let_leases_run_out

OVERLAY = qcow2(MIB, b"a")


def crowded(pool):
    """A driver that begins to watch at its next look."""
    driver = start(pool)
    for name in ("a", "ours"):
        driver.create_volume(volume(name))
    for number in range(overlays.MIN_WATCHED_FILES):
        (pool / f"other-{number}").touch()
    (pool / "image").write_bytes(qcow2(MIB))
    os.link(pool / "other-0", pool.parent / f"link-to-{pool.name}")
    for _ in range(overlays.UNWATCHED_LOOKS):
        assert driver.is_in_use(volume("a")) is False
    return driver


@pytest.fixture
def pool(tmp_path):
    return tmp_path / "pool"


@pytest.fixture
def driver(pool):
    with closing(crowded(pool)) as driver:
        assert driver.is_in_use(volume("a")) is False
        yield driver


def renamed_in(pool):
    (pool.parent / "new").write_bytes(OVERLAY)
    (pool.parent / "new").rename(pool / "ours")


def untagged(pool):
    (pool / "ours").write_bytes(OVERLAY)
    os.removexattr(pool / "ours", "user.capacity")


def untagged_through_a_link_elsewhere(pool):
    os.link(pool / "ours", link := pool.parent / "link-to-ours")
    link.write_bytes(OVERLAY)
    os.removexattr(link, "user.capacity")


def after_lost_events(pool):
    for _ in range(int(Path("/proc/sys/fs/inotify/max_queued_events").read_text()) // 4 + 1):
        (pool / "other-1").rename(pool / "away")
        (pool / "away").rename(pool / "other-1")
    (pool / "new").write_bytes(OVERLAY)


def in_a_new_folder(pool):
    pool.rename(old := pool.parent / "old")
    pool.mkdir()
    for name in (".capacity-pool", "a"):
        (old / name).rename(pool / name)
    (pool / "new").write_bytes(OVERLAY)


CHANGES = {
    "new": lambda pool: (pool / "new").write_bytes(OVERLAY),
    "overwritten": lambda pool: (pool / "other-1").write_bytes(OVERLAY),
    "rebased": lambda pool: (pool / "image").write_bytes(OVERLAY),
    "through a link elsewhere": lambda pool: (pool.parent / "link-to-pool").write_bytes(OVERLAY),
    **{
        each.__name__: each
        for each in (renamed_in, untagged, untagged_through_a_link_elsewhere, after_lost_events, in_a_new_folder)
    },
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_an_overlay_that_appears_in_a_watched_folder_protects_its_backing_file(driver, pool, change):
    change(pool)
    assert driver.is_in_use(volume("a")) is True
    with pytest.raises(VolumeInUse, match="is the backing file of"):
        driver.delete_volume(volume("a"))


def test_a_file_is_read_again_after_each_write_though_it_stays_open(driver, pool):
    with open(pool / "other-1", "r+b", buffering=0) as file:
        for header in (b"plain", OVERLAY, b"plain", OVERLAY):
            os.pwrite(file.fileno(), header, 0)
            assert driver.is_in_use(volume("a")) is (header == OVERLAY)
    (pool / "other-1").unlink()
    driver.delete_volume(volume("a"))


@pytest.mark.parametrize("mapped_first", [True, False], ids=["before the watch", "after it"])
def test_a_header_written_through_a_mapping_is_seen_while_it_stays_mapped(pool, mapped_first):
    with closing(crowded(pool)) as driver:
        os.truncate(pool / "other-1", mmap.PAGESIZE)
        if not mapped_first:
            assert driver.is_in_use(volume("a")) is False
        with open(pool / "other-1", "r+b") as file, mmap.mmap(file.fileno(), 0) as mapping:
            file.close()
            for _ in range(2 if mapped_first else 0):
                assert driver.is_in_use(volume("a")) is False
            mapping[: len(OVERLAY)] = OVERLAY
            with pytest.raises(VolumeInUse, match="is the backing file of 'other-1'"):
                driver.delete_volume(volume("a"))


def read_by_a_look(driver):
    """Besides the image, which is always read."""
    with mock.patch.object(headers, "opened", wraps=headers.opened) as opens:
        assert driver.is_in_use(volume("a")) is False
    return {call.args[1] for call in opens.call_args_list} - {"image"}


def test_a_look_reads_only_the_image_and_what_was_opened_or_renamed(driver, pool):
    (pool / "other-1").write_text("data")
    (pool / "other-2").read_text()
    (pool / "other-3").rename(pool / "renamed")
    assert [read_by_a_look(driver) for _ in range(3)] == [{"other-1", "other-2", "renamed"}, set(), set()]


def test_a_process_that_moves_one_volume_watches_nothing(tmp_path):
    site = Site(tmp_path)
    config = site.write(a=site.files("a"), b=site.files("b"))
    for number in range(overlays.MIN_WATCHED_FILES):
        (tmp_path / "a" / f"other-{number}").touch()
    with VolumeManager.from_config(config) as manager, mock.patch.object(inotify, "Inotify") as instances:
        assert manager.move_volume(manager.create_volume(0.001, pools=["a"]), "b").pool == "b"
    instances.assert_not_called()


def test_a_file_is_read_each_time_only_while_it_is_open_for_writing(driver, pool):
    with open(pool / "other-1", "r+b"):
        assert [read_by_a_look(driver) for _ in range(3)] == [{"other-1"}] * 3
    assert [read_by_a_look(driver) for _ in range(3)] == [{"other-1"}, set(), set()]


def test_a_header_written_just_before_the_watch_begins_is_seen(driver, pool):
    def after_a_write(fd, step, real=locks.without_writers):
        (pool / "other-1").write_bytes(OVERLAY)
        return real(fd, step)

    (pool / "other-1").write_text("data")
    with mock.patch.object(locks, "without_writers", after_a_write):
        assert driver.is_in_use(volume("a")) is True
    assert driver.is_in_use(volume("a")) is True


@pytest.fixture
def nobodys():
    """A crowded pool that is not root's, and its driver. pytest keeps its own folders from other users."""
    with tempfile.TemporaryDirectory() as folder, closing(crowded(pool := Path(folder, "pool"))) as driver:
        for path in (folder, pool, *pool.iterdir()):
            os.chown(path, NOBODY, NOBODY)
        yield pool, driver


def give_to_root(path, mode):
    os.chown(path, 0, 0)
    path.chmod(mode)


@as_root
def test_a_file_that_this_user_may_not_lease_is_read_each_time(nobodys):
    pool, driver = nobodys
    give_to_root(pool / "other-1", 0o644)
    with as_nobody():
        assert [read_by_a_look(driver) for _ in range(3)][1:] == [{"other-1"}] * 2


@as_root
def test_a_volume_that_libvirt_has_taken_along_with_a_possible_overlay_is_in_use(nobodys):
    pool, driver = nobodys
    for name in ("a", "image"):
        give_to_root(pool / name, 0o600)
    with as_nobody(), pytest.raises(VolumeInUse, match="may be the backing file of 'image'"):
        driver.is_in_use(volume("a"))


@as_root
def test_a_file_that_this_user_may_not_read_protects_every_volume_until_it_may(nobodys):
    pool, driver = nobodys
    give_to_root(pool / "image", 0o600)
    with as_nobody():
        for call in (driver.is_in_use, driver.delete_volume):
            with pytest.raises(VolumeInUse, match=f"may be the backing file of 'image': user {NOBODY} needs the right"):
                call(volume("a"))
    (pool / "image").chmod(0o644)
    with as_nobody():
        driver.delete_volume(volume("a"))
    assert not (pool / "a").exists()


@as_root
@pytest.mark.parametrize("name", ["ours", "other-1"], ids=["a volume that libvirt has taken", "an empty file"])
def test_what_cannot_be_an_overlay_need_not_be_readable(nobodys, name):
    pool, driver = nobodys
    give_to_root(pool / name, 0o600)
    with as_nobody():
        driver.delete_volume(volume("a"))
    assert not (pool / "a").exists()


@contextmanager
def leased(path):
    with open(path, "r+b") as file:
        fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)
        fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_WRLCK)
        yield file


def test_an_image_is_read_and_counted_once_its_lease_is_given_up(driver, pool):
    before_gb = driver.get_capacity_info().provisioned_gb
    (image := pool / "new.qcow2").write_bytes(qcow2(1024 * MIB, b"a"))
    with leased(image) as file, mock.patch("time.sleep", lambda _: file.close()):
        assert driver.is_in_use(volume("a")) is True
    with leased(image) as file, mock.patch("time.sleep", lambda _: file.close()):
        assert driver.get_capacity_info().provisioned_gb == before_gb + 1


def test_a_volume_stays_available_while_a_possible_overlay_cannot_be_read(tmp_path, monkeypatch):
    monkeypatch.setattr(headers, "LEASE_WAIT_S", 0)
    site = Site(tmp_path)
    with VolumeManager.from_config(site.write(a=site.files("a"), b=site.files("b"))) as manager:
        made = manager.create_volume(0.001, pools=["a"])
        (image := tmp_path / "a" / "image").write_bytes(qcow2(MIB))
        with leased(image):
            for call in (manager.delete_volume, lambda volume_id: manager.move_volume(volume_id, "b")):
                with pytest.raises(VolumeInUse, match="may be the backing file of 'image': another process has a"):
                    call(made.id)
        assert manager.get_volume(made.id) == made
        manager.delete_volume(made.id)
        assert manager.list_volumes() == []


def test_leased_images_share_one_wait(driver, pool):
    before_gb = driver.get_capacity_info().provisioned_gb
    for number in range(5):
        (pool / f"{number}.qcow2").write_bytes(qcow2(1024 * MIB))
    looks = (
        (lambda: driver.get_capacity_info().provisioned_gb - before_gb, 5),
        (lambda: sum(each.size_gb for each in driver.list_volumes("") if each.backend_name.endswith(".qcow2")), 5),
        (lambda: driver.is_in_use(volume("a")), False),
    )
    for look, expected in looks:
        with ExitStack() as stack:
            files = [stack.enter_context(leased(pool / f"{number}.qcow2")) for number in range(5)]

            def give_up_those_asked_for(_, files=files):
                for file in files:
                    if not file.closed and fcntl.fcntl(file, fcntl.F_GETLEASE) != fcntl.F_WRLCK:
                        file.close()

            with mock.patch("time.sleep", side_effect=give_up_those_asked_for) as waits:
                assert (look(), waits.call_count) == (expected, 1)


@pytest.mark.parametrize(("given_up", "waited_s"), [(5, 7.5), (2, 6), (0, 3)])
def test_the_wait_goes_on_while_leases_are_given_up(pool, given_up, waited_s):
    clock = mock.Mock(monotonic=lambda: 1 + 1.5 * clock.sleep.call_count)
    with closing(start(pool)) as driver, ExitStack() as stack, mock.patch.object(headers, "time", clock):
        images = [pool / f"{number}.qcow2" for number in range(5)]
        for image in images:
            image.write_bytes(qcow2(1024 * MIB))
        files = [stack.enter_context(leased(image)) for image in images][:given_up]
        clock.sleep.side_effect = lambda _: files and files.pop().close()
        assert (int(driver.get_capacity_info().provisioned_gb), clock.monotonic() - 1) == (given_up, waited_s)


def test_an_unfinished_copy_is_discarded_by_a_choice_despite_a_possible_overlay(site, monkeypatch):
    monkeypatch.setattr(headers, "LEASE_WAIT_S", 0)
    manager = site.start(a=site.files("a"), b=site.files("b"))
    made = manager.create_volume(0.001, pools=["a"])
    interrupt("create_volume", lambda: manager.move_volume(made, "b"), Point.DRIVER_ANSWERED)
    let_leases_run_out(manager)
    (image := site.folder / "b" / "image").write_bytes(qcow2(MIB))
    assert len(list(image.parent.glob("[!.]*"))) == 2
    with leased(image):
        manager.keep_copy(made, "a", made.backend_name, force=True)
    assert ([each.id for each in manager.list_volumes()], list(image.parent.glob("[!.]*"))) == ([made.id], [image])


def test_an_unfinished_copy_is_kept_only_for_a_proven_overlay(driver, pool, monkeypatch):
    monkeypatch.setattr(headers, "LEASE_WAIT_S", 0)
    driver.create_volume(copy := volume("copy", tags={"volume_id": "V", "unfinished": "1"}))
    (pool / "new").write_bytes(qcow2(MIB, b"copy"))
    with pytest.raises(VolumeInUse, match="is the backing file of 'new'"):
        driver.delete_volume(copy)
    (pool / "new").unlink()
    with leased(pool / "image"):
        assert driver.is_in_use(copy) is False
        driver.delete_volume(copy)
    assert not (pool / "copy").exists()


@as_root
@pytest.mark.parametrize("way", ["private", "missing"])
def test_an_overlay_whose_path_cannot_be_followed_protects_the_volume_of_that_name(nobodys, way):
    pool, driver = nobodys
    (pool.parent / "private").mkdir(0o700)
    (pool.parent / "private" / "pool").symlink_to(pool)
    (pool / "new").write_bytes(qcow2(MIB, bytes(pool.parent / way / "pool" / "a")))
    (pool / "new").chmod(0o644)
    with as_nobody():
        with pytest.raises(VolumeInUse, match=r"may be the backing file of 'new': that names .* can't be reached"):
            driver.delete_volume(volume("a"))
        driver.delete_volume(volume("ours"))
    assert [(pool / name).exists() for name in ("a", "ours")] == [True, False]


@pytest.mark.storage
@as_root
def test_another_users_mount_on_a_subfolder_is_passed_over(nobodys, tmp_path):
    pool, driver = nobodys
    with layer(pool / "theirs", "bindfs", "--no-allow-other", os.fspath(tmp_path)), as_nobody():
        with pytest.raises(PermissionError):
            os.lstat(pool / "theirs")
        driver.delete_volume(volume("a"))
    assert not (pool / "a").exists()


def test_a_folder_with_tags_files_is_not_watched(driver, pool):
    (pool / ".capacity-tags-0").touch()
    assert [len(read_by_a_look(driver)) for _ in range(2)] == [overlays.MIN_WATCHED_FILES] * 2


@pytest.mark.storage
@pytest.mark.parametrize("kind", KINDS)
def test_a_watched_volumes_space_is_free_right_after_its_delete(kind, tmp_path):
    with mounted(kind, 512, tmp_path / "disk") as disk, closing(crowded(disk / "pool")) as driver:
        size_mb = free_mb(driver) - 16
        for name in ("b", "c", "d"):
            driver.create_volume(volume(name, size_mb))
            assert driver.is_in_use(volume(name)) is False
            driver.delete_volume(volume(name, size_mb))
            assert free_mb(driver) >= size_mb


@pytest.mark.storage
@as_root
def test_an_overlay_that_is_mounted_over_a_file_is_seen(driver, pool):
    (outside := pool.parent / "outside").write_bytes(OVERLAY)
    run("mount", "--bind", outside, pool / "other-1")
    try:
        assert driver.is_in_use(volume("a")) is True
    finally:
        run("umount", pool / "other-1")
    assert driver.is_in_use(volume("a")) is False


@pytest.mark.storage
def test_in_the_upper_folder_of_a_mount_an_overlay_is_seen_though_no_event_tells_of_it(tmp_path):
    silent = mock.patch.object(inotify.Inotify, "events", return_value=[])
    with overlay(tmp_path, tmp_path / "top") as top, silent, closing(crowded(tmp_path / "upper" / "pool")) as driver:
        assert driver.is_in_use(volume("a")) is False
        (top / "pool" / "other-1").write_bytes(OVERLAY)
        assert driver.is_in_use(volume("a")) is True


def test_on_zfs_an_overlay_is_seen_though_no_event_tells_of_it(pool):
    silent = mock.patch.object(inotify.Inotify, "events", return_value=[])
    with posing_as("zfs", "tank/a"), silent, closing(crowded(pool)) as driver:
        assert driver.is_in_use(volume("a")) is False
        (pool / "other-1").write_bytes(OVERLAY)
        assert driver.is_in_use(volume("a")) is True


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_leaves_its_parent_the_news(driver, pool):
    (pool / "new").write_bytes(OVERLAY)
    if not (child := os.fork()):
        status = 1
        try:
            status = int(not driver.is_in_use(volume("a")))
        finally:
            os._exit(status)
    assert (os.waitpid(child, 0)[1], driver.is_in_use(volume("a"))) == (0, True)


@pytest.mark.parametrize(
    "shortage",
    [
        mock.patch.object(inotify, "Inotify", side_effect=OSError(errno.EMFILE, "Too many open files")),
        mock.patch.object(inotify, "max_watches", return_value=0),
    ],
    ids=["instances", "watches"],
)
@pytest.mark.parametrize("change", [CHANGES["overwritten"], untagged_through_a_link_elsewhere], ids=["other", "ours"])
def test_what_cannot_be_watched_is_read_each_time(pool, shortage, change):
    with shortage, closing(crowded(pool)) as driver:
        assert driver.is_in_use(volume("a")) is False
        change(pool)
        assert driver.is_in_use(volume("a")) is True
