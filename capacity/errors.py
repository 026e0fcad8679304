"""Every error that capacity raises.

`str(error)` is for the operator and may name pools, paths and hosts. `error.public` is what a tenant may read.
"""

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any


class CapacityError(Exception):
    code = "error"
    # Stands in for the message before a tenant. None where the message only repeats the caller's own words.
    summary: str | None = "The request failed."

    def __init__(self, detail: str = "", *, public: str | None = None) -> None:
        super().__init__(detail)
        self.detail = detail
        self.public = public or self.summary or detail


class ConfigError(CapacityError):
    """Mend the configuration."""

    code = "config_error"


class InvalidRequest(CapacityError):
    """Change the request. From a driver, it says that no other pool would do better."""

    code = "invalid_request"
    summary: str | None = None


class UnknownMarker(InvalidRequest):
    """What a page was to go on from is not in the list. Begin again."""


class NoValidPool(CapacityError):
    """Nothing was changed. `verdicts` has each pool's reason, and `hint` says so if the trash is to blame."""

    code = "no_valid_pool"
    summary = "There is no room for this request."

    def __init__(
        self, detail: str = "", *, public: str | None = None, verdicts: Iterable[Any] = (), hint: str | None = None
    ) -> None:
        super().__init__(detail + (f"; to make it fit, {hint}" if hint else ""), public=public)
        self._verdicts, self.hint = verdicts, hint

    @cached_property
    def verdicts(self) -> list[Any]:
        # Wording thousands of them would take far longer than the refusal.
        return list(self._verdicts)


class AgentDown(NoValidPool):
    """A pool has room, but its agent is silent. Repeat the request once that is back."""

    code = "agent_down"
    summary = "The storage that has room can't be reached. Try again later."


class QuotaExceeded(CapacityError):
    """Nothing was changed. Delete something, or have the quota raised."""

    code = "quota_exceeded"
    summary = None


class CreateFailed(CapacityError):
    """The volume is left in `error`. Delete it, or repeat the request with its id."""

    code = "create_failed"
    summary: str | None = "The storage could not create the volume."

    def __init__(
        self, detail: str = "", *, public: str | None = None, volume_id: str = "", causes: Sequence[str] = ()
    ) -> None:
        super().__init__(detail, public=public)
        self.volume_id = volume_id
        self.causes = list(causes)


class CreateRejected(CreateFailed, InvalidRequest):
    """A driver said that no pool can serve the request, so no other was tried."""


class NotFound(CapacityError):
    code = "not_found"
    summary = None


class Conflict(CapacityError):
    """The request doesn't suit the present state. Look again before repeating it."""

    code = "conflict"
    summary = None


class VmNotRunning(Conflict):
    """The hypervisor has no running VM by the holder's name."""

    code = "vm_not_running"


class VolumeInUse(CapacityError):
    """The volume is attached, open or has snapshots, and was not touched."""

    code = "volume_in_use"
    summary = "The volume is in use."


class BackendError(CapacityError):
    """The backend failed, and the call is over. It is safe to repeat."""

    code = "backend_error"
    summary = "The storage failed."


class AccessDenied(BackendError):
    """This process lacks a program or a right. The backend stays up for other processes."""

    code = "access_denied"


class HypervisorError(BackendError):
    """The hypervisor failed, or can't be reached."""

    code = "hypervisor_error"
    summary = "The hypervisor failed."


class BrokerUnavailable(BackendError):
    """The message broker can't be reached, so no call was sent. Repeat the request later."""

    code = "broker_unavailable"
    summary = "The message broker can't be reached. Try again later."


class AgentIncompatible(BackendError):
    """The agent is of a version that this process can't call. Upgrade the older of the two."""

    code = "agent_incompatible"
    summary = "The storage is being upgraded. Try again later."


class CopyInstead(BackendError):
    """From a driver's `clone_volume`, which has made nothing: the core is to copy the data."""

    code = "copy_instead"


class OutcomeUnknown(CapacityError):
    """The call timed out and may still take effect. `reconcile` finishes or undoes it."""

    code = "outcome_unknown"
    summary = "The storage did not answer in time. The work will be finished later."


class BackendBusy(CapacityError):
    """The backend holds its whole share of the manager's threads. Nothing was changed; repeat the request later."""

    code = "backend_busy"
    summary = "The storage is busy. Try again later."


class LedgerError(CapacityError):
    """The database rejected a statement, and would again: the ledger is damaged, a right is missing, or it is a bug."""

    code = "ledger_error"


class LedgerUnavailable(LedgerError):
    """The database can't be used. Repeat the request later; `reconcile` finishes what had begun."""

    code = "ledger_unavailable"
    summary = "The service is unavailable."


def describe(error: BaseException) -> str:
    """One line for any exception, naming its class unless it is one of ours."""
    text = " ".join(str(error).split())
    if isinstance(error, CapacityError) and text:
        return text
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


class IdentityUnavailable(CapacityError):
    """Keystone could not check a token. Nothing was changed. Repeat the request later."""

    code = "identity_unavailable"
    summary = "The identity service can't be reached. Try again later."
