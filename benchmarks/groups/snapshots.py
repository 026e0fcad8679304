"""Snapshots and clones by reflink, on an xfs in a file."""

import os
from collections import Counter

from benchmarks.harness import Bench
from benchmarks.table import Goal, Result, Row
from tests.support.filesystems import mounted

_CALLS_PER_TURN = 10


def on_xfs(bench: Bench) -> Result:
    if os.geteuid() != 0:
        return [], {"skipped": "mounting a filesystem needs root"}
    scale, folder = bench.scale, bench.folder()
    disk = bench.enter_context(mounted("xfs", scale.written_mb + 2048, folder / "disk", image_folder=folder))
    worker = bench.start("ours:Snapshots", folder=str(folder), disk=str(disk.path), size_mb=scale.written_mb)
    wall_s: Counter[str] = Counter()
    for turn in range(scale.turns + 1):
        for step in ("create", "snapshot", "clone"):
            done = worker.repeat(step, most=_CALLS_PER_TURN)
            # The first turn warms up.
            wall_s[step] += done["ended_s"] - done["began_s"] if turn else 0
            worker.call("clear")
    ms = {step: 1000 * seconds / scale.turns / _CALLS_PER_TURN for step, seconds in wall_s.items()}
    worker.call("crowd", scale.files, scale.files // 100 or 1)
    report_s = {}
    for places in (16, 512):
        worker.call("rewrite", places)
        done = worker.repeat("report", most=scale.turns)
        report_s[places] = (done["ended_s"] - done["began_s"]) / done["count"]
    size = f"a written {scale.written_mb / 1024:g} GB"
    report = f"A report of {scale.files:,} files, one in 100 with a snapshot and rewritten since"
    return [
        Row(f"A snapshot of {size} (wall)", "ms", ms["snapshot"], Goal.WITHIN_TIMES, 2, "a create", ms["create"]),
        Row(f"A clone of {size} (wall)", "ms", ms["clone"], Goal.WITHIN_TIMES, 2, "a create", ms["create"]),
        Row(f"{report} in 16 places (wall)", "s", report_s[16], Goal.UNDER, 0.3),
        Row(f"{report} in 512 places (wall)", "s", report_s[512]),
    ], worker.call("finish")
