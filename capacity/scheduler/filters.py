"""The built-in filters, one pool at a time. columns.py gives the same answers for all pools at once."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from hashlib import blake2b

from capacity import accounting
from capacity.model import PoolState, PoolStatus, Request
from capacity.scheduler import extra_specs
from capacity.scheduler.base import Filter
from capacity.scheduler.expression import ExpressionError, Node, compiled, evaluate, read


def stable_hash(text: str) -> int:
    """48 bits, so that a float holds it exactly."""
    return int.from_bytes(blake2b(text.encode(errors="backslashreplace"), digest_size=6).digest())


def labels(pool: PoolState) -> set[str]:
    """The names by which a request or policy can ask for the pool."""
    return {
        pool.name,
        pool.backend,
        pool.name.removeprefix(f"{pool.host}@"),
        pool.backend.removeprefix(f"{pool.host}@"),
    }


def matches(pool: PoolState, patterns: Sequence[str]) -> bool:
    return any(label == pattern or fnmatchcase(label, pattern) for label in labels(pool) for pattern in patterns)


def _listed(names: Sequence[str]) -> str:
    return ", ".join([*names[:5], f"{len(names) - 5} more"] if len(names) > 6 else names) or "none"


class StatusFilter(Filter):
    def reject(self, pool: PoolState, request: Request) -> str | None:
        return None if pool.status is PoolStatus.UP else pool.reason or f"is {pool.status}"


class PoolsFilter(Filter):
    def reject(self, pool: PoolState, request: Request) -> str | None:
        if request.pools is None or matches(pool, request.pools):
            return None
        return f"is not among the pools asked for ({_listed(request.pools)})"


class PolicyFilter(Filter):
    def __init__(self, policy_name: str, patterns: tuple[str, ...]) -> None:
        self.policy_name = policy_name
        self.patterns = patterns

    def reject(self, pool: PoolState, request: Request) -> str | None:
        if matches(pool, self.patterns):
            return None
        return f"is not among the pools of policy {self.policy_name} ({_listed(self.patterns)})"


class HostFilter(Filter):
    def reject(self, pool: PoolState, request: Request) -> str | None:
        if request.host is None or pool.shared or pool.host == request.host:
            return None
        return f"is on host {pool.host}, not {request.host}"


class RetryFilter(Filter):
    def reject(self, pool: PoolState, request: Request) -> str | None:
        return (
            "is left out: it was tried already, its backend is busy, or the volume can't be moved or copied there"
            if pool.name in request.excluded
            else None
        )


class AffinityFilter(Filter):
    def reject(self, pool: PoolState, request: Request) -> str | None:
        if request.together_on == ():
            return "can't be with all the volumes that this one must be with: they are moving, apart, or on no pool"
        if request.together_on is not None and pool.name not in request.together_on:
            return f"holds none of the volumes that this one must be with (they are on {_listed(request.together_on)})"
        return "holds a volume that this one must be apart from" if pool.name in request.apart_from else None


class AvailabilityZoneFilter(Filter):
    def reject(self, pool: PoolState, request: Request) -> str | None:
        zone = pool.settings.availability_zone
        where = f"is in zone {zone}" if zone else "is in no zone"
        if request.availability_zone not in (None, zone):
            return f"{where}, and the request is for {request.availability_zone}"
        if (allowed := extra_specs.zones(request.extra_specs)) and zone not in allowed:
            return f"{where}, and the type asks for {_listed(allowed)}"
        return None


class ProvisioningFilter(Filter):
    def reject(self, pool: PoolState, request: Request) -> str | None:
        if extra_specs.asks_for_thin(request.extra_specs) in (None, pool.figures.thin):
            return None
        return "is thin, and the type asks for thick" if pool.figures.thin else "is thick, and the type asks for thin"


class CapabilitiesFilter(Filter):
    def reject(self, pool: PoolState, request: Request) -> str | None:
        return extra_specs.mismatch(pool, request.extra_specs)


class DriverFilter(Filter):
    def reject(self, pool: PoolState, request: Request) -> str | None:
        if not (text := pool.settings.filter_function):
            return None
        try:
            tree = compiled("filter_function", text)
            if evaluate(tree, pool, request):
                return None
        except ExpressionError as error:
            return f"its filter_function has no value: {error}"
        return f"its filter_function is false: {' '.join(text.split()):.200}{_values(tree, pool, request)}"


def _values(tree: Node, pool: PoolState, request: Request) -> str:
    shown = []
    for scope, name in sorted(tree.reads)[:8]:
        try:
            value = read(scope, name, pool, request)
            shown.append(
                f"{scope}.{name} is {value:.10g}" if type(value) is float else f"{scope}.{name} is {value!r:.40}"
            )
        except ExpressionError as error:
            shown.append(str(error))
    return f" ({', '.join(shown)})" if shown else ""


class ShardFilter(Filter):
    def reject(self, pool: PoolState, request: Request) -> str | None:
        if request.shard is None:
            return None
        index, count = request.shard
        return None if (stable_hash(pool.name) - index) % count == 0 else "is outside this manager's shard"


class CapacityFilter(Filter):
    def reject(self, pool: PoolState, request: Request) -> str | None:
        return accounting.shortfall_of(pool, request)
