"""Finds pools for several requests at once, where taking each one's favourite leaves a later one without."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from capacity import accounting
from capacity.model import Policy, PoolState, Request, Verdict, VerdictKind

if TYPE_CHECKING:
    from capacity.scheduler.engine import Scheduler

#: Packing is NP-hard, so the search gives up after this many steps back.
MAX_BACKTRACKS = 2000


def charged(pool: PoolState, request: Request) -> PoolState:
    """The pool, were it to take the request."""
    return accounting.charged(
        pool, {resource: leg.amount for resource, leg in accounting.legs_of(pool, request).items()}
    )


def search(scheduler: "Scheduler", asks: Sequence[tuple[Request, Policy]]) -> list[Request] | None:
    """The requests with the pools excluded that each must pass over, so that all fit in this order."""
    requests = [request for request, _ in asks]
    # Each chosen pool, as it was before.
    taken: list[PoolState] = []
    backtracks = 0
    try:
        while len(taken) < len(asks):
            at = len(taken)
            if name := scheduler.decide(requests[at], asks[at][1]).pool:
                taken.append(scheduler.pools[name])
                scheduler.put_with_mates(charged(taken[-1], requests[at]))
            elif taken and backtracks < MAX_BACKTRACKS:
                backtracks += 1
                scheduler.put_with_mates(before := taken.pop())
                requests[at] = asks[at][0]
                requests[at - 1] = requests[at - 1]._replace(excluded=(*requests[at - 1].excluded, before.name))
            else:
                return None
        return requests
    finally:
        for before in reversed(taken):
            scheduler.put_with_mates(before)


def on_one_pool(
    scheduler: "Scheduler", asks: Sequence[tuple[Request, Policy]]
) -> tuple[list[Request], dict[str, Verdict]]:
    """The requests, bound to the first one's best pool that takes them all; and the verdicts on those passed over."""
    (first, policy), refused = asks[0], dict[str, Verdict]()
    while name := scheduler.decide(first := first._replace(excluded=(*asks[0][0].excluded, *refused)), policy).pool:
        pool = scheduler.pools[name]
        for request, its_policy in asks:
            if (verdict := scheduler.judge(request, its_policy, pool)).kind is not VerdictKind.FITS:
                whole = accounting.shortfall(scheduler.pools[name], sum(each.size_bytes for each, _ in asks), {})
                reason = whole if whole and verdict.kind is VerdictKind.FULL else verdict.reason
                refused[name] = replace(verdict, reason=f"for the whole group, {reason}")
                break
            pool = charged(pool, request)
        else:
            return [first, *(request._replace(together_on=(name,)) for request, _ in asks[1:])], refused
    return [first, *(request for request, _ in asks[1:])], refused
