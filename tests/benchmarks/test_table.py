import pytest

from benchmarks import page, table, workloads
from benchmarks.environments import ROOT
from benchmarks.groups import GROUPS
from benchmarks.table import Goal, Row


@pytest.mark.parametrize(
    ("goal", "bound", "theirs", "meets", "misses"),
    [
        (Goal.FASTER, 80, 160, 2, 2.01),
        (Goal.AT_LEAST_TIMES, 10, 30, 300, 299),
        (Goal.WITHIN_TIMES, 1.5, 400, 600, 601),
        (Goal.UNDER, 150, None, 149.9, 150),
        (Goal.AT_MOST, 0.1, None, 0.1, 0.1001),
        (Goal.EXACTLY, 100, 400, 100, 110),
        (Goal.EXACTLY, 100, 400, 100, 90),
        (Goal.EXACTLY, 0, None, 0, 1),
    ],
)
def test_the_verdict_turns_at_the_target(goal, bound, theirs, meets, misses):
    verdicts = [Row("work", "ms", ours, goal, bound, "peer", theirs).verdict for ours in (meets, misses)]
    assert verdicts == ["met", "missed"]


def test_a_target_is_not_met_by_leaving_the_peer_out():
    assert Row("work", "ms", 1, Goal.FASTER, 80, "Placement").verdict == "not run"


def test_a_row_shows_both_figures_their_ratio_and_the_target():
    rows = [
        Row("claim", "ms", 1.234, Goal.FASTER, 80, "Placement", 1234),
        Row("list", "ms", 900, Goal.WITHIN_TIMES, 1.5, "imports", 450),
        Row("peak", "MB", 99.5, Goal.UNDER, 150),
        Row("rate", "", 65),
    ]
    assert table.markdown(rows).splitlines()[2:] == [
        "| claim | 1.23 ms | Placement: 1,234 ms | 1,000x faster | at least 80x faster | met |",
        "| list | 900 ms | imports: 450 ms | 2x | at most 1.5x | **missed** |",
        "| peak | 99.5 MB |  |  | under 150 MB | met |",
        "| rate | 65 |  |  |  |  |",
    ]


def test_a_run_replaces_the_old_figures_and_keeps_the_prose():
    text = "before\n<!-- a -->\nold\n<!-- /a -->\nafter"
    assert page.filled(text, {"a": "new"}) == "before\n<!-- a -->\n\nnew\n\n<!-- /a -->\nafter"
    with pytest.raises(ValueError, match="markers for b"):
        page.filled(text, {"b": "new"})


def test_the_docs_have_a_place_for_every_table():
    parts = {name: f"table of {name}" for name in [*GROUPS, "machine"]}
    text = page.filled((ROOT / "docs" / "benchmarks.md").read_text(), parts)
    assert all(part in text for part in parts.values())


def test_a_plan_is_judged_by_making_its_moves():
    layout = [[300, 200], [100]]
    assert workloads.outcome(layout, []) == {"moves": 0, "gb": 0, "deviation": 0.2}
    assert workloads.outcome(layout, [(0, 1, 200)]) == {"moves": 1, "gb": 200, "deviation": 0}
