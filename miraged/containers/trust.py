"""Puts a run's CA in a container that has not begun. No link in its image leads out of its root."""

import contextlib
import ctypes
import os
import stat
import struct
from pathlib import Path

from miraged.kernel import linux
from miraged.zones.furnish import CA_BUNDLE, LOCAL_CA

STORE = os.path.dirname(CA_BUNDLE)
LOCAL, _LOCAL_NAME = os.path.split(LOCAL_CA)

_BUNDLES = [os.path.basename(CA_BUNDLE), "ca-bundle.crt"]
_MAX_BUNDLE = 4 << 20
_OPENAT2 = 437
_NO_MAGIC_LINKS_AND_IN_ROOT = 0x12


def install(pid: int, certificate: bytes, *, local: bool) -> None:
    with contextlib.ExitStack() as held:
        root = os.open(f"/proc/{pid}/root", os.O_PATH)
        held.callback(os.close, root)

        def find(path: str) -> int:
            how = struct.pack("3Q", os.O_PATH | os.O_CLOEXEC, 0, _NO_MAGIC_LINKS_AND_IN_ROOT)
            fd = linux.syscall(path, _OPENAT2, root, path.encode(), how, len(how))
            held.callback(os.close, fd)
            return fd

        present = {}
        for name in _BUNDLES:
            with contextlib.suppress(OSError):
                present[name] = _read(find(f"{STORE}/{name}"))
        with contextlib.suppress(OSError):  # A `tunnel` rule needs the public roots.
            present[_BUNDLES[0]] = (
                next(filter(None, present.values()), b"") or Path(CA_BUNDLE).read_bytes()
            )
        for name in {_BUNDLES[0], *present}:
            _write(find(STORE), name, present.get(name, b"") + b"\n" + certificate)
        if local:
            _write(find(LOCAL), _LOCAL_NAME, certificate)


def _read(fd: int) -> bytes:
    """Only what the container could have read itself."""
    status = os.fstat(fd)
    if not stat.S_ISREG(status.st_mode) or not status.st_mode & stat.S_IROTH:
        return b""
    with open(f"/proc/self/fd/{fd}", "rb") as file:
        return file.read(min(status.st_size, _MAX_BUNDLE))


def _write(folder: int, name: str, data: bytes) -> None:
    """As the folder's owner: a user namespace's tmpfs takes no file of the host's root."""
    libc, owner = ctypes.CDLL(None), os.fstat(folder)
    libc.setfsgid(owner.st_gid)
    libc.setfsuid(owner.st_uid)
    try:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(name, dir_fd=folder)
        with open(os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, dir_fd=folder), "wb") as file:
            os.fchmod(file.fileno(), 0o644)
            file.write(data)
    finally:
        libc.setfsuid(0)
        libc.setfsgid(0)
