"""What single operations cost."""

from pathlib import Path

from benchmarks import sites
from benchmarks.harness import Bench, Steps, Worker
from benchmarks.table import Goal, Result, Row

_EXTRA_SPECS = {"tier": "gold", "provisioning:type": "thick", "spindles": ">= 8"}
_RULES = {
    "extra_capabilities": '{"tier": "gold", "spindles": 12}',
    "filter_function": "volume.size <= 2000 and capabilities.utilization < 80",
}
_PANEL = "CPU time of one placement (ms, log scale)"
# Few enough that the small ledger stays small.
_CREATES_PER_TURN = 30


def claim(bench: Bench) -> Result:
    """In three parts, each over before the report that falls due a minute after a manager's start."""
    placement = None
    if bench.with_peers:
        placement = bench.start("placement:Api", url=f"sqlite:///{bench.folder()}/placement.sqlite")
        placement.call("add_pools", bench.scale.pools)
    raw = bench.compare(_among_some_pools(bench, placement))
    steps = _among_many_pools(bench)
    # These are slow to start, so a report now gives each its minute anew.
    for name in ("many typed", "many"):
        steps[name][0].repeat("refresh", most=1)
    raw |= bench.compare(steps)
    # Reports after creates are paced by the clock, so pauses would give each create more than its share of them.
    raw |= bench.compare(_creating(bench, placement), unbroken="create")
    return _claim_rows(bench, {name: cost["cpu_ms"] for name, cost in raw.items()}), raw


def _among_some_pools(bench: Bench, placement: Worker | None) -> Steps:
    pools, steps = bench.scale.pools, {}
    if placement:
        steps["placement"] = placement, "choose_and_claim"
        steps["placement of ten"] = placement, "choose_of_ten_and_claim"
        steps["cinder some"] = bench.start("cinder:Schedulers", folder=str(bench.folder()), pools=pools), "decide"
    steps["sql"] = bench.start("bare:Sql", folder=str(bench.folder())), "claim"
    steps["some"] = _manager(bench, pools), "claim"
    steps["some typed"] = _manager(bench, pools, typed=True), "claim"
    return steps


def _among_many_pools(bench: Bench) -> Steps:
    pools, steps = bench.scale.many_pools, {}
    if bench.with_peers:
        steps["cinder many"] = bench.start("cinder:Schedulers", folder=str(bench.folder()), pools=pools), "decide"
    steps["many"] = _manager(bench, pools), "claim"
    steps["many typed"] = _manager(bench, pools, typed=True), "claim"
    steps["few"] = _manager(bench, bench.scale.few_pools), "claim"
    return steps


def _creating(bench: Bench, placement: Worker | None) -> Steps:
    flow = bench.start("bare:Flow")
    steps = {"flow": (flow, "run"), "our flow": (flow, "run_as_we_do")}
    if placement:
        steps["placement again"] = placement, "choose_and_claim"
        steps["placement claim"] = placement, "claim"
    steps["create"] = _manager(bench, bench.scale.pools), "create"
    return steps


def _manager(bench: Bench, pools: int, typed: bool = False) -> Worker:
    config = sites.uneven(bench.folder(), pools, _RULES if typed else None)
    return bench.start("ours:Manager", config=config, extra_specs=_EXTRA_SPECS if typed else None)


def _claim_rows(bench: Bench, cost_ms: dict[str, float]) -> list[Row]:
    few, some, many = (f"{n:,} pools" for n in (bench.scale.few_pools, bench.scale.pools, bench.scale.many_pools))
    typed = "with extra specs and a `filter_function`"
    both_requests = "Placement's candidates + allocation"
    work = {
        "some": f"`claim`, {some}",
        "many": f"`claim`, {many}",
        "some typed": f"`claim`, {some}, {typed}",
        "many typed": f"`claim`, {many}, {typed}",
        "create": f"`create_volume`, {some}",
    }

    def row(ours: str, theirs: str, against: str, goal: Goal | None = None, bound: float = 0, label: str = "") -> Row:
        chart = (_PANEL, label) if label else None
        return Row(work[ours], "ms", cost_ms[ours], goal, bound, against, cost_ms.get(theirs), chart)

    return [
        row("some", "placement", both_requests, Goal.FASTER, 80, f"claim, {some}"),
        row("some", "placement of ten", "Placement's, with `limit=10`"),
        row("some", "cinder some", "Cinder's decision", Goal.FASTER, 40, f"claim, {some}"),
        row("some", "sql", "a bare UPDATE + INSERT + commit", Goal.WITHIN_TIMES, 3),
        row("many", "cinder many", "Cinder's decision", Goal.FASTER, 100, f"claim, {many}"),
        row("many", "few", f"ours at {few}", Goal.WITHIN_TIMES, 3),
        row("some typed", "some", "the plain claim", Goal.WITHIN_TIMES, 2),
        row("many typed", "many", "the plain claim", Goal.WITHIN_TIMES, 2),
        row("create", "placement again", both_requests, Goal.FASTER, 10, f"whole create, {some}"),
        row("create", "placement claim", "Placement's allocation of a given pool"),
        row("create", "flow", "a bare taskflow run", Goal.WITHIN_TIMES, 1.2),
        row("create", "our flow", "that run without taskflow's storage"),
    ]


def trace(bench: Bench) -> Result:
    pools, folder = bench.scale.pools, bench.folder()
    on = bench.start("ours:Manager", config=sites.uneven(folder, pools))
    off = bench.start("ours:Manager", config=sites.uneven(bench.folder(), pools, extra="[trace]\nenabled = false"))
    # A small difference of two figures needs short turns.
    raw = bench.compare({"on": (on, "claim"), "off": (off, "claim")}, finer=10)
    trace_bytes = sum(file.stat().st_size for file in Path(folder, "state", "trace").iterdir())
    work = f"a decision, {pools:,} pools"
    return [
        Row(f"Time to record {work}", "ms", raw["on"]["cpu_ms"] - raw["off"]["cpu_ms"], Goal.UNDER, 0.2),
        Row(f"Size of {work}", "bytes", trace_bytes / raw["on"]["count"], Goal.UNDER, 2000),
    ], raw | {"trace_bytes": trace_bytes}


def ledger(bench: Bench) -> Result:
    scale, steps = bench.scale, ("create", "delete", "show")
    configs = [sites.cluster(bench.folder(), bench.ledgers, scale.pools, each, 0) for each in (scale.volumes_each, 1)]
    workers = [bench.start("ours:Reader", config=config) for config in configs]
    for worker in workers:
        worker.warm_up(*steps)
    for _ in range(scale.turns):
        for worker in workers:
            made = worker.repeat("create", scale.turn_s, _CREATES_PER_TURN)["count"]
            worker.repeat("delete", most=made)
            worker.repeat("show", scale.turn_s / 2)
    for worker in workers:
        # The last step pays for closing, which is no part of a show.
        worker.repeat("refresh", most=1)
    large, small = (worker.call("finish") for worker in workers)
    rows, against = [], f"ours with {scale.pools:,}"
    for step in steps:
        work = f"{step.capitalize()}, {scale.pools * scale.volumes_each:,} volumes"
        rows.append(Row(work, "ms", large[step]["cpu_ms"], Goal.WITHIN_TIMES, 1.3, against, small[step]["cpu_ms"]))
    return rows, {"large": large, "small": small}


def files(bench: Bench) -> Result:
    worker = bench.start("ours:Files", folder=str(bench.folder()), count=bench.scale.files)
    done = worker.repeat("report", most=bench.scale.turns)
    wall_s = (done["ended_s"] - done["began_s"]) / done["count"]
    return [Row(f"A report of {bench.scale.files:,} files (wall)", "s", wall_s, Goal.UNDER, 0.2)], worker.call("finish")
