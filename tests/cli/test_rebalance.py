import errno
import json

import mock
import pytest

from tests.cli.shell import row
from tests.support.site import claimed


@pytest.fixture
def manager(shell):
    manager = shell.site.start(a=1, b=1)
    for _ in range(6):
        manager.create_volume(0.125, pools="a")
    return manager


def test_a_plan_shows_moves_and_bars_and_moves_nothing(shell, manager):
    shown = shell.text("rebalance plan")
    assert shown.startswith("3 moves, 384 MB in all, would even out the pools.")
    assert "0.375 before, 0.000 after, threshold 0.1" in shown
    assert row(shown, "75%") == ["a", "#########...", "75%", "####........", "38%"]
    assert claimed(manager) == {"a": 0.75, "b": 0}


@pytest.mark.parametrize("bound", ["--max-moves 1", "--max-gb 200M"])
def test_a_plan_can_be_bounded(shell, manager, bound):
    plan = shell.json(f"rebalance plan {bound}")
    assert (len(plan["moves"]), plan["total_gb"], plan["balanced"]) == (1, 0.125, False)
    assert plan["notes"][0] in shell.text(f"rebalance plan {bound}")
    assert len(shell.json(f"rebalance apply {bound}")) == 1


def test_a_saved_plan_can_be_applied_twice(shell, manager):
    shell.text("rebalance plan --max-moves 1 --save plan.json")
    assert shell.json("rebalance plan --save plan.json") == json.loads((shell.site.folder / "plan.json").read_text())
    for outcome in ("moved", "skipped"):
        assert [each["outcome"] for each in shell.json("rebalance apply plan.json")] == [outcome] * 3
    assert claimed(manager) == {"a": 0.375, "b": 0.375}
    assert shell.text("rebalance apply") == "Nothing to move.\n"


def test_save_overwrites_nothing_but_a_plan(shell, manager):
    before = shell.site.path.read_text()
    assert "is not a plan" in shell.error("rebalance plan --save capacity.conf", status=2)
    assert shell.site.path.read_text() == before


def test_apply_fails_for_a_volume_left_behind_but_not_for_one_that_is_gone(shell, manager):
    first = shell.json("rebalance plan --save plan.json")["moves"][0]["volume_id"]
    manager.attach_volume(first, "vm")
    assert shell.json("rebalance apply plan.json", status=1)[0]["outcome"] == "skipped"
    manager.detach_volume(first, "vm")
    manager.delete_volume(first)
    assert shell.json("rebalance apply plan.json")[0]["reason"] == "it no longer exists"


def test_apply_shows_its_results_though_a_source_is_no_longer_known(shell, manager):
    plan = shell.json("rebalance plan")
    plan["moves"][0]["source"] = "forgotten"
    (shell.site.folder / "plan.json").write_text(json.dumps(plan))
    assert [each["outcome"] for each in shell.json("rebalance apply plan.json")] == ["skipped", "moved", "moved"]


def test_a_save_that_fails_halfway_can_be_repeated(shell, manager):
    def fill_the_disk(_value, file):
        file.write('{"version"')
        raise OSError(errno.ENOSPC, "No space left on device")

    with mock.patch("capacity.cli.data.write", fill_the_disk):
        assert "No space left" in shell.error("rebalance plan --save plan.json", status=1)
    assert shell.json("rebalance plan --save plan.json") == json.loads((shell.site.folder / "plan.json").read_text())
