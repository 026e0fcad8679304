"""Finds decisions in a trace."""

import heapq
import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import groupby, islice
from typing import TYPE_CHECKING

from capacity import wording
from capacity.errors import InvalidRequest, NotFound
from capacity.model import Explanation, Policy, Verdict
from capacity.model.decision import ALL, Choice
from capacity.trace import records
from capacity.trace.records import Folder, Folders, Record
from capacity.units import to_gb

if TYPE_CHECKING:
    from capacity.trace.cursors import Cursors

OUTCOMES = ("placed", "failed", "refused", "quota", "retried")
MAX_LIMIT = 10_000

# A file's time comes from a coarser clock than its records', or from a file server's.
_CLOCK_SLACK_S = 60
# The records that add to an earlier decision.
_NOTE = re.compile(rb'{"v":[0-9]+,"kind":"(failed|use)"')


@dataclass(frozen=True, slots=True)
class Leader:
    pool: str
    weight: float


@dataclass(frozen=True, slots=True)
class TracedDecision:
    id: str
    time: datetime
    #: create, claim, clone, snapshot, scratch or move; or extend, which is recorded only if it is refused.
    operation: str
    #: One of OUTCOMES.
    outcome: str
    attempt: int
    #: The choice, which holds the volume only if the outcome is "placed".
    pool: str | None
    size_gb: float
    tenant: str
    volume_type: str | None
    volume_id: str | None
    #: Of a snapshot or a clone.
    source_id: str | None
    claim_id: str | None
    policy: str
    leaders: tuple[Leader, ...]
    #: How many pools each filter excluded.
    filtered: Mapping[str, int]
    #: What the backend said, if it failed.
    cause: str | None
    #: For a refusal, the nearest pools' reasons, or the quota's.
    detail: str | None

    @property
    def took_its_pool(self) -> bool:
        """False where the quota or a rival came first."""
        return self.outcome in ("placed", "failed")

    @property
    def why(self) -> str:
        """In brief, from the record alone."""
        if self.cause or self.detail:
            return self.cause or self.detail or ""
        if self.outcome == "placed":
            return wording.why_chosen(Choice(self.policy, [each.pool for each in self.leaders], self.filtered))
        if self.outcome == "retried":
            return "not taken: a rival came first, or another of its batch was refused"
        return wording.ruled_out(self.filtered) or "there are no pools"


@dataclass(frozen=True, slots=True)
class ShownDecision(TracedDecision):
    #: The fields of the request that were set, its extra specs among them.
    request: Mapping[str, object]
    rules: Policy
    same_pool_as: tuple[str, ...]
    different_pool_from: tuple[str, ...]
    #: Every pool's, best first, worked out again from the recorded inputs.
    verdicts: tuple[Verdict, ...]
    largest_gb: float
    suggestions: tuple[str, ...]
    #: Set if there are no verdicts, or they lead to another choice than was recorded.
    problem: str | None


def list_decisions(
    folders: Folders,
    *,
    since: datetime | None = None,
    until: datetime | None = None,
    volume_id: str | None = None,
    tenant: str | None = None,
    outcome: str | None = None,
    limit: int = 50,
    marker: str | None = None,
) -> list[TracedDecision]:
    """A page, newest first. `marker` is the last id of the page before. A time without a zone is local."""
    if outcome is not None and outcome not in OUTCOMES:
        raise InvalidRequest(f"there is no outcome {outcome!r:.40}; there are {', '.join(OUTCOMES)}")
    if not 1 <= limit <= MAX_LIMIT:
        raise InvalidRequest(f"a limit must be 1 to {MAX_LIMIT}, not {limit}")
    start, end = since and since.astimezone(UTC), until and until.astimezone(UTC)
    line_filter = _LineFilter(volume_id, tenant, outcome, marker)
    newest = (_newest_first(folder, start, line_filter) for folder in records.distinct(folders))
    merged = heapq.merge(*newest, key=lambda each: (each.time, each.id), reverse=True)
    # The ledger has a folder twice if its machine was renamed.
    found = (next(same) for _, same in groupby(merged, lambda each: each.id))
    if marker is not None and not any(each.id == marker for each in found):
        raise NotFound(f"the trace has no decision {marker!r:.40} to go on from")
    matching = (
        each
        for each in found
        if (start is None or each.time >= start)
        and (end is None or each.time <= end)
        and volume_id in (None, each.volume_id)
        and tenant in (None, each.tenant)
        and outcome in (None, each.outcome)
    )
    return list(islice(matching, limit))


class _LineFilter:
    """Tells by its bytes that a line can't matter to a filtered list, at a fraction of the cost of parsing it."""

    def __init__(self, volume_id: str | None, tenant: str | None, outcome: str | None, marker: str | None) -> None:
        # A claim's decision doesn't name the volume that it became, and a failed one was written as placed.
        either = [(volume_id, "claim"), (tenant,), ("placed" if outcome == "failed" else outcome,)]
        self._needs = [list(map(_quoted, texts)) for texts in either if texts[0]]
        self._in_uses = [_quoted(text) for text in (volume_id, tenant) if text]
        self._failures_only = outcome == "failed"
        stream, _, seq = (marker or "").encode(errors="replace").partition(b"-")
        self._marker = marker and b'"stream":"%b","seq":%b,' % (stream, seq)

    def passes(self, line: bytes, later: Mapping[object, str]) -> bool:
        if note := _NOTE.match(line):
            # A note is kept until its decision comes, and would stay for good if that is filtered out.
            # So uses are filtered too. Failures are too few to matter.
            return note[1] == b"failed" or all(each in line for each in self._in_uses)
        if self._marker and self._marker in line:
            return True
        if self._failures_only and not later:
            return False
        return all(any(map(line.__contains__, either)) for either in self._needs)


def _quoted(text: str | None) -> bytes:
    return json.dumps(text, ensure_ascii=False).encode(errors="replace")


def _newest_first(folder: Folder, since: datetime | None, line_filter: _LineFilter) -> Iterator[TracedDecision]:
    # Reading backward, we meet a failure before its decision. The same goes for the use of a claim, which names
    # the volume that the claim became. Both are kept here until their decision comes.
    later: dict[object, str] = {}
    for file in reversed(folder):
        if since and file.changed_s() < since.timestamp() - _CLOCK_SLACK_S:
            continue
        for record in records.of_file(
            file, backward=True, states=False, only=lambda line: line_filter.passes(line, later)
        ):
            if record.made:
                yield _traced(record, later)
            else:
                _note(record, later)


def _note(record: Record, later: dict[object, str]) -> None:
    if record.kind == "failed":
        later["cause", str(record.fields.get("decision"))] = record.fields.get("cause", "")
    elif record.kind == "use":
        later["volume", str(record.fields.get("claim_id"))] = record.fields.get("volume_id", "")


def _traced(record: Record, later: dict[object, str]) -> TracedDecision:
    assert record.made
    made, fields = record.made, record.fields
    cause, became = later.pop(("cause", record.id), None), later.pop(("volume", str(fields.get("claim_id"))), None)
    return TracedDecision(
        id=record.id,
        time=record.time,
        operation=made.operation,
        outcome=made.outcome if cause is None else "failed",
        attempt=made.attempt,
        pool=made.decision.pool,
        size_gb=to_gb(made.request.size_bytes),
        tenant=made.request.tenant,
        volume_type=made.request.volume_type,
        volume_id=fields.get("volume_id", became),
        source_id=fields.get("source_id"),
        claim_id=fields.get("claim_id"),
        policy=made.policy.name,
        leaders=tuple(Leader(*each) for each in made.decision.leaders),
        filtered=made.decision.filtered,
        cause=cause,
        detail=fields.get("detail"),
    )


def show_decision(
    folders: Folders, decision_id: str, part: slice | None = ALL, cursors: "Cursors | None" = None
) -> ShownDecision:
    """With that part of the verdicts. With None, only what was recorded, which needs no look at any pool."""
    decision_id = decision_id.strip().lower()
    stream = decision_id.partition("-")[0].encode(errors="replace")
    for folder in records.distinct(folders) if stream else ():
        later: dict[object, str] = {}
        for file in reversed(folder):
            newest_first = records.of_file(file, backward=True, stream=stream, states=part is not None)
            for record in newest_first:
                if record.made and record.id == decision_id:
                    again = part and (cursors or new_cursors()).explain(file, record, newest_first, part)
                    return _shown(record, _traced(record, later), again)
                _note(record, later)
    raise NotFound(f"the trace has no decision {decision_id!r:.40}; old ones are rotated away")


def new_cursors() -> "Cursors":
    # It brings NumPy, which a listing shouldn't pay for.
    from capacity.trace.cursors import Cursors

    return Cursors()


def _shown(record: Record, traced: TracedDecision, again: Explanation | str | None) -> ShownDecision:
    assert record.made
    problem = None
    if not isinstance(again, Explanation):
        problem = again and f"the verdicts can't be worked out again: {again}"
        again = Explanation(traced.pool, traced.policy, traced.size_gb, ())
    elif again.pool != traced.pool:
        problem = f"deciding again chooses {again.pool or 'no pool'}: a plugin, or capacity itself, has changed"
    return ShownDecision(
        **{name: getattr(traced, name) for name in TracedDecision.__dataclass_fields__},
        request=record.fields["request"],
        rules=record.made.policy,
        same_pool_as=tuple(record.fields.get("same_pool_as", ())),
        different_pool_from=tuple(record.fields.get("different_pool_from", ())),
        verdicts=again.verdicts,
        largest_gb=again.largest_gb,
        suggestions=again.suggestions,
        problem=problem,
    )
