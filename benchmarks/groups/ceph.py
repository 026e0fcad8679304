"""Moves out of RBD and audits of it, on a throwaway cluster."""

import json
import random
import shutil
import statistics
import struct
import subprocess
from collections.abc import Callable, Mapping
from functools import partial

from benchmarks.harness import RELEASE, Bench, Worker
from benchmarks.subjects import file_pools
from benchmarks.table import Goal, Result, Row
from capacity.drivers.rbd import bindings
from capacity.units import MIB
from tests.support.ceph import PROGRAMS, Cluster
from tests.support.site import Site

_MOST_TURNS = 3
_OBJECT_MB = 4
_THIN = {"thin_provisioning": True, "max_over_subscription_ratio": 100}
#: For Ceph's Python. The driver would take a quarter of an hour to make 1,000 images, one command at a time.
_MAKE_IMAGES = """
import concurrent.futures, json, sys, rados, rbd

def make(volume):
    rbd.RBD().create(pool, volume["name"], volume["size_bytes"])
    with rbd.Image(pool, volume["name"]) as image:
        image.metadata_set("capacity", json.dumps({"image_id": image.id(), "tags": volume["tags"]}))

with rados.Rados(conffile=sys.argv[1]) as cluster, cluster.open_ioctx(sys.argv[2]) as pool:
    with concurrent.futures.ThreadPoolExecutor(16) as threads:
        list(threads.map(make, json.load(sys.stdin)))
"""


def on_rbd(bench: Bench) -> Result:
    if missing := [program for program in PROGRAMS if not shutil.which(program)]:
        return [], {"skipped": f"it needs Ceph's daemons and commands, and {missing[0]} is missing"}
    bench.callback((cluster := Cluster(bench.folder())).stop)
    cluster.start()
    starts = {"ours": bench.start} | ({"release": bench.start_released} if bench.with_peers else {})
    cluster.add_pools(*starts)
    workers = {pool: start("ceph:Manager", config=_config(bench, cluster, pool)) for pool, start in starts.items()}
    for pool, worker in workers.items():
        volumes = json.dumps(worker.call("record", bench.scale.images))
        command = [bindings.python_of_ceph(), "-I", "-c", _MAKE_IMAGES, cluster.conf, pool]
        subprocess.run(command, input=volumes, text=True, check=True)
    move_rows, moves = _moves(bench, cluster, workers)
    audit_rows, audits = _audits(bench, cluster, workers)
    return [*move_rows, *audit_rows], {"moves_s": moves, "audits_s": audits}


def _config(bench: Bench, cluster: Cluster, pool: str) -> str:
    site, user = Site(bench.folder()), cluster.add_user(pool, f"profile rbd pool={pool}")
    ceph = {"volume_driver": "rbd", **cluster.options(pool, **user), **_THIN}
    return str(site.write(ceph=ceph, files=site.files("files", **_THIN)))


def _moves(bench: Bench, cluster: Cluster, workers: Mapping[str, Worker]) -> Result:
    size_gb, data_mb = bench.scale.sparse_gb, bench.scale.sparse_data_mb
    move = partial(_move_s, cluster, workers["ours"])
    shapes = {"large": (size_gb, data_mb), "small": (size_gb / 100, data_mb), "more": (size_gb, 4 * data_mb)}
    wall_s = _medians(bench, {name: partial(move, *shape) for name, shape in shapes.items()})
    if "release" in workers:
        # It would take many minutes over the large one.
        wall_s |= {name: _move_s(cluster, worker, size_gb / 10, data_mb) for name, worker in workers.items()}

    def work(size_gb: float, data_mb: int) -> str:
        return f"A move of {size_gb:g} GB with {data_mb:,} MB written, to a file (wall)"

    smaller = f"{size_gb / 100:g} GB with the same data"
    rows = [
        Row(work(*shapes["large"]), "s", wall_s["large"], Goal.WITHIN_TIMES, 1.5, smaller, wall_s["small"]),
        Row(work(*shapes["more"]), "s", wall_s["more"], against=f"with {data_mb:,} MB", theirs=wall_s["large"]),
    ]
    if "release" in workers:
        rows.append(Row(work(size_gb / 10, data_mb), "s", wall_s["ours"], against=RELEASE, theirs=wall_s["release"]))
    return rows, wall_s


def _move_s(cluster: Cluster, worker: Worker, size_gb: float, data_mb: int) -> float:
    """The data fills whole objects, which are spread evenly over the image."""
    image, count = worker.call("create", size_gb), data_mb // _OBJECT_MB
    data = random.Random(0).randbytes(_OBJECT_MB * MIB)
    step_bytes = int(size_gb * 1024) // _OBJECT_MB // count * len(data)
    with subprocess.Popen(
        cluster.argv("rbd", "import-diff", "--no-progress", "-", image), stdin=subprocess.PIPE
    ) as rbd:
        rbd.stdin.write(b"rbd diff v1\n")
        for number in range(count):
            rbd.stdin.write(struct.pack("<cQQ", b"w", number * step_bytes, len(data)) + data)
        rbd.stdin.write(b"e")
    if rbd.returncode:
        raise RuntimeError(f"{image} could not be written")
    wall_s = _step_s(worker, "move")
    worker.call("delete")
    return wall_s


def _audits(bench: Bench, cluster: Cluster, workers: Mapping[str, Worker]) -> Result:
    bare_s = partial(file_pools.wall_s, partial(cluster.run, "rbd", "ls", "-l", "ours"))
    wall_s = _medians(bench, {"ours": partial(_step_s, workers["ours"], "audit"), "bare": bare_s})
    if "release" in workers:
        wall_s["release"] = _step_s(workers["release"], "audit")
    work = f"`audit` of {bench.scale.images:,} images (wall)"
    return [
        Row(work, "s", wall_s["ours"], Goal.WITHIN_TIMES, 3, "`rbd ls -l`", wall_s["bare"]),
        Row(work, "s", wall_s["ours"], against=RELEASE, theirs=wall_s.get("release")),
    ], wall_s


def _step_s(worker: Worker, step: str) -> float:
    done = worker.repeat(step, most=1)
    return done["ended_s"] - done["began_s"]


def _medians(bench: Bench, timings: Mapping[str, Callable[[], float]]) -> dict[str, float]:
    """They take turns."""
    turns = [{name: timed() for name, timed in timings.items()} for _ in range(min(bench.scale.turns, _MOST_TURNS))]
    return {name: statistics.median(turn[name] for turn in turns) for name in timings}
