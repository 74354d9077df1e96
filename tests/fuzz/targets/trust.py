"""A trust file's quorum is met by all of its witnesses, and never by none."""

from miraged.errors import MiragedError
from miraged.evidence.trust import Trust
from tests.evidence.test_versions import V1
from tests.fuzz.scratch import saved
from tests.support.evidence import trust_text, witness

SEEDS = [
    (V1 / "trust.txt").read_bytes(),
    trust_text(V1 / "state", [witness(n).key for n in (1, 2, 3)], "2").encode(),
    trust_text(V1 / "state").encode(),
]
WORDS = [b"\ngroup g any w0 ", b"all", b"none", b"\nquorum ", b"#", b"\r", b"+", b"="]


def check(data):
    try:
        trust = Trust.load(saved(data))
    except MiragedError:
        return False
    assert trust.logs and trust.quorum_time({}) is None
    everyone = trust.quorum_time(dict.fromkeys(trust.witnesses.values(), 7))
    assert everyone == (None if trust.quorum == "none" else 7)
    return True
