"""The seeded work that we and the peers are given. It is imported in every environment."""

import itertools
import random
import statistics
from collections.abc import Iterable

VOLUME_GB = 10
POOL_GB = 100_000
#: The store that many pools share. It has room for all of a run's claims, and not for the largest volume.
STORE_GB = 1_000_000
#: The pool that rivals fill.
SMALL_POOL_GB = 100
CLUSTER_POOL_GB = 1000
THRESHOLD = 0.1


def used_gb(pools: int) -> list[int]:
    """What each pool of POOL_GB holds already: up to half."""
    chance = random.Random(1)
    return [chance.randrange(1, POOL_GB // 2) for _ in range(pools)]


def cluster(pools: int, volumes_each: int, seed: int) -> list[list[int]]:
    """Each pool's volumes in GB, which fill 10% to 95% of CLUSTER_POOL_GB."""
    chance = random.Random(seed)

    def volumes(total_gb: float) -> list[int]:
        shares = [chance.uniform(0.2, 1.8) for _ in range(volumes_each)]
        whole = sum(shares)
        return [max(1, round(total_gb * share / whole)) for share in shares]

    return [volumes(chance.uniform(0.1, 0.95) * CLUSTER_POOL_GB) for _ in range(pools)]


def least_gb(layout: list[list[int]]) -> float:
    """No plan meets THRESHOLD with less: this is what it takes if volumes can be cut anywhere.

    Each GB then goes from the fullest pool to the emptiest, which leaves the fullest at one level and the emptiest
    at another.
    """
    held_gb = [sum(sizes) for sizes in layout]

    def deviation_after(moved_gb: float) -> float:
        high_gb = _level_gb(held_gb, moved_gb)
        low_gb = -_level_gb([-gb for gb in held_gb], moved_gb)
        return statistics.pstdev(min(max(gb, low_gb), high_gb) for gb in held_gb) / CLUSTER_POOL_GB

    too_little_gb, enough_gb = 0.0, float(sum(held_gb))
    while enough_gb - too_little_gb > 0.001:
        middle_gb = (too_little_gb + enough_gb) / 2
        if deviation_after(middle_gb) > THRESHOLD:
            too_little_gb = middle_gb
        else:
            enough_gb = middle_gb
    return too_little_gb


def _level_gb(held_gb: list[int], taken_gb: float) -> float:
    """What the fullest pools are left with when so much is taken off the top."""
    totals_gb = itertools.accumulate(sorted(held_gb, reverse=True))
    return max((total_gb - taken_gb) / count for count, total_gb in enumerate(totals_gb, 1))


def outcome(layout: list[list[int]], moves: Iterable[tuple[int, int, float]]) -> dict[str, float]:
    """What a plan's (source, target, GB) come to, so that no planner is taken at its word."""
    held_gb: list[float] = [sum(sizes) for sizes in layout]
    sizes_gb = []
    for source, target, size_gb in moves:
        held_gb[source] -= size_gb
        held_gb[target] += size_gb
        sizes_gb.append(size_gb)
    return {"moves": len(sizes_gb), "gb": sum(sizes_gb), "deviation": statistics.pstdev(held_gb) / CLUSTER_POOL_GB}
