"""A driver for Cinder with vendors' habits, and faults on request. It runs in the child, where no test imports it.

Volumes are sparse files, in a folder for each pool. It finds them by provider_id, reads volume types from the database,
and makes up CHAP passwords. A file named after a method makes its next call go wrong.
"""

import os
import sys
from pathlib import Path

from cinder import exception
from cinder.volume import driver, volume_types, volume_utils
from oslo_config import cfg

OPTIONS = [cfg.StrOpt("shelf_path"), cfg.StrOpt("shelf_pin", secret=True), cfg.IntOpt("shelf_slots", default=1)]


class ShelfDriver(driver.VolumeDriver):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.configuration.append_config_values(OPTIONS)
        self.path = Path(self.configuration.shelf_path)

    def check_for_setup_error(self):
        (self.path / "modules").write_text(" ".join(sys.modules))

    def _fault(self, method):
        (self.path / "worker").write_text(str(os.getpid()))
        if not (file := self.path / method).exists():
            return None
        fault = file.read_text()
        file.unlink()
        if fault == "die":
            os._exit(1)
        if fault == "hang":
            # In a session of its own, as a daemon would be.
            self._execute(
                "setsid", "sh", "-c", f"echo $$ >{self.path}/new; mv {self.path}/new {self.path}/helper; exec sleep 120"
            )
        if fault == "proxy":
            raise exception.VolumeBackendAPIException(data="504 Gateway Time-out")
        if fault == "fail":
            raise exception.VolumeBackendAPIException(data=f"refused for {self.configuration.shelf_pin}")
        return fault

    def _update_volume_stats(self):
        thin = {"thin_provisioning_support": True}
        self._stats = {
            "vendor_name": "Shelves",
            "storage_id": "shelf-1",
            "login": self.configuration.shelf_pin,
            "pools": [
                {"pool_name": "thick", "total_capacity_gb": "10", "free_capacity_gb": 10 - self._taken_gb("thick")},
                {"pool_name": "thin", "total_capacity_gb": 10, "free_capacity_gb": 6, **thin},
                {"pool_name": "lazy", "total_capacity_gb": 10, "free_capacity_gb": 10},
                {"pool_name": "vague", "total_capacity_gb": "infinite", "free_capacity_gb": "unknown"},
            ],
        }

    def _taken_gb(self, pool):
        return sum(each.stat().st_size >> 30 for each in self.path.glob(f"{pool}/volume-*"))

    def create_volume(self, volume):
        file = self.path / volume_utils.extract_host(volume.host, "pool") / volume.name
        file.parent.mkdir(exist_ok=True)
        with file.open("x") as made:
            made.write(volume_types.get_volume_type_extra_specs(volume.volume_type_id).get("label", ""))
            self._fault("create_volume")
            made.truncate(volume.size << 30)
        volume.provider_id = str(file)
        volume.save()

    def extend_volume(self, volume, new_size):
        os.truncate(volume.provider_id, new_size << 30)
        self._fault("extend_volume")

    def delete_volume(self, volume):
        if not self._fault("delete_volume"):
            for file in self.path.glob(f"*/{volume.name}"):
                file.unlink()

    def create_snapshot(self, snapshot):
        """It takes no space until its volume is written."""
        (file := self.path / snapshot.name).write_text(f"{snapshot.volume.provider_id} {snapshot.volume_size} GB")
        return {"provider_id": str(file)}

    def delete_snapshot(self, snapshot):
        (self.path / snapshot.name).unlink(missing_ok=True)

    def get_manageable_volumes(self, *_):
        return [
            {"reference": {"name": file.name}, "size": file.stat().st_size >> 30, "reason_not_safe": "host attached"}
            | {"safe_to_manage": not (self.path / f"{file.name}.open").exists()}
            for file in self.path.glob("*/volume-*")
        ]

    def create_export(self, context, volume, connector):
        password = (volume.provider_auth or "").rpartition(" ")[2] or volume_utils.generate_password()
        (self.path / "chap").write_text(password)
        if self._fault("create_export"):
            raise exception.VolumeBackendAPIException(data=f"the target won't take {password}")
        return {"provider_auth": f"CHAP user {password}"}

    def initialize_connection(self, volume, connector):
        (self.path / f"{volume.name}@{connector['initiator']}").touch()
        if not (key := self.driver_utils.get_driver_initiator_data(connector["initiator"])):
            self.driver_utils.insert_driver_initiator_data(connector["initiator"], "key", os.urandom(8).hex())
            key = self.driver_utils.get_driver_initiator_data(connector["initiator"])
        data = {"auth_password": volume.provider_auth.split()[2], "host_secret": key[0]["value"]}
        return {"driver_volume_type": "iscsi", "data": data}

    def terminate_connection(self, volume, connector, **_):
        self._fault("terminate_connection")
        (self.path / f"{volume.name}@{connector['initiator']}").unlink(missing_ok=True)

    def remove_export(self, context, volume):
        for file in self.path.glob(f"{volume.name}@*"):
            file.unlink()
