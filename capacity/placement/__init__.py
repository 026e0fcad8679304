"""Decides, claims, decides again after a lost race, and records it all in the trace."""

from capacity.placement.placer import Placed, Placer
from capacity.placement.wants import Want

__all__ = ["Placed", "Placer", "Want"]
