"""How one figure grows, and when it will have grown by so much more."""

import math
from typing import Literal, NamedTuple

WEEK = 7
# A figure this many standard deviations from where it was expected has really moved.
_SURPRISE = 3
# A steep rise is expected to go on if it has lasted this many samples. Two are enough if it would fill the pool
# within this many days.
_RUNAWAY_STEPS, _IMMINENT_DAYS = 3, 1
# Large deletes that recur are trusted to come again within so long.
_CLEANUP_DAYS = 31
# Growth that may be mere chance is worth a warning only if it would fill the pool within so long.
_DOUBTFUL_DAYS = 365


class OneOff(NamedTuple):
    day: float
    amount: float


class Surge(NamedTuple):
    """A one-off rise that includes the last sample."""

    steps: int
    per_day: float
    #: At that sample.
    figure: float


class Span(NamedTuple):
    """In days from now. The latest may be endless."""

    earliest: float
    likely: float
    latest: float


class Trend(NamedTuple):
    """The figure is a random walk with drift, plus a weekly cycle, plus noise that passes."""

    per_day: float
    per_day_variance: float
    #: What a day of the random walk adds to the level's variance.
    walk_variance: float
    noise_variance: float
    #: What each day of the week adds, counting from the last sample's.
    weekly: tuple[float, ...]
    #: Days since 1970, as are the others.
    last_day: float
    level: float
    level_variance: float
    #: The half width of a range, in standard deviations. It is larger for few samples.
    spread: float
    #: Of the steps that the trend leaves unexplained.
    skew: float
    #: Since when it has had this rate, if it had another before.
    changed_day: float | None = None

    def days_until(self, today: float, figure: float, headroom_bytes: float) -> Span | None:
        """From `figure`, where it stands today. None if it doesn't grow, or chance would explain its growth."""
        if self.per_day <= math.sqrt(self.per_day_variance):
            return None
        level, variance = self._level_on(today, figure)
        peak, noise = max(self.weekly), math.sqrt(self.noise_variance)
        gap = max(0, figure + headroom_bytes - level - peak)
        # Of the days that it spends near the limit, one with upward noise is the first to reach it.
        lift = 0.3 * noise * math.sqrt(math.log1p(noise / self.per_day))
        likely = self._next_peak(today, max(0, gap - lift) / self.per_day, peak)
        _, latest = self._range(gap, variance, self.spread)
        if latest == math.inf and likely > _DOUBTFUL_DAYS:
            return None
        # A few large volumes so far mean that larger ones may come.
        earliest, _ = self._range(gap, variance, self.spread * (1 + min(max(0, self.skew), 4) / 3))
        return Span(min(likely, earliest), likely, max(likely, latest + (WEEK if peak else 0)))

    def _range(self, gap: float, level_variance: float, spread: float) -> tuple[float, float]:
        """The two days t on which (per_day * t - gap) ** 2 is spread ** 2 times the figure's variance."""
        a = self.per_day**2 - spread**2 * self.per_day_variance
        b = self.per_day * gap + spread**2 * self.walk_variance / 2
        c = gap**2 - spread**2 * (level_variance + self.noise_variance)
        root = math.sqrt(max(0, b**2 - a * c))
        return c / (b + root) if c > 0 else 0, (b + root) / a if a > 0 else math.inf

    def _level_on(self, today: float, figure: float) -> tuple[float, float]:
        """Today's level and its variance, by one step of a Kalman filter."""
        ahead = today - self.last_day
        expected = self.level + self.per_day * ahead
        variance = self.level_variance + self.walk_variance * abs(ahead) + self.per_day_variance * ahead**2
        surprise, total = figure - self._cycle(today) - expected, variance + self.noise_variance
        gain = variance / total if surprise**2 < _SURPRISE**2 * total else 1
        return expected + gain * surprise, gain * self.noise_variance

    def _cycle(self, day: float) -> float:
        whole, part = divmod(day - self.last_day, 1)
        return self.weekly[int(whole) % WEEK] * (1 - part) + self.weekly[int(whole + 1) % WEEK] * part

    def _next_peak(self, today: float, days: float, peak: float) -> float:
        """The days until the weekly cycle lifts the level to the limit. Before `days`, even its peak can't."""
        if not peak:
            return days
        first = math.ceil(today + days - self.last_day) + self.last_day - today
        later = (first + more for more in range(WEEK))
        return next((t for t in later if self.per_day * (t - days) + self._cycle(today + t) >= peak), first + WEEK - 1)


class Growth(NamedTuple):
    """A figure's trend, and what its largest steps could mean instead."""

    usual: Trend
    one_offs: tuple[OneOff, ...] = ()
    #: With every large rise and no large fall, where that differs.
    worst: Trend | None = None
    has_cleanups: bool = False
    surge: Surge | None = None

    def outcome(self, today: float, figure: float, headroom_bytes: float) -> "Outcome":
        span, rate = self.usual.days_until(today, figure, headroom_bytes), self.usual.per_day
        worst = self.worst.days_until(today, figure, headroom_bytes) if self.worst else None
        latest, earliest = span.latest if span else math.inf, worst.earliest if worst else math.inf
        # A surge is over if the figure has fallen by half a day's rise since the last sample.
        if (surge := self.surge) and figure > surge.figure - surge.per_day / 2:
            days = max(0, headroom_bytes) / surge.per_day
            if surge.steps >= _RUNAWAY_STEPS or (surge.steps > 1 and days < _IMMINENT_DAYS):
                return Outcome(Span(min(earliest, days / 2), days, max(latest, days)), surge.per_day, "surge")
            earliest = min(earliest, days)
        likely = span.likely if span else math.inf
        if self.worst and worst and self.has_cleanups and worst.likely < min(_CLEANUP_DAYS, likely):
            return Outcome(Span(earliest, worst.likely, max(latest, worst.likely)), self.worst.per_day, "cleanups")
        return Outcome(span._replace(earliest=min(span.earliest, earliest)) if span else None, rate, "usual")


class Outcome(NamedTuple):
    span: Span | None
    per_day: float
    basis: Literal["usual", "surge", "cleanups"]
