# mypy: disable-error-code="import-not-found, import-untyped"
"""Gives the section's options to Cinder, and checks them against those that the driver declares."""

import difflib
import os
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from oslo_config import cfg

from . import masking
from .failures import Misconfigured

#: The fields of the adapter's `VendorOption`.
Entry = tuple[str, str, str, bool, str | None]

#: Cinder reads these from [DEFAULT]. Here each backend has a Cinder of its own, so they go in its section.
GLOBAL = ("my_ip", "rootwrap_config", "snapshot_name_template", "volume_name_template")


def load(sections: Mapping[str, Sequence[tuple[str, str]]]) -> None:
    """As a file, since drivers register options at any time. Through a pipe, so that no disk sees a password."""
    lines = []
    for section, options in sections.items():
        lines.append(f"[{section}]")
        for name, text in options:
            lines.append(f"{name} = " + (text.replace("\n", "\n  ") if "\n" in text else f'"{text}"'))
    reading, writing = os.pipe()

    def write() -> None:
        with open(writing, "w", encoding="utf-8") as pipe:
            pipe.write("\n".join(lines) + "\n")

    threading.Thread(target=write, daemon=True).start()
    files = [f"/proc/self/fd/{reading}"]
    cfg.CONF([], project="cinder", default_config_files=files, default_config_dirs=[], use_env=False)
    os.close(reading)


def check(driver_class: Any, section: str, entries: Sequence[Entry]) -> None:
    known: dict[str, Any] = {}
    for opt in _declared(driver_class):
        for name in (opt.dest, *(old.name for old in opt.deprecated_opts if old.name)):
            known.setdefault(name.lower().replace("-", "_"), opt)
    problems, after_secret = [], False
    for name, text, place, inherited, resembles in entries:
        if (opt := known.get(name)) is not None:
            after_secret = bool(opt.secret or masking.SECRET_NAME.match(name))
            if problem := _bad_value(opt, text, section, after_secret):
                problems.append(f"{place} {name}: {problem}")
        elif name not in GLOBAL:
            unknown = f"is no option of {driver_class.__name__}"
            if meant := resembles or "".join(difflib.get_close_matches(name, known, n=1, cutoff=0.85)):
                problems.append(f"{place} {name}: {unknown}; did you mean {meant}?")
            # One in [backend_defaults] may be another driver's.
            elif not inherited:
                # It may be the rest of a password that an editor wrapped.
                problems.append(f"{place} {'this' if after_secret else f'{name}:'} {unknown}")
            after_secret = after_secret or bool(masking.SECRET_NAME.match(name))
    if problems:
        raise Misconfigured("; ".join(problems))


def _declared(driver_class: Any) -> Iterator[Any]:
    """Many drivers' own lists are incomplete, so this adds those in the modules that they have loaded."""
    yield from driver_class.get_driver_options() if hasattr(driver_class, "get_driver_options") else ()
    own = [cls.__module__ for cls in driver_class.__mro__]
    for name, module in list(sys.modules.items()):
        if name in own or name.startswith(("cinder.volume.driver", "cinder.volume.targets.")):
            for value in list(vars(module).values()):
                if type(value) in (list, tuple):
                    yield from (each for each in value if isinstance(each, cfg.Opt))
    yield from sys.modules["cinder.volume.manager"].volume_backend_opts


def _bad_value(opt: Any, text: str, section: str, secret: bool) -> str | None:
    if secret:
        masking.hide(text, for_good=True)
    try:
        if "$" not in text:
            opt.type(text)
        cfg.CONF.register_opt(opt, section)
        value = cfg.CONF[section][opt.dest]
    except Exception as error:
        if "$" in text:
            return "can't be read; write $$ for a dollar sign"
        return "is not valid (it is secret, so it isn't shown)" if secret else masking.masked(str(error))
    if secret or isinstance(value, Mapping):
        masking.hide(value, for_good=True)
    return None
