"""`VolumeManager`, the front for everything that is done to volumes and pools."""

from capacity.manager.front import VolumeManager

__all__ = ["VolumeManager"]
