"""A trace that parses has even steps and plain counts, and can be judged without a warning."""

import warnings

import msgspec
import numpy as np

from miraged.detect import traces
from miraged.detect.settings import DetectionSettings
from miraged.errors import MiragedError
from tests.unit.detect.test_replay import ROWS

_SHORT = "\n".join(["time_ms,sender,quiet", *ROWS[:66], ""])
SEEDS = [
    _SHORT.encode(),
    f"Counts\r\n\r\n{_SHORT.replace(',', ';')}".encode(),
    *(
        ("time_ms a\n" + "".join(f"{n}{unit} {n * n}\n" for n in range(66))).encode()
        for unit in ("", "e-3", "e3")
    ),
]
WORDS = [b"nan", b"inf", b"1e308", b"-1e308", b"1e-320", b'"', b"\0", b"# ", b"time ms", b"_"]


def check(data):
    with warnings.catch_warnings(action="error"):
        try:
            trace = traces.parse(data.decode())
        except (MiragedError, UnicodeDecodeError):
            return False
        assert 0 < trace.step_ms < np.inf and trace.columns
        for column in trace.columns.values():
            assert len(column) >= traces.FEWEST_ROWS and not (column < 0).any()
        for _, finding in traces.replay(trace, DetectionSettings()):
            assert msgspec.json.encode(finding)
    return True
