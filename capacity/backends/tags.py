"""The tags that a volume carries on its backend, and what they prove when the ledger is lost or old."""

import base64
import re
import uuid
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from enum import Enum, auto

from capacity.errors import InvalidRequest
from capacity.ledger.claims import ClaimRow
from capacity.model import CLAIM_TAG, LEDGER_TAG, TENANT_TAG, VOLUME_TAG, BackendVolume, checks
from capacity.model.backend import (
    KIND_TAG,
    PARENT_TAG,
    TRASHED_TAG,
    UNFINISHED_TAG,
    WRITTEN_FOR,
    digest,
    is_for_another_name,
)
from capacity.model.states import ClaimKind

#: The ids of the deletes of it that were called off. A ledger in which one is still under way is an old backup.
CANCELLED_DELETES = "spared"
#: On a snapshot that the core copied, and so is an ordinary volume to its driver.
COPIED = "copied"

_PLAIN = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]*")


class TagMatch(Enum):
    """Whether a listed volume is the very one that its tags name."""

    #: The tags were written for this very name and pool.
    ORIGINAL = auto()
    #: Nothing tells: the tags are older than WRITTEN_FOR, or name a pool that the ledger doesn't know.
    UNPROVEN = auto()
    #: The tags were written for another name or pool.
    COPY = auto()
    UNFINISHED = auto()


def of_claim(ledger_id: str, claim: ClaimRow, pool_id: str | None) -> dict[str, str]:
    found = {
        LEDGER_TAG: ledger_id,
        VOLUME_TAG: str(claim.volume_id),
        TENANT_TAG: _encoded(claim.tenant),
        CLAIM_TAG: claim.id,
        WRITTEN_FOR: f"{digest(claim.backend_name)}.{digest(pool_id)}",
    }
    if claim.kind == ClaimKind.SNAPSHOT:
        found |= {KIND_TAG: ClaimKind.SNAPSHOT.value, PARENT_TAG: claim.spec["snapshot_of"]}
        found |= {} if "origin" in claim.spec else {COPIED: "1"}
    return found


def match(found: BackendVolume, pool_id: str | None, known_pools: Collection[str]) -> TagMatch:
    """`known_pools` has the digest of each pool's id."""
    if UNFINISHED_TAG in found.tags:
        return TagMatch.UNFINISHED
    if WRITTEN_FOR not in found.tags:
        return TagMatch.UNPROVEN
    if is_for_another_name(found.tags, found.backend_name):
        return TagMatch.COPY
    pool = str(found.tags[WRITTEN_FOR]).partition(".")[2]
    if pool == digest(pool_id):
        return TagMatch.ORIGINAL
    return TagMatch.COPY if pool in known_pools else TagMatch.UNPROVEN


def volume_id(tags: Mapping[str, str], key: str = VOLUME_TAG) -> str | None:
    """None unless it is well formed."""
    try:
        return str(uuid.UUID(str(tags.get(key))))
    except ValueError:
        return None


def snapshot_of(tags: Mapping[str, str]) -> str | None:
    """The volume's id, if these are a snapshot's tags."""
    return volume_id(tags, PARENT_TAG) if tags.get(KIND_TAG) == ClaimKind.SNAPSHOT else None


def claimed_us(tags: Mapping[str, str]) -> int | None:
    """When it was made or last adopted. A claim's id begins with its time."""
    found = re.fullmatch("([0-7][0-9a-f]{15})[0-9a-f]{16}", str(tags.get(CLAIM_TAG)))
    return int(found[1], 16) // 1000 if found else None


def trashed_by(tags: Mapping[str, str]) -> str | None:
    mark = str(tags.get(TRASHED_TAG, ""))
    return mark if _PLAIN.fullmatch(mark) and len(mark) <= 36 else None


def tenant(tags: Mapping[str, str]) -> str | None:
    """None unless it is well formed."""
    tag = tags.get(TENANT_TAG) or ""
    with suppress(InvalidRequest, ValueError):
        return checks.tenant(base64.urlsafe_b64decode(tag[1:] + "==").decode() if tag.startswith(".") else tag)
    return None


def is_tenants(tags: Mapping[str, str], name: str) -> bool:
    """A caller may choose a volume's id, so another tenant's volume can have one that an old ledger has on record."""
    return tags.get(TENANT_TAG, _encoded(name)) == _encoded(name)


def without_tenant(found: BackendVolume) -> BackendVolume:
    return replace(found, tags={key: value for key, value in found.tags.items() if key != TENANT_TAG})


def delete_was_cancelled(tags: Mapping[str, str], claim: ClaimRow) -> bool:
    """Whether the last delete that the ledger knows of was called off."""
    cancelled = str(tags.get(CANCELLED_DELETES, "")).split(".")
    return bool(claim.delete_ids) and str(claim.delete_ids).split(".")[-1] in cancelled


def _encoded(tenant: str) -> str:
    """A driver never gets a user's text: any other name is encoded, behind a dot."""
    return tenant if _PLAIN.fullmatch(tenant) else "." + base64.urlsafe_b64encode(tenant.encode()).decode().rstrip("=")
