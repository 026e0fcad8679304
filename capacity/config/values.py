"""A checked configuration, as the rest of the program reads it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from oslo_config import cfg

from capacity.drivers.base import BaseDriver
from capacity.hypervisors.base import BaseHypervisor
from capacity.model import Policy, PoolSettings


@dataclass(frozen=True)
class BackendConfig:
    #: `section`, with `host@` in front where the backend has a host.
    name: str
    section: str
    host: str | None
    driver_name: str
    #: None if it can't be imported; `load_error` then says why.
    driver: type[BaseDriver] | None
    load_error: str | None
    #: The section's options: the common ones and the driver's.
    conf: Any = field(repr=False)
    settings: PoolSettings


@dataclass(frozen=True)
class Config:
    path: Path
    #: This configuration's own options, by oslo.config's names: `conf.claim_lease`, `conf.trace.enabled`.
    conf: cfg.ConfigOpts = field(repr=False)
    state_path: Path
    #: `[database] connection`, or the SQLite file in `state_path`.
    database_url: str = field(repr=False)
    #: The enabled ones, by name.
    backends: Mapping[str, BackendConfig]
    #: The enabled ones' classes and sections, by name.
    collectors: Mapping[str, tuple[type[Any], Any]] = field(repr=False)
    #: Its class and section, if one is set.
    hypervisor: tuple[type[BaseHypervisor], Any] | None = field(repr=False)
    #: By name, the built-in ones included.
    policies: Mapping[str, Policy]
    default_policy: Policy
    tenant_policies: Mapping[str, Policy]
    #: (index, count), if this manager looks at a share of the pools first.
    shard: tuple[int, int] | None
    #: Where each option that the file sets stands, by (section, option).
    places: Mapping[tuple[str, str], str] = field(repr=False)
    #: The machine's uptime just before the file was read. Of two processes' settings, those that were read later win.
    read_uptime_us: int = field(repr=False, compare=False)
    #: That moment in each ledger's own order, noted when the ledger is first opened with this configuration.
    read_moments: dict[str, Any] = field(default_factory=dict, repr=False, compare=False)
    #: The libraries' sections, as {section: {option: text}}, for the code that loads each library to check and
    #: apply. `$$` is left as typed: `set_override` on an ordinary ConfigOpts reads it as a dollar.
    foreign: Mapping[str, Mapping[str, str]] = field(default_factory=dict, repr=False)

    def policy_for(self, tenant: str) -> Policy:
        return self.tenant_policies.get(tenant, self.default_policy)

    def place(self, section: str, option: str) -> str:
        """The start of a message about an option: its file, line, section and name."""
        return self.places.get((section, option), f"{self.path}: [{section}] {option}")
