"""Any of Cinder's volume drivers, unmodified, in a child process."""

from capacity.drivers.cinder.driver import CinderDriver

__all__ = ["CinderDriver"]
