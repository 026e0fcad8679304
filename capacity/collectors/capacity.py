"""Takes the backends' capacity reports, and finishes interrupted work."""

from collections.abc import Callable, Mapping

from capacity.collectors.base import BaseCollector
from capacity.model.load import Load


class CapacityCollector(BaseCollector):
    def collect(self) -> Mapping[str, Load]:
        # The reports go to the ledger, where every process reads them.
        self.upkeep.refresh()
        return {}

    def side_jobs(self) -> Mapping[str, Callable[[], object]]:
        return {"reconcile": self.upkeep.reconcile}
