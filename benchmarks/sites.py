"""Deployments on simulated storage, for our subjects to open."""

import hashlib
import os
import shutil
import sys
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import closing
from pathlib import Path

from benchmarks import workloads
from capacity import VolumeManager
from capacity.ledger.migrations import versions
from capacity.model import BackendVolume
from capacity.testing import make_driver, simulated_state
from capacity.testing.simulated import SimulatedDriver
from capacity.units import GIB
from tests.support.site import Site

SECTION = "array"
# Small backends report on the caller's path, where no pacing can hide a cost that grows with the ledger.
_POOLS_PER_BACKEND = 10
_TMPFS = "/dev/shm"


def empty(folder: Path, pools: int, pool_gb: int, url: str | None = None) -> str:
    """Returns its configuration file, as the others here do."""
    return str(Site(folder, url).write(**{SECTION: {"pool_count": pools, "size_gb": pool_gb}}))


def uneven(folder: Path, pools: int, options: Mapping[str, str] | None = None, extra: str = "") -> str:
    """One backend, whose pools others have filled unevenly."""
    _fill(folder, SECTION, workloads.POOL_GB, [[used] for used in workloads.used_gb(pools)])
    backend = {"pool_count": pools, "size_gb": workloads.POOL_GB, **(options or {})}
    return str(Site(folder).write(extra=extra, **{SECTION: backend}))


def add_to_every_pool(folder: Path, pools: int, name: str) -> None:
    """Someone else puts a volume on each of the pools that `uneven` has made."""
    _fill(folder, SECTION, workloads.POOL_GB, [[1]] * pools, name)


def one_store(folder: Path, pools: int, store_gb: int) -> str:
    return str(Site(folder).write(**{SECTION: {"pool_count": pools, "size_gb": store_gb, "store": "shared"}}))


def cluster_pools(pools: int) -> list[str]:
    return [f"{SECTION}{at // _POOLS_PER_BACKEND}#p{at % _POOLS_PER_BACKEND}" for at in range(pools)]


def cluster(folder: Path, cache: Path, pools: int, volumes_each: int, seed: int) -> str:
    """A copy of a ledger that has all the volumes of `workloads.cluster`."""
    shape = cache / f"{pools}x{volumes_each}-{seed}"
    built = shape / _formats_digest()
    if not built.exists():
        print(f"building a ledger of {pools * volumes_each:,} volumes, once", file=sys.stderr)
        shutil.rmtree(shape, ignore_errors=True)
        with tempfile.TemporaryDirectory(dir=_TMPFS) as scratch:
            _adopt(Path(scratch), workloads.cluster(pools, volumes_each, seed))
            shutil.copytree(scratch, shape / "partial", ignore=shutil.ignore_patterns("trace")).rename(built)
    shutil.copytree(built, folder, dirs_exist_ok=True)
    # Or the first commits would wait for the copy to be written.
    os.sync()
    return str(Site(folder).path)


def _formats_digest() -> str:
    migrations = sorted(Path(versions.__file__).parent.glob("*.py"))
    sources = [*migrations, *map(Path, (simulated_state.__file__, workloads.__file__, __file__))]
    return hashlib.sha256(b"".join(source.read_bytes() for source in sources)).hexdigest()[:16]


def _adopt(folder: Path, layout: list[list[int]]) -> None:
    backends = {}
    for first in range(0, len(layout), _POOLS_PER_BACKEND):
        section, part = f"{SECTION}{first // _POOLS_PER_BACKEND}", layout[first : first + _POOLS_PER_BACKEND]
        _fill(folder, section, workloads.CLUSTER_POOL_GB, part)
        backends[section] = {"pool_count": len(part), "size_gb": workloads.CLUSTER_POOL_GB}
    with VolumeManager.from_config(Site(folder).write(**backends)) as manager:
        for pool, sizes in zip(cluster_pools(len(layout)), layout, strict=True):
            adopted = manager.adopt_all(pool)
            assert sum(bool(each.volume) for each in adopted) == len(sizes), adopted


def _fill(folder: Path, section: str, pool_gb: int, layout: Sequence[Sequence[int]], name: str = "old") -> None:
    state_file = Site(folder).storage(section).state_file
    driver = make_driver(SimulatedDriver, section, state_file=state_file, pool_count=len(layout), size_gb=pool_gb)
    with closing(driver):
        driver.setup()
        for pool, sizes in enumerate(layout):
            for number, size_gb in enumerate(sizes):
                driver.create_volume(BackendVolume(f"{name}-{pool}-{number}", f"p{pool}", size_gb * GIB))
