import errno
import fcntl
import os
import socket
import stat
import struct
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import mock
import pytest

from capacity.drivers.file import FileDriver, locks
from capacity.drivers.file.mounts import Mount
from capacity.errors import AccessDenied, BackendError, ConfigError, InvalidRequest, OutcomeUnknown, VolumeInUse
from capacity.model import BackendVolume
from capacity.testing import make_driver
from capacity.testing.conformance import CHECKS, run_check
from capacity.units import GIB, MIB
from tests.support.filesystems import mounted

NOBODY = 65534
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="acting as another user needs root")


def start(path, **options):
    path.mkdir(exist_ok=True)
    driver = make_driver(FileDriver, path=path, **options)
    driver.setup()
    return driver


def volume(name, size_mb=1, **fields):
    return BackendVolume(name, "", size_mb * MIB, **{"tags": {"ledger_id": "L", "volume_id": "V"}, **fields})


def names(path):
    return sorted(set(os.listdir(path)) - {".capacity-pool"})


def qcow2(size_bytes, backing=b""):
    header = struct.pack(">4sIQIIQ", b"QFI\xfb", 3, 512 if backing else 0, len(backing), 16, size_bytes)
    return header.ljust(512, b"\0") + backing.ljust(1024, b"\0")


def python(code, path, **pipes):
    prelude = "import os, sys\nfrom capacity import BackendVolume\n"
    prelude += "from capacity.drivers.file import FileDriver\nfrom capacity.testing import make_driver\n"
    prelude += "driver = make_driver(FileDriver, path=sys.argv[1])\n"
    return subprocess.Popen([sys.executable, "-c", prelude + code, path], text=True, **pipes)


@pytest.fixture
def driver(tmp_path):
    return start(tmp_path)


@pytest.fixture
def no_xattrs():
    unsupported = OSError(errno.ENOTSUP, "Operation not supported")
    with mock.patch("os.setxattr", side_effect=unsupported), mock.patch("os.getxattr", side_effect=unsupported):
        yield


@pytest.fixture(params=["xattrs", "no_xattrs"])
def either_tags(request):
    if request.param == "no_xattrs":
        request.getfixturevalue("no_xattrs")


@pytest.fixture
def nfs(no_xattrs):
    with mock.patch("capacity.drivers.file.folder.mount_of", return_value=Mount("0:99", "nfs4", "filer:/export/")):
        yield


def test_volume_is_a_private_preallocated_raw_file(driver, tmp_path):
    assert driver.create_volume(volume("a", 4)) == str(tmp_path / "a")
    found = (tmp_path / "a").stat()
    assert (found.st_size, stat.S_IMODE(found.st_mode)) == (4 * MIB, 0o600)
    assert found.st_blocks * 512 >= 4 * MIB
    assert driver.connection_info(volume("a")) == {
        "kind": "file",
        "format": "raw",
        "host": socket.gethostname(),
        "path": str(tmp_path / "a"),
    }


def test_thin_volume_is_sparse_and_counts_at_its_full_size(tmp_path):
    driver = start(tmp_path, thin_provisioning=True)
    driver.create_volume(volume("a", 1024))
    info = driver.get_capacity_info()
    assert (info.thin, info.provisioned_gb, info.unbacked_gb) == (True, 1, 0)
    assert info.allocated_gb * GIB < MIB


def test_mode_and_group_follow_the_options_whatever_the_umask(tmp_path):
    group_id = NOBODY if os.geteuid() == 0 else os.getegid()
    start(tmp_path, volume_mode="0660", volume_owner_group=str(group_id)).create_volume(volume("a"))
    found = (tmp_path / "a").stat()
    assert (stat.S_IMODE(found.st_mode), found.st_gid) == (0o660, group_id)


@pytest.mark.parametrize("mode", ["0400", "4660", "rw", "0680", "0777"])
def test_unusable_mode_is_refused(tmp_path, mode):
    with pytest.raises(ConfigError, match="volume_mode"):
        make_driver(FileDriver, path=tmp_path, volume_mode=mode)


def test_check_names_what_is_missing_and_changes_nothing(tmp_path):
    with pytest.raises(BackendError, match="gone: No such file"):
        make_driver(FileDriver, path=tmp_path / "gone").check()
    with pytest.raises(ConfigError, match="no group 'no-such-group'"):
        make_driver(FileDriver, path=tmp_path, volume_owner_group="no-such-group").check()
    make_driver(FileDriver, path=tmp_path).check()
    assert os.listdir(tmp_path) == []


def test_processes_that_race_for_first_contact_agree_on_the_pool_id(tmp_path):
    code = "print(flush=True); sys.stdin.read(); driver.setup(); print(driver.get_capacity_info().pool_id)"
    rivals = [python(code, tmp_path, stdin=subprocess.PIPE, stdout=subprocess.PIPE) for _ in range(8)]
    for rival in rivals:
        rival.stdout.readline()
    for rival in rivals:
        rival.stdin.close()
    ids = set()
    for rival in rivals:
        with rival:
            ids.add(rival.stdout.read().strip())
    assert ids == {start(tmp_path).get_capacity_info().pool_id}
    assert names(tmp_path) == []


@pytest.mark.parametrize("call", ["create_volume", "delete_volume", "extend_volume", "adopt_volume", "is_in_use"])
def test_call_meant_for_another_pool_is_refused(driver, tmp_path, call):
    driver.create_volume(volume("a"))
    with pytest.raises(BackendError, match="not another"):
        getattr(driver, call)(volume("a", 2, pool_id="another"))
    assert (tmp_path / "a").stat().st_size == MIB


def test_damaged_marker_takes_the_pool_down_and_is_not_replaced(tmp_path):
    (tmp_path / ".capacity-pool").write_bytes(b"\xff")
    with pytest.raises(BackendError, match="is damaged"):
        start(tmp_path).get_capacity_info()


@pytest.mark.usefixtures("either_tags")
@pytest.mark.parametrize("foreign", ["plain", "tagged", "link", "folder"])
def test_someone_elses_file_survives_a_create_and_its_cleanup(driver, tmp_path, foreign):
    path = tmp_path / "a"
    if foreign == "tagged":
        driver.create_volume(volume("a", tags={"ledger_id": "other", "volume_id": "V"}))
    {"link": lambda: path.symlink_to("nowhere"), "folder": path.mkdir}.get(foreign, lambda: path.write_text("x"))()
    before, listed = path.lstat(), driver.list_volumes("")
    for call in (driver.create_volume, driver.extend_volume, driver.delete_volume):
        with pytest.raises(BackendError, match=r"someone else's|not a regular file"):
            call(volume("a", 2))
    assert path.lstat() == before
    assert driver.list_volumes("") == listed


@pytest.mark.usefixtures("either_tags")
def test_file_that_appears_during_a_create_is_not_overwritten(driver, tmp_path):
    foreign_write = mock.patch("os.posix_fallocate", lambda *_: (tmp_path / "a").write_text("theirs"))
    with foreign_write, pytest.raises(BackendError, match="File exists"):
        driver.create_volume(volume("a"))
    with pytest.raises(BackendError, match="someone else's"):
        driver.delete_volume(volume("a"))
    assert names(tmp_path) == ["a"]
    assert (tmp_path / "a").read_text() == "theirs"


def test_volume_whose_tags_a_plain_copy_dropped_can_still_be_deleted(driver, tmp_path):
    location = driver.create_volume(volume("a"))
    os.removexattr(location, "user.capacity")
    driver.delete_volume(volume("a", location=location))
    assert names(tmp_path) == []


def kill_create_at(step, path):
    code = f"os.{step} = lambda *_: os.kill(os.getpid(), 9)\n"
    code += "driver.create_volume(BackendVolume('a', '', 8 << 20, tags={'ledger_id': 'L', 'volume_id': 'V'}))"
    assert python(code, path).wait(60) == -9


@pytest.mark.parametrize(("step", "listed"), [("link", []), ("unlink", ["a"])])
def test_what_a_killed_create_leaves_is_counted_once_and_deleted(driver, tmp_path, step, listed):
    kill_create_at(step, tmp_path)
    assert driver.get_capacity_info().provisioned_gb * 1024 == 8
    assert [each.backend_name for each in driver.list_volumes("")] == listed
    driver.delete_volume(volume("a", 8))
    assert names(tmp_path) == []


@pytest.mark.parametrize("step", ["setxattr", "link", "unlink"])
def test_killed_create_is_finished_by_a_repeat(driver, tmp_path, step):
    kill_create_at(step, tmp_path)
    driver.create_volume(volume("a", 8))
    assert names(tmp_path) == ["a"]
    assert [(each.size_bytes, each.tags) for each in driver.list_volumes("")] == [(8 * MIB, volume("a").tags)]


def test_call_that_waits_too_long_for_a_duplicate_has_an_unknown_outcome(driver):
    with open(driver.create_volume(volume("a")), "r+b") as file, mock.patch.object(locks, "LOCK_WAIT_S", 0.02):
        fcntl.lockf(file, fcntl.LOCK_EX)
        with pytest.raises(OutcomeUnknown, match="locked"):
            driver.extend_volume(volume("a", 2))


@pytest.mark.usefixtures("either_tags")
@pytest.mark.parametrize("name", ["old disk é.img", "-rf", ".hidden", "x" * 255])
def test_any_file_can_be_adopted_and_keeps_its_name_and_data(driver, tmp_path, name):
    (tmp_path / name).write_text("data")
    assert [(each.backend_name, each.tags) for each in driver.list_volumes("")] == [(name, {})]
    assert driver.adopt_volume(volume(name)) == str(tmp_path / name)
    assert [(each.size_bytes, each.tags) for each in driver.list_volumes("")] == [(4, volume(name).tags)]
    driver.extend_volume(volume(name))
    assert (tmp_path / name).read_bytes() == b"data".ljust(MIB, b"\0")
    driver.delete_volume(volume(name))
    assert names(tmp_path) == []


@pytest.mark.parametrize("name", ["../outside", "sub/a", "", "..", ".capacity-pool", "a\0"])
@pytest.mark.parametrize("call", ["create_volume", "delete_volume", "adopt_volume"])
def test_name_is_never_a_path_or_the_marker(tmp_path, name, call):
    driver = start(tmp_path / "pool")
    (tmp_path / "outside").touch()
    with pytest.raises(InvalidRequest, match="not the name"):
        getattr(driver, call)(volume(name, location="known"))
    assert names(tmp_path) == ["outside", "pool"]


def test_links_and_folders_are_not_volumes(tmp_path):
    driver = start(tmp_path / "pool")
    (tmp_path / "outside").write_text("data")
    (tmp_path / "pool/link").symlink_to(tmp_path / "outside")
    (tmp_path / "pool/lost+found").mkdir()
    assert driver.list_volumes("") == []
    assert driver.get_capacity_info().provisioned_gb == 0
    with pytest.raises(BackendError, match="not a regular file"):
        driver.adopt_volume(volume("link"))


@pytest.mark.usefixtures("either_tags")
def test_look_up_gives_what_the_listing_has_and_nothing_else(tmp_path):
    driver = start(pool := tmp_path / "pool")
    os.link(driver.create_volume(volume("a")), tmp_path / "outside")
    (pool / "vm.qcow2").write_bytes(qcow2(GIB))
    (pool / ".capacity-partial-0").touch()
    (pool / "link").symlink_to("a")
    (pool / "folder").mkdir()
    listed = {each.backend_name: each for each in driver.list_volumes("")}
    assert set(listed) == {"a", "vm.qcow2"}
    for name in (*os.listdir(pool), "missing", "../outside", ""):
        assert driver.find_volume("", name) == listed.get(name)


def test_qcow2_image_counts_at_its_virtual_size_and_is_not_adopted_as_raw(driver, tmp_path):
    for name in ("vm.qcow2", "vm.img"):
        (tmp_path / name).write_bytes(qcow2(10 * GIB))
        with pytest.raises(InvalidRequest, match="qemu-img convert"):
            driver.adopt_volume(volume(name))
    assert driver.get_capacity_info().provisioned_gb == pytest.approx(10, abs=0.001)


def test_header_that_a_guest_wrote_is_never_believed(driver, tmp_path):
    driver.create_volume(volume("base"))
    driver.create_volume(volume("guest.qcow2"))
    with driver.open_volume(volume("guest.qcow2"), "wb") as stream:
        stream.write(qcow2(10 * GIB, b"base"))
    assert driver.get_capacity_info().provisioned_gb * 1024 == 2
    driver.adopt_volume(volume("guest.qcow2", tags={"ledger_id": "new"}))
    driver.delete_volume(volume("base"))
    assert names(tmp_path) == ["guest.qcow2"]


@pytest.mark.parametrize("absolute", [False, True])
def test_backing_file_of_an_image_is_not_deleted(driver, tmp_path, absolute):
    location = driver.create_volume(volume("a"))
    (tmp_path / "overlay").write_bytes(qcow2(MIB, location.encode() if absolute else b"a"))
    assert driver.is_in_use(volume("a")) is True
    with pytest.raises(VolumeInUse, match="backing file of 'overlay'"):
        driver.delete_volume(volume("a"))
    assert names(tmp_path) == ["a", "overlay"]


@pytest.mark.parametrize("mode", ["rb", "r+b"])
def test_open_volume_is_in_use_and_is_not_deleted(driver, tmp_path, mode):
    with open(driver.create_volume(volume("a")), mode):
        assert driver.is_in_use(volume("a")) is True
        with pytest.raises(VolumeInUse):
            driver.delete_volume(volume("a"))
    assert (tmp_path / "a").stat().st_size == MIB
    assert driver.is_in_use(volume("a")) is False


def test_hard_link_keeps_its_data_when_the_volume_is_deleted(driver, tmp_path):
    os.link(driver.create_volume(volume("a")), tmp_path / "backup")
    driver.delete_volume(volume("a"))
    assert (tmp_path / "backup").stat().st_size == MIB


def test_fence_is_refused_while_a_writer_is_there(driver):
    with open(driver.create_volume(volume("a")), "r+b"), pytest.raises(VolumeInUse), driver.fence_volume(volume("a")):
        pass


def test_fence_holds_a_writer_back_and_tells_of_it(driver, tmp_path):
    location = driver.create_volume(volume("a"))
    with driver.fence_volume(volume("a")) as untouched:
        assert untouched()
        writer = subprocess.Popen([sys.executable, "-c", f"open({location!r}, 'r+b', 0).write(b'x')"])
        deadline = time.monotonic() + 30
        while untouched() and time.monotonic() < deadline:
            time.sleep(0.01)
        assert not untouched()
        assert (tmp_path / "a").read_bytes()[:1] == b"\0"
    assert writer.wait(30) == 0
    assert (tmp_path / "a").read_bytes()[:1] == b"x"


def test_fence_of_a_killed_process_is_gone(driver, tmp_path):
    location = driver.create_volume(volume("a"))
    assert python("with driver.fence_volume(BackendVolume('a', '', 1)): os.kill(os.getpid(), 9)", tmp_path).wait() == -9
    os.close(os.open(location, os.O_WRONLY | os.O_NONBLOCK))
    assert driver.is_in_use(volume("a")) is False


def test_opening_a_missing_volume_for_writing_does_not_create_it(driver, tmp_path):
    with pytest.raises(BackendError, match="does not exist"), driver.open_volume(volume("a"), "wb"):
        pass
    assert names(tmp_path) == []


@pytest.mark.usefixtures("nfs")
class TestOnNfs:
    """A local folder that claims to be NFSv3: no leases and no extended attributes."""

    def test_store_is_the_server_and_is_shared(self, driver):
        info = driver.get_capacity_info()
        assert (info.store_id, info.capabilities) == ("nfs:filer", {"shared": True})

    def test_pool_is_thick_only_on_the_deployers_word(self, driver, tmp_path):
        assert driver.get_capacity_info().thin is True
        assert os.stat(driver.create_volume(volume("a"))).st_blocks == 0
        trusting = start(tmp_path, trust_preallocation=True)
        assert trusting.get_capacity_info().thin is False
        assert os.stat(trusting.create_volume(volume("b"))).st_blocks * 512 >= MIB

    @pytest.mark.storage
    def test_passes_the_conformance_kit(self, tmp_path):
        with mounted("tmpfs", 256, tmp_path):
            # In a new process the folder poses as nothing.
            checks = [name for name in CHECKS if name != "identity_survives_a_restart"]
            results = [run_check(start(tmp_path), name, "") for name in checks]
            assert [result for result in results if result.status == "failed"] == []
            assert names(tmp_path) == []

    def test_use_is_unknown_unless_the_user_locks_the_file_as_qemu_does(self, driver):
        with open(driver.create_volume(volume("a")), "rb") as file:
            assert driver.is_in_use(volume("a")) is None
            fcntl.fcntl(file, fcntl.F_OFD_SETLK, struct.pack("hhqqi4x", fcntl.F_RDLCK, os.SEEK_SET, 100, 1, 0))
            with pytest.raises(VolumeInUse):
                driver.delete_volume(volume("a"))

    def test_fence_sees_a_write(self, driver):
        location = driver.create_volume(volume("a"))
        os.utime(location, (1, 1))
        with driver.fence_volume(volume("a")) as untouched, open(location, "r+b", buffering=0) as file:
            assert untouched()
            file.write(b"x")
            assert not untouched()


@pytest.mark.storage
@as_root
class TestRights:
    @pytest.fixture
    def folder(self):
        with tempfile.TemporaryDirectory() as name:
            os.chmod(name, 0o755)
            yield Path(name)

    @contextmanager
    def as_nobody(self):
        os.seteuid(NOBODY)
        try:
            yield
        finally:
            os.seteuid(0)

    def test_missing_right_is_named(self, folder):
        driver = start(folder)
        with self.as_nobody():
            with pytest.raises(AccessDenied, match="needs write access"):
                driver.check()
            with pytest.raises(AccessDenied, match="needs write access"):
                driver.get_capacity_info()
            with pytest.raises(AccessDenied, match=f"user {NOBODY} needs read and write access"):
                driver.create_volume(volume("a"))

    def test_folders_owner_can_manage_what_root_made(self, folder):
        os.chown(folder, NOBODY, NOBODY)
        driver = start(folder)
        driver.create_volume(volume("a"))
        store_id = driver.get_capacity_info().store_id
        with self.as_nobody():
            assert driver.get_capacity_info().store_id == store_id
            driver.extend_volume(volume("a", 2))
            driver.delete_volume(volume("a"))
        assert names(folder) == []

    def test_volume_that_may_be_open_unseen_is_not_deleted(self, folder):
        driver = start(folder, volume_mode="0666")
        driver.create_volume(volume("a"))
        folder.chmod(0o777)
        with self.as_nobody(), pytest.raises(AccessDenied, match="CAP_LEASE"):
            driver.delete_volume(volume("a"))
        assert names(folder) == ["a"]
