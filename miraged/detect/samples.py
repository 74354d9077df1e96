"""Turns one cgroup's samples into series that only its own behaviour shapes.

A neighbour decides when a cgroup gets the CPU, and what is left in the cache when it does. So
CPU use is measured as the wish to run, and traffic only where nothing else ran in between.
"""

from functools import reduce

import numpy as np
from numpy.typing import NDArray

from miraged.detect.channels import Carrier, Subject
from miraged.detect.clock import Levels

# `struct sample` in bpf/sensor.bpf.c.
SAMPLE = np.dtype(
    [(name, "u8") for name in ("time", "cgroup", "code")]
    + [(name, "u4") for name in ("thread", "sleeps", "ran", "waited", "traffic", "misses", "cpu")]
    + [("kind", "u2"), ("flags", "u2")]
)
TICK, GLANCE, SWITCH = range(3)
ALONE, AFTER_LOSS, ASLEEP = 1, 2, 4
STEP_NS = 1_000_000
GLANCE_STEPS = 4

Samples = NDArray[np.void]
_Choice = NDArray[np.bool_]

_OFTEN_ALONE = 0.7
_THREADS = 2  # Judged one by one as well, so that a steady thread cannot hide a sending one.
_BRIEF_US = 250
_BARELY_MS = 0.5


def polls_clock(code: NDArray[np.uint64], machine: str) -> NDArray[np.bool_]:
    """Whether the interrupted instruction, or the one before it, reads the cycle counter."""

    def holds(offset: int, mask: int, instruction: int) -> NDArray[np.bool_]:
        found: NDArray[np.bool_] = code >> np.uint64(8 * offset) & np.uint64(mask) == instruction
        return found

    if machine == "aarch64":  # mrs from cntvct_el0 or cntvctss_el0, or the isb in front of it.
        reads = [(0xFFFFFF60, 0xD53BE040), (0xFFFFFFFF, 0xD5033FDF)]
        return reduce(np.logical_or, [holds(at, *read) for at in (0, 4) for read in reads])
    rdtsc, rdtscp = (0xFFFF, 0x310F), (0xFFFFFF, 0xF9010F)
    return holds(2, *rdtsc) | holds(4, *rdtsc) | holds(1, *rdtscp) | holds(4, *rdtscp)


def subject(
    name: str, samples: Samples, start: int, steps: int, sensor: str, machine: str
) -> Subject:
    """The `steps` milliseconds from `start`, in which all the samples lie."""
    samples = samples[np.lexsort((samples["time"], samples["thread"]))]
    at = (samples["time"].astype(np.int64) - start) / STEP_NS
    step = at.astype(int)
    ticks, glances = samples["kind"] == TICK, samples["kind"] == GLANCE
    alone = samples["flags"] & ALONE > 0
    barely_left = ticks.copy()  # Whoever came in between had little time to evict anything.
    barely_left[ticks] = np.abs(np.diff(at[ticks], prepend=0) - 1) < _BARELY_MS
    traffic = samples["traffic"].astype(float)

    def mean(values: Levels, chosen: _Choice, span: int = 1) -> Levels:
        """A sample stands for the `span` steps that end with its own."""
        sums, counts = (
            np.convolve(np.bincount(step[chosen], weights, steps), np.ones(span))[span - 1 :]
            for weights in (values[chosen], None)
        )
        with np.errstate(invalid="ignore"):
            found: Levels = sums / counts
        return found

    # While several threads want to run, a neighbour can choose which of them is seen.
    wanting, runnable = _demand(samples, at, steps)
    lanes = [(runnable, wanting[step] <= 1)]
    threads, counts = np.unique(samples["thread"], return_counts=True)
    for index in np.argsort(-counts)[:_THREADS]:
        if len(samples) / 10 < counts[index] < len(samples) * 0.9:
            own = samples["thread"] == threads[index]
            lanes.append((_demand(samples[own], at[own], steps)[1], own))
    carriers, unit = [], "probe ns" if sensor == "probe" else "references"
    for runnable, chosen in lanes:
        own_ticks = chosen & ticks
        untouched = mean(traffic, own_ticks & alone)
        glanced = mean(traffic, chosen & glances & alone, GLANCE_STEPS)
        carriers.append(Carrier("cpu", "runnable", runnable))
        carriers.append(Carrier("cache", unit, untouched))
        carriers.append(Carrier("cache", unit, glanced, span=GLANCE_STEPS))
        if sensor == "probe" and alone[own_ticks].sum() < _OFTEN_ALONE * own_ticks.sum():
            carriers.append(Carrier("cache", unit, mean(traffic, chosen & barely_left), untouched))
    felt = traffic if sensor == "probe" else samples["misses"].astype(float)
    heard = alone | (sensor == "probe")
    return Subject(
        name,
        carriers,
        felt=[
            np.bincount(step[ticks], minlength=steps).astype(float),
            mean(felt, ticks & heard),
            mean(felt, glances & heard, GLANCE_STEPS),
        ],
        load=mean(felt, ticks & alone) * (1 if sensor == "probe" else 1000),
        polling=polls_clock(samples["code"][ticks], machine).sum() / max(ticks.sum(), 1),
        cpus=frozenset(np.unique(samples["cpu"]).tolist()),
    )


def _demand(samples: Samples, at: Levels, steps: int) -> tuple[NDArray[np.intp], Levels]:
    """For each step, how many threads are runnable, and whether any wants to be.

    The samples are in order of thread, then time. A spell lasts from a wake-up to a sleep.
    """

    def since_last(field: str) -> Levels:
        """Unsigned, so it is right across a wrap."""
        return np.where(same_thread, np.diff(samples[field], prepend=samples[field][:1]), 0.0)

    def covering(since: Levels, until: Levels) -> NDArray[np.intp]:
        marks = (np.clip(np.rint(each), 0, steps).astype(int) for each in (since, until))
        starts, ends = (np.bincount(each, minlength=steps + 1) for each in marks)
        return np.cumsum(starts - ends)[:steps]

    same_thread = np.diff(samples["thread"], prepend=-1) == 0
    woke = ~same_thread | (since_last("sleeps") > 0)
    firsts = np.flatnonzero(woke)
    lasts = np.append(firsts[1:], len(at)) - 1
    ran = since_last("ran")
    awake = (ran + since_last("waited")) / 1000
    total = np.cumsum(awake)
    # Time on the CPU is counted late, so the sample that gives the earliest start is right.
    starts = np.minimum.reduceat(at - total, firsts) + (total - awake)[firsts]
    starts = np.where(same_thread[firsts], np.maximum(starts, at[firsts - 1]), starts)
    ends = at[lasts]
    # A thread that sleeps as soon as it gets the CPU may have had its fill long before.
    asleep = samples["flags"][lasts] & ASLEEP > 0
    switched = woke | np.roll(samples["kind"] == SWITCH, 1)
    brief = asleep & switched[lasts] & (ran[lasts] < _BRIEF_US)
    sure = np.where(brief, np.where(woke[lasts], starts, at[lasts - 1]), ends)
    wanting = covering(starts, ends)
    return wanting, np.where(covering(starts, sure) > 0, 1, np.where(wanting > 0, np.nan, 0))
