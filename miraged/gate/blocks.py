"""Cuts a package into blocks, and tells upstream's blocks from any others.

A block's mark is its GMAC, under a random key for that one package, with the block's place as the
nonce. The gate is the only one to make marks and to compare them, so whoever would forge a block
has seen neither the key nor any mark, and succeeds once in 2^114 tries. A mark must therefore never
be shown: two for the same place would give the key away.
"""

import hmac
import os
import struct
from collections.abc import Iterator

import msgspec
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from miraged.gate.limits import BLOCK

_NONCE = struct.Struct("<Q?3x")  # The block's number, and whether it is the last.


class Blocks:
    """A full block is kept until more follows, since only then is it known not to be the last."""

    def __init__(self) -> None:
        self._pieces: list[bytes | memoryview] = []
        self._room = BLOCK

    def feed(self, data: bytes, done: bool) -> Iterator[tuple[bytes, bool]]:
        """Each finished block, and whether it is the last."""
        rest = memoryview(data)
        while rest:
            if not self._room:
                yield self._cut(), False
            piece, rest = rest[: self._room], rest[self._room :]
            self._pieces.append(piece)
            self._room -= len(piece)
            if len(self._pieces) > 64:  # A drip of single bytes would cost an object for each.
                self._pieces = [b"".join(self._pieces)]
        if done:
            yield self._cut(), True

    def _cut(self) -> bytes:
        pieces, self._pieces, self._room = self._pieces, [], BLOCK
        return b"".join(pieces)


class Marks(msgspec.Struct, array_like=True, dict=True):
    """Those of one package."""

    _key: bytes = msgspec.field(default_factory=lambda: os.urandom(32))
    _marks: list[bytes] = []

    def __post_init__(self) -> None:
        self._cipher = AESGCM(self._key)

    def add(self, block: bytes, last: bool) -> None:
        self._marks.append(self._mark(len(self._marks), block, last))

    def match(self, number: int, block: bytes, last: bool) -> bool:
        return number < len(self._marks) and hmac.compare_digest(
            self._marks[number], self._mark(number, block, last)
        )

    def _mark(self, number: int, block: bytes, last: bool) -> bytes:
        return self._cipher.encrypt(_NONCE.pack(number, last), b"", block)
