"""The digest of a volume's data. Ledgers store it for a move's source, so each form must stay as it is.

One core's SHA-256 is slower than a fast disk. So the chunks are dealt out in turn to four hashes, each in a thread of
its own, and the digest is the hash of those four. Older ledgers hold the plain result of a single hash.
"""

import hashlib
import itertools
import queue
from collections import deque
from functools import partial

from capacity import background

_LANES = 4
_PREFIX = f"{_LANES}x:"
#: As many as the ledger's column holds.
_DIGEST_CHARS = 64
_MAX_WAITING_CHUNKS = 1

_Lane = queue.Queue[tuple[int, bytes] | None]


class Checksum:
    def __init__(self, like: str | None = None) -> None:
        """With `like`, the digest has the form of that one, and so can be compared with it."""
        count = _LANES if like is None or like.startswith(_PREFIX) else 1
        self._lanes = [_Lane(_MAX_WAITING_CHUNKS) for _ in range(count)]
        self._turns = itertools.cycle(self._lanes)
        # This frees one chunk for each that is read. If the threads freed several at once, malloc would give their
        # memory back to the kernel, and each new chunk would cost a fault for every page.
        self._recent: deque[bytes] = deque(maxlen=count * (_MAX_WAITING_CHUNKS + 1) + 1)

    def __enter__(self) -> "Checksum":
        self._hashes = [background.start("checksum", partial(_hash, lane)) for lane in self._lanes]
        return self

    def __exit__(self, *_: object) -> None:
        for lane in self._lanes:
            lane.put(None)

    def add(self, offset: int, chunk: bytes) -> None:
        # A driver's stream may hand out a buffer that it goes on to reuse. Plain bytes are not copied.
        self._recent.append(bytes(chunk))
        next(self._turns).put((offset, self._recent[-1]))

    def digest(self) -> str:
        """Once the context has ended."""
        hashes = [each.result() for each in self._hashes]
        if len(hashes) == 1:
            return hashes[0].hex()
        return (_PREFIX + hashlib.sha256(b"".join(hashes)).hexdigest())[:_DIGEST_CHARS]


def _hash(lane: _Lane) -> bytes:
    state = hashlib.sha256()
    for offset, chunk in iter(lane.get, None):
        state.update(offset.to_bytes(8))
        state.update(chunk)
    return state.digest()
