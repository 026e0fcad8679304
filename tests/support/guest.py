"""Runs tests/guest in QEMU, whose kernel has device-mapper whatever the host's lacks.

The guest sees this machine's files read-only, under a layer in memory, and so runs the same Python and the same LVM.
It has three empty disks, and reaches nothing but the loopback ports that it is given.
"""

import os
import platform
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
KERNEL = ROOT / ".cache" / "guest-kernel"
#: On the guest's kernel command line. Without it, the tests in tests/guest refuse to run.
MARK = "capacity_test_guest"
PASSED = "guest: tests ended with status 0"
#: Sparse files, of which little is ever written.
DISKS_GB = {"vda": 4, "vdb": 204, "vdc": 1}
_HOST = "10.0.2.100"

_INIT = """\
#!/busybox sh
set -e
for module in /modules/*; do /busybox insmod $module || true; done
/busybox mkdir -p /dev /host /layer /new
/busybox mount -t devtmpfs dev /dev
/busybox mount -t 9p -o ro,trans=virtio,version=9p2000.L,cache=loose,msize=512000 host /host
/busybox mount -t tmpfs -o mode=755 layer /layer
/busybox mkdir /layer/upper /layer/work
/busybox mount -t overlay -o lowerdir=/host,upperdir=/layer/upper,workdir=/layer/work root /new
/busybox mount -t proc proc /new/proc
/busybox mount -t sysfs sys /new/sys
/busybox mount -t devtmpfs dev /new/dev
/busybox mkdir -m 1777 /new/dev/shm
/busybox mount -t tmpfs -o mode=755 run /new/run
/busybox mkdir -p /new/etc/lvm
/busybox mount -t tmpfs -o mode=755 lvm /new/etc/lvm
/busybox cp /busybox /new/run/busybox
/busybox hostname localhost
/busybox ip link set lo up
/busybox ip link set eth0 up
/busybox ip address add 10.0.2.15/24 dev eth0
for port in {ports}; do /busybox nc -ll -p $port -e /busybox nc {host} $port & done
exec /busybox chroot /new /run/busybox sh -c {script}
"""
_SCRIPT = """\
cd {root} && /usr/bin/env -i PATH=/usr/sbin:/usr/bin:/sbin:/bin PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 {command}
echo "guest: tests ended with status $?"
/run/busybox poweroff -f
"""


def run_in_guest(folder, pytest_args, env, ports=(), timeout_s=2400):
    """The guest's console output."""
    _require_tools()
    command = [
        *(f"{key}={value}" for key, value in env.items()),
        *(
            sys.executable,
            "-m",
            "pytest",
            "-p",
            "no:cacheprovider",
            "-o",
            "addopts=",
            "--confcutdir=tests/guest",
            "--color=no",
        ),
        *("--basetemp=/run/pytest", "--tb=short", "--durations=10", "-v", *pytest_args),
    ]
    script = _SCRIPT.format(root=shlex.quote(str(ROOT)), command=shlex.join(command))
    pack_initrd(folder, _INIT.format(ports=" ".join(map(str, ports)), host=_HOST, script=shlex.quote(script)))
    for name, size_gb in DISKS_GB.items():
        with (folder / name).open("wb") as disk:
            disk.truncate(size_gb << 30)
    forwards = "".join(f",guestfwd=tcp:{_HOST}:{port}-cmd:busybox nc 127.0.0.1 {port}" for port in ports)
    # NumPy needs a newer processor than QEMU's default.
    qemu = [
        *("qemu-system-x86_64", "-accel", "tcg", "-cpu", "Nehalem", "-m", "1536", "-nodefaults", "-no-reboot"),
        *("-display", "none", "-serial", "file:console", "-kernel", KERNEL / "vmlinuz", "-initrd", "initrd"),
        *("-append", f"console=ttyS0 quiet panic=-1 mitigations=off norandmaps init_on_alloc=0 {MARK}"),
        *(word for name in DISKS_GB for word in ("-drive", f"file={name},if=virtio,format=raw,cache=unsafe")),
        *("-virtfs", "local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap"),
        *("-nic", f"user,model=virtio-net-pci,restrict=on,ipv6=off{forwards}"),
    ]
    try:
        subprocess.run(qemu, cwd=folder, stdin=subprocess.DEVNULL, check=True, timeout=timeout_s)
    except subprocess.TimeoutExpired:
        pytest.fail(f"the guest still ran after {timeout_s} s:\n{(folder / 'console').read_text()}")
    finally:
        for name in DISKS_GB:
            (folder / name).unlink()
    return (folder / "console").read_text()


def _require_tools():
    if os.geteuid() != 0:
        pytest.skip("the guest needs root, to read this machine's sudo and its configuration")
    if platform.machine() != "x86_64":
        pytest.skip("the guest runs this machine's programs, and is an x86_64")
    if not (KERNEL / "vmlinuz").exists():
        pytest.skip("the guest needs a kernel: run .ci/guest-kernel")
    packages = {
        "qemu-system-x86_64": "qemu-system-x86",
        "busybox": "busybox-static",
        "lvm": "lvm2",
        "thin_check": "thin-provisioning-tools",
        "sudo": "sudo",
        "cpio": "cpio",
    }
    if missing := [package for program, package in packages.items() if not shutil.which(program)]:
        pytest.skip(f"the guest needs {', '.join(missing)}")


def pack_initrd(folder, init, modules="*"):
    tree = folder / "tree"
    (tree / "modules").mkdir(parents=True)
    for module in (KERNEL / "modules").glob(modules):
        shutil.copy(module, tree / "modules")
    shutil.copy(shutil.which("busybox"), tree / "busybox")
    (tree / "init").write_text(init)
    (tree / "init").chmod(0o755)
    names = "\n".join(str(path.relative_to(tree)) for path in sorted(tree.rglob("*")))
    with (folder / "initrd").open("wb") as initrd:
        subprocess.run(
            ["cpio", "--quiet", "-o", "-H", "newc"], cwd=tree, input=names.encode(), stdout=initrd, check=True
        )
