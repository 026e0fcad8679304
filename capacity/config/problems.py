"""The mistakes found in one file, so that a single run can name them all."""

from collections.abc import Iterator
from contextlib import contextmanager

from capacity.errors import ConfigError

MAX_PROBLEMS = 200


class Unreadable(ConfigError):
    """Reading on would only find mistakes that follow from those found."""


class Problems:
    def __init__(self) -> None:
        #: Each keeps the file from being used.
        self.found: list[str] = []
        #: Only `config check` shows these. They concern a backend that is down or not enabled anyway.
        self.minor: list[str] = []
        #: Some options could not be put in any section.
        self.structure_is_lost = False

    def add(self, error: ConfigError) -> None:
        if len(self.found) == MAX_PROBLEMS:
            raise Unreadable(f"the rest was not read, after {MAX_PROBLEMS} problems")
        # A mistake in [backend_defaults] is met again for each backend.
        if str(error) not in self.found:
            self.found.append(str(error))

    @contextmanager
    def noting(self) -> Iterator[None]:
        """A `ConfigError` ends the block, and is noted."""
        try:
            yield
        except Unreadable:
            raise
        except ConfigError as error:
            self.add(error)

    @contextmanager
    def as_minor(self) -> Iterator[None]:
        before = len(self.found)
        yield
        self.minor += self.found[before:]
        del self.found[before:]
