"""Makes one process's parts, gives each the others that it needs, and closes them. No lower part gets this object."""

from pathlib import Path

from capacity.backends.agents import Agents
from capacity.backends.bus import Bus
from capacity.backends.registry import Registry
from capacity.backends.shares import ThreadShares
from capacity.backends.vms import Vms
from capacity.config import placement_rules
from capacity.config.values import Config
from capacity.flows.adopt import Adopt
from capacity.flows.attach import Attach, Disconnect
from capacity.flows.claim import Claims
from capacity.flows.cleanup import Cleanup
from capacity.flows.common.claimer import Claimer
from capacity.flows.common.lookup import Lookup
from capacity.flows.common.mirror_targets import MirrorTargets
from capacity.flows.common.recorder import Recorder
from capacity.flows.common.repeats import Repeats
from capacity.flows.common.runs import Runs
from capacity.flows.common.sources import Sources
from capacity.flows.common.targets import Targets
from capacity.flows.create import Create, CreateResumer
from capacity.flows.create_set import CreateSet
from capacity.flows.delete import Delete, DeleteResumer
from capacity.flows.extend import Extend, ExtendResumer
from capacity.flows.fill import Fill, FillResumer
from capacity.flows.forget import Forget
from capacity.flows.handover import Handover
from capacity.flows.keep import Keep
from capacity.flows.live_move import LiveMove, LiveMoveResumer
from capacity.flows.move import Move, MoveResumer
from capacity.flows.mover import Mover
from capacity.flows.plan import Planning
from capacity.flows.rebalance import Rebalance
from capacity.flows.retype import Retype
from capacity.flows.revert import Revert, RevertResumer
from capacity.flows.transfer import Transfers
from capacity.flows.trash import Trash, TrashResumer
from capacity.ledger import migrate, order
from capacity.ledger.database import Database
from capacity.ledger.leases import Leases
from capacity.manager.browser import Browser
from capacity.manager.pools import Pools
from capacity.model.states import Operation
from capacity.placement.placer import Placer
from capacity.pools.cache import PoolCache
from capacity.pools.connections import Connections
from capacity.pools.copier import Copier
from capacity.pools.follow_ups import FollowUps
from capacity.pools.history import History
from capacity.pools.inventory import Scanner
from capacity.pools.reporter import Reporter
from capacity.pools.rounds import Rounds
from capacity.pools.storage import Storage
from capacity.pools.survey import Survey
from capacity.pools.written import Written
from capacity.recovery.auditor import Auditor
from capacity.recovery.reconciler import Reconciler
from capacity.trace import sharing
from capacity.trace.events import Events
from capacity.trace.writer import TraceWriter
from capacity.units import MIB


class Services:
    """The ledger, the backends and the pools: all that an agent needs."""

    def __init__(self, config: Config, use_agents: bool = False, threads: int | None = None) -> None:
        placement_rules.check(config)
        # A process that calls no agent is mostly an agent itself, and fifty must fit in a server's default limit of
        # connections.
        self.db = db = Database(config, one_connection=not use_agents)
        try:
            self.ledger_id = ledger_id = migrate.open_ledger(db)
            # Noted once, so that a configuration which is kept and used again doesn't count as newly read.
            read_at = config.read_moments.setdefault(ledger_id, db.read(order.moment, config.read_uptime_us))
            bus = Bus(config, ledger_id) if use_agents and config.conf.transport_url else None
        except BaseException:
            db.close()
            raise
        self.shares = ThreadShares(threads)
        self.registry = Registry(config, Agents(db, bus, self.shares) if bus else None)
        self.cache = PoolCache(db, config, ledger_id)
        self._rounds = Rounds(db, self.cache, self.registry, read_at)
        self.reporter = Reporter(db, self.cache, self.registry, self._rounds, self.shares)
        self.follow_ups = FollowUps(self.cache, self._rounds, self.shares)
        self.storage = Storage(ledger_id, self.cache, self.registry, self.reporter)
        self.copier = Copier(db, self.cache, self.registry, self.reporter, self.storage)

    def close(self) -> None:
        self.follow_ups.catch_up()
        self._rounds.close()
        self.registry.close()
        self.db.close()


class Operations(Services):
    """The services, and every operation that a manager builds on them."""

    def __init__(self, config: Config, threads: int | None) -> None:
        vms = Vms(config)
        super().__init__(config, use_agents=True, threads=threads)
        db, cache, registry, reporter, storage = self.db, self.cache, self.registry, self.reporter, self.storage
        copier, follow_ups, shares, trace = self.copier, self.follow_ups, self.shares, config.conf.trace
        self._trace = (
            TraceWriter(Path(trace.path), int(trace.max_file_mb * MIB), trace.max_files) if trace.enabled else None
        )
        shared = self._trace if sharing.is_shared(config) else None
        self._sharer = shared and sharing.Sharer(db, Path(trace.path), shared.written)
        self.decisions = sharing.Decisions(config, db)
        self._leases = Leases(db, config.conf.claim_lease)
        self.placer = Placer(config, db, cache, reporter, self._trace)
        self.lookup = lookup = Lookup(config, db, cache, reporter)
        events, connections = Events(self._trace), Connections(db, storage)
        scanner = Scanner(config, db, cache, reporter, storage)

        # The resumers come first: a flow may need `reconcile`, but no resumer needs a flow.
        cleanup = Cleanup(db, storage, connections)
        extending = ExtendResumer(db, storage, connections, vms, events)
        deleting = DeleteResumer(db, storage, connections, scanner, events)
        moving = MoveResumer(db, cache, storage, cleanup, deleting)
        mirroring = LiveMoveResumer(db, cache, storage, connections, vms, follow_ups, events, cleanup, moving)
        reverting = RevertResumer(db, storage, cleanup)
        trashing = TrashResumer(config, db, storage, deleting)
        filling = FillResumer(db, storage, events, cleanup)
        resumers = {
            Operation.CREATE: CreateResumer(db, storage, scanner, events, cleanup, filling),
            Operation.REVERT: reverting,
            Operation.TRASH: trashing,
            Operation.EXTEND: extending,
            Operation.MOVE: moving,
            Operation.LIVE_MOVE: mirroring,
            Operation.DELETE: deleting,
            Operation.CLEANUP: cleanup,
        }
        chores = [trashing, Disconnect(db, storage, connections)]
        reconciler = Reconciler(db, self._leases, storage, follow_ups, shares, events, resumers, chores)
        self.reconciler = reconciler
        survey, self.history, self.written = Survey(config, db, cache), History(db, cache), Written(db, cache, reporter)
        self.pools = Pools(config, db, cache, reporter, follow_ups, reconciler, survey, self.history)
        self.browser = Browser(db, cache, reporter, reconciler, survey, self.history)
        self.auditor = Auditor(self.ledger_id, config, db, cache, reporter, scanner)

        runs = Runs(self._leases, follow_ups, shares)
        claimer = Claimer(cache, reporter, self.placer, reconciler)
        recorder = Recorder(db, cache, reporter, storage, events, self.placer.quotas, config.conf.delete_retention)
        self.claims = Claims(config, db, events, lookup, claimer)
        self.sources = sources = Sources(db, cache, reporter, storage, copier, shares, lookup, reconciler)
        repeats = Repeats(sources, reconciler)
        fill = Fill(config, db, cache, storage, copier, events, runs, claimer, cleanup)
        self.create = Create(config, db, cache, storage, events, runs, sources, repeats, claimer, cleanup, fill)
        self.create_set = CreateSet(db, sources, repeats, fill, reconciler)
        self.revert = Revert(db, storage, copier, runs, claimer, reverting)
        self.extend = Extend(db, cache, storage, shares, runs, claimer, reconciler, extending)
        self.delete = Delete(db, storage, scanner, runs, cleanup, reconciler, deleting)
        self.attach = Attach(db, storage, connections, runs)
        targets = Targets(db, cache, reporter, events, claimer, cleanup)
        mirror_targets = MirrorTargets(config, db, cache, registry, storage, copier, claimer, targets)
        idle = Move(db, cache, storage, copier, events, claimer, targets, moving)
        live = LiveMove(db, cache, storage, vms, runs, mirror_targets, mirroring)
        self.mover = Mover(db, runs, targets, idle, live)
        self.handover = Handover(db, storage, runs, targets, mirror_targets, cleanup, moving, mirroring)
        self.planning = Planning(config, db, cache, reporter, follow_ups, copier, self.written, self.mover)
        self.rebalance = Rebalance(db, cache, reporter, follow_ups, reconciler, self.written, self.mover)
        self.retype = Retype(db, cache, reporter, events, lookup, self.placer, claimer, self.mover)
        self.trash = Trash(config, db, storage, runs, reconciler, self.delete, trashing)
        self.adopt = Adopt(db, cache, registry, reporter, follow_ups, storage, scanner, lookup, recorder)
        self.keep = Keep(db, reporter, follow_ups, storage, scanner, recorder, self.delete)
        self.transfers = Transfers(config, db, cache, storage, runs)
        self.forget = Forget(db, storage, follow_ups, events)

    def close(self) -> None:
        self.reconciler.close()
        self.history.close()
        self.follow_ups.catch_up()
        self._leases.close()
        if self._sharer:
            self._sharer.close()
        super().close()
        if self._trace:
            self._trace.close()
