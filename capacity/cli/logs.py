"""Logs on stderr, without passwords or control characters."""

import logging
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING
from urllib.parse import unquote

from capacity.cli.screen import printable

if TYPE_CHECKING:
    from capacity.config import Config

# Their warnings are news that no result carries: work left for reconcile or an operator, or a gap in the trace.
_ALWAYS_HEARD = ("capacity.flows", "capacity.manager", "capacity.trace")
# They tell each step of a migration, and each try to reach the broker. We log the outcome, once.
_CHATTY = ("alembic", "oslo.messaging._drivers.impl_rabbit")
_URL_PASSWORD = re.compile(r"(?:://|,)[^:/@,]*:([^@]+)@|[?&]\w*password=([^&]+)")


class Logs(logging.Formatter):
    def __init__(self) -> None:
        super().__init__()
        self._secrets: list[str] = []
        self._detailed = False
        self._handler = logging.StreamHandler()
        self._handler.setFormatter(self)
        self._levels = {logger: logger.level for logger in map(logging.getLogger, ("", "capacity"))}

    def start(self, *, debug: bool, service: bool) -> None:
        self._detailed = debug or service
        root, ours = self._levels
        # Never DEBUG for libraries: there they print whole messages, headers and options.
        root.setLevel(logging.INFO if self._detailed else logging.WARNING)
        ours.setLevel(logging.DEBUG if debug else logging.NOTSET)
        self._handler.addFilter(lambda record: self._detailed or record.name.startswith(_ALWAYS_HEARD))
        self._handler.addFilter(lambda record: debug or not record.name.startswith(_CHATTY))
        root.addHandler(self._handler)

    def close(self) -> None:
        logging.getLogger().removeHandler(self._handler)
        for logger, level in self._levels.items():
            logger.setLevel(level)

    def hide_secrets_of(self, config: "Config") -> None:
        # Longest first, since one may be part of another.
        self._secrets = sorted({*self._secrets, *filter(None, _secrets(config))}, key=len, reverse=True)

    def masked(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, "***")
        return text

    def format(self, record: logging.LogRecord) -> str:
        level = record.levelname
        start = f"{self.formatTime(record)} {level} {record.name}" if self._detailed else level.lower()
        # A message stays one line, so that a name can't pass for a record of its own.
        lines = [f"{start}: {self.masked(record.getMessage())}"]
        if record.exc_info and self._detailed:
            lines += [f"  {line}" for line in self.masked(self.formatException(record.exc_info)).split("\n")]
        return "\n".join(map(printable, lines))


def _secrets(config: "Config") -> Iterator[str]:
    plugins = [*((each.driver, each.conf) for each in config.backends.values()), *config.collectors.values()]
    values = [
        str(section[option.dest] or "")
        for plugin, section in plugins
        for option in getattr(plugin, "options", ())
        if option.secret
    ]
    yield from values
    for url in (config.database_url, config.conf.transport_url or "", *values):
        for found in _URL_PASSWORD.findall(url):
            yield from (*found, *map(unquote, found))
