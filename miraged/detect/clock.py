"""Finds a symbol clock in one series.

A sender holds one of two levels for whole symbols, in an order that cannot be foretold. Honest
work has clocks too, but it either repeats itself or lets its level change in mid-symbol.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from miraged.detect.settings import DetectionSettings

# Evenly spaced, on a scale where a step up matters equally at any level. NaN is "not known".
Levels = NDArray[np.float64]

_BLOCKS = 2048  # At each scale. A longer stretch would lose a clock that drifts.
# Symbol lengths, in blocks. One octave at a time, so that a clock never vies with its harmonic.
_OCTAVE, _FINEST = (3, 6), (2, 3)
_LONGEST_MS = 250
_SPECTRUM = 8 * _BLOCKS  # In half blocks, padded so that the period comes out finely.
_FEWEST_CHANGES = 0.28  # Random bits change at half of their boundaries; a harmonic at a quarter.
_AS_SHARP = 0.03
_EVENLY_SEEN = 0.7
_LAGS = 32
_LONGEST_BEAT = 4
_MOSTLY = 0.85


@dataclass
class Clock:
    period: float  # In steps of the series, like `start`.
    start: float  # The first boundary between symbols.
    symbols: Levels  # 0, 1 or NaN.
    score: float
    contrast: float
    blur: float
    repetition: float
    since: int = 0  # The same stretch, from this step on, gives the same clock.

    @property
    def bounds(self) -> Levels:
        return self.start + np.arange(len(self.symbols) + 1) * self.period

    def by_symbol(self, levels: Levels) -> list[Levels]:
        """Another series' known means during the 0s, and during the 1s."""
        means = Averager(levels).means(self.bounds)
        return [means[(self.symbols == bit) & ~np.isnan(means)] for bit in (0, 1)]


class Averager:
    """Means of the known values between any bounds, each in constant time."""

    def __init__(self, levels: Levels) -> None:
        self.levels, known = levels, ~np.isnan(levels)
        self.places = np.flatnonzero(known)
        self.counts = np.concatenate([[0], np.cumsum(known)])
        self._totals = np.concatenate([[0.0], np.cumsum(levels[known])])

    def means(self, bounds: Levels) -> Levels:
        before = self.counts[np.clip(np.rint(bounds).astype(int), 0, len(self.counts) - 1)]
        with np.errstate(invalid="ignore"):
            found: Levels = np.diff(self._totals[before]) / np.diff(before)
        return found


def find(
    levels: Levels,
    span: int,
    step_ms: float,
    tick_ms: float,
    limits: DetectionSettings,
    blur: float,
) -> Clock | None:
    """`tick_ms` is the scheduler's, which puts a clock of its own into any busy cgroup."""
    series, block = Averager(levels), span
    clocks: list[Clock] = []
    if not len(series.places) or np.ptp(levels[series.places]) < np.log(limits.contrast):
        return None
    while block == span or _OCTAVE[0] * block * step_ms < _LONGEST_MS:
        clocks += _at_scale(
            series, block, (_OCTAVE, _FINEST) if block == span else (_OCTAVE,), limits
        )
        block *= 2
    clocks = [
        clock
        for clock in clocks
        if clock.blur <= blur and abs(clock.period * step_ms - tick_ms) > tick_ms / 200
    ]
    # Half of the true period reads as sharply as the period itself.
    sharp = min((clock.blur for clock in clocks), default=0) + _AS_SHARP
    return max((c for c in clocks if c.blur <= sharp), key=lambda c: c.period, default=None)


def correlations(a: Levels, b: Levels) -> Levels:
    """Of `a` with `b` at each circular shift, taking what is unknown to be average."""
    a, b = (np.nan_to_num(each - np.nanmean(each)) for each in (a, b))
    products = np.fft.irfft(np.fft.rfft(a).conj() * np.fft.rfft(b), len(a))
    return products / max(float(np.sqrt((a @ a) * (b @ b))), 1e-12)


def _at_scale(
    series: Averager, block: int, ranges: Sequence[tuple[int, int]], limits: DetectionSettings
) -> Iterator[Clock]:
    bounds = np.arange(len(series.counts) - 1, -1, -block)[_BLOCKS::-1]
    values = series.means(bounds.astype(float))
    places = np.flatnonzero(~np.isnan(values))
    if len(places) < max(8, 2 * limits.clock_score):
        return
    values = values[places]
    low, high = _two_levels(values)
    if high - low < np.log(limits.contrast):
        return
    middle = (low + high) / 2
    at = np.flatnonzero(np.diff(values > middle))
    # A pause, as under a CPU quota, would gather all the changes that it hides at one phase.
    after = series.counts[bounds[places[at + 1]]]
    at = at[series.places[after] - series.places[after - 1] <= block + 2]
    if len(at) < limits.clock_score:
        return
    share = (middle - values[at]) / (values[at + 1] - values[at])
    edges = places[at] + share * (places[at + 1] - places[at])
    power = np.abs(np.fft.rfft(np.bincount(np.rint(2 * edges).astype(int)), _SPECTRUM))
    for lengths in ranges:
        highest, lowest = (_SPECTRUM // 2 // length for length in lengths)
        period = _SPECTRUM / 2 / (lowest + int(np.argmax(power[lowest : highest + 1])))
        start, score = _rayleigh(edges, period)
        if score >= limits.clock_score:
            halves = np.arange(2 * int((edges[-1] - start) / period) + 3) * period / 2
            marks = bounds[0] + (start + 0.5 + halves) * block
            steady = Averager(np.clip(series.levels, low, high))  # No spike outvotes its symbol.
            if clock := _read(steady, marks, middle, score, float(np.exp(high - low)), limits):
                yield replace(clock, since=int(bounds[0]))


def _two_levels(values: Levels) -> tuple[float, float]:
    """The split that leaves the least variance (Otsu), with a 16th or more on each side."""
    count, sums = len(values), np.cumsum(np.sort(values))
    below = np.arange(count // 16 + 1, count - count // 16)
    low, high = sums[below - 1] / below, (sums[-1] - sums[below - 1]) / (count - below)
    best = np.argmax(below * (count - below) * (high - low) ** 2)
    return low[best], high[best]


def _rayleigh(edges: Levels, period: float) -> tuple[float, float]:
    """The first boundary of the grid that the edges lie closest to, and how close they lie.

    Edges at random times pass a score of z, at any one period, with probability exp(-z).
    """
    # A sender may have begun at any edge: take the ending that scores best.
    sums = np.cumsum(np.exp(2j * np.pi * edges[::-1] / period))
    scores = np.abs(sums) ** 2 / np.arange(1, len(edges) + 1)
    best = int(np.argmax(scores))
    phase = np.angle(sums[best]) / (2 * np.pi)
    return (np.rint(edges[-1 - best] / period - phase) + phase) * period, float(scores[best])


def _read(
    series: Averager,
    marks: Levels,
    middle: float,
    score: float,
    contrast: float,
    limits: DetectionSettings,
) -> Clock | None:
    """Reads the series as a receiver would. `marks` are the bounds of half symbols."""
    means = series.means(marks), series.means(marks[::2])
    halves, symbols = (np.where(np.isnan(each), np.nan, each > middle) for each in means)
    changes = np.abs(np.diff(halves))
    within, between = (each[~np.isnan(each)] for each in (changes[::2], changes[1::2]))
    if between.sum() < limits.clock_score or between.mean() < _FEWEST_CHANGES:
        return None
    if len(within) < _EVENLY_SEEN * len(between):
        return None
    # Changes in mid-symbol for each change between symbols, erring upwards where there are few.
    strays = within.sum() + np.sqrt(within.sum()) + 1
    blur = float(strays / len(within) / between.mean())
    # A neighbour can stretch a periodic job in any pattern, but the job still starts on its beat.
    repetition = max(0, _repetition(symbols), _repetition(np.maximum(np.diff(symbols), 0)))
    if repetition > limits.repetition or _overruns(symbols, blur):
        return None
    return Clock(marks[2] - marks[0], marks[0], symbols, score, contrast, blur, repetition)


def _overruns(symbols: Levels, blur: float) -> bool:
    """A job that overruns its timer skips beats at random, but never rests for longer than a beat.

    When it seems to, that is blur. Its beat may be several of these symbols long.
    """
    rises = np.flatnonzero(np.diff(symbols) == 1) + 1
    for beat in range(1, _LONGEST_BEAT + 1):
        rises = rises[rises > beat]
        before = symbols[rises[:, None] - np.arange(1, beat + 2)].sum(axis=1)
        if not len(before := before[~np.isnan(before)]):
            return beat == 1
        on_beat = np.bincount(rises % beat).max() > _MOSTLY * len(rises)
        skips = len(rises) < _MOSTLY * np.count_nonzero(~np.isnan(np.diff(symbols))) / beat
        if on_beat and skips and np.mean(before == 0) <= blur:
            return True
    return False


def _repetition(symbols: Levels) -> float:
    """How well any one lag, and its double, foretell the symbols: 1 for periodic work."""
    known = ~np.isnan(symbols)
    centred = np.where(known, symbols - np.nanmean(symbols), 0)
    lags = np.arange(1, min(_LAGS, len(symbols) // 4) + 1)
    spectra = np.fft.rfft(np.stack([centred, known]), 2 * len(symbols))
    both = np.fft.irfft(np.abs(spectra) ** 2)
    products, pairs = both[0], both[1]
    if products[0] < 1:
        return 1
    together = (products[lags] + products[2 * lags]) / np.maximum(pairs[lags] + pairs[2 * lags], 1)
    # The best of many lags is high by chance, by a standard error or more.
    return float(together.max(initial=0) * pairs[0] / products[0] - pairs[0] ** -0.5)
