"""The backends that this process can call."""

from capacity.backends.backend import Backend, LocalBackend
from capacity.backends.remote import Bus, RemoteBackend
from capacity.config.values import Config


class Registry:
    def __init__(self, config: Config, bus: Bus | None) -> None:
        self._bus = bus
        #: Those with a section in this configuration.
        self.local = {name: LocalBackend(each, config.state_path) for name, each in config.backends.items()}
        self._remote: dict[str, RemoteBackend] = {}

    def __getitem__(self, name: str) -> Backend:
        return self.local.get(name) or self._remote[name]

    @property
    def has_bus(self) -> bool:
        return self._bus is not None

    def add_remote(self, name: str) -> RemoteBackend | None:
        """One that an agent serves. None without a bus."""
        return self._remote.setdefault(name, RemoteBackend(name, self._bus)) if self._bus else None

    def close(self) -> None:
        for backend in self.local.values():
            backend.close()
        if self._bus:
            self._bus.close()
