"""Memory, and the cost of starting."""

import os
import resource
import statistics
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from benchmarks import sites
from benchmarks.environments import ROOT
from benchmarks.harness import RELEASE, Bench
from benchmarks.subjects.ours import OPERATIONS_PER_ROUND
from benchmarks.table import Goal, Result, Row

#: The growth that still counts as flat.
FLAT = 1.05
_PARTS = 5
_LIBRARIES = ("sqlalchemy", "oslo_config.cfg", "stevedore")


def memory(bench: Bench) -> Result:
    scale = bench.scale
    wide = bench.start("ours:Manager", config=sites.uneven(bench.folder(), scale.many_pools))
    for _ in range(_PARTS):
        wide.repeat("mixed_round", scale.turn_s)
        wide.repeat("refresh", most=1)
    raw = wide.call("finish")

    busy = bench.start("ours:Manager", config=sites.uneven(bench.folder(), scale.pools))
    rounds, peaks_mb = scale.operations // OPERATIONS_PER_ROUND // _PARTS, []
    for _ in range(_PARTS):
        busy.repeat("mixed_round", most=rounds)
        peaks_mb.append(busy.call("peak_mb"))
    part = rounds * OPERATIONS_PER_ROUND
    work = f"Peak after {part * _PARTS:,} operations, {scale.pools:,} pools"
    return [
        Row(f"Peak at {scale.many_pools:,} pools", "MB", wide.call("peak_mb"), Goal.UNDER, 150),
        Row(work, "MB", peaks_mb[-1], Goal.WITHIN_TIMES, FLAT, f"after {part:,}", peaks_mb[0]),
    ], raw | {"peaks_mb": peaks_mb}


def command(bench: Bench) -> Result:
    # An installed program has its bytecode, which this environment may forbid writing.
    env = os.environ | {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(bench.folder()), "PYTHONPATH": ""}
    runs = {
        "imports": _Run([sys.executable, "-c", f"import {', '.join(_LIBRARIES)}"], ROOT, env),
        "list": _Run(_capacity(bench, sys.executable, "pool list"), ROOT, env),
        "create": _Run(_capacity(bench, sys.executable, "volume create --size 1"), ROOT, env),
    }
    if bench.with_peers:
        runs["released create"] = _Run(_capacity(bench, bench.release(), "volume create --size 1"), bench.folder(), env)
    # The first turn makes the ledgers and the bytecode.
    _, *turns = [{name: run.cpu_ms() for name, run in runs.items()} for _ in range(bench.scale.turns + 1)]
    ms = {name: statistics.fmean(turn[name] for turn in turns) for name in runs}
    log = _Run([sys.executable, "-X", "importtime", "-m", "capacity", "--help"], ROOT, env).stderr()
    packages = {line.rpartition("|")[2].strip().partition(".")[0] for line in log.splitlines()}
    loaded = [name for name in _LIBRARIES if name.partition(".")[0] in packages]
    creating, importing = "`capacity volume create`, whole process", "importing SQLAlchemy, oslo.config and stevedore"
    return [
        Row(creating, "ms", ms["create"], Goal.WITHIN_TIMES, 0.75, RELEASE, ms.get("released create")),
        Row("`capacity pool list`, whole process", "ms", ms["list"], Goal.WITHIN_TIMES, 1.5, importing, ms["imports"]),
        Row("How many of those `capacity --help` imports", "", len(loaded), Goal.EXACTLY, 0),
    ], {"turns_ms": turns, "loaded": loaded}


def _capacity(bench: Bench, python: str | Path, words: str) -> list[str]:
    return [str(python), "-m", "capacity", "--config-file", sites.uneven(bench.folder(), 2), *words.split()]


class _Run(NamedTuple):
    command: list[str]
    folder: Path
    env: dict[str, str]

    def stderr(self) -> str:
        return subprocess.run(
            self.command, cwd=self.folder, env=self.env, check=True, capture_output=True, text=True, timeout=120
        ).stderr

    def cpu_ms(self) -> float:
        before = resource.getrusage(resource.RUSAGE_CHILDREN)
        self.stderr()
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
        return 1000 * (after.ru_utime - before.ru_utime + after.ru_stime - before.ru_stime)
