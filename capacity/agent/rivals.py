"""Keeps two agents from answering to one name for different storage."""

from collections.abc import Callable, Iterable

from capacity.config.values import Config
from capacity.errors import ConfigError
from capacity.ledger.agents import AgentRow


class Rivals:
    """The record of an agent that has just died looks alive for a while, so a rival counts only once it beats again."""

    def __init__(self, config: Config) -> None:
        self._config = config
        #: A section with `backend_host` says that several agents may serve it.
        self._own = [name for name, each in config.backends.items() if not each.conf.backend_host]
        self._first_beats: dict[str, int] = {}

    def any_among(self, agents: Iterable[AgentRow], me: AgentRow, is_same_storage: Callable[[str], bool]) -> bool:
        """Whether there may be one that this agent must give way to. Raises ConfigError once that is sure."""
        found = False
        for other in (each for each in agents if each.process != me.process and each.is_running):
            if conflict := self._conflict(other, me, is_same_storage):
                found = True
                if self._first_beats.setdefault(other.process, other.beat_us) != other.beat_us:
                    at = f" ({other.address})" if other.address else ""
                    raise ConfigError(
                        f"{self._config.place('DEFAULT', 'host')}: the agent on the machine {other.machine}{at} "
                        f"{conflict}. Give each machine a host name of its own or, for storage that both reach, set "
                        "backend_host in that section"
                    )
        return found

    def _conflict(self, other: AgentRow, me: AgentRow, is_same_storage: Callable[[str], bool]) -> str | None:
        served = [name for name in other.backends if other.serves(name)]
        if (other.machine, other.boot_id) == (me.machine, me.boot_id):
            shared = [name for name in self._own if name in served and other.id != me.id]
            differing = [name for name in shared if not (me.serves(name) or is_same_storage(name))]
            return f"serves {differing[0]} already, and this is not shown to be the same storage" if differing else None
        # A cloned machine's storage has even the same ids.
        named_alike = self._own and any(name.startswith(f"{me.host}@") for name in served)
        came_first = not any(map(me.serves, me.backends)) or (other.started_us, other.id) < (me.started_us, me.id)
        if came_first and served and (named_alike or other.id == me.id):
            return f"has the host name {other.host} already"
        return None
