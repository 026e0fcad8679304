"""The tags that a volume carries on its backend, and what they prove when the ledger is lost or old."""

import base64
import hashlib
import re
import uuid
from collections.abc import Collection, Mapping
from enum import Enum, auto

from capacity.ledger.claims import ClaimRow
from capacity.model import CLAIM_TAG, LEDGER_TAG, TENANT_TAG, VOLUME_TAG, BackendVolume

#: Digests of the name and the pool that the tags were written for. A copy or a link carries them elsewhere.
WRITTEN_FOR = "written_for"
#: On a move's target, until its data has been verified.
UNFINISHED = "unfinished"
#: How often a delete of it was called off. A ledger that knows of fewer is an old backup.
SPARED = "spared"

_PLAIN = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]*")


class Standing(Enum):
    """What a listed volume is to the volume that its tags name."""

    #: The tags were written for this very name and pool.
    ORIGINAL = auto()
    #: Nothing tells: the tags are older than WRITTEN_FOR, or name a pool that the ledger doesn't know.
    UNPROVEN = auto()
    COPY = auto()
    UNFINISHED = auto()


def of_claim(ledger_id: str, claim: ClaimRow, pool_id: str | None) -> dict[str, str]:
    # A driver never gets a user's text: any other name is encoded, behind a dot.
    tenant = claim.tenant
    if not _PLAIN.fullmatch(tenant):
        tenant = "." + base64.urlsafe_b64encode(tenant.encode()).decode().rstrip("=")
    tags = {
        LEDGER_TAG: ledger_id,
        VOLUME_TAG: str(claim.volume_id),
        TENANT_TAG: tenant,
        CLAIM_TAG: claim.id,
        WRITTEN_FOR: f"{digest(claim.backend_name)}.{digest(pool_id)}",
    }
    return tags | {SPARED: str(claim.spared)} if claim.spared else tags


def digest(name: str | None) -> str:
    return hashlib.sha256((name or "").encode(errors="surrogateescape")).hexdigest()[:12]


def standing(found: BackendVolume, pool_id: str | None, known_pools: Collection[str]) -> Standing:
    """`known_pools` has the digest of each pool's id."""
    if UNFINISHED in found.tags:
        return Standing.UNFINISHED
    if WRITTEN_FOR not in found.tags:
        return Standing.UNPROVEN
    name, _, pool = str(found.tags[WRITTEN_FOR]).partition(".")
    if name != digest(found.backend_name):
        return Standing.COPY
    if pool == digest(pool_id):
        return Standing.ORIGINAL
    return Standing.COPY if pool in known_pools else Standing.UNPROVEN


def volume_id(tags: Mapping[str, str]) -> str | None:
    """None unless it is well formed."""
    try:
        return str(uuid.UUID(str(tags.get(VOLUME_TAG))))
    except ValueError:
        return None


def tenant(tags: Mapping[str, str]) -> str | None:
    """ValueError if the tag was tampered with."""
    tag = tags.get(TENANT_TAG)
    return base64.urlsafe_b64decode(tag[1:] + "==").decode() if tag and tag.startswith(".") else tag


def spared(tags: Mapping[str, str]) -> int:
    count = str(tags.get(SPARED, ""))
    return int(count) if re.fullmatch("[0-9]{1,9}", count) else 0
