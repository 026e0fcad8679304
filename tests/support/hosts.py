"""Hosts in network namespaces of their own, on a switch in another, from which relays lead to servers on loopback."""

import contextlib
import ctypes
import json
import os
import shutil
import socket
import subprocess
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

SWITCH = "10.77.0.1"
_CLONE_NEWNET = 0x40000000
_ETH_P_ALL = 3
_SO_RCVBUFFORCE = 33


def _ip(*words):
    return subprocess.run(["ip", *words], check=True, capture_output=True, text=True, timeout=60).stdout


def renamed(machine):
    """Put before a command, this runs it with that machine name."""
    if os.geteuid() != 0:
        pytest.skip("needs root")
    return "unshare", "--uts", "sh", "-c", 'hostname "$0" && exec "$@"', machine


class Relay:
    """Passes connections on to a port on loopback."""

    def __init__(self, port, listener=None):
        self._listener = listener or socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self._to = port
        self._sockets, self._open = [], set()
        #: While it is clear, nothing gets through, and nobody is told.
        self.flowing = threading.Event()
        self.flowing.set()
        threading.Thread(target=self._accept, daemon=True).start()

    @property
    def open_connections(self):
        return len(self._open)

    def close(self):
        self.flowing.set()
        for each in (self._listener, *self._sockets):
            with contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
            each.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                near, _ = self._listener.accept()
                self._sockets += [near, far := socket.socket()]
                self._open.add(near)
                far.connect_ex(("127.0.0.1", self._to))
                for ends in ((near, far), (far, near)):
                    ends[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._pump, args=ends, daemon=True).start()

    def _pump(self, source, target):
        with contextlib.suppress(OSError):
            while (data := source.recv(1 << 16)) and self.flowing.wait(600):
                target.sendall(data)
        self._open -= {source, target}
        with contextlib.suppress(OSError):
            target.shutdown(socket.SHUT_RDWR)


class Host:
    def __init__(self, switch, name, number):
        self.name, self.address = name, f"10.77.0.{number}"
        self._switch, self.namespace, self._port = switch, f"{switch}-{name}", f"to-{name}"
        #: Put before a command, this runs it there, under the host's name.
        self.through = "ip", "netns", "exec", self.namespace, *renamed(name)

    def connect(self):
        _ip("-n", self._switch, "link", "add", self._port, "type", "veth", "peer", "eth0", "netns", self.namespace)
        _ip("-n", self._switch, "link", "set", self._port, "master", "br0", "up")
        _ip("-n", self.namespace, "address", "add", f"{self.address}/24", "dev", "eth0")
        for device in ("lo", "eth0"):
            _ip("-n", self.namespace, "link", "set", device, "up")

    def cut(self):
        """At the switch, so that the host isn't told."""
        _ip("-n", self._switch, "link", "set", self._port, "nomaster")

    def mend(self):
        _ip("-n", self._switch, "link", "set", self._port, "master", "br0")

    def sent_bytes(self):
        return json.loads(_ip("-n", self.namespace, "-s", "-j", "link", "show", "eth0"))[0]["stats64"]["tx"]["bytes"]

    def listening(self):
        return _ip(
            "netns", "exec", self.namespace, "ss", "--no-header", "--listening", "--tcp", "--numeric"
        ).splitlines()

    @contextlib.contextmanager
    def tapped(self):
        """Gives a bytearray that has, once the block has ended, all the packets that crossed its link."""
        seen = bytearray()
        with _inside(self._switch, socket.socket, socket.AF_PACKET, socket.SOCK_RAW, socket.htons(_ETH_P_ALL)) as tap:
            tap.setsockopt(socket.SOL_SOCKET, _SO_RCVBUFFORCE, 1 << 28)
            tap.bind((self._port, 0))
            yield seen
            tap.setblocking(False)
            with contextlib.suppress(BlockingIOError):
                for _ in range(100_000):
                    seen += tap.recv(1 << 17)


class Network(contextlib.ExitStack):
    def __enter__(self):
        if os.geteuid() != 0 or not shutil.which("ip"):
            pytest.skip("needs root, and Debian's iproute2 package")
        self._switch, self._count = f"capacity-{uuid.uuid4().hex[:8]}", 1
        self._add_namespace(self._switch)
        _ip("-n", self._switch, "link", "add", "br0", "type", "bridge")
        _ip("-n", self._switch, "address", "add", f"{SWITCH}/24", "dev", "br0")
        _ip("-n", self._switch, "link", "set", "br0", "up")
        return self

    def add_host(self, name):
        self._count += 1
        host = Host(self._switch, name, self._count)
        self._add_namespace(host.namespace)
        host.connect()
        return host

    def reach(self, server, url):
        """Lets the hosts reach a server on loopback, and returns its URL for them."""
        relay = Relay(server.port, _inside(self._switch, socket.create_server, (SWITCH, 0)))
        self.callback(relay.close)
        return url.replace(f"127.0.0.1:{server.port}", f"{SWITCH}:{relay.port}")

    def _add_namespace(self, name):
        _ip("netns", "add", name)
        self.callback(_ip, "netns", "delete", name)


def _inside(namespace, make, *arguments):
    """A socket stays in the namespace of the thread that made it."""

    def work():
        with open(f"/run/netns/{namespace}") as file:
            assert ctypes.CDLL(None).setns(file.fileno(), _CLONE_NEWNET) == 0
        return make(*arguments)

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(work).result()
