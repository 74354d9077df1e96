"""Keeps a transient daemon up between one sandbox and the next, which saves starting another."""

import atexit
import threading
from pathlib import Path

from miraged.client import Client

SECONDS = 5

_kept: dict[Path, tuple[Client, threading.Timer]] = {}
_lock = threading.Lock()


def keep(state_dir: Path, daemon: Client) -> None:
    timer = threading.Timer(SECONDS, release, [state_dir])
    timer.daemon = True
    with _lock:
        _release(state_dir)
        _kept[state_dir] = daemon, timer
        timer.start()


def release(state_dir: Path) -> None:
    """If nothing else needs the daemon, it has gone when this returns."""
    with _lock:
        _release(state_dir)


def _release(state_dir: Path) -> None:
    if state_dir in _kept:
        daemon, timer = _kept.pop(state_dir)
        timer.cancel()
        daemon.close()


@atexit.register
def _release_all() -> None:
    for state_dir in list(_kept):
        release(state_dir)
