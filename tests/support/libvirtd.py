"""A libvirtd of the test's own, as an ordinary user, and Linux guests under it that write all the time.

PYTEST_DONT_REWRITE: it is both imported and loaded as a plugin.
"""

import contextlib
import lzma
import os
import platform
import re
import shutil
import signal
import subprocess
import tempfile
import uuid
from pathlib import Path
from xml.sax.saxutils import escape

import pytest

from tests.support.databases import unprivileged
from tests.support.guest import KERNEL, pack_initrd
from tests.support.site import Site, eventually

BLOCK_BYTES = 4096
#: A guest's write number N goes to block N * STRIDE of its disk's first 16 MiB, so that no two land on one.
STRIDE, BLOCKS = 1021, 4096

_INIT = f"""\
#!/busybox sh
for module in /modules/*virtio*; do /busybox insmod $module 2>/dev/null; done
/busybox mkdir -p /dev /sys
/busybox mount -t devtmpfs dev /dev
/busybox mount -t sysfs sys /sys
number=0
while [ $((number += 1)) -lt {BLOCKS} ]; do
    read sectors </sys/block/vda/size
    echo "write $number" | /busybox dd of=/dev/vda bs={BLOCK_BYTES} seek=$((number * {STRIDE} % {BLOCKS})) \\
        conv=sync,fsync,notrunc status=none && echo "wrote $number of $sectors." || echo "FAILED $number"
    /busybox usleep 50000
done
/busybox sleep 3600
"""
_DOMAIN = """\
<domain type='qemu'>
  <name>{name}</name><uuid>{uuid}</uuid><memory unit='MiB'>192</memory><on_reboot>destroy</on_reboot>
  <os><type arch='x86_64'>hvm</type>{boot}</os>
  <devices>
    {disk}
    <serial type='file'><source path='{console}'/></serial>
    <controller type='usb' model='none'/><memballoon model='none'/>
  </devices>
</domain>"""
_BOOT = (
    "<kernel>{0}/vmlinux</kernel><initrd>{0}/initrd</initrd><cmdline>console=ttyS0 quiet panic=-1 mitigations=off"
    " cryptomgr.notests init_on_alloc=0</cmdline>"
)


class Libvirtd:
    """A context manager. Its guests can use only what is under `folder`."""

    def __init__(self, groups=()):
        self._groups = list(groups)

    def __enter__(self):
        self.libvirt = pytest.importorskip("libvirt", reason="needs the libvirt extra")
        self.program = shutil.which("libvirtd", path=f"{os.environ['PATH']}:/usr/sbin")
        if not (self.program and shutil.which("qemu-system-x86_64") and platform.machine() == "x86_64"):
            pytest.skip("needs libvirt-daemon, libvirt-daemon-driver-qemu and qemu-system-x86, on an x86_64")
        self.folder = Path(tempfile.mkdtemp(prefix="capacity-vm-"))
        self._user = unprivileged(self.folder) | ({"extra_groups": self._groups} if self._groups else {})
        self.uri = f"qemu+unix:///session?socket={self.folder}/libvirt/libvirt-sock"
        self._process = self._connection = None
        self.run("mkdir", "-p", "etc/libvirt")
        (self.folder / "etc/libvirt/qemu.conf").write_text('stdio_handler = "file"\nmax_core = 0\n')
        self.start()
        return self

    def __exit__(self, *_):
        for pid_file in self.folder.glob("libvirt/qemu/run/*.pid"):
            with contextlib.suppress(OSError, ValueError):
                if pid_file.name != "driver.pid":
                    os.kill(int(pid_file.read_text()), signal.SIGKILL)
        self.kill()
        shutil.rmtree(self.folder, ignore_errors=True)

    def run(self, *command):
        subprocess.run(command, cwd=self.folder, check=True, timeout=60, **self._user)

    def start(self):
        homes = {"HOME": "", "XDG_RUNTIME_DIR": "", "XDG_CONFIG_HOME": "etc", "XDG_CACHE_HOME": "cache"}
        env = {"PATH": "/usr/sbin:/usr/bin:/bin"} | {name: str(self.folder / path) for name, path in homes.items()}
        with open(self.folder / "log", "ab") as log:
            self._process = subprocess.Popen([self.program], env=env, stdout=log, stderr=log, **self._user)

        def answers():
            assert self._process.poll() is None, (self.folder / "log").read_text()
            with contextlib.suppress(self.libvirt.libvirtError):
                return (self.folder / "libvirt/libvirt-sock").exists() and self.libvirt.open(self.uri)

        self._connection = eventually(answers, 300)

    def kill(self):
        """Its guests go on."""
        self._process.kill()
        self._process.wait()
        (self.folder / "libvirt/libvirt-sock").unlink(missing_ok=True)

    @property
    def connection(self):
        if self._process.poll() is not None:
            self.start()
        return self._connection

    def boot_files(self):
        if not (folder := self.folder / "boot").exists():
            if not ((KERNEL / "vmlinuz").exists() and shutil.which("busybox") and shutil.which("cpio")):
                pytest.skip("a guest needs busybox-static, cpio and a kernel: run .ci/guest-kernel")
            folder.mkdir()
            # Unpacked here, since that is most of an emulated boot.
            packed = (KERNEL / "vmlinuz").read_bytes()
            (folder / "vmlinux").write_bytes(
                lzma.LZMADecompressor().decompress(packed[packed.index(b"\xfd7zXZ\0\0") :])
            )
            pack_initrd(folder, _INIT, modules="0[1-6]-*")
        return folder

    @contextlib.contextmanager
    def vm(self, name, info, writes=True, driver="type='raw' discard='unmap'"):
        """A defined and running domain with that disk. One that `writes` nothing has no system, and starts at once."""
        vm = Vm(self, name, writes)
        vm.define(info, driver)
        try:
            vm.start()
            yield vm
        finally:
            vm.stop()
            vm.domain.undefine()


class Vm:
    def __init__(self, libvirtd, name, writes):
        self._libvirtd, self.name, self._writes = libvirtd, name, writes
        self._console, self._uuid = libvirtd.folder / f"{name}.console", uuid.uuid4()

    @property
    def domain(self):
        return self._libvirtd.connection.lookupByName(self.name)

    def define(self, info, driver="type='raw' discard='unmap'"):
        kind, attribute = ("block", "dev") if info["kind"] == "block" else ("file", "file")
        source = f'<source {attribute}="{escape(info["path"], {chr(34): "&quot;"})}"/>'
        disk = f"<disk type='{kind}'><driver name='qemu' {driver}/>{source}<target dev='vda' bus='virtio'/></disk>"
        boot = _BOOT.format(self._libvirtd.boot_files()) if self._writes else ""
        self._libvirtd.connection.defineXML(
            _DOMAIN.format(name=self.name, uuid=self._uuid, boot=boot, disk=disk, console=self._console)
        )

    def start(self):
        self._console.unlink(missing_ok=True)
        self.domain.createWithFlags(0 if self._writes else self._libvirtd.libvirt.VIR_DOMAIN_START_PAUSED)
        self._pid = int((self._libvirtd.folder / f"libvirt/qemu/run/{self.name}.pid").read_text())
        if self._writes:
            self.writes_on()

    def stop(self):
        if self.domain.isActive():
            self.domain.destroy()

    def kill(self):
        os.kill(self._pid, signal.SIGKILL)
        eventually(lambda: not self.domain.isActive())

    def acknowledged(self):
        """The number of each write that the guest was told is on disk, and the disk's size as it then saw it."""
        console = self._console.read_text(errors="replace")
        assert "FAILED" not in console
        return {int(number): 512 * int(sectors) for number, sectors in re.findall(r"wrote (\d+) of (\d+)\.", console)}

    def writes_on(self):
        """Wait for a write that was begun after this call."""
        count = len(self.acknowledged())
        eventually(lambda: len(self.acknowledged()) > count + 1, 300)

    def lost_from(self, read):
        """The acknowledged writes that a copy lacks. `read` gives its bytes."""
        numbers, data = self.acknowledged(), read()
        assert numbers
        return [n for n in numbers if not data.startswith(b"write %d\n" % n, n * STRIDE % BLOCKS * BLOCK_BYTES)]


@pytest.fixture(scope="session")
def libvirtd():
    with Libvirtd() as daemon:
        yield daemon


@pytest.fixture
def vm_site(libvirtd):
    """A site whose volumes its guests can open."""
    site = VmSite(libvirtd)
    yield site
    site.close()
    shutil.rmtree(site.folder)


class VmSite(Site):
    def __init__(self, libvirtd):
        super().__init__(Path(tempfile.mkdtemp(dir=libvirtd.folder)))
        self.folder.chmod(0o755)
        self._uri, self.libvirt = libvirtd.uri, libvirtd.libvirt

    def start(self, **backends):
        return super().start(
            {"hypervisor": "libvirt"}, f"[hypervisor:libvirt]\nconnection_uri = {self._uri}", **backends
        )

    def files(self, name, **options):
        return super().files(name, **{"volume_mode": "0666"} | options)
