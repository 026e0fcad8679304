"""A real Keystone on SQLite and loopback.

PYTEST_DONT_REWRITE: it is both imported and loaded as a plugin.
"""

import contextlib
import os
import signal
import subprocess
import uuid
from pathlib import Path

import pytest

from tests.support.databases import free_port
from tests.support.service import Client
from tests.support.site import eventually

BIN = Path(__file__).parents[2] / ".cache/openstack/bin"
PASSWORD = "sesame-$-42"

_CONF = """\
[database]
connection = sqlite:///{folder}/keystone.db
sqlite_synchronous = false
[fernet_tokens]
key_repository = {folder}/keys
[fernet_receipts]
key_repository = {folder}/keys
[credential]
key_repository = {folder}/keys
[identity]
password_hash_rounds = 4
[cache]
backend = dogpile.cache.memory
"""


class Keystone:
    def __init__(self, folder):
        self.port, self._log = free_port(), folder / "keystone.log"
        self.url = f"http://127.0.0.1:{self.port}"
        (folder / "keys").mkdir(0o700)
        (folder / "keystone.conf").write_text(_CONF.format(folder=folder))
        with self._log.open("w") as log:
            self._process = subprocess.Popen(
                [BIN / "python", "-I", Path(__file__).with_name("keystone_server.py"), str(self.port), PASSWORD],
                env={"HOME": folder, "OS_KEYSTONE_CONFIG_FILES": folder / "keystone.conf"},
                stdout=log,
                stderr=log,
            )

    def wait(self):
        eventually(lambda: "\nready\n" in self._log.read_text() or self._process.poll() is not None, 180)
        assert self._process.poll() is None, self._log.read_text()
        self.admin = Client(self.url, self.token("admin", project={"name": "admin", "domain": {"id": "default"}}))

    def stop(self):
        self._process.kill()
        self._process.wait()

    @contextlib.contextmanager
    def frozen(self):
        os.kill(self._process.pid, signal.SIGSTOP)
        try:
            yield
        finally:
            os.kill(self._process.pid, signal.SIGCONT)

    def sections(self, **more):
        """For capacity.conf."""
        options = {
            "auth_type": "password",
            "auth_url": f"{self.url}/v3",
            "username": "admin",
            "password": PASSWORD.replace("$", "$$"),
            "project_name": "admin",
            "user_domain_id": "default",
            "project_domain_id": "default",
        }
        lines = (f"{key} = {value}" for key, value in (options | more).items())
        return "\n".join(["[api]", "auth_strategy = keystone", "[keystone_authtoken]", *lines])

    def token(self, user, **scope):
        named = {"name": user, "domain": {"id": "default"}, "password": PASSWORD}
        auth = {"identity": {"methods": ["password"], "password": {"user": named}}, "scope": scope or "unscoped"}
        reply = Client(self.url).post("/v3/auth/tokens", {"auth": auth})
        assert reply.status == 201, reply.text
        return reply.headers["X-Subject-Token"]

    def add(self, kind, **fields):
        """Returns its id."""
        reply = self.admin.post(f"/v3/{kind}s", {kind: fields})
        assert reply.status == 201, reply.text
        return reply.json[kind]["id"]

    def new_project(self):
        return self.add("project", name=uuid.uuid4().hex)

    def new_user(self, project, role):
        """Returns its name and its id."""
        user = self.add("user", name=(name := f"{role}-{uuid.uuid4().hex[:8]}"), password=PASSWORD)
        (found,) = self.admin.get(f"/v3/roles?name={role}").json["roles"]
        assert self.admin.request("PUT", f"/v3/projects/{project}/users/{user}/roles/{found['id']}").status == 204
        return name, user

    @contextlib.contextmanager
    def listing(self, url, kind="block-storage", path="/v3/%(project_id)s"):
        """Puts a service into the catalog, as deployers do Cinder."""
        service = self.add("service", type=kind, name=kind)
        self.add("endpoint", service_id=service, interface="public", url=url + path)
        try:
            yield
        finally:
            self.admin.delete(f"/v3/services/{service}")


@pytest.fixture(scope="session")
def keystone(tmp_path_factory):
    """A module gets it by `pytest_plugins`, and joins the xdist group "openstack"."""
    if not (BIN / "keystone-manage").exists():
        pytest.skip("run .ci/openstack to install Keystone")
    server = Keystone(tmp_path_factory.mktemp("keystone"))
    try:
        server.wait()
        yield server
    finally:
        server.stop()
