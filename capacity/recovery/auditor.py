"""Compares the ledger with itself and with what the backends list."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Literal

from capacity.core import Core
from capacity.errors import CapacityError, LedgerUnavailable
from capacity.flows.steps import DIVERGED
from capacity.ledger import checks, claims, pools, volumes
from capacity.ledger.claims import ClaimRow
from capacity.ledger.schema import ClaimState
from capacity.ledger.view import PoolRecord
from capacity.model import LEDGER_TAG, BackendVolume, Finding
from capacity.units import show_gb

# A listing may take this many times as long as a report.
_LISTING_TIMEOUTS = 10
_RECONCILE = "Run `capacity reconcile`, where the pool can be reached."


def audit(core: Core) -> list[Finding]:
    """Work in flight, and other people's volumes, are no disagreement."""
    core.board.sync(everything=True)
    # A new ledger has yet to hear of its pools.
    core.reporter.refresh([name for name in core.config.backends if not core.board.knows(name)])
    findings = core.db.read(checks.inconsistencies)
    rows = core.db.read(pools.backend_rows)
    with core.board.held():
        records = sorted(core.board.view.records.values(), key=lambda record: record.state.name)
    for record in records:
        row = rows.get(record.state.backend)
        elsewhere = record.state.host and record.state.backend not in core.board.faults and row and row.fresh
        findings += _audit_pool(core, record, bool(elsewhere))
    findings += [_overdue(claim) for claim in core.db.read(claims.expired) if claim.state is not ClaimState.HELD]
    for volume in (row.volume for row in core.db.read(volumes.stalled)):
        text = f"volume {volume.id} was left {volume.status}"
        findings.append(Finding("interrupted", "warning", text, _RECONCILE, volume_id=volume.id))
    missing = {finding.volume_id for finding in findings if finding.code == "missing"}
    return [
        _only_copy(each) if each.code == "stalled_move" and each.volume_id in missing else each for each in findings
    ]


def _audit_pool(core: Core, record: PoolRecord, elsewhere: bool) -> list[Finding]:
    name = record.state.name
    began_us, before = core.db.now_us(), core.db.read(claims.on_pool, record.id)
    advice = f"Bring it back or, if it is gone for good, run `capacity pool forget --force {name}`."
    try:
        backend, _ = core.reporter.reach(name, store=False)
        if not backend.supports("list_volumes"):
            return []
        advice = "Find out why it can't list them, and audit again."
        limit_s = _LISTING_TIMEOUTS * (
            backend.config.conf.report_timeout if backend.config else core.config.conf.rpc_response_timeout
        )
        listed = {each.backend_name: each for each in backend.call_within(limit_s, "list_volumes", record.driver_key)}
    except LedgerUnavailable:
        raise
    except CapacityError as error:
        # Another host's pool is for that host to audit.
        if elsewhere or not any(claim.state is ClaimState.ACTIVE for claim in before):
            return []
        return [Finding("unreachable", "warning", f"its volumes could not be checked: {error}", advice, name)]
    after = core.db.read(claims.on_pool, record.id)
    # These may have been listed and then deleted.
    gone = core.db.read(claims.released_since, record.id, began_us)
    others = [found for found in listed.values() if found.backend_name not in gone]
    return [*_absent_or_resized(record, before, after, listed), *_strays(core, record, before + after, others)]


def _absent_or_resized(
    record: PoolRecord, before: Sequence[ClaimRow], after: Sequence[ClaimRow], listed: Mapping[str, BackendVolume]
) -> Iterator[Finding]:
    growing = {claim.backend_name for claim in (*before, *after) if claim.state is ClaimState.EXTENDING}
    # Only what stood still while the backend was listing can be compared.
    steady = {(claim.id, claim.size_bytes) for claim in before if claim.state is ClaimState.ACTIVE}
    for claim in after:
        if claim.state is not ClaimState.ACTIVE or (claim.id, claim.size_bytes) not in steady:
            continue
        found, volume = listed.get(claim.backend_name), f"volume {claim.volume_id}"
        if found is None:
            advice = f"Put it back or, if it is lost, run `capacity volume forget {claim.volume_id}`."
            yield _about(claim, "missing", "error", f"{volume} is not on {claim.pool}", advice)
        elif (
            claim.backend_name not in growing
            and not 0 <= found.size_bytes - claim.size_bytes < record.state.figures.step_bytes
        ):
            there, here = show_gb(found.size_bytes), show_gb(claim.size_bytes)
            text = f"{volume} has {there} GB on {claim.pool}, and {here} in the ledger"
            advice = f"Extend it to the larger size, or forget it and adopt {claim.backend_name} again."
            yield _about(
                claim, "wrong_size", "error" if found.size_bytes < claim.size_bytes else "warning", text, advice
            )


def _strays(
    core: Core, record: PoolRecord, known: Sequence[ClaimRow], listed: Sequence[BackendVolume]
) -> Iterator[Finding]:
    name = record.state.name
    by_name = {claim.backend_name: claim for claim in known}
    # Another ledger's volumes are other people's, unless ours has nothing here: then that ledger was likely lost.
    lost_ledger = not known
    for found in listed:
        claim, ledger_id = by_name.get(found.backend_name), found.tags.get(LEDGER_TAG)
        if claim and claim.state is ClaimState.RELEASED:
            yield _about(
                claim, "late_copy", "warning", f"a create that was given up left {found.backend_name}", _RECONCILE
            )
        elif claim is None and ledger_id and (ledger_id == core.ledger_id or lost_ledger):
            maker = "this ledger" if ledger_id == core.ledger_id else "another ledger"
            text = f"{found.backend_name} on {name} was made by {maker}, but is not on record"
            advice = f"Run `capacity volume adopt {name} {found.backend_name}`, and delete it if it is not wanted."
            yield Finding("unknown", "warning", text, advice, name, None, found.backend_name)


def _overdue(claim: ClaimRow) -> Finding:
    copy = f"{claim.backend_name} on {claim.pool}"
    if claim.digest == DIVERGED:
        text = f"{copy}, the old copy of volume {claim.volume_id}, was written to after the move"
        advice = "Save what you need of it, remove it with the backend's own tools, and run `capacity reconcile`."
        return _about(claim, "diverged", "error", text, advice)
    if claim.state in (ClaimState.COPYING, ClaimState.RETIRING):
        return _about(claim, "stalled_move", "warning", f"a move of volume {claim.volume_id} left {copy}", _RECONCILE)
    if claim.state is ClaimState.CLEANUP:
        return _about(claim, "awaiting_cleanup", "warning", f"{copy} is awaiting cleanup", _RECONCILE)
    return _about(claim, "interrupted", "warning", f"volume {claim.volume_id} was left {claim.state}", _RECONCILE)


def _only_copy(move: Finding) -> Finding:
    text = f"{move.backend_name} on {move.pool} is the only copy of volume {move.volume_id}, and is kept"
    advice = (
        f"Check its data; then run `capacity volume forget {move.volume_id}` "
        f"and `capacity volume adopt {move.pool} {move.backend_name}`."
    )
    return Finding("only_copy", "error", text, advice, move.pool, move.volume_id, move.backend_name)


def _about(claim: ClaimRow, code: str, severity: Literal["warning", "error"], text: str, advice: str) -> Finding:
    return Finding(code, severity, text, advice, claim.pool, claim.volume_id, claim.backend_name)
