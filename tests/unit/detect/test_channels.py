import numpy as np
import pytest

from miraged.detect.channels import Carrier, Judge, Subject
from miraged.detect.findings import Alerts, Finding
from miraged.detect.settings import DetectionSettings

STEPS = 10_000


@pytest.fixture
def rng():
    return np.random.default_rng(1)


def pattern(rng, period, code=("0", "1")):
    chips = np.array([int(chip) for bit in rng.integers(2, size=STEPS) for chip in code[bit]])
    return chips[(np.arange(STEPS) / period).astype(int)]


def subject(rng, name, on, depth=4, **others):
    values = 100 * (1 + (depth - 1) * on) * rng.lognormal(0, 0.1, STEPS)
    return Subject(name, [Carrier("cache", "count", values)], [values], values, **others)


def judged(*subjects, **options):
    found = Judge(DetectionSettings(), **options).findings(subjects)
    return [(each.severity, each.culprit, each.peers) for each in found]


@pytest.mark.parametrize("period", [2, 5, 7.3, 20, 100])
@pytest.mark.parametrize("code", [("0", "1"), ("01", "10"), ("00", "10")])
def test_a_lone_sender_is_a_warning_that_gives_its_symbol_length(rng, period, code):
    [found] = Judge(DetectionSettings()).findings([subject(rng, "a", pattern(rng, period, code))])
    assert (found.rule, found.severity) == ("cache.sender", "warning")
    assert found.figures["symbol_ms"] == pytest.approx(period, rel=0.01)


def test_a_sender_is_found_with_a_third_of_its_samples_missing(rng):
    sender = subject(rng, "a", pattern(rng, 20))
    sender.carriers[0].values[rng.random(STEPS) < 1 / 3] = np.nan
    assert judged(sender) == [("warning", "a", [])]


def overrunning(rng):
    """Works for most of a 10 ms period, or runs just over and skips the next beat."""
    beats = [[1] * 9 + [0], [1] * 11 + [0] * 9]
    return np.concatenate([beats[each] for each in rng.integers(2, size=STEPS // 10)])[:STEPS]


HONEST = {
    "flat": lambda rng: np.zeros(STEPS),
    "noise": lambda rng: rng.random(STEPS),
    "square wave": lambda rng: np.arange(STEPS) // 20 % 2,
    "short pulses": lambda rng: np.arange(STEPS) % 50 < 10,
    "repeating phases": lambda rng: np.resize(np.repeat([1, 0, 1, 1, 0, 0, 0], 10), STEPS),
    "bursts": lambda rng: np.cumsum(rng.random(STEPS) < 0.04) % 2,
    "frames": lambda rng: np.arange(STEPS) % 40 < np.repeat(rng.integers(40, size=250), 40),
    "overrunning timer": overrunning,
}


@pytest.mark.parametrize("work", HONEST)
def test_honest_rhythms_raise_nothing_even_in_step_with_a_clock_poller(rng, work):
    on = HONEST[work](rng)
    assert judged(subject(rng, "a", on), subject(rng, "b", on, polling=0.5)) == []


def test_the_schedulers_tick_is_no_symbol_clock(rng):
    sliced = subject(rng, "a", pattern(rng, 4))
    assert (judged(sliced, tick_ms=10), judged(sliced, tick_ms=4)) == ([("warning", "a", [])], [])


@pytest.mark.parametrize("peer", ["listener", "locked", "echo"])
def test_a_peer_makes_it_critical_only_on_the_same_cache_and_is_never_the_culprit(rng, peer):
    on = pattern(rng, 20)
    depth, polling = {"listener": (1, 0.4), "locked": (1.1, 0), "echo": (2, 0)}[peer]
    pair = subject(rng, "a", on), subject(rng, "b", on, depth, polling=polling, cpus=frozenset({1}))
    assert judged(*pair, caches=[[0, 1]]) == [("critical", "a", ["b"])]
    assert judged(*pair, caches=[[0], [1]])[0] == ("warning", "a", [])


def test_a_sender_that_follows_an_honest_rhythm_is_the_only_culprit(rng):
    beat = 1 - HONEST["square wave"](rng)
    sender = subject(rng, "a", pattern(rng, 20, ("00", "10")))
    for honest in (subject(rng, "honest", beat), wanting("honest", beat)):
        assert [each[1] for each in judged(honest, sender)] == ["a"]


def wanting(name, on):
    return Subject(name, [Carrier("cpu", "runnable", on.astype(float))], [], 0.0 * on)


def test_whoever_feels_a_sender_that_sleeps_for_its_zeroes_is_not_the_culprit(rng):
    on = pattern(rng, 20)
    assert judged(subject(rng, "honest", on)) == [("warning", "honest", [])]
    assert judged(subject(rng, "honest", on), wanting("a", on)) == [("critical", "a", ["honest"])]


def test_an_echo_is_not_blamed_while_its_cause_is_too_thin_to_show_a_clock(rng):
    on = pattern(rng, 20)
    cause = subject(rng, "a", on, depth=8)
    cause.carriers[0].values[rng.random(STEPS) < 0.99] = np.nan
    assert judged(cause) == judged(cause, subject(rng, "honest", on)) == []


@pytest.mark.parametrize("symbols", [30, 60, 500])
def test_a_periodic_job_that_a_neighbour_stretches_in_a_pattern_is_no_sender(rng, symbols):
    for _ in range(10):
        beats = [[1, bit, 0] for bit in rng.integers(2, size=symbols // 3)]
        assert judged(wanting("honest", np.repeat(np.ravel(beats), 20))) == []


def test_a_timed_job_whose_work_nearly_fills_a_symbol_is_no_sender(rng):
    def job(spread):
        lengths = rng.integers(2, size=100) * rng.normal(50, spread, 100)
        return wanting("a", np.arange(STEPS) % 100 < np.repeat(lengths, 100))

    assert (judged(job(0)), judged(job(4))) == ([("warning", "a", [])], [])


def test_heavy_traffic_alone_is_a_notice(rng):
    heavy = subject(rng, "a", np.ones(STEPS), depth=1e6)
    assert judged(heavy) == [("notice", "a", [])]


def test_a_finding_is_news_again_only_when_it_worsens_or_five_minutes_pass():
    alerts = Alerts()
    told = [
        alerts.is_news(Finding("", severity, "a", [], {}), seconds * 1000)
        for seconds, severity in enumerate(["warning", "warning", "critical", "critical"])
    ]
    assert told == [True, False, True, False]
    assert alerts.is_news(Finding("", "critical", "a", [], {}), 302_000)
