"""Checks a file's entries against options, and sets them in a private ConfigOpts."""

import copy
import math
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from string import Template
from typing import Any

from oslo_config import cfg, types

from capacity import plugins
from capacity.config import cinder, kinds, options, syntax
from capacity.config.problems import Problems
from capacity.config.syntax import Entry, Section
from capacity.config.text import prepare
from capacity.drivers.base import PathOpt
from capacity.errors import ConfigError, describe


def spellings(opts: Iterable[cfg.Opt]) -> set[str]:
    """The names under which a file may set these options."""
    names = (name for opt in opts for name in (opt.dest, *(old.name for old in opt.deprecated_opts)))
    return {name.lower().replace("-", "_") for name in names if name}


_SECRET = re.compile("pass|secret|token|key$|transport_url|connection$")
_HOMES = {
    "[DEFAULT]": spellings(options.DEFAULT_OPTIONS),
    "a backend's section or [backend_defaults]": spellings(options.BACKEND_OPTIONS),
    "[policy:NAME]": spellings(options.POLICY_OPTIONS),
    **{f"[{name}]": spellings(opts) for name, opts in options.SECTIONS.items()},
    # Those that Cinder also takes in [DEFAULT].
    "an lvm backend's section": {"volume_group", "volume_clear", "lvm_type", "lvm_conf_file"},
    "an rbd backend's section": {"rbd_pool", "rbd_user", "rbd_ceph_conf", "rbd_cluster_name", "rbd_secret_uuid"},
}


class _Literal(cfg.ConfigOpts):
    def _substitute(self, value: Any, group: Any = None, namespace: Any = None) -> Any:
        # `$` is expanded once, at load. oslo.config would do it again on each read, and has no public switch for that.
        # Escaping doesn't help: it always drops a backslash before a `$`, which would change a password.
        return value


class Reader:
    """It notes a bad option in `problems`, leaves it at its default, and reads on."""

    def __init__(self, path: Path, problems: Problems) -> None:
        self.path = path
        self.problems = problems
        self.sections = syntax.read(path, problems)
        #: The (section, option) pairs that are bad, missing or misspelt. They cause no further complaints.
        self.unread: set[tuple[str, str]] = set()
        # A link to the file must lead to the same ledger as the file itself.
        self.folder = path.resolve().parent
        self.places: dict[tuple[str, str], str] = {}
        self.variables: dict[str, str] = {}
        self.conf: cfg.ConfigOpts = _Literal()
        self.conf([], project="capacity", default_config_files=[], default_config_dirs=[], use_env=False)

    def section(self, name: str) -> Section:
        return self.sections.get(name.lower()) or Section(name)

    def at(self, entry: Entry) -> str:
        return f"{self.path}, line {entry.line}: [{entry.section}] {entry.option}"

    def place(self, name: str, option: str = "") -> str:
        """Where an option stands or, if it isn't set, where its section does."""
        line = self.section(name).line
        start = f"{self.path}, line {line}" if line else self.path
        return self.places.get((name, option)) or f"{start}: [{name}] {option}".rstrip()

    def error(self, name: str, option: str, message: str) -> ConfigError:
        return ConfigError(f"{self.place(name, option)}: {message}")

    def complain(self, name: str, option: str, message: str) -> None:
        if (name.lower(), option) not in self.unread:
            self.unread.add((name.lower(), option))
            self.problems.add(self.error(name, option, message))

    def has_read(self, name: str, opts: Iterable[cfg.Opt]) -> bool:
        """Whether each of these that the section was meant to set is set."""
        return all((name.lower(), opt.dest) not in self.unread for opt in opts)

    def absolute(self, path: str) -> str:
        return os.path.normpath(self.folder / os.path.expanduser(path))

    def read(self, name: str, opts: Sequence[cfg.Opt], group: str | None) -> Any:
        """Set a whole section, which may hold no other options."""
        self.refuse_unknown(self.section(name), opts)
        return self.set(name, opts, group)

    def set(self, name: str, opts: Iterable[cfg.Opt], group: str | None, defaults: Section | None = None) -> Any:
        """Set these options from a section, or else from `defaults`. Returns their group."""
        section = self.section(name)
        if group:
            # A plugin may have no options.
            self.conf.register_group(cfg.OptGroup(group))
        for opt in opts:
            self.conf.register_opt(opt, group)
            entries = self.entries(section, opt) or (self.entries(defaults, opt) if defaults else [])
            if entries:
                self.places[name, opt.dest] = self.at(entries[0])
                try:
                    self._set_entries(opt, entries, group)
                except ConfigError as error:
                    self.conf.clear_override(opt.dest, group)
                    self._set_default(opt, group)
                    self.unread.add((name.lower(), opt.dest))
                    self.problems.add(error)
            elif opt.required and opt.default is None:
                self.complain(name, opt.dest, "is required")
            else:
                self._set_default(opt, group)
        return self.conf[group] if group else self.conf

    def _set_default(self, opt: cfg.Opt, group: str | None) -> None:
        if isinstance(opt.default, str) and ("$" in opt.default or isinstance(opt, PathOpt)):
            default = Template(opt.default).safe_substitute(self.variables)
            self.conf.set_default(opt.dest, self.absolute(default) if isinstance(opt, PathOpt) else default, group)

    def entries(self, section: Section, opt: cfg.Opt) -> list[Entry]:
        names = spellings([opt])
        found = [entry for entry in section.entries if entry.option in names]
        if len(found) > 1 and not opt.multi:
            twice = f"{self.at(found[1])}: is given twice, here and on line {found[0].line}; keep one"
            self.problems.add(ConfigError(twice))
            return found[:1]
        return found

    def refuse_unknown(self, section: Section, opts: Sequence[cfg.Opt]) -> None:
        known = spellings(opts)
        secrets = spellings(opt for opt in opts if opt.secret)
        after_secret = False
        for entry in sorted([*section.entries, *section.empty], key=lambda each: each.line):
            was_after_secret, is_known = after_secret, entry.option in known or cinder.has_option(entry.option)
            after_secret = (
                entry.option in secrets or bool(_SECRET.search(entry.option)) or (after_secret and not is_known)
            )
            if entry.option in known or not entry.text.strip():
                continue
            homes = [home for home, theirs in _HOMES.items() if entry.option in theirs]
            place, message = self.at(entry), "unknown option"
            if homes:
                message += f"; it belongs in {' or '.join(homes)}"
            elif (meant := plugins.meant(entry.option, known)) and not cinder.has_option(entry.option):
                self.unread.add((section.name.lower(), meant))
                message += f"; did you mean {meant}?"
            elif advice := cinder.about_option(entry.option):
                message = advice
            elif was_after_secret:
                # It may be part of a password that an editor wrapped.
                place = f"{self.path}, line {entry.line}: in [{section.name}]"
            self.problems.add(ConfigError(f"{place}: {message}"))

    def text(self, opt: cfg.Opt, entry: Entry) -> str:
        is_path = isinstance(opt, PathOpt)
        is_sqlite = (entry.section.lower(), opt.dest) == ("database", "connection") and entry.text.startswith("sqlite")
        variables = {name: url_path(path) if is_sqlite else path for name, path in self.variables.items()}
        try:
            text = prepare(opt, entry, variables if is_path or is_sqlite else {})
        except ValueError as error:
            raise ConfigError(f"{self.at(entry)}: {error}") from None
        return self.absolute(text) if is_path else text

    def _set_entries(self, opt: cfg.Opt, entries: list[Entry], group: str | None) -> None:
        texts = [_spelt_as_declared(opt, self.text(opt, entry)) for entry in entries]
        try:
            for text in texts:
                _check_number(opt, text)
            self.conf.set_override(opt.dest, texts if opt.multi else texts[0], group)
            _check_finite((self.conf[group] if group else self.conf)[opt.dest])
        except Exception as error:  # A plugin's own type may raise anything.
            problem = _problem(opt, error)
        else:
            return
        # Raised out here, so that the type's own error, which may quote a secret, isn't chained to it.
        raise ConfigError(f"{self.at(entries[0])}: {problem}")


def with_plugin_options(common: Sequence[cfg.Opt], plugin: type[Any]) -> list[cfg.Opt]:
    """The common options and a plugin's. Where it declares one again, its own replaces it."""
    own = getattr(plugin, "options", ())
    if not isinstance(own, Sequence) or not all(isinstance(opt, cfg.Opt) for opt in own):
        raise ConfigError(f"{plugin.__name__}.options must be a list of oslo.config options")
    merged = {opt.dest: opt for opt in common}
    for opt in map(copy.copy, own):
        if opt.default is None and opt.dest in merged and not opt.required:
            opt.default = merged[opt.dest].default
        merged[opt.dest] = opt
    return list(merged.values())


def url_path(path: str) -> str:
    """A path as it stands in an SQLAlchemy URL."""
    return path.replace("%", "%25").replace("?", "%3F")


def _spelt_as_declared(opt: cfg.Opt, text: str) -> str:
    choices = opt.type.choices if isinstance(opt.type, types.String) else None
    if not choices or text in choices:
        return text
    return next((choice for choice in choices if str(choice).lower() == text.lower()), text)


def _check_number(opt: cfg.Opt, text: str) -> None:
    if type(opt.type) in (types.Integer, types.Port, types.Float):
        kinds.check_number(text)
        if isinstance(opt.type, types.Integer) and not text.lstrip("+-").isdigit():
            raise ValueError(f"{text!r} is not a whole number")


def _check_finite(value: object) -> None:
    if isinstance(value, float) and not math.isfinite(value):
        raise ValueError(f"{value} is not a number")
    if isinstance(value, Mapping | list):
        for item in value.values() if isinstance(value, Mapping) else value:
            _check_finite(item)


def _problem(opt: cfg.Opt, error: Exception) -> str:
    if opt.secret:
        return f"is not a valid {getattr(opt.type, 'type_name', 'value')} (it is secret, so it isn't shown)"
    if isinstance(opt.type, types.Boolean):
        return "write true or false"
    message = " ".join(str(error).split()) if isinstance(error, ValueError) else describe(error)
    # A URL may hold a password even where its option isn't marked as secret.
    return re.sub(r"://.*", "://...", message[:1].lower() + message[1:300])
