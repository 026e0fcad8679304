"""`capacity serve` as a real process on a free loopback port, and a plain client for it."""

import http.client
import json
import re
import signal
import subprocess
import sys
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from capacity import config
from capacity.auth.tokens import Tokens
from tests.support.databases import free_port
from tests.support.site import eventually

_READY = "capacity is listening on "


class Reply(NamedTuple):
    status: int
    headers: Any
    text: str

    @property
    def json(self):
        return json.loads(self.text)

    @property
    def fault(self):
        (inner,) = self.json.values()
        return inner


class Client:
    """A connection for each request. A service that is away raises one of UNREACHABLE."""

    UNREACHABLE = (OSError, http.client.HTTPException)

    def __init__(self, url, token=None, timeout_s=60, tls=None):
        self.url = url
        self.token = token
        self._timeout_s = timeout_s
        self._tls = tls

    def connect(self):
        address = urlsplit(self.url).netloc
        if self._tls:
            return http.client.HTTPSConnection(address, timeout=self._timeout_s, context=self._tls)
        return http.client.HTTPConnection(address, timeout=self._timeout_s)

    def request(self, method, path, body=None, headers=None):
        """`body` is bytes, or a value to send as JSON."""
        sent = {"X-Auth-Token": self.token} if self.token else {}
        if body is not None:
            sent["Content-Type"] = "application/json"
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        with closing(self.connect()) as connection:
            connection.request(method, path.removeprefix(self.url), data, sent | (headers or {}))
            reply = connection.getresponse()
            return Reply(reply.status, reply.headers, reply.read().decode())

    def get(self, path, **keywords):
        return self.request("GET", path, **keywords)

    def post(self, path, body, **keywords):
        return self.request("POST", path, body, **keywords)

    def put(self, path, body, **keywords):
        return self.request("PUT", path, body, **keywords)

    def delete(self, path, **keywords):
        return self.request("DELETE", path, **keywords)

    def create(self, size, key=None, hints=None, **fields):
        """With a `key`, the request can be repeated."""
        body = {"volume": {"size": size, **fields}, "OS-SCH-HNT:scheduler_hints": hints}
        return self.post("/v3/volumes", body, headers=key and {"Idempotency-Key": key})

    def act(self, volume_id, action, **arguments):
        return self.post(f"/v3/volumes/{volume_id}/action", {action: arguments})


def new_token(config_path, tenant, admin=False):
    with closing(Tokens(config.load(config_path))) as tokens:
        return tokens.create(tenant, admin).token


class Service:
    """`with Service(path) as service`. After `kill` or `stop`, `start` brings it back on the same port."""

    def __init__(self, config_path, port=None, through=(), python=(sys.executable,)):
        """`through` is a command that runs it, such as prlimit. `python` is the interpreter, with any options."""
        self._python = [*through, *python]
        self.config_path = Path(config_path)
        self.port = port or free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.process = None
        self._log = self.config_path.with_name(f"serve-{self.port}.log")

    def __enter__(self):
        try:
            self.start()
        except BaseException:
            self.kill()
            raise
        return self

    def __exit__(self, *_):
        self.kill()

    @property
    def log(self):
        """What all its runs have printed."""
        return self._log.read_text()

    @property
    def workers(self):
        """With several, the process id of each one's latest start, by its number."""
        return {int(number): int(pid) for number, pid in re.findall(r"worker (\d+) is process (\d+)", self.log)}

    def start(self):
        """Returns once it listens."""
        with self._log.open("a") as log:
            starts = self.log.count(_READY)
            command = [*self._python, "-m", "capacity", "--config-file", self.config_path]
            command += ["serve", "--host", "127.0.0.1", "--port", str(self.port)]
            self.process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        eventually(lambda: self.log.count(_READY) > starts or self.process.poll() is not None)
        assert self.process.poll() is None, self.log

    def stop(self):
        """By SIGTERM. Returns its exit status."""
        self.process.send_signal(signal.SIGTERM)
        return self.process.wait(60)

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()

    def client(self, tenant="default", admin=False, **keywords):
        """With a new token, which every service on the same ledger accepts."""
        return Client(self.url, new_token(self.config_path, tenant, admin), **keywords)
