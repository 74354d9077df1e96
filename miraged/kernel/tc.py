"""Puts programs on the interfaces of this thread's network namespace, as tc filters."""

import contextlib
import ctypes
import struct

from miraged.kernel import libbpf

HANDLE = 0x6D697261  # Tells our filter from other people's.
PRIORITY = 1

_BOTH_WAYS, _BY_PARENT = 3, 4
_REPLACE = 1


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
