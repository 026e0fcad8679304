"""The backends that this process can call."""

from capacity.backends.agents import Agents
from capacity.backends.backend import Backend, LocalBackend
from capacity.backends.remote import RemoteBackend
from capacity.config.values import Config


class Registry:
    def __init__(self, config: Config, agents: Agents | None) -> None:
        self._config = config
        #: None without a bus.
        self.agents = agents
        #: Those with a section in this configuration.
        self.local = {name: LocalBackend(each, config.state_path) for name, each in config.backends.items()}
        self.remote: dict[str, RemoteBackend] = {}

    def __getitem__(self, name: str) -> Backend:
        return self.local.get(name) or self.remote[name]

    def add_remote(self, name: str) -> RemoteBackend:
        """One that an agent serves."""
        # It brings an HTTP server and client, which a single host never needs.
        from capacity.backends.transfer import Network

        assert self.agents
        network = Network(self._config, self.agents.bus.hosts)
        return self.remote.setdefault(name, RemoteBackend(name, self.agents, network))

    def close(self) -> None:
        for backend in self.local.values():
            backend.close()
        if self.agents:
            self.agents.bus.close()
