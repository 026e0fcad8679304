"""A scheduler and a trace writer kept in step, as a manager keeps them."""

import json

from capacity.scheduler.engine import Scheduler
from capacity.trace.writer import TraceWriter
from capacity.units import GIB
from tests.scheduler.pools import SPREAD, ask, charged


class Recorder:
    def __init__(self, folder, pools, max_file_bytes=1 << 24, max_files=8, policy=SPREAD):
        self.scheduler = Scheduler()
        self.writer = TraceWriter(folder, max_file_bytes, max_files)
        self.policy = policy
        self.volumes = {}
        self.put(pools)

    def put(self, pools):
        for pool in pools:
            self.scheduler.put(pool)
            self.writer.update([pool])

    def create(self, size_gb, volume_id=None, *, record=None, **fields):
        """Returns the decision's id."""
        request = ask(size_gb, **fields)
        decision = self.scheduler.decide(request, self.policy)
        outcome = "placed" if decision.pool else "refused"
        made = self.writer.decision(request, self.policy, decision, outcome, volume_id=volume_id, **record or {})
        if decision.pool:
            self._hold(volume_id, decision.pool, size_gb)
        return made

    def fail(self, decision_id, volume_id, cause="it broke"):
        self._free(volume_id)
        self.writer.failed(decision_id, cause)

    def delete(self, volume_id):
        name, size_gb = self._free(volume_id)
        self.writer.event("delete", volume_id=volume_id, pool=name, size_bytes=size_gb * GIB)

    def extend(self, volume_id, size_gb):
        name, from_gb = self._free(volume_id)
        self._hold(volume_id, name, size_gb)
        self.writer.event("extend", volume_id=volume_id, pool=name, size_bytes=size_gb * GIB, from_bytes=from_gb * GIB)

    def move(self, volume_id, target):
        source, size_gb = self._free(volume_id)
        self._hold(volume_id, target, size_gb)
        self.writer.event("move", volume_id=volume_id, pool=target, source=source, size_bytes=size_gb * GIB)

    def _hold(self, volume_id, name, size_gb):
        self.volumes[volume_id] = name, size_gb
        self.put(charged(self.scheduler.pools, name, size_gb))

    def _free(self, volume_id):
        name, size_gb = self.volumes.pop(volume_id)
        self.put(charged(self.scheduler.pools, name, size_gb, sign=-1))
        return name, size_gb


def lines(folder):
    return [json.loads(line) for path in sorted(folder.iterdir()) for line in path.read_text().splitlines()]


def rewrite(folder, edit):
    """Change the records of a trace that has one file."""
    (path,) = folder.iterdir()
    records = lines(folder)
    edit(records)
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
