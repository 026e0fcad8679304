"""A hypervisor whose VMs are objects in this process, with their disks on simulated storage."""

import contextlib

from capacity import errors
from capacity.drivers.base import PathOpt
from capacity.hypervisors.base import BaseHypervisor, Disk, Mirror, Vm

NAME = f"{__name__}.Simulated"
SECTION = f"[hypervisor:{NAME}]\nstate_file = storage.sqlite\n"
#: A guest's data is this many bytes at its disk's start.
DATA_BYTES = 12
#: By storage file, and then by name.
_VMS = {}


def start_vm(site, name, volume, sections="abt"):
    vm = SimulatedVm([site.storage(each) for each in sections], volume.backend_name, volume.size_bytes)
    _VMS.setdefault(str(site.folder / "storage.sqlite"), {})[name] = vm
    return vm


class Simulated(BaseHypervisor):
    options = [PathOpt("state_file")]

    @contextlib.contextmanager
    def vm(self, holder, host):
        if (vm := _VMS.get(self.conf.state_file, {}).get(holder)) is None:
            raise errors.VmNotRunning("there is no such VM")
        yield vm


class SimulatedVm(Vm):
    def __init__(self, storages, name, size_bytes):
        self._storages, self.size_bytes = storages, size_bytes
        #: The names of the copy that it has open, of that which it mirrors to, and of that which it would start on.
        self.name, self.target, self.defined = None, None, name
        self.reachable, self.keeps_holes, self.rate_bytes = True, True, None
        self.start()

    def start(self):
        self.name = self.defined
        self._storage(self.name).set_in_use(self.name, True)

    def stop(self):
        self.fail_mirror()
        if self.name:
            self._storage(self.name).set_in_use(self.name, False)
        self.name = None

    def fail_mirror(self):
        if self.target:
            self._storage(self.target).set_in_use(self.target, False)
        self.target = None

    def write(self, data):
        for name in filter(None, (self.name, self.target)):
            self._storage(name).write_data(name, data.ljust(DATA_BYTES, b"\0"))

    def _storage(self, name):
        return next(each for each in self._storages if name in (volume.backend_name for volume in each.volumes()))

    def _has(self, info):
        if not self.reachable:
            raise ConnectionError("the hypervisor is away")
        if self.name is None:
            raise errors.VmNotRunning("it is not running")
        return info["name"] == self.name

    def disk(self, info):
        return Disk(self.size_bytes, self.keeps_holes) if self._has(info) else None

    def start_mirror(self, source, target, target_bytes, rate_bytes):
        assert self._has(source) and self.target is None
        storage = self._storage(target["name"])
        self.target, self.rate_bytes, self._polls = target["name"], rate_bytes, 0
        storage.set_in_use(self.target, True)
        if any(data := self._storage(self.name).read_data(self.name, DATA_BYTES)):
            storage.write_data(self.target, data)

    def mirror(self, source, target):
        if not (self._has(source) and self.target == target["name"]):
            return None
        self._polls += 1
        return Mirror(min(self._polls, 2), 2, self._polls >= 2)

    def pivot(self, source, target):
        if self.mirror(source, target):
            self._storage(self.name).set_in_use(self.name, False)
            self.name, self.target = self.target, None

    def cancel_mirror(self, source, target):
        if self.mirror(source, target):
            self.fail_mirror()

    def redefine(self, old, new):
        self.defined = new["name"] if self.defined == old["name"] else self.defined

    def grow(self, info, size_bytes):
        if self._has(info):
            self.size_bytes = max(self.size_bytes, size_bytes)


def migrate_away(site, name):
    """It runs on, and this hypervisor no longer has it."""
    del _VMS[str(site.folder / "storage.sqlite")][name]
