"""Drivers as their authors might write them, loaded by class path."""

import dataclasses

from oslo_config import cfg

from capacity import BaseDriver, CapacityInfo
from capacity.drivers.file import FileDriver
from capacity.model import CLAIM_TAG
from capacity.testing import SimulatedDriver


class Minimal(BaseDriver):
    def create_volume(self, volume):
        pass

    def delete_volume(self, volume):
        pass


class Saying(Minimal):
    """Reports the number in its section, whatever that is."""

    options = [cfg.StrOpt("says")]

    def get_capacity_info(self):
        return CapacityInfo(
            0, 0, self.conf.says if self.conf.says in ("infinite", "unknown") else float(self.conf.says)
        )


class Indiscreet(Minimal):
    options = [cfg.StrOpt("password", secret=True)]

    def get_capacity_info(self):
        raise RuntimeError(f"can't log in with {self.conf.password}")


def section(driver, **options):
    return {"volume_driver": f"{__name__}.{driver.__name__}", **options}


class Homely(Minimal):
    """Has a constructor of its own, keys that look like globs, and locations that aren't text."""

    def __init__(self, name, conf):
        super().__init__(name, conf)

    def get_capacity_info(self):
        return {"a[1]": CapacityInfo(0, 0, 10), "a1": CapacityInfo(0, 0, 20)}

    def create_volume(self, volume):
        return {"lun": 7}

    def delete_volume(self, volume):
        assert volume.location["lun"] == 7

    def list_volumes(self, pool):
        return ["a name"]


class Untagged(SimulatedDriver):
    """Can't change tags."""

    def supports(self, method):
        return super().supports(method) and method != "adopt_volume"


UNTAGGED = section(Untagged, state_file="storage.sqlite", snapshots="none")


class Tagless(Untagged):
    """Stores no claim either, so it can still delete what has been adopted."""

    def create_volume(self, volume):
        tags = {key: value for key, value in volume.tags.items() if key != CLAIM_TAG}
        return super().create_volume(dataclasses.replace(volume, tags=tags))


TAGLESS = section(Tagless, state_file="storage.sqlite", snapshots="none")


class CoarseFiles(FileDriver):
    """Rounds sizes up as LVM does."""

    def get_capacity_info(self):
        return dataclasses.replace(super().get_capacity_info(), step_bytes=4 << 20)


class OnlyMaps(SimulatedDriver):
    """Has connection info only for a host that a volume is mapped to."""

    def supports(self, method):
        return super().supports(method) and method != "connection_info"
