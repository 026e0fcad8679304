"""A deployment in a scratch folder: its configuration file, its managers and its simulated storage."""

import contextlib
import shutil
import sqlite3
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

from capacity import VolumeManager, config, errors
from capacity.ledger.database import Database
from capacity.testing import SimulatedBackend


class Site:
    def __init__(self, folder, url=None, empty_ledger=None):
        """With the file of an `empty_ledger`, the first manager on SQLite is spared the migrations."""
        self.empty_ledger = empty_ledger
        self.folder = folder
        self.url = url
        self.path = folder / "capacity.conf"
        self._managers = []

    def write(self, default=None, extra="", file="capacity.conf", **backends):
        """Each backend is a size in GB, for simulated storage, or a dict of options."""
        sections = {"DEFAULT": {"enabled_backends": ", ".join(backends), **(default or {})}}
        if self.url:
            sections["database"] = {"connection": self.url}
        for name, given in backends.items():
            options = given if isinstance(given, dict) else {"size_gb": given}
            simulated = {"volume_driver": "simulated", "state_file": "storage.sqlite"}
            sections[name] = options if "volume_driver" in options else simulated | options
        lines = [
            line
            for section, options in sections.items()
            for line in (f"[{section}]", *(f"{key} = {value}" for key, value in options.items()))
        ]
        (self.folder / file).write_text("\n".join([*lines, extra]))
        return self.folder / file

    def start(self, default=None, extra="", **backends):
        """Write the configuration, and open a manager on it."""
        self.write(default, extra, **backends)
        return self.manager()

    def manager(self, path=None, **keywords):
        if self.empty_ledger and not self.url and not (state := self.folder / "state").exists():
            state.mkdir(0o700)
            with contextlib.closing(sqlite3.connect(shutil.copy(self.empty_ledger, state))) as ledger, ledger:
                ledger.execute("UPDATE ledger SET id = ?", [str(uuid.uuid4())])
        self._managers.append(VolumeManager.from_config(path or self.path, **keywords))
        return self._managers[-1]

    def config(self):
        return config.load(self.path)

    def put_back(self, backup):
        """Restore a SQLite ledger by hand, and open a manager on it whose leases have all run out."""
        self.lose_ledger()
        shutil.copy(backup, self.folder / "state" / "ledger.db")
        let_leases_run_out(manager := self.manager())
        return manager

    def lose_ledger(self):
        self.close()
        for file in (self.folder / "state").glob("ledger.db*"):
            file.unlink()

    def storage(self, section):
        return SimulatedBackend(self.folder / "storage.sqlite", section)

    def files(self, name, **options):
        """The options of a file backend, in a new folder."""
        (self.folder / name).mkdir(exist_ok=True)
        return {"volume_driver": "file", "path": name, **options}

    def close(self):
        while self._managers:
            self._managers.pop().close()


def claimed(manager):
    return {pool.name: pool.claimed_gb for pool in manager.list_pools()}


def eventually(condition, timeout_s=60):
    """The condition's first true value."""
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return value


def sql(manager, statement):
    """Read or change the ledger behind the back of a manager, or that of a configuration."""

    def run(tx):
        result = tx.exec_driver_sql(statement)
        return result.all() if result.returns_rows else None

    with contextlib.closing(Database(getattr(manager, "config", manager))) as db:
        return db.write(run) if not statement.startswith("SELECT") else db.read(run)


def let_leases_run_out(manager):
    # That of a released claim says how old its tombstone is.
    sql(manager, "UPDATE claims SET lease_until_us = 0 WHERE state <> 'released'")
    for table in ("volumes", "connections"):
        sql(manager, f"UPDATE {table} SET lease_until_us = 0")


def fill(manager, size_gb, **keywords):
    """Create until refused, and say how many GB were accepted."""
    for count in range(1000):
        try:
            manager.create_volume(size_gb, **keywords)
        except errors.NoValidPool:
            return count * size_gb
    raise AssertionError("it never filled")


@contextlib.contextmanager
def in_mid_call(storage, call, when, work):
    """Runs `work` in a thread, held at that driver call for the length of the block. Yields its future."""
    with ThreadPoolExecutor(1) as threads, storage.pause(call, when) as gate:
        future = threads.submit(work)
        eventually(lambda: gate.reached or future.done())
        assert gate.reached, future.result()
        yield future


def at_once(*works):
    """Each one's result or exception, from threads that start together."""
    barrier = threading.Barrier(len(works))

    def run(work):
        barrier.wait(60)
        try:
            return work()
        except errors.CapacityError as error:
            return error

    with ThreadPoolExecutor(len(works)) as threads:
        return list(threads.map(run, works))
