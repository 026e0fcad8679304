"""Pools on one disk, of which a process can ask only some."""

import subprocess
from pathlib import Path

import pytest

from capacity import errors

pytestmark = pytest.mark.storage


@pytest.fixture
def disk(site):
    """Of 100 MiB, with the pools a and b. Gives a function that opens a manager with some of them."""
    (site.folder / "disk").mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=100M", "tmpfs", site.folder / "disk"]).returncode:
        pytest.skip("needs the right to mount")
    try:
        yield lambda names: site.start(**{name: site.files(f"disk/{name}") for name in names})
    finally:
        site.close()
        subprocess.run(["umount", site.folder / "disk"], check=True)


def room_mib(manager, pool="a"):
    manager.refresh()
    return manager.get_pool(pool).room_gb * 1024


def trim(volume):
    subprocess.run(["fallocate", "--punch-hole", "--length", str(volume.size_bytes), volume.location], check=True)


@pytest.mark.parametrize("first", ["ab", "b"], ids=["known before", "joins later"])
def test_a_trim_on_a_pool_that_is_not_asked_frees_nothing(disk, first):
    trim(disk(first).create_volume(60 / 1024, pools="b"))
    only_a = disk("a")
    assert room_mib(only_a) == 35
    with pytest.raises(errors.NoValidPool):
        only_a.create_volume(40 / 1024)


def test_room_comes_back_after_outside_use_though_a_pool_is_never_asked_again(site, disk):
    # Closed, or its trailing report could measure both pools later.
    with disk("ab") as both:
        both.create_volume(30 / 1024, pools="b")
    only_a, other = disk("a"), Path(site.folder, "disk", "other")
    rooms = [room_mib(only_a)]
    other.write_bytes(bytes(20 << 20))
    rooms.append(room_mib(only_a))
    other.unlink()
    assert [*rooms, room_mib(only_a)] == [65, 45, 65]


def test_two_hosts_see_each_others_work_and_a_larger_disk_but_no_trim(site, disk):
    only_a, only_b = disk("a"), disk("b")
    on_a, on_b = only_a.create_volume(30 / 1024), only_b.create_volume(40 / 1024)
    assert room_mib(only_a) == 25
    trim(on_b)
    assert room_mib(only_a) == 25
    trim(on_a)
    assert (room_mib(only_b, "b"), room_mib(only_a)) == (25, 25)
    only_b.delete_volume(on_b)
    assert room_mib(only_a) == 65
    subprocess.run(["mount", "-o", "remount,size=120M", site.folder / "disk"], check=True)
    room_mib(only_a)
    assert (room_mib(only_b, "b"), room_mib(only_a)) == (85, 85)
