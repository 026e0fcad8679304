"""Drivers and a collector that the tests name by dotted path."""

from oslo_config import cfg

from capacity import BaseDriver, CapacityInfo
from capacity.drivers.base import PathOpt


class Silent(BaseDriver):
    def __init__(self, *args, **kwargs):
        raise AssertionError("loading a configuration must not start a driver")

    def create_volume(self, volume): ...

    def delete_volume(self, volume): ...


class Array(Silent):
    options = [
        PathOpt("path"),
        PathOpt("cache", default="$state_path/cache"),
        cfg.StrOpt("password", secret=True),
        cfg.IntOpt("pin", secret=True),
        cfg.URIOpt("url", schemes=["https"]),
        cfg.BoolOpt("verify", default=True),
        cfg.FloatOpt("delay", default=1.0),
        cfg.MultiStrOpt("portal"),
        cfg.StrOpt("mode", choices=["quick", "safe"], deprecated_name="style"),
    ]

    def get_capacity_info(self):
        return CapacityInfo(0, 0, 100)


class Remote(Array):
    options = [cfg.StrOpt("address", required=True)]


class Redeclaring(Array):
    options = [
        cfg.BoolOpt("thin_provisioning", default=True),
        cfg.FloatOpt("max_over_subscription_ratio", default=1.1),
        cfg.IntOpt("report_interval"),
    ]


class BadOptions(Array):
    options = ["address"]


class Collector:
    options = [cfg.StrOpt("query", default="up")]
