"""An altered stream never vouches for a run that ended in another way."""

import io

from miraged.evidence.verify_stream import verify_stream
from tests.evidence.test_versions import TRUST, V1
from tests.fuzz.targets.bundle import WORDS  # noqa: F401

SEEDS = [(V1 / "stream.jsonl").read_bytes()]


def _read(data):
    ended = []
    result = verify_stream(io.BytesIO(data), TRUST, on_end=ended.append)
    return result, [(run.id, run.name, run.records, run.start, run.end) for run in ended]


_GENUINE = _read(SEEDS[0])[1]


def check(data):
    result, ended = _read(data)
    assert result.headline and (result.reasons() or result.checked())
    if result.exit_code == 0 and result.runs:
        assert ended == _GENUINE
    return result.exit_code == 0
