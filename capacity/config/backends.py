"""The backends' sections, and [backend_defaults]."""

import difflib
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext
from fractions import Fraction
from typing import Any, NamedTuple

from oslo_config import cfg

from capacity import plugins
from capacity.config import cinder, kinds
from capacity.config.options import (
    BACKEND_DEFAULTS,
    BACKEND_OPTIONS,
    HYPERVISOR_PREFIX,
    PREFIXES,
    RESERVED_SECTIONS,
)
from capacity.config.reader import Reader, spellings, with_plugin_options
from capacity.config.syntax import Section
from capacity.config.values import BackendConfig
from capacity.drivers.base import BaseDriver
from capacity.errors import ConfigError
from capacity.model import PoolSettings
from capacity.units import GIB

_OPTIONAL = [opt for opt in BACKEND_OPTIONS if not opt.required]
_VOLUME_DRIVER = next(opt for opt in BACKEND_OPTIONS if opt.dest == "volume_driver")


class _Driver(NamedTuple):
    cls: type[BaseDriver] | None
    options: Sequence[cfg.Opt]
    error: ConfigError | None = None


def read_backends(reader: Reader) -> dict[str, BackendConfig]:
    """The enabled backends, except those with a mistake in one of their driver's own options."""
    sections = _enabled(reader)
    _check_other_sections(reader, {section.lower() for section in sections})
    names = {section: name for section in sections if (name := _driver_name(reader, section))}
    drivers = {name: _load_driver(name) for name in dict.fromkeys(names.values())}
    if all(isinstance(driver.error, plugins.UnknownPlugin) for driver in drivers.values()):
        for section, name in names.items():
            reader.complain(section, "volume_driver", str(drivers[name].error))
    _check_defaults(reader, drivers)
    for section in sections:
        if section not in names:
            reader.set(section, _OPTIONAL, f"backend:{section}")
    backends = {}
    for section, name in names.items():
        with reader.problems.noting():
            backend = _read_backend(reader, section, name, drivers[name])
            if reader.has_read(section, getattr(backend.driver, "options", ())):
                backends[backend.name] = backend
    return backends


def _enabled(reader: Reader) -> list[str]:
    sections: dict[str, str] = {}
    for name in reader.conf.enabled_backends or ():
        try:
            _check_enabled(reader, name)
        except ValueError as error:
            reader.problems.add(reader.error("DEFAULT", "enabled_backends", str(error)))
        else:
            sections.setdefault(name.lower(), name)
    return list(sections.values())


def _check_enabled(reader: Reader, name: str) -> None:
    kinds.check_name(name)
    if _is_reserved(name.lower()):
        raise ValueError(f"[{name}] has another meaning, so a backend can't have that name")
    if name.lower() not in reader.sections:
        others = (section.name for key, section in reader.sections.items() if not _is_reserved(key))
        hint = "; put commas between the names" if " " in name else plugins.did_you_mean(name, others)
        raise ValueError(f"there is no section [{name}]{hint}")


def _is_reserved(key: str) -> bool:
    return key in RESERVED_SECTIONS or key.startswith(PREFIXES)


def _is_typo(word: str, known: Iterable[str]) -> bool:
    return bool(difflib.get_close_matches(word, known, n=1, cutoff=0.85))


def _check_other_sections(reader: Reader, enabled: set[str]) -> None:
    """A section that nothing uses must be a backend that isn't enabled, and not a misspelt one of ours."""
    inherits_driver = reader.section(BACKEND_DEFAULTS).get("volume_driver") is not None
    for key, section in reader.sections.items():
        if key in enabled or _is_reserved(key) or not section.entries:
            continue
        # In [polcy:gold] or [policy gold], only the first word is compared with the prefixes.
        head, *tail = re.split("[ _.:-]", key, maxsplit=1)
        prefixes = [each for each in PREFIXES if plugins.meant(head, [each.rstrip(":")])]
        ours = [*RESERVED_SECTIONS, *(prefix + "".join(tail) for prefix in prefixes)]
        if key == (reader.conf.hypervisor or "").lower() and not section.get("volume_driver"):
            # Nova calls this section [libvirt], so people will too.
            reader.complain(section.name, "", f"unknown section; did you mean {HYPERVISOR_PREFIX}{key}?")
            continue
        if section.get("volume_driver"):
            is_backend = not _is_typo(key, [BACKEND_DEFAULTS])
        else:
            is_backend = inherits_driver and not _is_typo(key, ours)
        if (advice := cinder.about_section(key)) and not section.get("volume_driver"):
            # It could also be a spare backend that inherits its driver. If so, only `config check` mentions it.
            with reader.problems.as_minor() if is_backend else nullcontext():
                reader.complain(section.name, "", advice)
        elif not is_backend:
            hint = plugins.did_you_mean(key, [*ours, "DEFAULT"]) or "; if it is a backend, it needs volume_driver"
            reader.complain(section.name, "", f"unknown section{hint}")


def _driver_name(reader: Reader, name: str) -> str | None:
    own, defaults = reader.section(name), reader.section(BACKEND_DEFAULTS)
    entries = reader.entries(own, _VOLUME_DRIVER) or reader.entries(defaults, _VOLUME_DRIVER)
    if not entries:
        for section in (own, defaults):
            typos = [entry for entry in section.entries if _is_typo(entry.option, ["volume_driver"])]
            reader.refuse_unknown(Section(section.name, entries=typos), BACKEND_OPTIONS)
        installed = ", ".join(plugins.names("capacity.drivers"))
        reader.complain(name, "volume_driver", f"is required; installed are {installed}")
        return None
    reader.places[name, "volume_driver"] = reader.at(entries[0])
    with reader.problems.noting():
        return reader.text(_VOLUME_DRIVER, entries[0])
    return None


def _load_driver(name: str) -> _Driver:
    try:
        cls = _driver_class(cinder.ADAPTER if cinder.is_driver(name) else name)
        return _Driver(cls, with_plugin_options(BACKEND_OPTIONS, cls))
    except ConfigError as error:
        return _Driver(None, BACKEND_OPTIONS, error)


def _driver_class(name: str) -> type[BaseDriver]:
    try:
        return plugins.load("capacity.drivers", name, BaseDriver)  # type: ignore[type-abstract]
    except plugins.UnknownPlugin:
        if name == name.lower() or name.lower() not in plugins.names("capacity.drivers"):
            raise
        return _driver_class(name.lower())


def _check_defaults(reader: Reader, drivers: Mapping[str, _Driver]) -> None:
    defaults = reader.section(BACKEND_DEFAULTS)
    opts = [*BACKEND_OPTIONS, *(opt for driver in drivers.values() for opt in driver.options)]
    named = {entry.text for section in reader.sections.values() if (entry := section.get("volume_driver"))}
    adapted = any(map(cinder.is_driver, drivers))
    if adapted or any(name not in drivers or drivers[name].error for name in named):
        with reader.problems.as_minor():
            is_left_over = cinder.is_replaced if adapted else cinder.has_option
            cinders = [each for each in defaults.entries if is_left_over(each.option)]
            reader.refuse_unknown(Section(defaults.name, entries=cinders), opts)
        # A driver that wasn't imported may own any option, so only a near miss is surely wrong.
        known = spellings(opts)
        typos = [each for each in defaults.entries if _is_typo(each.option, known)]
        # A vendor's option may resemble one of ours, and the adapter will tell.
        defaults = Section(defaults.name, entries=[] if adapted else typos)
    reader.refuse_unknown(defaults, opts)
    reader.set(BACKEND_DEFAULTS, _OPTIONAL, BACKEND_DEFAULTS)


def _read_backend(reader: Reader, section: str, driver_name: str, driver: _Driver) -> BackendConfig:
    adapted = driver.cls is not None and cinder.is_driver(driver_name)
    if driver.cls and not adapted:
        reader.refuse_unknown(reader.section(section), driver.options)
    # The prefix keeps a backend that is called `host` from hiding that option.
    group = f"backend:{section}"
    conf = reader.set(section, driver.options, group, reader.section(BACKEND_DEFAULTS))
    if adapted:
        reader.conf.set_override("vendor_options", _vendor_options(reader, section, driver.options), group)
    if conf.volume_backend_name is None:
        reader.conf.set_default("volume_backend_name", section, group)
    values = {opt.dest: _common_value(reader, section, opt, conf[opt.dest]) for opt in BACKEND_OPTIONS}
    if driver.cls and driver.cls.get_capacity_info is BaseDriver.get_capacity_info and not conf.total_capacity_gb:
        reader.complain(section, "total_capacity_gb", f"is required, as driver {driver_name!r} reports no capacity")
    host = values["backend_host"] or (reader.conf.host if reader.conf.transport_url else None)
    return BackendConfig(
        name=f"{host}@{section}" if host else section,
        section=section,
        host=host,
        driver_name=driver_name,
        driver=driver.cls,
        load_error=f"{reader.place(section, 'volume_driver')}: {driver.error}" if driver.error else None,
        conf=conf,
        settings=_settings(values),
    )


def _vendor_options(reader: Reader, name: str, ours: Sequence[cfg.Opt]) -> tuple[tuple[Any, ...], ...]:
    """What is left for Cinder's driver, each as a `VendorOption`. Only Cinder, slow to load, can check these."""
    known, section = spellings(ours), reader.section(name)
    with reader.problems.as_minor():
        replaced = [each for each in section.entries if cinder.is_replaced(each.option)]
        reader.refuse_unknown(Section(section.name, entries=replaced), ours)
    inherited = [each for each in reader.section(BACKEND_DEFAULTS).entries if not section.get(each.option)]
    return tuple(
        (
            entry.option,
            entry.text,
            f"{reader.path}, line {entry.line}: [{entry.section}]",
            entry in inherited,
            plugins.meant(entry.option, known) if _is_typo(entry.option, known) else None,
        )
        for entry in (*section.entries, *inherited)
        if entry.option not in known and not cinder.is_replaced(entry.option)
    )


def _common_value(reader: Reader, section: str, opt: cfg.Opt, value: Any) -> Any:
    """The value in the core's own type and bounds, also where the driver declares the option another way."""
    try:
        return None if value is None else opt.type(value)
    except (ValueError, TypeError, AttributeError) as error:
        raise reader.error(section, opt.dest, str(error)) from None


def _settings(values: Mapping[str, Any]) -> PoolSettings:
    cap_gb = values["total_capacity_gb"]
    return PoolSettings(
        cap_bytes=None if cap_gb is None else int(Fraction(str(cap_gb)) * GIB),
        reserved_percentage=values["reserved_percentage"],
        ratio=values["max_over_subscription_ratio"],
        availability_zone=values["backend_availability_zone"],
        volume_backend_name=values["volume_backend_name"],
        extra_capabilities=values["extra_capabilities"] or {},
        filter_function=values["filter_function"],
        goodness_function=values["goodness_function"],
        total_iops=values["total_iops"],
        total_throughput_mbps=values["total_throughput_mbps"],
        max_volumes=values["max_volumes"],
    )
