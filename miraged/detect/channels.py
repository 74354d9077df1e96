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
_FEWEST_SYMBOLS, _FEWEST_OF_EACH = 20, 5
_SLACK = 0.02  # Of a symbol, and at least a step.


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
        for subject in subjects:
            yield from self._heavy(subject)
            if sending := self._clock(subject):
                carrier, found = sending
                near = [s for s in subjects if s is not subject and self._share_cache(s, subject)]
                if carrier.kind == "cpu" or not any(self._echoes(subject, s, found) for s in near):
                    yield self._sender(subject, carrier, found, near)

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
            if not found or (carrier.kind == "cpu" and not _stops_on_time(carrier.values, found)):
                continue
            # The untouched samples may be too few to show a clock, but must bear this one out.
            if carrier.untouched is None or self._swing(carrier.untouched, found, _FEWEST_SYMBOLS):
                return carrier, found
        return None

    def _swing(self, values: Levels, found: Clock, fewest: int) -> float | None:
        """How far a series rises for a 1: zero unless plainly so, None if too little is known."""
        zeroes, ones = found.by_symbol(np.log1p(values))
        if min(len(zeroes), len(ones)) < fewest:
            return None
        low, high = np.exp([np.quantile(zeroes, 0.75), np.quantile(ones, 0.25)])
        return float(high - low) if high > low * self.limits.contrast else 0

    def _echoes(self, subject: Subject, peer: Subject, found: Clock) -> bool:
        """Whoever shares a cache with a sender has its traffic too, more faintly.

        That holds whether or not the peer has yet shown a clock of its own.
        """
        ours, theirs = self._swings(subject, found), self._swings(peer, found)
        for source in sorted(ours.keys() & theirs.keys()):
            if ours[source] or theirs[source]:
                return theirs[source] > ours[source]
        return any(theirs.values())

    def _swings(self, subject: Subject, found: Clock) -> dict[tuple[bool, int], float]:
        """By kind of series. Those that a neighbour can least sway sort first."""
        swings: dict[tuple[bool, int], float] = {}
        for carrier in subject.carriers:
            swing = self._swing(carrier.values, found, _FEWEST_OF_EACH)
            if carrier.untouched is None and swing is not None:
                source = carrier.kind == "cache", carrier.span
                swings[source] = max(swing, swings.get(source, 0))
        return swings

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


def _stops_on_time(runnable: Levels, found: Clock) -> bool:
    """A job that a timer starts stops when its work is done. A sender keeps time at both ends."""
    changes = np.diff(runnable[max(0, int(found.start)) :])
    rises, falls = (
        np.exp(2j * np.pi * np.flatnonzero(changes == sign) / found.period) for sign in (1, -1)
    )
    if len(falls) < len(rises) / 2 or not len(rises):  # It was kept waiting, which hid them.
        return True
    starts, stops = (np.abs(np.angle(each / rises.sum())).mean() for each in (rises, falls))
    return bool(stops <= 1.5 * starts + 2 * np.pi * max(_SLACK, 1 / found.period))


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
