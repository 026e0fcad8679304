import socket
import subprocess
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from shutil import which
from types import SimpleNamespace
from urllib.parse import urlsplit

import pytest

from capacity import config
from capacity.api.server import running
from capacity.auth.tokens import Tokens
from tests.support.service import Client

TLS = "[api]\nthreads = 2\ntls_cert_file = cert\ntls_key_file = key"


@contextmanager
def served(site, default=None, extra="", **backends):
    """The service in this process, with a client for an admin, two tenants and a stranger, and a second manager."""
    loaded = config.load(site.write(default, extra, **(backends or {"fast": 10, "bulk": 20})))
    with running(loaded, port=0) as url, closing(Tokens(loaded)) as tokens:
        yield SimpleNamespace(
            url=url,
            tokens=tokens,
            manager=site.manager(),
            admin=Client(url, tokens.create("ops", admin=True).token),
            alice=Client(url, tokens.create("alice").token),
            bob=Client(url, tokens.create("bob").token),
            stranger=Client(url),
        )


@pytest.fixture
def serve(site):
    with ExitStack() as stack:
        yield lambda *args, **backends: stack.enter_context(served(site, *args, **backends))


@pytest.fixture
def api(serve):
    return serve()


@pytest.fixture
def openssl(site):
    if not which("openssl"):
        pytest.skip("openssl is not installed")

    def run(words):
        subprocess.run(["openssl", *words.split()], cwd=site.folder, check=True, capture_output=True)

    run("req -x509 -newkey ed25519 -nodes -keyout key -out cert -subj /CN=test -addext subjectAltName=IP:127.0.0.1")
    return run


def connect(service):
    return socket.create_connection(("127.0.0.1", urlsplit(service.url).port), timeout=30)


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def is_alive(pid):
    """An orphan that has died stays listed until something reaps it."""
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] not in "ZX"
    except (FileNotFoundError, ProcessLookupError):
        return False


def made(reply):
    assert reply.status == 202, reply.text
    return reply.json["volume"]


def pages(client, path, key):
    """Each page's items, by following the links."""
    found = []
    while path:
        assert len(found) < 50
        body = client.get(path).json
        found.append(body[key])
        path = next((link["href"] for link in body.get(f"{key}_links", ())), None)
    return found
