"""Checking the configuration and the drivers, and looking after the ledger. None of it needs a manager."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from capacity import plugins, state_files
from capacity.backends.backend import LocalBackend
from capacity.backends.bus import Bus
from capacity.backends.vms import Vms
from capacity.collectors.runner import Collectors
from capacity.config import Config, placement_rules
from capacity.drivers.base import BaseDriver
from capacity.errors import BackendError, CapacityError, ConfigError, InvalidRequest, NotFound
from capacity.ledger import agents, backups, migrate, recount, reports
from capacity.ledger.database import Database
from capacity.manager.wiring import Services
from capacity.model import checks
from capacity.trace import sharing

LOG = logging.getLogger(__name__)

_DRIVERS = "capacity.drivers"
_MAX_NEIGHBOURS = 8


@dataclass(frozen=True, slots=True)
class DriverInfo:
    name: str
    description: str
    options: tuple[str, ...]
    #: Why it can't be imported.
    error: str | None = None


def list_drivers() -> list[DriverInfo]:
    found = []
    for name in plugins.names(_DRIVERS):
        try:
            driver = plugins.load(_DRIVERS, name, BaseDriver)  # type: ignore[type-abstract]
        except ConfigError as error:
            found.append(DriverInfo(name, "", (), str(error)))
        else:
            summary = (driver.__doc__ or "").strip().partition("\n")[0]
            found.append(DriverInfo(name, summary, tuple(option.dest for option in driver.options)))
    return found


def check_config(config: Config) -> list[str]:
    """What loading the file doesn't find: rules, plugins, drivers' needs and the ledger. It makes nothing."""
    # Policies that start from one share its mistakes.
    problems = list(dict.fromkeys(placement_rules.problems(config)))

    @contextmanager
    def noting() -> Iterator[None]:
        try:
            yield
        except CapacityError as error:
            problems.append(str(error))

    with noting():
        Collectors.check_config(config)
    try:
        Vms(config).check()
    except CapacityError as error:
        problems.append(f"{config.place('DEFAULT', 'hypervisor')}: {error}")
    for each in config.backends.values():
        backend = LocalBackend(each, config.state_path)
        with noting(), backend.translated():
            backend.new_driver().check()
    with noting(), closing(Database(config)) as db:
        migrate.check(db)
    if config.conf.trace.enabled and (reason := state_files.obstacle(Path(config.conf.trace.path))):
        problems.append(f"{config.place('trace', 'path')}: {reason}")
    if config.conf.transport_url:
        with noting():
            Bus(config).close()
    if config.conf.transport_url and config.backends:
        from capacity.backends.transfer import Network

        problems += Network(config, []).problems()
    return problems


@contextmanager
def checked_driver(config: Config, backend: str) -> Iterator[tuple[BaseDriver, list[BaseDriver]]]:
    """A configured backend's driver, and a few others of its kind to compare it with.

    Each is set up, and has shown itself to be the storage that the ledger knows.
    """
    names = {each.section: each.name for each in config.backends.values()} | {name: name for name in config.backends}
    if backend not in names:
        _require_not_an_agents(config, backend)
        raise NotFound(f"the configuration has no backend {backend!r}{plugins.did_you_mean(backend, names)}")
    name, driver = names[backend], config.backends[names[backend]].driver
    others = [other for other, each in config.backends.items() if each.driver is driver and other != name]
    with closing(Services(config)) as services:
        services.reporter.refresh([name])
        if fault := services.cache.fault(name):
            raise BackendError(f"{name} is down: {fault}")
        services.reporter.refresh(others := others[:_MAX_NEIGHBOURS])
        # One that the ledger turns away for having another's id is just what the kit looks for.
        faults = {other: services.cache.fault(other) for other in others}
        up = [other for other, fault in faults.items() if not fault or reports.SAME_STORAGE in fault]
        yield services.registry.local[name].driver(), [services.registry.local[other].driver() for other in up]


def _require_not_an_agents(config: Config, backend: str) -> None:
    if config.conf.transport_url:
        with closing(Database(config)) as db:
            migrate.open_ledger(db)
            served = [(each, name) for each in db.read(agents.everyone) for name in each.backends]
        if found := [(each, name) for each, name in served if backend in (name, name.partition("@")[2])]:
            where = " or ".join(dict.fromkeys(each.machine for each, _ in found))
            raise InvalidRequest(
                f"the checks call the driver itself, and only an agent has {backend}: "
                f"run `capacity driver check {found[0][1].partition('@')[2]}` on {where:.300}"
            )


def upgrade_ledger(config: Config) -> tuple[str | None, str]:
    """The versions before and after."""
    with closing(Database(config, least_timeout_s=backups.TIMEOUT_S)) as db:
        migrate.require_no_old_agents(db)
        return migrate.upgrade(db)


def backup_ledger(config: Config, target: Path) -> None:
    backups.backup(config, target)


def restore_ledger(config: Config, file: Path, *, replace: bool = False, keep_tokens: bool = False) -> backups.Restored:
    return backups.restore(config, file, checks.flag("replace", replace), checks.flag("keep_tokens", keep_tokens))


def recount_ledger(config: Config) -> int:
    """How many disagreements of the ledger with itself were put right."""
    with closing(Database(config, least_timeout_s=backups.TIMEOUT_S)) as db:
        migrate.open_ledger(db)
        return db.write(recount.recount)


def trace_folders(config: Config) -> list[Path]:
    return [Path(config.conf.trace.path)]


@contextmanager
def decisions(config: Config) -> Iterator[sharing.Decisions]:
    """Every host's or, with a warning if the ledger can't be used, this host's."""
    with ExitStack() as stack:
        db = None
        if sharing.is_shared(config):
            try:
                db = stack.enter_context(closing(Database(config)))
                db = db if migrate.check(db) else None
            except CapacityError as error:
                LOG.warning("only this host's decisions can be read: %s", error)
                db = None
        yield sharing.Decisions(config, db)
