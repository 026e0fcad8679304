"""For tests: a simulated backend with fault injection, and the conformance kit for drivers."""

from capacity.testing.factory import make_driver
from capacity.testing.simulated import SimulatedDriver
from capacity.testing.simulated_backend import SimulatedBackend

__all__ = ["SimulatedBackend", "SimulatedDriver", "make_driver"]
