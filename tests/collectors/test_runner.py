import subprocess
import sys
import threading
import time

import mock
import pytest

from capacity.collectors import BaseCollector, Load, runner
from capacity.errors import ConfigError
from tests.collectors.conftest import until, write_config

FAST = {"interval": 0.02}


class Busy(BaseCollector):
    """Measures `busy` as whatever the manager's `refresh` returns."""

    def metrics(self):
        return ["busy"]

    def collect(self):
        return {"busy": self.upkeep.refresh()}


class AlsoBusy(Busy):
    pass


class Steady(BaseCollector):
    def metrics(self):
        return ["steady"]

    def collect(self):
        return {"steady": Load(pools={"a": 1})}


BUSY, ALSO_BUSY, STEADY = (f"{__name__}.{kind.__name__}" for kind in (Busy, AlsoBusy, Steady))


class Work:
    """Counts its calls, which give `outcome` or raise it."""

    def __init__(self, outcome=None):
        self.calls = 0
        self.outcome = outcome
        self.may_end = threading.Event()
        self.may_end.set()

    def __call__(self):
        self.calls += 1
        self.may_end.wait(60)
        if isinstance(self.outcome, BaseException):
            raise self.outcome
        return self.outcome


@pytest.fixture
def hung(collectors):
    work = Work(Load(pools={"a": 7}))
    work.may_end.clear()
    yield work
    work.may_end.set()


def test_the_first_round_runs_at_start_and_does_not_block_it(collectors, hung):
    reconcile = Work()
    collectors({"capacity": {"interval": 3600}}, refresh=hung, reconcile=reconcile).start()
    until(lambda: (hung.calls, reconcile.calls) == (1, 1))


def test_each_collector_keeps_its_own_interval(collectors):
    refresh, reconcile = Work(Load()), Work()
    collectors({"capacity": {"interval": 3600}, BUSY: FAST}, refresh, reconcile).start()
    until(lambda: refresh.calls > 5)
    assert reconcile.calls == 1


def test_a_hung_report_neither_delays_reconcile_nor_piles_up(collectors, hung):
    reconcile = Work()
    collectors({"capacity": FAST}, hung, reconcile).start()
    until(lambda: reconcile.calls > 5)
    assert hung.calls == 1
    hung.may_end.set()
    until(lambda: hung.calls > 1)


@pytest.mark.parametrize("error", [RuntimeError("no route"), SystemExit("no route")])
def test_a_job_that_fails_is_logged_and_runs_again(collectors, caplog, error):
    reconcile = Work(error)
    collectors({"capacity": FAST}, reconcile=reconcile).start()
    until(lambda: reconcile.calls > 2)
    assert f"collector capacity/reconcile failed: {type(error).__name__}: no route" in caplog.text


def test_closing_ends_every_thread_and_nothing_starts_after_it(collectors):
    before, refresh = set(threading.enumerate()), Work(Load())
    running = collectors({BUSY: FAST}, refresh)
    running.start()
    running.start()
    until(lambda: refresh.calls > 2)
    running.close()
    calls = refresh.calls
    running.start()
    running.loads(["busy"])
    assert set(threading.enumerate()) <= before
    assert refresh.calls == calls


@pytest.mark.parametrize("ending", ["running.close()", ""])
def test_a_hung_collector_does_not_keep_the_process_alive(tmp_path, ending):
    script = f"""
import sys, threading
from capacity import config
from capacity.collectors import runner
runner.CLOSE_S = 0.05
running = runner.Collectors(config.load(sys.argv[1]), runner.Upkeep(threading.Event().wait, list))
running.start()
{ending}
"""
    path = write_config(tmp_path, {"capacity": FAST})
    assert subprocess.run([sys.executable, "-c", script, path], timeout=60).returncode == 0


def test_a_one_off_plan_collects_only_what_it_needs(collectors):
    refresh, reconcile = Work(Load(pools={"a": 7})), Work()
    idle = collectors({"capacity": {}, BUSY: {}, STEADY: {}}, refresh, reconcile)
    assert idle.loads(["provisioned", "allocated"]) == {}
    assert idle.loads(["provisioned", "steady"]) == {"steady": Load(pools={"a": 1})}
    assert refresh.calls == 0
    assert idle.loads(["busy"]) == {"busy": Load(pools={"a": 7})}
    refresh.outcome = Load(pools={"a": 8})
    assert idle.loads(["busy"]) == {"busy": Load(pools={"a": 8})}
    assert (refresh.calls, reconcile.calls) == (2, 0)


def test_once_started_planning_reads_the_cache(collectors):
    refresh = Work(Load(pools={"a": 7}))
    running = collectors({BUSY: {"interval": 3600}}, refresh)
    running.start()
    assert [running.loads(["busy"])["busy"].pools for _ in range(3)] == [{"a": 7}] * 3
    assert refresh.calls == 1


@pytest.mark.parametrize("started", [False, True])
def test_a_hung_collector_is_named_and_the_others_answer(collectors, hung, started):
    both = collectors({BUSY: {}, STEADY: {}}, hung)
    if started:
        both.start()
    assert both.loads(["steady"])["steady"].pools == {"a": 1}
    for _ in range(2):
        assert both.loads(["busy"], timeout_s=0.05)["busy"] == Load(
            problem=f"collector {BUSY} has not answered in time"
        )
    until(lambda: hung.calls)
    assert hung.calls == 1


def test_the_last_figures_bridge_a_failure_until_they_are_stale(collectors):
    refresh = Work(Load(pools={"a": 7}))
    idle = collectors({BUSY: {"interval": 60}}, refresh)
    idle.loads(["busy"])
    refresh.outcome = OSError("unreachable")
    assert idle.loads(["busy"])["busy"].pools == {"a": 7}
    with mock.patch.object(runner, "time", monotonic=lambda: time.monotonic() + 181):
        stale = idle.loads(["busy"])["busy"]
    assert not stale.pools
    assert "stale" in stale.problem and "OSError: unreachable" in stale.problem


def test_a_collector_that_returns_something_else_is_named(collectors):
    load = collectors({BUSY: {}}, Work({"a": 7})).loads(["busy"])["busy"]
    assert load == Load(problem=f"collector {BUSY} returned no Load for it")


def test_a_metric_that_nothing_measures_is_named_with_its_likeliest_spelling(collectors):
    idle = collectors({BUSY: {}})
    idle.check(["provisioned", "busy"])
    assert idle.loads(["bussy"])["bussy"].problem == "no enabled collector measures it; did you mean busy?"
    with pytest.raises(ConfigError, match=r"\[rebalance\] metrics: provisoned: .* did you mean provisioned\?"):
        idle.check(["provisoned"])


def test_two_collectors_may_not_measure_the_same_metric(collectors):
    with pytest.raises(ConfigError, match=rf"\[collector:{ALSO_BUSY}\] measures busy, as {BUSY} does"):
        collectors({BUSY: {}, ALSO_BUSY: {}})
