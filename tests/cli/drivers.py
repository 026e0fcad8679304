from oslo_config import cfg

from capacity import BaseDriver, CapacityInfo


class Indiscreet(BaseDriver):
    """Its figures never change, and its errors quote its password."""

    options = [cfg.StrOpt("password", secret=True)]

    def get_capacity_info(self):
        return CapacityInfo(provisioned_gb=0, allocated_gb=0, available_gb=10)

    def create_volume(self, volume):
        raise RuntimeError(f"login with {self.conf.password} refused \x1b[2J")

    def delete_volume(self, volume):
        pass
