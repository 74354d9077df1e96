"""Tells systemd how the service stands, as sd_notify(3) does. Elsewhere it does nothing."""

import asyncio
import contextlib
import os
import socket
import time
from collections.abc import Iterator


def _notify(*lines: str) -> None:
    if address := os.environ.get("NOTIFY_SOCKET"):
        # A manager that is not listening must not stall or stop enforcement.
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sock, contextlib.suppress(OSError):
            abstract = address.startswith("@")
            target = "\0" + address[1:] if abstract else address
            sock.sendto("\n".join(lines).encode(), socket.MSG_DONTWAIT, target)


def disown() -> None:
    """For a daemon that a caller started: the caller's service is not ready or stopping with it."""
    for name in ("NOTIFY_SOCKET", "WATCHDOG_USEC"):
        os.environ.pop(name, None)


@contextlib.contextmanager
def serving() -> Iterator[None]:
    """Ready on entry, stopping on exit. In between, the event loop feeds the watchdog."""
    _notify("READY=1")
    feeding = asyncio.create_task(_feed_watchdog())
    try:
        yield
    finally:
        feeding.cancel()
        _notify("STOPPING=1")


@contextlib.contextmanager
def reloading() -> Iterator[None]:
    """Ready again whatever the outcome, since a reload that fails changes nothing."""
    _notify("RELOADING=1", f"MONOTONIC_USEC={time.monotonic_ns() // 1000}")
    try:
        yield
    finally:
        _notify("READY=1")


async def _feed_watchdog() -> None:
    while microseconds := int(os.environ.get("WATCHDOG_USEC", "0")):
        _notify("WATCHDOG=1")
        await asyncio.sleep(microseconds / 4e6)
