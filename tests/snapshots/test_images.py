"""Volumes from images that `qemu-img` has made, and from files that only look like them."""

import os
import random
import shutil
import struct
import subprocess
from pathlib import Path

import mock
import pytest

from capacity import errors
from capacity.backends import images
from capacity.hooks import Point
from capacity.units import MIB
from tests.support.drivers import Minimal, section
from tests.support.faults import at
from tests.support.site import claimed

pytestmark = pytest.mark.skipif(not shutil.which("qemu-img"), reason="qemu-img is not installed")

# Data at the start, across the edge of a conversion's window, and at an end that is no whole MiB.
PARTS = {0: 2 * MIB, 31 * MIB: 2 * MIB, 40 * MIB: 1024}
FORMATS = {
    "raw": ("-O", "raw"),
    "qcow2": ("-O", "qcow2"),
    "compressed.qcow2": ("-O", "qcow2", "-c"),
    "vmdk": ("-O", "vmdk"),
    "stream.vmdk": ("-O", "vmdk", "-o", "subformat=streamOptimized"),
}


def qemu_img(*words):
    subprocess.run(["qemu-img", *map(str, words)], check=True, capture_output=True)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    path = tmp_path_factory.mktemp("images") / "original"
    with path.open("wb") as file:
        for offset, count in PARTS.items():
            file.seek(offset)
            file.write(random.Random(offset).randbytes(count // 2).hex().encode())
    return path


@pytest.fixture
def manager(site):
    return site.start(a=site.files("a", thin_provisioning=True), b=site.files("b"))


def converted(original, site, name):
    # QEMU would take this name for a protocol with options.
    qemu_img("convert", *FORMATS[name], original, site.folder / "image")
    return (site.folder / "image").rename(site.folder / f"nbd:it's, -o.{name}")


def assert_refused(manager, site, image, match, size_gb=None):
    with pytest.raises(errors.InvalidRequest, match=match):
        manager.create_volume(size_gb, image=image)
    assert (manager.list_volumes(), claimed(manager), list(site.folder.glob("[ab]/[!.]*"))) == (
        [],
        {"a": 0, "b": 0},
        [],
    )
    assert manager.get_quota("default").claimed_volumes == 0


@pytest.mark.parametrize("name", FORMATS)
def test_the_volume_is_raw_and_has_the_images_data_and_holes(manager, site, original, name):
    steps = []
    volume = manager.create_volume(
        image=converted(original, site, name), pools="a", progress=lambda *s: steps.append(s)
    )
    assert volume.size_bytes == 41 * MIB and os.stat(volume.location).st_blocks * 512 < 5 * MIB
    assert Path(volume.location).read_bytes() == original.read_bytes().ljust(41 * MIB, b"\0")
    assert steps == sorted(steps) and steps[-1][1] == steps[-1][2] and manager.audit() == []


def test_a_thick_volume_stays_thick_and_may_be_larger(manager, site, original):
    image = converted(original, site, "qcow2")
    assert manager.explain(image=image).size_gb * 1024 == pytest.approx(40, abs=0.01)
    assert_refused(manager, site, image, "doesn't fit in 0.0391", size_gb=40 / 1024)
    volume = manager.create_volume(64 / 1024, image=image, pools="b")
    assert os.stat(volume.location).st_blocks * 512 >= 64 * MIB


@pytest.mark.parametrize("cut", [0.5, 0.999])
@pytest.mark.parametrize("name", [name for name in FORMATS if name != "raw"])
def test_one_that_is_cut_short_leaves_nothing(manager, site, original, name, cut):
    image = converted(original, site, name)
    # The last cluster of some is only padding.
    os.truncate(image, int(len(image.read_bytes().rstrip(b"\0")) * cut))
    assert_refused(manager, site, image, "cut short")


def test_damage_that_shows_only_in_mid_copy_leaves_nothing(manager, site, original):
    image = converted(original, site, "compressed.qcow2")
    with image.open("r+b") as file:
        file.seek(image.stat().st_size // 2)
        file.write(b"\xff" * 70000)
    with pytest.raises(errors.InvalidRequest, match="damaged"):
        manager.create_volume(image=image, pools="b")
    assert_refused(manager, site, image, "damaged")


@pytest.mark.parametrize(
    "how",
    [
        ("-f", "qcow2", "-F", "raw", "-b", "{secret}"),
        ("-f", "qcow2", "-o", "data_file={folder}/data"),
        ("-f", "vmdk", "-o", "subformat=monolithicFlat"),
        ("-f", "vmdk", "-o", "subformat=twoGbMaxExtentSparse"),
        ("-f", "vmdk", "-F", "vmdk", "-b", "{folder}/parent"),
    ],
    ids=["backing file", "data file", "flat", "split", "parent"],
)
def test_one_that_refers_to_another_file_is_refused(manager, site, original, how):
    qemu_img("convert", "-O", "vmdk", original, site.folder / "parent")
    qemu_img("create", *(word.format(secret=original, folder=site.folder) for word in how), site.folder / "image", "1M")
    assert_refused(manager, site, site.folder / "image", "refers to another file")


def test_what_is_no_image_is_named(manager, site, original):
    folder = site.folder
    os.mkfifo(folder / "pipe")
    (folder / "empty").touch()
    (folder / "page.qcow2").write_text("<html>Not found</html>")
    (folder / "packed").write_bytes(subprocess.run(["gzip", "-1c", original], capture_output=True).stdout)
    (folder / "huge").write_bytes(
        b"QFI\xfb" + struct.pack(">I12xIQ4xIQ", 2, 16, 1 << 61, 1 << 31, 65536).ljust(1024, b"\0")
    )
    qemu_img("create", "-f", "vdi", folder / "other", "1M")
    for name, words in {
        "absent": "No such file",
        "pipe": "not a regular file",
        "a": "not a regular file",
        "empty": "no size for a volume",
        "page.qcow2": "no qcow2 header",
        "packed": "gzip",
        "huge": "damaged",
        "other": "VDI",
    }.items():
        assert_refused(manager, site, folder / name, words)


def test_one_that_changes_while_it_is_read_is_refused(manager, site, original):
    image = converted(original, site, "qcow2")
    with at(Point.DECIDED, lambda: qemu_img("rebase", "-u", "-F", "raw", "-b", original, image)):
        assert_refused(manager, site, image, "changed while")


@pytest.mark.parametrize(
    ("limit", "value", "words"), [("MAX_TIME_S", 0.001, "within"), ("MAX_MEMORY_BYTES", MIB, "memory")]
)
def test_it_is_read_under_limits(manager, site, original, limit, value, words):
    with mock.patch.object(images, limit, value):
        assert_refused(manager, site, original, words)


def test_without_qemu_img_it_says_what_to_install(manager, original, monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(errors.AccessDenied, match=r"qemu-img.*qemu-utils"):
        manager.create_volume(image=original)


@pytest.mark.parametrize(
    ("words", "what"),
    [("-O parallels", "Parallels"), ("-O vpc -o subformat=fixed", "VHD"), ("-O qcow", "version 1")],
)
def test_other_formats_are_not_taken_for_raw(manager, site, original, words, what):
    qemu_img("convert", *words.split(), original, site.folder / "image")
    assert_refused(manager, site, site.folder / "image", what)


def test_a_pool_that_takes_no_copy_says_why(site, original):
    with pytest.raises(errors.NoValidPool, match="a: can't take a copy: its driver has no open_volume"):
        site.start(a=section(Minimal, total_capacity_gb=10)).create_volume(image=original)
