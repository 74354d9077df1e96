"""Narrows a process's view of the file system, for good."""

import contextlib
import errno
import os
import struct
from collections.abc import Iterable

from miraged.kernel import linux

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_ASK_VERSION, _PATH_BENEATH = 1, 1
_READ_FILE, _READ_DIR = 1 << 2, 1 << 3


def version() -> int:
    """0 if the kernel has no Landlock, or miraged is in a container that refuses it."""
    try:
        return linux.syscall("landlock", _CREATE_RULESET, 0, 0, _ASK_VERSION)
    except OSError as error:
        if error.errno not in (errno.ENOSYS, errno.EOPNOTSUPP, errno.EPERM):
            raise
        return 0


def read_only(folders: Iterable[str], file: str) -> None:
    """From here on, the thread reads only these, and writes and executes nowhere."""
    rights = 13 + min(version() - 1, 2)  # Version 2 added one for renames, and 3 for truncation.
    handled = struct.pack("Q", (1 << rights) - 1)
    ruleset = linux.syscall("landlock", _CREATE_RULESET, handled, len(handled), 0)

    def allow(path: str, flags: int, access: int) -> None:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            fd = os.open(path, os.O_PATH | flags)
            rule = struct.pack("=Qi", access, fd)
            linux.syscall(path, _ADD_RULE, ruleset, _PATH_BENEATH, rule, 0)
            os.close(fd)

    for folder in folders:
        allow(folder, os.O_DIRECTORY, _READ_FILE | _READ_DIR)
    allow(file, 0, _READ_FILE)
    linux.prctl(linux.PR_SET_NO_NEW_PRIVS, 1)
    linux.syscall("landlock", _RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)
