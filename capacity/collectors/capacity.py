"""Takes the backends' capacity reports, finishes interrupted work, and measures what volumes have written."""

from collections.abc import Callable, Mapping

from capacity.collectors.base import BaseCollector
from capacity.model.load import Load


class CapacityCollector(BaseCollector):
    def collect(self) -> Mapping[str, Load]:
        # The reports go to the ledger, where every process reads them.
        self.upkeep.refresh()
        return {}

    def side_jobs(self) -> Mapping[str, Callable[[], object]]:
        return {"reconcile": self.upkeep.reconcile, "measure": self.upkeep.measure}
