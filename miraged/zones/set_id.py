"""Carries out, without their set-id bits, the chmod calls that seccomp holds back.

Refusing them would stop dpkg at the first package with a setuid file, and the bits do nothing in a
zone anyway. Each call is redone with the caller's own ids and root. With no broker, it fails.
"""

import contextlib
import ctypes
import errno
import fcntl
import os
import re
import select
import stat
import struct
from pathlib import Path

from miraged.kernel import linux, seccomp
from miraged.kernel.privileges import become
from miraged.zones.forking import close_all_but, fork
from miraged.zones.users import IDS

_RECEIVE, _SEND, _STILL_VALID = 0xC0502100, 0xC0182101, 0x40082102
_CALL = struct.Struct("QIIiIQ6Q")
_AT_FDCWD = -100
_PATH_MAX = 4096
# How glibc's lchmod names a file.
_BY_DESCRIPTOR = re.compile(rb"/proc/self/fd/(\d+)")


def start_broker(listener: int, cgroup: int, init: int) -> None:
    """It lives in the zone's cgroup, unseen by the zone, as long as the filter has a user."""
    fork(lambda: _serve(listener, init), cgroup=cgroup)


def _serve(listener: int, init: int) -> None:
    close_all_but([listener, init])
    poll = select.poll()
    poll.register(listener, select.POLLIN)
    while poll.poll()[0][1] & select.POLLIN:
        with contextlib.suppress(FileNotFoundError):  # The caller died or was interrupted.
            _answer(listener, init, fcntl.ioctl(listener, _RECEIVE, bytes(_CALL.size)))


def _answer(listener: int, init: int, call: bytes) -> None:
    def redo() -> None:
        try:
            _chmod(listener, init, call)
        except OSError as error:
            os._exit(error.errno or errno.EPERM)

    status = os.waitpid(fork(redo), 0)[1]
    code = os.WEXITSTATUS(status) if os.WIFEXITED(status) else errno.EPERM
    fcntl.ioctl(listener, _SEND, call[:8] + struct.pack("qiI", 0, -code, 0))


def _chmod(listener: int, init: int, call: bytes) -> None:
    call_id, pid, _, number, _, _, *args = _CALL.unpack(call)
    name = next(name for name in seccomp.CHMOD_CALLS if seccomp.number(name) == number)
    position = seccomp.CHMOD_CALLS[name]
    start = _AT_FDCWD if name == "chmod" else ctypes.c_int(args[0]).value
    path = b""
    if name != "fchmod":
        memory = os.open(f"/proc/{pid}/mem", os.O_RDONLY)
        path = os.pread(memory, _PATH_MAX, args[position - 1]).partition(b"\0")[0]
        if not path:
            raise FileNotFoundError(errno.ENOENT, "")
        if match := _BY_DESCRIPTOR.fullmatch(path):
            start, path = int(match[1]), b""
    target = os.open(f"/proc/{pid}/{'cwd' if start == _AT_FDCWD else f'fd/{start}'}", os.O_PATH)
    root = os.open(f"/proc/{pid}/root", os.O_PATH)
    own_fds = os.open("/proc/self/fd", os.O_PATH)
    status = Path(f"/proc/{pid}/status").read_bytes()
    uids, gids, groups = (
        [int(number) % IDS for number in ids.split()]
        for ids in re.findall(rb"^(?:Uid|Gid|Groups):(.*)$", status, re.MULTILINE)
    )
    fcntl.ioctl(listener, _STILL_VALID, struct.pack("Q", call_id))  # `pid` was still the caller.
    linux.setns(init, linux.CLONE_NEWUSER)
    os.fchdir(root)
    os.chroot(".")
    become(0, 0)
    become(uids[-1], gids[-1], groups)
    if path:
        target = os.open(path, os.O_PATH, dir_fd=target)
    mode = args[position] & 0o7777
    if not stat.S_ISDIR(os.fstat(target).st_mode):
        mode &= ~(stat.S_ISUID | stat.S_ISGID)
    os.chmod(str(target), mode, dir_fd=own_fds)
