"""Judges the cgroups of one window together: who sends, and who could be hearing it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from miraged.detect import clock
from miraged.detect.clock import Clock, Levels
from miraged.detect.findings import Finding
from miraged.detect.settings import DetectionSettings
from miraged.evidence.records import Series

WINDOW_MS = 16_000

_LOAD_MS = 5000
_SAME_CLOCK = 0.01
_FEWEST_SYMBOLS = 20


@dataclass
class Carrier:
    kind: Literal["cache", "cpu"]
    unit: str
    values: Levels
    # Where a neighbour may have raised some of `values`: those that it cannot have.
    untouched: Levels | None = None
    span: int = 1  # How many steps one sample stands for.

    @property
    def levels(self) -> Levels:
        """Traffic spans orders of magnitude. Plus one, a flag of 0 or 1 has a contrast of 2."""
        return np.log1p(self.values)


@dataclass(eq=False)
class Subject:
    """A cgroup, or a column of a trace. All series of a window have one start and one step."""

    name: str
    carriers: list[Carrier]  # What it does of its own accord.
    felt: list[Levels]  # What a neighbour can do to it.
    load: Levels  # What the threshold is set on.
    polling: float = 0  # The share of its time that goes on reading the clock.
    cpus: frozenset[int] = frozenset({0})


@dataclass
class Judge:
    limits: DetectionSettings
    step_ms: float = 1
    tick_ms: float = 0
    sensor: str = "counters"
    caches: list[list[int]] = field(default_factory=lambda: [[0]])  # Each last-level one's CPUs.

    def findings(self, subjects: Sequence[Subject]) -> Iterator[Finding]:
        senders = {}
        for subject in subjects:
            yield from self._heavy(subject)
            if found := self._clock(subject):
                senders[subject] = found
        for subject, (carrier, ours) in senders.items():
            near = [s for s in subjects if s is not subject and self._share_cache(s, subject)]
            theirs = [senders[other][1] for other in near if other in senders]
            if carrier.kind == "cpu" or not any(_echoes(ours, each) for each in theirs):
                yield self._sender(subject, carrier, ours, near)

    def _heavy(self, subject: Subject) -> Iterator[Finding]:
        steps = max(1, round(_LOAD_MS / self.step_ms))
        recent = subject.load[-steps:]
        recent = np.sort(recent[~np.isnan(recent)])
        recent = recent[: len(recent) - len(recent) // 100]  # A stalled virtual CPU times long.
        probed = self.sensor == "probe"
        limit = self.limits.probe_time if probed else self.limits.miss_rate
        if len(recent) > steps / 10 and recent.mean() > limit:
            name = "probe_ns" if probed else "misses_a_second"
            mean = round(float(recent.mean()))
            yield Finding(
                "cache.miss_rate",
                "notice",
                subject.name,
                [],
                {"sensor": self.sensor, name: mean, "threshold": limit},
            )

    def _clock(self, subject: Subject) -> tuple[Carrier, Clock] | None:
        for carrier in subject.carriers:
            blur = self.limits.cpu_blur if carrier.kind == "cpu" else self.limits.cache_blur
            levels, span = carrier.levels, carrier.span
            found = clock.find(levels, span, self.step_ms, self.tick_ms, self.limits, blur)
            if found and (carrier.untouched is None or self._bears_out(carrier.untouched, found)):
                return carrier, found
        return None

    def _bears_out(self, values: Levels, found: Clock) -> bool:
        """Whether these samples alone, too few to show a clock, have the symbols' two levels."""
        means = clock.Averager(np.log1p(values)).means(found.bounds)
        low, high = (means[(found.symbols == bit) & ~np.isnan(means)] for bit in (0, 1))
        if min(len(low), len(high)) < _FEWEST_SYMBOLS:
            return False
        return bool(np.quantile(high, 0.25) - np.quantile(low, 0.75) > np.log(self.limits.contrast))

    def _share_cache(self, a: Subject, b: Subject) -> bool:
        return any(a.cpus.intersection(cpus) and b.cpus.intersection(cpus) for cpus in self.caches)

    def _sender(
        self, subject: Subject, carrier: Carrier, found: Clock, near: list[Subject]
    ) -> Finding:
        listeners = [s.name for s in near if s.polling >= self.limits.listener_share]
        locked = [s.name for s in near if _lock_score(found, s) >= self.limits.lock_score]
        symbol_ms = found.period * self.step_ms
        figures: dict[str, str | int | float] = {
            "sensor": self.sensor,
            "carrier": carrier.kind,
            "symbol_ms": round(float(symbol_ms), 2),
            "symbols_a_second": round(float(1000 / symbol_ms), 1),
            "symbols": len(found.symbols),
            "clock_score": round(found.score, 1),
            "contrast": round(found.contrast, 2),
            "blur": round(found.blur, 2),
            "repetition": round(found.repetition, 2),
            "listeners": len(listeners),
            "locked_peers": len(locked),
        }
        stretch = carrier.values[found.since :]
        values = [None if np.isnan(value) else round(value) for value in stretch.tolist()]
        series = Series(carrier.unit, self.step_ms, values)
        if peers := sorted({*listeners, *locked}):
            return Finding("cache.channel", "critical", subject.name, peers, figures, series)
        return Finding("cache.sender", "warning", subject.name, [], figures, series)


def _echoes(ours: Clock, theirs: Clock) -> bool:
    """Whoever shares a core's caches with a sender has its traffic too, more faintly."""
    return abs(ours.period / theirs.period - 1) < _SAME_CLOCK and theirs.contrast > ours.contrast


def _lock_score(sender: Clock, peer: Subject) -> float:
    """How far the peer's likeness to the symbols stands out from that of its shifted copies.

    A textbook test of correlation takes samples to be independent, which no workload's are.
    """
    best = 0.0
    for series in peer.felt:
        heard = clock.Averager(np.log1p(series)).means(sender.bounds)
        if np.count_nonzero(~np.isnan(heard)) >= _FEWEST_SYMBOLS:
            likeness = clock.correlations(sender.symbols, heard)
            best = max(best, abs(likeness[0]) / max(likeness[2:-1].std(), 1e-9))
    return float(best)
