"""Keeps the last window of samples, judges it, and says where ticks are worth their cost."""

import numpy as np

from miraged.detect import samples as s
from miraged.detect.channels import WINDOW_MS, Judge, Subject
from miraged.detect.findings import Verdicts

_COVERAGE_MS = 5000
_BUSY_MS = 250  # Of that time. A cgroup that wants less is all but asleep.
_FEWEST_SAMPLES = 20
# Glances are too slow for the shortest symbols, so every cgroup gets ticks after one look in these.
_TURNS = 7
_GLANCING_MS = 2000
_MOSTLY_GLANCED = 0.6


def _since(samples: s.Samples, time: int) -> s.Samples:
    """Just after boot, the time can be negative."""
    return samples[samples["time"] >= max(0, time)]


class Monitor:
    def __init__(self, judge: Judge, machine: str) -> None:
        self._judge = judge
        self._machine = machine
        self._samples: dict[int, s.Samples] = {}
        self._looks = 0

    def look(self, new: s.Samples, now: int) -> Verdicts:
        """`now` is on the samples' clock. Those from after it wait for the next look."""
        start, earlier = now - WINDOW_MS * s.STEP_NS, self._samples
        lost = bool((new["flags"] & s.AFTER_LOSS).any())
        self._samples, subjects, thin, resting = {}, [], {}, []
        self._looks += 1
        for cgroup in sorted({*earlier, *np.unique(new["cgroup"]).tolist()}):
            joined = np.concatenate([earlier.get(cgroup, new[:0]), new[new["cgroup"] == cgroup]])
            if len(samples := _since(joined, start)):
                self._samples[cgroup] = samples
            if len(past := samples[samples["time"] < now]) < _FEWEST_SAMPLES:
                continue
            name, sensor = str(cgroup), self._judge.sensor
            subjects.append(
                subject := s.subject(name, past, start, WINDOW_MS, sensor, self._machine)
            )
            why = self._why_thin(subject, _since(past, now - _COVERAGE_MS * s.STEP_NS))
            if why is not None:
                thin[name] = "ticks_lost" if lost else why
            recent = _since(past, now - _GLANCING_MS * s.STEP_NS)
            glanced = _usable_ms(recent, s.GLANCE) / _wanted_ms(subject, recent, _GLANCING_MS)
            if glanced >= _MOSTLY_GLANCED and (self._looks + cgroup) % _TURNS:
                resting.append(name)
        return Verdicts(list(self._judge.findings(subjects)), thin, resting)

    def _why_thin(self, subject: Subject, recent: s.Samples) -> str | None:
        if (wanted := _wanted_ms(subject, recent, _COVERAGE_MS)) < _BUSY_MS:
            return None
        ticked = _usable_ms(recent, s.TICK)
        if max(ticked, _usable_ms(recent, s.GLANCE)) >= self._judge.limits.coverage * wanted:
            return ""
        return "interrupted" if ticked < np.sum(recent["kind"] == s.TICK) / 2 else "crowded"


def _usable_ms(samples: s.Samples, kind: int) -> int:
    usable = np.count_nonzero(samples["flags"][samples["kind"] == kind] & s.ALONE)
    return int(usable) * (s.GLANCE_STEPS if kind == s.GLANCE else 1)


def _wanted_ms(subject: Subject, recent: s.Samples, steps: int) -> int:
    """How long it wanted a CPU, or with several threads, how long it had one."""
    ticks, glances = (int(np.sum(recent["kind"] == kind)) for kind in (s.TICK, s.GLANCE))
    runnable = int(np.count_nonzero(subject.carriers[0].values[-steps:]))
    return max(runnable, ticks, glances * s.GLANCE_STEPS, 1)
