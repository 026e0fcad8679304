"""A small VM manager that embeds capacity, and drives QEMU over QMP.

    pip install . qemu.qmp && python examples/vm_manager.py EMPTY_FOLDER

It needs qemu-system-x86_64 and qemu-img. Its VM has no system: QEMU's monitor writes and reads in the guest's place.
"""

import contextlib
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from qemu.qmp.legacy import QEMUMonitorProtocol

from capacity import VolumeManager
from capacity.model import Move, Volume

VM = "vm-1"
MB = 1 / 1024
CONFIGURATION = """
[DEFAULT]
enabled_backends = fast, bulk
[backend_defaults]
volume_driver = file
total_capacity_gb = 1
[fast]
path = fast
[bulk]
path = bulk
thin_provisioning = true
"""


class Vm:
    """A running QEMU. Each disk is a device named after its volume, on a node named after that volume's copy."""

    def __init__(self, manager: VolumeManager, monitor: QEMUMonitorProtocol) -> None:
        self.manager, self.qmp = manager, monitor.cmd

    def plug(self, volume: Volume) -> None:
        # Attach first: from then on, nobody else can move or delete it.
        self.manager.attach_volume(volume, VM, exclusive=True)
        node = self._open(self.manager.connection_info(volume, holder=VM)["path"], volume.size_bytes)
        self.qmp("device_add", driver="virtio-blk-pci", id=volume.name, drive=node)

    def grow(self, name: str, size_gb: float) -> None:
        # The backend first, or QEMU would take space that nobody has claimed.
        volume = self.manager.extend_volume(name, size_gb)
        self.qmp("block_resize", **{"node-name": self._node(self._path(name)), "size": volume.size_bytes})

    def mirror(self, name: str, pool: str) -> Move:
        """Returns once the target has all the data, and gets every new write."""
        move, source = self.manager.begin_move(name, pool), self._node(self._path(name))
        target = self._open(move.connection_info["path"], self.manager.get_volume(name).size_bytes)
        how = {"job-id": name, "copy-mode": "write-blocking", "auto-dismiss": False}
        self.qmp("blockdev-mirror", device=source, target=target, sync="full", **how)
        self._wait(name, "ready")
        return move

    def pivot(self, name: str) -> None:
        self.qmp("job-complete", id=name)
        self._wait(name, "concluded")

    def end(self, move: Move) -> str:
        """Keep the copy that the VM is on. This needs nothing from before a crash but `list_moves`."""
        volume = self.manager.get_volume(move.volume_id)
        name, old, new = str(volume.name), self.manager.connection_info(volume)["path"], move.connection_info["path"]
        if job := self._job(name):
            if job["status"] != "concluded":
                self.qmp("job-cancel", id=name)
            self._wait(name, "concluded", may_fail=True)
            self.qmp("job-dismiss", id=name)
        pivoted = self._path(name) == new
        # Neither call removes a copy that is open.
        unused = self._node(old if pivoted else new)
        if any(node["node-name"] == unused for node in self.qmp("query-named-block-nodes")):
            self.qmp("blockdev-del", **{"node-name": unused})
        if pivoted:
            return f"committed, and is on {self.manager.commit_move(move).pool}"
        self.manager.abort_move(move)
        return f"aborted, and stays on {volume.pool}"

    def io(self, name: str, command: str) -> None:
        """As the guest would, through the disk's device."""
        line = f'qemu-io -d /machine/peripheral/{name}/virtio-backend "{command}"'
        if answer := self.qmp("human-monitor-command", **{"command-line": line}):
            raise RuntimeError(answer)

    def _open(self, path: str, size_bytes: int) -> str:
        file = {"driver": "file", "filename": path, "discard": "unmap"}
        # QEMU mirrors only between equal sizes, and a pool may round a target up.
        fixed = {"size": size_bytes} if os.path.getsize(path) > size_bytes else {}
        self.qmp("blockdev-add", driver="raw", discard="unmap", file=file, **fixed, **{"node-name": self._node(path)})
        return self._node(path)

    def _node(self, path: str) -> str:
        return Path(path).name

    def _path(self, name: str) -> str:
        (disk,) = (each for each in self.qmp("query-block") if f"/{name}/" in each["qdev"])
        return str(disk["inserted"]["file"])

    def _job(self, name: str) -> dict[str, Any] | None:
        return next((job for job in self.qmp("query-jobs") if job["id"] == name), None)

    def _wait(self, name: str, status: str, may_fail: bool = False) -> None:
        while (job := self._job(name)) and job["status"] not in (status, "concluded"):
            time.sleep(0.05)
        if job is None or ("error" in job and not may_fail):
            raise RuntimeError(f"the mirror of {name} failed: {job}")


@contextlib.contextmanager
def connected() -> Iterator[Vm]:
    with VolumeManager.from_config("capacity.conf") as manager, QEMUMonitorProtocol("qmp") as monitor:
        monitor.connect()
        yield Vm(manager, monitor)


@contextlib.contextmanager
def qemu() -> Iterator[None]:
    command = ["qemu-system-x86_64", "-nodefaults", "-display", "none", "-S", "-qmp", "unix:qmp,server=on,wait=off"]
    with subprocess.Popen(command) as process:
        try:
            while process.poll() is None and not os.path.exists("qmp"):
                time.sleep(0.05)
            yield
        finally:
            process.terminate()


def first_day() -> None:
    """It ends in a crash, with two moves under way."""
    with connected() as vm:
        golden = vm.manager.create_volume(name="golden", image="golden.qcow2", pools="fast")
        wanted = [
            {"name": "root", "source_volume": golden},
            *({"name": name, "size_gb": 16 * MB} for name in ("data", "logs")),
        ]
        disks = vm.manager.create_volumes(wanted, pools="fast")
        # Before the start, since on ext4 it is a copy. With reflinks, thin LVM or RBD, the VM could be running.
        snapshot = vm.manager.create_snapshot("root", "before the first start")
        for disk in disks:
            vm.plug(disk)
        print("started", VM, "with", [disk.name for disk in vm.manager.list_volumes(holder=VM)], "and a snapshot")
        # A volume with snapshots is not moved.
        vm.manager.delete_snapshot(snapshot)

        vm.grow("root", 32 * MB)
        vm.io("root", "write -q -P 1 31M 1M")
        move = vm.mirror("root", "bulk")
        vm.io("root", "write -q -P 2 30M 1M")
        vm.pivot("root")
        print("grew root; its live move was", vm.end(move))

        vm.mirror("data", "bulk")
        vm.pivot("data")
        vm.mirror("logs", "bulk")
        for name in ("data", "logs"):
            vm.io(name, "write -q -P 3 0 1M")
        print("crashing", flush=True)
        os.kill(os.getpid(), signal.SIGKILL)


def recover() -> None:
    with connected() as vm:
        for move in vm.manager.list_moves():
            print("the move of", vm.manager.get_volume(move.volume_id).name, "was", vm.end(move))


def check() -> None:
    with VolumeManager.from_config("capacity.conf") as manager:
        written = [("root", 7, 0), ("root", 2, 30), ("root", 1, 31), ("data", 3, 0), ("logs", 3, 0)]
        for name, value, at_mb in written:
            with open(manager.connection_info(name)["path"], "rb") as disk:
                if os.pread(disk.fileno(), 1 << 20, at_mb << 20) != bytes([value]) * (1 << 20):
                    sys.exit(f"{name} has lost a write")
        for disk in manager.list_volumes(holder=VM):
            manager.detach_volume(disk, VM)
        print("every write is there; audit:", manager.audit())


def main(folder: str) -> None:
    os.chdir(folder)
    for pool in ("fast", "bulk"):
        os.mkdir(pool)
    Path("capacity.conf").write_text(CONFIGURATION)
    subprocess.run(["qemu-img", "create", "-q", "-f", "qcow2", "golden.qcow2", "16M"], check=True)
    subprocess.run(["qemu-io", "-c", "write -q -P 7 0 1M", "golden.qcow2"], check=True)
    with qemu():
        (process := multiprocessing.Process(target=first_day)).start()
        process.join()
        if process.exitcode != -signal.SIGKILL:
            sys.exit(1)
        recover()
    check()


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(sys.argv[1])
