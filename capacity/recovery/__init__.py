"""`reconcile` finishes interrupted work; `audit` lists what disagrees and changes nothing."""

from capacity.recovery.auditor import audit
from capacity.recovery.reconciler import Reconciler

__all__ = ["Reconciler", "audit"]
