"""A move of a running VM's disk, beside the same mirror and pivot made by hand."""

import importlib.util
import os
import random
import shutil
import statistics
import time
from pathlib import Path
from typing import Any

from benchmarks.harness import Bench
from benchmarks.table import Goal, Result, Row
from capacity.units import MIB
from tests.support.libvirtd import Libvirtd, VmSite


def beside_libvirt(bench: Bench) -> Result:
    if not (importlib.util.find_spec("libvirt") and shutil.which("libvirtd", path=f"{os.environ['PATH']}:/usr/sbin")):
        return [], {"skipped": "it needs the libvirt extra and libvirtd"}
    libvirtd, size_mb = bench.enter_context(Libvirtd()), bench.scale.mirrored_mb
    bench.callback((site := VmSite(libvirtd)).close)
    manager = site.start(**{name: site.files(name, thin_provisioning=True) for name in "ab"})
    volume = manager.attach_volume(manager.create_volume(size_mb / 1024, pools="a"), "ours")
    paths = {"ours": Path(volume.location), "bare": _new_file(site.folder / "bare", size_mb)}
    for path in paths.values():
        with path.open("r+b") as file:
            file.writelines([random.Random(0).randbytes(MIB)] * size_mb)
    ours, bare = (
        bench.enter_context(libvirtd.vm(name, {"kind": "file", "path": str(path)}, writes=False))
        for name, path in paths.items()
    )
    wall_s: dict[str, list[float]] = {ours.name: [], bare.name: []}
    for turn in range(bench.scale.turns + 1):
        os.sync()
        began_s = time.monotonic()
        manager.move_volume(volume)
        wall_s["ours"].append(time.monotonic() - began_s)

        old, paths["bare"] = paths["bare"], _new_file(site.folder / f"bare-{turn}", size_mb)
        os.sync()
        began_s = time.monotonic()
        _copy_and_pivot(libvirtd.libvirt, bare.domain, paths["bare"])
        wall_s["bare"].append(time.monotonic() - began_s)
        old.unlink()
    # The first turn warms up.
    ours_s, bare_s = (statistics.median(times[1:]) for times in wall_s.values())
    work = f"A live move of a written {size_mb / 1024:g} GB (wall)"
    return [Row(work, "s", ours_s, Goal.WITHIN_TIMES, 1.3, "bare blockCopy and pivot", bare_s)], wall_s


def _new_file(path: Path, size_mb: int) -> Path:
    with path.open("wb") as file:
        file.truncate(size_mb * MIB)
    path.chmod(0o666)
    return path


def _copy_and_pivot(libvirt: Any, domain: Any, target: Path) -> None:
    flags = libvirt.VIR_DOMAIN_BLOCK_COPY_REUSE_EXT | libvirt.VIR_DOMAIN_BLOCK_COPY_TRANSIENT_JOB
    flags |= libvirt.VIR_DOMAIN_BLOCK_COPY_SYNCHRONOUS_WRITES
    domain.blockCopy("vda", f"<disk type='file'><driver type='raw'/><source file='{target}'/></disk>", {}, flags)
    while "ready='yes'" not in (definition := domain.XMLDesc()):
        if "<mirror" not in definition:
            raise RuntimeError("the bare mirror has failed")
        time.sleep(0.01)
    domain.blockJobAbort("vda", libvirt.VIR_DOMAIN_BLOCK_JOB_ABORT_PIVOT)
