"""Volume groups on loop devices, which a private lvm.conf keeps LVM to."""

import contextlib
import json
import os
import random
import shutil
import subprocess
import uuid

import pytest

from capacity.model import LEDGER_TAG, VOLUME_TAG, BackendVolume
from capacity.units import MIB

CONF = """\
devices {{ global_filter=[{accepted}, "r|.*|"] use_devicesfile=0 obtain_device_list_from_udev=0 hints="none" }}
global {{ activation={activation} locking_dir="{folder}/lock" use_aio=0 }}
activation {{ udev_sync=0 udev_rules=0 monitoring=0 retry_deactivation=0 reserved_memory=0 reserved_stack=0 }}
backup {{ backup=0 archive=0 }}
"""


def planned(size_mb=4, name=None):
    """A volume as the core would ask for it."""
    tags = {LEDGER_TAG: "ledger-1", VOLUME_TAG: str(uuid.uuid4())}
    return BackendVolume(name or f"v-{uuid.uuid4().hex[:12]}", "", size_mb * MIB, tags=tags)


class Lvm:
    """LVM's own tools, which see only these disks."""

    def __init__(self, folder, disks, activation):
        self.conf = folder / "lvm.conf"
        self.disks = disks
        accepted = ", ".join(f'"a|^{disk}$|"' for disk in disks)
        self.conf.write_text(CONF.format(accepted=accepted, folder=folder, activation=int(activation)))

    def run(self, *args):
        env = {**os.environ, "LVM_SYSTEM_DIR": str(self.conf.parent), "LC_ALL": "C"}
        done = subprocess.run(["lvm", *args], env=env, capture_output=True, text=True, timeout=120)
        assert done.returncode == 0, f"lvm {args}: {done.stderr}"
        return done.stdout

    @contextlib.contextmanager
    def _conf(self, change):
        before = self.conf.read_text()
        self.conf.write_text(change(before))
        try:
            yield
        finally:
            self.conf.write_text(before)

    def setting(self, text):
        """For the length of the block. It comes last, so that it wins."""
        return self._conf(lambda before: f"{before}{text}\n")

    def hidden(self):
        """LVM sees no disk for the length of the block."""
        return self._conf(lambda before: before.replace('"a|', '"r|'))

    def sizes(self, group):
        report = self.run("lvs", "--reportformat", "json", "--units", "b", "--nosuffix", "-o", "name,size", group)
        return {row["lv_name"]: int(row["lv_size"]) for row in json.loads(report)["report"][0]["lv"]}

    def options(self, group, **more):
        return {"volume_group": group, "lvm_conf_file": str(self.conf), **more}


@contextlib.contextmanager
def loop_group(folder, name="vg", disk_mb=(1028,), options=()):
    """A volume group with activation off, which needs no device-mapper. A disk gives 4 MiB less than its size."""
    if os.geteuid() != 0:
        pytest.skip("a volume group needs root")
    if not shutil.which("lvm"):
        pytest.skip("lvm2 is not installed")
    folder.mkdir(exist_ok=True)
    with contextlib.ExitStack() as stack:
        disks = [stack.enter_context(_loop_device(folder / f"{n}.img", size)) for n, size in enumerate(disk_mb)]
        lvm = Lvm(folder, disks, activation=False)
        lvm.run("vgcreate", *options, name, *disks)
        yield lvm


@contextlib.contextmanager
def _loop_device(image, size_mb):
    with image.open("wb") as file:
        file.truncate(size_mb * MIB)
    made = subprocess.run(["losetup", "--find", "--show", image], capture_output=True, text=True, timeout=60)
    image.unlink()
    if made.returncode:
        pytest.skip(f"this machine gives no loop device: {made.stderr}")
    try:
        yield made.stdout.strip()
    finally:
        subprocess.run(["losetup", "--detach", made.stdout.strip()], check=True, timeout=60)


def write_with_holes(path, size_mb):
    """Data at the start, off every boundary in the middle, and in the last bytes. Gives all the volume's bytes."""
    whole = bytearray(size_mb * MIB)
    with open(path, "r+b") as volume:
        for offset, count in ((0, MIB), (size_mb * MIB // 2 + 1001, 70_000), (size_mb * MIB - 3, 3)):
            whole[offset : offset + count] = data = random.Random(offset).randbytes(count)
            volume.seek(offset)
            volume.write(data)
    return bytes(whole)
