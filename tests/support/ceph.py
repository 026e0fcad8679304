"""A one-node Ceph cluster on loopback, with cephx, known only through its own ceph.conf.

PYTEST_DONT_REWRITE: it is both imported and loaded as a plugin.
"""

import contextlib
import json
import os
import shutil
import signal
import socket
import subprocess
import time
import uuid

import pytest

PROGRAMS = ["ceph", "rbd", "rados", "ceph-mon", "ceph-mgr", "ceph-osd", "ceph-authtool", "monmaptool"]
DISK_BYTES = 10 << 30
#: How late this cluster's figures come: its daemons report every second.
LAG_S = 3

CONF = """\
[global]
fsid = {fsid}
mon_host = v2:127.0.0.1:{port}
public_addr = 127.0.0.1
cluster_addr = 127.0.0.1
ms_bind_msgr1 = false
ms_bind_port_min = {first_port}
ms_bind_port_max = {last_port}
keyring = {folder}/keyring
run_dir = {folder}
crash_dir = {folder}
admin_socket =
log_file = {folder}/$name.log
mon_cluster_log_file = {folder}/cluster.log
mon_data = {folder}/$name
mgr_data = {folder}/$name
osd_data = {folder}/$name
auth_allow_insecure_global_id_reclaim = false
mon_allow_pool_delete = true
mon_allow_pool_size_one = true
mon_data_avail_crit = 0
paxos_propose_interval = 0.05
paxos_min_wait = 0.01
mgr_initial_modules =
mgr_module_path = {folder}/mgr.x
mgr_stats_period = 1
mgr_tick_period = 1
osd_mon_report_interval = 1
osd_heartbeat_interval = 1
osd_objectstore = bluestore
osd_op_num_shards = 1
osd_client_watch_timeout = 10
bluestore_block_size = {disk_bytes}
# Or an idle OSD keeps freed blocks until more writes come.
bluestore_deferred_batch_ops = 1
osd_pool_default_size = 1
osd_pool_default_pg_autoscale_mode = off
osd_crush_chooseleaf_type = 0
osd_class_update_on_start = false
[mon]
public_addr = v2:127.0.0.1:{port}
[client]
log_file =
"""


def wait_for(condition, what, timeout_s=90):
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, f"waited {timeout_s} s for {what}"
        time.sleep(0.2)
    return result


class CephClient:
    """Ceph's own tools, as the administrator of the cluster that this ceph.conf names."""

    def __init__(self, conf):
        self.conf = conf

    def argv(self, program, *args):
        return [program, f"--conf={self.conf}", *map(str, args)]

    def run(self, program, *args, stdin=b""):
        done = subprocess.run(self.argv(program, *args), input=stdin, capture_output=True, timeout=120)
        assert done.returncode == 0, f"{program} {args}: {done.stderr.decode()}"
        return done.stdout

    def json(self, program, *args):
        return json.loads(self.run(program, *args, "--format=json"))

    def options(self, pool, **more):
        return {"rbd_pool": pool, "rbd_ceph_conf": str(self.conf), "rbd_stats_lag": LAG_S, **more}


class Cluster(CephClient):
    def __init__(self, folder):
        super().__init__(folder / "ceph.conf")
        self.folder = folder
        self.daemons = {}
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]

    def start(self):
        fsid, keyring, monmap = uuid.uuid4(), self.folder / "keyring", self.folder / "monmap"
        self.conf.write_text(
            CONF.format(
                fsid=fsid, port=self.port, first_port=16800, last_port=17300, folder=self.folder, disk_bytes=DISK_BYTES
            )
        )
        self.run("ceph-authtool", "--create-keyring", keyring)
        everything = [word for service in ("mon", "osd", "mgr") for word in ("--cap", service, "allow *")]
        for name in ("mon.", "client.admin", "mgr.x", "osd.0"):
            self.run("ceph-authtool", keyring, "--gen-key", "--name", name, *everything)
        for name in ("mon.a", "mgr.x", "osd.0"):
            (self.folder / name).mkdir()
        self.run("monmaptool", "--create", "--fsid", fsid, "--addv", "a", f"[v2:127.0.0.1:{self.port}]", monmap)
        self.run("ceph-mon", "--id=a", "--mkfs", "--monmap", monmap)
        self.spawn("mon", "a")
        self.run("ceph", "osd", "create")
        self.spawn("mgr", "x")
        self.run("ceph-osd", "--id=0", "--mkfs")
        self.spawn("osd", "0")

    def spawn(self, kind, name):
        argv = self.argv(f"ceph-{kind}", f"--id={name}", "--foreground")
        self.daemons[kind] = subprocess.Popen(argv, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)

    def stop(self):
        for daemon in self.daemons.values():
            daemon.kill()
            daemon.wait()

    def add_pools(self, *names):
        for name in names:
            self.run("ceph", "osd", "pool", "create", name, 1)
        for name in names:
            self.run("rbd", "pool", "init", name)
        wait_for(lambda: all(self.stats(name).get("max_avail") for name in names), "the pools' first figures")

    def remove_pool(self, name):
        self.run("ceph", "osd", "pool", "rm", name, name, "--yes-i-really-really-mean-it")

    def stats(self, pool):
        return next((p["stats"] for p in self.json("ceph", "df", "detail")["pools"] if p["name"] == pool), {})

    def add_user(self, name, osd_caps):
        """The options for a user with the rights that the manual asks for."""
        keyring = self.folder / f"{name}.keyring"
        keyring.write_bytes(
            self.run("ceph", "auth", "get-or-create", f"client.{name}", "mon", "profile rbd", "osd", osd_caps)
        )
        return {"rbd_user": name, "rbd_keyring_conf": str(keyring)}

    def client_ports(self):
        """Where a client connects: the monitor, the manager and the OSD."""
        (osd,) = self.json("ceph", "osd", "dump")["osds"]
        addresses = [osd["public_addrs"], self.json("ceph", "mgr", "dump")["active_addrs"]]
        return [self.port, *(int(each["addrvec"][0]["addr"].rpartition(":")[2]) for each in addresses)]

    @contextlib.contextmanager
    def frozen(self, kind):
        os.kill(self.daemons[kind].pid, signal.SIGSTOP)
        try:
            yield
        finally:
            os.kill(self.daemons[kind].pid, signal.SIGCONT)


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    """With the pools `a` and `b`. A module gets it by `pytest_plugins`, and joins the xdist group "ceph"."""
    if missing := [program for program in PROGRAMS if not shutil.which(program)]:
        pytest.skip(f"needs ceph-mon, ceph-mgr, ceph-osd and ceph-common: {missing[0]} is missing")
    cluster = Cluster(tmp_path_factory.mktemp("ceph"))
    try:
        cluster.start()
        cluster.add_pools("a", "b")
        yield cluster
    finally:
        cluster.stop()
        shutil.rmtree(cluster.folder / "osd.0", ignore_errors=True)


@pytest.fixture
def scratch(cluster):
    """The name of a pool that goes with the test."""
    name = f"scratch-{uuid.uuid4().hex[:8]}"
    cluster.add_pools(name)
    yield name
    cluster.remove_pool(name)
