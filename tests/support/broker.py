"""A throwaway RabbitMQ on loopback, and agents as real processes."""

import contextlib
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from capacity import config
from capacity.agent.service import serve
from tests.support.databases import free_port, unprivileged
from tests.support.site import eventually

_SERVER = Path("/usr/lib/rabbitmq/bin/rabbitmq-server")
PASSWORD = "hunter2"


class Broker:
    def __enter__(self):
        if not _SERVER.exists():
            pytest.skip("needs Debian's rabbitmq-server package")
        self.folder = Path(tempfile.mkdtemp(prefix="capacity-mq-"))
        self.port, self.process = free_port(), None
        self.url = f"rabbit://test:{PASSWORD}@127.0.0.1:{self.port}/"
        (self.folder / "rabbitmq.conf").write_text(
            f"listeners.tcp.default = 127.0.0.1:{self.port}\ndefault_user = test\ndefault_pass = {PASSWORD}\n"
            "distribution.listener.interface = 127.0.0.1\n"
        )
        epmd_port = str(free_port())
        environment = {
            "PATH": "/usr/bin:/bin",
            "LANG": "C.UTF-8",
            "HOME": self.folder,
            "ERL_EPMD_PORT": epmd_port,
            "ERL_EPMD_ADDRESS": "127.0.0.1",
            "RABBITMQ_NODENAME": "test@localhost",
            "RABBITMQ_DIST_PORT": str(free_port()),
            "RABBITMQ_CONFIG_FILE": self.folder / "rabbitmq.conf",
            "RABBITMQ_CONF_ENV_FILE": self.folder / "none",
            "RABBITMQ_ENABLED_PLUGINS_FILE": self.folder / "plugins",
            "RABBITMQ_MNESIA_BASE": self.folder / "data",
            "RABBITMQ_LOG_BASE": self.folder / "logs",
            "RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS": "+sbwt none +sbwtdcpu none +sbwtdio none",
        }
        self._options = {
            "cwd": self.folder,
            "env": environment,
            "stdin": subprocess.DEVNULL,
            **unprivileged(self.folder),
        }
        # Erlang would otherwise leave one of its own running.
        self._epmd = subprocess.Popen(["epmd", "-port", epmd_port], **self._options)
        try:
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.kill()
        self._epmd.kill()
        self._epmd.wait()
        shutil.rmtree(self.folder, ignore_errors=True)

    def start(self):
        with open(self.folder / "log", "ab") as log:
            self.process = subprocess.Popen([_SERVER], stdout=log, stderr=log, start_new_session=True, **self._options)
        eventually(lambda: self.process.poll() is not None or self._listens(), 180)
        assert self.process.poll() is None, (self.folder / "log").read_text()

    def kill(self):
        if self.process:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()
            self.process = None

    def ask(self, *words):
        """What `rabbitmqctl` prints."""
        command = [_SERVER.with_name("rabbitmqctl"), "--quiet", *words]
        return subprocess.run(command, capture_output=True, text=True, check=True, timeout=120, **self._options).stdout

    def _listens(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0


class Agent:
    def __init__(self, config_path, through=()):
        """`through` is a command that runs it, as on another machine."""
        self.config_path = config_path
        self.log = config_path.with_suffix(".log")
        self._through = through

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()

    def start(self):
        with open(self.log, "ab") as log:
            command = [*self._through, sys.executable, "-m", "capacity", "--config-file", self.config_path, "agent"]
            self.process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)

    def stop(self):
        """By SIGTERM. Returns its exit status."""
        self.process.terminate()
        return self.process.wait(90)

    def kill(self):
        self.process.kill()
        self.process.wait()


def on_bus(broker, **more):
    return {"transport_url": broker.url, "service_down_time": 3, "rpc_response_timeout": 4, "claim_lease": 3, **more}


def agent(site, broker, host, default=None, **backends):
    options = on_bus(broker, host=host, state_path="state") | (default or {})
    return Agent(site.write(options, file=f"{host}.conf", **backends))


def states(manager):
    return {pool.name: pool.state for pool in manager.list_pools()}


@contextlib.contextmanager
def through_agents(site, **backends):
    """A manager, and an agent in this process for each backend. They need no broker, and data crosses loopback."""
    bus, stop = {"transport_url": "fake:/", "service_down_time": 300, "rpc_response_timeout": 300}, threading.Event()
    manager = site.start(bus)
    paths = [site.write(bus | {"host": name}, file=f"{name}.conf", **{name: it}) for name, it in backends.items()]
    with ThreadPoolExecutor(len(paths)) as threads:
        running = [threads.submit(serve, config.load(path), stop.wait) for path in paths]
        try:
            eventually(lambda: list(states(manager).values()) == ["up"] * len(paths), 300)
            yield manager
        finally:
            manager.close()
            stop.set()
    for each in running:
        each.result()
