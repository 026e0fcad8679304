"""Builds a driver without a configuration file."""

import os
from pathlib import Path
from typing import Any, TypeVar

from oslo_config import cfg

from capacity.config.options import BACKEND_OPTIONS
from capacity.drivers.base import BaseDriver, PathOpt
from capacity.errors import ConfigError

D = TypeVar("D", bound=BaseDriver)


def make_driver(
    cls: type[D], name: str = "test", state_path: Path | None = None, first_contact: bool = True, **options: Any
) -> D:
    """A driver whose section holds these options. Its `setup` has not been called."""
    known = {option.dest: option for option in (*BACKEND_OPTIONS, *cls.options)}
    conf = cfg.ConfigOpts()
    conf.register_opts(list(known.values()), group=name)
    for key, value in options.items():
        if key not in known:
            raise ConfigError(f"{cls.__name__} has no option {key!r}")
        is_path = isinstance(known[key], PathOpt) and value is not None
        try:
            conf.set_override(key, os.path.abspath(value) if is_path else value, group=name)
        except ValueError as error:
            raise ConfigError(f"{key}: {error}") from error
    for option in cls.options:
        if option.required and conf[name][option.dest] is None:
            raise ConfigError(f"{cls.__name__} needs the option {option.dest!r}")
    driver = cls(name, conf[name])
    driver.first_contact, driver.state_path = first_contact, state_path
    return driver
