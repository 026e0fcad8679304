"""A figure beside what it is compared with, and whether it meets its target."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum
from typing import Any


class Goal(Enum):
    """Each value words the target."""

    #: Their cost over ours.
    FASTER = "at least {}x faster"
    #: Ours over theirs, as is the next.
    AT_LEAST_TIMES = "at least {}x"
    WITHIN_TIMES = "at most {}x"
    #: These four look at our figure alone.
    UNDER = "under {}"
    AT_MOST = "at most {}"
    AT_LEAST = "at least {}"
    EXACTLY = "exactly {}"


_ABSOLUTE = (Goal.UNDER, Goal.AT_MOST, Goal.AT_LEAST, Goal.EXACTLY)


@dataclass(frozen=True)
class Row:
    work: str
    unit: str
    ours: float
    goal: Goal | None = None
    #: A factor, or a figure in the row's unit.
    bound: float = 0
    against: str = ""
    #: None where there is nothing to compare with, or the peer was left out.
    theirs: float | None = None
    #: The chart's panel and the label in it.
    chart: tuple[str, str] | None = None

    @property
    def ratio(self) -> float | None:
        if not (self.theirs and self.ours):
            return None
        return self.theirs / self.ours if self.goal is Goal.FASTER else self.ours / self.theirs

    @property
    def verdict(self) -> str:
        if self.goal is None:
            return ""
        if self.goal not in _ABSOLUTE and self.theirs is None:
            return "not run"
        return "met" if self._is_met(self.theirs or 0) else "missed"

    def _is_met(self, theirs: float) -> bool:
        return {
            Goal.FASTER: self.ours * self.bound <= theirs,
            Goal.AT_LEAST_TIMES: self.ours >= self.bound * theirs,
            Goal.WITHIN_TIMES: self.ours <= self.bound * theirs,
            Goal.UNDER: self.ours < self.bound,
            Goal.AT_MOST: self.ours <= self.bound,
            Goal.AT_LEAST: self.ours >= self.bound,
            Goal.EXACTLY: self.ours == self.bound,
        }[self.goal]

    def cells(self) -> list[str]:
        bound = self._with_unit(self.bound) if self.goal in _ABSOLUTE else number(self.bound)
        return [
            self.work,
            self._with_unit(self.ours),
            self.against if self.theirs is None else f"{self.against}: {self._with_unit(self.theirs)}",
            "" if self.ratio is None else f"{number(self.ratio)}x{' faster' if self.goal is Goal.FASTER else ''}",
            self.goal.value.format(bound) if self.goal else "",
            "**missed**" if self.verdict == "missed" else self.verdict,
        ]

    def _with_unit(self, value: float) -> str:
        return f"{number(value)} {self.unit}".strip()


#: A group's rows, and the raw figures behind them.
Result = tuple[list[Row], dict[str, Any]]


def number(value: float) -> str:
    """Three significant digits, or all before the point."""
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def markdown(rows: Iterable[Row]) -> str:
    head = ["Work", "capacity", "Compared with", "Ratio", "Target", "Result"]
    lines = [head, ["---", "---:", "---", "---:", "---", "---"], *(row.cells() for row in rows)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)
