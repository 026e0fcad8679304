"""A mock of an SPDK target's JSON-RPC proxy, on loopback. Like the real one, it shrinks a volume when asked to."""

import base64
import json
import threading
import uuid
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from capacity.units import GIB, MIB

USER, PASSWORD = "operator", "open-sesame-4711"
_CLUSTER_BYTES = 4 * MIB


class Target:
    def __init__(self, **stores_gb):
        self.stores = {name: size_gb * GIB for name, size_gb in stores_gb.items()}
        self.lvols = {}
        self.subsystems = {}
        self.is_down = False
        #: A method whose next request is dropped unanswered. It waits in `held` until `land`.
        self.hold = None
        self.held = []
        self.port = None

    def options(self):
        return {
            "spdk_rpc_ip": "127.0.0.1",
            "spdk_rpc_port": self.port,
            "spdk_rpc_username": USER,
            "spdk_rpc_password": PASSWORD,
            "target_helper": "spdk-nvmeof",
            "target_protocol": "nvmet_rdma",
            "target_ip_address": "127.0.0.1",
            "target_port": 4420,
            "target_prefix": "nqn.2014-08.org.spdk",
        }

    def sizes_gb(self):
        return {each["name"]: each["size"] // GIB for each in self.lvols.values()}

    def land(self):
        method, params = self.held.pop()
        getattr(self, method)(**params)

    def _free(self, store):
        return self.stores[store] - sum(each["size"] for each in self.lvols.values() if each["store"] == store)

    def add(self, name, size, store):
        if name in self.sizes_gb() or size > self._free(store):
            raise ValueError("the name is taken, or there is no space")
        self.lvols[key := str(uuid.uuid4())] = {"name": name, "size": size, "store": store}
        return key

    def bdev_lvol_get_lvstores(self):
        return [
            {"name": name, "uuid": name, "cluster_size": _CLUSTER_BYTES}
            | {"total_data_clusters": size // _CLUSTER_BYTES, "free_clusters": self._free(name) // _CLUSTER_BYTES}
            for name, size in self.stores.items()
        ]

    def bdev_get_bdevs(self, name=None):
        return [
            {"name": key, "aliases": [f"{each['store']}/{each['name']}"]}
            | {"driver_specific": {"lvol": {"lvol_store_uuid": each["store"]}}}
            for key, each in self.lvols.items()
            if name in (None, key)
        ]

    def bdev_lvol_create(self, lvol_name, size, uuid):
        return self.add(lvol_name, size, uuid)

    def bdev_lvol_snapshot(self, lvol_name, snapshot_name):
        return self.add(snapshot_name, self.lvols[lvol_name]["size"], self.lvols[lvol_name]["store"])

    def bdev_lvol_clone(self, snapshot_name, clone_name):
        return self.bdev_lvol_snapshot(snapshot_name, clone_name)

    def bdev_lvol_inflate(self, name):
        return bool(self.lvols[name])

    def bdev_lvol_resize(self, name, size):
        if size - self.lvols[name]["size"] > self._free(self.lvols[name]["store"]):
            raise ValueError("no space")
        self.lvols[name]["size"] = size

    def bdev_lvol_delete(self, name):
        del self.lvols[name]

    def nvmf_create_transport(self, **_):
        return True

    def nvmf_get_subsystems(self):
        return [{"nqn": "discovery"}, *({"nqn": nqn, "namespaces": each} for nqn, each in self.subsystems.items())]

    def nvmf_create_subsystem(self, nqn, **_):
        self.subsystems[nqn] = []

    def nvmf_subsystem_add_listener(self, nqn, listen_address):
        return nqn in self.subsystems

    def nvmf_subsystem_add_ns(self, nqn, namespace):
        self.subsystems[nqn].append(namespace)

    def nvmf_delete_subsystem(self, nqn):
        del self.subsystems[nqn]

    @contextmanager
    def down(self):
        self.is_down = True
        try:
            yield
        finally:
            self.is_down = False


@contextmanager
def serving(target):
    lock = threading.Lock()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            method, params = request["method"], request.get("params", {})
            given = base64.b64decode(self.headers["Authorization"].split()[1]).decode()
            with lock:
                if method == target.hold:
                    target.hold = None
                    target.held.append((method, params))
                    return
                try:
                    if target.is_down or given != f"{USER}:{PASSWORD}":
                        raise ValueError(f"nothing is served to {given}")
                    status, body = 200, {"result": getattr(target, method)(**params)}
                except (KeyError, ValueError) as error:
                    status, body = 500, {"error": str(error)}
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        target.port = server.server_address[1]
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield target
        finally:
            server.shutdown()
