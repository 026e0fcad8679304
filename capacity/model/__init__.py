"""Plain typed values, shared by every part."""

from capacity.model.backend import CLAIM_TAG, LEDGER_TAG, TENANT_TAG, VOLUME_TAG, BackendVolume, CapacityInfo
from capacity.model.decision import Decision, Explanation, Policy, Request, Verdict, VerdictKind
from capacity.model.pool import Budget, Figures, Pool, PoolSettings, PoolState, PoolStatus, Resource
from capacity.model.volume import (
    Adoption,
    Claim,
    Finding,
    MoveResult,
    Quota,
    Remedy,
    Repair,
    Status,
    Token,
    Volume,
    VolumeType,
    Work,
)

__all__ = [
    "CLAIM_TAG",
    "LEDGER_TAG",
    "TENANT_TAG",
    "VOLUME_TAG",
    "Adoption",
    "BackendVolume",
    "Budget",
    "CapacityInfo",
    "Claim",
    "Decision",
    "Explanation",
    "Figures",
    "Finding",
    "MoveResult",
    "Policy",
    "Pool",
    "PoolSettings",
    "PoolState",
    "PoolStatus",
    "Quota",
    "Remedy",
    "Repair",
    "Request",
    "Resource",
    "Status",
    "Token",
    "Verdict",
    "VerdictKind",
    "Volume",
    "VolumeType",
    "Work",
]
