"""Background jobs that keep the model fresh."""

from capacity.collectors.base import BaseCollector, Upkeep
from capacity.model.load import Load

__all__ = ["BaseCollector", "Load", "Upkeep"]
