# mypy: disable-error-code="import-not-found, import-untyped"
"""Brings up as much of Cinder as a driver needs: no service, no bus, and a database only in memory."""

import importlib
import os
import warnings
from collections.abc import Sequence
from typing import Any

from oslo_config import cfg
from oslo_service import backend
from oslo_utils import importutils, netutils

from . import masking, settings
from .failures import Misconfigured


def configure(
    driver: str, section: str, host: str, folder: str, backend_name: str, entries: Sequence[settings.Entry]
) -> Any:
    """The driver's class, once its options have been checked. It reaches no storage."""
    warnings.simplefilter("ignore")
    os.environ["OS_CINDER_DISABLE_EVENTLET_PATCHING"] = "1"
    backend.init_backend(backend.BackendType.THREADING)
    # Cinder calls this on import, and it would aim a socket at an outside address. The routing table says the same.
    netutils.get_my_ipv4 = getattr(netutils, "_get_my_ipv4_address", lambda: "127.0.0.1")
    importlib.import_module("cinder.common.config")
    importlib.import_module("cinder.objects").register_all()
    given = [(name, text) for name, text, *_ in entries]
    # One for each user, or root's lock files would shut the service out.
    locks = f"{folder}/locks-{os.geteuid()}".replace("$", "$$")
    settings.load(
        {
            "DEFAULT": [
                ("host", host),
                ("state_path", folder.replace("$", "$$")),
                *(each for each in given if each[0] in settings.GLOBAL),
            ],
            "database": [("connection", "sqlite://")],
            "oslo_concurrency": [("lock_path", locks)],
            "coordination": [("backend_url", f"file://{locks}")],
            section: [("volume_driver", driver), ("volume_backend_name", backend_name.replace("$", "$$")), *given],
        }
    )
    manager = importlib.import_module("cinder.volume.manager")
    try:
        driver_class = importutils.import_class(manager.MAPPING.get(driver, driver))
    except (ImportError, ValueError) as error:
        raise Misconfigured(f"Cinder can't load {driver}: {str(error).partition(' (')[0]}") from None
    # The one target helper with options of its own, which a driver imports only in its constructor.
    if any(text == "spdk-nvmeof" for _, text in given):
        importlib.import_module("cinder.volume.targets.spdknvmf")
    settings.check(driver_class, section, entries)
    return driver_class


def start(driver_class: Any, section: str, host: str) -> Any:
    """The driver, set up, behind the class that knows how to look at its storage."""
    from cinder import context, coordination
    from cinder.volume import configuration, manager

    from . import rows, storage

    _hide_generated_passwords()
    if os.geteuid() == 0:
        _run_commands_directly()
    rows.make_tables()
    coordination.COORDINATOR.start()
    options = configuration.Configuration(manager.volume_backend_opts, config_group=section)
    if not getattr(driver_class, "SUPPORTED", True) and not _allows_unsupported(options):
        raise Misconfigured(f"Cinder no longer supports {driver_class.__name__}; set enable_unsupported_driver")
    driver = driver_class(
        configuration=options,
        host=f"{host}@{section}",
        cluster_name=None,
        is_vol_db_empty=False,
        active_backend_id=None,
    )
    found = storage.of(driver)
    driver.do_setup(context.get_admin_context())
    driver.check_for_setup_error()
    driver.init_capabilities()
    driver.set_initialized()
    # Many drivers learn of their pools only here.
    driver.get_volume_stats(refresh=True)
    return found


def _allows_unsupported(options: Any) -> bool:
    from cinder.volume import driver

    options.append_config_values(driver.volume_opts)
    return bool(options.safe_get("enable_unsupported_driver"))


def _run_commands_directly() -> None:
    """Root needs neither rootwrap nor a privsep daemon."""
    from cinder import privsep, utils
    from os_brick import privileged

    utils.get_root_helper = lambda: "env"
    privsep.sys_admin_pctxt.set_client_mode(False)
    privileged.default.set_client_mode(False)


def _hide_generated_passwords() -> None:
    """A new CHAP password can be in an error before it is in any answer."""
    from cinder.volume import volume_utils

    generate = volume_utils.generate_password

    def noting(*args: Any, **kwargs: Any) -> Any:
        masking.hide(password := generate(*args, **kwargs))
        return password

    volume_utils.generate_password = noting


def name_templates() -> dict[str, str]:
    return {"volume": cfg.CONF.volume_name_template, "snapshot": cfg.CONF.snapshot_name_template}
