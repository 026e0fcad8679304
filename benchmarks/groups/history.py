"""The forecast beside a least-squares line, what the samples cost, and the dashboard's pages at two sizes."""

import random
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
_TOO_LARGE_GB = 10**6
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
    first_ms = [_wall_ms(client, _decision_pages(config, client, 0)["A refusal"]) for config, client, _ in both]
    for turn in range(5 * scale.turns + 1):
        for size, (config, client, paths) in enumerate(both):
            for name, path in (paths | _decision_pages(config, client, turn)).items():
                wall_ms[name, size].append(_wall_ms(client, path))
    # The first turn warms up.
    ms = {key: statistics.median(times[1:]) for key, times in wall_ms.items()}
    tenth = f"{scale.few_pools:,} pools and {scale.few_pools * scale.volumes_each:,} volumes"
    return [
        *(Row(f"{name} (wall)", "ms", ms[name, 1], Goal.WITHIN_TIMES, 2, tenth, ms[name, 0]) for name, n in ms if n),
        Row("A service's first view of a decision, once (wall)", "ms", first_ms[1], against=tenth, theirs=first_ms[0]),
    ], {}


def _wall_ms(client: Client, path: str) -> float:
    began_s = time.monotonic()
    assert client.get(path).status == 200, path
    return 1000 * (time.monotonic() - began_s)


def _decision_pages(config: str, client: Client, turn: int) -> dict[str, str]:
    """Makes three new decisions."""
    with VolumeManager.from_config(config) as as_a_command:
        as_a_command.create_volume(1)
    client.create(1, name=f"new-{turn}")
    client.create(_TOO_LARGE_GB)
    refused, placed, others, *_ = recent = client.get("/v3/scheduler-actions?limit=50").json["scheduler_actions"]
    assert (refused["outcome"], placed["outcome"]) == ("refused", "placed")
    named = {
        "A decision that placed a volume": placed,
        "A refusal": refused,
        "A command's decision": others,
        "Any of the last 50 decisions": random.Random(turn).choice(recent),
    }
    return {name: f"/ui/decisions/{each['id']}" for name, each in named.items()}


def _age(manager: VolumeManager, days: int) -> None:
    give_past(manager, days, lambda ago: ago / 4 + ago % 7)
    give_past(manager, min(8, days), lambda ago: ago / 4, every_us=HOUR_US, afresh=False)


def _served(bench: Bench, pools: int) -> tuple[str, Client, dict[str, str]]:
    config = sites.cluster(bench.folder(), bench.ledgers, pools, bench.scale.volumes_each, seed=0)
    with closing(VolumeManager.from_config(config)) as manager:
        _age(manager, min(91, bench.scale.history_days))
        volume = manager.list_volumes(limit=1)[0]
    client = bench.enter_context(Service(config)).client(admin=True)
    eventually(lambda: client.get("/metrics").text.count("capacity_pool_growth_bytes_per_second{") == pools)
    return (
        config,
        client,
        {
            "The overview": "/ui",
            "The pools": "/ui/pools",
            "A pool": f"/ui/pool?name={quote(volume.pool, safe='')}",
            "The volumes": "/ui/volumes",
            "A volume": f"/ui/volumes/{volume.id}",
            "The tenants": "/ui/tenants",
            "A tenant that has all the volumes": "/ui/tenant?name=default",
            "The agents": "/ui/agents",
            "The decisions": "/ui/decisions",
            "The decisions of a tenant that has none": "/ui/decisions?tenant=nobody",
            "A search that finds many": "/ui/search?q=old-1",
            "A search that finds nothing": "/ui/search?q=nothing",
        },
    )
