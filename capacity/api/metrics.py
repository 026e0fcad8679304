"""/metrics. A label is a pool's or an agent's name, one of the largest tenants, or one of a fixed set."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import UTC, datetime

import prometheus_client as prometheus
from falcon import Response
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from capacity.api.counters import Counters
from capacity.api.wire import Request
from capacity.auth.rules import Rule
from capacity.manager import VolumeManager
from capacity.manager.browser import Tenants
from capacity.model import Agent, Forecast, Pool, PoolStatus, Quota, Work
from capacity.model.states import LEASED, REMOVING
from capacity.units import GIB

#: Callers can make any number of tenants, and must not make any number of series.
MAX_TENANTS = 50

_SIZES: Mapping[str, tuple[Callable[[Pool], float], str]] = {
    "size": (lambda pool: pool.total_gb, "The pool's total size."),
    "limit": (lambda pool: pool.limit_gb, "The most that may be provisioned."),
    "provisioned": (lambda pool: pool.provisioned_gb, "The nominal sizes of everything in the pool, ours or not."),
    "allocated": (lambda pool: pool.allocated_gb, "The physical space that is taken."),
    "available": (lambda pool: pool.available_gb, "What the backend can still guarantee."),
    "claimed": (lambda pool: pool.claimed_gb, "The sum of our claims, finished or in flight."),
    "room": (lambda pool: pool.room_gb, "The largest volume that the pool would take now."),
}


class Metrics:
    def __init__(self, manager: VolumeManager, counters: Counters) -> None:
        registry = self._registry = prometheus.CollectorRegistry()
        registry.register(_Gauges(manager))
        registry.register(counters)

    def on_get(self, req: Request, resp: Response) -> None:
        req.caller.require(Rule.METRICS)
        resp.data = prometheus.generate_latest(self._registry)
        resp.content_type = "text/plain; version=0.0.4; charset=utf-8"


class _Gauges(Collector):
    def __init__(self, manager: VolumeManager) -> None:
        self._manager = manager

    def collect(self) -> Iterator[Metric]:
        pools = self._manager.list_pools(wait=False)
        down = {pool.name for pool in pools if pool.reason}
        yield from _sizes(pools)
        yield from _conditions(pools)
        yield from _forecasts([each for each in self._manager.forecast(wait=False) if each.pool not in down])
        yield from _tenants(self._manager.browser.tenants(0, MAX_TENANTS))
        yield from _work(self._manager.list_work())
        yield from _agents(self._manager.list_agents())
        if self._manager.config.conf.transport_url:
            reached: dict[tuple[str, ...], float] = {(): self._manager.broker_fault() is None}
            yield _gauge("broker_up", "1 if this service reaches the message broker.", [], reached)


def _gauge(name: str, about: str, labels: Sequence[str], values: Mapping[tuple[str, ...], float]) -> Metric:
    family = GaugeMetricFamily(f"capacity_{name}", about, labels=labels)
    for key, value in values.items():
        family.add_metric(key, value)
    return family


def _sizes(pools: Sequence[Pool]) -> Iterator[Metric]:
    for name, (size_gb, about) in _SIZES.items():
        yield _gauge(f"pool_{name}_bytes", about, ["pool"], {(p.name,): size_gb(p) * GIB for p in pools})
    yield _gauge("pool_volumes", "Our volumes in the pool.", ["pool"], {(p.name,): p.volume_count for p in pools})
    for side in ("limit", "claimed"):
        yield _gauge(
            f"pool_resource_{side}",
            f"The {side} figure of each of count, iops and throughput that the pool declares.",
            ["pool", "resource"],
            {(p.name, name): budget[side] for p in pools for name, budget in p.resources.items()},
        )


def _conditions(pools: Sequence[Pool]) -> Iterator[Metric]:
    now = datetime.now(UTC)
    yield _gauge("pool_thin", "1 if the pool is thin.", ["pool"], {(p.name,): p.thin for p in pools})
    yield _gauge(
        "pool_state",
        "1 for the state that the pool is in.",
        ["pool", "state"],
        {(p.name, state.value): p.state is state for p in pools for state in PoolStatus},
    )
    yield _gauge(
        "pool_report_age_seconds",
        "The age of the pool's last figures. Absent if it has given none.",
        ["pool"],
        {(p.name,): max(0, (now - p.reported_at).total_seconds()) for p in pools if p.reported_at},
    )


def _forecasts(forecasts: Sequence[Forecast]) -> Iterator[Metric]:
    seconds: dict[tuple[str, ...], float] = {}
    for each in (each for each in forecasts if each.limited_by):
        bounds = {"earliest": each.earliest_days, "likely": each.days_until_full, "latest": each.latest_days}
        seconds |= {(each.pool, name): math.inf if days is None else days * 86400 for name, days in bounds.items()}
    about = "The forecast and its range. Absent where there is too little history, or no growth."
    yield _gauge("pool_until_full_seconds", about, ["pool", "bound"], seconds)
    rates: dict[tuple[str, ...], float] = {
        (f.pool, f.limited_by or "provisioned"): f.gb_per_day * GIB / 86400
        for f in forecasts
        if f.gb_per_day is not None
    }
    yield _gauge("pool_growth_bytes_per_second", "Of what will run out first.", ["pool", "limited_by"], rates)


def _tenants(tenants: Tenants) -> Iterator[Metric]:
    figures: Mapping[str, tuple[Callable[[Quota], float | None], str]] = {
        "claimed_bytes": (lambda q: q.claimed_gb * GIB, "The sizes of its volumes and snapshots."),
        "limit_bytes": (lambda q: None if q.limit_gb is None else q.limit_gb * GIB, "Its quota, if it has one."),
        "volumes": (lambda q: q.claimed_volumes, "Its volumes."),
        "snapshots": (lambda q: q.claimed_snapshots, "Its snapshots."),
    }
    for name, (figure, about) in figures.items():
        values: dict[tuple[str, ...], float] = {(q.tenant,): n for q in tenants.page if (n := figure(q)) is not None}
        yield _gauge(f"tenant_{name}", f"{about} Only for the {MAX_TENANTS} largest tenants.", ["tenant"], values)
    yield _gauge("tenants", "Those that have a quota, or have ever claimed.", [], {(): tenants.number})
    yield _gauge("tenants_claimed_bytes", "What all of them have claimed.", [], {(): tenants.claimed_gb * GIB})


def _agents(agents: Sequence[Agent]) -> Iterator[Metric]:
    about: dict[tuple[str, ...], float] = {(a.id, a.host, a.machine, a.version): 1 for a in agents}
    yield _gauge("agent_info", "1, with its machine and version.", ["agent", "host", "machine", "version"], about)
    yield _gauge(
        "agent_up", "1 if it can be called.", ["agent", "host"], {(a.id, a.host): a.state == "up" for a in agents}
    )
    yield _gauge(
        "agent_heartbeat_age_seconds",
        "The age of its last heartbeat.",
        ["agent", "host"],
        {(a.id, a.host): a.heartbeat_age_s for a in agents},
    )
    yield _gauge(
        "agent_backend_up",
        "1 if it can be called, and can use that backend.",
        ["agent", "host", "backend"],
        {(a.id, a.host, name): a.state == "up" and name not in a.faults for a in agents for name in a.backends},
    )


def _work(work: Sequence[Work]) -> Iterator[Metric]:
    def by_state(some: Sequence[Work]) -> dict[tuple[str, ...], float]:
        return {(state.value,): sum(each.state == state for each in some) for state in LEASED}

    overdue = [each for each in work if each.overdue]
    stuck = [each for each in overdue if each.state in REMOVING]
    yield _gauge("work", "Unused claims, and operations that haven't ended.", ["state"], by_state(work))
    yield _gauge("work_overdue", "Those whose lease has run out.", ["state"], by_state(overdue))
    yield _gauge("stuck_cleanups", "Copies that should be gone, and wait for reconcile.", [], {(): len(stuck)})
    yield _gauge("stuck_cleanup_bytes", "The space that they hold.", [], {(): sum(s.size_gb for s in stuck) * GIB})
