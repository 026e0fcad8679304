"""Chooses a pool for a request, as a pure function. docs/policy.md explains the rules.

`engine.Scheduler` decides. It is not imported here, so that a command that places nothing doesn't load NumPy.
"""

from capacity.scheduler.base import Filter, Weigher

__all__ = ["Filter", "Weigher"]
