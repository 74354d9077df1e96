"""Answers DNS from the policy alone, over UDP and TCP (RFC 1035). Nothing is forwarded."""

import asyncio
import socket
import struct
from contextlib import suppress
from time import perf_counter
from typing import TYPE_CHECKING, Literal

from miraged.evidence.records import Dns
from miraged.gate.connection import Connection, Stage
from miraged.gate.limits import HEAD_TIME
from miraged.policy.normal import MalformedError, parse_host
from miraged.text import text

if TYPE_CHECKING:
    from miraged.gate.sandbox import Sandbox

_HEADER = struct.Struct("!6H")  # The id, the flags, and the size of each of four sections.
_ANSWER = struct.Struct("!HHHIH4s")
_RESPONSE, _OPCODE, _WANTS_RECURSION, _AUTHORITATIVE_AND_RECURSIVE = 0x8000, 0x7800, 0x100, 0x480
_NO_ERROR, _FORMAT_ERROR, _NO_SUCH_NAME = 0, 1, 3
_A, _AAAA, _INTERNET = 1, 28, 1
_THE_NAME_ASKED = 0xC000 | _HEADER.size
_MAX_LABEL, _MAX_NAME, _MAX_QUERY = 63, 255, 4096
_TTL = 60
_TYPES = {1: "A", 2: "NS", 5: "CNAME", 6: "SOA", 10: "NULL", 12: "PTR", 15: "MX", 16: "TXT"}
_TYPES |= {28: "AAAA", 33: "SRV", 64: "SVCB", 65: "HTTPS", 252: "AXFR", 255: "ANY"}


def question(query: bytes) -> tuple[list[bytes], int, int, int]:
    """The labels, type and class of a query's one question, and where it ends."""
    if _HEADER.size < len(query) <= _MAX_QUERY:
        _, flags, questions, *_ = _HEADER.unpack_from(query)
        labels, at = [], _HEADER.size
        while at < min(len(query), _HEADER.size + _MAX_NAME) and query[at] <= _MAX_LABEL:
            if size := query[at]:
                labels.append(query[at + 1 : at + 1 + size])
                at += 1 + size
            elif questions == 1 and not flags & (_RESPONSE | _OPCODE) and at + 5 <= len(query):
                kind, family = struct.unpack_from("!HH", query, at + 1)
                return labels, kind, family, at + 5
            else:
                break
    raise MalformedError("bad_dns", "this is not a DNS query with one question")


def answer(sandbox: "Sandbox", query: bytes, transport: Literal["udp", "tcp"], port: int) -> bytes:
    record = Dns(zone="workload", verdict="deny", name="", qtype="", transport=transport)
    code, asked, found = _FORMAT_ERROR, b"", b""
    try:
        labels, kind, family, end = question(query)
        code, asked = _NO_SUCH_NAME, query[_HEADER.size : end]
        record.name, record.qtype = text(b".".join(labels)), _TYPES.get(kind, f"TYPE{kind}")
        if any(b"." in label for label in labels):
            raise MalformedError("bad_host", "a label holds a dot")
        record.name = parse_host(b".".join(labels))
        decision = sandbox.matcher.dns(record.name)
        record.reason, record.quiet = decision.reason, sandbox.matcher.is_quiet(record.name)
        if decision.allowed or sandbox.audit:
            code = _NO_ERROR
            if family != _INTERNET or kind not in (_A, _AAAA):
                record.reason = "record_type_not_allowed"
            else:
                record.verdict = "allow" if decision.allowed else "would_deny"
                record.quiet = decision.quiet
                if kind == _A:
                    address = socket.inet_aton(sandbox.names.address(record.name))
                    found = _ANSWER.pack(_THE_NAME_ASKED, _A, _INTERNET, _TTL, 4, address)
    except MalformedError as error:
        record.reason = error.reason
    if record.verdict == "deny":
        sandbox.reporter.deny(record, port)
    else:
        sandbox.reporter.add(record)
    if record.verdict != "allow" and not record.quiet:
        sandbox.watch.denied_name(record.name, record.qtype)
    number, flags, *_ = _HEADER.unpack_from(query.ljust(_HEADER.size, b"\0"))
    flags = _RESPONSE | _AUTHORITATIVE_AND_RECURSIVE | flags & (_WANTS_RECURSION | _OPCODE) | code
    return _HEADER.pack(number, flags, bool(asked), bool(found), 0, 0) + asked + found


class Datagrams:
    def __init__(self, sandbox: "Sandbox", sock: socket.socket) -> None:
        sock.setblocking(False)
        self._sandbox = sandbox
        self._sock = sock
        self._loop = asyncio.get_running_loop()
        self._listen()

    def close(self) -> None:
        self._loop.remove_reader(self._sock.fileno())
        self._sock.close()

    def _listen(self) -> None:
        if self._sock.fileno() >= 0:
            self._loop.add_reader(self._sock.fileno(), self._serve)

    def _serve(self) -> None:
        turns = self._sandbox.turns
        with suppress(OSError):  # Nothing is left to read, or the asker has gone.
            while turns.left > 0:
                began = perf_counter()
                query, asker = self._sock.recvfrom(_MAX_QUERY + 1)
                self._sock.sendto(answer(self._sandbox, query, "udp", asker[1]), asker)
                turns.left -= perf_counter() - began
            self._loop.remove_reader(self._sock.fileno())
            turns.wait(self._listen)


class Queries(Stage):
    """DNS over TCP: each message follows its length."""

    def __init__(self, connection: Connection, sandbox: "Sandbox") -> None:
        super().__init__(connection)
        self._sandbox = sandbox

    def advance(self) -> bool:
        connection = self.connection
        data = connection.buffer
        end = 2 + int.from_bytes(data[:2])
        if end > 2 + _MAX_QUERY:
            self.ended()
        elif len(data) >= end and not connection.blocked:
            reply = answer(self._sandbox, data[2:end], "tcp", connection.source_port)
            connection.buffer = data[end:]
            connection.write(len(reply).to_bytes(2) + reply)
            self.waited = 0
            return True
        return False

    def ended(self) -> None:
        if self.connection.buffer:
            # Puts the unfinished query on record.
            answer(self._sandbox, b"", "tcp", self.connection.source_port)
        self.connection.close()

    def tick(self) -> None:
        if self.waited > HEAD_TIME:
            self.ended()
