"""A hostile host can sign any line. Each is refused, or can be shown and exported."""

from contextlib import suppress

import msgspec

from miraged.evidence import ocsf
from miraged.evidence.decoding import decode_records
from miraged.evidence.describe import describe
from miraged.evidence.entries import encode
from miraged.evidence.note import EvidenceError
from miraged.evidence.records import Dns, Http, Socket, Tunnel
from miraged.policy.advice import advice
from tests.evidence.test_ocsf import RECORDS
from tests.fuzz.targets.bundle import WORDS  # noqa: F401
from tests.support.evidence import end, start

_TIME = "2026-01-02T03:04:05.000006Z"
SEEDS = [
    encode(msgspec.structs.replace(each, seq=1, time=_TIME)) for each in [start(), *RECORDS, end()]
]


def check(data):
    line = data.partition(b"\n")[0]
    try:
        (record,) = decode_records(line + b"\n")
    except EvidenceError:
        return False
    assert describe(record).isprintable()
    with suppress(EvidenceError):  # It bears no time.
        assert encode(ocsf.event(record, ocsf.Source("origin", "run", "name")))
    if isinstance(record, Http | Dns | Tunnel | Socket):
        assert all(map(str.isprintable, advice(record).split("\n")))
    return True
