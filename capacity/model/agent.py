"""An agent as an operator sees it."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Literal


@dataclass(frozen=True, slots=True)
class Agent:
    #: The same after a restart with the same configuration file on the same machine.
    id: str
    #: Its `[DEFAULT] host`, and its machine's own name.
    host: str
    machine: str
    address: str | None
    version: str
    #: One that is `stopped` has left the bus. One that is `down` is silent, or can't be called.
    state: Literal["up", "stopped", "down"]
    reason: str | None
    backends: tuple[str, ...]
    #: By backend, why it doesn't serve that one.
    faults: Mapping[str, str]
    started_at: datetime
    heartbeat_at: datetime
    #: By the database's clock.
    heartbeat_age_s: float
