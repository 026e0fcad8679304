"""Our side of each measurement, at sizes that say nothing of speed."""

import math

import mock
import pytest

from benchmarks import sites
from benchmarks.groups import GROUPS
from benchmarks.harness import Bench, Scale
from benchmarks.subjects import loopback
from benchmarks.subjects.base import Subject
from benchmarks.table import Goal

TINY = Scale(
    few_pools=4,
    pools=11,
    many_pools=12,
    volumes_each=5,
    clusters=1,
    operations=250,
    files=10,
    written_mb=4,
    mirrored_mb=4,
    moved_mb=4,
    images=2,
    sparse_gb=1,
    sparse_data_mb=4,
    clients=2,
    agents=2,
    idle_s=0.1,
    series=5,
    history_days=4,
    rivals=(2,),
    turns=1,
    turn_s=0.01,
)
ON_SERVERS = ("rbd", "postgresql", "service", "live-move", "hosts", "samples", "pages")


@pytest.fixture
def bench(tmp_path):
    with Bench(tmp_path, TINY, with_peers=False) as made:
        yield made


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.servers] if name in ON_SERVERS else []) for name in GROUPS]
)
def test_a_group_gives_figures_and_meets_its_exact_targets(bench, name):
    rows, raw = GROUPS[name][1](bench)
    if "skipped" in raw:
        pytest.skip(raw["skipped"])
    assert rows
    assert all(math.isfinite(row.ours) for row in rows)
    assert [row for row in rows if row.goal is Goal.EXACTLY and row.verdict != "met"] == []


def test_a_refusal_is_never_timed_as_a_claim(bench):
    worker = bench.start("ours:Manager", config=sites.empty(bench.folder(), pools=1, pool_gb=10))
    assert worker.repeat("claim", most=1)["accepted"] == 1
    with pytest.raises(RuntimeError, match="refused to claim"):
        worker.repeat("claim", most=1)


def test_a_step_pays_for_what_it_leaves_until_the_close():
    now_s = [0.0]

    class Trailing(Subject):
        def step(self):
            now_s[0] += 1

        def close(self):
            now_s[0] += 6

    with mock.patch("time.process_time", lambda: now_s[0]):
        subject = Trailing()
        subject.repeat("step", 60, 2)
        subject.forget()
        subject.repeat("step", 60, 3)
        assert subject.finish() == {"step": {"count": 3, "cpu_ms": 3000}}


def test_the_peers_guard_lets_only_loopback_through():
    # The hook is called as a plain function: no socket is made.
    loopback.refuse_outside("socket.connect", (None, ("127.0.0.1", 5432)))
    for event, arguments in [("socket.connect", (None, ("x.invalid", 80))), ("socket.getaddrinfo", ("x.invalid", 80))]:
        with pytest.raises(PermissionError, match="stays on loopback"):
            loopback.refuse_outside(event, arguments)
