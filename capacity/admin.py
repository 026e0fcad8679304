"""The front for upkeep: the configuration, the database, tokens and traces. None of it needs a manager."""

import hashlib
import secrets
import uuid
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from capacity import plugins, private
from capacity.backends import Backend, make_driver
from capacity.collectors.runner import Collectors
from capacity.config import Config, placement_rules
from capacity.core import Core
from capacity.drivers.base import BaseDriver
from capacity.errors import BackendError, CapacityError, ConfigError, NotFound
from capacity.ledger import backups, catalog, recount, rounds, upkeep, view
from capacity.ledger.database import Database
from capacity.manager import inputs
from capacity.model import Token
from capacity.remote import Bus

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
        Collectors(config, refresh=list, reconcile=list).check(config.conf.rebalance.metrics)
    for each in config.backends.values():
        with noting(), Backend.configured(each, config.state_path).translated():
            make_driver(each, config.state_path, first_contact=False).check()
    with noting(), closing(Database(config)) as db:
        upkeep.check(db)
    if config.conf.trace.enabled and (reason := private.obstacle(Path(config.conf.trace.path))):
        problems.append(f"{config.place('trace', 'path')}: {reason}")
    if config.conf.transport_url:
        with noting():
            Bus(config).close()
    return problems


@contextmanager
def checked_driver(config: Config, backend: str) -> Iterator[tuple[BaseDriver, list[BaseDriver]]]:
    """A configured backend's driver, and a few others of its kind to compare it with.

    Each is set up, and has shown itself to be the storage that the ledger knows.
    """
    names = {each.section: each.name for each in config.backends.values()} | {name: name for name in config.backends}
    if backend not in names:
        raise NotFound(f"the configuration has no backend {backend!r}{plugins.nearest(backend, names)}")
    name, driver = names[backend], config.backends[names[backend]].driver
    others = [other for other, each in config.backends.items() if each.driver is driver and other != name]
    with closing(Core(config, use_agents=False)) as core:
        core.reporter.refresh([name])
        if fault := core.board.faults[name]:
            raise BackendError(f"{name} is down: {fault}")
        core.reporter.refresh(others := others[:_MAX_NEIGHBOURS])
        # One that the ledger turns away for having another's id is just what the kit looks for.
        faults = {other: core.board.faults[other] for other in others}
        up = [other for other, fault in faults.items() if not fault or rounds.SAME_STORAGE in fault]
        yield core.reporter.backend(name).driver(), [core.reporter.backend(other).driver() for other in up]


def upgrade_ledger(config: Config) -> tuple[str | None, str]:
    """The versions before and after."""
    with closing(Database(config, least_timeout_s=backups.TIMEOUT_S)) as db:
        return upkeep.upgrade(db)


def backup_ledger(config: Config, target: Path) -> None:
    backups.backup(config, target)


def restore_ledger(config: Config, file: Path, *, replace: bool = False, keep_tokens: bool = False) -> backups.Restored:
    return backups.restore(config, file, inputs.flag("replace", replace), inputs.flag("keep_tokens", keep_tokens))


def recount_ledger(config: Config) -> int:
    """How many disagreements of the ledger with itself were put right."""
    with closing(Database(config, least_timeout_s=backups.TIMEOUT_S)) as db:
        upkeep.open_ledger(db)
        return db.write(recount.recount)


def trace_folders(config: Config, others: Sequence[Path] = ()) -> list[Path]:
    """The given folders, or else this configuration's own."""
    return list(others) or [Path(config.conf.trace.path)]


class Tokens:
    """API tokens. They are long and random, so a plain hash keeps them safe."""

    def __init__(self, config: Config) -> None:
        self._db = Database(config)
        self._ledger_id = upkeep.open_ledger(self._db)

    def create(self, tenant: str, admin: bool = False) -> Token:
        inputs.flag("admin", admin)
        secret = f"cap_{secrets.token_urlsafe(32)}"
        stored = self._db.write(catalog.add_token, str(uuid.uuid4()), _hash(secret), inputs.tenant(tenant), admin)
        return replace(stored, token=secret)

    def find(self, secret: str) -> Token | None:
        return self._db.read(catalog.find_token, _hash(secret))

    def list(self) -> list[Token]:
        return self._db.read(catalog.list_tokens)

    def revoke(self, token_id: str) -> None:
        self._db.write(catalog.revoke_token, inputs.text("a token's id", token_id))

    def ping(self) -> None:
        """Raise unless the ledger answers, and is still the one that was opened."""
        self._db.read(view.restores_of, self._ledger_id)

    def close(self) -> None:
        self._db.close()


def _hash(secret: str) -> str:
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()
