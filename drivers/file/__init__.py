"""Volumes as raw files in one folder, on any mounted filesystem."""

from capacity.drivers.file.driver import FileDriver
from capacity.drivers.file.space import LEDGER_HEADROOM_BYTES, SLACK_BYTES

__all__ = ["LEDGER_HEADROOM_BYTES", "SLACK_BYTES", "FileDriver"]
