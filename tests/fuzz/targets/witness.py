"""A witness's request has one spelling, and the note in it is genuine only if its text is."""

from miraged.evidence.note import Checkpoint, EvidenceError, Note
from miraged.evidence.signatures import signed_by
from miraged.evidence.witness import Request
from tests.evidence.test_versions import TRUST, V1

_GENUINE = Note.parse((V1 / "bundle/checkpoint").read_text())
SEEDS = [bytes(Request(0, [], _GENUINE)), bytes(Request(3, [bytes(32)] * 2, _GENUINE))]
WORDS = ["— ".encode(), "\u2028".encode(), "\u0663".encode(), b"\n\n", b"=", b"\r", b"+"]


def check(data):
    try:
        request = Request.parse(data)
        checkpoint = Checkpoint.parse(request.note.text)
    except EvidenceError:
        return False
    assert bytes(request) == data and str(checkpoint) == request.note.text
    try:
        signers = signed_by(request.note, [*TRUST.logs, *TRUST.witnesses.values()])
    except EvidenceError:
        return False
    assert not signers or request.note.text == _GENUINE.text
    return True
