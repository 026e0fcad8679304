"""Plugins as a third party would write them, well and badly."""

import math

from capacity.scheduler import Filter, Weigher


class OwnerFilter(Filter):
    reads = ("tenant",)

    def reject(self, pool, request):
        owner = pool.capabilities.get("owner", request.tenant)
        return None if owner == request.tenant else f"belongs to {owner}"


class MoodyFilter(Filter):
    def reject(self, pool, request):
        if pool.capabilities.get("mood") == "raises":
            raise RuntimeError("boom")
        return True if pool.capabilities.get("mood") == "nonsense" else None


class MoodyWeigher(Weigher):
    def weigh(self, pool, request):
        if pool.capabilities.get("mood") == "raises":
            raise RuntimeError("boom")
        return math.nan if pool.capabilities.get("mood") == "nonsense" else request.size_bytes % 7 * pool.volume_count


class PeekingFilter(Filter):
    """Reads the size without saying so."""

    reads = ()

    def reject(self, pool, request):
        return "is too small" if request.size_bytes > 2**31 else None


class MisspeltFilter(OwnerFilter):
    reads = ("tennant",)


class UnstartableWeigher(MoodyWeigher):
    def __init__(self):
        raise OSError("no licence")
