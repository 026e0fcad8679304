"""The words of a refusal: for the operator each pool's reason, and for the tenant whether it is room that lacks."""

import itertools
from collections.abc import Sequence

from capacity.errors import NoValidPool
from capacity.model import Verdict, VerdictKind
from capacity.model.decision import Verdicts
from capacity.model.states import ClaimKind, ClaimState
from capacity.placement.request import ClaimRequest
from capacity.units import show_gb

_MAX_NAMED_POOLS = 20
_SPACE_ONLY = {
    (ClaimState.FILLING, ClaimKind.SNAPSHOT): "a snapshot",
    (ClaimState.SCRATCH, ClaimKind.SNAPSHOT): "the temporary snapshot to copy a volume in use from",
    (ClaimState.SCRATCH, ClaimKind.VOLUME): "the scratch copy for a revert",
}


def reasons(verdicts: Sequence[Verdict] | Verdicts, most: int = _MAX_NAMED_POOLS) -> str:
    named = [f"{verdict.pool}: {verdict.reason}" for verdict in itertools.islice(verdicts, most)]
    if len(verdicts) > most:
        named.append(f"and {len(verdicts) - most} more pools")
    return "; ".join(named) or "there are no pools"


def refusal(
    asked: ClaimRequest, verdicts: Verdicts, count: int, position: int, hint: str | None, mismatch: bool
) -> NoValidPool:
    """With `mismatch`, no pool could ever take its type."""
    size, batch = show_gb(asked.request.size_bytes), f" once {position - 1} of the {count} claims are placed"
    text, public = f"no pool can take {size} GB{batch if position > 1 else ''}", None
    if asked.affinity.moving_with and count > 1:
        text = f"no pool can take the {count} volumes that must share one"
    if asked.request.space_only:
        text = f"{_SPACE_ONLY[asked.state, asked.kind]} takes {size} GB on its volume's pool"
    elif mismatch:
        kind = f"the volume type {asked.request.volume_type}" if asked.request.volume_type else "these extra specs"
        text = f"no pool matches {kind}, so none can take {size} GB"
        public = f"No storage matches {kind}, whatever the size. Choose another type, or ask an operator to mend it."
    elif set(verdicts.kinds.values()) == {VerdictKind.UNSUITABLE}:
        public = "No storage suits this request now. Check its type, zone, size and hints."
    verdicts = asked.with_own_reasons(verdicts)
    return NoValidPool(f"{text}: {reasons(verdicts)}", public=public, verdicts=verdicts, hint=hint)
