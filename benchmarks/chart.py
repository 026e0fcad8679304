"""`python -m benchmarks.chart RESULTS.json PICTURE` draws a run, in the environment that has matplotlib."""

import json
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from benchmarks.table import number

_COLOURS = {"capacity": "#0072b2", "Cinder": "#e69f00", "Placement": "#cc79a7", "Watcher": "#8c8c8c"}
_COLUMNS = 2
_BAR = 0.38


def draw(results: dict[str, Any]) -> Figure:
    panels = defaultdict(list)
    for group in results["groups"].values():
        for row in group["rows"]:
            if row["chart"]:
                panels[row["chart"][0]].append(row)
    # Panels of a like height stand side by side.
    ordered = sorted(panels.items(), key=lambda panel: -len(panel[1]))
    lines = -(-len(ordered) // _COLUMNS)
    figure = Figure(figsize=(10, 2.4 * lines), layout="constrained")
    for at, (title, rows) in enumerate(ordered):
        _panel(figure.add_subplot(lines, _COLUMNS, at + 1), title, rows)
    keys = [Patch(color=colour, label=name) for name, colour in _COLOURS.items()]
    figure.legend(handles=keys, loc="outside upper center", ncols=len(keys), frameon=False)
    return figure


def _panel(axes: Any, title: str, rows: list[dict[str, Any]]) -> None:
    is_log = "log scale" in title
    for at, row in enumerate(rows):
        peer = next(name for name in _COLOURS if row["against"].startswith(name))
        for offset, name, value in ((-_BAR / 2, "capacity", row["ours"]), (_BAR / 2, peer, row["theirs"])):
            bar = axes.barh(at + offset, value, _BAR, color=_COLOURS[name], log=is_log)
            axes.bar_label(bar, [number(value)], padding=3, fontsize=8)
    values = [row[side] for row in rows for side in ("ours", "theirs")]
    axes.set_xlim((min(values) / 3, max(values) * 2.5) if is_log else (0, max(values) * 1.15))
    middle, reach = (len(rows) - 1) / 2, max(len(rows), 3) / 2
    axes.set_ylim(middle + reach, middle - reach)
    axes.set_yticks(range(len(rows)), [row["chart"][1] for row in rows])
    axes.set_title(title, loc="left", fontsize=10, fontweight="bold")
    axes.tick_params(labelsize=9, left=False)
    axes.spines[["top", "right"]].set_visible(False)


if __name__ == "__main__":
    # With fixed ids and no date, the same figures give the same file.
    matplotlib.rcParams.update({"svg.hashsalt": "capacity", "svg.fonttype": "none"})
    draw(json.loads(Path(sys.argv[1]).read_text())).savefig(sys.argv[2], metadata={"Date": None})
