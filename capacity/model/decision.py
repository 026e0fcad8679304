"""What goes into a placement decision, and what comes out."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from types import MappingProxyType
from typing import Any, NamedTuple

#: Where a part of the verdicts may be asked for.
ALL = slice(None)


class Request(NamedTuple):
    """A request with every name resolved, so that deciding needs no ledger."""

    size_bytes: int
    tenant: str = "default"
    volume_type: str | None = None
    extra_specs: Mapping[str, str] = MappingProxyType({})
    #: Names or globs, of pools or of backends. None allows all.
    pools: tuple[str, ...] | None = None
    host: str | None = None
    availability_zone: str | None = None
    #: Affinity: the volume must go to one of these pools, and to none of `apart_from`.
    together_on: tuple[str, ...] | None = None
    apart_from: tuple[str, ...] = ()
    #: Pools that have been tried, or that the volume is leaving.
    excluded: tuple[str, ...] = ()
    #: (index, count): look only at that share of the pools.
    shard: tuple[int, int] | None = None
    #: Seeds any chance, so that the decision can be repeated.
    seed: str = ""
    #: The pool of a clone's source, where it can be made at once. That pool wins if it fits.
    beside: str | None = None
    #: A snapshot or a scratch copy: it goes `beside` or nowhere, takes nothing but space, and no policy applies.
    space_only: bool = False
    #: With `space_only`, it is an extend: the size that the volume has now.
    from_bytes: int = 0


@dataclass(frozen=True, slots=True)
class Policy:
    name: str
    #: The filters to run, besides those that always do.
    filters: tuple[str, ...] = ()
    #: (plugin, multiplier)
    weighers: tuple[tuple[str, float], ...] = ()
    #: Globs of the pools that it may use. None allows all.
    pools: tuple[str, ...] | None = None


class VerdictKind(StrEnum):
    FITS = "fits"
    FULL = "full"  # suits the request, but lacks room
    UNSUITABLE = "unsuitable"  # no amount of room would help
    DOWN = "down"  # down or disabled


@dataclass(frozen=True, slots=True)
class Verdict:
    pool: str
    kind: VerdictKind
    #: The filter that excluded the pool, and its reason.
    filter: str | None = None
    reason: str | None = None
    weight: float | None = None
    room_gb: float = 0
    #: Tells the two causes of DOWN apart.
    disabled: bool = False

    @property
    def word(self) -> str:
        return "disabled" if self.disabled else self.kind.value


@dataclass(frozen=True)
class Verdicts:
    """Every pool's verdict, in order. Wording one takes time and most are never read, so that waits until one is."""

    #: By pool.
    kinds: Mapping[str, VerdictKind]
    on: Callable[[str], Verdict]

    @classmethod
    def of(cls, verdicts: Iterable[Verdict]) -> "Verdicts":
        by_pool = {each.pool: each for each in verdicts}
        return cls({name: each.kind for name, each in by_pool.items()}, by_pool.__getitem__)

    def pools(self, kind: VerdictKind) -> list[str]:
        return [name for name, its in self.kinds.items() if its is kind]

    def __iter__(self) -> Iterator[Verdict]:
        return map(self.on, self.kinds)

    def __len__(self) -> int:
        return len(self.kinds)

    def __reduce__(self) -> tuple[Any, ...]:
        # A refusal may be pickled, to pass from one process to another.
        return Verdicts.of, (list(self),)


class Choice(NamedTuple):
    """What the ledger keeps of a decision, so that a volume's reason outlasts the trace."""

    policy: str
    #: The best few pools, the chosen one first.
    leaders: Sequence[str]
    filtered: Mapping[str, int]


class Decision(NamedTuple):
    """The bounded record of one pass. Each pool's verdict can be worked out again from the inputs."""

    pool: str | None
    #: The best few, as (pool, weight).
    leaders: tuple[tuple[str, float], ...]
    #: How many pools each filter excluded.
    filtered: Mapping[str, int]


@dataclass(frozen=True, slots=True)
class Explanation:
    pool: str | None
    policy: str
    size_gb: float
    verdicts: tuple[Verdict, ...]
    #: The largest size that fits now.
    largest_gb: float = 0
    #: For a refusal: the smallest changes that would make it fit.
    suggestions: tuple[str, ...] = ()
    #: Set where the tenant's quota refuses it, whatever the pools say.
    quota: str | None = None
