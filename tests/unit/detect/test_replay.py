import json
import subprocess

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from miraged.detect import traces
from miraged.detect.settings import DetectionSettings
from miraged.errors import MiragedError
from tests.support.instance import MIRAGED

_rng = np.random.default_rng(2)
SENT = 1000 + 9000 * np.repeat(_rng.integers(2, size=150), 4) + _rng.integers(300, size=600)
ROWS = [f"{5 * n},{count},{2000 + n % 7}" for n, count in enumerate(SENT)]
TRACE = "\n".join(["time_ms,sender,quiet", *ROWS, ""])


def replay(tmp_path, text):
    (path := tmp_path / "trace.csv").write_text(text, newline="")
    return subprocess.run(
        [MIRAGED, "replay", path, "--json"], capture_output=True, text=True, check=False
    )


def alarms(trace):
    found = traces.replay(trace, DetectionSettings())
    return [(time, each.culprit) for time, each in found if each.severity != "notice"]


def test_a_sender_in_a_trace_is_reported_and_exits_1(tmp_path):
    done = replay(tmp_path, "\ufeff" + TRACE)
    [found] = map(json.loads, done.stdout.splitlines())
    assert (done.returncode, found["severity"], found["culprit"]) == (1, "warning", "sender")
    assert found["figures"]["symbol_ms"] == pytest.approx(20, rel=0.01)


def test_a_series_with_no_counts_is_called_under_sampled_and_a_bad_trace_exits_2(tmp_path):
    done = replay(tmp_path, "time_ms,gone\n" + "".join(f"{n},\n" for n in range(100)))
    assert (done.returncode, done.stdout) == (0, "") and "gone is under-sampled" in done.stderr
    done = replay(tmp_path, "time_ms,a\n0,1\n")
    assert done.returncode == 2 and "trace.csv: too few rows" in done.stderr


@pytest.mark.parametrize(
    "text",
    [
        *(TRACE.replace(",", separator) for separator in (";", "\t", "|", " ", ", ", " , ")),
        TRACE.replace("\n", "\r\n"),
        TRACE.replace("\n", "\r"),
        TRACE.replace("\n", ",\n\n,,\n"),
        TRACE.replace(",", ",0;").replace("time_ms,0;sender,0", "time_ms;sender"),
        "Counts; by time_ms, from host 3\n\n" + TRACE.replace("time_ms", '"Time_ms"'),
        "".join(f"{n or ''},{line}\n" for n, line in enumerate(TRACE.splitlines())),
    ],
    ids=range(12),
)
def test_a_trace_reads_the_same_however_it_was_saved(text):
    trace = traces.parse(text)
    assert (trace.step_ms, list(trace.columns)) == (5, ["sender", "quiet"])
    assert (trace.columns["sender"] == SENT).all()


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("time_ms", "when", "no header that names time_ms"),
        ("quiet", "sender", "a name of its own"),
        (f"{ROWS[9]}\n", "", "line 11: a gap of 10 ms"),
        ("\n45,", "\n47,", "line 11: an uneven step of 7 ms"),
        ("\n45,", "\n40,", "line 11: the time does not rise"),
        ("\n45,", "\n,", "line 11 has no time"),
        (ROWS[9], "45,1", "line 11 has 2 fields"),
        (ROWS[9], '45,"1,234",1', "line 11: '1,234' is not a plain number"),
    ],
)
def test_a_bad_trace_is_refused_with_its_cause(old, new, words):
    with pytest.raises(MiragedError, match=words):
        traces.parse(TRACE.replace(old, new))


@pytest.mark.parametrize(
    "cell",
    [
        lambda n: 0,
        lambda n: "NaN",
        lambda n: "checked" * (n % 2),
        lambda n: (-1) ** n * 1e308,
        lambda n: (2**32 - 10**7 + n * 30_000) % 2**32,
        lambda n: n * 977 % 4096,
        lambda n: -(2**32) if SENT[n] > 5000 else 100,
        lambda n: 2**64 - 5 if SENT[n] > 5000 else 100,
        lambda n: "" if SENT[n] > 5000 else 100,
    ],
)
@pytest.mark.filterwarnings("error")
def test_flat_missing_and_wrapping_counters_raise_nothing(cell):
    trace = traces.parse("time_ms,a\n" + "".join(f"{5 * n},{cell(n)}\n" for n in range(600)))
    assert list(traces.replay(trace, DetectionSettings())) == []


def test_steps_too_short_to_divide_by_are_refused():
    with pytest.raises(MiragedError, match="under a nanosecond"):
        traces.parse("time_ms,a\n" + "".join(f"{n}e-320,1\n" for n in range(99)))


def test_a_running_total_is_read_as_its_increments():
    totals = (np.cumsum(SENT) + 2**32 - 10**6) % 2**32
    trace = traces.parse("time_ms,a\n" + "".join(f"{5 * n},{x}\n" for n, x in enumerate(totals)))
    assert [culprit for _, culprit in alarms(trace)] == ["a"]


@given(st.integers(0, 1200), st.text(',;"\n\0 e.-19n', max_size=8))
def test_damage_either_parses_or_is_refused(at, junk):
    try:
        trace = traces.parse(TRACE[:at] + junk + TRACE[at:1200].rpartition("\n")[0])
    except MiragedError as error:
        assert str(error)
    else:
        assert alarms(trace) == []


def test_real_counters_of_honest_programs_raise_no_alarm(test_data):
    paths = sorted((test_data / "honest-counters").glob("*.csv"))
    assert len(paths) == 8
    assert [alarms(traces.parse(path.read_text())) for path in paths] == [[]] * 8
