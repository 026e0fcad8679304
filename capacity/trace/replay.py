"""Makes every recorded decision again, from the recorded inputs alone."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime

from capacity.errors import CapacityError, describe
from capacity.model import Decision
from capacity.trace import records
from capacity.trace.records import MALFORMED, Folders, Record
from capacity.trace.streams import NO_STATE, Streams

MAX_DIFFERENCES = 100


@dataclass(frozen=True, slots=True)
class Difference:
    id: str
    time: datetime
    recorded_pool: str | None
    replayed_pool: str | None
    #: What differs: the choice, or else the leaders' weights or the counts of excluded pools.
    message: str


@dataclass(frozen=True, slots=True)
class Replay:
    #: `same`, `different` and all of `skipped` add up to this.
    decisions: int
    same: int
    different: int
    #: The first MAX_DIFFERENCES.
    differences: tuple[Difference, ...]
    #: How many decisions could not be made again, by reason.
    skipped: Mapping[str, int]
    damaged_lines: int
    #: Numbers that a writer's stream skips.
    missing_records: int


def replay(folders: Folders) -> Replay:
    streams = Streams()
    same = different = 0
    differences: list[Difference] = []
    skipped: Counter[str] = Counter()
    for record in records.recorded(folders):
        known = streams.follow(record)
        if record.made is None:
            continue
        if known is None:
            skipped[NO_STATE] += 1
            continue
        try:
            again = known.scheduler.decide(record.made.request, record.made.policy)
        except (CapacityError, *MALFORMED) as error:
            skipped[describe(error)] += 1
            continue
        if again == record.made.decision:
            same += 1
        else:
            different += 1
            if different <= MAX_DIFFERENCES:
                differences.append(_difference(record, record.made.decision, again))
    decisions = same + different + skipped.total()
    return Replay(
        decisions, same, different, tuple(differences), dict(skipped), streams.damaged_lines, streams.missing_records
    )


def _difference(record: Record, then: Decision, now: Decision) -> Difference:
    if then.pool != now.pool:
        message = f"it chose {then.pool or 'no pool'}, and now chooses {now.pool or 'no pool'}"
    elif then.leaders != now.leaders:
        message = f"the leaders were {dict(then.leaders)}, and are now {dict(now.leaders)}"
    else:
        message = f"the filters excluded {then.filtered}, and now exclude {now.filtered}"
    return Difference(record.id, record.time, then.pool, now.pool, message)
