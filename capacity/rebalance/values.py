"""What goes into planning, and what comes out."""

import json
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any, NamedTuple, TypedDict, cast

from capacity.accounting import usage
from capacity.errors import InvalidRequest
from capacity.model import Policy, PoolState, Request
from capacity.model.load import SPACE_METRICS, Load
from capacity.units import MAX_VOLUME_BYTES, to_gb

DEFAULT_THRESHOLD = 0.1
DEFAULT_WEIGHT = 1.0
PLAN_VERSION = 1
MAX_PLAN_BYTES = 128 << 20


@dataclass(frozen=True, slots=True)
class Settings:
    metrics: tuple[str, ...] = ("provisioned",)
    #: Each has every metric.
    thresholds: Mapping[str, float] = field(default_factory=lambda: {"provisioned": DEFAULT_THRESHOLD})
    weights: Mapping[str, float] = field(default_factory=lambda: {"provisioned": DEFAULT_WEIGHT})
    pool_choice: str = "fullsearch"
    retry_count: int = 1
    #: Nobody chose the metrics, so `allocated` is left out where no pool can run out of physical space.
    by_default: bool = False

    @classmethod
    def from_conf(cls, section: Any) -> "Settings":
        """From `[rebalance]`."""
        return cls(
            tuple(section.metrics or SPACE_METRICS),
            dict(section.thresholds),
            dict(section.weights),
            section.pool_choice,
            section.retry_count,
            by_default=not section.metrics,
        )

    def for_pools(self, pools: Iterable[PoolState]) -> "Settings":
        if self.by_default and self.weights["provisioned"] and not any(map(usage.can_run_out, pools)):
            return replace(self, metrics=("provisioned",))
        return self


class PlacedVolume(NamedTuple):
    id: str
    pool: str
    size_bytes: int
    #: The physical space that it takes. None has it estimated from its pool's figures.
    allocated_bytes: int | None
    #: What it was placed with. Similar volumes share one Request object, so ignore the size in it.
    request: Request
    policy: Policy
    #: Why it can't move now, in a word or two: "attached".
    pinned: str | None = None
    #: The ids of the volumes that it must not share a pool with. Only one of a pair needs to list the other.
    apart: tuple[str, ...] = ()
    #: Without `allocated_bytes`, an older figure. No estimate goes below it.
    last_written_bytes: int = 0


@dataclass(frozen=True, slots=True)
class PlannerInput:
    pools: Sequence[PoolState]
    volumes: Sequence[PlacedVolume]
    #: By pool name: why this process can't copy from or to that pool.
    no_copy_reasons: Mapping[str, str] = field(default_factory=dict)
    #: By metric.
    loads: Mapping[str, Load] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Move:
    volume_id: str
    source: str
    target: str
    size_bytes: int

    @property
    def size_gb(self) -> float:
        return to_gb(self.size_bytes)


@dataclass(frozen=True, slots=True)
class Change:
    before: float
    after: float


@dataclass(frozen=True, slots=True)
class Group:
    """Pools that can exchange volumes, and so are compared."""

    pools: tuple[str, ...]
    #: By metric.
    deviations: Mapping[str, Change]


@dataclass(frozen=True, slots=True)
class Plan:
    #: In order: a move may need the room that an earlier one leaves.
    moves: tuple[Move, ...] = ()
    #: After the moves every metric is within its threshold, and no pool was left out for lack of a measurement.
    balanced: bool = True
    #: By metric.
    thresholds: Mapping[str, float] = field(default_factory=dict)
    groups: tuple[Group, ...] = ()
    #: By pool, then by metric; 1 is full.
    shares: Mapping[str, Mapping[str, Change]] = field(default_factory=dict)
    #: Why it stopped short, and what was left out.
    notes: tuple[str, ...] = ()

    @property
    def total_gb(self) -> float:
        return to_gb(sum(move.size_bytes for move in self.moves))

    @property
    def deviations(self) -> dict[str, Change]:
        """By metric, the largest of any group. Empty where no pools were compared."""
        return {
            metric: Change(
                max(group.deviations[metric].before for group in self.groups),
                max(group.deviations[metric].after for group in self.groups),
            )
            for metric in (self.thresholds if self.groups else ())
        }

    def to_json(self) -> dict[str, Any]:
        return {
            "version": PLAN_VERSION,
            "moves": [asdict(move) | {"size_gb": move.size_gb} for move in self.moves],
            "total_gb": self.total_gb,
            "balanced": self.balanced,
            "thresholds": dict(self.thresholds),
            "deviations": _changes_to_json(self.deviations),
            "groups": [{"pools": list(g.pools), "deviations": _changes_to_json(g.deviations)} for g in self.groups],
            "shares": {pool: _changes_to_json(changes) for pool, changes in self.shares.items()},
            "notes": list(self.notes),
        }

    @classmethod
    def from_json(cls, value: object) -> "Plan":
        """The inverse of `to_json`. `size_gb`, `total_gb` and `deviations` are worked out anew."""
        import msgspec  # Here, so that only a command that reads a plan pays for it.

        try:
            if (version := msgspec.convert(value, _Versioned)["version"]) != PLAN_VERSION:
                raise InvalidRequest(f"the plan has version {version}, and only {PLAN_VERSION} is known: plan again")
            plan = msgspec.convert(value, cls)
        except (msgspec.ValidationError, UnicodeError) as error:
            raise InvalidRequest(f"this is not a valid plan: {error}") from None
        # The defaults are for code. In a file, a missing field is a mistake.
        if missing := [each.name for each in fields(cls) if each.name not in cast(Mapping[str, Any], value)]:
            raise InvalidRequest(f"plan has no {missing[0]!r}")
        _check_moves(plan.moves)
        _check_metrics(plan)
        return plan

    @classmethod
    def read(cls, path: Path) -> "Plan":
        """From a file that holds what `to_json` gave."""
        try:
            with path.open("rb") as file:
                content = file.read(MAX_PLAN_BYTES + 1)
            if len(content) > MAX_PLAN_BYTES:
                raise InvalidRequest(f"a plan can be at most {MAX_PLAN_BYTES >> 20} MiB")
            return cls.from_json(json.loads(content))
        except OSError as error:
            raise InvalidRequest(f"{path}: {error.strerror}") from error
        except (ValueError, RecursionError) as error:
            raise InvalidRequest(f"{path} is not JSON: {error}") from error
        except InvalidRequest as error:
            raise InvalidRequest(f"{path}: {error}") from error


class _Versioned(TypedDict):
    version: int


def _check_moves(moves: Sequence[Move]) -> None:
    seen = set()
    for index, move in enumerate(moves):
        if not 0 < move.size_bytes <= MAX_VOLUME_BYTES:
            raise InvalidRequest(f"plan.moves[{index}].size_bytes must be a volume's size, not {move.size_bytes!r:.40}")
        if move.source == move.target:
            raise InvalidRequest(f"plan.moves[{index}].target must be another pool than the source")
        if move.volume_id in seen:
            raise InvalidRequest(f"plan.moves[{index}] moves volume {move.volume_id!r:.40} a second time")
        seen.add(move.volume_id)


def _check_metrics(plan: Plan) -> None:
    tables = {f"groups[{index}].deviations": group.deviations for index, group in enumerate(plan.groups)}
    tables |= {f"shares.{pool}": changes for pool, changes in plan.shares.items()}
    for metric, threshold in plan.thresholds.items():
        if not 0 <= threshold < math.inf:
            raise InvalidRequest(f"plan.thresholds.{metric} must be a number from 0 up, not {threshold}")
        for name, changes in tables.items():
            if metric not in changes:
                raise InvalidRequest(f"plan.{name} has no {metric!r}")
            if not all(0 <= figure < math.inf for figure in (changes[metric].before, changes[metric].after)):
                raise InvalidRequest(f"plan.{name}.{metric} must have numbers from 0 up")


def _changes_to_json(changes: Mapping[str, Change]) -> dict[str, dict[str, float]]:
    return {metric: asdict(change) for metric, change in changes.items()}
