"""The forecast beside a least-squares line, what the samples cost, and the dashboard's pages at two sizes."""

import statistics
import time
from collections import defaultdict
from contextlib import closing
from pathlib import Path
from urllib.parse import quote

from benchmarks import growth, sites
from benchmarks.harness import Bench
from benchmarks.table import Goal, Result, Row
from capacity import VolumeManager
from capacity.units import HOUR_US
from tests.support.databases import PostgreSQL
from tests.support.history import give_past
from tests.support.service import Client, Service
from tests.support.site import eventually, sql

# The estimator's constants were chosen on the seeds below this.
_FIRST_SEED = 10_000
_ON_REQUEST = "Every pool's verdict on a decision"
_LINE = "a least-squares line"


def forecast(bench: Bench) -> Result:
    seeds = range(_FIRST_SEED, _FIRST_SEED + bench.scale.series)
    scores = {shape: growth.score(shape, seeds) for shape in growth.SHAPES}
    errors = [
        Row(
            f"Median error: {shape}",
            "%",
            100 * s.ours,
            Goal.WITHIN_TIMES,
            1 if "steady" in shape else 0.5,
            _LINE,
            100 * s.theirs,
        )
        for shape, s in scores.items()
    ]
    held = [
        Row(f"Ranges that hold the truth: {shape}", "%", 100 * s.held, Goal.AT_LEAST, 90) for shape, s in scores.items()
    ]
    return errors + held, {shape: score._asdict() for shape, score in scores.items()}


def samples(bench: Bench) -> Result:
    scale, days = bench.scale, bench.scale.history_days
    bare, aged = (sites.uneven(bench.folder(), scale.pools) for _ in range(2))
    with VolumeManager.from_config(aged) as manager:
        _age(manager, days)
        began_s = time.process_time()
        manager.forecast()
        forecast_s = time.process_time() - began_s
    sqlite_mb = (Path(aged).parent / "state" / "ledger.db").stat().st_size / 10**6
    with (
        PostgreSQL() as server,
        VolumeManager.from_config(sites.empty(bench.folder(), scale.pools, 1000, server.new_database())) as manager,
    ):
        _age(manager, days)
        postgresql_mb = sql(manager, "SELECT pg_total_relation_size('samples')")[0][0] / 10**6
    costs = bench.compare({config: (bench.start("ours:Manager", config=config), "claim") for config in (bare, aged)}, 4)
    what = f"{days} days of samples for {scale.pools:,} pools"
    return [
        Row(f"{what}: the whole ledger, on SQLite", "MB", sqlite_mb, Goal.UNDER, 200),
        Row(f"{what}: their table, on PostgreSQL", "MB", postgresql_mb, Goal.UNDER, 200),
        Row(
            "A claim with them", "ms", costs[aged]["cpu_ms"], Goal.WITHIN_TIMES, 1.05, "without", costs[bare]["cpu_ms"]
        ),
        Row("A forecast for all those pools", "s", forecast_s),
    ], {}


def pages(bench: Bench) -> Result:
    scale, wall_ms = bench.scale, defaultdict(list)
    both = [_served(bench, pools) for pools in (scale.few_pools, scale.pools)]
    for turn in range(5 * scale.turns + 1):
        for size, (client, paths) in enumerate(both):
            client.create(1, name=f"new-{turn}")
            decision = client.get("/v3/scheduler-actions?limit=1").json["scheduler_actions"][0]["id"]
            client.create(1)
            other = client.get("/v3/scheduler-actions?limit=1").json["scheduler_actions"][0]["id"]
            new = {"A decision": f"/ui/decisions/{decision}", _ON_REQUEST: f"/ui/decisions/{other}?verdicts=all"}
            for name, path in (paths | new).items():
                began_s = time.monotonic()
                assert client.get(path).status == 200, path
                # The first turn warms up.
                wall_ms[name, size] += [1000 * (time.monotonic() - began_s)] if turn else []
    ms = {key: statistics.median(times) for key, times in wall_ms.items()}
    tenth = f"{scale.few_pools:,} pools and {scale.few_pools * scale.volumes_each:,} volumes"
    return [
        Row(f"{name} (wall)", "ms", ms[name, 1], Goal.WITHIN_TIMES, 2, tenth, ms[name, 0]) for name, size in ms if size
    ], {}


def _age(manager: VolumeManager, days: int) -> None:
    give_past(manager, days, lambda ago: ago / 4 + ago % 7)
    give_past(manager, min(8, days), lambda ago: ago / 4, every_us=HOUR_US, afresh=False)


def _served(bench: Bench, pools: int) -> tuple[Client, dict[str, str]]:
    config = sites.cluster(bench.folder(), bench.ledgers, pools, bench.scale.volumes_each, seed=0)
    with closing(VolumeManager.from_config(config)) as manager:
        _age(manager, min(91, bench.scale.history_days))
        volume = manager.list_volumes(limit=1)[0]
    client = bench.enter_context(Service(config)).client(admin=True)
    eventually(lambda: client.get("/metrics").text.count("capacity_pool_growth_bytes_per_second{") == pools)
    return client, {
        "The overview": "/ui",
        "The pools": "/ui/pools",
        "A pool": f"/ui/pool?name={quote(volume.pool, safe='')}",
        "The volumes": "/ui/volumes",
        "A volume": f"/ui/volumes/{volume.id}",
        "The tenants": "/ui/tenants",
        "A tenant that has all the volumes": "/ui/tenant?name=default",
        "The agents": "/ui/agents",
        "The decisions": "/ui/decisions",
        "A search that finds many": "/ui/search?q=old-1",
        "A search that finds nothing": "/ui/search?q=nothing",
    }
