"""Volumes as logical volumes: thick in a volume group, or thin in one of its thin pools."""

from capacity.drivers.lvm.driver import LvmDriver

__all__ = ["LvmDriver"]
