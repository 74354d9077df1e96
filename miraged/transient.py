"""Who may be a state folder's daemon, and starting one for a caller.

It imports little, so that the daemon can come up while the caller imports the rest.
"""

import contextlib
import fcntl
import os
import socket
import sys
from collections.abc import Iterator
from pathlib import Path

from miraged.errors import MiragedError

LOG = "daemon.log"
LOCK = "lock"
SERVICE_LOCK = "service.lock"  # Held by `miraged daemon`, even while it waits for the other.
PATIENCE = 60

_MAX_LOG = 1 << 20

_early: dict[Path, socket.socket] = {}


def make_state_dir(state_dir: Path) -> None:
    state_dir.mkdir(0o700, parents=True, exist_ok=True)
    if state_dir.stat().st_uid != 0 or state_dir.stat().st_mode & 0o022:
        raise MiragedError(f"the state folder {state_dir} must be root's, and writable by no other")


def try_lock(state_dir: Path, name: str = LOCK) -> int | None:
    """Whoever holds this lock is the folder's daemon."""
    make_state_dir(state_dir)
    lock = os.open(state_dir / name, os.O_RDWR | os.O_CREAT, 0o600)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(lock)
        return None
    return lock


def start(state_dir: Path) -> socket.socket | None:
    """A connection to a new daemon. None if another is up, or on its way."""
    if state_dir in _early:
        return _early.pop(state_dir)
    if _service_is_coming(state_dir) or (lock := try_lock(state_dir)) is None:
        return None
    import subprocess

    ours, theirs = socket.socketpair()
    with theirs, open(lock), (state_dir / LOG).open("ab") as log:
        if log.tell() > _MAX_LOG:
            log.truncate(0)
        passed = [lock, theirs.fileno()]
        subprocess.Popen(
            [sys.executable, "-I", "-m", "miraged.daemon", state_dir, *map(str, passed)],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            pass_fds=passed,
            start_new_session=True,
        )
    return ours


def is_early(state_dir: Path) -> bool:
    return state_dir in _early


@contextlib.contextmanager
def early(state_dir: Path) -> Iterator[None]:
    """Does now what `start` will be asked for. A daemon that goes unused has gone at the end."""
    with contextlib.suppress(MiragedError, OSError):  # `start` will say it again.
        if os.geteuid() == 0 and (connection := start(state_dir)):
            _early[state_dir] = connection
    try:
        yield
    finally:
        if unused := _early.pop(state_dir, None):
            with unused, contextlib.suppress(OSError):
                unused.shutdown(socket.SHUT_WR)
                unused.settimeout(PATIENCE)
                while unused.recv(1 << 16):
                    pass


def _service_is_coming(state_dir: Path) -> bool:
    if (lock := try_lock(state_dir, SERVICE_LOCK)) is not None:
        os.close(lock)
    return lock is None
