"""Throwaway PostgreSQL and MariaDB servers on loopback."""

import contextlib
import glob
import os
import pwd
import shutil
import signal
import socket
import subprocess
import tempfile
import time
import uuid
from pathlib import Path

import pytest
import sqlalchemy as sa


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def unprivileged(folder):
    """Keywords for `subprocess` that drop root, as servers insist, to a user who then owns the folder."""
    if os.geteuid() != 0:
        return {}
    nobody = pwd.getpwnam("nobody")
    os.chown(folder, nobody.pw_uid, nobody.pw_gid)
    return {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}


class Server:
    """A context manager. `new_database()` gives the URL of an empty database."""

    def __enter__(self):
        self.program = self.find()
        self.port = free_port()
        self.folder = Path(tempfile.mkdtemp(prefix="capacity-db-"))
        self.options = {"cwd": self.folder, **unprivileged(self.folder)}
        self.process = None
        try:
            subprocess.run(self.install_command(), check=True, capture_output=True, timeout=300, **self.options)
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self.folder)

    def start(self):
        with open(self.folder / "log", "ab") as log:
            self.process = subprocess.Popen(self.run_command(), stdout=log, stderr=log, **self.options)
        deadline = time.monotonic() + 120
        while time.monotonic() < deadline and self.process.poll() is None:
            with contextlib.suppress(sa.exc.DBAPIError):
                return self.execute("SELECT 1")
            time.sleep(0.1)
        raise RuntimeError((self.folder / "log").read_text())

    def stop(self):
        """Without a clean shutdown, so that the next start has to recover."""
        if self.process and self.process.poll() is None:
            self.process.send_signal(self.crash_signal)
            self.process.wait(60)

    def execute(self, statement):
        engine = sa.create_engine(self.url(self.own_database), isolation_level="AUTOCOMMIT", poolclass=sa.NullPool)
        with engine.connect() as connection:
            connection.exec_driver_sql(statement)

    def new_database(self):
        name = f"t{uuid.uuid4().hex}"
        self.execute(f"CREATE DATABASE {name}")
        return self.url(name)


class PostgreSQL(Server):
    own_database = "postgres"
    crash_signal = signal.SIGQUIT

    def find(self):
        found = sorted(glob.glob("/usr/lib/postgresql/*/bin/postgres"))
        return Path(found[-1] if found else pytest.skip("needs Debian's postgresql package"))

    def install_command(self):
        return [self.program.with_name("initdb"), "-D", "data", "-A", "trust", "-U", "test", "-E", "UTF8", "-N"]

    def run_command(self):
        return [self.program, "-D", "data", "-h", "127.0.0.1", "-p", str(self.port), "-k", self.folder, "-N", "300"]

    def url(self, name):
        return f"postgresql+psycopg://test@127.0.0.1:{self.port}/{name}"


class MariaDB(Server):
    own_database = "mysql"
    crash_signal = signal.SIGKILL

    def find(self):
        found = shutil.which("mariadbd", path=f"{os.environ['PATH']}:/usr/sbin")
        return found or pytest.skip("needs Debian's mariadb-server package")

    def _common(self):
        return [
            "--no-defaults",
            f"--datadir={self.folder}/data",
            f"--tmpdir={self.folder}",
            "--innodb-log-file-size=16M",
        ]

    def install_command(self):
        return ["mariadb-install-db", *self._common(), "--auth-root-authentication-method=normal", "--skip-test-db"]

    def run_command(self):
        listen = ["--bind-address=127.0.0.1", f"--port={self.port}", f"--socket={self.folder}/socket"]
        return [self.program, *self._common(), *listen, "--skip-name-resolve"]

    def url(self, name):
        return f"mysql+pymysql://root@127.0.0.1:{self.port}/{name}"


def on_server(name, *marks):
    # One worker runs all the tests of a server, so that it is started once.
    return pytest.param(name, marks=[pytest.mark.servers, pytest.mark.xdist_group(name), *marks])
