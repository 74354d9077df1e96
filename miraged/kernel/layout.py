"""The structs of bpf/types.h as bytes, and its events as records."""

import os
import re
import socket
import struct
from functools import lru_cache
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network
from operator import itemgetter
from typing import Literal, NamedTuple

from miraged.evidence.records import Exec, Exit, KernelRecord, Packet, Socket, Zone
from miraged.paths import shipped
from miraged.text import text

_NAMES = re.findall(r"^\tREASON_(\w+),", (shipped("bpf") / "types.h").read_text(), re.MULTILINE)
REASONS = [name.lower() for name in _NAMES]

OWN_LOOPBACK, MARK_PASSES, TRACED, LEASED, PASSIVE, OBSERVED = 1, 2, 4, 8, 16, 32
CALL, REPLY, DIRECT, INBOUND, OWN, NEIGHBOUR = range(6)
MAX_CGROUP_LEVEL = 16

ZONE_ID = COUNT = struct.Struct("Q")
IFINDEX = struct.Struct("I")
ZONE = struct.Struct("16s16s6Q")
OWN_LINK = struct.Struct("Q8s")
COUNTS = struct.Struct(f"{8 + len(REASONS)}Q")
OFFSETS = struct.Struct("5I")
OFFSET_FIELDS = [
    ("task_struct", "mm"),
    ("task_struct", "exit_code"),
    ("mm_struct", "arg_start"),
    ("mm_struct", "arg_end"),
    ("linux_binprm", "filename"),
]
SOURCE = struct.Struct("QII")
_DIALER = struct.Struct("II192s")
_RULE_KEY = struct.Struct("IBBHQ16s")
_RULE = struct.Struct("HH")
_EVENT = struct.Struct("QBBHHBBIi16s16s16s")
_PATH, _ARGUMENTS = _EVENT.size, _EVENT.size + 128  # Where each begins in a `process_event`.
LARGEST_EVENT = _ARGUMENTS + 512 + 8  # The ring adds a header of its own.

_CALLS: list[Literal["create", "connect", "sendmsg"]] = ["create", "connect", "sendmsg"]
_PACKET, _EXEC, _EXIT = 3, 4, 5
_PROTOCOLS = {1: "icmp", 2: "igmp", 6: "tcp", 17: "udp", 58: "icmpv6", 132: "sctp"}
_V4_PREFIX = bytes(10) + b"\xff\xff"

EVENT_ZONE, EVENT_REASON = itemgetter(slice(ZONE_ID.size)), itemgetter(ZONE_ID.size + 1)

_remembered = lru_cache(256)  # A flood repeats its command, and often its address.


def pack_address(address: IPv4Address | IPv6Address) -> bytes:
    return address.packed if address.version == 6 else _V4_PREFIX + address.packed


@_remembered
def _address(packed: bytes) -> str:
    if packed.startswith(_V4_PREFIX):
        return socket.inet_ntoa(packed[12:])
    return socket.inet_ntop(socket.AF_INET6, packed)


class Rule(NamedTuple):
    """Permits traffic, or refuses it for `reason`. The longest prefix wins."""

    network: IPv4Network | IPv6Network
    protocol: int
    port: int = 0
    way: int = CALL
    steer_to: int = 0
    reason: str = "none"

    def key(self, zone: int) -> bytes:
        bits = 8 * (_RULE_KEY.size - 4) - (self.network.max_prefixlen - self.network.prefixlen)
        address = pack_address(self.network.network_address)
        return _RULE_KEY.pack(bits, self.protocol, self.way, self.port, zone, address)

    def value(self) -> bytes:
        return _RULE.pack(REASONS.index(self.reason), self.steer_to)


class Tally(NamedTuple):
    reported: int = 0
    suppressed: int = 0
    lost: int = 0

    @property
    def unreported(self) -> int:
        return self.suppressed + self.lost


class KernelCounts(NamedTuple):
    allowed_packets: int
    allowed_bytes: int
    denials: Tally
    processes: Tally
    denied: dict[str, int]

    @classmethod
    def unpack(cls, data: bytes) -> "KernelCounts":
        values = COUNTS.unpack(data)
        denied = {reason: n for reason, n in zip(REASONS, values[8:], strict=True) if n}
        return cls(values[0], values[1], Tally(*values[2:5]), Tally(*values[5:8]), denied)


def exit_code(wait_status: int) -> int:
    """As a shell reports it."""
    code = os.waitstatus_to_exitcode(wait_status)
    return code if code >= 0 else 128 - code


@_remembered
def _string(field: bytes) -> str:
    return text(field.partition(b"\0")[0])


@_remembered
def _command(arguments: bytes, length: int) -> str:
    """The kernel copies only the start of a long command line, and says how long it was."""
    words = arguments[:length].removesuffix(b"\0").split(b"\0") if length > 0 else []
    quoted = [word if re.fullmatch(rb"[^\s']+", word) else _quote(word) for word in words]
    return text(b" ".join(quoted)) + (f"\\...{length}" if length > len(arguments) else "")


def _quote(word: bytes) -> bytes:
    return b"'" + word.replace(b"'", b"'\\''") + b"'"


def dialer(data: bytes) -> tuple[int, str]:
    pid, length, arguments = _DIALER.unpack(data)
    return pid, _command(arguments, length)


def decode(data: bytes, zone: Zone) -> KernelRecord:
    _, kind, reason, port, number, addressed, passed, pid, value, source, destination, comm = (
        _EVENT.unpack_from(data)
    )
    if kind == _EXIT:
        return Exit(zone=zone, pid=pid, exit_code=None if value < 0 else exit_code(value))
    protocol = _PROTOCOLS.get(number) or str(number)
    address = _address(destination) if addressed else ""
    if kind == _PACKET:
        return Packet(
            zone=zone,
            verdict="deny",
            reason=REASONS[reason],
            protocol=protocol if addressed else f"ethertype {number:#06x}",
            source=_address(source) if addressed else "",
            address=address,
            port=port,
            size=value,
        )
    command = _command(data[_ARGUMENTS : _ARGUMENTS + value], value)
    if kind == _EXEC:
        path = _string(data[_PATH:_ARGUMENTS])
        return Exec(zone=zone, pid=pid, path=path, command=command or _string(comm))
    return Socket(
        zone=zone,
        verdict=("would_deny" if passed else "deny") if reason else "allow",
        reason=REASONS[reason] if reason else "",
        call=_CALLS[kind],
        protocol=protocol,
        address=address,
        port=port,
        pid=pid,
        comm=_string(comm),
        command=command,
    )
