"""Several schedulers on one pool."""

from collections.abc import Sequence

from benchmarks import sites
from benchmarks.harness import Bench, Worker, at_once
from benchmarks.table import Goal, Result, Row
from benchmarks.workloads import SMALL_POOL_GB, VOLUME_GB
from tests.support.databases import PostgreSQL

# Each rival alone asks for more than there is.
_TRIES = SMALL_POOL_GB // VOLUME_GB + 1
_ENDLESS_GB = 10**7
_PANEL = f"GB accepted on a {SMALL_POOL_GB} GB pool"


def overbooking(bench: Bench) -> Result:
    cinder = bench.start("cinder:Schedulers", folder=str(bench.folder()), pools=1) if bench.with_peers else None
    rows = []
    for count in bench.scale.rivals:
        ours_gb = _fill(_managers(bench, count, 1, SMALL_POOL_GB), f"{sites.SECTION}#p0")
        theirs_gb = cinder.call("accepted_gb", count, _TRIES) if cinder else None
        who = f"{count} scheduler{'s' * (count > 1)}"
        work = f"Accepted on a {SMALL_POOL_GB} GB pool by {who}"
        rows.append(Row(work, "GB", ours_gb, Goal.EXACTLY, SMALL_POOL_GB, "Cinder", theirs_gb, (_PANEL, who)))
    return rows, {}


def postgresql(bench: Bench) -> Result:
    server, count, turns = bench.enter_context(PostgreSQL()), max(bench.scale.rivals), bench.scale.turns
    teams = {"ours": _managers(bench, count, 1, _ENDLESS_GB, server.new_database())}
    if bench.with_peers:
        url = server.new_database().replace("+psycopg:", "+psycopg2:")
        teams["placement"] = [bench.start("placement:Api", url=url, make_tables=not at) for at in range(count)]
        _aim(teams["placement"], teams["placement"][0].call("add_pool", _ENDLESS_GB))
    rates = _claims_per_s(bench, teams)

    fillers = _managers(bench, count, turns, SMALL_POOL_GB, server.new_database())
    fills = {"ours": [_fill(fillers, f"{sites.SECTION}#p{turn}") for turn in range(turns)]}
    if peers := teams.get("placement"):
        fills["placement"] = [_fill(peers, peers[0].call("add_pool", SMALL_POOL_GB)) for _ in range(turns)]
    worst = {name: max(each, key=lambda gb: abs(gb - SMALL_POOL_GB)) for name, each in fills.items()}
    rate, fill = "Claims a second on one pool", f"Accepted on a {SMALL_POOL_GB} GB pool, worst of {turns} fills"
    rate_bar, fill_bar = (f"{rate}, PostgreSQL", f"{count} processes"), (_PANEL, f"{count} on PostgreSQL")
    return [
        Row(rate, "", rates["ours"], Goal.AT_LEAST_TIMES, 20, "Placement", rates.get("placement"), rate_bar),
        Row(fill, "GB", worst["ours"], Goal.EXACTLY, SMALL_POOL_GB, "Placement", worst.get("placement"), fill_bar),
    ], {"accepted_gb": fills}


def _managers(bench: Bench, count: int, pools: int, pool_gb: int, url: str | None = None) -> list[Worker]:
    config = sites.empty(bench.folder(), pools, pool_gb, url)
    return [bench.start("ours:Manager", config=config) for _ in range(count)]


def _aim(team: Sequence[Worker], pool: str) -> None:
    for worker in team:
        worker.call("aim_at", pool)


def _fill(team: Sequence[Worker], pool: str) -> int:
    """The GB that callers were told they had, which the books must show too."""
    _aim(team, pool)
    accepted_gb = VOLUME_GB * at_once(team, "claim", most=_TRIES)[0]
    if (booked_gb := team[0].call("claimed_gb")) != accepted_gb:
        raise RuntimeError(f"{accepted_gb} GB were accepted on {pool}, and the books have {booked_gb}")
    return accepted_gb


def _claims_per_s(bench: Bench, teams: dict[str, list[Worker]]) -> dict[str, float]:
    for team in teams.values():
        for worker in team:
            worker.warm_up("claim")
    turns = [
        {name: at_once(team, "claim", 2 * bench.scale.turn_s) for name, team in teams.items()}
        for _ in range(bench.scale.turns)
    ]
    return {name: sum(turn[name][0] for turn in turns) / sum(turn[name][1] for turn in turns) for name in teams}
