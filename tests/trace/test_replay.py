import pytest

from capacity.trace.reader import list_decisions, show_decision
from capacity.trace.replay import replay
from capacity.trace.streams import NO_STATE
from tests.scheduler.pools import pool
from tests.trace.recorder import Recorder, rewrite


@pytest.fixture
def made(tmp_path):
    recorder = Recorder(tmp_path, [pool("a", 100), pool("b", 95), pool("c", 90)])
    return [recorder.create(10) for _ in range(5)]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"pool": "a"}, "it chose a, and now chooses b"),
        ({"leaders": [["b", 0.5]]}, "the leaders were"),
        ({"filtered": {"HostFilter": 1}}, "the filters excluded"),
    ],
)
def test_any_answer_that_differs_is_reported(tmp_path, made, change, message):
    rewrite(tmp_path, lambda records: records[2].update(change))
    result = replay([tmp_path])
    assert (result.same, result.different, result.differences[0].id) == (4, 1, made[1])
    assert message in result.differences[0].message


def test_the_answer_comes_from_the_recorded_inputs(tmp_path, made):
    rewrite(tmp_path, lambda records: records[0]["pools"]["c"].update(status="down"))
    assert replay([tmp_path]).different == 5
    assert "chooses a" in show_decision([tmp_path], made[2]).problem


@pytest.mark.parametrize(
    "damage",
    [
        lambda records: records.pop(3),
        lambda records: records.__setitem__(3, [1]),
        lambda records: records[3].pop("request"),
    ],
)
def test_decisions_after_a_lost_line_are_skipped_and_not_called_different(tmp_path, made, damage):
    rewrite(tmp_path, damage)
    result = replay([tmp_path])
    assert (result.same, result.different, result.skipped, result.missing_records) == (2, 0, {NO_STATE: 2}, 1)
    assert len(list_decisions([tmp_path])) == 4


def test_a_torn_last_line_is_counted(tmp_path, made):
    (path,) = tmp_path.iterdir()
    path.write_bytes(path.read_bytes()[:-30])
    result = replay([tmp_path])
    assert (result.decisions, result.same, result.damaged_lines) == (4, 4, 1)


def test_a_plugin_that_is_not_installed_here_is_named(tmp_path, made):
    rewrite(tmp_path, lambda records: records[1]["policy"].update(filters=["Theirs"]))
    result = replay([tmp_path])
    (reason,) = result.skipped
    assert result.same == 4
    assert "unknown filter 'Theirs'" in reason
