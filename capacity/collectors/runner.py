"""Runs the enabled collectors, and keeps what they measured."""

import logging
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from capacity import plugins
from capacity.collectors.base import BaseCollector, Upkeep
from capacity.config.values import Config
from capacity.errors import ConfigError, describe
from capacity.model.load import SPACE_METRICS, Load

LOG = logging.getLogger(__name__)

#: One or two failed rounds are bridged by the last good one.
STALE_INTERVALS = 3
WAIT_S = 30.0
CLOSE_S = 2.0


class _Result(NamedTuple):
    value: Any
    at_s: float


class _Job:
    """Work that never runs twice at once.

    It gets a daemon thread: a pool's threads are joined at exit, and a hung call would hold one for good.
    """

    def __init__(self, name: str, work: Callable[[], object], interval_s: float) -> None:
        self.name = name
        self.interval_s = interval_s
        self.result: _Result | None = None
        self.error: str | None = None
        self._work = work
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None
        self._began_s = 0.0

    @property
    def running(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    def launch(self) -> None:
        with self._lock:
            if self.running:
                LOG.warning("collector %s is still at work after %.0f s", self.name, time.monotonic() - self._began_s)
                return
            thread = threading.Thread(target=self._run, name=f"collector {self.name}", daemon=True)
            self._began_s = time.monotonic()
            thread.start()
            self._thread = thread

    def wait(self, limit_s: float, since_s: float | None = None) -> None:
        """Wait for the round under way. The limit counts from its start, so a hung one is waited for only once."""
        if self._thread is not None:
            self._thread.join((since_s or self._began_s) + limit_s - time.monotonic())

    def _run(self) -> None:
        try:
            self.result = _Result(self._work(), time.monotonic())
            self.error = None
        except (Exception, SystemExit) as error:
            self.error = describe(error)
            LOG.warning("collector %s failed: %s", self.name, self.error)


class Collectors:
    """Thread-safe. Making one checks the collectors' options, and starts nothing."""

    def __init__(self, config: Config, upkeep: Upkeep) -> None:
        self._config = config
        self._jobs: list[_Job] = []
        self._sources: dict[str, _Job] = {}
        self._lock = threading.Lock()
        self._timer: threading.Thread | None = None
        self._closed = threading.Event()
        for name, (kind, section) in config.collectors.items():
            try:
                self._add(kind(name, section, upkeep), section.interval)
            except Exception as error:
                raise ConfigError(f"{config.path}: [collector:{name}] {describe(error)}") from error

    @classmethod
    def check_config(cls, config: Config) -> None:
        """Raise `ConfigError` for a collector's options, or for a metric of the rebalancer that none measures."""
        cls(config, Upkeep(list, list)).check(config.conf.rebalance.metrics or ())

    def check(self, metrics: Iterable[str]) -> None:
        """Raise `ConfigError` for a metric that no enabled collector measures."""
        for metric in metrics:
            if metric not in SPACE_METRICS and metric not in self._sources:
                raise ConfigError(f"{self._config.place('rebalance', 'metrics')}: {metric}: {self._unknown(metric)}")

    def start(self) -> None:
        """Run every job now, without waiting for it, and again at each of its intervals."""
        with self._lock:
            if self._timer is not None or self._closed.is_set():
                return
            for job in self._jobs:
                job.launch()
            self._timer = threading.Thread(target=self._keep_launching, name="collectors", daemon=True)
            self._timer.start()

    def close(self) -> None:
        """Start no more jobs, and give those under way a moment to end."""
        with self._lock:
            if self._closed.is_set():
                return
            self._closed.set()
            if self._timer is not None:
                self._timer.join()
        now_s = time.monotonic()
        for job in self._jobs:
            job.wait(CLOSE_S, now_s)

    def loads(self, metrics: Iterable[str], timeout_s: float = WAIT_S) -> dict[str, Load]:
        """The measured ones among these metrics. One that has no fresh figures comes with its `problem`.

        Unless started, this runs the collectors concerned. If started, it waits only for a first round.
        """
        measured = [metric for metric in metrics if metric not in SPACE_METRICS]
        jobs = {self._sources[metric] for metric in measured if metric in self._sources}
        with self._lock:
            on_demand = self._timer is None and not self._closed.is_set()
            if on_demand:
                for job in jobs:
                    job.launch()
        for job in jobs:
            if on_demand or (job.result is None and job.error is None):
                job.wait(timeout_s)
        return {metric: self._cached(metric) for metric in measured}

    def _keep_launching(self) -> None:
        """By the monotonic clock: a scheduler that goes by the time of day stops when that is set back."""
        due_s = {job: time.monotonic() + job.interval_s for job in self._jobs}
        while due_s:
            job = min(due_s, key=due_s.__getitem__)
            if self._closed.wait(max(0, due_s[job] - time.monotonic())):
                return
            due_s[job] = time.monotonic() + job.interval_s
            try:
                job.launch()
            except Exception as error:
                LOG.warning("collector %s was not started: %s", job.name, describe(error))

    def _add(self, collector: BaseCollector, interval_s: float) -> None:
        job = _Job(collector.name, collector.collect, interval_s)
        self._jobs.append(job)
        self._jobs += [_Job(f"{job.name}/{name}", work, interval_s) for name, work in collector.side_jobs().items()]
        for metric in collector.metrics():
            if metric in SPACE_METRICS:
                raise ConfigError(f"can't measure {metric}, which comes from the pools' reports")
            if metric in self._sources:
                raise ConfigError(f"measures {metric}, as {self._sources[metric].name} does: only one of them may")
            self._sources[metric] = job

    def _cached(self, metric: str) -> Load:
        job = self._sources.get(metric)
        if job is None:
            return Load(problem=self._unknown(metric))
        result = job.result
        cause = f"collector {job.name} " + (f"failed: {job.error}" if job.error else "has not answered in time")
        if result is None:
            return Load(problem=cause)
        if (age_s := time.monotonic() - result.at_s) > STALE_INTERVALS * job.interval_s:
            return Load(problem=f"the last figures are stale ({age_s:.0f} s old), and {cause}")
        load = result.value.get(metric) if isinstance(result.value, Mapping) else None
        return load if isinstance(load, Load) else Load(problem=f"collector {job.name} returned no Load for it")

    def _unknown(self, metric: str) -> str:
        return "no enabled collector measures it" + plugins.did_you_mean(metric, [*SPACE_METRICS, *self._sources])
