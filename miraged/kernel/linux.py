"""System calls that Python 3.11, or a portable build of a later one, lacks.

Calls from 424 on have one number on every architecture.
"""

import ctypes
import functools
import os
import signal
import struct
from typing import Any

CLONE_NEWTIME = 0x80
CLONE_NEWNS = 0x20000
CLONE_NEWCGROUP = 0x2000000
CLONE_NEWUTS = 0x4000000
CLONE_NEWIPC = 0x8000000
CLONE_NEWUSER = 0x10000000
CLONE_NEWPID = 0x20000000
CLONE_NEWNET = 0x40000000
_CLONE_INTO_CGROUP = 0x200000000

MS_RDONLY, MS_NOSUID, MS_NODEV = 1, 2, 4
MS_REC, MS_SLAVE = 0x4000, 0x80000

PR_SET_DUMPABLE = 4
PR_CAPBSET_DROP = 24
PR_SET_SECUREBITS = 28
SECBIT_NO_SETUID_FIXUP = 4
PR_SET_CHILD_SUBREAPER = 36
PR_SET_NO_NEW_PRIVS = 38

_OPEN_TREE, _MOVE_MOUNT, _CLONE3, _MOUNT_SETATTR = 428, 429, 435, 442
_PIDFD_OPEN, _MFD_CLOEXEC = 434, 1
_AT_FDCWD, _AT_SYMLINK_NOFOLLOW, _AT_EMPTY_PATH, _AT_RECURSIVE = -100, 0x100, 0x1000, 0x8000
_OPEN_TREE_CLONE = 1
_MOVE_MOUNT_F_EMPTY_PATH = 4
_MOUNT_ATTR_IDMAP = 0x100000
_MS_PRIVATE = 0x40000

_libc = ctypes.CDLL(None, use_errno=True)
_libc_holding_gil = ctypes.PyDLL(None, use_errno=True)


def _call(function: Any, about: str, *args: Any) -> int:
    """Integers go as longs: a variadic C function would read garbage above an int."""
    result: int = function(*(ctypes.c_long(a) if isinstance(a, int) else a for a in args))
    if result < 0:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code), about)
    return result


@functools.cache
def boot_id() -> str:
    with open("/proc/sys/kernel/random/boot_id") as file:
        return file.read().strip()


def cgroup_name(pid: int | str) -> str:
    """In cgroup v2."""
    with open(f"/proc/{pid}/cgroup", "rb") as file:
        return os.fsdecode(file.read()).partition("0::")[2].rstrip("\n")


def syscall(about: str, number: int, *args: Any) -> int:
    return _call(_libc.syscall, about, number, *args)


def unshare(flags: int) -> None:
    _call(_libc.unshare, "unshare", flags)


def setns(fd: int, flags: int) -> None:
    _call(_libc.setns, "setns", fd, flags)


def prctl(option: int, value: int) -> None:
    _call(_libc.prctl, "prctl", option, value, 0, 0, 0)


def pidfd_open(pid: int) -> int:
    return syscall(f"process {pid}", _PIDFD_OPEN, pid, 0)


def memfd_create(name: str) -> int:
    return _call(_libc.memfd_create, name, name.encode(), _MFD_CLOEXEC)


def set_capabilities(mask: int) -> None:
    header = ctypes.create_string_buffer(struct.pack("Ii", 0x20080522, 0))
    low, high = mask & 0xFFFFFFFF, mask >> 32
    _call(_libc.capset, "capset", header, struct.pack("6I", low, low, 0, high, high, 0))


def fork(flags: int = 0, cgroup: int | None = None) -> int:
    """Forks into new namespaces or a cgroup. For a process with one thread only.

    Being born in a cgroup leaves no moment outside it, and saves the RCU wait that a move costs.
    """
    flags |= 0 if cgroup is None else _CLONE_INTO_CGROUP
    args = struct.pack("11Q", flags, 0, 0, 0, signal.SIGCHLD, 0, 0, 0, 0, 0, cgroup or 0)
    return _call(_libc_holding_gil.syscall, "clone3", _CLONE3, args, len(args))


def mount(kind: str, target: str, flags: int = 0, options: str = "") -> None:
    name, data = kind.encode(), options.encode()
    _call(_libc.mount, f"mounting {kind}", name, os.fsencode(target), name, flags, data)


def clone_mount(
    path: str, flags: int = 0, *, idmap: int | None = None, recursive: bool = False
) -> int:
    """A detached bind mount of `path` itself, even if it is a symbolic link."""
    how = _OPEN_TREE_CLONE | os.O_CLOEXEC | _AT_SYMLINK_NOFOLLOW | recursive * _AT_RECURSIVE
    tree = syscall(path, _OPEN_TREE, _AT_FDCWD, os.fsencode(path), how)
    flags |= 0 if idmap is None else _MOUNT_ATTR_IDMAP
    attributes = struct.pack("4Q", flags, 0, _MS_PRIVATE, idmap or 0)
    syscall(path, _MOUNT_SETATTR, tree, b"", _AT_EMPTY_PATH, attributes, len(attributes))
    return tree


def attach_mount(tree: int, target: str) -> None:
    """Puts a detached mount at `target`, and closes it."""
    path = os.fsencode(target)
    syscall(target, _MOVE_MOUNT, tree, b"", _AT_FDCWD, path, _MOVE_MOUNT_F_EMPTY_PATH)
    os.close(tree)
