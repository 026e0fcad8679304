"""The metrics of the service's requests, decisions and processes, over all of its workers."""

import functools
import math
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from itertools import accumulate

from prometheus_client import ProcessCollector
from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from capacity.api.tally import Key, Tally
from capacity.errors import NoValidPool, QuotaExceeded

_LATENCIES_S = (0.005, 0.025, 0.1, 0.25, 1, 2.5, 10, 60, math.inf)
_BUCKETS = {floatToGoString(bound_s): bound_s for bound_s in _LATENCIES_S}  # type: ignore[no-untyped-call]
_REFUSALS = (NoValidPool.code, QuotaExceeded.code)
_OUTCOMES = ("placed", "refused", "quota", "retried")

Totals = Mapping[Key, float]


class Counters(Collector):
    def __init__(self, tally: Tally, worker: int, decision_counts: Callable[[], Mapping[str, int]]) -> None:
        self._tally = tally
        self._writer = tally.writer(worker)
        self._decision_counts = decision_counts
        self._shared = Counter[str]()
        self._lock = threading.Lock()

    def observe(self, method: str, route: str, status: int, took_s: float, error_code: str | None) -> None:
        bucket = next(name for name, bound_s in _BUCKETS.items() if took_s <= bound_s)
        self._writer.add(("requests", method, route, str(status)))
        self._writer.add(("bucket", method, route, bucket))
        self._writer.add(("seconds", method, route), took_s)
        if error_code in _REFUSALS:
            self._writer.add(("refusals", error_code))
        self.share_decisions()

    def share_decisions(self) -> None:
        """Add to the tally what this worker's manager has counted since the last time."""
        with self._lock:
            counts = Counter(self._decision_counts())
            for outcome, more in (counts - self._shared).items():
                self._writer.add(("decisions", outcome), more)
            self._shared = counts

    def collect(self) -> Iterator[Metric]:
        self.share_decisions()
        totals = self._tally.totals()
        yield from _decisions(totals)
        yield from _requests(totals)
        yield from _processes(self._tally)


def _of_kind(kind: str, totals: Totals) -> list[tuple[Key, float]]:
    return sorted((key[1:], value) for key, value in totals.items() if key[0] == kind)


def _decisions(totals: Totals) -> Iterator[Metric]:
    decisions = CounterMetricFamily("capacity_decisions", "This service's scheduling passes.", labels=["outcome"])
    for outcome in _OUTCOMES:
        decisions.add_metric([outcome], totals.get(("decisions", outcome), 0))
    yield decisions
    yield CounterMetricFamily(
        "capacity_reschedules", "Passes that followed a backend's failure.", totals.get(("decisions", "rescheduled"), 0)
    )
    refusals = CounterMetricFamily(
        "capacity_refusals", "Creates, extends and moves that were refused.", labels=["reason"]
    )
    for reason in _REFUSALS:
        refusals.add_metric([reason], totals.get(("refusals", reason), 0))
    yield refusals


def _requests(totals: Totals) -> Iterator[Metric]:
    requests = CounterMetricFamily(
        "capacity_http_requests", "Requests that were answered.", labels=["method", "route", "code"]
    )
    for labels, count in _of_kind("requests", totals):
        requests.add_metric(labels, count)
    yield requests
    durations = HistogramMetricFamily(
        "capacity_http_request_duration_seconds",
        "The time to answer, which for a create, extend or delete is the whole operation's.",
        labels=["method", "route"],
    )
    for labels, sum_s in _of_kind("seconds", totals):
        counts = accumulate(totals.get(("bucket", *labels, bucket), 0) for bucket in _BUCKETS)
        durations.add_metric(labels, list(zip(_BUCKETS, counts, strict=True)), sum_s)
    yield durations


def _processes(tally: Tally) -> Iterator[Metric]:
    """Each worker's apart, since a sum of start times or of limits would mean nothing."""
    families: dict[str, Metric] = {}
    for worker in range(tally.workers):
        labels = {"worker": str(worker)} if tally.workers > 1 else {}
        for found in ProcessCollector(pid=functools.partial(tally.pid, worker), registry=None).collect():
            family = families.setdefault(found.name, Metric(found.name, found.documentation, found.type))
            for sample in found.samples:
                family.add_sample(sample.name, labels, sample.value)
    yield from families.values()
