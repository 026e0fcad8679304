"""The adapter's own options. Those of Cinder's driver stay text until the child, which knows them, has checked them."""

from collections.abc import Mapping
from typing import NamedTuple

from oslo_config import cfg, types

from capacity.drivers.base import PathOpt


class VendorOption(NamedTuple):
    name: str
    #: As it was typed, with `$` unexpanded.
    text: str
    #: The start of a message about it.
    place: str
    #: From [backend_defaults], where it may be meant for another driver.
    inherited: bool = False
    #: The option of ours that it resembles, for the message if the driver doesn't know it either.
    resembles: str | None = None


class _VendorOptions(types.ConfigType):  # type: ignore[type-arg]
    def __call__(self, value: object) -> tuple[VendorOption, ...]:
        if isinstance(value, Mapping):
            return tuple(VendorOption(name, str(text), "the option") for name, text in value.items())
        if isinstance(value, tuple):
            return value
        raise ValueError("write each of the driver's options on a line of its own")

    def _formatter(self, value: object) -> str:
        return "***"


VENDOR_OPTIONS = cfg.Opt(
    "vendor_options",
    type=_VendorOptions(),
    secret=True,
    help="Filled with the section's other options. For `make_driver`, a dict of them.",
)

OPTIONS = [
    PathOpt("cinder_python", default="/usr/bin/python3", help="The interpreter that has Cinder installed."),
    cfg.StrOpt("cinder_driver", help="With `volume_driver = cinder`: the class of a driver from outside Cinder."),
    PathOpt("cinder_records", help="The folder of the adapter's records. By default cinder/SECTION in state_path."),
    PathOpt("cinder_export", help="A file with rows from Cinder's database, whose volumes can then be adopted."),
    cfg.StrOpt("cinder_store", max_length=100, help="One name for all pools and backends that share their free space."),
    cfg.FloatOpt(
        "cinder_stats_lag",
        min=0,
        max=600,
        help="Seconds by which the storage's figures may trail. By default 0 for LVM, and otherwise 15.",
    ),
    cfg.FloatOpt(
        "cinder_settle_time",
        default=300,
        min=0,
        max=86400,
        help="Seconds within which the storage may still act on a request that got no answer.",
    ),
    cfg.FloatOpt(
        "command_timeout",
        default=600,
        min=0.01,
        max=86400,
        help="Seconds that a call may take before the driver is killed, and the outcome counts as unknown.",
    ),
    VENDOR_OPTIONS,
]
