"""Sizes. GB means GiB everywhere; inside, every size is a whole number of bytes."""

import math
import re
from decimal import Decimal
from fractions import Fraction
from numbers import Real

from capacity.errors import InvalidRequest

MIB = 1 << 20
GIB = 1 << 30
HOUR_US = 3600 * 10**6
DAY_US = 24 * HOUR_US
MAX_VOLUME_BYTES = 1 << 50
# Leaves the ledger's 64-bit totals room for sums.
MAX_POOL_BYTES = 1 << 61

_SIZE = re.compile(r"([0-9]{1,20}(?:\.[0-9]{0,20})?|\.[0-9]{1,20})\s*(?:([MGTP])(?:I?B|I)?)?", re.IGNORECASE)
_UNITS = {"M": MIB, "G": GIB, "T": 1 << 40, "P": 1 << 50}


def exact(value: object) -> Fraction | None:
    """A finite number as a fraction, or None for anything else, booleans and text included."""
    if isinstance(value, bool) or not isinstance(value, Real | Decimal):
        return None
    try:
        return Fraction(value if isinstance(value, int | Fraction) else float(value))
    except (ValueError, OverflowError):
        return None


def volume_bytes(size_gb: object) -> int:
    """The bytes of a requested size."""
    size = exact(size_gb)
    if size is None or size <= 0:
        raise InvalidRequest(f"a size must be a number of GB above 0, not {size_gb!r:.40}")
    size_bytes = -(-size.numerator * GIB // size.denominator)
    if size_bytes > MAX_VOLUME_BYTES:
        raise InvalidRequest(f"a volume can be at most {show_gb(MAX_VOLUME_BYTES)} GB")
    return size_bytes


def parse_gb(text: str) -> float:
    """The GB in a size as people type it: 10, 0.5, 512M, 1T, 2GiB."""
    match = _SIZE.fullmatch(text.strip())
    if not match:
        raise InvalidRequest(f"{text!r:.40} is not a size: write it like 10 (GB), 512M or 1T")
    return math.ceil(Fraction(match[1]) * _UNITS[(match[2] or "G").upper()]) / GIB


def round_up(size_bytes: int, step_bytes: int) -> int:
    return -(-size_bytes // step_bytes) * step_bytes


def to_gb(size_bytes: int) -> float:
    """GB, as an int where it is whole."""
    whole, rest = divmod(size_bytes, GIB)
    return size_bytes / GIB if rest else whole


def show_gb(size_bytes: int) -> str:
    """GB for a message, fine enough to tell sizes 1 MiB apart."""
    return f"{size_bytes / GIB:.4f}".rstrip("0").rstrip(".")


def typed(size_bytes: int) -> str:
    """A size that fits when it is typed back, which one rounded to a few decimals might not."""
    return f"{to_gb(size_bytes):.12g} GB" if size_bytes % (GIB // 8) == 0 else f"{size_bytes // MIB}M"


def show_age(seconds: float) -> str:
    whole = max(0, int(seconds))
    steps = ((86400, "d"), (3600, "h"), (60, "min"))
    return next((f"{whole // step} {unit} ago" for step, unit in steps if whole >= 2 * step), f"{whole} s ago")
