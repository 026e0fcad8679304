"""For the parts that the base install lacks."""

from collections.abc import Iterator
from contextlib import contextmanager

from capacity.errors import ConfigError


@contextmanager
def needing(extra: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        if str(error.name).partition(".")[0] == "capacity":
            raise
        raise ConfigError(f"the {extra} extra is missing: pip install 'volume-capacity[{extra}]' ({error})") from None
