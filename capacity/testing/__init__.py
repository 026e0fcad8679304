"""For tests: a simulated backend with fault injection, and the conformance kit for drivers."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from capacity.testing.conformance import CheckResult, run_checks
    from capacity.testing.factory import make_driver
    from capacity.testing.hooks import Hooks
    from capacity.testing.simulated import SimulatedDriver
    from capacity.testing.simulated_backend import SimulatedBackend
    from capacity.testing.suite import DriverSuite

__all__ = ["CheckResult", "DriverSuite", "Hooks", "SimulatedBackend", "SimulatedDriver", "make_driver", "run_checks"]

# Imported on first use: only the suite needs pytest.
_MODULES = {
    "CheckResult": "conformance",
    "DriverSuite": "suite",
    "Hooks": "hooks",
    "SimulatedBackend": "simulated_backend",
    "SimulatedDriver": "simulated",
    "make_driver": "factory",
    "run_checks": "conformance",
}


def __getattr__(name: str) -> Any:
    if module := _MODULES.get(name):
        return getattr(import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
