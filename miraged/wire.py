"""Typed messages, with file descriptors beside them, over a unix stream socket.

Every conversation between miraged's processes uses this framing: the body's length, the number
of descriptors, then a msgspec struct in MessagePack.
"""

import array
import os
import socket
import struct
from collections.abc import Iterable, Sequence
from typing import Any

import msgspec

from miraged.errors import MiragedError

MAX_MESSAGE = 32 << 20
MAX_FDS = 64

_HEADER = struct.Struct("<IB")
_ANCILLARY = socket.CMSG_SPACE(MAX_FDS * 4)
_encode = msgspec.msgpack.Encoder().encode


class Message(msgspec.Struct, tag=True):
    """Tagged with its class name."""


class WireError(MiragedError):
    """The peer sent something that is not a message of the expected type."""


def close_all(fds: Iterable[int]) -> None:
    for fd in fds:
        os.close(fd)


def frame(message: Message, fd_count: int) -> bytes:
    body = _encode(message)
    if len(body) > MAX_MESSAGE:
        raise WireError(f"a message of {len(body)} bytes is over the limit of {MAX_MESSAGE}")
    return _HEADER.pack(len(body), fd_count) + body


def send_some(sock: socket.socket, data: bytes | memoryview, fds: Sequence[int]) -> int:
    rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", fds))] if fds else []
    return sock.sendmsg([data], rights, socket.MSG_NOSIGNAL)


class Reader:
    """Reassembles messages. It never reads past one, so `select` on the socket stays truthful."""

    def __init__(self, sock: socket.socket, expected: Any) -> None:
        self._sock = sock
        self._decode = msgspec.msgpack.Decoder(expected).decode
        self._data = bytearray()
        self._fds = array.array("i")

    def read(self) -> tuple[Any, list[int]]:
        """Raises EOFError at the end. After BlockingIOError, call it again."""
        self._fill(_HEADER.size)
        size, fd_count = _HEADER.unpack_from(self._data)
        if size > MAX_MESSAGE or fd_count != len(self._fds):
            raise WireError("a message is too long, or lacks its file descriptors")
        self._fill(_HEADER.size + size)
        try:
            message = self._decode(self._data[_HEADER.size :])
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise WireError(f"a malformed message: {error}") from None
        fds = self._fds.tolist()
        del self._data[:], self._fds[:]
        return message, fds

    def discard(self) -> None:
        close_all(self._fds)
        del self._fds[:]

    def _fill(self, size: int) -> None:
        while missing := max(0, size - len(self._data)):
            try:
                data, ancillary, _, _ = self._sock.recvmsg(
                    min(missing, 1 << 18), _ANCILLARY, socket.MSG_CMSG_CLOEXEC
                )
            except ConnectionResetError:
                raise EOFError from None
            for _, _, fds in ancillary:
                self._fds.frombytes(fds)
            if not data:
                raise EOFError
            if len(self._fds) > MAX_FDS:
                raise WireError("a message has too many file descriptors")
            self._data += data


class Channel:
    """The blocking end. `expected` is the union of message types that the peer may send."""

    def __init__(self, sock: socket.socket, expected: Any) -> None:
        self.sock = sock
        self._reader = Reader(sock, expected)

    def send(self, message: Message, fds: Sequence[int] = ()) -> None:
        data = frame(message, len(fds))
        if rest := data[send_some(self.sock, data, fds) :]:
            self.sock.sendall(rest, socket.MSG_NOSIGNAL)

    def receive(self) -> tuple[Any, list[int]]:
        """The caller owns the descriptors."""
        return self._reader.read()

    def fileno(self) -> int:
        return self.sock.fileno()

    def close(self) -> None:
        self._reader.discard()
        self.sock.close()
