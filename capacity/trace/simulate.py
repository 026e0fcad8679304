"""Runs a recorded workload under another configuration, and compares the two. docs/trace.md gives the rules."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import pstdev
from typing import Any

from capacity import accounting
from capacity.config import Config, placement_rules
from capacity.errors import InvalidRequest, describe
from capacity.model import PoolState, PoolStatus, Request
from capacity.scheduler.engine import Scheduler
from capacity.trace import records
from capacity.trace.records import MALFORMED, Folders, Record, RecordedDecision
from capacity.trace.streams import NO_STATE, Streams
from capacity.trace.world import Spot, World
from capacity.units import to_gb

# Measuring the balance reads every pool, so it is done only now and then: this many pools a decision, on average.
_POOLS_PER_DECISION = 4


@dataclass(frozen=True, slots=True)
class Outcome:
    placed: int
    refused: int
    refused_gb: float
    #: The standard deviation of the fill of the pools that are up, in percentage points: over the run, and at its end.
    mean_deviation: float
    end_deviation: float
    #: At the end.
    pools_used: int


@dataclass(frozen=True, slots=True)
class PoolOutcome:
    """A pool at the end. Its fill is what is claimed, as a percentage of what may be."""

    name: str
    recorded_claimed_gb: float
    simulated_claimed_gb: float
    recorded_fill: float
    simulated_fill: float


@dataclass(frozen=True, slots=True)
class Simulation:
    requests: int
    #: How many requests ended otherwise than in the record: on another pool, refused, or no longer refused.
    changed: int
    recorded: Outcome
    simulated: Outcome
    #: Recorded extends and moves for which the simulation had no room.
    refused_extends: int
    refused_moves: int
    pools: tuple[PoolOutcome, ...]
    #: How many records were left as they are, by reason.
    skipped: Mapping[str, int]


@dataclass(slots=True)
class _Volume:
    recorded: Spot | None
    simulated: Spot | None
    #: The decision that placed it, and the size that was asked for.
    decision_id: str = ""
    size_bytes: int = 0


@dataclass(slots=True)
class _Tally:
    placed: int = 0
    refused: int = 0
    refused_bytes: int = 0
    deviation_sum: float = 0
    samples: int = 0

    def count(self, spot: Spot | None, size_bytes: int, sign: int) -> None:
        if spot:
            self.placed += sign
        else:
            self.refused += sign
            self.refused_bytes += sign * size_bytes

    def sample(self, pools: Iterable[PoolState]) -> float:
        deviation = pstdev([_fill(pool) for pool in pools if pool.status is PoolStatus.UP] or [0.0])
        self.deviation_sum += deviation
        self.samples += 1
        return deviation

    def outcome(self, pools: Sequence[PoolState]) -> Outcome:
        end = self.sample(pools)
        used = sum(pool.claimed_bytes > 0 for pool in pools)
        return Outcome(
            self.placed, self.refused, to_gb(self.refused_bytes), self.deviation_sum / self.samples, end, used
        )


def _fill(pool: PoolState) -> float:
    limit_bytes = accounting.limit_bytes(pool)
    return 100 * pool.claimed_bytes / limit_bytes if limit_bytes else 100.0


def simulate(folders: Folders, config: Config) -> Simulation:
    placement_rules.check(config)
    run, streams = _Run(config), Streams()
    for record in records.recorded(folders):
        known = streams.follow(record)
        try:
            if record.made is None:
                run.event(record.kind, record.fields)
            elif known is None:
                run.skipped[NO_STATE] += 1
            else:
                run.decide(record, record.made, known.scheduler, run.world.scheduler_at(known))
        except (InvalidRequest, *MALFORMED) as error:
            run.skipped[describe(error)] += 1
    return run.result()


class _Run:
    def __init__(self, config: Config) -> None:
        self.world = World({name: backend.settings for name, backend in config.backends.items()})
        self.skipped: Counter[str] = Counter()
        self._config = config
        # The live volumes, by volume id. A claim that isn't used yet is here by its claim id.
        self._volumes: dict[str, _Volume] = {}
        # By decision id, the key in `_volumes`.
        self._keys: dict[str, str] = {}
        self._recorded, self._simulated = _Tally(), _Tally()
        self._changed = self._refused_extends = self._refused_moves = self._until_sample = 0

    def decide(self, record: Record, made: RecordedDecision, recorded: Scheduler, simulated: Scheduler) -> None:
        self._sample(recorded, simulated)
        placed = made.outcome == "placed"
        # A create that ends refused after its backends failed was not refused for lack of room.
        refused = made.outcome == "refused" and made.attempt == 1 and made.decision.pool is None
        if made.operation in ("move", "scratch", "extend") or not (placed or refused):
            return
        request = self._with_affinity(made.request, record.fields)
        if request.beside and (source := self._volumes.get(record.fields.get("source_id", ""))):
            # A snapshot or clone follows its source, which the simulation may have elsewhere, or nowhere.
            request = request._replace(beside=source.simulated.pool if source.simulated else None)
        policy = self._config.policy_for(request.tenant)
        choice = simulated.decide(request, policy).pool
        if choice is None and request.shard:
            choice = simulated.decide(request._replace(shard=None), policy).pool
        spots = [
            self.world.spot(name, request.size_bytes, request.extra_specs)._replace(space_only=request.space_only)
            if name
            else None
            for name in (made.decision.pool, choice)
        ]
        volume = _Volume(spots[0], spots[1], record.id, request.size_bytes)
        self._tally(volume, 1)
        key = record.fields.get("volume_id") or record.fields.get("claim_id") or record.id
        self._drop(key)
        self.world.count(volume.recorded, volume.simulated, 1)
        if any(spots):
            self._keep(key, volume)

    def _sample(self, recorded: Scheduler, simulated: Scheduler) -> None:
        self._until_sample -= _POOLS_PER_DECISION
        if self._until_sample <= 0:
            self._until_sample = len(recorded.pools)
            self._recorded.sample(recorded.pools.values())
            self._simulated.sample(simulated.pools.values())

    def _tally(self, volume: _Volume, sign: int) -> None:
        self._recorded.count(volume.recorded, volume.size_bytes, sign)
        self._simulated.count(volume.simulated, volume.size_bytes, sign)
        self._changed += sign * (volume.recorded != volume.simulated)

    def _with_affinity(self, request: Request, fields: Mapping[str, Any]) -> Request:
        """The request, with the volumes that it names where the simulation has them."""

        def pools(names: Sequence[str], volume_ids: Iterable[str]) -> tuple[str, ...]:
            named = [self._volumes[each] for each in volume_ids if each in self._volumes]
            if all(each.recorded == each.simulated for each in named):
                return tuple(names)
            left = {each.recorded.pool for each in named if each.recorded}
            return tuple(set(names) - left | {each.simulated.pool for each in named if each.simulated})

        apart_from = pools(request.apart_from, fields.get("different_pool_from", ()))
        together_on = request.together_on and pools(request.together_on, fields.get("same_pool_as", ()))
        return request._replace(together_on=together_on, apart_from=apart_from)

    def _keep(self, key: str, volume: _Volume) -> None:
        self._volumes[key] = volume
        self._keys[volume.decision_id] = key

    def _take(self, key: str) -> _Volume | None:
        if volume := self._volumes.pop(key, None):
            self._keys.pop(volume.decision_id, None)
        return volume

    def _drop(self, key: str) -> _Volume | None:
        if volume := self._take(key):
            self.world.count(volume.recorded, volume.simulated, -1)
        return volume

    def event(self, kind: str, fields: Mapping[str, Any]) -> None:
        key = fields.get("volume_id") or fields.get("claim_id", "")
        if kind == "failed":
            # The attempt is undone on both sides, and the next one counts in its place.
            if volume := self._drop(self._keys.get(fields["decision"], "")):
                self._tally(volume, -1)
        elif kind == "use":
            if volume := self._take(fields["claim_id"]):
                self._keep(key, volume)
        elif kind in ("release", "delete"):
            if not self._drop(key) and (spot := self._spot(fields, "pool", "size_bytes")):
                self.world.count(spot, spot, -1)
        elif kind in ("forget", "adopt"):
            # The data stays where it is, in both worlds: only our claim on it comes or goes.
            self._take(key)
            spot = self._spot(fields, "pool", "size_bytes")
            self.world.count(spot, spot, 1 if kind == "adopt" else -1)
        elif kind == "extend":
            self._extend(self._alive(key, self._spot(fields, "pool", "from_bytes")), fields["size_bytes"])
        elif kind == "move":
            self._move(self._alive(key, self._spot(fields, "source", "size_bytes")), fields["pool"])
        elif kind == "retype":
            volume = self._alive(key, self._spot(fields, "pool", "size_bytes"))
            if was := volume.recorded:
                typed = {"extra_specs": fields.get("extra_specs", {})}
                self._relocate(volume, was._replace(**typed), volume.simulated and volume.simulated._replace(**typed))

    def _spot(self, fields: Mapping[str, Any], pool: str, size: str) -> Spot | None:
        return (
            Spot(fields[pool], fields[size], {}, bool(fields.get("snapshot")))
            if pool in fields and size in fields
            else None
        )

    def _alive(self, key: str, spot: Spot | None) -> _Volume:
        """A volume that is older than the trace starts at the same spot on both sides."""
        return self._volumes.setdefault(key, _Volume(spot, spot))

    def _extend(self, volume: _Volume, size_bytes: int) -> None:
        if (was := volume.recorded) is None:
            return
        simulated = volume.simulated
        if simulated and simulated.size_bytes < size_bytes:
            grown = self.world.spot(simulated.pool, size_bytes, simulated.extra_specs)
            if self.world.takes(grown, simulated.size_bytes, was.pool):
                simulated = grown
            else:
                self._refused_extends += 1
        self._relocate(volume, self.world.spot(was.pool, size_bytes, was.extra_specs), simulated)

    def _move(self, volume: _Volume, target: str) -> None:
        if (was := volume.recorded) is None:
            return
        simulated = volume.simulated
        # The move was made because of where the volume was. If the simulation put it elsewhere, it stays there.
        if simulated and simulated.pool == was.pool:
            moved = self.world.spot(target, simulated.size_bytes, simulated.extra_specs)
            if self.world.takes(moved, 0, target):
                simulated = moved
            else:
                self._refused_moves += 1
        self._relocate(volume, self.world.spot(target, was.size_bytes, was.extra_specs), simulated)

    def _relocate(self, volume: _Volume, recorded: Spot, simulated: Spot | None) -> None:
        self.world.count(volume.recorded, volume.simulated, -1)
        volume.recorded, volume.simulated = recorded, simulated
        self.world.count(recorded, simulated, 1)

    def result(self) -> Simulation:
        recorded, simulated = self.world.pools_now()
        pools = [
            PoolOutcome(was.name, to_gb(was.claimed_bytes), to_gb(now.claimed_bytes), _fill(was), _fill(now))
            for was, now in zip(recorded, simulated, strict=True)
        ]
        return Simulation(
            requests=self._recorded.placed + self._recorded.refused,
            changed=self._changed,
            recorded=self._recorded.outcome(recorded),
            simulated=self._simulated.outcome(simulated),
            refused_extends=self._refused_extends,
            refused_moves=self._refused_moves,
            pools=tuple(sorted(pools, key=lambda pool: pool.name)),
            skipped=dict(self.skipped),
        )
