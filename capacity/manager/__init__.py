"""`VolumeManager`, the front for everything that is done to volumes and pools."""

from capacity import imports

with imports.deferring(*imports.UNUSED_BY_OSLO_CONFIG):
    from capacity.manager.front import VolumeManager

__all__ = ["VolumeManager"]
