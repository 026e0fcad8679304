"""How much a plan moves, and what it costs to make."""

from benchmarks import sites, workloads
from benchmarks.harness import Bench, Worker
from benchmarks.table import Goal, Result, Row

_VOLUMES_EACH = 10


def beside_watcher(bench: Bench) -> Result:
    rows, raw = [], {}
    for seed in range(bench.scale.clusters):
        ours, theirs = _both(bench, bench.scale.few_pools, seed)
        name = f"cluster {seed + 1}"
        least_gb = workloads.least_gb(workloads.cluster(bench.scale.few_pools, _VOLUMES_EACH, seed))
        raw[name] = {"ours": ours, "watcher": theirs, "least_gb": least_gb}
        for key, work, unit, goal, bound, panel in (
            ("deviation", "deviation reached", "", Goal.AT_MOST, workloads.THRESHOLD, None),
            ("moves", "moves", "", Goal.WITHIN_TIMES, 0.6, "Moves to even out the pools"),
            ("gb", "moved", "GB", Goal.WITHIN_TIMES, 0.75, "GB moved to even out the pools"),
            ("cpu_ms", "time to plan", "ms", Goal.FASTER, 20, "CPU time to plan those moves (ms, log scale)"),
        ):
            title, chart = f"{name.capitalize()}: {work}", (panel, name) if panel else None
            rows.append(Row(title, unit, ours[key], goal, bound, "Watcher", theirs.get(key), chart))
        title = f"{name.capitalize()}: moved, beside the lower bound"
        rows.append(Row(title, "GB", ours["gb"], Goal.WITHIN_TIMES, 1.03, "Least possible", least_gb))
    return rows, raw


def _both(bench: Bench, pools: int, seed: int) -> tuple[dict[str, float], dict[str, float]]:
    shape = {"pools": pools, "volumes_each": _VOLUMES_EACH, "seed": seed}
    watcher = bench.start("watcher:Planner", **shape) if bench.with_peers else None
    planner, theirs = _planner(bench, *shape.values()), {}
    planner.warm_up("plan")
    # Watcher's one long plan comes between ours.
    planner.repeat("plan", bench.scale.turn_s)
    if watcher:
        watcher.repeat("plan", most=1)
        theirs = watcher.call("finish")["plan"] | watcher.call("outcome")
    planner.repeat("plan", bench.scale.turn_s)
    return _figures(planner, *shape.values()), theirs


def large(bench: Bench) -> Result:
    pools, volumes_each = bench.scale.pools, bench.scale.volumes_each
    planner = _planner(bench, pools, volumes_each, 0)
    planner.repeat("plan", most=1)
    raw = _figures(planner, pools, volumes_each, 0)
    work = f"{pools:,} pools, {pools * volumes_each:,} volumes"
    return [
        Row(f"{work}: time to plan", "s", raw["cpu_ms"] / 1000, Goal.UNDER, 5),
        Row(f"{work}: peak memory", "MB", planner.call("peak_mb"), Goal.UNDER, 500),
        Row(f"{work}: deviation reached", "", raw["deviation"], Goal.AT_MOST, workloads.THRESHOLD),
    ], raw


def _planner(bench: Bench, pools: int, volumes_each: int, seed: int) -> Worker:
    return bench.start("ours:Planner", config=sites.cluster(bench.folder(), bench.ledgers, pools, volumes_each, seed))


def _figures(planner: Worker, pools: int, volumes_each: int, seed: int) -> dict[str, float]:
    cost = planner.call("finish")["plan"]
    return cost | planner.call("outcome", pools, volumes_each, seed, sites.cluster_pools(pools))
