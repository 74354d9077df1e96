"""The text of signed notes and checkpoints (c2sp.org/signed-note, /tlog-checkpoint).

Each value has one spelling, and any other is refused. `signatures` does the cryptography.
"""

import binascii
import re
from typing import NamedTuple

from miraged.errors import MiragedError
from miraged.evidence.merkle import HASH_SIZE

MAX_NOTE = 128 << 10
MAX_SIGNATURES = 100

KEY_NAME = r"[^\s+\x00-\x1f\x7f]+"
_SIGNATURE = re.compile(r"— ([^\s+]+) (\S+)")  # A stranger's name may hold what ours may not.
_CONTROL = re.compile(r"[\x00-\x09\x0b-\x1f]")
_DECIMAL = re.compile(r"0|[1-9][0-9]{0,18}")


class EvidenceError(MiragedError):
    """Bytes that are not what they claim to be."""


def b64(raw: bytes) -> str:
    return binascii.b2a_base64(raw, newline=False).decode()


def unb64(text: str, size: int | None = None) -> bytes:
    try:
        raw = binascii.a2b_base64(text)
    except ValueError:
        raw = None
    if raw is None or b64(raw) != text or size not in (None, len(raw)):
        raise EvidenceError(f"{text[:80]!r} is not base64 of the right form and length")
    return raw


def decimal(text: str) -> int:
    if not _DECIMAL.fullmatch(text) or int(text) >> 63:
        raise EvidenceError(f"{text[:80]!r} is not a tree size")
    return int(text)


def utf8(raw: bytes) -> str:
    try:
        return raw.decode()
    except UnicodeDecodeError:
        raise EvidenceError("the text is not UTF-8") from None


class Signature(NamedTuple):
    name: str
    key_id: bytes
    value: bytes

    @property
    def signer(self) -> str:
        """How the signer's verifier key begins."""
        return f"{self.name}+{self.key_id.hex()}"

    def __str__(self) -> str:
        return f"— {self.name} {b64(self.key_id + self.value)}\n"


def parse_signatures(text: str) -> list[Signature]:
    *lines, rest = text.split("\n")
    if rest or not 0 < len(lines) <= MAX_SIGNATURES:
        raise EvidenceError(f"a note needs 1 to {MAX_SIGNATURES} whole signature lines")
    signatures = []
    for line in lines:
        match = _SIGNATURE.fullmatch(line)
        if not match or len(raw := unb64(match[2])) < 5:
            raise EvidenceError(f"{line[:80]!r} is not a signature line")
        signatures.append(Signature(match[1], raw[:4], raw[4:]))
    return signatures


class Note(NamedTuple):
    text: str
    signatures: list[Signature]

    @classmethod
    def parse(cls, note: str) -> "Note":
        text, blank, signatures = note.rpartition("\n\n")
        if len(note) > MAX_NOTE or not blank or _CONTROL.search(note):
            raise EvidenceError("the text is not a signed note")
        return cls(text + "\n", parse_signatures(signatures))

    def __str__(self) -> str:
        return self.text + "\n" + "".join(map(str, self.signatures))


class Checkpoint(NamedTuple):
    origin: str
    size: int
    root: bytes

    @classmethod
    def parse(cls, text: str, *, extended: bool = False) -> "Checkpoint":
        """Other logs may add extension lines, which a witness cosigns unread."""
        *lines, rest = text.split("\n")
        if rest or not all(lines) or len(lines) < 3 or (len(lines) > 3 and not extended):
            raise EvidenceError("a checkpoint is three lines: origin, size and root")
        return cls(lines[0], decimal(lines[1]), unb64(lines[2], HASH_SIZE))

    def __str__(self) -> str:
        return f"{self.origin}\n{self.size}\n{b64(self.root)}\n"


def checkpoint_in(note: str) -> Checkpoint:
    """What a signed checkpoint says, with no check of who says it."""
    return Checkpoint.parse(note.rpartition("\n\n")[0] + "\n")
