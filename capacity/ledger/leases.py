"""Keeps the leases of this process's live operations from running out."""

import logging
import threading
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from capacity import hooks
from capacity.errors import CapacityError, Conflict, LedgerError, LedgerUnavailable, NoValidPool, QuotaExceeded
from capacity.hooks import Point
from capacity.imports import NonImportingThread
from capacity.ledger import claims
from capacity.ledger.claims import Owner
from capacity.ledger.database import Database

LOG = logging.getLogger(__name__)


class Leases:
    def __init__(self, db: Database, lease_s: float) -> None:
        self._db = db
        self.lease_s = lease_s
        self._live: set[str] = set()
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._keeper: threading.Thread | None = None

    @contextmanager
    def operation(self) -> Iterator[Owner]:
        """An owner whose claims are renewed for the length of the block.

        After an error or Ctrl-C, its leases are ended at once, so that `reconcile` needn't wait for them.
        """
        owner = Owner(uuid.uuid4().hex, self.lease_s)
        with self._lock:
            if self._closed.is_set():
                raise Conflict("the manager is closed")
            if self._keeper is None:
                keeper = NonImportingThread(target=self._keep, name="leases", daemon=True)
                keeper.start()
                self._keeper = keeper
            self._live.add(owner.token)
        try:
            yield owner
        except (NoValidPool, QuotaExceeded, LedgerUnavailable):
            # A refused request owns nothing, and a ledger that is away can't be told.
            raise
        except BaseException:
            self._live.discard(owner.token)
            with suppress(LedgerError):
                self._db.write(claims.set_leases, [owner.token], 0)
            raise
        finally:
            self._live.discard(owner.token)

    def close(self) -> None:
        """Work that is still under way goes to `reconcile`."""
        self._closed.set()
        if self._keeper:
            self._keeper.join()
        if tokens := list(self._live):
            with suppress(LedgerError):
                self._db.write(claims.set_leases, tokens, 0)

    def _keep(self) -> None:
        while not self._closed.wait(self.lease_s / 3):
            try:
                hooks.reached(Point.RENEWING_LEASES)
                if tokens := list(self._live):
                    self._db.write(claims.set_leases, tokens, self.lease_s)
            except Exception as error:
                LOG.warning("leases were not renewed: %s", error, exc_info=not isinstance(error, CapacityError))
