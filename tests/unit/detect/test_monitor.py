"""From the sensor's samples to verdicts."""

import numpy as np
import pytest

from miraged.detect import samples as s
from miraged.detect.channels import Judge
from miraged.detect.monitor import Monitor
from miraged.detect.settings import DetectionSettings
from tests.unit.detect.test_channels import STEPS, pattern

SECOND = 1_000_000_000
EVERY_MS = np.arange(STEPS) + 0.5


@pytest.fixture
def rng():
    return np.random.default_rng(1)


def sampled(times_ms, cgroup, **fields):
    samples = np.zeros(len(times_ms), s.SAMPLE)
    samples["time"], samples["cgroup"], samples["thread"] = SECOND + times_ms * 1e6, cgroup, cgroup
    for name, value in {"traffic": 100, "flags": s.ALONE, **fields}.items():
        samples[name] = value
    return samples


def spells(cgroup, wakes, sleeps, waits=0):
    """A thread's switches. It is preempted `waits` before each sleep, then runs for a moment."""
    waits = np.minimum(waits, sleeps - wakes - 0.3)
    ran, waited = np.cumsum(sleeps - wakes - waits) * 1000, np.cumsum(waits) * 1000
    common = {"kind": s.SWITCH, "sleeps": np.arange(len(wakes))}
    asleep = sampled(sleeps, cgroup, flags=s.ASLEEP, ran=ran, waited=waited, **common)
    before = {"ran": ran - 10, "waited": waited - waits * 1000}
    preempted = sampled(sleeps - waits - 0.01, cgroup, flags=0, **before, **common)
    return np.concatenate([asleep, preempted[waits > 0]])


def edges(on):
    changes = np.flatnonzero(np.diff(on, prepend=0, append=0)).astype(float)
    return changes[:-2:2], changes[1:-2:2]


def monitor():
    return Monitor(Judge(DetectionSettings(), sensor="probe"), "x86_64")


def look(*samples):
    return monitor().look(np.concatenate(samples), 11 * SECOND + 1000)


def test_whoever_is_pushed_off_the_cpu_in_a_senders_pattern_is_not_the_culprit(rng):
    on = pattern(rng, 20)
    found = look(spells(1, *edges(on)), sampled(EVERY_MS[on == 0], 2)).findings
    assert [(each.culprit, each.peers, each.figures["carrier"]) for each in found] == [
        ("1", ["2"], "cpu")
    ]


def test_a_sender_that_must_wait_for_the_cpu_before_it_can_sleep_is_found(rng):
    wakes, ends = edges(pattern(rng, 5))
    late = rng.uniform(0, 4, len(ends))
    [found] = look(spells(1, wakes, ends + late, late + rng.uniform(0, 2, len(ends)))).findings
    assert found.figures["symbol_ms"] == pytest.approx(5, rel=0.01)


def test_a_light_poller_that_a_neighbour_keeps_waiting_in_a_pattern_is_no_sender(rng):
    wakes = np.arange(0, STEPS, 10.0)
    waits = rng.integers(2, size=len(wakes)) * 9.9
    counts = {"sleeps": np.arange(len(wakes)), "waited": np.cumsum(waits) * 1000}
    ran = np.arange(len(wakes)) * 50
    polls = sampled(wakes + waits + 0.05, 1, kind=s.SWITCH, flags=s.ASLEEP, ran=ran, **counts)
    assert not look(polls).findings


def test_what_a_neighbour_evicts_is_not_held_against_a_cgroup(rng):
    on = pattern(rng, 20)
    traffic, alone = 100 + 200 * on, np.arange(STEPS) % 10 == 0
    assert look(sampled(EVERY_MS, 1, traffic=traffic)).findings
    assert look(sampled(EVERY_MS, 1, traffic=traffic, flags=alone)).findings
    assert not look(sampled(EVERY_MS, 1, traffic=traffic - 200 * on * alone, flags=alone)).findings
    assert not look(sampled(EVERY_MS, 1, traffic=traffic, flags=1 - on)).findings


def test_a_steady_thread_does_not_hide_a_sending_one(rng):
    sender = sampled(EVERY_MS, 1, traffic=100 + 200 * pattern(rng, 20))
    assert [f.culprit for f in look(sender, sampled(EVERY_MS, 1, thread=7)).findings] == ["1"]


@pytest.mark.parametrize("period", [10, 20, 100])
def test_glances_alone_find_a_sender(rng, period):
    traffic = 100 + 200 * pattern(rng, period)
    [found] = look(sampled(EVERY_MS[::4], 1, kind=s.GLANCE, traffic=traffic[::4])).findings
    assert found.figures["symbol_ms"] == pytest.approx(period, rel=0.01)


def test_the_pace_of_glances_is_no_symbol_clock(rng):
    traffic = rng.choice([100, 300], STEPS // 4)
    assert not look(sampled(EVERY_MS[::4], 1, kind=s.GLANCE, traffic=traffic)).findings


@pytest.mark.parametrize(("usable", "rests"), [(1, 6), (0.5, 0)])
def test_ticks_rest_six_seconds_in_seven_where_glances_see_most_of_the_work(rng, usable, rests):
    glances = sampled(EVERY_MS[::4], 1, kind=s.GLANCE, flags=rng.random(STEPS // 4) < usable)
    watching, now = monitor(), 11 * SECOND
    assert (
        sum(len(watching.look(glances[:0] if n else glances, now).resting) for n in range(7))
        == rests
    )


@pytest.mark.parametrize(
    ("every", "flags", "why"),
    [(1, s.ALONE, ""), (8, s.ALONE, "crowded"), (1, 0, "interrupted"), (1, 3, "ticks_lost")],
)
def test_a_thin_series_is_called_thin(every, flags, why):
    assert look(sampled(EVERY_MS[::every], 1, flags=flags)).thin == {"1": why}


@pytest.mark.parametrize(
    ("machine", "code", "polls"),
    [
        ("x86_64", "5b0f01f9669048c1", True),
        ("x86_64", "aee80f3148c1e220", True),
        ("x86_64", "104424f8f20f5e05", False),
        ("aarch64", "42e03bd5420003cb", True),  # mrs x2, cntvct_el0
        ("aarch64", "1f2003d5c2e03bd5", True),  # mrs x2, cntvctss_el0
        ("aarch64", "42d03bd5420003cb", False),  # mrs x2, tpidr_el0
    ],
)
def test_reading_the_clock_is_known_by_its_instruction(machine, code, polls):
    assert s.polls_clock(np.frombuffer(bytes.fromhex(code), "<u8"), machine).tolist() == [polls]
