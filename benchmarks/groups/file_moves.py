"""Moves between file pools: a large one beside `qemu-img`, and small ones and deletes among many files."""

import itertools
import json
import os
import random
import shutil
import statistics
import subprocess
import uuid
from collections import defaultdict
from pathlib import Path

from benchmarks.harness import RELEASE, Bench, Worker
from benchmarks.subjects.file_pools import evict, wall_s
from benchmarks.table import Goal, Result, Row
from capacity.units import MIB
from tests.support.site import Site

_KINDS = ("thick", "thin")
#: The data lies in so many stretches, evenly spread.
_STRETCHES = 16
_ROUNDS_PER_TURN = 4


def beside_qemu_img(bench: Bench) -> Result:
    if not shutil.which("qemu-img"):
        return [], {"skipped": "it needs qemu-utils"}
    size_mb, folder = bench.scale.moved_mb, bench.folder()
    movers = {"ours": bench.start("file_pools:Mover", config=_pools(bench.folder(), "from-", "to-"))}
    if bench.with_peers:
        movers["release"] = bench.start_released("file_pools:Mover", config=_pools(bench.folder(), "from-", "to-"))
    rows, raw = [], {}
    for source, target in itertools.product(_KINDS, _KINDS):
        times = raw[f"{source} to {target}"] = defaultdict(list)
        for _ in range(-(-bench.scale.turns // 5)):
            times["bare"].append(_by_hand(folder, size_mb, source == "thick", target == "thick"))
            times["ours"].append(_move(movers["ours"], size_mb, source, target))
        ours_s, bare_s = statistics.median(times["ours"]), statistics.median(times["bare"])
        work = f"A move of {size_mb / 1024:g} GB, {source} to {target} (wall)"
        rows.append(Row(work, "s", ours_s, Goal.WITHIN_TIMES, 1.2, "qemu-img convert, sync and compare", bare_s))
        if "release" in movers:
            rows.append(
                Row(work, "s", ours_s, against=RELEASE, theirs=_move(movers["release"], size_mb, source, target))
            )
    return rows, raw


def _pools(folder: Path, *prefixes: str) -> str:
    """A thick and a thin pool for each prefix. Returns the configuration file."""
    site = Site(folder)
    kinds = {prefix + kind: kind == "thin" for prefix in prefixes for kind in _KINDS}
    return str(site.write(**{name: site.files(name, thin_provisioning=thin) for name, thin in kinds.items()}))


def _write_a_quarter(path: Path | str, size_mb: int) -> None:
    spacing_bytes = size_mb * MIB // _STRETCHES
    data = random.Random(0).randbytes(spacing_bytes // 4)
    with open(path, "r+b") as file:
        for number in range(_STRETCHES):
            file.seek(number * spacing_bytes)
            file.write(data)
    evict(path)


def _move(mover: Worker, size_mb: int, source: str, target: str) -> float:
    _write_a_quarter(mover.call("create", size_mb, f"from-{source}"), size_mb)
    took_s = mover.call("move", f"to-{target}")
    mover.call("delete")
    return took_s


def _by_hand(folder: Path, size_mb: int, thick_source: bool, thick_target: bool) -> float:
    source, target = folder / "source.raw", folder / "target.raw"
    with source.open("wb") as file:
        file.truncate(size_mb * MIB)
        if thick_source:
            os.posix_fallocate(file.fileno(), 0, size_mb * MIB)
    _write_a_quarter(source, size_mb)

    def copy_and_compare() -> None:
        allocation = f"preallocation={'falloc' if thick_target else 'off'}"
        _qemu_img("convert", "-f", "raw", "-O", "raw", "-o", allocation, source, target)
        evict(source, target)
        _qemu_img("compare", "-f", "raw", "-F", "raw", source, target)

    took_s = wall_s(copy_and_compare)
    source.unlink()
    target.unlink()
    return took_s


def _qemu_img(command: str, *words: str | Path) -> None:
    subprocess.run(["qemu-img", command, "-q", *words], check=True)


def among_many_files(bench: Bench) -> Result:
    many, few = bench.scale.files, bench.scale.files // 10
    rows, raw = [], {}
    for whose, tagged in (("volumes", True), ("other people's files", False)):
        workers = {count: _among(bench, count, tagged) for count in (many, few)}
        os.sync()
        rounds = raw[whose] = {count: [] for count in workers}
        for _ in range(1 + bench.scale.turns * _ROUNDS_PER_TURN):
            for count, worker in workers.items():
                rounds[count].append(worker.call("round"))
        for step, work in (
            ("delete", "A delete"),
            ("to thick", "A move to a thick pool"),
            ("to thin", "A move to a thin pool"),
        ):
            # The first round warms up.
            many_ms, few_ms = (1000 * statistics.median(each[step] for each in rounds[n][1:]) for n in (many, few))
            rows.append(
                Row(
                    f"{work}, among {many:,} {whose} (wall)",
                    "ms",
                    many_ms,
                    Goal.WITHIN_TIMES,
                    1.5,
                    f"among {few:,}",
                    few_ms,
                )
            )
    return rows, raw


def _among(bench: Bench, count: int, tagged: bool) -> Worker:
    """With that many files in each of its pools."""
    config = _pools(folder := bench.folder(), "")
    for pool, number in itertools.product(_KINDS, range(count)):
        with open(folder / pool / f"file-{number}", "wb") as file:
            file.truncate(MIB)
            if tagged:
                tags = {"ledger_id": "another", "volume_id": str(uuid.uuid4())}
                os.setxattr(file.fileno(), "user.capacity", json.dumps(tags).encode())
    return bench.start("file_pools:AmongFiles", config=config)
