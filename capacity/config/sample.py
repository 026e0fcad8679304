"""The options for oslo-config-generator, which writes etc/capacity.conf.sample."""

import copy

from oslo_config import cfg

from capacity import plugins
from capacity.config import options
from capacity.config.reader import with_plugin_options
from capacity.drivers.base import BaseDriver
from capacity.hypervisors.libvirt import LibvirtHypervisor

DRIVERS = ("file", "lvm", "rbd")
COLLECTORS = ("capacity", "prometheus")

Group = tuple[cfg.OptGroup | str, list[cfg.Opt]]


def list_opts() -> list[Group]:
    """Every section, with the built-in drivers' and collectors' options in example sections."""
    groups = [
        ("DEFAULT", list(options.DEFAULT_OPTIONS)),
        *((name, list(opts)) for name, opts in options.SECTIONS.items()),
        _group(
            options.BACKEND_DEFAULTS,
            "The options of every backend. A backend's own section may set any of them, and comes first. "
            "A driver's options can be set here too.",
            list(options.BACKEND_OPTIONS),
        ),
        *map(_driver_group, DRIVERS),
        *map(_collector_group, COLLECTORS),
        _group(
            f"{options.HYPERVISOR_PREFIX}libvirt", "Read if hypervisor is libvirt.", list(LibvirtHypervisor.options)
        ),
        _group(
            f"{options.POLICY_PREFIX}example",
            "A placement policy. Write one such section for each, with its name in place of example.",
            list(options.POLICY_OPTIONS),
        ),
    ]
    # The generator may change the options that it is given.
    return copy.deepcopy(groups)


def _group(name: str, help: str, opts: list[cfg.Opt]) -> Group:
    return cfg.OptGroup(name, help=help), opts


def _driver_group(name: str) -> Group:
    driver = plugins.load("capacity.drivers", name, BaseDriver)  # type: ignore[type-abstract]
    return _group(
        f"example-{name}",
        f"A backend with the {name} driver. Give the section a name of your own, and list it in enabled_backends.",
        [cfg.StrOpt("volume_driver", sample_default=name, help="The driver. Required."), *driver.options],
    )


def _collector_group(name: str) -> Group:
    collector = plugins.load("capacity.collectors", name, object)
    return _group(
        options.COLLECTOR_PREFIX + name,
        f"Read if enabled_collectors lists {name}.",
        with_plugin_options(options.COLLECTOR_OPTIONS, collector),
    )
