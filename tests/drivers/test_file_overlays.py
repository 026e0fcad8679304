"""In a large folder the driver reads only what has changed, and still sees every new overlay."""

import errno
import os
from contextlib import closing
from pathlib import Path

import mock
import pytest

from capacity.drivers.file import inotify, overlays
from capacity.drivers.file import qcow2 as headers
from capacity.errors import VolumeInUse
from capacity.units import MIB
from tests.drivers.test_file import qcow2, start, volume
from tests.drivers.test_file_sites import posing_as

OVERLAY = qcow2(MIB, b"a")


def crowded(pool):
    driver = start(pool)
    for name in ("a", "ours"):
        driver.create_volume(volume(name))
    for number in range(overlays.MIN_WATCHED_FILES):
        (pool / f"other-{number}").touch()
    (pool / "image").write_bytes(qcow2(MIB))
    os.link(pool / "other-0", pool.parent / f"link-to-{pool.name}")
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


def after_lost_events(pool):
    for number in range(int(Path("/proc/sys/fs/inotify/max_queued_events").read_text()) + 1):
        os.utime(pool / f"other-{number % 2}")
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
    **{each.__name__: each for each in (renamed_in, untagged, after_lost_events, in_a_new_folder)},
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_an_overlay_that_appears_after_the_first_look_protects_its_backing_file(driver, pool, change):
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


def test_a_delete_reads_only_the_images_and_what_has_changed(driver, pool):
    (pool / "other-1").write_text("data")
    with mock.patch.object(headers, "read_header", wraps=headers.read_header) as reads:
        driver.delete_volume(volume("a"))
    assert sorted(call.args[1] for call in reads.call_args_list) == ["image", "other-1"]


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
def test_what_cannot_be_watched_is_read_each_time(pool, shortage):
    with shortage, closing(crowded(pool)) as driver:
        assert driver.is_in_use(volume("a")) is False
        (pool / "other-1").write_bytes(OVERLAY)
        assert driver.is_in_use(volume("a")) is True
