"""Finds the configuration file, and turns it into a Config."""

import os
import re
import socket
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from oslo_config import cfg

from capacity import plugins, uptime
from capacity.config import options
from capacity.config.backends import read_backends
from capacity.config.policies import read_policies
from capacity.config.problems import Problems
from capacity.config.reader import Reader, url_path, with_plugin_options
from capacity.config.values import Config
from capacity.errors import ConfigError
from capacity.hypervisors.base import BaseHypervisor
from capacity.model.load import SPACE_METRICS
from capacity.rebalance.values import DEFAULT_THRESHOLD, DEFAULT_WEIGHT

LEDGER_FILE = "ledger.db"

_URL = re.compile(r"[a-z][a-z0-9+_]*://")
_SQLITE_FILE = re.compile(r"(sqlite[\w+]*:///)(?!:memory:|file:)([^?]+)(.*)")


class Inspection(NamedTuple):
    #: What could be read, for further checks only. A bad option is at its default, and a bad backend is left out.
    config: Config | None
    problems: list[str]


def load(path: str | os.PathLike[str] | None = None) -> Config:
    """Read and check one file, or the first in the usual places. Nothing is written, and no driver is started."""
    problems = Problems()
    config = _read(path, problems)
    if problems.found or not config:
        raise ConfigError(problems.found[0])
    return config


def inspect(path: str | os.PathLike[str] | None = None) -> Inspection:
    """Like `load`, but it reads past each mistake, and gives them all."""
    problems = Problems()
    config = _read(path, problems)
    return Inspection(config, problems.found + problems.minor)


def _read(path: str | os.PathLike[str] | None, problems: Problems) -> Config | None:
    try:
        read_uptime_us = uptime.now_us()
        reader = Reader(_find() if path is None else Path(os.path.expanduser(path)).absolute(), problems)
        return None if problems.structure_is_lost else _config(reader, read_uptime_us)
    except ConfigError as error:
        problems.found.append(str(error))
        return None


def _config(reader: Reader, read_uptime_us: int) -> Config:
    conf = _read_default(reader)
    for name, opts in options.SECTIONS.items():
        reader.read(name, opts, name)
    _complete_rebalance(reader)
    _check_tls(reader)
    _check_auth(reader)
    backends = read_backends(reader)
    if not (conf.enabled_backends or conf.transport_url or ("default", "transport_url") in reader.unread):
        reader.complain("DEFAULT", "enabled_backends", "is required: name at least one backend's section")
    policies = read_policies(reader)
    return Config(
        path=reader.path,
        conf=conf,
        state_path=Path(conf.state_path),
        database_url=_database_url(reader),
        backends=backends,
        collectors=_read_collectors(reader),
        hypervisor=_read_hypervisor(reader),
        policies=policies.by_name,
        default_policy=policies.default,
        tenant_policies=policies.by_tenant,
        shard=conf.shard,
        places=reader.places,
        read_uptime_us=read_uptime_us,
        foreign={name: _read_foreign(reader, name) for name in options.FOREIGN_SECTIONS},
    )


def _find() -> Path:
    found = cfg.find_config_files(project="capacity", prog="capacity")
    if not found:
        raise ConfigError(
            "found no capacity.conf in ~/.capacity, ~, /etc/capacity or /etc; "
            "run `capacity init` to write one, or name one with --config-file"
        )
    return Path(found[0])


def _read_default(reader: Reader) -> cfg.ConfigOpts:
    conf = reader.conf
    reader.read("DEFAULT", options.DEFAULT_OPTIONS, None)
    reader.variables["state_path"] = conf.state_path
    if conf.host is None:
        conf.set_override("host", socket.gethostname())
    if conf.transport_url and not re.match(r"[a-z][a-z0-9+_]*:/", conf.transport_url):
        reader.complain("DEFAULT", "transport_url", "is not a URL like rabbit://USER:PASSWORD@HOST:5672/")
        conf.clear_override("transport_url")
    return conf


def _database_url(reader: Reader) -> str:
    url: str | None = reader.conf.database.connection
    if url and (problem := _problem_with_url(url)):
        reader.complain("database", "connection", problem)
    elif url and (match := _SQLITE_FILE.fullmatch(url)):
        start, path, query = match.groups()
        return start + os.path.normpath(os.path.join(url_path(str(reader.folder)), os.path.expanduser(path))) + query
    elif url:
        return url
    return f"sqlite:///{url_path(os.path.join(reader.conf.state_path, LEDGER_FILE))}"


def _problem_with_url(url: str) -> str | None:
    if url.startswith("sqlite"):
        return None if _SQLITE_FILE.fullmatch(url) else "an SQLite ledger must be a file, like sqlite:///ledger.db"
    if not _URL.match(url):
        return "is not a URL like postgresql+psycopg://USER:PASSWORD@HOST/NAME"
    # The rest of the password would be taken for the host, and be shown when that isn't found.
    return "write %40 for an @ in the password" if re.match(r"[^/]*//[^:]*:[^@]*@[^?]*@", url) else None


def _complete_rebalance(reader: Reader) -> None:
    """Give each metric a threshold and a weight."""
    conf = reader.conf.rebalance
    metrics = conf.metrics or SPACE_METRICS
    for option, default in [("thresholds", DEFAULT_THRESHOLD), ("weights", DEFAULT_WEIGHT)]:
        given = conf[option] or {}
        for metric in given:
            if metric not in metrics:
                hint = plugins.did_you_mean(metric, metrics)
                reader.complain("rebalance", option, f"{metric!r:.80} is not listed in metrics{hint}")
        reader.conf.set_override(option, dict.fromkeys(metrics, default) | given, "rebalance")
    if not any(conf.weights.values()):
        reader.complain("rebalance", "weights", "at least one must be above 0")


def _check_tls(reader: Reader) -> None:
    for given, missing in [("tls_cert_file", "tls_key_file"), ("tls_key_file", "tls_cert_file")]:
        if reader.conf.api[given] and not reader.conf.api[missing] and ("api", missing) not in reader.unread:
            reader.complain("api", given, f"needs {missing} too")


def _check_auth(reader: Reader) -> None:
    uses_keystone, has_section = reader.conf.api.auth_strategy == "keystone", reader.section(options.KEYSTONE).entries
    if uses_keystone and not has_section:
        reader.complain("api", "auth_strategy", f"keystone needs the section [{options.KEYSTONE}]")
    elif has_section and not uses_keystone and ("api", "auth_strategy") not in reader.unread:
        reader.complain(options.KEYSTONE, "", "has no effect without auth_strategy = keystone in [api]")


def _read_collectors(reader: Reader) -> dict[str, tuple[type[Any], Any]]:
    names = reader.conf.enabled_collectors
    return _read_plugins(
        reader, options.COLLECTOR_PREFIX, "enabled_collectors", names, object, options.COLLECTOR_OPTIONS
    )


def _read_hypervisor(reader: Reader) -> tuple[type[BaseHypervisor], Any] | None:
    name = reader.conf.hypervisor
    found = _read_plugins(reader, options.HYPERVISOR_PREFIX, "hypervisor", [name] if name else [], BaseHypervisor, ())
    return found.get(name)


def _read_plugins(
    reader: Reader, prefix: str, option: str, names: Sequence[str], base: type[Any], common: Sequence[cfg.Opt]
) -> dict[str, tuple[type[Any], Any]]:
    """The class and the section of each plugin that the option of [DEFAULT] names."""
    kind, found = prefix.rstrip(":"), {}
    _check_plugin_sections(reader, kind, {name.lower() for name in names})
    for name in names:
        try:
            cls = plugins.load(f"capacity.{kind}s", name, base)
            opts = with_plugin_options(common, cls)
        except ConfigError as error:
            reader.problems.add(reader.error("DEFAULT", option, str(error)))
            continue
        conf = reader.read(prefix + name, opts, prefix + name)
        if reader.has_read(prefix + name, opts):
            found[name] = (cls, conf)
    return found


def _check_plugin_sections(reader: Reader, kind: str, enabled: set[str]) -> None:
    for key, section in reader.sections.items():
        name = key.removeprefix(f"{kind}:")
        if name == key or name in enabled or "." in name:
            continue
        installed = plugins.names(f"capacity.{kind}s")
        if name not in map(str.lower, installed):
            reader.complain(section.name, "", f"unknown {kind}{plugins.did_you_mean(name, installed)}")


def _read_foreign(reader: Reader, name: str) -> dict[str, str]:
    """A library's section, with the syntax checked. `$$` stays as it is, for the library's ConfigOpts to read."""
    values: dict[str, str] = {}
    section = reader.section(name)
    for entry in section.entries:
        opt = cfg.StrOpt(entry.option.lstrip("_"), dest=entry.option)
        with reader.problems.noting():
            reader.text(opt, reader.entries(section, opt)[0])
            reader.places[name, entry.option] = reader.at(entry)
            values[entry.option] = entry.text
    return values
