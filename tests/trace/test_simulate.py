import random

import pytest

from capacity import config
from capacity.trace.simulate import simulate
from tests.scheduler.pools import down, pool
from tests.trace.recorder import Recorder


@pytest.fixture
def trace(tmp_path):
    return tmp_path / "trace"


@pytest.fixture
def under(tmp_path, trace):
    def run(default="", a="", b=""):
        path = tmp_path / "other.conf"
        sections = (f"[{name}]\nvolume_driver = simulated\n{lines}\n" for name, lines in (("a", a), ("b", b)))
        path.write_text(f"[DEFAULT]\nenabled_backends = a, b\n{default}\n{''.join(sections)}")
        return simulate([trace], config.load(path))

    return run


def two(**settings):
    return [pool(name, volume_backend_name=name, **settings) for name in "ab"]


def claimed(result):
    return [each.simulated_claimed_gb for each in result.pools]


PACK = "default_policy = pack"


def test_the_same_configuration_reproduces_the_record(trace, under):
    recorder, chance = Recorder(trace, two(), max_file_bytes=5000, max_files=99), random.Random(1)
    for number in range(200):
        recorder.create(chance.randint(1, 40), f"v{number}")
        if recorder.volumes and chance.random() < 0.6:
            recorder.delete(chance.choice(list(recorder.volumes)))
    result = under()
    assert (result.requests, result.changed, result.skipped) == (200, 0, {})
    assert result.recorded == result.simulated
    assert result.recorded.refused > 10
    assert claimed(result) == [each.claimed_bytes >> 30 for each in recorder.scheduler.pools.values()]


@pytest.mark.parametrize(
    ("lines", "settings"),
    [
        ("max_over_subscription_ratio = 1.5", {"ratio": 1.5}),
        ("reserved_percentage = 30", {"reserve": 30}),
        ("total_capacity_gb = 60", {"cap_gb": 60}),
        ("max_volumes = 3", {"max_volumes": 3}),
    ],
)
@pytest.mark.parametrize("shared", [{"thin": True}, {"thin": True, "store": 1}, {"cap_gb": 80}])
def test_a_simulation_ends_as_a_real_run_under_those_settings_does(tmp_path, trace, under, lines, settings, shared):
    recorded, real = Recorder(trace, two(**shared)), Recorder(tmp_path / "real", two(**shared | settings))
    chance, refused = random.Random(2), 0
    for number in range(80):
        size_gb = chance.randint(1, 30)
        for recorder in (recorded, real):
            recorder.create(size_gb, f"v{number}")
        refused += f"v{number}" not in real.volumes
        if recorded.volumes and chance.random() < 0.6:
            doomed = chance.choice(list(recorded.volumes))
            for recorder in (recorded, real):
                if doomed in recorder.volumes:
                    recorder.delete(doomed)
    if "cap_gb" in shared and "cap_gb" not in settings:
        lines += "\ntotal_capacity_gb = 80"
    result = under(a=lines, b=lines)
    assert result.simulated.refused == refused
    assert claimed(result) == [each.claimed_bytes >> 30 for each in real.scheduler.pools.values()]


def test_packing_fits_what_spreading_refused_at_the_cost_of_balance(trace, under):
    recorder = Recorder(trace, two())
    for number, size_gb in enumerate([30, 30, 80]):
        recorder.create(size_gb, f"v{number}")
    result = under(PACK)
    assert (result.recorded.refused, result.recorded.refused_gb, result.simulated.refused) == (1, 80, 0)
    assert (claimed(result), result.changed) == ([60, 80], 2)
    assert (result.recorded.end_deviation, result.simulated.end_deviation) == (0, 10)


def test_a_delete_frees_the_simulated_pool(trace, under):
    recorder = Recorder(trace, two())
    recorder.create(30, "v0")
    recorder.create(20, record={"operation": "claim", "claim_id": "c1"})
    recorder.writer.event("use", claim_id="c1", volume_id="v1")
    recorder.volumes["v1"] = recorder.volumes.pop(None)
    recorder.delete("v1")
    assert claimed(under(PACK)) == [30, 0]


@pytest.mark.parametrize(("size_gb", "refused", "end"), [(50, 0, [100, 0]), (51, 1, [80, 0])])
def test_an_extend_needs_room_on_the_simulated_pool(trace, under, size_gb, refused, end):
    recorder = Recorder(trace, two())
    recorder.create(50, "v0")
    recorder.create(30, "v1")
    recorder.extend("v1", size_gb)
    result = under(PACK)
    assert (result.refused_extends, claimed(result)) == (refused, end)
    assert (under().refused_extends, claimed(under())) == (0, [50, size_gb])


def test_a_move_is_followed_where_it_fits(trace, under):
    recorder = Recorder(trace, two())
    recorder.create(50, "v0")
    recorder.move("v0", "b")
    assert claimed(under(PACK)) == [0, 50]
    result = under(b="total_capacity_gb = 40")
    assert (result.refused_moves, claimed(result)) == (1, [50, 0])


def test_affinity_follows_the_simulated_volume(trace, under):
    recorder = Recorder(trace, two())
    recorder.create(10, "v0")
    recorder.create(10, "v1")
    recorder.create(5, "with", together_on=("b",), record={"same_pool_as": ["v1"]})
    recorder.create(1, "apart", apart_from=("b",), record={"different_pool_from": ["v1"]})
    assert claimed(under(PACK)) == [25, 1]


def test_a_rescheduled_create_counts_once(trace, under):
    recorder = Recorder(trace, two())
    recorder.fail(recorder.create(10, "v0"), "v0")
    recorder.create(10, "v0", excluded=("a",), record={"attempt": 2})
    result = under(PACK)
    assert (result.requests, claimed(result)) == (1, [0, 10])


def test_outages_and_volumes_older_than_the_trace_stay_as_recorded(tmp_path, trace, under):
    earlier = Recorder(tmp_path / "lost", two())
    earlier.create(60, "old")
    recorder = Recorder(trace, earlier.scheduler.pools.values())
    recorder.volumes = earlier.volumes
    recorder.create(30, "v0")
    recorder.put([down("c")])
    recorder.create(20, "v1")
    recorder.delete("old")
    assert claimed(under(PACK)) == [30, 20, 0]
