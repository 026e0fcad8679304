"""Checks the parts of a configuration that only the scheduler can judge: plugins and expressions."""

from collections.abc import Iterator
from dataclasses import replace

from capacity.config.values import Config
from capacity.errors import ConfigError
from capacity.scheduler.expression import ExpressionError, compiled
from capacity.scheduler.policy import plan


def check(config: Config) -> None:
    """Raise ConfigError for the first of `problems`."""
    for problem in problems(config):
        raise ConfigError(problem)


def problems(config: Config) -> Iterator[str]:
    """Load every policy's plugins and parse every backend's expressions. Gives what fails, with its place."""
    for policy in config.policies.values():
        # One plugin at a time, so that a bad one doesn't hide the next.
        singles = [("filters", replace(policy, filters=(one,), weighers=())) for one in policy.filters]
        singles += [("weighers", replace(policy, filters=(), weighers=(one,))) for one in policy.weighers]
        for option, single in singles:
            try:
                plan(single)
            except ConfigError as error:
                yield f"{config.place(f'policy:{policy.name}', option)}: {error}"
    for backend in config.backends.values():
        for option in ("filter_function", "goodness_function"):
            try:
                if text := getattr(backend.settings, option):
                    compiled(option, text)
            except ExpressionError as error:
                yield f"{config.place(backend.section, option)}: {error}"
