"""Work that begins before the supervisor's imports, so that other cores can do it meanwhile."""

import contextlib
import functools
import os
import socket
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING, NamedTuple

from miraged import heap, startup

if TYPE_CHECKING:
    from miraged.kernel.programs import Loaded

GATE, LAUNCHER = "miraged.gate", "miraged.zones"

# OpenSSL's own settings for which roots to trust; nothing else of the environment goes on.
_INHERITED = ("SSL_CERT_FILE", "SSL_CERT_DIR", "JOURNAL_STREAM")


class Spawned(NamedTuple):
    process: subprocess.Popen[bytes]
    sock: socket.socket


_early: dict[str, Spawned] = {}


def begin() -> None:
    """The children do nothing until they are spoken to, and exit if this process does."""
    for module in (GATE, LAUNCHER):
        _early[module] = spawn(module)
    heap.share()
    loading()


@contextlib.contextmanager
def ahead() -> Iterator[None]:
    """This thread has the longest way to go, so it must not share a core equally with the rest."""
    usual = os.getpriority(os.PRIO_PROCESS, 0)
    with contextlib.suppress(PermissionError):
        os.nice(-10)
    try:
        yield
    finally:
        os.setpriority(os.PRIO_PROCESS, 0, usual)


@functools.cache
def loading() -> "Future[Loaded]":
    with startup.importing():
        from miraged.kernel import programs

    return ThreadPoolExecutor(1).submit(programs.load)


def spawn(module: str) -> Spawned:
    if module in _early:
        return _early.pop(module)
    ours, theirs = socket.socketpair()
    with theirs:
        process = subprocess.Popen(
            [sys.executable, "-I", "-m", module, str(theirs.fileno())],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            pass_fds=[theirs.fileno()],
            env={name: os.environ[name] for name in _INHERITED if name in os.environ},
            cwd="/",
            start_new_session=True,
        )
    return Spawned(process, ours)
