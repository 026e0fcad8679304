"""Times, states and bars as people read them."""

from collections.abc import Mapping
from datetime import datetime

from capacity.cli.screen import Screen, Styled
from capacity.wording import percent

NOTHING = "-"

_BAR_CELLS = 12
_COLOURS = {
    "green": ("up", "available", "placed", "moved", "passed", "done", "adopted"),
    "yellow": (
        "disabled",
        "skipped",
        "stopped",
        "refused",
        "quota",
        "warning",
        "creating",
        "attaching",
        "awaiting-transfer",
        "extending",
        "moving",
        "reverting",
        "deleting",
        "trashed",
    ),
    "red": ("down", "error", "failed", "NOT CHECKED"),
}


def when(time: datetime, zone: bool = True) -> str:
    return f"{time.astimezone():%Y-%m-%d %H:%M:%S{' %Z' if zone else ''}}"


def state(word: str) -> Styled:
    return Styled(str(word), next((colour for colour, words in _COLOURS.items() if word in words), ""))


def pairs(values: Mapping[str, object]) -> list[str]:
    return [f"{key}={value}" for key, value in sorted(values.items())]


def marks(screen: Screen) -> tuple[str, str, str]:
    """A bar's characters for what is taken, promised and free."""
    return ("\u2588", "\u2592", "\u00b7") if screen.draws_blocks else ("#", "=", ".")


def bar(screen: Screen, taken: float, promised: float = 0) -> Styled:
    """Two shares of 1, and the larger as a percentage. Only a full pool has a full bar."""
    share = max(taken, promised)
    solid, filled = (
        _BAR_CELLS if each >= 1 else min(round(each * _BAR_CELLS), _BAR_CELLS - 1) for each in (taken, share)
    )
    lengths = (solid, filled - solid, _BAR_CELLS - filled)
    drawn = "".join(mark * length for mark, length in zip(marks(screen), lengths, strict=True))
    return Styled(f"{drawn} {percent(share):>4}", "red" if share >= 0.9 else "yellow" if share >= 0.75 else "green")
