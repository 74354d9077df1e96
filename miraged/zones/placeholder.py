"""A `commondir` file that points nowhere else, for the length of a run.

git takes its hooks and configuration from wherever `commondir` points, and only a file that exists
can be made read-only.
"""

import contextlib
import fcntl
import os
import time
from pathlib import Path

from miraged.errors import MiragedError
from miraged.zones import untrusted

CONTENT = b"./././.\n"

_LOCK_TRIES = 100


def is_at(path: Path) -> bool:
    return untrusted.read(path) == CONTENT


def place(path: Path) -> int:
    """Every sandbox that relies on the placeholder holds a shared lock on it."""
    for _ in range(_LOCK_TRIES):
        if not os.path.lexists(path):
            draft = path.with_name(f"commondir.{os.getpid()}")  # git must never see it empty.
            with draft.open("xb") as file:
                file.write(CONTENT)
            with contextlib.suppress(FileExistsError):
                os.link(draft, path)
            draft.unlink()
        with contextlib.suppress(FileNotFoundError, BlockingIOError):
            lock = hold(str(path))
            if os.fstat(lock).st_nlink:
                return lock
            os.close(lock)
        time.sleep(0.01)
    raise MiragedError(f"another process keeps {path} locked")


def hold(path: str) -> int:
    """Never waits, since an agent can lock the file too."""
    with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
        fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        return os.dup(file.fileno())


def release(path: str, lock: int) -> None:
    """The last holder removes the placeholder."""
    with contextlib.suppress(OSError):
        fcntl.flock(lock, fcntl.LOCK_UN)
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if os.path.samestat(os.fstat(lock), os.lstat(path)):
            os.unlink(path)
    os.close(lock)
