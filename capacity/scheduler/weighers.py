"""The built-in weighers, one pool at a time. columns.py gives the same answers for all pools at once."""

from typing import Any

from capacity import accounting
from capacity.model import PoolState, Request
from capacity.scheduler.base import Weigher
from capacity.scheduler.expression import ExpressionError, compiled, evaluate
from capacity.scheduler.filters import stable_hash

_64_BITS = (1 << 64) - 1


class CapacityWeigher(Weigher):
    def weigh(self, pool: PoolState, request: Request) -> float:
        return accounting.room_bytes(pool)


class AllocatedCapacityWeigher(Weigher):
    def weigh(self, pool: PoolState, request: Request) -> float:
        return pool.claimed_bytes


class VolumeNumberWeigher(Weigher):
    def weigh(self, pool: PoolState, request: Request) -> float:
        return pool.volume_count


class GoodnessWeigher(Weigher):
    def weigh(self, pool: PoolState, request: Request) -> float:
        return goodness(pool, request)[0]


def goodness(pool: PoolState, request: Request) -> tuple[float, str | None]:
    """The score, and what was wrong if it counts as 0. A preference that fails must not refuse what fits."""
    if not (text := pool.settings.goodness_function):
        return 0, None
    try:
        score = float(evaluate(compiled("goodness_function", text), pool, request))
    except ExpressionError as error:
        return 0, f"its goodness_function counts as 0: {error}"
    return (score, None) if 0 <= score <= 100 else (0, f"its goodness_function counts as 0: {score:g} is not 0 to 100")


class ChanceWeigher(Weigher):
    def weigh(self, pool: PoolState, request: Request) -> float:
        return float(draw(stable_hash(pool.name), request.seed))


def draw(name_hash: Any, seed: str) -> Any:
    """An even 53-bit draw, for one hash or an array of them. The multipliers are those of SplitMix64."""
    bits = name_hash ^ stable_hash(seed)
    for multiplier in (0xBF58476D1CE4E5B9, 0x94D049BB133111EB):
        bits = (bits ^ bits >> 29) * multiplier & _64_BITS
    return bits >> 11
