"""What upstream sent for each package that a proxy may hold, as digests.

The table is a file that lasts as long as the proxy's cache: MAGIC, a key, then entries, each a
header and MessagePack. Losing any of it is safe, since the gate then fetches under a new name.
It holds keys, so no zone may read it.
"""

import hmac
import os
import struct
import zlib
from contextlib import suppress

import msgspec

from miraged.gate.blocks import Marks
from miraged.gate.limits import MAX_TABLE

MAGIC = b"miraged digests 2\n"
_KEY_SIZE = 32
_START = len(MAGIC) + _KEY_SIZE
_HEADER = struct.Struct("<32sII")  # The request's digest; the entry's size and CRC-32.
_NONCE_DIGITS = 24


class Entry(msgspec.Struct, array_like=True):
    name: str  # What the proxy knows it by.
    head: bytes = b""  # Upstream's.
    size: int = 0
    marks: Marks = msgspec.field(default_factory=Marks)
    sha256: bytes = b""  # Empty until upstream has sent it all.


class Table:
    def __init__(self, fd: int) -> None:
        self._fd = fd
        self._places: dict[bytes, tuple[int, int, int]] = {}
        self._end = _START
        start = os.pread(fd, _START, 0)
        if len(start) == _START and start.startswith(MAGIC):
            self._key = start[len(MAGIC) :]
            self._load()
        else:
            self._key = os.urandom(_KEY_SIZE)
            with suppress(OSError):  # On a full disk, packages are only fetched more often.
                os.ftruncate(fd, 0)
                os.pwrite(fd, MAGIC + self._key, 0)

    def new_name(self) -> str:
        return self._signed(os.urandom(_NONCE_DIGITS // 2).hex())

    def issued(self, name: str) -> bool:
        """Whether any gate ever gave this name to the proxy."""
        return hmac.compare_digest(name, self._signed(name[:_NONCE_DIGITS]))

    def get(self, request: bytes) -> Entry | None:
        with suppress(KeyError, OSError, msgspec.DecodeError):
            at, size, checksum = self._places[request]
            data = os.pread(self._fd, size, at)
            if zlib.crc32(request + data) == checksum:  # A damaged mark would accuse the proxy.
                return msgspec.msgpack.decode(data, type=Entry)
        return None

    def put(self, request: bytes, entry: Entry) -> None:
        data = msgspec.msgpack.encode(entry)
        checksum = zlib.crc32(request + data)
        with suppress(OSError):
            if self._end + len(data) > MAX_TABLE:
                os.ftruncate(self._fd, _START)
                self._places, self._end = {}, _START
            os.pwrite(self._fd, _HEADER.pack(request, len(data), checksum) + data, self._end)
            self._note(request, len(data), checksum)

    def drop(self, request: bytes) -> None:
        self._places.pop(request, None)

    def close(self) -> None:
        os.close(self._fd)
        self._fd = -1

    def _load(self) -> None:
        length = os.fstat(self._fd).st_size
        while self._end + _HEADER.size <= length:
            request, size, checksum = _HEADER.unpack(os.pread(self._fd, _HEADER.size, self._end))
            if self._end + _HEADER.size + size > length:
                break  # Torn by a crash; the next entry overwrites it.
            self._note(request, size, checksum)

    def _note(self, request: bytes, size: int, checksum: int) -> None:
        self._places[request] = (self._end + _HEADER.size, size, checksum)
        self._end += _HEADER.size + size

    def _signed(self, nonce: str) -> str:
        return nonce + hmac.digest(self._key, nonce.encode(), "sha256")[:8].hex()
