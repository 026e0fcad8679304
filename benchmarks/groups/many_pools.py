"""The work that touches every pool: a full report, and refusals and batches where all pools share one store."""

from benchmarks import sites, workloads
from benchmarks.harness import RELEASE, Bench, Worker
from benchmarks.subjects.ours import BATCH
from benchmarks.table import Goal, Result, Row


def report(bench: Bench) -> Result:
    pools, folders = bench.scale.many_pools, {"ours": bench.folder()}
    workers = {"ours": bench.start("ours:Manager", config=sites.uneven(folders["ours"], pools))}
    if bench.with_peers:
        folders["release"] = bench.folder()
        workers["release"] = bench.start_released("ours:Manager", config=sites.uneven(folders["release"], pools))
    for worker in workers.values():
        worker.warm_up("refresh")
    for turn in range(max(1, bench.scale.turns // 2)):
        for name, worker in workers.items():
            worker.repeat("refresh", most=1)
            sites.add_to_every_pool(folders[name], pools, f"turn{turn}")
            worker.repeat("refresh_after_changes", most=1)
    raw = {name: worker.call("finish") for name, worker in workers.items()}

    def row(step: str, work: str, goal: Goal | None = None, bound: float = 0) -> Row:
        theirs_ms = raw["release"][step]["cpu_ms"] if "release" in raw else None
        return Row(work, "ms", raw["ours"][step]["cpu_ms"], goal, bound, RELEASE, theirs_ms)

    return [
        row("refresh", f"`refresh` of {pools:,} pools", Goal.WITHIN_TIMES, 0.3),
        row("refresh_after_changes", "The same, when every pool's figures have changed"),
    ], raw


def one_store(bench: Bench) -> Result:
    few, some = bench.scale.few_pools, bench.scale.pools
    rows, raw = [], {}
    for step, work, goal in (
        ("refuse", "A refusal", Goal.WITHIN_TIMES),
        ("claim_batch", f"A batch of {BATCH} claims", Goal.WITHIN_TIMES),
        ("claim", "One claim", None),
    ):
        raw[step] = bench.compare(
            {"few": (_on_one_store(bench, few), step), "some": (_on_one_store(bench, some), step)}
        )
        ours_ms, theirs_ms = raw[step]["some"]["cpu_ms"], raw[step]["few"]["cpu_ms"]
        rows.append(Row(f"{work}, {some:,} pools", "ms", ours_ms, goal, 3, f"ours at {few:,} pools", theirs_ms))
    return rows, raw


def _on_one_store(bench: Bench, pools: int) -> Worker:
    return bench.start("ours:Manager", config=sites.one_store(bench.folder(), pools, workloads.STORE_GB))
