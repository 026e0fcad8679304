"""Whether a create that names an existing volume's id is the request that made it."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

from capacity.ledger.volumes import NewVolume

#: The order in which ledger version 0001 hashed a request's placement.
_PLACEMENT_0001 = ("volume_type", "pools", "host", "availability_zone", "same_pool_as", "different_pool_from")
_HALF = 32


def of(size_bytes: int, new: NewVolume, claim_id: str | None, placement: Mapping[str, Any]) -> str:
    """Two digests: of what is asked for, and of the keywords that say where it may go.

    Arguments count by name, and those that are left out not at all, so that a later version can have more.
    """
    what = {"name": new.name, "description": new.description, "metadata": new.metadata}
    return _digest(what | {"size_bytes": size_bytes, "claim": claim_id}) + _digest(placement)


def asks_for_the_same(one: str | None, other: str | None) -> bool:
    """Wherever it is to go."""
    return bool(one and other and one[:_HALF] == other[:_HALF])


def of_0001(size_bytes: int, new: NewVolume, claim_id: str | None, placement: Mapping[str, Any]) -> str | None:
    """What a ledger of version 0001 has stored for this request, if it could be made then."""
    if any(value for word, value in placement.items() if word not in _PLACEMENT_0001):
        return None
    asked = [size_bytes, None, *(placement[word] for word in _PLACEMENT_0001)]
    said = [asked, new.name, new.description, new.metadata, claim_id]
    return hashlib.sha256(json.dumps(said, sort_keys=True).encode()).hexdigest()


def meaning(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Without those that are left out, and with lists in one order."""
    return {word: sorted(v) if isinstance(v, list | tuple) else v for word, v in arguments.items() if v}


def _digest(arguments: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(meaning(arguments), sort_keys=True).encode()).hexdigest()[:_HALF]
