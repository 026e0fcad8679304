"""What goes into planning, and what comes out."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from capacity.errors import InvalidRequest
from capacity.model import Policy, PoolState, Request
from capacity.model.load import Load
from capacity.units import MAX_VOLUME_BYTES, to_gb

DEFAULT_THRESHOLD = 0.1
DEFAULT_WEIGHT = 1.0
PLAN_VERSION = 1
MAX_PLAN_BYTES = 128 << 20

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Settings:
    metrics: tuple[str, ...] = ("provisioned",)
    #: Each has every metric.
    thresholds: Mapping[str, float] = field(default_factory=lambda: {"provisioned": DEFAULT_THRESHOLD})
    weights: Mapping[str, float] = field(default_factory=lambda: {"provisioned": DEFAULT_WEIGHT})
    pool_choice: str = "fullsearch"
    retry_count: int = 1

    @classmethod
    def from_conf(cls, section: Any) -> "Settings":
        """From `[rebalance]`."""
        return cls(
            tuple(section.metrics),
            dict(section.thresholds),
            dict(section.weights),
            section.pool_choice,
            section.retry_count,
        )


class PlacedVolume(NamedTuple):
    id: str
    pool: str
    size_bytes: int
    #: The physical space that it takes. None has it estimated from its pool's figures.
    allocated_bytes: int | None
    #: What it was placed with. Like volumes share one, so its size is not read.
    request: Request
    policy: Policy
    #: Why it can't move now, in a word or two: "attached".
    pinned: str | None = None
    #: The ids of the volumes that it must not share a pool with. One of the two saying so is enough.
    apart: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class Snapshot:
    pools: Sequence[PoolState]
    volumes: Sequence[PlacedVolume]
    #: The pools that this process can't copy from or to, with the reason.
    sealed: Mapping[str, str] = field(default_factory=dict)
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
    #: After the moves every metric is within its threshold, and no pool was left out for want of a measurement.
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
        root = _Field(value, "plan")
        if (version := root["version"].of(int)) != PLAN_VERSION:
            raise InvalidRequest(f"the plan has version {version}, and only {PLAN_VERSION} is known: plan again")
        thresholds = {metric: each.number() for metric, each in root["thresholds"].items()}
        return cls(
            moves=_moves(root["moves"]),
            balanced=root["balanced"].of(bool),
            thresholds=thresholds,
            groups=tuple(
                Group(each["pools"].texts(), each["deviations"].changes(thresholds)) for each in root["groups"].each()
            ),
            shares={pool: each.changes(thresholds) for pool, each in root["shares"].items()},
            notes=root["notes"].texts(),
        )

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


_JSON_KINDS = {dict: "an object", list: "an array", str: "text", int: "a whole number", bool: "true or false"}


@dataclass(frozen=True, slots=True)
class _Field:
    """A JSON value that can say where it stands."""

    value: object
    place: str

    def wrong(self, wanted: str) -> InvalidRequest:
        return InvalidRequest(f"{self.place} must be {wanted}, not {self.value!r:.40}")

    def of(self, kind: type[T]) -> T:
        if type(self.value) is not kind:
            raise self.wrong(_JSON_KINDS[kind])
        return self.value

    def __getitem__(self, key: str) -> "_Field":
        if key not in self.of(dict):
            raise InvalidRequest(f"{self.place} has no {key!r}")
        return _Field(self.of(dict)[key], f"{self.place}.{key}")

    def items(self) -> list[tuple[str, "_Field"]]:
        return [(key, self[key]) for key in self.of(dict)]

    def each(self) -> list["_Field"]:
        return [_Field(item, f"{self.place}[{index}]") for index, item in enumerate(self.of(list))]

    def texts(self) -> tuple[str, ...]:
        return tuple(item.of(str) for item in self.each())

    def number(self) -> float:
        if isinstance(self.value, bool) or not isinstance(self.value, int | float) or not 0 <= self.value < math.inf:
            raise self.wrong("a number from 0 up")
        return self.value

    def changes(self, metrics: Mapping[str, float]) -> dict[str, Change]:
        return {metric: Change(self[metric]["before"].number(), self[metric]["after"].number()) for metric in metrics}


def _moves(listed: _Field) -> tuple[Move, ...]:
    moves: dict[str, Move] = {}
    for each in listed.each():
        move = Move(
            each["volume_id"].of(str), each["source"].of(str), each["target"].of(str), each["size_bytes"].of(int)
        )
        if not 0 < move.size_bytes <= MAX_VOLUME_BYTES:
            raise each["size_bytes"].wrong("a volume's size")
        if move.source == move.target:
            raise each["target"].wrong("another pool than the source")
        if move.volume_id in moves:
            raise InvalidRequest(f"{each.place} moves volume {move.volume_id!r:.40} a second time")
        moves[move.volume_id] = move
    return tuple(moves.values())


def _changes_to_json(changes: Mapping[str, Change]) -> dict[str, dict[str, float]]:
    return {metric: asdict(change) for metric, change in changes.items()}
