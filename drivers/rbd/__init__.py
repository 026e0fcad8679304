"""Volumes as RBD images in one Ceph pool, through the `rbd`, `ceph` and `rados` commands."""

from capacity.drivers.rbd.driver import RbdDriver

__all__ = ["RbdDriver"]
