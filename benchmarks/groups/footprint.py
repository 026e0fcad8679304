"""Memory, and the cost of starting."""

import os
import resource
import statistics
import subprocess
import sys

from benchmarks import sites
from benchmarks.harness import Bench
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
    listing = ["-m", "capacity", "--config-file", sites.uneven(bench.folder(), 2), "pool", "list"]
    importing = ["-c", f"import {', '.join(_LIBRARIES)}"]
    # An installed program has its bytecode, which this environment may forbid writing.
    env = os.environ | {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(bench.folder())}
    # The first pair makes the ledger and the bytecode.
    _, *pairs = [(_cpu_ms(listing, env), _cpu_ms(importing, env)) for _ in range(bench.scale.turns + 1)]
    ours_ms, theirs_ms = map(statistics.fmean, zip(*pairs, strict=True))
    log = _python(["-X", "importtime", "-m", "capacity", "--help"], env).stderr
    packages = {line.rpartition("|")[2].strip().partition(".")[0] for line in log.splitlines()}
    loaded = [name for name in _LIBRARIES if name.partition(".")[0] in packages]
    against = "importing SQLAlchemy, oslo.config and stevedore"
    return [
        Row("`capacity pool list`, whole process", "ms", ours_ms, Goal.WITHIN_TIMES, 1.5, against, theirs_ms),
        Row("How many of those `capacity --help` imports", "", len(loaded), Goal.EXACTLY, 0),
    ], {"pairs_ms": pairs, "loaded": loaded}


def _python(arguments: list[str], env: dict[str, str]) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        [sys.executable, *arguments], env=env, check=True, capture_output=True, text=True, timeout=120
    )


def _cpu_ms(arguments: list[str], env: dict[str, str]) -> float:
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    _python(arguments, env)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return 1000 * (after.ru_utime - before.ru_utime + after.ru_stime - before.ru_stime)
