"""miraged's programs on a cgroup or an interface, beside whatever else is there."""

import errno
import socket
import struct
from collections.abc import Iterator, Mapping

from miraged.kernel import libbpf

INGRESS, EGRESS = 0xFFFFFFF2, 0xFFFFFFF3  # The two parents of a clsact qdisc.

_OURS = "miraged_"

_HEADER = struct.Struct("IHHII")
_TC = struct.Struct("4xiIII")
_RTM_GETTFILTER, _DUMP, _LAST_CONTROL_TYPE = 46, 0x301, 3
_TCA_BPF_ID = 11
_CHAIN_0 = struct.pack("HHI", 8, 11, 0)  # TCA_CHAIN. Frames start there; a dump need not.


def _ours(cgroup: int, attach_type: int) -> list[int]:
    present = libbpf.attached(cgroup, attach_type)
    return [found for found in present if libbpf.program_name(found).startswith(_OURS)]


class CgroupHooks:
    """`programs` has a descriptor for each attach type."""

    def __init__(self, programs: Mapping[int, int]) -> None:
        self._programs = {kind: (fd, libbpf.program_id(fd)) for kind, fd in programs.items()}

    def place(self, cgroup: int) -> None:
        """In place of an earlier daemon's, if any, with no moment between."""
        for kind, (program, program_id) in self._programs.items():
            present = _ours(cgroup, kind)
            if program_id not in present:
                libbpf.attach(program, cgroup, kind, next(iter(present), None))

    def would_displace(self, cgroup: int) -> bool:
        return any(libbpf.runs_alone(cgroup, kind) for kind in self._programs)

    def remove(self, cgroup: int) -> None:
        for kind in self._programs:
            for program_id in _ours(cgroup, kind):
                libbpf.detach(program_id, cgroup, kind)

    def missing(self, cgroup: int) -> list[str]:
        return [
            f"cgroup hook {libbpf.program_name(program_id)}"
            for kind, (_, program_id) in self._programs.items()
            if program_id not in libbpf.attached(cgroup, kind)
        ]


class Filters:
    """Reads the tc filters of the network namespace that it was made in.

    Every link is checked twice a second, and pyroute2 takes a millisecond to parse one answer.
    """

    def __init__(self) -> None:
        self._socket = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE)

    def count(self, ifindex: int, parent: int) -> int:
        return len(list(self._dump(ifindex, parent)))

    def is_first(self, ifindex: int, parent: int, program_id: int) -> bool:
        """A filter that ran before it could let a frame by."""
        filters = list(self._dump(ifindex, parent, _CHAIN_0))
        return bool(filters) and struct.pack("HHI", 8, _TCA_BPF_ID, program_id) in filters[0]

    def close(self) -> None:
        self._socket.close()

    def _dump(self, ifindex: int, parent: int, only: bytes = b"") -> Iterator[bytes]:
        body = _TC.pack(ifindex, 0, parent, 0) + only
        header = _HEADER.pack(_HEADER.size + len(body), _RTM_GETTFILTER, _DUMP, 0, 0)
        self._socket.send(header + body)
        while data := self._socket.recv(1 << 15):
            while data:
                size, kind, *_ = _HEADER.unpack_from(data)
                if kind <= _LAST_CONTROL_TYPE:
                    return
                if _TC.unpack_from(data, _HEADER.size)[1]:  # With no handle, it heads a group.
                    yield data[_HEADER.size + _TC.size : size]
                data = data[(size + 3) & ~3 :]


def on_tcx(ifindex: int) -> bool:
    """Whether a tcx program takes the interface's frames, either way, before any tc filter does."""
    ingress, egress = 46, 47
    try:
        return bool(libbpf.attached(ifindex, ingress) or libbpf.attached(ifindex, egress))
    except OSError as error:
        if error.errno != errno.EINVAL:  # Kernels before 6.6 have no tcx.
            raise
        return False
