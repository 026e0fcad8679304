"""The passes over volumes' data that an agent makes, each only for an operation that the ledger shows at work."""

import dataclasses
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

from capacity.agent.jobs import Job, Jobs, Needs
from capacity.backends import copying, transfer
from capacity.backends.backend import Copy
from capacity.backends.copying import Chunks
from capacity.errors import BackendError, VolumeInUse
from capacity.ledger import claims, move_space
from capacity.ledger.claims import ClaimRow, Superseded
from capacity.ledger.database import Database
from capacity.model import BackendVolume
from capacity.model.pool import pool_name
from capacity.model.states import ClaimState, Content
from capacity.pools.copier import Copier
from capacity.pools.reporter import Reporter
from capacity.pools.storage import Storage

_WRITABLE = (ClaimState.COPYING, ClaimState.FILLING, ClaimState.SCRATCH)

Options = Mapping[str, Any]


@dataclasses.dataclass(eq=False, repr=False)
class Passes:
    _db: Database
    _reporter: Reporter
    _storage: Storage
    _copier: Copier
    _network: transfer.Network
    _jobs: Jobs

    def inspect(self, backend: str, call: str, volume: Options, step_bytes: int = 0) -> Any:
        asked = BackendVolume(**volume)
        driver, pool = self._reporter.backend_for(pool_name(backend, asked.pool))
        copy = Copy(driver, dataclasses.replace(asked, pool_id=pool.identity))
        if call == "open":
            with copying.opened(copy):
                return None
        return copying.is_blank(copy) if call == "blank" else copying.mapped_bytes(copy, step_bytes)

    def start(self, backend: str, call: str, job_id: str, volume: Options, options: Options) -> dict[str, Any]:
        claim, owners = self._at_work(backend, volume)
        source = options.get("source", {})
        # A source that this agent reads itself must belong to the same operation as the target.
        beside = self._at_work(source["backend"], source["volume"]) if "backend" in source else None
        if not (owners := owners & beside[1] if beside else owners):
            raise _unbacked(claim.backend_name)
        claim_ids = {claim.id, beside[0].id} if beside else {claim.id}

        def work(job: Job) -> AbstractContextManager[Any]:
            if call == "fence":
                return self._fence(job, claim)
            if call == "export":
                return self._export(job, claim, **options)
            if call in ("count", "digest"):
                return nullcontext(self._read(job, call, claim, options))
            return nullcontext(self._with_source(job, call, claim, beside[0] if beside else None, options))

        return self._jobs.start(job_id, Needs(backend, claim_ids, owners, call == "fence"), work)

    def _at_work(self, backend: str, volume: Options) -> tuple[ClaimRow, set[str]]:
        """The claim under that name, and the owners of the operations that need its data."""
        _, pool = self._reporter.backend_for(pool_name(backend, volume["pool"]))
        for claim in self._db.read(claims.on_pool, pool.id, volume["backend_name"]):
            if claim.state.rule.counted and claim.state.rule.content in (Content.DATA, Content.GARBAGE):
                # A target that is larger than its source is verified only as far as that reaches.
                part = claim._replace(size_bytes=min(claim.size_bytes, volume["size_bytes"]))
                # A move's target has its location on record only after the switch.
                part = part._replace(location=volume["location"] if claim.location is None else claim.location)
                return part, self._db.read(claims.owners_at_work_on, claim)
        raise _unbacked(volume["backend_name"])

    @contextmanager
    def _fence(self, job: Job, claim: ClaimRow) -> Iterator[None]:
        opened = VolumeInUse(f"{claim.backend_name} was opened while it was being copied, so the copy was given up")
        with copying.fenced(self._storage.locate(claim)) as intact:

            def require_intact() -> None:
                if not (intact and intact()):
                    raise opened

            # Once this check fails, the fence is lifted, so that the writer who has come doesn't wait.
            job.check = require_intact
            try:
                yield
            except VolumeInUse:
                self._jobs.stop_readers(job, opened)
                raise
            finally:
                self._jobs.stop_readers(job, BackendError(f"the fence around {claim.backend_name} was lifted"))

    @contextmanager
    def _export(self, job: Job, claim: ClaimRow, peer: str | None, rate_mb: float | None, exact: bool) -> Iterator[Any]:
        read = partial(copying.read, self._storage.locate(claim), exact=exact)
        with self._network.export(read, claim.size_bytes, rate_mb, peer) as export:
            job.check = export.raise_if_failed
            yield export.ticket

    def _read(self, job: Job, call: str, claim: ClaimRow, options: Options) -> Any:
        copy, tick = self._storage.locate(claim), copying.paced(job.on_offset, options["rate_mb"])
        if call == "count":
            return copying.data_bytes(copy, tick, options["step_bytes"])
        return copying.digest(copy, tick, options["exact"], options.get("like"))

    def _with_source(self, job: Job, call: str, claim: ClaimRow, beside: ClaimRow | None, options: Options) -> Any:
        if call == "compare":
            own = copying.read(self._storage.locate(claim), copying.paced(job.on_offset, None), False)
            with own as part, self._source(job, beside, options["source"]) as whole:
                return copying.is_copy(part, whole, options["finished"])
        if claim.state not in _WRITABLE or claim.owner != options["owner"]:
            raise _unbacked(claim.backend_name)
        try:
            self._db.write(move_space.begin_once, claim)
            with self._source(job, beside, options["source"]) as chunks:
                return self._copier.write(chunks, claim, options["data_bytes"], options["subject"])
        except Superseded:
            raise BackendError(f"the copy into {claim.backend_name} was taken over, or has begun already") from None

    def _source(self, job: Job, beside: ClaimRow | None, source: Options) -> AbstractContextManager[Chunks]:
        if beside is None:
            return self._network.fetch(source["ticket"], job.on_offset)
        tick = copying.paced(job.on_offset, source["rate_mb"])
        return copying.read(self._storage.locate(beside), tick, source["exact"])


def _unbacked(name: str) -> BackendError:
    return BackendError(f"the ledger shows no operation that needs the data of {name}, so it was not touched")
