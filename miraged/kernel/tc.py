"""Places and reads the tc filters on the interfaces of this thread's network namespace."""

import contextlib
import ctypes
import errno
import socket
import struct
from collections.abc import Iterator

from miraged.kernel import libbpf

INGRESS, EGRESS = 0xFFFFFFF2, 0xFFFFFFF3  # The two parents of a clsact qdisc.
HANDLE = 0x6D697261  # Tells our filter from other people's.
PRIORITY = 1

_BOTH_WAYS, _BY_PARENT = 3, 4
_REPLACE = 1
_HEADER = struct.Struct("IHHII")
_TC = struct.Struct("4xiIII")
_RTM_GETTFILTER, _DUMP, _LAST_CONTROL_TYPE = 46, 0x301, 3
_TCA_BPF_ID = 11
_CHAIN_0 = struct.pack("HHI", 8, 11, 0)  # TCA_CHAIN. Frames start there; a dump need not.


def _hook(ifindex: int, parent: int = 0) -> bytes:
    return struct.pack("NiII4x", 24, ifindex, _BY_PARENT if parent else _BOTH_WAYS, parent)


def _filter(handle: int, program: int = 0, flags: int = 0) -> ctypes.Array[ctypes.c_char]:
    options = struct.pack("NiI4xII4x", 32, program, flags, handle, PRIORITY)
    return ctypes.create_string_buffer(options)  # libbpf writes its answer here.


def add_qdisc(ifindex: int) -> bool:
    """False if it had one."""
    try:
        libbpf.call("bpf_tc_hook_create", _hook(ifindex))
    except FileExistsError:
        return False
    return True


def remove_qdisc(ifindex: int) -> None:
    with contextlib.suppress(OSError):
        libbpf.call("bpf_tc_hook_destroy", _hook(ifindex))


def place(ifindex: int, parent: int, program: int, handle: int = HANDLE) -> None:
    """Ahead of other people's, or in place of an earlier daemon's."""
    libbpf.call("bpf_tc_attach", _hook(ifindex, parent), _filter(handle, program, _REPLACE))


def remove(ifindex: int, parent: int, handle: int = HANDLE) -> None:
    with contextlib.suppress(OSError):
        libbpf.call("bpf_tc_detach", _hook(ifindex, parent), _filter(handle))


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
