"""Agents on hosts of their own, each with a section `disks`, and a control host that has no route to any of them."""

import contextlib

from tests.support.broker import Agent, on_bus
from tests.support.hosts import Network
from tests.support.site import Site, eventually


class Cluster(contextlib.ExitStack):
    def __init__(self, folder, broker, database, default=None, **sections):
        """Each keyword is a host, with the options of its file backend."""
        super().__init__()
        self._broker, self._database, self._sections = broker, database, sections
        self._default = on_bus(broker, **(default or {}))
        self.site = Site(folder, database.new_database())
        self.hosts, self.agents = {}, {}

    def __enter__(self):
        try:
            self._start()
        except BaseException:
            self.close()
            raise
        return self

    def _start(self):
        network = self.enter_context(Network())
        self.callback(self.site.close)
        self.manager = self.site.start(self._default)
        default = self._default | {"transport_url": network.reach(self._broker, self._broker.url)}
        url = network.reach(self._database, self.site.url)
        for name, options in self._sections.items():
            (folder := self.site.folder / name).mkdir()
            self.hosts[name], own = network.add_host(name), Site(folder, url)
            path = own.write(default, disks=own.files("disks", **options))
            self.agents[name] = self.enter_context(Agent(path, self.hosts[name].through))
        self.wait_until_up()

    def wait_until_up(self):
        eventually(lambda: [each.state for each in self.manager.list_agents()] == ["up"] * len(self.agents))
        eventually(lambda: [pool.reason for pool in self.manager.list_pools()] == [None] * len(self.agents))

    def files(self):
        """The hosts that have a volume's file, once for each."""
        return sorted(path.parent.parent.name for path in self.site.folder.glob("*/disks/vol-*"))
